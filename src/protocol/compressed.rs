//! JSON as the journal stores what is too long for a ConfigMap: compressed with zstd, and in base64.

use std::io::Read;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;

/// Far more than any record that fits a ConfigMap. It bounds what a damaged one can unpack to.
const LONGEST: u64 = 64 << 20;

pub fn pack(json: &[u8], level: i32) -> Result<String> {
    Ok(BASE64_STANDARD.encode(zstd::bulk::compress(json, level)?))
}

pub fn unpack<T: DeserializeOwned>(packed: &str) -> Result<T> {
    let (compressed, mut json) = (BASE64_STANDARD.decode(packed)?, Vec::new());
    zstd::Decoder::new(compressed.as_slice())?.take(LONGEST).read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

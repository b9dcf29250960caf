//! JSON as the journal stores what is too long for a ConfigMap: compressed with zstd, and in base64.

use std::io::Read;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;

/// Far more than any record that fits a ConfigMap. It bounds what a damaged one can unpack to.
const LONGEST: u64 = 32 << 20;
/// A map takes a hundred times its text in memory.
const MOST_MAPS: usize = 1_000_000;

pub fn pack(json: &[u8], level: i32) -> Result<String> {
    Ok(BASE64_STANDARD.encode(zstd::bulk::compress(json, level)?))
}

pub fn unpack<T: DeserializeOwned>(packed: &str) -> Result<T> {
    let (compressed, mut json) = (BASE64_STANDARD.decode(packed)?, Vec::new());
    zstd::Decoder::new(compressed.as_slice())?.take(LONGEST).read_to_end(&mut json)?;
    ensure!(json.iter().filter(|&&byte| byte == b'{').count() <= MOST_MAPS, "it is over the limit on values");
    Ok(serde_json::from_slice(&json)?)
}

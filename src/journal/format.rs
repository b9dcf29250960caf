//! How a record is laid out in its ConfigMap. docs/recovery.md describes each format.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::model::{Object, text};

/// Format 2 adds fields to format 1, and has the target's record before the commit.
const PLAIN: &str = "2";
/// Format 2, compressed. Only a record that needs it is, so that kubectl can show the others.
const COMPRESSED: &str = "3";
const LONGEST_PLAIN: usize = 256 << 10;
/// What a ConfigMap holds, less the format's own bytes.
const LONGEST_STORED: usize = (1 << 20) - 16;
/// Far more than any record that fits. It bounds what a damaged one can unpack to.
const LONGEST_UNPACKED: u64 = 64 << 20;

/// The ConfigMap's fields, but for its metadata.
pub fn encode(record: &impl Serialize) -> Result<Value> {
    let record = serde_json::to_string(record)?;
    if record.len() <= LONGEST_PLAIN {
        return Ok(json!({"data": {"format": PLAIN, "record": record}}));
    }
    let packed = zstd::bulk::compress(record.as_bytes(), 9)?;
    ensure!(
        packed.len() <= LONGEST_STORED,
        "it has too many objects: its record in the journal takes {} KiB, and a ConfigMap holds 1,024",
        packed.len() >> 10
    );
    Ok(json!({"data": {"format": COMPRESSED}, "binaryData": {"record.zst": BASE64_STANDARD.encode(packed)}}))
}

pub fn holds(stored: &Object, encoded: &Value) -> bool {
    ["data", "binaryData"].into_iter().all(|field| stored.json()[field] == encoded[field])
}

pub fn decode<T: DeserializeOwned>(stored: &Object) -> Result<T> {
    let unpack = || {
        let (packed, mut json) =
            (BASE64_STANDARD.decode(text(stored.at("/binaryData/record.zst")))?, Vec::new());
        zstd::Decoder::new(packed.as_slice())?.take(LONGEST_UNPACKED).read_to_end(&mut json)?;
        anyhow::Ok(serde_json::from_slice(&json)?)
    };
    let record = match text(stored.at("/data/format")) {
        "1" | PLAIN => serde_json::from_str(text(stored.at("/data/record"))).map_err(Into::into),
        COMPRESSED => unpack(),
        format => bail!(
            "{} is in format {format:?}, and this release reads up to format {COMPRESSED}; use the release that began the move",
            stored.key
        ),
    };
    record.with_context(|| format!("{} is damaged", stored.key))
}

//! How a record is laid out in its ConfigMap. docs/journal.md describes each format.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::model::{Object, text};
use crate::protocol::compressed;

/// Format 2 adds fields to format 1, and has the target's record before the commit.
const PLAIN: &str = "2";
/// Format 2, compressed. Only a record that needs it is, so that kubectl can show the others.
const COMPRESSED: &str = "3";
const LONGEST_PLAIN: usize = 256 << 10;
/// What a ConfigMap holds, less the format's own bytes.
const LONGEST_STORED: usize = (1 << 20) - 16;

/// The ConfigMap's fields, but for its metadata.
pub fn encode(record: &impl Serialize) -> Result<Value> {
    let record = serde_json::to_string(record)?;
    if record.len() <= LONGEST_PLAIN {
        return Ok(json!({"data": {"format": PLAIN, "record": record}}));
    }
    let packed = compressed::pack(record.as_bytes(), 9)?;
    let stored = base64::decoded_len_estimate(packed.len());
    ensure!(
        stored <= LONGEST_STORED,
        "it has too many objects: its record in the journal takes {} KiB, and a ConfigMap holds 1,024",
        stored >> 10
    );
    Ok(json!({"data": {"format": COMPRESSED}, "binaryData": {"record.zst": packed}}))
}

pub fn holds(stored: &Object, encoded: &Value) -> bool {
    ["data", "binaryData"].into_iter().all(|field| stored.json()[field] == encoded[field])
}

pub fn decode<T: DeserializeOwned>(stored: &Object) -> Result<T> {
    let record = match text(stored.at("/data/format")) {
        "1" | PLAIN => serde_json::from_str(text(stored.at("/data/record"))).map_err(Into::into),
        COMPRESSED => compressed::unpack(text(stored.at("/binaryData/record.zst"))),
        format => bail!(
            "{} is in format {format:?}, and this release reads up to format {COMPRESSED}; use the release that began the move",
            stored.key
        ),
    };
    record.with_context(|| format!("{} is damaged", stored.key))
}

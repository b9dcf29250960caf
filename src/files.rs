//! Reads a user's file, and never more of it than its limit. docs/limits.md lists the limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub const MIB: u64 = 1 << 20;
/// For a key, a certificate, a token, a profile, or another program's settings.
pub const SETTINGS: u64 = 4 * MIB;
pub const KUBECONFIG: u64 = 64 * MIB;
pub const RECORD: u64 = 128 * MIB;

pub fn ensure_size(bytes: u64, limit: u64) -> Result<()> {
    ensure!(bytes <= limit, "it is over the limit of {} MiB", limit / MIB);
    Ok(())
}

/// Reads an input that says it has `size` bytes. A pipe says 0, and may never end.
pub fn load(input: impl Read, size: u64, limit: u64) -> Result<Vec<u8>> {
    ensure_size(size, limit)?;
    let mut bytes = Vec::with_capacity(size as usize);
    input.take(limit + 1).read_to_end(&mut bytes)?;
    ensure_size(bytes.len() as u64, limit)?;
    Ok(bytes)
}

pub fn read(path: impl AsRef<Path>, limit: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    load(&file, file.metadata()?.len(), limit)
}

pub fn read_text(path: impl AsRef<Path>, limit: u64) -> Result<String> {
    decode(&read(path, limit)?)
}

/// Decodes UTF-8, or the UTF-16 that PowerShell's `>` writes.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (units, to_unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xFF, 0xFE, rest @ ..] => (rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => (rest, u16::from_be_bytes),
        [_, 0, ..] => (bytes, u16::from_le_bytes),
        [0, _, ..] => (bytes, u16::from_be_bytes),
        _ => {
            let text = str::from_utf8(bytes).context("it is neither UTF-8 nor UTF-16")?;
            return Ok(text.trim_start_matches('\u{feff}').to_owned());
        }
    };
    let (pairs, odd) = units.as_chunks();
    ensure!(odd.is_empty(), "it is UTF-16 that was cut short");
    let units: Vec<u16> = pairs.iter().copied().map(to_unit).collect();
    String::from_utf16(&units).context("it is not valid UTF-16")
}

//! How much a backup may expand to for its size, so that a small archive cannot exhaust the memory.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Error, Result, anyhow, ensure};
use serde_json::Value;

use crate::files::MIB;

/// Each limit is a floor, and then so many bytes for each that has been read from the file.
const BYTES: (u64, u64) = (64 * MIB, 200);
const MEMORY: (u64, u64) = (320 * MIB, 800);
/// The same for each byte that has been unpacked. Real objects take about 12, and a list of empty maps 100.
const MEMORY_FOR_TEXT: (u64, u64) = (320 * MIB, 24);
/// A file is parsed whole, so it is refused before it takes more than this.
const MEMORY_FOR_ONE_FILE: u64 = 1024 * MIB;

/// Estimates of what parsed JSON takes, in bytes. A map's smallest node has room for eleven fields.
pub const PER_VALUE: u64 = 80;
pub const PER_MAP: u64 = 640;
pub const PER_OBJECT: u64 = 2048;
/// A string is copied a few times on its way to a checksum.
pub const PER_CHARACTER: u64 = 4;

pub fn weight(value: &Value) -> u64 {
    let of_text = |text: &str| PER_CHARACTER * text.len() as u64;
    PER_VALUE
        + match value {
            Value::Array(items) => items.iter().map(weight).sum(),
            Value::Object(fields) if fields.is_empty() => 0,
            Value::Object(fields) => {
                PER_MAP + fields.iter().map(|(name, field)| of_text(name) + weight(field)).sum::<u64>()
            }
            Value::String(text) => of_text(text),
            _ => 0,
        }
}

#[derive(Default)]
pub struct Expansion {
    is_unlimited: bool,
    stored: Arc<AtomicU64>,
    unpacked: Arc<AtomicU64>,
    memory: u64,
}

/// Counts what is read through it.
pub struct Counted<R> {
    input: R,
    count: Arc<AtomicU64>,
    /// For a reader that is to fail beyond the limit on bytes: the count that sets the limit.
    stored: Option<Arc<AtomicU64>>,
}

fn allowed((floor, rate): (u64, u64), stored: &AtomicU64) -> u64 {
    floor.saturating_add(stored.load(Relaxed).saturating_mul(rate))
}

pub fn exceeded(what: &str) -> Error {
    anyhow!(
        "it expands to more {what} than the limit for a file of its size, which docs/limits.md gives; \
         if you trust it and have the memory, add --no-expansion-limit"
    )
}

impl Expansion {
    pub fn new(is_unlimited: bool) -> Self {
        Self { is_unlimited, ..Self::default() }
    }

    pub fn add_plain_file(&self, bytes: u64) {
        self.stored.fetch_add(bytes, Relaxed);
        self.unpacked.fetch_add(bytes, Relaxed);
    }

    pub fn stored<R>(&self, input: R) -> Counted<R> {
        Counted { input, count: self.stored.clone(), stored: None }
    }

    pub fn unpacked<R>(&self, input: R) -> Counted<R> {
        Counted {
            input,
            count: self.unpacked.clone(),
            stored: (!self.is_unlimited).then(|| self.stored.clone()),
        }
    }

    /// The readers' own error does not get through tar.
    pub fn ensure_bytes(&self) -> Result<()> {
        ensure!(
            self.is_unlimited || self.unpacked.load(Relaxed) <= allowed(BYTES, &self.stored),
            exceeded("bytes")
        );
        Ok(())
    }

    /// For the next file.
    pub fn memory_left(&self) -> u64 {
        let limit = allowed(MEMORY, &self.stored).min(allowed(MEMORY_FOR_TEXT, &self.unpacked));
        if self.is_unlimited { u64::MAX } else { limit.saturating_sub(self.memory).min(MEMORY_FOR_ONE_FILE) }
    }

    pub fn add_memory(&mut self, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.memory_left(), exceeded("memory"));
        self.memory = self.memory.saturating_add(bytes);
        Ok(())
    }
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        let count = self.count.fetch_add(read as u64, Relaxed) + read as u64;
        match &self.stored {
            Some(stored) if count > allowed(BYTES, stored) => Err(io::Error::other(exceeded("bytes"))),
            _ => Ok(read),
        }
    }
}

//! How much a backup may expand to for its size, so that a small archive cannot exhaust the memory.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Error, Result, anyhow};

use super::limits::MIB;

/// Each limit is a floor, and then so much for each kibibyte that has been read from the file.
const BYTES: (u64, u64) = (64 * MIB, 200 * 1024);
const VALUES: (u64, u64) = (1_000_000, 12 * 1024);
/// Every real object has a random UID, which no compression gets below 16 bytes.
const OBJECTS: (u64, u64) = (20_000, 40);

#[derive(Default)]
pub struct Expansion {
    is_unlimited: bool,
    stored: Arc<AtomicU64>,
    unpacked: Arc<AtomicU64>,
    values: u64,
}

/// Counts what is read through it.
pub struct Counted<R> {
    input: R,
    count: Arc<AtomicU64>,
    /// For a reader that is to fail beyond the limit on bytes: the count that sets the limit.
    stored: Option<Arc<AtomicU64>>,
}

fn allowed((floor, rate): (u64, u64), stored: &AtomicU64) -> u64 {
    floor.saturating_add((stored.load(Relaxed) / 1024).saturating_mul(rate))
}

pub fn exceeded(what: &str) -> Error {
    anyhow!(
        "it expands to more {what} than the limit for a file of its size, which docs/backup-format.md gives; \
         if you trust it and have the memory, add --no-expansion-limit"
    )
}

impl Expansion {
    pub fn new(is_unlimited: bool) -> Self {
        Self { is_unlimited, ..Self::default() }
    }

    pub fn add_stored(&self, bytes: u64) {
        self.stored.fetch_add(bytes, Relaxed);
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

    fn limit(&self, of: (u64, u64)) -> u64 {
        if self.is_unlimited { u64::MAX } else { allowed(of, &self.stored) }
    }

    /// The readers' own error does not get through tar.
    pub fn ensure_bytes(&self) -> Result<()> {
        if self.unpacked.load(Relaxed) > self.limit(BYTES) { Err(exceeded("bytes")) } else { Ok(()) }
    }

    pub fn ensure_objects(&self, objects: u64) -> Result<()> {
        if objects > self.limit(OBJECTS) { Err(exceeded("objects")) } else { Ok(()) }
    }

    pub fn values_left(&self) -> usize {
        self.limit(VALUES).saturating_sub(self.values).try_into().unwrap_or(usize::MAX)
    }

    pub fn add_values(&mut self, values: usize) {
        self.values = self.values.saturating_add(values as u64);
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

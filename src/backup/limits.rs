//! How much a backup may hold. Writing keeps to the same limits, so what is written can be read.

use anyhow::{Result, ensure};

use super::expansion::Expansion;
use crate::files::MIB;

pub const OBJECTS: u64 = 2_000_000;
pub const FILES: u64 = 2_500_000;
pub const TOTAL_BYTES: u64 = 16 << 30;
pub const FILE_BYTES: u64 = 256 * MIB;
pub const MANIFEST_BYTES: u64 = 512 * MIB;
/// Ten times what etcd stores by default.
pub const OBJECT_BYTES: u64 = 16 * MIB;
/// A small value takes many times its text in memory, so a file's size alone is no bound.
pub const VALUES_IN_FILE: usize = 20_000_000;
/// What the aliases of a YAML document may expand to.
pub const ALIASED_VALUES: usize = 100_000;
/// As deep as an item can be in a list that serde_json reads, be it from a file or a server.
pub const DEPTH: usize = 125;

/// What has been read or written so far.
#[derive(Default)]
pub struct Tally {
    pub files: u64,
    pub bytes: u64,
    pub objects: u64,
    /// Only a reader is held to it.
    pub expansion: Expansion,
}

impl Tally {
    pub fn new(no_expansion_limit: bool) -> Self {
        Self { expansion: Expansion::new(no_expansion_limit), ..Self::default() }
    }

    pub fn add_file(&mut self, bytes: u64) -> Result<()> {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        ensure!(self.files <= FILES, "the backup is over the limit of {FILES} files");
        ensure!(self.bytes <= TOTAL_BYTES, "the backup is over the limit of {} GiB", TOTAL_BYTES >> 30);
        Ok(())
    }

    pub fn add_object(&mut self) -> Result<()> {
        self.objects += 1;
        ensure!(self.objects <= OBJECTS, "the backup is over the limit of {OBJECTS} objects");
        Ok(())
    }
}

pub fn too_deep() -> anyhow::Error {
    anyhow::anyhow!("it is nested beyond the limit of {DEPTH} levels")
}

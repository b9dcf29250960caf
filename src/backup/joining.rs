//! A backup that is spread over many archives, as a repository's generation is.

use anyhow::{Context, Result};

use super::batch::Batch;
use super::contents::Verified;
use super::limits::Tally;
use super::manifest::Maker;
use super::{Backup, Keys, archive};
use crate::model::Object;
use crate::model::saved::Origin;

/// An ordinary archive, in memory.
pub fn pack(keys: &Keys, origin: &Origin, objects: &[Object]) -> Result<Vec<u8>> {
    archive::pack(keys, &Batch::new(origin, Maker::Backup, objects)?)
}

pub struct Joining {
    keys: Keys,
    tally: Tally,
    whole: Verified,
}

impl Joining {
    pub fn new(keys: Keys, no_expansion_limit: bool) -> Self {
        Self { keys, tally: Tally::new(no_expansion_limit), whole: Verified::default() }
    }

    /// Its objects take the place of their earlier copies.
    pub fn add(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let read = archive::read(bytes, name, &self.keys, &mut self.tally);
        read.and_then(|verified| self.whole.add(name, verified)).with_context(|| name.to_owned())
    }

    pub fn origin(&self) -> Result<&Origin> {
        Ok(&self.whole.0.manifest.as_ref().context("it has no manifest")?.head.origin)
    }

    pub fn finish(self) -> Backup {
        self.whole.into()
    }
}

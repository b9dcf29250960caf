//! Backups as files and bytes. Nothing here talks to a cluster, and every call blocks.
//! docs/backup-format.md describes the format; a later release must read it.

mod archive;
mod batch;
mod canonical;
mod contents;
mod directory;
mod disk;
mod documents;
mod expansion;
mod export;
mod joining;
mod keys;
mod limits;
mod manifest;
mod names;
mod place;
mod saved;
mod series;
mod shelf;
mod staging;
mod taken;
#[cfg(test)]
pub mod tests;
mod unpack;
mod writer;

use std::io::{self, IsTerminal};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::model::Object;
use crate::model::saved::{Origin, Scope};
pub use disk::create_directory;
pub use export::export;
pub use joining::{Joining, pack};
pub use keys::{KeyFlags, Keys};
use limits::Tally;
pub use place::Place;
pub use saved::{Saved, stored_form};
#[cfg(test)]
pub use shelf::Index;
pub use taken::Taken;
pub use writer::{Writer, Written};

const NO_STREAM: &str = "a stream cannot keep what a move has saved so far: give a directory or an archive";

/// What a backup holds, checked against its manifest. It holds Secrets, so it has no `Debug`.
pub struct Backup {
    /// `None` without a manifest, as in clusterctl's backups.
    pub origin: Option<Origin>,
    /// Each object once, with its file, in the order of the keys. All have an apiVersion, a kind and a name.
    /// They are packed.
    pub objects: Vec<(String, Value)>,
    /// When an object's file was last written, which stands in for the time of a backup with no manifest.
    pub newest_file: Option<SystemTime>,
    /// Its ID, if it is a generation of a repository.
    pub generation: Option<String>,
    /// What was passed over, and why.
    pub notes: Vec<String>,
}

/// Reads whatever is at `place`, whichever form its name suggests.
pub fn read(place: &Place, keys: &Keys, no_expansion_limit: bool) -> Result<Backup> {
    let tally = &mut Tally::new(no_expansion_limit);
    let verified = match place {
        Place::Stream if io::stdin().is_terminal() => bail!("stdin is a terminal: pipe a backup into it"),
        Place::Stream => archive::read(io::stdin().lock(), "stdin", keys, tally),
        Place::Directory(path) | Place::Archive(path) if series::is_at(path) => {
            series::read(path, keys, tally)
        }
        Place::Directory(path) | Place::Archive(path) if path.is_dir() => directory::read(path, tally),
        Place::Directory(path) | Place::Archive(path) => archive::read_file(path, keys, tally),
    };
    verified.map(Into::into).with_context(|| format!("cannot read the backup in {place}"))
}

/// Refuses whatever [`extend`] can be known to refuse, and changes nothing. Call it once before
/// a move: it checks what an earlier run has saved, which `extend` does not do for each unit.
pub fn ensure_extendable(place: &Place, keys: &Keys, scope: &Scope, source: &str) -> Result<()> {
    let check = || {
        place.ensure_suits(keys)?;
        match place {
            Place::Directory(path) => directory::ensure_extendable(path, scope, source),
            Place::Archive(path) => series::ensure_extendable(path, keys, scope, source),
            Place::Stream => bail!(NO_STREAM),
        }
    };
    check().with_context(|| cannot_write(place))
}

/// Adds objects to a move's backup, wholly or not at all, and returns once they are on disk. An
/// object that is saved again takes the place of its earlier copy. Calls may run side by side.
pub fn extend(place: &Place, keys: &Keys, origin: &Origin, objects: &[Object]) -> Result<()> {
    let extend = || {
        place.ensure_suits(keys)?;
        match place {
            Place::Directory(path) => directory::extend(path, origin, objects),
            Place::Archive(path) => series::extend(path, keys, origin, objects),
            Place::Stream => bail!(NO_STREAM),
        }
    };
    extend().with_context(|| cannot_write(place))
}

fn cannot_write(place: &Place) -> String {
    format!("cannot write a backup to {place}")
}

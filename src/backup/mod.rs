//! Backups as files and bytes. Nothing here talks to a cluster, and every call blocks.
//! docs/backup-format.md describes the format; a later release must read it.

mod archive;
mod batch;
mod canonical;
mod contents;
pub mod diff;
mod directory;
mod disk;
mod documents;
mod expansion;
mod gap;
mod joining;
mod keys;
mod limits;
mod manifest;
mod names;
mod origin;
mod place;
mod saved;
pub mod secrets;
mod series;
pub mod shared_folder;
mod staging;
#[cfg(test)]
pub mod tests;
mod unpack;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::model::Object;
use batch::Batch;
pub use canonical::sha256;
pub use disk::create_directory;
pub use gap::{Gap, Holds, Reach};
pub use joining::{Joining, pack};
pub use keys::{KeyFlags, Keys};
use limits::Tally;
use manifest::Maker;
pub use origin::{Origin, Provider, Scope};
pub use place::Place;
pub use saved::{Saved, stored_form};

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
        Place::Directory(path) | Place::Archive(path) => {
            File::open(path).map_err(Into::into).and_then(|file| archive::read_file(file, path, keys, tally))
        }
    };
    verified.map(Into::into).with_context(|| format!("cannot read the backup in {place}"))
}

/// Refuses whatever [`write`] can be known to refuse, and changes nothing.
pub fn ensure_writable(place: &Place, keys: &Keys, scope: &Scope, source: &str) -> Result<()> {
    let check = || {
        place.ensure_suits(keys)?;
        match place {
            Place::Directory(path) => directory::ensure_writable(path, scope, source),
            Place::Archive(path) => archive::ensure_writable(path, keys, scope, source),
            Place::Stream => ensure_piped(),
        }
    };
    check().with_context(|| cannot_write(place))
}

/// Puts a new backup in place of the previous one, wholly or not at all.
pub fn write(place: &Place, keys: &Keys, origin: &Origin, objects: &[Object]) -> Result<()> {
    let write = || {
        place.ensure_suits(keys)?;
        let batch = Batch::new(origin, Maker::Backup, objects)?;
        match place {
            Place::Directory(path) => directory::write(path, &batch),
            Place::Archive(path) => archive::write(path, keys, &batch),
            Place::Stream => ensure_piped().and_then(|()| archive::pack(io::stdout().lock(), keys, &batch)),
        }
    };
    write().with_context(|| cannot_write(place))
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

fn ensure_piped() -> Result<()> {
    ensure!(!io::stdout().is_terminal(), "stdout is a terminal: send it to a file or a pipe");
    Ok(())
}

pub fn cannot_write(place: &Place) -> String {
    format!("cannot write a backup to {place}")
}

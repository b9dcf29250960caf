//! Writes a repository's generation as a single backup, with the generation's own time and gaps.
//!
//! It may be older than any backup that is at the place already, so it replaces nothing.

use anyhow::{Context, Result, ensure};

use super::batch::Batch;
use super::manifest::Maker;
use super::staging::View;
use super::{Backup, Keys, Place, archive, cannot_write, directory, disk, shelf};
use crate::model::{Kind, Object, text};

const TAKEN: &str = "something is there already, and an export replaces nothing: choose another place";

pub fn export(backup: Backup, place: &Place, keys: &Keys) -> Result<()> {
    let origin = backup.origin.context("it has no manifest")?;
    let mut objects = Vec::new();
    for (_, json) in backup.objects {
        let kind = Kind::new(text(&json["apiVersion"]), text(&json["kind"]), "");
        objects.push(Object::new(&kind, json));
    }
    write(&Batch::new(&origin, Maker::Backup, &objects)?, place, keys).with_context(|| cannot_write(place))
}

fn write(batch: &Batch, place: &Place, keys: &Keys) -> Result<()> {
    place.ensure_suits(keys)?;
    let Some(path) = place.path() else {
        archive::ensure_stdout_is_no_terminal()?;
        return archive::write_to_stdout(keys, batch);
    };
    let folder = shelf::directory_of(place)?;
    disk::create_directory(&folder)?;
    let _lock = disk::lock_to_write(&folder);
    if matches!(place, Place::Archive(_)) {
        ensure!(path.symlink_metadata().is_err(), TAKEN);
        return disk::replace_file(&folder, path, archive::pack(keys, batch)?);
    }
    let view = View::of(path)?;
    ensure!(view.manifest.is_none() && view.files.is_empty(), TAKEN);
    directory::put(path, &view, batch)
}

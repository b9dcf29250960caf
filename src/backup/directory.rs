//! A backup as a directory in clusterctl's layout.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::batch::{Batch, Slot};
use super::contents::{self, Contents, Verified};
use super::limits::Tally;
use super::manifest::{Head, Maker, Manifest};
use super::names::{self, MANIFEST, Role};
use super::staging::{self, View};
use super::{disk, documents, series};
use crate::model::content::shown;
use crate::model::saved::{Origin, Scope};
use crate::model::{Key, Object};

pub fn read(directory: &Path, tally: &mut Tally) -> Result<Verified> {
    let _lock = disk::lock_to_read(directory);
    read_view(&View::of(directory)?, tally)
}

pub fn ensure_extendable(directory: &Path, scope: &Scope, source: &str) -> Result<()> {
    disk::ensure_can_create_in(directory)?;
    if !directory.exists() {
        return Ok(());
    }
    let _lock = disk::lock_to_read(directory);
    let view = View::of(directory)?;
    ensure_replaceable(&view, scope, source)?;
    let Some(manifest) = &view.manifest else { return Ok(()) };
    manifest.head.ensure_extendable(scope, source)?;
    if directory.join(MANIFEST).exists() {
        read_head(directory)?;
    }
    let Verified(Contents { manifest, objects, .. }) = read_view(&view, &mut Tally::default())?;
    for entry in manifest.iter().flat_map(|manifest| manifest.entries.values()) {
        // Otherwise saving it again would leave two copies.
        let in_place = objects.get(&entry.key).is_some_and(|found| found.file == entry.file);
        ensure!(in_place, "{} is no longer in {}: choose another place", entry.key, entry.file);
    }
    Ok(())
}

/// Touches only the new objects' files and the two ends of the manifest, however much is there.
pub fn extend(directory: &Path, origin: &Origin, objects: &[Object]) -> Result<()> {
    disk::create_directory(directory)?;
    let _lock = disk::lock_to_write(directory);
    staging::recover(directory)?;
    if !directory.join(MANIFEST).exists() {
        let view = View::of(directory)?;
        ensure_replaceable(&view, &origin.scope, &origin.source)?;
        return put(directory, &view, &Batch::new(origin, Maker::Move, objects)?);
    }
    read_head(directory)?.ensure_extendable(&origin.scope, &origin.source)?;
    let slot = |key: &Key, file: &str| slot_for(key, &directory.join(file));
    let mut batch = Batch::among_earlier_files(origin, Maker::Move, objects, slot)?;
    batch.drop_unused_kinds();
    staging::append(directory, &batch)
}

pub(super) fn read_view(View { manifest, files }: &View, tally: &mut Tally) -> Result<Verified> {
    let mut contents = Contents::default();
    contents.manifest.clone_from(manifest);
    // Sizes come first, so that too large a backup is refused before any of it is parsed.
    let mut wanted = Vec::new();
    for (name, path) in files {
        if path.is_dir() {
            contents.pass_over(name, "it is a folder");
        } else if names::role(name) == Role::Objects {
            let metadata = fs::metadata(path).with_context(|| shown(name))?;
            tally.add_file(metadata.len()).with_context(|| shown(name))?;
            wanted.push((name, path, metadata.modified().ok()));
        } else {
            contents.pass_over(name, names::NOT_FOR_OBJECTS);
        }
    }
    for (name, path, modified) in wanted {
        let bytes = contents::load_file(path, Role::Objects).with_context(|| shown(name))?;
        tally.expansion.add_plain_file(bytes.len() as u64);
        contents.add_objects(name, &bytes, modified, tally)?;
    }
    contents.verify()
}

/// In place of all that the manifest of `view` lists.
pub(super) fn put(directory: &Path, view: &View, batch: &Batch) -> Result<()> {
    let others: HashSet<_> = unlisted(view).map(|(name, _)| name.to_ascii_lowercase()).collect();
    for (entry, _) in &batch.files {
        ensure!(!others.contains(&entry.file.to_ascii_lowercase()), "{} is in the way", entry.file);
    }
    staging::recover(directory)?;
    staging::replace(directory, batch)
}

/// What a new backup leaves in the directory must not read as a part of it.
pub(super) fn ensure_replaceable(view: &View, scope: &Scope, source: &str) -> Result<()> {
    ensure!(!view.files.contains_key(series::INDEX), "it holds a series of archives: choose another place");
    if let Some(manifest) = &view.manifest {
        manifest.head.origin.ensure_is_of(scope, source)?;
    }
    for (name, path) in unlisted(view) {
        if names::role(name) != Role::Objects || path.is_dir() {
            continue;
        }
        let mut contents = Contents::default();
        let read = contents::load_file(path, Role::Objects)
            .and_then(|bytes| contents.add_objects(name, &bytes, None, &mut Tally::default()));
        if read.is_err() || !contents.objects.is_empty() {
            bail!(
                "it holds {}, which no {MANIFEST} lists and a restore would mix with the new backup: \
                 choose another place, or move such files away",
                shown(name)
            );
        }
    }
    Ok(())
}

/// A folder is never ours to remove, whatever its name.
pub(super) fn unlisted(view: &View) -> impl Iterator<Item = (&str, &Path)> {
    let listed: HashSet<_> = view.manifest.iter().flat_map(Manifest::files).collect();
    let files = view.files.iter().map(|(name, path)| (name.as_str(), path.as_path()));
    files.filter(move |(name, path)| !listed.contains(name) || path.is_dir())
}

fn read_head(directory: &Path) -> Result<Head> {
    Head::read(contents::open(&directory.join(MANIFEST)).context(MANIFEST)?)
}

fn slot_for(key: &Key, path: &Path) -> Slot {
    if path.symlink_metadata().is_err() {
        return Slot::Free;
    }
    match contents::load_file(path, Role::Objects).and_then(|bytes| documents::objects(&bytes)).as_deref() {
        Ok([(only, _)]) if only == key => Slot::ItsEarlierCopy,
        _ => Slot::Taken,
    }
}

//! Changes many files of a directory as one.
//!
//! The new files are written to a folder inside it, and renaming that folder commits them. Then
//! they are moved up, by this run or the next. Until that is done a [`View`] shows the outcome, and
//! clusterctl, which stops at any folder, cannot restore a mixture. Swapping the directory for
//! a new one would be simpler, but it may be a mount point, and may hold files that are not ours.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow};

use super::batch::Batch;
use super::limits::Tally;
use super::manifest::{Entry, Manifest};
use super::names::{MANIFEST, Role};
use super::{canonical, contents, disk};
use crate::model::Object;

const STAGING: &str = ".capi-move-staging";
const COMMITTED: &str = ".capi-move-committed";
/// In place of a whole manifest: a line with an offset in the present one, and the text to put there.
const ADDITION: &str = "capi-move.addition";
/// Each file is synced, and a disk takes several syncs at once in little more time than one.
const WRITERS: usize = 8;
const FILES_FOR_ONE_WRITER: usize = 16;

/// A directory as it is once a committed change has been moved up.
#[derive(Default)]
pub struct View {
    pub manifest: Option<Manifest>,
    /// Everything else, by name.
    pub files: BTreeMap<String, PathBuf>,
}

impl View {
    pub fn of(directory: &Path) -> Result<Self> {
        let mut files = list(directory)?;
        files.remove(STAGING);
        let mut committed = files.remove(COMMITTED).map(|path| list(&path)).transpose()?.unwrap_or_default();
        let mut present = files.remove(MANIFEST).map(|path| load(&path)).transpose()?;
        if let (Some(path), Some(present)) = (committed.remove(ADDITION), &mut present) {
            let (offset, section) = load_addition(&path)?;
            present.truncate(usize::try_from(offset)?);
            present.extend(section);
        }
        let mut manifest = present.map(|bytes| Manifest::parse(&bytes)).transpose()?;
        if let Some(path) = committed.remove(MANIFEST) {
            for file in manifest.iter().flat_map(Manifest::files) {
                files.remove(file);
            }
            manifest = Some(Manifest::parse(&load(&path)?)?);
        }
        files.extend(committed);
        Ok(Self { manifest, files })
    }
}

/// Replaces the manifest and the files that it lists.
pub fn replace(directory: &Path, batch: &Batch) -> Result<()> {
    commit(directory, batch, MANIFEST, &batch.manifest()?)
}

/// Adds a section to the manifest, and the files that it lists.
pub fn append(directory: &Path, batch: &Batch) -> Result<()> {
    let offset = fs::metadata(directory.join(MANIFEST))?.len();
    commit(directory, batch, ADDITION, &format!("{offset}\n\n{}", batch.section()?))
}

/// Finishes a change that was committed, and drops one that was not.
pub fn recover(directory: &Path) -> Result<()> {
    disk::remove_directory(&directory.join(STAGING))?;
    if directory.join(COMMITTED).is_dir() { move_up(directory) } else { Ok(()) }
}

fn commit(directory: &Path, batch: &Batch, record: &str, text: &str) -> Result<()> {
    let staging = directory.join(STAGING);
    let stage = || {
        disk::create_directory(&staging)?;
        write_objects(&staging, &batch.files)?;
        disk::write_file(&staging.join(record), text)?;
        disk::sync_directory(&staging)?;
        disk::rename(&staging, &directory.join(COMMITTED))
    };
    if let Err(error) = stage() {
        disk::remove_directory(&staging).ok();
        return Err(error);
    }
    move_up(directory).context("the new backup is whole, but clusterctl cannot read it until the next run")
}

fn write_objects(folder: &Path, files: &[(Entry, &Object)]) -> Result<()> {
    let write = |files: &[(Entry, &Object)]| {
        files.iter().try_for_each(|(entry, object)| {
            disk::write_file(&folder.join(&entry.file), &canonical::encode(&object.whole())?)
        })
    };
    if files.len() <= FILES_FOR_ONE_WRITER {
        return write(files);
    }
    thread::scope(|scope| {
        let start = |share| thread::Builder::new().spawn_scoped(scope, move || write(share));
        let writers: Vec<_> = files.chunks(files.len().div_ceil(WRITERS)).map(start).collect();
        writers.into_iter().try_for_each(|writer| writer?.join().map_err(|_| anyhow!("a writer failed"))?)
    })
}

/// Safe to stop at any point and to run again.
fn move_up(directory: &Path) -> Result<()> {
    disk::sync_directory(directory)?;
    let (folder, manifest) = (directory.join(COMMITTED), directory.join(MANIFEST));
    let mut files = list(&folder)?;
    let (replacement, addition) = (files.remove(MANIFEST), files.remove(ADDITION));
    if replacement.is_some() && manifest.exists() {
        // The old manifest goes before any new file comes, so what it lists is never a new file.
        let previous = Manifest::parse(&load(&manifest)?)?;
        previous.files().try_for_each(|file| disk::remove_file(&directory.join(file)))?;
        disk::sync_directory(directory)?;
        disk::remove_file(&manifest)?;
        disk::sync_directory(directory)?;
    }
    files.iter().try_for_each(|(name, path)| disk::rename(path, &directory.join(name)))?;
    if let Some(path) = replacement {
        disk::rename(&path, &manifest)?;
    }
    if let Some(path) = addition {
        let (offset, section) = load_addition(&path)?;
        disk::write_from(&manifest, offset, &section)?;
    }
    disk::sync_directory(directory)?;
    disk::remove_directory(&folder)
}

fn list(directory: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let (mut files, mut tally) = (BTreeMap::new(), Tally::default());
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        tally.add_file(0)?;
        files.insert(entry.file_name().to_string_lossy().into_owned(), entry.path());
    }
    Ok(files)
}

fn load(path: &Path) -> Result<Vec<u8>> {
    contents::load_file(path, Role::Manifest).context(MANIFEST)
}

fn load_addition(path: &Path) -> Result<(u64, Vec<u8>)> {
    let text = String::from_utf8(load(path)?).unwrap_or_default();
    let addition = text.split_once('\n').and_then(|(offset, rest)| Some((offset.parse().ok()?, rest.into())));
    addition.with_context(|| format!("{COMMITTED}/{ADDITION} is damaged"))
}

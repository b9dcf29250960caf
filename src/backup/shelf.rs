//! What a directory or an archive holds when a new backup comes, and its replacement.
//!
//! A backup is replaced wholly or not at all, and only by one of the same scope and management cluster.
//! A copy that is set aside gets its Clusters' files last, so that half of one cannot pass for a backup.

use std::fs;
use std::io::Read;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::batch::Batch;
use super::limits::Tally;
use super::manifest::{self, FORMAT};
use super::names::{self, MANIFEST, Role};
use super::place::{beside, make_room};
use super::staging::{self, View};
use super::unpack::{Form, sniff};
use super::{Backup, Place, Writer, archive, contents, directory, disk, documents};
use crate::files;
use crate::model::digest::sha256;
use crate::model::saved::{Label, Origin};

pub enum Held {
    Nothing,
    Backup(Box<Backup>),
    /// It is encrypted to recipients, and its index tells what it holds.
    Labels(Vec<Label>),
    /// It is damaged, or nothing tells what it holds.
    Unknown,
}

/// Beside an archive that its writer cannot decrypt.
#[derive(Serialize, Deserialize)]
pub struct Index {
    format: u32,
    /// The SHA-256 of the archive's start, which is unlike that of any other.
    archive: String,
    scope: String,
    encryption: Option<String>,
    parts: Vec<Label>,
}

pub struct Shelf<'a> {
    writer: &'a Writer,
    /// A link stays, and what it points to is replaced.
    path: PathBuf,
    /// `None` for an archive. It leaves out `clusterctls`.
    view: Option<View>,
    /// The files that clusterctl has written there.
    clusterctls: View,
    /// An archive has to be read to see whose it is.
    archived: Option<Held>,
    /// It is a folder with other whole namespaces, which are to stay in it.
    pub is_shared: bool,
}

const START: usize = 4096;

/// The directory that a writer of `place` locks.
pub fn directory_of(place: &Place) -> Result<PathBuf> {
    match place {
        Place::Directory(path) => Ok(path.clone()),
        _ => Ok(resolve(place)?.parent().context("it is not the name of a file")?.into()),
    }
}

fn resolve(place: &Place) -> Result<PathBuf> {
    let path = place.path().context("it is a stream")?;
    Ok(fs::canonicalize(path).or_else(|_| path::absolute(path))?)
}

impl<'a> Shelf<'a> {
    /// Refuses a place with anything that a backup of `origin` may not replace. clusterctl adds to whatever a
    /// folder holds, so its scripts `may_share` one with last night's files, or with other namespaces.
    pub fn open(writer: &'a Writer, place: &Place, origin: &Origin) -> Result<Self> {
        let (path, clusterctls) = (resolve(place)?, View::default());
        let mut shelf = Self { writer, path, view: None, clusterctls, archived: None, is_shared: false };
        match place {
            Place::Directory(_) => {
                shelf.open_directory(origin, writer.may_share_folder && place == &writer.place)?
            }
            _ => shelf.archived = Some(shelf.open_archive(origin)?),
        }
        Ok(shelf)
    }

    fn open_directory(&mut self, origin: &Origin, may_share: bool) -> Result<()> {
        let mut view = if self.path.exists() { View::of(&self.path)? } else { View::default() };
        let earlier = view.manifest.as_ref().map(|manifest| &manifest.head.origin.scope);
        let shared = earlier.filter(|earlier| may_share && origin.scope.may_join(earlier)).cloned();
        if may_share && earlier.is_none() {
            self.clusterctls.files =
                view.files.extract_if(.., |name, path| is_clusterctls(name, path)).collect();
        }
        directory::ensure_replaceable(&view, shared.as_ref().unwrap_or(&origin.scope), &origin.source)?;
        self.view = Some(view);
        self.is_shared = shared.is_some();
        Ok(())
    }

    pub fn read(&mut self) -> Result<Held> {
        let view = match &self.view {
            Some(view) if view.manifest.is_some() => view,
            _ if self.is_clusterctls() => &self.clusterctls,
            _ => return Ok(self.archived.take().unwrap_or(Held::Nothing)),
        };
        match directory::read_view(view, &mut Tally::new(self.writer.no_expansion_limit)) {
            Ok(verified) => Ok(Held::Backup(Box::new(verified.into()))),
            Err(error) if self.is_shared => Err(error),
            Err(_) => Ok(Held::Unknown),
        }
    }

    fn open_archive(&self, origin: &Origin) -> Result<Held> {
        let path = &self.path;
        ensure!(!path.is_dir(), "it is a directory, which an archive cannot replace: choose another place");
        if path.metadata().map_or(true, |file| file.is_file() && file.len() == 0) {
            return Ok(Held::Nothing);
        }
        let (form, input) = sniff(Box::new(contents::open(path)?))?;
        if form == Form::Age && self.is_sealed() {
            let mut start = Vec::new();
            input.take(START as u64).read_to_end(&mut start)?;
            let index = files::read(self.index_path(), files::RECORD)
                .ok()
                .and_then(|bytes| Index::parse(&bytes).ok());
            let Some(index) = index.filter(|index| index.archive == sha256(&start)) else {
                return Ok(Held::Unknown);
            };
            ensure!(
                index.scope == origin.subject(),
                "it holds a backup of another scope or management cluster: choose another place"
            );
            return Ok(if index.encryption == self.writer.keys.fingerprint() {
                Held::Labels(index.parts)
            } else {
                Held::Unknown
            });
        }
        let foreign = "the file that is there may be no backup of this scope, so move it away first";
        let backup: Backup =
            archive::read_file(path, &self.writer.keys, &mut Tally::new(self.writer.no_expansion_limit))
                .context(foreign)?
                .into();
        let earlier =
            backup.origin.as_ref().with_context(|| format!("it has no {MANIFEST}")).context(foreign)?;
        earlier.ensure_is_of(&origin.scope, &origin.source)?;
        Ok(Held::Backup(backup.into()))
    }

    fn is_sealed(&self) -> bool {
        !self.writer.keys.is_empty() && !self.writer.keys.can_decrypt()
    }

    fn index_path(&self) -> PathBuf {
        beside(&self.path, ".", ".index")
    }

    pub fn is_clusterctls(&self) -> bool {
        !self.clusterctls.files.is_empty()
    }

    /// Copies what it holds to a new name beside it.
    pub fn set_aside(&self) -> Result<PathBuf> {
        make_room(&self.path)?;
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
        let aside = if self.is_clusterctls() {
            beside(&self.path, "", &format!(".clusterctl-{time}"))
        } else {
            beside(&self.path, &format!("before-{time}-"), "")
        };
        let Some(view) = &self.view else {
            return disk::write_file(&aside, fs::read(&self.path)?).map(|()| aside);
        };
        disk::create_directory(&aside)?;
        staging::recover(&self.path)?;
        let mut files: Vec<_> =
            view.manifest.iter().flat_map(|listed| listed.files().chain([MANIFEST])).collect();
        files.extend(self.clusterctls.files.keys().map(String::as_str));
        // What a kill leaves there must not pass for a backup.
        files.sort_by_key(|file| names::is_of_a_cluster(file));
        for file in files.into_iter().filter(|file| self.path.join(file).is_file()) {
            disk::write_file(&aside.join(file), contents::load_file(&self.path.join(file), Role::Manifest)?)?;
        }
        disk::sync_directory(&aside).map(|()| aside)
    }

    /// Puts a new backup in place of the one that it holds, wholly or not at all. `parts` are its labels.
    pub fn put(&self, batch: &Batch, parts: Vec<Label>) -> Result<()> {
        if let Some(view) = &self.view {
            let mut theirs: Vec<_> = self.clusterctls.files.iter().collect();
            theirs.sort_by_key(|(file, _)| !names::is_of_a_cluster(file));
            theirs.into_iter().try_for_each(|(_, path)| disk::remove_file(path))?;
            return directory::put(&self.path, view, batch);
        }
        let (bytes, directory) =
            (archive::pack(&self.writer.keys, batch)?, self.path.parent().context("it has no parent")?);
        disk::replace_file(directory, &self.path, &bytes)?;
        if self.is_sealed() {
            let (archive, scope) = (sha256(&bytes[..bytes.len().min(START)]), batch.head.origin.subject());
            let index =
                Index { format: FORMAT, archive, scope, encryption: self.writer.keys.fingerprint(), parts };
            disk::replace_file(directory, &self.index_path(), serde_json::to_vec(&index)?)?;
        }
        Ok(())
    }
}

impl Index {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let index: Self = serde_json::from_slice(bytes)?;
        manifest::ensure_known(index.format).map(|()| index)
    }
}

fn is_clusterctls(name: &str, path: &Path) -> bool {
    let objects = || contents::load_file(path, Role::Objects).and_then(|bytes| documents::objects(&bytes));
    names::is_of_an_object(name)
        && matches!(objects().as_deref(), Ok([(key, _)]) if name == names::clusterctls(key))
}

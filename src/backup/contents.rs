//! Takes in the files of a backup, from wherever they come, and holds them to its manifest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::limits::Tally;
use super::manifest::Manifest;
use super::names::{self, MANIFEST, Role};
use super::{Backup, canonical, documents, expansion};
use crate::files;
use crate::model::content::shown;
use crate::model::content::some_of;
use crate::model::digest::sha256;
use crate::model::{Key, packing};

const NOTES: usize = 100;

pub struct Found {
    pub file: String,
    sha256: String,
    json: Value,
}

#[derive(Default)]
pub struct Contents {
    pub manifest: Option<Manifest>,
    pub objects: BTreeMap<Key, Found>,
    newest_file: Option<SystemTime>,
    notes: Vec<String>,
    unlisted_notes: usize,
}

/// Contents that agree with their manifest, if they have one.
#[derive(Default)]
pub struct Verified(pub Contents);

/// Looks before it opens, since opening a pipe would wait for ever.
pub fn open(path: &Path) -> Result<File> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

pub fn load_file(path: &Path, role: Role) -> Result<Vec<u8>> {
    let file = open(path)?;
    files::load(&file, file.metadata()?.len(), role.limit())
}

impl Contents {
    pub fn note(&mut self, note: String) {
        if self.notes.len() < NOTES {
            self.notes.push(note);
        } else {
            self.unlisted_notes += 1;
        }
    }

    pub fn pass_over(&mut self, name: &str, reason: &str) {
        self.note(format!("passed over {}: {reason}", shown(name)));
    }

    pub fn add_objects(
        &mut self,
        name: &str,
        bytes: &[u8],
        modified: Option<SystemTime>,
        tally: &mut Tally,
    ) -> Result<()> {
        let file = shown(name);
        let objects = documents::objects_within(bytes, &mut tally.expansion).with_context(|| file.clone())?;
        if objects.is_empty() {
            // clusterctl leaves an empty file when the disk fills.
            ensure!(!names::is_of_an_object(name), "{file} is named for an object, but holds none");
            self.pass_over(name, "it holds no Kubernetes object");
            return Ok(());
        }
        self.newest_file = self.newest_file.max(modified);
        for (key, mut json) in objects {
            tally.add_object().with_context(|| file.clone())?;
            let text = canonical::encode(&json).with_context(|| format!("{key} in {file}"))?;
            let sha256 = sha256(&text);
            packing::pack(&mut json);
            tally.expansion.add_memory(expansion::weight(&json) + expansion::PER_OBJECT)?;
            match self.objects.get(&key) {
                Some(first) if first.sha256 == sha256 => {
                    self.note(format!("{key} is in both {} and {file}, and is taken once", first.file));
                }
                Some(first) => bail!("{} and {file} hold differing copies of {key}: remove one", first.file),
                None => drop(self.objects.insert(key, Found { file: file.clone(), sha256, json })),
            }
        }
        Ok(())
    }

    pub fn verify(self) -> Result<Verified> {
        let Some(Manifest { entries, .. }) = &self.manifest else {
            let notes = self.notes.iter().take(3).map(|note| format!("; {note}"));
            let is_archive =
                |note: &String| [".tar.zst: ", ".age: "].iter().any(|ending| note.contains(ending));
            let hint = if self.notes.iter().any(is_archive) {
                "; if you mean an archive in it, give that file's path"
            } else {
                ""
            };
            ensure!(!self.objects.is_empty(), "it holds no objects{hint}{}", notes.collect::<String>());
            return Ok(Verified(self));
        };
        let (mut changed, mut unlisted) = (Vec::new(), Vec::new());
        for (key, found) in &self.objects {
            match entries.get(key) {
                Some(entry) if entry.sha256 == found.sha256 => {}
                Some(_) => changed.push(format!("{key} in {}", found.file)),
                None => unlisted.push(format!("{key} in {}", found.file)),
            }
        }
        let missing = entries.values().filter(|entry| !self.objects.contains_key(&entry.key));
        let missing = missing.map(|entry| shown(&format!("{} in {}", entry.key, entry.file)));
        let faults = [("wrong checksum", changed), ("missing", missing.collect()), ("not listed", unlisted)];
        let faults = faults.iter().filter(|(_, objects)| !objects.is_empty());
        let faults: Vec<_> =
            faults.map(|(fault, objects)| format!("{fault}: {}", some_of(objects))).collect();
        ensure!(faults.is_empty(), "it does not match {MANIFEST}; {}", faults.join("; "));
        Ok(Verified(self))
    }
}

impl Verified {
    /// Adds the next archive of a series, whose objects take the place of their earlier copies.
    pub fn add(&mut self, part: &str, Self(later): Self) -> Result<()> {
        let manifest = later.manifest.with_context(|| format!("it has no {MANIFEST}"))?;
        Manifest::add(&mut self.0.manifest, manifest)?;
        let place =
            |(key, found): (Key, Found)| (key, Found { file: format!("{part}/{}", found.file), ..found });
        self.0.objects.extend(later.objects.into_iter().map(place));
        self.0.newest_file = self.0.newest_file.max(later.newest_file);
        for note in later.notes {
            self.0.note(format!("{part}: {note}"));
        }
        Ok(())
    }
}

impl From<Verified> for Backup {
    fn from(Verified(mut contents): Verified) -> Self {
        if contents.unlisted_notes > 0 {
            contents.notes.push(format!("and {} more notes", contents.unlisted_notes));
        }
        Self {
            origin: contents.manifest.map(Manifest::into_origin),
            objects: contents.objects.into_values().map(|found| (found.file, found.json)).collect(),
            newest_file: contents.newest_file,
            generation: None,
            notes: contents.notes,
        }
    }
}

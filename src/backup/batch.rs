//! Objects that are about to be written, each with its file and checksum.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::limits::Tally;
use super::manifest::{self, Entry, Head, Maker};
use super::{canonical, documents, names};
use crate::model::digest::sha256;
use crate::model::saved::Origin;
use crate::model::{Key, Object};

pub struct Batch<'a> {
    pub head: Head,
    /// An object is encoded again as it is written, so that a fleet is not in memory twice.
    pub files: Vec<(Entry, &'a Object)>,
}

/// What a file holds, as far as one object is concerned.
#[derive(PartialEq)]
pub enum Slot {
    Free,
    ItsEarlierCopy,
    Taken,
}

impl<'a> Batch<'a> {
    pub fn new(origin: &Origin, made_by: Maker, objects: &'a [Object]) -> Result<Self> {
        Self::among_earlier_files(origin, made_by, objects, |_, _| Slot::Free)
    }

    /// An object keeps the file that it has, or there would be two copies of it.
    pub fn among_earlier_files(
        origin: &Origin,
        made_by: Maker,
        objects: &'a [Object],
        slot: impl Fn(&Key, &str) -> Slot,
    ) -> Result<Self> {
        let mut by_key = BTreeMap::new();
        for object in objects {
            let key = documents::key_of(object.json()).with_context(|| object.key.to_string())?;
            let twin = by_key.insert(key, object);
            ensure!(
                twin.is_none_or(|twin| twin.json() == object.json()),
                "there are two differing copies of {}",
                object.key
            );
        }
        let (mut tally, mut taken, mut files) = (Tally::default(), HashSet::new(), Vec::new());
        for (key, object) in by_key {
            let text = canonical::encode(&object.whole()).with_context(|| key.to_string())?;
            tally.add_file(text.len() as u64)?;
            tally.add_object()?;
            let choices = names::plain(&key).into_iter().chain([names::unique(&key)]);
            let choices: Vec<_> = choices.map(|file| (slot(&key, &file), file)).collect();
            let earlier = choices.iter().find(|(slot, _)| *slot == Slot::ItsEarlierCopy);
            let is_free = |(slot, file): &&(Slot, String)| {
                *slot == Slot::Free && !taken.contains(&file.to_ascii_lowercase())
            };
            let (_, file) = (earlier.or_else(|| choices.iter().find(is_free)))
                .with_context(|| format!("{} is in the way of {key}", names::unique(&key)))?;
            let file = file.clone();
            taken.insert(file.to_ascii_lowercase());
            let paused_by_user = origin.paused_by_user.contains(&object.key);
            files.push((Entry { file, key, sha256: sha256(&text), paused_by_user }, object));
        }
        Ok(Self { head: Head { made_by, origin: origin.clone() }, files })
    }

    /// After a backup's first part, each repeats only the kinds that it uses, and no CRD.
    pub fn drop_unused_kinds(&mut self) {
        self.head.origin.crds.clear();
        self.head.origin.kinds.retain(|kind| self.files.iter().any(|(entry, _)| kind.has(&entry.key)));
    }

    pub fn section(&self) -> Result<String> {
        manifest::section(&self.head, self.files.iter().map(|(entry, _)| entry))
    }

    pub fn manifest(&self) -> Result<String> {
        Ok(manifest::title() + &self.section()?)
    }
}

//! Many backups in a folder or a bucket. docs/repository-format.md has the format, and says why neither
//! a kill nor a second writer can damage it.

mod choice;
mod generation;
mod label;
mod location;
mod prune;
mod reader;
mod retention;
mod store;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
pub use choice::{Wanted, choose};
use futures::{StreamExt, TryStreamExt, stream};
use generation::{FORMAT, Part};
pub use generation::{Generation, Listed, State};
use k8s_openapi::jiff::Timestamp;
pub use label::{Fingerprint, Label, fingerprint};
pub use location::Location;
pub use prune::{Pruned, prune};
pub use reader::Reader;
pub use retention::Policy;
use serde_json::{Value, json};
use store::{DATA, GENERATIONS, Listing, Store};
pub use writer::{Commit, Outlook, Writer};

use crate::sync::Locked;

pub const MARKER: &str = "capi-move.repository";
/// How many files are read or written at a time.
pub const SIDE_BY_SIDE: usize = 8;

/// How often a reader starts again when a prune takes what it is reading.
pub const RACES: usize = 3;

pub struct Repository {
    pub location: Location,
    store: Store,
    known: Mutex<Known>,
}

/// An index never changes, so it is read once. Most parts are in many generations, and are held once.
#[derive(Default)]
struct Known {
    generations: HashMap<String, Arc<Generation>>,
    parts: HashSet<Arc<Part>>,
}

/// What the repository held a moment ago.
pub struct Contents {
    /// The oldest first, with those that a writer has begun and not finished.
    pub listed: Vec<Listed>,
    /// Why each of the other indexes cannot be read.
    pub unreadable: Vec<String>,
}

impl Contents {
    pub fn finished(&self) -> impl DoubleEndedIterator<Item = &Listed> {
        self.listed.iter().filter(|listed| listed.state != State::Unfinished)
    }

    pub fn latest_of_each_scope(&self) -> BTreeMap<&str, &Generation> {
        self.finished().map(|listed| (listed.generation.scope.as_str(), &*listed.generation)).collect()
    }
}

impl Repository {
    pub async fn open(location: &Location) -> Result<Self> {
        let repository = Self::at(location, Store::open(location)?);
        ensure!(
            repository.is_marked().await?,
            "{location} is no repository, as it has no {MARKER}: check the address, or make one with `backup --repo`"
        );
        Ok(repository)
    }

    /// Opens it, and makes it first if need be.
    pub async fn create(location: &Location) -> Result<Self> {
        let repository = Self::at(location, Store::create(location)?);
        repository.mark().await.map(|()| repository)
    }

    fn at(location: &Location, store: Store) -> Self {
        Self { location: location.clone(), store, known: Mutex::default() }
    }

    async fn mark(&self) -> Result<()> {
        if !self.is_marked().await? {
            self.store.put(MARKER, format!("{}\n", json!({ "format": FORMAT })).into_bytes()).await?;
        }
        Ok(())
    }

    async fn is_marked(&self) -> Result<bool> {
        let Some(marker) = self.store.get(MARKER).await? else { return Ok(false) };
        match serde_json::from_slice::<Value>(&marker).ok().and_then(|marker| marker["format"].as_u64()) {
            Some(format) => generation::ensure_known(format).with_context(|| self.location.to_string())?,
            None => bail!(
                "{MARKER} in {} is damaged; it should hold {}",
                self.location,
                json!({ "format": FORMAT })
            ),
        }
        Ok(true)
    }

    pub async fn contents(&self) -> Result<Contents> {
        let mut files = self.store.list(GENERATIONS).await?;
        for _ in 0..RACES {
            let contents = self.contents_of(&files).await?;
            let indexes = files.keys().filter_map(|name| generation::id_of_index(name)).count();
            let is_sound = |listed: &&Listed| listed.state != State::Damaged;
            if contents.listed.iter().filter(is_sound).count() + contents.unreadable.len() == indexes {
                return Ok(contents);
            }
            // What is pruned while it is being looked at seems damaged.
            let earlier = std::mem::replace(&mut files, self.store.list(GENERATIONS).await?);
            if earlier.keys().all(|name| files.contains_key(name)) {
                return Ok(contents);
            }
        }
        self.contents_of(&files).await
    }

    async fn contents_of(&self, files: &Listing) -> Result<Contents> {
        // After `files`, since a generation's parts are stored before it is.
        let data = self.store.list(DATA).await?;
        let ids: HashMap<_, _> = files
            .iter()
            .filter_map(|(name, file)| Some((generation::id_of_index(name)?, file.modified)))
            .collect();
        let reads = stream::iter(&ids)
            .map(|(id, &stored)| self.generation(id, stored))
            .buffer_unordered(SIDE_BY_SIDE);
        let mut contents = Contents { listed: Vec::new(), unreadable: Vec::new() };
        for read in reads.try_collect::<Vec<_>>().await?.into_iter().flatten() {
            match read {
                Ok(generation) => contents.listed.push(Listed::new(generation, files, &data)),
                Err(cause) => contents.unreadable.push(cause),
            }
        }
        contents.listed.sort_by(|one, other| one.generation.order().cmp(&other.generation.order()));
        let known = &mut *self.known.locked();
        known.generations.retain(|id, _| ids.contains_key(id.as_str()));
        known.parts.retain(|part| Arc::strong_count(part) > 1);
        Ok(contents)
    }

    /// `None` if it has just been pruned. The inner error is the index's fault, and the outer the store's.
    async fn generation(&self, id: &str, stored: i64) -> Result<Option<Result<Arc<Generation>, String>>> {
        if let Some(known) = self.known.locked().generations.get(id) {
            return Ok(Some(Ok(known.clone())));
        }
        let name = generation::index_file(id);
        let parse = |bytes: bytes::Bytes| match Generation::decode(id, &bytes) {
            Ok(generation) => Ok(self.remember(generation.stored_at(stored, Timestamp::now()))),
            Err(error) => Err(format!("{name}: {error:#}")),
        };
        Ok(self.store.get(&name).await?.map(parse))
    }

    fn remember(&self, mut generation: Generation) -> Arc<Generation> {
        let known = &mut *self.known.locked();
        for part in &mut generation.parts {
            match known.parts.get(part) {
                Some(same) => *part = same.clone(),
                None => drop(known.parts.insert(part.clone())),
            }
        }
        let generation = Arc::new(generation);
        known.generations.insert(generation.id.clone(), generation.clone());
        generation
    }

    pub async fn has(&self, generation: &Generation) -> Result<bool> {
        self.store.has(&generation.head_file()).await
    }

    /// How many bytes this run has written.
    pub fn sent(&self) -> u64 {
        self.store.sent()
    }
}

//! Many backups in a folder or a bucket. docs/repository-format.md has the format, and says why neither
//! a kill nor a second writer can damage it.

mod changes;
mod choice;
mod claims;
pub mod fingerprint;
mod generation;
mod history;
mod prune;
mod pulse;
mod reader;
mod retention;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
pub use changes::{Changes, ClusterNames};
pub use choice::{Chosen, Wanted, choose};
pub use claims::{Claimant, Claims};
use futures::{StreamExt, TryStreamExt, stream};
use generation::{FORMAT, Part, Versioned};
pub use generation::{Generation, Listed, State};
pub use history::History;
use k8s_openapi::jiff::Timestamp;
pub use prune::{Pruned, prune};
pub use pulse::{BEAT, Currency, Pulse, Sign, last_current};
pub use reader::{DamagedHead, Reader};
pub use retention::Policy;
use serde_json::json;
use tracing::warn;
pub use writer::{Commit, Writer};

use crate::api::Limits;
use crate::backup::{Joining, Keys, create_directory};
use crate::store::{LARGEST_FILE, Listing, Location, SIDE_BY_SIDE, Store, Stored};
use crate::sync::Locked;

pub const MARKER: &str = "capi-move.repository";
const GENERATIONS: &str = "generations";
const DATA: &str = "data";

/// How often a reader starts again when a prune takes what it is reading.
pub const RACES: usize = 3;

pub struct Repository {
    store: Store,
    known: Mutex<Known>,
}

/// An index never changes, so it is read once. Most parts are in many generations, and are held once.
#[derive(Default)]
struct Known {
    generations: HashMap<String, (Stored, Arc<Generation>)>,
    parts: HashSet<Arc<Part>>,
    /// Whether each file that has been read back was intact, as it was listed then.
    verdicts: HashMap<String, (Stored, bool)>,
}

/// What the repository held a moment ago.
pub struct Contents {
    /// The oldest first, with those that a writer has begun and not finished.
    pub listed: Vec<Listed>,
    /// Why each of the other indexes cannot be read, and when it was stored.
    pub unreadable: Vec<(String, Timestamp)>,
    files: Listing,
}

impl Contents {
    pub fn finished(&self) -> impl DoubleEndedIterator<Item = &Listed> {
        self.listed.iter().filter(|listed| listed.state != State::Unfinished)
    }

    /// The finished ones.
    pub fn of_scope(&self, scope: &str) -> impl DoubleEndedIterator<Item = &Listed> {
        self.finished().filter(move |listed| listed.generation.scope == scope)
    }

    pub fn latest_of_each_scope(&self) -> BTreeMap<&str, &Generation> {
        self.finished().map(|listed| (listed.generation.scope.as_str(), &*listed.generation)).collect()
    }
}

impl Repository {
    pub async fn open(location: &Location, limits: Limits) -> Result<Self> {
        let repository = Self { store: Store::new(location, limits), known: Mutex::default() };
        ensure!(
            repository.is_marked().await?,
            "{location} is no repository, as it has no {MARKER}: check the address, or make one with `backup --repo`"
        );
        Ok(repository)
    }

    /// Opens it, and makes it first if need be.
    pub async fn create(location: &Location, limits: Limits) -> Result<Self> {
        if let Location::Folder(path) = location {
            [GENERATIONS, DATA].iter().try_for_each(|folder| create_directory(&path.join(folder)))?;
        }
        let repository = Self { store: Store::new(location, limits), known: Mutex::default() };
        repository.mark().await.map(|()| repository)
    }

    pub fn location(&self) -> &Location {
        &self.store.location
    }

    async fn mark(&self) -> Result<()> {
        if !self.is_marked().await? {
            self.store.put(MARKER, format!("{}\n", json!({ "format": FORMAT })).into_bytes()).await?;
        }
        Ok(())
    }

    async fn is_marked(&self) -> Result<bool> {
        let Some(marker) = self.store.get(MARKER).await? else { return Ok(false) };
        match serde_json::from_slice::<Versioned>(&marker).ok().map(|marker| marker.format) {
            Some(format) => generation::ensure_known(format).with_context(|| self.location().to_string())?,
            None => bail!(
                "{MARKER} in {} is damaged; it should hold {}",
                self.location(),
                json!({ "format": FORMAT })
            ),
        }
        Ok(true)
    }

    /// It is another whenever a generation has come or gone, and costs far less than the contents.
    pub async fn glance(&self) -> Result<BTreeSet<String>> {
        Ok(self.store.list(GENERATIONS).await?.into_keys().collect())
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
        let mut contents =
            Contents { listed: Vec::new(), unreadable: Vec::new(), files: self.store.list(DATA).await? };
        contents.files.extend(files.clone());
        let ids: HashMap<_, _> =
            files.iter().filter_map(|(path, file)| Some((generation::id_of_index(path)?, *file))).collect();
        let reads =
            stream::iter(&ids).map(|(id, &file)| self.generation(id, file)).buffer_unordered(SIDE_BY_SIDE);
        for read in reads.try_collect::<Vec<_>>().await?.into_iter().flatten() {
            match read {
                Ok(generation) => contents.listed.push(self.listed(generation, &contents.files)),
                Err(unreadable) => contents.unreadable.push(unreadable),
            }
        }
        contents.listed.sort_by(|one, other| one.generation.order().cmp(&other.generation.order()));
        let known = &mut *self.known.locked();
        known.generations.retain(|id, _| ids.contains_key(id.as_str()));
        known.parts.retain(|part| Arc::strong_count(part) > 1);
        known.verdicts.retain(|path, (then, _)| contents.files.get(path) == Some(then));
        Ok(contents)
    }

    fn listed(&self, generation: Arc<Generation>, files: &Listing) -> Listed {
        let (verdicts, head) = (&self.known.locked().verdicts, generation.head_file());
        let is_lost = |path: &String, bytes: Option<u64>| match files.get(path) {
            Some(file)
                if (1..=LARGEST_FILE).contains(&file.bytes)
                    && bytes.is_none_or(|bytes| bytes == file.bytes) =>
            {
                verdicts.get(path) == Some(&(*file, false))
            }
            _ => true,
        };
        let own =
            generation.parts.iter().map(|part| (part.path(), Some(part.bytes))).chain([(head.clone(), None)]);
        let lost: HashSet<_> =
            own.filter(|(path, bytes)| is_lost(path, *bytes)).map(|(path, _)| path).collect();
        let state = match (files.contains_key(&head), lost.is_empty(), generation.complete) {
            (false, ..) => State::Unfinished,
            (true, false, _) => State::Damaged,
            (true, true, false) => State::Incomplete,
            (true, true, true) => State::Good,
        };
        Listed { generation, state, lost }
    }

    /// Reads back the files of the `wanted` generations that this run has yet to read as they are now, and marks
    /// what is damaged. Returns whether it has found any more damage.
    async fn read_back(&self, contents: &mut Contents, wanted: impl Fn(&Generation) -> bool) -> Result<bool> {
        let mut digests = HashMap::new();
        for listed in contents.finished().filter(|listed| wanted(&listed.generation)) {
            digests.extend(listed.intact_parts().map(|part| (part.path(), Some(part.digest().to_owned()))));
            let (generation, head) = (&listed.generation, listed.generation.head_file());
            if generation.can_be_read_back() && !listed.lost.contains(&head) {
                digests.insert(head, generation.head.clone());
            }
        }
        digests.retain(|path, _| !self.known.locked().verdicts.contains_key(path));
        let files = &contents.files;
        let is_damaged = async |(path, digest): (String, Option<String>)| {
            let is_intact = self.store.get(&path).await?.is_some_and(|bytes| match digest {
                Some(digest) => generation::digest(&bytes) == digest,
                None => Joining::new(Keys::default(), false).add(&path, &bytes).is_ok(),
            });
            if !is_intact {
                warn!("{path} is damaged, and with it each generation that has it");
            }
            self.known.locked().verdicts.extend(files.get(&path).map(|file| (path, (*file, is_intact))));
            anyhow::Ok(!is_intact)
        };
        let damage: Vec<_> =
            stream::iter(digests).map(is_damaged).buffer_unordered(SIDE_BY_SIDE).try_collect().await?;
        if damage.contains(&true) {
            for listed in &mut contents.listed {
                *listed = self.listed(listed.generation.clone(), files);
            }
        }
        Ok(damage.contains(&true))
    }

    /// Has some files read back again, since a disk can rot with no sign in a listing.
    pub fn distrust(&self, files: usize) {
        let verdicts = &mut self.known.locked().verdicts;
        let intact = verdicts.iter().filter(|(_, (_, is_intact))| *is_intact).map(|(path, _)| path.clone());
        for path in fastrand::choose_multiple(intact, files) {
            verdicts.remove(&path);
        }
    }

    /// `None` if it has just been pruned. The inner error is the index's fault, and the outer the store's.
    async fn generation(
        &self,
        id: &str,
        file: Stored,
    ) -> Result<Option<Result<Arc<Generation>, (String, Timestamp)>>> {
        let path = generation::index_file(id);
        if let Some((_, known)) = self.known.locked().generations.get(id).filter(|(then, _)| *then == file) {
            return Ok(Some(Ok(known.clone())));
        }
        let bytes =
            if file.bytes <= LARGEST_FILE { self.store.get(&path).await? } else { Some(Default::default()) };
        Ok(bytes.map(|bytes| match Generation::decode(id, &bytes) {
            Ok(generation) => Ok(self.remember(generation.stored_at(file.modified), file)),
            Err(error) => Err((format!("{path}: {error:#}"), file.modified)),
        }))
    }

    fn remember(&self, mut generation: Generation, file: Stored) -> Arc<Generation> {
        let known = &mut *self.known.locked();
        for part in &mut generation.parts {
            match known.parts.get(part) {
                Some(same) => *part = same.clone(),
                None => drop(known.parts.insert(part.clone())),
            }
        }
        let generation = Arc::new(generation);
        known.generations.insert(generation.id.clone(), (file, generation.clone()));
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

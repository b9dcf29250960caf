//! The source's objects as the watches have shown them, and what has changed since the last round.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::model::capi;
use crate::model::rules::Relation;
use crate::model::{Key, Kind, Object, marks};
use crate::repository::fingerprint::{Fingerprint, fingerprint};

/// A controller's step is several writes, so a round waits for a lull, but not for long.
const LULL: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// Stands for a UID, or for a name in a namespace. Two that collide cost a needless plan.
pub type Token = u64;

pub fn token(namespace: &str, name: &str) -> Token {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((namespace, name))
}

/// A reference does not say whether its kind has namespaces.
pub fn tokens(key: &Key) -> [Token; 2] {
    [token(&key.namespace, &key.name), token("", &key.name)]
}

/// One object. As parsed JSON, a fleet would take ten times the memory.
pub struct Entry {
    pub kind: Arc<Kind>,
    pub name: Arc<str>,
    pub uid: Box<str>,
    pub version: Box<str>,
    pub fingerprint: Fingerprint,
    /// The Cluster that it says it is part of.
    pub cluster: Option<Box<str>>,
    /// The UIDs of its owners.
    pub owners: Box<[Token]>,
    pub is_journal: bool,
    /// The names of what may take it along: its owners, its Cluster, and what it belongs to.
    ties: Box<[Token]>,
    /// In zstd. Of a Secret or a ConfigMap, only the outline.
    json: Box<[u8]>,
}

impl Entry {
    pub fn new(object: &Object, json: &[u8]) -> Result<Self> {
        let (key, named) = (&object.key, capi::named_cluster(object));
        let cluster = capi::cluster_name(object).or(named.as_ref().map(|cluster| cluster.name.as_str()));
        let holders = object
            .links()
            .iter()
            .filter(|link| link.relation == Relation::BelongsTo)
            .map(|link| link.key.clone());
        let ties = object.owners().map(|owner| owner.key(&key.namespace)).chain(holders).chain(named.clone());
        let is_paused_by_user = marks::paused_by_user(object);
        Ok(Self {
            kind: object.kind.clone(),
            name: key.name.as_str().into(),
            uid: object.uid().into(),
            version: object.resource_version().into(),
            fingerprint: fingerprint(object, is_paused_by_user),
            cluster: cluster.map(Into::into),
            owners: object.owners().map(|owner| token("", owner.uid())).collect(),
            is_journal: object.label(marks::JOURNAL).is_some(),
            ties: ties
                .flat_map(|key| tokens(&key))
                .chain(cluster.map(|name| token(&key.namespace, name)))
                .collect(),
            // Copied, since the compressor's buffer has room for the worst case.
            json: zstd::bulk::compress(json, 1)?.as_slice().into(),
        })
    }

    pub fn object(&self) -> Result<Object> {
        Ok(Object::new(&self.kind, serde_json::from_slice(&zstd::decode_all(&*self.json)?)?))
    }
}

/// One namespace's objects by name.
type Shelf = BTreeMap<Arc<str>, Vec<Arc<Entry>>>;

/// Cheap to clone, so that a round has the objects of one moment while the watches go on.
#[derive(Clone, Default)]
pub struct Contents(BTreeMap<String, Arc<Shelf>>);

impl Contents {
    pub fn named(&self, namespace: &str, name: &str) -> &[Arc<Entry>] {
        self.0.get(namespace).and_then(|shelf| shelf.get(name)).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Entry>> {
        self.named(&key.namespace, &key.name).iter().find(|entry| entry.kind.has(key))
    }

    pub fn referent(&self, key: &Key) -> Option<&Arc<Entry>> {
        self.get(key).or_else(|| self.get(&key.cluster_scoped()))
    }

    pub fn within(&self, namespace: &str) -> impl Iterator<Item = &Arc<Entry>> + use<'_> {
        self.0.get(namespace).into_iter().flat_map(|shelf| shelf.values().flatten())
    }

    pub fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.namespaces().flat_map(|namespace| self.within(namespace))
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }
}

#[derive(Default)]
pub struct Changes {
    /// The names of the changed objects, and of what may take them along.
    pub touched: HashSet<Token>,
    /// The names of those that were created or deleted, and the namespaces of all.
    pub came_or_went: HashSet<Token>,
    pub namespaces: BTreeSet<String>,
    /// When the first and the last came.
    times: Option<(Instant, Instant)>,
}

#[derive(Clone, PartialEq)]
pub enum Watching {
    /// It has yet to be listed, or that has failed. Its objects may be out of date, so nothing is stored.
    Behind(Option<String>),
    /// But for these namespaces, each with the reason why it cannot be read.
    Live(BTreeMap<String, String>),
    /// RBAC hides it. The other kinds are stored all the same.
    Forbidden(String),
}

#[derive(Default)]
pub struct Cache {
    contents: Contents,
    changes: Changes,
    /// By resource.
    pub watching: BTreeMap<String, Watching>,
    /// Of any listing or watch. It holds the words of a refusal by RBAC.
    pub first_failure: Option<Result<(), String>>,
    /// Counts the events after which the kinds may be others.
    pub redefinitions: u64,
}

impl Cache {
    pub fn has_version(&self, key: &Key, uid: &str, version: &str) -> bool {
        self.contents.get(key).is_some_and(|entry| *entry.uid == *uid && *entry.version == *version)
    }

    pub fn has_any(&self, kind: &Kind) -> bool {
        self.contents.entries().any(|entry| *entry.kind == *kind)
    }

    pub fn put(&mut self, namespace: &str, entry: Entry) {
        let entry = Arc::new(entry);
        let shelf = Arc::make_mut(self.contents.0.entry(namespace.into()).or_default());
        let namesakes = shelf.entry(entry.name.clone()).or_default();
        let old = namesakes.extract_if(.., |other| other.kind == entry.kind).next();
        namesakes.reserve_exact(1);
        namesakes.push(entry.clone());
        if old.as_ref().is_none_or(|old| old.fingerprint != entry.fingerprint) {
            self.note(namespace, &entry, old.is_none_or(|old| old.uid != entry.uid));
        }
    }

    pub fn remove(&mut self, key: &Key) {
        let Some(entry) = self.contents.get(key).cloned() else { return };
        if let Some(shelf) = self.contents.0.get_mut(&key.namespace).map(Arc::make_mut) {
            let mut namesakes = shelf.remove(&entry.name).unwrap_or_default();
            namesakes.retain(|other| other.kind != entry.kind);
            shelf.extend((!namesakes.is_empty()).then(|| (entry.name.clone(), namesakes)));
            if shelf.is_empty() {
                self.contents.0.remove(&key.namespace);
            }
        }
        self.note(&key.namespace, &entry, true);
    }

    /// Removes the objects of a kind whose UIDs a listing has not shown.
    pub fn keep_only(&mut self, kind: &Kind, uids: &HashSet<Token>) {
        let is_gone = |entry: &&Arc<Entry>| *entry.kind == *kind && !uids.contains(&token("", &entry.uid));
        let gone = self.contents.namespaces().flat_map(|namespace| {
            self.contents.within(namespace).filter(is_gone).map(|entry| kind.key(namespace, &entry.name))
        });
        gone.collect::<Vec<_>>().iter().for_each(|key| self.remove(key));
    }

    fn note(&mut self, namespace: &str, entry: &Entry, came_or_went: bool) {
        let (changes, own, now) = (&mut self.changes, token(namespace, &entry.name), Instant::now());
        changes.touched.extend(entry.ties.iter().chain([&own]));
        changes.came_or_went.extend(came_or_went.then_some(own));
        changes.namespaces.insert(namespace.into());
        changes.times = Some((changes.times.map_or(now, |(first, _)| first), now));
        // A new identity shows where its controller runs, and the inventory has the providers' versions.
        if (came_or_went && namespace.is_empty()) || entry.kind.group == capi::CLUSTERCTL {
            self.redefinitions += 1;
        }
    }

    pub fn has_changes(&self) -> bool {
        self.changes.times.is_some()
    }

    pub fn is_listed(&self) -> bool {
        !self.watching.values().any(|watching| matches!(watching, Watching::Behind(_)))
    }

    pub fn trouble(&self) -> Option<String> {
        self.watching.values().find_map(|watching| match watching {
            Watching::Behind(cause) => cause.clone(),
            Watching::Forbidden(cause) => Some(cause.clone()),
            Watching::Live(_) => None,
        })
    }

    pub fn unread(&self) -> BTreeMap<String, String> {
        let unread = self.watching.values().filter_map(|watching| match watching {
            Watching::Live(unread) => Some(unread.clone()),
            Watching::Behind(_) | Watching::Forbidden(_) => None,
        });
        unread.flatten().collect()
    }

    /// The objects and the changes for a round, if it is time for one. `is_urgent` waits for no lull, and `is_owed`
    /// for no change.
    pub fn take_if_due(&mut self, is_urgent: bool, is_owed: bool) -> Option<(Contents, Changes)> {
        let has_settled =
            |(first, last): (Instant, Instant)| last.elapsed() > LULL || first.elapsed() > LONGEST_WAIT;
        let is_due = self.is_listed() && (is_urgent || self.changes.times.map_or(is_owed, has_settled));
        is_due.then(|| (self.contents.clone(), std::mem::take(&mut self.changes)))
    }
}

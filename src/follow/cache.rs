//! What the follower keeps of each object, and what has changed since the last round. It keeps no Secret's values.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::api::{self, Keeper, Store};
use crate::model::capi;
use crate::model::rules::Relation;
use crate::model::{Key, Object, marks};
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

pub type Cache = Store<Notes>;
pub type Contents = api::Contents<Detail>;
/// Its Cluster is the one that it says it is part of.
pub type Entry = api::Entry<Detail>;

/// As parsed JSON, a fleet would take ten times the memory.
pub struct Detail {
    pub fingerprint: Fingerprint,
    /// The UIDs of its owners.
    pub owners: Box<[Token]>,
    pub is_journal: bool,
    pub is_paused_by_user: bool,
    /// The names of what may take it along: its owners, its Cluster, and what it belongs to.
    ties: Box<[Token]>,
    /// In zstd. Of a Secret or a ConfigMap, only the outline.
    json: Box<[u8]>,
}

impl Entry {
    pub fn object(&self) -> Result<Object> {
        Ok(Object::new(&self.kind, serde_json::from_slice(&zstd::decode_all(&*self.detail.json)?)?))
    }
}

impl Keeper for Notes {
    type Detail = Detail;

    fn entry(object: &Object) -> Result<Option<Entry>> {
        let (key, named) = (&object.key, capi::named_cluster(object));
        let cluster = capi::cluster_name(object).or(named.as_ref().map(|cluster| cluster.name.as_str()));
        let holders = object
            .links()
            .iter()
            .filter(|link| link.relation == Relation::BelongsTo)
            .map(|link| link.key.clone());
        let ties = object.owners().map(|owner| owner.key(&key.namespace)).chain(holders).chain(named.clone());
        let is_paused_by_user = marks::paused_by_user(object);
        let detail = Detail {
            fingerprint: fingerprint(object, is_paused_by_user),
            owners: object.owners().map(|owner| token("", owner.uid())).collect(),
            is_journal: object.label(marks::JOURNAL).is_some(),
            is_paused_by_user,
            ties: ties
                .flat_map(|key| tokens(&key))
                .chain(cluster.map(|name| token(&key.namespace, name)))
                .collect(),
            // Copied, since the compressor's buffer has room for the worst case.
            json: zstd::bulk::compress(&serde_json::to_vec(object.json())?, 1)?.as_slice().into(),
        };
        Ok(Some(Entry::new(object, cluster, detail)))
    }

    fn note(&mut self, namespace: &str, old: Option<&Entry>, new: Option<&Entry>) {
        let (entry, came_or_went) = match (old, new) {
            (None, None) => return,
            (Some(old), Some(new)) if old.detail.fingerprint == new.detail.fingerprint => return,
            (Some(old), Some(new)) => (new, old.uid != new.uid),
            (Some(entry), None) | (None, Some(entry)) => (entry, true),
        };
        let (changes, own, now) = (&mut self.changes, token(namespace, &entry.name), Instant::now());
        changes.touched.extend(entry.detail.ties.iter().chain([&own]));
        if came_or_went {
            changes.came_or_went.insert(own);
        }
        changes.namespaces.insert(namespace.into());
        changes.times = Some((changes.times.map_or(now, |(first, _)| first), now));
        // A new identity shows where its controller runs, and the inventory has the providers' versions.
        if (came_or_went && namespace.is_empty()) || entry.kind.group == capi::CLUSTERCTL {
            self.redefinitions += 1;
        }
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
pub struct Notes {
    changes: Changes,
    /// By resource.
    pub watching: BTreeMap<String, Watching>,
    /// Of any listing or watch. It holds the words of a refusal by RBAC.
    pub first_failure: Option<Result<(), String>>,
    /// Counts the events after which the kinds may be others.
    pub redefinitions: u64,
    pub has_listed_clusters: bool,
}

impl Notes {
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
}

impl Cache {
    /// As they were last seen. `None` until they have been listed, since no Cluster must pass for absent.
    pub fn clusters(&self) -> Option<Vec<Arc<Entry>>> {
        let contents = self.contents();
        let entries = contents.namespaces().flat_map(|namespace| contents.within(namespace));
        let clusters = entries.filter(|entry| entry.kind.is(capi::CLUSTER)).cloned();
        self.keeper.has_listed_clusters.then(|| clusters.collect())
    }

    /// The objects and the changes for a round, if it is time for one. `is_urgent` waits for no lull, and `is_owed`
    /// for no change.
    pub fn take_if_due(&mut self, is_urgent: bool, is_owed: bool) -> Option<(Contents, Changes)> {
        let has_settled =
            |(first, last): (Instant, Instant)| last.elapsed() > LULL || first.elapsed() > LONGEST_WAIT;
        let is_due = is_urgent || self.keeper.changes.times.map_or(is_owed, has_settled);
        if !is_due || !self.keeper.is_listed() {
            return None;
        }
        Some((self.contents().clone(), std::mem::take(&mut self.keeper.changes)))
    }
}

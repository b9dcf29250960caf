//! Objects of one side by key, in a stable order.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::{Key, KindName, Object};

#[derive(Clone, Default)]
pub struct Snapshot(BTreeSet<ByKey>);

#[derive(Clone)]
struct ByKey(Object);

impl Snapshot {
    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.0.get(key).map(|found| &found.0)
    }

    /// The object that a link names, whether or not its kind has namespaces.
    pub fn referent(&self, key: &Key) -> Option<&Object> {
        self.get(key).or_else(|| self.get(&key.cluster_scoped()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.iter().map(|found| &found.0)
    }

    pub fn of(&self, kind: KindName) -> impl Iterator<Item = &Object> {
        self.iter().filter(move |object| object.is(kind))
    }
}

impl Extend<Object> for Snapshot {
    fn extend<I: IntoIterator<Item = Object>>(&mut self, objects: I) {
        for object in objects {
            self.0.replace(ByKey(object));
        }
    }
}

impl FromIterator<Object> for Snapshot {
    fn from_iter<I: IntoIterator<Item = Object>>(objects: I) -> Self {
        let mut snapshot = Self::default();
        snapshot.extend(objects);
        snapshot
    }
}

impl Borrow<Key> for ByKey {
    fn borrow(&self) -> &Key {
        &self.0.key
    }
}

impl Ord for ByKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.key.cmp(&other.0.key)
    }
}

impl PartialOrd for ByKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.key == other.0.key
    }
}

impl Eq for ByKey {}

//! What the last plan of each Cluster and namespace came to, and which of those a change has outdated.

use std::collections::{BTreeMap, BTreeSet};

use super::cache::{Changes, Contents};
use super::planning::Interest;
use crate::check::copies::Found;
use crate::check::wholeness::Lack;
use crate::model::Key;
use crate::model::saved::Flaw;
use crate::model::saved::{Gap, Reach};

#[derive(Default)]
pub struct Fleet(pub BTreeMap<String, Namespace>);

#[derive(Default)]
pub struct Namespace {
    pub is_current: bool,
    /// Why nothing in it is read, as while a move is under way.
    pub unread: Option<Flaw>,
    /// One that is missing here has to be planned.
    pub clusters: BTreeMap<String, Cluster>,
    /// What its plans share, in whichever namespace.
    pub shared: Vec<Key>,
    pub lacks: Vec<Lack>,
    pub interest: Interest,
}

pub struct Cluster {
    /// `None` if it is not in the scope.
    pub stored: Option<Found>,
    pub needs: Vec<Key>,
    pub interest: Interest,
}

impl Interest {
    fn is_touched_by(&self, changes: &Changes) -> bool {
        self.held.iter().any(|name| changes.touched.contains(name))
            || self.mentioned.iter().any(|name| changes.came_or_went.contains(name))
    }
}

impl Namespace {
    pub fn needs(&self) -> BTreeSet<Key> {
        self.clusters.values().flat_map(|cluster| &cluster.needs).cloned().collect()
    }

    /// Drops the plans of the Clusters that `is_outdated`.
    pub fn forget(&mut self, is_outdated: impl Fn(&Cluster) -> bool) {
        let before = self.clusters.len();
        self.clusters.retain(|_, cluster| !is_outdated(cluster));
        self.is_current &= self.clusters.len() == before;
    }
}

impl Fleet {
    /// `only` is the scope's namespace. A change in one of `everyones` may bear on any other.
    pub fn note(
        &mut self,
        contents: &Contents,
        changes: &Changes,
        only: Option<&str>,
        everyones: &BTreeSet<String>,
    ) {
        self.0.retain(|name, _| contents.within(name).next().is_some());
        let is_in_scope = |name: &&str| !name.is_empty() && only.is_none_or(|only| only == *name);
        let is_for_all = changes.namespaces.iter().any(|name| name.is_empty() || everyones.contains(name));
        for name in contents.namespaces().filter(is_in_scope) {
            let namespace = self.0.entry(name.into()).or_default();
            namespace.forget(|cluster| cluster.interest.is_touched_by(changes));
            namespace.is_current &= !(is_for_all
                || changes.namespaces.contains(name)
                || namespace.interest.is_touched_by(changes));
        }
    }

    pub fn at_rest(&self) -> impl Iterator<Item = &Namespace> {
        self.0.values().filter(|namespace| namespace.unread.is_none())
    }

    pub fn clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.at_rest().flat_map(|namespace| namespace.clusters.values())
    }

    /// By the namespace that each object is in, so that an identity which all of them use is stored once.
    pub fn shared(&self) -> BTreeMap<&str, BTreeSet<&Key>> {
        let mut shared: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for key in self.at_rest().flat_map(|namespace| &namespace.shared) {
            shared.entry(key.namespace.as_str()).or_default().insert(key);
        }
        shared
    }

    pub fn gaps(&self) -> Vec<Gap> {
        let gap = |(name, namespace): (&String, &Namespace)| {
            Some(Gap::new(name, Reach::Namespace, namespace.unread.clone()?))
        };
        self.0.iter().filter_map(gap).collect()
    }
}

//! Decides what moves, with what, and what stays. A pure function of a snapshot.

mod causes;
pub mod copies;
pub mod explain;
mod graph;
mod layout;
mod links;
pub mod loans;
mod order;
pub mod precedence;
#[cfg(test)]
pub mod samples;
mod selection;
#[cfg(test)]
mod tests;
mod units;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub use causes::{Cause, Rule};
pub use order::Order;
pub use selection::Kept;
use selection::Selection;

use crate::model::capi::{self, CLUSTER};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};

#[derive(Clone, Default)]
pub struct Plan {
    pub namespace: String,
    /// In the order of their names.
    pub units: Vec<Unit>,
    /// Copied before the units, and removed after them.
    pub shared: Vec<Shared>,
    /// Objects that look as if they belong to the move, but that no rule takes.
    pub left: Vec<Object>,
    /// Objects of the namespace, other than Secrets and ConfigMaps, that nothing ties to any Cluster.
    pub strays: Vec<Object>,
    /// The units of the namespace that were not chosen.
    pub staying: Vec<Unit>,
    /// The UIDs of the hosts that stay, and of all under them. A later move attaches them as owners.
    pub staying_with_hosts: Vec<String>,
    /// The shared objects that a controller runs, other than hosts and pools.
    pub managed: BTreeSet<Key>,
    /// The shared objects that are kept for a user which a later look at the namespace would not show.
    pub lent: BTreeSet<Key>,
    pub causes: Arc<HashMap<Key, Cause>>,
}

/// One Cluster with all that belongs to it, or several that cannot be parted.
#[derive(Clone, Default)]
pub struct Unit {
    pub name: String,
    pub members: Vec<Object>,
}

#[derive(Clone)]
pub struct Shared {
    pub object: Object,
    pub kept: Option<Kept>,
    /// Only a guess has taken it, so what it requires may be nothing that a Cluster needs.
    pub is_guessed: bool,
    pub is_host: bool,
}

/// Decisions that hold for the whole of a move. Releasing one unit changes the graph, and
/// must not change what the others consist of.
#[derive(Clone, Default)]
pub struct Pins {
    pub shared: BTreeSet<Key>,
    /// The shared objects that are in the move only because something refers to them.
    pub borrowed: BTreeSet<Key>,
    /// The objects that something which stays on the source owns or needs.
    pub lent: BTreeSet<Key>,
    /// The unit of each Cluster, by name.
    pub units: BTreeMap<String, String>,
    /// The Clusters to move beside those, unless it is all of them.
    pub chosen: Option<BTreeSet<String>>,
    /// The namespace's other Clusters, whose objects a listing may leave out.
    pub bystanders: BTreeSet<String>,
}

impl Pins {
    pub fn add(&mut self, plan: &Plan) {
        self.shared.extend(plan.shared_objects().map(|object| object.key.clone()));
        self.borrowed.extend(plan.borrowed().cloned());
        self.bystanders.extend(plan.staying.iter().flat_map(Unit::clusters).map(|c| c.key.name.clone()));
        for unit in &plan.units {
            self.units.extend(unit.clusters().map(|cluster| (cluster.key.name.clone(), unit.name.clone())));
        }
    }

    pub fn takes(&self, cluster: &str) -> bool {
        self.units.contains_key(cluster) || self.chosen.as_ref().is_none_or(|chosen| chosen.contains(cluster))
    }
}

impl Unit {
    /// For reading its members, while those of the plan stay [frozen](Object::frozen).
    pub fn thawed(&self) -> Self {
        Self { name: self.name.clone(), members: self.members.iter().map(Object::thawed).collect() }
    }

    pub fn clusters(&self) -> impl Iterator<Item = &Object> {
        self.members.iter().filter(|member| member.is(CLUSTER))
    }
}

impl Plan {
    /// Plans a move from `namespace`. `staying` are Clusters that are known not to move.
    pub fn new(source: &Snapshot, namespace: &str, staying: &[Object], pins: &Pins) -> Self {
        let layout = layout::Layout::new(source, namespace, pins);
        let selection = Selection::new(&layout, namespace, staying, pins);
        let mut plan = Self { namespace: namespace.into(), ..Self::default() };
        let mut units: BTreeMap<&str, Vec<Object>> = BTreeMap::new();
        for node in layout.graph.edges.node_indices() {
            let object = layout.graph.object(node).clone();
            if layout.under_spare_host.has(node) && !selection.takes(node) {
                plan.staying_with_hosts.push(object.uid().to_owned());
            }
            if let Some(unit) = layout.unit(node) {
                units.entry(unit).or_default().push(object);
            } else if selection.takes(node) {
                if layout.managed.has(node) && !object.has(Trait::Exclusive) {
                    plan.managed.insert(object.key.clone());
                }
                if pins.lent.contains(&object.key) {
                    plan.lent.insert(object.key.clone());
                }
                plan.shared.push(Shared {
                    object,
                    kept: selection.reason_to_keep(node),
                    is_guessed: selection.is_guessed(node),
                    is_host: layout.is_host(node),
                });
            } else if selection.leaves_behind(node) {
                plan.left.push(object);
            } else if selection.is_stray(node) {
                plan.strays.push(object);
            }
        }
        plan.causes = Arc::new(causes::of(&layout, |node| selection.takes(node)));
        let units = units.into_iter().map(|(name, members)| Unit { name: name.into(), members });
        (plan.units, plan.staying) = units.partition(|unit| selection.takes_unit(&unit.name));
        plan
    }

    /// What the move of `namespace` takes from others, or from no namespace.
    pub fn shared_outside(&self, namespace: &str) -> impl Iterator<Item = &Key> {
        self.shared_objects().map(|object| &object.key).filter(move |key| key.namespace != namespace)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.shared_objects().chain(self.units.iter().flat_map(|unit| &unit.members))
    }

    /// What its objects refer to, guesses aside, whether or not that is in the plan.
    pub fn referred(&self) -> HashSet<&Key> {
        self.objects().flat_map(Object::links).map(|link| &link.key).collect()
    }

    /// Why an object of the plan is in it.
    pub fn cause(&self, key: &Key) -> Cause {
        self.causes.get(key).cloned().unwrap_or_default()
    }

    pub fn classes_in_use(&self) -> impl Iterator<Item = &Object> {
        let used: BTreeSet<_> = self.clusters().filter_map(capi::class_of).collect();
        self.shared_objects().filter(move |object| used.contains(&object.key))
    }

    pub fn clusters(&self) -> impl Iterator<Item = &Object> {
        self.units.iter().flat_map(Unit::clusters)
    }

    pub fn kinds(&self) -> BTreeSet<Arc<Kind>> {
        let kinds: BTreeSet<_> = self.objects().map(|object| &object.kind).collect();
        kinds.into_iter().cloned().collect()
    }

    pub fn shared_objects(&self) -> impl Iterator<Item = &Object> {
        self.shared.iter().map(|shared| &shared.object)
    }

    pub fn borrowed(&self) -> impl Iterator<Item = &Key> {
        self.shared
            .iter()
            .filter(|shared| shared.kept == Some(Kept::Borrowed) || self.lent.contains(&shared.object.key))
            .map(|shared| &shared.object.key)
    }

    pub fn leaving_shared(&self) -> impl Iterator<Item = &Object> {
        self.shared.iter().filter(|shared| shared.kept.is_none()).map(|shared| &shared.object)
    }

    /// The objects that leave the source.
    pub fn leaving(&self) -> impl Iterator<Item = &Object> {
        self.leaving_shared().chain(self.units.iter().flat_map(|unit| &unit.members))
    }

    /// The unit of that name, which is empty if nothing of it is left.
    pub fn unit(&self, name: &str) -> Unit {
        let place = self.units.binary_search_by(|unit| unit.name.as_str().cmp(name));
        place.map_or_else(
            |_| Unit { name: name.into(), members: Vec::new() },
            |place| self.units[place].clone(),
        )
    }

    /// The UIDs of all that belongs to a Cluster or a spare host of the namespace, or is shared.
    pub fn known_uids(&self) -> impl Iterator<Item = &str> {
        let objects = self.objects().chain(self.staying.iter().flat_map(|unit| &unit.members));
        objects.map(Object::uid).chain(self.staying_with_hosts.iter().map(String::as_str))
    }
}

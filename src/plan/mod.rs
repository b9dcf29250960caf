//! Decides what moves, with what, and what stays. A pure function of a snapshot.

pub mod copies;
mod graph;
mod order;
#[cfg(test)]
mod tests;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use graph::{Flags, Graph};
pub use order::Order;
use units::Home;

use crate::model::capi::{self, CLUSTER, CLUSTER_CLASS};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};

#[derive(Clone, Default)]
pub struct Plan {
    pub units: Vec<Unit>,
    /// Copied before the units, and removed after them.
    pub shared: Vec<Shared>,
    /// Objects that look as if they belong to the move, but that no rule takes.
    pub left: Vec<Object>,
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
    /// Why it stays on the source as well.
    pub kept: Option<&'static str>,
}

/// Decisions that hold for the whole of a move. Releasing one unit changes the graph, and
/// must not change what the others consist of.
#[derive(Clone, Default)]
pub struct Pins {
    pub shared: BTreeSet<Key>,
    /// The unit of each Cluster, by name.
    pub units: BTreeMap<String, String>,
}

impl Unit {
    pub fn clusters(&self) -> impl Iterator<Item = &Object> {
        self.members.iter().filter(|member| member.is(CLUSTER))
    }
}

impl Plan {
    /// Plans the move of `namespace`. `staying` are the source's Clusters that are not moving.
    pub fn new(source: &Snapshot, namespace: &str, staying: &[Object], pins: &Pins) -> Self {
        let graph = linked_graph(source);
        let homes = units::homes(&graph, pins);
        let moving = moving(&graph);
        let below =
            |roots| graph.under(roots, |object| !object.is(CLUSTER) && !object.has(Trait::MadeOnSight));
        let roots = |wanted: &dyn Fn(&Object) -> bool| {
            graph.nodes(wanted).into_iter().filter(|&node| moving.has(node)).collect()
        };
        let global = below(roots(&|object| !object.kind.namespaced));
        let foreign = below(roots(&|object| object.is(CLUSTER_CLASS) && object.key.namespace != namespace));
        let in_use =
            below(staying.iter().filter_map(|cluster| graph.node(&capi::class_of(cluster)?)).collect());
        let common = below(roots(&|object| object.has(Trait::AlwaysShared)));
        let borrowed = borrowed_templates(&graph, &moving);
        let neighbours = staying.iter().any(|cluster| cluster.key.namespace == namespace);

        let mut plan = Self::default();
        let mut units: BTreeMap<&str, Vec<Object>> = BTreeMap::new();
        for node in graph.edges.node_indices() {
            let object = graph.object(node).clone();
            let pinned = pins.shared.contains(&object.key);
            let home = homes[node.index()];
            if let Home::Unit(unit) = home
                && !(pinned || global.has(node) || common.has(node))
            {
                units.entry(unit).or_default().push(object);
            } else if moving.has(node) || pinned || borrowed.contains(&object.key) || home != Home::Nowhere {
                let reasons = [
                    (global.has(node), "it or its owner is cluster-scoped"),
                    (foreign.has(node), "its ClusterClass is in another namespace"),
                    (in_use.has(node), "a Cluster that stays uses its ClusterClass"),
                    (borrowed.contains(&object.key), "it is referred to, but nothing in the move owns it"),
                    (
                        !staying.is_empty() && object.key.namespace != namespace,
                        "Clusters in other namespaces may use it",
                    ),
                    (neighbours && !in_class(&graph, node), "a Cluster that stays may use it"),
                ];
                let kept = reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
                plan.shared.push(Shared { object, kept });
            } else if looks_left_behind(&graph, &moving, node) {
                plan.left.push(object);
            }
        }
        plan.units = units.into_iter().map(|(name, members)| Unit { name: name.into(), members }).collect();
        plan
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.shared_objects().chain(self.units.iter().flat_map(|unit| &unit.members))
    }

    pub fn kinds(&self) -> BTreeSet<Arc<Kind>> {
        self.objects().map(|object| object.kind.clone()).collect()
    }

    pub fn shared_objects(&self) -> impl Iterator<Item = &Object> {
        self.shared.iter().map(|shared| &shared.object)
    }

    /// The objects that leave the source.
    pub fn leaving(&self) -> impl Iterator<Item = &Object> {
        let shared = self.shared.iter().filter(|shared| shared.kept.is_none()).map(|shared| &shared.object);
        shared.chain(self.units.iter().flat_map(|unit| &unit.members))
    }

    /// The unit of that name, which is empty if nothing of it is left.
    pub fn unit(&self, name: &str) -> Unit {
        let found = self.units.iter().find(|unit| unit.name == name).cloned();
        found.unwrap_or_else(|| Unit { name: name.into(), members: Vec::new() })
    }
}

/// The owner graph, with the links that Cluster API implies by names and references.
fn linked_graph(source: &Snapshot) -> Graph<'_> {
    let mut graph = Graph::new(source.iter());
    link_class_templates(&mut graph);
    let owned = moving(&graph);
    for node in graph.edges.node_indices() {
        let object = graph.object(node);
        let unclaimed = !owned.has(node) || (object.key.is_secret() && object.owners().next().is_none());
        if (unclaimed || object.has(Trait::MadeOnSight))
            && let Some(cluster) = capi::named_cluster(object).and_then(|key| graph.node(&key))
        {
            graph.link(cluster, node);
        }
    }
    // A controller that was paused in time has not yet adopted what its object refers to.
    let named = moving(&graph);
    for node in graph.edges.node_indices() {
        let adoptable = |key: &&Key| !is_template(key) && capi::is_cluster_api_group(&key.group);
        for key in capi::references(graph.object(node)).iter().filter(adoptable) {
            if let Some(referent) = graph.node(key).filter(|&referent| !named.has(referent)) {
                graph.link(node, referent);
            }
        }
    }
    graph
}

fn link_class_templates(graph: &mut Graph) {
    for class in graph.nodes(|object| object.is(CLUSTER_CLASS)) {
        for key in capi::references(graph.object(class)) {
            graph.node(&key).into_iter().for_each(|template| graph.link(class, template));
        }
    }
}

/// All that the move contract covers.
fn moving(graph: &Graph) -> Flags {
    let roots = graph
        .nodes(|object| object.moves_hierarchy() || (object.moves_by_label() && !object.kind.namespaced));
    graph.under(roots, |_| true).and(graph.nodes(Object::moves_by_label))
}

fn is_template(key: &Key) -> bool {
    key.kind.ends_with("Template")
}

fn borrowed_templates(graph: &Graph, moving: &Flags) -> BTreeSet<Key> {
    (graph.edges.node_indices().filter(|&node| moving.has(node)))
        .flat_map(|node| capi::references(graph.object(node)))
        .filter(|key| is_template(key) && graph.node(key).is_some_and(|node| !moving.has(node)))
        .collect()
}

/// Whether it is a class or serves only classes, whose users are known exactly.
fn in_class(graph: &Graph, node: graph::Node) -> bool {
    let mut owners = graph.owners(node).peekable();
    graph.object(node).is(CLUSTER_CLASS)
        || (owners.peek().is_some() && owners.all(|owner| graph.object(owner).is(CLUSTER_CLASS)))
}

fn looks_left_behind(graph: &Graph, moving: &Flags, node: graph::Node) -> bool {
    let object = graph.object(node);
    let cluster = object.label(capi::CLUSTER_NAME).map(|name| Key::new(CLUSTER, &object.key.namespace, name));
    cluster.is_some_and(|key| graph.node(&key).is_some()) || graph.owners(node).any(|owner| moving.has(owner))
}

//! The owner graph, with the ties that Cluster API and the provider table imply.

use super::graph::{Flags, Graph, Tie};
use crate::model::capi::{self, CLUSTER, CLUSTER_CLASS};
use crate::model::guesses::Names;
use crate::model::rules::{Relation, Trait};
use crate::model::{Object, Snapshot, claims};

pub fn graph(source: &Snapshot) -> Graph<'_> {
    let mut graph = Graph::new(source.iter().filter(|object| !object.has(Trait::Left)));
    link_class_templates(&mut graph);
    link_belonging(&mut graph);
    let owned = moving(&graph);
    for node in graph.edges.node_indices() {
        let object = graph.object(node);
        let unclaimed = !owned.has(node) || (object.key.is_secret() && object.owners().next().is_none());
        if unclaimed && let Some(cluster) = capi::named_cluster(object).and_then(|key| graph.node(&key)) {
            graph.link(cluster, node, Tie::NamedBy);
        }
    }
    // A controller that was paused in time has not yet adopted what its object refers to.
    let named = moving(&graph);
    for node in graph.edges.node_indices() {
        for (link, referent) in graph.referents(node).collect::<Vec<_>>() {
            if link.relation == Relation::Adopts && !named.has(referent) {
                graph.link(node, referent, Tie::RefersTo);
            }
        }
    }
    link_claims(&mut graph);
    graph
}

/// Puts a host under the machine that it names, and any other object of no Cluster under the part of one that
/// it names. Left on the source, its controller would see that part deleted.
fn link_claims(graph: &mut Graph) {
    let housed = graph.under(graph.nodes(|object| object.is(CLUSTER)), |_| true);
    let common = graph.under(graph.nodes(|object| object.has(Trait::AlwaysShared)), |_| true);
    let mut loose = graph.nodes(|object| object.kind.namespaced && claims::may_make_any(object));
    loose.retain(|&node| !housed.has(node) && !common.has(node));
    if loose.is_empty() {
        return;
    }
    let moving = moving(graph);
    let parts = graph.edges.node_indices().filter(|&node| housed.has(node));
    let names: Names = parts.map(|node| graph.object(node)).collect();
    for node in loose {
        let object = graph.object(node);
        for claim in claims::of(object, &names) {
            // A status is its controller's word. It tells whose a host is, but only its user can say that it moves.
            let counts = !claim.is_in_status || moving.has(node);
            if counts
                && claim.named.key.namespace == object.key.namespace
                && let Some(upper) = graph.node(&claim.named.key)
            {
                graph.link(upper, node, Tie::NamedBy);
            }
        }
    }
}

/// Puts each pool that goes with its claims under them.
pub fn link_pools(graph: &mut Graph) {
    for node in graph.edges.node_indices() {
        for (link, pool) in graph.referents(node).collect::<Vec<_>>() {
            if link.relation == Relation::AllocatesFrom && graph.object(pool).has(Trait::GoesWithClaims) {
                graph.link(node, pool, Tie::RefersTo);
            }
        }
    }
}

pub fn link_class_templates(graph: &mut Graph) {
    for class in graph.nodes(|object| object.is(CLUSTER_CLASS)) {
        for (link, template) in graph.referents(class).collect::<Vec<_>>() {
            if link.key.is_template() {
                graph.link(class, template, Tie::RefersTo);
            }
        }
    }
}

/// Puts objects under what they say they belong to, whoever owns them.
fn link_belonging(graph: &mut Graph) {
    for node in graph.nodes(belongs_by_field) {
        let object = graph.object(node);
        let cluster = if object.has(Trait::MadeOnSight) { capi::named_cluster(object) } else { None };
        let named = graph.referents(node).filter(|(link, _)| link.relation == Relation::BelongsTo);
        let uppers: Vec<_> =
            named.map(|(_, upper)| upper).chain(cluster.and_then(|key| graph.node(&key))).collect();
        for upper in uppers {
            graph.link(upper, node, Tie::NamedBy);
        }
    }
}

pub fn belongs_by_field(object: &Object) -> bool {
    object.has(Trait::MadeOnSight) || object.links().iter().any(|link| link.relation == Relation::BelongsTo)
}

/// All that the move contract covers.
pub fn moving(graph: &Graph) -> Flags {
    let roots = graph
        .nodes(|object| object.moves_hierarchy() || (object.moves_by_label() && !object.kind.namespaced));
    graph.under(roots, |_| true).and(graph.nodes(Object::moves_by_label))
}

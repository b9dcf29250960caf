//! The order in which a set of objects is created, and in reverse deleted.
//!
//! Clusters are created first and deleted last: their pause is what keeps the controllers off all the rest.
//! An object is deleted before its owners, or the garbage collector would take it without naming a version.

use petgraph::algo::kosaraju_scc;
use petgraph::visit::EdgeRef;

use super::graph::{Graph, Tie};
use crate::model::Object;
use crate::model::capi::{self, CLUSTER};
use crate::model::rules::Trait;

/// For each object or task, by index, those that wait for it. It has no cycle.
pub struct Order(pub Vec<Vec<usize>>);

impl Order {
    /// Clusters come first, as their pause is what keeps the rest still. Objects that own each
    /// other do not wait for each other, and get those references afterwards.
    pub fn of_creation(objects: &[Object]) -> Self {
        let mut graph = Graph::new(objects);
        graph.edges.retain_edges(|edges, edge| {
            edges.edge_endpoints(edge).is_some_and(|(owner, dependent)| {
                !edges[dependent].is(CLUSTER)
                    && !edges[owner].rule().created_after.contains(&edges[dependent].key.kind)
            })
        });
        link_by_rule(&mut graph);
        let mut cycle = vec![0; objects.len()];
        let cycles = kosaraju_scc(&graph.edges);
        for (index, nodes) in cycles.iter().enumerate() {
            for node in nodes {
                cycle[node.index()] = index;
            }
        }
        let mut waiters = vec![Vec::new(); objects.len()];
        let mut waits = vec![false; objects.len()];
        for edge in graph.edges.edge_references() {
            let (first, then) = (edge.source().index(), edge.target().index());
            if cycle[first] != cycle[then] && !objects[first].is(CLUSTER) {
                // Deleting any one of a cycle may hand the rest to the garbage collector.
                for node in &cycles[cycle[first]] {
                    waiters[node.index()].push(then);
                }
                waits[then] = true;
            }
        }
        let (clusters, others): (Vec<_>, Vec<_>) = (0..objects.len()).partition(|&i| objects[i].is(CLUSTER));
        for cluster in clusters {
            waiters[cluster].extend(others.iter().filter(|&&other| !waits[other]));
        }
        Self(waiters)
    }

    pub fn of_deletion(objects: &[Object]) -> Self {
        let mut waiters = vec![Vec::new(); objects.len()];
        for (first, thens) in Self::of_creation(objects).0.into_iter().enumerate() {
            for then in thens {
                waiters[then].push(first);
            }
        }
        Self(waiters)
    }

    /// For each object, how many it waits for.
    pub fn waits(&self) -> Vec<usize> {
        let mut waits = vec![0; self.0.len()];
        for &then in self.0.iter().flatten() {
            waits[then] += 1;
        }
        waits
    }

    /// One way through the order, for showing a plan.
    pub fn sequence(&self) -> Vec<usize> {
        let mut waits = self.waits();
        let mut sequence: Vec<_> = (0..waits.len()).filter(|&index| waits[index] == 0).collect();
        let mut done = 0;
        while let Some(&first) = sequence.get(done) {
            done += 1;
            for &then in &self.0[first] {
                waits[then] -= 1;
                if waits[then] == 0 {
                    sequence.push(then);
                }
            }
        }
        sequence
    }
}

/// The order that ownership does not give.
fn link_by_rule(graph: &mut Graph) {
    for node in graph.edges.node_indices() {
        let (object, rule) = (graph.object(node), graph.object(node).rule());
        // Up to v1.8, the kubeconfig is all that a ClusterResourceSet needs to apply again.
        if object.has(Trait::MadeOnSight)
            && let Some(cluster) = capi::named_cluster(object)
            && let Some(kubeconfig) = graph.node(&capi::kubeconfig_of(&cluster))
        {
            graph.link(node, kubeconfig, Tie::RefersTo);
        }
        for kind in &rule.created_before {
            for later in graph.nodes(|later| &later.key.kind == kind) {
                graph.link(node, later, Tie::RefersTo);
            }
        }
        for kind in &rule.created_after {
            for first in graph.nodes(|first| &first.key.kind == kind) {
                graph.link(first, node, Tie::RefersTo);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::{object, of_group};

    #[test]
    fn the_table_and_the_binding_put_some_objects_before_others() {
        let pool = of_group("ipam.metal3.io", "IPPool", "pool");
        for (first, then) in [
            (
                object("ClusterResourceSetBinding", "a").with("/spec/clusterName", "a"),
                object("Secret", "a-kubeconfig"),
            ),
            (of_group("addons.cluster.x-k8s.io", "HelmReleaseProxy", "r"), object("Secret", "s")),
            (of_group("ipam.metal3.io", "IPAddress", "a").owned_by(&pool), pool),
        ] {
            assert_eq!(Order::of_creation(&[then, first]).sequence(), [1, 0]);
        }
    }
}

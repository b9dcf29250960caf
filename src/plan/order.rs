//! The order in which a set of objects is created, and in reverse deleted.

use petgraph::algo::kosaraju_scc;
use petgraph::visit::EdgeRef;

use super::graph::Graph;
use crate::model::capi::{self, CLUSTER};
use crate::model::rules::Trait;
use crate::model::{Key, Object};

/// For each object, by index, the objects that wait for it. It has no cycle.
pub struct Order(pub Vec<Vec<usize>>);

impl Order {
    /// Clusters come first, as their pause is what keeps the rest still. Objects that own each
    /// other do not wait for each other, and get those references afterwards.
    pub fn of_creation(objects: &[Object]) -> Self {
        let mut graph = Graph::new(objects);
        graph.edges.retain_edges(|edges, edge| {
            edges.edge_endpoints(edge).is_some_and(|(_, dependent)| !edges[dependent].is(CLUSTER))
        });
        for node in graph.nodes(|object| object.has(Trait::MadeOnSight)) {
            // Up to v1.8, the kubeconfig is all that a ClusterResourceSet needs to apply again.
            let kubeconfig = capi::named_cluster(graph.object(node)).and_then(|cluster| {
                graph.node(&Key::new(
                    ("", "Secret"),
                    &cluster.namespace,
                    &format!("{}-kubeconfig", cluster.name),
                ))
            });
            kubeconfig.into_iter().for_each(|secret| graph.link(node, secret));
        }
        let mut cycle = vec![0; objects.len()];
        let cycles = kosaraju_scc(&graph.edges);
        for (index, nodes) in cycles.iter().enumerate() {
            nodes.iter().for_each(|node| cycle[node.index()] = index);
        }
        let mut waiters = vec![Vec::new(); objects.len()];
        let mut waits = vec![false; objects.len()];
        for edge in graph.edges.edge_references() {
            let (first, then) = (edge.source().index(), edge.target().index());
            if cycle[first] != cycle[then] && !objects[first].is(CLUSTER) {
                // Deleting any one of a cycle may hand the rest to the garbage collector.
                cycles[cycle[first]].iter().for_each(|node| waiters[node.index()].push(then));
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
            thens.into_iter().for_each(|then| waiters[then].push(first));
        }
        Self(waiters)
    }

    /// For each object, how many it waits for.
    pub fn waits(&self) -> Vec<usize> {
        let mut waits = vec![0; self.0.len()];
        self.0.iter().flatten().for_each(|&then| waits[then] += 1);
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

//! The order in which the namespaces of one source move, as a graph with an edge from each to those that wait for it.
//!
//! It has no cycle. A namespace that borrows an object goes before the one whose move deletes it, or its Clusters
//! would run on the source without that object. Where no order is right, as in a circle of loans, the two still never
//! move at the same time.

use petgraph::Direction;
use petgraph::algo::tarjan_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use super::Plan;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot};

/// What one namespace's move does to the source, as far as the others are concerned.
#[derive(Clone, Default)]
pub struct Footprint {
    pub namespace: String,
    /// An earlier run has begun it, so it goes on whoever still borrows from it.
    pub is_begun: bool,
    has_clusters: bool,
    /// What it copies from outside its namespace.
    borrows: Vec<Key>,
    deletes: Snapshot,
    /// What it pauses by itself, and may leave on the source.
    pauses: Snapshot,
}

/// Why one namespace waits for another.
#[derive(Debug, PartialEq)]
pub enum Wait {
    /// The other has to have moved, since it needs this object on the source.
    Loan(Key),
    /// The other has to be at rest, on either side.
    Overlap,
}

/// Its nodes are the places of the footprints that it was made of.
pub struct Precedence(DiGraph<(), Wait>);

impl Footprint {
    pub fn of(namespace: &str, plan: &Plan) -> Self {
        let is_paused =
            |object: &&Object| object.has(Trait::PausedByAnnotation) && object.has(Trait::AlwaysShared);
        Self {
            namespace: namespace.into(),
            is_begun: false,
            has_clusters: !plan.units.is_empty(),
            borrows: plan.shared_outside(namespace).cloned().collect(),
            deletes: plan.leaving().cloned().collect(),
            pauses: plan.shared_objects().filter(is_paused).cloned().collect(),
        }
    }

    fn loan_to<'b>(&self, borrower: &'b Self) -> Option<&'b Key> {
        if self.is_begun || !borrower.has_clusters {
            return None;
        }
        borrower.borrows.iter().find(|key| key.namespace == self.namespace && self.deletes.get(key).is_some())
    }

    fn disturbs(&self, other: &Self) -> bool {
        other.borrows.iter().any(|key| self.deletes.get(key).or(self.pauses.get(key)).is_some())
    }
}

impl Precedence {
    pub fn of(footprints: &[Footprint]) -> Self {
        let mut graph = DiGraph::new();
        let nodes: Vec<_> = footprints.iter().map(|footprint| (graph.add_node(()), footprint)).collect();
        for &(first, borrower) in &nodes {
            for &(then, lender) in &nodes {
                if let Some(key) = lender.loan_to(borrower) {
                    graph.add_edge(first, then, Wait::Loan(key.clone()));
                }
            }
        }

        // The circles come last first. Within one, no loan counts.
        let circles = tarjan_scc(&graph);
        let mut circle_of = vec![0; nodes.len()];
        for (circle, members) in circles.iter().enumerate() {
            for member in members {
                circle_of[member.index()] = circle;
            }
        }
        graph.retain_edges(|graph, edge| {
            graph
                .edge_endpoints(edge)
                .is_some_and(|(first, then)| circle_of[first.index()] != circle_of[then.index()])
        });

        let sequence: Vec<_> = circles.into_iter().rev().flatten().collect();
        for (place, &first) in sequence.iter().enumerate() {
            for &then in &sequence[place + 1..] {
                let (one, other) = (&footprints[first.index()], &footprints[then.index()]);
                if (one.disturbs(other) || other.disturbs(one)) && !graph.contains_edge(first, then) {
                    graph.add_edge(first, then, Wait::Overlap);
                }
            }
        }
        Self(graph)
    }

    /// The namespaces that this one waits for, each with the reason.
    pub fn before(&self, place: usize) -> impl Iterator<Item = (usize, &Wait)> {
        let edges = self.0.edges_directed(NodeIndex::new(place), Direction::Incoming);
        edges.map(|edge| (edge.source().index(), edge.weight()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::samples::borrowing;

    /// Each pair is a namespace, and the one that it borrows from.
    fn footprints(pairs: &[(&str, &str)]) -> Vec<Footprint> {
        pairs.iter().map(|(own, lender)| Footprint::of(own, &borrowing(own, lender))).collect()
    }

    fn loans(footprints: &[Footprint]) -> Vec<String> {
        let precedence = Precedence::of(footprints);
        let borrowers = |place| {
            let loans = precedence.before(place).filter(|(_, wait)| **wait != Wait::Overlap);
            loans.map(|(other, _)| footprints[other].namespace.as_str()).collect()
        };
        (0..footprints.len()).map(borrowers).collect()
    }

    #[test]
    fn a_lender_waits_for_its_borrowers_unless_they_wait_for_it_or_it_has_begun() {
        let mut all = footprints(&[("a", "b"), ("b", "c"), ("c", "a"), ("d", "a"), ("e", "d")]);
        assert_eq!(loans(&all), ["d", "", "", "e", ""]);
        all[3].is_begun = true;
        assert_eq!(loans(&all), ["d", "", "", "", ""]);
    }

    #[test]
    fn two_that_touch_the_same_object_never_move_at_once_and_nothing_waits_for_itself() {
        let mut random = fastrand::Rng::with_seed(1);
        let names = ["a", "b", "c", "d", "e", "f"];
        for _ in 0..200 {
            let lenders =
                names.map(|own| random.choice(names).filter(|&lender| lender != own).unwrap_or("none"));
            let mut all = footprints(&Vec::from_iter(names.into_iter().zip(lenders)));
            all[random.usize(..names.len())].is_begun = true;
            let Precedence(graph) = Precedence::of(&all);
            assert!(!petgraph::algo::is_cyclic_directed(&graph), "{lenders:?}");
            for (one, other) in (0..names.len()).flat_map(|one| (0..one).map(move |other| (one, other))) {
                let is_tied = lenders[one] == names[other] || lenders[other] == names[one];
                let edge = graph.find_edge_undirected(NodeIndex::new(one), NodeIndex::new(other));
                assert_eq!(edge.is_some(), is_tied, "{lenders:?}");
            }
        }
    }
}

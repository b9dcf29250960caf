//! Groups Clusters into units, and finds the unit that each object belongs to.

use std::collections::HashMap;

use petgraph::unionfind::UnionFind;

use super::Pins;
use super::graph::{Graph, Node};
use crate::model::capi::CLUSTER;
use crate::model::marks::{self, Group};

#[derive(Clone, Copy, PartialEq)]
pub enum Home<'a> {
    Nowhere,
    Unit(&'a str),
    Many,
}

/// The home of each node, by index, given the unit of each Cluster.
pub fn homes<'a>(graph: &Graph<'a>, clusters: &[(Node, &'a str)], pins: &Pins) -> Vec<Home<'a>> {
    // An object may have outlived its owner in a release that was cut short.
    let marked = |node: Node| {
        let Group::Unit(unit) = marks::deleted_with(graph.object(node))? else { return None };
        (pins.units.contains_key(unit) && !graph.object(node).is(CLUSTER)).then_some((node, unit))
    };
    spread(graph, clusters.iter().copied().chain(graph.edges.node_indices().filter_map(marked)))
}

/// The unit of each Cluster. A unit is named after its first Cluster.
pub fn group<'a>(graph: &Graph<'a>, pins: &'a Pins) -> Vec<(Node, &'a str)> {
    let clusters = graph.nodes(|object| object.is(CLUSTER));
    let name = |node: Node| graph.object(node).key.name.as_str();
    let by_name: HashMap<_, _> = clusters.iter().map(|&node| (name(node), node)).collect();
    let free = |home: Home| match home {
        Home::Unit(cluster) if !pins.units.contains_key(cluster) => by_name.get(cluster).copied(),
        _ => None,
    };
    let mut groups = UnionFind::new(graph.edges.node_count());
    // Joining two Clusters gives a home to what they shared, which may tie a third to them.
    loop {
        let mut first_of_group = HashMap::new();
        let units = clusters.iter().map(|&node| match pins.units.get(name(node)) {
            Some(unit) => (node, unit.as_str()),
            None => (node, *first_of_group.entry(groups.find(node.index())).or_insert(name(node))),
        });
        let units: Vec<_> = units.collect();
        let homes = homes(graph, &units, pins);

        // Clusters move together if they allocate from one pool, or if one owns the other.
        let (mut pools, mut joined) = (HashMap::new(), false);
        for node in graph.edges.node_indices() {
            let Some(cluster) = free(homes[node.index()]) else { continue };
            let pool_mates = graph.object(node).pools().map(|pool| *pools.entry(pool).or_insert(cluster));
            let owned = graph.edges.neighbors(node).filter(|&next| graph.object(next).is(CLUSTER));
            for other in owned.filter_map(|next| free(homes[next.index()])).chain(pool_mates) {
                joined |= groups.union(cluster.index(), other.index());
            }
        }
        if !joined {
            return units;
        }
    }
}

fn spread<'a>(graph: &Graph, seeds: impl Iterator<Item = (Node, &'a str)>) -> Vec<Home<'a>> {
    let mut homes = vec![Home::Nowhere; graph.edges.node_count()];
    let mut open: Vec<_> = seeds.map(|(node, unit)| (node, Home::Unit(unit))).collect();
    while let Some((node, from)) = open.pop() {
        let home = match homes[node.index()] {
            Home::Nowhere => from,
            home if home == from || home == Home::Many => continue,
            _ => Home::Many,
        };
        homes[node.index()] = home;
        let dependents = graph.edges.neighbors(node).filter(|&next| !graph.object(next).is(CLUSTER));
        open.extend(dependents.map(|next| (next, home)));
    }
    homes
}

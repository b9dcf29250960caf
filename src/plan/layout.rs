//! Which unit each object is part of, and what a set of units cannot do without.

use std::collections::{HashMap, HashSet};

use super::graph::{Flags, Graph, Node};
use super::units::{self, Home};
use super::{Pins, links};
use crate::model::capi::{self, CLUSTER};
use crate::model::guesses::{self, Guess, Names};
use crate::model::rules::{Relation, Trait};
use crate::model::{Object, Snapshot, hosts, marks};

pub struct Layout<'a> {
    pub graph: Graph<'a>,
    /// Under a Cluster, or covered by the move contract.
    moving: Flags,
    homes: Vec<Home<'a>>,
    units: Vec<Option<&'a str>>,
    /// Cluster-scoped objects, and all under them.
    pub global: Flags,
    /// Classes and resource sets, and all under them.
    pub common: Flags,
    /// The exclusive objects that are no address pools.
    hosts: Flags,
    /// The hosts that belong to no Cluster, and all under them.
    pub under_spare_host: Flags,
    /// The objects of no unit that a controller runs, so that they must not be live on both sides.
    pub managed: Flags,
    addons: Vec<Node>,
    guesses: HashMap<Node, Vec<(Guess<'a>, Node)>>,
}

/// Which references a search follows.
#[derive(Clone, Copy, PartialEq)]
pub enum Follow {
    Declared,
    GuessesToo,
}

impl<'a> Layout<'a> {
    pub fn new(source: &'a Snapshot, namespace: &str, pins: &'a Pins) -> Self {
        let mut graph = links::graph(source);
        let clusters = units::group(&graph, pins);
        links::link_pools(&mut graph);
        let homes = units::homes(&graph, &clusters, pins);
        let housed = graph.edges.node_indices().filter(|node| homes[node.index()] != Home::Nowhere);
        let moving = links::moving(&graph).and(housed.collect());
        let below_moving = |wanted: &dyn Fn(&Object) -> bool| {
            below(&graph, graph.nodes(wanted).into_iter().filter(|&node| moving.has(node)).collect())
        };
        let global = below_moving(&|object| !object.kind.namespaced);
        let common = below_moving(&|object| object.has(Trait::AlwaysShared));
        let hosts = hosts(&graph);
        let mut spares: Vec<_> = graph.edges.node_indices().filter(|&node| hosts.has(node)).collect();
        spares.retain(|host| homes[host.index()] == Home::Nowhere);
        let under_spare_host = below(&graph, spares.clone());
        // What a Cluster's host owns together with a spare one is shared, unless a journal has it as the Cluster's.
        spares.retain(|&host| !pins.shared.contains(&graph.object(host).key));
        let co_owned = below(&graph, spares);
        // A unit's members are deleted, and nothing outside the namespace is, or that is lent to what stays.
        let must_stay = |object: &Object| {
            let is_spared = object.key.namespace != namespace || pins.lent.contains(&object.key);
            is_spared && !object.is(CLUSTER) && marks::deleted_with(object).is_none()
        };
        let unit = |node: Node| match homes[node.index()] {
            _ if global.has(node) || common.has(node) || co_owned.has(node) => None,
            _ if must_stay(graph.object(node)) => None,
            Home::Unit(unit) if !pins.shared.contains(&graph.object(node).key) => Some(unit),
            _ => None,
        };
        let mut units: Vec<_> = graph.edges.node_indices().map(unit).collect();
        // One Cluster may own a Secret, a template or an identity that another reads.
        let movers = graph.edges.node_indices().filter(|&node| moving.has(node)).collect();
        let guesses = guesses(&graph);
        let guessed = |node: Node| guesses.get(&node).into_iter().flatten().map(|&(_, referent)| referent);
        let readers = graph.reach(movers, |node, open| {
            open.extend(graph.referents(node).map(|(_, referent)| referent).chain(guessed(node)))
        });
        for node in graph.edges.node_indices().filter(|&node| readers.has(node)) {
            let needed = graph.referents(node).filter(|(link, _)| link.relation == Relation::Needs);
            let is_only_read = |&referent: &Node| guesses::is_only_read(graph.object(referent));
            for referent in needed.map(|(_, referent)| referent).chain(guessed(node).filter(is_only_read)) {
                let lent = graph.object(referent);
                let lendable = !lent.has(Trait::Exclusive)
                    && lent.key.group != capi::CORE
                    && lent.pools().next().is_none();
                let inside = homes[node.index()] == homes[referent.index()];
                if lendable && !inside {
                    units[referent.index()] = None;
                }
            }
        }
        let addons = graph.nodes(|object| object.has(Trait::AlwaysShared));
        let managed = managed(&graph, |node| units[node.index()].is_none() && !common.has(node));
        Self {
            graph,
            moving,
            homes,
            units,
            global,
            common,
            hosts,
            under_spare_host,
            managed,
            addons,
            guesses,
        }
    }

    pub fn unit(&self, node: Node) -> Option<&'a str> {
        self.units[node.index()]
    }

    pub fn is_moving(&self, node: Node) -> bool {
        self.moving.has(node)
    }

    pub fn is_host(&self, node: Node) -> bool {
        self.hosts.has(node)
    }

    pub fn is_under_a_cluster(&self, node: Node) -> bool {
        self.homes[node.index()] != Home::Nowhere
    }

    pub fn nodes(&self, wanted: impl Fn(Node) -> bool) -> Vec<Node> {
        self.graph.edges.node_indices().filter(|&node| wanted(node)).collect()
    }

    pub fn guesses(&self, node: Node) -> impl Iterator<Item = &(Guess<'a>, Node)> {
        self.guesses.get(&node).into_iter().flatten()
    }

    /// All that some guess names, and the Secrets whose namespace had to be looked for.
    pub fn guessed(&self) -> Vec<Node> {
        let identities = self.graph.nodes(|object| object.kind.hints.0.controller_namespace.is_some());
        let placed =
            identities.into_iter().flat_map(|node| self.graph.referents(node)).map(|(_, referent)| referent);
        self.guesses.values().flatten().map(|&(_, referent)| referent).chain(placed).collect()
    }

    /// `start`, and all that it needs. The search does not enter another unit.
    pub fn needs(&self, start: Vec<Node>, follow: Follow) -> Flags {
        let graph = &self.graph;
        graph.reach(start, |node, open| {
            let object = graph.object(node);
            let mut next = Vec::new();
            if self.is_moving(node) {
                // All hosts of one model own one FirmwareSchema, and none of them needs the others.
                let owners = graph.owners(node).filter(|&owner| !self.under_spare_host.has(owner));
                next.extend(owners.chain(graph.edges.neighbors(node)).filter(|&kin| self.is_moving(kin)));
            }
            next.extend(graph.referents(node).map(|(_, referent)| referent));
            if follow == Follow::GuessesToo {
                next.extend(self.guesses(node).map(|&(_, referent)| referent));
            }
            if object.is(CLUSTER) {
                let serves = |&addon: &Node| capi::serves_by_selector(graph.object(addon), object);
                next.extend(self.addons.iter().copied().filter(serves));
            }
            next.retain(|&next| self.unit(next).is_none() && !graph.object(next).is(CLUSTER));
            open.extend(next);
        })
    }
}

/// A profile's pool may have any name, and is then known by its claims.
fn hosts(graph: &Graph) -> Flags {
    let mut pools = HashSet::new();
    for node in graph.edges.node_indices() {
        let allocations = graph.referents(node).filter(|(link, _)| link.relation == Relation::AllocatesFrom);
        pools.extend(allocations.map(|(_, pool)| pool));
    }
    let mut hosts = graph.nodes(hosts::is_host);
    hosts.retain(|host| !pools.contains(host));
    graph.reach(hosts, |_, _| {})
}

/// A free host may have nothing to show that it is one, but for another of its kind that is in use.
fn managed(graph: &Graph, is_loose: impl Fn(Node) -> bool) -> Flags {
    let mut loose = graph.nodes(hosts::may_be_managed);
    loose.retain(|&node| is_loose(node));
    let kinds: HashSet<_> = loose.iter().map(|&node| graph.object(node).kind.resource()).collect();
    let mut of_hosts = HashSet::new();
    if !kinds.is_empty() {
        let kin = graph.edges.node_weights().filter(|object| kinds.contains(&object.kind.resource()));
        of_hosts.extend(kin.filter(|object| hosts::is_held(object)).map(|host| host.kind.resource()));
    }
    loose.retain(|&node| {
        let object = graph.object(node);
        hosts::has_controller(object) || of_hosts.contains(&object.kind.resource())
    });
    graph.reach(loose, |_, _| {})
}

/// A host or a pool is never copied on a guess, since both sides would then hand it out.
fn guesses<'a>(graph: &Graph<'a>) -> HashMap<Node, Vec<(Guess<'a>, Node)>> {
    let may_be_copied = |object: &&Object| !object.may_run_only_once() && object.key.group != capi::CORE;
    let names: Names = graph.edges.node_weights().copied().filter(may_be_copied).collect();
    let of = |node: Node| {
        let found = names
            .guesses(graph.object(node))
            .filter_map(|guess| graph.node(&guess.referent.key).map(|referent| (guess, referent)));
        (node, found.collect::<Vec<_>>())
    };
    graph.edges.node_indices().map(of).filter(|(_, found)| !found.is_empty()).collect()
}

/// `roots` and all under them that is not some Cluster's own.
pub fn below(graph: &Graph, roots: Vec<Node>) -> Flags {
    graph.under(roots, |object| !object.is(CLUSTER) && !links::belongs_by_field(object))
}

//! Who owns whom.

use std::collections::HashMap;

use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::model::references::Link;
use crate::model::{Key, Object};

pub type Node = NodeIndex;

/// How one object comes to be under another.
#[derive(Clone, Copy, PartialEq)]
pub enum Tie {
    Owns,
    /// The upper one names the lower one.
    RefersTo,
    /// The lower one names the upper one, in a field or in its own name.
    NamedBy,
}

/// Edges run from an owner to its dependent.
pub struct Graph<'a> {
    pub edges: DiGraph<&'a Object, Tie>,
    by_key: HashMap<&'a Key, Node>,
}

impl<'a> Graph<'a> {
    pub fn new(objects: impl IntoIterator<Item = &'a Object>) -> Self {
        let mut edges = DiGraph::new();
        let nodes: Vec<_> = objects.into_iter().map(|object| (object, edges.add_node(object))).collect();
        let by_uid: HashMap<_, _> = nodes.iter().map(|&(object, node)| (object.uid(), node)).collect();
        for &(object, node) in &nodes {
            for &owner in object.owners().filter_map(|owner| by_uid.get(owner.uid())) {
                edges.add_edge(owner, node, Tie::Owns);
            }
        }
        Self { edges, by_key: nodes.iter().map(|&(object, node)| (&object.key, node)).collect() }
    }

    pub fn object(&self, node: Node) -> &'a Object {
        self.edges[node]
    }

    pub fn node(&self, key: &Key) -> Option<Node> {
        self.by_key.get(key).copied()
    }

    /// The objects that a node's fields name, as far as they are here.
    pub fn referents(&self, node: Node) -> impl Iterator<Item = (&'a Link, Node)> {
        self.object(node).links().iter().filter_map(move |link| {
            // A patch or a variable reaches no cluster-scoped object, such as another tenant's identity.
            let referent = match link.at {
                Some(_) => self.referent(node, &link.key)?,
                None => self.node(&link.key)?,
            };
            Some((link, referent))
        })
    }

    /// A cluster-scoped object may leave its Secret's namespace to its controller, and own it.
    fn referent(&self, node: Node, key: &Key) -> Option<Node> {
        if let Some(found) = self.node(key).or_else(|| self.node(&key.cluster_scoped())) {
            return Some(found);
        }
        if self.object(node).kind.namespaced {
            return None;
        }
        let owned = |&dependent: &Node| self.object(dependent).key.cluster_scoped() == key.cluster_scoped();
        self.edges.neighbors(node).find(owned)
    }

    pub fn nodes(&self, wanted: impl Fn(&Object) -> bool) -> Vec<Node> {
        self.edges.node_indices().filter(|&node| wanted(self.object(node))).collect()
    }

    pub fn owners(&self, node: Node) -> impl Iterator<Item = Node> {
        self.edges.neighbors_directed(node, Direction::Incoming)
    }

    /// Treats `dependent` as owned by `owner`, though no reference says so.
    pub fn link(&mut self, owner: Node, dependent: Node, tie: Tie) {
        self.edges.add_edge(owner, dependent, tie);
    }

    /// Flags `roots` and all under them that can be reached through objects that `pass`.
    pub fn under(&self, roots: Vec<Node>, pass: impl Fn(&Object) -> bool) -> Flags {
        self.reach(roots, |node, open| {
            open.extend(self.edges.neighbors(node).filter(|&next| pass(self.object(next))))
        })
    }

    /// Flags `roots` and all that `follow` leads to from them.
    pub fn reach(&self, roots: Vec<Node>, follow: impl Fn(Node, &mut Vec<Node>)) -> Flags {
        let mut reached = Flags(vec![false; self.edges.node_count()]);
        let mut open = roots;
        while let Some(node) = open.pop() {
            if !std::mem::replace(&mut reached.0[node.index()], true) {
                follow(node, &mut open);
            }
        }
        reached
    }

    pub fn objects(&self, flags: &Flags) -> Vec<Object> {
        let flagged = self.edges.node_indices().filter(|&node| flags.has(node));
        flagged.map(|node| self.object(node).clone()).collect()
    }
}

/// A set of nodes.
pub struct Flags(Vec<bool>);

impl Flags {
    pub fn has(&self, node: Node) -> bool {
        self.0[node.index()]
    }

    pub fn and(mut self, nodes: Vec<Node>) -> Self {
        for node in nodes {
            self.0[node.index()] = true;
        }
        self
    }
}

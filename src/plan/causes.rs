//! Which rule has taken each object into a plan.

use std::collections::HashMap;
use std::fmt;

use petgraph::Direction;
use petgraph::visit::EdgeRef;
use schemars::JsonSchema;
use serde::Serialize;

use super::graph::{Node, Tie};
use super::layout::Layout;
use crate::model::Key;
use crate::model::capi::CLUSTER;
use crate::model::guesses::Ground;
use crate::model::rules::Trait;

/// `-o json` prints these names.
#[derive(Clone, Copy, Debug, Default, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    Cluster,
    #[default]
    Owned,
    RootKind,
    MoveLabel,
    BelongsTo,
    Convention,
    ProviderTable,
    SpelledKind,
    FieldName,
    Description,
    MatchingName,
    OwnerOf,
    Recorded,
}

#[derive(Clone, Debug, Default, PartialEq, JsonSchema, Serialize)]
pub struct Cause {
    pub rule: Rule,
    /// The other object in that rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<Box<Key>>,
    /// The pointer to the field of `by` that names this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = self.by.as_ref().map(ToString::to_string).unwrap_or_default();
        let field = self.field.as_deref().unwrap_or("a patch or a variable").escape_debug();
        let why = match self.rule {
            Rule::Cluster => return f.write_str("a Cluster in the scope"),
            Rule::Owned => return f.write_str("owned by an object in the move"),
            Rule::RootKind => return f.write_str("of a kind that moves with its namespace"),
            Rule::MoveLabel => return f.write_str("labelled to move"),
            Rule::BelongsTo => return write!(f, "belongs to {}", by.escape_debug()),
            Rule::OwnerOf => return write!(f, "owns {}", by.escape_debug()),
            Rule::Recorded => return f.write_str("part of an unfinished move, or of the backup"),
            Rule::Convention => "by Cluster API's conventions",
            Rule::ProviderTable => "by the provider table",
            Rule::SpelledKind => "a guess, as the field spells out its kind",
            Rule::FieldName => "a guess from the field's name",
            Rule::Description => "a guess from the field's description in the CRD",
            Rule::MatchingName => "a guess, as the field's name matches its kind",
        };
        write!(f, "named by {} in {field}: {why}", by.escape_debug())
    }
}

/// The causes of the `planned` objects, less those that are simply owned, which are most of a fleet.
pub(super) fn of(layout: &Layout, planned: impl Fn(Node) -> bool) -> HashMap<Key, Cause> {
    let graph = &layout.graph;
    let cause = |rule, by: Option<Node>, field: Option<&String>| Cause {
        rule,
        by: by.map(|node| graph.object(node).key.clone().into()),
        field: field.cloned(),
    };
    let (nodes, mut causes) = (layout.nodes(&planned), HashMap::new());
    for &node in &nodes {
        let object = graph.object(node);
        let upper = |tie| {
            let edges =
                graph.edges.edges_directed(node, Direction::Incoming).filter(|edge| *edge.weight() == tie);
            edges.map(|edge| edge.source()).find(|&upper| planned(upper) && layout.is_moving(node))
        };
        let found = match (upper(Tie::Owns), upper(Tie::NamedBy)) {
            _ if object.is(CLUSTER) => Some(cause(Rule::Cluster, None, None)),
            (Some(_), _) => continue,
            (_, Some(upper)) => Some(cause(Rule::BelongsTo, Some(upper), None)),
            _ if object.has(Trait::Root) => Some(cause(Rule::RootKind, None, None)),
            _ if object.moves_hierarchy() || object.moves_by_label() => {
                Some(cause(Rule::MoveLabel, None, None))
            }
            _ => None,
        };
        causes.insert(node, found);
    }
    let mut offer = |node: Node, rule, by: Node, field: Option<&String>| {
        if let Some(open @ None) = causes.get_mut(&node) {
            *open = Some(cause(rule, Some(by), field));
        }
    };
    for &node in &nodes {
        for (link, referent) in graph.referents(node) {
            offer(
                referent,
                if link.is_ruled { Rule::ProviderTable } else { Rule::Convention },
                node,
                link.at.as_ref(),
            );
        }
    }
    for &node in &nodes {
        for (guess, referent) in layout.guesses(node) {
            let rule = match guess.ground {
                Ground::SpelledKind => Rule::SpelledKind,
                Ground::FieldName => Rule::FieldName,
                Ground::Description => Rule::Description,
                Ground::MatchingName | Ground::Weak => Rule::MatchingName,
            };
            offer(*referent, rule, node, Some(&guess.at));
        }
    }
    for &node in &nodes {
        for owner in graph.owners(node) {
            offer(owner, Rule::OwnerOf, node, None);
        }
    }
    let settle = |(node, found): (Node, Option<Cause>)| {
        (graph.object(node).key.clone(), found.unwrap_or_else(|| cause(Rule::Recorded, None, None)))
    };
    causes.into_iter().map(settle).collect()
}

//! Why each object is in a plan, or is not.

use std::collections::{HashMap, HashSet, VecDeque};

use petgraph::visit::EdgeRef;
use schemars::JsonSchema;
use serde::Serialize;

use super::graph::{Node, Tie};
use super::layout::Layout;
use super::{Cause, Pins, Plan};
use crate::model::capi::{self, CLUSTER};
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot};

pub const OWNED: &str = "owned by";

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    Moved,
    CopiedAndKept,
    Left,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub key: Key,
    pub fate: Fate,
    /// The index of the entry through which this one is reached. It is always an earlier one.
    pub parent: Option<usize>,
    /// How it is tied to the parent, or else why it is a root.
    pub via: &'static str,
    /// Why it is kept or left.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub cause: Option<Cause>,
}

/// The plan as a forest, with the objects that are tied to it and left. `others` are the
/// objects of kinds that do not move.
pub fn forest(source: &Snapshot, others: &[Object], plan: &Plan, pins: &Pins) -> Vec<Entry> {
    let layout = Layout::new(source, &plan.namespace, pins);
    let graph = &layout.graph;
    let mut waiting: HashMap<_, _> = plan.objects().map(|object| (&object.key, None)).collect();
    waiting.extend(plan.shared.iter().map(|shared| (&shared.object.key, shared.kept)));
    let (mut entries, mut places) = (Vec::new(), HashMap::new());
    let has_no_owner = |node: Node| graph.owners(node).next().is_none();
    let rounds = [
        graph.nodes(|object| object.is(CLUSTER)),
        // A Secret that an unused class reads has no owner either, and must hang under its reader.
        layout.nodes(|node| has_no_owner(node) && layout.is_moving(node)),
        layout.nodes(has_no_owner),
        layout.nodes(|_| true),
    ];
    for root in rounds.into_iter().flatten() {
        // What a unit owns is listed before what it only refers to, so that it hangs by its owner.
        let mut open = VecDeque::from([(root, None, root_reason(graph.object(root)))]);
        let mut referred = VecDeque::new();
        while let Some((node, parent, via)) = open.pop_front().or_else(|| referred.pop_front()) {
            let object = graph.object(node);
            let Some(reason) = waiting.remove(&object.key) else { continue };
            let here = Some(entries.len());
            places.insert(object.uid(), entries.len());
            let fate = if reason.is_some() { Fate::CopiedAndKept } else { Fate::Moved };
            entries.push(Entry {
                key: object.key.clone(),
                fate,
                parent,
                via,
                reason: reason.map(|kept| kept.to_string()),
                cause: Some(plan.cause(&object.key)),
            });

            let is_near = |next: Node| {
                !graph.object(next).is(CLUSTER)
                    && layout.unit(next).is_none_or(|unit| layout.unit(root) == Some(unit))
            };
            let mut below: Vec<_> = graph.edges.edges(node).filter(|edge| is_near(edge.target())).collect();
            below.sort_by_key(|edge| (edge.target(), *edge.weight() != Tie::Owns));
            open.extend(below.iter().map(|edge| (edge.target(), here, describe(*edge.weight()))));
            let needed = (graph.referents(node).map(|(_, referent)| referent))
                .chain(layout.guesses(node).map(|&(_, referent)| referent))
                .map(|referent| (referent, describe(Tie::RefersTo)))
                .chain(graph.owners(node).map(|owner| (owner, "owner of")));
            referred.extend(needed.filter(|&(next, _)| is_near(next)).map(|(next, via)| (next, here, via)));
        }
    }
    let loose: HashSet<_> = plan.left.iter().map(|object| &object.key).collect();
    for object in source.iter().chain(others).filter(|object| !places.contains_key(object.uid())) {
        let parent = object.owners().find_map(|owner| places.get(owner.uid()).copied());
        let in_graph = graph.node(&object.key).is_some();
        if loose.contains(&object.key) || (parent.is_some() && !in_graph) {
            let via = if parent.is_some() { describe(Tie::Owns) } else { "labelled with a Cluster's name" };
            let reason = Some(reason_left(object, source, plan).into());
            entries.push(Entry {
                key: object.key.clone(),
                fate: Fate::Left,
                parent,
                via,
                reason,
                cause: None,
            });
        }
    }
    entries
}

fn describe(tie: Tie) -> &'static str {
    match tie {
        Tie::Owns => OWNED,
        Tie::RefersTo => "referred to by",
        Tie::NamedBy => "names",
    }
}

fn root_reason(object: &Object) -> &'static str {
    match object {
        _ if object.is(CLUSTER) => "a Cluster in the scope",
        _ if object.has(Trait::Root) => "of a kind that moves with its namespace",
        _ if object.moves_hierarchy() => "labelled move-hierarchy",
        _ if object.moves_by_label() => "labelled move",
        _ => "part of an unfinished move, or of the backup",
    }
}

pub fn reason_left(object: &Object, source: &Snapshot, plan: &Plan) -> &'static str {
    let is_neighbours =
        || plan.staying.iter().flat_map(|unit| &unit.members).any(|member| member.key == object.key);
    let is_owned = || object.owners().any(|owner| plan.objects().any(|planned| planned.uid() == owner.uid()));
    match object {
        _ if object.has(Trait::Left) => "its kind is left, by --leave-kind or the provider table",
        _ if source.get(&object.key).is_none() => "its kind does not move without --include-kind",
        _ if is_neighbours() => "it belongs to a Cluster that was not chosen",
        _ if is_owned() => {
            "its owner is included only for its move label or a reference to it, which does not include what it owns"
        }
        _ if object.moves_hierarchy() || object.moves_by_label() => "no chosen Cluster uses it",
        _ if object.label(capi::CLUSTER_NAME).is_some() => "a label alone does not take an object along",
        _ => "nothing in the move owns it or refers to it",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::capi::{CLUSTER_NAME, MOVE, MOVE_HIERARCHY};
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::{choosing, plan_with, snapshot};

    #[test]
    fn each_object_hangs_under_what_takes_it_along() {
        let (a, vault) = (object("Cluster", "a"), object("Vault", "vault").labelled(MOVE, ""));
        let machine = object("Machine", "m").owned_by(&a).owned_by(&vault).with("/spec/secretName", "read");
        let b = object("Cluster", "b").with("/spec/secretName", "read");
        let objects = [
            object("Secret", "a-ca"),
            object("Secret", "read"),
            object("Secret", "stray").labelled(CLUSTER_NAME, "a"),
            object("Secret", "under").owned_by(&vault),
            object("Secret", "unrelated"),
            object("Box", "theirs").owned_by(&b).owned_by(&vault),
            object("ClusterClass", "class"),
            object("Widget", "all").labelled(MOVE_HIERARCHY, ""),
            object("Widget", "one").labelled(MOVE, ""),
            object("Widget", "pinned"),
            machine.clone(),
            vault,
            a,
            b,
        ];
        let others = [object("Record", "other").owned_by(&machine), object("Record", "alone")];
        let pins = Pins { shared: [object("Widget", "pinned").key.clone()].into(), ..Pins::default() };
        let entries = forest(&snapshot(&objects), &others, &plan_with(&objects, &pins), &pins);
        let line = |Entry { key, fate, parent, via, .. }: &Entry| {
            format!("{} {fate:?}: {via} {}", key.name, parent.map_or("-", |parent| &entries[parent].key.name))
        };
        assert_eq!(
            Vec::from_iter(entries.iter().map(line)),
            [
                "a Moved: a Cluster in the scope -",
                "a-ca Moved: names a",
                "m Moved: owned by a",
                "read CopiedAndKept: referred to by m",
                "vault Moved: owner of m",
                "b Moved: a Cluster in the scope -",
                "theirs Moved: owned by b",
                "class Moved: of a kind that moves with its namespace -",
                "all Moved: labelled move-hierarchy -",
                "one Moved: labelled move -",
                "pinned Moved: part of an unfinished move, or of the backup -",
                "stray Left: labelled with a Cluster's name -",
                "under Left: owned by vault",
                "other Left: owned by m",
            ]
        );
    }

    #[test]
    fn each_object_that_stays_has_its_own_reason() {
        let (a, b) = (object("Cluster", "a").with("/spec/secretName", "read"), object("Cluster", "b"));
        let staying = [
            (of_group("tinkerbell.org", "Workflow", "w"), "its kind is left"),
            (object("Machine", "m").owned_by(&b), "it belongs to a Cluster that was not chosen"),
            (object("Widget", "under").owned_by(&object("Secret", "read")), "its owner is included only"),
            (object("ClusterClass", "class"), "no chosen Cluster uses it"),
            (
                object("Widget", "theirs").labelled(MOVE, "").labelled(CLUSTER_NAME, "b"),
                "no chosen Cluster uses it",
            ),
            (object("Widget", "labelled").labelled(CLUSTER_NAME, "a"), "a label alone"),
            (object("Widget", "unrelated").owned_by(&object("Vault", "v")), "nothing in the move"),
        ];
        let objects: Vec<_> = staying
            .iter()
            .map(|(object, _)| object.clone())
            .chain([a, b, object("Secret", "read")])
            .collect();
        let (source, plan) = (snapshot(&objects), plan_with(&objects, &choosing("a")));
        for (object, reason) in staying.into_iter().chain([(object("Record", "r"), "its kind does not move")])
        {
            assert!(reason_left(&object, &source, &plan).starts_with(reason), "{}", object.key);
        }
    }
}

//! Which objects on the target are this move's own, and so its to change or remove.
//!
//! An undo deletes what this returns. So an object with no mark of ours counts only if it is under one of the unit's
//! copies, is no older than the first of them, and is neither a Cluster nor shared.

use super::graph::{Graph, Tie};
use crate::model::capi::{self, CLUSTER};
use crate::model::marks::{self, Group, MoveId};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot};

/// A unit's copies: those that are marked as such, and all that has come to be under them since.
/// Objects that are `spared` are shared, or were on the target before.
pub fn of_unit(
    target: &Snapshot,
    move_id: &MoveId,
    unit: &str,
    spared: impl Fn(&Object) -> bool,
) -> Vec<Object> {
    let is_root = |object: &Object| {
        move_id.unit_of(object) == Some(unit) || marks::deleted_with(object) == Some(Group::Unit(unit))
    };
    let roots = target.iter().filter(|object| is_root(object));
    let Some(since) = roots.map(Object::created).min() else { return Vec::new() };
    let ours = |object: &Object| {
        object.annotation(marks::COPY).is_none()
            && !object.is(CLUSTER)
            && !spared(object)
            && object.created() >= since
    };
    // A view may hold a whole fleet, and each of its units asks.
    let mut graph = Graph::new(target.iter().filter(|object| is_root(object) || ours(object)));
    for node in graph.nodes(|object| object.has(Trait::MadeOnSight)) {
        if let Some(cluster) = capi::named_cluster(graph.object(node)).and_then(|key| graph.node(&key)) {
            graph.link(cluster, node, Tie::NamedBy);
        }
    }
    graph.objects(&graph.under(graph.nodes(is_root), ours))
}

/// The classes that `clusters` use, with all under them.
pub fn classes_used_by<'a>(objects: &Snapshot, clusters: impl IntoIterator<Item = &'a Object>) -> Snapshot {
    let mut graph = Graph::new(objects.iter());
    super::links::link_class_templates(&mut graph);
    let classes = clusters.into_iter().filter_map(|cluster| graph.node(&capi::class_of(cluster)?)).collect();
    graph.objects(&graph.under(classes, |object| !object.is(CLUSTER))).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::object;
    use crate::plan::samples::{names, snapshot};

    #[test]
    fn an_undo_takes_a_units_copies_and_nothing_that_the_target_had_or_another_move_made() {
        let made = |kind, name, time| object(kind, name).with("/metadata/creationTimestamp", time);
        let cluster = made("Cluster", "a", "2").annotated(marks::COPY, "uid/fleet/a");
        let (machine, spared) =
            (made("Machine", "machine", "2").owned_by(&cluster), made("Widget", "spared", "3"));
        let target = snapshot(&[
            made("Secret", "copy", "3").annotated(marks::COPY, "uid/fleet/a"),
            made("Box", "late", "4").owned_by(&machine),
            made("Widget", "marked", "3").annotated(capi::DELETE_FOR_MOVE, "capi-move/a"),
            made("ClusterResourceSetBinding", "binding", "3").with("/spec/clusterName", "a"),
            made("Machine", "only-names-it", "3").with("/spec/clusterName", "a"),
            made("Widget", "older", "1").owned_by(&cluster),
            made("Cluster", "owned", "3").owned_by(&cluster),
            made("Widget", "shared", "3").owned_by(&cluster).annotated(marks::COPY, "uid/fleet"),
            made("Widget", "neighbours", "3").annotated(marks::COPY, "uid/fleet/b"),
            made("Widget", "foreign", "3").annotated(marks::COPY, "other/fleet/a"),
            made("Secret", "under-spared", "3").owned_by(&spared),
            spared.owned_by(&cluster),
            machine,
            cluster,
        ]);
        let copies =
            of_unit(&target, &MoveId::new("uid", "fleet"), "a", |object| object.key.name == "spared");
        assert_eq!(names(&copies), "a binding copy late machine marked");
    }

    #[test]
    fn a_class_in_use_keeps_its_templates_and_no_other_class() {
        let class =
            object("ClusterClass", "used").with("/spec/ref", json!({"kind": "BoxTemplate", "name": "named"}));
        let user = object("Cluster", "a").with("/spec/topology/class", "used").owned_by(&class);
        let objects = [
            object("BoxTemplate", "named"),
            object("BoxTemplate", "owned").owned_by(&class),
            object("ClusterClass", "idle"),
            class,
            user.clone(),
        ];
        assert_eq!(names(classes_used_by(&snapshot(&objects), [&user]).iter()), "named owned used");
    }
}

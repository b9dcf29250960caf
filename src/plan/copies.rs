//! Which objects on the target are this move's own, and so its to change or remove.

use super::graph::{Graph, Tie};
use crate::model::capi::{self, CLUSTER};
use crate::model::marks::{self, Brand};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot};

/// A unit's copies: those with its brand, and all that has come to be under them since.
/// Objects that are `spared` are shared, or were on the target before.
pub fn of_unit(
    target: &Snapshot,
    brand: &Brand,
    unit: &str,
    spared: impl Fn(&Object) -> bool,
) -> Vec<Object> {
    let mut graph = Graph::new(target.iter());
    for node in graph.nodes(|object| object.has(Trait::MadeOnSight)) {
        if let Some(cluster) = capi::named_cluster(graph.object(node)).and_then(|key| graph.node(&key)) {
            graph.link(cluster, node, Tie::NamedBy);
        }
    }
    let roots =
        graph.nodes(|object| brand.unit_of(object) == Some(unit) || marks::doomed_with(object) == Some(unit));
    let since = roots.iter().map(|&root| graph.object(root).created()).min().unwrap_or_default();
    let ours = |object: &Object| {
        object.annotation(marks::COPY).is_none()
            && !object.is(CLUSTER)
            && !spared(object)
            && object.created() >= since
    };
    graph.objects(&graph.under(roots, ours))
}

/// The classes that `clusters` use, with all under them.
pub fn classes_used_by<'a>(objects: &Snapshot, clusters: impl IntoIterator<Item = &'a Object>) -> Snapshot {
    let mut graph = Graph::new(objects.iter());
    super::links::link_class_templates(&mut graph);
    let classes = clusters.into_iter().filter_map(|cluster| graph.node(&capi::class_of(cluster)?)).collect();
    graph.objects(&graph.under(classes, |object| !object.is(CLUSTER))).into_iter().collect()
}

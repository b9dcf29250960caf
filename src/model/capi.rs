//! Cluster API's names, and its fields in both contracts, v1beta1 and v1beta2.

use std::borrow::Cow;

use serde_json::Value;

use super::selector::selects;
use super::{Key, KindName, Object, Owner, items, packing, text};

pub const CORE: &str = "cluster.x-k8s.io";
pub const CLUSTER: KindName = (CORE, "Cluster");
pub const CLUSTER_CLASS: KindName = (CORE, "ClusterClass");
pub const MACHINE: KindName = (CORE, "Machine");
pub const MACHINE_SET: KindName = (CORE, "MachineSet");
pub const MACHINE_DEPLOYMENT: KindName = (CORE, "MachineDeployment");
pub const MACHINE_POOL: KindName = (CORE, "MachinePool");
pub const HEALTH_CHECK: KindName = (CORE, "MachineHealthCheck");
pub const RESOURCE_SET: KindName = ("addons.cluster.x-k8s.io", "ClusterResourceSet");
pub const ADDRESS_CLAIM: KindName = ("ipam.cluster.x-k8s.io", "IPAddressClaim");

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
pub const PROVIDER: &str = "cluster.x-k8s.io/provider";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
/// On an infrastructure object that a system other than its provider runs.
pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
pub const CONVERSION_DATA: &str = "cluster.x-k8s.io/conversion-data";
/// Followed by a version, it labels the CRDs that meet that contract.
pub const CONTRACT: &str = "cluster.x-k8s.io/v1";
pub const CLUSTERCTL: &str = "clusterctl.cluster.x-k8s.io";
pub const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
pub const MOVE_HIERARCHY: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";
pub const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

const SECRET_SUFFIXES: [&str; 6] = ["-kubeconfig", "-ca", "-etcd", "-sa", "-proxy", "-apiserver-etcd-client"];

pub fn is_cluster_api_group(group: &str) -> bool {
    group == CORE || group.ends_with(".cluster.x-k8s.io")
}

pub fn is_paused(cluster: &Object) -> bool {
    cluster.at("/spec/paused") == true
}

/// Read as v1beta1, an object keeps the newer conditions under `status.v1beta2`.
pub fn condition<'a>(object: &'a Object, name: &str) -> Option<Cow<'a, Value>> {
    let lists = ["/status/v1beta2/conditions", "/status/conditions"].map(|place| items(object.at(place)));
    packing::find(lists.into_iter().flatten(), "type", name)
}

pub fn condition_is(object: &Object, name: &str, status: &str) -> bool {
    condition(object, name).is_some_and(|condition| condition["status"] == status)
}

pub fn class_of(cluster: &Object) -> Option<Key> {
    let topology = cluster.at("/spec/topology");
    let name = topology["classRef"]["name"].as_str().or(topology["class"].as_str())?;
    let namespace = topology["classRef"]["namespace"].as_str().or(topology["classNamespace"].as_str());
    let namespace = namespace.filter(|name| !name.is_empty()).unwrap_or(&cluster.key.namespace);
    Some(Key::new(CLUSTER_CLASS, namespace, name))
}

/// Whether the webhooks take this class at once, instead of polling for it.
pub fn class_is_reconciled(class: &Object) -> bool {
    let variables = condition(class, "VariablesReady").or(condition(class, "VariablesReconciled"));
    class.at("/status/observedGeneration") == class.generation()
        && variables.is_some_and(|condition| condition["status"] != "False")
}

/// The Cluster that an object names as its own without an owner reference.
pub fn named_cluster(object: &Object) -> Option<Key> {
    let name = if object.key.is_secret() {
        SECRET_SUFFIXES.iter().find_map(|suffix| object.key.name.strip_suffix(suffix))
    } else if is_cluster_api_group(&object.key.group) {
        object.cluster_field()
    } else {
        None
    };
    Some(Key::new(CLUSTER, &object.key.namespace, name?))
}

/// Whether a resource set or a chart proxy is meant for a Cluster.
pub fn serves_by_selector(addon: &Object, cluster: &Object) -> bool {
    let selector = addon.at("/spec/clusterSelector");
    selector.is_object()
        && addon.key.namespace == cluster.key.namespace
        && selects(selector, &cluster.metadata()["labels"])
}

/// The name of the Cluster that an object says it is part of.
pub fn cluster_name(object: &Object) -> Option<&str> {
    if object.is(CLUSTER) {
        return Some(&object.key.name);
    }
    object.cluster_field().or(object.label(CLUSTER_NAME))
}

pub fn kubeconfig_of(cluster: &Key) -> Key {
    Key::new(("", "Secret"), &cluster.namespace, &format!("{}-kubeconfig", cluster.name))
}

fn named_at<'a>(object: &'a Object, field: &str) -> Option<&'a Key> {
    object.links().iter().find(|link| link.at.as_deref() == Some(field)).map(|link| &link.key)
}

pub fn control_plane_of(cluster: &Object) -> Option<&Key> {
    named_at(cluster, "/spec/controlPlaneRef")
}

/// Of a Cluster, a Machine or a MachinePool.
pub fn infrastructure_of(object: &Object) -> Option<&Key> {
    named_at(object, "/spec/infrastructureRef")
        .or_else(|| named_at(object, "/spec/template/spec/infrastructureRef"))
}

pub fn is_in_control_plane(machine: &Object, cluster: &Object) -> bool {
    let is_plane = |owner: Owner| control_plane_of(cluster) == Some(&owner.key(&machine.key.namespace));
    machine.label(CONTROL_PLANE).is_some() || machine.owners().any(is_plane)
}

/// `objects` may hold other Clusters' too.
pub fn control_plane_machines<'a>(
    cluster: &Object,
    objects: impl IntoIterator<Item = &'a Object>,
) -> impl Iterator<Item = &'a Object> {
    objects.into_iter().filter(|object| {
        object.is(MACHINE)
            && object.key.namespace == cluster.key.namespace
            && cluster_name(object).is_none_or(|name| name == cluster.key.name)
            && is_in_control_plane(object, cluster)
    })
}

pub fn infrastructure_is_ready(cluster: &Object) -> bool {
    cluster.at("/status/initialization/infrastructureProvisioned") == true
        || cluster.at("/status/infrastructureReady") == true
}

pub fn control_plane_is_initialized(cluster: &Object) -> bool {
    cluster.at("/status/initialization/controlPlaneInitialized") == true
        || cluster.at("/status/controlPlaneReady") == true
        || condition_is(cluster, "ControlPlaneInitialized", "True")
}

pub fn is_emptied_set(object: &Object) -> bool {
    object.is(MACHINE_SET) && object.thawed().at("/spec/replicas") == 0
}

/// Empty until a Machine has one.
pub fn node_of(machine: &Object) -> &str {
    text(machine.at("/status/nodeRef/name"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    #[test]
    fn an_addon_serves_the_clusters_of_its_namespace_that_its_selector_matches() {
        let cluster = object("Cluster", "a").labelled("cni", "x");
        let addon = object("ClusterResourceSet", "s").with("/spec/clusterSelector/matchLabels/cni", "x");
        assert!(serves_by_selector(&addon, &cluster));
        assert!(!serves_by_selector(&addon, &cluster.labelled("cni", "y")));
        assert!(!serves_by_selector(&addon, &cluster.with("/metadata/namespace", "other")));
        assert!(!serves_by_selector(&object("ClusterResourceSet", "s"), &cluster));
    }

    #[test]
    fn a_class_is_reconciled_once_this_generation_has_its_variables() {
        let class = object("ClusterClass", "c").with("/metadata/generation", 2);
        for (seen, status, expected) in [(2, "True", true), (1, "True", false), (2, "False", false)] {
            let class = class.with("/status/observedGeneration", seen).reporting("VariablesReady", status);
            assert_eq!(class_is_reconciled(&class), expected);
        }
    }

    #[test]
    fn an_initialized_control_plane_does_not_make_the_infrastructure_ready() {
        let cluster = object("Cluster", "a").with("/status/initialization/controlPlaneInitialized", true);
        assert!(!infrastructure_is_ready(&cluster));
    }
}

//! Cluster API's names, and its fields in both contracts, v1beta1 and v1beta2.

use serde_json::Value;

use super::{Key, KindName, Object, group_of, items, text};

pub const CORE: &str = "cluster.x-k8s.io";
pub const CLUSTER: KindName = (CORE, "Cluster");
pub const CLUSTER_CLASS: KindName = (CORE, "ClusterClass");
pub const MACHINE: KindName = (CORE, "Machine");
pub const MACHINE_SET: KindName = (CORE, "MachineSet");
pub const HEALTH_CHECK: KindName = (CORE, "MachineHealthCheck");
pub const RESOURCE_SET: KindName = ("addons.cluster.x-k8s.io", "ClusterResourceSet");
pub const BINDING: KindName = ("addons.cluster.x-k8s.io", "ClusterResourceSetBinding");
pub const ADDRESS_CLAIM: KindName = ("ipam.cluster.x-k8s.io", "IPAddressClaim");

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const CONVERSION_DATA: &str = "cluster.x-k8s.io/conversion-data";
pub const CLUSTERCTL: &str = "clusterctl.cluster.x-k8s.io";
pub const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
pub const MOVE_HIERARCHY: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";
pub const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

const SECRET_SUFFIXES: [&str; 6] = ["-kubeconfig", "-ca", "-etcd", "-sa", "-proxy", "-apiserver-etcd-client"];
const REFERENCE_FIELDS: [&str; 5] =
    ["infrastructureRef", "controlPlaneRef", "configRef", "templateRef", "ref"];

pub fn is_cluster_api_group(group: &str) -> bool {
    group == CORE || group.ends_with(".cluster.x-k8s.io")
}

pub fn is_paused(cluster: &Object) -> bool {
    cluster.at("/spec/paused") == true
}

/// Read as v1beta1, an object keeps the newer conditions under `status.v1beta2`.
pub fn condition<'a>(object: &'a Object, name: &str) -> Option<&'a Value> {
    ["/status/v1beta2/conditions", "/status/conditions"]
        .into_iter()
        .flat_map(|place| items(object.at(place)))
        .find(|condition| condition["type"] == name)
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
    } else {
        object.at("/spec/clusterName").as_str().filter(|_| is_cluster_api_group(&object.key.group))
    };
    Some(Key::new(CLUSTER, &object.key.namespace, name?))
}

pub fn pool_of(claim: &Object) -> Option<Key> {
    reference(claim.at("/spec/poolRef"), &claim.key.namespace).filter(|_| claim.is(ADDRESS_CLAIM))
}

/// The infrastructure, bootstrap and template objects that the contract's fields point to.
pub fn references(object: &Object) -> Vec<Key> {
    let mut found = Vec::new();
    let mut open = vec![object.at("/spec")];
    while let Some(value) = open.pop().filter(|_| is_cluster_api_group(&object.key.group)) {
        open.extend(items(value));
        for (name, field) in value.as_object().into_iter().flatten() {
            match REFERENCE_FIELDS.contains(&name.as_str()) {
                true => found.extend(reference(field, &object.key.namespace)),
                false => open.push(field),
            }
        }
    }
    found
}

fn reference(value: &Value, namespace: &str) -> Option<Key> {
    let group = value["apiGroup"].as_str().unwrap_or_else(|| group_of(text(&value["apiVersion"])));
    let namespace = value["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or(namespace);
    Some(Key::new((group, value["kind"].as_str()?), namespace, value["name"].as_str()?))
}

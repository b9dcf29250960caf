//! What a Cluster cannot run without. It shares no code with the planner, so it cannot share a bug.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{id, items, text};

const SECRET_SUFFIXES: [&str; 6] = ["kubeconfig", "ca", "etcd", "sa", "proxy", "apiserver-etcd-client"];

pub fn owners(object: &Value) -> impl Iterator<Item = String> {
    items(&object["metadata"]["ownerReferences"]).iter().map(id)
}

/// Whether an object's name begins with that of a Cluster, as the names of its own objects do in the tests.
pub fn is_named_after(object: &str, cluster: &str) -> bool {
    let name = cluster.trim_start_matches("Cluster");
    object.split_once(name).is_some_and(|(_, rest)| rest.is_empty() || rest.starts_with('-'))
}

/// For each Cluster: its Secrets, its class, its resource sets, all under any of these, and the
/// Secrets from which their files come.
pub fn by_cluster(objects: &BTreeMap<&str, &Value>) -> BTreeMap<String, BTreeSet<String>> {
    let mut dependents: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (&dependent, object) in objects {
        for owner in owners(object) {
            dependents.entry(owner).or_default().push(dependent);
        }
    }
    let is_binding = |id: &str| id.starts_with("ClusterResourceSetBinding/");
    let parts = |cluster: &str| {
        let name = text(&objects[cluster]["metadata"]["name"]);
        let mut open = vec![cluster.to_owned(), format!("ClusterResourceSetBinding/{name}")];
        open.extend(SECRET_SUFFIXES.map(|suffix| format!("Secret/{name}-{suffix}")));
        let class = &objects[cluster]["spec"]["topology"]["classRef"];
        if class["namespace"].is_null() {
            open.push(format!("ClusterClass/{}", text(&class["name"])));
        }
        let mut parts = BTreeSet::new();
        while let Some(next) = open.pop() {
            let Some(object) = objects.get(next.as_str()) else { continue };
            if !parts.insert(next.clone()) {
                continue;
            }
            let under = dependents.get(&next).into_iter().flatten();
            open.extend(
                under.filter(|id| !is_binding(id) && !id.starts_with("Cluster/")).map(|&id| id.into()),
            );
            if is_binding(&next) {
                open.extend(owners(object));
            }
            let files = items(&object["spec"]["files"]).iter();
            open.extend(files.map(|file| format!("Secret/{}", text(&file["contentFrom"]["secret"]["name"]))));
        }
        parts
    };
    objects.keys().filter(|id| id.starts_with("Cluster/")).map(|&id| (id.into(), parts(id))).collect()
}

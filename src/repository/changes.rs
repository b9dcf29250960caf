//! What a generation has changed. The indexes tell that with no key, but only the parts have the Clusters' names.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use schemars::JsonSchema;
use serde::Serialize;

use super::Generation;
use crate::model::Key;
use crate::model::content::count;

/// More would not fit on a line of a table or a log.
const MOST_NAMED: usize = 3;

/// Clusters by the ID that an index gives them.
pub type ClusterNames = HashMap<String, Key>;

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    added: Vec<ChangedCluster>,
    changed: Vec<ChangedCluster>,
    removed: Vec<ChangedCluster>,
    /// Objects that belong to no single Cluster, such as a ClusterClass.
    shared_objects: bool,
    /// The CRDs, the providers' versions or the namespaces' labels.
    definitions: bool,
}

#[derive(Clone, JsonSchema, Serialize)]
struct ChangedCluster {
    id: String,
    /// As NAMESPACE/NAME. It is known only with a key.
    name: Option<String>,
}

impl Changes {
    pub fn between(earlier: &Generation, later: &Generation) -> Self {
        let (before, now) = (clusters_of(earlier), clusters_of(later));
        let (mut added, mut changed) = (Vec::new(), Vec::new());
        for (id, content) in &now {
            match before.get(id) {
                None => added.push(ChangedCluster::new(id)),
                Some(earlier) if earlier != content => changed.push(ChangedCluster::new(id)),
                Some(_) => {}
            }
        }
        let removed = before.keys().filter(|id| !now.contains_key(*id));
        Self {
            added,
            changed,
            removed: removed.map(|id| ChangedCluster::new(id)).collect(),
            shared_objects: other_parts(earlier, true) != other_parts(later, true),
            definitions: other_parts(earlier, false) != other_parts(later, false),
        }
    }

    pub fn cluster_ids(&self) -> impl Iterator<Item = &String> {
        self.added.iter().chain(&self.changed).chain(&self.removed).map(|cluster| &cluster.id)
    }

    pub fn named(mut self, names: &ClusterNames) -> Self {
        for cluster in self.added.iter_mut().chain(&mut self.changed).chain(&mut self.removed) {
            cluster.name = names.get(&cluster.id).map(|key| format!("{}/{}", key.namespace, key.name));
        }
        self
    }
}

impl ChangedCluster {
    fn new(id: &str) -> Self {
        Self { id: id.into(), name: None }
    }
}

/// The digest of each Cluster's part, by the Cluster's ID.
fn clusters_of(generation: &Generation) -> BTreeMap<&str, &str> {
    let mut clusters = BTreeMap::new();
    for part in &generation.parts {
        clusters.extend(part.label.cluster_ids().map(|id| (id.as_str(), part.label.content.as_str())));
    }
    clusters
}

/// The digests of the parts with shared objects, or else of the one with the definitions.
fn other_parts(generation: &Generation, has_objects: bool) -> BTreeSet<&str> {
    let labels = generation.parts.iter().map(|part| &part.label);
    let wanted = labels.filter(|label| !label.is_unit() && (label.objects > 0) == has_objects);
    wanted.map(|label| label.content.as_str()).collect()
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut phrases = Vec::new();
        for (verb, clusters) in
            [("added", &self.added), ("changed", &self.changed), ("removed", &self.removed)]
        {
            let names: Option<Vec<_>> = clusters.iter().map(|cluster| cluster.name.as_deref()).collect();
            match names {
                _ if clusters.is_empty() => {}
                Some(names) if names.len() <= MOST_NAMED => {
                    phrases.push(format!("{verb} {}", names.join(", ")))
                }
                _ => phrases.push(format!("{verb} {}", count(clusters.len(), "Cluster"))),
            }
        }
        if self.shared_objects {
            phrases.push("changed shared objects".into());
        }
        if self.definitions {
            phrases.push("changed CRDs, providers or namespace labels".into());
        }
        if phrases.is_empty() {
            return f.write_str("changed no object");
        }
        f.write_str(&phrases.join("; "))
    }
}

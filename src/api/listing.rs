//! The forms in which listings come, from etcd or from the API server's cache.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model::{Kind, Object, marks, packing};

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// As the store has it now. Unless the server and its etcd are recent, it decodes every
    /// object of the kind in the namespace for this, whatever the selector.
    Exact,
    /// From the server's cache, and no older than any object of the kind that this client has
    /// read or written. It comes in one page, since many servers page only from the store.
    Cached,
}

/// By resource, the newest version that a reply has shown. A cache is sure to reach such a
/// version, but not a list's own, which may come from a write to another kind.
#[derive(Default)]
pub struct MinimumVersions {
    newest: HashMap<String, u64>,
    pub cache_failed: bool,
}

impl MinimumVersions {
    pub fn note(&mut self, object: &Object) {
        if let (Ok(version), false) = (object.resource_version().parse(), object.key.name.is_empty()) {
            let newest = self.newest.entry(object.kind.resource()).or_default();
            *newest = (*newest).max(version);
        }
    }

    pub fn has(&self, kind: &Kind) -> bool {
        self.newest.contains_key(&kind.resource())
    }

    pub fn of(&self, kind: &Kind) -> Option<u64> {
        self.newest.get(&kind.resource()).copied().filter(|&version| version > 0 && !self.cache_failed)
    }
}

#[derive(Deserialize)]
pub struct Page<T> {
    pub metadata: PageMetadata,
    // Required, though it may be null: a gateway's `{}` must not pass for an empty list.
    #[serde(deserialize_with = "Option::deserialize", bound = "T: Deserialize<'de>")]
    pub items: Option<Vec<T>>,
}

#[derive(Deserialize)]
pub struct PageMetadata {
    #[serde(default, rename = "continue")]
    pub next: String,
    #[serde(default, rename = "resourceVersion")]
    pub version: String,
}

/// Packed as it is parsed, so that no page is ever whole as a tree.
#[derive(Deserialize)]
#[serde(from = "Value")]
pub struct Packed(pub Value);

impl From<Value> for Packed {
    fn from(mut object: Value) -> Self {
        packing::pack(&mut object);
        Self(object)
    }
}

#[derive(Deserialize)]
pub struct Outline {
    metadata: Ties,
}

impl Outline {
    /// Another annotation may hold the whole of a Secret.
    pub fn into_json(mut self) -> Value {
        self.metadata.annotations.retain(|name, value| marks::is_ours(name, value));
        json!({ "metadata": self.metadata })
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Ties {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    labels: Value,
    annotations: Map<String, Value>,
    owner_references: Value,
}

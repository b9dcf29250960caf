//! The forms in which listings come, from etcd or from the API server's cache.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::Fault;
use crate::model::{Kind, Object, marks};

const TIES: [&str; 7] =
    ["name", "namespace", "uid", "resourceVersion", "labels", "annotations", "ownerReferences"];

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
}

/// `str::parse` is compiled with the optimiser on, which the generic `from_slice` would not be here.
pub fn parse_json(bytes: &[u8]) -> Option<Value> {
    str::from_utf8(bytes).ok()?.parse().ok()
}

/// An item of a page. It is parsed when its turn comes, so that no page is ever whole as a tree.
#[derive(Clone, Deserialize)]
pub struct Item(Box<RawValue>);

impl Item {
    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// One that is nested too deeply fails its listing: a delete must not go by a listing that lacks it.
    pub fn json(self) -> Result<Value, Fault> {
        let json = self.text().parse().ok().filter(|json: &Value| json["metadata"]["name"].is_string());
        json.ok_or_else(|| Fault::Unavailable("an item is not the JSON that was expected".into()))
    }
}

/// Only what ties an object to others.
pub fn outline(mut object: Value) -> Value {
    let mut metadata = match object.get_mut("metadata").map(Value::take) {
        Some(Value::Object(metadata)) => metadata,
        _ => Map::new(),
    };
    metadata.retain(|name, _| TIES.contains(&name.as_str()));
    // Another annotation may hold the whole of a Secret.
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.retain(|name, value| marks::is_ours(name, value));
    }
    Map::from_iter([("metadata".into(), metadata.into())]).into()
}

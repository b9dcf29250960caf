//! The forms in which listings come, from etcd or from the API server's cache.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Fault;
use crate::model::{Kind, Object, marks, packing};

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

pub fn parse_object(bytes: &[u8]) -> Option<Value> {
    packing::parse(str::from_utf8(bytes).ok()?)
}

/// An item of a page. It is parsed when its turn comes, so that no page is ever whole as a tree.
#[derive(Clone, Deserialize)]
pub struct Item(Box<RawValue>);

impl Item {
    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// It is [packed](packing). One that is nested too deeply fails its listing: a delete must not go by a listing
    /// that lacks it.
    pub fn json(&self) -> Result<Value, Fault> {
        named(packing::parse(self.text()))
    }

    /// Only what ties the object to others.
    pub fn outline(&self) -> Result<Value, Fault> {
        #[derive(Deserialize)]
        struct Outline {
            metadata: Ties,
        }
        let outline = serde_json::from_str::<Outline>(self.text()).ok();
        named(outline.map(|outline| outline.metadata.into_json()))
    }
}

fn named(json: Option<Value>) -> Result<Value, Fault> {
    let json = json.filter(|json| json["metadata"]["name"].is_string());
    json.ok_or_else(|| Fault::Unavailable("an item is not the JSON that was expected".into()))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ties {
    name: Value,
    namespace: Value,
    uid: Value,
    resource_version: Value,
    labels: Value,
    annotations: Value,
    owner_references: Value,
}

impl Ties {
    fn into_json(mut self) -> Value {
        // Another annotation may hold the whole of a Secret.
        if let Value::Object(annotations) = &mut self.annotations {
            annotations.retain(|name, value| marks::is_ours(name, value));
        }
        let fields = [
            ("name", self.name),
            ("namespace", self.namespace),
            ("uid", self.uid),
            ("resourceVersion", self.resource_version),
            ("labels", self.labels),
            ("annotations", self.annotations),
            ("ownerReferences", self.owner_references),
        ];
        let metadata: Value = fields.into_iter().filter(|(_, value)| !value.is_null()).collect();
        Value::from_iter([("metadata", metadata)])
    }
}

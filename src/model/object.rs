//! One object, and a set of them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::references::{self, Link};
use super::rules::{Relation, Rule, Trait};
use super::{Key, Kind, KindName, capi, group_of, packing, path};

/// Cheap to clone. It may be a Secret, so it has no `Debug`.
#[derive(Clone)]
pub struct Object {
    pub kind: Arc<Kind>,
    pub key: Key,
    body: Arc<Body>,
}

struct Body {
    json: Value,
    links: OnceLock<Vec<Link>>,
}

/// Whether a watch has shown an object as it is, or as it was when it went.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Present,
    Deleted,
}

/// One entry of `ownerReferences`.
#[derive(Clone, Copy)]
pub struct Owner<'a>(pub &'a Value);

/// A string, or "" for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items, or none for anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Object {
    pub fn new(kind: &Arc<Kind>, json: Value) -> Self {
        let mut json = match json {
            Value::Object(_) if json["metadata"].is_object() => json,
            _ => serde_json::json!({ "metadata": {} }),
        };
        // Items in a list of a built-in kind come without these.
        json["apiVersion"] = kind.api_version().into();
        json["kind"] = kind.name.clone().into();
        let key = kind.key(text(&json["metadata"]["namespace"]), text(&json["metadata"]["name"]));
        Self { kind: kind.clone(), key, body: Arc::new(Body { json, links: OnceLock::new() }) }
    }

    /// For an object that comes from a server or a file, and may be one of very many.
    pub fn packed(kind: &Arc<Kind>, mut json: Value) -> Self {
        packing::pack(&mut json);
        if kind.status_is_data || kind.rule.0.reads_status() {
            packing::unpack_status(&mut json);
        }
        Self::new(kind, json)
    }

    /// The same object, of a kind about which more is known.
    pub fn of_kind(&self, kind: &Arc<Kind>) -> Self {
        Self::new(kind, self.json().clone())
    }

    /// Parts of it may be [packed](packing).
    pub fn json(&self) -> &Value {
        &self.body.json
    }

    /// As a server or a file takes it.
    pub fn whole(&self) -> Value {
        let mut json = self.json().clone();
        packing::unpack(&mut json);
        json
    }

    /// The objects that its fields name.
    pub fn links(&self) -> &[Link] {
        self.body.links.get_or_init(|| references::of(self))
    }

    /// The pools that it allocates from.
    pub fn pools(&self) -> impl Iterator<Item = &Key> {
        self.links().iter().filter(|link| link.relation == Relation::AllocatesFrom).map(|link| &link.key)
    }

    pub fn rule(&self) -> &Rule {
        &self.kind.rule.0
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.kind.is_ruled(wanted)
    }

    pub fn moves_hierarchy(&self) -> bool {
        self.kind.moves_hierarchy || self.label(capi::MOVE_HIERARCHY).is_some() || self.has(Trait::Root)
    }

    /// Whether it stands for something real that two management clusters would fight over.
    pub fn may_run_only_once(&self) -> bool {
        self.has(Trait::Exclusive) || self.rule().guard.is_some()
    }

    pub fn moves_by_label(&self) -> bool {
        self.kind.moves || self.label(capi::MOVE).is_some()
    }

    /// The object as a merge patch would leave it.
    pub fn patched(&self, patch: &Value) -> Self {
        let mut json = self.json().clone();
        path::apply(&mut json, patch);
        Self::new(&self.kind, json)
    }

    /// The value at a JSON pointer, or null.
    pub fn at(&self, pointer: &str) -> &Value {
        self.json().pointer(pointer).unwrap_or(&Value::Null)
    }

    /// The same object with one field of its metadata replaced.
    pub fn with_metadata(&self, name: &str, value: impl Into<Value>) -> Self {
        let mut json = self.json().clone();
        json["metadata"][name] = value.into();
        Self::new(&self.kind, json)
    }

    pub fn metadata(&self) -> &Value {
        &self.json()["metadata"]
    }

    pub fn is(&self, kind: KindName) -> bool {
        self.key.is(kind)
    }

    pub fn uid(&self) -> &str {
        text(&self.metadata()["uid"])
    }

    pub fn resource_version(&self) -> &str {
        text(&self.metadata()["resourceVersion"])
    }

    pub fn generation(&self) -> i64 {
        self.metadata()["generation"].as_i64().unwrap_or_default()
    }

    /// RFC 3339 in UTC, so that the order of the texts is the order in time.
    pub fn created(&self) -> &str {
        text(&self.metadata()["creationTimestamp"])
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata()["deletionTimestamp"].is_string()
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.metadata()["labels"][name].as_str()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata()["annotations"][name].as_str()
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        items(&self.metadata()["finalizers"]).iter().map(text)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner<'_>> {
        items(&self.metadata()["ownerReferences"]).iter().map(Owner)
    }

    pub fn managed_fields(&self) -> impl Iterator<Item = Cow<'_, Value>> {
        items(&self.metadata()["managedFields"]).iter().map(packing::opened)
    }
}

impl<'a> Owner<'a> {
    pub fn uid(self) -> &'a str {
        text(&self.0["uid"])
    }

    pub fn api_version(self) -> &'a str {
        text(&self.0["apiVersion"])
    }

    /// The owner's key if it lives in `namespace`, which the reference does not say.
    pub fn key(self, namespace: &str) -> Key {
        Key::new((group_of(self.api_version()), text(&self.0["kind"])), namespace, text(&self.0["name"]))
    }
}

/// Objects of one side by key, in a stable order.
#[derive(Clone, Default)]
pub struct Snapshot(BTreeMap<Key, Object>);

impl Snapshot {
    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.0.get(key)
    }

    /// The object that a link names, whether or not its kind has namespaces.
    pub fn referent(&self, key: &Key) -> Option<&Object> {
        self.get(key).or_else(|| self.get(&key.cluster_scoped()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.values()
    }

    pub fn of(&self, kind: KindName) -> impl Iterator<Item = &Object> {
        self.iter().filter(move |object| object.is(kind))
    }
}

impl Extend<Object> for Snapshot {
    fn extend<I: IntoIterator<Item = Object>>(&mut self, objects: I) {
        self.0.extend(objects.into_iter().map(|object| (object.key.clone(), object)));
    }
}

impl FromIterator<Object> for Snapshot {
    fn from_iter<I: IntoIterator<Item = Object>>(objects: I) -> Self {
        let mut snapshot = Self::default();
        snapshot.extend(objects);
        snapshot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_that_is_not_a_map_gives_an_object_with_no_name() {
        let object = Object::new(&Kind::secret(), serde_json::json!({"metadata": ["a list"]}));
        assert!(object.key.name.is_empty() && object.metadata().is_object());
    }
}

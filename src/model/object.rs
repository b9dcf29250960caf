//! One object.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use serde_json::Value;

use super::frozen::{Field, Freezer, Frozen};
use super::references::{self, Link};
use super::rules::{Relation, Rule, Trait};
use super::{Key, Kind, KindName, capi, group_of, packing, path};
use crate::sync::Locked;

/// Cheap to clone. It may be a Secret, so it has no `Debug`.
#[derive(Clone)]
pub struct Object(Arc<Parts>);

pub struct Parts {
    pub kind: Arc<Kind>,
    pub key: Key,
    /// Empty for a frozen object, until something reads a field that is not at hand.
    json: OnceLock<Value>,
    frozen: Option<Box<Frozen>>,
    links: OnceLock<Arc<[Link]>>,
}

impl Deref for Object {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

/// It does not keep the object in memory.
#[derive(Default)]
pub struct WeakObject(Weak<Parts>);

impl WeakObject {
    pub fn upgrade(&self) -> Option<Object> {
        self.0.upgrade().map(Object)
    }
}

/// Whether a watch has shown an object as it is, or as it was when it went.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Present,
    Deleted,
}

/// One entry of `ownerReferences`.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub(super) uid: &'a str,
    pub(super) api_version: &'a str,
    pub(super) kind: &'a str,
    pub(super) name: &'a str,
}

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
        Self(Arc::new(Parts {
            kind: kind.clone(),
            key,
            json: json.into(),
            frozen: None,
            links: OnceLock::new(),
        }))
    }

    /// The same object in a fraction of the memory. Its key, versions, owners, labels, annotations and
    /// links can be read as it is. Reading more opens it for good, unless that is done on a [thawed](Self::thawed) copy.
    pub fn frozen(&self, freezer: &mut Freezer) -> Self {
        self.links();
        match freezer.freeze(self) {
            Some(frozen) => self.with_body(OnceLock::new(), Some(frozen.into())),
            None => self.clone(),
        }
    }

    /// All who thaw it share one copy, for as long as any of them keeps that.
    pub fn thawed(&self) -> Self {
        let Some(frozen) = self.frozen.as_ref().filter(|_| self.is_frozen()) else { return self.clone() };
        let mut last = frozen.last_thawed.locked();
        let thawed = last.upgrade().unwrap_or_else(|| self.with_body(self.thaw().into(), None));
        *last = thawed.downgrade();
        thawed
    }

    pub fn is_frozen(&self) -> bool {
        self.json.get().is_none()
    }

    fn thaw(&self) -> Value {
        self.frozen.as_ref().and_then(|frozen| frozen.thaw()).unwrap_or_default()
    }

    fn with_body(&self, json: OnceLock<Value>, frozen: Option<Box<Frozen>>) -> Self {
        let (kind, key, links) = (self.kind.clone(), self.key.clone(), self.links.clone());
        Self(Arc::new(Parts { kind, key, json, frozen, links }))
    }

    pub fn downgrade(&self) -> WeakObject {
        WeakObject(Arc::downgrade(&self.0))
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
        self.json.get_or_init(|| self.thaw())
    }

    /// As a server or a file takes it.
    pub fn whole(&self) -> Value {
        let mut json = self.json().clone();
        packing::unpack(&mut json);
        json
    }

    /// The objects that its fields name.
    pub fn links(&self) -> &[Link] {
        self.links.get_or_init(|| references::of(self).into())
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
        match &self.frozen {
            Some(frozen) => frozen.field(Field::Uid).unwrap_or_default(),
            None => text(&self.metadata()["uid"]),
        }
    }

    pub fn resource_version(&self) -> &str {
        match &self.frozen {
            Some(frozen) => frozen.field(Field::ResourceVersion).unwrap_or_default(),
            None => text(&self.metadata()["resourceVersion"]),
        }
    }

    /// Its `spec.clusterName`.
    pub fn cluster_field(&self) -> Option<&str> {
        match &self.frozen {
            Some(frozen) => frozen.field(Field::ClusterName),
            None => self.json()["spec"]["clusterName"].as_str(),
        }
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
        match &self.frozen {
            Some(frozen) => frozen.label(name),
            None => self.metadata()["labels"][name].as_str(),
        }
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        let at_hand = match &self.frozen {
            Some(frozen) => frozen.annotation(name)?,
            None => None,
        };
        at_hand.or_else(|| self.metadata()["annotations"][name].as_str())
    }

    pub fn annotation_names(&self) -> Vec<&str> {
        match &self.frozen {
            Some(frozen) => frozen.annotation_names().collect(),
            None => {
                let annotations = self.metadata()["annotations"].as_object();
                annotations.into_iter().flat_map(|all| all.keys()).map(String::as_str).collect()
            }
        }
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        items(&self.metadata()["finalizers"]).iter().map(text)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner<'_>> {
        let owners: Vec<_> = match &self.frozen {
            Some(frozen) => frozen.owners().collect(),
            None => self.owner_references().iter().map(Owner::of).collect(),
        };
        owners.into_iter()
    }

    /// With all their fields.
    pub fn owner_references(&self) -> &[Value] {
        items(&self.metadata()["ownerReferences"])
    }

    pub fn managed_fields(&self) -> impl Iterator<Item = Cow<'_, Value>> {
        items(&self.metadata()["managedFields"]).iter().map(packing::opened)
    }
}

impl<'a> Owner<'a> {
    pub fn of(reference: &'a Value) -> Self {
        let field = |name: &str| text(&reference[name]);
        Self { uid: field("uid"), api_version: field("apiVersion"), kind: field("kind"), name: field("name") }
    }

    pub fn uid(self) -> &'a str {
        self.uid
    }

    pub fn api_version(self) -> &'a str {
        self.api_version
    }

    /// The owner's key if it lives in `namespace`, which the reference does not say.
    pub fn key(self, namespace: &str) -> Key {
        Key::new((group_of(self.api_version()), self.kind), namespace, self.name)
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

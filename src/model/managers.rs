//! Carries `managedFields` over. A create gives every field to its writer, and a controller
//! that applies can no longer remove a field that it has lost.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::{Object, finalizers, guard, items, packing, path, text};

pub const OUR_MANAGER: &str = "capi-move";
pub const PAUSE_FIELD: [&str; 2] = ["f:spec", "f:paused"];
pub const OWNERS_FIELD: [&str; 2] = ["f:metadata", "f:ownerReferences"];
pub const FINALIZERS_FIELD: [&str; 2] = ["f:metadata", "f:finalizers"];

/// Entries of `managedFields` other than ours and those of the status.
#[derive(Clone, Default, PartialEq, Debug, serde::Serialize, serde::Deserialize)]
pub struct Managers(Vec<Value>);

impl Managers {
    pub fn of(object: &Object) -> Self {
        let kept = |entry: &Value| {
            !entry["fieldsV1"].is_null()
                && entry.is_object()
                && entry["manager"] != OUR_MANAGER
                && !is_status(entry)
        };
        let Self(taken) = guard::taken_claims(object).and(finalizers::taken_claims(object));
        Self(object.managed_fields().map(Cow::into_owned).filter(kept).collect())
            .and(Self(taken.into_iter().filter(kept).collect()))
    }

    /// Owner references are keyed by UID. Those missing from `uids` were dropped.
    pub fn with_owner_uids(mut self, uids: &HashMap<String, String>) -> Self {
        let key = |uid| format!("k:{}", json!({ "uid": uid }));
        let keys: HashMap<_, _> = uids.iter().map(|(old, new)| (key(old), key(new))).collect();
        self.0.retain_mut(|entry| {
            let Some(fields) = entry.get_mut("fieldsV1").and_then(Value::as_object_mut) else { return true };
            let Some(Value::Object(metadata)) = fields.get_mut(OWNERS_FIELD[0]) else { return true };
            let Some(Value::Object(owners)) = metadata.remove(OWNERS_FIELD[1]) else { return true };
            let translate = |(name, set): (String, Value)| match name.as_str() {
                "." => (!keys.is_empty()).then_some((name, set)),
                _ => Some((keys.get(&name)?.clone(), set)),
            };
            let owners: serde_json::Map<_, _> = owners.into_iter().filter_map(translate).collect();
            if !owners.is_empty() {
                metadata.insert(OWNERS_FIELD[1].into(), owners.into());
            } else if metadata.is_empty() {
                fields.remove(OWNERS_FIELD[0]);
            }
            !fields.is_empty()
        });
        self
    }

    /// Only the claims on one field.
    pub fn on<'a>(&self, field: impl IntoIterator<Item = &'a str>) -> Self {
        let field = Vec::from_iter(field);
        let claim = |entry: &Value| {
            let set = field.iter().try_fold(&entry["fieldsV1"], |set, name| set.get(name))?.clone();
            let mut entry = entry.clone();
            entry["fieldsV1"] = field.iter().rfold(set, |inner, &name| json!({ name: inner }));
            Some(entry)
        };
        Self(self.0.iter().filter_map(claim).collect())
    }

    /// Only the claims on the field at a JSON pointer.
    pub fn at(&self, pointer: &str) -> Self {
        let field: Vec<_> = path::segments(pointer).map(|name| format!("f:{name}")).collect();
        self.on(field.iter().map(String::as_str))
    }

    /// Less one manager's claim on one field.
    pub fn without(mut self, manager: &str, field: &[&str]) -> Self {
        self.0.retain_mut(|entry| {
            entry["manager"] != manager || !entry.get_mut("fieldsV1").is_some_and(|set| prune(set, field))
        });
        self
    }

    pub fn and(mut self, claims: Self) -> Self {
        for claim in claims.0 {
            match self.0.iter_mut().find(|entry| identity(entry) == identity(&claim)) {
                Some(entry) => merge(&mut entry["fieldsV1"], &claim["fieldsV1"]),
                None => self.0.push(claim),
            }
        }
        self
    }

    /// The names of these that `object` lacks.
    pub fn missing_from(&self, object: &Object) -> BTreeSet<String> {
        let names =
            |managers: &Self| managers.0.iter().map(|entry| text(&entry["manager"]).to_owned()).collect();
        let (own, present): (BTreeSet<_>, BTreeSet<_>) = (names(self), names(&Self::of(object)));
        &own - &present
    }

    /// The manager to create under, if that alone would give it what it had.
    pub fn sole_updater(&self) -> Option<&str> {
        match self.0.as_slice() {
            [entry] if entry["operation"] == "Update" && entry["subresource"].is_null() => {
                entry["manager"].as_str()
            }
            _ => None,
        }
    }

    /// The patch that gives `object` these managers and none of ours, unless it is so already.
    pub fn patch(&self, object: &Object) -> Option<Value> {
        let (status, others): (Vec<_>, Vec<_>) =
            object.managed_fields().map(Cow::into_owned).partition(is_status);
        let has = |entry: &Value| {
            others
                .iter()
                .any(|other| identity(other) == identity(entry) && other["fieldsV1"] == entry["fieldsV1"])
        };
        if others.len() == self.0.len() && self.0.iter().all(has) {
            return None;
        }
        let entries: Vec<_> = self.0.iter().chain(&status).collect();
        // The server ignores an empty list, and reads one empty entry as "none".
        let entries = if entries.is_empty() { json!([{}]) } else { json!(entries) };
        Some(json!({ "metadata": { "managedFields": entries } }))
    }
}

/// The entries, with each that is at none of the `known` API versions moved to `instead`. Most fields
/// keep their paths from one version to the next, so its manager keeps them.
pub fn at_versions(entries: &[Value], known: &[String], instead: &str) -> Value {
    let mut entries = entries.to_vec();
    for version in entries.iter_mut().filter_map(|entry| entry.get_mut("apiVersion")) {
        if !known.iter().any(|known| version == known) {
            *version = instead.into();
        }
    }
    json!(Managers::default().and(Managers(entries)))
}

/// The manager that last wrote the status.
pub fn of_status(object: &Object) -> Option<String> {
    object
        .managed_fields()
        .filter(|entry| is_status(entry))
        .last()
        .map(|entry| text(&entry["manager"]).into())
}

pub fn has_our_manager(object: &Object) -> bool {
    packing::find(items(object.at("/metadata/managedFields")), "manager", OUR_MANAGER).is_some()
}

fn is_status(entry: &Value) -> bool {
    entry["subresource"] == "status"
}

/// The server keeps one entry for each applier, and one for each version an updater used.
fn identity(entry: &Value) -> [&str; 4] {
    let version = if entry["operation"] == "Apply" { "" } else { text(&entry["apiVersion"]) };
    [text(&entry["manager"]), text(&entry["operation"]), text(&entry["subresource"]), version]
}

/// Takes a field out of a set. Returns whether that has left no field in it.
fn prune(set: &mut Value, field: &[&str]) -> bool {
    let (Value::Object(fields), [name, rest @ ..]) = (set, field) else { return field.is_empty() };
    if !fields.get_mut(*name).is_some_and(|inner| prune(inner, rest)) {
        return false;
    }
    fields.remove(*name);
    fields.keys().all(|name| name == ".")
}

fn merge(into: &mut Value, from: &Value) {
    if let (Value::Object(into), Value::Object(from)) = (into, from) {
        // An empty set claims the field itself, which beside children is spelled ".".
        for (name, set) in from {
            match into.get_mut(name) {
                Some(Value::Object(leaf)) if leaf.is_empty() && set != &json!({}) => {
                    leaf.insert(".".into(), json!({}));
                    leaf.extend(set.as_object().cloned().unwrap_or_default());
                }
                Some(existing) => merge(existing, set),
                None => drop(into.insert(name.clone(), set.clone())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    fn entry(manager: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": "Update", "fieldsV1": fields})
    }

    fn owning(uid: &str) -> Value {
        json!({"f:metadata": {"f:ownerReferences": {".": {}, format!("k:{{\"uid\":\"{uid}\"}}"): {}}}})
    }

    #[test]
    fn claims_on_owners_follow_the_new_uids_or_go_with_the_reference() {
        let managers = Managers(vec![entry("a", owning("old"))]);
        let renamed = managers.clone().with_owner_uids(&[("old".into(), "new".into())].into());
        assert_eq!(renamed.0, [entry("a", owning("new"))]);
        assert!(managers.with_owner_uids(&HashMap::new()).0.is_empty());
    }

    #[test]
    fn a_claim_joins_its_managers_entry_or_brings_it_back() {
        let before = Managers(vec![entry("a", json!({"f:spec": {".": {}, "f:paused": {}}}))]);
        let robbed = Managers(vec![entry("a", json!({"f:spec": {}}))]);
        assert_eq!(robbed.and(before.on(PAUSE_FIELD)), before);
        let alone = [entry("a", json!({"f:spec": {"f:paused": {}}}))];
        assert_eq!(Managers::default().and(before.on(PAUSE_FIELD)).0, alone);
    }

    #[test]
    fn the_patch_drops_our_entry_and_is_skipped_when_nothing_would_change() {
        let theirs = entry("a", json!({"f:data": {}}));
        let with = |entries: Value| object("Secret", "s").with("/metadata/managedFields", entries);
        let managers = Managers(vec![theirs.clone()]);
        assert_eq!(managers.patch(&with(json!([theirs]))), None);
        let ours = with(json!([entry(OUR_MANAGER, json!({"f:data": {}}))]));
        assert_eq!(managers.patch(&ours).unwrap()["metadata"]["managedFields"], json!([theirs]));
        assert_eq!(Managers::default().patch(&ours).unwrap()["metadata"]["managedFields"], json!([{}]));
    }

    #[test]
    fn neither_our_entry_nor_one_for_the_status_travels() {
        let [theirs, ours, mut status] =
            ["a", OUR_MANAGER, "b"].map(|name| entry(name, json!({"f:spec": {}})));
        status["subresource"] = "status".into();
        let with = |entries: Value| object("Machine", "m").with("/metadata/managedFields", entries);
        let written = with(json!([theirs, ours, status, {}]));
        assert!(has_our_manager(&written) && !has_our_manager(&with(json!([theirs]))));
        assert_eq!(Managers::of(&written).0, [theirs]);
    }

    #[test]
    fn a_manager_loses_one_claim_and_its_entry_only_with_the_last() {
        let both = json!({"f:spec": {".": {}, "f:paused": {}, "f:size": {}}});
        let only = json!({"f:spec": {".": {}, "f:paused": {}}});
        let managers = Managers(vec![entry("a", both), entry("a", only.clone()), entry("b", only.clone())]);
        let left = [entry("a", json!({"f:spec": {".": {}, "f:size": {}}})), entry("b", only)];
        assert_eq!(managers.without("a", &PAUSE_FIELD).0, left);
    }

    #[test]
    fn an_entry_at_a_dropped_version_joins_its_managers_entry_at_the_current_one() {
        let at = |manager, version: &str, fields| {
            let mut entry = entry(manager, json!({ "f:spec": fields }));
            entry["apiVersion"] = version.into();
            entry
        };
        let other = at("b", "g/v2", json!({"f:z": {}}));
        let entries =
            [at("a", "g/v1", json!({"f:x": {}})), at("a", "g/v3", json!({"f:y": {}})), other.clone()];
        assert_eq!(
            at_versions(&entries, &["g/v2".into(), "g/v3".into()], "g/v3"),
            json!([at("a", "g/v3", json!({"f:x": {}, "f:y": {}})), other])
        );
    }

    #[test]
    fn a_create_can_stand_in_for_one_updater_and_never_for_an_applier() {
        let at = |operation: &str, version: &str| {
            Managers(vec![
                json!({"manager": "a", "operation": operation, "apiVersion": version, "fieldsV1": {}}),
            ])
        };
        assert_eq!(at("Update", "v1").sole_updater(), Some("a"));
        assert_eq!(at("Apply", "v1").sole_updater(), None);
        assert_eq!(at("Update", "v1").and(at("Update", "v2")).0.len(), 2);
        assert_eq!(at("Apply", "v1").and(at("Apply", "v2")).0.len(), 1);
    }
}

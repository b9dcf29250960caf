//! What a cluster consists of, and the ways in which a move must not change that. It shares no
//! code with `capi-move verify`, so it cannot share a blind spot.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::remote::{CLUSTER_NAME, PAUSED, condition, is_terminating, owners};
use crate::{id, text};

/// The Cluster's objects and its Nodes, by `Kind/name`.
#[derive(Clone)]
pub struct Census(BTreeMap<String, Value>);

/// The fields that only a replacement changes, if a new object of this kind means a rollout.
fn fixed_fields(kind: &str) -> Option<&'static [&'static str]> {
    match kind {
        "Machine" => Some(&["/spec/providerID", "/status/nodeRef/name"]),
        "MachineSet" => Some(&["/spec/replicas"]),
        "Node" => Some(&["/metadata/uid"]),
        _ => kind.ends_with("Template").then_some(&["/spec"]),
    }
}

impl Census {
    pub fn of(objects: impl IntoIterator<Item = Value>) -> Self {
        let is_unrelated = |object: &Value| {
            ["Secret", "ConfigMap"].contains(&text(&object["kind"]))
                && owners(object).is_empty()
                && object["metadata"]["labels"][CLUSTER_NAME].is_null()
        };
        Self(
            objects
                .into_iter()
                .filter(|object| !is_unrelated(object))
                .map(|object| (id(&object), object))
                .collect(),
        )
    }

    pub fn has(&self, object: &Value) -> bool {
        self.0.contains_key(&id(object))
    }

    /// What is wrong with an object at any moment, even before its status has been rebuilt.
    pub fn signs_of_rollout(&self, now: &Value) -> Vec<String> {
        let Some(fields) = fixed_fields(text(&now["kind"])) else { return Vec::new() };
        let own = id(now);
        let Some(before) = self.0.get(&own) else { return vec![format!("{own} appeared")] };
        let has_changed =
            |field: &&&str| now.pointer(field).is_some_and(|now| Some(now) != before.pointer(field));
        let changes = fields.iter().filter(has_changed).map(|field| format!("{own} changed its {field}"));
        changes.chain(is_terminating(now).then(|| format!("{own} was deleted"))).collect()
    }

    /// What is wrong once a move has ended.
    pub fn differences(&self, after: &Self) -> BTreeSet<String> {
        let mut found: BTreeSet<_> = after.0.values().flat_map(|now| self.signs_of_rollout(now)).collect();
        for (own, before) in &self.0 {
            let Some(now) = after.0.get(own) else {
                found.insert(format!("{own} is missing"));
                continue;
            };
            let kept = after.owners_of(now);
            found.extend(
                self.owners_of(before).difference(&kept).map(|owner| format!("{own} lost its owner {owner}")),
            );
            found.extend(marks(now).difference(&marks(before)).map(|mark| format!("{own} still has {mark}")));
            if now["kind"] == "Node"
                && condition(before, "Ready") == "True"
                && condition(now, "Ready") != "True"
            {
                found.insert(format!("{own} is no longer ready"));
            }
        }
        found
    }

    /// A reference with a stale UID names no owner.
    fn owners_of(&self, object: &Value) -> BTreeSet<String> {
        let is_sound =
            |owner: &&Value| self.0.get(&id(owner)).is_some_and(|it| it["metadata"]["uid"] == owner["uid"]);
        owners(object).iter().filter(is_sound).map(id).collect()
    }
}

fn marks(object: &Value) -> BTreeSet<&String> {
    let names = object["metadata"]["annotations"].as_object().into_iter().flat_map(|all| all.keys());
    names
        .filter(|name| {
            name.starts_with("capi-move/") || name.ends_with("/delete-for-move") || *name == PAUSED
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A set, its Machine, a template and a Node, as one management cluster has them.
    fn cluster(set_uid: &str) -> Value {
        let owner = json!({"kind": "MachineSet", "name": "s", "uid": set_uid});
        json!([
            {"kind": "MachineSet", "metadata": {"name": "s", "uid": set_uid, "annotations": {}}},
            {"kind": "Machine", "metadata": {"name": "m", "ownerReferences": [owner]}, "spec": {"providerID": "p"}},
            {"kind": "LabMachineTemplate", "metadata": {"name": "t"}, "spec": {"cores": 1}},
            {"kind": "Node", "metadata": {"name": "n", "uid": "1"},
             "status": {"conditions": [{"type": "Ready", "status": "True"}]}},
        ])
    }

    fn differences(after: &Value) -> Vec<String> {
        let census = |objects: &Value| Census::of(crate::items(objects).to_vec());
        census(&cluster("old")).differences(&census(after)).into_iter().collect()
    }

    #[test]
    fn new_uids_are_no_difference_and_each_kind_of_damage_is_one() {
        assert_eq!(differences(&cluster("new")), [""; 0]);
        for (place, value, expected) in [
            (
                "/1/metadata/ownerReferences/0/uid",
                json!("old"),
                &["Machine/m lost its owner MachineSet/s"][..],
            ),
            ("/1/metadata/name", json!("x"), &["Machine/m is missing", "Machine/x appeared"]),
            ("/1/spec/providerID", json!("q"), &["Machine/m changed its /spec/providerID"]),
            ("/2/spec/cores", json!(2), &["LabMachineTemplate/t changed its /spec"]),
            ("/3/metadata/uid", json!("2"), &["Node/n changed its /metadata/uid"]),
            ("/3/status/conditions/0/status", json!("Unknown"), &["Node/n is no longer ready"]),
            (
                "/0/metadata/annotations",
                json!({"capi-move/copy": ""}),
                &["MachineSet/s still has capi-move/copy"],
            ),
        ] {
            let mut after = cluster("new");
            *after.pointer_mut(place).unwrap() = value;
            assert_eq!(differences(&after), expected);
        }
    }
}

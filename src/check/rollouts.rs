//! What replaces Machines after any move, however well it goes.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{Check, Finding};
use crate::model::{Object, items, text};
use crate::plan::{Plan, Unit};

pub fn classes(plan: &Plan) -> Vec<Finding> {
    plan.classes_in_use().flat_map(patches).collect()
}

fn patches(class: &Object) -> Vec<Finding> {
    let finding = |patch: &Value| {
        let name = text(&patch["name"]);
        if reads_uid(patch) {
            Some(Check::WillRoll.error(
                format!("has a patch, {name}, that reads the Cluster's UID; a move changes it, so Machines would be replaced"),
                "make the patch read a variable that holds today's value, or accept the rollout",
            ))
        } else {
            patch["external"].is_object().then(|| {
                Check::WillRoll.warning(
                    format!("has an external patch, {name}, which cannot be checked"),
                    "make sure that the extension ignores the Cluster's UID, which a move changes",
                )
            })
        }
    };
    items(class.at("/spec/patches"))
        .iter()
        .filter_map(finding)
        .map(|finding| finding.about(&class.key))
        .collect()
}

fn reads_uid(patch: &Value) -> bool {
    let sources = (items(&patch["definitions"]).iter())
        .flat_map(|definition| items(&definition["jsonPatches"]))
        .flat_map(|change| [&change["valueFrom"]["variable"], &change["valueFrom"]["template"]]);
    sources.chain([&patch["enabledIf"]]).map(text).any(|source| {
        let words: Vec<_> =
            source.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        // A template can reach it in steps, as in `with .builtin.cluster`.
        matches!(source, "builtin" | "builtin.cluster")
            || ["builtin", "cluster", "uid"].iter().all(|word| words.contains(word))
    })
}

pub fn expiring_certificates(unit: &Unit, now: Timestamp) -> Vec<Finding> {
    let due = |plane: &Object| {
        let days =
            ["/spec/rollout/before/certificatesExpiryDays", "/spec/rolloutBefore/certificatesExpiryDays"]
                .into_iter()
                .find_map(|place| i32::try_from(plane.at(place).as_i64()?).ok())?;
        let horizon = now.checked_add(SignedDuration::from_hours(24 * i64::from(days))).ok()?;
        let expires_soon = |machine: &&Object| {
            machine.owners().any(|owner| owner.uid() == plane.uid())
                && text(machine.at("/status/certificatesExpiryDate"))
                    .parse()
                    .is_ok_and(|at: Timestamp| at < horizon)
        };
        let machine = unit.members.iter().find(expires_soon)?;
        let message =
            format!("is due to replace {}, whose certificates expire within {days} days", machine.key);
        Some(Check::WillRoll.error(message, "let that rollout finish first").about(&plane.key))
    };
    unit.members.iter().filter_map(due).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;

    #[test]
    fn a_patch_that_can_see_the_uid_is_found_in_each_form() {
        let from = |source: Value| json!({"definitions": [{"jsonPatches": [{"valueFrom": source}]}]});
        assert!(reads_uid(&from(json!({"variable": "builtin.cluster.uid"}))));
        assert!(reads_uid(&from(json!({"variable": "builtin.cluster"}))));
        assert!(reads_uid(&from(json!({"template": "{{ with .builtin.cluster }}{{ .uid }}{{ end }}"}))));
        assert!(reads_uid(&json!({"enabledIf": "{{ if .builtin.cluster.uid }}true{{ end }}"})));
        assert!(!reads_uid(&from(json!({"template": "{{ .builtin.cluster.name }}-{{ .guid }}"}))));
    }

    #[test]
    fn a_certificate_rollout_is_found_only_once_it_is_due() {
        let plane = object("ControlPlane", "p").with("/spec/rollout/before/certificatesExpiryDays", 10);
        let machine = object("Machine", "m")
            .owned_by(&plane)
            .with("/status/certificatesExpiryDate", "2030-01-20T00:00:00Z");
        let unit = Unit { name: "a".into(), members: vec![plane, machine] };
        assert_eq!(expiring_certificates(&unit, "2030-01-01T00:00:00Z".parse().unwrap()).len(), 0);
        assert_eq!(expiring_certificates(&unit, "2030-01-15T00:00:00Z".parse().unwrap()).len(), 1);
    }

    #[test]
    fn only_the_patches_of_a_class_in_use_count() {
        let patches = json!([{"name": "id", "enabledIf": "{{ .builtin.cluster.uid }}"}, {"name": "far", "external": {}}]);
        let class = |name| object("ClusterClass", name).with("/spec/patches", patches.clone());
        let objects =
            [object("Cluster", "a").with("/spec/topology/class", "used"), class("used"), class("idle")];
        assert_findings(
            classes(&crate::plan::samples::plan(&objects)),
            &[
                "error will-roll: used has a patch, id,",
                "warning will-roll: used has an external patch, far,",
            ],
        );
    }
}

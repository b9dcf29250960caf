//! Whether a unit is at rest. A move drops status and resets every age, so work that is under
//! way would resume without its memory.

use std::collections::HashMap;

use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER, MACHINE, MACHINE_SET, condition, condition_is};
use crate::model::{Object, text};
use crate::plan::Unit;

const WAIT: &str = "let it finish, or wait for it with --wait-ready DURATION";
const BUSY_CONDITIONS: [(&str, &str); 7] = [
    ("RollingOut", "True"),
    ("ScalingUp", "True"),
    ("ScalingDown", "True"),
    ("Remediating", "True"),
    ("Updating", "True"),
    ("OwnerRemediated", "False"),
    ("HealthCheckSucceeded", "False"),
];
const BUSY_WHEN_PRESENT: [&str; 7] = [
    "cluster.x-k8s.io/remediate-machine",
    "controlplane.cluster.x-k8s.io/remediation-in-progress",
    "in-place-updates.internal.cluster.x-k8s.io/update-in-progress",
    "in-place-updates.internal.cluster.x-k8s.io/pending-acknowledge-move",
    "in-place-updates.internal.cluster.x-k8s.io/move-machines-to-machineset",
    "in-place-updates.internal.cluster.x-k8s.io/receive-machines-from-machinesets",
    "in-place-updates.internal.cluster.x-k8s.io/acknowledged-move",
];
const BUSY_UNLESS_EMPTY: [&str; 2] =
    ["runtime.cluster.x-k8s.io/pending-hooks", "topology.internal.cluster.x-k8s.io/upgrade-step"];

/// A copy would come back alive, perhaps drained or without its infrastructure.
pub fn deleting(object: &Object) -> Option<Finding> {
    let message = match object.annotation("runtime.cluster.x-k8s.io/ok-to-delete") {
        _ if object.is_terminating() => "is being deleted",
        Some(_) => "has been approved for deletion",
        None => return None,
    };
    Some(Check::Deleting.error(message, WAIT).about(&object.key))
}

/// What a unit's status is worth.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Running,
    Paused,
    /// It arrived paused from an earlier move, and has never had its status rebuilt.
    Dormant,
}

pub fn unit(unit: &Unit) -> Vec<Finding> {
    let has_no_status =
        |cluster: &Object| cluster.at("/status/phase").is_null() && !has_initialization(cluster);
    let activity = if !unit.clusters().all(capi::is_paused) {
        Activity::Running
    } else if unit.clusters().all(has_no_status) {
        Activity::Dormant
    } else {
        Activity::Paused
    };
    let mut findings = Vec::new();
    for object in &unit.members {
        findings.extend(deleting(object));
        if let Some(lack) = provisioning(object, activity) {
            findings.push(
                Check::Provisioning.error(format!("is still provisioning: {lack}"), WAIT).about(&object.key),
            );
        }
        let (mut signs, counts) = (work_in_flight(object, activity), miscounts(object));
        if !object.key.kind.ends_with("MachinePool") {
            signs.extend(counts);
        } else if !counts.is_empty() {
            // The cloud's autoscaler changes a pool's size and, as on GKE, may leave the spec alone.
            let message =
                format!("may have work in flight, or may have been autoscaled: {}", counts.join("; "));
            findings.push(Check::InFlight.warning(message, "nothing, if it autoscales").about(&object.key));
        }
        if !signs.is_empty() {
            findings.push(
                Check::InFlight
                    .error(format!("has work in flight: {}", signs.join("; ")), WAIT)
                    .about(&object.key),
            );
        } else if object.is(CLUSTER) && activity == Activity::Running && is_behind(object) {
            // A pause that was put back looks the same as an edit, so this cannot refuse.
            findings.push(
                Check::InFlight
                    .warning("has a change that its controller has not yet seen", WAIT)
                    .about(&object.key),
            );
        }
    }
    findings.extend(split_deployments(unit));
    findings
}

fn has_initialization(cluster: &Object) -> bool {
    ["/status/initialization", "/status/infrastructureReady"].iter().any(|place| !cluster.at(place).is_null())
}

pub fn provisioning(object: &Object, activity: Activity) -> Option<&'static str> {
    let dormant = activity == Activity::Dormant;
    let unadopted = || {
        object.key.group.starts_with("infrastructure.")
            && object.owners().any(|owner| owner.key("").is(MACHINE_SET))
            && !object.key.is_template()
            && !object.owners().any(|owner| owner.key("").is(MACHINE))
    };
    if object.is(MACHINE) {
        let is_nodeless = object.rule().without_node.iter().any(|condition| condition.holds(object));
        let proof = if dormant || is_nodeless { "/spec/providerID" } else { "/status/nodeRef/name" };
        text(object.at(proof)).is_empty().then_some("it has no node")
    } else if !object.is(CLUSTER) {
        unadopted().then_some("it has no Machine")
    } else if dormant {
        None
    } else if !capi::infrastructure_is_ready(object) {
        Some("its infrastructure is not ready")
    } else {
        (!capi::control_plane_is_initialized(object)).then_some("its control plane is not initialized")
    }
}

pub fn is_behind(object: &Object) -> bool {
    object.at("/status/observedGeneration").as_i64().is_some_and(|seen| seen < object.generation())
}

fn work_in_flight(object: &Object, activity: Activity) -> Vec<String> {
    if !capi::is_cluster_api_group(&object.key.group) {
        return Vec::new();
    }
    let paused = activity != Activity::Running || object.annotation(capi::PAUSED).is_some();
    let conditions = (BUSY_CONDITIONS.iter())
        .filter(|(name, status)| condition_is(object, name, status))
        .map(|(name, status)| format!("{name}={status}"));
    let annotations = (BUSY_WHEN_PRESENT.iter().filter(|name| object.annotation(name).is_some()))
        .chain(BUSY_UNLESS_EMPTY.iter().filter(|name| object.annotation(name).is_some_and(|v| !v.is_empty())))
        .map(|name| format!("the annotation {name}"));
    let mut signs: Vec<_> = conditions.chain(annotations).collect();
    if let Some(topology) = condition(object, "TopologyReconciled").filter(|found| found["status"] != "True")
        && !text(&topology["reason"]).contains("Paused")
    {
        signs.push(format!(
            "TopologyReconciled={} ({})",
            text(&topology["status"]),
            text(&topology["reason"])
        ));
    }
    if is_behind(object) && !paused && !object.is(CLUSTER) {
        signs.push("a change that its controller has not yet seen".into());
    }
    signs
}

/// The counts in a status that are not what the spec asks for.
fn miscounts(object: &Object) -> Vec<String> {
    // Only a MachineDeployment calls a MachineSet's Machines up to date.
    let is_bare =
        object.is(MACHINE_SET) && !object.owners().any(|owner| owner.key("").is(capi::MACHINE_DEPLOYMENT));
    let names: &[&str] =
        if is_bare { &["replicas"] } else { &["replicas", "upToDateReplicas", "updatedReplicas"] };
    if !capi::is_cluster_api_group(&object.key.group) {
        return Vec::new();
    }
    let wanted = object.at("/spec/replicas").as_i64();
    let miscount = |name: &&str| {
        let (count, wanted) = (object.at("/status")[name].as_i64()?, wanted?);
        (count != wanted).then(|| format!("{name} is {count} of {wanted}"))
    };
    names.iter().filter_map(miscount).collect()
}

fn split_deployments(unit: &Unit) -> Vec<Finding> {
    let mut populated: HashMap<_, usize> = HashMap::new();
    let sets =
        unit.members.iter().filter(|set| set.is(MACHINE_SET) && set.at("/spec/replicas").as_i64() > Some(0));
    for set in sets {
        let owners = set.owners().map(|owner| owner.key(&set.key.namespace));
        for key in owners.filter(|key| key.is(capi::MACHINE_DEPLOYMENT)) {
            *populated.entry(key).or_default() += 1;
        }
    }
    let finding = |(key, sets)| {
        Check::InFlight
            .error(format!("has work in flight: {sets} MachineSets have replicas"), WAIT)
            .about(&key)
    };
    populated.into_iter().filter(|&(_, sets)| sets > 1).map(finding).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};

    fn cluster() -> Object {
        let ready = json!({"infrastructureProvisioned": true, "controlPlaneInitialized": true});
        object("Cluster", "a").with("/status/initialization", ready).annotated(BUSY_UNLESS_EMPTY[1], "")
    }

    fn machine() -> Object {
        object("Machine", "m").with("/status/nodeRef/name", "n")
    }

    fn refusals(members: &[Object]) -> Vec<Check> {
        let findings = unit(&Unit { name: "a".into(), members: members.to_vec() });
        findings.into_iter().filter(Finding::blocks).map(|finding| finding.check).collect()
    }

    fn behind(object: &Object) -> Object {
        object.with("/metadata/generation", 3).with("/status/observedGeneration", 2)
    }

    #[test]
    fn each_sign_of_work_refuses() {
        assert_eq!(refusals(&[cluster(), machine()]), []);
        let deployment = object("MachineDeployment", "d").with("/spec/replicas", 2);
        let set = |name| object("MachineSet", name).with("/spec/replicas", 1).owned_by(&deployment);
        let mut busy = vec![behind(&machine()), deployment.with("/status/updatedReplicas", 1)];
        busy.extend(BUSY_CONDITIONS.map(|(name, status)| machine().reporting(name, status)));
        busy.extend(BUSY_WHEN_PRESENT.map(|name| machine().annotated(name, "")));
        for object in busy {
            assert_eq!(refusals(&[cluster(), object]), [Check::InFlight]);
        }
        assert_eq!(refusals(&[cluster(), set("1"), set("2")]), [Check::InFlight]);
        assert_eq!(refusals(&[cluster().annotated(BUSY_UNLESS_EMPTY[1], "v1.35.0")]), [Check::InFlight]);
        assert_eq!(refusals(&[cluster().reporting("TopologyReconciled", "False")]), [Check::InFlight]);
        assert_eq!(
            refusals(&[cluster(), machine().with("/metadata/deletionTimestamp", "now")]),
            [Check::Deleting]
        );
    }

    #[test]
    fn a_bare_set_an_autoscaled_pool_and_a_k0s_controller_are_at_rest_and_their_like_are_not() {
        let counting = |kind, field: &str| {
            object(kind, "o").with("/spec/replicas", 3).with(&format!("/status/{field}"), 0)
        };
        let (set, deployment) =
            (counting("MachineSet", "upToDateReplicas"), object("MachineDeployment", "d"));
        let nodeless = object("Machine", "m").with("/spec/providerID", "p");
        let k0s = nodeless.with("/spec/bootstrap/configRef/kind", "K0sControllerConfig");
        for (object, expected) in [
            (set.clone(), &[][..]),
            (set.owned_by(&deployment), &["error in-flight: upToDateReplicas is 0 of 3"]),
            (counting("MachineSet", "replicas"), &["error in-flight: replicas is 0 of 3"]),
            (counting("MachinePool", "replicas"), &["warning in-flight: autoscaled: replicas is 0 of 3"]),
            (k0s.clone(), &[]),
            (k0s.with("/spec/providerID", ""), &["error provisioning: no node"]),
            (nodeless, &["error provisioning: no node"]),
        ] {
            assert_findings(unit(&Unit { name: "a".into(), members: vec![cluster(), object] }), expected);
        }
    }

    #[test]
    fn what_a_pause_causes_is_not_work() {
        let halted = json!([{"type": "TopologyReconciled", "status": "False", "reason": "Paused"}]);
        let cluster = behind(&cluster()).with("/status/conditions", halted);
        assert_eq!(refusals(&[cluster.with("/spec/paused", true), behind(&machine())]), []);
        assert_eq!(refusals(&[cluster]), []);
    }

    #[test]
    fn provisioning_is_read_in_both_contracts_and_from_the_spec_of_a_dormant_cluster() {
        let (bare, nodeless) = (object("Cluster", "a"), object("Machine", "m"));
        assert_eq!(refusals(&[bare.clone(), nodeless.clone()]), [Check::Provisioning; 2]);
        let v1beta1 = bare.with("/status/infrastructureReady", true);
        assert_eq!(refusals(std::slice::from_ref(&v1beta1)), [Check::Provisioning]);
        assert_eq!(refusals(&[v1beta1.reporting("ControlPlaneInitialized", "True")]), []);
        let dormant = bare.with("/spec/paused", true);
        assert_eq!(refusals(&[dormant.clone(), nodeless.with("/spec/providerID", "p")]), []);
        assert_eq!(refusals(&[dormant, nodeless]), [Check::Provisioning]);
    }

    #[test]
    fn a_server_that_its_machine_has_yet_to_adopt_is_provisioning() {
        let set = object("MachineSet", "s");
        let of_set = |kind| of_group("infrastructure.cluster.x-k8s.io", kind, "b").owned_by(&set);
        assert_eq!(refusals(&[cluster(), of_set("Box")]), [Check::Provisioning]);
        let settled =
            [of_set("Box").owned_by(&machine()), of_set("BoxTemplate"), object("Config", "c").owned_by(&set)];
        assert_eq!(refusals(&[&[cluster()], &settled[..]].concat()), []);
    }

    #[test]
    fn a_running_cluster_that_is_behind_warns_and_an_emptied_set_is_no_rollout() {
        let findings = |members: &[Object]| unit(&Unit { name: "a".into(), members: members.to_vec() });
        assert_findings(findings(&[behind(&cluster())]), &["warning in-flight: has not yet seen"]);
        assert_findings(findings(&[behind(&cluster()).with("/spec/paused", true)]), &[]);
        let deployment = object("MachineDeployment", "d");
        let set = |name, replicas| {
            object("MachineSet", name).with("/spec/replicas", replicas).owned_by(&deployment)
        };
        assert_findings(findings(&[cluster(), set("old", 0), set("new", 1)]), &[]);
    }
}

//! Whether the target's controllers run a Cluster.

use super::baseline::Baseline;
use super::infrastructure::{self, is_paused_by_user};
use super::pause::answer;
use super::readiness::is_behind;
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::rules::Trait;
use crate::model::{Key, Object, hosts};

/// Whether its user keeps the controllers from running it: no Cluster starts without its infrastructure.
pub fn is_held_by_user(baseline: &Baseline, objects: &[Object]) -> bool {
    let infrastructure = objects.iter().find(|object| object.is(CLUSTER)).and_then(capi::infrastructure_of);
    baseline.paused
        || objects.iter().any(|object| Some(&object.key) == infrastructure && is_paused_by_user(object))
}

/// What is still missing. `objects` are those of the Cluster, and `list` names or counts some of them.
pub fn lacks(baseline: &Baseline, objects: &[Object], list: impl Fn(Vec<&Key>) -> String) -> Vec<String> {
    // One that is gone is a rollout, and no wait brings it back.
    let Some(cluster) = objects.iter().find(|object| object.is(CLUSTER)) else { return Vec::new() };
    let seen =
        !cluster.at("/status/observedGeneration").is_null() || capi::condition(cluster, "Paused").is_some();
    let mut lacks = Vec::new();
    if capi::is_paused(cluster) {
        lacks.push("it is paused".into());
    } else if !seen || is_behind(cluster) {
        lacks.push("no controller has reconciled it".into());
    }
    if let Some(key) = capi::control_plane_of(cluster) {
        match objects.iter().find(|object| &object.key == key) {
            None => lacks.push(format!("{key} is missing")),
            Some(plane) if is_paused_by_user(plane) || capi::control_plane_is_initialized(cluster) => {}
            Some(_) => lacks.push(format!("{key} is not initialized")),
        }
    }
    let mut name = |what: &str, lacking: Vec<&Object>| {
        if !lacking.is_empty() {
            lacks.push(format!("{what} {}", list(lacking.iter().map(|o| &o.key).collect())));
        }
    };
    name("there is no node yet for", objects.iter().filter(|object| lacks_node(baseline, object)).collect());
    let (stateless, unready) = infrastructure::lagging(baseline, objects)
        .into_iter()
        .partition(|object| hosts::awaits_its_controller(object));
    name("no controller has rebuilt the status of", stateless);
    name("the provider does not yet report as provisioned and ready", unready);
    name(
        "the condition Paused=True is still on",
        objects.iter().filter(|object| believes_paused(object)).collect(),
    );
    lacks
}

/// The Cluster's own account of what holds it up. Each of these conditions waits for those before it.
pub fn failing_condition(objects: &[Object]) -> Option<String> {
    let cluster = objects.iter().find(|object| object.is(CLUSTER))?;
    let causes =
        ["TopologyReconciled", "InfrastructureReady", "ControlPlaneInitialized", "RemoteConnectionProbe"];
    let summaries = ["ControlPlaneAvailable", "ControlPlaneReady", "Available", "Ready"];
    causes.into_iter().chain(summaries).find_map(|name| {
        let condition = capi::condition(cluster, name).filter(|condition| condition["status"] == "False")?;
        let why =
            condition["message"].as_str().filter(|why| !why.is_empty()).or(condition["reason"].as_str());
        Some(format!("{name}=False: {}", why.unwrap_or("it gives no reason").escape_debug()))
    })
}

/// A Machine that had no node before the move may never get one, as a k0s controller does not.
fn lacks_node(baseline: &Baseline, object: &Object) -> bool {
    let had_one = |(_, node): &(String, String)| !node.is_empty();
    object.is(MACHINE)
        && !object.is_terminating()
        && object.annotation(capi::PAUSED).is_none()
        && capi::node_of(object).is_empty()
        && !baseline.excused.contains(&object.key.name)
        && baseline.machines.get(&object.key.name).is_some_and(had_one)
}

fn believes_paused(object: &Object) -> bool {
    answer(object).is_some_and(|answer| answer["status"] == "True")
        && object.annotation(capi::PAUSED).is_none()
}

/// Whether its controller is known not to have noticed the unpause.
pub fn is_asleep(object: &Object) -> bool {
    believes_paused(object) || object.has(Trait::SleepsThroughUnpause)
}

/// The objects whose controllers may not have noticed the unpause. Never the Cluster, whose
/// annotations a class patch can read.
pub fn sleepers<'a>(baseline: &Baseline, objects: &'a [Object]) -> Vec<&'a Object> {
    let cluster = objects.iter().find(|object| object.is(CLUSTER));
    let plane = cluster.filter(|c| !capi::control_plane_is_initialized(c)).and_then(capi::control_plane_of);
    let sleeps =
        |object: &&Object| is_asleep(object) || lacks_node(baseline, object) || plane == Some(&object.key);
    let mut sleepers: Vec<_> = objects.iter().filter(|object| !object.is(CLUSTER)).filter(sleeps).collect();
    // A host wakes when its own pause is lifted.
    let lagging = infrastructure::lagging(baseline, objects).into_iter();
    sleepers.extend(lagging.filter(|object| !sleeps(object) && !hosts::keeps_state(object)));
    sleepers
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::content::some_of;
    use crate::model::samples::{copied_host, object, of_group};
    use crate::plan::samples::{names, snapshot};

    /// A Cluster that has been taken over, with its control plane, a Machine and its infrastructure.
    fn running() -> [Object; 4] {
        let cluster = (object("Cluster", "a")
            .with("/spec/controlPlaneRef", json!({"kind": "Plane", "name": "p"})))
        .with("/metadata/generation", 2)
        .with("/status", json!({"observedGeneration": 2, "controlPlaneReady": true}));
        let machine = object("Machine", "m").with("/spec/clusterName", "a").with("/status/nodeRef/name", "n");
        let server = of_group("infrastructure.cluster.x-k8s.io", "Box", "box").with("/status/ready", true);
        [cluster, object("Plane", "p"), machine, server]
    }

    /// What is lacking, and who is woken, once `changed` has replaced its namesake or been added.
    fn awaited(before: &[Object], changed: Object) -> (String, String) {
        let baseline = Baseline::of(&before[0], before);
        let now: Vec<_> = snapshot(&[before, &[changed]].concat()).iter().cloned().collect();
        (lacks(&baseline, &now, |keys| some_of(keys)).join("; "), names(sleepers(&baseline, &now)))
    }

    #[test]
    fn each_sign_that_no_controller_runs_it_is_named_and_the_right_object_is_woken() {
        let [cluster, plane, machine, _] = running();
        let (nodeless, asleep) = (machine.with("/status", ()), plane.reporting("Paused", "True"));
        let unobserved = cluster.with("/status/observedGeneration", ());
        for (changed, lack, woken) in [
            (cluster.clone(), "", ""),
            (cluster.with("/spec/paused", true), "it is paused", ""),
            (cluster.with("/metadata/generation", 3), "no controller has reconciled it", ""),
            (unobserved.reporting("Paused", "False"), "", ""),
            (unobserved, "no controller has reconciled it", ""),
            (cluster.with("/spec/controlPlaneRef/name", "q"), "Plane fleet/q is missing", ""),
            (cluster.with("/status/controlPlaneReady", false), "Plane fleet/p is not initialized", "p"),
            (
                cluster.reporting("Paused", "True"),
                "the condition Paused=True is still on Cluster fleet/a",
                "",
            ),
            (nodeless.with("/metadata/deletionTimestamp", "now"), "", ""),
            (nodeless.annotated(capi::PAUSED, ""), "", ""),
            (nodeless, "there is no node yet for Machine fleet/m", "m"),
            (object("Machine", "new"), "", ""),
            (asleep.annotated(capi::PAUSED, ""), "", ""),
            (
                of_group("infrastructure.cluster.x-k8s.io", "Box", "box"),
                "the provider does not yet report as provisioned and ready Box fleet/box",
                "box",
            ),
            (copied_host("h"), "no controller has rebuilt the status of BareMetalHost fleet/h", ""),
            (asleep, "the condition Paused=True is still on Plane fleet/p", "p"),
            (object("MachineHealthCheck", "h").reporting("Paused", "True"), "", ""),
            (of_group("controlplane.cluster.x-k8s.io", "K0sControlPlane", "k"), "", "k"),
        ] {
            assert_eq!(awaited(&running(), changed), (lack.into(), woken.into()));
        }
    }

    #[test]
    fn what_its_user_has_paused_is_not_waited_for() {
        let [cluster, plane, _, server] = running();
        let uninitialized = cluster.with("/status/controlPlaneReady", false);
        assert_eq!(awaited(&[uninitialized, plane.clone()], plane.annotated(capi::PAUSED, "")).0, "");

        let reference = json!({"apiGroup": server.key.group, "kind": "Box", "name": "box"});
        let cluster = cluster.with("/spec/infrastructureRef", reference);
        let is_held = |server| is_held_by_user(&Baseline::default(), &[cluster.clone(), server]);
        assert_eq!([server.annotated(capi::PAUSED, ""), server].map(is_held), [true, false]);
    }

    #[test]
    fn a_node_is_awaited_only_for_a_machine_that_had_one() {
        let [cluster, plane, machine, _] = running();
        let nodeless = machine.with("/status", ()).with("/spec/providerID", "lab://m");
        for (before, woken) in [(nodeless.clone(), ""), (machine, "m")] {
            assert_eq!(awaited(&[cluster.clone(), plane.clone(), before], nodeless.clone()).1, woken);
        }
    }
}

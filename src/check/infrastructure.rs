//! What a provider had reported of its objects before a move, and has yet to report again. Cluster API's own
//! status proves nothing about it: a Machine finds its Node by its provider ID, with no provider running.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::baseline::{Baseline, label};
use crate::model::capi::{self, MACHINE, MACHINE_POOL};
use crate::model::rules::Relation;
use crate::model::{Key, Object, hosts, marks};

/// The journal and `--record` store these words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sign {
    /// The contract's field, in either version, or a host's state.
    Provisioned,
    /// The condition `Ready`.
    Ready,
}

/// Whether it stands for a server, a host or a cloud resource. `contracted` are what the `infrastructureRef`s name.
pub fn is_infrastructure(object: &Object, contracted: &HashSet<&Key>) -> bool {
    let is_providers = object.key.group.starts_with("infrastructure.") || contracted.contains(&object.key);
    (is_providers || hosts::keeps_state(object) || object.may_run_only_once()) && !object.key.is_template()
}

/// Whether it is provisioned, if it says so in the field of either contract.
fn by_contract(object: &Object) -> Option<bool> {
    object.at("/status/initialization/provisioned").as_bool().max(object.at("/status/ready").as_bool())
}

fn signs(object: &Object, host_state: Option<String>) -> BTreeSet<Sign> {
    let mut signs = BTreeSet::new();
    if by_contract(object) == Some(true) || hosts::is_provisioned(object, host_state) {
        signs.insert(Sign::Provisioned);
    }
    if capi::condition_is(object, "Ready", "True") {
        signs.insert(Sign::Ready);
    }
    signs
}

/// What its copy must come to show. `None` if there is nothing to wait for.
pub fn expected(original: &Object) -> Option<BTreeSet<Sign>> {
    let state = hosts::keeps_state(original).then(|| hosts::carried_state(original)).flatten();
    let has_state = state.is_some();
    let signs = signs(original, state);
    (has_state || !signs.is_empty()).then_some(signs)
}

/// The objects of a Cluster that their provider has not taken over, and will not be kept from it by a pause.
pub fn lagging<'a>(baseline: &Baseline, objects: &'a [Object]) -> Vec<&'a Object> {
    // An older record has no signs. There, only a provider that says "not ready" of a Machine's server is believed.
    let mut servers = HashSet::new();
    if baseline.infrastructure.is_empty() {
        let had_node = |name: &String| baseline.machines.get(name).is_some_and(|(_, node)| !node.is_empty());
        let machines = objects.iter().filter(|object| object.is(MACHINE) && had_node(&object.key.name));
        servers.extend(machines.filter_map(capi::infrastructure_of));
    }
    let lags = |object: &&Object| {
        if hosts::awaits_its_controller(object) {
            // One that we still hold is a spare.
            return object.annotation(marks::GUARD).is_none();
        }
        match baseline.signs_of(object) {
            Some(had) => !had.is_subset(&signs(object, hosts::live_state(object))),
            None => servers.contains(&object.key) && by_contract(object) == Some(false),
        }
    };
    let mut lagging: Vec<_> = objects.iter().filter(lags).collect();
    if !lagging.is_empty() {
        let resting = resting(baseline, objects);
        lagging.retain(|object| !resting.contains(&object.key));
    }
    lagging
}

pub fn is_paused_by_user(object: &Object) -> bool {
    object.annotation(capi::PAUSED).is_some_and(|value| value != marks::OURS)
        || hosts::is_paused_by_user(object)
}

/// What no provider is meant to run: an object that its user has paused or is deleting, a Machine that is
/// expected to go, and all that cannot become ready without one of those.
fn resting<'a>(baseline: &Baseline, objects: &'a [Object]) -> HashSet<&'a Key> {
    // The pause of a MachineSet or a control plane does not reach its Machines.
    let is_part_of_a_server = |object: &&Object| {
        object.is(MACHINE)
            || object.is(MACHINE_POOL)
            || !is_maker(baseline, object) && !object.is(capi::CLUSTER)
    };
    let parts: Vec<_> = objects.iter().filter(is_part_of_a_server).collect();
    let mut resting = HashSet::new();
    let mut paused_hosts = HashSet::new();
    for &part in &parts {
        let is_excused = part.is(MACHINE) && baseline.excused.contains(&part.key.name);
        if is_excused || part.is_terminating() || is_paused_by_user(part) {
            resting.insert(&part.key);
        }
        if hosts::is_paused_by_user(part) {
            paused_hosts.insert(&part.key);
            resting.extend(consumers(part));
        }
    }
    loop {
        let before = resting.len();
        for &part in &parts {
            let has_resting_owner =
                part.owners().any(|owner| resting.contains(&owner.key(&part.key.namespace)));
            let has_resting_consumer = consumers(part).any(|consumer| resting.contains(consumer));
            let has_paused_host = part.links().iter().any(|link| paused_hosts.contains(&link.key));
            if has_resting_owner || has_resting_consumer || has_paused_host {
                resting.insert(&part.key);
            }
        }
        if resting.len() == before {
            return resting;
        }
    }
}

fn is_maker(baseline: &Baseline, object: &Object) -> bool {
    baseline.makers.contains_key(&label(&object.key))
}

fn consumers(host: &Object) -> impl Iterator<Item = &Key> {
    host.links().iter().filter(|link| link.relation == Relation::BelongsTo).map(|link| &link.key)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{HOST_PAUSE, claimed_host, copied_host, object, of_group};
    use crate::plan::samples::{names, snapshot};

    const PROVIDER: &str = "infrastructure.cluster.x-k8s.io";

    fn lagging_after(before: &[Object], changed: &[Object]) -> String {
        let baseline = Baseline::of(&object("Cluster", "a"), before);
        let now: Vec<_> = snapshot(&[before, changed].concat()).iter().cloned().collect();
        names(lagging(&baseline, &now))
    }

    #[test]
    fn whatever_was_provisioned_or_ready_must_be_so_again_in_either_contract() {
        let bare = of_group(PROVIDER, "AnyMachine", "m");
        let (old, new) =
            (bare.with("/status/ready", true), bare.with("/status/initialization/provisioned", true));
        let ready = new.reporting("Ready", "True");
        for (before, now, expected) in [
            (&old, &bare, "m"),
            (&new, &bare.with("/status/ready", false), "m"),
            (&old, &new, ""),
            (&ready, &new, "m"),
            (&ready, &ready, ""),
            (&bare, &bare, ""),
            (&old, &bare.annotated(capi::PAUSED, ""), ""),
            (&old, &bare.annotated(capi::PAUSED, marks::OURS), "m"),
            (&old.labelled(capi::CLUSTER_NAME, "b"), &bare, ""),
        ] {
            assert_eq!(lagging_after(std::slice::from_ref(before), std::slice::from_ref(now)), expected);
        }
    }

    #[test]
    fn a_provider_of_any_group_is_known_by_the_reference_to_it() {
        let reference = json!({"apiGroup": "boxes.test", "kind": "Box", "name": "box"});
        let machine = object("Machine", "m").with("/spec/infrastructureRef", reference);
        let [named, other] = ["box", "other"].map(|name| of_group("boxes.test", "Box", name));
        let before = [machine, named.with("/status/ready", true), other.with("/status/ready", true)];
        assert_eq!(lagging_after(&before, &[named, other]), "box");
    }

    #[test]
    fn with_no_signs_on_record_a_server_that_says_it_is_not_ready_is_awaited() {
        let reference = json!({"apiGroup": PROVIDER, "kind": "Box", "name": "box"});
        let machine =
            object("Machine", "m").with("/spec", json!({"clusterName": "a", "infrastructureRef": reference}));
        let unready = [of_group(PROVIDER, "Box", "box").with("/status/ready", false)];
        assert_eq!(lagging_after(&[machine.with("/status/nodeRef/name", "n")], &unready), "box");
        assert_eq!(lagging_after(&[machine], &unready), "");
    }

    #[test]
    fn a_host_must_have_its_state_again_and_a_pause_excuses_only_what_depends_on_it() {
        let set = object("MachineSet", "set").with("/spec/clusterName", "a");
        let machine = object("Machine", "machine").with("/spec/clusterName", "a").owned_by(&set);
        let server = of_group(PROVIDER, "Metal3Machine", "m").owned_by(&machine);
        let data = of_group(PROVIDER, "Metal3Data", "data").owned_by(&server);
        let in_state = |state: &str| claimed_host("h").with("/status/provisioning/state", state);
        let ready = |object: &Object| object.with("/status/ready", true);
        let before = [set.clone(), machine.clone(), ready(&server), ready(&data), in_state("provisioned")];
        for (changed, expected) in [
            (copied_host("h"), "data h m"),
            (copied_host("h").annotated(HOST_PAUSE, "metal3.io/capm3"), "data h m"),
            (in_state("inspecting"), "data h m"),
            (in_state("provisioned"), "data m"),
            (set.annotated(capi::PAUSED, ""), "data h m"),
            (data.annotated(capi::PAUSED, ""), "h m"),
            (copied_host("h").annotated(HOST_PAUSE, ""), ""),
            (machine.annotated(capi::PAUSED, ""), ""),
            (machine.with("/metadata/deletionTimestamp", "now"), ""),
        ] {
            assert_eq!(
                lagging_after(&before, &[server.clone(), data.clone(), copied_host("h"), changed]),
                expected
            );
        }
        // A record of an earlier release says nothing of the hosts.
        assert_eq!(lagging_after(&[], &[copied_host("h")]), "h");
    }
}

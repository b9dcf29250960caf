//! What would have a running server imaged again, or run by two management clusters.

use std::collections::HashSet;

use super::left_behind::Seen;
use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::quoted;
use crate::model::guesses::Names;
use crate::model::rules::Trait;
use crate::model::{Key, Object, claims, hosts, marks, path};
use crate::plan::{Kept, Plan, Unit};

const STOP_ITS_CONTROLLER: &str = "stop its controller on the source for good, and then skip this check";

/// Whether it is a host that is in use, and whose copy would count as new.
pub fn has_lost_state(object: &Object) -> bool {
    hosts::keeps_state(object) && hosts::is_in_use(object) && hosts::carried_state(object).is_none()
}

/// `annotation` is the one that would carry the host's state.
pub fn lost_state(host: &Key, annotation: &str) -> Finding {
    let message = "is in use, but has no record of its state, so a controller would take it for a new host \
                   and image its server again";
    let remedy = format!(
        "keep its controller away from it, and use a backup from before the loss: restore that, or put the \
         host's status from it into the annotation {annotation}"
    );
    Check::HostState.error(message, remedy).about(host)
}

/// The hosts whose only record of their state the provider would overwrite if this unit were paused.
pub fn endangered_by_pause(unit: &Unit) -> Vec<Finding> {
    let mut findings = Vec::new();
    for host in unit.members.iter().filter(|member| hosts::keeps_state(member)) {
        let is_its_running_cluster = |cluster: &Object| {
            cluster.is(CLUSTER)
                && !capi::is_paused(cluster)
                && capi::cluster_name(host).is_none_or(|name| name == cluster.key.name)
        };
        if hosts::awaits_its_controller(host)
            && hosts::carried_state(host).is_some()
            && hosts::is_paused_with_its_cluster(host)
            && unit.clusters().any(is_its_running_cluster)
        {
            let message = "has its state only in an annotation, since no controller has run it on this cluster. \
                           Pausing its Cluster would make the provider overwrite that annotation";
            let remedy = format!(
                "start the host's controller, check that it watches this namespace, and wait until the host has a \
                 status. Or pause the host yourself, and take that off once it has moved: {}",
                how_to_pause(host)
            );
            findings.push(Check::HostState.error(message, remedy).about(&host.key).unskippable());
        }
    }
    findings
}

fn how_to_pause(host: &Object) -> String {
    let field = host.rule().guard.as_ref().and_then(|guard| path::segments(&guard.at).next_back());
    format!("give it the annotation {}=by-hand", quoted(&field.unwrap_or_default()))
}

/// An object that is copied and kept has a controller on each side afterwards.
pub fn on_both_sides(plan: &Plan) -> Vec<Finding> {
    let of_hosts = named_by_kept_hosts(plan);
    let mut findings = Vec::new();
    for shared in &plan.shared {
        let (object, Some(reason)) = (&shared.object, shared.kept) else { continue };
        let harm = if shared.is_host && !hosts::is_paused_by_user(object) {
            "either could provision it or switch it off"
        } else if plan.managed.contains(&object.key) && !of_hosts.contains(&object.key.cluster_scoped()) {
            "either could change or delete what it stands for"
        } else {
            continue;
        };
        let message = format!(
            "would be run by both management clusters, and {harm}. The move needs it, and it stays on the source \
             too, since {reason}"
        );
        let way_out = if object.key.namespace != plan.namespace {
            format!("it cannot leave the source, as it is outside the namespace, so {STOP_ITS_CONTROLLER}")
        } else if reason == Kept::Borrowed && !shared.is_host {
            let label = capi::MOVE_HIERARCHY;
            format!("label it {label}, so that it moves. If it has to stay, {STOP_ITS_CONTROLLER}")
        } else {
            format!("move all that uses it together. If it has to stay, {STOP_ITS_CONTROLLER}")
        };
        findings.push(Check::SharedHost.error(message, way_out).about(&object.key));
    }
    findings
}

/// Such as a Sidero Server's binding. The host's own finding covers them, as they have its controller.
fn named_by_kept_hosts(plan: &Plan) -> HashSet<Key> {
    let kept = plan.shared.iter().filter(|shared| shared.is_host && shared.kept.is_some());
    kept.flat_map(|host| host.object.links()).map(|link| link.key.cluster_scoped()).collect()
}

/// The objects that stay on the source, and whose spec names something that `fresh` deletes there. `whole` also has
/// the units that an earlier run has begun.
pub fn forsaken(fresh: &Plan, whole: &Plan, seen: Seen) -> Vec<Finding> {
    let names: Names = fresh.leaving().collect();
    let leaving: HashSet<_> = whole.leaving().map(Object::uid).collect();
    let copied: HashSet<_> = whole.shared_objects().map(|object| &object.key).collect();
    let of_hosts = named_by_kept_hosts(whole);
    let mut findings = Vec::new();
    for object in seen.all_whole().filter(|object| !leaving.contains(object.uid())) {
        let is_copied = copied.contains(&object.key);
        // The check of other kinds has those that the garbage collector would take.
        let is_doomed = !is_copied && object.owners().any(|owner| leaving.contains(owner.uid()));
        let has_own_finding = (is_copied && hosts::is_host(object))
            || whole.managed.contains(&object.key)
            || of_hosts.contains(&object.key.cluster_scoped());
        if is_doomed || has_own_finding || object.has(Trait::Left) || marks::deleted_with(object).is_some() {
            continue;
        }
        let Some(claim) = claims::of(object, &names).into_iter().find(|claim| !claim.is_in_status) else {
            continue;
        };
        let message = format!(
            "stays on the source, and its {} names {}, which the move deletes there. Its controller may then \
             release, switch off or wipe what it stands for",
            claim.at.escape_debug(),
            claim.named.key
        );
        let is_read = seen.snapshot.get(&object.key).is_some();
        let kind = object.kind.qualified_name();
        let remedy = if object.key.namespace != whole.namespace {
            let copy = if is_read || object.kind.namespaced {
                String::new()
            } else {
                format!(
                    ". To have it copied, also label it {} and give --include-kind {kind}",
                    capi::MOVE_HIERARCHY
                )
            };
            format!(
                "it cannot leave the source, as it is outside the namespace, so {STOP_ITS_CONTROLLER}{copy}"
            )
        } else if is_read {
            format!(
                "move it together with all Clusters that use it. If it has to stay, {STOP_ITS_CONTROLLER}"
            )
        } else {
            format!(
                "give --include-kind {kind}, so that it moves too. If it has to stay, {STOP_ITS_CONTROLLER}"
            )
        };
        findings.push(Check::SharedHost.error(message, remedy).about(&object.key));
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::others::Others;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{HOST_PAUSE, HOST_STATUS, claimed_host, copied_host, object, of_group};
    use crate::plan::samples::{choosing, fates, fates_with, plan, plan_with, snapshot};

    const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

    #[test]
    fn only_a_host_that_is_in_use_needs_a_state() {
        let spare = of_group("metal3.io", "BareMetalHost", "h");
        for (host, expected) in [
            (claimed_host("h"), true),
            (claimed_host("h").annotated(HOST_STATUS, r#"{"provisioning":{"state":""}}"#), true),
            (spare.with("/spec/image/url", "http://image"), true),
            (spare.with("/spec/customDeploy/method", "install"), true),
            (copied_host("h"), false),
            (claimed_host("h").with("/status/provisioning/state", "provisioning"), false),
            (spare, false),
        ] {
            assert_eq!(has_lost_state(&host), expected);
        }
    }

    #[test]
    fn a_pause_endangers_only_a_state_that_the_provider_would_overwrite() {
        let (running, copy) = (object("Cluster", "a"), copied_host("h"));
        let endangered = &["final host-state: overwrite that annotation"][..];
        for (cluster, host, expected) in [
            (running.clone(), copy.clone(), endangered),
            // The provider is about to lift its pause.
            (running.clone(), copy.annotated(HOST_PAUSE, "metal3.io/capm3"), endangered),
            (running.clone(), copy.annotated(HOST_PAUSE, "by-hand"), &[]),
            (running.clone(), copy.with("/status/provisioning/state", "provisioned"), &[]),
            (running.with("/spec/paused", true), copy, &[]),
        ] {
            assert_findings(
                endangered_by_pause(&Unit { name: "a".into(), members: vec![cluster, host] }),
                expected,
            );
        }
    }

    #[test]
    fn a_host_that_both_sides_need_is_an_error_unless_its_user_has_paused_it() {
        let reference = json!({"apiGroup": "metal3.io", "kind": "BareMetalHost", "name": "h"});
        let using = |name| object("Cluster", name).with("/spec/hostRef", reference.clone());
        let host = of_group("metal3.io", "BareMetalHost", "h");
        let of_one =
            |host: Object| on_both_sides(&plan_with(&[using("a"), using("b"), host], &choosing("a")));
        assert_findings(of_one(host.clone()), &["error shared-host: since a Cluster that stays uses it"]);
        assert_findings(of_one(host.annotated(HOST_PAUSE, "")), &[]);
        assert_findings(on_both_sides(&plan(&[using("a"), using("b"), host])), &[]);
    }

    #[test]
    fn a_resource_that_is_only_referred_to_is_refused_if_a_controller_runs_it() {
        let router = of_group("openstack.k-orc.cloud", "Router", "r");
        let with_finalizer =
            |kind| of_group(INFRASTRUCTURE, kind, "r").with("/metadata/finalizers", json!(["f"]));
        let twice = &["error shared-host: fleet/r would be run by both"][..];
        for (resource, expected) in [
            (router.clone(), twice),
            (router.labelled(capi::MOVE_HIERARCHY, ""), &[]),
            (router.with("/spec/managementPolicy", "unmanaged"), &[]),
            (with_finalizer("BoxNetwork"), twice),
            (with_finalizer("BoxIdentity"), &[]),
            (with_finalizer("VSphereDeploymentZone"), &[]),
            (of_group(INFRASTRUCTURE, "BoxSettings", "r"), &[]),
        ] {
            let naming = json!({"apiGroup": resource.key.group, "kind": resource.key.kind, "name": "r"});
            let objects = [object("Cluster", "a").with("/spec/otherRef", naming), resource];
            assert_findings(on_both_sides(&plan(&objects)), expected);
        }
    }

    #[test]
    fn beside_a_cluster_that_stays_a_labelled_resource_goes_only_with_its_user() {
        let network = |name| {
            let network = of_group(INFRASTRUCTURE, "BoxNetwork", name).labelled(capi::MOVE, "");
            network.with("/metadata/finalizers", json!(["f"]))
        };
        let of_a = |theirs: &str| {
            let mut objects = vec![network("one"), network("two"), network("idle")];
            for (name, used) in [("a", "one"), ("b", theirs)] {
                let cluster = object("Cluster", name);
                let infrastructure = of_group(INFRASTRUCTURE, "BoxCluster", name).owned_by(&cluster);
                objects.extend([infrastructure.with("/spec/networkRef/name", used), cluster]);
            }
            objects
        };
        assert_eq!(fates_with(&of_a("two"), &[], &choosing("a")), "a:a a:a one:shared");
        assert_eq!(crate::plan::samples::names(&plan_with(&of_a("two"), &choosing("a")).strays), "idle");
        assert_findings(
            on_both_sides(&plan_with(&of_a("one"), &choosing("a"))),
            &["error shared-host: since a Cluster that stays uses it"],
        );
    }

    /// The Cluster `a` with the BoxMachine `m`, which owns the ServerClaim `m`.
    fn with_machine(more: &[Object]) -> Vec<Object> {
        let cluster = object("Cluster", "a");
        let machine = of_group(INFRASTRUCTURE, "BoxMachine", "m").owned_by(&cluster);
        let claim = of_group("metal.test", "ServerClaim", "m").owned_by(&machine);
        [&[object("Secret", "a-kubeconfig"), cluster, machine, claim], more].concat()
    }

    #[test]
    fn what_names_a_part_of_a_cluster_moves_with_it_or_stops_the_move() {
        let (host, server) =
            (of_group("metal.test", "Host", "h"), of_group("metal.test", "GlobalServer", "h"));
        let claimed = server.with("/spec/serverClaimRef", json!({"name": "m", "namespace": "fleet"}));
        let cluster = json!({"kind": "Cluster", "name": "a"});
        for (object, is_tied) in [
            (claimed.clone(), true),
            (claimed.labelled(capi::MOVE_HIERARCHY, ""), true),
            (host.with("/spec/consumerRef", json!({"kind": "BoxMachine", "name": "m"})), true),
            (host.with("/spec/consumerRef/name", "m"), true),
            (host.with("/spec/reservedBy", "m"), true),
            (host.with("/spec/clusterRef", cluster.clone()), true),
            // As a Flux Kustomization has them.
            (host.with("/spec/healthChecks", json!([cluster])), false),
            (host.with("/spec/kubeConfig/secretRef/name", "a-kubeconfig"), false),
            (host.with("/spec/consumerRef", json!({"name": "m", "namespace": "other"})), false),
            (host.with("/spec/hostname", "m"), false),
        ] {
            let stops = |objects: &[Object], unmoved: Vec<Object>| {
                let (plan, others) = (plan(objects), Others { objects: unmoved, ..Others::default() });
                let seen = Seen { snapshot: &snapshot(objects), outlines: &[], others: &others };
                forsaken(&plan, &plan, seen).len() + on_both_sides(&plan).len()
            };
            let spec = object.at("/spec");
            assert_eq!(stops(&with_machine(&[]), vec![object.clone()]), usize::from(is_tied), "{spec}");
            let included = with_machine(std::slice::from_ref(&object));
            let moves = is_tied && object.kind.namespaced;
            assert_eq!(fates(&included).contains("h:a"), moves, "{spec}");
            assert_eq!(stops(&included, Vec::new()), usize::from(is_tied && !moves), "{spec}");
        }
    }

    #[test]
    fn a_labelled_host_goes_with_the_machine_in_its_status_and_a_free_one_with_the_last_cluster() {
        let host = |name| of_group(INFRASTRUCTURE, "PooledBox", name).labelled(capi::MOVE_HIERARCHY, "");
        let used = host("used").with("/status/machineRef", json!({"name": "m", "namespace": "fleet"}));
        let objects = with_machine(&[used, host("free"), object("Cluster", "b")]);
        let of_a = fates_with(&objects, &[], &choosing("a"));
        assert!(of_a.contains("used:a") && !of_a.contains("free"), "{of_a}");
        assert!(fates(&objects).contains("free:shared"));
    }
}

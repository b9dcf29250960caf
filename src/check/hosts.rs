//! What would have a running server imaged again, or given out by two management clusters.

use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::quoted;
use crate::model::{Key, Object, hosts, path};
use crate::plan::{Plan, Unit};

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

/// A host that is copied and kept has a controller on each side, and each may provision it or switch it off.
pub fn on_both_sides(plan: &Plan) -> Vec<Finding> {
    let mut findings = Vec::new();
    for shared in plan.shared.iter().filter(|shared| shared.is_host) {
        let host = &shared.object;
        if let Some(reason) = shared.kept
            && !hosts::is_paused_by_user(host)
        {
            let message = format!(
                "would be run by both management clusters, and either could provision it or switch it off. The \
                 move needs it, and it stays on the source too, since {reason}"
            );
            let remedy = "move all that uses it together. If it has to stay, stop its controller on the source for \
                          good, and then skip this check";
            findings.push(Check::SharedHost.error(message, remedy).about(&host.key));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{HOST_PAUSE, HOST_STATUS, claimed_host, copied_host, object, of_group};
    use crate::plan::samples::{choosing, plan, plan_with};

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
}

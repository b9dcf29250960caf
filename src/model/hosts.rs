//! A host's state: whether its server is provisioned. A host that has lost it counts as new, and is imaged again.
//!
//! The state is in the status, which no copy has. A copy carries it in an annotation, from which the host's
//! controller rebuilds the status. Until it has, that annotation is the only record, and Metal3's provider
//! overwrites it with the empty status whenever it sees the Cluster paused and the host not.

use serde_json::Value;

use super::rules::{Trait, applies};
use super::{Object, capi, finalizers, guesses, marks, mentions, path};

/// The state in a status, or in the annotation's copy of one. A kind whose row does not say where the state is
/// has one as soon as it has a status.
fn state_in(host: &Object, status: &Value) -> Option<String> {
    let Some(state) = &host.rule().state else {
        return status.is_object().then(String::new);
    };
    let found = status.pointer(&state.at)?.as_str()?;
    (!found.is_empty()).then(|| found.to_owned())
}

fn saved_status(host: &Object) -> Option<&str> {
    host.annotation(host.rule().status_annotation.as_ref()?)
}

/// Whether it stands for a server that is handed out, and not for a pool of addresses.
pub fn is_host(object: &Object) -> bool {
    object.has(Trait::Exclusive) && !object.key.kind.ends_with("Pool")
}

/// Whether it is a host that no row knows, and that is in use: it names a machine or a claim that does not own it.
pub fn is_held(object: &Object) -> bool {
    let is_cluster_apis = object.owners().any(|owner| owner.key("").group == capi::CORE);
    if is_cluster_apis || !may_be_managed(object) || object.rule().is_known() {
        return false;
    }
    let is_no_owner = |_: Option<&str>, name: &str| object.owners().all(|owner| owner.name != name);
    mentions::with_status(&object.thawed(), &is_no_owner).iter().any(guesses::names_holder)
}

/// Whether its kind may stand for something real. Other kinds are only read, and pools have a check of their own.
pub fn may_be_managed(object: &Object) -> bool {
    const NOT_RUN: [&str; 4] = ["Class", "FailureDomain", "DeploymentZone", "Pool"];
    let is_other = guesses::is_only_read(object) || NOT_RUN.iter().any(|end| object.key.kind.ends_with(end));
    object.rule().guard.is_some() || (object.kind.is_custom() && mentions::may_have_any(object) && !is_other)
}

/// Whether a controller acts on something real for it. A finalizer shows that one has something to clean up.
pub fn has_controller(object: &Object) -> bool {
    let object = &object.thawed();
    match &object.rule().guard {
        Some(guard) => applies(object, &None, &guard.unless),
        None => !finalizers::of([object]).is_empty(),
    }
}

/// Whether it is of a kind whose status travels in an annotation.
pub fn keeps_state(object: &Object) -> bool {
    object.rule().status_annotation.is_some()
}

/// What its controller reports now.
pub fn live_state(host: &Object) -> Option<String> {
    state_in(host, host.at("/status"))
}

/// The state that a copy of it would get.
pub fn carried_state(host: &Object) -> Option<String> {
    match saved_status(host) {
        Some(saved) => state_in(host, &serde_json::from_str(saved).ok()?),
        None => live_state(host),
    }
}

/// The patch that gives a copy the status of `host`, unless the annotation is there already.
pub fn carry_status(host: &Object) -> Option<Value> {
    let name = host.rule().status_annotation.as_ref()?;
    let status = host.at("/status");
    (host.annotation(name).is_none() && status.is_object()).then(|| marks::annotate(name, status.to_string()))
}

pub fn is_provisioned(host: &Object, state: Option<String>) -> bool {
    let provisioned = host.rule().state.iter().flat_map(|state| &state.provisioned);
    state.is_some_and(|state| provisioned.into_iter().any(|name| *name == state))
}

/// Whether something may run on its server, so that it must not count as new.
pub fn is_in_use(host: &Object) -> bool {
    host.rule().state.iter().flat_map(|state| &state.in_use).any(|condition| condition.holds(host))
}

/// Whether its controller has yet to rebuild the status from the annotation.
pub fn awaits_its_controller(host: &Object) -> bool {
    saved_status(host).is_some() && live_state(host).is_none()
}

/// Whether its provider writes its annotations anew when its Cluster is paused.
pub fn is_paused_with_its_cluster(host: &Object) -> bool {
    host.rule().awaits.as_ref().is_some_and(|awaits| applies(host, &awaits.when, &awaits.unless))
}

/// The value that pauses it, whoever has set that.
pub fn pause(host: &Object) -> Option<&Value> {
    if !keeps_state(host) && !host.has(Trait::Exclusive) {
        return None;
    }
    let guard = host.rule().guard.as_ref()?;
    let value = host.at(&guard.at);
    (*value == guard.value || !applies(host, &None, &guard.unless)).then_some(value)
}

pub fn is_paused_by_user(host: &Object) -> bool {
    let by_provider = host.rule().awaits.as_ref().and_then(|awaits| awaits.pause.as_ref());
    host.annotation(marks::GUARD).is_none() && pause(host).is_some_and(|value| Some(value) != by_provider)
}

/// The patch that turns our guard into the provider's own pause, which the provider lifts once it sees the
/// Cluster run. If we lifted the guard, the provider would pause the host anew, and overwrite its state.
pub fn hand_pause_to_provider(host: &Object) -> Option<Value> {
    let (guard, awaits) = host.rule().guard.as_ref().zip(host.rule().awaits.as_ref())?;
    let is_due = host.annotation(marks::GUARD).is_some()
        && applies(host, &awaits.when, &None)
        && awaits_its_controller(host);
    if !is_due {
        return None;
    }
    marks::both(Some(marks::annotate(marks::GUARD, ())), Some(path::patch(&guard.at, awaits.pause.clone()?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::guard;
    use crate::model::samples::{HOST_PAUSE, HOST_STATUS, claimed_host, copied_host, of_group};

    #[test]
    fn a_copy_gets_the_annotations_state_and_else_the_live_one() {
        let live = claimed_host("h").with("/status/provisioning/state", "provisioned");
        let emptied = r#"{"provisioning":{"ID":"","state":""}}"#;
        for (host, carried) in [
            (live.clone(), Some("provisioned")),
            (copied_host("h"), Some("provisioned")),
            (claimed_host("h"), None),
            (claimed_host("h").annotated(HOST_STATUS, emptied), None),
            (live.annotated(HOST_STATUS, "not JSON"), None),
        ] {
            assert_eq!(carried_state(&host).as_deref(), carried);
        }
        let copy = claimed_host("h").patched(&carry_status(&live).unwrap());
        assert!(is_provisioned(&copy, carried_state(&copy)) && awaits_its_controller(&copy));
    }

    #[test]
    fn only_a_pause_that_is_neither_ours_nor_the_providers_is_the_users() {
        let host = claimed_host("h");
        let guarded = host.patched(&guard::set(&host).unwrap());
        let paused = ["", "mine", "metal3.io/capm3"].map(|value| host.annotated(HOST_PAUSE, value));
        assert_eq!(paused.each_ref().map(is_paused_by_user), [true, true, false]);
        assert!(!is_paused_by_user(&guarded) && !is_paused_by_user(&host));
    }

    #[test]
    fn our_guard_becomes_the_providers_pause_only_where_the_provider_would_overwrite_the_state() {
        let guarded = |host: Object| host.patched(&guard::set(&host).unwrap());
        let copy = guarded(copied_host("h"));
        let handed = copy.patched(&hand_pause_to_provider(&copy).unwrap());
        assert_eq!(
            (handed.annotation(HOST_PAUSE), marks::has_any(&handed)),
            (Some("metal3.io/capm3"), false)
        );

        let spare = of_group("metal3.io", "BareMetalHost", "h").annotated(HOST_STATUS, "{}");
        let running = copied_host("h").with("/status/provisioning/state", "provisioned");
        for host in [guarded(spare), guarded(running), handed] {
            assert_eq!(hand_pause_to_provider(&host), None);
        }
    }
}

//! What a drill may create, and what it finds.

use std::collections::BTreeSet;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{Check, Finding};
use crate::backup::secrets::Certificate;
use crate::model::content::{essential_difference, some_of};
use crate::model::managers::Managers;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, capi, items};

/// Whether a copy is known to do nothing while it is paused or guarded.
pub fn is_inert(object: &Object) -> bool {
    let can_be_stilled = object.kind.is_data()
        || capi::is_cluster_api_group(&object.key.group)
        || object.rule().guard.is_some();
    can_be_stilled && !object.has(Trait::ActsWhilePaused) && !object.has(Trait::Hosted)
}

/// How the scratch cluster's copy differs from `saved`. `restored` are the UIDs of all that was.
pub fn differences(saved: &Object, scratch: &Snapshot, restored: &BTreeSet<&str>) -> Vec<Finding> {
    let differs = |what: String| {
        Check::Restored
            .error(what, "bring the scratch cluster's providers in line with the source's")
            .about(&saved.key)
    };
    let Some(copy) = scratch.get(&saved.key).filter(|copy| !copy.is_terminating()) else {
        return vec![differs("is missing after the restore".into())];
    };
    let mut paths = essential_difference(saved, copy).lost;
    let lacks = |name: &str| copy.finalizers().all(|kept| kept != name);
    paths.extend(
        saved.finalizers().filter(|name| lacks(name)).map(|name| format!("metadata.finalizers.{name}")),
    );
    for owner in saved
        .owners()
        .filter(|owner| restored.contains(owner.uid()))
        .map(|owner| owner.key(&saved.key.namespace))
    {
        if !scratch
            .referent(&owner)
            .is_some_and(|owner| copy.owners().any(|reference| reference.uid() == owner.uid()))
        {
            paths.push(format!("metadata.ownerReferences.{}/{}", owner.kind, owner.name));
        }
    }
    let managers = |object: &Object| {
        let entries = json!(Managers::of(object).with_owner_uids(&[].into()));
        items(&entries).iter().map(|entry| entry["manager"].to_string()).collect::<BTreeSet<_>>()
    };
    paths.extend(managers(saved).difference(&managers(copy)).map(|name| format!("the field manager {name}")));
    Vec::from_iter(
        (!paths.is_empty()).then(|| differs(format!("differs after the restore at {}", some_of(paths)))),
    )
}

pub fn expires_within(certificate: &Certificate, horizon: SignedDuration, now: Timestamp) -> bool {
    certificate.not_after.is_some_and(|at| at.duration_since(now) < horizon)
}

pub fn certificate(
    secret: &Key,
    certificate: &Certificate,
    horizon: SignedDuration,
    now: Timestamp,
) -> Option<Finding> {
    let (field, remedy) = (&certificate.field, "renew it on the source, and take a new backup");
    let finding = match certificate.not_after {
        _ if !certificate.readable => Check::Certificate
            .warning(format!("has no certificate that can be read in {field}"), "check it by hand"),
        _ if certificate.key_matches == Some(false) => {
            Check::Certificate.error(format!("has a key that does not match {field}"), remedy)
        }
        Some(at) if at <= now => {
            Check::Certificate.error(format!("has a certificate in {field} that expired at {at}"), remedy)
        }
        Some(at) if expires_within(certificate, horizon, now) => {
            Check::Certificate.warning(format!("has a certificate in {field} that expires at {at}"), remedy)
        }
        _ => return None,
    };
    Some(finding.about(secret))
}

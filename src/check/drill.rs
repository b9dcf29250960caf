//! What a drill or a standby may create, and what a drill finds.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::secrets::Certificate;
use super::{Check, Finding};
use crate::model::content::{essential_difference, some_of};
use crate::model::managers::Managers;
use crate::model::rules::Trait;
use crate::model::saved::{Gap, Reach};
use crate::model::{Key, Kind, Object, Snapshot, capi, items};
use crate::plan::{Plan, Unit};

/// Whether a copy is known to do nothing while it is paused or guarded.
fn is_inert(object: &Object) -> bool {
    let can_be_stilled = object.kind.is_data()
        || capi::is_cluster_api_group(&object.key.group)
        || object.rule().guard.is_some();
    can_be_stilled && !object.has(Trait::ActsWhilePaused) && !object.has(Trait::Hosted)
}

/// The plan of what may be created, and the objects that may not.
pub fn split(whole: &Plan) -> (Plan, Vec<Object>) {
    let acting: Vec<_> = whole.objects().filter(|object| !is_inert(object)).cloned().collect();
    let mut plan = whole.clone();
    plan.shared.retain(|shared| is_inert(&shared.object));
    for unit in &mut plan.units {
        unit.members.retain(is_inert);
    }
    // As owners they are then known, and not looked for on the target.
    plan.staying.push(Unit { name: String::new(), members: acting.clone() });
    (plan, acting)
}

/// `current` is when the backup was last known to have its source's state.
pub fn too_old(current: Option<Timestamp>, limit: Duration, now: Timestamp) -> Option<Finding> {
    let limit_in_words = humantime::format_duration(limit);
    let message = match current {
        Some(time) if now.duration_since(time).try_into().is_ok_and(|age: Duration| age > limit) => {
            format!("the backup was last known to be up to date at {time:.0}, more than {limit_in_words} ago")
        }
        Some(_) => return None,
        None => "the backup does not say when it was taken".into(),
    };
    Some(Check::Backup.error(message, "find out why the follower or the schedule has stopped"))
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

/// A drill fails for a gap in its scope, since a restore would not bring that back as it is now.
pub fn gap(gap: &Gap, namespace: Option<&str>, clusters: &[String]) -> Option<(Key, Finding)> {
    let key = match &gap.reach {
        Reach::Cluster { name, .. } if !clusters.is_empty() && !clusters.contains(name) => return None,
        Reach::Cluster { name, .. } => Key::new(capi::CLUSTER, &gap.namespace, name),
        Reach::Namespace | Reach::SharedObjects => Kind::namespace().key("", &gap.namespace),
    };
    let is_in_scope = gap.namespace.is_empty() || namespace.is_none_or(|asked| asked == gap.namespace);
    let finding =
        Check::Backup.error(format!("the backup has a gap: {gap}"), "put that right, and take a new backup");
    (is_in_scope && !gap.is_of_earlier_run()).then_some((key, finding))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::snapshot;

    #[test]
    fn only_what_a_pause_or_a_guard_keeps_still_is_created() {
        for (group, kind, inert) in [
            ("", "Secret", true),
            ("cluster.x-k8s.io", "Machine", true),
            ("metal3.io", "BareMetalHost", true),
            ("dns.test", "Record", false),
            ("addons.cluster.x-k8s.io", "HelmReleaseProxy", false),
            ("controlplane.cluster.x-k8s.io", "KamajiControlPlane", false),
        ] {
            assert_eq!(is_inert(&of_group(group, kind, "a")), inert, "{kind}");
        }
    }

    #[test]
    fn each_loss_in_a_restored_copy_is_named() {
        let (cluster, outside) = (object("Cluster", "a"), object("Vault", "outside"));
        let whole = (object("Machine", "m").owned_by(&cluster).with("/spec/size", 1))
            .with("/metadata/finalizers", json!(["one", "two"]))
            .with("/metadata/managedFields", json!([{"manager": "topology", "fieldsV1": {"f:spec": {}}}]));
        let found = |copy: Object| {
            differences(
                &whole.owned_by(&outside),
                &snapshot(&[cluster.clone(), copy]),
                &[cluster.uid()].into(),
            )
        };
        assert_findings(found(whole.clone()), &[]);
        for (at, value, words) in [
            ("/metadata/deletionTimestamp", json!("now"), "is missing"),
            ("/spec/size", json!(2), "at spec.size"),
            ("/metadata/finalizers", json!(["one"]), "at metadata.finalizers.two"),
            ("/metadata/ownerReferences", json!([{"uid": "wrong"}]), "at metadata.ownerReferences.Cluster/a"),
            ("/metadata/managedFields", json!([]), "at the field manager \"topology\""),
        ] {
            assert_findings(found(whole.with(at, value)), &[&format!("final restored: {words}")]);
        }
    }

    #[test]
    fn a_certificate_fails_once_expired_and_warns_within_the_horizon() {
        let now = Timestamp::UNIX_EPOCH;
        for (readable, key_matches, hours, expected) in [
            (true, Some(true), 24, &[][..]),
            (true, None, 23, &["warning certificate: expires at"]),
            (true, Some(true), 0, &["final certificate: expired at"]),
            (true, Some(false), 24, &["final certificate: does not match"]),
            (false, None, 24, &["warning certificate: can be read"]),
        ] {
            let not_after = Some(now + SignedDuration::from_hours(hours));
            let found = Certificate { field: "tls.crt".into(), readable, not_after, key_matches };
            let horizon = SignedDuration::from_hours(24);
            assert_findings(certificate(&object("Secret", "s").key, &found, horizon, now), expected);
        }
    }
}

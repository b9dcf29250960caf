//! What the target already has under the names of the plan.

use std::collections::BTreeSet;

use super::{Check, Finding, compatibility};
use crate::model::capi::CLUSTER;
use crate::model::content::{conflicts, some_of};
use crate::model::marks::{self, MoveId};
use crate::model::{Object, Snapshot};
use crate::plan::{Plan, copies};

/// Pairs each planned object with the target's of the same name, unless that is our own copy.
pub fn namesakes<'a>(
    plan: &'a Plan,
    target: &'a Snapshot,
    move_id: &MoveId,
    spared: impl Fn(&Object) -> bool,
) -> Vec<(&'a Object, &'a Object)> {
    let begun: BTreeSet<_> = target.iter().filter_map(|object| move_id.unit_of(object)).collect();
    let ours: BTreeSet<_> = begun
        .into_iter()
        .flat_map(|unit| copies::of_unit(target, move_id, unit, &spared))
        .map(|copy| copy.key.clone())
        .collect();
    (plan.objects().filter_map(|object| Some((object, target.get(&object.key)?))))
        .filter(|(_, existing)| !move_id.is_on(existing) && !ours.contains(&existing.key))
        .collect()
}

pub fn terminating(existing: &Object) -> Finding {
    Check::Conflict
        .error("is being deleted on the target", "wait until it is gone")
        .unskippable()
        .about(&existing.key)
}

/// A unit's own object is never exchanged for one that differs.
pub fn of_member(source: &Object, existing: &Object) -> Option<Finding> {
    of_shared(source, existing).map(Finding::unskippable)
}

/// Why an object that the target had cannot stand in for the source's. Skipping the check
/// uses the target's object as it is; nothing is ever overwritten.
pub fn of_shared(source: &Object, existing: &Object) -> Option<Finding> {
    // An object from a backup has no version, and may be restored next to its own original.
    if source.uid() == existing.uid() && !source.resource_version().is_empty() {
        return Some(compatibility::same_cluster());
    }
    let mut paths = conflicts(source, existing);
    // That pause is ours, or the backup's.
    paths.retain(|path| path != "spec.paused" || !marks::paused_by_us(source));
    let differing =
        if paths.is_empty() { String::new() } else { format!(", and differs at {}", some_of(&paths)) };
    let finding = if existing.is_terminating() {
        return Some(terminating(existing));
    } else if source.is(CLUSTER) && source.uid() == existing.uid() {
        let message = "is still on the target, which is the management cluster that the backup was taken of";
        Check::Conflict
            .error(message, "give --to the new management cluster: a restore changes no Cluster that exists")
            .unskippable()
    } else if source.is(CLUSTER) {
        let message = format!("already exists on the target, is not this move's copy{differing}");
        Check::Conflict
            .error(message, "find out which side manages it: a Cluster is never adopted")
            .unskippable()
    } else if paths.is_empty() {
        return None;
    } else {
        let remedy = "make the two the same, or remove the target's if nothing there uses it";
        Check::Conflict.error(format!("already exists on the target{differing}"), remedy)
    };
    Some(finding.about(&source.key))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::marks::COPY;
    use crate::model::samples::object;
    use crate::plan::samples::{names, plan, snapshot};

    #[test]
    fn a_namesake_stands_in_only_if_it_is_the_same_and_no_cluster() {
        let on_target = |object: &Object| object.with("/metadata/uid", "another");
        let (secret, cluster) =
            (object("Secret", "s").with("/metadata/resourceVersion", "1"), object("Cluster", "a"));
        let different = on_target(&secret).with("/data/key", "MQ==");
        let terminating = on_target(&secret).with("/metadata/deletionTimestamp", "now");
        for (source, existing, shared, expected) in [
            (&secret, on_target(&secret), false, &[][..]),
            (&secret, different.clone(), true, &["error conflict: differs at data.key"]),
            (&secret, different, false, &["final conflict: differs at data.key"]),
            (&secret, terminating, true, &["final conflict: is being deleted"]),
            (&secret, secret.clone(), true, &["final same-cluster: "]),
            (&cluster, on_target(&cluster), true, &["final conflict: is not this move's copy"]),
            // From a backup, and so with no version.
            (&object("Secret", "s"), secret.clone(), true, &[]),
        ] {
            assert_findings(if shared { of_shared } else { of_member }(source, &existing), expected);
        }
    }

    #[test]
    fn our_own_copies_are_no_namesakes() {
        let (cluster, class) = (object("Cluster", "a"), object("ClusterClass", "class"));
        let (machine, secret) = (object("Machine", "m").owned_by(&cluster), object("Secret", "a-ca"));
        let plan = plan(&[cluster.clone(), class.clone(), machine.clone(), secret.clone()]);
        let target = snapshot(&[
            cluster.annotated(COPY, "uid/fleet/a"),
            class.annotated(COPY, "uid/fleet"),
            machine,
            secret,
        ]);
        let found = |source| {
            names(
                namesakes(&plan, &target, &MoveId::new(source, "fleet"), |_| false)
                    .into_iter()
                    .map(|(_, own)| own),
            )
        };
        assert_eq!([found("uid"), found("another")], ["a-ca", "a a-ca class m"]);
    }
}

//! What the target made of an object that it was given.

use super::{Check, Finding};
use crate::model::capi::CLUSTER;
use crate::model::content::{Difference, some_of};
use crate::model::marks::{self, Group};
use crate::model::{Object, Owner};

const REMEDY: &str = "bring the target's CRDs, providers and policies in line with the source's";

/// Skipping the check gets past an unknown field, which is then dropped, and past nothing else.
pub fn rejected(object: &Object, reason: &str) -> Finding {
    let finding = match reason.split_once("strict decoding error: ") {
        Some((_, fields)) => {
            Check::TargetAccepts.error(format!("would be pruned by the target: {fields}"), REMEDY)
        }
        None => {
            let is_quota = reason.contains("is forbidden: exceeded quota: ");
            let remedy = if is_quota {
                "raise that ResourceQuota on the target, or make room under it"
            } else {
                REMEDY
            };
            Check::TargetAccepts.error(format!("is rejected by the target: {reason}"), remedy).unskippable()
        }
    };
    finding.about(&object.key)
}

pub fn altered(object: &Object, Difference { lost, added, retired }: &Difference) -> Vec<Finding> {
    let lost = (!lost.is_empty()).then(|| {
        let finding =
            Check::TargetAccepts.error(format!("loses or changes {} on the target", some_of(lost)), REMEDY);
        let vital = |path: &String| {
            (object.is(CLUSTER) && path == "spec.paused") || path.starts_with("metadata.ownerReferences")
        };
        if lost.iter().any(vital) { finding.unskippable() } else { finding }
    });
    let added = (!added.is_empty()).then(|| {
        let message = format!("gains {} on the target, as may others of its kind", some_of(added));
        Check::TargetAccepts.warning(message, "make sure that these defaults do not start a rollout")
    });
    let retired = (!retired.is_empty()).then(|| {
        let message = format!(
            "loses {} on the target, as may others of its kind, since v1beta2 has done away with that",
            some_of(retired)
        );
        Check::TargetAccepts
            .warning(message, "nothing, unless you had set it yourself: an upgrade in place loses it too")
    });
    lost.into_iter().chain(added).chain(retired).map(|finding| finding.about(&object.key)).collect()
}

pub fn lost_managers(object: &Object, names: impl IntoIterator<Item = String>) -> Finding {
    let message = format!(
        "has lost the field managers {} on the target, as may others of its kind, so a server-side apply that omits one of their fields no longer removes it",
        some_of(names)
    );
    Check::TargetAccepts
        .warning(message, "apply its manifest again under each of those managers")
        .about(&object.key)
}

pub fn lost_marks<'a>(object: &Object, names: impl Iterator<Item = &'a String>) -> Finding {
    let message = format!(
        "loses the annotations {} on the target, by which a move knows its own copies",
        some_of(names)
    );
    let remedy =
        "find the webhook or policy that removes them, and exempt the annotations that docs/journal.md lists";
    Check::TargetAccepts.error(message, remedy).unskippable().about(&object.key)
}

/// Without our marks an object can be deleted from neither side, so its move could be neither finished nor undone.
pub fn no_room_for_marks(object: &Object, group: Group) -> Option<Finding> {
    let lacking = marks::lacking_room(object, group);
    if lacking == 0 {
        return None;
    }
    let message = "has nearly the 256 KiB of annotations that Kubernetes allows, and no room for those that capi-move adds";
    let remedy = format!("remove or shorten annotations, by at least {lacking} bytes");
    Some(Check::AnnotationRoom.error(message, remedy).about(&object.key))
}

pub fn refused_hand_over(copy: &Object, reason: &str) -> Finding {
    let message = format!("could not be unpaused on the target at the end of the move: {reason}");
    Check::TargetAccepts.error(message, "lift that protection for the move").about(&copy.key)
}

pub fn dropped_owner(object: &Object, owner: Owner) -> Finding {
    let message = format!(
        "loses its reference to {}, an owner that is outside the move and not on the target",
        owner.key("")
    );
    Check::OutsideOwner
        .warning(message, "create that owner on the target first, if the reference matters")
        .about(&object.key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;

    #[test]
    fn only_a_pruned_field_can_be_skipped_of_all_rejections() {
        let machine = object("Machine", "m");
        let findings =
            ["strict decoding error: unknown field", "denied"].map(|reason| rejected(&machine, reason));
        assert_findings(
            findings,
            &["error target-accepts: pruned by the target: unknown", "final target-accepts: denied"],
        );
    }

    #[test]
    fn a_lost_pause_or_owner_is_final_any_other_loss_an_error_and_a_gain_a_warning() {
        for (kind, path, weight) in [
            ("Cluster", "spec.paused", "final"),
            ("Cluster", "spec.size", "error"),
            ("MachineDeployment", "spec.paused", "error"),
            ("Machine", "metadata.ownerReferences.Cluster/a", "final"),
        ] {
            let difference = Difference { lost: vec![path.into()], ..Difference::default() };
            assert_findings(
                altered(&object(kind, "a"), &difference),
                &[&format!("{weight} target-accepts: {path}")],
            );
        }
        let gain = Difference { added: vec!["spec.disk".into()], ..Difference::default() };
        assert_findings(
            altered(&object("Machine", "m"), &gain),
            &["warning target-accepts: gains spec.disk"],
        );
    }
}

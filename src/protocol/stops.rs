//! What each stop says to the operator, and the way on from it.

#![deny(clippy::wildcard_enum_match_arm)]

use super::Purpose;
use super::unit::Stop;
use crate::check::{Check, Finding, identity};
use crate::model::Key;
use crate::model::content::some_of;

/// The objects that a stop is about.
#[derive(Default)]
pub struct Particulars {
    /// What the target lacks of the inventory. `None` if no journal has one.
    pub lost_on_target: Option<String>,
    pub only_on_source: Vec<Key>,
    pub only_on_target: Vec<Key>,
}

/// `unit` is its name in messages, and `cluster` the Cluster that it is named after. A skip that a remedy prints
/// reaches that Cluster alone.
pub fn of_unit(
    stop: Stop,
    purpose: Purpose,
    unit: &str,
    cluster: &Key,
    particulars: &Particulars,
) -> Finding {
    let skip = |check: Check| format!("--skip-check {check}:Cluster/{}/{}", cluster.namespace, cluster.name);
    let finding = match stop {
        Stop::NeedsTarget => Check::UnfinishedMove.error(
            format!("Cluster {unit} is past the point of no return, so the source alone cannot take it back; it stays paused"),
            "run `abort` with both sides; if the target is gone for good, run `abort --skip-check two-managers` with only --from",
        ),
        Stop::NeedsSource => Check::UnfinishedMove.error(
            format!("the target has a copy of Cluster {unit}, but without the source it is not known how far the move got; the source may still be running it"),
            format!(
                "run `abort` with both sides; with only --to, `--skip-check two-managers` lets the copy run if the source is gone for good, \
                 and `{}` deletes it if the source runs the Cluster",
                skip(Check::LastCopy)
            ),
        ),
        Stop::RunsOnTarget => match purpose {
            Purpose::Move | Purpose::Backup => Check::TwoManagers
                .error(
                    format!("Cluster {unit} runs on the target: someone has unpaused its copy before the point of no return"),
                    "set spec.paused on the target's Cluster again, and then run this again",
                )
                .unskippable(),
            Purpose::Restore | Purpose::Drill => Check::WholeCopy
                .error(
                    format!("Cluster {unit} was unpaused before it was whole, and runs on the target"),
                    "set spec.paused on it again, and then run this again",
                )
                .unskippable(),
        },
        Stop::RunsOnBoth => Check::TwoManagers
            .error(
                format!("Cluster {unit} has moved to the target, and the source has it too; if both run it, they replace each other's Machines"),
                "set spec.paused on the source's Cluster and run this again, which removes it from the source",
            )
            .unskippable(),
        Stop::OnlyOnTarget => Check::LastCopy.error(
            format!("only the target has {} of Cluster {unit}, so nothing is deleted there", some_of(&particulars.only_on_target)),
            "they may be the last record of running servers: save them with kubectl, or create them on the source; \
             skipping this check deletes them and leaves the servers running. If the source has lost the Cluster and the copy \
             is to run, run `abort --skip-check two-managers` with only --to",
        ),
        Stop::OnlyOnSource => Check::WholeCopy.error(
            format!("Cluster {unit} already runs on the target, and only the source has {}", some_of(&particulars.only_on_source)),
            "create them on the target if they are wanted, and look for servers that only the source knows of",
        ),
        Stop::TargetIncomplete => match &particulars.lost_on_target {
            Some(lost) => Check::WholeCopy.error(
                format!("Cluster {unit} stays paused on the target, which has lost {lost}"),
                "put back what is missing from a backup, and run this again; unpaused without it, controllers would replace Machines or certificates",
            ),
            None => Check::WholeCopy.error(
                format!("Cluster {unit} stays paused on the target: no journal says what it consisted of, so its copy may lack objects"),
                "compare the target's Machines and Secrets with a backup or with the workload cluster, and then skip this check",
            ),
        },
        Stop::NeitherWhole => Check::WholeCopy
            .error(
                format!("the target has lost Cluster {unit}, and the source is not known to have all of it; what is left stays paused"),
                "do not unpause it; restore it from a backup, as docs/recovery.md says under \"Neither side has the whole Cluster\"",
            )
            .unskippable(),
        Stop::Vanished => Check::LastCopy.error(
            format!("Cluster {unit} was past the point of no return, and neither side has anything of it now"),
            format!("run this again with `{}` to end the move; then, if the Cluster is still wanted, restore it from a backup", skip(Check::LastCopy)),
        ),
        Stop::SourceBeingDeleted => Check::BeingDeleted.error(
            format!("Cluster {unit} is being deleted on the source, and unpausing it would destroy its servers"),
            "if the servers are to stay, take a backup with --no-pause now, and restore it on the target; if they are to go, skip this check",
        ),
        Stop::NamesakeOnSource => Check::TwoManagers
            .error(
                format!("Cluster {unit} was created again on the source after it had moved, so its move cannot be finished"),
                format!("{}, and run this again", identity::REMOVE_NEWCOMER),
            )
            .unskippable(),
        Stop::NamesakeOfCopy => Check::Namesake.error(
            format!("the target has a Cluster {unit} that is not known to be this move's copy, so nothing is deleted from the source"),
            "find out whose it is. Skip this check if it is this move's copy and already runs. If it is another, remove it from the \
             target as docs/by-hand.md describes, and run this again",
        ),
        Stop::NamesakeOnTarget => Check::TwoManagers.error(
            format!("the target has a Cluster {unit} that is not known to be this {purpose}'s copy, so nothing is deleted or unpaused"),
            "find out whose it is; if it stands for the same servers, remove it from one side as docs/by-hand.md describes, and run this again",
        ),
    };
    finding.concerning([cluster])
}

pub fn of_shared(key: &Key) -> Finding {
    let remedy = "pause this object on one side, and run `abort` with both --from and --to. If the other management cluster \
        is gone for good, leave it out and skip this check. If Clusters on both sides use the object, skip it for this object, and move the \
        remaining Clusters before any new Machine is made, or a host or an address may be given out twice";
    Check::TwoManagers
        .error("must run on one side only, and the other side may be running it", remedy)
        .about(key)
}

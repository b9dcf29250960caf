//! The decision table for one unit.

#![deny(clippy::wildcard_enum_match_arm)]

use super::facts::Reach::{NoSuchSide, Seen, Unreachable, WrittenOff};
use super::facts::{
    Completeness, Copies, Fitness, Goal, Left, Marks, Originals, Progress, Purpose, SourceCluster, Stage,
    TargetCluster, UnitFacts,
};

/// Each is safe to repeat, and to cut short at any write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Record the unit as started, and then pause it on the source if there is one.
    Pause,
    /// Pause a committed unit on the source again, and wait for the controllers.
    PauseAgain,
    /// Make the target, or the backup, hold what the source holds. Then put the inventory in the
    /// records. A pass that has nothing to write confirms the unit.
    Copy,
    /// Confirm a unit that runs on the target already. Nothing is copied to it.
    AwaitPause,
    /// Compare a restored unit with its Nodes, and look for another manager.
    CheckFitness,
    /// Record it as committed: on the source if that is seen, and else on the target.
    Commit,
    /// Mark every original for deletion.
    Mark,
    /// Record on both sides that the deletes begin.
    Mirror,
    DeleteMembers,
    DeleteClusters,
    /// Hand the copies over, the Clusters last. This ends the unit's move.
    Resume,
    /// Erase a mirror that says "committed", and then record the unit as being undone.
    BeginUndo,
    /// Take our marks off the originals: those for deletion first, and then the pause.
    Unpause,
    /// Delete the copies, the Clusters last.
    RemoveCopies,
    /// Erase the mirror, and then the record.
    Erase,
    Rest(Rest),
    Stop(Stop),
}

/// Where a unit is when this run has nothing more to do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rest {
    /// Nothing of this move is on it.
    Untouched,
    /// Started, and left for [`Goal::Finish`].
    Undecided,
    Held,
    /// Restored whole and still paused, until its operator has put right what was found.
    Unfit,
    /// Gone from the source, which is the only side that is seen.
    Released,
}

/// Why a unit can go neither way. `stops` has the words, and the way on from each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stop {
    /// Committed, and only the source is seen.
    NeedsTarget,
    /// Not known to be committed, and only the target is seen.
    NeedsSource,
    /// Someone has unpaused a copy that is not committed.
    RunsOnTarget,
    RunsOnBoth,
    OnlyOnTarget,
    OnlyOnSource,
    TargetIncomplete,
    /// The target has lost the Cluster, and the source is not known to be whole.
    NeitherWhole,
    /// Committed, and nothing of it is on either side.
    Vanished,
    SourceBeingDeleted,
    NamesakeOnSource,
    /// It would keep the source, or a restore, from unpausing the unit.
    NamesakeOnTarget,
    /// Committed, and it is not known whether the target's Cluster is our copy.
    NamesakeOfCopy,
}

pub fn next(facts: &UnitFacts, goal: Goal) -> Action {
    match (facts.source, facts.target) {
        (Seen(source), Seen(target)) if is_committed(facts) => finish(facts, source, target),
        (Seen(source), Seen(target)) => undecided(facts, source, target, goal),
        (Seen(source), Unreachable | WrittenOff) => source_alone(facts, source),
        (Unreachable | WrittenOff, Seen(target)) => target_alone(facts, target),
        (Seen(source), NoSuchSide) => backup(facts, source, goal),
        (NoSuchSide, Seen(target)) => restore(facts, target, goal),
        (NoSuchSide, Unreachable | WrittenOff | NoSuchSide) => Action::Stop(Stop::NeedsTarget),
        (Unreachable | WrittenOff, Unreachable | WrittenOff | NoSuchSide) => Action::Stop(Stop::NeedsSource),
    }
}

/// Whether the unit is to run on the target. Without the source's record, the objects tell.
pub fn is_committed(facts: &UnitFacts) -> bool {
    let target = facts.target.seen();
    let Some(source) = facts.source.seen() else {
        return target.is_some_and(|target| target.record.is_committed());
    };
    let by_target = |target: Copies| {
        let has_no_record = source.record == Stage::Unrecorded;
        let is_mirrored = has_no_record && target.record.is_committed();
        match source.cluster {
            SourceCluster::Running => false,
            SourceCluster::Paused | SourceCluster::Terminating | SourceCluster::Absent
                if target.cluster == TargetCluster::HandedOver =>
            {
                true
            }
            SourceCluster::Paused => is_mirrored && source.completeness == Completeness::Lacking,
            SourceCluster::Absent | SourceCluster::Namesake => is_mirrored,
            // The namespace is being deleted under our pause, and has taken the record with it.
            SourceCluster::Terminating => {
                is_mirrored
                    || (has_no_record
                        && source.marks == Marks::Pause
                        && target.record == Stage::Confirmed
                        && target.cluster == TargetCluster::Paused
                        && target.completeness == Completeness::Whole)
            }
        }
    };
    source.record != Stage::Undoing
        && facts.progress != Progress::Unpaused
        && (source.record.is_committed()
            || source.marks >= Marks::SomeForDeletion
            || target.is_some_and(by_target))
}

/// A unit of a move that is not committed, with both sides seen.
fn undecided(facts: &UnitFacts, source: Originals, target: Copies, goal: Goal) -> Action {
    let is_viable = matches!(source.cluster, SourceCluster::Running | SourceCluster::Paused)
        && source.record != Stage::Undoing
        && facts.progress != Progress::Unpaused;
    match (target.cluster, goal) {
        (TargetCluster::Running, Goal::Finish | Goal::Hold | Goal::Recover | Goal::Abort) => {
            Action::Stop(Stop::RunsOnTarget)
        }
        (TargetCluster::HandedOver, Goal::Finish | Goal::Hold | Goal::Recover | Goal::Abort) => {
            Action::Stop(Stop::RunsOnBoth)
        }
        (
            TargetCluster::Namesake | TargetCluster::Absent | TargetCluster::Paused,
            Goal::Finish | Goal::Hold,
        ) if is_viable => match facts.progress {
            Progress::Nothing | Progress::Unpaused => Action::Pause,
            Progress::Begun | Progress::Confirmed if source.cluster == SourceCluster::Running => {
                Action::Pause
            }
            Progress::Begun if has_own_objects(facts, target) => Action::Stop(Stop::OnlyOnTarget),
            Progress::Begun => Action::Copy,
            Progress::Confirmed => Action::Commit,
        },
        (TargetCluster::Namesake | TargetCluster::Absent | TargetCluster::Paused, Goal::Recover)
            if is_viable && source.record != Stage::Unrecorded =>
        {
            Action::Rest(Rest::Undecided)
        }
        (
            TargetCluster::Namesake | TargetCluster::Absent | TargetCluster::Paused,
            Goal::Finish | Goal::Hold | Goal::Recover | Goal::Abort,
        ) => undo(facts, source, Some(target)),
    }
}

/// Whether the target's controllers may have made objects, and servers, that only it knows of.
fn has_own_objects(facts: &UnitFacts, target: Copies) -> bool {
    target.has_more && target.may_have_run && !facts.waivers.last_copy
}

/// `target` is known not to run the unit, or cannot be seen.
fn undo(facts: &UnitFacts, source: Originals, target: Option<Copies>) -> Action {
    let has_no_record = source.record == Stage::Unrecorded;
    let has_copies = target.is_some_and(|target| target.exist);
    let is_mirrored = target.is_some_and(|target| target.record != Stage::Unrecorded);
    let is_clean = match facts.progress {
        Progress::Nothing => source.marks == Marks::None,
        Progress::Begun | Progress::Confirmed => false,
        Progress::Unpaused => true,
    };
    // With a record, the source was the truth all along: what it lacks, its users have deleted.
    let holds_last_copy = |target: Copies| {
        let has_lost_cluster = matches!(source.cluster, SourceCluster::Absent | SourceCluster::Namesake);
        let is_unexplained = target.has_more && (has_no_record || target.may_have_run);
        target.exist && (has_lost_cluster || is_unexplained) && !facts.waivers.last_copy
    };
    // It may be our copy, handed over by a run whose journal is gone.
    let has_namesake = target.is_some_and(|target| target.cluster == TargetCluster::Namesake);

    if has_no_record && is_clean && !has_copies && !is_mirrored {
        Action::Rest(Rest::Untouched)
    } else if target.is_some_and(holds_last_copy) {
        Action::Stop(Stop::OnlyOnTarget)
    } else if has_no_record && source.cluster == SourceCluster::Terminating && !facts.waivers.being_deleted {
        Action::Stop(Stop::SourceBeingDeleted)
    } else if has_no_record && has_namesake && !facts.waivers.two_managers {
        Action::Stop(Stop::NamesakeOnTarget)
    } else if source.record != Stage::Undoing {
        Action::BeginUndo
    } else if facts.progress != Progress::Unpaused {
        Action::Unpause
    } else if has_copies {
        Action::RemoveCopies
    } else {
        Action::Erase
    }
}

/// A committed unit, with both sides seen.
fn finish(facts: &UnitFacts, source: Originals, target: Copies) -> Action {
    if source.cluster == SourceCluster::Namesake {
        return Action::Stop(Stop::NamesakeOnSource);
    }
    match target.cluster {
        // With the journals gone, only the operator can tell that it is our copy, handed over.
        TargetCluster::Namesake if !facts.waivers.namesake => Action::Stop(Stop::NamesakeOfCopy),
        TargetCluster::Absent if source.left == Left::Nothing && !target.exist => {
            if facts.waivers.last_copy {
                Action::Erase
            } else {
                Action::Stop(Stop::Vanished)
            }
        }
        // The undo would remove copies whose originals may have been released.
        TargetCluster::Absent
            if source.completeness == Completeness::Unknown
                && target.has_more
                && !facts.waivers.last_copy =>
        {
            Action::Stop(Stop::OnlyOnTarget)
        }
        TargetCluster::Absent => take_back(facts, source),
        TargetCluster::Running
        | TargetCluster::HandedOver
        | TargetCluster::Namesake
        | TargetCluster::Paused
            if source.cluster == SourceCluster::Running =>
        {
            Action::PauseAgain
        }
        TargetCluster::Running | TargetCluster::HandedOver
            if source.has_more && !facts.waivers.whole_copy =>
        {
            Action::Stop(Stop::OnlyOnSource)
        }
        TargetCluster::Running | TargetCluster::HandedOver | TargetCluster::Namesake => {
            release(facts, source, target, Action::AwaitPause)
        }
        TargetCluster::Paused if !is_whole(facts, target) => Action::Stop(Stop::TargetIncomplete),
        // A copy pass would remove what the copy made while someone let it run.
        TargetCluster::Paused if source.record != Stage::Deleting && has_own_objects(facts, target) => {
            release(facts, source, target, Action::Stop(Stop::OnlyOnTarget))
        }
        TargetCluster::Paused => release(facts, source, target, Action::Copy),
    }
}

/// `confirm` is what to do while this reading of the source is not known to be safe to delete.
fn release(facts: &UnitFacts, source: Originals, target: Copies, confirm: Action) -> Action {
    let is_marked = source.marks == Marks::AllForDeletion;
    let is_announced = source.record == Stage::Deleting && target.record.is_committed();
    let is_confirmed = facts.progress == Progress::Confirmed;
    // Until the record says "deleting", a copy pass removes the copies whose original is gone. That
    // is right only if the source's users deleted it, and not we or the deletion of the namespace.
    let is_intact = source.cluster == SourceCluster::Paused && source.marks <= Marks::Pause;
    let may_confirm = source.record == Stage::Deleting || (source.record == Stage::Committed && is_intact);
    match source.left {
        // The target must be able to finish alone, and to tell that the shared objects are its own.
        Left::Nothing if !is_announced => Action::Mirror,
        Left::Members | Left::OnlyClusters if is_marked && !is_announced => Action::Mirror,
        Left::Nothing | Left::Members | Left::OnlyClusters if may_confirm && !is_confirmed => confirm,
        Left::Nothing => Action::Resume,
        Left::Members | Left::OnlyClusters if !is_marked => Action::Mark,
        Left::Members => Action::DeleteMembers,
        Left::OnlyClusters => Action::DeleteClusters,
    }
}

/// A committed unit whose Cluster the target has lost.
fn take_back(facts: &UnitFacts, source: Originals) -> Action {
    let is_whole = match source.completeness {
        Completeness::Whole => true,
        Completeness::Unknown => facts.waivers.whole_copy,
        Completeness::Lacking => false,
    };
    match source.cluster {
        SourceCluster::Running | SourceCluster::Paused if is_whole => Action::BeginUndo,
        SourceCluster::Namesake => Action::Stop(Stop::NamesakeOnSource),
        // The undo would unpause it, which destroys its servers.
        SourceCluster::Terminating if facts.waivers.last_copy && !facts.waivers.being_deleted => {
            Action::Stop(Stop::SourceBeingDeleted)
        }
        // Neither side has the Cluster, and the operator gives up the rest.
        SourceCluster::Terminating | SourceCluster::Absent if facts.waivers.last_copy => Action::BeginUndo,
        SourceCluster::Running
        | SourceCluster::Paused
        | SourceCluster::Terminating
        | SourceCluster::Absent => Action::Stop(Stop::NeitherWhole),
    }
}

fn is_whole(facts: &UnitFacts, target: Copies) -> bool {
    target.completeness == Completeness::Whole || facts.waivers.whole_copy
}

fn source_alone(facts: &UnitFacts, source: Originals) -> Action {
    match (is_committed(facts), source.left) {
        (false, Left::Nothing | Left::OnlyClusters | Left::Members) => undo(facts, source, None),
        (true, Left::Nothing) => Action::Rest(Rest::Released),
        (true, Left::OnlyClusters | Left::Members) if facts.target == WrittenOff => take_back(facts, source),
        (true, Left::OnlyClusters | Left::Members) => Action::Stop(Stop::NeedsTarget),
    }
}

fn target_alone(facts: &UnitFacts, target: Copies) -> Action {
    let is_committed = target.record.is_committed();
    let is_ours_to_run = is_committed || facts.source == WrittenOff;
    let go_on = if is_committed { Action::Resume } else { Action::Commit };
    match target.cluster {
        TargetCluster::Running | TargetCluster::HandedOver if is_ours_to_run => go_on,
        TargetCluster::Running | TargetCluster::HandedOver => Action::Stop(Stop::NeedsSource),
        TargetCluster::Paused if is_ours_to_run && is_whole(facts, target) => go_on,
        TargetCluster::Paused if is_ours_to_run => Action::Stop(Stop::TargetIncomplete),
        TargetCluster::Paused | TargetCluster::Absent | TargetCluster::Namesake => {
            if (target.exist || is_committed) && !facts.waivers.last_copy {
                Action::Stop(Stop::NeedsSource)
            } else if target.exist {
                Action::RemoveCopies
            } else if target.record != Stage::Unrecorded {
                Action::Erase
            } else {
                Action::Rest(Rest::Untouched)
            }
        }
    }
}

/// A backup deletes nothing and makes no second manager, so its undo needs no evidence.
fn backup(facts: &UnitFacts, source: Originals, goal: Goal) -> Action {
    let is_recorded = source.record != Stage::Unrecorded;
    match (facts.progress, goal) {
        (Progress::Nothing, Goal::Finish | Goal::Hold) => Action::Pause,
        (Progress::Begun, Goal::Finish | Goal::Hold) => Action::Copy,
        (Progress::Nothing, Goal::Recover | Goal::Abort) if !is_recorded && source.marks == Marks::None => {
            Action::Rest(Rest::Untouched)
        }
        (Progress::Nothing | Progress::Begun, Goal::Recover | Goal::Abort)
        | (Progress::Confirmed, Goal::Finish | Goal::Hold | Goal::Recover | Goal::Abort) => Action::Unpause,
        (Progress::Unpaused, Goal::Finish | Goal::Hold | Goal::Recover | Goal::Abort) => {
            if is_recorded {
                Action::Erase
            } else {
                Action::Rest(Rest::Untouched)
            }
        }
    }
}

/// A restore or a drill. The backup keeps every object, so removing a copy loses nothing.
fn restore(facts: &UnitFacts, target: Copies, goal: Goal) -> Action {
    let is_running = matches!(target.cluster, TargetCluster::Running | TargetCluster::HandedOver);
    let if_fit = |action| match facts.fitness {
        Fitness::Unchecked => Action::CheckFitness,
        Fitness::Fit => action,
        Fitness::Unfit => Action::Rest(Rest::Unfit),
    };
    let if_whole = |action| match target.cluster {
        TargetCluster::Running | TargetCluster::HandedOver => if_fit(action),
        TargetCluster::Namesake => Action::Stop(Stop::NamesakeOnTarget),
        TargetCluster::Paused | TargetCluster::Absent if is_whole(facts, target) => if_fit(action),
        TargetCluster::Paused | TargetCluster::Absent => Action::Stop(Stop::TargetIncomplete),
    };
    let remove = |action| match (is_running, has_own_objects(facts, target)) {
        (true, true | false) => Action::Stop(Stop::RunsOnTarget),
        (false, true) => Action::Stop(Stop::OnlyOnTarget),
        (false, false) => action,
    };
    match (target.record, goal) {
        (Stage::Unrecorded, Goal::Finish | Goal::Hold) => Action::Pause,
        (Stage::Unrecorded, Goal::Recover | Goal::Abort) if !target.exist => Action::Rest(Rest::Untouched),
        // A copy pass removes what the backup does not hold.
        (Stage::Started, Goal::Finish | Goal::Hold) => remove(Action::Copy),
        (Stage::Confirmed | Stage::Committed | Stage::Deleting, Goal::Hold) => Action::Rest(Rest::Held),
        // What was put right while it was held is not copied over.
        (Stage::Confirmed, Goal::Finish) => if_whole(Action::Commit),
        // Someone has activated it by hand, and its controllers now know more than the backup.
        (Stage::Confirmed, Goal::Recover | Goal::Abort)
            if is_running && facts.purpose == Purpose::Restore =>
        {
            if_fit(Action::Commit)
        }
        (Stage::Unrecorded | Stage::Started | Stage::Confirmed, Goal::Recover | Goal::Abort) => {
            remove(Action::BeginUndo)
        }
        (Stage::Committed | Stage::Deleting, Goal::Finish | Goal::Recover | Goal::Abort) => {
            if_whole(Action::Resume)
        }
        (Stage::Undoing, Goal::Finish | Goal::Hold | Goal::Recover | Goal::Abort) => {
            remove(if target.exist { Action::RemoveCopies } else { Action::Erase })
        }
    }
}

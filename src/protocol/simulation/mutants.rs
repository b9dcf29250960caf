//! The search notices a broken row. Each test wraps one real function, allows only the edits that
//! its row is there for, and names the promise that must then break.

use super::edits::Edit;
use super::promises::Broken;
use super::scenario::{BACKUP, MOVE, RESTORE, SPARE_HOST, Scenario, TWO_CLUSTERS};
use super::search::explore;
use super::state::{Model, REAL, Tables};
use crate::model::Side;
use crate::protocol::ending::{self, Ending, MoveFacts, Standing, Units};
use crate::protocol::shared::{self, SharedFacts};
use crate::protocol::steps::{self, Step, Write};
use crate::protocol::unit::{self, Action, Rest, Stop};
use crate::protocol::{
    Completeness, Copies, Goal, Marks, Originals, Progress, Reach, Stage, UnitFacts, Waivers,
};

#[track_caller]
fn breaks(promise: Broken, scenario: Scenario, edits: &'static [Edit], tables: Tables) {
    let scenario = Scenario { most_edits: edits.len(), edits, ..scenario };
    match explore(&Model { scenario, tables }) {
        Ok(states) => panic!("none of {states} states breaks a promise"),
        Err(violation) => assert_eq!(violation.broken, promise, "{violation}"),
    }
}

fn for_units(next: fn(&UnitFacts, Goal) -> Action) -> Tables {
    Tables { next, ..REAL }
}

fn for_shared(shared: fn(&SharedFacts, Ending) -> shared::Action) -> Tables {
    Tables { shared, ..REAL }
}

fn replace<T: PartialEq>(decision: T, right: T, wrong: T) -> T {
    if decision == right { wrong } else { decision }
}

fn misread_source(facts: &UnitFacts, goal: Goal, change: fn(Originals) -> Originals) -> Action {
    unit::next(&UnitFacts { source: facts.source.map(change), ..*facts }, goal)
}

fn misread_target(facts: &UnitFacts, goal: Goal, change: fn(Copies) -> Copies) -> Action {
    unit::next(&UnitFacts { target: facts.target.map(change), ..*facts }, goal)
}

#[test]
fn an_undo_removes_a_copy_that_runs() {
    let tables = for_units(|facts, goal| match unit::next(facts, goal) {
        Action::Stop(Stop::RunsOnTarget) if goal == Goal::Abort => Action::RemoveCopies,
        action => action,
    });
    breaks(Broken::DeletesRunning, MOVE, &[Edit::Unpause], tables);
}

#[test]
fn an_undo_unpauses_the_source_while_the_copy_runs() {
    let tables = for_units(|facts, goal| {
        replace(unit::next(facts, goal), Action::Stop(Stop::RunsOnTarget), Action::Unpause)
    });
    breaks(Broken::TwoManagers, MOVE, &[Edit::Unpause], tables);
}

#[test]
fn copies_without_a_journal_are_taken_for_leftovers() {
    let tables = for_units(|facts, goal| match (facts.source, facts.target) {
        (Reach::Seen(source), Reach::Seen(target)) if source.record == Stage::Unrecorded && target.exist => {
            Action::RemoveCopies
        }
        _ => unit::next(facts, goal),
    });
    breaks(Broken::DeletesLastCopy, MOVE, &[Edit::DeleteBothJournals], tables);
}

#[test]
fn marks_for_deletion_do_not_tell_of_a_commit() {
    let tables = for_units(|facts, goal| {
        misread_source(facts, goal, |source| match source.record {
            Stage::Unrecorded => Originals { marks: source.marks.min(Marks::Pause), ..source },
            _ => source,
        })
    });
    breaks(Broken::RunsIncomplete, MOVE, &[Edit::DeleteJournal], tables);
}

#[test]
fn a_unit_is_not_confirmed_again_after_the_commit() {
    let tables = for_units(|facts, goal| match unit::next(facts, goal) {
        Action::Copy if unit::is_committed(facts) => Action::AwaitPause,
        action => action,
    });
    breaks(Broken::DeletesUnconfirmed, MOVE, &[Edit::ChangeSecret], tables);
}

#[test]
fn a_source_that_runs_again_is_released() {
    let tables =
        for_units(|facts, goal| replace(unit::next(facts, goal), Action::PauseAgain, Action::DeleteMembers));
    breaks(Broken::DeletesRunning, MOVE, &[Edit::Unpause], tables);
}

#[test]
fn the_cluster_is_deleted_first() {
    let tables = for_units(|facts, goal| {
        replace(unit::next(facts, goal), Action::DeleteMembers, Action::DeleteClusters)
    });
    breaks(Broken::DeletesClusterFirst, MOVE, &[], tables);
}

#[test]
fn what_only_the_source_has_is_released() {
    let tables = for_units(|facts, goal| {
        misread_source(facts, goal, |source| Originals { has_more: false, ..source })
    });
    breaks(Broken::DeletesLastCopy, MOVE, &[Edit::AddMachine], tables);
}

#[test]
fn what_a_copy_has_made_is_removed() {
    let tables = for_units(|facts, goal| {
        misread_target(facts, goal, |target| Copies { may_have_run: false, ..target })
    });
    breaks(Broken::DeletesLastCopy, RESTORE, &[Edit::UnpauseAndScale], tables);
}

fn trusts_the_copy(facts: &UnitFacts, goal: Goal) -> Action {
    misread_target(facts, goal, |target| Copies { completeness: Completeness::Whole, ..target })
}

#[test]
fn a_held_restore_is_unpaused_without_its_secret() {
    breaks(Broken::RunsIncomplete, RESTORE, &[Edit::DeleteSecret], for_units(trusts_the_copy));
}

#[test]
fn a_moved_cluster_is_unpaused_without_its_secret() {
    breaks(Broken::RunsIncomplete, MOVE, &[Edit::DeleteSecret], for_units(trusts_the_copy));
}

#[test]
fn a_half_released_unit_is_taken_back() {
    let tables = for_units(|facts, goal| {
        misread_source(facts, goal, |source| Originals { completeness: Completeness::Whole, ..source })
    });
    breaks(Broken::RunsIncomplete, MOVE, &[Edit::PurgeNamespace], tables);
}

#[test]
fn a_whole_source_is_stranded_when_the_target_loses_its_namespace() {
    let tables = for_units(|facts, goal| match unit::next(facts, goal) {
        Action::BeginUndo if unit::is_committed(facts) => Action::Stop(Stop::NeitherWhole),
        action => action,
    });
    breaks(Broken::StopsNeedlessly, MOVE, &[Edit::PurgeNamespace], tables);
}

#[test]
fn a_committed_copy_stays_paused_when_the_source_loses_its_namespace() {
    let tables = for_units(|facts, goal| match facts.source {
        Reach::Seen(source) if source.record == Stage::Unrecorded => {
            misread_target(facts, goal, |target| Copies { record: Stage::Confirmed, ..target })
        }
        _ => unit::next(facts, goal),
    });
    breaks(Broken::StopsNeedlessly, MOVE, &[Edit::PurgeNamespace], tables);
}

#[test]
fn a_cluster_is_unpaused_while_its_namespace_is_being_deleted() {
    let tables = for_units(|facts, goal| {
        replace(unit::next(facts, goal), Action::Stop(Stop::SourceBeingDeleted), Action::Unpause)
    });
    breaks(Broken::RunsIncomplete, MOVE, &[Edit::DeleteNamespace], tables);
}

/// As when a quota refuses the mirror.
#[test]
fn an_error_before_the_commit_leaves_the_cluster_paused() {
    let tables = for_units(|facts, goal| match unit::next(facts, goal) {
        Action::BeginUndo if facts.progress == Progress::Begun => Action::Rest(Rest::Untouched),
        action => action,
    });
    breaks(Broken::LeavesTraces, MOVE, &[], tables);
}

#[test]
fn the_source_alone_undoes_a_commit() {
    let tables = for_units(|facts, goal| {
        replace(unit::next(facts, goal), Action::Stop(Stop::NeedsTarget), Action::BeginUndo)
    });
    breaks(Broken::RunsIncomplete, MOVE, &[], tables);
}

#[test]
fn the_target_alone_takes_the_source_for_gone() {
    let tables = for_units(|facts, goal| {
        let source = replace(facts.source, Reach::Unreachable, Reach::WrittenOff);
        unit::next(&UnitFacts { source, ..*facts }, goal)
    });
    breaks(Broken::TwoManagers, MOVE, &[], tables);
}

#[test]
fn a_stop_ignores_the_waiver_that_it_offers() {
    let tables =
        for_units(|facts, goal| unit::next(&UnitFacts { waivers: Waivers::default(), ..*facts }, goal));
    breaks(Broken::NoWayOn, MOVE, &[Edit::PurgeCluster], tables);
}

#[test]
fn a_backup_never_unpauses() {
    let tables = for_units(|facts, goal| replace(unit::next(facts, goal), Action::Unpause, Action::Copy));
    breaks(Broken::Livelock, BACKUP, &[], tables);
}

#[test]
fn a_committed_copy_loses_what_it_has_made() {
    let tables = for_units(|facts, goal| match unit::next(facts, goal) {
        Action::Stop(Stop::OnlyOnTarget) if unit::is_committed(facts) => Action::Copy,
        action => action,
    });
    breaks(Broken::DeletesLastCopy, MOVE, &[Edit::UnpauseAndScale, Edit::Pause], tables);
}

#[test]
fn a_host_is_unpaused_although_the_target_runs_it() {
    let tables = for_shared(|facts, ending| {
        let waivers = Waivers { two_managers: true, ..facts.waivers };
        shared::next(&SharedFacts { waivers, ..*facts }, ending)
    });
    breaks(Broken::SharedRunsTwice, SPARE_HOST, &[Edit::UnpauseShared], tables);
}

#[test]
fn the_source_alone_always_unpauses_a_host() {
    let tables = for_shared(|facts, ending| {
        shared::next(&SharedFacts { is_known_uncommitted: true, ..*facts }, ending)
    });
    breaks(Broken::SharedRunsTwice, SPARE_HOST, &[], tables);
}

#[test]
fn the_target_alone_always_hands_over_a_host() {
    let tables = for_shared(|facts, ending| match shared::next(facts, ending) {
        shared::Action::Stop if facts.source == Reach::Unreachable => shared::Action::HandOver,
        action => action,
    });
    breaks(Broken::SharedRunsTwice, SPARE_HOST, &[], tables);
}

#[test]
fn an_undo_deletes_a_class_that_has_come_into_use() {
    let tables = for_shared(|facts, ending| match ending {
        Ending::Back => shared::next(&SharedFacts { is_needed_on_target: false, ..*facts }, ending),
        _ => shared::next(facts, ending),
    });
    breaks(Broken::DeletesNeeded, MOVE, &[Edit::UseShared], tables);
}

#[test]
fn a_class_is_deleted_under_a_cluster_that_stays() {
    let tables = for_shared(|facts, ending| {
        shared::next(&SharedFacts { is_needed_on_source: false, ..*facts }, ending)
    });
    breaks(Broken::DeletesNeeded, TWO_CLUSTERS, &[], tables);
}

#[test]
fn a_shared_original_is_deleted_unconfirmed() {
    let tables =
        for_shared(|facts, ending| shared::next(&SharedFacts { is_confirmed: true, ..*facts }, ending));
    breaks(Broken::DeletesLastCopy, MOVE, &[Edit::DeleteShared], tables);
}

#[test]
fn the_journal_is_erased_under_a_stuck_cluster() {
    let close = |facts: &MoveFacts, goal| ending::close(&MoveFacts { units: Units::AtRest, ..*facts }, goal);
    breaks(Broken::StopsNeedlessly, MOVE, &[], Tables { close, ..REAL });
}

#[test]
fn a_stuck_run_exits_as_at_rest() {
    breaks(Broken::LeavesTraces, MOVE, &[], Tables { standing: |_, _| Standing::AtRest, ..REAL });
}

#[test]
fn a_move_skips_a_cluster_and_exits_with_0() {
    let tables = for_units(|facts, goal| {
        replace(unit::next(facts, goal), Action::Pause, Action::Rest(Rest::Undecided))
    });
    breaks(Broken::LeavesUnmoved, MOVE, &[], tables);
}

fn without(write: Write, action: Action, facts: &UnitFacts) -> Step {
    let mut step = steps::of(action, facts);
    step.writes.retain(|&other| other != write);
    step
}

#[test]
fn a_step_leaves_its_marks_on_the_members() {
    let step = |action, facts: &UnitFacts| without(Write::UnmarkMembers(Side::Target), action, facts);
    breaks(Broken::LeavesTraces, MOVE, &[], Tables { step, ..REAL });
}

#[test]
fn a_step_deletes_the_cluster_before_its_members() {
    let step = |action, facts: &UnitFacts| {
        let mut step = steps::of(action, facts);
        if action == Action::DeleteMembers {
            step.writes.insert(0, Write::DeleteClusters(Side::Source));
        }
        step
    };
    breaks(Broken::DeletesClusterFirst, MOVE, &[], Tables { step, ..REAL });
}

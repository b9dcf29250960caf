//! What each write of a real [`Step`] comes to in the model's world, and the writes around the units.

use super::evidence::Reading;
use super::names::{CLUSTER, NONE};
use super::scenario::SharedKind;
use super::state::Then;
use super::world::Side::{Source, Target};
use super::world::{A, B, Cluster, Namespace, Record, SIDES, Shared, Side};
use super::writes::Write;
use crate::model;
use crate::protocol::steps::{self, Step};
use crate::protocol::unit::Rest;
use crate::protocol::{Phase, Stage, shared};

pub type Plan = (Vec<Write>, Then);

pub fn for_unit(reading: &Reading, unit: usize, step: Step) -> Plan {
    if step.writes == [steps::Write::Copy] {
        return copy(reading, unit);
    }
    let then = match step.then {
        // Each decision of the model goes by a new reading.
        steps::Then::Decide
        | steps::Then::Read(_)
        | steps::Then::AwaitControllers
        | steps::Then::CheckFitness => Then::DecideAgain,
        steps::Then::Confirm => Then::Confirmed,
        steps::Then::Unpaused => Then::Unpaused,
        steps::Then::Undone | steps::Then::Rest(Rest::Untouched) => Then::Undone,
        steps::Then::Moved | steps::Then::Rest(_) | steps::Then::Stop(_) => Then::NextTurn,
    };
    (step.writes.into_iter().flat_map(|write| requests(reading, unit, write)).collect(), then)
}

/// One for each object that the write has anything to change on.
fn requests(reading: &Reading, unit: usize, write: steps::Write) -> Vec<Write> {
    let Reading { scenario, world, run, .. } = reading;
    let (originals, copies) = (&world.sites.source.units[unit], &world.sites.target.units[unit]);
    let own = |side| if side == model::Side::Source { Source } else { Target };
    let removable = |side| if side == Source { originals.present() } else { copies.copies() };
    let record = |side, stage| {
        let inventory = if stage == Stage::Started { NONE } else { run.best_record(unit).inventory };
        Write::Record(side, unit, Record { stage, inventory })
    };
    let if_due = |is_due: bool, write| if is_due { vec![write] } else { Vec::new() };
    match write {
        steps::Write::Record(side, stage) => vec![record(own(side), stage)],
        // Either may land first, which the search tries.
        steps::Write::RecordOnBoth(stage) => vec![record(Target, stage), record(Source, stage)],
        steps::Write::EraseRecord(side) => {
            let is_recorded = run.journals[own(side)].records[unit].stage != Stage::Unrecorded;
            if_due(is_recorded, Write::Record(own(side), unit, Record::default()))
        }
        steps::Write::NoteCommit => {
            if_due(run.journals.source.header.is_some() && !run.journals.source.had_commit, Write::NoteCommit)
        }
        steps::Write::ReplaceLostHeaders => {
            let lost = SIDES.into_iter().filter(|&side| run.journals[side].header.is_none());
            lost.map(|side| Write::NewHeader(side, reading.phase())).collect()
        }
        steps::Write::Pause | steps::Write::PauseAgain => {
            if_due(originals.cluster == Cluster::Running, Write::Pause(unit))
        }
        steps::Write::PauseExclusive => {
            let runs = scenario.shared == SharedKind::Exclusive && world.sites.source.shared.runs();
            if_due(runs && !reading.phase().has_moved(), Write::PauseShared(Source))
        }
        steps::Write::Mark(model::Side::Source) => (originals.present() - originals.marked)
            .each()
            .map(|name| Write::MarkForDeletion(unit, name))
            .collect(),
        steps::Write::CancelDeletion => {
            originals.marked.each().map(|name| Write::Unmark(Source, unit, name)).collect()
        }
        steps::Write::DeleteMembers(side) => {
            (removable(own(side)) - CLUSTER).each().map(|name| Write::Delete(own(side), unit, name)).collect()
        }
        steps::Write::DeleteClusters(side) => {
            if_due(removable(own(side)).has(CLUSTER), Write::Delete(own(side), unit, CLUSTER))
        }
        steps::Write::UnmarkMembers(model::Side::Target) => {
            (copies.marked - CLUSTER).each().map(|name| Write::Unmark(Target, unit, name)).collect()
        }
        steps::Write::Unpause(model::Side::Source) => {
            if_due(originals.has_pause_mark, Write::Unpause(Source, unit))
        }
        steps::Write::Unpause(_) => if_due(copies.marked.has(CLUSTER), Write::Unpause(Target, unit)),
        // These change nothing that the model has.
        steps::Write::Save
        | steps::Write::Mark(_)
        | steps::Write::UnmarkMembers(_)
        | steps::Write::HoldHealthChecks => Vec::new(),
        steps::Write::Copy => unreachable!("a copy pass is a step by itself"),
    }
}

/// One pass. Before its commit a move records the inventory after each; otherwise only one with nothing to copy does.
fn copy(reading: &Reading, unit: usize) -> Plan {
    let Reading { scenario, world, run, .. } = reading;
    if !scenario.has(Target) {
        return (Vec::new(), Then::Confirmed);
    }
    let (source, target) = (&world.sites.source, &world.sites.target);
    let is_restore = !scenario.has(Source);
    let held = if is_restore { scenario.objects(unit) } else { source.units[unit].present() };
    let is_deleting = run.journals.source.records[unit].stage == Stage::Deleting;

    let mut writes = Vec::new();
    let has_original = is_restore || source.shared != Shared::Absent;
    let needs = scenario.needs(unit).only_if(has_original);
    if !needs.is_empty() && target.shared == Shared::Absent {
        writes.push(Write::CopyShared);
    }
    let outdated = (held - target.units[unit].intact()) | (held & world.truth[unit].changed);
    writes.extend(outdated.each().map(|name| Write::Copy(unit, name)));
    let orphans = (target.units[unit].copies() - held).only_if(!is_deleting);
    writes.extend(orphans.each().map(|name| Write::Delete(Target, unit, name)));
    let then = if writes.is_empty() { Then::Confirmed } else { Then::DecideAgain };
    let is_undecided = !is_restore && !run.journals.source.records[unit].stage.is_committed();
    if then == Then::DecideAgain && !(is_undecided && orphans.is_empty()) {
        return (writes, then);
    }

    let inventory = held | needs | run.best_record(unit).inventory.only_if(is_deleting);
    for side in SIDES.into_iter().filter(|&side| run.sees(side)) {
        let known = run.journals[side].records[unit];
        let stage = if known.stage.is_committed() { known.stage } else { Stage::Confirmed };
        let record = Record { stage, inventory };
        if record != known {
            writes.push(Write::Record(side, unit, record));
        }
    }
    (writes, then)
}

pub fn for_shared(reading: &Reading, action: shared::Action) -> Plan {
    let sites = &reading.world.sites;
    let is_exclusive = reading.scenario.shared == SharedKind::Exclusive;
    let write = match action {
        shared::Action::Copy if is_exclusive && sites.source.shared.runs() => Write::PauseShared(Source),
        shared::Action::Copy if sites.target.shared == Shared::Absent => Write::CopyShared,
        shared::Action::Copy => return (Vec::new(), Then::Confirmed),
        shared::Action::Unpause => Write::UnpauseShared(Source),
        shared::Action::DeleteCopy => Write::DeleteShared(Target),
        shared::Action::DeleteOriginal => Write::DeleteShared(Source),
        shared::Action::HandOver => Write::UnpauseShared(Target),
        shared::Action::Stop | shared::Action::Rest => return (Vec::new(), Then::DecideAgain),
    };
    (vec![write], Then::DecideAgain)
}

/// The headers, and the shared object paused and copied ahead of the units.
pub fn opening(reading: &Reading) -> Vec<Write> {
    let Reading { scenario, world, run, .. } = reading;
    let (source, target) = (&world.sites.source, &world.sites.target);
    let lacks_header = |side| run.sees(side) && run.journals[side].header != Some(Phase::Open);
    let has_original = !scenario.has(Source) || source.shared != Shared::Absent;
    let is_active = scenario.shared != SharedKind::Inert;
    let has_own = scenario.shared == SharedKind::ActiveOnBoth;
    let steps = [
        (lacks_header(Source), Write::Header(Source, Some(Phase::Open))),
        (run.sees(Target) && target.namespace != Namespace::Active, Write::CreateNamespace),
        (lacks_header(Target), Write::Header(Target, Some(Phase::Open))),
        (is_active && source.shared.runs(), Write::PauseShared(Source)),
        (has_own && target.shared.runs(), Write::PauseShared(Target)),
        (run.sees(Target) && has_original && target.shared == Shared::Absent, Write::CopyShared),
    ];
    steps.into_iter().filter_map(|(is_due, write)| is_due.then_some(write)).collect()
}

/// A new header would claim to know that no unit was committed, so a side without one gets none.
pub fn entering(reading: &Reading, phase: Phase) -> Vec<Write> {
    let is_due = |&side: &Side| reading.run.journals[side].header.is_some_and(|known| known != phase);
    SIDES.into_iter().filter(is_due).map(|side| Write::Header(side, Some(phase))).collect()
}

/// The records go before the headers, which say what became of them.
pub fn erasing(reading: &Reading) -> Vec<Write> {
    let journals = &reading.run.journals;
    let mut writes = Vec::new();
    for side in [Target, Source] {
        let recorded =
            [A, B].into_iter().filter(|&unit| journals[side].records[unit].stage != Stage::Unrecorded);
        writes.extend(recorded.map(|unit| Write::Record(side, unit, Record::default())));
    }
    let headed = [Target, Source].into_iter().filter(|&side| journals[side].header.is_some());
    writes.extend(headed.map(|side| Write::Header(side, None)));
    writes
}

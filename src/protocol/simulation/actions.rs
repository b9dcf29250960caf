//! The writes that carry out each action, in the order in which `execute` sends them.

use super::evidence::Reading;
use super::names::{CLUSTER, NONE, Names};
use super::scenario::SharedKind;
use super::state::Then;
use super::world::Side::{Source, Target};
use super::world::{A, B, Cluster, Namespace, Record, SIDES, Shared, Side};
use super::writes::Write;
use crate::protocol::unit::{Action, Rest};
use crate::protocol::{Phase, Stage, shared};

pub type Plan = (Vec<Write>, Then);

pub fn for_unit(reading: &Reading, unit: usize, action: Action) -> Plan {
    let Reading { world, run, .. } = reading;
    let (originals, copies) = (&world.sites.source.units[unit], &world.sites.target.units[unit]);
    let home = run.home();
    let stage = |side| run.journals[side].records[unit].stage;
    let inventory = run.best_record(unit).inventory;
    let record = |side, stage| Write::Record(side, unit, Record { stage, inventory });
    let erase = |side| Write::Record(side, unit, Record::default());
    let pause = (run.sees(Source) && originals.cluster == Cluster::Running).then_some(Write::Pause(unit));
    let unmark = |side, marked: Names| marked.each().map(move |name| Write::Unmark(side, unit, name));
    let delete = |side, names: Names| names.each().map(move |name| Write::Delete(side, unit, name));

    let mut writes = Vec::new();
    let mut then = Then::DecideAgain;
    // A target that finished alone may have let an exclusive object run, so the source must not forget.
    let journal = &run.journals.source;
    let forgets_commit = matches!(action, Action::BeginUndo | Action::Erase) && stage(Source).is_committed();
    if forgets_commit && journal.header.is_some() && !journal.had_commit {
        writes.push(Write::NoteCommit);
    }
    match action {
        Action::Pause => {
            writes.push(Write::Record(home, unit, Record { stage: Stage::Started, inventory: NONE }));
            writes.extend(pause);
        }
        Action::PauseAgain => writes.extend(pause),
        Action::Copy => return copy(reading, unit),
        Action::AwaitPause => then = Then::Confirmed,
        Action::Commit => writes.push(record(home, Stage::Committed)),
        Action::Mark => {
            let unmarked = originals.present() - originals.marked;
            writes.extend(unmarked.each().map(|name| Write::MarkForDeletion(unit, name)));
        }
        Action::Mirror => {
            // A commit that only the objects tell of may come after an undo has let an exclusive object run.
            let is_exclusive = reading.scenario.shared == SharedKind::Exclusive;
            if is_exclusive && stage(Source) == Stage::Unrecorded && world.sites.source.shared.runs() {
                writes.push(Write::PauseShared(Source));
            }
            writes.extend([record(Target, Stage::Committed), record(Source, Stage::Deleting)]);
        }
        Action::DeleteMembers => writes.extend(delete(Source, originals.members)),
        Action::DeleteClusters => writes.extend(delete(Source, originals.present() & CLUSTER)),
        Action::Resume => {
            writes.extend(unmark(Target, copies.marked - CLUSTER));
            writes.extend(copies.marked.has(CLUSTER).then_some(Write::Unpause(Target, unit)));
            then = Then::NextTurn;
        }
        Action::BeginUndo => {
            writes.extend((home == Source && stage(Target).is_committed()).then(|| erase(Target)));
            writes.push(record(home, Stage::Undoing));
        }
        Action::Unpause => {
            writes.extend(unmark(Source, originals.marked));
            writes.extend(originals.has_pause_mark.then_some(Write::Unpause(Source, unit)));
            then = Then::Unpaused;
        }
        Action::RemoveCopies => {
            writes.extend(delete(Target, copies.copies() - CLUSTER));
            writes.extend(delete(Target, copies.copies() & CLUSTER));
        }
        Action::Erase => {
            writes.extend(
                [Target, Source].into_iter().filter(|&side| stage(side) != Stage::Unrecorded).map(erase),
            );
            then = Then::Undone;
        }
        Action::Rest(Rest::Untouched) => then = Then::Undone,
        Action::Rest(_) | Action::Stop(_) => then = Then::NextTurn,
    }
    (writes, then)
}

/// One pass. Only a pass that has nothing to copy writes the inventory.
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
    if !writes.is_empty() {
        return (writes, Then::DecideAgain);
    }

    let inventory = held | needs | run.best_record(unit).inventory.only_if(is_deleting);
    for side in [Target, Source].into_iter().filter(|&side| run.sees(side)) {
        let known = run.journals[side].records[unit];
        let stage = if known.stage.is_committed() { known.stage } else { Stage::Confirmed };
        let record = Record { stage, inventory };
        writes.extend((record != known).then_some(Write::Record(side, unit, record)));
    }
    (writes, Then::Confirmed)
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

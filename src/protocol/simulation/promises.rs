//! What no step of ours may do, judged by the world as it is and not by what the run knows.

use super::events::Event;
use super::evidence::Reading;
use super::names::{CLUSTER, MADE_ON_SOURCE, MADE_ON_TARGET, NONE, Names, SHARED};
use super::scenario::{Scenario, SharedKind};
use super::state::{Exit, State};
use super::world::Side::{Source, Target};
use super::world::{Cluster, Namespace, SIDES, Shared, Side, World};
use super::writes::Write;
use crate::protocol::unit::Action;
use crate::protocol::{Purpose, shared};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Broken {
    // One manager.
    TwoManagers,
    RunsIncomplete,
    SharedRunsTwice,
    // Nothing lost.
    DeletesRunning,
    DeletesLastCopy,
    DeletesUnconfirmed,
    DeletesClusterFirst,
    DeletesNeeded,
    // Nothing left in silence.
    LeavesTraces,
    LeavesUnmoved,
    // Any stop is safe.
    StopsNeedlessly,
    Livelock,
    NoWayOn,
}

pub fn check_write(reading: &Reading, write: Write) -> Option<Broken> {
    // No request can be made to depend on another object, so no tool can see an edit that comes
    // between its reading and its write. The history without the edit checks the same write.
    if reading.run.is_overtaken {
        return None;
    }
    match write {
        Write::Unpause(side, unit) => unpause(reading, side, unit),
        Write::Delete(side, unit, name) => delete(reading, side, unit, name),
        Write::UnpauseShared(side) => unpause_shared(reading, side),
        Write::DeleteShared(side) => delete_shared(reading, side),
        _ => None,
    }
}

pub fn check_decision(scenario: &Scenario, state: &State, decision: Event) -> Option<Broken> {
    let (world, run) = (&state.world, state.run.as_ref()?);
    let sees_all = || SIDES.into_iter().all(|side| run.sees(side) || !scenario.has(side));
    let is_needless = match decision {
        Event::Decide(unit, Action::Stop(_)) => state.is_undisturbed || has_one_whole_side(world, unit),
        // A target that finished alone may run an exclusive object that a Cluster on the source needs.
        Event::DecideShared(shared::Action::Stop) => {
            state.is_undisturbed && !scenario.is_shared_needed(&world.sites.source)
        }
        Event::Exit(Exit::Arrived | Exit::AtRest)
            if SIDES.into_iter().any(|side| run.sees(side) && world.sites[side].has_traces()) =>
        {
            return Some(Broken::LeavesTraces);
        }
        Event::Exit(Exit::Arrived) if (0..scenario.clusters).any(|unit| is_left_behind(state, unit)) => {
            return Some(Broken::LeavesUnmoved);
        }
        _ => false,
    };
    (is_needless && sees_all()).then_some(Broken::StopsNeedlessly)
}

/// Once the target runs a Cluster, its users may do as they like with it.
fn is_left_behind(state: &State, unit: usize) -> bool {
    let sites = &state.world.sites;
    sites.source.units[unit].intact().has(CLUSTER)
        || (state.is_undisturbed && sites.target.units[unit].cluster != Cluster::Running)
}

/// Whether one namespace is deleted, and the other side can show that the unit is its to run.
fn has_one_whole_side(world: &World, unit: usize) -> bool {
    SIDES.into_iter().any(|side| {
        let record = world.sites[side].journal.records[unit];
        world.sites[side.other()].namespace != Namespace::Active
            && record.inventory != NONE
            && intact(world, side, unit).has(record.inventory)
            && (side == Source || record.stage.is_committed())
    })
}

fn intact(world: &World, side: Side, unit: usize) -> Names {
    world.sites[side].units[unit].intact() | SHARED.only_if(world.sites[side].shared != Shared::Absent)
}

fn unpause(reading: &Reading, side: Side, unit: usize) -> Option<Broken> {
    let Reading { world, waivers, scenario, .. } = reading;
    let (here, there) = (&world.sites[side].units[unit], &world.sites[side.other()].units[unit]);
    // A backup only puts back what it found, and there is no other side.
    if here.cluster == Cluster::Running || scenario.purpose == Purpose::Backup {
        return None;
    }
    // A one-sided abort cannot see what someone has unpaused or added on the other side. An
    // unpause of ours takes our marks off, so a Cluster that runs with them was unpaused by hand.
    let is_unseen = !reading.run.sees(side.other());
    if there.cluster == Cluster::Running && !waivers.two_managers && !(is_unseen && there.has_marks()) {
        return Some(Broken::TwoManagers);
    }
    let added_there = if side == Source { MADE_ON_TARGET } else { MADE_ON_SOURCE };
    // Nothing tells of an object that was made and destroyed before any inventory could name it.
    let traceless =
        (MADE_ON_SOURCE | MADE_ON_TARGET) - there.members - reading.run.best_record(unit).inventory;
    let unknowable = added_there.only_if(is_unseen) | traceless;
    let lacking = world.truth[unit].wanted - intact(world, side, unit) - unknowable;
    let is_going = here.cluster == Cluster::Terminating || world.sites[side].namespace != Namespace::Active;
    let is_waived = waivers.whole_copy || if is_going { waivers.being_deleted } else { waivers.last_copy };
    (!lacking.is_empty() && !is_waived).then_some(Broken::RunsIncomplete)
}

fn delete(reading: &Reading, side: Side, unit: usize, name: Names) -> Option<Broken> {
    let Reading { world, run, waivers, scenario } = reading;
    let (here, there) = (&world.sites[side].units[unit], &world.sites[side.other()].units[unit]);
    let truth = &world.truth[unit];
    let kept = if scenario.has(Source) { there.intact() } else { scenario.objects(unit) };
    // A target that runs the Cluster is the truth. What it once had and now lacks, such as a
    // Machine that it has replaced, it has deleted itself, and nothing may be copied over it.
    let has_taken_over = side == Source && there.cluster == Cluster::Running;
    let is_given_up = has_taken_over && run.best_record(unit).inventory.has(name);
    let is_waived = waivers.last_copy || (side == Source && (waivers.whole_copy || waivers.namesake));
    let is_outdated = truth.changed.has(name) && !has_taken_over && !is_waived;
    if !here.intact().has(name) {
        None
    } else if here.cluster == Cluster::Running {
        Some(Broken::DeletesRunning)
    } else if truth.wanted.has(name) && !kept.has(name) && !is_given_up && !is_waived {
        Some(Broken::DeletesLastCopy)
    } else if side == Source && (!truth.is_still || is_outdated) {
        Some(Broken::DeletesUnconfirmed)
    } else if side == Source && name == CLUSTER && !here.members.is_empty() {
        Some(Broken::DeletesClusterFirst)
    } else {
        None
    }
}

fn unpause_shared(reading: &Reading, side: Side) -> Option<Broken> {
    let Reading { world, run, waivers, scenario } = reading;
    let (here, there) = (world.sites[side].shared, world.sites[side.other()].shared);
    let is_second = scenario.shared == SharedKind::Exclusive && !here.runs() && there.runs();
    // A one-sided abort cannot see that someone has unpaused it on the other side.
    let is_unknowable = !run.sees(side.other()) && there != Shared::Running;
    (is_second && !is_unknowable && !waivers.two_managers).then_some(Broken::SharedRunsTwice)
}

fn delete_shared(reading: &Reading, side: Side) -> Option<Broken> {
    let Reading { world, scenario, .. } = reading;
    let (here, there) = (&world.sites[side], &world.sites[side.other()]);
    if side == Target && here.shared != Shared::Copy {
        Some(Broken::DeletesRunning)
    } else if scenario.has(Source) && there.shared == Shared::Absent {
        Some(Broken::DeletesLastCopy)
    } else {
        scenario.is_shared_needed(here).then_some(Broken::DeletesNeeded)
    }
}

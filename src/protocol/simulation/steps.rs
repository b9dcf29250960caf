//! All that can happen next in a state.

use super::driver::{self, Driver};
use super::edits::Edit;
use super::events::Event;
use super::fingerprint;
use super::promises::{self, Broken};
use super::remedies;
use super::scenario::Second;
use super::state::{Command, Model, Run, State, Task};
use super::world::{B, Namespace, Record, SIDES, Side};
use super::writes::Write;
use crate::protocol::{Purpose, Stage, Waivers};

pub type Steps = Vec<(Event, State)>;

/// More decisions in a row than any table needs to come to a write.
const MOST_DECISIONS: usize = 10;

/// Lets the run decide, from one reading, until it has a write to send or turns to another task.
pub fn decide(model: &Model, state: &mut State) -> Vec<Event> {
    let mut driver = Driver::new(model, state);
    let (task, mut decisions) = (driver.run.task, Vec::new());
    while driver.run.pending.is_empty() && driver.run.task == task && decisions.len() < MOST_DECISIONS {
        decisions.push(driver.decide());
        if matches!(task, Task::Exit(_)) {
            break;
        }
    }
    decisions
}

/// The steps that cost no edit. Fails with the run's own next step if that breaks a promise.
pub fn free(model: &Model, state: &State, steps: &mut Steps) -> Result<(), (Event, Broken)> {
    if state.run.is_none() {
        // What follows the end of a disturbed move is a move of other objects.
        if state.is_undisturbed || !state.is_end() {
            let start = |command| (Event::Start(command), driver::start(model, state, command));
            steps.extend(commands(model, state).into_iter().map(start));
        }
        return Ok(());
    }
    let mut decided = state.clone();
    let decision = decide(model, &mut decided).pop();
    let has_write = decided.run.as_ref().is_some_and(|run| !run.pending.is_empty());
    if is_exposed(model, &decided) {
        mishaps(model, if has_write { &decided } else { state }, steps);
    }

    let mut driver = Driver::new(model, &mut decided);
    let (event, broken) = match decision {
        Some(decision) if !has_write => {
            let advised = remedies::offered(decision).into_iter();
            for remedy in advised.filter(|remedy| remedy.side().is_none_or(|side| driver.run.sees(side))) {
                let mut next = state.without_run();
                remedy.apply(&mut next);
                steps.push((Event::Remedy(remedy), next));
            }
            (decision, promises::check_decision(&model.scenario, state, decision))
        }
        Some(_) | None => {
            let broken = promises::check_write(&driver.reading(), driver.run.pending[0]);
            (driver.send(), broken)
        }
    };
    if let Some(broken) = broken {
        return Err((event, broken));
    }
    if matches!(event, Event::Exit(_)) {
        decided.run = None;
    }
    steps.push((event, decided));
    Ok(())
}

fn commands(model: &Model, state: &State) -> Vec<Command> {
    let namespace = |side| state.world.sites[side].namespace;
    let mut commands = match model.scenario.purpose {
        Purpose::Backup => return vec![Command::Finish, Command::Abort],
        Purpose::Restore => return vec![Command::Finish, Command::Hold, Command::Abort],
        Purpose::Drill => return vec![Command::Hold, Command::Abort],
        Purpose::Move if SIDES.into_iter().any(|side| namespace(side) == Namespace::Destroyed) => Vec::new(),
        Purpose::Move => vec![Command::Finish, Command::Abort],
    };
    for side in SIDES.into_iter().filter(|&side| namespace(side) != Namespace::Destroyed) {
        commands.push(Command::AbortAlone(side));
        if matches!(namespace(side.other()), Namespace::Gone | Namespace::Destroyed) {
            commands.push(Command::AbortSurvivor(side));
        }
    }
    commands
}

/// Whether faults and edits can strike before the next write. A waiver gives up a promise, so after
/// one they would only add states in which it is excused.
fn is_exposed(model: &Model, decided: &State) -> bool {
    let is_sheltered = |run: &Run| {
        let is_starting =
            matches!(run.pending[..], [Write::Record(_, _, Record { stage: Stage::Started, .. }), ..]);
        matches!(run.task, Task::Unit(B)) && !is_starting
    };
    decided.waivers == Waivers::default()
        && (model.scenario.second == Second::AtEveryWrite || !decided.run.as_ref().is_some_and(is_sheltered))
}

/// A history may have any number of these.
fn mishaps(model: &Model, state: &State, steps: &mut Steps) {
    steps.push((Event::Kill, state.without_run()));
    // At any other time an error ends the run, as a kill does.
    let Some(run) = state.run.as_ref().filter(|run| matches!(run.task, Task::Open | Task::Unit(_))) else {
        return;
    };
    let mut strike = |event, effect: &dyn Fn(&mut Driver)| {
        let mut next = state.clone();
        effect(&mut Driver::new(model, &mut next));
        steps.push((event, next));
    };
    strike(Event::Error, &|driver| driver.fail());
    // Within an action, a lost reply leaves what an error at the next write does.
    if let [write] = run.pending[..] {
        strike(Event::LostReply(write), &|driver| driver.lose_reply());
    }
    if let [
        Write::Record(Side::Target, ..),
        Write::Record(Side::Source, _, Record { stage: Stage::Deleting, .. }),
    ] = run.pending[..]
    {
        strike(Event::SourceFirst, &|driver| driver.run.pending.reverse());
    }
    if driver::is_committing(run) {
        strike(Event::CommitDenied, &|driver| driver.fail_commit());
    }
    if run.sees(Side::Source) && run.sees(Side::Target) {
        for side in SIDES {
            strike(Event::Outage(side), &|driver| driver.lose_side(side));
        }
    }
}

/// The steps that cost an edit. One before a move, or after its end, makes for another scenario.
pub fn edits(model: &Model, state: &State, steps: &mut Steps) {
    let sites = &state.world.sites;
    if !(sites.source.has_traces() || sites.target.has_traces()) {
        return;
    }
    let is_between_actions = state.run.as_ref().is_none_or(|run| run.pending.is_empty());
    let mut decided = state.clone();
    if state.run.is_some() {
        decide(model, &mut decided);
    }
    if !is_exposed(model, &decided) {
        return;
    }
    let written = sent(model, decided.clone());
    for side in SIDES.into_iter().filter(|&side| model.scenario.has(side)) {
        for edit in
            model.scenario.edits.iter().copied().filter(|edit| edit.is_possible(&model.scenario, state, side))
        {
            if is_between_actions {
                steps.push((Event::Edit(side, edit), edited(state, side, edit)));
            }
            // Most edits have the same effect just after the write, and are left for then.
            let Some(written) = &written else { continue };
            let late = edited(&decided, side, edit);
            let can_wait = edit.is_possible(&model.scenario, written, side)
                && sent(model, late.clone())
                    .is_some_and(|first| is_same(&first, &edited(written, side, edit)));
            if !can_wait {
                steps.push((Event::LateEdit(side, edit), late));
            }
        }
    }
}

fn edited(state: &State, side: Side, edit: Edit) -> State {
    let mut next = state.clone();
    edit.apply(&mut next, side);
    next
}

/// The state after the first pending write, if there is one.
fn sent(model: &Model, mut state: State) -> Option<State> {
    state.run.as_ref().filter(|run| !run.pending.is_empty())?;
    Driver::new(model, &mut state).send();
    Some(state)
}

fn is_same(one: &State, other: &State) -> bool {
    fingerprint::of(one) == fingerprint::of(other)
}

//! One point of the search: the world, and the run that is at work on it.

use super::names::NONE;
use super::scenario::Scenario;
use super::world::{Both, Journal, Record, Side, World};
use super::writes::Write;
use crate::protocol::ending::{self, Ending, MoveFacts, Standing, Units};
use crate::protocol::shared::{self, SharedFacts};
use crate::protocol::steps::{self, Step};
use crate::protocol::unit::{self, Action};
use crate::protocol::{Goal, Progress, UnitFacts, Waivers};

/// The functions under test. A mutant replaces one of them.
#[derive(Clone, Copy)]
pub struct Tables {
    pub next: fn(&UnitFacts, Goal) -> Action,
    pub step: fn(Action, &UnitFacts) -> Step,
    pub is_committed: fn(&UnitFacts) -> bool,
    pub close: fn(&MoveFacts, Goal) -> Ending,
    pub standing: fn(Ending, Units) -> Standing,
    pub shared: fn(&SharedFacts, Ending) -> shared::Action,
}

pub const REAL: Tables = Tables {
    next: unit::next,
    step: steps::of,
    is_committed: unit::is_committed,
    close: ending::close,
    standing: ending::standing,
    shared: shared::next,
};

#[derive(Clone, Copy)]
pub struct Model {
    pub scenario: Scenario,
    pub tables: Tables,
}

#[derive(Clone)]
pub struct State {
    pub world: World,
    pub run: Option<Run>,
    /// The operator passes a flag to every run, once a stop has offered it.
    pub waivers: Waivers,
    /// No one has edited anything, or had to follow a stop's advice.
    pub is_undisturbed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    /// `move`, `backup` or `restore`.
    Finish,
    Hold,
    Abort,
    AbortAlone(Side),
    /// The same, with the operator's true word that the other side is gone for good.
    AbortSurvivor(Side),
}

/// How a run stands to one side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Answers,
    Unreachable,
    WrittenOff,
    NoSuchSide,
}

/// What a run turns to once its pending writes are done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Preflight,
    Open,
    Unit(usize),
    Close,
    Shared(Ending, Exit),
    Exit(Exit),
}

/// What a run's exit code tells a script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    /// Exit 0 of a move or a restore: every Cluster has arrived.
    Arrived,
    AtRest,
    Unfinished,
}

/// What follows once the last write of an action has succeeded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Then {
    DecideAgain,
    Confirmed,
    Unpaused,
    NextTurn,
    Undone,
}

/// All that a kill takes away.
#[derive(Clone)]
pub struct Run {
    pub goal: Goal,
    pub links: Both<Link>,
    /// As this run last read or wrote them.
    pub journals: Both<Journal>,
    pub task: Task,
    /// The units that have yet to have their turn.
    pub waiting: [bool; 2],
    /// The units that [`Goal::Recover`] could not settle, and that [`Goal::Finish`] leaves out.
    pub is_stuck: [bool; 2],
    pub outcome: Units,
    /// Of the unit, or the shared object, whose turn it is.
    pub progress: Progress,
    /// An error has turned the goal of this unit into an abort.
    pub has_failed: bool,
    /// What is left of the current action.
    pub pending: Vec<Write>,
    pub then: Then,
    /// Someone has edited the world since the last reading.
    pub is_overtaken: bool,
}

impl Run {
    pub fn sees(&self, side: Side) -> bool {
        self.links[side] == Link::Answers
    }

    /// The source's record if it has an inventory, and else the target's.
    pub fn best_record(&self, unit: usize) -> Record {
        let own = self.journals.source.records[unit];
        if own.inventory == NONE { self.journals.target.records[unit] } else { own }
    }

    pub fn read_journals(&mut self, world: &World) {
        let read = |side| if self.sees(side) { world.sites[side].journal } else { Journal::default() };
        self.journals = Both { source: read(Side::Source), target: read(Side::Target) };
    }

    /// The side whose record decides.
    pub fn home(&self) -> Side {
        if self.sees(Side::Source) { Side::Source } else { Side::Target }
    }
}

impl State {
    pub fn new(scenario: &Scenario) -> Self {
        Self { world: scenario.world(), run: None, waivers: Waivers::default(), is_undisturbed: true }
    }

    /// No run is at work, and nothing of ours is left.
    pub fn is_end(&self) -> bool {
        self.run.is_none() && !self.world.sites.source.has_traces() && !self.world.sites.target.has_traces()
    }

    pub fn without_run(&self) -> Self {
        Self { run: None, ..*self }
    }
}

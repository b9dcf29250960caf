//! How a command goes from one decision to the next. The real driver must do the same.

use super::actions::{self, Plan};
use super::events::Event;
use super::evidence::Reading;
use super::names::CLUSTER;
use super::scenario::SharedKind;
use super::state::{Command, Exit, Link, Model, Run, State, Task, Then};
use super::world::Side::{Source, Target};
use super::world::{A, B, Both, Cluster, Journal, Namespace, SIDES, Shared, Side, World};
use super::writes::Write;
use crate::protocol::ending::{Ending, Standing, Units};
use crate::protocol::unit::Action;
use crate::protocol::{Goal, Phase, Progress, Purpose, Waivers, shared};

/// A run together with what it works on.
pub struct Driver<'a> {
    model: &'a Model,
    world: &'a mut World,
    pub run: &'a mut Run,
    waivers: Waivers,
}

pub fn start(model: &Model, state: &State, command: Command) -> State {
    let link = |side: Side| match command {
        _ if !model.scenario.has(side) => Link::NoSuchSide,
        Command::AbortAlone(named) if named != side => Link::Unreachable,
        Command::AbortSurvivor(named) if named != side => Link::WrittenOff,
        _ => Link::Answers,
    };
    let mut state = state.clone();
    state.run = Some(Run {
        goal: Goal::Abort,
        links: Both { source: link(Source), target: link(Target) },
        journals: Both::default(),
        task: Task::Preflight,
        waiting: [false; 2],
        is_stuck: [false; 2],
        outcome: Units::AtRest,
        progress: Progress::Nothing,
        has_failed: false,
        pending: Vec::new(),
        then: Then::DecideAgain,
        is_overtaken: false,
    });
    Driver::new(model, &mut state).begin(command);
    state
}

/// Whether the next write records a commit.
pub fn is_committing(run: &Run) -> bool {
    let [Write::Record(side, _, record), ..] = run.pending[..] else { return false };
    side == run.home() && record.stage.is_committed()
}

impl<'a> Driver<'a> {
    pub fn new(model: &'a Model, state: &'a mut State) -> Self {
        let run = state.run.as_mut().expect("a run is at work");
        Self { model, world: &mut state.world, run, waivers: state.waivers }
    }

    pub fn reading(&self) -> Reading<'_> {
        Reading { scenario: &self.model.scenario, world: self.world, run: self.run, waivers: self.waivers }
    }

    fn begin(&mut self, command: Command) {
        self.run.read_journals(self.world);
        let sites = &self.world.sites;
        let has_work = sites.source.units.iter().any(|objects| objects.cluster != Cluster::Absent);
        let is_resumable = sites.source.journal.header == Some(Phase::Open)
            && sites.target.namespace == Namespace::Active
            && self.model.scenario.purpose == Purpose::Move;
        self.run.goal = match command {
            Command::Hold => Goal::Hold,
            Command::Finish if !self.model.scenario.has(Source) => Goal::Finish,
            Command::Finish if has_work && !self.has_traces() => Goal::Finish,
            Command::Finish if is_resumable => Goal::Recover,
            // Such a move goes on once the abort has erased the journals, as a second command would.
            Command::Finish | Command::Abort | Command::AbortAlone(_) | Command::AbortSurvivor(_) => {
                Goal::Abort
            }
        };
        if matches!(self.run.goal, Goal::Recover | Goal::Abort) {
            self.run.waiting = [self.reading().has_trace_of(A), self.reading().has_trace_of(B)];
            self.next_turn();
        }
    }

    fn has_traces(&self) -> bool {
        self.world.sites.source.has_traces() || !self.world.sites.target.journal.is_empty()
    }

    /// Reads the clusters, and takes one decision. No write may be pending.
    pub fn decide(&mut self) -> Event {
        if std::mem::take(&mut self.run.is_overtaken) {
            self.notice_edit();
        }
        match self.run.task {
            Task::Preflight | Task::Open => self.open(),
            Task::Unit(unit) => self.decide_unit(unit),
            Task::Close => self.close(),
            Task::Shared(ending, exit) => self.decide_shared(ending, exit),
            Task::Exit(exit) => Event::Exit(exit),
        }
    }

    /// Sends the first pending write.
    pub fn send(&mut self) -> Event {
        let write = self.run.pending[0];
        if write.apply(self.world, self.run).is_err() {
            self.fail();
            return Event::Refused(write);
        }
        self.run.pending.remove(0);
        self.go_on_if_done();
        Event::Write(write)
    }

    /// The first pending write takes effect, and the run does not hear of it.
    pub fn lose_reply(&mut self) {
        let write = self.run.pending[0];
        let _ = write.apply(self.world, self.run);
        self.fail();
    }

    /// From here on the run can only do what a one-sided abort does.
    pub fn lose_side(&mut self, side: Side) {
        let worst = self.worst_outcome();
        self.run.links[side] = Link::Unreachable;
        self.give_up_action(worst);
        if self.run.task == Task::Preflight {
            self.run.task = Task::Close;
        }
        self.run.goal = Goal::Abort;
        self.run.is_stuck = [false; 2];
    }

    /// A request has failed, and may have had an effect.
    pub fn fail(&mut self) {
        self.give_up_action(self.worst_outcome());
    }

    /// The commit is known to have had no effect.
    pub fn fail_commit(&mut self) {
        self.give_up_action(Units::StuckBeforeCommit);
    }

    /// A unit that was seen as committed, or whose commit is under way, is not undone for an error.
    fn worst_outcome(&self) -> Units {
        match self.run.task {
            Task::Unit(unit) if !is_committing(self.run) => self.outcome_if_stuck(unit),
            _ => Units::StuckAfterCommit,
        }
    }

    fn give_up_action(&mut self, outcome: Units) {
        self.run.pending.clear();
        self.run.then = Then::DecideAgain;
        self.run.read_journals(self.world);
        let can_undo = !self.run.has_failed && matches!(self.run.goal, Goal::Finish | Goal::Hold);
        match self.run.task {
            Task::Unit(_) if can_undo && outcome == Units::StuckBeforeCommit => self.run.has_failed = true,
            Task::Unit(unit) => self.leave_stuck(unit, outcome),
            Task::Open => {
                self.run.goal = Goal::Abort;
                self.run.outcome = self.run.outcome.max(Units::SomeFailed);
                self.run.waiting = [self.reading().has_trace_of(A), self.reading().has_trace_of(B)];
                self.next_turn();
            }
            Task::Preflight | Task::Close | Task::Shared(..) | Task::Exit(_) => {
                self.run.task = Task::Exit(Exit::Unfinished);
            }
        }
    }

    /// A changed reading is not the one that was confirmed, and a deleted namespace takes its journal.
    fn notice_edit(&mut self) {
        if self.run.progress == Progress::Confirmed {
            self.run.progress = Progress::Begun;
        }
        for side in SIDES {
            if self.world.sites[side].namespace != Namespace::Active {
                self.run.journals[side] = Journal::default();
            }
        }
    }

    fn open(&mut self) -> Event {
        let (scenario, source) = (&self.model.scenario, &self.world.sites.source);
        let chosen = [A, B].map(|unit| match source.units[unit].cluster {
            _ if !scenario.has(Source) => unit < scenario.clusters,
            Cluster::Running | Cluster::Paused => !self.run.is_stuck[unit],
            Cluster::Absent | Cluster::Terminating | Cluster::Namesake => false,
        });
        // A new header says that no unit was ever committed, which only a clean start can know.
        let has_lost_header =
            self.run.sees(Source) && self.run.journals.source.header.is_none() && self.has_traces();
        if has_lost_header || self.has_conflict(chosen) {
            self.run.task = Task::Exit(Exit::Unfinished);
            return Event::PreflightRefuses;
        }
        let writes = if chosen == [false; 2] { Vec::new() } else { actions::opening(&self.reading()) };
        // A unit that was left undecided needs its turn even if its Cluster has gone since.
        let is_due =
            |unit: usize| chosen[unit] || (self.reading().has_trace_of(unit) && !self.run.is_stuck[unit]);
        let waiting = [is_due(A), is_due(B)];
        self.run.task = Task::Open;
        self.run.waiting = waiting;
        self.run.is_stuck = [false; 2];
        self.carry_out((writes, Then::NextTurn));
        Event::PreflightPasses
    }

    /// Whether the target has a Cluster or an exclusive object that is not known to be ours.
    fn has_conflict(&self, chosen: [bool; 2]) -> bool {
        let (scenario, Both { source, target }) = (&self.model.scenario, &self.world.sites);
        let has_namesake = |unit: usize| {
            let copies = &target.units[unit];
            let is_restored = !scenario.has(Source) && target.journal.records[unit].stage.is_committed();
            chosen[unit] && copies.cluster != Cluster::Absent && !copies.marked.has(CLUSTER) && !is_restored
        };
        let is_shared_taken = scenario.shared == SharedKind::Exclusive
            && source.shared != Shared::Absent
            && matches!(target.shared, Shared::Running | Shared::UnpausedByHand)
            && !self.reading().whole_move().has_commit;
        has_namesake(A) || has_namesake(B) || is_shared_taken
    }

    fn decide_unit(&mut self, unit: usize) -> Event {
        let goal = if self.run.has_failed { Goal::Abort } else { self.run.goal };
        let facts = self.reading().unit(unit);
        let action = (self.model.tables.next)(&facts, goal);
        let is_running = self.world.sites.source.units[unit].cluster == Cluster::Running;
        match action {
            Action::Stop(_) => self.leave_stuck(unit, self.outcome_if_stuck(unit)),
            // The controllers of a Cluster that runs never acknowledge a pause.
            Action::Copy | Action::AwaitPause if is_running => self.fail(),
            _ => {
                self.world.truth[unit].is_still |= matches!(action, Action::Copy | Action::AwaitPause);
                if matches!(action, Action::Pause | Action::PauseAgain) {
                    self.run.progress = Progress::Begun;
                }
                self.carry_out(actions::for_unit(
                    &self.reading(),
                    unit,
                    (self.model.tables.step)(action, &facts),
                ));
            }
        }
        Event::Decide(unit, action)
    }

    fn close(&mut self) -> Event {
        let ending = (self.model.tables.close)(&self.reading().whole_move(), self.run.goal);
        self.run.pending = match ending {
            Ending::Forward => actions::entering(&self.reading(), Phase::Finishing),
            Ending::Back => actions::entering(&self.reading(), Phase::Undoing),
            Ending::ForwardSoFar | Ending::BackSoFar | Ending::Wait => Vec::new(),
        };
        let has_all = self.run.goal == Goal::Finish && self.run.outcome == Units::AtRest;
        let exit = match (self.model.tables.standing)(ending, self.run.outcome) {
            Standing::AtRest if has_all && self.model.scenario.has(Target) => Exit::Arrived,
            Standing::AtRest => Exit::AtRest,
            Standing::Held | Standing::Unfinished => Exit::Unfinished,
        };
        // Nothing reads the goal or the outcome again, so runs that differ only in those become one.
        self.run.task = Task::Shared(ending, exit);
        self.run.goal = Goal::Abort;
        self.run.outcome = Units::AtRest;
        Event::Close(ending)
    }

    fn decide_shared(&mut self, ending: Ending, exit: Exit) -> Event {
        let action = (self.model.tables.shared)(&self.reading().shared(), ending);
        match action {
            shared::Action::Stop => self.run.task = Task::Exit(Exit::Unfinished),
            shared::Action::Rest => {
                self.run.task = Task::Exit(exit);
                self.run.progress = Progress::Nothing;
                if ending.erases_journal() {
                    self.run.pending = actions::erasing(&self.reading());
                }
            }
            _ => self.carry_out(actions::for_shared(&self.reading(), action)),
        }
        Event::DecideShared(action)
    }

    fn carry_out(&mut self, plan: Plan) {
        (self.run.pending, self.run.then) = plan;
        self.go_on_if_done();
    }

    fn go_on_if_done(&mut self) {
        if !self.run.pending.is_empty() {
            return;
        }
        match std::mem::replace(&mut self.run.then, Then::DecideAgain) {
            Then::DecideAgain => {}
            Then::Confirmed => self.run.progress = Progress::Confirmed,
            Then::Unpaused => self.run.progress = Progress::Unpaused,
            Then::NextTurn => self.next_turn(),
            Then::Undone => {
                let is_backed_up = self.model.scenario.purpose == Purpose::Backup && !self.run.has_failed;
                if matches!(self.run.goal, Goal::Finish | Goal::Hold) && !is_backed_up {
                    self.run.outcome = self.run.outcome.max(Units::SomeFailed);
                }
                self.next_turn();
            }
        }
    }

    fn outcome_if_stuck(&self, unit: usize) -> Units {
        let is_committed = (self.model.tables.is_committed)(&self.reading().unit(unit));
        if is_committed { Units::StuckAfterCommit } else { Units::StuckBeforeCommit }
    }

    fn leave_stuck(&mut self, unit: usize, outcome: Units) {
        self.run.outcome = self.run.outcome.max(outcome);
        self.run.is_stuck[unit] = self.run.goal == Goal::Recover;
        self.next_turn();
    }

    fn next_turn(&mut self) {
        let run = &mut *self.run;
        run.progress = Progress::Nothing;
        run.has_failed = false;
        match run.waiting {
            [true, _] => {
                run.task = Task::Unit(A);
                run.waiting[0] = false;
            }
            [false, true] => {
                run.task = Task::Unit(B);
                run.waiting[1] = false;
            }
            [false, false] if run.goal == Goal::Recover => run.task = Task::Preflight,
            [false, false] => run.task = Task::Close,
        }
        if run.task == Task::Preflight {
            run.goal = Goal::Finish;
        }
    }
}

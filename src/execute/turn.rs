//! One unit's turn, in every command: read the facts, ask the decision table, send the writes of its step, and ask again.

use anyhow::{Error, Result, anyhow};
use tokio::sync::{RwLock, RwLockReadGuard};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::context::Context;
use super::job::{Job, Look};
use super::writes::{self, Reply, copy, records, release, restore, undo};
use super::{DECISIONS, evidence, outlook, reading, renewal};
use crate::api::is_refusal;
use crate::check::{Finding, Severity};
use crate::model::content::some_of;
use crate::model::{Object, Side, capi};
use crate::protocol::ending::Units;
use crate::protocol::steps::{Need, Then, Write};
use crate::protocol::unit::{self, Action, Rest};
use crate::protocol::{Goal, Progress, Purpose, Stage, State, UnitFacts, Waivers};
use crate::report::{Step, UnitEvent};

/// Where a turn has left its unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It runs on the target.
    Moved,
    /// It runs on the source, as was asked.
    OnSource,
    /// Gone from the source, which is the only side that is seen.
    Released,
    Held,
    /// Paused on the source, for this run to take up.
    Undecided,
    /// It is where it was, or restored and still paused, though it was to run on the target.
    Failed,
    StuckBeforeCommit,
    StuckAfterCommit,
}

impl Fate {
    pub fn outcome(self) -> Units {
        match self {
            Self::Moved | Self::OnSource | Self::Released | Self::Held => Units::AtRest,
            Self::Failed => Units::SomeFailed,
            Self::Undecided | Self::StuckBeforeCommit => Units::StuckBeforeCommit,
            Self::StuckAfterCommit => Units::StuckAfterCommit,
        }
    }

    pub fn is_stuck(self) -> bool {
        self.outcome() >= Units::StuckBeforeCommit
    }

    /// Whether the same run may give the unit another turn.
    pub fn is_open(self) -> bool {
        matches!(self, Self::OnSource | Self::Undecided)
    }
}

pub struct Turn<'t, 'a> {
    cx: &'t Context<'a>,
    finishing: &'t RwLock<()>,
    first_in_line: Option<RwLockReadGuard<'t, ()>>,
    job: Job,
    goal: Goal,
    /// It was to move, and is being undone.
    has_failed: bool,
    has_started_over: bool,
    /// A commit was sent, and may yet land.
    may_be_committed: bool,
    announced: Step,
}

impl<'t, 'a> Turn<'t, 'a> {
    pub fn new(cx: &'t Context<'a>, finishing: &'t RwLock<()>, job: Job, goal: Goal) -> Self {
        Self {
            cx,
            finishing,
            first_in_line: None,
            job,
            goal,
            has_failed: false,
            has_started_over: false,
            may_be_committed: false,
            announced: Step::NotStarted,
        }
    }

    pub async fn take_after(mut self, look: Look) -> Fate {
        if let Err(error) = reading::read(self.cx, &mut self.job, look).await
            && let Some(fate) = self.meet(error).await
        {
            return fate;
        }
        self.take().await
    }

    /// For a unit that an earlier run has paused, and that this one cannot take further.
    pub async fn give_up(mut self) -> Fate {
        match self.turn_back().await {
            Ok(()) => self.take().await,
            Err(error) => self.stuck(error),
        }
    }

    pub async fn take(mut self) -> Fate {
        for _ in 0..DECISIONS {
            let fate = match self.decide_and_act().await {
                Ok(fate) => fate,
                Err(error) => self.meet(error).await,
            };
            if let Some(fate) = fate {
                self.forget_copies();
                return fate;
            }
        }
        self.stuck(anyhow!(
            "{} on one side or the other; stop whatever writes there, which the objects' managedFields name",
            self.changing()
        ))
    }

    fn changing(&self) -> String {
        match self.job.changed.as_slice() {
            [] => "its objects keep changing".into(),
            keys => format!("{} kept changing", some_of(keys)),
        }
    }

    /// Returns the fate once the turn is over.
    async fn decide_and_act(&mut self) -> Result<Option<Fate>> {
        reading::notice_lost_namespace(self.cx, &self.job).await?;
        if self.job.record.state == State::Committed {
            records::note_deletions(self.cx, &mut self.job).await?;
        }
        let facts = evidence::facts(self.cx, &self.job);
        let action = unit::next(&facts, self.goal);
        debug!("{}: {action:?}, since {facts:?}", self.job.name());
        outlook::note_states(self.cx, &self.job, Some(action));
        self.note_waiver(&facts, action);
        if unit::is_committed(&facts) {
            self.note_commit().await;
        }
        if action == Action::BeginUndo && self.is_going_forward() {
            self.fail(&undo::reason(self.cx, &self.job, &facts).into());
            self.goal = Goal::Abort;
            self.has_failed = true;
        }
        self.announce(&facts, action);

        let step = (self.cx.session.settings.step_of)(action, &facts);
        for write in step.writes {
            if self.send(write).await? == Reply::Overtaken {
                reading::meet(self.cx, &mut self.job, step.if_overtaken).await?;
                return Ok(None);
            }
        }
        self.go_on(step.then, &facts).await
    }

    /// Returns the fate if the step has ended the turn.
    async fn go_on(&mut self, then: Then, facts: &UnitFacts) -> Result<Option<Fate>> {
        // A restore that a kill caught in its undo starts over.
        let starts_over = facts.purpose.restores() && self.is_going_forward();
        let (cx, job) = (self.cx, &mut self.job);
        match then {
            Then::Decide => {}
            Then::Read(need) => reading::meet(cx, job, need).await?,
            Then::AwaitControllers => copy::await_quiet(cx, job).await?,
            Then::Confirm => release::await_pause(cx, job).await?,
            // An error here is no reason to remove what is restored.
            Then::CheckFitness => match restore::fitness(cx, job).await {
                Ok(fitness) => job.fitness = fitness,
                Err(error) => return Ok(Some(self.stuck(error))),
            },
            Then::Unpaused => {
                job.progress = Progress::Unpaused;
                job.sees_target = true;
                if cx.seen_target().is_some() {
                    reading::meet(cx, job, Need::WholeTarget).await?;
                }
            }
            Then::Moved => return self.moved().map(Some),
            Then::Undone if starts_over => self.forget_copies(),
            Then::Undone => return Ok(Some(self.undone())),
            Then::Rest(rest) => return Ok(Some(self.rest(rest))),
            Then::Stop(stop) => {
                cx.session.recorder.found_at(job.name(), outlook::step(facts));
                let finding = evidence::finding(cx, job, stop);
                return Ok(Some(self.stuck(finding.into())));
            }
        }
        Ok(None)
    }

    /// The commit and the undo swap the same record, and the loser has to learn that it has lost.
    async fn send(&mut self, write: Write) -> Result<Reply> {
        let sent = writes::send(self.cx, &mut self.job, write).await;
        let Write::Record(_, stage @ (Stage::Committed | Stage::Undoing)) = write else { return sent };
        if stage == Stage::Committed {
            self.may_be_committed = sent.as_ref().is_err_and(|error| !is_refusal(error));
        }
        self.unless_committed(sent.map(drop)).await?;
        Ok(Reply::Landed)
    }

    fn forget_copies(&self) {
        if let Some(target) = self.cx.seen_target() {
            target.copier.writer.forget(self.job.name());
        }
    }

    fn fail(&self, error: &Error) {
        for name in self.job.record.clusters.keys() {
            self.cx.session.outcomes.note_failure(self.cx.key_of(name));
        }
        self.cx.session.recorder.failed(self.job.name(), error);
    }

    fn is_going_forward(&self) -> bool {
        matches!(self.goal, Goal::Finish | Goal::Hold)
    }

    /// A commit may have landed unseen. Then an undo loses to it, and the unit goes forward.
    async fn unless_committed(&mut self, written: Result<()>) -> Result<()> {
        let journal = self.cx.deciding_journal()?;
        let error = match written {
            Err(error) if !is_refusal(&error) && self.job.record.state != State::Committed => error,
            Err(error) => return Err(error),
            Ok(()) => {
                self.may_be_committed = false;
                return Ok(());
            }
        };
        let is_read = journal.read_again(self.job.name()).await.is_ok();
        match journal.unit(self.job.name()).filter(|record| is_read && record.state == State::Committed) {
            Some(record) => self.job.record = record,
            None => return Err(error),
        }
        reading::read(self.cx, &mut self.job, Look::Whole).await
    }

    async fn note_commit(&mut self) {
        if self.job.record.state != State::Committed {
            // Only the objects tell of it, so nothing says that none has been deleted.
            self.job.record.state = State::Committed;
            self.job.record.deleting = true;
        }
        if let Some(target) = self.cx.seen_target() {
            target.copier.note_commit();
        }
        if self.first_in_line.is_none() {
            for (name, recorded) in &self.job.record.clusters {
                if self.cx.header.purpose == Purpose::Move && !recorded.uid.is_empty() {
                    self.cx.session.outcomes.note_commit(self.cx.key_of(name), &recorded.uid);
                }
            }
            self.first_in_line = Some(self.finishing.read().await);
        }
    }

    /// Says what `--skip-check` has let pass.
    fn note_waiver(&self, facts: &UnitFacts, action: Action) {
        let strict = unit::next(&UnitFacts { waivers: Waivers::default(), ..*facts }, self.goal);
        if let (Action::Stop(stop), true) = (strict, strict != action) {
            let finding = evidence::finding(self.cx, &self.job, stop);
            let topic = format!("{} {} {stop:?}", self.cx.namespace, self.job.name());
            self.cx.session.recorder.finding_once(&topic, Finding { severity: Severity::Skipped, ..finding });
        }
    }

    fn announce(&mut self, facts: &UnitFacts, action: Action) {
        let step = match action {
            Action::Copy | Action::Unpause if facts.purpose == Purpose::Backup => return,
            // A rerun may find that nothing is left to delete.
            Action::AwaitPause | Action::Mirror | Action::Copy if self.job.unit.members.is_empty() => return,
            Action::Pause | Action::Copy if facts.purpose.restores() => Step::Copy,
            Action::Pause => Step::Pause,
            Action::Copy if unit::is_committed(facts) => Step::Release,
            Action::Copy if self.job.copy_passes == 0 => Step::Copy,
            Action::Copy => Step::Confirm,
            Action::Commit => Step::Commit,
            Action::PauseAgain
            | Action::AwaitPause
            | Action::Mark
            | Action::Mirror
            | Action::DeleteMembers
            | Action::DeleteClusters => Step::Release,
            Action::Resume => Step::Resume,
            Action::Unpause | Action::RemoveCopies => Step::Undo,
            Action::CheckFitness | Action::BeginUndo | Action::Erase | Action::Rest(_) | Action::Stop(_) => {
                return;
            }
        };
        if std::mem::replace(&mut self.announced, step) != step {
            self.cx.session.recorder.step(self.job.name(), step);
        }
    }

    /// An error before the commit undoes the unit. Any other leaves it as it is, and ends the turn.
    async fn meet(&mut self, error: Error) -> Option<Fate> {
        // The rest of its batch is not to wait through its undo.
        self.job.copying = None;
        if !self.is_going_forward() || self.job.record.state == State::Committed {
            return Some(self.stuck(error));
        }
        if renewal::may_start_over(self.cx, &self.job, &error)
            && !std::mem::replace(&mut self.has_started_over, true)
        {
            debug!("{}: making its copies anew, since {error:#}", self.job.name());
            return self.start_over().await.err().map(|error| self.stuck(error));
        }
        // What a held restore has on the target may have been put right by hand.
        if self.cx.header.purpose.restores()
            && self.job.progress == Progress::Nothing
            && self.job.record.objects > 0
        {
            return Some(self.stuck(error));
        }
        self.fail(&error);
        self.turn_back().await.err().map(|error| self.stuck(error))
    }

    /// The table removes the copies of a unit that is recorded so, and then goes on with its goal.
    async fn start_over(&mut self) -> Result<()> {
        self.cx.drain().await;
        records::write(self.cx, &mut self.job, Side::Target, Stage::Undoing).await?;
        reading::read(self.cx, &mut self.job, Look::Whole).await
    }

    async fn turn_back(&mut self) -> Result<()> {
        let session = self.cx.session;
        self.goal = Goal::Abort;
        self.has_failed = true;
        if session.stop.is_cancelled() {
            // A committed unit that is stuck must not keep the others paused.
            drop(timeout(session.settings.grace_period / 2, self.finishing.write()).await);
        }
        self.cx.drain().await;
        reading::read_what_answers(self.cx, &mut self.job).await
    }

    fn moved(&self) -> Result<Fate> {
        writes::note_moved(self.cx, &self.job)?;
        let session = self.cx.session;
        session.recorder.note_unit(self.job.name(), UnitEvent::HandedOver);
        session.events.leave(self.cx, &self.job, Step::Moved);
        Ok(Fate::Moved)
    }

    /// It is restored whole, and its operator has to decide.
    fn stay_paused(&self) -> Fate {
        let recorder = &self.cx.session.recorder;
        recorder.step(self.job.name(), Step::Held);
        self.cx.session.events.leave(self.cx, &self.job, Step::Held);
        self.fail(&anyhow!("it is restored, but stays paused until the errors above are put right"));
        if self.job.record.state == State::Committed { Fate::StuckAfterCommit } else { Fate::Failed }
    }

    fn undone(&self) -> Fate {
        let is_saved = self.cx.header.purpose == Purpose::Backup && self.is_going_forward();
        let step = if is_saved { Step::Saved } else { Step::Undone };
        self.cx.session.recorder.step(self.job.name(), step);
        self.cx.session.events.leave(self.cx, &self.job, step);
        if self.has_failed || (self.is_going_forward() && !is_saved) { Fate::Failed } else { Fate::OnSource }
    }

    fn rest(&self, rest: Rest) -> Fate {
        let is_running = |cluster: &Object| !capi::is_paused(cluster);
        let (step, fate) = match rest {
            Rest::Untouched if self.has_failed || self.is_going_forward() => (Step::NotStarted, Fate::Failed),
            Rest::Untouched => (Step::NotStarted, Fate::OnSource),
            Rest::Undecided => (Step::Pause, Fate::Undecided),
            // An earlier run has unpaused it, and no hold pauses it again.
            Rest::Held if self.job.target.get(&self.cx.key_of(self.job.name())).is_some_and(is_running) => {
                (Step::Moved, Fate::Held)
            }
            Rest::Held => (Step::Held, Fate::Held),
            Rest::Unfit => return self.stay_paused(),
            Rest::Released => (Step::Moved, Fate::Released),
        };
        if step == Step::Held {
            self.cx.session.events.leave(self.cx, &self.job, step);
        }
        match self.announced {
            Step::NotStarted => self.cx.session.recorder.found_at(self.job.name(), step),
            _ => self.cx.session.recorder.step(self.job.name(), step),
        }
        fate
    }

    fn stuck(&self, error: Error) -> Fate {
        outlook::note_states(self.cx, &self.job, None);
        let is_committed = self.job.record.state == State::Committed;
        if self.may_be_committed && !is_committed {
            warn!(
                "it is not known whether Cluster {} has passed the point of no return; the next run finds out",
                self.job.name()
            );
        }
        let is_undoing = self.has_failed && !is_committed && !error.is::<Finding>();
        let error = if is_undoing { error.context("it could not be undone") } else { error };
        self.fail(&error);
        if is_committed || self.may_be_committed { Fate::StuckAfterCommit } else { Fate::StuckBeforeCommit }
    }
}

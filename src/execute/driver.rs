//! One namespace's run as a whole: it opens the journals, gives each unit its turn, and ends.
//!
//! It writes only under the locks. A journal is erased only once every unit and shared object is at rest.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::{RwLock, Semaphore};
use tracing::warn;

use super::context::Context;
use super::job::{Job, Look};
use super::reading::Overview;
use super::scheduler::{Place, Ticket};
use super::shared::Breadth;
use super::tasks::{Needs, Results, Tasks};
use super::turn::{Fate, Turn};
use super::writes::pause;
use super::{ending, opening, recollect, renewal};
use crate::api::Load;
use crate::discover;
use crate::journal::Journal;
use crate::model::content::some_of;
use crate::plan::{Plan, Unit};
use crate::protocol::ending::{self as table, MoveFacts, Standing, Units};
use crate::protocol::{Goal, Purpose, Stage, State, UnitRecord};
use crate::sync::Locked;

/// By unit.
pub type Fates = BTreeMap<String, Fate>;

pub struct Driver<'a> {
    pub cx: Context<'a>,
    fates: Mutex<Fates>,
    /// Read-locked by each committed unit, so that a shutdown can let those go first.
    finishing: RwLock<()>,
    /// The scheduler lets every unit in that is paused already, as all of a held restore are.
    slots: Semaphore,
}

/// How the work before the ending has gone.
struct Opened {
    result: Result<()>,
    is_only_shared: bool,
}

impl<'a> Driver<'a> {
    /// `fates` are those of the units that this run has recovered.
    pub fn new(cx: Context<'a>, fates: Fates) -> Self {
        let slots = Semaphore::new(cx.session.settings.max_paused);
        Self { cx, fates: Mutex::new(fates), finishing: RwLock::default(), slots }
    }

    fn is_begun(&self, unit: &Unit) -> bool {
        self.cx.journals().any(|journal| journal.stage(&unit.name) != Stage::Unrecorded)
    }

    /// Whether an earlier run has restored it as it is wanted now.
    fn is_held(&self, unit: &Unit) -> bool {
        let is_current = |journal: &Journal| {
            journal.unit(&unit.name).is_some_and(|record| renewal::is_held(&record, unit))
        };
        self.cx.journals().any(is_current)
    }

    /// Takes each unit of the plan to `goal`. Returns the worst outcome of those that are not stuck.
    pub async fn run(&self, goal: Goal, mut ticket: Ticket) -> Result<Units> {
        let cx = &self.cx;
        self.ensure_locked()?;
        let records = recollect::records(cx.journals());
        let is_resumed = cx.sites().any(|site| !site.journal.is_empty());
        cx.conclude(if records.is_empty() { Standing::AtRest } else { Standing::Unfinished });
        let (units, others) = self.due(records, goal);
        for unit in &units {
            let earlier = cx.journals().find_map(|journal| journal.unit(&unit.name));
            cx.session.recorder.expect(unit, earlier.as_ref());
        }
        cx.session
            .scheduler
            .keep_places(&mut ticket, units.iter().filter(|unit| self.is_begun(unit)).count());
        opening::record_on_source(cx).await?;

        let tasks = self.tasks(goal, units, others, ticket);
        let work = async {
            let result = tasks.run(&cx.session.ledger, drop).await.and_then(Results::worst).map(drop);
            let is_only_shared = goal == Goal::Finish && result.is_ok() && cx.plan.units.is_empty();
            Opened { result, is_only_shared }
        };
        let breadth = if is_resumed { Breadth::Everything } else { Breadth::Planned };
        self.end(work.boxed_local(), goal, breadth).await
    }

    /// All that comes between the source's header and the ending. `others` are units that are not in the plan.
    fn tasks(&self, goal: Goal, units: Vec<&'a Unit>, others: Vec<UnitRecord>, ticket: Ticket) -> Tasks<'_> {
        let (cx, count) = (&self.cx, units.len());
        let mut tasks = Tasks::default();
        let prepare = tasks.add_step(async || {
            let prepared = opening::prepare(cx).await;
            let _ = cx.prepared.set(prepared.is_ok());
            prepared
        });
        let fence = tasks.add_step(async || opening::raise_fence(cx).map(Ok).await);
        let watch = tasks.add_step(async move || {
            // Each batch of a restore shares one reading.
            if cx.seen_source().is_some() && opening::is_fleet(cx, count) {
                opening::replicate(cx).await;
            }
            Ok(())
        });
        let leftovers = tasks.add_step(async || self.recorded_turns(others, Goal::Abort).await);
        for earlier in [prepare, fence, watch] {
            tasks.order(earlier, leftovers, Needs::End);
        }

        // The target is prepared while the first pauses settle, unless that may take long or a syncer could lift them.
        let needs_target = cx.seen_source().is_none()
            || cx.header.hands_over_gitops
            || !opening::classes_to_await(cx).is_empty();
        let ticket = Rc::new(RefCell::new(ticket));
        let mut turns = Vec::new();
        for unit in units {
            let ticket = ticket.clone();
            turns.push(tasks.add_step(async move || {
                let _slot = self.slots.acquire().await?;
                let place = self.admit(unit, &ticket).await;
                // The next namespace may open once the last unit of this one has its turn.
                drop(ticket);
                self.planned_turn(unit, goal, place.is_some()).boxed_local().await;
                Ok(())
            }));
        }
        for turn in turns {
            tasks.order(watch, turn, Needs::End);
            if needs_target {
                tasks.order(prepare, turn, Needs::End);
            }
            tasks.order(turn, leftovers, Needs::End);
        }
        tasks
    }

    /// Settles what earlier runs have decided, and leaves the journals open.
    pub async fn recover(self, records: Vec<UnitRecord>) -> Result<Fates> {
        self.ensure_locked()?;
        self.cx.conclude(Standing::Unfinished);
        let settled = self.recorded_turns(records, Goal::Recover).await;
        ending::lower_fences_in_reach(&self.cx).await.and(settled)?;
        Ok(self.fates.locked().clone())
    }

    /// Undoes what is not committed, finishes the rest, and erases the journals.
    pub async fn abort(&self, records: Vec<UnitRecord>) -> Result<()> {
        self.ensure_locked()?;
        self.cx.conclude(Standing::Unfinished);
        self.fates.locked().clear();
        let work =
            self.recorded_turns(records, Goal::Abort).map(|result| Opened { result, is_only_shared: false });
        self.end(work.boxed_local(), Goal::Abort, Breadth::Everything).await.map(drop)
    }

    /// Removes what a standby holds and `wanted` has no place for, and leaves the journal open.
    pub async fn withdraw(&self, wanted: &Plan) -> Result<()> {
        let cx = &self.cx;
        self.ensure_locked()?;
        cx.conclude(Standing::Unfinished);
        let journal = cx.deciding_journal()?;
        let withdraw = async {
            let units =
                self.recorded_turns(renewal::withdrawn_units(journal.units(), wanted), Goal::Abort).await;
            self.ensure_none_stuck(units)?;
            let (gone, mut header) = (renewal::withdraw_shared(cx, wanted).await?, cx.header.clone());
            if gone.is_empty() {
                return Ok(());
            }
            header.shared.retain(|key| !gone.contains(key));
            journal.write_header(&header).await
        };
        let withdrawn = withdraw.await;
        ending::lower_fences_in_reach(cx).await.and(withdrawn)
    }

    /// A client lets writes through until its lock is taken. A namespace that the target lacks is locked once it is made.
    fn ensure_locked(&self) -> Result<()> {
        for site in self.cx.sites().filter(|site| site.survey.can_be_locked()) {
            let side = site.api.side;
            ensure!(
                self.cx.session.locks.holds(side),
                "this run does not hold the lock on the {side}; run it again"
            );
        }
        Ok(())
    }

    /// The plan's units that are to get a turn, and the records of others that must not be left as they are.
    fn due(&self, mut records: Vec<UnitRecord>, goal: Goal) -> (Vec<&'a Unit>, Vec<UnitRecord>) {
        let (cx, fates) = (&self.cx, self.fates.locked());
        let is_open = |name: &str| fates.get(name).is_none_or(|fate| fate.is_open());
        if let Some(target) = cx.seen_target() {
            for record in records.iter().filter(|record| fates.get(&record.name) == Some(&Fate::Moved)) {
                target.verifier.begin(record);
            }
        }
        let mut units: Vec<_> = cx.plan.units.iter().filter(|unit| is_open(&unit.name)).collect();
        // Those that an earlier run left paused have waited longest.
        units.sort_by_cached_key(|unit| records.iter().all(|record| record.name != unit.name));
        // A restore holds a Cluster until it is asked for by name.
        let is_due = |record: &UnitRecord| {
            cx.seen_source().is_some() || (goal == Goal::Finish && record.state == State::Committed)
        };
        records.retain(|record| {
            is_open(&record.name) && is_due(record) && cx.plan.unit(&record.name).members.is_empty()
        });
        (units, records)
    }

    /// `None` if the unit is not to start. One that an earlier run has begun is paused already, and does not queue.
    async fn admit(&self, unit: &Unit, ticket: &RefCell<Ticket>) -> Option<Place> {
        let (cx, session) = (&self.cx, self.cx.session);
        if self.is_begun(unit) {
            let place = session.scheduler.readmit(&mut ticket.borrow_mut());
            return self.may_start().await.then_some(place);
        }
        // Each object is created, given its field managers, marked and deleted. Only a move has a pause to keep short.
        let writes = if cx.header.purpose == Purpose::Move { unit.members.len() * 4 } else { 0 };
        // Until the target is prepared, a unit that is paused sends nothing, and would seem to leave room.
        let load = || cx.prepared.get().and(cx.sites().map(|site| site.api.client.load()).reduce(Load::and));
        let place = session.until_stopped(session.scheduler.admit(writes, load)).await.ok()?;
        (self.may_start().await && !session.has_failed_enough()).then_some(place)
    }

    async fn planned_turn(&self, unit: &Unit, goal: Goal, is_admitted: bool) {
        let cx = &self.cx;
        let earlier = cx.journals().next().and_then(|journal| journal.unit(&unit.name));
        if !is_admitted && (earlier.is_none() || cx.seen_source().is_none()) {
            self.fates.locked().insert(unit.name.clone(), Fate::Failed);
            return;
        }
        let thawed = unit.thawed();
        let record = earlier.clone().unwrap_or_else(|| pause::record(&thawed, None));
        let mut job = Job::new(thawed, record, cx.plan.shared_objects().cloned().collect());
        if let Some(target) = cx.seen_target()
            && earlier.is_some()
        {
            job.seen.kinds.clone_from(&target.site.everything.kinds);
        }
        let turn = Turn::new(cx, &self.finishing, job, goal);
        let fate = match (is_admitted, earlier) {
            (true, None) => turn.take().await,
            (true, Some(_)) if cx.seen_source().is_some() || self.is_held(unit) => {
                turn.take_after(Look::Exact).await
            }
            (true, Some(_)) => turn.take_after(Look::Confirming).await,
            (false, _) => turn.give_up().await,
        };
        if fate == Fate::Moved {
            for journal in cx.journals() {
                journal.shelve(&unit.name);
            }
        }
        self.fates.locked().insert(unit.name.clone(), fate);
    }

    /// Pausing a Cluster is no use while a server is down, so this waits out an outage.
    async fn may_start(&self) -> bool {
        let session = self.cx.session;
        for site in self.cx.sites() {
            if site.api.client.is_down()
                && let Err(error) = session.until_stopped(discover::identity(site.api)).await
            {
                warn!("starting no more Clusters: {error:#}");
                return false;
            }
        }
        self.cx.prepared.get() != Some(&false) && !session.stop.is_cancelled()
    }

    async fn recorded_turns(&self, mut records: Vec<UnitRecord>, goal: Goal) -> Result<()> {
        let cx = &self.cx;
        if records.is_empty() {
            return Ok(());
        }
        // Until its turn has shown otherwise, a unit may be anywhere.
        self.fates
            .locked()
            .extend(records.iter().map(|record| (record.name.clone(), Fate::StuckAfterCommit)));
        let overview = Overview::read(cx).await?;
        if cx.seen_source().is_none() && goal == Goal::Abort && opening::is_fleet(cx, records.len()) {
            opening::replicate(cx).await;
        }
        records.sort_by_key(|record| record.state != State::Committed);
        let turns = stream::iter(records).map(async |record| {
            let (name, job) = (record.name.clone(), overview.job(cx, record));
            cx.session.recorder.expect(&job.unit, Some(&job.record));
            let is_outdated = overview.is_old() && !(job.unit.members.is_empty() && job.copies.is_empty());
            let turn = Turn::new(cx, &self.finishing, job, goal);
            let fate = if is_outdated { turn.take_after(Look::Whole).await } else { turn.take().await };
            self.fates.locked().insert(name, fate);
        });
        turns.buffer_unordered(cx.session.settings.max_paused).count().await;
        Ok(())
    }

    /// Runs `work` beside the take-over, settles the shared objects, and erases the journals if all is at rest.
    async fn end(&self, work: LocalBoxFuture<'_, Opened>, goal: Goal, breadth: Breadth) -> Result<Units> {
        let cx = &self.cx;
        let verifier =
            cx.seen_target().map(|target| &target.verifier).filter(|verifier| verifier.is_active());
        let settle = async {
            let opened = work.await;
            let facts = self.facts(&opened);
            let decided = table::close(&facts, goal);
            let settled = ending::settle(cx, decided, breadth).await;
            let settled = self.ensure_none_stuck(settled);
            if settled.is_err() || verifier.is_some() || !decided.erases_journal() {
                ending::lower_fences_in_reach(cx).await.unwrap_or_else(|error| warn!("{error:#}"));
            }
            match (settled, opened.result) {
                (Ok(()), opened) => Ok((decided, facts.units, opened)),
                (Err(then), Ok(())) => Err(then),
                (Err(then), Err(cause)) => Err(cause.context(then)),
            }
        };
        let (decided, units, opened) = match verifier {
            Some(verifier) => verifier.beside(settle.boxed_local()).await?,
            None => settle.await?,
        };
        ending::erase(cx, decided).await?;
        cx.conclude(table::standing(decided, units));
        opened.map(|()| units)
    }

    fn facts(&self, opened: &Opened) -> MoveFacts {
        let (cx, fates) = (&self.cx, self.fates.locked());
        let records = || cx.journals().flat_map(Journal::units);
        let failed = opened.result.is_err().then_some(Units::SomeFailed);
        MoveFacts {
            source: cx.source.as_ref().map(drop),
            target: cx.target.as_ref().map(drop),
            phase: cx.header.phase,
            units: fates.values().map(|fate| fate.outcome()).chain(failed).max().unwrap_or(Units::AtRest),
            has_commit: cx.is_one_of_several || records().any(|record| record.state == State::Committed),
            has_held: fates.values().any(|&fate| fate == Fate::Held)
                || (cx.header.purpose.restores() && records().any(|record| record.state != State::Committed)),
            is_only_shared: opened.is_only_shared && cx.header.purpose != Purpose::Backup,
        }
    }

    fn ensure_none_stuck(&self, settled: Result<()>) -> Result<()> {
        let fates = self.fates.locked();
        let stuck: Vec<_> = fates.iter().filter(|(_, fate)| fate.is_stuck()).map(|(name, _)| name).collect();
        if stuck.is_empty() {
            return settled;
        }
        self.cx.conclude(Standing::Unfinished);
        settled.unwrap_or_else(|error| warn!("{error:#}"));
        bail!(
            "the {} of Cluster {} could be neither finished nor undone, for the reasons above",
            self.cx.header.purpose,
            some_of(stuck)
        )
    }
}

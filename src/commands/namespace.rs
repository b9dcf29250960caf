//! Makes a namespace ready for its units, for every command that writes: it reads, asks [`namespace::next`], and acts.
//!
//! A command says only how its sides are read, and what it checks.

use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use tokio::time::Instant;
use tracing::info;

use super::fleet::Member;
use super::recovery::{self, Unfinished};
use super::sides::Sides;
use crate::check::{Check, Finding};
use crate::execute::{Fates, Ticket};
use crate::journal::lock::Held;
use crate::model::Side;
use crate::protocol::namespace::{self, Action, Aim, Facts, Job, Recovery, Verdict};
use crate::report::Outcome;

/// A namespace that has waited longer than this for its turn is read and checked again.
const CHECK_HOLDS: Duration = Duration::from_secs(30);
const RECHECK: Duration = Duration::from_secs(1);
/// An undo deletes the namespace that it made, which takes the target some seconds.
const NAMESPACE_DELETION: Duration = Duration::from_secs(60);

/// What is particular to one command.
pub trait Work {
    fn job(&self) -> Job;
    async fn read(&mut self, member: &Member<'_>) -> Result<Sides>;
    async fn check(&mut self, member: &Member<'_>, sides: &mut Sides, facts: &Facts) -> Result<Checked>;
}

pub enum Checked {
    Findings(Vec<Finding>),
    /// The target has copies that an earlier run has made, and no journal tells of it.
    FoundCopies,
    Ended(Outcome),
}

pub enum Prepared {
    /// It has passed its checks, and is locked if the aim was to execute.
    Ready,
    /// An earlier run has left something there, for a later pass to settle.
    Begun,
    Ended(Outcome),
}

/// What is known of a namespace. It can be run again with another aim, and then goes on from where it was.
pub struct Preparation {
    pub sides: Sides,
    /// Those of the units that this run has recovered.
    pub fates: Fates,
    pub ticket: Ticket,
    is_read: bool,
    has_found_copies: bool,
    recovery: Recovery,
    verdict: Verdict,
    checked_at: Instant,
    waiting_since: Option<Instant>,
}

impl Preparation {
    pub fn new(ticket: Ticket) -> Self {
        Self {
            sides: Sides::default(),
            fates: Fates::new(),
            ticket,
            is_read: false,
            has_found_copies: false,
            recovery: Recovery::NotYet,
            verdict: Verdict::Unchecked,
            checked_at: Instant::now(),
            waiting_since: None,
        }
    }

    pub async fn run(&mut self, member: &Member<'_>, work: &mut impl Work, aim: Aim) -> Result<Prepared> {
        let session = &member.session;
        loop {
            let facts = self.facts(member, aim);
            match namespace::next(&facts, work.job(), aim) {
                Action::Read => self.read(member, work, aim).boxed_local().await?,
                Action::Lock => self.lock(member, &facts).await?,
                Action::Recover => self.recover(member, work.job()).boxed_local().await?,
                Action::Check => match self.check(member, work, &facts).boxed_local().await? {
                    Checked::Findings(findings) => self.judge(member, findings),
                    Checked::FoundCopies => self.has_found_copies = true,
                    Checked::Ended(outcome) => return Ok(Prepared::Ended(outcome)),
                },
                Action::Wait => {
                    session.pause_for(RECHECK).await?;
                    self.forget_reading();
                }
                Action::Refuse => {
                    // A standby goes on as before, so nothing is left half done.
                    if self.sides.header().is_some_and(|header| header.follows()) {
                        session.ledger.disown(member.namespace());
                    }
                    session.recorder.findings(self.sides.obstacles.clone());
                    return Ok(Prepared::Ended(Outcome::Refused));
                }
                Action::PassOver => return Ok(Prepared::Begun),
                Action::Go => return Ok(Prepared::Ready),
            }
        }
    }

    /// For when something may have changed the sides.
    pub fn forget_reading(&mut self) {
        self.is_read = false;
    }

    fn facts(&self, member: &Member<'_>, aim: Aim) -> Facts {
        let mut traces = self.sides.traces(member.namespace());
        traces.any |= self.has_found_copies;
        // A namespace that was being deleted has gone since, and its successor needs a real journal.
        let has_lost_target = self.sides.target().is_some_and(|target| target.is_lost());
        let is_outdated = aim == Aim::Execute
            && self.verdict == Verdict::Passed
            && (self.checked_at.elapsed() > CHECK_HOLDS || has_lost_target);
        Facts {
            is_fresh: self.is_read && !is_outdated,
            is_readable: self.sides.denied().next().is_none(),
            is_obstructed: !self.sides.obstacles.is_empty(),
            traces,
            holds_locks: self.sides.are_locked(&member.session),
            recovery: self.recovery,
            verdict: self.verdict,
        }
    }

    async fn read(&mut self, member: &Member<'_>, work: &mut impl Work, aim: Aim) -> Result<()> {
        let (session, job) = (&member.session, work.job());
        let read = async {
            let _turn = session.scheduler.check().await?;
            work.read(member).await
        };
        // An abort that holds a lock goes on through a signal, as there is no shorter way to a safe state.
        let holds_lock = session.locks.holds(Side::Source) || session.locks.holds(Side::Target);
        self.sides =
            if job == Job::Abort && holds_lock { read.await? } else { session.until_stopped(read).await? };
        self.is_read = true;
        self.verdict = Verdict::Unchecked;
        if matches!(self.recovery, Recovery::Ended(..)) {
            for side in self.sides.surveys() {
                side.forget_dying_journal();
            }
        }
        if aim == Aim::Check && self.sides.traces(member.namespace()).any {
            session.ledger.disown(member.namespace());
        }
        Ok(())
    }

    async fn lock(&mut self, member: &Member<'_>, facts: &Facts) -> Result<()> {
        let session = &member.session;
        let paused = self.sides.source().map_or(0, |source| source.journal.units().len());
        session.scheduler.keep_places(&mut self.ticket, paused);
        let is_contended = match self.sides.lock(session, member.namespace()).await {
            // A standby has the lock only for a round, which a failover has to outwait.
            Err(error)
                if error.is::<Held>() && self.sides.header().is_some_and(|header| header.follows()) =>
            {
                self.forget_reading();
                return Ok(());
            }
            locked => locked?,
        };
        if is_contended {
            self.recovery = Recovery::NotYet;
        }
        // The run that has left the traces may have gone on between the reading and the lock.
        if is_contended || facts.traces.any {
            self.forget_reading();
        }
        Ok(())
    }

    /// Settles what earlier runs have decided, in their scope.
    async fn recover(&mut self, member: &Member<'_>, job: Job) -> Result<()> {
        let (session, namespace) = (&member.session, member.namespace());
        let found = match self.sides.unfinished.take() {
            Some(unfinished) => Some(unfinished),
            None => Unfinished::find(session, namespace, &mut self.sides).await?,
        };
        let Some(unfinished) = found else {
            self.recovery = Recovery::NothingFound;
            return recovery::lower_leftover_fences(&self.sides, namespace).await;
        };
        let header = &unfinished.header;
        if job != Job::Abort {
            info!("going on with the unfinished {} of namespace {namespace}", header.noun());
        }
        if job == Job::Move && unfinished.is_resumable(&self.sides) {
            self.fates = unfinished.recover(session, namespace, &self.sides).await?;
            self.recovery = Recovery::Resumed;
        } else {
            // It may have to await a take-over, which must not hold other namespaces up.
            self.ticket = Ticket::default();
            unfinished.abort(session, namespace, &self.sides).await?;
            self.fates.clear();
            self.recovery = Recovery::Ended(header.purpose, header.phase);
        }
        self.forget_reading();
        Ok(())
    }

    async fn check(&mut self, member: &Member<'_>, work: &mut impl Work, facts: &Facts) -> Result<Checked> {
        // An abort has its outcome to tell, also after a signal.
        if work.job() == Job::Abort {
            return work.check(member, &mut self.sides, facts).await;
        }
        member.session.until_stopped(work.check(member, &mut self.sides, facts)).await
    }

    /// Reports the findings, unless it is worth looking again.
    fn judge(&mut self, member: &Member<'_>, findings: Vec<Finding>) {
        let waited = self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed());
        let blocking: Vec<_> = findings.iter().filter(|finding| finding.blocks()).collect();
        self.checked_at = Instant::now();
        self.verdict = match blocking.first() {
            None => Verdict::Passed,
            Some(first) if blocking.iter().all(|finding| waited < patience(member, finding.check)) => {
                if self.waiting_since.is_none() {
                    info!("waiting, since {first}");
                    self.waiting_since = Some(Instant::now());
                }
                Verdict::MayPass
            }
            Some(_) => Verdict::Refused,
        };
        if self.verdict != Verdict::MayPass {
            self.waiting_since = None;
            member.session.recorder.findings(findings);
        }
    }
}

/// How long a check's findings are given to clear by themselves.
fn patience(member: &Member<'_>, check: Check) -> Duration {
    let (limits, providers) = (&member.options.limits, member.session.settings.provider_timeout);
    match check {
        Check::Provisioning | Check::InFlight | Check::Deleting => limits.wait_ready,
        Check::Webhook => limits.webhook_timeout.max(providers),
        Check::Provider | Check::KindServed | Check::Controllers | Check::Extension => providers,
        Check::Namespace => NAMESPACE_DELETION,
        _ => Duration::ZERO,
    }
}

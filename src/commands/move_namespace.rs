//! The move of one namespace: what it reads, what it checks, and the run of its units.

use std::sync::Arc;

use anyhow::{Context as _, Result};

use super::fleet::Member;
use super::namespace::{Checked, Preparation, Prepared, Work};
use super::preflight::{self, Departure, Destination};
use super::recovery::{self, Unfinished};
use super::sides::Sides;
use super::{abort, remainder, store};
use crate::check::left_behind::{self, Of};
use crate::check::resumption::PairRecord;
use crate::check::{Check, Finding, writers};
use crate::discover::{Source, Survey};
use crate::execute::{Context, Driver, Ends, Saver, Session, Ticket, recollect};
use crate::model::Side;
use crate::model::capi::CLUSTER;
use crate::model::marks::MoveId;
use crate::model::table::Overrides;
use crate::plan::precedence::Footprint;
use crate::plan::{Pins, Plan};
use crate::protocol::ending::Units;
use crate::protocol::namespace::{Aim, Facts, Job, Recovery};
use crate::protocol::{Goal, Header, Reach};
use crate::record_file::RecordFile;
use crate::report::Outcome;

pub struct NamespaceMove {
    preparation: Preparation,
    checks: Checks,
    /// Known after a look, unless there is nothing to move or it could not be read.
    pub footprint: Option<Footprint>,
    /// A look has found what an earlier run has left, which only a run with the lock can judge.
    pub is_begun: bool,
}

#[derive(Default)]
struct Checks {
    /// Those that an earlier run was begun with.
    rules: Overrides,
    plan: Plan,
    saver: Option<Arc<Saver>>,
    gitops: Vec<PairRecord>,
}

impl Default for NamespaceMove {
    fn default() -> Self {
        let preparation = Preparation::new(Ticket::default());
        Self { preparation, checks: Checks::default(), footprint: None, is_begun: false }
    }
}

impl NamespaceMove {
    /// Runs the checks alone. It takes no lock, and writes nothing.
    pub async fn look(&mut self, member: &Member<'_>) -> Result<Outcome> {
        match self.prepare(member, Aim::Check).await? {
            Prepared::Ready => self.footprint = Some(Footprint::of(member.namespace(), &self.checks.plan)),
            Prepared::Begun => {
                member.session.ledger.disown(member.namespace());
                let footprint = footprint_of_begun(member).await.ok();
                *self = Self { footprint, is_begun: true, ..Self::default() };
            }
            Prepared::Ended(outcome) => {
                *self = Self::default();
                return Ok(outcome);
            }
        }
        Ok(Outcome::Done)
    }

    /// Empty unless a look has passed.
    pub fn plan(&self) -> &Plan {
        &self.checks.plan
    }

    pub fn forget_reading(&mut self) {
        self.preparation.forget_reading();
    }

    /// Goes on from its look, if it has had one.
    pub async fn run(mut self, member: &Member<'_>) -> Result<Outcome> {
        let (session, part) = (&member.session, &member.connections.part);
        let has_target = member.connections.target.is_some();
        let aim = if has_target && !member.options.dry_run { Aim::Execute } else { Aim::DryRun };
        self.preparation.ticket = member.queue(aim).await?;
        if aim == Aim::Execute
            && part.has_clusters
            && !part.is_begun
            && !self.is_begun
            && session.has_failed_enough()
        {
            return Ok(Outcome::Failed);
        }
        let ended = match self.prepare(member, aim).await {
            Ok(Prepared::Ready) if aim == Aim::Execute => return self.execute(member).await,
            Ok(Prepared::Ready | Prepared::Begun) => Ok(Outcome::Done),
            Ok(Prepared::Ended(outcome)) => Ok(outcome),
            Err(error) => Err(error),
        };
        // A signal before the first unit still has to settle what an earlier run left paused.
        if session.stop.is_cancelled() && session.locks.holds(Side::Source) {
            abort::give_up(member, None).await?;
        }
        ended
    }

    async fn prepare(&mut self, member: &Member<'_>, aim: Aim) -> Result<Prepared> {
        if let Some(path) = &member.options.take_over.record {
            RecordFile::ensure_writable(path)?;
        }
        let prepared = self.preparation.run(member, &mut self.checks, aim).await?;
        // The plan has all that is needed from here on, and a fleet's readings would fill the memory.
        if let Some(Departure { found, .. }) = &mut self.preparation.sides.source {
            (found.snapshot, found.others) = Default::default();
        }
        Ok(prepared)
    }

    async fn execute(self, member: &Member<'_>) -> Result<Outcome> {
        let (session, namespace) = (&member.session, member.namespace());
        let (Preparation { sides, fates, ticket, .. }, Checks { plan, saver, gitops, .. }) =
            (self.preparation, self.checks);
        let (source, target) =
            sides.source.as_ref().zip(sides.target.as_ref()).context("a move needs both sides")?;
        let (chosen, catalog) = (member.connections.part.chosen.clone(), &source.found.catalog);
        let is_whole_namespace = chosen.is_none() && !member.options.scope.all_namespaces;

        let mut begun =
            Header { source: source.survey.identity.clone(), chosen, ..sides.header().unwrap_or_default() };
        begun.hands_over_gitops |= member.options.hand_over_gitops;
        for pair in gitops {
            match begun.gitops.iter_mut().find(|earlier| earlier.claim == pair.claim) {
                Some(earlier) => earlier.absorb(pair),
                None => begun.gitops.push(pair),
            }
        }
        let header = target.opening_header(session, begun, catalog, &plan, namespace);
        let ends =
            Ends { source: Reach::Seen((&source.survey, catalog)), target: Reach::Seen(&target.survey) };
        let cx = Context { saver, ..Context::new(session, ends, namespace, header, &sides.records(), &plan) };
        if Driver::new(cx, fates).run(Goal::Finish, ticket).await? != Units::AtRest {
            return Ok(Outcome::Failed);
        }
        if !is_whole_namespace {
            return Ok(Outcome::Done);
        }
        let (left, ()) = tokio::join!(
            remainder::name_all(session, &source.survey.api, catalog, Some(namespace)),
            session.locks.release_both()
        );
        Ok(left?.unwrap_or(Outcome::Done))
    }
}

impl Work for Checks {
    fn job(&self) -> Job {
        Job::Move
    }

    async fn read(&mut self, member: &Member<'_>) -> Result<Sides> {
        let (session, namespace) = (&member.session, member.namespace());
        let _busy = session.recorder.busy("reading both sides");
        let table = session.table.resumed(&self.rules);
        let source = Departure::read(session, member.connections.source()?, namespace, &table);
        let target = async {
            let Some(api) = &member.connections.target else { return Ok(None) };
            Destination::read(session, api, namespace).await.map(Some)
        };
        // Not `try_join`: a side that answers may hold a journal, which decides the exit code.
        let (source, target) = tokio::join!(source, target);
        let mut sides = Sides { source: Some(source?), target: target?, ..Sides::default() };
        sides.obstacles = sides.mismatches(session, namespace);
        if !sides.obstacles.is_empty() {
            return Ok(sides);
        }
        if let Some(header) = sides.header().filter(|header| header.rules != self.rules) {
            self.rules = header.rules;
            sides.read_source(session, namespace).await?;
        }
        sides.obstacles.extend(recovery::stray_copy(&sides));
        Ok(sides)
    }

    async fn check(&mut self, member: &Member<'_>, sides: &mut Sides, facts: &Facts) -> Result<Checked> {
        let (options, session, namespace) = (member.options, &member.session, member.namespace());
        let (earlier, chosen) = (sides.header(), &member.connections.part.chosen);
        let pins = Pins { chosen: chosen.clone(), ..recollect::pins(earlier.as_ref(), &sides.records()) };
        let source = sides.source.as_mut().context("a move needs a source")?;
        if matches!(facts.recovery, Recovery::Ended(..)) && !source.survey.can_be_locked() {
            let left: Vec<_> = source.found.snapshot.of(CLUSTER).cloned().collect();
            let message = "has not moved, and its namespace is being deleted on the source";
            let remedy = "if its servers are to stay, pause it and take a backup with --no-pause now";
            let outcome = remainder::name_clusters(session, &left, message, remedy);
            return Ok(Checked::Ended(outcome.unwrap_or(Outcome::Done)));
        }

        self.plan = source.found.plan(&source.survey.api, namespace, &pins).await?;
        let plan = &self.plan;
        // Both journals may have been deleted by hand.
        let may_have_copies = !facts.traces.any && facts.recovery == Recovery::NotYet && !options.dry_run;
        let is_empty = match chosen {
            Some(_) => plan.units.is_empty(),
            None => !plan.objects().any(|object| object.key.namespace == namespace),
        };
        if is_empty && earlier.is_none() && facts.is_readable {
            let left = left_behind::findings(plan, source.found.seen(), Of::Move);
            let has_namespace = sides.target().is_some_and(|target| target.namespace.is_some());
            if may_have_copies
                && has_namespace
                && Unfinished::find(session, namespace, sides).await?.is_some()
            {
                return Ok(Checked::FoundCopies);
            }
            note_left_behind(session, &left);
            session.recorder.findings(left);
            let has_worked = matches!(facts.recovery, Recovery::Resumed | Recovery::Ended(..));
            return Ok(Checked::Ended(if has_worked { Outcome::Done } else { Outcome::NothingToDo }));
        }

        let _busy = session.recorder.busy("running the checks");
        let hands_over =
            options.hand_over_gitops || earlier.as_ref().is_some_and(|header| header.hands_over_gitops);
        let handed_over: &[Side] = match &sides.target {
            _ if !hands_over => &[],
            // To install the providers would set off a syncer that waits for them.
            Some(target) if target.is_empty() => &[Side::Source],
            _ => &[Side::Source, Side::Target],
        };
        let undecided = preflight::undecided(plan, &source.survey.journal);
        let (mut findings, (of_gitops, gitops)) = tokio::try_join!(
            preflight::check(member, source, sides.target.as_mut(), (plan, &pins), earlier),
            preflight::gitops::of_move(member, &undecided, handed_over)
        )?;
        findings.extend(of_gitops.into_iter().chain(writers::of_move(&undecided)));
        let findings = preflight::sorted(session, findings);
        self.gitops = gitops;
        let move_id = MoveId::new(&source.survey.identity, namespace);
        let mut on_target = sides.target.iter().flat_map(|target| target.offered.snapshot.iter());
        if may_have_copies && on_target.any(|object| move_id.has_made(object)) {
            return Ok(Checked::FoundCopies);
        }
        session.recorder.planned(plan);
        session.outcomes.note_named(plan.shared_objects().map(|object| &object.key));
        note_left_behind(session, &findings);
        if sides.target.is_some() && !findings.iter().any(Finding::blocks) {
            self.saver =
                store::saver(options, &member.connections, &source.survey, &source.found, plan).await?;
        }
        Ok(Checked::Findings(findings))
    }
}

/// It reads the source alone, so that a target which is down does not keep it from being known.
pub async fn footprint_of_begun(member: &Member<'_>) -> Result<Footprint> {
    let (session, namespace, api) = (&member.session, member.namespace(), member.connections.source()?);
    let read = async {
        let _turn = session.scheduler.check().await?;
        let (survey, ()) = Survey::read(api, namespace, &Arc::default(), async { Ok(()) }).await?;
        let pins = recollect::pins(survey.journal.header().as_ref(), &survey.journal.units());
        let pins = Pins { chosen: member.connections.part.chosen.clone(), ..pins };
        let mut sides = Sides { source: Some(Departure::of(survey, Source::default())), ..Sides::default() };
        sides.read_source(session, namespace).await?;
        let plan = sides.plan(namespace, &pins).await?;
        sides.ensure_readable()?;
        let mut footprint = Footprint::of(namespace, &plan);
        footprint.is_begun = true;
        Ok(footprint)
    };
    session.until_stopped(read).await
}

/// So that the last look at the source does not name them again.
fn note_left_behind(session: &Session, findings: &[Finding]) {
    for finding in findings.iter().filter(|finding| finding.check == Check::LeftBehind) {
        session.outcomes.note_named(&finding.subjects);
    }
}

//! The move of one namespace: survey, plan, check, execute. It first settles what an earlier run has decided.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::Instant;
use tracing::info;

use super::parts::Part;
use super::preflight::{self, Aim, Destination, Retry, Sides, Verdict};
use super::recovery::{self, Seen, Unfinished};
use super::{Connections, remainder, sides, store};
use crate::check::left_behind::{self, Of};
use crate::check::{Check, Finding};
use crate::discover::{Source, Survey, probes};
use crate::execute::{Context, Driver, Ends, Fates, Saver, Session, recollect};
use crate::flags::Options;
use crate::model::Side;
use crate::model::capi::CLUSTER;
use crate::model::marks::MoveId;
use crate::model::table::Overrides;
use crate::plan::precedence::Footprint;
use crate::plan::{Pins, Plan};
use crate::protocol::ending::Units;
use crate::protocol::{Goal, Header, Reach, UnitRecord};
use crate::record_file::RecordFile;
use crate::report::Outcome;

/// A namespace that has waited longer than this for its turn is read and checked again.
const CHECK_HOLDS: Duration = Duration::from_secs(30);

/// Moves the namespace, going on from its `trial` if it has had one.
pub(super) async fn move_part(
    options: &Options,
    session: &Session,
    connections: &Connections,
    trial: Option<Trial>,
) -> Result<Outcome> {
    let mut attempt = Attempt::new(options, session, connections, Aim::Execute);
    let result = attempt.run(trial).await;
    // A signal before the first unit still has to settle what an earlier run left paused.
    if session.stop.is_cancelled() && !attempt.has_executed && session.locks.holds(Side::Source) {
        super::abort::give_up(session, connections.clone(), None).await?;
    }
    result
}

/// Runs the checks alone. It takes no lock, and writes nothing.
pub(super) async fn look(options: &Options, session: &Session, connections: &Connections) -> Result<Trial> {
    Attempt::new(options, session, connections, Aim::Check).prepare().await
}

/// That of a namespace which an earlier run has begun, from the source alone.
pub(super) async fn footprint(session: &Session, connections: &Connections) -> Result<Footprint> {
    let (api, Part { namespace, chosen, .. }) = (connections.source()?, &connections.part);
    let read = async {
        let _turn = session.scheduler.check().await?;
        let (survey, ()) = Survey::read(api, namespace, &Arc::default(), async { Ok(()) }).await?;
        let mut found = sides::read_source(session, &survey, None, namespace).await?;
        let pins = recollect::pins(survey.journal.header().as_ref(), &survey.journal.units());
        let plan = found.plan(api, namespace, &Pins { chosen: chosen.clone(), ..pins }).await?;
        if let Some(denial) = survey.denied.iter().chain(&found.denied.0).next() {
            bail!("{denial}");
        }
        let mut footprint = Footprint::of(namespace, &plan);
        footprint.is_begun = true;
        Ok(footprint)
    };
    session.until_stopped(read).await
}

/// What the checks make of a namespace.
pub(super) enum Trial {
    Passed(Box<Checked>),
    /// An earlier run has left something there, which only a run with the lock can judge.
    Begun(Option<Footprint>),
    Ended(Outcome),
}

/// A namespace that has passed its checks, as they saw it.
pub(super) struct Checked {
    at: Instant,
    sides: Sides,
    plan: Plan,
    footprint: Footprint,
    earlier: Option<Header>,
    records: Vec<UnitRecord>,
    saver: Option<Arc<Saver>>,
}

impl Trial {
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Passed(_) | Self::Begun(_) => Outcome::Done,
            Self::Ended(outcome) => *outcome,
        }
    }

    pub fn plan(&self) -> Option<&Plan> {
        match self {
            Self::Passed(checked) => Some(&checked.plan),
            Self::Begun(_) | Self::Ended(_) => None,
        }
    }

    pub fn footprint(&self) -> Option<&Footprint> {
        match self {
            Self::Passed(checked) => Some(&checked.footprint),
            Self::Begun(footprint) => footprint.as_ref(),
            Self::Ended(_) => None,
        }
    }
}

/// What has become of what earlier runs left.
enum Recovered {
    NotYet,
    NothingFound,
    /// Its journals are open, and this run goes on under them.
    Resumed(Fates),
    Ended,
}

/// It surveys again after each wait and each lock.
struct Attempt<'a> {
    options: &'a Options,
    session: &'a Session,
    connections: &'a Connections,
    aim: Aim,
    rules: Overrides,
    recovered: Recovered,
    /// The target has marks of this move, and perhaps nothing else tells of it.
    suspects_copies: bool,
    retry: Retry,
    has_executed: bool,
}

impl<'a> Attempt<'a> {
    fn new(options: &'a Options, session: &'a Session, connections: &'a Connections, aim: Aim) -> Self {
        Self {
            options,
            session,
            connections,
            aim,
            rules: Overrides::new(),
            recovered: Recovered::NotYet,
            suspects_copies: false,
            retry: Retry::default(),
            has_executed: false,
        }
    }

    fn namespace(&self) -> &'a str {
        &self.connections.part.namespace
    }

    async fn run(&mut self, mut earlier: Option<Trial>) -> Result<Outcome> {
        loop {
            let trial = match earlier.take() {
                Some(passed @ Trial::Passed(_)) => passed,
                _ => self.prepare().await?,
            };
            let checked = match trial {
                Trial::Passed(checked) if !self.options.dry_run => checked,
                ended => return Ok(ended.outcome()),
            };
            if let Some(outcome) = self.execute(*checked).await? {
                return Ok(outcome);
            }
        }
    }

    async fn prepare(&mut self) -> Result<Trial> {
        self.options.take_over.record.iter().try_for_each(|path| RecordFile::ensure_writable(path))?;
        loop {
            if let Some(trial) = self.round().await? {
                return Ok(trial);
            }
        }
    }

    /// `None` asks for another survey.
    async fn round(&mut self) -> Result<Option<Trial>> {
        let (session, namespace) = (self.session, self.namespace());
        let mut sides = session.until_stopped(self.survey()).await?;
        let (source, target) = (&sides.source, sides.target.as_ref().map(|target| &target.survey));
        let obstacles = sides::mismatches(session, namespace, Some(source), target);
        if !obstacles.is_empty() {
            // The journal in the way is another move's, so this one has not stopped midway.
            session.ledger.disown(namespace);
            obstacles.into_iter().for_each(|finding| session.recorder.finding(finding));
            return Ok(Some(Trial::Ended(Outcome::Refused)));
        }
        if let Err(error) = recovery::ensure_no_copy(source, &sides.found) {
            session.recorder.finding(error.downcast()?);
            return Ok(Some(Trial::Ended(Outcome::Refused)));
        }
        let has_traces = sides.surveys().iter().any(|side| side.has_traces())
            || recovery::has_marks(&sides.found, namespace)
            || self.suspects_copies;
        if has_traces && self.aim == Aim::Check {
            session.ledger.disown(namespace);
            return Ok(Some(Trial::Begun(footprint(session, self.connections).await.ok())));
        }
        let may_write = !self.options.dry_run;
        if has_traces && may_write && sides::lacks_lock(session, &sides.surveys()) {
            session.scheduler.reserve(namespace, source.journal.units().len());
            sides::lock(session, &sides.surveys(), namespace).await?;
            return Ok(None);
        }
        if let Some(header) = sides::header(Some(source), target).filter(|header| header.rules != self.rules)
        {
            self.rules = header.rules;
            return Ok(None);
        }
        if has_traces
            && may_write
            && sides.is_readable()
            && self.needs_recovery(&sides)
            && self.recover(&mut sides).await?
        {
            return Ok(None);
        }
        if matches!(self.recovered, Recovered::Ended) {
            sides.surveys().into_iter().for_each(Survey::forget_dying_journal);
            if !sides.source.can_be_locked() {
                let left: Vec<_> = sides.found.snapshot.of(CLUSTER).cloned().collect();
                let message = "has not moved, and its namespace is being deleted on the source";
                let remedy = "if its servers are to stay, pause it and take a backup with --no-pause now";
                let outcome = remainder::name_clusters(session, &left, message, remedy);
                return Ok(Some(Trial::Ended(outcome.unwrap_or(Outcome::Done))));
            }
        }
        self.check(sides).await
    }

    async fn survey(&self) -> Result<Sides> {
        let (session, api, namespace) = (self.session, self.connections.source()?, self.namespace());
        let _turn = session.scheduler.check().await?;
        let _busy = session.recorder.busy("reading both sides");
        let source = Survey::read(api, namespace, &session.ledger, async {
            let table = session.table.resumed(&self.rules);
            let (found, unsteady, is_admin) = tokio::join!(
                Source::read(api, namespace, &table),
                preflight::unsteady(session, api),
                probes::may_do_anything(api)
            );
            Ok((found?, unsteady, is_admin?))
        });
        let target = async {
            let Some(api) = &self.connections.target else { return Ok(None) };
            Destination::read(session, api, namespace).await.map(Some)
        };
        // Not `try_join`: a side that answers may hold a journal, which decides the exit code.
        let (source, target) = tokio::join!(source, target);
        let ((source, (found, unsteady, is_admin)), target) = (source?, target?);
        Ok(Sides { source, found, target, unsteady, is_admin })
    }

    fn needs_recovery(&self, sides: &Sides) -> bool {
        let has_journal = sides.surveys().iter().any(|side| side.can_be_locked() && !side.journal.is_empty());
        match self.recovered {
            Recovered::NotYet => true,
            // A new header would say that no unit was ever committed.
            Recovered::Resumed(_) => sides.source.journal.header().is_none(),
            Recovered::NothingFound | Recovered::Ended => has_journal,
        }
    }

    /// Settles what earlier runs have decided, in their scope. Returns whether there was anything.
    async fn recover(&mut self, sides: &mut Sides) -> Result<bool> {
        let (session, namespace) = (self.session, self.namespace());
        let Some(target) = sides.target.as_ref().map(|target| &target.survey) else { return Ok(false) };
        let found =
            Unfinished::find(session, namespace, Some((&sides.source, &mut sides.found)), Some(target));
        let Some(unfinished) = found.await? else {
            self.recovered = Recovered::NothingFound;
            return recovery::lower_leftover_fences(&sides.surveys(), namespace).await.map(|()| false);
        };
        info!("going on with the unfinished {} of namespace {namespace}", unfinished.header.purpose);
        let seen = Seen { source: Some((&sides.source, &sides.found.catalog)), target: Some(target) };
        self.recovered = match unfinished.is_resumable(&sides.source, target) {
            true => Recovered::Resumed(unfinished.recover(session, namespace, seen).await?),
            false => {
                session.scheduler.reserve(namespace, 0);
                unfinished.abort(session, namespace, seen).await.map(|()| Recovered::Ended)?
            }
        };
        Ok(true)
    }

    async fn check(&mut self, mut sides: Sides) -> Result<Option<Trial>> {
        let (options, session, namespace) = (self.options, self.session, self.namespace());
        let chosen = &self.connections.part.chosen;
        let earlier = sides::header(Some(&sides.source), sides.target.as_ref().map(|target| &target.survey));
        let records = recollect::records(sides.surveys().into_iter().map(|side| &side.journal));
        let pins = Pins { chosen: chosen.clone(), ..recollect::pins(earlier.as_ref(), &records) };
        let plan = sides.found.plan(&sides.source.api, namespace, &pins).await?;
        let is_empty = match chosen {
            Some(_) => plan.units.is_empty(),
            None => !plan.objects().any(|object| object.key.namespace == namespace),
        };
        if is_empty && earlier.is_none() && sides.is_readable() {
            return Ok(self.nothing_to_move(&mut sides, &plan).await?.map(Trial::Ended));
        }

        let findings = preflight::check(options, session, &mut sides, (&plan, &pins), namespace);
        let busy = session.recorder.busy("running the checks");
        let findings = session.until_stopped(findings).await?;
        drop(busy);
        if earlier.is_none() && self.may_suspect() && has_copies(&sides, namespace) {
            self.suspects_copies = true;
            return Ok(None);
        }
        session.recorder.planned(&plan);
        session.outcomes.note_named(plan.shared_objects().map(|object| &object.key));
        note_left_behind(session, &findings);
        match self.retry.judge(options, session, findings).await? {
            Verdict::LookAgain => return Ok(None),
            Verdict::Refused => return Ok(Some(Trial::Ended(Outcome::Refused))),
            Verdict::Go => (sides.found.snapshot, sides.found.others) = Default::default(),
        }
        if sides.target.is_none() {
            return Ok(Some(Trial::Ended(Outcome::Done)));
        }
        let saver = store::saver(options, self.connections, &sides.source, &sides.found, &plan).await?;
        let footprint =
            if options.scope.all_namespaces { Footprint::of(namespace, &plan) } else { Footprint::default() };
        let checked = Checked { at: Instant::now(), sides, plan, footprint, earlier, records, saver };
        Ok(Some(Trial::Passed(Box::new(checked))))
    }

    /// `None` asks for new checks.
    async fn execute(&mut self, checked: Checked) -> Result<Option<Outcome>> {
        let (session, namespace) = (self.session, self.namespace());
        let Checked { at, sides, plan, earlier, records, saver, .. } = checked;
        let (source, found, Some(target)) = (&sides.source, &sides.found, &sides.target) else {
            return Ok(Some(Outcome::Done));
        };
        if earlier.is_none() {
            session.scheduler.reserve(namespace, 0);
        }
        if earlier.is_none() && !plan.units.is_empty() && session.has_failed_enough() {
            return Ok(Some(Outcome::Failed));
        }
        // A namespace that was being deleted has gone since, and its successor needs a real journal.
        if at.elapsed() > CHECK_HOLDS || target.survey.is_lost() {
            return Ok(None);
        }
        if sides::lock(session, &sides.surveys(), namespace).await? {
            self.recovered = Recovered::NotYet;
            return Ok(None);
        }
        let chosen = self.connections.part.chosen.clone();
        let begun = Header { source: source.identity.clone(), chosen, ..earlier.unwrap_or_default() };
        let header = target.opening_header(session, begun, &found.catalog, &plan, namespace);
        let ends =
            Ends { source: Reach::Seen((source, &found.catalog)), target: Reach::Seen(&target.survey) };
        let cx = Context { saver, ..Context::new(session, ends, namespace, header, &records, &plan) };
        self.drive(cx, &sides).await.map(Some)
    }

    async fn drive(&mut self, cx: Context<'_>, sides: &Sides) -> Result<Outcome> {
        let fates = match std::mem::replace(&mut self.recovered, Recovered::Ended) {
            Recovered::Resumed(fates) => fates,
            Recovered::NotYet | Recovered::NothingFound | Recovered::Ended => Fates::new(),
        };
        self.has_executed = true;
        if Driver::new(cx, fates).run(Goal::Finish).await? != Units::AtRest {
            return Ok(Outcome::Failed);
        }
        let is_whole_namespace = self.connections.part.chosen.is_none() && !self.options.scope.all_namespaces;
        if !is_whole_namespace {
            return Ok(Outcome::Done);
        }
        let (left, ()) = tokio::join!(
            remainder::name_all(
                self.session,
                &sides.source.api,
                &sides.found.catalog,
                Some(self.namespace())
            ),
            self.session.locks.release_both()
        );
        Ok(left?.unwrap_or(Outcome::Done))
    }

    fn may_suspect(&self) -> bool {
        matches!(self.recovered, Recovered::NotYet) && !self.suspects_copies && !self.options.dry_run
    }

    /// A source that was emptied, with both journals deleted, looks like this too.
    async fn nothing_to_move(&mut self, sides: &mut Sides, plan: &Plan) -> Result<Option<Outcome>> {
        if let Some(target) =
            sides.target.as_ref().filter(|target| self.may_suspect() && target.survey.namespace.is_some())
        {
            let found = Unfinished::find(
                self.session,
                self.namespace(),
                Some((&sides.source, &mut sides.found)),
                Some(&target.survey),
            );
            if self.session.until_stopped(found).await?.is_some() {
                self.suspects_copies = true;
                return Ok(None);
            }
        }
        let left = left_behind::findings(plan, sides.found.seen(), Of::Move);
        note_left_behind(self.session, &left);
        left.into_iter().for_each(|finding| self.session.recorder.finding(finding));
        if matches!(self.recovered, Recovered::Resumed(_) | Recovered::Ended) {
            return Ok(Some(Outcome::Done));
        }
        Ok(Some(Outcome::NothingToDo))
    }
}

fn has_copies(sides: &Sides, namespace: &str) -> bool {
    let move_id = MoveId::new(&sides.source.identity, namespace);
    let mut on_target = sides.target.iter().flat_map(|target| target.offered.snapshot.iter());
    on_target.any(|object| move_id.has_made(object))
}

/// So that the last look at the source does not name them again.
fn note_left_behind(session: &Session, findings: &[Finding]) {
    for finding in findings.iter().filter(|finding| finding.check == Check::LeftBehind) {
        session.outcomes.note_named(&finding.subjects);
    }
}

//! `move`: survey, plan, check, execute. It first settles what an earlier run has decided.

use std::collections::BTreeSet;

use anyhow::Result;
use tracing::info;

use super::preflight::{self, Aim, Destination, Retry, Sides, Verdict};
use super::recovery::{self, Seen, Unfinished};
use super::{Connections, Need, parts, remainder, sides, store};
use crate::api::Side;
use crate::check::left_behind::{self, Of};
use crate::discover::{self, Source, Survey, probes};
use crate::execute::{Context, Driver, Ends, Fates, Session, recollect};
use crate::flags::Options;
use crate::model::Snapshot;
use crate::model::capi::CLUSTER;
use crate::model::marks::MoveId;
use crate::model::table::Overrides;
use crate::plan::{Pins, Plan};
use crate::protocol::ending::Units;
use crate::protocol::{Goal, Header, Reach};
use crate::record_file::RecordFile;
use crate::report::{Outcome, PlanReport};

pub async fn move_scope(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let mut parts = parts::on_source(options, session, connections).await?;
    let moving = async |part: &Connections| move_part(options, session, part).await;
    if !options.scope.all_namespaces || options.dry_run {
        return parts::each(options, session, connections, parts, moving).await;
    }
    // What a stop has left paused does not wait for the checks of other namespaces.
    let begun = parts.extract_if(.., |part| part.is_begun).collect();
    let mut outcome = parts::each(options, session, connections, begun, moving).await?;
    if session.has_stopped_midway() {
        return Ok(outcome);
    }
    let planned = session.recorder.edit(|report| report.plan.clone());
    let checking = async |part: &Connections| Attempt::new(options, session, part, Aim::Check).run().await;
    if parts::each(options, session, connections, parts.clone(), checking).await? == Outcome::Refused {
        return Ok(outcome.max(Outcome::Refused));
    }
    session.recorder.edit(|report| report.plan = planned);
    // A class or an identity leaves the source only once the Clusters of every namespace have.
    parts.retain(|part| part.has_clusters);
    outcome = outcome.max(parts::each(options, session, connections, parts, moving).await?);
    if options.scope.is_narrowed() || outcome > Outcome::Done || session.has_stopped_midway() {
        return Ok(outcome);
    }
    let mut rest = parts::on_source(options, session, connections).await?;
    rest.retain(|part| !part.has_clusters);
    outcome = outcome.max(parts::each(options, session, connections, rest, moving).await?);
    if outcome > Outcome::Done || session.has_stopped_midway() {
        return Ok(outcome);
    }
    let source = connections.source()?;
    let catalog = discover::catalog(source, &session.table, |_| true).await?;
    Ok(remainder::name_all(session, source, &catalog, None).await?.unwrap_or(outcome))
}

pub(super) async fn move_part(
    options: &Options,
    session: &Session,
    connections: &Connections,
) -> Result<Outcome> {
    let mut attempt = Attempt::new(options, session, connections, Aim::Execute);
    let result = attempt.run().await;
    // A signal before the first unit still has to settle what an earlier run left paused.
    if session.stop.is_cancelled() && !attempt.has_executed && session.locks.holds(Side::Source) {
        super::abort::give_up(session, connections.clone()).await?;
    }
    result
}

/// What has become of what earlier runs left.
enum Recovered {
    NotYet,
    NothingFound,
    /// Its journals are open, and this run goes on under them.
    Resumed(Fates),
    Ended,
}

/// The move of one namespace. It surveys again after each wait and each lock.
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

    async fn run(&mut self) -> Result<Outcome> {
        self.options.take_over.record.iter().try_for_each(|path| RecordFile::ensure_writable(path))?;
        loop {
            if let Some(outcome) = self.round().await? {
                return Ok(outcome);
            }
        }
    }

    /// `None` asks for another survey.
    async fn round(&mut self) -> Result<Option<Outcome>> {
        let (session, namespace) = (self.session, self.namespace());
        let mut sides = session.until_stopped(self.survey()).await?;
        let (source, target) = (&sides.source, sides.target.as_ref().map(|target| &target.survey));
        let obstacles = sides::mismatches(Some(source), target);
        if !obstacles.is_empty() {
            // The journal in the way is another move's, so this one has not stopped midway.
            session.ledger.disown(namespace);
            obstacles.into_iter().for_each(|finding| session.recorder.finding(finding));
            return Ok(Some(Outcome::Refused));
        }
        if let Err(error) = recovery::ensure_no_copy(source, &sides.found) {
            session.recorder.finding(error.downcast()?);
            return Ok(Some(Outcome::Refused));
        }
        let has_traces = sides.surveys().iter().any(|side| side.has_traces())
            || recovery::has_marks(&sides.found, namespace)
            || self.suspects_copies;
        if has_traces && self.aim == Aim::Check {
            session.ledger.disown(namespace);
            return Ok(Some(Outcome::Done));
        }
        let may_write = !self.options.dry_run;
        if has_traces && may_write && sides::lacks_lock(session, &sides.surveys()) {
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
                return Ok(Some(
                    remainder::name_clusters(session, &left, message, remedy).unwrap_or(Outcome::Done),
                ));
            }
        }
        self.check_and_execute(sides).await
    }

    async fn survey(&self) -> Result<Sides> {
        let (session, api, namespace) = (self.session, self.connections.source()?, self.namespace());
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
        info!("taking up the unfinished {} of {namespace}", unfinished.header.purpose);
        let seen = Seen { source: Some((&sides.source, &sides.found.catalog)), target: Some(target) };
        self.recovered = match unfinished.is_resumable(&sides.source, target) {
            true => Recovered::Resumed(unfinished.recover(session, namespace, seen).await?),
            false => unfinished.abort(session, namespace, seen).await.map(|()| Recovered::Ended)?,
        };
        Ok(true)
    }

    async fn check_and_execute(&mut self, mut sides: Sides) -> Result<Option<Outcome>> {
        let (options, session, namespace) = (self.options, self.session, self.namespace());
        let chosen = &self.connections.part.chosen;
        let earlier = sides::header(Some(&sides.source), sides.target.as_ref().map(|target| &target.survey));
        let records = recollect::records(sides.surveys().into_iter().map(|side| &side.journal));
        let pins = Pins { chosen: chosen.clone(), ..recollect::pins(earlier.as_ref(), &records) };
        let mut plan = sides.found.plan(&sides.source.api, namespace, &pins).await?;
        let is_empty = match chosen {
            Some(_) => plan.units.is_empty(),
            None => !plan.objects().any(|object| object.key.namespace == namespace),
        };
        if is_empty && earlier.is_none() && sides.is_readable() {
            return self.nothing_to_move(&mut sides, &plan).await;
        }

        let findings = preflight::check(options, session, &mut sides, (&plan, &pins), namespace);
        let findings = session.until_stopped(findings).await?;
        if earlier.is_none() && self.may_suspect() && has_copies(&sides, namespace) {
            self.suspects_copies = true;
            return Ok(None);
        }
        session.recorder.edit(|report| report.plan = Some(PlanReport::from(&plan)));
        match self.retry.judge(options, session, findings).await? {
            Verdict::LookAgain => return Ok(None),
            Verdict::Refused => return Ok(Some(Outcome::Refused)),
            Verdict::Go => sides.found.snapshot = Snapshot::default(),
        }
        let (source, found, Some(target)) = (&sides.source, &sides.found, &sides.target) else {
            return Ok(Some(Outcome::Done));
        };
        let saver = store::saver(options, self.connections, source, found, &plan).await?;
        if options.dry_run || self.aim == Aim::Check {
            return Ok(Some(Outcome::Done));
        }
        // The namespace that was being deleted has gone since, and its successor needs a real journal.
        if target.survey.is_lost() {
            return Ok(None);
        }
        if sides::lock(session, &sides.surveys(), namespace).await? {
            self.recovered = Recovered::NotYet;
            return Ok(None);
        }
        let begun =
            Header { source: source.identity.clone(), chosen: chosen.clone(), ..earlier.unwrap_or_default() };
        let header = target.opening_header(session, begun, &found.catalog, &plan, namespace);
        plan.keep_only_outlines();
        let ends =
            Ends { source: Reach::Seen((source, &found.catalog)), target: Reach::Seen(&target.survey) };
        let cx = Context { saver, ..Context::new(session, ends, namespace, header, &records, &plan) };
        self.execute(cx, &sides).await.map(Some)
    }

    async fn execute(&mut self, cx: Context<'_>, sides: &Sides) -> Result<Outcome> {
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
        left.into_iter().for_each(|finding| self.session.recorder.finding(finding));
        if matches!(self.recovered, Recovered::Resumed(_) | Recovered::Ended) {
            return Ok(Some(Outcome::Done));
        }
        let others: BTreeSet<_> =
            sides.found.elsewhere.iter().map(|cluster| cluster.key.namespace.clone()).collect();
        self.session.recorder.edit(|report| report.other_namespaces = others.into_iter().collect());
        Ok(Some(Outcome::NothingToDo))
    }
}

fn has_copies(sides: &Sides, namespace: &str) -> bool {
    let move_id = MoveId::new(&sides.source.identity, namespace);
    let mut on_target = sides.target.iter().flat_map(|target| target.offered.snapshot.iter());
    on_target.any(|object| move_id.has_made(object))
}

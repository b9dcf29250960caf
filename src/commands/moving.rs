//! `move`: survey, plan, check, execute. It first settles what an earlier run has decided.

use std::collections::BTreeSet;

use anyhow::Result;
use tracing::info;

use super::patience::{Patience, Verdict};
use super::preflight::{self, Destination, Sides};
use super::survey::{self, Survey};
use super::{Connections, Need, parts, store};
use crate::api::Side;
use crate::cli::args::Options;
use crate::discover::{Source, probes};
use crate::execute::{Mover, Session, alone};
use crate::journal::proof::Proof;
use crate::journal::{Header, Phase, Purpose};
use crate::model::Snapshot;
use crate::model::table::Overrides;
use crate::plan::Plan;
use crate::report::{Outcome, PlanReport};

pub async fn move_scope(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let mut parts = parts::on_source(options, session, connections).await?;
    let moving = async |part: &Connections| move_part(options, session, part).await;
    if !options.scope.all_namespaces || options.dry_run {
        return parts::each(options, session, connections, parts, moving).await;
    }
    let is_stopped = || session.recorder.edit(|report| report.needs_another_run());
    // What a stop has left paused does not wait for the checks of other namespaces.
    let begun = parts.extract_if(.., |part| part.is_begun).collect();
    let mut outcome = parts::each(options, session, connections, begun, moving).await?;
    if is_stopped() {
        return Ok(outcome);
    }
    let planned = session.recorder.edit(|report| report.plan.clone());
    let checking = async |part: &Connections| attempt(options, session, part, true, &mut false).await;
    if parts::each(options, session, connections, parts.clone(), checking).await? == Outcome::Refused {
        return Ok(outcome.max(Outcome::Refused));
    }
    session.recorder.edit(|report| report.plan = planned);
    // A class or an identity leaves the source only once the Clusters of every namespace have.
    parts.retain(|part| part.has_clusters);
    outcome = outcome.max(parts::each(options, session, connections, parts, moving).await?);
    if options.scope.is_narrowed() || outcome > Outcome::Done || is_stopped() {
        return Ok(outcome);
    }
    let mut rest = parts::on_source(options, session, connections).await?;
    rest.retain(|part| !part.has_clusters);
    Ok(outcome.max(parts::each(options, session, connections, rest, moving).await?))
}

pub(super) async fn move_part(
    options: &Options,
    session: &Session,
    connections: &Connections,
) -> Result<Outcome> {
    let mut executed = false;
    let result = attempt(options, session, connections, false, &mut executed).await;
    // A signal before the first unit still has to settle what an earlier run left paused.
    if session.stop.is_cancelled() && !executed && session.locks.holds(Side::Source) {
        super::abort::give_up(session, connections.clone()).await?;
    }
    result
}

/// With `only_check`, it ends after the preflight, and passes over a move that has begun.
async fn attempt(
    options: &Options,
    session: &Session,
    connections: &Connections,
    only_check: bool,
    executed: &mut bool,
) -> Result<Outcome> {
    let (namespace, chosen) = (&connections.part.namespace, &connections.part.chosen);
    let (mut recovered, mut stuck, mut rules, mut patience) =
        (false, BTreeSet::new(), Overrides::new(), Patience::default());
    options.take_over.record.iter().try_for_each(|path| Proof::ensure_writable(path))?;
    loop {
        let mut sides = session.until_stopped(read(session, connections, &rules)).await?;
        let target = sides.target.as_ref().map(|target| &target.survey);
        let surveys: Vec<_> = [&sides.source.0].into_iter().chain(target).collect();
        let obstacles = survey::mismatches(Some(&sides.source.0), target);
        if !obstacles.is_empty() {
            // The journal in the way is another move's, so this one has not stopped midway.
            session.recorder.edit(|report| report.unfinished = false);
            obstacles.into_iter().for_each(|finding| session.recorder.finding(finding));
            return Ok(Outcome::Refused);
        }
        let traces = surveys.iter().any(|side| side.has_traces());
        if traces && only_check {
            session.recorder.edit(|report| report.unfinished = false);
            return Ok(Outcome::Done);
        }
        if traces && !options.dry_run && survey::lacks_lock(session, &surveys) {
            survey::lock(session, &surveys, namespace).await?;
            continue;
        }
        let begun = survey::header(Some(&sides.source.0), target);
        if let Some(header) = begun.as_ref().filter(|header| header.rules != rules) {
            rules.clone_from(&header.rules);
            continue;
        }
        let has_journal = surveys.iter().any(|side| !side.journal.is_empty());
        session.recorder.edit(|report| report.unfinished = has_journal);

        // What an earlier run has decided is settled in that run's scope, whatever this one's is.
        let recovering = begun.filter(|_| !options.dry_run && !recovered && sides.is_readable());
        let scope = recovering.as_ref().map_or(chosen, |header| &header.chosen);
        let pins = survey::pins(&sides.source.0, target, scope.clone());
        let mut plan = sides.source.1.plan(&sides.source.0.api, namespace, &pins).await?;
        if let Some(header) = recovering {
            recovered = true;
            stuck = recover(session, &sides, header, &plan, namespace).await?;
            continue;
        }
        let is_empty = match chosen {
            Some(_) => plan.units.is_empty(),
            None => !plan.objects().any(|object| &object.key.namespace == namespace),
        };
        if is_empty && !has_journal && sides.is_readable() {
            return Ok(nothing_to_move(session, &sides.source.1, recovered));
        }

        let findings = preflight::check(options, session, &mut sides, (&plan, &pins), namespace);
        let findings = session.until_stopped(findings).await?;
        session.recorder.edit(|report| report.plan = Some(PlanReport::from(&plan)));
        match patience.judge(options, session, findings).await? {
            Verdict::LookAgain => continue,
            Verdict::Refused => return Ok(Outcome::Refused),
            Verdict::Go => sides.source.1.snapshot = Snapshot::default(),
        }
        let ((source, found), Some(target)) = (&sides.source, &sides.target) else {
            return Ok(Outcome::Done);
        };
        let saver = store::saver(options, connections, source, found).await?;
        if options.dry_run || only_check {
            return Ok(Outcome::Done);
        }
        if survey::lock(session, &[source, &target.survey], namespace).await? {
            recovered = false;
            continue;
        }
        let earlier = survey::header(Some(source), Some(&target.survey));
        let begun =
            Header { source: source.identity.clone(), chosen: chosen.clone(), ..earlier.unwrap_or_default() };
        let header = target.opening_header(session, begun, &found.catalog, &plan, namespace);
        plan.keep_only_outlines();
        let ends = [source.end(), target.survey.end()];
        let mut mover = Mover::new(session, ends, namespace, &found.catalog, header, &plan);
        mover.inherit_stuck(stuck);
        mover.saver = saver;
        *executed = true;
        return Ok(if mover.run().await? { Outcome::Done } else { Outcome::Failed });
    }
}

async fn read(session: &Session, connections: &Connections, rules: &Overrides) -> Result<Sides> {
    let (api, namespace) = (connections.source()?, &connections.part.namespace);
    let source = Survey::read(session, api, namespace, async {
        let table = session.table.resumed(rules);
        let (source, unsteady, almighty) = tokio::join!(
            Source::read(api, namespace, &table),
            preflight::unsteady(session, api),
            probes::may_do_anything(api)
        );
        Ok((source?, unsteady, almighty?))
    });
    let target = async {
        let Some(api) = &connections.target else { return Ok(None) };
        Destination::read(session, api, namespace).await.map(Some)
    };
    // Not `try_join`: a side that answers may hold a journal, which decides the exit code.
    let (source, target) = tokio::join!(source, target);
    let ((survey, (source, unsteady, almighty)), target) = (source?, target?);
    Ok(Sides { source: (survey, source), target, unsteady, almighty })
}

/// Settles what earlier runs have decided, and returns the units that are stuck.
async fn recover(
    session: &Session,
    sides: &Sides,
    header: Header,
    plan: &Plan,
    namespace: &str,
) -> Result<BTreeSet<String>> {
    let (source, found) = &sides.source;
    info!("taking up the unfinished {} of {namespace}", header.purpose);
    let Some(target) = sides.target.as_ref().filter(|_| header.purpose == Purpose::Move) else {
        return alone::source(session, source.end(), namespace, &found.catalog, plan)
            .await
            .map(|()| BTreeSet::new());
    };
    let ending = header.phase != Phase::Open;
    let mover =
        Mover::new(session, [source.end(), target.survey.end()], namespace, &found.catalog, header, plan);
    mover.recover(false).await?;
    if ending {
        mover.settle().await?;
    }
    Ok(mover.stuck_units())
}

fn nothing_to_move(session: &Session, source: &Source, recovered: bool) -> Outcome {
    if recovered {
        return Outcome::Done;
    }
    let others: BTreeSet<_> = source.elsewhere.iter().map(|cluster| cluster.key.namespace.clone()).collect();
    session.recorder.edit(|report| report.other_namespaces = others.into_iter().collect());
    Outcome::NothingToDo
}

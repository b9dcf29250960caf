//! `move`: survey, plan, check, execute. It first settles what an earlier run has decided.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::time::sleep;
use tracing::info;

use super::Connections;
use super::preflight::{self, Sides};
use super::survey::{self, Survey};
use crate::api::Side;
use crate::check::{Check, Finding, compatibility, conflicts};
use crate::cli::args::Options;
use crate::discover::{Source, Target, probes};
use crate::execute::{Mover, Session};
use crate::journal::{Header, Phase};
use crate::model::marks::Brand;
use crate::plan::Plan;
use crate::report::{Outcome, PlanReport};

const RECHECK: Duration = Duration::from_secs(1);
/// An undo deletes the namespace that it made, which takes the target some seconds.
const NAMESPACE_DELETION: Duration = Duration::from_secs(60);

pub async fn move_namespace(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = Connections::open(options, session, false).await?;
    let mut executed = false;
    let result = attempt(options, session, &connections, &mut executed).await;
    // A signal before the first unit still has to settle what an earlier run left paused.
    if session.stop.is_cancelled() && !executed && session.locks.holds(Side::Source) {
        super::abort::give_up(session, connections).await?;
    }
    result
}

async fn attempt(
    options: &Options,
    session: &Session,
    connections: &Connections,
    executed: &mut bool,
) -> Result<Outcome> {
    let namespace = &connections.namespace;
    let (mut recovered, mut stuck, mut waiting) = (false, BTreeSet::new(), None);
    loop {
        let mut sides = session.until_stopped(read(options, session, connections)).await?;
        let target = sides.target.as_ref().map(|(survey, _)| survey);
        let surveys: Vec<_> = [&sides.source.0].into_iter().chain(target).collect();
        let obstacles = obstacles(&sides);
        if !obstacles.is_empty() {
            // The journal in the way is another move's, so this one has not stopped midway.
            session.recorder.edit(|report| report.unfinished = false);
            return Ok(refuse(session, obstacles));
        }
        let traces = surveys.iter().any(|side| side.has_traces());
        if traces && !options.dry_run && survey::lacks_lock(session, &surveys) {
            survey::lock(session, &surveys, namespace).await?;
            continue;
        }
        let has_journal = surveys.iter().any(|side| !side.journal.is_empty());
        session.recorder.edit(|report| report.unfinished = has_journal);
        let plan = survey::plan(&sides.source.0, &mut sides.source.1, target, namespace).await?;

        if has_journal
            && !options.dry_run
            && !std::mem::replace(&mut recovered, true)
            && let Some(left) = recover(session, &sides, &plan, namespace).await?
        {
            stuck = left;
            continue;
        }
        if !has_journal
            && sides.is_readable()
            && !plan.objects().any(|object| &object.key.namespace == namespace)
        {
            return Ok(nothing_to_move(session, &sides.source.1, recovered));
        }

        let findings = session.until_stopped(preflight::check(options, &mut sides, &plan, namespace)).await?;
        session.recorder.edit(|report| report.plan = Some(PlanReport::from(&plan)));
        let blocking: Vec<_> = findings.iter().filter(|finding| finding.blocks()).collect();
        let waited = waiting.map_or(Duration::ZERO, |since: Instant| since.elapsed());
        if let Some(first) =
            blocking.first().filter(|_| blocking.iter().all(|f| waited < patience(options, f.check)))
        {
            if waiting.is_none() {
                info!("waiting, since {first}");
            }
            waiting.get_or_insert_with(Instant::now);
            session.until_stopped(async { Ok(sleep(RECHECK).await) }).await?;
            continue;
        }
        if !blocking.is_empty() {
            return Ok(refuse(session, findings));
        }
        findings.into_iter().for_each(|finding| session.recorder.finding(finding));
        let Some((target, offered)) = sides.target.as_ref().filter(|_| !options.dry_run) else {
            return Ok(Outcome::Done);
        };
        let (source, catalog) = (&sides.source.0, &sides.source.1.catalog);
        if survey::lock(session, &[source, target], namespace).await? {
            recovered = false;
            continue;
        }
        let header = opening_header(&sides, (target, offered), &plan, namespace);
        let mover = Mover::new(session, [source.end(), target.end()], namespace, catalog, header, &plan);
        mover.inherit_stuck(stuck);
        *executed = true;
        return Ok(if mover.run().await? { Outcome::Done } else { Outcome::Failed });
    }
}

async fn read(options: &Options, session: &Session, connections: &Connections) -> Result<Sides> {
    let (namespace, limits) = (&connections.namespace, &options.limits);
    let window = if session.skips(Check::ApiStable) { Duration::ZERO } else { limits.stable_for };
    let api = connections.source.as_ref().context("a move needs a source")?;
    let source = Survey::read(session, api, namespace, async {
        let steady = probes::steady(api, window, limits.retry_budget);
        let (source, steady, almighty) =
            tokio::join!(Source::read(api, namespace), steady, probes::may_do_anything(api));
        Ok((source?, steady, almighty?))
    });
    let target = async {
        let Some(api) = &connections.target else { return Ok(None) };
        let more = async {
            let steady = probes::steady(api, window, limits.retry_budget);
            let (target, steady, almighty) =
                tokio::join!(Target::read(api), steady, probes::may_do_anything(api));
            Ok((target?, steady, almighty?))
        };
        Survey::read(session, api, namespace, more).await.map(Some)
    };
    // Not `try_join`: a side that answers may hold a journal, which decides the exit code.
    let (source, target) = tokio::join!(source, target);
    let ((survey, (source, steady, almighty)), target) = (source?, target?);
    let mut sides = Sides {
        source: (survey, source),
        target: None,
        unsteady: steady.err().into_iter().collect(),
        almighty: [almighty, false],
    };
    if let Some((survey, (target, steady, almighty))) = target {
        sides.target = Some((survey, target));
        sides.unsteady.extend(steady.err());
        sides.almighty[1] = almighty;
    }
    Ok(sides)
}

/// What rules out even taking the lock.
fn obstacles(sides: &Sides) -> Vec<Finding> {
    let (source, target) = (&sides.source.0, sides.target.as_ref().map(|(survey, _)| survey));
    let (from, to) = (Some(source.identity.as_str()), target.map(|target| target.identity.as_str()));
    if from == to {
        return vec![compatibility::same_cluster()];
    }
    [source].into_iter().chain(target).filter_map(|side| side.foreign_journal(from, to)).collect()
}

/// Settles what earlier runs have decided. If there was any, returns the units that are stuck.
async fn recover(
    session: &Session,
    sides: &Sides,
    plan: &Plan,
    namespace: &str,
) -> Result<Option<BTreeSet<String>>> {
    let ((source, found), Some((target, _))) = (&sides.source, &sides.target) else { return Ok(None) };
    let Some(header) = survey::header(Some(source), Some(target)).filter(|_| sides.is_readable()) else {
        return Ok(None);
    };
    let ending = header.phase != Phase::Open;
    info!("taking up the unfinished move of {namespace}");
    let mover = Mover::new(session, [source.end(), target.end()], namespace, &found.catalog, header, plan);
    mover.recover(false).await?;
    if ending {
        mover.settle(false).await?;
    }
    Ok(Some(mover.stuck_units()))
}

fn opening_header(
    sides: &Sides,
    (target, offered): (&Survey, &Target),
    plan: &Plan,
    namespace: &str,
) -> Header {
    let (source, found) = &sides.source;
    let mut header = survey::header(Some(source), Some(target)).unwrap_or_default();
    (header.source, header.target) = (source.identity.clone(), target.identity.clone());
    header.kinds.extend(
        found.catalog.kinds().filter(|kind| offered.catalog.serves(kind)).map(|kind| (**kind).clone()),
    );
    header.shared.extend(plan.shared_objects().map(|object| object.key.clone()));
    let brand = Brand::shared(&source.identity, namespace);
    let namesakes = conflicts::namesakes(plan, &offered.snapshot, &brand, |object| header.spares(object));
    header
        .found
        .extend(namesakes.into_iter().map(|(_, existing)| existing.uid().to_owned()).collect::<Vec<_>>());
    header.created_namespaces.extend(offered.missing_namespaces().cloned());
    header
}

fn nothing_to_move(session: &Session, source: &Source, recovered: bool) -> Outcome {
    if recovered {
        return Outcome::Done;
    }
    let others: BTreeSet<_> = source.elsewhere.iter().map(|cluster| cluster.key.namespace.clone()).collect();
    session.recorder.edit(|report| report.other_namespaces = others.into_iter().collect());
    Outcome::NothingToDo
}

fn refuse(session: &Session, findings: Vec<Finding>) -> Outcome {
    findings.into_iter().for_each(|finding| session.recorder.finding(finding));
    Outcome::Refused
}

/// How long a failing check is given to clear by itself.
fn patience(options: &Options, check: Check) -> Duration {
    match check {
        Check::Provisioning | Check::InFlight | Check::Deleting => options.limits.wait_ready,
        Check::Webhook => options.limits.webhook_timeout,
        Check::Namespace => NAMESPACE_DELETION,
        _ => Duration::ZERO,
    }
}

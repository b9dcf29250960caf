//! `status`: where each Cluster of an unfinished move stands, and what would become of it. It only reads.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use tracing::warn;

use super::census::Census;
use super::recovery::{Seen, Unfinished};
use super::{Connections, Need, parts, sides, stash};
use crate::command_line::CommandLine;
use crate::discover::Survey;
use crate::execute::{Session, Sight, recollect, report_outlook};
use crate::flags::{Options, Status};
use crate::journal::lock;
use crate::model::Catalog;
use crate::model::Side;
use crate::model::capi::CLUSTER;
use crate::plan::Plan;
use crate::protocol::ending::Standing;
use crate::protocol::{Header, Purpose, Stage};
use crate::report::{Outcome, Work};
use crate::sync::Locked;

pub async fn status(flags: &Status, options: &Options, session: &Session) -> Result<Outcome> {
    let connections = Connections::open(options, session, Need::IfFound).await?;
    let _busy = session.recorder.busy("reading the journals");
    let connections = stash::with_stashed_target(options, session, connections).await?;
    let parts = parts::unfinished(options, session, &connections).await?;
    let mut work = Vec::new();
    let show =
        async |part: &Connections| session.until_stopped(show(session, &mut part.clone(), &mut work)).await;
    let outcome = parts::in_turn(options, session, &connections, parts, show).await;
    let watched = session.until_stopped(watch_locks(&connections, &mut work)).await;
    let is_at_rest = work.iter().all(|work| work.purpose.is_none() && !work.is_alive());
    session.recorder.edit(|report| report.work = work);
    let outcome = watched.and(outcome)?;
    let has_two_managers = Census { options, session, connections: &connections }.take().await?;

    let unread = connections.unread.locked().first().copied();
    match unread {
        _ if flags.exit_code && (has_two_managers || !is_at_rest) => Ok(Outcome::Stopped),
        Some(side) if flags.exit_code => {
            bail!("the {side} could not be read, so it may have something unfinished")
        }
        _ => connections.unless_source_refused(outcome),
    }
}

/// All at once, since it takes a whole --lock-term to tell that a run is dead.
async fn watch_locks(connections: &Connections, work: &mut [Work]) -> Result<()> {
    let watch = async |work: &mut Work| {
        let Some(side) = work.locked else { return Ok(()) };
        let api = if side == Side::Source { connections.source()? } else { connections.target()? };
        work.run = lock::run(api, &work.namespace).await?;
        anyhow::Ok(())
    };
    try_join_all(work.iter_mut().map(watch)).await.map(drop)
}

/// Adds to `found` what the namespace has unfinished.
async fn show(session: &Session, connections: &mut Connections, found: &mut Vec<Work>) -> Result<Outcome> {
    let (source, target) = sides::both(session, connections).await?;
    let (namespace, recorder) = (&connections.part.namespace, &session.recorder);
    let surveys: Vec<_> = source.iter().chain(&target).collect();
    if let Some(denial) = surveys.iter().flat_map(|side| &side.denied).next() {
        bail!("{denial}");
    }
    recorder.edit(|report| {
        report.lock_holders =
            surveys.iter().filter_map(|side| Some((side.api.side, side.lock_holder.clone()?))).collect();
        report.fences.extend(surveys.iter().filter_map(|side| Some((side.api.side, side.fence.clone()?))));
    });
    let (source, target) = (source.as_ref(), target.as_ref());
    let (unfinished, catalog, sight) = match read(session, namespace, source, target).await {
        Ok((unfinished, catalog)) => (unfinished, catalog, Sight::Everything),
        Err(error) => {
            warn!(
                "cannot say what a rerun or an abort would do, since not all objects can be read: {error:#}"
            );
            let (unfinished, catalog) = by_journals(source, target).unzip();
            (unfinished, catalog.unwrap_or_default(), Sight::OnlyClusters)
        }
    };
    let locked = surveys.iter().find(|side| side.lock_holder.is_some()).map(|side| side.api.side);
    let work = Work { namespace: namespace.clone(), locked, ..Work::default() };
    let Some(unfinished) = unfinished else {
        let others = sides::other_moves(&surveys).await?;
        recorder.edit(|report| report.other_namespaces = others);
        if locked.is_some() {
            found.push(work);
        }
        return Ok(Outcome::NothingToDo);
    };
    session.ledger.conclude(namespace, Standing::Unfinished);
    let seen = Seen { source: source.map(|source| (source, &catalog)), target };
    report_outlook(&unfinished.context(session, namespace, seen), unfinished.records.clone(), sight).await?;
    let Unfinished { header, records, .. } = &unfinished;
    let began = records.iter().map(|record| record.started_at).min();
    let work = Work {
        purpose: Some(header.purpose),
        began: began.and_then(|millis| Timestamp::from_millisecond(millis.try_into().ok()?).ok()),
        held: header.purpose == Purpose::Restore
            && !records.is_empty()
            && records.iter().all(|record| record.stage() == Stage::Confirmed),
        command_line: sides::header(source, target).map(|_| command_of(header, namespace, connections)),
        ..work
    };
    found.push(work);
    Ok(Outcome::Done)
}

/// Earlier releases did not record it. Their restore may have had --hold, which is the safe guess.
fn command_of(header: &Header, namespace: &str, connections: &Connections) -> CommandLine {
    let is_fitting = |line: &&CommandLine| {
        line.words.first().is_some_and(|word| ["move", "pivot", "restore"].contains(&word.as_str()))
    };
    header.command.as_ref().filter(is_fitting).cloned().unwrap_or_else(|| {
        let words: &[&str] = match header.purpose {
            Purpose::Restore => &["restore", "PATH-OF-THE-BACKUP"],
            _ if connections.login.is_some() => &["pivot"],
            _ => &["move"],
        };
        let chosen = header.chosen.iter().flatten().map(|name| ("cluster".into(), Some(name.clone())));
        let renamed = header.renamed.iter().map(|(_, to)| ("to-namespace".into(), Some(to.clone())));
        let hold = (header.purpose == Purpose::Restore).then(|| ("hold".into(), None));
        let (words, flags) =
            (words.iter().map(|&word| word.into()).collect(), chosen.chain(renamed).chain(hold).collect());
        CommandLine { words, flags, ..CommandLine::default() }.in_namespace(namespace)
    })
}

async fn read(
    session: &Session,
    namespace: &str,
    source: Option<&Survey>,
    target: Option<&Survey>,
) -> Result<(Option<Unfinished>, Catalog)> {
    let Some(source) = source else {
        return Ok((Unfinished::find(session, namespace, None, target).await?, Catalog::default()));
    };
    let mut found = sides::read_source(session, source, target, namespace).await?;
    if let Some(denial) = found.denied.0.first() {
        bail!("{denial}");
    }
    Ok((Unfinished::find(session, namespace, Some((source, &mut found)), target).await?, found.catalog))
}

/// For a user who may read no Secrets, say.
fn by_journals(source: Option<&Survey>, target: Option<&Survey>) -> Option<(Unfinished, Catalog)> {
    let mut header = sides::header(source, target)?;
    header.kinds.retain(|kind| kind.is(CLUSTER));
    let catalog = header.kinds.iter().map(|kind| Arc::new(kind.clone()).into()).collect();
    let records = recollect::records(source.into_iter().chain(target).map(|side| &side.journal));
    Some((Unfinished { header, records, plan: Plan::default() }, catalog))
}

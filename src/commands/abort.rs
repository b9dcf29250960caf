//! `abort`: undoes what is not committed and finishes the rest, with both sides or with one.

use anyhow::{Result, bail};
use futures::future::OptionFuture;
use tracing::warn;

use super::survey::{self, Survey};
use super::{Connections, Need, parts, pivot};
use crate::api::Side;
use crate::cli::args::Options;
use crate::discover::Source;
use crate::execute::{Mover, Restorer, Session, alone};
use crate::journal::{Header, Purpose};
use crate::model::capi::CLUSTER;
use crate::model::marks;
use crate::report::Outcome;

pub async fn abort(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = pivot::with_stashed_target(
        options,
        session,
        Connections::open(options, session, Need::IfFound).await?,
    )
    .await?;
    let parts = parts::unfinished(options, session, &connections).await?;
    let abort = async |part: &Connections| {
        let outcome = give_up(session, part.clone()).await?;
        pivot::forget_stashes(options, part).await;
        Ok(outcome)
    };
    parts::each(options, session, &connections, parts, abort).await
}

/// Once it holds a lock it goes on through a signal, as there is no shorter way to a safe state.
pub(super) async fn give_up(session: &Session, mut connections: Connections) -> Result<Outcome> {
    let namespace = &connections.part.namespace.clone();
    loop {
        let (source, target) = match session.locks.holds(Side::Source) || session.locks.holds(Side::Target) {
            true => read(session, &mut connections).await?,
            false => session.until_stopped(read(session, &mut connections)).await?,
        };
        let surveys: Vec<_> = source.iter().map(|(survey, _)| survey).chain(&target).collect();
        let has_journal = surveys.iter().any(|side| !side.journal.is_empty());
        let paused = source.iter().any(|(_, found)| found.snapshot.of(CLUSTER).any(marks::paused_by_us));
        if let Some(denial) = surveys
            .iter()
            .flat_map(|side| &side.denied)
            .chain(source.iter().flat_map(|(_, s)| &s.denied.0))
            .next()
        {
            bail!("{denial}");
        }
        if (paused || surveys.iter().any(|side| side.has_traces())) && survey::lacks_lock(session, &surveys) {
            survey::lock(session, &surveys, namespace).await?;
            continue;
        }
        session.recorder.edit(|report| report.unfinished = has_journal || paused);
        if !has_journal && !paused {
            let others = survey::other_moves(&surveys).await?;
            session.recorder.edit(|report| report.other_namespaces = others);
            return Ok(Outcome::NothingToDo);
        }

        let Some((source, mut found)) = source else {
            match &target {
                Some(target) if target.is_restoring() => {
                    Restorer::abort(session, target.end(), namespace).await?
                }
                Some(target) => {
                    alone::target(session, target.end(), namespace).await?;
                    warn!(
                        "the source was not seen; if it comes back, keep it paused and run `abort` with both sides"
                    );
                }
                None => {}
            }
            return Ok(Outcome::Done);
        };
        let begun = survey::header(Some(&source), target.as_ref());
        let pins =
            survey::pins(&source, target.as_ref(), begun.as_ref().and_then(|header| header.chosen.clone()));
        let plan = found.plan(&source.api, namespace, &pins).await?;
        let Some(target) = &target else {
            alone::source(session, source.end(), namespace, &found.catalog, &plan).await?;
            if begun.is_none_or(|header| header.purpose == Purpose::Move) {
                warn!(
                    "the target was not seen; if it comes back, run `abort` with both sides to remove its paused copies"
                );
            }
            return Ok(Outcome::Done);
        };
        let fresh = || Header {
            source: source.identity.clone(),
            target: target.identity.clone(),
            renamed: target.renamed(),
            ..Header::default()
        };
        let header = begun.unwrap_or_else(fresh);
        let mover =
            Mover::new(session, [source.end(), target.end()], namespace, &found.catalog, header, &plan);
        mover.recover(true).await?;
        mover.settle().await?;
        return Ok(Outcome::Done);
    }
}

async fn read(
    session: &Session,
    connections: &mut Connections,
) -> Result<(Option<(Survey, Source)>, Option<Survey>)> {
    let namespace = &connections.part.namespace.clone();
    let (source, target) = survey::both(session, connections).await?;
    let table =
        session.table.resumed(&survey::header(source.as_ref(), target.as_ref()).unwrap_or_default().rules);
    let source = source
        .map(async |survey| Source::read(&survey.api, namespace, &table).await.map(|found| (survey, found)));
    Ok((OptionFuture::from(source).await.transpose()?, target))
}

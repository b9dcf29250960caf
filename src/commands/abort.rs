//! `abort`: undoes what is not committed and finishes the rest, with both sides or with one.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use tracing::warn;

use super::census::Census;
use super::recovery::{self, Seen, Unfinished};
use super::{Connections, Need, parts, sides, stash};
use crate::check::Check;
use crate::discover::{self, Source, Survey};
use crate::execute::Session;
use crate::flags::Options;
use crate::flags::scope::Scope;
use crate::model::Side;
use crate::model::content::some_of;
use crate::protocol::{Purpose, State};
use crate::report::Outcome;

pub async fn abort(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = Connections::open(options, session, Need::IfFound).await?;
    let connections = stash::with_stashed_target(options, session, connections).await?;
    let parts = parts::unfinished(options, session, &connections).await?;
    let abort = async |part: &Connections| {
        let outcome = give_up(session, part.clone(), Some(&options.scope)).await?;
        stash::forget_stashes(options, part).await;
        Ok(outcome)
    };
    let aborting = parts::in_turn(options, session, &connections, parts, abort);
    let outcome = Census { options, session, connections: &connections }.around(aborting).await?;
    connections.unless_source_refused(outcome)
}

struct Found {
    source: Option<(Survey, Source)>,
    target: Option<Survey>,
    unfinished: Option<Unfinished>,
}

/// Once it holds a lock it goes on through a signal, as there is no shorter way to a safe state.
/// With a `scope`, it refuses to undo a Cluster outside it.
pub(super) async fn give_up(
    session: &Session,
    mut connections: Connections,
    scope: Option<&Scope>,
) -> Result<Outcome> {
    let namespace = &connections.part.namespace.clone();
    loop {
        let Found { source, target, unfinished } =
            match session.locks.holds(Side::Source) || session.locks.holds(Side::Target) {
                true => read(session, &mut connections).await?,
                false => session.until_stopped(read(session, &mut connections)).await?,
            };
        let surveys: Vec<_> = source.iter().map(|(survey, _)| survey).chain(&target).collect();
        if let Some((unfinished, scope)) = unfinished.as_ref().zip(scope.filter(|scope| scope.is_narrowed()))
        {
            ensure_chosen(unfinished, scope, &surveys, namespace)
                .await
                .inspect_err(|_| session.ledger.disown(namespace))?;
        }
        if (unfinished.is_some() || surveys.iter().any(|side| side.has_traces()))
            && sides::lacks_lock(session, &surveys)
        {
            sides::lock(session, &surveys, namespace).await?;
            continue;
        }
        let Some(unfinished) = unfinished else {
            source.iter().try_for_each(|(survey, found)| recovery::ensure_no_copy(survey, found))?;
            recovery::lower_leftover_fences(&surveys, namespace).await?;
            let others = sides::other_moves(&surveys).await?;
            session.recorder.edit(|report| report.other_namespaces = others);
            return Ok(Outcome::NothingToDo);
        };
        let seen = Seen {
            source: source.as_ref().map(|(survey, found)| (survey, &found.catalog)),
            target: target.as_ref(),
        };
        unfinished.abort(session, namespace, seen).await?;
        match (unfinished.header.purpose, &source, &target) {
            (Purpose::Move, None, _) => warn!(
                "the source was not seen; if it comes back, keep it paused and run `abort` with both sides"
            ),
            (Purpose::Move, _, None) => warn!(
                "the target was not seen; if it comes back, run `abort` with both sides, as its copies are still paused"
            ),
            _ => {}
        }
        return Ok(Outcome::Done);
    }
}

/// A namespace has one journal, and its shared objects go with it, so an abort takes all of its Clusters.
async fn ensure_chosen(
    unfinished: &Unfinished,
    scope: &Scope,
    sides: &[&Survey],
    namespace: &str,
) -> Result<()> {
    let undone = unfinished.records.iter().filter(|record| record.state != State::Committed);
    let mut others: BTreeSet<_> =
        undone.flat_map(|record| record.clusters.keys().chain([&record.name])).collect();
    others.retain(|name| !scope.cluster.contains(name));
    for side in sides {
        let clusters = discover::clusters(&side.api, Some(namespace)).await?.unwrap_or_default();
        others.retain(|name| {
            !clusters.iter().any(|cluster| &&cluster.key.name == name && scope.chooses(cluster))
        });
    }
    let message = format!(
        "an abort gives up the whole {} of namespace {namespace}, which also has Cluster {}",
        unfinished.header.purpose,
        some_of(&others)
    );
    let remedy = "first finish the Clusters that are to stay, with --cluster on the command that began it; or leave \
                  out --cluster and -l to give up all";
    ensure!(others.is_empty(), Check::Scope.error(message, remedy));
    Ok(())
}

async fn read(session: &Session, connections: &mut Connections) -> Result<Found> {
    let (namespace, _busy) =
        (&connections.part.namespace.clone(), session.recorder.busy("reading both sides"));
    let (source, target) = sides::both(session, connections).await?;
    let mut source = match source {
        Some(survey) => {
            Some((sides::read_source(session, &survey, target.as_ref(), namespace).await?, survey))
        }
        None => None,
    };
    let surveys = source.iter().map(|(_, survey)| survey).chain(&target);
    if let Some(denial) = surveys
        .flat_map(|side| &side.denied)
        .chain(source.iter().flat_map(|(found, _)| &found.denied.0))
        .next()
    {
        bail!("{denial}");
    }
    let from = source.as_mut().map(|(found, survey)| (&*survey, found));
    let unfinished = Unfinished::find(session, namespace, from, target.as_ref()).await?;
    Ok(Found { source: source.map(|(found, survey)| (survey, found)), target, unfinished })
}

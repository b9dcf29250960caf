//! The two sides together: whether their journals are one move's, and their locks.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use tracing::warn;

use super::Connections;
use crate::api::{Api, Fault, Side};
use crate::check::{Finding, compatibility};
use crate::discover::{self, Source, Survey};
use crate::execute::Session;
use crate::journal::{Journal, lock};
use crate::protocol::{Header, Purpose};

/// Why the journals of these sides are not those of a move from the one to the other.
pub fn mismatches(source: Option<&Survey>, target: Option<&Survey>) -> Vec<Finding> {
    let [from, to] = [source, target].map(|side| side.map(|side| side.identity.as_str()));
    if from == to {
        return vec![compatibility::same_cluster()];
    }
    // A backup's pauses are the source's own to put back, whatever the target.
    let sides = source.filter(|source| !source.is_journal_of(Purpose::Backup)).into_iter().chain(target);
    let mismatch =
        |side: &Survey| side.foreign_journal(from, to).or_else(|| side.other_renaming(&target?.renamed()));
    sides.filter_map(mismatch).collect()
}

/// The source's header decides; the target's stands in when the source no longer has one.
pub fn header(source: Option<&Survey>, target: Option<&Survey>) -> Option<Header> {
    source.into_iter().chain(target).find_map(|side| side.journal.header())
}

/// The source's objects, under the rules that its unfinished move was begun with.
pub async fn read_source(
    session: &Session,
    source: &Survey,
    target: Option<&Survey>,
    namespace: &str,
) -> Result<Source> {
    let rules = header(Some(source), target).unwrap_or_default().rules;
    Source::read(&source.api, namespace, &session.table.resumed(&rules)).await
}

/// Takes the locks that this run lacks. Returns whether another run may have acted since the survey.
pub async fn lock(session: &Session, sides: &[&Survey], namespace: &str) -> Result<bool> {
    let acquire = async |side: &&Survey| {
        let acquired = session.until_stopped(session.locks.acquire(&side.api, namespace)).await;
        if let Some(held) = acquired.as_ref().err().and_then(|error| error.downcast_ref::<lock::Held>()) {
            session.recorder.edit(|report| report.lock_holders.insert(held.side, held.holder.clone()));
        }
        acquired
    };
    let results =
        futures::future::join_all(sides.iter().filter(|side| side.can_be_locked()).map(acquire)).await;
    results.into_iter().try_fold(false, |contended, result| Ok(result? || contended))
}

pub fn lacks_lock(session: &Session, sides: &[&Survey]) -> bool {
    sides.iter().any(|side| side.can_be_locked() && !session.locks.holds(side.api.side))
}

/// The other namespaces with an unfinished move, as far as RBAC lets on.
pub async fn other_moves(sides: &[&Survey]) -> Result<Vec<String>> {
    let mut namespaces = BTreeSet::new();
    for side in sides {
        match Journal::namespaces(&side.api, None).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {}
            found => namespaces.extend(found?),
        }
    }
    Ok(namespaces.into_iter().collect())
}

/// Reads the sides of an unfinished move. One that cannot be reached is dropped
/// from `connections`.
pub async fn both(
    session: &Session,
    connections: &mut Connections,
) -> Result<(Option<Survey>, Option<Survey>)> {
    let read = async |api: &Option<Arc<Api>>| match api {
        Some(api) => Survey::read(api, &connections.part.namespace, &session.ledger, async { Ok(()) })
            .await
            .map(|(survey, ())| Some(survey)),
        None => Ok(None),
    };
    let is_away = |error: &anyhow::Error| error.is::<discover::Unreachable>();
    let (mut source, mut target) = match tokio::join!(read(&connections.source), read(&connections.target)) {
        (Err(error), Ok(Some(target))) if is_away(&error) => {
            warn!("going on with the target alone: {error:#}");
            (None, Some(target))
        }
        (Ok(Some(source)), Err(error)) if is_away(&error) => {
            warn!("going on with the source alone: {error:#}");
            (Some(source), None)
        }
        (source, target) => (source?, target?),
    };
    // With only --to given, kubectl's rules may find any cluster, the target included.
    if let Some((found, target)) = source.as_ref().zip(target.as_ref()).filter(|_| !connections.source_named)
        && (found.identity == target.identity
            || target.foreign_journal(Some(&found.identity), None).is_some())
    {
        source.take();
        session.recorder.disconnected(Side::Source);
    }
    // A backup has no target, and a restore no source.
    if source.as_ref().is_some_and(|side| side.is_journal_of(Purpose::Backup)) {
        target.take();
    } else if target.as_ref().is_some_and(Survey::is_restoring) {
        source.take();
    }
    if let Some(finding) = mismatches(source.as_ref(), target.as_ref()).pop() {
        session.ledger.disown(&connections.part.namespace);
        bail!(finding);
    }
    for side in [(Side::Source, &source), (Side::Target, &target)]
        .into_iter()
        .filter_map(|(side, kept)| kept.is_none().then_some(side))
    {
        session.ledger.drop_journal(&connections.part.namespace, side);
    }
    connections.source = source.as_ref().map(|side| side.api.clone());
    connections.target = target.as_ref().map(|side| side.api.clone());
    Ok((source, target))
}

//! The two sides together: whether their journals are one move's, and their locks.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::{OptionFuture, join_all};
use tokio::time::timeout;

use super::Connections;
use crate::api::{Api, Fault};
use crate::check::{Finding, compatibility};
use crate::discover::{self, Source, Survey};
use crate::execute::Session;
use crate::journal::{Journal, lock};
use crate::model::Side;
use crate::protocol::{Header, Purpose};

const LAST_REPLY: Duration = Duration::from_secs(1);

/// Why the journals of these sides are not those of a move from the one to the other.
pub fn mismatches(
    session: &Session,
    namespace: &str,
    source: Option<&Survey>,
    target: Option<&Survey>,
) -> Vec<Finding> {
    let [from, to] = [source, target].map(|side| side.map(|side| side.identity.as_str()));
    if from == to {
        return vec![compatibility::same_cluster()];
    }
    // A backup's pauses are the source's own to put back, whatever the target.
    let sides = source.filter(|source| !source.is_journal_of(Purpose::Backup)).into_iter().chain(target);
    let mismatch = |side: &Survey| {
        let found = side.foreign_journal(from, to).or_else(|| side.other_renaming(&target?.renamed()));
        found.inspect(|_| point_to_journal(session, side, namespace, [from, to]))
    };
    sides.filter_map(mismatch).collect()
}

/// Offers the `status` that shows the journal which is in this run's way. With this run's flags it would
/// be refused for the same reason. `identities` are those of its source and its target.
pub fn point_to_journal(session: &Session, holder: &Survey, namespace: &str, identities: [Option<&str>; 2]) {
    let Some(Header { source, target, renamed, purpose, .. }) = holder.journal.header() else { return };
    let own = [Some(source.as_str()).filter(|_| !purpose.restores()), Some(target.as_str())];
    let fits =
        |given: [Option<&str>; 2]| [0, 1].map(|side| given[side].is_some() && given[side] == own[side]);
    let mut line = session.command_line().as_command("status");
    let mut fitting = fits(identities);
    if fitting == [false; 2] {
        (line, fitting) = (line.with_sides_swapped(), fits([identities[1], identities[0]]));
    }
    for (side, _) in [Side::Source, Side::Target].into_iter().zip(fitting).filter(|(_, fits)| !fits) {
        line = line.without_side(side);
    }
    let line = match renamed {
        Some((from, to)) => line.in_namespace(&from).with("to-namespace", Some(&to)),
        None => line.in_namespace(&holder.api.real_namespace(namespace)).without(&["to-namespace"]),
    };
    session.recorder.edit(|report| report.obstacles.extend((fitting != [false; 2]).then_some(line)));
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
    ensure!(!session.stop.is_cancelled(), "interrupted");
    let acquire = async |side: &&Survey| {
        let mut acquiring = pin!(session.locks.acquire(&side.api, namespace));
        let Some(acquired) = session.stop.run_until_cancelled(&mut acquiring).await else {
            // A Lease that lands after the signal has to be given up too, or the next run would wait out its term.
            let _ = timeout(LAST_REPLY, acquiring).await;
            bail!("interrupted");
        };
        if let Some(held) = acquired.as_ref().err().and_then(|error| error.downcast_ref::<lock::Held>()) {
            session.recorder.edit(|report| report.lock_holders.extend([(held.side, held.holder.clone())]));
        }
        acquired
    };
    let results = join_all(sides.iter().filter(|side| side.can_be_locked()).map(acquire)).await;
    results.into_iter().try_fold(false, |contended, result| Ok(result? || contended))
}

pub fn lacks_lock(session: &Session, sides: &[&Survey]) -> bool {
    sides.iter().any(|side| side.can_be_locked() && !session.locks.holds(side.api.side))
}

/// The other namespaces with an unfinished move, as far as RBAC lets on.
pub async fn other_moves(sides: &[&Survey]) -> Result<Vec<String>> {
    let mut namespaces = BTreeSet::new();
    for side in sides {
        match Journal::namespaces(&side.api).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {}
            found => namespaces.extend(found?.into_keys()),
        }
    }
    Ok(namespaces.into_iter().collect())
}

/// What `read` finds on each side. One that cannot be reached is left out if the other answers. So is a source
/// that kubectl's rules have led to, whatever is wrong with it: the work may have had no source.
pub async fn those_that_answer<T>(
    session: &Session,
    connections: &Connections,
    read: impl AsyncFn(&Arc<Api>) -> Result<T>,
) -> Result<(Option<T>, Option<T>)> {
    let [source, target] = [&connections.source, &connections.target]
        .map(|api| OptionFuture::from(api.as_ref().map(|api| read(api))));
    let is_away = |error: &anyhow::Error| error.is::<discover::Unreachable>();
    match tokio::join!(source, target) {
        (Some(Err(error)), Some(Ok(target))) if is_away(&error) || !connections.source_named => {
            connections.go_on_without(session, Side::Source, &error);
            Ok((None, Some(target)))
        }
        (Some(Ok(source)), Some(Err(error))) if is_away(&error) => {
            connections.go_on_without(session, Side::Target, &error);
            Ok((Some(source), None))
        }
        (source, target) => Ok((source.transpose()?, target.transpose()?)),
    }
}

/// Reads the sides of an unfinished move. One that cannot be reached is dropped
/// from `connections`.
pub async fn both(
    session: &Session,
    connections: &mut Connections,
) -> Result<(Option<Survey>, Option<Survey>)> {
    let read = async |api: &Arc<Api>| {
        Ok(Survey::read(api, &connections.part.namespace, &session.ledger, async { Ok(()) }).await?.0)
    };
    let (mut source, mut target) = those_that_answer(session, connections, read).await?;
    // With only --to given, kubectl's rules may find any cluster, the target included.
    if let Some((found, target)) = source.as_ref().zip(target.as_ref()).filter(|_| !connections.source_named)
        && (found.identity == target.identity
            || target.foreign_journal(Some(&found.identity), None).is_some())
    {
        source.take();
        session.disconnect(Side::Source);
    }
    // A backup has no target, and a restore no source.
    if source.as_ref().is_some_and(|side| side.is_journal_of(Purpose::Backup)) {
        target.take();
    } else if target.as_ref().is_some_and(Survey::is_restoring) {
        source.take();
    }
    if let Some(finding) =
        mismatches(session, &connections.part.namespace, source.as_ref(), target.as_ref()).pop()
    {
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

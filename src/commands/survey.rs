//! The first reading of a side, which every command starts from.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde_json::Value;
use tracing::warn;

use super::Connections;
use crate::api::{Api, Error, Fault, Side};
use crate::check::admission::{Admission, namespace_labels};
use crate::check::{Check, Finding, compatibility};
use crate::discover;
use crate::execute::{self, End, Session};
use crate::journal::{Header, Journal, Purpose, lock};
use crate::model::Object;
use crate::plan::Pins;

/// A side, and what it knows of a move in the namespace.
pub struct Survey {
    pub api: Arc<Api>,
    pub identity: String,
    pub journal: Journal,
    pub lock_holder: Option<String>,
    pub namespace: Option<Object>,
    pub admission: Admission,
    namespace_labels: Value,
    /// Reads of the above that RBAC refused.
    pub denied: Vec<Error>,
}

impl Survey {
    /// Reads a side, with `more` running alongside once the side has answered.
    pub async fn read<T>(
        session: &Session,
        api: &Arc<Api>,
        namespace: &str,
        more: impl Future<Output = Result<T>>,
    ) -> Result<(Self, T)> {
        // Alone at first, so that the requests that follow share its connection.
        let identity = discover::identity(api).await?;
        let mut denied = discover::Denied::default();
        let records = async {
            let stored = Journal::stored(api, namespace).await;
            if stored.as_ref().is_ok_and(|stored| !stored.is_empty()) {
                session.recorder.edit(|report| report.unfinished = true);
            }
            stored
        };
        let (stored, lock_holder, state, admission, more) = tokio::join!(
            records,
            lock::holder(api, namespace),
            discover::namespace(api, namespace),
            discover::admission::read(api),
            more
        );
        let state = denied.or_empty(state)?;
        let survey = Self {
            api: api.clone(),
            identity,
            journal: Journal::new(api, namespace, denied.or_empty(stored)?)?,
            lock_holder: denied.or_empty(lock_holder)?,
            namespace_labels: namespace_labels(&api.real_namespace(namespace), state.as_ref()),
            namespace: state,
            admission: admission?,
            denied: denied.0,
        };
        Ok((survey, more?))
    }

    pub fn end(&self) -> End<'_> {
        End {
            api: &self.api,
            journal: &self.journal,
            admission: &self.admission,
            namespace_labels: &self.namespace_labels,
        }
    }

    /// A Lease cannot be made in a namespace that is missing or being deleted.
    pub fn can_be_locked(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| !namespace.is_terminating())
    }

    pub fn has_traces(&self) -> bool {
        !self.journal.is_empty() || self.lock_holder.is_some()
    }

    /// Why this side's journal is not that of a move from `source` to `target`.
    pub fn foreign_journal(&self, source: Option<&str>, target: Option<&str>) -> Option<Finding> {
        let header = self.journal.header()?;
        let differs = |recorded: &str, given: Option<&str>| given.is_some_and(|given| given != recorded);
        let (side, purpose) = (self.api.side, header.purpose);
        let (flag, own) =
            if side == Side::Source { ("from", &header.source) } else { ("to", &header.target) };
        if differs(&header.source, source) || differs(&header.target, target) {
            let mut message = format!("the {side} has an unfinished {purpose} of this namespace");
            if purpose == Purpose::Move {
                let (from, to) = (&header.source, &header.target);
                message += &format!(
                    " from the cluster {from} to the cluster {to}, by the UIDs of their kube-system namespaces"
                );
            }
            let remedy = match purpose {
                Purpose::Move if own == &self.identity => {
                    format!(
                        "finish or abort that move; if its other side is gone, run `abort` with only --{flag}"
                    )
                }
                Purpose::Move => "finish or abort that move, with --from and --to as they were then".into(),
                Purpose::Backup => "run `abort` with only --from, naming that cluster".into(),
                _ => "finish it with the same backup, or run `abort` with only --to, naming that cluster"
                    .into(),
            };
            return Some(Check::UnfinishedMove.error(message, remedy));
        }
        None
    }

    /// Why this side's journal is not that of a move between these namespaces.
    pub fn other_renaming(&self, renamed: &Option<(String, String)>) -> Option<Finding> {
        let header = self
            .journal
            .header()
            .filter(|header| &header.renamed != renamed && header.purpose != Purpose::Backup)?;
        let flags = header
            .renamed
            .map_or("no --to-namespace".into(), |(from, to)| format!("-n {from} --to-namespace {to}"));
        let message =
            format!("the {} has an unfinished {} that was begun with {flags}", self.api.side, header.purpose);
        Some(Check::UnfinishedMove.error(message, "finish or abort it with the same flags"))
    }

    pub fn renamed(&self) -> Option<(String, String)> {
        self.api.renaming().map(|renaming| (renaming.from.clone(), renaming.to.clone()))
    }

    pub fn is_restoring(&self) -> bool {
        self.is_journal_of(Purpose::Restore) || self.is_journal_of(Purpose::Drill)
    }

    pub fn is_journal_of(&self, purpose: Purpose) -> bool {
        self.journal.header().is_some_and(|header| header.purpose == purpose)
    }
}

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

/// What the journals have decided, for a plan of the `chosen` Clusters.
pub fn pins(source: &Survey, target: Option<&Survey>, chosen: Option<BTreeSet<String>>) -> Pins {
    let records = execute::records(Some(&source.journal), target.map(|target| &target.journal));
    Pins { chosen, ..execute::pins(header(Some(source), target).as_ref(), &records) }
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
        Some(api) => Survey::read(session, api, &connections.part.namespace, async { Ok(()) })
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
    }
    // A backup has no target, and a restore no source.
    if source.as_ref().is_some_and(|side| side.is_journal_of(Purpose::Backup)) {
        target.take();
    } else if target.as_ref().is_some_and(Survey::is_restoring) {
        source.take();
    }
    if let Some(finding) = mismatches(source.as_ref(), target.as_ref()).pop() {
        session.recorder.edit(|report| report.unfinished = false);
        bail!(finding);
    }
    connections.source = source.as_ref().map(|side| side.api.clone());
    connections.target = target.as_ref().map(|side| side.api.clone());
    Ok((source, target))
}

//! The first reading of a side, which every command starts from.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use tracing::warn;

use super::Connections;
use crate::api::{Api, Error, Fault, Side};
use crate::check::admission::Admission;
use crate::check::{Check, Finding, compatibility};
use crate::discover::{self, Source};
use crate::execute::{self, End, Session};
use crate::journal::{Header, Journal, lock};
use crate::model::Object;
use crate::plan::Plan;

/// A side, and what it knows of a move in the namespace.
pub struct Survey {
    pub api: Arc<Api>,
    pub identity: String,
    pub journal: Journal,
    pub lock_holder: Option<String>,
    pub namespace: Option<Object>,
    pub admission: Admission,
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
        let survey = Self {
            api: api.clone(),
            identity,
            journal: Journal::new(api, namespace, denied.or_empty(stored)?)?,
            lock_holder: denied.or_empty(lock_holder)?,
            namespace: denied.or_empty(state)?,
            admission: admission?,
            denied: denied.0,
        };
        Ok((survey, more?))
    }

    pub fn end(&self) -> End<'_> {
        End { api: &self.api, journal: &self.journal, admission: &self.admission }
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
        let (side, own) = match self.api.side {
            Side::Source => ("from", &header.source),
            Side::Target => ("to", &header.target),
        };
        let remedy = match own == &self.identity {
            true => format!(
                "finish or abort that move; if its other side is gone, run `abort` with only --{side}"
            ),
            false => "finish or abort that move, with --from and --to as they were then".into(),
        };
        let message = format!(
            "the {} has an unfinished move of this namespace from the cluster {} to the cluster {}, \
             by the UIDs of their kube-system namespaces",
            self.api.side, header.source, header.target
        );
        (differs(&header.source, source) || differs(&header.target, target))
            .then(|| Check::UnfinishedMove.error(message, remedy))
    }
}

/// The source's header decides; the target's stands in when the source no longer has one.
pub fn header(source: Option<&Survey>, target: Option<&Survey>) -> Option<Header> {
    source.into_iter().chain(target).find_map(|side| side.journal.header())
}

/// Plans what is left on the source, keeping to what the journals have decided.
pub async fn plan(
    survey: &Survey,
    source: &mut Source,
    target: Option<&Survey>,
    namespace: &str,
) -> Result<Plan> {
    let header = header(Some(survey), target);
    let pins =
        execute::pins(header.as_ref(), &execute::records(Some(&survey.journal), target.map(|t| &t.journal)));
    source.fetch_from_other_namespaces(&survey.api, namespace, pins.shared.clone()).await?;
    Ok(Plan::new(&source.snapshot, namespace, &source.elsewhere, &pins))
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
        match Journal::namespaces(&side.api).await {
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
        Some(api) => Survey::read(session, api, &connections.namespace, async { Ok(()) })
            .await
            .map(|(survey, ())| Some(survey)),
        None => Ok(None),
    };
    let is_away = |error: &anyhow::Error| error.is::<discover::Unreachable>();
    let (mut source, target) = match tokio::join!(read(&connections.source), read(&connections.target)) {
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
    let [from, to] = [&source, &target].map(|side| side.as_ref().map(|side| side.identity.as_str()));
    if from == to {
        bail!(compatibility::same_cluster());
    }
    if let Some(finding) = source.iter().chain(&target).find_map(|side| side.foreign_journal(from, to)) {
        session.recorder.edit(|report| report.unfinished = false);
        bail!(finding);
    }
    connections.source = source.as_ref().map(|side| side.api.clone());
    connections.target = target.as_ref().map(|side| side.api.clone());
    Ok((source, target))
}

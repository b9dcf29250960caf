//! Who runs each Cluster in scope? The closing table, the exit code and `status` go by a fresh reading of both sides,
//! and not by what the run believes that it has done.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, warn};

use super::Connections;
use super::parts::Part;
use crate::api::{Api, Request};
use crate::check::identity;
use crate::discover::{self, twins};
use crate::execute::{Session, pause_for_good};
use crate::flags::Options;
use crate::journal::lock::Held;
use crate::model::{Side, capi};
use crate::plan::Unit;
use crate::protocol::ending::Standing;
use crate::report::{ClusterState, Event, Outcome};
use crate::sync::Locked;

/// A newcomer's controllers need some seconds before they make their first server.
const INTERVAL: Duration = Duration::from_secs(1);
/// How long a run that has failed waits for the next good reply.
const PATIENCE: Duration = Duration::from_secs(10);
const UNKNOWN: &str = "cannot tell whether both sides run the same Cluster";

pub struct Census<'a> {
    options: &'a Options,
    session: &'a Session,
    connections: &'a Connections,
    /// `None` for all.
    namespace: Option<&'a str>,
}

impl<'a> Census<'a> {
    pub fn new(options: &'a Options, session: &'a Session, connections: &'a Connections) -> Self {
        let namespace =
            if options.scope.all_namespaces { None } else { Some(connections.part.namespace.as_str()) };
        Self { options, session, connections, namespace }
    }

    /// For a scope that a backup gives.
    pub fn of_parts(self, parts: &'a [Part]) -> Self {
        let namespace = if let [only] = parts { Some(only.namespace.as_str()) } else { None };
        Self { namespace, ..self }
    }

    /// Runs `work`, pauses any Cluster that meanwhile takes the name of one that has moved, and then takes the census.
    pub async fn around(&self, work: impl Future<Output = Result<Outcome>>) -> Result<Outcome> {
        let result = tokio::select! {
            result = work.boxed_local() => result,
            never = self.guard() => match never {},
        };
        match &result {
            Ok(Outcome::Done | Outcome::NothingToDo) => {
                self.take().await?;
            }
            Err(error) if error.is::<Held>() => {}
            _ if self.sides().any(|api| api.client.is_down()) => {}
            _ => tokio::select! {
                taken = self.take() => taken.map_or_else(|error| debug!("{error:#}"), drop),
                () = self.until_stalled() => warn!("{UNKNOWN}: a side has stopped answering; ask `status` later"),
            },
        }
        result
    }

    /// The side that has failed a run must not hold up its report. But a large or slow fleet is read to the end,
    /// since a Cluster with two managers is worse than whatever else went wrong.
    async fn until_stalled(&self) {
        let mut deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            sleep_until(deadline).await;
            if let Some(last) = self.sides().filter_map(|api| api.client.last_success()).max() {
                deadline = last + PATIENCE;
            }
        }
    }

    /// Returns whether some Cluster has two managers, which it has then reported.
    pub async fn take(&self) -> Result<bool> {
        let sides: Vec<_> = self.sides().collect();
        let [source, target] = sides[..] else { return Ok(false) };
        let compared = self.compare(source, target).await;
        compared.context(UNKNOWN)
    }

    /// A source that `status` or `abort` has only found by kubectl's rules may be any cluster.
    fn sides(&self) -> impl Iterator<Item = &Arc<Api>> {
        let connections = self.connections;
        let is_named = self.session.command_line().names(Side::Source);
        let source = if is_named { connections.source.as_ref() } else { None };
        source
            .into_iter()
            .chain(&connections.target)
            .filter(|api| !connections.unread.locked().contains(&api.side))
    }

    async fn compare(&self, source: &Api, target: &Api) -> Result<bool> {
        let (session, namespace) = (self.session, self.namespace);
        let (mut originals, copies) = tokio::try_join!(
            discover::readable_clusters(source, namespace),
            discover::readable_clusters(target, namespace)
        )?;
        let mut troubles = Vec::new();
        for cluster in originals.iter_mut().filter(|cluster| session.outcomes.is_newcomer(cluster)) {
            *cluster = pause_for_good(source, cluster).await;
            troubles.push((cluster.clone(), identity::newcomer(cluster)));
        }
        let mut running = originals.clone();
        running.retain(|cluster| {
            !capi::is_paused(cluster)
                && self.options.scope.chooses(cluster)
                && !session.outcomes.is_newcomer(cluster)
        });
        for (original, twin) in twins::running_too(source, target, running).await? {
            let finding = identity::runs_twice(&original, &twin).unless_skipped(&session.settings.skipped);
            troubles.push((original, finding));
        }

        let mut has_two_managers = false;
        for (cluster, finding) in troubles {
            // Its turn has stopped with an error of its own, which says how to finish the move too.
            let is_told = session.outcomes.has_failed(&cluster.key)
                && session.ledger.standing_of(&cluster.key.namespace) == Standing::Unfinished;
            if finding.blocks() {
                has_two_managers = true;
                session.outcomes.note_two_managers();
                session.recorder.note(Event::TwoManagers(cluster.key.clone()));
                let unit = Unit { name: cluster.key.name.clone(), members: vec![cluster.clone()] };
                session.recorder.for_namespace(&cluster.key.namespace).expect(&unit, None);
            }
            if !is_told {
                session.recorder.finding(finding);
            }
        }
        for (side, clusters) in [(Side::Source, originals), (Side::Target, copies)] {
            let states =
                clusters.iter().map(|cluster| (cluster.key.clone(), ClusterState::of(Some(cluster))));
            session.recorder.note(Event::Counted { side, clusters: states.collect() });
        }
        Ok(has_two_managers)
    }

    /// A fleet's move goes on for many minutes after its first Cluster has left the source.
    async fn guard(&self) -> Infallible {
        let mut interval = INTERVAL;
        loop {
            sleep(interval).await;
            let Some(source) = &self.connections.source else { continue };
            if !self.session.outcomes.has_commits() || source.client.is_down() {
                continue;
            }
            let began = Instant::now();
            let look = async {
                let Some(kind) = &discover::cluster_kind(source).await? else { return Ok(()) };
                let request = Request::list(kind, self.namespace).cached().impatient();
                for outline in source.outlines(kind, request).await? {
                    if self.session.outcomes.is_newcomer(&outline)
                        && let Some(newcomer) = source.refresh(&outline).await?
                    {
                        pause_for_good(source, &newcomer).await;
                    }
                }
                anyhow::Ok(())
            };
            look.await.unwrap_or_else(|error| debug!("{error:#}"));
            // The listing of a large fleet must not become a load of its own.
            interval = (began.elapsed() * 10).clamp(INTERVAL, INTERVAL * 5);
        }
    }
}

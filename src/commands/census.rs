//! Who runs each Cluster in scope? The closing table, the exit code and `status` go by a fresh reading of both sides,
//! and not by what the run believes that it has done.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::Connections;
use crate::api::{Api, Request};
use crate::check::identity;
use crate::discover::{self, twins};
use crate::execute::Session;
use crate::flags::Options;
use crate::journal::lock::Held;
use crate::model::{Key, Object, Side, capi};
use crate::plan::Unit;
use crate::protocol::ending::Standing;
use crate::report::{ClusterState, Outcome};
use crate::sync::Locked;

/// A newcomer's controllers need some seconds before they make their first server.
const INTERVAL: Duration = Duration::from_secs(1);
/// For a run that has failed already, and has its exit code whatever the sides say.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Census<'a> {
    pub options: &'a Options,
    pub session: &'a Session,
    pub connections: &'a Connections,
}

impl Census<'_> {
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
            _ => match timeout(PATIENCE, self.take()).await {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => debug!("{error:#}"),
                Err(_) => debug!("the sides did not answer a last reading"),
            },
        }
        result
    }

    /// Returns whether some Cluster has two managers, which it has then reported.
    pub async fn take(&self) -> Result<bool> {
        let sides: Vec<_> = self.sides().collect();
        let [source, target] = sides[..] else { return Ok(false) };
        let compared = self.compare(source, target).await;
        compared.context("cannot tell whether both sides run the same Cluster")
    }

    /// A source that `status` or `abort` has only found by kubectl's rules may be any cluster.
    fn sides(&self) -> impl Iterator<Item = &Arc<Api>> {
        let (line, connections) = (self.session.command_line(), self.connections);
        let source = connections.source.iter().filter(move |_| line.names(Side::Source));
        source.chain(&connections.target).filter(|api| !connections.unread.locked().contains(&api.side))
    }

    fn namespace(&self) -> Option<&str> {
        if self.options.scope.all_namespaces { None } else { Some(&self.connections.part.namespace) }
    }

    async fn compare(&self, source: &Api, target: &Api) -> Result<bool> {
        let (session, namespace) = (self.session, self.namespace());
        let (mut originals, copies) = tokio::try_join!(
            discover::readable_clusters(source, namespace),
            discover::readable_clusters(target, namespace)
        )?;
        let mut troubles = Vec::new();
        for cluster in originals.iter_mut().filter(|cluster| session.outcomes.is_newcomer(cluster)) {
            *cluster = self.pause(source, cluster).await;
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
                session.recorder.edit(|report| report.two_managers.push(cluster.key.clone()));
                let unit = Unit { name: cluster.key.name.clone(), members: vec![cluster.clone()] };
                session.recorder.for_namespace(&cluster.key.namespace).expect(&unit, None);
            }
            if !is_told {
                session.recorder.finding(finding);
            }
        }
        self.correct_rows(&originals, &copies);
        Ok(has_two_managers)
    }

    fn correct_rows(&self, originals: &[Object], copies: &[Object]) {
        let [originals, copies] = [originals, copies].map(|clusters| {
            HashMap::<_, _>::from_iter(clusters.iter().map(|cluster| (&cluster.key, cluster)))
        });
        self.session.recorder.edit(|report| {
            for row in &mut report.clusters {
                let key = Key::new(capi::CLUSTER, &row.namespace, &row.name);
                // A restore has no source, and a backup no target.
                row.on_source = row.on_source.and(Some(ClusterState::of(originals.get(&key).copied())));
                row.on_target = row.on_target.and(Some(ClusterState::of(copies.get(&key).copied())));
            }
        });
    }

    /// It leaves no mark of ours, so that no later run takes the pause for one to lift.
    async fn pause(&self, source: &Api, newcomer: &Object) -> Object {
        let pause = |now: &Object| (!capi::is_paused(now)).then(|| json!({"spec": {"paused": true}}));
        match source.edit(newcomer, pause).await {
            Ok(paused) => paused.unwrap_or_else(|| newcomer.clone()),
            Err(error) => {
                warn!("{error}");
                newcomer.clone()
            }
        }
    }

    /// A fleet's move goes on for many minutes after its first Cluster has left the source.
    async fn guard(&self) -> Infallible {
        let (mut interval, mut kind) = (INTERVAL, None);
        loop {
            sleep(interval).await;
            let Some(source) = &self.connections.source else { continue };
            if !self.session.outcomes.has_commits() || source.client.is_down() {
                continue;
            }
            let began = Instant::now();
            let look = async {
                if kind.is_none() {
                    kind = discover::cluster_kind(source).await?;
                }
                let Some(kind) = &kind else { return Ok(()) };
                let request = Request::list(kind, self.namespace()).impatient();
                for outline in source.outlines(kind, request).await? {
                    if self.session.outcomes.is_newcomer(&outline)
                        && let Some(newcomer) = source.refresh(&outline).await?
                    {
                        self.pause(source, &newcomer).await;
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

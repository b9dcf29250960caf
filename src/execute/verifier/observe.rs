//! Watches for a rollout from before the first unpause, and then looks at each Cluster once more.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use humantime::format_duration;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::info;

use super::watchlist::{Stage, Watched, Watchlist};
use crate::api::Watch;
use crate::check::baseline::is_telling;
use crate::check::{Check, workload};
use crate::discover;
use crate::execute::Session;
use crate::model::{Object, Presence};

/// For a workload cluster that answered before the move.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Observer<'v> {
    pub session: &'v Session,
    pub watchlist: &'v Watchlist,
}

impl Observer<'_> {
    /// Runs `steps` under the watch, once it has told `watching` that no change can slip past.
    pub async fn watch(
        &self,
        watching: oneshot::Sender<()>,
        steps: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let observes = !self.session.settings.observe.is_zero();
        let kinds: Vec<_> = self.watchlist.kinds.iter().filter(|kind| observes && is_telling(kind)).collect();
        let Watchlist { api, namespace, .. } = self.watchlist;
        let watches = try_join_all(kinds.into_iter().map(|kind| Watch::start(api, kind, namespace))).await?;
        let _ = watching.send(());
        let watches =
            watches.into_iter().map(|watch| watch.run(|object, presence| self.judge(object, presence)));
        tokio::select! {
            done = steps => done,
            Err(error) = try_join_all(watches) => Err(error.into()),
        }
    }

    fn judge(&self, object: &Object, presence: Presence) {
        if let Some(cluster) = self.watchlist.covering(object)
            && let Some(finding) = cluster.baseline.judge(object, presence)
        {
            self.session.verified(&cluster.key, Check::Rollout, vec![finding]);
        }
    }

    pub async fn observe(&self) -> Result<()> {
        let (clusters, period) =
            (self.watchlist.at(|stage| stage != Stage::Expected), self.session.settings.observe);
        if clusters.is_empty() {
            return Ok(());
        }
        if !period.is_zero() {
            info!("watching for a rollout for {}", format_duration(period));
            sleep(period).await;
        }
        for some in clusters.chunks(discover::workload::SIDE_BY_SIDE) {
            for (cluster, objects) in some.iter().zip(self.watchlist.look(some).await?) {
                let findings = cluster.baseline.compare(&self.watchlist.namespace, &objects);
                self.session.verified(&cluster.key, Check::Rollout, findings);
            }
        }
        let checks = clusters.iter().map(|cluster| self.check_workload(cluster));
        stream::iter(checks).buffer_unordered(discover::workload::SIDE_BY_SIDE).count().await;
        Ok(())
    }

    async fn check_workload(&self, watched: &Watched) {
        let Some(before) = watched
            .baseline
            .workload
            .as_ref()
            .filter(|_| !self.session.skips_for(Check::Workload, &watched.key))
        else {
            return;
        };
        let cluster = watched.key.clone();
        let findings = match discover::workload::read(&self.watchlist.api, &cluster, PATIENCE).await {
            Ok(now) => before.after(&now, &cluster),
            Err(error) => vec![workload::unreadable(&cluster, &error)],
        };
        self.session.verified(&cluster, Check::Workload, findings);
    }
}

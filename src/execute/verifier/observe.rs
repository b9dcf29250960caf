//! Watches for a rollout from before the first unpause, and then looks at each Cluster once more.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use humantime::format_duration;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::info;

use super::{Stage, Verifier};
use crate::check::baseline::{Baseline, is_telling};
use crate::check::{Check, Finding, workload};
use crate::discover;
use crate::model::capi::{self, CLUSTER};
use crate::model::{Key, Object};
use crate::sync::Locked;

/// For a workload cluster that answered before the move.
const PATIENCE: Duration = Duration::from_secs(10);

impl Verifier<'_> {
    /// Runs `steps` under the watch, once it has told `watching` that no change can slip past.
    pub(super) async fn watched(
        &self,
        watching: oneshot::Sender<()>,
        steps: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let observes = !self.session.settings.observe.is_zero();
        let kinds: Vec<_> = self.kinds.iter().filter(|kind| observes && is_telling(kind)).collect();
        let bookmarks =
            try_join_all(kinds.iter().map(|kind| self.api.bookmark(kind, &self.namespace))).await?;
        let _ = watching.send(());
        let watches = kinds.into_iter().zip(bookmarks).map(|(kind, bookmark)| {
            self.api.watch(kind, &self.namespace, bookmark, |object, deleted| self.judge(object, deleted))
        });
        tokio::select! {
            done = steps => done,
            Err(error) = try_join_all(watches) => Err(error.into()),
        }
    }

    fn judge(&self, object: &Object, deleted: bool) {
        let wards = self.wards.locked();
        let named = capi::cluster_name(object).and_then(|name| wards.get(name));
        if let Some(ward) = named.or_else(|| wards.values().find(|ward| ward.baseline.covers(object))) {
            self.note_rollouts(&ward.baseline, ward.baseline.judge(object, deleted).into_iter().collect());
        }
    }

    pub(super) fn note_rollouts(&self, baseline: &Baseline, findings: Vec<Finding>) {
        if !findings.is_empty() {
            self.session.recorder.verified(&self.key(baseline), Check::Rollout, findings);
        }
    }

    fn key(&self, baseline: &Baseline) -> Key {
        Key::new(CLUSTER, &self.namespace, &baseline.cluster)
    }

    pub(super) async fn observe(&self) -> Result<()> {
        let (wards, period) = (self.wards(|stage| stage != Stage::Expected), self.session.settings.observe);
        if wards.is_empty() {
            return Ok(());
        }
        if !period.is_zero() {
            info!("watching for a rollout for {}", format_duration(period));
            sleep(period).await;
        }
        for some in wards.chunks(discover::workload::SIDE_BY_SIDE) {
            for (ward, objects) in some.iter().zip(self.look(some).await?) {
                let findings = ward.baseline.compare(&self.namespace, &objects);
                self.session.recorder.verified(&self.key(&ward.baseline), Check::Rollout, findings);
            }
        }
        let checks = wards.iter().map(|ward| self.check_workload(&ward.baseline));
        stream::iter(checks).buffer_unordered(discover::workload::SIDE_BY_SIDE).count().await;
        Ok(())
    }

    async fn check_workload(&self, baseline: &Baseline) {
        let Some(before) = baseline.workload.as_ref().filter(|_| !self.session.skips(Check::Workload)) else {
            return;
        };
        let cluster = self.key(baseline);
        let findings = match discover::workload::read(&self.api, &cluster, PATIENCE).await {
            Ok(now) => before.after(&now, &cluster),
            Err(error) => vec![workload::unreadable(&cluster, &error)],
        };
        self.session.recorder.verified(&cluster, Check::Workload, findings);
    }
}

//! Waits until the target's controllers run each Cluster, and then lets its health checks go.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use humantime::format_duration;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{Stage, Verifier, Ward};
use crate::check::{Check, take_over};
use crate::execute::lifting::lift;
use crate::journal::now_millis;
use crate::model::capi::{CLUSTER, HEALTH_CHECK};
use crate::model::managers::has_our_manager;
use crate::model::{Key, Object, marks};
use crate::report::Step;
use crate::sync::Locked;

const INTERVAL: Duration = Duration::from_millis(500);
const FIRST_NUDGE: Duration = Duration::from_secs(2);
const NEXT_NUDGE: Duration = Duration::from_secs(30);

impl Verifier<'_> {
    pub(super) async fn take_over(&self, all_begun: &CancellationToken) -> Result<()> {
        loop {
            let last = all_begun.is_cancelled();
            let is_awaited = |stage| matches!(stage, Stage::Awaited { .. });
            let awaited = self.wards(is_awaited);
            if !awaited.is_empty() {
                let objects = self.look(&awaited).await?;
                try_join_all(awaited.iter().zip(&objects).map(|(ward, objects)| self.attend(ward, objects)))
                    .await?;
            }
            if last && self.wards(is_awaited).is_empty() {
                return Ok(());
            }
            sleep(INTERVAL).await;
        }
    }

    async fn attend(&self, ward: &Ward, objects: &[Object]) -> Result<()> {
        let (Stage::Awaited { since, nudged }, baseline) = (ward.stage, &ward.baseline) else {
            return Ok(());
        };
        let (recorder, limit) = (&self.session.recorder, self.session.settings.take_over_timeout);
        let cluster = Key::new(CLUSTER, &self.namespace, &baseline.cluster);
        self.note_rollouts(baseline, baseline.compare(&self.namespace, objects));
        let waits = self.waits && !baseline.paused;
        let lacks = if waits { take_over::lacks(baseline, objects).join("; ") } else { String::new() };

        let stage = if lacks.is_empty() {
            let marked = |object: &&Object| !self.alone && (object.is(HEALTH_CHECK) || was_nudged(object));
            lift(&self.api, objects.iter().filter(marked)).await?;
            if waits {
                recorder.verified(&cluster, Check::TakeOver, Vec::new());
            }
            Stage::Running
        } else if since.elapsed() >= limit {
            let remedy = match self.holds_health_checks() {
                true => {
                    "check that the target's controllers run and can reach the workload cluster, and run this again; \
                         its MachineHealthChecks stay paused until then, and --no-wait lets them go unchecked"
                }
                false => "check that the target's controllers run and can reach the workload cluster",
            };
            let message = format!("is not taken over after {}: {lacks}", format_duration(limit));
            recorder.verified(
                &cluster,
                Check::TakeOver,
                vec![Check::TakeOver.error(message, remedy).about(&cluster)],
            );
            Stage::TimedOut
        } else if nudged.map_or(since.elapsed() > FIRST_NUDGE, |at| at.elapsed() > NEXT_NUDGE) {
            info!("{}: waiting for the take-over: {lacks}", baseline.cluster);
            let sleepers = take_over::sleepers(baseline, objects).into_iter().filter(|_| !self.alone);
            try_join_all(sleepers.map(|object| self.nudge(object))).await?;
            Stage::Awaited { since, nudged: Some(Instant::now()) }
        } else {
            return Ok(());
        };
        self.wards.locked().entry(baseline.cluster.clone()).and_modify(|ward| ward.stage = stage);
        if self.wards(|stage| stage != Stage::Running).iter().all(|other| other.unit != ward.unit)
            && !self.alone
        {
            recorder.step(&ward.unit, Step::Moved);
        }
        Ok(())
    }

    async fn nudge(&self, object: &Object) -> Result<()> {
        let stamp = now_millis().to_string();
        lift(&self.api, &self.api.edit(object, |now| marks::nudge(now, &stamp)).await?).await
    }
}

/// A run may have been killed between the writes of a nudge.
fn was_nudged(object: &Object) -> bool {
    !object.is(CLUSTER) && (object.annotation(marks::NUDGE).is_some() || has_our_manager(object))
}

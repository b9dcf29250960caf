//! Waits until the target's controllers run each Cluster, and then lets its health checks go.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use humantime::format_duration;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::watchlist::{Stage, Watched, Watchlist};
use crate::check::{Check, take_over};
use crate::execute::{Session, unmark};
use crate::model::capi::{CLUSTER, HEALTH_CHECK};
use crate::model::content::{counted, some_of};
use crate::model::managers::has_our_manager;
use crate::model::{Object, marks};
use crate::protocol::now_millis;
use crate::report::Step;

const INTERVAL: Duration = Duration::from_millis(500);

/// What the verifier may do to the target.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Reader,
    /// It may wake the controllers.
    Mover,
    /// Some run of this move may have held health checks, too.
    HolderOfHealthChecks,
}

pub struct TakeOver<'v> {
    pub session: &'v Session,
    pub watchlist: &'v Watchlist,
    pub role: Role,
    /// If not, a Cluster counts as running once it is unpaused.
    pub waits: bool,
}

impl TakeOver<'_> {
    pub async fn await_all(&self, all_begun: &CancellationToken) -> Result<()> {
        loop {
            let (last, began) = (all_begun.is_cancelled(), Instant::now());
            let is_awaited = |stage| matches!(stage, Stage::Awaited { .. });
            let awaited = self.watchlist.at(is_awaited);
            if !awaited.is_empty() {
                let objects = self.watchlist.look(&awaited).await?;
                try_join_all(
                    awaited.iter().zip(&objects).map(|(watched, objects)| self.attend(watched, objects)),
                )
                .await?;
            }
            if last && self.watchlist.at(is_awaited).is_empty() {
                return Ok(());
            }
            // With none to look at, a short sleep costs no request. A slow server is left to its controllers.
            sleep(if awaited.is_empty() {
                INTERVAL / 5
            } else {
                began.elapsed().saturating_mul(2).clamp(INTERVAL, INTERVAL * 6)
            })
            .await;
        }
    }

    async fn attend(&self, watched: &Watched, objects: &[Object]) -> Result<()> {
        let (Stage::Awaited { since, nudges }, baseline) = (watched.stage, &watched.baseline) else {
            return Ok(());
        };
        let (recorder, limit) = (&self.session.recorder, self.session.settings.take_over_timeout);
        let (cluster, may_write) = (&watched.key, self.role != Role::Reader);
        let rollouts = baseline.compare(&self.watchlist.namespace, objects);
        if !rollouts.is_empty() {
            recorder.verified(cluster, Check::Rollout, rollouts);
        }
        let waits = self.waits && !baseline.paused;
        let lacks = if waits {
            take_over::lacks(baseline, objects, |keys| some_of(keys)).join("; ")
        } else {
            String::new()
        };

        let stage = if lacks.is_empty() {
            let marked = |object: &&Object| may_write && (object.is(HEALTH_CHECK) || was_nudged(object));
            unmark::all(&self.watchlist.api, objects.iter().filter(marked)).await?;
            if waits {
                recorder.verified(cluster, Check::TakeOver, Vec::new());
            }
            Stage::Running
        } else if since.elapsed() >= limit {
            let (cause, mut remedy) = match take_over::failing_condition(objects) {
                Some(condition) => (
                    format!("it reports {condition}; and {lacks}"),
                    "put the cause of that condition right (see its controller's log)".to_owned(),
                ),
                None => (
                    lacks,
                    "check that the target's controllers run and can reach the workload cluster".into(),
                ),
            };
            if self.role == Role::HolderOfHealthChecks {
                remedy += ", and run this again. Its MachineHealthChecks stay paused until then, so that they replace no \
                           Machine; --no-wait unpauses them without this check";
            }
            let message = format!("is not taken over after {}: {cause}", format_duration(limit));
            recorder.verified(
                cluster,
                Check::TakeOver,
                vec![Check::TakeOver.error(message, remedy).about(cluster)],
            );
            Stage::TimedOut
        } else if since.elapsed() >= time_of_nudge(nudges) {
            let mut sleepers = take_over::sleepers(baseline, objects);
            if nudges == 0 {
                sleepers.retain(|object| take_over::is_asleep(object));
            } else {
                let lacks = take_over::lacks(baseline, objects, |keys| counted(keys));
                info!("{}: still waiting, since {}", baseline.cluster, lacks.join("; "));
            }
            try_join_all(sleepers.into_iter().filter(|_| may_write).map(|object| self.nudge(object))).await?;
            Stage::Awaited { since, nudges: nudges + 1 }
        } else {
            return Ok(());
        };
        self.watchlist.advance(watched, stage);
        if self.watchlist.at(|stage| stage != Stage::Running).iter().all(|other| other.unit != watched.unit)
            && may_write
        {
            recorder.step(&watched.unit, Step::Moved);
        }
        Ok(())
    }

    async fn nudge(&self, object: &Object) -> Result<()> {
        let api = &self.watchlist.api;
        api.annotate(object, marks::NUDGE, Some(now_millis().to_string())).await?;
        unmark::all(api, &api.annotate(object, marks::NUDGE, None).await?).await.map(drop)
    }
}

/// After the unpause. A Machine sleeps through that, so the first comes at once.
fn time_of_nudge(earlier: u32) -> Duration {
    match earlier {
        0 => Duration::ZERO,
        _ => Duration::from_secs(2) + Duration::from_secs(30) * (earlier - 1),
    }
}

/// A run may have been killed between the writes of a nudge.
fn was_nudged(object: &Object) -> bool {
    !object.is(CLUSTER) && (object.annotation(marks::NUDGE).is_some() || has_our_manager(object))
}

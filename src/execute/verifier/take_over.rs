//! Waits until the target's controllers run each Cluster, and then lets its health checks go.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use humantime::format_duration;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::watchlist::{Stage, Watched, Watchlist};
use crate::check::{Check, infrastructure, take_over};
use crate::execute::{Session, unmark};
use crate::model::capi::{CLUSTER, HEALTH_CHECK};
use crate::model::content::{counted, some_of};
use crate::model::managers::has_our_manager;
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, hosts, marks};
use crate::protocol::now_millis;
use crate::report::Step;
use crate::sync::try_all;

const INTERVAL: Duration = Duration::from_millis(500);
const START_HOSTS_CONTROLLER: &str = "start the hosts' controller on the target, and check that it watches this \
    namespace. Until it does, do not pause the Cluster by hand: its provider would erase the hosts' state";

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
    pub shared: &'v BTreeSet<Key>,
}

impl TakeOver<'_> {
    pub async fn await_all(&self, all_begun: &CancellationToken) -> Result<()> {
        // A machine may not become ready while a shared pool or data template is paused, which lasts until the end.
        let needs_shared = self
            .shares(|kind| kind.is_ruled(Trait::PausedByAnnotation) && !kind.is_ruled(Trait::AlwaysShared));
        let mut earliest_start = Instant::now();
        loop {
            let (last, began) = (all_begun.is_cancelled(), Instant::now());
            if needs_shared && !last {
                earliest_start = began;
            }
            let is_awaited = |stage| matches!(stage, Stage::Awaited { .. });
            let awaited = self.watchlist.at(is_awaited);
            if !awaited.is_empty() {
                let objects = self.watchlist.look(&awaited).await?;
                try_all(
                    awaited
                        .iter()
                        .zip(&objects)
                        .map(|(watched, objects)| self.attend(watched, objects, earliest_start)),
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

    /// Spare hosts are no Cluster's, and are unpaused after the last one.
    pub async fn await_spare_hosts(&self) -> Result<()> {
        let is_reader = self.role == Role::Reader;
        let has_late_cluster = !self.watchlist.at(|stage| stage == Stage::TimedOut).is_empty();
        let moves_hosts = self.shares(|kind| kind.rule.0.status_annotation.is_some());
        if !self.waits || has_late_cluster || !(is_reader || moves_hosts) {
            return Ok(());
        }
        let (limit, since) = (self.session.settings.take_over_timeout, Instant::now());
        let idle = loop {
            let mut idle = self.watchlist.idle_hosts().await?;
            idle.retain(|host| is_reader || self.shared.contains(&host.key));
            if idle.is_empty() || since.elapsed() >= limit {
                break idle;
            }
            sleep(INTERVAL).await;
        };
        for host in &idle {
            let message = format!(
                "is not taken over after {}: no controller has rebuilt its status",
                format_duration(limit)
            );
            let finding = Check::TakeOver.error(message, START_HOSTS_CONTROLLER).about(&host.key);
            self.session.verified(&host.key, Check::TakeOver, vec![finding]);
        }
        ensure!(is_reader || idle.is_empty(), "the target has not taken over every host");
        Ok(())
    }

    fn shares(&self, wanted: impl Fn(&Kind) -> bool) -> bool {
        let mut kinds = self.watchlist.kinds.iter().filter(|kind| wanted(kind));
        kinds.any(|kind| self.shared.iter().any(|key| kind.has(key)))
    }

    /// The Cluster's time does not run before `earliest_start`.
    async fn attend(&self, watched: &Watched, objects: &[Object], earliest_start: Instant) -> Result<()> {
        let (Stage::Awaited { since, nudges }, baseline) = (watched.stage, &watched.baseline) else {
            return Ok(());
        };
        let (recorder, limit) = (&self.session.recorder, self.session.settings.take_over_timeout);
        let (cluster, may_write) = (&watched.key, self.role != Role::Reader);
        let mut rollouts = baseline.compare(&self.watchlist.namespace, objects);
        if objects.iter().any(hosts::awaits_its_controller) {
            for rollout in &mut rollouts {
                rollout.remedy +=
                    ". Pause its hosts first: some have no status yet, and would lose their state";
            }
        }
        if !rollouts.is_empty() {
            self.session.verified(cluster, Check::Rollout, rollouts);
        }
        let waits = self.waits && !take_over::is_held_by_user(baseline, objects);
        let lacks = if waits {
            take_over::lacks(baseline, objects, |keys| some_of(keys)).join("; ")
        } else {
            String::new()
        };

        let stage = if lacks.is_empty() {
            let marked = |object: &&Object| may_write && (object.is(HEALTH_CHECK) || was_nudged(object));
            unmark::all(&self.watchlist.api, objects.iter().filter(marked)).await?;
            if waits {
                self.session.verified(cluster, Check::TakeOver, Vec::new());
            }
            Stage::Running
        } else if since.max(earliest_start).elapsed() >= limit {
            let condition = take_over::failing_condition(objects);
            let has_idle_hosts =
                infrastructure::lagging(baseline, objects).into_iter().any(hosts::awaits_its_controller);
            let mut remedy = if has_idle_hosts {
                START_HOSTS_CONTROLLER.to_owned()
            } else if condition.is_some() {
                "put the cause of that condition right (see its controller's log)".to_owned()
            } else {
                "check that the target's controllers run and can reach the workload cluster".to_owned()
            };
            let cause = match condition {
                Some(condition) => format!("it reports {condition}; and {lacks}"),
                None => lacks,
            };
            if self.role == Role::HolderOfHealthChecks {
                remedy += ". Then run this again. Its MachineHealthChecks stay paused until then, so that they replace no \
                           Machine; --no-wait unpauses them without this check";
            }
            let message = format!("is not taken over after {}: {cause}", format_duration(limit));
            self.session.verified(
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
            if may_write {
                try_all(sleepers.into_iter().map(|object| self.nudge(object))).await?;
            }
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

//! What lasts for the whole process.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::events::Events;
use super::{Loans, Neighbours, Scheduler};
use crate::check::workload::Workload;
use crate::check::{Check, Finding, Skips};
use crate::command_line::CommandLine;
use crate::journal::Ledger;
use crate::journal::lock::Locks;
use crate::model::Key;
use crate::model::table::Table;
use crate::protocol::Waivers;
use crate::protocol::ending::Standing;
use crate::report::Recorder;
use crate::sync::Locked;

#[derive(Clone)]
pub struct Settings {
    pub max_paused: usize,
    pub max_failures: Option<usize>,
    pub has_canary: bool,
    pub pause_timeout: Duration,
    pub block_timeout: Duration,
    pub grace_period: Duration,
    pub skipped: Skips,
    pub wait_ready: Duration,
    pub stable_for: Duration,
    /// How long the target's providers have to come up.
    pub provider_timeout: Duration,
    /// `None` leaves it to whether the target has Cluster API's webhooks.
    pub wait: Option<bool>,
    pub take_over_timeout: Duration,
    pub observe: Duration,
    pub record: Option<PathBuf>,
    pub all_namespaces: bool,
    /// For `status` and a dry run, whose exit code no unfinished move decides.
    pub only_reads: bool,
}

pub struct Session {
    pub settings: Settings,
    pub table: Table,
    pub recorder: Recorder,
    pub locks: Locks,
    pub ledger: Arc<Ledger>,
    /// Cancelled by the first signal.
    pub stop: CancellationToken,
    /// Whether `--record` has been written, so that more is added to it.
    pub has_recorded: Arc<AtomicBool>,
    /// As the preflight found them, by Cluster.
    pub workloads: Mutex<HashMap<Key, Workload>>,
    pub scheduler: Arc<Scheduler>,
    pub loans: Arc<Loans>,
    /// Only for a namespace that is worked on beside others.
    pub neighbours: Option<Arc<Neighbours>>,
    /// Held from [`Self::await_opening`] until the namespace's last unit has been admitted.
    pub opening: Mutex<Option<OwnedSemaphorePermit>>,
    pub events: Arc<Events>,
}

impl Settings {
    /// Whether anything but the take-over is to be shown after the move.
    pub fn watches_or_records(&self) -> bool {
        !self.observe.is_zero() || self.record.is_some() || self.has_canary
    }
}

impl Session {
    /// For a namespace that is worked on beside others, under locks of its own.
    pub fn beside(&self, namespace: &str, neighbours: &Arc<Neighbours>) -> Self {
        Self {
            settings: self.settings.clone(),
            table: self.table.clone(),
            recorder: self.recorder.for_namespace(namespace),
            locks: self.locks.another(),
            ledger: self.ledger.clone(),
            stop: self.stop.clone(),
            has_recorded: self.has_recorded.clone(),
            workloads: Mutex::default(),
            scheduler: self.scheduler.clone(),
            loans: self.loans.clone(),
            neighbours: Some(neighbours.clone()),
            opening: Mutex::default(),
            events: self.events.clone(),
        }
    }

    /// Waits until few enough namespaces are ahead of this one for it to take its locks.
    pub async fn await_opening(&self) -> Result<()> {
        if self.neighbours.is_some() && self.opening.locked().is_none() {
            let permit = self.until_stopped(self.scheduler.open_namespace()).await?;
            *self.opening.locked() = Some(permit);
        }
        Ok(())
    }

    /// Gives up all that it holds for a namespace, however the work there has ended.
    pub async fn leave(&self, namespace: &str) {
        self.scheduler.reserve(namespace, 0);
        self.locks.release_both().await;
    }

    /// Whether `--max-failures` has been reached, which it then reports.
    pub fn has_failed_enough(&self) -> bool {
        let Some(most) = self.settings.max_failures.filter(|&most| self.recorder.failures() >= most) else {
            return false;
        };
        self.recorder.finding(Check::MaxFailures.error(
            format!("--max-failures {most} was reached, so no more Clusters were started"),
            "put right what the other errors name, and run the same command again",
        ));
        true
    }

    /// What a journal is to say of the command that works on it.
    pub fn recorded_command(&self) -> Option<CommandLine> {
        Some(self.recorder.edit(|report| report.command_line.for_journal()))
    }

    pub fn workload(&self, cluster: &Key) -> Option<Workload> {
        self.workloads.locked().get(cluster).cloned()
    }

    pub fn skips(&self, check: Check) -> bool {
        self.settings.skipped.has_whole(check)
    }

    pub fn skips_for(&self, check: Check, key: &Key) -> bool {
        self.settings.skipped.has(check, key)
    }

    /// For a shared object, or for a unit by its first Cluster.
    pub fn waivers(&self, key: &Key) -> Waivers {
        Waivers {
            whole_copy: self.skips_for(Check::WholeCopy, key),
            last_copy: self.skips_for(Check::LastCopy, key),
            two_managers: self.skips_for(Check::TwoManagers, key),
        }
    }

    /// Whether this run leaves something that it should have finished.
    pub fn has_stopped_midway(&self) -> bool {
        !self.settings.only_reads && self.ledger.standing() == Standing::Unfinished
    }

    /// Fails with the finding, unless it is a warning or its check is skipped.
    pub fn tolerate(&self, finding: Finding) -> Result<Finding> {
        match finding.unless_skipped(&self.settings.skipped) {
            finding if finding.blocks() => Err(finding.into()),
            finding => Ok(finding),
        }
    }

    pub async fn pause_for(&self, time: Duration) -> Result<()> {
        self.until_stopped(tokio::time::sleep(time).map(Ok)).await
    }

    /// For work that a signal may simply end.
    pub fn until_stopped<'a, T>(
        &'a self,
        work: impl Future<Output = Result<T>> + 'a,
    ) -> impl Future<Output = Result<T>> {
        let ended = self.stop.run_until_cancelled(work.boxed_local());
        ended.map(|result| result.unwrap_or_else(|| Err(anyhow::anyhow!("interrupted"))))
    }
}

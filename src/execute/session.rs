//! What lasts for the whole process. Each namespace has a session of its own for its locks, and shares all else.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::Scheduler;
use super::events::Events;
use super::outcomes::Outcomes;
use crate::check::workload::Workload;
use crate::check::{Check, Finding, Skips};
use crate::command_line::CommandLine;
use crate::journal::Ledger;
use crate::journal::lock::Locks;
use crate::model::table::Table;
use crate::model::{Key, Side};
use crate::protocol::ending::Standing;
use crate::protocol::unit::Action;
use crate::protocol::{UnitFacts, Waivers, steps};
use crate::report::{Event, Recorder};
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
    /// The sides that the command line names.
    pub named: BTreeSet<Side>,
    /// For `status` and a dry run, whose exit code no unfinished move decides.
    pub only_reads: bool,
    /// [`steps::of`], unless a test wants to see what a wrong step does.
    pub step_of: fn(Action, &UnitFacts) -> steps::Step,
}

pub struct Session {
    pub settings: Settings,
    pub table: Table,
    pub recorder: Recorder,
    pub locks: Locks,
    pub ledger: Arc<Ledger>,
    pub outcomes: Arc<Outcomes>,
    /// With what the run has settled filled in: its kubeconfigs, its namespace and its generation.
    command_line: Arc<Mutex<CommandLine>>,
    /// Cancelled by the first signal.
    pub stop: CancellationToken,
    /// Whether `--record` has been written, so that more is added to it.
    pub has_recorded: Arc<AtomicBool>,
    /// As the preflight found them, by Cluster.
    pub workloads: Arc<Mutex<HashMap<Key, Workload>>>,
    pub scheduler: Arc<Scheduler>,
    /// Only for a namespace that is worked on beside others.
    pub neighbours: Option<Arc<Neighbours>>,
    pub events: Arc<Events>,
}

/// The namespaces that are worked on side by side.
#[derive(Default)]
pub struct Neighbours {
    pub count: usize,
    /// Those that were made on the target for a run that was undone. Another may still need them.
    pub unneeded_namespaces: Mutex<BTreeSet<String>>,
}

impl Settings {
    /// Whether anything but the take-over is to be shown after the move.
    pub fn watches_or_records(&self) -> bool {
        !self.observe.is_zero() || self.record.is_some() || self.has_canary
    }
}

impl Session {
    pub fn new(
        settings: Settings,
        table: Table,
        recorder: Recorder,
        locks: Locks,
        line: CommandLine,
    ) -> Self {
        Self {
            scheduler: Arc::new(Scheduler::new(settings.max_paused)),
            settings,
            table,
            recorder,
            locks,
            ledger: Arc::default(),
            outcomes: Arc::default(),
            command_line: Arc::new(Mutex::new(line)),
            stop: CancellationToken::new(),
            has_recorded: Arc::default(),
            workloads: Arc::default(),
            neighbours: None,
            events: Arc::default(),
        }
    }

    /// For one namespace, under locks of its own. `recorder` is that namespace's.
    pub fn for_namespace(&self, recorder: Recorder, neighbours: Option<Arc<Neighbours>>) -> Self {
        Self {
            recorder,
            neighbours,
            locks: self.locks.another(),
            settings: self.settings.clone(),
            table: self.table.clone(),
            ledger: self.ledger.clone(),
            stop: self.stop.clone(),
            has_recorded: self.has_recorded.clone(),
            workloads: self.workloads.clone(),
            scheduler: self.scheduler.clone(),
            outcomes: self.outcomes.clone(),
            command_line: self.command_line.clone(),
            events: self.events.clone(),
        }
    }

    /// For one round of a process that runs for months. It shares nothing but the signal.
    pub fn afresh(&self, recorder: Recorder) -> Self {
        let (settings, table) = (self.settings.clone(), self.table.clone());
        let session = Self::new(settings, table, recorder, self.locks.another(), self.command_line());
        Self { stop: self.stop.clone(), ..session }
    }

    /// Whether `--max-failures` has been reached, which it then reports.
    pub fn has_failed_enough(&self) -> bool {
        let Some(most) = self.settings.max_failures.filter(|&most| self.outcomes.failures() >= most) else {
            return false;
        };
        self.outcomes.note_halt();
        self.recorder.finding(Check::MaxFailures.error(
            format!("--max-failures {most} was reached, so no more Clusters were started"),
            "put right what the other errors name, and run the same command again",
        ));
        true
    }

    /// Notes a check after the move. It has passed unless some call brings an error.
    pub fn verified(&self, object: &Key, check: Check, findings: Vec<Finding>) {
        if findings.iter().any(Finding::blocks) {
            self.outcomes.note_difference(object);
        }
        self.recorder.verified(object, check, findings);
    }

    pub fn command_line(&self) -> CommandLine {
        self.command_line.locked().clone()
    }

    pub fn edit_command_line(&self, change: impl FnOnce(&CommandLine) -> CommandLine) {
        let mut line = self.command_line.locked();
        *line = change(&line);
    }

    /// For a cluster that kubectl's rules have led to, and that has no part in this work.
    pub fn disconnect(&self, side: Side) {
        self.edit_command_line(|line| line.without_side(side));
        self.recorder.note(Event::Disconnected(side));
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
            being_deleted: self.skips_for(Check::BeingDeleted, key),
            namesake: self.skips_for(Check::Namesake, key),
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

//! Where each Cluster is, whether it is paused, and how far its move has come.

use std::fmt::{Formatter, Result};

use schemars::JsonSchema;
use serde::Serialize;

use super::Report;
use super::text::columns;
use crate::model::{Object, Side, capi};

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterReport {
    pub namespace: String,
    pub name: String,
    /// Clusters that have to move together have the same.
    pub unit: String,
    pub step: Step,
    /// The side that has the whole Cluster, and that runs it or will.
    pub location: Side,
    /// As this run last saw or left it. A restore has no source, and a backup no target.
    pub on_source: Option<ClusterState>,
    pub on_target: Option<ClusterState>,
    /// The number of objects in its unit.
    pub objects: usize,
    pub paused_by_user: bool,
    /// Its MachineHealthChecks are paused on the target until the take-over.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub health_checks_paused: bool,
    pub paused_seconds: Option<f64>,
    pub error: Option<String>,
    /// From `status`: what the same command would do with it, and what `abort` would.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Course>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_abort: Option<Course>,
    #[serde(skip)]
    pub is_retired: bool,
}

#[derive(Clone, Copy, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClusterState {
    Running,
    Paused,
    Absent,
    /// That side was not given, or does not answer.
    Unknown,
}

impl ClusterState {
    pub fn of(cluster: Option<&Object>) -> Self {
        match cluster {
            Some(cluster) if capi::is_paused(cluster) => Self::Paused,
            Some(_) => Self::Running,
            None => Self::Absent,
        }
    }
}

#[derive(Clone, Copy, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Course {
    Finish,
    Undo,
    Leave,
    Stop,
}

impl std::fmt::Display for Course {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    NotStarted,
    Pause,
    Copy,
    Confirm,
    Commit,
    Release,
    Resume,
    TakeOver,
    Moved,
    Undo,
    Undone,
    /// In a backup, and running on the source again.
    Saved,
    /// Restored, and still paused.
    Held,
}

impl Step {
    /// The side that has the whole Cluster and will run it.
    pub fn location(self) -> Side {
        match self {
            Self::Release | Self::Resume | Self::TakeOver | Self::Moved | Self::Held => Side::Target,
            _ => Side::Source,
        }
    }

    pub fn is_at_rest(self) -> bool {
        matches!(self, Self::NotStarted | Self::Moved | Self::Undone | Self::Saved | Self::Held)
    }
}

impl ClusterReport {
    pub fn is_restored(&self) -> bool {
        self.on_source.is_none()
    }

    /// Paused by a run, with no side that is seen to run it.
    pub(super) fn is_left_paused(&self) -> bool {
        let states = [self.on_source, self.on_target];
        !self.paused_by_user
            && states.contains(&Some(ClusterState::Paused))
            && !states.contains(&Some(ClusterState::Running))
    }

    /// Its step, in the words of the command that takes it.
    pub(super) fn doing(&self) -> &'static str {
        let (is_restored, is_saved) = (self.is_restored(), self.on_target.is_none());
        match self.step {
            Step::NotStarted => "not started",
            Step::Pause => "pausing",
            Step::Copy if is_restored => "restoring",
            Step::Copy => "copying",
            Step::Confirm => "checking the copy",
            Step::Commit => "the copy is equal",
            Step::Release if is_restored => "unpausing",
            Step::Release => "deleting from the source",
            Step::Resume if self.is_retired => "deleted from the source",
            Step::Moved if self.is_retired => "retired",
            Step::Resume => "unpausing",
            Step::TakeOver => "waiting for the take-over",
            Step::Moved if is_restored => "restored",
            Step::Moved => "moved",
            Step::Undo if is_restored => "removing it again",
            Step::Undo => "undoing",
            Step::Undone if is_restored => "removed again",
            Step::Undone if is_saved => "not saved",
            Step::Undone => "undone",
            Step::Saved => "saved",
            Step::Held => "restored, not unpaused",
        }
    }

    fn state(&self, state: Option<ClusterState>) -> &'static str {
        match state {
            Some(ClusterState::Running) => "running",
            Some(ClusterState::Paused) if self.paused_by_user && !self.is_retired => "paused by its user",
            Some(ClusterState::Paused) => "paused",
            Some(ClusterState::Absent) => "absent",
            Some(ClusterState::Unknown) => "not seen",
            None => "",
        }
    }
}

pub(super) fn table(f: &mut Formatter, report: &Report) -> Result {
    let row = |cluster: &ClusterReport| {
        let course = |course: Option<Course>| course.map(|course| course.to_string()).unwrap_or_default();
        [
            report.name_of(cluster),
            cluster.state(cluster.on_source).into(),
            cluster.state(cluster.on_target).into(),
            cluster.doing().into(),
            cluster.paused_seconds.map(|seconds| format!("{seconds:.1} s")).unwrap_or_default(),
            course(cluster.next),
            course(cluster.on_abort),
        ]
    };
    let titles = ["CLUSTER", "ON SOURCE", "ON TARGET", "STEP", "WAS PAUSED", "ON RERUN", "ON ABORT"];
    columns(f, titles, report.clusters.iter().map(row))
}

//! What a run did. `-o json` prints these types, so their fields only ever grow.

pub mod generations;
pub mod graph;
pub mod html;
pub mod images;
pub mod junit;
pub mod log;
mod progress;
mod recorder;
mod text;

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::jiff::Timestamp;
pub use recorder::Recorder;
use serde::Serialize;
pub use text::rounded;

use crate::api::Side;
use crate::backup::{Gap, Origin, Provider};
use crate::check::nodes::Comparison;
use crate::check::{Check, Finding};
use crate::model::Key;
use crate::plan::explain::Entry;
use crate::plan::{Cause, Kept, Order, Plan};

const SCHEMA_VERSION: u32 = 1;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    schema_version: u32,
    pub command: &'static str,
    pub outcome: Outcome,
    pub dry_run: bool,
    /// Empty for all of them.
    pub namespace: String,
    pub to_namespace: Option<String>,
    /// The address of each API server.
    pub servers: BTreeMap<Side, String>,
    pub findings: Vec<Finding>,
    pub plan: Option<PlanReport>,
    pub clusters: Vec<ClusterReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<images::ImageReport>,
    /// The checks that were made after the move.
    pub verified: Vec<Verification>,
    /// How each restored Cluster's Machines compare with its Nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Comparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graph: Option<graph::GraphReport>,
    /// When this one has nothing for the command, the namespaces that do.
    pub other_namespaces: Vec<String>,
    pub lock_holders: BTreeMap<Side, String>,
    /// The names of the admission policies that `status` has found standing.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fences: BTreeMap<Side, String>,
    /// Whether either side still holds a journal, or a Cluster that is not at rest.
    pub unfinished: bool,
    /// A restore has left Clusters paused, as it was asked to.
    pub held: bool,
    pub backup: Option<BackupReport>,
    #[serde(flatten)]
    pub repository: generations::GenerationsReport,
    pub drill: Option<DrillReport>,
    pub error: Option<String>,
    pub seconds: f64,
    pub requests: BTreeMap<Side, u64>,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    NothingToDo,
    Done,
    Refused,
    #[default]
    Failed,
    Stopped,
    Differs,
}

impl Outcome {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Done | Self::NothingToDo => 0,
            Self::Refused | Self::Failed => 1,
            Self::Stopped => 3,
            Self::Differs => 4,
        }
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupReport {
    /// Empty for a drill straight from the source.
    pub place: String,
    pub time: Option<Timestamp>,
    pub age_seconds: Option<u64>,
    pub objects: usize,
    pub clusters: usize,
    /// Its ID, if the place is a repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub providers: Vec<Provider>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<Gap>,
}

impl BackupReport {
    /// Of one that has just been written.
    pub fn new(place: String, origin: &Origin, objects: usize, clusters: usize) -> Self {
        let (time, providers, gaps) = (Some(origin.time), origin.providers.clone(), origin.gaps.clone());
        Self { place, time, objects, clusters, providers, gaps, ..Self::default() }
    }
}

/// In seconds.
pub fn age(time: Timestamp) -> u64 {
    Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or(0)
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrillReport {
    pub restore_seconds: f64,
    /// How many objects were restored and compared.
    pub compared: usize,
    /// Those that would have acted, and so were only sent as a dry run.
    pub dry_run_only: Vec<Key>,
    pub certificates: Vec<CertificateReport>,
    /// It ran with --local.
    pub local: bool,
    /// Each goes on from "it does not prove that".
    pub not_proven: Vec<&'static str>,
    /// For the HTML page: what was restored of each namespace.
    #[serde(skip)]
    pub graphs: Vec<Vec<Entry>>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateReport {
    pub secret: Key,
    pub field: String,
    pub not_after: Option<Timestamp>,
    pub key_matches: Option<bool>,
    pub expires_soon: bool,
}

#[derive(Clone, Serialize)]
pub struct Verification {
    pub object: Key,
    pub check: Check,
    /// None means that it passed.
    pub failures: Vec<String>,
}

#[derive(Clone, Default, Serialize)]
pub struct PlanReport {
    pub shared: Vec<PlannedObject>,
    pub units: Vec<PlannedUnit>,
}

#[derive(Clone, Serialize)]
pub struct PlannedUnit {
    pub name: String,
    pub clusters: Vec<String>,
    /// In an order in which they can be created.
    pub objects: Vec<PlannedObject>,
}

#[derive(Clone, Serialize)]
pub struct PlannedObject {
    #[serde(flatten)]
    pub key: Key,
    /// Why it stays on the source as well.
    pub kept: Option<Kept>,
    #[serde(flatten)]
    pub cause: Cause,
}

impl PlanReport {
    /// Adds a later part of the same run. What both have taken is listed once, with its last fate.
    pub fn absorb(&mut self, later: Self) {
        let again: HashSet<_> = later.shared.iter().map(|object| &object.key).collect();
        self.shared.retain(|object| !again.contains(&object.key));
        self.shared.extend(later.shared);
        self.units.extend(later.units);
    }
}

impl From<&Plan> for PlanReport {
    fn from(plan: &Plan) -> Self {
        let planned = |key: &Key, kept| PlannedObject { key: key.clone(), kept, cause: plan.cause(key) };
        let shared: Vec<_> = plan.shared_objects().cloned().collect();
        let shared = (Order::of_creation(&shared).sequence().into_iter())
            .map(|index| planned(&shared[index].key, plan.shared[index].kept));
        let units = plan.units.iter().map(|unit| PlannedUnit {
            name: unit.name.clone(),
            clusters: unit.clusters().map(|cluster| cluster.key.name.clone()).collect(),
            objects: (Order::of_creation(&unit.members).sequence().into_iter())
                .map(|index| planned(&unit.members[index].key, None))
                .collect(),
        });
        Self { shared: shared.collect(), units: units.collect() }
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterReport {
    pub namespace: String,
    pub name: String,
    pub unit: String,
    pub step: Step,
    pub location: Side,
    /// The number of objects in its unit.
    pub objects: usize,
    pub paused_by_user: bool,
    pub paused_seconds: Option<f64>,
    pub error: Option<String>,
    /// From `status`: what the same command would do with it, and what `abort` would.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Course>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_abort: Option<Course>,
}

#[derive(Clone, Copy, Serialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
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

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

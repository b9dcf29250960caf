//! What a run did. `-o json` prints these types, so their fields only ever grow.

mod clusters;
mod ending;
pub mod escape;
mod events;
pub mod generations;
pub mod graph;
pub mod html;
pub mod images;
pub mod junit;
pub mod log;
pub mod next;
mod plan;
mod progress;
mod recorder;
pub mod terminal;
pub mod text;
mod work;

use std::collections::{BTreeMap, BTreeSet};

pub use clusters::{ClusterReport, ClusterState, Course, Step};
pub use ending::Ending;
pub use events::{Event, UnitEvent};
use k8s_openapi::jiff::Timestamp;
pub use plan::PlanReport;
pub use recorder::{Conclusion, Recorder};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
pub use text::rounded;
pub use work::Work;

use crate::check::nodes::Comparison;
use crate::check::resumption::Advice;
use crate::check::{Check, Finding};
use crate::command_line::CommandLine;
use crate::model::Key;
use crate::model::Side;
use crate::model::saved::{Gap, Origin, Provider};
use crate::plan::explain::Entry;

const SCHEMA_VERSION: u32 = 1;

/// Its descriptions are the comments on these types.
pub fn schema() -> serde_json::Value {
    SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<Report>().into()
}

/// What a run of capi-move did. Later releases may add fields, and values to those that list theirs.
#[derive(Clone, Default, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    schema_version: u32,
    pub command: &'static str,
    pub outcome: Outcome,
    pub dry_run: bool,
    /// Empty for several.
    pub namespace: String,
    pub to_namespace: Option<String>,
    /// The address of each API server.
    pub servers: BTreeMap<Side, String>,
    /// The sides that `status` or `abort` could not read, and has had to do without.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unread: BTreeSet<Side>,
    /// The name of each side's context in its kubeconfig, if it has one.
    pub contexts: BTreeMap<Side, String>,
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
    /// From `status`: each namespace with something unfinished, or with a run at work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub work: Vec<Work>,
    /// The names of the admission policies that `status` has found standing.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fences: BTreeMap<Side, String>,
    /// Whether either side still holds a journal, or a Cluster that is not at rest.
    pub unfinished: bool,
    /// The Clusters that both sides run, or that were created again on the source while this run moved them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub two_managers: Vec<Key>,
    /// A restore has left Clusters paused, as it was asked to.
    pub held: bool,
    /// What `restore --only` or `--missing` has created, or in a dry run would.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub created: Vec<Created>,
    pub backup: Option<BackupReport>,
    #[serde(flatten)]
    pub repository: generations::GenerationsReport,
    pub drill: Option<DrillReport>,
    /// Why the run as a whole failed.
    pub error: Option<String>,
    /// What the operator can type next, the likeliest first.
    pub next_steps: Vec<next::NextStep>,
    /// With what the run has settled filled in: its kubeconfigs, its namespace and its generation.
    #[serde(skip)]
    pub command_line: CommandLine,
    /// By a signal.
    #[serde(skip)]
    pub was_interrupted: bool,
    /// The namespaces where this run leaves something to finish.
    #[serde(skip)]
    pub unfinished_in: Vec<String>,
    /// For each journal that was in this run's way, the `status` that shows it.
    #[serde(skip)]
    pub obstacles: Vec<CommandLine>,
    /// What is left to do about each Flux or Argo CD object.
    #[serde(skip)]
    pub advice: BTreeMap<String, Vec<Advice>>,
    pub seconds: f64,
    pub requests: BTreeMap<Side, u64>,
}

impl Report {
    fn at(&self, step: Step) -> impl Iterator<Item = &ClusterReport> {
        self.clusters.iter().filter(move |cluster| cluster.step == step)
    }

    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.blocks())
    }

    /// With its namespace, if the report has several.
    fn name_of(&self, cluster: &ClusterReport) -> String {
        if self.namespace.is_empty() {
            format!("{}/{}", cluster.namespace, cluster.name)
        } else {
            cluster.name.clone()
        }
    }

    /// The command's work, as a noun.
    fn noun(&self) -> &'static str {
        match self.command {
            "verify" => "verification",
            "retire" => "retirement",
            other => other,
        }
    }

    fn brings_objects_back(&self) -> bool {
        self.command_line.has("only") || self.command_line.has("missing")
    }
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct Created {
    pub object: Key,
    /// The one that it was taken from, if the backup is in a repository.
    pub generation: Option<String>,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize)]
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

#[derive(Clone, Default, JsonSchema, Serialize)]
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

#[derive(Clone, Default, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrillReport {
    pub restore_seconds: f64,
    /// How many Clusters the drill tried to restore. With -n or --cluster, the backup may hold more.
    pub clusters: usize,
    /// How many objects it tried to restore, and then compared.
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

impl DrillReport {
    /// Adds another namespace, which was restored at the same time.
    fn absorb(&mut self, other: Self) {
        self.restore_seconds = self.restore_seconds.max(other.restore_seconds);
        self.clusters += other.clusters;
        self.compared += other.compared;
        self.dry_run_only.extend(other.dry_run_only);
        self.certificates.extend(other.certificates);
        self.graphs.extend(other.graphs);
    }
}

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateReport {
    pub secret: Key,
    pub field: String,
    pub not_after: Option<Timestamp>,
    pub key_matches: Option<bool>,
    pub expires_soon: bool,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct Verification {
    pub object: Key,
    pub check: Check,
    /// None means that it passed.
    pub failures: Vec<String>,
}

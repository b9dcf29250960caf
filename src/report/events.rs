//! What a run tells its report. The report is the fold of these events, so it is whole whenever the run stops.
//!
//! Nothing else changes a report, and nothing outside this folder can read one before its run has ended.

use std::collections::{BTreeMap, HashMap};

use super::generations::GenerationsReport;
use super::graph::{GraphReport, Style};
use super::images::ImageReport;
use super::{
    BackupReport, ClusterReport, ClusterState, Course, Created, DrillReport, PlanReport, Report, Step,
    Verification, Work,
};
use crate::check::nodes::Comparison;
use crate::check::resumption::Advice;
use crate::check::{Check, Finding};
use crate::command_line::CommandLine;
use crate::model::capi::CLUSTER;
use crate::model::{Key, Side};
use crate::plan::explain::Entry;

pub enum Event {
    DryRun,
    /// The namespace is empty for several.
    Scope {
        namespace: String,
        to_namespace: Option<String>,
    },
    /// The context is empty for a side that no kubeconfig names.
    Connected {
        side: Side,
        server: String,
        context: String,
    },
    Disconnected(Side),
    Unread(Side),
    Locked {
        side: Side,
        holder: String,
    },
    Fenced {
        side: Side,
        name: String,
    },
    /// Another run's journal is in the way, which this `status` shows.
    Obstructed(CommandLine),
    /// It replaces any earlier advice on the topic.
    Advised {
        topic: String,
        advice: Vec<Advice>,
    },
    OtherNamespaces(Vec<String>),
    Unfinished(Vec<Work>),
    Found(Box<Finding>),
    Planned {
        namespace: String,
        plan: PlanReport,
    },
    /// The source was read only to be compared or rehearsed, so that reading's plan and rows are not the run's.
    SourceSampled,
    Expected(ClusterReport),
    Unit {
        namespace: String,
        unit: String,
        event: UnitEvent,
    },
    Seen {
        cluster: Key,
        on_source: Option<ClusterState>,
        on_target: Option<ClusterState>,
    },
    HealthChecks {
        cluster: Key,
        are_paused: bool,
    },
    /// Each Cluster that has failed is tried again, and may pass.
    Retrying,
    /// All the Clusters in scope that a side has.
    Counted {
        side: Side,
        clusters: HashMap<Key, ClusterState>,
    },
    TwoManagers(Key),
    /// A check after the move. It has passed unless some event brings a failure.
    Verified {
        object: Key,
        check: Check,
        failures: Vec<String>,
    },
    NodesCompared(Comparison),
    BackupFound {
        place: String,
        generation: Option<String>,
    },
    /// What the backup that was found holds.
    BackupOpened(BackupReport),
    BackupWritten(BackupReport),
    Created(Created),
    Generations(Box<GenerationsReport>),
    Drilled {
        namespace: String,
        summary: DrillReport,
    },
    DrillEnded {
        is_local: bool,
        not_proven: Vec<&'static str>,
    },
    Graph {
        style: Style,
        objects: Vec<Entry>,
    },
    Images(Vec<ImageReport>),
}

/// It holds for each of a unit's Clusters.
pub enum UnitEvent {
    At(Step),
    Outlook {
        on_rerun: Course,
        on_abort: Course,
    },
    /// It runs again, on either side.
    Unpaused {
        objects: usize,
        seconds: f64,
    },
    HandedOver,
    Failed(String),
}

#[derive(Default)]
pub(super) struct Fold {
    pub report: Report,
    /// By namespace. They are joined at the end, so that their order does not depend on which was read first.
    plans: BTreeMap<String, PlanReport>,
}

impl Fold {
    pub fn apply(&mut self, event: Event) {
        let report = &mut self.report;
        match event {
            Event::DryRun => report.dry_run = true,
            Event::Scope { namespace, to_namespace } => {
                report.namespace = namespace;
                report.to_namespace = to_namespace;
            }
            Event::Connected { side, server, context } => {
                report.servers.insert(side, server);
                if !context.is_empty() {
                    report.contexts.insert(side, context);
                }
            }
            Event::Disconnected(side) => {
                report.servers.remove(&side);
                report.contexts.remove(&side);
            }
            Event::Unread(side) => {
                report.unread.insert(side);
            }
            Event::Locked { side, holder } => {
                report.lock_holders.insert(side, holder);
            }
            Event::Fenced { side, name } => {
                report.fences.insert(side, name);
            }
            Event::Obstructed(status) => report.obstacles.push(status),
            Event::Advised { topic, advice } => {
                report.advice.insert(topic, advice);
            }
            Event::OtherNamespaces(namespaces) => report.other_namespaces = namespaces,
            Event::Unfinished(work) => report.work = work,
            Event::Found(finding) => report.findings.push(*finding),
            Event::Planned { namespace, plan } => self.plan_again(namespace, plan),
            Event::SourceSampled => {
                self.plans.clear();
                report.clusters.clear();
            }
            Event::Expected(row) => {
                if let Err(place) = place_of(&report.clusters, &row.namespace, &row.name) {
                    report.clusters.insert(place, row);
                }
            }
            Event::Unit { namespace, unit, event } => {
                for row in &mut report.clusters {
                    if row.unit == unit && row.namespace == namespace {
                        event.apply(row);
                    }
                }
            }
            Event::Seen { cluster, on_source, on_target } => {
                if let Some(row) = self.row(&cluster) {
                    row.on_source = on_source;
                    row.on_target = on_target;
                }
            }
            Event::HealthChecks { cluster, are_paused } => {
                if let Some(row) = self.row(&cluster) {
                    row.health_checks_paused = are_paused;
                }
            }
            Event::Retrying => {
                for row in &mut report.clusters {
                    row.error = None;
                }
            }
            Event::Counted { side, clusters } => self.count(side, &clusters),
            Event::TwoManagers(cluster) => report.two_managers.push(cluster),
            Event::Verified { object, check, failures } => self.verify(object, check, failures),
            Event::NodesCompared(comparison) => {
                let place = report.nodes.partition_point(|other| other.cluster <= comparison.cluster);
                report.nodes.insert(place, comparison);
            }
            Event::BackupFound { place, generation } => {
                report.backup = Some(BackupReport { place, generation, ..BackupReport::default() });
            }
            Event::BackupOpened(contents) => {
                let BackupReport { place, generation, .. } = report.backup.take().unwrap_or_default();
                report.backup = Some(BackupReport { place, generation, ..contents });
            }
            Event::BackupWritten(backup) => report.backup = Some(backup),
            Event::Created(object) => report.created.push(object),
            Event::Generations(generations) => report.repository = *generations,
            Event::Drilled { namespace, summary } => {
                // Its copies have been removed again, so only a failure is worth a row.
                report.clusters.retain(|row| row.error.is_some() || row.namespace != namespace);
                report.drill.get_or_insert_default().absorb(summary);
            }
            Event::DrillEnded { is_local, not_proven } => {
                if let Some(summary) = &mut report.drill {
                    summary.local = is_local;
                    summary.not_proven = not_proven;
                }
            }
            Event::Graph { style, objects } => {
                report.graph = Some(GraphReport { style, is_of_backup: report.backup.is_some(), objects });
            }
            Event::Images(images) => report.images = images,
        }
    }

    pub fn finish(self) -> Report {
        Report { plan: PlanReport::join(self.plans.into_values()), ..self.report }
    }

    fn row(&mut self, cluster: &Key) -> Option<&mut ClusterReport> {
        let place = place_of(&self.report.clusters, &cluster.namespace, &cluster.name).ok()?;
        self.report.clusters.get_mut(place)
    }

    /// A namespace is planned anew after its canary, which has left the source by then.
    fn plan_again(&mut self, namespace: String, later: PlanReport) {
        let rows = &self.report.clusters;
        let has_started = |unit: &str| {
            rows.iter()
                .any(|row| row.unit == unit && row.namespace == namespace && row.step != Step::NotStarted)
        };
        let mut plan = self.plans.remove(&namespace).unwrap_or_default();
        plan.units.retain(|unit| has_started(&unit.name));
        if plan.units.is_empty() {
            plan.shared.clear();
        }
        plan.absorb(later);
        self.plans.insert(namespace, plan);
    }

    fn count(&mut self, side: Side, clusters: &HashMap<Key, ClusterState>) {
        for row in &mut self.report.clusters {
            let found = clusters.get(&Key::new(CLUSTER, &row.namespace, &row.name));
            let state = if side == Side::Source { &mut row.on_source } else { &mut row.on_target };
            // A restore has no source, and a backup no target.
            if let Some(state) = state {
                *state = found.copied().unwrap_or(ClusterState::Absent);
            }
        }
    }

    fn verify(&mut self, object: Key, check: Check, failures: Vec<String>) {
        let rows = &mut self.report.verified;
        let place = match rows.binary_search_by(|row| (&row.object, row.check).cmp(&(&object, check))) {
            Ok(place) => place,
            Err(place) => {
                rows.insert(place, Verification { object, check, failures: Vec::new() });
                place
            }
        };
        let known = &mut rows[place].failures;
        known.extend(failures);
        known.sort();
        known.dedup();
    }
}

/// The rows are kept in this order.
fn place_of(rows: &[ClusterReport], namespace: &str, name: &str) -> Result<usize, usize> {
    rows.binary_search_by(|row| (row.namespace.as_str(), row.name.as_str()).cmp(&(namespace, name)))
}

impl UnitEvent {
    fn apply(&self, row: &mut ClusterReport) {
        match self {
            Self::At(step) => {
                row.step = *step;
                row.location = step.location();
                row.health_checks_paused &= *step != Step::Moved;
            }
            Self::Outlook { on_rerun, on_abort } => {
                row.next = Some(*on_rerun);
                row.on_abort = Some(*on_abort);
            }
            Self::Unpaused { objects, seconds } => {
                row.objects = row.objects.max(*objects);
                row.paused_seconds = if row.paused_by_user { None } else { Some(*seconds) };
            }
            Self::HandedOver if row.paused_by_user => row.on_target = Some(ClusterState::Paused),
            Self::HandedOver => row.on_target = Some(ClusterState::Running),
            Self::Failed(error) => {
                row.error = Some(match row.error.take() {
                    Some(earlier) => format!("{earlier}; then {error}"),
                    None => error.clone(),
                });
            }
        }
    }
}

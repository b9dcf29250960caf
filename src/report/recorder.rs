//! Takes a run's [events](Event), folds them into its report, and shows on stderr those that cannot wait for the end.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget};
use tracing::{error, info};

use super::events::{Event, Fold, UnitEvent};
use super::progress::{self, Progress};
use super::{ClusterReport, ClusterState, Outcome, Report, SCHEMA_VERSION, Step, log, next};
use crate::api::Api;
use crate::check::{Check, Finding};
use crate::command_line::CommandLine;
use crate::model::{Key, capi, marks};
use crate::plan::{Plan, Unit};
use crate::protocol::{UnitRecord, now_millis};
use crate::sync::Locked;

#[derive(Clone)]
pub struct Recorder {
    command: &'static str,
    started: Instant,
    bars: MultiProgress,
    state: Arc<Mutex<State>>,
    /// That of the units and the plans that it is told of.
    namespace: String,
    is_one_of_several: bool,
}

#[derive(Default)]
struct State {
    fold: Fold,
    apis: Vec<Arc<Api>>,
    said: HashSet<String>,
    progress: Progress,
    keeps_findings_quiet: bool,
    keeps_progress_quiet: bool,
}

impl Recorder {
    pub fn new(command: &'static str, bars: MultiProgress) -> Self {
        let state = Arc::default();
        Self {
            command,
            started: Instant::now(),
            bars,
            state,
            namespace: String::new(),
            is_one_of_several: false,
        }
    }

    /// For a round of a standby, which says itself what is new.
    pub fn quiet(command: &'static str) -> Self {
        let state = State { keeps_findings_quiet: true, keeps_progress_quiet: true, ..State::default() };
        let bars = MultiProgress::with_draw_target(ProgressDrawTarget::hidden());
        Self { state: Arc::new(state.into()), ..Self::new(command, bars) }
    }

    /// Whoever prints the report then logs them.
    pub fn keep_findings_quiet(&self) {
        self.state.locked().keeps_findings_quiet = true;
    }

    pub fn for_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    /// It names each unit with its namespace.
    pub fn among_several(self) -> Self {
        Self { is_one_of_several: true, ..self }
    }

    pub fn full_name(&self, unit: &str) -> String {
        if self.is_one_of_several { format!("{}/{unit}", self.namespace) } else { unit.into() }
    }

    pub fn note(&self, event: Event) {
        self.state.locked().fold.apply(event);
    }

    pub fn note_unit(&self, unit: &str, event: UnitEvent) {
        self.note(Event::Unit { namespace: self.namespace.clone(), unit: unit.into(), event });
    }

    pub fn planned(&self, plan: &Plan) {
        self.note(Event::Planned { namespace: self.namespace.clone(), plan: plan.into() });
    }

    /// `context` is empty for a side that no kubeconfig names.
    pub fn connected(&self, api: &Arc<Api>, context: &str) {
        self.note(Event::Connected { side: api.side, server: api.client.server(), context: context.into() });
        let mut state = self.state.locked();
        if !state.keeps_progress_quiet {
            info!("the {} is {}", api.side, state.fold.report.server(api.side));
        }
        state.apis.push(api.clone());
    }

    pub fn sides(&self) -> Vec<Arc<Api>> {
        self.state.locked().apis.clone()
    }

    /// Two namespaces can each have a Cluster of one name, and so the same message about different objects.
    pub fn finding(&self, finding: Finding) {
        self.finding_once(&format!("{} {:?}", finding.message, finding.subjects), finding);
    }

    pub fn findings(&self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.finding(finding);
        }
    }

    /// Records only the first finding on a `topic`, which a fleet would repeat for every object.
    pub fn finding_once(&self, topic: &str, finding: Finding) {
        let mut state = self.state.locked();
        if !state.said.insert(topic.into()) {
            return;
        }
        if !state.keeps_findings_quiet {
            log::finding(&finding);
        }
        state.fold.apply(Event::Found(Box::new(finding)));
    }

    /// Gives each of a unit's Clusters a row in the report. With a record the target may have a copy, and
    /// the run may stop before it has looked.
    pub fn expect(&self, unit: &Unit, record: Option<&UnitRecord>) {
        let recorded = record.into_iter().flat_map(|record| record.clusters.keys());
        let on_target = if record.is_some() { ClusterState::Unknown } else { ClusterState::Absent };
        for name in unit.clusters().map(|cluster| &cluster.key.name).chain(recorded) {
            let cluster = unit.clusters().find(|cluster| &cluster.key.name == name);
            let on_source = if cluster.is_some_and(capi::is_paused) {
                ClusterState::Paused
            } else {
                ClusterState::Running
            };
            let was_paused =
                record.and_then(|record| record.clusters.get(name)).is_some_and(|it| it.baseline.paused);
            self.note(Event::Expected(ClusterReport {
                on_source: if matches!(self.command, "restore" | "drill") { None } else { Some(on_source) },
                on_target: if self.command == "backup" { None } else { Some(on_target) },
                namespace: self.namespace.clone(),
                name: name.clone(),
                unit: unit.name.clone(),
                step: Step::NotStarted,
                location: Step::NotStarted.location(),
                objects: unit.members.len().max(record.map_or(0, |record| record.objects)),
                paused_by_user: was_paused || cluster.is_some_and(marks::paused_by_user),
                health_checks_paused: false,
                paused_seconds: None,
                error: None,
                next: None,
                on_abort: None,
                is_retired: self.command == "retire",
            }));
        }
    }

    pub fn expect_recorded(&self, record: &UnitRecord) {
        self.expect(&Unit { name: record.name.clone(), members: Vec::new() }, Some(record));
    }

    /// Notes a check after the move. It has passed unless some call brings an error.
    pub fn verified(&self, object: &Key, check: Check, mut findings: Vec<Finding>) {
        // These are about the target, where an operator would not find the objects by the source's namespace.
        if let Some(to) = &self.state.locked().fold.report.to_namespace {
            for finding in &mut findings {
                finding.message =
                    finding.message.replace(&format!(" {}/", object.namespace), &format!(" {to}/"));
            }
        }
        let failures = findings.iter().filter(|found| found.blocks()).map(|found| found.message.clone());
        self.note(Event::Verified { object: object.clone(), check, failures: failures.collect() });
        self.findings(findings);
    }

    /// Sets a unit's step without a word: it was found, not reached.
    pub fn found_at(&self, unit: &str, step: Step) {
        self.note_unit(unit, UnitEvent::At(step));
    }

    pub fn step(&self, unit: &str, step: Step) {
        self.found_at(unit, step);
        let State { fold, progress, keeps_progress_quiet: false, .. } = &mut *self.state.locked() else {
            return;
        };
        let rows = &fold.report.clusters;
        if let Some(cluster) = rows.iter().find(|row| row.unit == unit && row.namespace == self.namespace) {
            progress.step(&self.bars, &self.full_name(unit), cluster, rows);
        }
    }

    /// On a terminal, shows what the run is doing for as long as the result is held.
    #[must_use]
    pub fn busy(&self, doing: &'static str) -> ProgressBar {
        self.state.locked().progress.busy(&self.bars, doing)
    }

    pub fn bar(&self, template: &str) -> ProgressBar {
        progress::bar(&self.bars, template)
    }

    /// Notes that a unit runs again, on either side.
    pub fn unpaused(&self, record: &UnitRecord) {
        let seconds = Duration::from_millis(now_millis().saturating_sub(record.started_at)).as_secs_f64();
        self.note_unit(&record.name, UnitEvent::Unpaused { objects: record.objects, seconds });
    }

    pub fn failed(&self, unit: &str, error: &anyhow::Error) {
        match error.downcast_ref::<Finding>() {
            Some(finding) => self.finding(finding.clone()),
            None => error!("Cluster {}: {error:#}", self.full_name(unit)),
        }
        self.note_unit(unit, UnitEvent::Failed(format!("{error:#}")));
    }

    pub fn error(&self, error: &anyhow::Error) {
        match error.downcast_ref::<Finding>() {
            Some(finding) => self.finding(finding.clone()),
            // The error of one namespace is told when it happens, and may be the run's too.
            None if !self.state.locked().said.insert(format!("{error:#}")) => {}
            None => error!("{error:#}"),
        }
    }

    pub fn finish(&self, error: Option<anyhow::Error>, conclusion: Conclusion) -> Report {
        if let Some(error) = &error {
            self.error(error);
        }
        let mut state = self.state.locked();
        state.progress.clear();
        let mut report = Report {
            schema_version: SCHEMA_VERSION,
            command: self.command,
            requests: state.apis.iter().map(|api| (api.side, api.client.requests())).collect(),
            seconds: self.started.elapsed().as_millis() as f64 / 1000.0,
            error: error.map(|error| format!("{error:#}")),
            outcome: conclusion.outcome,
            held: conclusion.is_held,
            was_interrupted: conclusion.was_interrupted,
            unfinished: !conclusion.unfinished_in.is_empty(),
            unfinished_in: conclusion.unfinished_in,
            command_line: conclusion.command_line,
            ..std::mem::take(&mut state.fold).finish()
        };
        report.next_steps = next::steps(&report);
        report
    }
}

/// How a run has ended.
#[derive(Default)]
pub struct Conclusion {
    pub outcome: Outcome,
    pub is_held: bool,
    pub was_interrupted: bool,
    pub unfinished_in: Vec<String>,
    pub command_line: CommandLine,
}

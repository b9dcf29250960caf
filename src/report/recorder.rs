//! Builds the report while a run goes on, so that it is whole whenever the run stops.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar};
use tracing::{error, info};

use super::progress::{self, Progress};
use super::{
    ClusterReport, ClusterState, Outcome, PlanReport, Report, SCHEMA_VERSION, Step, Verification, log, next,
};
use crate::api::Api;
use crate::check::{Check, Finding};
use crate::command_line::CommandLine;
use crate::model::Side;
use crate::model::{Key, capi, marks};
use crate::plan::{Plan, Unit};
use crate::protocol::{UnitRecord, now_millis};
use crate::sync::Locked;

#[derive(Clone)]
pub struct Recorder {
    started: Instant,
    bars: MultiProgress,
    state: Arc<Mutex<State>>,
    /// Whose units it is told of, if that is not the report's one namespace of the moment.
    namespace: Option<String>,
    /// That namespace's, until it is added to the report's.
    plan: Arc<Mutex<Option<PlanReport>>>,
}

#[derive(Default)]
struct State {
    report: Report,
    apis: Vec<Arc<Api>>,
    said: HashSet<String>,
    progress: Progress,
    keeps_findings_quiet: bool,
}

impl Recorder {
    pub fn new(command: &'static str, bars: MultiProgress) -> Self {
        let report = Report { schema_version: SCHEMA_VERSION, command, ..Report::default() };
        let state = Arc::new(Mutex::new(State { report, ..State::default() }));
        Self { started: Instant::now(), bars, state, namespace: None, plan: Arc::default() }
    }

    /// Whoever prints the report then logs them.
    pub fn keep_findings_quiet(&self) {
        self.state.locked().keeps_findings_quiet = true;
    }

    pub fn for_namespace(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), plan: Arc::default(), ..self.clone() }
    }

    pub fn planned(&self, plan: &Plan) {
        *self.plan.locked() = Some(plan.into());
        if self.namespace.is_none() {
            self.edit(|report| report.plan = self.plan.locked().take());
        }
    }

    /// Leaves none, so that the next namespace's can be told from it.
    pub fn take_plan(&self) -> Option<PlanReport> {
        match self.namespace {
            Some(_) => self.plan.locked().take(),
            None => self.state.locked().report.plan.take(),
        }
    }

    pub fn forget_errors(&self) {
        self.edit(|report| report.clusters.iter_mut().for_each(|row| row.error = None));
    }

    /// With its namespace, if that is one of several.
    pub fn full_name(&self, unit: &str) -> String {
        self.namespace.as_ref().map_or(unit.into(), |namespace| format!("{namespace}/{unit}"))
    }

    /// It returns nothing, since nothing may be decided by the report.
    pub fn edit(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.state.locked().report)
    }

    /// `context` is empty for a side that no kubeconfig names.
    pub fn connected(&self, api: &Arc<Api>, context: &str) {
        let State { report, apis, .. } = &mut *self.state.locked();
        report.servers.insert(api.side, api.client.server());
        report.contexts.extend((!context.is_empty()).then(|| (api.side, context.into())));
        info!("the {} is {}", api.side, report.server(api.side));
        apis.push(api.clone());
    }

    pub fn disconnected(&self, side: Side) {
        self.edit(|report| {
            report.servers.remove(&side);
            report.contexts.remove(&side);
        });
    }

    pub fn sides(&self) -> Vec<Arc<Api>> {
        self.state.locked().apis.clone()
    }

    /// Two namespaces can each have a Cluster of one name, and so the same message about different objects.
    pub fn finding(&self, finding: Finding) {
        self.finding_once(&format!("{} {:?}", finding.message, finding.subjects), finding);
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
        state.report.findings.push(finding);
    }

    /// Gives each of a unit's Clusters a row in the report. With a record the target may have a copy, and
    /// the run may stop before it has looked.
    pub fn expect(&self, unit: &Unit, record: Option<&UnitRecord>) {
        let is_users_pause =
            |name: &str| unit.clusters().any(|c| c.key.name == name && marks::paused_by_user(c));
        let recorded = record.into_iter().flat_map(|record| record.clusters.keys());
        let on_target = if record.is_some() { ClusterState::Unknown } else { ClusterState::Absent };
        let Report { clusters: rows, namespace, command, .. } = &mut self.state.locked().report;
        let namespace = self.namespace.as_ref().unwrap_or(namespace);
        for name in unit.clusters().map(|cluster| &cluster.key.name).chain(recorded) {
            let is_paused =
                unit.clusters().any(|cluster| &cluster.key.name == name && capi::is_paused(cluster));
            let on_source = if is_paused { ClusterState::Paused } else { ClusterState::Running };
            let row = ClusterReport {
                on_source: Some(on_source).filter(|_| !matches!(*command, "restore" | "drill")),
                on_target: Some(on_target).filter(|_| *command != "backup"),
                namespace: namespace.clone(),
                name: name.clone(),
                unit: unit.name.clone(),
                step: Step::NotStarted,
                location: Step::NotStarted.location(),
                objects: unit.members.len().max(record.map_or(0, |record| record.objects)),
                paused_by_user: is_users_pause(name)
                    || record.and_then(|r| r.clusters.get(name)).is_some_and(|c| c.baseline.paused),
                health_checks_paused: false,
                paused_seconds: None,
                error: None,
                next: None,
                on_abort: None,
            };
            if let Err(place) =
                rows.binary_search_by(|row| (&row.namespace, &row.name).cmp(&(namespace, name)))
            {
                rows.insert(place, row);
            }
        }
    }

    pub fn expect_recorded(&self, record: &UnitRecord) {
        self.expect(&Unit { name: record.name.clone(), members: Vec::new() }, Some(record));
    }

    /// Notes a check after the move. It has passed unless some call brings an error.
    pub fn verified(&self, object: &Key, check: Check, mut findings: Vec<Finding>) {
        self.edit(|Report { verified, to_namespace, .. }| {
            // These are about the target, where an operator would not find the objects by the source's namespace.
            for (finding, to) in
                findings.iter_mut().filter_map(|finding| Some((finding, to_namespace.as_ref()?)))
            {
                finding.message =
                    finding.message.replace(&format!(" {}/", object.namespace), &format!(" {to}/"));
            }
            let place = verified.binary_search_by(|row| (&row.object, row.check).cmp(&(object, check)));
            let place = place.unwrap_or_else(|place| {
                verified.insert(place, Verification { object: object.clone(), check, failures: Vec::new() });
                place
            });
            let failures = &mut verified[place].failures;
            failures
                .extend(findings.iter().filter(|found| found.blocks()).map(|found| found.message.clone()));
            failures.sort();
            failures.dedup();
        });
        findings.into_iter().for_each(|finding| self.finding(finding));
    }

    /// Sets a unit's step without a word: it was found, not reached.
    pub fn found_at(&self, unit: &str, step: Step) {
        self.rows(unit, |row| {
            (row.step, row.location) = (step, step.location());
            row.health_checks_paused &= step != Step::Moved;
        });
    }

    pub fn step(&self, unit: &str, step: Step) {
        self.found_at(unit, step);
        let State { report, progress, .. } = &mut *self.state.locked();
        let namespace = self.namespace.as_ref().unwrap_or(&report.namespace);
        if let Some(cluster) =
            report.clusters.iter().find(|row| row.unit == unit && &row.namespace == namespace)
        {
            progress.step(&self.bars, &self.full_name(unit), cluster, &report.clusters);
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
        self.rows(&record.name, |row| {
            row.objects = row.objects.max(record.objects);
            row.paused_seconds = Some(seconds).filter(|_| !row.paused_by_user);
        });
    }

    pub fn failed(&self, unit: &str, error: &anyhow::Error) {
        match error.downcast_ref::<Finding>() {
            Some(finding) => self.finding(finding.clone()),
            None => error!("Cluster {}: {error:#}", self.full_name(unit)),
        }
        self.rows(unit, |row| {
            let earlier = row.error.take().map(|earlier| format!("{earlier}; then "));
            row.error = Some(format!("{}{error:#}", earlier.unwrap_or_default()));
        });
    }

    /// Changes the row of each of a unit's Clusters.
    pub fn rows(&self, unit: &str, change: impl FnMut(&mut ClusterReport)) {
        let Report { clusters, namespace, .. } = &mut self.state.locked().report;
        let namespace = self.namespace.as_ref().unwrap_or(namespace);
        clusters.iter_mut().filter(|row| row.unit == unit && &row.namespace == namespace).for_each(change);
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
        error.iter().for_each(|error| self.error(error));
        let mut state = self.state.locked();
        state.progress.clear();
        state.report.requests = state.apis.iter().map(|api| (api.side, api.client.requests())).collect();
        let mut report = std::mem::take(&mut state.report);
        report.seconds = self.started.elapsed().as_millis() as f64 / 1000.0;
        report.error = error.map(|error| format!("{error:#}"));
        report.outcome = conclusion.outcome;
        report.held = conclusion.is_held;
        report.unfinished = !conclusion.unfinished_in.is_empty();
        report.unfinished_in = conclusion.unfinished_in;
        report.command_line = conclusion.command_line;
        report.next_steps = next::steps(&report);
        report
    }
}

/// How a run has ended.
#[derive(Default)]
pub struct Conclusion {
    pub outcome: Outcome,
    pub is_held: bool,
    pub unfinished_in: Vec<String>,
    pub command_line: CommandLine,
}

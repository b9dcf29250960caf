//! Tells the report where each unit stands, and what the next run would do with it. It only reads.

use std::collections::BTreeSet;

use anyhow::Result;

use super::context::{Context, Site};
use super::evidence;
use super::job::Job;
use super::reading::Overview;
use crate::model::{Object, capi, marks};
use crate::protocol::unit::{self, Action};
use crate::protocol::{
    Goal, Left, Progress, Purpose, Reach, SourceCluster, Stage, TargetCluster, UnitFacts, UnitRecord,
};
use crate::report::{ClusterState, Course, Event, Step, UnitEvent};

/// Whether the user may read all that the decisions go by.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    Everything,
    OnlyClusters,
}

pub async fn report_outlook(cx: &Context<'_>, records: Vec<UnitRecord>, sight: Sight) -> Result<()> {
    let (overview, recorder) = (Overview::read(cx).await?, &cx.session.recorder);
    for record in records {
        let job = overview.job(cx, record);
        let facts = evidence::facts(cx, &job);
        recorder.expect(&job.unit, Some(&job.record));
        recorder.found_at(
            job.name(),
            match step(&facts) {
                Step::Moved if cx.header.holds_health_checks => Step::TakeOver,
                step => step,
            },
        );
        note_states(cx, &job, None);
        if sight == Sight::Everything {
            let actions = [on_rerun(cx, &facts), unit::next(&facts, Goal::Abort)];
            for action in actions {
                if let Action::Stop(stop) = action {
                    recorder.finding(evidence::finding(cx, &job, stop).softened());
                }
            }
            let [on_rerun, on_abort] = actions.map(course);
            recorder.note_unit(job.name(), UnitEvent::Outlook { on_rerun, on_abort });
        }
    }
    for unit in overview.units() {
        recorder.expect(unit, None);
        if cx.header.purpose == Purpose::Backup {
            for cluster in unit.clusters() {
                let on_source = Some(ClusterState::of(Some(cluster)));
                recorder.note(Event::Seen { cluster: cluster.key.clone(), on_source, on_target: None });
            }
        }
    }
    Ok(())
}

/// Tells the report what each side has of a unit's Clusters. `next` is about to be done, and a run that is
/// cut short in the middle of it must not say that a Cluster runs.
pub fn note_states(cx: &Context, job: &Job, next: Option<Action>) {
    let state = |site: Reach<&Site>, cluster: Option<&Object>| match site {
        Reach::NoSuchSide => None,
        Reach::Seen(site) if !site.api.client.is_down() => Some(ClusterState::of(cluster)),
        _ => Some(ClusterState::Unknown),
    };
    let target =
        if job.sees_target { cx.target.as_ref().map(|target| &target.site) } else { Reach::Unreachable };
    let present = job.unit.clusters().map(|cluster| &cluster.key.name);
    for name in BTreeSet::from_iter(present.chain(job.record.clusters.keys())) {
        let cluster = cx.key_of(name);
        let original = job.unit.clusters().find(|original| original.key == cluster);
        let mut on_source = state(cx.source.as_ref(), original);
        let mut on_target = state(target, job.target.get(&cluster));
        // The source is not read again after an undo has unpaused it.
        if job.progress == Progress::Unpaused && original.is_some_and(marks::paused_by_us) {
            on_source = Some(ClusterState::Running);
        }
        if next == Some(Action::Pause) && on_source.is_some() {
            on_source = Some(ClusterState::Paused);
        }
        if next == Some(Action::Copy) && on_target == Some(ClusterState::Absent) {
            on_target = Some(ClusterState::Paused);
        }
        let is_held = |check: &Object| {
            capi::cluster_name(check) == Some(name) && check.annotation(capi::PAUSED) == Some(marks::OURS)
        };
        let are_paused = job.target.of(capi::HEALTH_CHECK).any(is_held);
        cx.session.recorder.note(Event::HealthChecks { cluster: cluster.clone(), are_paused });
        cx.session.recorder.note(Event::Seen { cluster, on_source, on_target });
    }
}

/// A move first settles what was decided, and without the source's journal it aborts before it starts over.
fn on_rerun(cx: &Context, facts: &UnitFacts) -> Action {
    let first = match cx.seen_source().map(|source| source.journal.header()) {
        None => Goal::Finish,
        Some(Some(_)) => Goal::Recover,
        Some(None) => Goal::Abort,
    };
    match unit::next(facts, first) {
        stop @ Action::Stop(_) => stop,
        _ => unit::next(facts, Goal::Finish),
    }
}

/// The step that a unit has been found at.
pub fn step(facts: &UnitFacts) -> Step {
    let (source, target) = (facts.source.seen(), facts.target.seen());
    let stage = source.map(|source| source.record).or(target.map(|target| target.record));
    let has_copy = target.is_some_and(|target| target.exist);
    if unit::is_committed(facts) {
        match target.map(|target| target.cluster) {
            _ if source.is_some_and(|source| source.left != Left::Nothing) => Step::Release,
            Some(TargetCluster::HandedOver) => Step::Moved,
            _ => Step::Resume,
        }
    } else if stage == Some(Stage::Undoing) {
        Step::Undo
    } else if facts.purpose.restores() {
        if stage == Some(Stage::Confirmed) { Step::Held } else { Step::Copy }
    } else if source
        .is_some_and(|source| source.cluster == SourceCluster::Running && source.record != Stage::Unrecorded)
    {
        Step::Pause
    } else if has_copy {
        Step::Copy
    } else {
        Step::Pause
    }
}

fn course(first: Action) -> Course {
    match first {
        Action::Pause
        | Action::PauseAgain
        | Action::Copy
        | Action::AwaitPause
        | Action::CheckFitness
        | Action::Commit
        | Action::Mark
        | Action::Mirror
        | Action::DeleteMembers
        | Action::DeleteClusters
        | Action::Resume => Course::Finish,
        Action::BeginUndo | Action::Unpause | Action::RemoveCopies | Action::Erase => Course::Undo,
        Action::Rest(_) => Course::Leave,
        Action::Stop(_) => Course::Stop,
    }
}

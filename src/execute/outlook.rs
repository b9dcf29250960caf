//! Where each unit of an unfinished move stands, and what the next run would do with it. It only reads.

use anyhow::Result;

use super::context::Context;
use super::evidence;
use super::reading::Overview;
use crate::protocol::unit::{self, Action};
use crate::protocol::{Goal, Left, SourceCluster, Stage, TargetCluster, UnitFacts, UnitRecord, stops};
use crate::report::{Course, Step};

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
        if sight == Sight::Everything {
            let actions = [on_rerun(cx, &facts), unit::next(&facts, Goal::Abort)];
            for action in actions {
                if let Action::Stop(stop) = action {
                    let particulars = evidence::particulars(cx, &job);
                    recorder
                        .finding(stops::of_unit(stop, facts.purpose, job.name(), &particulars).softened());
                }
            }
            recorder.foresee(job.name(), course(actions[0]), course(actions[1]));
        }
    }
    overview.units().for_each(|unit| recorder.expect(unit, None));
    Ok(())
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

//! The real loop keeps every promise, and the world notices when it does not.

use std::thread;
use std::time::Duration;

use super::trial::{Mishap, Trial};
use super::world::{Broken, Edit, Flaw};
use crate::check::Check;
use crate::model::Side::{Source, Target};
use crate::protocol::UnitFacts;
use crate::protocol::steps::{self, Step, Write};
use crate::protocol::unit::Action;
use crate::report::Report;
use crate::sync::Locked;

/// A move has fewer writes than this.
const WRITES: usize = 120;
const EDITS: [Edit; 3] = [Edit::ChangeSecret, Edit::AddSecret, Edit::AddClaim];

/// Each in a runtime of its own, so that nothing of one trial runs on in the next. Unoptimised, a run needs more
/// stack than a test has.
fn on_a_stopped_clock<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> T {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(work())
    };
    thread::scope(|scope| {
        thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, run).unwrap().join().unwrap()
    })
}

/// `CAPI_MOVE_SIMULATION_SEED` gives other delays and other edits.
fn seed(write: usize) -> u64 {
    let base: u64 = std::env::var("CAPI_MOVE_SIMULATION_SEED").map_or(0, |seed| seed.parse().unwrap());
    base * WRITES as u64 + write as u64
}

fn told(report: &Report) -> String {
    format!("{}", serde_json::json!([report.error, report.findings, report.clusters]))
}

/// Ends the work as an operator would, with a move or an abort, and returns the first promise that was broken.
async fn conclude(trial: &Trial, command: &str) -> Option<(Broken, String)> {
    let mut report = trial.run(command, None, None).await.report.unwrap();
    // A claim under a Cluster that has yet to move is rightly refused.
    let is_refused = report.errors().any(|finding| finding.check == Check::OtherKind);
    if is_refused {
        report = trial.run("abort", None, None).await.report.unwrap();
    }
    let mut world = trial.world.locked();
    world.check_at_rest();
    if report.outcome.exit_code() != 0 || (command == "move" && !is_refused && !world.has_moved()) {
        world.broken.get_or_insert((Broken::NotAtRest, told(&report)));
    }
    world.broken.clone()
}

/// A run of `command` meets the mishap at each of its writes in turn, and a user's edit at one before that.
fn sweep(command: &str, mishap: Mishap) {
    for write in 0..WRITES {
        let is_past_the_last = on_a_stopped_clock(async || {
            let (trial, mut random) = (Trial::new(seed(write)), fastrand::Rng::with_seed(seed(write)));
            if command == "abort" {
                trial.run("move", Some((random.usize(20..50), Mishap::Kill)), None).await;
            }
            let edit = (random.usize(write.saturating_sub(15)..=write), random.choice(EDITS).unwrap());
            let ended = trial.run(command, Some((write, mishap)), Some(edit)).await;
            // Exit codes 0 and 1 both promise that nothing is left to do.
            if ended.report.as_ref().is_some_and(|report| report.outcome.exit_code() <= 1)
                && mishap != Mishap::Refusal
            {
                trial.world.locked().check_at_rest();
            }
            let then = random.choice(["move", "abort"]).unwrap();
            let first = ended.report.as_ref().map(told);
            assert_eq!(
                conclude(&trial, then).await,
                None,
                "{mishap:?} at write {write}, {edit:?}, then {then}: {}",
                first.unwrap_or_default()
            );
            ended.writes <= write
        });
        // An abort has as many writes as the move before it has left it.
        if is_past_the_last && write > 60 {
            return;
        }
    }
    panic!("a {command} has more than {WRITES} writes");
}

#[test]
fn a_move_is_killed_at_every_write() {
    sweep("move", Mishap::Kill);
}

#[test]
fn a_move_is_interrupted_at_every_write() {
    sweep("move", Mishap::Interrupt);
}

#[test]
fn a_move_loses_the_reply_to_every_write() {
    sweep("move", Mishap::LostReply);
}

#[test]
fn a_move_is_refused_every_write() {
    sweep("move", Mishap::Refusal);
}

#[test]
fn an_abort_is_killed_at_every_write() {
    sweep("abort", Mishap::Kill);
}

/// The promise that some move breaks, with a user's edit at one write after another.
fn first_broken(prepare: impl Fn(&mut Trial) + Sync, edit: Edit) -> Option<Broken> {
    (0..WRITES).rev().step_by(4).find_map(|write| {
        on_a_stopped_clock(async || {
            let mut trial = Trial::new(write as u64);
            prepare(&mut trial);
            trial.run("move", None, Some((write, edit))).await;
            conclude(&trial, "move").await.map(|(broken, _)| broken)
        })
    })
}

fn changed(action: Action, facts: &UnitFacts, at: Action, change: fn(&mut Vec<Write>)) -> Step {
    let mut step = steps::of(action, facts);
    if action == at {
        change(&mut step.writes);
    }
    step
}

#[test]
fn a_wrong_step_is_noticed() {
    type StepOf = fn(Action, &UnitFacts) -> Step;
    let rows: [(StepOf, Broken); 3] = [
        (
            |action, facts| {
                changed(action, facts, Action::Commit, |writes| {
                    writes.extend([Write::Unpause(Source), Write::Unpause(Target)])
                })
            },
            Broken::TwoManagers,
        ),
        (
            |action, facts| {
                changed(action, facts, Action::DeleteMembers, |writes| writes.push(Write::Unpause(Source)))
            },
            Broken::RunsIncomplete,
        ),
        (
            |action, facts| {
                changed(action, facts, Action::Resume, |writes| {
                    writes.retain(|&write| write != Write::UnmarkMembers(Target))
                })
            },
            Broken::NotAtRest,
        ),
    ];
    for (step_of, broken) in rows {
        assert_eq!(first_broken(|trial| trial.step_of = step_of, Edit::ChangeSecret), Some(broken));
    }
}

#[test]
fn it_takes_the_fence_to_keep_a_late_dependent_and_a_version_to_keep_a_server() {
    let with = |flaw, lag| {
        move |trial: &mut Trial| {
            let mut world = trial.world.locked();
            world.flaw = flaw;
            world.lag = Duration::from_secs(lag);
        }
    };
    assert_eq!(first_broken(with(Flaw::FenceLetsCollectorThrough, 0), Edit::AddClaim), Some(Broken::Lost));
    assert_eq!(first_broken(with(Flaw::DeletesAnyVersion, 4), Edit::AddClaim), Some(Broken::Destroyed));
}

//! A fault at one write after another. The audit checks the promises after each write, and the end
//! must be that of an undisturbed run.

mod scenario;
mod writes;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Verdict};
use futures::{StreamExt, TryStreamExt, stream};
use scenario::{Scenario, Trial};
pub use writes::{SIDE_BY_SIDE, Then, Writes};

use crate::case::Case;
use crate::lab::Lab;

crate::tests![
    one_cluster,
    two_clusters,
    finalizers_that_come_back,
    guarded_kinds,
    waiting_for_the_take_over,
    to_another_namespace,
    races_lost_to_a_finalizer,
    races_lost_without_a_fence,
    an_abort,
    the_reply_to_every_write_is_lost,
    killed_while_it_makes_the_namespace,
];

/// The small cluster and what it shares take more writes than this.
const FEWEST_WRITES: usize = 50;

/// Names the build whose runs are killed, so that the one under test settles what an older release left.
const FIRST_PROGRAM: &str = "CAPI_MOVE_FIRST_PROGRAM";

/// Call it before each run that is to be killed.
pub fn use_first_program(case: &Case) -> Result<()> {
    if let Some(named) = std::env::var_os(FIRST_PROGRAM) {
        case.run_next_with(
            std::fs::canonicalize(named).with_context(|| format!("cannot find ${FIRST_PROGRAM}"))?,
        );
    }
    Ok(())
}

async fn kill_moves(scenario: Scenario, writes: Writes) -> Result<()> {
    let swept = writes.sweep(scenario as u64, async |write, then| {
        let trial = Trial::start(scenario).await?;
        let killed = trial.kill_at(write).await?;
        trial.settle(then).await.map(|()| killed)
    });
    assert!(swept.await? > FEWEST_WRITES);
    Ok(())
}

async fn one_cluster() -> Result<()> {
    kill_moves(Scenario::OneCluster, Writes::one_in(5)?).await
}

async fn two_clusters() -> Result<()> {
    kill_moves(Scenario::TwoClusters, Writes::sample()?).await
}

async fn finalizers_that_come_back() -> Result<()> {
    kill_moves(Scenario::FinalizersComeBack, Writes::sample()?).await
}

async fn guarded_kinds() -> Result<()> {
    kill_moves(Scenario::GuardedKinds, Writes::sample()?).await
}

async fn waiting_for_the_take_over() -> Result<()> {
    kill_moves(Scenario::Wait, Writes::sample()?).await
}

async fn to_another_namespace() -> Result<()> {
    kill_moves(Scenario::ToNamespace, Writes::sample()?).await
}

async fn races_lost_to_a_finalizer() -> Result<()> {
    kill_moves(Scenario::LostRaces, Writes::sample()?).await
}

async fn races_lost_without_a_fence() -> Result<()> {
    kill_moves(Scenario::Unfenced, Writes::sample()?).await
}

async fn an_abort() -> Result<()> {
    let swept = Writes::sample()?.sweep(0, async |write, then| {
        let case = Case::new().await?;
        use_first_program(&case)?;
        case.kill_before(Call::is_commit).await?;
        case.kill_at_write(write);
        use_first_program(&case)?;
        let killed = case.run("abort --lock-term 1s").await?.was_killed();
        case.wire.set_hook(None);
        case.run(if then == Then::Abort { "abort" } else { "move" }).await?.exits(0);
        match then {
            Then::Abort => case.ensure_as_before().await?,
            Then::RunAgain => case.ensure_moved().await?,
        }
        Ok(killed)
    });
    assert!(swept.await? > FEWEST_WRITES / 2);
    Ok(())
}

/// Only a repeat gets its reply, so one run loses that of each write in turn.
async fn the_reply_to_every_write_is_lost() -> Result<()> {
    let (case, lost) = (Case::new().await?, Arc::new(Mutex::new(HashSet::new())));
    let seen = lost.clone();
    case.hook(move |_, call| {
        let is_new = call.write.is_some()
            && seen
                .lock()
                .unwrap()
                .insert(format!("{:?} {} {} {}", call.side, call.method, call.path, call.body));
        std::future::ready(Ok(if is_new { Verdict::LoseReply } else { Verdict::Pass }))
    });
    case.run("").await?.exits(0).says("retrying");
    assert!(lost.lock().unwrap().len() > FEWEST_WRITES);
    case.ensure_moved().await
}

async fn killed_while_it_makes_the_namespace() -> Result<()> {
    let trial = async |write: usize| {
        let case = Case::without_target_namespace(
            Lab::common().await?,
            [fleet::shared()?, fleet::cluster("alpha")?].concat(),
        )
        .await?;
        use_first_program(&case)?;
        case.kill_at(move |call| call.write == Some(write)).await?;
        case.run("abort").await?.exits(0);
        case.ensure_as_before().await?;
        let namespace = case.target().get("", &format!("Namespace/{}", case.namespace)).await?;
        assert!(
            namespace.is_none_or(|namespace| namespace["metadata"]["deletionTimestamp"].is_string()),
            "write {write}"
        );
        case.run("").await?.exits(0);
        case.ensure_moved().await
    };
    stream::iter(0..8).map(trial).buffer_unordered(SIDE_BY_SIDE).try_collect().await
}

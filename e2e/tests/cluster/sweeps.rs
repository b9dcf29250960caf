//! A fault at every write in turn, and seeded random graphs under random faults. The audit
//! checks the promises after each write, and the end must be that of an undisturbed run.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use capi_move_e2e::wire::{Call, Verdict};
use capi_move_e2e::{fleet, id, until};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};
use rustix::process::Signal;

use crate::case::{Case, object, with};
use crate::contract::link;
use crate::lab::Lab;

crate::tests![
    killed_at_every_write_and_run_again,
    killed_at_every_write_and_aborted,
    an_abort_killed_at_every_write,
    the_reply_to_every_write_is_lost,
    killed_while_it_makes_the_namespace,
    random_graphs_under_random_faults,
];

const SIDE_BY_SIDE: usize = 4;
/// The small cluster and what it shares take more writes than this.
const FEWEST_WRITES: usize = 50;

/// Runs `trial` for write 0, 1, 2 and so on, until one says that a run has no such write.
/// Returns the number of that write.
async fn at_every_write(trial: impl AsyncFn(usize) -> Result<bool>) -> Result<usize> {
    let end = AtomicUsize::new(usize::MAX);
    let writes =
        stream::iter(0..).take_while(|&write| std::future::ready(write < end.load(Ordering::SeqCst)));
    let trials = writes.map(async |write| {
        if !trial(write).await.with_context(|| format!("at write {write}"))? {
            end.fetch_min(write, Ordering::SeqCst);
        }
        anyhow::Ok(())
    });
    trials.buffer_unordered(SIDE_BY_SIDE).try_collect::<()>().await?;
    Ok(end.into_inner())
}

async fn audited() -> Result<Arc<Case>> {
    let case = Case::new().await?;
    case.audit().await?;
    Ok(case)
}

async fn killed_at_every_write_and_run_again() -> Result<()> {
    let writes = at_every_write(async |write| {
        let case = audited().await?;
        let killed = case.kill_at(move |call| call.write == Some(write)).await?.code.is_none();
        case.run("").await?.exits(0);
        case.ensure_moved().await?;
        Ok(killed)
    });
    assert!(writes.await? > FEWEST_WRITES);
    Ok(())
}

async fn ensure_aborted(case: &Case) -> Result<()> {
    let committed = case.wire.calls().iter().any(Call::is_commit);
    if committed { case.ensure_moved().await } else { case.ensure_as_before().await }
}

async fn killed_at_every_write_and_aborted() -> Result<()> {
    let writes = at_every_write(async |write| {
        let case = audited().await?;
        let killed = case.kill_at(move |call| call.write == Some(write)).await?.code.is_none();
        case.run("abort").await?.exits(0);
        ensure_aborted(&case).await?;
        Ok(killed)
    });
    assert!(writes.await? > FEWEST_WRITES);
    Ok(())
}

async fn an_abort_killed_at_every_write() -> Result<()> {
    let writes = at_every_write(async |write| {
        let case = audited().await?;
        case.hook(async |case, call| {
            Ok(if call.is_commit() {
                case.signal(Signal::KILL).map(|()| Verdict::Reset)?
            } else {
                Verdict::Pass
            })
        });
        case.run("--lock-term 1s").await?;
        let fatal = case.wire.writes() + write;
        let killed = case.kill_with("abort", move |call| call.write == Some(fatal)).await?.code.is_none();
        let again = write % 2 == 0;
        case.run(if again { "abort" } else { "move" }).await?.exits(0);
        if again {
            case.ensure_as_before().await?
        } else {
            case.ensure_moved().await?
        }
        Ok(killed)
    });
    assert!(writes.await? > FEWEST_WRITES / 2);
    Ok(())
}

/// Only a repeat gets its reply, so one run loses that of each write in turn.
async fn the_reply_to_every_write_is_lost() -> Result<()> {
    let (case, lost) = (audited().await?, Arc::new(Mutex::new(HashSet::new())));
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
        case.audit().await?;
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

async fn random_graphs_under_random_faults() -> Result<()> {
    let trial = async |seed| random_trial(Rng::with_seed(seed)).await.with_context(|| format!("seed {seed}"));
    stream::iter(0..8).map(trial).buffer_unordered(SIDE_BY_SIDE).try_collect().await
}

/// Two clusters with random objects under them, some shared and some in cycles.
async fn random_case(random: &mut Rng) -> Result<Arc<Case>> {
    let mut objects = [fleet::shared()?, fleet::cluster("alpha")?, fleet::cluster("beta")?].concat();
    let mut extra: Vec<(String, &str)> = Vec::new();
    for index in 0..random.usize(3..9) {
        let home = ["alpha", "beta", "common"][random.usize(..3)];
        let mut pick = |home: &str| {
            let within: Vec<_> =
                objects.iter().map(id).filter(|id| id.contains(home) && !id.contains("Binding")).collect();
            within[random.usize(..within.len())].clone()
        };
        let mut owners =
            if home == "common" { vec![pick("alpha"), pick("beta")] } else { vec![pick(home), pick(home)] };
        owners.dedup();
        let own = format!("{}/{home}-{index}", ["Widget", "Secret", "ConfigMap"][random.usize(..3)]);
        let new = object(&own, &owners.iter().map(String::as_str).collect::<Vec<_>>());
        objects.push(if random.bool() {
            with(new, &["metadata", "finalizers"], vec!["lab.test/hold"])
        } else {
            new
        });
        extra.push((own, home));
    }
    let case = Case::on(Lab::common().await?, objects).await?;
    for ((one, home), (other, other_home)) in extra.iter().zip(&extra[1..]) {
        if home == other_home {
            link(&case, one, other).await?;
            link(&case, other, one).await?;
        }
    }
    case.remember().await?;
    Ok(case)
}

async fn random_trial(mut random: Rng) -> Result<()> {
    let case = random_case(&mut random).await?;
    case.audit().await?;
    for command in ["move", ["move", "abort"][random.usize(..2)], "move"].into_iter().zip([true, true, false])
    {
        let fatal = command.1.then(|| case.wire.writes() + random.usize(..90));
        let dice = Mutex::new(random.fork());
        case.hook(move |case, call| {
            let verdict = match dice.lock().unwrap().u8(..100) {
                _ if call.write.is_some() && call.write == fatal => {
                    case.signal(Signal::KILL).map(|()| Verdict::Pass)
                }
                0 => Ok(Verdict::Reset),
                1 => Ok(Verdict::reply(503, "")),
                2 => Ok(Verdict::reply(404, "not found")),
                3..=5 if call.write.is_some() => Ok(Verdict::LoseReply),
                _ => Ok(Verdict::Pass),
            };
            std::future::ready(verdict)
        });
        let run =
            case.run(&format!("{} --lock-term 1s --max-paused {}", command.0, random.u8(1..=2))).await?;
        if run.code.is_some() {
            run.exits(0);
        }
        until("the wire is idle", || async { case.wire.is_idle() }).await?;
    }
    case.ensure_moved().await
}

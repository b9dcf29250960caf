//! Seeded random graphs under random faults. The end must be that of an undisturbed run.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use capi_move_e2e::wire::Verdict;
use capi_move_e2e::{fleet, id, until};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};
use rustix::process::Signal;

use crate::case::{Case, object, with};
use crate::contract::link;
use crate::lab::Lab;
use crate::sweeps::SIDE_BY_SIDE;

crate::tests![random_graphs_under_random_faults];

const SEEDS: u64 = 8;
/// With these a fleet is large enough to be watched. That takes long, so only one seed in four has them.
const MORE_CLUSTERS: [&str; 3] = ["delta", "gamma", "omega"];

async fn random_graphs_under_random_faults() -> Result<()> {
    let trial = async |seed| {
        let more = if seed % 4 == 1 { &MORE_CLUSTERS[..] } else { &[] };
        random_trial(Rng::with_seed(seed), more).await.with_context(|| format!("seed {seed}"))
    };
    let seeds: Vec<u64> = match std::env::var("CAPI_MOVE_SEEDS") {
        Ok(list) => list.split_whitespace().map(str::parse).collect::<Result<_, _>>()?,
        Err(_) => (0..SEEDS).collect(),
    };
    stream::iter(seeds).map(trial).buffer_unordered(SIDE_BY_SIDE).try_collect().await
}

/// Two clusters with random objects under them, some shared and some in cycles, and `more` plain ones.
async fn random_case(random: &mut Rng, more: &[&str]) -> Result<Arc<Case>> {
    let (mut objects, clusters) = (fleet::shared()?, [&["alpha", "beta"], more].concat());
    for name in &clusters {
        objects.extend(fleet::cluster(name)?);
    }
    let mut extra: Vec<(String, &str)> = Vec::new();
    for index in 0..random.usize(3..9) {
        let home = ["alpha", "beta", "common"][random.usize(..3)];
        let mut pick = |home: &str| {
            let within: Vec<_> =
                objects.iter().map(id).filter(|id| id.contains(home) && !id.contains("Binding")).collect();
            within[random.usize(..within.len())].clone()
        };
        // Every Cluster owns a common one. An abort would rightly keep it on the source for any that does not.
        let homes = if home == "common" { &clusters[..] } else { &[home, home] };
        let mut owners: Vec<_> = homes.iter().map(|home| pick(home)).collect();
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

async fn random_trial(mut random: Rng, more: &[&str]) -> Result<()> {
    let case = random_case(&mut random, more).await?;
    let mut log = String::new();
    for command in ["move", ["move", "abort"][random.usize(..2)], "move"].into_iter().zip([true, true, false])
    {
        let fatal = command.1.then(|| case.wire.writes() + random.usize(..45 * (2 + more.len())));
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
        // The next run has to outlast the lock of one that is killed.
        let term = if command.1 { "2s" } else { "15s" };
        let run =
            case.run(&format!("{} --lock-term {term} --max-paused {}", command.0, random.u8(1..=2))).await?;
        log += &format!("== {}, which ended with {:?}\n{}", command.0, run.code, run.stderr);
        if run.code.is_some() {
            run.exits(0);
        }
        until("the wire is idle", || async { case.wire.is_idle() }).await?;
    }
    let is_watched = case.wire.calls().iter().any(|call| call.query.contains("watch=true"));
    ensure!(is_watched || more.is_empty(), "the fleet was not watched:\n{log}");
    case.ensure_moved().await.context(log)
}

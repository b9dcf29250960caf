//! Moves a generated fleet on the lab, and measures it from outside. See docs/benchmarks.md.

mod follow;
mod offline;
mod shape;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use capi_move_e2e::fleet::{self, Upstream};
use capi_move_e2e::measure::{Cost, cost};
use capi_move_e2e::plane::{COUNTED_TOKEN, Plane};
use capi_move_e2e::stand_in::{Manner, StandIn};
use capi_move_e2e::{program, relay, text};
use clap::Parser;
use serde_json::Value;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::shape::Shape;

const NAMESPACE: &str = "fleet";

/// Measures a move of clones of the upstream capture if CAPI_MOVE_UPSTREAM is set, and
/// otherwise of the templates.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    shape: Shape,
    /// Only plan the fleet, from files
    #[arg(long, conflicts_with_all = ["clusterctl", "confined", "secrets", "crds", "rtt", "runs"])]
    offline: bool,
    /// Measure `backup --follow` in place of a move
    #[arg(long, conflicts_with_all = ["offline", "clusterctl", "confined", "controllers", "rtt", "runs"])]
    follow: bool,
    /// Have each API server reject what goes beyond some three requests at a time
    #[arg(long)]
    confined: bool,
    /// The round-trip time to each API server
    #[arg(long, default_value = "50ms", value_parser = humantime::parse_duration)]
    rtt: Duration,
    /// A clusterctl to measure beside capi-move
    #[arg(long, value_name = "PATH")]
    clusterctl: Option<PathBuf>,
    /// Each run gets fresh control planes; the one of median time is shown
    #[arg(long, default_value = "1")]
    runs: std::num::NonZeroUsize,
    /// More flags for capi-move, whose log is then shown
    #[arg(last = true)]
    flags: Vec<String>,
}

struct Measures {
    cost: Cost,
    longest_pause: Duration,
    requests: u64,
    rejected: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    tokio::select! {
        result = compare(&options) => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    }
}

async fn compare(options: &Options) -> Result<()> {
    let objects = options.shape.objects()?;
    let origin = if Upstream::find().is_some() { "the capture" } else { "the templates" };
    println!("{} clusters from {origin}, {} objects", options.shape.clusters, objects.len());
    if options.offline {
        let Cost { time, peak_kib, .. } =
            offline::plan(objects, &options.shape.crds()?, &options.flags).await?;
        println!("read, planned and checked in {:.1} s and {} MiB", time.as_secs_f64(), peak_kib / 1024);
        return Ok(());
    }
    drop(objects);
    if options.follow {
        return follow::measure(&options.shape, &options.flags).await;
    }
    let rtt = format!("{:?}", options.rtt);
    println!("{rtt:10}      time  longest pause  requests  rejected  peak memory");
    let ours = median("capi-move", &program()?, &options.flags, options).await?;
    if let Some(path) = &options.clusterctl {
        let theirs = median("clusterctl", path, &[], options).await?;
        println!("capi-move is {:.1} times as fast", theirs.div_duration_f64(ours));
    }
    Ok(())
}

async fn median(name: &str, program: &Path, flags: &[String], options: &Options) -> Result<Duration> {
    let mut runs = Vec::new();
    for _ in 0..options.runs.get() {
        runs.push(measure(program, flags, options).await?);
    }
    runs.sort_by_key(|run| run.cost.time);
    let Measures { cost, longest_pause, requests, rejected } = runs.swap_remove(runs.len() / 2);
    if !flags.is_empty() {
        eprint!("{}", cost.log);
    }
    let (seconds, pause, peak) = (cost.time.as_secs_f64(), longest_pause.as_secs_f64(), cost.peak_kib / 1024);
    println!("{name:10}  {seconds:6.1} s  {pause:11.1} s  {requests:8}  {rejected:8}  {peak:7} MiB");
    Ok(cost.time)
}

async fn measure(program: &Path, flags: &[String], options: &Options) -> Result<Measures> {
    let shape = &options.shape;
    let (source, target) = tokio::try_join!(Plane::start(shape.crds()?), Plane::start(shape.crds()?))?;
    source.create_namespace(NAMESPACE).await?;
    fleet::load(&source, NAMESPACE, shape.unrelated()).await?;
    let unrelated = names(&source).await?;
    fleet::load(&source, NAMESPACE, shape.objects()?).await?;
    let moving = &names(&source).await? - &unrelated;
    let controllers = shape.controllers.then(|| StandIn::start(&source));
    controllers.iter().for_each(|controllers| controllers.manage(NAMESPACE, Manner::default()));

    let mut command = Command::new(program);
    command.args(["move", "-n", NAMESPACE]).args(flags).env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
    let mut relays = Vec::new();
    for (plane, flag) in [(&source, "--kubeconfig"), (&target, "--to-kubeconfig")] {
        fleet::add_provider(plane, "cluster-api", "CoreProvider", "v1.13.4").await?;
        fleet::add_provider(plane, "lab", "InfrastructureProvider", "v1.13.4").await?;
        let mut port = plane.port;
        if !options.rtt.is_zero() {
            relays.push(relay::start(port, options.rtt).await?);
            port = relays[relays.len() - 1].port;
        }
        let mut config = plane.config(port, COUNTED_TOKEN);
        if options.confined {
            fleet::confine(plane, "confined").await?;
            config["users"][0]["user"]["as"] = "confined".into();
        }
        command.arg(flag).arg(plane.write_kubeconfig("measured", &config)?);
    }
    let (pauses, _watches) = watch_pauses(&source, &target);
    // Lets the servers finish the work that starting up and loading gave them.
    sleep(Duration::from_secs(5)).await;

    let cost = cost(&mut command).await?;

    target.await_garbage_collector().await?;
    ensure!(names(&target).await? == moving, "not just the fleet arrived");
    ensure!(names(&source).await? == unrelated, "not just the fleet left");
    let pauses: Vec<_> = pauses.lock().unwrap().values().filter_map(|&(from, to)| Some(to? - from)).collect();
    ensure!(pauses.len() == shape.clusters, "only {} pauses were seen", pauses.len());
    let longest_pause = pauses.into_iter().max().unwrap_or_default();
    let planes = [&source, &target];
    let requests = total(planes, "authenticated_user_requests{username=\"client\"}").await?;
    ensure!(requests > 0, "the API servers do not count requests by user");
    let rejected = total(planes, "apiserver_flowcontrol_rejected_requests_total{").await?;
    Ok(Measures { cost, longest_pause, requests, rejected })
}

async fn names(plane: &Plane) -> Result<BTreeSet<String>> {
    Ok(plane.snapshot(NAMESPACE).await?.0.into_keys().collect())
}

type Pauses = Arc<Mutex<HashMap<String, (Instant, Option<Instant>)>>>;

/// For each Cluster, when it was seen paused on the source and then unpaused on the target.
fn watch_pauses(source: &Plane, target: &Plane) -> (Pauses, JoinSet<Result<()>>) {
    let (pauses, mut watches) = (Pauses::default(), JoinSet::new());
    for (plane, is_source) in [(source, true), (target, false)] {
        let (client, pauses) = ((**plane).clone(), pauses.clone());
        watches.spawn(async move {
            let note = |_, cluster: Value| {
                let (name, mut pauses) =
                    (text(&cluster["metadata"]["name"]).to_owned(), pauses.lock().unwrap());
                match (is_source, cluster["spec"]["paused"] == true) {
                    (true, true) => drop(pauses.entry(name).or_insert((Instant::now(), None))),
                    (false, false) => drop(
                        pauses.entry(name).and_modify(|pause| pause.1 = pause.1.or(Some(Instant::now()))),
                    ),
                    _ => {}
                }
            };
            client.watch("Cluster", note).await
        });
    }
    (pauses, watches)
}

/// The sum of the servers' counters that begin so.
async fn total(planes: [&Plane; 2], counter: &str) -> Result<u64> {
    let mut total = 0.0;
    for plane in planes {
        let (_, metrics) = plane.raw(http::Method::GET, "/metrics", "", &Value::Null).await?;
        for line in String::from_utf8_lossy(&metrics).lines().filter(|line| line.starts_with(counter)) {
            total += line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?;
        }
    }
    Ok(total as u64)
}

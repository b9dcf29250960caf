//! Moves a generated fleet on the lab, and measures it from outside. See docs/benchmarks.md.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use capi_move_e2e::fleet::{self, Upstream};
use capi_move_e2e::plane::{COUNTED_TOKEN, Plane};
use capi_move_e2e::stand_in::{Manner, StandIn};
use capi_move_e2e::{program, relay, text};
use clap::Parser;
use serde_json::Value;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;

const NAMESPACE: &str = "fleet";

/// Measures a move of clones of the upstream capture if CAPI_MOVE_UPSTREAM is set, and
/// otherwise of the templates.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1)]
    clusters: usize,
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
    time: Duration,
    longest_pause: Duration,
    requests: u64,
    peak_kib: u64,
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
    let (_, objects) = generate(options.clusters)?;
    let origin = if Upstream::find().is_some() { "the capture" } else { "the templates" };
    println!(
        "{} clusters from {origin}, {} objects, round trip {:?}",
        options.clusters,
        objects.len(),
        options.rtt
    );
    println!("{:10}  {:>8}  {:>13}  {:>8}  {:>11}", "", "time", "longest pause", "requests", "peak memory");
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
    runs.sort_by_key(|run| run.time);
    let Measures { time, longest_pause, requests, peak_kib } = runs.swap_remove(runs.len() / 2);
    let (seconds, pause) = (time.as_secs_f64(), longest_pause.as_secs_f64());
    println!("{name:10}  {seconds:6.1} s  {pause:11.1} s  {requests:8}  {:7} MiB", peak_kib / 1024);
    Ok(time)
}

/// The CRDs and the objects.
fn generate(clusters: usize) -> Result<(Vec<Value>, Vec<Value>)> {
    let names: Vec<_> = (0..clusters).map(|index| format!("c{index:04}")).collect();
    if let Some(upstream) = Upstream::find() {
        return Ok((upstream.crds("v1.13.4")?, upstream.fleet(&names)?));
    }
    let own = names.iter().map(|name| fleet::cluster_with_workers(name)).collect::<Result<Vec<_>>>()?;
    Ok(([fleet::crds()?, vec![fleet::inventory_crd()?]].concat(), [fleet::shared()?, own.concat()].concat()))
}

async fn measure(program: &Path, flags: &[String], options: &Options) -> Result<Measures> {
    let (crds, objects) = generate(options.clusters)?;
    let (source, target) = tokio::try_join!(Plane::start(crds.clone()), Plane::start(crds))?;
    source.create_namespace(NAMESPACE).await?;
    fleet::load(&source, NAMESPACE, objects).await?;
    let before = source.snapshot(NAMESPACE).await?;
    let controllers = StandIn::start(&source);
    controllers.manage(NAMESPACE, Manner::default());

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
        command.arg(flag).arg(plane.write_kubeconfig("measured", &plane.config(port, COUNTED_TOKEN))?);
    }
    let (pauses, _watches) = watch_pauses(&source, &target);
    // Lets the servers finish the work that starting up and loading gave them.
    sleep(Duration::from_secs(5)).await;

    let log = if flags.is_empty() {
        std::fs::File::create(source.file("move.log"))?.into()
    } else {
        Stdio::inherit()
    };
    let started = Instant::now();
    let mut child = command.stdout(Stdio::null()).stderr(log).kill_on_drop(true).spawn()?;
    let (pid, mut peak_kib) = (child.id().unwrap_or_default(), 0);
    let status = loop {
        peak_kib = peak_kib.max(peak_memory(pid).unwrap_or_default());
        tokio::select! {
            status = child.wait() => break status?,
            () = sleep(Duration::from_millis(20)) => {}
        }
    };
    let time = started.elapsed();
    ensure!(
        status.success(),
        "{status}: {}",
        std::fs::read_to_string(source.file("move.log")).unwrap_or_default()
    );

    target.await_garbage_collector().await?;
    ensure!(target.snapshot(NAMESPACE).await?.ids() == before.ids(), "not everything arrived");
    ensure!(source.snapshot(NAMESPACE).await?.0.is_empty(), "something stayed behind");
    let pauses: Vec<_> = pauses.lock().unwrap().values().filter_map(|&(from, to)| Some(to? - from)).collect();
    ensure!(pauses.len() == options.clusters, "only {} pauses were seen", pauses.len());
    let longest_pause = pauses.into_iter().max().unwrap_or_default();
    Ok(Measures {
        time,
        longest_pause,
        requests: requests(&source).await? + requests(&target).await?,
        peak_kib,
    })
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

/// The high-water mark of resident memory, which only Linux reports here.
fn peak_memory(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok())
}

async fn requests(plane: &Plane) -> Result<u64> {
    let (_, metrics) = plane.raw(http::Method::GET, "/metrics", "", &Value::Null).await?;
    let metrics = String::from_utf8_lossy(&metrics);
    let count = metrics
        .lines()
        .find_map(|line| line.strip_prefix("authenticated_user_requests{username=\"client\"} "));
    Ok(count.ok_or_else(|| anyhow!("the API server does not count requests by user"))?.parse::<f64>()? as u64)
}

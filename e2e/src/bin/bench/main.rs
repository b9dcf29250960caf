//! Moves a generated fleet on the lab, and measures it from outside. See docs/benchmarks.md.

mod follow;
mod moving;
mod offline;
mod shape;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use capi_move_e2e::fleet::Upstream;
use capi_move_e2e::measure::Cost;
use capi_move_e2e::program;
use clap::Parser;

use crate::moving::Measures;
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
    /// Also move this many clusters in one namespace, and compare the times
    #[arg(long, value_name = "CLUSTERS", conflicts_with_all = ["offline", "follow"])]
    against: Option<usize>,
    /// Each run gets fresh control planes; the one of median time is shown
    #[arg(long, default_value = "1")]
    runs: std::num::NonZeroUsize,
    /// More flags for capi-move, whose log is then shown
    #[arg(last = true)]
    flags: Vec<String>,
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
    let Shape { namespaces, clusters, .. } = options.shape;
    println!("{namespaces} x {clusters} clusters from {origin}, {} objects", namespaces * objects.len());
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
    println!(
        "{rtt:10}      time  longest pause  requests  each object  rejected  peak memory   CPU: own  API servers  etcd  collectors"
    );
    let ours = median("capi-move", &program()?, &options.flags, &options.shape, options).await?;
    if let Some(path) = &options.clusterctl {
        let theirs = median("clusterctl", path, &[], &options.shape, options).await?;
        println!("capi-move is {:.1} times as fast", theirs.div_duration_f64(ours));
    }
    if let Some(clusters) = options.against {
        let shape = options.shape.in_one_namespace(clusters);
        let other = median(&format!("1 x {clusters}"), &program()?, &options.flags, &shape, options).await?;
        println!("the first takes {:.2} times as long", ours.div_duration_f64(other));
    }
    Ok(())
}

async fn median(
    name: &str,
    program: &Path,
    flags: &[String],
    shape: &Shape,
    options: &Options,
) -> Result<Duration> {
    let mut runs = Vec::new();
    for _ in 0..options.runs.get() {
        runs.push(moving::measure(program, flags, shape, options).await?);
    }
    runs.sort_by_key(|run| run.cost.time);
    let Measures { cost, longest_pause, objects, requests, rejected, servers } =
        runs.swap_remove(runs.len() / 2);
    if !flags.is_empty() {
        eprint!("{}", cost.log);
    }
    let (seconds, pause, peak) = (cost.time.as_secs_f64(), longest_pause.as_secs_f64(), cost.peak_kib / 1024);
    let each = requests as f64 / objects as f64;
    print!(
        "{name:10}  {seconds:6.1} s  {pause:11.1} s  {requests:8}  {each:11.2}  {rejected:8}  {peak:7} MiB"
    );
    for (time, width) in [cost.cpu].into_iter().chain(servers).zip([9, 11, 4, 10]) {
        print!("{:width$.0} s", time.as_secs_f64());
    }
    println!();
    Ok(cost.time)
}

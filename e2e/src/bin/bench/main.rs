//! Times the commands on a generated fleet, from outside, beside clusterctl and a bare client. See docs/benchmarks.md.

mod floor;
mod follow;
mod job;
mod offline;
mod pauses;
mod shape;
mod stage;
mod standby;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use capi_move_e2e::fleet::Upstream;
use capi_move_e2e::measure::Cost;
use capi_move_e2e::program;
use clap::Parser;

use crate::floor::Floor;
use crate::job::{Job, Tool};
use crate::shape::Shape;
use crate::stage::{Measures, Stage};

const NAMESPACE: &str = "fleet";

/// The fleet is made of clones of the upstream capture if CAPI_MOVE_UPSTREAM is set, and otherwise of the templates.
#[derive(Parser)]
struct Options {
    /// What to time
    #[arg(long, value_delimiter = ',', default_value = "move")]
    jobs: Vec<Job>,
    #[command(flatten)]
    shape: Shape,
    /// Only plan the fleet, from files
    #[arg(long, conflicts_with_all = ["jobs", "clusterctl", "confined", "secrets", "crds", "rtt", "runs"])]
    offline: bool,
    /// Have each API server reject what goes beyond some three requests at a time
    #[arg(long)]
    confined: bool,
    /// The round-trip time to each API server
    #[arg(long, default_value = "50ms", value_parser = humantime::parse_duration)]
    rtt: Duration,
    /// A clusterctl to measure too
    #[arg(long, value_name = "PATH")]
    clusterctl: Option<PathBuf>,
    /// Another build of capi-move to measure too
    #[arg(long, value_name = "PATH")]
    also: Vec<PathBuf>,
    /// Leave the bare client out
    #[arg(long)]
    no_floor: bool,
    /// The run of median time is shown
    #[arg(long, default_value = "1")]
    runs: NonZeroUsize,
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
    let count = namespaces * objects.len();
    println!("{namespaces} x {clusters} clusters from {origin}, {count} objects, {:?} away", options.rtt);
    if options.offline {
        let Cost { time, peak_kib, .. } =
            offline::plan(objects, &options.shape.crds()?, &options.flags).await?;
        println!("read, planned and checked in {:.1} s and {} MiB", time.as_secs_f64(), peak_kib / 1024);
        return Ok(());
    }
    drop(objects);

    let stage = Stage::build(options).await?;
    println!(
        "{:26}     time  against ours  longest pause  requests  rejected  peak memory   CPU: own  API servers  etcd  collectors",
        ""
    );
    for &job in &options.jobs {
        if job == Job::Follow {
            follow::measure(&stage, &options.flags).await?;
        } else if job == Job::Standby {
            standby::measure(&stage, &options.flags).await?;
        } else {
            compare_tools(&stage, job, options).await?;
        }
    }
    Ok(())
}

async fn compare_tools(stage: &Stage, job: Job, options: &Options) -> Result<()> {
    let ours = |program: &PathBuf| Tool::Ours(program.clone(), options.flags.clone());
    let mut tools = vec![ours(&program()?)];
    tools.extend(options.also.iter().map(ours));
    if !options.no_floor {
        tools.push(Tool::Floor(Floor::Bare));
    }
    if !options.no_floor && matches!(job, Job::Move | Job::Restore) {
        tools.push(Tool::Floor(Floor::Safe));
    }
    if !options.no_floor && job == Job::Move && stage.clusters > 1 {
        tools.push(Tool::Floor(Floor::Paced));
    }
    if job.is_clusterctls() {
        tools.extend(options.clusterctl.clone().map(Tool::Clusterctl));
    }

    // In turn, so that a busy spell of the machine falls on all.
    let mut runs: Vec<Vec<Measures>> = tools.iter().map(|_| Vec::new()).collect();
    for _ in 0..options.runs.get() {
        for (tool, its_runs) in tools.iter().zip(&mut runs) {
            let run = job.measure(stage, tool).await?;
            let (seconds, pause) = (run.cost.time.as_secs_f64(), run.longest_pause.as_secs_f64());
            eprintln!("  {job} {tool}: {seconds:.2} s, paused for up to {pause:.1} s");
            its_runs.push(run);
        }
    }
    let mut our_time = None;
    for (tool, mut its_runs) in tools.iter().zip(runs) {
        its_runs.sort_by_key(|run| run.cost.time);
        let median = its_runs.swap_remove(its_runs.len() / 2);
        if !options.flags.is_empty() {
            eprint!("{}", median.cost.log);
        }
        let our_time = *our_time.get_or_insert(median.cost.time);
        print_row(&format!("{job} {tool}"), &median, our_time);
    }
    Ok(())
}

fn print_row(name: &str, measures: &Measures, our_time: Duration) {
    let Measures { cost, longest_pause, requests, rejected, servers } = measures;
    let (seconds, ratio) = (cost.time.as_secs_f64(), cost.time.div_duration_f64(our_time));
    let (pause, peak) = (longest_pause.as_secs_f64(), cost.peak_kib / 1024);
    print!(
        "{name:26} {seconds:6.2} s  {ratio:12.2}  {pause:11.1} s  {requests:8}  {rejected:8}  {peak:7} MiB"
    );
    for (time, width) in [&cost.cpu].into_iter().chain(servers).zip([9, 11, 4, 10]) {
        print!("{:width$.1} s", time.as_secs_f64());
    }
    println!();
}

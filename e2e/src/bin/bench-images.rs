//! Loads images into node containers, beside the usual shell loop.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use capi_move_e2e::measure::{Cost, cost};
use capi_move_e2e::nodes::Engine;
use capi_move_e2e::program;
use clap::Parser;
use futures::future::try_join_all;
use tokio::process::Command;

/// Takes the image and then the nodes.
const LOOP: &str = r#"for node; do
    docker save "$0" | docker exec -i "$node" ctr --namespace=k8s.io images import - || exit
done"#;

/// Measures `load-images` beside a loop of `docker save | docker exec -i ctr import`. Each tool
/// loads into fresh nodes, and then again with the image already there.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "3")]
    nodes: NonZeroUsize,
    /// The size of each image to try, in MiB
    #[arg(long, value_delimiter = ',', default_value = "16,512")]
    sizes: Vec<u16>,
    /// The run of median time is shown
    #[arg(long, default_value = "3")]
    runs: NonZeroUsize,
}

struct Bench {
    engine: Engine,
    cluster: String,
    nodes: Vec<String>,
    image: String,
}

struct Measures {
    time: Duration,
    again: Duration,
    peak_kib: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let cluster = format!("capi-move-bench-{:08x}", fastrand::u32(..));
    let bench = Bench {
        engine: Engine::connect().await?,
        nodes: (0..options.nodes.get()).map(|index| format!("{cluster}-{index}")).collect(),
        image: format!("docker.io/library/{cluster}:1"),
        cluster,
    };
    let result = tokio::select! {
        result = bench.compare(&options) => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    bench.engine.remove_cluster(&bench.cluster).await?;
    bench.engine.remove_image(&bench.image).await?;
    result
}

impl Bench {
    async fn compare(&self, options: &Options) -> Result<()> {
        let (mut ours, mut theirs) = (Command::new(program()?), Command::new("sh"));
        ours.args(["load-images", "--name", &self.cluster, &self.image]);
        theirs.args(["-c", LOOP, &self.image]).args(&self.nodes);

        println!("{} nodes, median of {} runs", options.nodes, options.runs);
        println!("{:>8}  {:10}  {:>8}  {:>8}  {:>11}", "image", "", "time", "again", "peak memory");
        for &size in &options.sizes {
            self.engine.make_image(&self.image, usize::from(size) << 20).await?;
            let (mut our_runs, mut their_runs) = (Vec::new(), Vec::new());
            // In turn, so that a busy spell of the machine falls on both.
            for _ in 0..options.runs.get() {
                our_runs.push(self.measure(&mut ours).await?);
                their_runs.push(self.measure(&mut theirs).await?);
            }
            for (name, mut runs) in [("capi-move", our_runs), ("loop", their_runs)] {
                runs.sort_by_key(|run| run.time);
                let Measures { time, again, peak_kib } = runs.swap_remove(runs.len() / 2);
                let (time, again) = (time.as_secs_f64(), again.as_secs_f64());
                // The loop's own is only that of its shell.
                let peak = if name == "loop" { "-".into() } else { format!("{} MiB", peak_kib / 1024) };
                println!("{size:4} MiB  {name:10}  {time:6.2} s  {again:6.2} s  {peak:>11}");
            }
            self.engine.remove_image(&self.image).await?;
        }
        Ok(())
    }

    async fn measure(&self, command: &mut Command) -> Result<Measures> {
        try_join_all(self.nodes.iter().map(|node| self.engine.start_node(&self.cluster, node, "worker")))
            .await?;
        let Cost { time, peak_kib, .. } = cost(command).await?;
        for node in &self.nodes {
            ensure!(self.engine.has_image(node, &self.image).await?, "the image did not reach {node}");
        }
        let again = cost(command).await?.time;
        self.engine.remove_cluster(&self.cluster).await?;
        Ok(Measures { time, again, peak_kib })
    }
}

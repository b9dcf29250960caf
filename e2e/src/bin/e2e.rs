//! Runs the self-hosted spec, on the lab or on a bootstrap cluster of one's own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use capi_move_e2e::fleet::{UPSTREAM, Upstream};
use capi_move_e2e::lab_run::Lab;
use capi_move_e2e::plane::Plane;
use capi_move_e2e::remote::Remote;
use capi_move_e2e::spec::{self, Config, Options, Suite};
use capi_move_e2e::{id, provider};
use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

/// The release of Cluster API whose CRDs `check` tries the templates against.
const RELEASE: &str = "v1.13.4";

/// Pivots a cluster of each flavour to itself and back, restores it from a backup, and sees that
/// no Machine is replaced.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    /// Run on the bootstrap cluster that this file names [default: the lab]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Run only this flavour; may be repeated
    #[arg(long, value_name = "NAME")]
    flavour: Vec<String>,
    /// Where logs, dumps and junit.xml go
    #[arg(long, value_name = "DIR", default_value = "artifacts")]
    artifacts: PathBuf,
    /// Do not clean up; the lab then stays until Ctrl-C
    #[arg(long)]
    keep: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Validate a config and render its templates, without touching its cluster
    Check {
        config: PathBuf,
        /// Also dry-run them on a control plane of the lab with the CRDs in $CAPI_MOVE_UPSTREAM
        #[arg(long)]
        upstream: bool,
    },
    /// The lab's init command
    #[command(hide = true)]
    InstallStandIn { kubeconfig: PathBuf },
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match &arguments.command {
        Some(Command::Check { config, upstream }) => unless_interrupted(check(config, *upstream)).await,
        Some(Command::InstallStandIn { kubeconfig }) => {
            provider::install(&Remote::connect(kubeconfig).await?).await
        }
        None => {
            let options = Options {
                artifacts: std::path::absolute(&arguments.artifacts)?,
                secrets: std::env::temp_dir(),
                keep: arguments.keep,
            };
            fs::create_dir_all(&options.artifacts)?;
            match &arguments.config {
                Some(config) => {
                    unless_interrupted(on_own_cluster(config, &arguments.flavour, &options)).await
                }
                None => on_lab(&arguments.flavour, &options).await,
            }
        }
    }
}

async fn on_own_cluster(config: &Path, flavours: &[String], options: &Options) -> Result<()> {
    let mut config = Config::load(config)?;
    config.select(flavours)?;
    let log = options.artifacts.join("disaster.log");
    let disaster =
        config.disaster_command.as_ref().map(|script| spec::shell(&config, script, &config.kubeconfig, &log));
    conclude(&spec::run(&config, options, disaster).await?, options)
}

async fn on_lab(flavours: &[String], options: &Options) -> Result<()> {
    let lab = Lab::open(&options.artifacts).await?;
    let ran = unless_interrupted(lab.run(flavours, options)).await;
    let concluded = ran.map(|suites| conclude(&suites, options));
    if options.keep && concluded.is_ok() {
        println!("The lab stays until Ctrl-C.");
        interruption().await?;
    }
    let closed = lab.close().await;
    concluded.flatten().and(closed)
}

fn conclude(suites: &[Suite], options: &Options) -> Result<()> {
    spec::write_junit(&options.artifacts.join("junit.xml"), suites)?;
    println!("Logs, dumps and junit.xml are in {}", options.artifacts.display());
    ensure!(suites.iter().all(Suite::has_passed), "the e2e failed");
    Ok(())
}

async fn check(config: &Path, upstream: bool) -> Result<()> {
    let config = Config::load(config)?;
    let plane = if upstream {
        let Some(files) = Upstream::find() else { bail!("--upstream needs {UPSTREAM}; see docs/testing.md") };
        Some(Plane::start(files.crds(RELEASE)?).await?)
    } else {
        None
    };
    for flavour in &config.flavours {
        let objects = config.render(flavour, &flavour.name)?;
        println!("{}:", flavour.name);
        for object in &objects {
            println!("  {}", id(object));
        }
        if let Some(plane) = &plane {
            plane.create_namespace(&flavour.name).await?;
            let remote = Remote::connect(&plane.file("kubeconfig")).await?;
            for object in &objects {
                remote.apply(&flavour.name, object, true).await?;
            }
            println!("  The CRDs of Cluster API {RELEASE} accept them all.");
        }
    }
    Ok(())
}

/// Dropping the work ends the programs that it has started.
async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        outcome = Box::pin(work) => outcome,
        _ = interruption() => bail!("interrupted"),
    }
}

async fn interruption() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
        _ = terminate.recv() => Ok(()),
    }
}

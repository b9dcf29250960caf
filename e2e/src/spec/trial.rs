//! The life of one workload cluster, step by step.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use humantime::format_duration;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use super::commands::{expect_exit, shell};
use super::{Census, Config, Flavour, Kinds, Options, dump, rest};
use crate::program;
use crate::remote::{Remote, core};

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Bootstrap,
    Workload,
}

pub struct Trial<'a> {
    pub(super) config: &'a Config,
    objects: Vec<Value>,
    /// Of the Cluster and of its namespace.
    pub name: String,
    artifacts: PathBuf,
    /// For the workload's kubeconfig and the backup, which hold secrets. It outlives a failed run,
    /// when the backup may be all that is left of the management cluster.
    pub(super) private: PathBuf,
    kinds: OnceLock<Kinds>,
    as_built: OnceLock<Census>,
}

impl<'a> Trial<'a> {
    pub fn new(config: &'a Config, flavour: &Flavour, label: &str, options: &Options) -> Result<Self> {
        // Node containers are found by the Cluster's name alone, so two runs must not share it.
        let suffix: String = std::iter::repeat_with(fastrand::lowercase).take(5).collect();
        let name = format!("{label}-{suffix}");
        let (artifacts, private) =
            (options.artifacts.join(&name), options.secrets.join(format!("capi-move-e2e-{name}")));
        let objects = config.render(flavour, &name)?;
        fs::create_dir_all(&artifacts)?;
        DirBuilder::new().mode(0o700).create(&private)?;
        Ok(Self {
            config,
            objects,
            name,
            artifacts,
            private,
            kinds: OnceLock::new(),
            as_built: OnceLock::new(),
        })
    }

    pub async fn create(&self) -> Result<()> {
        let (name, bootstrap) = (self.name.as_str(), self.connect(Side::Bootstrap).await?);
        let discovered = Kinds::discover(&bootstrap).await?;
        discovered.named("Cluster")?;
        bootstrap.create(&core("Namespace"), "", json!({"metadata": {"name": name}})).await?;
        let kinds = self.kinds.get_or_init(|| discovered);
        for object in &self.objects {
            bootstrap.apply(name, object, false).await?;
        }

        let limit = self.config.intervals.provision;
        self.wait(limit, async || rest::initialized(kinds, &bootstrap, name).await).await?;
        fs::write(self.kubeconfig(Side::Workload), bootstrap.workload_kubeconfig(name, name).await?)?;
        if let Some(command) = &self.config.addons_command {
            let log = self.artifacts.join("addons.log");
            shell(self.config, command, &self.kubeconfig(Side::Workload), &log).await?;
        }
        let census = self.census_at_rest(Side::Bootstrap).await?;
        self.as_built.get_or_init(|| census);
        Ok(())
    }

    pub async fn pivot(&self) -> Result<()> {
        let mut pivot = capi_move("pivot")?;
        pivot.arg("--from").arg(self.kubeconfig(Side::Bootstrap)).args([
            "-n",
            &self.name,
            "--cluster",
            &self.name,
        ]);
        let more = self.config.variable("IMAGES").unwrap_or_default();
        let images = self.config.images.iter().map(String::as_str).chain(more.split_whitespace());
        pivot.args(images.flat_map(|image| ["--image", image]));
        pivot.args(self.config.optional_images.iter().flat_map(|image| ["--optional-image", image]));
        pivot.args(["--init-command", &self.config.init_command]).args(self.take_over_flags());
        pivot.arg("--record").arg(self.record());
        let pivot = self.run("pivot", 0, pivot);
        self.observe(self.as_built()?, Some(Side::Bootstrap), Side::Workload, pivot).await
    }

    pub async fn move_back(&self) -> Result<()> {
        let move_and_verify = async {
            self.return_to_bootstrap("move-back", &self.take_over_flags()).await?;
            self.verify("verify", Side::Bootstrap, &self.record(), 0).await
        };
        self.observe(self.as_built()?, Some(Side::Workload), Side::Bootstrap, move_and_verify).await
    }

    pub async fn back_up(&self) -> Result<()> {
        let mut backup = capi_move("backup")?;
        backup
            .arg("--from")
            .arg(self.kubeconfig(Side::Bootstrap))
            .args(["-n", &self.name])
            .arg(self.backup());
        self.run("backup", 0, backup).await
    }

    pub async fn restore(&self) -> Result<()> {
        let mut restore = capi_move("restore")?;
        restore
            .arg("--to")
            .arg(self.kubeconfig(Side::Bootstrap))
            .arg(self.backup())
            .args(self.take_over_flags());
        let restore = async {
            self.run("restore", 0, restore).await?;
            self.verify("verify-restore", Side::Bootstrap, &self.backup(), 0).await
        };
        self.observe(self.as_built()?, None, Side::Bootstrap, restore).await
    }

    /// Runs `capi-move verify`, which must end with that exit code.
    pub async fn verify(&self, log: &str, side: Side, against: &Path, code: i32) -> Result<()> {
        let mut verify = capi_move("verify")?;
        verify.arg("--to").arg(self.kubeconfig(side)).arg("--against").arg(against);
        self.run(log, code, verify).await
    }

    pub async fn census_at_rest(&self, side: Side) -> Result<Census> {
        let (kinds, management) = (self.kinds()?, self.connect(side).await?);
        self.wait(self.config.intervals.provision, async || {
            rest::at_rest(kinds, &management, &self.name).await
        })
        .await?;
        self.census(side).await
    }

    pub(super) async fn census(&self, side: Side) -> Result<Census> {
        let objects = self.kinds()?.list_all(&self.connect(side).await?, &self.name).await?;
        let nodes = self.connect(Side::Workload).await?.list(&core("Node"), "").await?;
        Ok(Census::of([objects, nodes].concat()))
    }

    pub async fn dump(&self, label: &str, side: Side) -> Result<()> {
        let (cluster, folder) = (self.connect(side).await?, self.artifacts.join(label));
        dump::write(&folder, cluster.list(&core("Node"), "").await?)?;
        dump::write(&folder, cluster.list(&core("Pod"), "kube-system").await?)?;
        dump::write(&folder, self.kinds()?.list_all(&cluster, &self.name).await?)
    }

    /// After a failure, when either side may be gone or lack the providers.
    pub async fn dump_what_answers(&self, label: &str) {
        for side in [Side::Bootstrap, Side::Workload] {
            let label = format!("{label}-{side:?}").to_lowercase();
            if let Err(error) = self.dump(&label, side).await {
                println!("The dump {label} of {} is not whole: {error}", self.name);
            }
        }
    }

    pub async fn clean_up(&self) -> Result<()> {
        self.delete_cluster().await?;
        Ok(fs::remove_dir_all(&self.private)?)
    }

    /// A cluster cannot delete itself, so one that a failure left self-hosted is moved back first.
    async fn delete_cluster(&self) -> Result<()> {
        // Without them nothing has been made.
        let Some(kinds) = self.kinds.get() else { return Ok(()) };
        let (name, clusters) = (self.name.as_str(), kinds.named("Cluster")?);
        let find = async |side| self.connect(side).await?.get(clusters, name, name).await;
        if matches!(find(Side::Workload).await, Ok(Some(_))) && find(Side::Bootstrap).await?.is_none() {
            self.return_to_bootstrap("clean-up", &["--skip-check=in-flight,provisioning".into()]).await?;
        }
        match find(Side::Bootstrap).await? {
            Some(cluster) => ensure!(cluster["spec"]["paused"] != true, "the Cluster is paused in mid-move"),
            None => ensure!(self.as_built.get().is_none(), "no management cluster has the Cluster"),
        }
        let bootstrap = self.connect(Side::Bootstrap).await?;
        bootstrap.delete(clusters, name, name).await?;
        let is_gone = async || {
            ensure!(
                bootstrap.get(clusters, name, name).await?.is_none(),
                "the Cluster is still being deleted"
            );
            Ok(())
        };
        self.wait(self.config.intervals.delete, is_gone).await?;
        bootstrap.delete(&core("Namespace"), "", name).await
    }

    async fn return_to_bootstrap(&self, log: &str, flags: &[String]) -> Result<()> {
        let mut back = capi_move("move")?;
        back.arg("--from")
            .arg(self.kubeconfig(Side::Workload))
            .arg("--to")
            .arg(self.kubeconfig(Side::Bootstrap));
        back.args(["-n", &self.name]).args(flags);
        self.run(log, 0, back).await
    }

    fn take_over_flags(&self) -> [String; 3] {
        let intervals = &self.config.intervals;
        [
            "--wait".into(),
            format!("--take-over-timeout={}", format_duration(intervals.take_over)),
            format!("--observe={}", format_duration(intervals.observe)),
        ]
    }

    async fn run(&self, log: &str, code: i32, mut command: Command) -> Result<()> {
        expect_exit(code, self.config, &mut command, &self.artifacts.join(format!("{log}.log"))).await
    }

    /// Polls until `attempt` succeeds, and gives up with its last error.
    pub(super) async fn wait<T>(&self, limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let outcome = attempt().await;
            if outcome.is_ok() || started.elapsed() > limit {
                return outcome.with_context(|| format!("gave up after {}", format_duration(limit)));
            }
            sleep(self.config.intervals.poll).await;
        }
    }

    pub async fn connect(&self, side: Side) -> Result<Remote> {
        Remote::connect(&self.kubeconfig(side)).await
    }

    fn kubeconfig(&self, side: Side) -> PathBuf {
        match side {
            Side::Bootstrap => self.config.kubeconfig.clone(),
            Side::Workload => self.private.join("kubeconfig"),
        }
    }

    /// What the pivot wrote down.
    pub fn record(&self) -> PathBuf {
        self.artifacts.join("record.json")
    }

    fn backup(&self) -> PathBuf {
        self.private.join("backup")
    }

    pub fn kinds(&self) -> Result<&Kinds> {
        self.kinds.get().context("the cluster has not been created")
    }

    fn as_built(&self) -> Result<&Census> {
        self.as_built.get().context("the cluster has not been built")
    }
}

fn capi_move(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(program()?);
    command.arg(subcommand);
    Ok(command)
}

//! What is timed: each job's command lines, what has to be there before it, and what after.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use capi_move_e2e::measure::cost;
use clap::ValueEnum;
use tokio::process::Command;

use crate::floor::Floor;
use crate::stage::{Measures, Stage};
use crate::{NAMESPACE, floor};

pub const KEY_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/formats/backup-1-test-key.txt");
const KEY: &str = include_str!("../../../../tests/formats/backup-1-test-key.txt");
/// The fleet has no workload clusters to ask.
pub const NO_NODES: &str = "--skip-check nodes";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Job {
    Move,
    /// With no target, which is all that clusterctl's looks at
    DryRun,
    /// Each object is also tried on the target
    DryRunTo,
    Graph,
    Status,
    Verify,
    Backup,
    BackupArchive,
    BackupRepo,
    BackupBucket,
    Restore,
    RestoreArchive,
    RestoreRepo,
    RestoreBucket,
    Drill,
    /// Of a restore that is held
    Abort,
    Follow,
    /// How far it is behind, and the failover
    Standby,
}

pub enum Tool {
    Ours(PathBuf, Vec<String>),
    Floor(Floor),
    Clusterctl(PathBuf),
}

/// Where a backup is. All but a folder are encrypted.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Folder,
    Archive,
    Repo,
    Bucket,
}

pub fn recipient() -> Result<&'static str> {
    KEY.split_whitespace().find(|word| word.starts_with("age1")).context("no public key")
}

impl Job {
    pub fn is_clusterctls(self) -> bool {
        matches!(self, Self::Move | Self::DryRun | Self::DryRunTo | Self::Backup | Self::Restore)
    }

    pub fn is_backup(self) -> bool {
        matches!(self, Self::Backup | Self::BackupArchive | Self::BackupRepo | Self::BackupBucket)
    }

    pub fn is_restore(self) -> bool {
        matches!(self, Self::Restore | Self::RestoreArchive | Self::RestoreRepo | Self::RestoreBucket)
    }

    fn place(self) -> Place {
        match self {
            Self::BackupArchive | Self::RestoreArchive => Place::Archive,
            Self::BackupRepo | Self::RestoreRepo => Place::Repo,
            Self::BackupBucket | Self::RestoreBucket => Place::Bucket,
            _ => Place::Folder,
        }
    }

    /// One run, which counts only if it leaves both sides as it should.
    pub async fn measure(self, stage: &Stage, tool: &Tool) -> Result<Measures> {
        stage.rewind().await?;
        let writes_target = self.is_restore() || matches!(self, Self::Move | Self::Drill | Self::Abort);
        if writes_target {
            stage.target.note_change();
        }
        if self == Self::Move {
            stage.source.note_change();
        }
        let (measures, pauses) = match tool {
            Tool::Floor(floor) => floor::measure(self, *floor, stage).await?,
            Tool::Ours(..) | Tool::Clusterctl(_) => {
                let run = Run::new(stage, tool, self.place())?;
                let mut command = run.prepare(self).await?;
                stage.measure(cost(&mut command)).await?
            }
        };
        if self == Self::Move || self.is_restore() {
            ensure!(matches!(tool, Tool::Floor(_)) || pauses == stage.clusters, "{pauses} pauses have ended");
            stage.ensure_holds(&stage.target, &stage.fleet).await?;
        } else if writes_target {
            stage.ensure_holds(&stage.target, &BTreeSet::new()).await?;
        }
        if self == Self::Move {
            stage.ensure_holds(&stage.source, &stage.unrelated).await?;
        }
        Ok(measures)
    }
}

/// A program's run of a job, with a place for its backup that no other run has used.
struct Run<'a> {
    stage: &'a Stage,
    tool: &'a Tool,
    place: Place,
    path: String,
}

impl<'a> Run<'a> {
    fn new(stage: &'a Stage, tool: &'a Tool, place: Place) -> Result<Self> {
        let name = format!("backup-{:08x}", fastrand::u32(..));
        let local = stage.source.file(&name).display().to_string();
        let path = match place {
            Place::Folder => {
                std::fs::create_dir(&local)?;
                local
            }
            Place::Archive => format!("{local}.tar.zst.age"),
            Place::Repo => format!("--repo {local}"),
            Place::Bucket => format!("--repo s3://backups/{name}"),
        };
        Ok(Self { stage, tool, place, path })
    }

    /// Makes what the job needs, and returns its command.
    async fn prepare(&self, job: Job) -> Result<Command> {
        if job.is_restore() || matches!(job, Job::Verify | Job::Drill | Job::Abort) {
            cost(&mut self.command(Job::Backup).await?).await?;
        }
        if job == Job::Abort {
            cost(self.command(Job::Restore).await?.arg("--hold")).await?;
        }
        self.command(job).await
    }

    async fn command(&self, job: Job) -> Result<Command> {
        let (program, arguments) = match self.tool {
            Tool::Ours(program, flags) => (program, format!("{} {}", self.ours(job)?, flags.join(" "))),
            Tool::Clusterctl(program) => (program, self.clusterctls(job)),
            Tool::Floor(_) => bail!("the bare client is no program"),
        };
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
        if self.stage.namespaces.len() > 1 {
            command.arg("-A");
        } else {
            command.args(["-n", NAMESPACE]);
        }
        if self.place == Place::Bucket {
            self.stage.bucket().await?.admit(&mut command);
        }
        Ok(command)
    }

    fn ours(&self, job: Job) -> Result<String> {
        let (from, to) = (self.stage.source.kubeconfig.display(), self.stage.target.kubeconfig.display());
        let (mut written, mut read) = (self.path.clone(), self.path.clone());
        if self.place != Place::Folder {
            written += &format!(" --recipient {}", recipient()?);
            read += &format!(" --identity {KEY_FILE}");
        }
        Ok(match job {
            Job::Move => format!("move --from {from} --to {to}"),
            Job::DryRun => format!("move --dry-run --from {from}"),
            Job::DryRunTo => format!("move --dry-run --from {from} --to {to}"),
            Job::Graph => format!("graph --from {from}"),
            Job::Status => format!("status --from {from} --to {to}"),
            Job::Verify => format!("verify --against {read} --to {from} --skip-check workload"),
            Job::Drill => format!("drill {read} --to {to}"),
            Job::Abort => format!("abort --to {to}"),
            _ if job.is_restore() => format!("restore {read} --to {to} {NO_NODES}"),
            _ => format!("backup {written} --from {from}"),
        })
    }

    fn clusterctls(&self, job: Job) -> String {
        let (from, to) = (self.stage.source.kubeconfig.display(), self.stage.target.kubeconfig.display());
        match job {
            Job::Backup => format!("move --kubeconfig {from} --to-directory {}", self.path),
            Job::Restore => format!("move --to-kubeconfig {to} --from-directory {}", self.path),
            Job::DryRun => format!("move --kubeconfig {from} --dry-run"),
            Job::DryRunTo => format!("move --kubeconfig {from} --to-kubeconfig {to} --dry-run"),
            _ => format!("move --kubeconfig {from} --to-kubeconfig {to}"),
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Floor(Floor::Bare) => f.write_str("floor"),
            Self::Floor(Floor::Safe) => f.write_str("safe floor"),
            Self::Floor(Floor::Paced) => f.write_str("paced floor"),
            Self::Ours(path, _) | Self::Clusterctl(path) => {
                path.file_name().unwrap_or_default().display().fmt(f)
            }
        }
    }
}

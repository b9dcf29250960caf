//! The flags that several commands share, each described once. A command declares which of them it takes.
//!
//! A flag that has a help heading is left out of `-h`. A conflict may name only a flag that every command with
//! this one has too. As in clusterctl, an empty value of one of its flags is as good as none.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::limits::Limits;
use super::repository::RepositoryFlags;
use super::scope::Scope;
use super::values::{SkipParser, go_bool};
use crate::backup::KeyFlags;
use crate::check::Skip;
use crate::duration::duration;
use crate::model::Side;

// A flag that the command does not take has its default.
#[derive(Args, Clone)]
pub struct Options {
    /// The kubeconfig of the source, which is the management cluster that has the Clusters now [default: as kubectl finds it]
    #[arg(long, visible_alias = "kubeconfig", value_name = "FILE")]
    pub from: Option<OsString>,
    /// The kubeconfig of the target, which is the management cluster that is to get them
    #[arg(long, visible_alias = "to-kubeconfig", value_name = "FILE")]
    pub to: Option<OsString>,
    /// The target is the cluster that kubectl would use.
    #[arg(skip)]
    pub has_default_target: bool,
    /// The source's context [default: the current one]
    #[arg(long, visible_alias = "kubeconfig-context", value_name = "NAME", help_heading = "Contexts")]
    pub from_context: Option<String>,
    /// The target's context [default: the current one]
    #[arg(long, visible_alias = "to-kubeconfig-context", value_name = "NAME", help_heading = "Contexts")]
    pub to_context: Option<String>,
    /// Print the plan and run the checks, but write nothing
    #[arg(long, require_equals = true, num_args = 0..=1, value_name = "BOOL")]
    #[arg(default_value = "false", default_missing_value = "true", value_parser = go_bool)]
    #[arg(action = clap::ArgAction::Set, hide_default_value = true)]
    pub dry_run: bool,
    /// Suspend Flux or Argo CD on both sides, move, and resume it on the target alone
    #[arg(long, conflicts_with = "to_namespace", help_heading = "Safety")]
    pub hand_over_gitops: bool,
    /// A shell command that installs the providers first. KUBECONFIG is the target's, and CAPI_MOVE_PROVIDERS has the source's providers as flags for `clusterctl init`
    #[arg(long, value_name = "COMMAND", help_heading = "An empty target")]
    pub init_command: Option<String>,
    /// How long to wait for the providers after --init-command; a pivot always waits, and as long for its Cluster's kubeconfig
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration, help_heading = "An empty target")]
    pub provider_timeout: Duration,
    /// Save each Cluster here before it leaves the source
    #[arg(long, value_name = "PATH", help_heading = "Safety")]
    pub backup_to: Option<PathBuf>,
    /// Back up to this directory, and keep the other namespaces that it holds
    #[arg(long, value_name = "DIRECTORY", help_heading = "As in clusterctl")]
    #[arg(conflicts_with_all = ["canary", "backup_to", "wait_ready", "to_namespace", "record"])]
    #[arg(conflicts_with_all = ["wait", "no_wait", "take_over_timeout", "observe", "hand_over_gitops", "init_command"])]
    pub to_directory: Option<OsString>,
    /// Restore this directory to --to, or else to kubectl's current cluster
    #[arg(long, value_name = "DIRECTORY", help_heading = "As in clusterctl")]
    #[arg(conflicts_with_all = ["canary", "backup_to", "wait_ready", "recipient", "recipients_file", "hand_over_gitops"])]
    pub from_directory: Option<OsString>,
    /// Go on although this check fails. NAME:KIND or NAME:KIND/[NAMESPACE/]OBJECT narrows it, and each finding prints its own form; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = SkipParser, help_heading = "Safety")]
    pub skip_check: Vec<Skip>,

    /// The format of the result on stdout
    #[arg(short, long, default_value = "text")]
    pub output: Format,
    /// Say more: 1 adds details and each object of a plan, 5 every request
    #[arg(short = 'v', long = "v", value_name = "N", default_value_t = 0, help_heading = "Output")]
    pub verbosity: i32,
    /// Which warnings of the API servers to hide
    #[arg(long, default_value = "default", value_name = "SET", help_heading = "Output")]
    pub hide_api_warnings: Hidden,
    /// Accepted and not read; nothing in clusterctl's configuration bears on a move
    #[arg(long, value_name = "FILE", help_heading = "As in clusterctl")]
    pub config: Option<OsString>,

    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    pub take_over: TakeOver,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub repository: RepositoryFlags,
    #[command(flatten)]
    pub keys: KeyFlags,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Take-over")]
pub struct TakeOver {
    /// Wait until the target's controllers run each Cluster, and keep its MachineHealthChecks paused until then [default: if the target has Cluster API's webhooks]
    #[arg(long, overrides_with = "no_wait")]
    pub wait: bool,
    /// Do not wait for that, and unpause any MachineHealthChecks that an earlier run has left paused
    #[arg(long)]
    pub no_wait: bool,
    /// Move this many Clusters first, and the others only if the target takes those over with no rollout; implies --wait
    #[arg(long, value_name = "N")]
    pub canary: Option<NonZeroUsize>,
    /// How long to wait for the target's controllers to run a Cluster
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    pub take_over_timeout: Duration,
    /// How long to watch afterwards for Machines that are replaced [default: 0s, for a pivot 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub observe: Option<Duration>,
    /// Write what the Clusters were before the move to this file, for `verify`
    #[arg(long, value_name = "PATH")]
    pub record: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Junit,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Hidden {
    /// The one about the names of Cluster API's finalizers
    Default,
    All,
    None,
}

impl Options {
    pub fn names_source(&self) -> bool {
        self.from.is_some() || self.from_context.is_some()
    }

    pub fn named_sides(&self) -> BTreeSet<Side> {
        let mut sides = BTreeSet::new();
        if self.names_source() {
            sides.insert(Side::Source);
        }
        if self.has_target() {
            sides.insert(Side::Target);
        }
        sides
    }

    pub fn has_target(&self) -> bool {
        self.has_default_target
            || self.to.as_ref().is_some_and(|path| !path.is_empty())
            || self.to_context.as_ref().is_some_and(|name| !name.is_empty())
    }
}

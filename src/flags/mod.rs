//! The command line. Every flag here is released, and has to keep working.

pub mod images;
mod limits;
pub mod repository;
pub mod scope;
mod values;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use self::images::{LoadImages, image};
use self::limits::Limits;
use self::repository::{Backups, RepositoryFlags};
use self::scope::Scope;
use self::values::{SkipParser, go_bool, kind_and_name, place};
use crate::backup::{KeyFlags, Place};
use crate::check::Skip;
use crate::duration::duration;
use crate::model::Side;
use crate::report::graph::Style;
use crate::repository::Policy;

/// Moves Cluster API objects between management clusters.
#[derive(Parser)]
#[command(version, after_help = EXIT_CODES, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub options: Options,
}

const EXIT_CODES: &str = "\
Exit codes, of which `capi-move explain CODE` says more:
  0  done, or nothing to do
  1  refused or failed; each Cluster that it touched is whole and running on one side
  2  wrong usage
  3  stopped midway: run it again, or abort
  4  finished, but a check afterwards found a difference";

#[derive(Default, Subcommand)]
pub enum Command {
    /// Move a namespace's Clusters, or finish a move that stopped (the default)
    #[default]
    Move,
    /// Show where an unfinished move, restore or backup stands, and what to type next
    Status(Status),
    /// Give up an unfinished move: undo each Cluster that is before the point of no return, and finish the others
    Abort,
    /// Show what would move, and why
    Graph(Graph),
    /// Make a Cluster manage itself: load images, install the providers, move and verify
    Pivot(Pivot),
    /// Check that the target runs the Clusters of a record or a backup, and that nothing rolled
    Verify(Verify),
    /// Save the Clusters to a repository, a directory, an archive or stdout
    Backup(Backup),
    /// List, show, compare and prune the generations of a repository
    #[command(subcommand)]
    Backups(Backups),
    /// Restore a backup, finish a restore that has stopped, or unpause one that --hold has left paused
    Restore(Restore),
    /// Rehearse a restore on a scratch management cluster or on this machine, and remove it again
    Drill(Drill),
    /// Say what a check or an exit code means, and what to do about it
    Explain {
        /// The name in the brackets of an error or a warning, or an exit code
        #[arg(value_name = "CHECK|CODE", required = true)]
        topics: Vec<String>,
    },
    /// Print the JSON Schema of what `-o json` prints
    Schema,
    /// Print the version
    Version,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages, or the command reference, into a directory
    Manual(Manual),
    /// Load images into the nodes of a kind or Docker-provider cluster
    LoadImages(LoadImages),
}

impl Command {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Move => "move",
            Self::Status(_) => "status",
            Self::Abort => "abort",
            Self::Graph(_) => "graph",
            Self::Pivot(_) => "pivot",
            Self::Verify(_) => "verify",
            Self::Backup(_) => "backup",
            Self::Backups(_) => "backups",
            Self::Restore(_) => "restore",
            Self::Drill(_) => "drill",
            Self::Explain { .. } => "explain",
            Self::Schema => "schema",
            Self::Version => "version",
            Self::Completions { .. } => "completions",
            Self::Manual(_) => "manual",
            Self::LoadImages(_) => "load-images",
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Junit,
}

#[derive(Args)]
pub struct Status {
    /// Exit with 3 if anything is unfinished or a run is at work, and with 1 if a side cannot be read
    #[arg(long)]
    pub exit_code: bool,
}

#[derive(Args)]
pub struct Graph {
    /// A backup to read, in place of the source
    #[arg(value_name = "PATH")]
    pub backup: Option<PathBuf>,
    /// How to draw it
    #[arg(long, default_value = "tree")]
    pub format: Style,
    /// Show only the chain that includes this object, or why it is left
    #[arg(long, value_name = "KIND/NAME", value_parser = kind_and_name)]
    pub explain: Option<(String, String)>,
}

#[derive(Args)]
pub struct Pivot {
    /// An image to load into the Cluster's nodes, if they are Docker containers; may be repeated
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    pub image: Vec<String>,
    /// The same, but a missing one only warns
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    pub optional_image: Vec<String>,
    /// Pull the images that the Docker engine lacks
    #[arg(long)]
    pub pull: bool,
    /// A shell command that installs the providers, run with KUBECONFIG set to the Cluster's
    #[arg(long, value_name = "COMMAND")]
    pub init_command: Option<String>,
    /// How long to wait for the Cluster's kubeconfig and infrastructure, and then for the providers
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub provider_timeout: Duration,
}

#[derive(Args, Default)]
pub struct Backup {
    /// A directory, a name in .tar.zst or .age, or - for stdout; or else give --repo
    #[arg(value_name = "PATH", value_parser = place)]
    pub place: Option<Place>,
    /// Do not pause the Clusters or write to the source; read them until two readings agree
    #[arg(long)]
    pub no_pause: bool,
    /// Keep running, pause nothing, and add a generation to --repo whenever a Cluster changes
    #[arg(long)]
    pub follow: bool,
    /// With --follow, serve /metrics and /healthz here, as in 0.0.0.0:8080
    #[arg(long, value_name = "ADDRESS:PORT", requires = "follow")]
    pub metrics_address: Option<SocketAddr>,
    #[command(flatten)]
    pub policy: Policy,
    /// It was asked for as of clusterctl, whose scripts write to a folder that is in use.
    #[arg(skip)]
    pub may_share_folder: bool,
}

#[derive(Args)]
pub struct Restore {
    /// A backup of capi-move's or clusterctl's, or - for stdin; or else give --repo
    #[arg(value_name = "PATH", value_parser = place)]
    pub place: Option<Place>,
    /// Leave the restored Clusters paused; the same command without this flag unpauses them
    #[arg(long)]
    pub hold: bool,
}

#[derive(Args)]
pub struct Drill {
    /// The backup to rehearse; with none and no --repo, --from is read
    #[arg(value_name = "PATH")]
    pub backup: Option<PathBuf>,
    /// In place of --to, start etcd and kube-apiserver from the PATH or $KUBEBUILDER_ASSETS, and remove them again
    #[arg(long)]
    pub local: bool,
    /// Write the result as one HTML page too
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Name each certificate that expires within this time
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = duration)]
    pub expiry_warning: Duration,
}

#[derive(Args)]
pub struct Manual {
    pub directory: PathBuf,
    /// Write commands.md in place of the man pages
    #[arg(long)]
    pub markdown: bool,
}

#[derive(Args)]
pub struct Verify {
    /// What a move's --record wrote, or a backup; or else give --repo
    #[arg(long, value_name = "PATH")]
    pub against: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Take-over")]
pub struct TakeOver {
    /// Wait until the target's controllers run each Cluster, and keep its MachineHealthChecks paused until then [default: if the target has Cluster API's webhooks]
    #[arg(long, global = true, overrides_with = "no_wait")]
    pub wait: bool,
    /// Do not wait for that, and unpause any MachineHealthChecks that an earlier run has left paused
    #[arg(long, global = true)]
    pub no_wait: bool,
    /// Move this many Clusters first, and the others only if the target takes those over with no rollout; implies --wait
    #[arg(long, value_name = "N", global = true)]
    pub canary: Option<NonZeroUsize>,
    /// How long to wait for the target's controllers to run a Cluster
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration, global = true)]
    pub take_over_timeout: Duration,
    /// How long to watch afterwards for Machines that are replaced [default: 0s, for a pivot 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration, global = true)]
    pub observe: Option<Duration>,
    /// Write what the Clusters were before the move to this file, for `verify`
    #[arg(long, value_name = "PATH", global = true)]
    pub record: Option<PathBuf>,
}

#[derive(Args, Clone)]
pub struct Options {
    /// The kubeconfig of the source, which is the management cluster that has the Clusters now [default: as kubectl finds it]
    #[arg(long, visible_alias = "kubeconfig", value_name = "FILE", global = true)]
    pub from: Option<OsString>,
    /// The kubeconfig of the target, which is the management cluster that is to get them
    #[arg(long, visible_alias = "to-kubeconfig", value_name = "FILE", global = true)]
    pub to: Option<OsString>,
    /// The target is the cluster that kubectl would use.
    #[arg(skip)]
    pub has_default_target: bool,
    /// The source's context [default: the current one]
    #[arg(long, visible_alias = "kubeconfig-context", value_name = "NAME", global = true)]
    pub from_context: Option<String>,
    /// The target's context [default: the current one]
    #[arg(long, visible_alias = "to-kubeconfig-context", value_name = "NAME", global = true)]
    pub to_context: Option<String>,
    /// Print the plan and run the checks, but write nothing
    #[arg(long, global = true, require_equals = true, num_args = 0..=1, value_name = "BOOL")]
    #[arg(default_value = "false", default_missing_value = "true", value_parser = go_bool)]
    #[arg(action = clap::ArgAction::Set, hide_default_value = true)]
    pub dry_run: bool,
    /// Save each Cluster here before it leaves the source
    #[arg(long, value_name = "PATH", global = true)]
    pub backup_to: Option<PathBuf>,
    /// As in clusterctl: back up to this directory, and keep the other namespaces that it holds
    #[arg(long, value_name = "DIRECTORY", global = true)]
    pub to_directory: Option<OsString>,
    /// As in clusterctl: restore this directory to --to, or else to kubectl's current cluster
    #[arg(long, value_name = "DIRECTORY", global = true)]
    pub from_directory: Option<OsString>,
    /// Go on although this check fails. NAME:KIND or NAME:KIND/[NAMESPACE/]OBJECT narrows it, and each finding prints its own form; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = SkipParser, global = true)]
    pub skip_check: Vec<Skip>,

    /// The format of the result on stdout
    #[arg(short, long, default_value = "text", global = true, help_heading = "Output")]
    pub output: Format,
    /// Say more: 1 adds details and each object of a plan, 5 every request
    #[arg(
        short = 'v',
        long = "v",
        value_name = "N",
        default_value_t = 0,
        global = true,
        help_heading = "Output"
    )]
    pub verbosity: i32,
    /// Which warnings of the API servers to hide
    #[arg(long, default_value = "default", value_name = "SET", global = true, help_heading = "Output")]
    pub hide_api_warnings: Hidden,
    /// Accepted as clusterctl does; nothing in its configuration bears on a move
    #[arg(long, value_name = "FILE", global = true)]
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
        let sides = [(Side::Source, self.names_source()), (Side::Target, self.has_target())];
        sides.into_iter().filter_map(|(side, is_named)| is_named.then_some(side)).collect()
    }

    pub fn has_target(&self) -> bool {
        self.has_default_target
            || self.to.as_ref().is_some_and(|path| !path.is_empty())
            || self.to_context.as_ref().is_some_and(|name| !name.is_empty())
    }
}

//! The command line. Every flag here is released, and has to keep working.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::images::LoadImages;
use super::limits::Limits;
use super::scope::Scope;
use super::values::{duration, go_bool, kind_and_name};
use crate::check::Check;
use crate::report::graph::Style;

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
Exit codes:
  0  done
  1  refused or failed; every Cluster is whole and running on one side
  2  wrong usage
  3  stopped midway: run it again, or abort
  4  a verification or a drill found a difference";

#[derive(Default, Subcommand)]
pub enum Command {
    /// Move a namespace's Clusters, or finish a move that stopped (the default)
    #[default]
    Move,
    /// Show each Cluster's step in an unfinished move
    Status,
    /// Undo the Clusters of an unfinished move that are not committed, and finish the rest
    Abort,
    /// Show what would move, and why
    Graph(Graph),
    /// Make a Cluster manage itself: load images, install the providers, move and verify
    Pivot(Pivot),
    /// Check that the target runs the Clusters of a record or a backup, and that nothing rolled
    Verify(Verify),
    /// Load images into the nodes of a kind or Docker-provider cluster
    LoadImages(LoadImages),
}

impl Command {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Move => "move",
            Self::Status => "status",
            Self::Abort => "abort",
            Self::Graph(_) => "graph",
            Self::Pivot(_) => "pivot",
            Self::Verify(_) => "verify",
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
    #[arg(long, value_name = "IMAGE")]
    pub image: Vec<String>,
    /// The same, but a missing one only warns
    #[arg(long, value_name = "IMAGE")]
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

#[derive(Args)]
pub struct Verify {
    /// What a move's --record wrote, or a backup
    #[arg(long, value_name = "PATH")]
    pub against: PathBuf,
}

#[derive(Args)]
#[command(next_help_heading = "Take-over")]
pub struct TakeOver {
    /// Wait until the target runs each Cluster, holding its MachineHealthChecks [default: if the target has Cluster API's webhooks]
    #[arg(long, global = true, overrides_with = "no_wait")]
    pub wait: bool,
    /// Do not wait, and let go of any that an earlier run holds
    #[arg(long, global = true)]
    pub no_wait: bool,
    /// How long the target has to take a Cluster over
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration, global = true)]
    pub take_over_timeout: Duration,
    /// How long to watch for a rollout afterwards [default: 0s, for a pivot 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration, global = true)]
    pub observe: Option<Duration>,
    /// Write what the Clusters were before the move to this file, for `verify`
    #[arg(long, value_name = "PATH", global = true)]
    pub record: Option<PathBuf>,
}

#[derive(Args)]
pub struct Options {
    /// The source's kubeconfig [default: as kubectl finds it]
    #[arg(long, visible_alias = "kubeconfig", value_name = "FILE", global = true)]
    pub from: Option<OsString>,
    /// The target's kubeconfig
    #[arg(long, visible_alias = "to-kubeconfig", value_name = "FILE", global = true)]
    pub to: Option<OsString>,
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
    /// Go on although this check fails; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', global = true)]
    pub skip_check: Vec<Check>,

    /// The format of the result on stdout
    #[arg(short, long, default_value = "text", global = true, help_heading = "Output")]
    pub output: Format,
    /// Log more: 1 adds details, 5 every request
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

    pub fn has_target(&self) -> bool {
        self.to.as_ref().is_some_and(|path| !path.is_empty())
            || self.to_context.as_ref().is_some_and(|name| !name.is_empty())
    }
}

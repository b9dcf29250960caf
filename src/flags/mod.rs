//! The commands, each with its own flags and the groups of shared flags that it takes.
//!
//! Every command line that a release has documented has to keep parsing; `cli/tests.rs` tries them.
//! Clap waives `requires` if the required flag conflicts with one that is given. So an operand that stands
//! in place of `--repo` also names, as conflicts, the flags that need `--repo`.

pub mod groups;
pub mod images;
mod limits;
mod options;
pub mod repository;
pub mod scope;
mod values;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};

use self::groups::*;
use self::images::{LoadImages, image};
pub use self::options::{Format, Hidden, Options};
use self::repository::Backups;
use self::values::{kind_and_name, place};
use crate::backup::Place;
use crate::duration::duration;
use crate::report::graph::Style;
use crate::repository::Policy;

/// Moves Cluster API objects between management clusters.
#[derive(Parser)]
#[command(version, args_override_self = true, override_usage = "capi-move [COMMAND] [OPTIONS]")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

const OLD_SOURCE: &str = "The kubeconfig of the old management cluster, if it still exists. The restore is refused \
    if that runs these Clusters or cannot be reached";

/// The flags of a restore that mean nothing for single objects.
const OF_WHOLE_CLUSTERS: [&str; 9] =
    ["hold", "from", "from_context", "to_namespace", "init_command", "wait", "no_wait", "observe", "record"];

#[derive(Subcommand)]
pub enum Command {
    /// Move a namespace's Clusters, or finish a move that stopped (the default)
    #[command(takes = MOVING, takes = MOVE_ONLY)]
    Move,
    /// Show where an unfinished move, restore or backup stands, and what to type next
    #[command(takes = &[SOURCE, TARGET, SCOPE, FLEET, OUTPUT, RETRIES])]
    #[command(ignores = MOVING, ignores = MOVE_ONLY)]
    Status(Status),
    /// Give up an unfinished move: undo each Cluster that is before the point of no return, and finish the others
    #[command(takes = &[SOURCE, TARGET, SCOPE, FLEET, OUTPUT, RETRIES, WRITING, PAUSING, TAKE_OVER, RECORD])]
    #[command(ignores = MOVING, ignores = MOVE_ONLY)]
    Abort,
    /// Show what would move, and why
    #[command(takes = &[SOURCE, READING_A_BACKUP, SCOPE, FLEET, OUTPUT, RETRIES])]
    Graph(Graph),
    /// Make a Cluster manage itself: load images, install the providers, move and verify
    #[command(takes = MOVING)]
    Pivot(Pivot),
    /// Check that the target runs the Clusters of a record or a backup, and that nothing rolled
    #[command(takes = &[TARGET, READING_A_BACKUP, SCOPE, FLEET, OUTPUT, RETRIES, TAKE_OVER])]
    #[command(group = ArgGroup::new("backup").args(["against", "repo"]).required(true))]
    Verify(Verify),
    /// Save the Clusters to a repository, a directory, an archive or stdout
    #[command(takes = &[SOURCE, SCOPE, FLEET, DRY_RUN, OUTPUT, RETRIES, WRITING, PAUSING])]
    #[command(takes = &[REPOSITORY, WRITING_A_BACKUP, &["no-encryption"]])]
    #[command(group = ArgGroup::new("backup").args(["place", "repo"]).required(true))]
    Backup(Backup),
    /// List, show, compare and prune the generations of a repository
    #[command(subcommand)]
    Backups(Backups),
    /// Restore a backup, finish a restore that has stopped, or unpause one that --hold has left paused
    #[command(takes = &[SOURCE, TARGET, READING_A_BACKUP, SCOPE, FLEET, DRY_RUN, OUTPUT, RETRIES])]
    #[command(takes = &[WRITING, ARRIVING, INSTALLING, TAKE_OVER, RECORD], mut_arg("from", |from| from.help(OLD_SOURCE)))]
    #[command(group = ArgGroup::new("backup").args(["place", "repo"]).required(true))]
    Restore(Restore),
    /// Pause and remove the Clusters on an old management cluster that a new one runs, and leave their servers alone
    #[command(takes = &[SOURCE, TARGET, SCOPE, FLEET, DRY_RUN, OUTPUT, RETRIES, WRITING, PAUSING])]
    #[command(mut_arg("from", |from| from.help("The kubeconfig of the old management cluster, which is to lose the Clusters")))]
    #[command(mut_arg("to", |to| to.help("The kubeconfig of the new management cluster, which runs them")))]
    Retire,
    /// Rehearse a restore on a scratch management cluster or on this machine, and remove it again
    #[command(takes = &[SOURCE, TARGET, READING_A_BACKUP, SCOPE, FLEET, DRY_RUN, OUTPUT, RETRIES])]
    #[command(takes = &[WRITING, ARRIVING, &["pause-timeout"]])]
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
    #[command(takes = &[DRY_RUN, OUTPUT])]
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
            Self::Retire => "retire",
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

#[derive(Args)]
pub struct Status {
    /// Exit with 3 if anything is unfinished or a run is at work, and with 1 if a side cannot be read
    #[arg(long)]
    pub exit_code: bool,
}

#[derive(Args)]
pub struct Graph {
    /// A backup to read, in place of the source
    #[arg(value_name = "PATH", conflicts_with_all = ["repo", "generation"])]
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
}

#[derive(Args, Default)]
pub struct Backup {
    /// A directory, a name in .tar.zst or .age, or - for stdout; or else give --repo
    #[arg(value_name = "PATH", value_parser = place)]
    #[arg(conflicts_with_all = ["follow", "metrics_address", "Policy"])]
    pub place: Option<Place>,
    /// Do not pause the Clusters or write to the source; read them until two readings agree
    #[arg(long)]
    pub no_pause: bool,
    /// Keep running, and add a generation to --repo whenever a Cluster changes
    #[arg(long)]
    pub follow: bool,
    /// With --follow, serve /metrics and /healthz here, as in 0.0.0.0:8080
    #[arg(long, value_name = "ADDRESS:PORT", requires = "follow")]
    pub metrics_address: Option<SocketAddr>,
    #[command(flatten, next_help_heading = "Pruning, with --repo")]
    pub policy: Policy,
    /// It was asked for as of clusterctl, whose scripts write to a folder that is in use.
    #[arg(skip)]
    pub may_share_folder: bool,
}

#[derive(Args, Default)]
pub struct Restore {
    /// A backup of capi-move's or clusterctl's, or - for stdin; or else give --repo
    #[arg(value_name = "PATH", value_parser = place, conflicts_with = "generation")]
    pub place: Option<Place>,
    /// Leave the restored Clusters paused; the same command without this flag unpauses them
    #[arg(long)]
    pub hold: bool,
    /// With --hold, keep running as a standby: the paused copies follow --repo until a plain restore fails over. With no --to, the standby is the cluster that kubectl would use
    #[arg(long, requires = "hold", conflicts_with_all = ["place", "generation", "from", "from_context", "init_command"])]
    pub follow: bool,
    /// With --follow, serve /metrics and /healthz here, as in 0.0.0.0:8080
    #[arg(long, value_name = "ADDRESS:PORT", requires = "follow", hide_short_help = true)]
    pub metrics_address: Option<SocketAddr>,
    /// Create only this object, which a running Cluster has lost, from the newest generation that has it; may be repeated
    #[arg(long, value_name = "KIND/NAME", value_parser = kind_and_name, conflicts_with_all = OF_WHOLE_CLUSTERS)]
    pub only: Vec<(String, String)>,
    /// Create only what the running Clusters have lost
    #[arg(long, conflicts_with = "only", conflicts_with_all = OF_WHOLE_CLUSTERS)]
    pub missing: bool,
}

#[derive(Args)]
pub struct Drill {
    /// The backup to rehearse; with none and no --repo, --from is read
    #[arg(value_name = "PATH", conflicts_with_all = ["repo", "generation"])]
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
    /// Fail if the backup was last known to be up to date longer ago than this; a follower's sign of life counts
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_age: Option<Duration>,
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
    #[arg(long, value_name = "PATH", conflicts_with = "generation")]
    pub against: Option<PathBuf>,
}

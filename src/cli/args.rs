//! The command line. Every flag here is released, and has to keep working.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::images::LoadImages;
use crate::check::Check;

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
  3  stopped midway: run it again, or abort";

#[derive(Default, Subcommand)]
pub enum Command {
    /// Move a namespace's Clusters, or finish a move that stopped (the default)
    #[default]
    Move,
    /// Show each Cluster's step in an unfinished move
    Status,
    /// Undo the Clusters of an unfinished move that are not committed, and finish the rest
    Abort,
    /// Load images into the nodes of a kind or Docker-provider cluster
    LoadImages(LoadImages),
}

impl Command {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Move => "move",
            Self::Status => "status",
            Self::Abort => "abort",
            Self::LoadImages(_) => "load-images",
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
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
    /// The namespace to move [default: that of the source's context]
    #[arg(short, long, value_parser = namespace, global = true)]
    pub namespace: Option<String>,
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
    pub limits: Limits,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Hidden {
    /// The one about the names of Cluster API's finalizers
    Default,
    All,
    None,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// Requests at a time to each API server
    #[arg(long, value_name = "N", default_value = "48", global = true)]
    pub concurrency: NonZeroU16,
    /// Clusters paused at a time; those that share an address pool count as one
    #[arg(long, value_name = "N", default_value = "12", global = true)]
    pub max_paused: NonZeroU16,
    /// How long controllers have to answer the pause
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration, global = true)]
    pub pause_timeout: Duration,
    /// How long block-move may hold a Cluster back
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration, global = true)]
    pub block_move_timeout: Duration,
    /// How long to wait for provisioning and other work in flight to end
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration, global = true)]
    pub wait_ready: Duration,
    /// How long to wait for webhooks to be ready
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration, global = true)]
    pub webhook_timeout: Duration,
    /// How long both API servers must answer without a miss before the move
    #[arg(long, value_name = "DURATION", default_value = "400ms", value_parser = duration, global = true)]
    pub stable_for: Duration,
    /// How long one request may take
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive, global = true)]
    pub request_timeout: Duration,
    /// How long to keep retrying a request, or an API server that is down
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration, global = true)]
    pub retry_budget: Duration,
    /// How long to wind down after SIGINT or SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = duration, global = true)]
    pub grace_period: Duration,
    /// How long this run's lock outlives it
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = lock_term, global = true)]
    pub lock_term: Duration,
}

const LONGEST: Duration = Duration::from_hours(24 * 365);

fn duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(text).ok().filter(|&duration| duration <= LONGEST);
    parsed.ok_or_else(|| "expected a duration such as 500ms, 30s or 2m, of at most a year".into())
}

fn positive(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "it must be more than zero".into())
}

fn lock_term(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|term| term.as_secs() > 0).ok_or_else(|| "it must be at least 1s".into())
}

/// An empty name means the default, as it does to clusterctl.
fn namespace(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    match text.len() <= 63 && text.chars().all(allowed) && !text.starts_with('-') && !text.ends_with('-') {
        true => Ok(text.into()),
        false => Err("a namespace has at most 63 lower-case letters, digits and inner hyphens".into()),
    }
}

fn go_bool(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

impl Options {
    pub fn has_target(&self) -> bool {
        self.to.as_ref().is_some_and(|path| !path.is_empty())
            || self.to_context.as_ref().is_some_and(|name| !name.is_empty())
    }
}

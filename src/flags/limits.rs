//! The flags that bound a run.

use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use clap::Args;

use super::values::{lock_term, positive};
use crate::duration::duration;

#[derive(Args, Clone)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// Requests at a time to each API server, for all namespaces together
    #[arg(long, value_name = "N", default_value = "64")]
    pub concurrency: NonZeroU16,
    /// The most Clusters paused at a time, in all namespaces together; those that share an address pool count as one
    /// [default: 10; for a restore or a drill without --max-failures, 100]
    #[arg(long, value_name = "N")]
    pub max_paused: Option<NonZeroU16>,
    /// Start no more Clusters once this many have failed [default: no limit]
    #[arg(long, value_name = "N")]
    pub max_failures: Option<NonZeroUsize>,
    /// How long to wait for the controllers to acknowledge the pause
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub pause_timeout: Duration,
    /// How long to wait for a provider to remove its block-move annotation
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub block_move_timeout: Duration,
    /// How long to wait for provisioning and other work in flight to end
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration)]
    pub wait_ready: Duration,
    /// How long to wait for webhooks to be ready
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    pub webhook_timeout: Duration,
    /// How long both API servers must answer without a miss before the move [default: 400ms, for a pivot 5s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub stable_for: Option<Duration>,
    /// How long one request may take
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive)]
    pub request_timeout: Duration,
    /// How long to keep retrying a request, or an API server or a bucket that is down
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub retry_budget: Duration,
    /// How long to wind down after SIGINT or SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = duration)]
    pub grace_period: Duration,
    /// How long the next run has to wait for this one's lock, if this one is killed
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = lock_term)]
    pub lock_term: Duration,
    /// Read a backup however much it expands to for its size
    #[arg(long)]
    pub no_expansion_limit: bool,
}

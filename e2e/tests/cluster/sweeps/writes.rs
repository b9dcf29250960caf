//! The writes at which a sweep kills the program.

use std::future::ready;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};

pub const SIDE_BY_SIDE: usize = 2;
/// `all`, or the seed of a sample, which a failure prints.
const SWEEP: &str = "CAPI_MOVE_SWEEP";

/// What the operator does after the kill.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Then {
    RunAgain,
    Abort,
}

#[derive(Clone, Copy, Debug)]
pub enum Writes {
    /// Each twice: once to be run again, and once to be aborted.
    Every,
    /// One out of each `stride`, by the seed.
    Sample { seed: u64, stride: usize },
}

impl Writes {
    pub fn sample() -> Result<Self> {
        Self::one_in(10)
    }

    pub fn one_in(stride: usize) -> Result<Self> {
        let seed = match std::env::var(SWEEP).as_deref() {
            Ok("all") => return Ok(Self::Every),
            Ok(seed) => seed.parse().with_context(|| format!("{SWEEP} is `all` or a number"))?,
            Err(_) => seed_of_commit(),
        };
        Ok(Self::Sample { seed, stride })
    }

    /// Runs `trial` at later and later writes, until one says that its run was not killed, having
    /// no such write. Returns the number of that write. Each `variant` takes other writes from one seed.
    pub async fn sweep(
        self,
        variant: u64,
        trial: impl AsyncFn(usize, Then) -> Result<bool>,
    ) -> Result<usize> {
        let mut random =
            Rng::with_seed(if let Self::Sample { seed, .. } = self { seed ^ (variant << 32) } else { 0 });
        let in_turn = |turn: usize| [Then::RunAgain, Then::Abort][turn % 2];
        let kills = (0..).map(|turn| match self {
            Self::Every => (turn / 2, in_turn(turn)),
            Self::Sample { stride, .. } => {
                (turn * stride + random.usize(..stride), in_turn(random.usize(..)))
            }
        });
        let end = AtomicUsize::new(usize::MAX);
        let kills = stream::iter(kills).take_while(|&(write, _)| ready(write < end.load(Ordering::SeqCst)));
        let trials = kills.map(async |(write, then)| {
            if !trial(write, then)
                .await
                .with_context(|| format!("{then:?} after write {write} of {self:?}"))?
            {
                end.fetch_min(write, Ordering::SeqCst);
            }
            anyhow::Ok(())
        });
        trials.buffer_unordered(SIDE_BY_SIDE).try_collect::<()>().await?;
        Ok(end.into_inner())
    }
}

/// Each commit kills at other writes, and a second run of one commit at the same. A tree without git has seed 0.
fn seed_of_commit() -> u64 {
    let git =
        Command::new("git").args(["rev-parse", "HEAD"]).current_dir(env!("CARGO_MANIFEST_DIR")).output();
    let commit = git.map(|git| String::from_utf8_lossy(&git.stdout).into_owned()).unwrap_or_default();
    commit.get(..8).and_then(|start| u64::from_str_radix(start, 16).ok()).unwrap_or_default()
}

//! The writes at which a sweep kills the program.

use std::future::ready;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};

pub const SIDE_BY_SIDE: usize = 4;
/// `all`, or the seed of another sample.
const SWEEP: &str = "CAPI_MOVE_SWEEP";
/// A sample has one write out of each so many.
const STRIDE: usize = 10;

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
    /// Each once, with the two in turn.
    EveryOnce,
    Sample {
        seed: u64,
    },
}

impl Writes {
    pub fn sample() -> Result<Self> {
        Ok(match std::env::var(SWEEP).as_deref() {
            Ok("all") => Self::Every,
            Ok(seed) => {
                Self::Sample { seed: seed.parse().with_context(|| format!("{SWEEP} is `all` or a number"))? }
            }
            Err(_) => Self::Sample { seed: 0 },
        })
    }

    /// Runs `trial` at later and later writes, until one says that its run was not killed, having
    /// no such write. Returns the number of that write.
    pub async fn sweep(self, trial: impl AsyncFn(usize, Then) -> Result<bool>) -> Result<usize> {
        let mut random = Rng::with_seed(if let Self::Sample { seed } = self { seed } else { 0 });
        let in_turn = |turn: usize| [Then::RunAgain, Then::Abort][turn % 2];
        let kills = (0..).map(|turn| match self {
            Self::Every => (turn / 2, in_turn(turn)),
            Self::EveryOnce => (turn, in_turn(turn)),
            Self::Sample { .. } => (turn * STRIDE + random.usize(..STRIDE), in_turn(random.usize(..))),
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

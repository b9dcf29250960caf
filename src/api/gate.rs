//! Holds writes back once this run's lock has lapsed or is lost.
//!
//! It is open before the lock is taken and after it is given up, since the Lease and its namespace
//! are written then. The driver checks that it holds the locks before it changes anything else.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

/// Both clocks, since the monotonic one stands still while a laptop sleeps.
#[derive(Clone, Copy)]
pub struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unlocked,
    Held {
        since: Moment,
        term: Duration,
    },
    Lost,
}

#[derive(Default)]
pub struct Gate(watch::Sender<State>);

impl Gate {
    pub fn hold(&self, since: Moment, term: Duration) {
        self.set(State::Held { since, term });
    }

    pub fn release(&self) {
        self.set(State::Unlocked);
    }

    pub fn lose(&self) {
        self.set(State::Lost);
    }

    pub fn is_lost(&self) -> bool {
        matches!(*self.0.borrow(), State::Lost)
    }

    fn set(&self, next: State) {
        self.0.send_modify(|state| {
            if !matches!(state, State::Lost) {
                *state = next;
            }
        });
    }

    /// Waits out a lapsed term, which a renewal may still make good. False means lost.
    pub(super) async fn pass(&self) -> bool {
        let decided =
            |state: &State| !matches!(state, State::Held { since, term } if since.elapsed() >= *term);
        let _ = self.0.subscribe().wait_for(decided).await;
        !self.is_lost()
    }
}

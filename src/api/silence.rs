//! Tells a server that is down from a connection that has broken once.

use std::time::Duration;

use tokio::time::Instant;

/// A request that fails after this long has waited for a server, and not just met a reset.
const TIMED_OUT: Duration = Duration::from_secs(2);

/// The requests that have had no reply since the last that had one.
#[derive(Default)]
pub struct Silence {
    /// When the first was sent, and when it failed.
    first: Option<(Instant, Instant)>,
    is_outage: bool,
}

impl Silence {
    /// All that share a connection fail together, so only a request that was sent afterwards says more.
    pub fn note_failure(&mut self, sent: Instant, failed: Instant) {
        let &mut (_, first_failed) = self.first.get_or_insert((sent, failed));
        self.is_outage |= sent > first_failed || failed - sent >= TIMED_OUT;
    }

    /// A request has spent its budget, and there may be no second one.
    pub fn note_giving_up(&mut self) {
        self.is_outage = self.first.is_some();
    }

    pub fn is_outage(&self) -> bool {
        self.is_outage
    }

    pub fn length(&self) -> Duration {
        self.first.map(|(sent, _)| sent.elapsed()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_a_second_try_a_timeout_or_a_spent_budget_to_show_an_outage() {
        let start = Instant::now();
        let after = |failures: &[(u64, u64)]| {
            let (mut silence, at) = (Silence::default(), |millis| start + Duration::from_millis(millis));
            for &(sent, failed) in failures {
                silence.note_failure(at(sent), at(failed));
            }
            let before = silence.is_outage();
            silence.note_giving_up();
            (before, silence.is_outage())
        };
        assert_eq!(after(&[]), (false, false));
        assert_eq!(after(&[(0, 10), (5, 11)]), (false, true));
        assert_eq!(after(&[(0, 10), (110, 120)]), (true, true));
        assert_eq!(after(&[(0, 30_000)]), (true, true));
    }
}

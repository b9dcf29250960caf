//! Bounds the requests in flight, and lowers that bound while the server shows strain.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;
use tracing::debug;

use crate::model::Side;
use crate::sync::Locked;

/// A write that takes this much longer than the quickest has been standing in a queue.
const QUEUED: Duration = Duration::from_millis(400);
/// Each 429 holds a request up for a second, so the window does not grow for this long after one.
const CALM: Duration = Duration::from_secs(3);
/// A slow webhook looks like a queue too, so slowness alone does not go below this.
const FEWEST_WHEN_SLOW: f64 = 8.0;

/// By how much each write makes the earlier ones count less.
const FADING: f64 = 0.995;
const ENOUGH_WRITES: usize = 12;

/// How busy a server is. Requests that run at once share it, so the time that they lose, over their
/// number, is what one costs the server. The round trip plays no part in that.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Half of the requests that may be under way are, and a quarter.
    pub is_full: bool,
    pub is_busy: bool,
    /// That of the quickest write so far.
    pub round_trip: Duration,
    /// Summed over the last few hundred writes: the seconds beyond the quickest, and the requests on the wire.
    lost: f64,
    company: f64,
}

impl Load {
    pub fn and(self, other: Self) -> Self {
        Self {
            is_full: self.is_full || other.is_full,
            is_busy: self.is_busy || other.is_busy,
            round_trip: self.round_trip.max(other.round_trip),
            lost: self.lost + other.lost,
            company: self.company + other.company,
        }
    }

    pub fn time_for(self, writes: usize) -> Duration {
        Duration::try_from_secs_f64(writes as f64 * self.lost / self.company).unwrap_or_default()
    }

    pub fn note_write(&mut self, lost: Duration, on_wire: usize) {
        self.lost = self.lost * FADING + lost.as_secs_f64();
        self.company = self.company * FADING + on_wire as f64;
    }
}

pub enum Signal {
    /// Only writes are timed: a listing takes as long as it is large.
    Written,
    Read,
    /// A 429.
    Throttled,
    Failed,
}

pub struct Throttle {
    side: Side,
    slots: Semaphore,
    window: Mutex<Window>,
    /// Held by each request that has a slot or waits for one.
    tickets: Arc<()>,
}

pub struct Slot<'a> {
    throttle: &'a Throttle,
    permit: Option<SemaphorePermit<'a>>,
    started: Instant,
    _ticket: Arc<()>,
}

/// It grows by one for each round of successes, and is cut once for each round with strain.
struct Window {
    size: f64,
    most: f64,
    /// The permits that exist, free or not.
    issued: usize,
    quickest: Duration,
    load: Load,
    /// For each sort of write, how many there have been, and the quickest.
    sorts: HashMap<String, (usize, Duration)>,
    last_cut: Instant,
    throttled_at: Option<Instant>,
}

impl Window {
    fn new(most: usize, now: Instant) -> Self {
        Self {
            size: most as f64,
            most: most as f64,
            issued: most,
            quickest: Duration::MAX,
            load: Load::default(),
            sorts: HashMap::new(),
            last_cut: now,
            throttled_at: None,
        }
    }

    /// The time that a write has lost to others. A slow webhook's is not lost, once enough writes have shown it.
    fn lost(&mut self, sort: &str, took: Duration) -> Duration {
        let (count, quickest) = self.sorts.entry(sort.into()).or_insert((0, took));
        *count += 1;
        *quickest = took.min(*quickest);
        took.saturating_sub(if *count > ENOUGH_WRITES { *quickest } else { self.quickest })
    }

    fn note(&mut self, signal: &Signal, started: Instant, now: Instant) {
        let took = now - started;
        if matches!(signal, Signal::Written) {
            self.quickest = self.quickest.min(took);
            self.load.round_trip = self.quickest;
        }
        let cut = match signal {
            Signal::Throttled => {
                self.throttled_at = Some(now);
                (self.size / 2.0).max(1.0)
            }
            Signal::Written if took - self.quickest > QUEUED => {
                (self.size * 0.8).max(FEWEST_WHEN_SLOW).min(self.size)
            }
            Signal::Written | Signal::Read if self.throttled_at.is_some_and(|at| now - at < CALM) => return,
            Signal::Written | Signal::Read => return self.size = self.most.min(self.size + 1.0 / self.size),
            Signal::Failed => return,
        };
        // A request from before the last cut says nothing about its effect.
        if started >= self.last_cut {
            self.size = cut;
            self.last_cut = now;
        }
    }
}

impl Throttle {
    pub fn new(side: Side, most: usize) -> Self {
        Self {
            side,
            slots: Semaphore::new(most),
            window: Mutex::new(Window::new(most, Instant::now())),
            tickets: Arc::default(),
        }
    }

    pub fn load(&self) -> Load {
        let (unanswered, window) = (Arc::strong_count(&self.tickets) - 1, self.window.locked());
        let share = unanswered as f64 / window.size;
        Load { is_full: share >= 0.5, is_busy: share >= 0.25, ..window.load }
    }

    pub async fn slot(&self) -> Slot<'_> {
        let _ticket = self.tickets.clone();
        let permit = self.slots.acquire().await.ok();
        Slot { throttle: self, permit, started: Instant::now(), _ticket }
    }
}

impl Slot<'_> {
    /// `sort` tells writes apart that meet different webhooks.
    pub fn end(self, signal: Signal, sort: &str) {
        let mut window = self.throttle.window.locked();
        let before = window.size as usize;
        window.note(&signal, self.started, Instant::now());
        if matches!(signal, Signal::Written) {
            let lost = window.lost(sort, self.started.elapsed());
            let on_wire = window.issued.saturating_sub(self.throttle.slots.available_permits());
            window.load.note_write(lost, on_wire);
        }
        let size = window.size as usize;
        if size < before {
            debug!("slowing down to {size} requests at a time on the {}", self.throttle.side);
        }
        if window.issued > size {
            window.issued -= 1;
            if let Some(permit) = self.permit {
                permit.forget();
            }
        } else {
            self.throttle.slots.add_permits(size - window.issued);
            window.issued = size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_webhook_that_is_always_slow_is_not_taken_for_load() {
        let (mut window, slow) = (Window::new(48, Instant::now()), Duration::from_millis(300));
        window.quickest = Duration::ZERO;
        let lost: Vec<_> = (0..=ENOUGH_WRITES).map(|_| window.lost("create Machine", slow)).collect();
        assert_eq!((lost[0], lost[ENOUGH_WRITES]), (slow, Duration::ZERO));
        assert_eq!(window.lost("create Machine", slow * 3), slow * 2);
    }

    #[test]
    fn strain_cuts_the_window_once_a_round_and_calm_restores_it() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut window = Window::new(48, start);
        for late in 0..10 {
            window.note(&Signal::Throttled, at(0), at(10 + late));
        }
        assert_eq!(window.size, 24.0);
        for round in 1..20 {
            window.note(&Signal::Throttled, at(round * 100), at(round * 100 + 10));
        }
        assert_eq!(window.size, 1.0);
        window.note(&Signal::Written, at(3000), at(3010));
        assert_eq!(window.size, 1.0);
        for _ in 0..2000 {
            window.note(&Signal::Written, at(6000), at(6010));
        }
        assert_eq!(window.size, 48.0);

        window.note(&Signal::Read, at(7000), at(9000));
        assert_eq!(window.size, 48.0);
        for round in 10..40 {
            window.note(&Signal::Written, at(round * 1000), at(round * 1000 + 900));
        }
        assert_eq!(window.size, FEWEST_WHEN_SLOW);
    }
}

//! Decides when the next Cluster is paused, whatever its namespace. One that is paused while the servers
//! are busy only waits longer, and so does every other that is paused.
//!
//! Most of a unit's writes come seconds after its pause, so the next one waits for as long as the servers will need
//! for them. That estimate is stretched or shrunk by how long the last pauses were, which also shows the controllers' load.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep, timeout};

use super::writes::pause::SETTLE;
use crate::api::Load;

/// A unit's first requests come one at a time, so its load shows only after a moment.
const SHORTEST_SPACING: Duration = Duration::from_millis(100);
/// A few writes that a hiccup has delayed must not hold a fleet up for long.
const LONGEST_SPACING: Duration = Duration::from_secs(15);
/// With pauses of this length, units are let in just as fast as their writes are expected to land.
const EXPECTED_PAUSE: Duration = Duration::from_secs(4);
/// To a server that is far away, that is the 2 s which controllers get, and this many round trips.
const ROUND_TRIPS: u32 = 40;
/// One Cluster that its provider holds back for minutes says little about the next.
const LONGEST_COUNTED: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);
/// Each check holds a whole namespace in memory.
const CHECKS_AT_A_TIME: usize = 8;

pub struct Scheduler {
    max_paused: usize,
    paused: Arc<Semaphore>,
    /// Each namespace that is open renews two locks, and has its shared objects paused.
    open: Arc<Semaphore>,
    /// When the last unit was let through, and how many writes it needs. Units queue for it in order.
    last_start: Mutex<Option<(Instant, usize)>>,
    /// An average in which the latest counts half.
    recent_pause: Arc<watch::Sender<Duration>>,
    /// Units queue for it before they mark their originals.
    releases: Mutex<()>,
    checks: Semaphore,
}

/// A unit's share of `--max-paused`, for as long as it is held.
pub struct Place {
    _permit: Option<OwnedSemaphorePermit>,
    since: Instant,
    recent_pause: Arc<watch::Sender<Duration>>,
}

impl Drop for Place {
    fn drop(&mut self) {
        let pause = self.since.elapsed().min(LONGEST_COUNTED);
        self.recent_pause.send_modify(|recent| *recent = (*recent + pause) / 2);
    }
}

/// What a namespace holds of the scheduler until its last unit has been admitted.
#[derive(Default)]
pub struct Ticket {
    _open: Option<OwnedSemaphorePermit>,
    /// For the units that an earlier run has left paused, so that other namespaces do not pause as many again.
    kept: Vec<OwnedSemaphorePermit>,
}

impl Scheduler {
    pub fn new(max_paused: usize) -> Self {
        Self {
            max_paused,
            paused: Arc::new(Semaphore::new(max_paused)),
            open: Arc::new(Semaphore::new(max_paused)),
            last_start: Mutex::default(),
            recent_pause: watch::Sender::new(EXPECTED_PAUSE).into(),
            releases: Mutex::default(),
            checks: Semaphore::new(CHECKS_AT_A_TIME),
        }
    }

    /// Waits until there is room to finish one more unit. `load` is `None` until it is known.
    pub async fn admit(&self, writes: usize, load: impl Fn() -> Option<Load>) -> Result<Place> {
        let mut last_start = self.last_start.lock().await;
        let permit = self.paused.clone().acquire_owned().await?;
        let has_company = || self.paused.available_permits() + 1 < self.max_paused;
        let has_room = |(load, (at, writes)): (Load, (Instant, usize))| {
            !load.is_full && at.elapsed() >= self.spacing(load, writes)
        };
        while has_company() && !load().zip(*last_start).is_some_and(has_room) {
            sleep(POLL).await;
        }
        *last_start = Some((Instant::now(), writes));
        Ok(self.place(Some(permit)))
    }

    /// Marks are a unit's heaviest writes. Sent into a queue, they would hold up each of the last small steps of the
    /// units that have been paused for longer.
    pub async fn await_release(&self, load: impl Fn() -> Load) {
        let wait = async {
            let _turn = self.releases.lock().await;
            while load().is_busy {
                sleep(POLL).await;
            }
        };
        let _ = timeout(SETTLE, wait).await;
    }

    fn spacing(&self, load: Load, writes: usize) -> Duration {
        if writes == 0 {
            return Duration::ZERO;
        }
        let expected = EXPECTED_PAUSE.max(SETTLE + load.round_trip * ROUND_TRIPS);
        let stretch = self.recent_pause.borrow().div_duration_f64(expected);
        load.time_for(writes).mul_f64(stretch).clamp(SHORTEST_SPACING, LONGEST_SPACING)
    }

    fn place(&self, permit: Option<OwnedSemaphorePermit>) -> Place {
        Place { _permit: permit, since: Instant::now(), recent_pause: self.recent_pause.clone() }
    }

    /// Waits until one more namespace may open.
    pub async fn queue(&self) -> Result<Ticket> {
        Ok(Ticket { _open: Some(self.open.clone().acquire_owned().await?), kept: Vec::new() })
    }

    /// For units that are paused already, so it never waits.
    pub fn keep_places(&self, ticket: &mut Ticket, units: usize) {
        ticket.kept.truncate(units);
        while ticket.kept.len() < units
            && let Ok(permit) = self.paused.clone().try_acquire_owned()
        {
            ticket.kept.push(permit);
        }
    }

    /// The place of a unit that is paused already. It is let in even if there is none.
    pub fn readmit(&self, ticket: &mut Ticket) -> Place {
        self.place(ticket.kept.pop().or_else(|| self.paused.clone().try_acquire_owned().ok()))
    }

    /// To be held while a namespace is read and checked.
    pub async fn check(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.checks.acquire().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_unit_waits_for_room_unless_it_would_be_the_only_one() {
        let (scheduler, idle) = (Scheduler::new(2), Load::default());
        let waits = async |load: Option<Load>| {
            timeout(SHORTEST_SPACING * 2, scheduler.admit(40, || load)).await.is_err()
        };
        let (mut full, mut slow) = (idle, idle);
        full.is_full = true;
        slow.note_write(Duration::from_secs(10), 10);
        assert_eq!(slow.time_for(3), Duration::from_secs(3));

        let first = scheduler.admit(40, || Some(full)).await.unwrap();
        assert!(waits(Some(slow)).await && waits(Some(full)).await && waits(None).await);
        let _second = scheduler.admit(40, || Some(idle)).await.unwrap();
        assert!(waits(Some(idle)).await, "two are paused");
        drop(first);
        let mut ticket = Ticket::default();
        scheduler.keep_places(&mut ticket, 3);
        assert!(waits(Some(idle)).await, "an earlier run has left one paused");
        drop(scheduler.readmit(&mut ticket));
        assert!(scheduler.admit(40, || Some(idle)).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn marks_wait_for_a_busy_source_but_not_for_ever() {
        let scheduler = Scheduler::new(10);
        let wait_if_busy_for = async |spell: Duration| {
            let began = Instant::now();
            let load = || {
                let mut load = Load::default();
                load.is_busy = began.elapsed() < spell;
                load
            };
            scheduler.await_release(load).await;
            began.elapsed()
        };
        assert_eq!(wait_if_busy_for(Duration::ZERO).await, Duration::ZERO);
        assert_eq!(wait_if_busy_for(POLL * 30).await, POLL * 30);
        assert_eq!(wait_if_busy_for(Duration::MAX).await, SETTLE);
    }

    #[tokio::test(start_paused = true)]
    async fn long_pauses_space_the_units_out_and_short_ones_close_them_up() {
        let (scheduler, mut near) = (Scheduler::new(10), Load::default());
        near.note_write(Duration::from_millis(100), 10);
        let spacing_after = async |pause: Duration, load: Load| {
            for _ in 0..20 {
                let _place = scheduler.place(None);
                sleep(pause).await;
            }
            (scheduler.spacing(load, 100).as_secs_f64() * 10.0).round() / 10.0
        };
        assert_eq!(spacing_after(EXPECTED_PAUSE, near).await, 1.0);
        assert_eq!(spacing_after(EXPECTED_PAUSE / 2, near).await, 0.5);
        assert_eq!(spacing_after(Duration::from_secs(600), near).await, 5.0);
        let mut far = near;
        far.round_trip = Duration::from_millis(200);
        assert_eq!(spacing_after(Duration::from_secs(10), far).await, 1.0);
    }
}

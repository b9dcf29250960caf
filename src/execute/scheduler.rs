//! Decides when the next Cluster is paused, whatever its namespace. One that is paused while the servers
//! are busy only waits longer, and so does every other that is paused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};

use crate::api::Load;
use crate::sync::Locked;

/// A unit's first requests come one at a time, so its load shows only after a moment.
const SHORTEST_SPACING: Duration = Duration::from_millis(100);
/// A few writes that a hiccup has delayed must not hold a fleet up for long.
const LONGEST_SPACING: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(10);
/// Each check holds a whole namespace in memory.
const CHECKS_AT_A_TIME: usize = 8;

pub struct Scheduler {
    max_paused: usize,
    paused: Arc<Semaphore>,
    /// By namespace.
    reserved: std::sync::Mutex<HashMap<String, Vec<OwnedSemaphorePermit>>>,
    /// When the last unit was let through, and how many writes it needs. Units queue for it in order.
    last_start: Mutex<Option<(Instant, usize)>>,
    checks: Semaphore,
}

/// A unit's share of `--max-paused`, for as long as it is held.
pub struct Place {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Scheduler {
    pub fn new(max_paused: usize) -> Self {
        Self {
            max_paused,
            paused: Arc::new(Semaphore::new(max_paused)),
            reserved: Default::default(),
            last_start: Mutex::default(),
            checks: Semaphore::new(CHECKS_AT_A_TIME),
        }
    }

    /// Waits until there is room to finish one more unit. Most of a unit's writes come seconds after its
    /// pause, so the next one waits for as long as the servers will need for them. `load` is `None` until it is known.
    pub async fn admit(&self, writes: usize, load: impl Fn() -> Option<Load>) -> Result<Place> {
        let mut last_start = self.last_start.lock().await;
        let permit = self.paused.clone().acquire_owned().await?;
        let has_company = || self.paused.available_permits() + 1 < self.max_paused;
        let has_room = |(load, (at, writes)): (Load, (Instant, usize))| {
            let spacing = load.time_for(writes);
            !load.is_full && at.elapsed() >= spacing.clamp(SHORTEST_SPACING, LONGEST_SPACING)
        };
        while has_company() && !load().zip(*last_start).is_some_and(has_room) {
            sleep(POLL).await;
        }
        *last_start = Some((Instant::now(), writes));
        Ok(Place { _permit: Some(permit) })
    }

    /// Keeps places for as many units as an earlier run has left paused in a namespace, so that the others do
    /// not pause as many again. It replaces that namespace's earlier count, and never waits.
    pub fn reserve(&self, namespace: &str, units: usize) {
        let mut reserved = self.reserved.locked();
        let places = reserved.entry(namespace.into()).or_default();
        places.truncate(units);
        places.extend((places.len()..units).map_while(|_| self.paused.clone().try_acquire_owned().ok()));
    }

    /// The place of a unit that is paused already. It is let in even if there is none.
    pub fn readmit(&self, namespace: &str) -> Place {
        let reserved = self.reserved.locked().get_mut(namespace).and_then(Vec::pop);
        Place { _permit: reserved.or_else(|| self.paused.clone().try_acquire_owned().ok()) }
    }

    /// To be held while a namespace is read and checked.
    pub async fn check(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.checks.acquire().await?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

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
        scheduler.reserve("fleet", 3);
        assert!(waits(Some(idle)).await, "an earlier run has left one paused");
        drop(scheduler.readmit("fleet"));
        assert!(scheduler.admit(40, || Some(idle)).await.is_ok());
    }
}

//! Decides when the next Cluster is paused, whatever its namespace. One that is paused while the servers
//! are busy only waits longer, and so does every other that is paused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::sleep;

/// A unit's first requests come one at a time, so its load shows only after this long.
const SPACING: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(10);
/// Each check holds a whole namespace in memory.
const CHECKS_AT_A_TIME: usize = 8;

pub struct Scheduler {
    max_paused: usize,
    /// With this many requests unanswered, the servers have no room for another unit.
    busy: usize,
    paused: Semaphore,
    /// When the last unit was let through. Units queue for it in order.
    last_start: Mutex<Option<Instant>>,
    /// Each open namespace renews two locks, so only a few wait for their units' turns.
    open_namespaces: Arc<Semaphore>,
    checks: Semaphore,
}

impl Scheduler {
    pub fn new(max_paused: usize, concurrency: usize) -> Self {
        Self {
            max_paused,
            busy: concurrency.div_ceil(2),
            paused: Semaphore::new(max_paused),
            last_start: Mutex::default(),
            open_namespaces: Arc::new(Semaphore::new(max_paused)),
            checks: Semaphore::new(CHECKS_AT_A_TIME),
        }
    }

    /// Waits until there is room to finish one more unit. `backlog` counts the unanswered requests.
    pub async fn admit(&self, backlog: impl Fn() -> usize) -> Result<SemaphorePermit<'_>> {
        let mut last_start = self.last_start.lock().await;
        let permit = self.paused.acquire().await?;
        let has_company = || self.paused.available_permits() + 1 < self.max_paused;
        while has_company() && (backlog() >= self.busy || last_start.is_some_and(|at| at.elapsed() < SPACING))
        {
            sleep(POLL).await;
        }
        *last_start = Some(Instant::now());
        Ok(permit)
    }

    /// To be held from a namespace's first write until its last unit has been admitted.
    pub async fn open_namespace(&self) -> Result<OwnedSemaphorePermit> {
        Ok(self.open_namespaces.clone().acquire_owned().await?)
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
        let (scheduler, a_while) = (Scheduler::new(2, 48), SPACING * 2);
        let first = scheduler.admit(|| 1000).await.unwrap();
        assert!(timeout(a_while, scheduler.admit(|| 24)).await.is_err(), "the servers are busy");
        let _second = scheduler.admit(|| 23).await.unwrap();
        assert!(timeout(a_while, scheduler.admit(|| 0)).await.is_err(), "two are paused");
        drop(first);
        assert!(scheduler.admit(|| 0).await.is_ok());
    }
}

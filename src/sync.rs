//! Locking without a panic, and work on many objects at once.

use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};

/// Enough to keep a server busy. Each job holds its request in memory, and other units' requests queue behind it.
pub const JOBS_AT_A_TIME: usize = 256;

/// For a job on each of any number of objects. The results are in order, and the first failure ends all.
pub async fn try_all<T, E>(
    jobs: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, E> {
    let numbered = jobs.into_iter().enumerate().map(|(place, job)| job.map_ok(move |result| (place, result)));
    let mut results: Vec<_> = stream::iter(numbered).buffer_unordered(JOBS_AT_A_TIME).try_collect().await?;
    results.sort_by_key(|(place, _)| *place);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

pub trait Locked<T> {
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

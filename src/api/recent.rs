//! Reads that several units or namespaces need, made once for all who ask at about the same time.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::sync::Locked;

/// The last result of a read, and when that read began. A failure is not kept.
pub struct Recent<T>(tokio::sync::Mutex<Option<(Instant, T)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(None.into())
    }
}

impl<T: Clone> Recent<T> {
    /// The result of a read that began no earlier than `since`. Reads begin at least `spacing` apart.
    pub async fn spaced<E>(
        &self,
        since: Instant,
        spacing: Duration,
        read: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let mut last = self.0.lock().await;
        match &*last {
            Some((began, result)) if *began >= since => return Ok(result.clone()),
            Some((began, _)) => sleep(spacing.saturating_sub(began.elapsed())).await,
            None => {}
        }
        let began = Instant::now();
        Ok(last.insert((began, read.await?)).1.clone())
    }
}

/// One for each topic.
#[derive(Default)]
pub struct Recents(Mutex<HashMap<&'static str, Arc<dyn Any + Send + Sync>>>);

impl Recents {
    pub fn on<T: Send + 'static>(&self, topic: &'static str) -> Arc<Recent<T>> {
        let known = self.0.locked().entry(topic).or_insert_with(|| Arc::new(Recent::<T>::default())).clone();
        known.downcast().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn no_one_is_given_a_read_that_began_before_they_asked() {
        let (recent, reads) = (Recent::default(), Cell::new(0));
        let ask = async |()| {
            let read = async {
                let number = reads.replace(reads.get() + 1);
                tokio::task::yield_now().await;
                Ok::<_, ()>(number)
            };
            recent.spaced(Instant::now(), Duration::ZERO, read).await.unwrap()
        };
        assert_eq!(join_all([(); 4].map(ask)).await, [0, 1, 1, 1]);
        assert_eq!(recent.spaced(Instant::now(), Duration::ZERO, async { Err(()) }).await, Err(()));
        assert_eq!(ask(()).await, 2);
    }
}

//! Reads that several units or namespaces need, made once for all who ask at about the same time.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::sync::Locked;

/// How long namespaces that are checked side by side go by one reading of what they have in common.
const RECENT: Duration = Duration::from_secs(5);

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

/// The readings that namespaces side by side have in common, by topic. By default nothing is shared.
#[derive(Clone, Default)]
pub struct Common(Option<Arc<Topics>>);

type Topics = Mutex<HashMap<&'static str, Arc<dyn Any + Send + Sync>>>;

impl Common {
    pub fn shared() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    /// For what is the same in every namespace, and is only checked. Those side by side share a reading of it.
    pub async fn recently<T: Clone + Send + 'static, E>(
        &self,
        topic: &'static str,
        read: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let now = Instant::now();
        self.shared_since(now.checked_sub(RECENT).unwrap_or(now), Duration::ZERO, topic, read).await
    }

    /// The same for evidence: the reading that is shared begins after this call.
    pub async fn freshly<T: Clone + Send + 'static, E>(
        &self,
        topic: &'static str,
        read: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.shared_since(Instant::now(), Duration::from_secs(1), topic, read).await
    }

    async fn shared_since<T: Clone + Send + 'static, E>(
        &self,
        since: Instant,
        spacing: Duration,
        topic: &'static str,
        read: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let read = Box::pin(read);
        match &self.0 {
            Some(topics) => on(topics, topic).spaced(since, spacing, read).await,
            None => read.await,
        }
    }
}

fn on<T: Send + 'static>(topics: &Topics, topic: &'static str) -> Arc<Recent<T>> {
    let known = topics.locked().entry(topic).or_insert_with(|| Arc::new(Recent::<T>::default())).clone();
    known.downcast().unwrap_or_default()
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

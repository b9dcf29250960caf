//! Runs one job for each object or task, each as soon as those it waits for are done.

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::plan::Order;

/// Stops at the first failure.
pub async fn in_order<F: Future<Output = Result<()>>>(order: &Order, job: impl Fn(usize) -> F) -> Result<()> {
    let start = |index| {
        let running = job(index);
        async move { running.await.map(|()| index) }
    };
    let mut waits = order.waits();
    let mut running: FuturesUnordered<_> =
        (0..waits.len()).filter(|&index| waits[index] == 0).map(start).collect();
    while let Some(done) = running.next().await {
        for &next in &order.0[done?] {
            waits[next] -= 1;
            if waits[next] == 0 {
                running.push(start(next));
            }
        }
    }
    Ok(())
}

//! Runs one job for each object or task, each as soon as those it waits for are done.

use std::collections::VecDeque;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::plan::Order;
use crate::sync::JOBS_AT_A_TIME;

/// Stops at the first failure.
pub async fn in_order<F: Future<Output = Result<()>>>(order: &Order, job: impl Fn(usize) -> F) -> Result<()> {
    let start = |index| {
        let running = job(index);
        async move { running.await.map(|()| index) }
    };
    let mut waits = order.waits();
    let mut ready: VecDeque<_> = (0..waits.len()).filter(|&index| waits[index] == 0).collect();
    let mut running = FuturesUnordered::new();
    loop {
        let room = JOBS_AT_A_TIME - running.len();
        running.extend(ready.drain(..room.min(ready.len())).map(start));
        let Some(done) = running.next().await else { return Ok(()) };
        for &next in &order.0[done?] {
            waits[next] -= 1;
            if waits[next] == 0 {
                ready.push_back(next);
            }
        }
    }
}

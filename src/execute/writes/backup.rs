//! A backup's copy step: it reads the paused unit until two readings agree.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::pause;
use crate::check::Finding;
use crate::execute::context::Context;
use crate::execute::job::{Job, Look};
use crate::execute::{reading, steady};
use crate::protocol::Progress;
use crate::sync::Locked;

const GAP: Duration = Duration::from_millis(200);

pub async fn read(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    cx.session.until_stopped(read_steadily(cx, job)).await?;
    cx.collected.locked().add(job.objects(), Some(&job.record));
    job.progress = Progress::Confirmed;
    Ok(())
}

async fn read_steadily(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    // Nothing is deleted, so the shared objects need no pause and silence only warns.
    job.shared.clear();
    if let Err(error) = pause::await_controllers(cx, job).await {
        cx.session.recorder.finding(error.downcast::<Finding>()?.softened());
    }
    let since = Instant::now();
    reading::read(cx, job, Look::Cached).await?;
    loop {
        let before: Vec<_> = job.objects().cloned().collect();
        sleep(GAP).await;
        reading::read(cx, job, Look::Confirming).await?;
        pause::ensure_paused(cx, job)?;
        let changes = steady::changes(&before, &Vec::from_iter(job.objects().cloned()));
        if steady::is_steady_enough(cx.session, &changes, since)? {
            return Ok(());
        }
    }
}

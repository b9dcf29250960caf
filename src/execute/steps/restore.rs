//! The steps in which a restore differs from a move: its originals are in a backup, and never change.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::copy::{MOST_PASSES, inventory, note_copies};
use super::pause;
use crate::execute::context::Context;
use crate::execute::job::{Job, Look};
use crate::execute::{probes, reading};
use crate::model::content::some_of;
use crate::model::managers::{Managers, PAUSE_FIELD};
use crate::protocol::{Progress, Purpose};

/// A control plane whose controller has yet to see the CA in its cache would make a new one.
const CACHES_FILL: Duration = Duration::from_secs(1);

pub async fn begin(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    job.record = pause::record(&job.unit, None);
    for cluster in job.unit.clusters() {
        let recorded = job.record.clusters.entry(cluster.key.name.clone()).or_default();
        recorded.pause_managers = Managers::of(cluster).on(PAUSE_FIELD);
    }
    job.record.inventory = Some(inventory(job));
    (job.progress, job.copy_passes) = (Progress::Begun, 0);
    let record = job.record.clone();
    let look = cx.session.until_stopped(reading::read(cx, job, Look::Confirming));
    let (recorded, looked) = tokio::join!(cx.deciding_journal()?.write_unit(&record), look);
    recorded.and(looked)
}

pub async fn copy(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let target = cx.target()?;
    job.progress = Progress::Begun;
    let batch = job.batch();
    let copied = cx.session.until_stopped(target.copier.sync(&batch, &job.target)).await?;
    if copied.written.is_empty() {
        note_copies(cx, job, &copied.copies);
        return target.site.journal.write_unit(&job.record).await;
    }
    job.copy_passes += 1;
    ensure!(job.copy_passes < MOST_PASSES, "{} kept changing on the target", some_of(&copied.written));
    let look = async {
        if cx.header.purpose == Purpose::Restore {
            let copies = job.unit.members.iter().filter_map(|member| copied.copies.get(&member.key));
            tokio::join!(probes::hand_over(cx, copies), sleep(CACHES_FILL)).0?;
        }
        reading::read(cx, job, Look::Confirming).await
    };
    cx.session.until_stopped(look).await
}

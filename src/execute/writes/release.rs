//! The writes that take a committed unit off the source.

use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Reply;
use super::pause::{self, SETTLE};
use crate::check::Check;
use crate::check::pause::blocks_move;
use crate::execute::context::Context;
use crate::execute::job::{Job, Look};
use crate::execute::{reading, remove};
use crate::model::Object;
use crate::model::capi::{self, CLUSTER};
use crate::model::marks::{self, Group};
use crate::protocol::Progress;
use crate::sync::try_all;

const GUARD_INTERVAL: Duration = Duration::from_millis(500);

pub async fn pause_again(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    put_pause_back(cx, job.unit.clusters()).await?;
    job.paused_at = Instant::now();
    Ok(())
}

async fn put_pause_back(cx: &Context<'_>, clusters: impl Iterator<Item = &Object>) -> Result<()> {
    // Without our mark, an undo would take the pause for its user's.
    let pause = |now: &Object| {
        if marks::paused_by_us(now) && !capi::is_paused(now) {
            return Some(json!({ "spec": { "paused": true } }));
        }
        marks::pause(now)
    };
    for cluster in clusters.filter(|cluster| !capi::is_paused(cluster)) {
        let message =
            "had its pause lifted on the source after the point of no return; it has been paused again";
        cx.session
            .recorder
            .finding(Check::SourceChanged.warning(message, "find out who did that").about(&cluster.key));
        cx.source()?.api.edit(cluster, pause).await?;
    }
    Ok(())
}

/// Whether the pause may have been lifted since the copy was confirmed.
pub fn is_disturbed(job: &Job) -> bool {
    job.unit.clusters().any(|cluster| {
        let confirmed = job.record.clusters.get(&cluster.key.name).map(|recorded| recorded.generation);
        !cluster.is_terminating() && confirmed != Some(cluster.generation())
    })
}

/// Whether the controllers had stopped when the unit was last read.
pub fn is_still(cx: &Context, job: &Job) -> bool {
    let is_awaited = |object: &Object| job.shared.iter().all(|shared| shared.key != object.key);
    let has_settled = || job.quiet_for() >= SETTLE && !pause::awaited(cx, job).iter().any(is_awaited);
    !job.unit.members.iter().any(blocks_move) && (!is_disturbed(job) || has_settled())
}

pub async fn await_pause(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    if is_still(cx, job) {
        job.progress = Progress::Confirmed;
        return Ok(());
    }
    job.shared.clear();
    pause::await_controllers(cx, job).await?;
    sleep(SETTLE.saturating_sub(job.paused_at.elapsed())).await;
    reading::read(cx, job, Look::Exact).await
}

pub async fn mark(cx: &Context<'_>, job: &mut Job) -> Result<Reply> {
    let (source, group) = (cx.source()?, Group::Unit(&job.record.name));
    cx.session.scheduler.await_release(|| source.api.client.load()).await;
    // Each reply takes the place of what was read, or a large unit would be in memory once more.
    let view = RefCell::new(Arc::make_mut(&mut job.source));
    let mark = async |member: &mut Object| {
        let now = remove::mark_one(source, group, member).await?;
        let Some(marked) = now.filter(|now| marks::for_deletion(now, group).is_none()) else {
            return anyhow::Ok(Reply::Overtaken);
        };
        view.borrow_mut().extend([marked.clone()]);
        *member = marked;
        Ok(Reply::Landed)
    };
    if try_all(job.unit.members.iter_mut().map(mark)).await?.contains(&Reply::Overtaken) {
        return Ok(Reply::Overtaken);
    }
    job.progress = Progress::Begun;
    job.after_writes = Some(Look::AfterMarking);
    Ok(Reply::Landed)
}

pub async fn pause_exclusive_originals(cx: &Context<'_>) -> Result<()> {
    if cx.header.phase.has_moved() {
        return Ok(());
    }
    let (api, exclusive) =
        (cx.source()?.api, cx.plan.leaving_shared().filter(|shared| shared.may_run_only_once()));
    try_join_all(exclusive.map(|shared| api.edit(shared, marks::pause_or_guard))).await?;
    Ok(())
}

pub async fn delete_members(cx: &Context<'_>, job: &mut Job) -> Result<Reply> {
    let (clusters, others): (Vec<_>, Vec<_>) =
        job.unit.members.iter().cloned().partition(|member| member.is(CLUSTER));
    let reply = tokio::select! {
        reply = remove::remove(cx.source()?, Group::Unit(job.name()), &others, &job.source) => reply?,
        Err(error) = guard_pause(cx, &clusters) => return Err(error),
    };
    if job.look == Look::AfterMarking {
        job.after_writes = Some(Look::AfterDeleting);
    }
    Ok(reply)
}

/// The topology controller of an unpaused Cluster would create what is being deleted.
async fn guard_pause(cx: &Context<'_>, clusters: &[Object]) -> Result<Infallible> {
    loop {
        sleep(GUARD_INTERVAL).await;
        for cluster in clusters {
            put_pause_back(cx, cx.source()?.api.refresh(cluster).await?.iter()).await?;
        }
    }
}

pub async fn delete_clusters(cx: &Context<'_>, job: &mut Job) -> Result<Reply> {
    let source = cx.source()?;
    if remove::remove(source, Group::Unit(job.name()), &job.unit.members, &job.source).await?
        == Reply::Overtaken
    {
        return Ok(Reply::Overtaken);
    }
    // Git may have made a Cluster again at once, and then its copy must not be unpaused.
    let namesakes = job.unit.clusters().map(|cluster| source.api.get(&cluster.kind, &cluster.key));
    if try_join_all(namesakes).await?.iter().any(Option::is_some) {
        return Ok(Reply::Overtaken);
    }
    job.unit.members.clear();
    Ok(Reply::Landed)
}

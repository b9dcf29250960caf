//! What a run does before its first unit: the journals, and the shared objects stilled and copied.

use std::time::Duration;

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info};

use super::context::{Context, Site, Target};
use super::copy::Batch;
use super::{CATCH_UP, POLL, gitops, namespaces, probes};
use crate::check::pause::blocks_move;
use crate::model::marks::{self, Group};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot, capi};
use crate::plan::Shared;
use crate::protocol::Purpose;

const FLEET: usize = 5;
const LONGEST_LISTING: Duration = Duration::from_secs(60);

/// The first write of a move or a backup.
pub async fn record_on_source(cx: &Context<'_>) -> Result<()> {
    match cx.seen_source() {
        Some(source) => source.journal.write_header(&cx.header).await,
        None => Ok(()),
    }
}

/// Watches cost more than they save, unless a few units look at the sides at different times. If all may begin at once
/// they go in step, and share each listing. A move spaces them out, to keep each pause short.
pub fn is_fleet(cx: &Context<'_>, units: usize) -> bool {
    let namespaces = cx.session.neighbours.as_ref().map_or(0, |neighbours| neighbours.count);
    let is_one_batch = cx.header.purpose != Purpose::Move && units <= cx.session.settings.max_paused;
    namespaces >= FLEET || (units >= FLEET && !is_one_batch)
}

/// A large fleet takes a while to list, and no Cluster is to be paused for that.
pub async fn replicate(cx: &Context<'_>) {
    let source = cx.seen_source().map(|site| (site, site.everything.kinds.clone()));
    let target =
        cx.seen_target().map(|Target { site, .. }| (site, &site.everything.kinds & &cx.plan.kinds()));
    let started = join_all(source.iter().chain(&target).map(|(site, kinds)| site.viewer.replicate(kinds)));
    // A watch that gets no answer is passed over, like one that lags.
    let _ = timeout(LONGEST_LISTING, cx.session.stop.run_until_cancelled(started)).await;
}

/// The fence takes two seconds to come into force everywhere, which this hides in the first pause. If it fails,
/// the first unit tries again.
pub async fn raise_fence(cx: &Context<'_>) {
    if let Some(source) = cx.seen_source()
        && cx.header.purpose == Purpose::Move
        && cx.plan.leaving().next().is_some()
        && let Err(error) = source.fence.raise().await
    {
        debug!("{error:#}");
    }
}

/// Makes both sides ready for the units, which may be pausing meanwhile.
pub async fn prepare(cx: &Context<'_>) -> Result<()> {
    let Some(target) = cx.seen_target() else { return Ok(()) };
    let api = target.site.api;
    try_join_all(cx.header.created_namespaces.iter().map(|name| namespaces::ensure(cx, name))).await?;
    cx.session.locks.acquire(api, cx.namespace).await?;
    target.site.journal.write_header(&cx.header).await?;
    gitops::suspend(cx).await?;

    let shared: Vec<_> = cx.plan.shared_objects().cloned().collect();
    // Each unit saves them again, but there may be none.
    if let Some(saver) = &cx.saver
        && cx.plan.units.is_empty()
        && !shared.is_empty()
    {
        saver.save(shared.iter(), None).await?;
    }
    let prepare = async {
        if let Some(source) = cx.seen_source() {
            let leaving: Vec<_> = cx.plan.leaving_shared().cloned().collect();
            let (exclusive, others) =
                (still(cx, source, Object::may_run_only_once), still(cx, source, |o| !o.may_run_only_once()));
            // A target that finished alone would let the copy of an exclusive object run.
            let copy = async {
                exclusive.await?;
                copy_ahead(cx, target, &shared).await
            };
            let view = Snapshot::from_iter(shared.iter().cloned());
            tokio::try_join!(others, copy, probes::removal(cx, Group::Shared, &leaving, &view)).map(drop)
        } else {
            copy_ahead(cx, target, &shared).await
        }
    };
    cx.session.until_stopped(prepare).await
}

/// Pauses the shared objects that no Cluster's pause reaches.
async fn still(cx: &Context<'_>, source: &Site<'_>, is_meant: fn(&Object) -> bool) -> Result<()> {
    let is_due = |shared: &&Shared| {
        is_meant(&shared.object) && (shared.kept.is_none() || shared.object.has(Trait::AlwaysShared))
    };
    let due = cx.plan.shared.iter().filter(is_due);
    try_join_all(due.map(|shared| source.api.edit(&shared.object, marks::pause_or_guard))).await?;
    Ok(())
}

/// Each unit confirms these again. Copying them first finds trouble before more are paused.
async fn copy_ahead(cx: &Context<'_>, target: &Target<'_>, shared: &[Object]) -> Result<()> {
    // A provider may lift block-move only in answer to a pause.
    if shared.iter().any(blocks_move) {
        return Ok(());
    }
    let copied = target.copier.sync(&Batch { shared, ..Batch::default() }, &Snapshot::default()).await?;
    tokio::try_join!(probes::hand_over(cx, copied.copies.iter()), await_classes(cx, &target.site)).map(drop)
}

/// Each write to a Cluster whose class is not reconciled costs 4 s in the webhooks.
pub fn classes_to_await<'a>(cx: &Context<'a>) -> Vec<&'a Object> {
    let is_guarded = |cluster: &&Object| {
        cx.seen_target().is_some_and(|target| target.site.survey.has_webhook_for(&cluster.kind))
    };
    let used: Vec<_> = cx.plan.clusters().filter(is_guarded).filter_map(capi::class_of).collect();
    let is_awaited = |class: &&Object| used.contains(&class.key) && class.annotation(capi::PAUSED).is_none();
    cx.plan.shared_objects().filter(is_awaited).collect()
}

async fn await_classes(cx: &Context<'_>, target: &Site<'_>) -> Result<()> {
    let started = Instant::now();
    for class in classes_to_await(cx) {
        while !target
            .api
            .get(&class.kind, &class.key)
            .await?
            .is_some_and(|copy| capi::class_is_reconciled(&copy))
        {
            if started.elapsed() > CATCH_UP {
                info!(
                    "{} is not reconciled on the target yet; writes to its Clusters will be slow",
                    class.key
                );
                return Ok(());
            }
            sleep(POLL).await;
        }
    }
    Ok(())
}

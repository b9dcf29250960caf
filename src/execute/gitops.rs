//! Keeps Flux and Argo CD still while Clusters move, and at the end leaves each running only where its Clusters are.
//!
//! The header names the syncers before any is changed, and is erased only after they are settled. So any later run
//! finds them. Without `--hand-over-gitops` this writes nothing, and gives the same steps as commands.

use anyhow::Result;
use serde_json::Value;
use tokio::time::Instant;
use tracing::info;

use super::POLL;
use super::context::Context;
use crate::api::is_refusal;
use crate::check::gitops;
use crate::check::resumption::{PairRecord, Whereabouts};
use crate::check::syncers::{Syncer, Tool};
use crate::discover;
use crate::model::{Object, Side};
use crate::report::Event;

/// Before the first pause and the first copy.
pub async fn suspend(cx: &Context<'_>) -> Result<()> {
    if !cx.header.hands_over_gitops {
        return Ok(());
    }
    let started = Instant::now();
    loop {
        for pair in &cx.header.gitops {
            for (side, syncer) in in_the_way(cx, pair).await? {
                edit(cx, side, &syncer, "suspended", |now| suspension(cx, side, now)).await?;
            }
        }
        if started.elapsed() > cx.session.settings.pause_timeout {
            return ensure_still(cx).await;
        }
        if live(cx).await?.is_empty() {
            return Ok(());
        }
        cx.session.pause_for(POLL * 5).await?;
    }
}

fn suspension(cx: &Context<'_>, side: Side, syncer: &Syncer) -> Option<Value> {
    // Once it is suspended, its status would no longer tell when that sync has ended.
    if syncer.tool == Tool::Application && syncer.is_busy() {
        return None;
    }
    // One that syncs only when it is asked to may stay so on the target, but not on the source.
    if side == Side::Target && !syncer.is_live() && !syncer.is_suspended() {
        return None;
    }
    syncer.suspension(cx.namespace)
}

/// Before each commit. What applies a syncer may have lifted its suspension.
pub async fn ensure_still(cx: &Context<'_>) -> Result<()> {
    for (side, syncer) in live(cx).await? {
        cx.session.tolerate(gitops::live(side, &syncer, "objects of this move"))?;
    }
    Ok(())
}

/// When every unit is at rest.
pub async fn settle(cx: &Context<'_>, has_moved: bool) -> Result<()> {
    if cx.header.gitops.is_empty() {
        return Ok(());
    }
    // First, so that of two namespaces that end together, the one that finds itself last sees what both have done.
    let mut released = Vec::new();
    for pair in &cx.header.gitops {
        let mut syncers = read(cx, pair).await?;
        for (side, syncer) in &mut syncers {
            *syncer = edit(cx, *side, syncer, "", |now| now.release(cx.namespace)).await?;
        }
        released.push((pair, syncers));
    }
    let (on_source, on_target) = tokio::try_join!(clusters(cx, Side::Source), clusters(cx, Side::Target))?;
    let clusters = [on_source.as_deref(), on_target.as_deref()];
    for (pair, mut syncers) in released {
        let whereabouts = pair.whereabouts(clusters, &syncers, cx.namespace, has_moved);
        if cx.header.hands_over_gitops {
            for (side, syncer) in &mut syncers {
                *syncer = hand_over(cx, pair, *side, syncer, whereabouts).await?;
            }
        }
        let seen: Vec<_> = cx.sites().map(|site| site.api.side).collect();
        let renamed = cx.header.renamed.as_ref().map(|(_, to)| to.as_str());
        let advice = pair.advice(whereabouts, &syncers, &seen, renamed);
        cx.session.recorder.note(Event::Advised { topic: pair.claim.to_string(), advice });
    }
    Ok(())
}

async fn hand_over(
    cx: &Context<'_>,
    pair: &PairRecord,
    side: Side,
    syncer: &Syncer,
    whereabouts: Whereabouts,
) -> Result<Syncer> {
    match (whereabouts, pair.served_by(side, syncer)) {
        (Whereabouts::Source, Some(Side::Source)) => {
            edit(cx, side, syncer, "resumed", |now| if now.is_released() { now.resumption() } else { None })
                .await
        }
        (Whereabouts::Target, Some(Side::Target)) => {
            edit(cx, side, syncer, "resumed", |now| if now.is_held() { None } else { now.resumption() }).await
        }
        (Whereabouts::Target, _) if side == Side::Source => {
            edit(cx, side, syncer, "", Syncer::retirement).await
        }
        _ => Ok(syncer.clone()),
    }
}

/// `verb` is for the log, unless it is empty.
async fn edit(
    cx: &Context<'_>,
    side: Side,
    syncer: &Syncer,
    verb: &str,
    change: impl Fn(&Syncer) -> Option<Value>,
) -> Result<Syncer> {
    let of = |object| Syncer { tool: syncer.tool, object };
    let edited = cx.site(side)?.api.edit(&syncer.object, |now| change(&of(now.clone()))).await?;
    let edited = edited.map_or_else(|| syncer.clone(), of);
    if !verb.is_empty() && edited.is_suspended() != syncer.is_suspended() {
        info!("{verb} {} on the {side}", syncer.object.key);
    }
    Ok(edited)
}

/// `None` if the side is not seen, or RBAC hides some.
async fn clusters(cx: &Context<'_>, side: Side) -> Result<Option<Vec<Object>>> {
    let Ok(site) = cx.site(side) else { return Ok(None) };
    match site.all_clusters().await {
        Err(error) if is_refusal(&error) => Ok(None),
        listed => listed.map(Some),
    }
}

async fn live(cx: &Context<'_>) -> Result<Vec<(Side, Syncer)>> {
    let mut live = Vec::new();
    for pair in &cx.header.gitops {
        live.extend(in_the_way(cx, pair).await?.into_iter().filter(|(_, syncer)| syncer.is_live()));
    }
    Ok(live)
}

async fn in_the_way(cx: &Context<'_>, pair: &PairRecord) -> Result<Vec<(Side, Syncer)>> {
    let mut syncers = read(cx, pair).await?;
    syncers.retain(|(side, _)| *side == Side::Source || pair.applies_clusters);
    Ok(syncers)
}

/// Those on the sides that are seen.
async fn read(cx: &Context<'_>, pair: &PairRecord) -> Result<Vec<(Side, Syncer)>> {
    let mut syncers = Vec::new();
    for site in cx.sites() {
        let side = site.api.side;
        for address in if side == Side::Source { &pair.on_source } else { &pair.on_target } {
            syncers.extend(discover::gitops::syncer(site.api, address).await?.map(|syncer| (side, syncer)));
        }
    }
    Ok(syncers)
}

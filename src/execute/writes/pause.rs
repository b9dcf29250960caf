//! Pauses a unit on the source, and waits until its controllers have had the pause.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use humantime::format_duration;
use tokio::time::{Instant, sleep};
use tracing::{debug, info};

use super::Reply;
use crate::api::is_refusal;
use crate::check::pause::{blocks_move, is_silent, is_stale, stale_answers};
use crate::check::{Check, Finding, hosts, interference, readiness};
use crate::discover::Focus;
use crate::execute::context::Context;
use crate::execute::job::{Job, Look};
use crate::execute::reading;
use crate::model::capi::{self, CLUSTER};
use crate::model::content::{counted, some_of};
use crate::model::managers::{Managers, PAUSE_FIELD};
use crate::model::rules::Trait;
use crate::model::{Object, marks};
use crate::plan::Unit;
use crate::protocol::{ClusterRecord, Progress, Purpose, UnitRecord, now_millis};
use crate::sync::try_all;

/// The time that controllers which report no `Paused` condition get to see the pause.
pub const SETTLE: Duration = Duration::from_secs(2);
const NUDGE_AFTER: Duration = Duration::from_secs(1);
const SHORTEST_POLL: Duration = Duration::from_millis(100);
const LONGEST_POLL: Duration = Duration::from_secs(1);
const RECHECK: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 5;

/// What must be on record before a unit is paused.
pub fn record(unit: &Unit, earlier: Option<&UnitRecord>) -> UnitRecord {
    let mut record =
        earlier.cloned().unwrap_or_else(|| UnitRecord { name: unit.name.clone(), ..UnitRecord::default() });
    if earlier.is_none() || !unit.clusters().all(capi::is_paused) {
        record.started_at = now_millis();
    }
    let paused: Vec<_> =
        unit.clusters().filter(|cluster| capi::is_paused(cluster)).map(|c| c.key.name.as_str()).collect();
    if paused.len() < unit.clusters().count() {
        let is_running = |member: &&Object| {
            let cluster = if member.is(CLUSTER) {
                Some(member.key.name.as_str())
            } else {
                member.label(capi::CLUSTER_NAME)
            };
            !cluster.is_some_and(|name| paused.contains(&name))
        };
        record.stale_answers.extend(stale_answers(unit.members.iter().filter(is_running)));
    }
    for cluster in unit.clusters() {
        let new = || ClusterRecord { uid: cluster.uid().into(), ..ClusterRecord::default() };
        let recorded = record.clusters.entry(cluster.key.name.clone()).or_insert_with(new);
        if !capi::is_paused(cluster) {
            recorded.pause_managers = Managers::of(cluster).on(PAUSE_FIELD);
        }
    }
    record
}

/// Records the unit as started.
pub async fn begin(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let journal = cx.source()?.journal;
    if cx.header.purpose == Purpose::Move {
        if job.progress != Progress::Nothing {
            ensure_paused(cx, job)?;
        }
        // No run copies anything before it has checked.
        job.was_checked = !job.copies.is_empty() && job.unit.clusters().all(capi::is_paused);
        if !job.unit.clusters().all(capi::is_paused) {
            cx.session.until_stopped(await_readiness(cx, job)).await?;
        }
    }
    job.pauses += 1;
    ensure!(
        job.pauses <= ATTEMPTS,
        "its spec keeps changing on the source, so it could not be paused; stop whatever writes to it"
    );
    ensure_same_clusters(cx, job)?;
    if let Some(finding) = hosts::endangered_by_pause(&job.unit).pop() {
        bail!(finding);
    }
    // Its controllers may have run since an earlier run made the inventory.
    job.record =
        UnitRecord { objects: 0, inventory: None, ..record(&job.unit, journal.unit(job.name()).as_ref()) };
    let recorded = journal.write_unit(&job.record).await;
    if !recorded.as_ref().is_err_and(is_refusal) {
        job.progress = Progress::Begun;
    }
    recorded
}

pub async fn pause(cx: &Context<'_>, job: &mut Job) -> Result<Reply> {
    let (api, mut all_paused) = (cx.source()?.api, true);
    for cluster in job.unit.members.iter_mut().filter(|member| member.is(CLUSTER)) {
        // The record was made for this generation.
        let generation = cluster.generation();
        let pause = |now: &Object| if now.generation() == generation { marks::pause(now) } else { None };
        match api.edit(cluster, pause).await? {
            Some(paused) if capi::is_paused(&paused) => *cluster = paused,
            _ => all_paused = false,
        }
    }
    if !all_paused {
        job.progress = Progress::Nothing;
        return Ok(Reply::Overtaken);
    }
    let apart = job.unit.members.iter().filter(|member| member.has(Trait::PausedByAnnotation));
    try_all(apart.map(|member| api.edit(member, marks::pause_object))).await?;
    job.paused_at = Instant::now();
    Ok(Reply::Landed)
}

/// The first finding that keeps the unit from moving now.
pub fn unready(cx: &Context, job: &Job) -> Option<Finding> {
    let findings = readiness::unit(&job.unit).into_iter();
    findings.map(|finding| finding.unless_skipped(&cx.session.settings.skipped)).find(Finding::blocks)
}

/// With `--wait-ready`, work that began after the preflight gets its time too.
async fn await_readiness(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (limit, started) = (cx.session.settings.wait_ready, Instant::now());
    while started.elapsed() < limit {
        reading::read_source(cx, job, Look::Cached).await?;
        let Some(finding) = unready(cx, job) else { break };
        if started.elapsed() < RECHECK {
            info!("{}: waiting, since {finding}", job.name());
        }
        sleep(RECHECK).await;
    }
    Ok(())
}

fn ensure_same_clusters(cx: &Context, job: &Job) -> Result<()> {
    for (name, recorded) in &job.record.clusters {
        if !job.unit.clusters().any(|cluster| cluster.uid() == recorded.uid) {
            bail!(deleted(cx, name));
        }
    }
    Ok(())
}

pub fn deleted(cx: &Context, cluster: &str) -> Finding {
    let message = format!("Cluster {}/{cluster} was deleted from the source during the move", cx.namespace);
    Check::SourceChanged.error(message, "find out who did that")
}

pub fn ensure_paused(cx: &Context, job: &Job) -> Result<()> {
    ensure_same_clusters(cx, job)?;
    match job.unit.clusters().find(|cluster| !capi::is_paused(cluster)) {
        Some(running) => {
            bail!(interference::changed(running, "had its pause lifted on the source meanwhile"))
        }
        None => Ok(()),
    }
}

fn is_awaited(cx: &Context, job: &Job, object: &Object) -> bool {
    // Behind the fence its controller fails to put the finalizer back, and never gets to answer.
    let is_fenced_in = object.annotation(marks::FINALIZERS).is_some() && object.finalizers().next().is_none();
    let asked =
        job.shared.iter().all(|shared| shared.key != object.key) || object.has(Trait::PausedByAnnotation);
    blocks_move(object)
        || (asked
            && !is_fenced_in
            && !cx.session.skips_for(Check::PauseAck, &object.key)
            && is_silent(object, &job.record.stale_answers))
}

/// The objects that have yet to answer the pause, or that block the move.
pub fn awaited(cx: &Context, job: &Job) -> Vec<Object> {
    job.objects().filter(|object| is_awaited(cx, job, object)).cloned().collect()
}

/// Waits for the objects last seen as awaited. The caller then looks at the whole unit again.
pub async fn await_controllers(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let mut awaited = awaited(cx, job);
    let (mut nudged, mut poll, mut said) = (HashSet::new(), SHORTEST_POLL, false);
    while !awaited.is_empty() {
        ensure_time_left(cx, job, &awaited)?;
        sleep(poll).await;
        poll = LONGEST_POLL.min(poll * 3 / 2);
        let view =
            cx.source()?.viewer.view(&Focus::on(awaited.iter().chain(job.unit.clusters())).cached()).await?;
        let holds = |cluster: &Object| {
            view.get(&cluster.key).is_some_and(|now| capi::is_paused(now) && !now.is_terminating())
        };
        if !job.unit.clusters().all(holds) {
            return Ok(());
        }
        let still = |now: &&Object| is_awaited(cx, job, now);
        awaited = awaited.iter().filter_map(|object| view.get(&object.key)).filter(still).cloned().collect();
        if job.paused_at.elapsed() > NUDGE_AFTER {
            // One whose new answer is the same as its old one needs the other kind of nudge too.
            let kind_of_nudge =
                |object: &Object| (object.key.clone(), is_stale(object, &job.record.stale_answers));
            let asleep =
                awaited.iter().filter(|object| !blocks_move(object) && nudged.insert(kind_of_nudge(object)));
            try_all(asleep.map(|object| nudge(cx, job, object))).await?;
        }
        if job.paused_at.elapsed() > SETTLE && !awaited.is_empty() && !std::mem::replace(&mut said, true) {
            let keys = || awaited.iter().map(|object| &object.key);
            let wish = if awaited.iter().any(blocks_move) {
                "lose the block-move annotation"
            } else {
                "acknowledge the pause"
            };
            info!("{}: waiting for {} to {wish}", job.name(), counted(keys()));
            debug!("{}: those are {}", job.name(), some_of(keys()));
        }
    }
    Ok(())
}

/// Machines do not watch their Cluster's pause, and wake only when something else changes.
async fn nudge(cx: &Context<'_>, job: &Job, object: &Object) -> Result<()> {
    // An old `True` is rewritten only for a second reason to be paused.
    let needs_reason = is_stale(object, &job.record.stale_answers) && !object.is(CLUSTER);
    let stamp = now_millis().to_string();
    let nudge =
        |now: &Object| if needs_reason { marks::pause_object(now) } else { marks::nudge(now, &stamp) };
    cx.source()?.api.edit(object, nudge).await?;
    Ok(())
}

fn ensure_time_left(cx: &Context, job: &mut Job, awaited: &[Object]) -> Result<()> {
    let settings = &cx.session.settings;
    let (blocking, silent): (Vec<_>, Vec<_>) = awaited.iter().partition(|object| blocks_move(object));
    let names = |objects: &[&Object]| some_of(objects.iter().map(|object| &object.key));
    if !silent.is_empty() && job.paused_at.elapsed() > settings.pause_timeout {
        let limit = format_duration(settings.pause_timeout);
        bail!(Check::PauseAck.error(
            format!("after {limit}, the pause of Cluster {} is not acknowledged by a Paused condition on {}", job.name(), names(&silent)),
            "check that the source's controllers are running, or raise --pause-timeout; skip this only if they are stopped",
        ).concerning(silent.iter().map(|object| &object.key)));
    }
    if !blocking.is_empty()
        && job.blocked_since.get_or_insert_with(Instant::now).elapsed() > settings.block_timeout
    {
        let limit = format_duration(settings.block_timeout);
        bail!(Check::BlockMove.error(
            format!(
                "after {limit}, Cluster {} is still held back by the block-move annotation on {}",
                job.name(),
                names(&blocking)
            ),
            "see what the provider is waiting for, or raise --block-move-timeout",
        ));
    }
    Ok(())
}

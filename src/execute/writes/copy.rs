//! Copies a paused unit until a fresh look at both sides finds nothing left to write.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;
use tracing::{debug, info};

use super::pause::{self, SETTLE};
use super::{records, release};
use crate::check::baseline::Baseline;
use crate::check::{Check, acceptance, interference, readiness, wholeness, workload};
use crate::discover;
use crate::execute::context::Context;
use crate::execute::copy::Batch;
use crate::execute::job::{Job, Look};
use crate::execute::{gitops, probes, reading, remove};
use crate::model::content::{conflicts, counted, some_of};
use crate::model::managers::has_our_manager;
use crate::model::marks::{self, Group};
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, capi};
use crate::protocol::{Inventory, Progress};
use crate::sync::Locked;

pub const MOST_PASSES: usize = 5;

/// Reads a move's unit once its controllers have had the pause, and the target is ready for it.
pub async fn await_quiet(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    ensure!(*cx.prepared.wait().await, "the target could not be prepared for it");
    let look = async {
        pause::await_controllers(cx, job).await?;
        reading::read(cx, job, Look::Known).await?;
        renew_workloads(cx, job).await;
        Ok(())
    };
    cx.session.until_stopped(look).await?;
    // It may have waited a long time for its turn since the preflight.
    match pause::unready(cx, job) {
        Some(finding) if !job.was_checked => bail!(finding),
        _ => Ok(()),
    }
}

/// A Cluster may have scaled since the checks noted its Nodes, and the new ones would pass for a rollout.
async fn renew_workloads(cx: &Context<'_>, job: &Job) {
    let (session, planned) = (cx.session, cx.plan.unit(job.name()));
    let Some(source) = cx.seen_source() else { return };
    for cluster in job.unit.clusters().filter(|cluster| session.workload(&cluster.key).is_some()) {
        let [before, now] = [&planned, &job.unit].map(|unit| Baseline::of(cluster, &unit.members));
        if (before.machines, before.makers) == (now.machines, now.makers) {
            continue;
        }
        match discover::workload::read(source.api, &cluster.key, Duration::ZERO).await {
            Ok(found) => session.workloads.locked().insert(cluster.key.clone(), found),
            Err(error) => {
                session.recorder.finding(workload::unreadable(&cluster.key, &error).softened());
                session.workloads.locked().remove(&cluster.key)
            }
        };
    }
}

/// One pass. It confirms the unit if it has nothing to write, and the pause had settled before its look.
pub async fn before_commit(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (session, target) = (cx.session, cx.target()?);
    ensure_still_movable(cx, job)?;
    if !pause::awaited(cx, job).is_empty() {
        session.until_stopped(pause::await_controllers(cx, job)).await?;
        return session.until_stopped(reading::read(cx, job, Look::Cached)).await;
    }
    // Removing a copy may have changed those under it, so the next look goes first.
    let stale = stale_copies(job);
    if !stale.is_empty() {
        session.until_stopped(remove_copies(cx, job, &stale)).await?;
        count_pass(job, stale.into_iter().map(|copy| copy.key.clone()).collect())?;
        return session.until_stopped(reading::read(cx, job, Look::Cached)).await;
    }

    let batch = job.batch();
    let copied = session.until_stopped(target.copier.sync(&batch, &job.target)).await?;
    note_copies(cx, job, &copied.copies);
    let record = job.record.clone();
    if copied.written.is_empty() && job.quiet_for() >= SETTLE && job.copy_passes > 0 {
        gitops::ensure_still(cx).await?;
        records::update(cx, &record).await?;
        job.progress = Progress::Confirmed;
        return Ok(());
    }

    let is_unproven = job.copy_passes == 0 || !copied.written.is_empty();
    let (members, source) =
        (if is_unproven { job.unit.members.clone() } else { Vec::new() }, job.source.clone());
    count_pass(job, copied.written)?;
    let recorded = async {
        records::update(cx, &record).await?;
        probes::mirror(cx, &record.name).await
    };
    let prove_and_look = async {
        let copies = members.iter().filter_map(|member| copied.copies.get(&member.key));
        let look = async {
            sleep(SETTLE.saturating_sub(job.paused_at.elapsed())).await;
            reading::read(cx, job, Look::Cached).await
        };
        let removal = probes::removal(cx, Group::Unit(&record.name), &members, &source);
        tokio::try_join!(removal, probes::hand_over(cx, copies), look).map(drop)
    };
    // A fence that cannot be raised must cost an undo, and not leave the unit paused on both sides.
    let (recorded, fenced, proven) =
        tokio::join!(recorded, cx.source()?.fence.raise(), session.until_stopped(prove_and_look));
    recorded.and(fenced).and(proven)
}

fn count_pass(job: &mut Job, written: Vec<Key>) -> Result<()> {
    if !written.is_empty() {
        if job.copy_passes > 0 {
            info!("{}: copying {} again, which changed", job.name(), counted(&written));
            debug!("{}: those are {}", job.name(), some_of(&written));
        }
        job.changed = written;
    }
    job.copy_passes += 1;
    if job.copy_passes > MOST_PASSES {
        let message =
            format!("{} kept changing while Cluster {} was paused", some_of(&job.changed), job.name());
        bail!(
            Check::SourceChanged.error(
                message,
                "stop whatever writes to them on either side, which their managedFields name"
            )
        );
    }
    Ok(())
}

fn ensure_still_movable(cx: &Context, job: &Job) -> Result<()> {
    pause::ensure_paused(cx, job)?;
    if let Some(finding) = job.objects().find_map(readiness::deleting) {
        bail!(finding);
    }
    for lack in wholeness::vital_lacks(&Vec::from_iter(job.objects().cloned())) {
        cx.session.tolerate(lack.finding("the source", "find out what has removed it during the move"))?;
    }
    for finding in
        job.objects().filter_map(|object| acceptance::no_room_for_marks(object, Group::Unit(job.name())))
    {
        cx.session.tolerate(finding)?;
    }
    let planned = cx.plan.unit(job.name());
    for cluster in job.unit.clusters() {
        let planned = planned.clusters().find(|planned| planned.key == cluster.key);
        if planned.is_some_and(|planned| capi::class_of(planned) != capi::class_of(cluster)) {
            bail!(interference::changed(cluster, "was given another ClusterClass during the move"));
        }
    }
    Ok(())
}

/// The copies of objects that the source no longer has.
fn stale_copies(job: &Job) -> Vec<Object> {
    let wanted: BTreeSet<_> = job.objects().map(|object| &object.key).collect();
    let is_stale = |copy: &&Object| !wanted.contains(&copy.key) && !copy.has(Trait::MadeOnSight);
    job.copies.iter().filter(is_stale).cloned().collect()
}

pub async fn remove_copies(cx: &Context<'_>, job: &Job, copies: &[Object]) -> Result<()> {
    remove::remove(&cx.target()?.site, Group::Unit(job.name()), copies, &job.target).await.map(drop)
}

pub fn inventory(job: &Job) -> Inventory {
    let needed = reading::needs(&job.objects().cloned().collect(), &job.unit.members);
    let shared = job.shared.iter().map(|shared| shared.key.clone()).filter(|key| needed.contains(key));
    Inventory::new(job.unit.members.iter().map(|member| member.key.clone()).collect(), shared.collect())
}

/// Puts in the job's record that the target has all of the unit, as `copies`.
pub fn note_copies(cx: &Context, job: &mut Job, copies: &Snapshot) {
    job.record.inventory = Some(inventory(job));
    let (record, unit) = (&mut job.record, &job.unit);
    record.objects = unit.members.len();
    record.newest = unit.members.iter().map(Object::created).max().unwrap_or_default().into();
    for cluster in unit.clusters() {
        if let (Some(recorded), Some(copy)) =
            (record.clusters.get_mut(&cluster.key.name), copies.get(&cluster.key))
        {
            recorded.generation = cluster.generation();
            (recorded.copy_uid, recorded.copy_generation) = (copy.uid().into(), Some(copy.generation()));
            let workload = cx.session.workload(&cluster.key).or(recorded.baseline.workload.take());
            recorded.baseline = Baseline { workload, ..Baseline::of(cluster, &unit.members) };
        }
    }
}

/// One pass. What someone changes after the commit reaches the target before it is deleted.
pub async fn after_commit(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    if !release::is_still(cx, job) {
        return release::await_pause(cx, job).await;
    }
    // Only if the controllers have run is an object that has gone from the source really gone.
    let stale =
        if release::is_disturbed(job) && !job.record.deleting { stale_copies(job) } else { Vec::new() };
    if !stale.is_empty() {
        // The inventory goes first, or the next run would take these for copies that the target has lost.
        (job.record.inventory, job.record.objects) = (Some(inventory(job)), job.unit.members.len());
        records::update(cx, &job.record).await?;
        remove_copies(cx, job, &stale).await?;
        return reading::read(cx, job, Look::Exact).await;
    }
    let target = cx.target()?;
    let (missing, mut bystanders): (Vec<_>, Vec<_>) =
        job.shared.iter().cloned().partition(|shared| job.target.get(&shared.key).is_none());
    let mut members = Vec::new();
    for member in &job.unit.members {
        if member.is_terminating()
            && marks::deleted_with(member).is_none()
            && !job.record.was_deleted(&member.key)
        {
            cx.session.recorder.finding(interference::outlived(member));
        }
        if has_taken_a_name(cx, job, member)? { &mut bystanders } else { &mut members }.push(member.clone());
    }
    let batch = Batch {
        unit: Some(job.name()),
        members: &members,
        shared: &missing,
        bystanders: &bystanders,
        copies: &job.copies,
        committed: true,
    };
    let copied = target.copier.sync(&batch, &job.target).await?;
    if !copied.written.is_empty() {
        return reading::read(cx, job, Look::Exact).await;
    }
    if !job.record.deleting {
        note_copies(cx, job, &copied.copies);
        records::update(cx, &job.record).await?;
    }
    job.progress = Progress::Confirmed;
    Ok(())
}

/// Whether a member is another object under the name of one that has moved and gone. Fails if the two differ.
fn has_taken_a_name(cx: &Context, job: &Job, member: &Object) -> Result<bool> {
    let is_newcomer = job.record.deleting
        && job.record.objects > 0
        && member.created() > job.record.newest.as_str()
        && !cx.target()?.copier.writer.has_copied(member);
    let Some(copy) = job.target.get(&member.key).filter(|copy| is_newcomer && !has_our_manager(copy)) else {
        return Ok(false);
    };
    let differences = conflicts(member, copy);
    if !member.has(Trait::MadeOnSight) && !differences.is_empty() {
        bail!(interference::made_again(member, &some_of(differences)));
    }
    Ok(true)
}

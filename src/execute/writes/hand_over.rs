//! The writes that let the target run a unit. The Clusters go last, each losing its marks in the write that unpauses
//! it, since a class patch can read annotations.

use anyhow::{Result, ensure};

use crate::check::{Check, interference, providers};
use crate::execute::context::Context;
use crate::execute::job::Job;
use crate::execute::unmark;
use crate::model::capi::{self, CLUSTER, HEALTH_CHECK};
use crate::model::{Object, marks};
use crate::protocol::{ClusterRecord, Purpose, UnitRecord};
use crate::report::Event;
use crate::sync::try_all;

fn is_marked(cx: &Context, job: &Job, copy: &Object) -> bool {
    cx.move_id.unit_of(copy) == Some(job.name())
}

/// The Clusters on the target that are our copies, as they were last read.
fn clusters<'j>(cx: &Context, job: &'j Job) -> Vec<(&'j Object, &'j ClusterRecord)> {
    let mut clusters = Vec::new();
    for (name, recorded) in &job.record.clusters {
        if let Some(copy) = job.target.get(&cx.key_of(name))
            && (is_marked(cx, job, copy) || copy.uid() == recorded.copy_uid)
        {
            clusters.push((copy, recorded));
        }
    }
    clusters
}

/// Whether it is this run that lets the unit run, and not an earlier one or a user.
fn was_paused(cx: &Context, job: &Job) -> bool {
    let clusters = clusters(cx, job);
    !clusters.is_empty() && clusters.iter().all(|(copy, _)| is_marked(cx, job, copy) && capi::is_paused(copy))
}

/// The record as the take-over is to see it: no controller takes over a Cluster that stays paused.
fn expected(job: &Job) -> UnitRecord {
    let mut record = job.record.clone();
    for recorded in record.clusters.values_mut() {
        recorded.baseline.paused |= recorded.was_deleted;
    }
    record
}

pub async fn unmark_members(cx: &Context<'_>, job: &Job) -> Result<()> {
    let target = cx.target()?;
    if cx.header.purpose != Purpose::Drill {
        for (cluster, recorded) in clusters(cx, job) {
            let changed = |copy| providers::changed_uid(copy, &cluster.key, (&recorded.uid, cluster.uid()));
            for finding in job.copies.iter().filter_map(changed) {
                cx.session.recorder.finding(finding);
            }
        }
    }
    target.verifier.expect(&expected(job));
    let is_due = |copy: &&Object| {
        !copy.is(CLUSTER) && (is_marked(cx, job, copy) || marks::deleted_with(copy).is_some())
    };
    unmark::all(target.site.api, job.copies.iter().filter(is_due)).await.map(drop)
}

/// A target that cannot reach the workload cluster sees no Nodes, and would replace them all.
pub async fn hold_health_checks(cx: &Context<'_>, job: &Job) -> Result<()> {
    let target = cx.target()?;
    if !target.verifier.holds_health_checks() || !was_paused(cx, job) {
        return Ok(());
    }
    let will_run = |check: &&Object| {
        let recorded = capi::cluster_name(check).and_then(|name| job.record.clusters.get(name));
        recorded.is_some_and(|recorded| !recorded.baseline.paused && !recorded.was_deleted)
    };
    let checks: Vec<_> = job.target.of(HEALTH_CHECK).filter(will_run).collect();
    for name in checks.iter().filter_map(|check| capi::cluster_name(check)) {
        cx.session.recorder.note(Event::HealthChecks { cluster: cx.key_of(name), are_paused: true });
    }
    try_all(checks.into_iter().map(|check| target.site.api.edit(check, marks::pause_object))).await?;
    Ok(())
}

pub async fn unpause(cx: &Context<'_>, job: &Job) -> Result<()> {
    try_all(clusters(cx, job).into_iter().map(|(copy, recorded)| unpause_one(cx, copy, recorded))).await?;
    Ok(())
}

async fn unpause_one(cx: &Context<'_>, cluster: &Object, recorded: &ClusterRecord) -> Result<()> {
    let (api, mut copy) = (cx.target()?.site.api, cluster.clone());
    if recorded.was_deleted {
        let finding = interference::deleted_after_commit(&copy.key);
        cx.session.verified(&copy.key, Check::SourceChanged, vec![finding]);
        // Without this mark the pause is no longer ours to lift.
        let disown = |now: &Object| marks::paused_by_us(now).then(|| marks::annotate(marks::PAUSED_FROM, ()));
        copy = api.edit(&copy, disown).await?.unwrap_or(copy);
    }
    let now = unmark::one(api, &copy, &recorded.pause_managers).await?;
    ensure!(
        now.is_some_and(|now| !(marks::paused_by_us(&copy) && capi::is_paused(&now))),
        "{} could not be unpaused on the target: someone has deleted it, or a webhook keeps it paused",
        copy.key
    );
    Ok(())
}

/// Tells the report and the take-over that the unit has been handed over.
pub fn note_moved(cx: &Context, job: &Job) -> Result<()> {
    let runs = job.record.clusters.values().any(|recorded| !recorded.was_deleted);
    if runs && was_paused(cx, job) && cx.header.purpose == Purpose::Move {
        cx.session.recorder.unpaused(&job.record);
    }
    cx.target()?.verifier.begin(&expected(job));
    Ok(())
}

//! The steps in which a restore differs from a move: its originals are in a backup, and do not change while it runs.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::FutureExt;
use tokio::time::{sleep_until, timeout};

use super::copy::{MOST_PASSES, inventory, note_copies, remove_copies};
use super::pause;
use crate::check::{Check, Finding, wholeness};
use crate::discover::twins;
use crate::execute::context::Context;
use crate::execute::job::{Job, Look};
use crate::execute::nodes::{Comparer, Stakes};
use crate::execute::{evidence, probes, reading, renewal};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::some_of;
use crate::model::managers::{Managers, PAUSE_FIELD};
use crate::model::{Key, authorities};
use crate::protocol::{Fitness, Inventory, Progress, Purpose};

/// A control plane whose controller has yet to see the CA in its cache would make a new one.
const CACHES_FILL: Duration = Duration::from_secs(1);
/// How long a unit waits for the others of its batch, one of which a webhook may hold up for minutes.
const BATCH_FILLS: Duration = Duration::from_secs(15);

pub async fn begin(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let earlier = cx.deciding_journal()?.unit(job.name()).unwrap_or_default();
    job.record = pause::record(&job.unit, None);
    job.record.content = cx.header.standby.as_ref().map(|_| renewal::digest(&job.unit));
    for cluster in job.unit.clusters() {
        let recorded = job.record.clusters.entry(cluster.key.name.clone()).or_default();
        recorded.pause_managers = Managers::of(cluster).on(PAUSE_FIELD);
        recorded.copy_generation = earlier.clusters.get(&cluster.key.name).and_then(|it| it.copy_generation);
    }
    // A standby's earlier members stay on record until their copies are seen to have gone.
    let now = inventory(job);
    let members = earlier.inventory.iter().chain([&now]).flat_map(Inventory::members).cloned().collect();
    job.record.inventory = Some(Inventory::new(members, now.shared().clone()));
    job.progress = Progress::Begun;
    job.copy_passes = 0;
    job.copying = Some(cx.copying.subscribe());
    let record = job.record.clone();
    // A create finds out for itself what a cache has hidden.
    let look = cx.session.until_stopped(reading::read(cx, job, Look::Known));
    let (recorded, looked) = tokio::join!(cx.deciding_journal()?.write_unit(&record), look);
    recorded.and(looked)
}

pub async fn copy(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let target = cx.target()?;
    job.progress = Progress::Begun;
    job.has_only_idle_copies = false;
    let stale = renewal::stale_copies(job);
    // One that is replaced may differ again at once, by what the target's webhooks do to it.
    if !stale.is_empty() && job.copy_passes == 0 {
        job.removal_passes += 1;
        ensure!(job.removal_passes < MOST_PASSES, "its outdated copies keep changing on the target");
        cx.session.until_stopped(remove_copies(cx, job, &stale)).await?;
        return cx.session.until_stopped(reading::read(cx, job, Look::Exact)).await;
    }
    let batch = job.batch();
    let copied = cx.session.until_stopped(target.copier.sync(&batch, &job.target)).await?;
    if copied.written.is_empty() && job.look != Look::Known {
        job.copying = None;
        note_copies(cx, job, &copied.copies);
        return target.site.journal.write_unit(&job.record).await;
    }
    job.copy_passes += 1;
    ensure!(job.copy_passes < MOST_PASSES, "{} kept changing on the target", some_of(&copied.written));
    let look = async {
        if cx.header.purpose == Purpose::Restore {
            let copies = job.unit.members.iter().filter_map(|member| copied.copies.get(&member.key));
            tokio::join!(probes::hand_over(cx, copies), sleep_until(copied.existing_since + CACHES_FILL)).0?;
        }
        // One listing for all costs the server far less than a reading for each.
        job.copying = None;
        let _ = timeout(BATCH_FILLS, cx.copying.closed()).await;
        reading::read(cx, job, Look::Confirming).await
    };
    cx.session.until_stopped(look).await
}

/// The last look before a restored unit runs. If it is fit, this notes in the record what the take-over is not to expect.
pub async fn fitness(cx: &Context<'_>, job: &mut Job) -> Result<Fitness> {
    let api = cx.target()?.site.api;
    let (limits, namespace) = (api.client.limits(), api.real_namespace(cx.namespace));
    let comparer = Comparer {
        session: cx.session,
        limits,
        namespace,
        stakes: Stakes::Unpausing,
        allocations: cx.allocations,
    };
    let (mut record, objects) = (job.record.clone(), Vec::from_iter(job.target.iter()));
    let mut may_all_run = true;
    for (name, recorded) in &mut record.clusters {
        let cluster = job.target.get(&Key::new(CLUSTER, cx.namespace, name));
        // One that runs already is past saving, and past harm from this run.
        let Some(cluster) =
            cluster.filter(|cluster| cx.move_id.has_made(cluster) && capi::is_paused(cluster))
        else {
            continue;
        };
        let baseline = &mut recorded.baseline;
        let compared = async { Ok(comparer.read(cluster, &objects, baseline).await) };
        let comparison = cx.session.until_stopped(compared).await?;
        let may_run = comparer.report(&comparison, baseline);
        let now = authorities::of(&cluster.key, objects.iter().copied());
        let mut dangers =
            Vec::from_iter(wholeness::replaced_authorities(&cluster.key, &baseline.authorities, &now));
        dangers.extend(other_managers(cx, &cluster.key, &recorded.uid).await?);
        let dangers = dangers.into_iter().map(|found| found.unless_skipped(&cx.session.settings.skipped));
        let doubts =
            cx.doubts.iter().filter(|(about, _)| about == &cluster.key).map(|(_, doubt)| doubt.clone());
        may_all_run &= may_run;
        for doubt in doubts.chain(dangers) {
            may_all_run &= !doubt.blocks();
            cx.session.recorder.finding(doubt);
        }
        baseline.accept_edits(cluster, &objects);
        baseline.excused.extend(comparison.machines_without_node.into_iter().map(|machine| machine.name));
    }
    let removed = evidence::removed_by_operator(cx, job);
    record.inventory =
        record.inventory.map(|all| Inventory::new(all.members() - &removed, all.shared().clone()));
    if !may_all_run || !claim(cx, job).await? {
        return Ok(Fitness::Unfit);
    }
    job.record = record;
    Ok(Fitness::Fit)
}

/// The old management cluster may have come back, or been unpaused, since the restore began.
async fn other_managers(cx: &Context<'_>, cluster: &Key, uid: &str) -> Result<Vec<Finding>> {
    if cx.session.skips_for(Check::TwoManagers, cluster) {
        return Ok(Vec::new());
    }
    let look = async {
        let mut findings = Vec::new();
        if let Some(old_source) = &cx.old_source {
            findings.extend(twins::original_on_old_source(old_source, cluster).await);
        }
        if let Some(claimant) = cx.claimant {
            findings.extend(claimant.live_follower(cluster, uid).await);
        }
        Ok(findings)
    };
    cx.session.until_stopped(look).await
}

/// Returns whether the unit may run. It comes before the commit, since an `abort` finishes a committed unit, and has no
/// repository.
async fn claim(cx: &Context<'_>, job: &Job) -> Result<bool> {
    let (session, mut may_run) = (cx.session, true);
    let Some(claimant) = cx.claimant else { return Ok(true) };
    for (name, recorded) in &job.record.clusters {
        let key = cx.key_of(name);
        let overrules = session.skips_for(Check::TwoManagers, &key);
        let claim = claimant.claim(&key, (&recorded.uid, &recorded.copy_uid), overrules);
        if let Some(finding) = session.until_stopped(claim.map(Ok)).await? {
            let finding = finding.unless_skipped(&session.settings.skipped);
            may_run &= !finding.blocks();
            session.recorder.finding(finding);
        }
    }
    Ok(may_run)
}

//! The steps from the commit on: the unit is deleted from the source, and handed over on the target.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::sleep;

use super::copy;
use super::pause::{self, SETTLE};
use crate::check::pause::blocks_move;
use crate::check::{Check, interference, providers};
use crate::execute::context::{Context, Site};
use crate::execute::job::{Job, Look};
use crate::execute::remove::{self, Removal};
use crate::execute::{evidence, reading, unmark};
use crate::model::capi::{self, CLUSTER, HEALTH_CHECK};
use crate::model::marks::{self, Group};
use crate::model::{Key, Object};
use crate::protocol::{ClusterRecord, Header, Progress, Purpose, Stage, State, UnitRecord};

const GUARD_INTERVAL: Duration = Duration::from_millis(500);

pub async fn commit(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let committed = UnitRecord { state: State::Committed, ..job.record.clone() };
    cx.deciding_journal()?.write_unit(&committed).await?;
    job.record = committed;
    Ok(())
}

/// Whoever deleted a Cluster may have meant it, so its copy must not run unasked, even if this run is killed.
pub async fn note_deletions(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let mut is_news = false;
    for name in evidence::deleted_by_others(cx, job) {
        if let Some(recorded) = job.record.clusters.get_mut(&name) {
            is_news |= !std::mem::replace(&mut recorded.was_deleted, true);
        }
    }
    // A commit that no record tells of is written by the mirror.
    if is_news && cx.seen_target().is_some() && cx.source()?.journal.stage(job.name()).is_committed() {
        copy::record_on_both(cx, &job.record).await?;
    }
    Ok(())
}

pub async fn pause_again(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    put_pause_back(cx, job.unit.clusters()).await?;
    job.paused_at = Instant::now();
    reading::read(cx, job, Look::Exact).await
}

async fn put_pause_back(cx: &Context<'_>, clusters: impl Iterator<Item = &Object>) -> Result<()> {
    // Without our mark, an undo would take the pause for its user's.
    let pause = |now: &Object| match marks::paused_by_us(now) {
        true => (!capi::is_paused(now)).then(|| json!({ "spec": { "paused": true } })),
        false => marks::pause(now),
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

pub async fn mark(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (source, group) = (cx.source()?, Group::Unit(&job.record.name));
    let marked = remove::mark(source, group, &job.unit.members).await?;
    let is_complete = marked.len() == job.unit.members.len() && remove::are_marked(group, &marked);
    let is_announced = source.journal.stage(job.name()) == Stage::Deleting
        && cx.target()?.site.journal.stage(job.name()).is_committed();
    if !is_complete || is_announced {
        return reading::read(cx, job, Look::Exact).await;
    }
    // The next step can only be the mirror, which ends with the look.
    (job.unit.members, job.look, job.progress) = (marked, Look::AfterMarking, Progress::Begun);
    Ok(())
}

pub async fn mirror(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (source, target) = (cx.source()?, &cx.target()?.site);
    job.record.deleting = true;
    let (record, stage) = (job.record.clone(), source.journal.stage(job.name()));
    if stage == Stage::Unrecorded {
        pause_exclusive_originals(cx, source).await?;
    }
    for site in cx.sites().filter(|site| site.journal.header().is_none()) {
        site.journal.write_header(&Header { had_commit: true, ..cx.header.clone() }).await?;
    }
    if !stage.is_committed() {
        target.journal.write_unit(&record).await?;
    }
    let (mirrored, recorded) =
        tokio::join!(target.journal.write_unit(&record), source.journal.write_unit(&record));
    mirrored.and(recorded)?;
    // Not beside the writes: they can take as long as an outage, and the first delete goes by this look.
    match job.look {
        _ if job.unit.members.is_empty() && job.copies.is_empty() => Ok(()),
        Look::AfterMarking => reading::read(cx, job, Look::AfterMarking).await,
        _ => reading::read(cx, job, Look::Exact).await,
    }
}

/// A commit that only the objects tell of may come after an undo has let an exclusive object run.
async fn pause_exclusive_originals(cx: &Context<'_>, source: &Site<'_>) -> Result<()> {
    let exclusive =
        cx.plan.leaving_shared().filter(|shared| shared.may_run_only_once() && !cx.header.phase.has_moved());
    try_join_all(exclusive.map(|shared| source.api.edit(shared, marks::pause_or_guard))).await?;
    Ok(())
}

pub async fn delete_members(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (clusters, others): (Vec<_>, Vec<_>) =
        job.unit.members.iter().cloned().partition(|member| member.is(CLUSTER));
    let removal = tokio::select! {
        removal = remove::remove(cx.source()?, Group::Unit(job.name()), &others, &job.source) => removal?,
        Err(error) = guard_pause(cx, &clusters) => return Err(error),
    };
    let is_first = matches!((removal, job.look), (Removal::Complete, Look::AfterMarking));
    reading::read(cx, job, if is_first { Look::AfterDeleting } else { Look::Exact }).await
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

pub async fn delete_clusters(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let source = cx.source()?;
    if let Removal::Complete =
        remove::remove(source, Group::Unit(job.name()), &job.unit.members, &job.source).await?
    {
        // Git may have made a Cluster again at once, and then its copy must not be unpaused.
        let names = job.unit.clusters().map(|cluster| source.api.get(&cluster.kind, &cluster.key));
        if try_join_all(names).await?.iter().all(Option::is_none) {
            job.unit.members.clear();
            return Ok(());
        }
    }
    reading::read(cx, job, Look::Exact).await
}

/// The Clusters go last, each losing its marks in the write that unpauses it, since a class patch can read annotations.
pub async fn resume(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (target, mut record) = (cx.target()?, job.record.clone());
    for recorded in record.clusters.values_mut() {
        recorded.baseline.paused |= recorded.was_deleted;
    }
    let record = &record;
    let (api, is_marked) = (target.site.api, |copy: &Object| cx.move_id.unit_of(copy) == Some(&record.name));
    let clusters = record.clusters.iter().filter_map(|(name, recorded)| {
        let copy = job.target.get(&Key::new(CLUSTER, cx.namespace, name))?;
        (is_marked(copy) || copy.uid() == recorded.copy_uid).then_some((copy, recorded))
    });
    let clusters: Vec<_> = clusters.collect();
    let was_paused =
        !clusters.is_empty() && clusters.iter().all(|(copy, _)| is_marked(copy) && capi::is_paused(copy));

    for (cluster, recorded) in clusters.iter().filter(|_| cx.header.purpose != Purpose::Drill) {
        let changed = |copy| providers::changed_uid(copy, &cluster.key, (&recorded.uid, cluster.uid()));
        job.copies.iter().filter_map(changed).for_each(|finding| cx.session.recorder.finding(finding));
    }
    target.verifier.expect(record);
    let is_due =
        |copy: &&Object| !copy.is(CLUSTER) && (is_marked(copy) || marks::deleted_with(copy).is_some());
    unmark::all(api, job.copies.iter().filter(is_due)).await?;
    // A target that cannot reach the workload cluster sees no Nodes, and would replace them all.
    let is_exposed = |check: &&Object| {
        let recorded = capi::cluster_name(check).and_then(|name| record.clusters.get(name));
        was_paused
            && target.verifier.holds_health_checks()
            && recorded.is_some_and(|recorded| !recorded.baseline.paused)
    };
    let exposed: Vec<_> = job.target.of(HEALTH_CHECK).filter(is_exposed).collect();
    cx.session.recorder.rows(&record.name, |row| {
        row.health_checks_paused |= exposed.iter().any(|check| capi::cluster_name(check) == Some(&row.name));
    });
    try_join_all(exposed.into_iter().map(|check| api.edit(check, marks::pause_object))).await?;
    try_join_all(clusters.into_iter().map(|(copy, recorded)| hand_over(cx, copy, recorded))).await?;
    if was_paused
        && cx.header.purpose == Purpose::Move
        && record.clusters.values().any(|own| !own.was_deleted)
    {
        cx.session.recorder.unpaused(record);
    }
    target.verifier.begin(record);
    Ok(())
}

async fn hand_over(cx: &Context<'_>, cluster: &Object, recorded: &ClusterRecord) -> Result<()> {
    let (api, mut copy) = (cx.target()?.site.api, cluster.clone());
    if recorded.was_deleted {
        cx.session.verified(
            &copy.key,
            Check::SourceChanged,
            vec![interference::deleted_after_commit(&copy.key)],
        );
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

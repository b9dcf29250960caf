//! The steps that take a unit back.

use anyhow::Result;
use futures::future::try_join_all;

use super::pause;
use crate::check::{Check, Finding, readiness};
use crate::execute::context::Context;
use crate::execute::evidence::goes_last;
use crate::execute::job::{Job, Look};
use crate::execute::{reading, remove, unmark};
use crate::model::Object;
use crate::model::capi::CLUSTER;
use crate::model::marks::{self, Group};
use crate::protocol::{Header, Progress, State, UnitFacts, UnitRecord, unit};

/// Why the decision table takes back a unit that was to move.
pub fn reason(cx: &Context, job: &Job, facts: &UnitFacts) -> Finding {
    if unit::is_committed(facts) {
        let message =
            format!("the target has lost its copy of Cluster {}, so the source takes it back", job.name());
        return Check::SourceChanged.error(message, "find out who deleted it, and then run the move again");
    }
    job.unit.clusters().find_map(readiness::deleting).unwrap_or_else(|| pause::deleted(cx, job.name()))
}

/// Wins the record from any commit, or fails.
pub async fn begin(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    remember_commit(cx, job).await?;
    // It would let the target resume the unit alone.
    if let Some(target) = cx.seen_target().filter(|_| cx.seen_source().is_some() && job.sees_target)
        && target.site.journal.stage(job.name()).is_committed()
    {
        target.site.journal.erase_unit(job.name()).await?;
    }
    let undoing = UnitRecord { state: State::Undoing, deleting: false, ..job.record.clone() };
    cx.deciding_journal()?.write_unit(&undoing).await?;
    job.record = undoing;
    Ok(())
}

/// A target that finished alone may have let an exclusive object run, so the source must not forget.
async fn remember_commit(cx: &Context<'_>, job: &Job) -> Result<()> {
    let journal =
        cx.seen_source().map(|site| site.journal).filter(|journal| journal.stage(job.name()).is_committed());
    match journal.and_then(|journal| Some((journal, journal.header()?))) {
        Some((journal, header)) => journal.write_header(&Header { had_commit: true, ..header }).await,
        None => Ok(()),
    }
}

/// The other marks go after the pause, which wakes the Machines that would sleep through it.
pub async fn unpause(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let source = cx.source()?;
    let (api, was_lost) = (source.api, source.survey.is_lost());
    let fresh = async { Ok(try_join_all(job.unit.clusters().map(|cluster| api.refresh(cluster))).await?) };
    let (fresh, ()) = tokio::try_join!(fresh, source.notice_lost_namespace())?;
    let has_begun_to_go = |(seen, now): (&Object, &Option<Object>)| {
        !seen.is_terminating() && now.as_ref().is_some_and(Object::is_terminating)
    };
    if job.unit.clusters().zip(&fresh).any(has_begun_to_go) || source.survey.is_lost() != was_lost {
        return reading::read_source(cx, job, Look::Whole).await;
    }
    // A controller that runs must find the finalizers on.
    let others = job.unit.members.iter().filter(|member| !member.is(CLUSTER));
    let others = try_join_all(others.map(|member| api.edit(member, marks::cancel_deletion))).await?;
    let clusters = fresh.iter().flatten().filter_map(|cluster| {
        let recorded =
            job.record.clusters.get(&cluster.key.name).filter(|recorded| recorded.uid == cluster.uid())?;
        Some(unmark::one(api, cluster, &recorded.pause_managers))
    });
    if try_join_all(clusters)
        .await?
        .iter()
        .flatten()
        .any(|now| marks::paused_by_us(now) && now.is_terminating())
    {
        return reading::read_source(cx, job, Look::Whole).await;
    }
    cx.session.recorder.unpaused(&job.record);
    unmark::all(api, others.iter().flatten()).await?;
    (job.progress, job.sees_target) = (Progress::Unpaused, true);
    if cx.seen_target().is_some() { reading::read_target(cx, job).await } else { Ok(()) }
}

/// The Clusters are marked first and deleted last, so that no copy is ever without its pause.
pub async fn remove_copies(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let (site, group) = (&cx.target()?.site, Group::Unit(job.name()));
    let (last, first): (Vec<_>, Vec<_>) = job.copies.iter().cloned().partition(goes_last);
    if first.is_empty() {
        remove::remove(site, group, &last, &job.target).await?;
    } else if remove::are_marked(group, &remove::mark(site, group, &last).await?) {
        remove::remove(site, group, &first, &job.target).await?;
    }
    reading::read_target(cx, job).await
}

pub async fn erase(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    remember_commit(cx, job).await?;
    for site in cx.seen_target().map(|target| &target.site).into_iter().chain(cx.seen_source()) {
        site.journal.erase_unit(job.name()).await?;
    }
    cx.seen_target().inspect(|target| target.copier.writer.forget(job.name()));
    Ok(())
}

//! The writes that take a unit back: the originals run again, and the copies go.

use anyhow::Result;

use super::{Reply, pause};
use crate::check::{Check, Finding, readiness};
use crate::execute::context::Context;
use crate::execute::evidence::goes_last;
use crate::execute::job::Job;
use crate::execute::{remove, unmark};
use crate::model::Object;
use crate::model::capi::CLUSTER;
use crate::model::marks::{self, Group};
use crate::protocol::{UnitFacts, unit};
use crate::sync::try_all;

/// Why the decision table takes back a unit that was to move.
pub fn reason(cx: &Context, job: &Job, facts: &UnitFacts) -> Finding {
    if unit::is_committed(facts) {
        let message =
            format!("the target has lost its copy of Cluster {}, so the source takes it back", job.name());
        return Check::SourceChanged.error(message, "find out who deleted it, and then run the move again");
    }
    job.unit.clusters().find_map(readiness::deleting).unwrap_or_else(|| pause::deleted(cx, job.name()))
}

/// It first reads the Clusters again: one that has begun to terminate must not be unpaused on this decision.
pub async fn cancel_deletion(cx: &Context<'_>, job: &mut Job) -> Result<Reply> {
    let source = cx.source()?;
    let (api, was_lost) = (source.api, source.survey.is_lost());
    let fresh = async { Ok(try_all(job.unit.clusters().map(|cluster| api.refresh(cluster))).await?) };
    let (fresh, ()) = tokio::try_join!(fresh, source.notice_lost_namespace())?;
    let has_begun_to_go = |(seen, now): (&Object, &Option<Object>)| {
        !seen.is_terminating() && now.as_ref().is_some_and(Object::is_terminating)
    };
    if job.unit.clusters().zip(&fresh).any(has_begun_to_go) || source.survey.is_lost() != was_lost {
        return Ok(Reply::Overtaken);
    }
    let others = job.unit.members.iter().filter(|member| !member.is(CLUSTER));
    let others = try_all(others.map(|member| api.edit(member, marks::cancel_deletion))).await?;
    job.unit.members = fresh.into_iter().chain(others).flatten().collect();
    Ok(Reply::Landed)
}

pub async fn unpause(cx: &Context<'_>, job: &Job) -> Result<Reply> {
    let (api, mut unpauses) = (cx.source()?.api, Vec::new());
    for cluster in job.unit.clusters() {
        if let Some(recorded) = job.record.clusters.get(&cluster.key.name)
            && recorded.uid == cluster.uid()
        {
            unpauses.push(unmark::one(api, cluster, &recorded.pause_managers));
        }
    }
    let clusters = try_all(unpauses).await?;
    if clusters.iter().flatten().any(|now| marks::paused_by_us(now) && now.is_terminating()) {
        return Ok(Reply::Overtaken);
    }
    cx.session.recorder.unpaused(&job.record);
    Ok(Reply::Landed)
}

pub async fn unmark_members(cx: &Context<'_>, job: &Job) -> Result<()> {
    let members = job.unit.members.iter().filter(|member| !member.is(CLUSTER));
    unmark::all(cx.source()?.api, members).await.map(drop)
}

pub async fn mark_clusters(cx: &Context<'_>, job: &Job) -> Result<Reply> {
    let (site, group) = (&cx.target()?.site, Group::Unit(job.name()));
    let clusters: Vec<_> = job.copies.iter().filter(|copy| goes_last(copy)).cloned().collect();
    let marked = remove::mark(site, group, &clusters).await?;
    Ok(if remove::are_marked(group, &marked) { Reply::Landed } else { Reply::Overtaken })
}

pub async fn delete_members(cx: &Context<'_>, job: &Job) -> Result<Reply> {
    let members: Vec<_> = job.copies.iter().filter(|copy| !goes_last(copy)).cloned().collect();
    remove::remove(&cx.target()?.site, Group::Unit(job.name()), &members, &job.target).await
}

pub async fn delete_clusters(cx: &Context<'_>, job: &Job) -> Result<Reply> {
    remove::remove(&cx.target()?.site, Group::Unit(job.name()), &job.copies, &job.target).await
}

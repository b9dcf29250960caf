//! A unit's writes to the journals. The job's record takes a stage once the side that decides has stored it.

use anyhow::Result;

use crate::execute::context::Context;
use crate::execute::evidence;
use crate::execute::job::Job;
use crate::model::Side;
use crate::protocol::{Header, Stage, State, UnitRecord};

pub async fn write(cx: &Context<'_>, job: &mut Job, side: Side, stage: Stage) -> Result<()> {
    let record = job.record.at(stage);
    cx.site(side)?.journal.write_unit(&record).await?;
    job.record = record;
    Ok(())
}

pub async fn write_on_both(cx: &Context<'_>, job: &mut Job, stage: Stage) -> Result<()> {
    job.record = job.record.at(stage);
    let (source, target) = (cx.source()?.journal, cx.target()?.site.journal);
    // Not `try_join`: a write that is dropped may still land, and its journal would not know.
    let (mirrored, recorded) = tokio::join!(target.write_unit(&job.record), source.write_unit(&job.record));
    mirrored.and(recorded)
}

/// Stores what the record has come to hold, at the stages that the two sides have. The mirror says "committed" only
/// once the originals are marked.
pub async fn update(cx: &Context<'_>, record: &UnitRecord) -> Result<()> {
    cx.source()?.journal.write_unit(record).await?;
    let mirrors = cx.target()?.site.journal;
    let state = if mirrors.stage(&record.name).is_committed() { record.state } else { State::Started };
    mirrors.write_unit(&UnitRecord { state, ..record.clone() }).await
}

/// A side that is not seen keeps its record.
pub async fn erase(cx: &Context<'_>, job: &Job, side: Side) -> Result<()> {
    match cx.site(side) {
        Ok(site) => site.journal.erase_unit(job.name()).await,
        Err(_) => Ok(()),
    }
}

/// A target that finished alone may have let an exclusive object run, so the source must not forget.
pub async fn note_commit(cx: &Context<'_>) -> Result<()> {
    let journal = cx.source()?.journal;
    match journal.header() {
        Some(header) => journal.write_header(&Header { had_commit: true, ..header }).await,
        None => Ok(()),
    }
}

pub async fn replace_lost_headers(cx: &Context<'_>) -> Result<()> {
    for journal in cx.journals().filter(|journal| journal.header().is_none()) {
        journal.write_header(&Header { had_commit: true, ..cx.header.clone() }).await?;
    }
    Ok(())
}

/// Whoever deleted a committed Cluster may have meant it, so its copy must not run unasked, even if this run is killed.
pub async fn note_deletions(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let mut is_news = false;
    for name in evidence::deleted_by_others(cx, job) {
        if let Some(recorded) = job.record.clusters.get_mut(&name) {
            is_news |= !std::mem::replace(&mut recorded.was_deleted, true);
        }
    }
    // A commit that no record tells of is written by the mirror.
    if is_news && cx.seen_target().is_some() && cx.source()?.journal.stage(job.name()).is_committed() {
        update(cx, &job.record).await?;
    }
    Ok(())
}

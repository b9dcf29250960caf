//! Sends each write that a [step](crate::protocol::steps) names. Nothing here decides which comes next.

mod backup;
pub mod copy;
mod hand_over;
pub mod pause;
pub mod records;
pub mod release;
pub mod restore;
pub mod undo;

use anyhow::Result;
pub use hand_over::note_moved;

use super::context::Context;
use super::job::Job;
use crate::model::Side;
use crate::protocol::steps::Write;
use crate::protocol::{Purpose, Stage, State};

#[derive(Clone, Copy, PartialEq)]
pub enum Reply {
    Landed,
    /// An object is no longer as it was read, so the write has stopped short of it.
    Overtaken,
}

/// It notes in `job` what the replies have told.
pub async fn send(cx: &Context<'_>, job: &mut Job, write: Write) -> Result<Reply> {
    let purpose = cx.header.purpose;
    match write {
        Write::Record(_, Stage::Started) if purpose.restores() => restore::begin(cx, job).await?,
        Write::Record(_, Stage::Started) => pause::begin(cx, job).await?,
        Write::Record(side, stage) => records::write(cx, job, side, stage).await?,
        Write::RecordOnBoth(stage) => records::write_on_both(cx, job, stage).await?,
        Write::EraseRecord(side) => records::erase(cx, job, side).await?,
        Write::NoteCommit => records::note_commit(cx).await?,
        Write::ReplaceLostHeaders => records::replace_lost_headers(cx).await?,
        Write::Save => {
            if let Some(saver) = &cx.saver {
                saver.save_unit(job).await?;
            }
        }
        Write::Pause => return pause::pause(cx, job).await,
        Write::PauseAgain => release::pause_again(cx, job).await?,
        Write::PauseExclusive => release::pause_exclusive_originals(cx).await?,
        Write::Copy => match purpose {
            Purpose::Restore | Purpose::Drill => restore::copy(cx, job).await?,
            Purpose::Backup => backup::read(cx, job).await?,
            Purpose::Move if job.record.state == State::Committed => copy::after_commit(cx, job).await?,
            Purpose::Move => copy::before_commit(cx, job).await?,
        },
        Write::Mark(Side::Source) => return release::mark(cx, job).await,
        Write::Mark(_) => return undo::mark_clusters(cx, job).await,
        Write::CancelDeletion => return undo::cancel_deletion(cx, job).await,
        Write::DeleteMembers(Side::Source) => return release::delete_members(cx, job).await,
        Write::DeleteMembers(_) => return undo::delete_members(cx, job).await,
        Write::DeleteClusters(Side::Source) => return release::delete_clusters(cx, job).await,
        Write::DeleteClusters(_) => return undo::delete_clusters(cx, job).await,
        Write::UnmarkMembers(Side::Source) => undo::unmark_members(cx, job).await?,
        Write::UnmarkMembers(_) => hand_over::unmark_members(cx, job).await?,
        Write::HoldHealthChecks => hand_over::hold_health_checks(cx, job).await?,
        Write::Unpause(Side::Source) => return undo::unpause(cx, job).await,
        Write::Unpause(_) => hand_over::unpause(cx, job).await?,
    }
    Ok(Reply::Landed)
}

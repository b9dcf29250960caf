//! Takes back a unit that is not committed.

use anyhow::Result;
use tokio::time::timeout;

use super::departure::Job;
use super::lifting::lift;
use super::{Mover, Site};
use crate::journal::{State, UnitRecord};
use crate::plan::Plan;
use crate::report::{Recorder, Step};

impl Site<'_> {
    /// Wins the record from any commit, or fails.
    pub async fn begin_undo(&self, record: &UnitRecord) -> Result<()> {
        self.journal.write_unit(&UnitRecord { state: State::Undoing, ..record.clone() }).await
    }

    /// Lets the unit run on the source again. The other marks go after the pause, which wakes
    /// the Machines that would sleep through it.
    pub async fn restore_unit(&self, record: &UnitRecord, recorder: &Recorder) -> Result<()> {
        self.unpause(record).await?;
        recorder.unpaused(record);
        let view = self.viewer.view(&self.everything).await?;
        lift(&self.api, &Plan::new(&view, &self.namespace, &[], &self.pins).unit(&record.name).members).await
    }
}

impl Mover<'_> {
    pub(super) async fn undo(&self, job: &mut Job) {
        if self.session.stop.is_cancelled() {
            // A committed unit that is stuck must not keep the others paused.
            drop(timeout(self.session.settings.grace_period / 2, self.finishing.write()).await);
        }
        tokio::join!(self.source.api.drain(), self.target.api.drain());
        let undone = async {
            self.source.begin_undo(&job.record).await?;
            self.step(job.name(), Step::Undo);
            // The copies stay paused throughout, so the source need not wait for the target.
            let (restored, cleared) = tokio::join!(
                self.source.restore_unit(&job.record, &self.session.recorder),
                self.target.remove_copies(job.name())
            );
            restored.and(cleared)?;
            self.source.journal.erase_unit(job.name()).await
        };
        match undone.await {
            Ok(()) => self.step(job.name(), Step::Undone),
            Err(error) => self.give_up_on(job.name(), &error.context("it could not be undone")),
        }
        self.target.copier.forget(job.name());
    }
}

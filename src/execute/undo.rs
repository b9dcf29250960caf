//! Takes back a unit that is not committed.

use anyhow::{Result, bail};
use tokio::time::timeout;

use super::unit::Job;
use super::{Mover, ROUNDS, Site};
use crate::journal::{State, UnitRecord};
use crate::model::capi::CLUSTER;
use crate::model::rules::Trait;
use crate::plan::{Pins, Plan, copies};
use crate::report::{Recorder, Step};

impl Site<'_> {
    /// Wins the record from any commit, or fails.
    pub async fn begin_undo(&self, record: &UnitRecord) -> Result<()> {
        self.journal.write_unit(&UnitRecord { state: State::Undoing, ..record.clone() }).await
    }

    /// Lets the unit run on the source again. The other marks go after the pause, which wakes
    /// the Machines that would sleep through it.
    pub async fn restore_unit(&self, record: &UnitRecord, pins: &Pins, recorder: &Recorder) -> Result<()> {
        self.unpause(record).await?;
        recorder.unpaused(record);
        let view = self.viewer.view(&self.everything).await?;
        self.lift(&Plan::new(&view, &self.namespace, &[], pins).unit(&record.name).members).await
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
                self.source.restore_unit(&job.record, &self.pins, &self.session.recorder),
                self.remove_copies(job.name())
            );
            restored.and(cleared)?;
            self.source.journal.erase_unit(job.name()).await
        };
        match undone.await {
            Ok(()) => self.step(job.name(), Step::Undone),
            Err(error) => self.give_up_on(job.name(), &error.context("it could not be undone")),
        }
        self.copier.forget(job.name());
    }

    async fn remove_copies(&self, unit: &str) -> Result<()> {
        for _ in 0..ROUNDS {
            let view = self.target.viewer.view(&self.target.everything).await?;
            let ours = copies::of_unit(&view, &self.copier.brand, unit, |object| self.header.spares(object));
            let (last, first): (Vec<_>, Vec<_>) =
                ours.into_iter().partition(|o| o.is(CLUSTER) || o.has(Trait::MadeOnSight));
            if !first.is_empty() {
                self.target.doom(unit, &last).await?;
                self.target.remove(unit, &first, &view).await?;
            } else if self.target.remove(unit, &last, &view).await? {
                return Ok(());
            }
        }
        bail!("its copies keep changing on the target")
    }
}

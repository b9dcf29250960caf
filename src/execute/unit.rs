//! The steps of one unit: pause, copy, confirm, commit, release, resume.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tracing::warn;

use super::Mover;
use super::departure::Job;
use crate::api::is_refusal;
use crate::discover::{self, Focus};
use crate::journal::{State, UnitRecord};
use crate::model::{Kind, Snapshot};
use crate::plan::Unit;
use crate::report::Step;

/// How much a look at both sides may lean on the servers' caches. The Clusters never come from there.
#[derive(Clone, Copy)]
pub(super) enum Look {
    /// For the first copy: only the kinds that the unit is known to have.
    Known,
    /// Before the commit. What a cache hides is found by the look before the first delete.
    Cached,
    /// Straight after every member was marked on the source. A cache that shows those writes has
    /// all the earlier ones to their kinds too. Each copy is read from the store.
    AfterMarking,
    /// Straight after that round's deletes, which a cache shows only if it has all before them.
    AfterDeleting,
    Exact,
}

impl Mover<'_> {
    /// The views of the source and the target.
    pub(super) async fn look(&self, job: &mut Job, look: Look) -> Result<(Arc<Snapshot>, Arc<Snapshot>)> {
        let (source, mut target) = (self.source.focus(job), job.seen.clone());
        target.kinds.retain(|kind| self.target.everything.kinds.contains(kind));
        let written = Focus::on(&job.unit.members).kinds;
        let is_written = |kind: &Kind| written.contains(kind);
        let (source, target) = match look {
            Look::Known => (job.seen.clone().cached(), target.cached()),
            Look::Cached => (source.cached(), target.cached()),
            Look::AfterMarking => (source.cached_if(is_written), target.cached_except(job.objects())),
            Look::AfterDeleting => (source.cached_if(is_written), target.cached()),
            Look::Exact => (source, target),
        };
        tokio::try_join!(self.source.look(source, job), async { Ok(self.target.viewer.view(&target).await?) })
    }

    /// Returns whether the unit now runs on the target.
    pub(super) async fn move_unit(&self, unit: &Unit) -> bool {
        let earlier = self.source.journal.unit(&unit.name);
        let go = self.may_start().await;
        if !go && earlier.is_none() {
            return false;
        }
        let record = earlier.clone().unwrap_or_else(|| super::pause::record(unit, None));
        let mut job = self.source.job(unit.clone(), record);
        if earlier.is_some() {
            job.seen.kinds.clone_from(&self.target.everything.kinds);
        }
        if go {
            let Err(error) = self.reach_commit(&mut job).await else {
                return self.finish(&mut job, true).await;
            };
            self.session.recorder.failed(&unit.name, &error);
            if is_refusal(&error) && self.source.journal.unit(&unit.name).is_none() {
                self.step(&unit.name, Step::NotStarted);
                return false;
            }
        }
        self.undo(&mut job).await;
        false
    }

    /// Pausing a Cluster is no use while a server is down, so this waits out an outage.
    async fn may_start(&self) -> bool {
        for api in [&self.source.api, &self.target.api] {
            if !api.down_for().is_zero()
                && let Err(error) = self.session.until_stopped(discover::identity(api)).await
            {
                warn!("starting no more Clusters: {error:#}");
                return false;
            }
        }
        self.prepared.get() != Some(&false) && !self.session.stop.is_cancelled()
    }

    /// Writes to the journal are never cancelled: the next compare-and-swap needs their result.
    async fn reach_commit(&self, job: &mut Job) -> Result<()> {
        self.step(job.name(), Step::Pause);
        self.source.pause(job).await?;
        ensure!(*self.prepared.wait().await, "the target could not be prepared for it");
        self.session.until_stopped(self.copy_until_confirmed(job)).await?;
        if let Some(saver) = &self.saver {
            saver.save_unit(job).await?;
        }
        self.step(job.name(), Step::Commit);
        let committed = UnitRecord { state: State::Committed, ..job.record.clone() };
        if let Err(error) = self.source.journal.write_unit(&committed).await {
            // It may have landed unseen. Then the undo loses to it, and a repeat finds it there.
            if self.source.begin_undo(&job.record).await.is_ok()
                || self.source.journal.write_unit(&committed).await.is_err()
            {
                return Err(error);
            }
        }
        job.record = committed;
        self.target.copier.note_commit();
        Ok(())
    }

    /// Takes a committed unit the rest of the way. Returns whether it got there.
    pub(super) async fn finish(&self, job: &mut Job, just_confirmed: bool) -> bool {
        let _first_in_line = self.finishing.read().await;
        self.step(job.name(), Step::Release);
        let finished = async {
            let (view, was_running) = self.release(job, just_confirmed).await?;
            self.step(job.name(), Step::Resume);
            self.target.resume(&job.record, &view, was_running).await
        };
        let result = finished.await;
        self.target.copier.forget(job.name());
        result.inspect_err(|error| self.give_up_on(job.name(), error)).is_ok()
    }
}

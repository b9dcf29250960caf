//! The steps of one unit: pause, copy, confirm, commit, release, resume.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use tracing::warn;

use super::{Mover, Site};
use crate::api::is_refusal;
use crate::discover::{self, Focus};
use crate::journal::{State, UnitRecord};
use crate::model::{Object, Snapshot};
use crate::plan::{Unit, copies};
use crate::report::Step;

/// A unit in progress.
pub struct Job {
    pub record: UnitRecord,
    /// As last seen on the source.
    pub unit: Unit,
    pub shared: Vec<Object>,
    /// When the controllers were last given reason to think again.
    pub paused_at: Instant,
    pub blocked_since: Option<Instant>,
    source_focus: Focus,
    target_focus: Focus,
}

impl Job {
    pub fn name(&self) -> &str {
        &self.record.name
    }

    /// For when it is not known what an earlier run, or a failed step, has left where.
    pub fn look_at_everything(&mut self, source: &Site, target: &Site) {
        self.source_focus.add(&source.everything);
        self.target_focus.add(&target.everything);
    }
}

impl Mover<'_> {
    pub(super) fn job(&self, unit: Unit, record: UnitRecord) -> Job {
        let mut job = Job {
            record,
            unit,
            shared: self.plan.shared_objects().cloned().collect(),
            paused_at: Instant::now(),
            blocked_since: None,
            source_focus: Focus { whole: false, ..self.source.everything.clone() },
            target_focus: Focus::default(),
        };
        self.widen_focus(&mut job);
        job
    }

    fn widen_focus(&self, job: &mut Job) {
        let mut focus = Focus::on(job.unit.members.iter().chain(&job.shared));
        job.source_focus.add(&focus);
        focus.kinds.retain(|kind| self.target.everything.kinds.contains(kind));
        job.target_focus.add(&focus);
    }

    /// Reads the source again, and takes the unit as it stands there.
    pub(super) async fn look_at_source(&self, job: &mut Job) -> Result<Arc<Snapshot>> {
        let view = self.source.viewer.view(&job.source_focus).await?;
        let plan = self.plan_of(&view);
        job.unit = plan.unit(job.name());
        // With its Cluster out of view, another unit's object can pass for a shared one. So of
        // those that were not planned as shared, take only what this unit is seen to need.
        let classes = copies::classes_used_by(&view, job.unit.clusters());
        let owners: HashSet<_> =
            job.unit.members.iter().flat_map(Object::owners).map(|owner| owner.uid()).collect();
        let needed = |object: &&Object| {
            self.pins.shared.contains(&object.key)
                || classes.get(&object.key).is_some()
                || owners.contains(object.uid())
        };
        job.shared = plan.shared_objects().filter(needed).cloned().collect();
        self.widen_focus(job);
        Ok(view)
    }

    /// The views of the source and the target.
    pub(super) async fn look(&self, job: &mut Job) -> Result<(Arc<Snapshot>, Arc<Snapshot>)> {
        let focus = job.target_focus.clone();
        tokio::try_join!(self.look_at_source(job), async { Ok(self.target.viewer.view(&focus).await?) })
    }

    /// Returns whether the unit now runs on the target.
    pub(super) async fn move_unit(&self, unit: &Unit) -> bool {
        let earlier = self.source.journal.unit(&unit.name);
        let go = self.may_start().await;
        if !go && earlier.is_none() {
            return false;
        }
        let record = earlier.clone().unwrap_or_else(|| super::pause::record(unit, None));
        let mut job = self.job(unit.clone(), record);
        if earlier.is_some() {
            job.target_focus.kinds.clone_from(&self.target.everything.kinds);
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
        self.pause(job).await?;
        ensure!(*self.prepared.wait().await, "the target could not be prepared for it");
        self.session.until_stopped(self.copy_until_confirmed(job)).await?;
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
        self.copier.note_commit();
        Ok(())
    }

    /// Takes a committed unit the rest of the way. Returns whether it got there.
    pub(super) async fn finish(&self, job: &mut Job, just_confirmed: bool) -> bool {
        let _first_in_line = self.finishing.read().await;
        self.step(job.name(), Step::Release);
        let finished = async {
            let (view, was_running) = self.release(job, just_confirmed).await?;
            self.step(job.name(), Step::Resume);
            self.target.resume(&job.record, &self.copier.brand, &view).await?;
            if !was_running {
                self.session.recorder.unpaused(&job.record);
            }
            Ok(())
        };
        let result = finished.await;
        self.copier.forget(job.name());
        match &result {
            Ok(()) => self.step(job.name(), Step::Moved),
            Err(error) => self.give_up_on(job.name(), error),
        }
        result.is_ok()
    }
}

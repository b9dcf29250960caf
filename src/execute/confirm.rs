//! Copies a paused unit until a fresh look at both sides finds nothing left to write.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use tokio::time::sleep;
use tracing::{debug, info};

use super::Mover;
use super::copy::Batch;
use super::departure::Job;
use super::pause::SETTLE;
use super::unit::Look;
use crate::check::{Check, admission, interference, readiness};
use crate::discover::probes::refused_deletes;
use crate::model::content::some_of;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, capi, marks};
use crate::plan::copies;
use crate::report::Step;

pub const RECOPIES: usize = 4;

impl Mover<'_> {
    pub(super) async fn copy_until_confirmed(&self, job: &mut Job) -> Result<()> {
        let mut copies = 0;
        loop {
            self.source.await_controllers(job).await?;
            let settled = job.paused_at.elapsed() >= SETTLE;
            let generations: Vec<_> = job.unit.clusters().map(Object::generation).collect();
            let (_, target) = self.look(job, if copies == 0 { Look::Known } else { Look::Cached }).await?;
            self.ensure_still_movable(job)?;
            // The pause may have been lifted and set again between two looks.
            let edited = !job.unit.clusters().map(Object::generation).eq(generations);
            if edited {
                job.paused_at = Instant::now();
            } else if !self.source.awaited(job).is_empty() {
                continue;
            }

            if copies == 0 {
                self.step(job.name(), Step::Copy);
            }
            let written = match edited {
                true => job.unit.clusters().map(|cluster| cluster.key.clone()).collect(),
                false => self.copy_unit(job, &target).await?,
            };
            if written.is_empty() && settled && copies > 0 {
                self.target.note_confirmed(&mut job.record, &job.unit, &target);
                return Ok(());
            }
            if copies > RECOPIES {
                let message =
                    format!("{} kept changing while Cluster {} was paused", some_of(&written), job.name());
                bail!(Check::SourceChanged.error(message, "stop whatever writes to them, on either side"));
            }
            if copies == 0 {
                self.step(job.name(), Step::Confirm);
            } else if !written.is_empty() {
                info!("{}: copying again, for {}", job.name(), some_of(&written));
            }
            copies += 1;
            self.ensure_deletable(job.unit.members.iter()).await?;
            debug!("{}: copied {} objects", job.name(), written.len());
            sleep(SETTLE.saturating_sub(job.paused_at.elapsed())).await;
        }
    }

    fn ensure_still_movable(&self, job: &Job) -> Result<()> {
        self.source.ensure_paused(job)?;
        if let Some(finding) = job.objects().find_map(readiness::deleting) {
            bail!(finding);
        }
        let planned = self.plan.unit(job.name());
        for cluster in job.unit.clusters() {
            let planned = planned.clusters().find(|planned| planned.key == cluster.key);
            if planned.is_some_and(|planned| capi::class_of(planned) != capi::class_of(cluster)) {
                bail!(interference::changed(cluster, "was given another ClusterClass during the move"));
            }
        }
        Ok(())
    }

    /// Brings the target in line with the unit and its shared objects. Returns what it wrote.
    async fn copy_unit(&self, job: &Job, target: &Snapshot) -> Result<Vec<Key>> {
        let mut written = self.remove_stale_copies(job, target).await?;
        let batch =
            Batch { unit: job.name(), members: &job.unit.members, shared: &job.shared, ..Batch::default() };
        // Removing a copy may have changed those under it, so the next look goes first.
        if written.is_empty() {
            written = self.target.copier.sync(&batch, target).await?;
        }
        Ok(written)
    }

    /// Removes the copies of objects that the source no longer has.
    pub(super) async fn remove_stale_copies(&self, job: &Job, target: &Snapshot) -> Result<Vec<Key>> {
        let wanted: BTreeSet<_> = job.objects().map(|object| &object.key).collect();
        let mut stale = copies::of_unit(target, &self.target.copier.brand, job.name(), |object| {
            self.target.header.spares(object)
        });
        stale.retain(|copy| !wanted.contains(&copy.key) && !copy.has(Trait::MadeOnSight));
        self.target.remove(job.name(), &stale, target).await?;
        Ok(stale.into_iter().map(|copy| copy.key).collect())
    }

    /// Asks the source whether it would delete these objects. Some webhooks agree only once they
    /// see delete-for-move, so a refusal is tried again with that.
    pub(super) async fn ensure_deletable(&self, objects: impl Iterator<Item = &Object>) -> Result<()> {
        let api = &self.source.api;
        let guarded = |object: &&Object| {
            self.source.admission.may_refuse_delete(object)
                && !object.has(Trait::DeletableOnceUnused)
                && !self.session.skips(Check::SourceDelete)
        };
        let refused = refused_deletes(api, objects.filter(guarded).cloned().collect()).await?;
        let mark = |now: &Object| {
            now.annotation(capi::DELETE_FOR_MOVE)
                .is_none()
                .then(|| marks::annotate(capi::DELETE_FOR_MOVE, marks::OURS))
        };
        let marked = try_join_all(refused.iter().map(|(object, _)| api.edit(object, mark))).await?;
        let refused = refused_deletes(api, marked.into_iter().flatten().collect()).await?;
        let mut findings = refused.iter().map(|(object, reason)| admission::refused_delete(object, reason));
        let Some(first) = findings.next() else { return Ok(()) };
        findings.for_each(|finding| self.session.recorder.finding(finding));
        bail!(first)
    }
}

//! Deletes a committed unit from the source. Each round starts from a fresh look at both
//! sides, so what someone changes after the commit reaches the target before it is deleted.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::time::sleep;

use super::copy::Batch;
use super::departure::Job;
use super::pause::SETTLE;
use super::unit::Look;
use super::{Mover, ROUNDS};
use crate::check::pause::blocks_move;
use crate::check::{Check, Finding, interference};
use crate::journal::UnitRecord;
use crate::model::capi::{self, CLUSTER};
use crate::model::content::{conflicts, some_of};
use crate::model::managers::has_our_manager;
use crate::model::marks::{self, Brand};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot};

const GUARD_INTERVAL: Duration = Duration::from_millis(500);

enum Round {
    Done,
    OnlyClustersLeft,
    Again,
}

/// Whether a unit has been resumed on the target, which may have changed it since.
pub fn has_taken_over(record: &UnitRecord, brand: &Brand, target: &Snapshot) -> bool {
    target.of(CLUSTER).any(|copy| {
        brand.unit_of(copy).is_none()
            && record.clusters.values().any(|cluster| cluster.copy_uid == copy.uid())
    })
}

/// Unpausing part of a cluster makes its controllers replace the rest.
pub fn incomplete(record: &UnitRecord, copies: usize) -> Finding {
    Check::WholeCopy.error(
        format!(
            "the target has only {copies} of the {} objects that were confirmed for Cluster {}",
            record.objects, record.name
        ),
        "someone has deleted copies there; put them back from a backup before it is unpaused",
    )
}

impl Mover<'_> {
    /// Returns the last view of the target, and whether the unit was already running there.
    pub(super) async fn release(&self, job: &mut Job, just_confirmed: bool) -> Result<(Arc<Snapshot>, bool)> {
        let confirmed = if just_confirmed { job.unit.members.as_slice() } else { &[] };
        let (recorded, doomed) =
            tokio::join!(self.record_on_both(&job.record), self.source.doom(job.name(), confirmed));
        let doomed = recorded.and(doomed)?;
        let marked = just_confirmed && doomed.iter().flatten().all(|now| marks::doomed_with(now).is_some());
        job.record.deleting |= marked;
        let mut look =
            if marked && doomed.iter().all(Option::is_some) { Look::AfterMarking } else { Look::Exact };
        drop(doomed);
        for _ in 0..ROUNDS {
            let record = job.record.clone();
            let (noted, looked) = tokio::join!(self.source.journal.write_unit(&record), self.look(job, look));
            let (source, target) = noted.and(looked)?;
            let taken_over = has_taken_over(&job.record, &self.target.copier.brand, &target);
            match self.release_round(job, &source, &target, taken_over).await? {
                Round::Done => return Ok((target, taken_over)),
                Round::OnlyClustersLeft if matches!(look, Look::AfterMarking) => look = Look::AfterDeleting,
                _ => look = Look::Exact,
            }
        }
        bail!("it keeps changing on the source; stop whatever writes to it")
    }

    async fn record_on_both(&self, record: &UnitRecord) -> Result<()> {
        self.source.journal.write_unit(record).await?;
        self.target.journal.write_unit(record).await
    }

    async fn release_round(
        &self,
        job: &mut Job,
        source: &Snapshot,
        target: &Snapshot,
        taken_over: bool,
    ) -> Result<Round> {
        let (clusters, others): (Vec<_>, Vec<_>) =
            job.unit.members.iter().cloned().partition(|m| m.is(CLUSTER));
        let recorded =
            |cluster: &Object| job.record.clusters.get(&cluster.key.name).cloned().unwrap_or_default();
        if let Some(other) = clusters.iter().find(|cluster| recorded(cluster).uid != cluster.uid()) {
            let message = "was created again on the source after it had moved, so its copy stays paused";
            let remedy = "stop whatever creates it, pause and remove the new one, and run this again";
            bail!(Check::SourceChanged.error(message, remedy).about(&other.key));
        }
        let disturbed =
            clusters.iter().any(|c| !c.is_terminating() && recorded(c).generation != c.generation());

        if self.put_pause_back(&clusters).await? {
            job.paused_at = Instant::now();
            return Ok(Round::Again);
        }
        let unsettled = job.paused_at.elapsed() < SETTLE;
        if job.unit.members.iter().any(blocks_move)
            || (disturbed && (unsettled || !self.source.awaited(job).is_empty()))
        {
            job.shared.clear();
            self.source.await_controllers(job).await?;
            sleep(SETTLE.saturating_sub(job.paused_at.elapsed())).await;
            return Ok(Round::Again);
        }

        if taken_over {
            self.ensure_nothing_new(job, target)?;
        } else if self.carry_over_late_changes(job, target, disturbed).await? {
            return Ok(Round::Again);
        }

        let unmarked =
            |member: &Object| marks::doomed_with(member).is_none() && !member.has(Trait::MadeOnSight);
        if job.unit.members.iter().any(unmarked) {
            self.source.doom(job.name(), &job.unit.members).await?;
            return Ok(Round::Again);
        }
        job.record.deleting = true;
        self.source.journal.write_unit(&job.record).await?;
        // Some controllers take a missing Cluster for an unpaused one, so it outlives the rest.
        if others.iter().all(|other| other.has(Trait::MadeOnSight)) {
            let removed = self.source.remove(job.name(), &job.unit.members, source).await?;
            return Ok(if removed { Round::Done } else { Round::Again });
        }
        tokio::select! {
            removed = self.source.remove(job.name(), &others, source) => Ok(if removed? { Round::OnlyClustersLeft } else { Round::Again }),
            Err(error) = self.guard_pause(&clusters) => Err(error),
        }
    }

    /// Returns whether someone had lifted it.
    async fn put_pause_back(&self, clusters: &[Object]) -> Result<bool> {
        let pause =
            |now: &Object| (!capi::is_paused(now)).then(|| serde_json::json!({ "spec": { "paused": true } }));
        let mut lifted = false;
        for cluster in clusters.iter().filter(|cluster| !capi::is_paused(cluster)) {
            let message = "had its pause lifted on the source after the commit; it has been put back";
            self.session
                .recorder
                .finding(Check::SourceChanged.warning(message, "find out who did that").about(&cluster.key));
            self.source.api.edit(cluster, pause).await?;
            lifted = true;
        }
        Ok(lifted)
    }

    /// The topology controller of an unpaused Cluster would create what is being deleted.
    async fn guard_pause(&self, clusters: &[Object]) -> Result<Infallible> {
        loop {
            sleep(GUARD_INTERVAL).await;
            for cluster in clusters {
                self.put_pause_back(self.source.api.refresh(cluster).await?.as_slice()).await?;
            }
        }
    }

    /// Returns whether it wrote anything, which the next look must then confirm.
    async fn carry_over_late_changes(
        &self,
        job: &mut Job,
        target: &Snapshot,
        disturbed: bool,
    ) -> Result<bool> {
        let deleting = job.record.deleting;
        let (mut members, (missing, mut bystanders)): (_, (Vec<_>, Vec<_>)) =
            (Vec::new(), job.shared.iter().cloned().partition(|shared| target.get(&shared.key).is_none()));
        for member in &job.unit.members {
            if member.is_terminating() && marks::doomed_with(member).is_none() {
                self.session.recorder.finding(interference::outlived(member));
            }
            let is_newcomer = deleting
                && member.created() > job.record.newest.as_str()
                && !self.target.copier.has_copied(member);
            match target.get(&member.key) {
                // It may be another under the name of one that has moved and gone.
                Some(copy) if is_newcomer && !has_our_manager(copy) => {
                    if !member.has(Trait::MadeOnSight) && !conflicts(member, copy).is_empty() {
                        let how = "was created again on the source, unlike the one that moved; delete the wrong one";
                        bail!(interference::changed(member, how));
                    }
                    bystanders.push(member.clone());
                }
                None if member.is(CLUSTER) && deleting => bail!(incomplete(&job.record, 0).unskippable()),
                _ => members.push(member.clone()),
            }
        }
        // Only if the controllers have run is an object that has gone from the source really gone.
        let controllers_ran = disturbed && !deleting;
        if controllers_ran && !self.remove_stale_copies(job, target).await?.is_empty() {
            return Ok(true);
        }
        let batch = Batch {
            unit: job.name(),
            members: &members,
            shared: &missing,
            bystanders: &bystanders,
            committed: true,
        };
        if !self.target.copier.sync(&batch, target).await?.is_empty() {
            return Ok(true);
        }

        let copies = self.target.count_copies(target, job.name());
        if copies < job.record.objects && !controllers_ran {
            self.session.recorder.finding(self.session.tolerate(incomplete(&job.record, copies))?);
        }
        if !deleting {
            self.target.note_confirmed(&mut job.record, &job.unit, target);
            self.record_on_both(&job.record).await?;
        }
        Ok(false)
    }

    /// The target was finished alone. Nothing is copied to a running cluster, so whatever has
    /// been made on the source since would be lost.
    fn ensure_nothing_new(&self, job: &Job, target: &Snapshot) -> Result<()> {
        let is_new = |member: &&Object| {
            member.created() > job.record.newest.as_str() && target.get(&member.key).is_none()
        };
        let new: Vec<_> = job.unit.members.iter().filter(is_new).map(|member| &member.key).collect();
        if !new.is_empty() {
            let message = format!(
                "Cluster {} already runs on the target, and only the source has {}",
                job.name(),
                some_of(new)
            );
            let remedy = "create them on the target if they are wanted, and look for servers that only the source knows of";
            self.session.recorder.finding(self.session.tolerate(Check::WholeCopy.error(message, remedy))?);
        }
        Ok(())
    }
}

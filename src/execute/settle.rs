//! The end of a move: the shared objects go one way or the other, and the journal is erased.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use futures::future::LocalBoxFuture;
use tokio::time::sleep;
use tracing::warn;

use super::copy::Batch;
use super::lifting::lift;
use super::{CATCH_UP, Mover, POLL, ROUNDS, records};
use crate::api::Side;
use crate::check::pause::blocks_move;
use crate::check::{Check, Finding, admission, interference};
use crate::discover::probes::refused_deletes;
use crate::journal::{Header, Phase, State, UnitRecord};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::{conflicts, some_of};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot};
use crate::plan::{POOL_IN_USE, Plan, Shared, copies};

/// Both sides, and what the Clusters that stay on the source make of the shared objects.
struct Look {
    plan: Plan,
    source: Arc<Snapshot>,
    target: Arc<Snapshot>,
}

impl Mover<'_> {
    /// Ends a move whose units are all at rest.
    pub async fn settle(&self) -> Result<()> {
        self.verified(Box::pin(self.settle_shared(false))).await
    }

    /// Runs `work` beside the take-over of the units, and erases the journals once both are done.
    pub(super) async fn verified<T>(&self, work: LocalBoxFuture<'_, Result<T>>) -> Result<T> {
        let (source, target) = (self.source.journal, self.target.journal);
        let stuck = self.stuck_units();
        let resumed = |record: &UnitRecord| record.state == State::Committed && !stuck.contains(&record.name);
        records(Some(source), Some(target))
            .into_iter()
            .filter(resumed)
            .for_each(|record| self.target.verifier.begin(&record));
        let done = self.target.verifier.beside(work).await?;
        if !source.is_empty() || source.header().or(target.header()).is_some_and(|header| header.has_moved())
        {
            tokio::try_join!(source.erase_units(), target.erase_units())?;
            tokio::try_join!(source.erase_header(), target.erase_header())?;
        }
        self.session.recorder.edit(|report| report.unfinished = false);
        Ok(done)
    }

    /// The shared objects follow the units if any has moved, or if they are `wanted_alone`.
    pub(super) async fn settle_shared(&self, wanted_alone: bool) -> Result<()> {
        tokio::join!(self.source.api.drain(), self.target.api.drain());
        let records = records(Some(self.source.journal), Some(self.target.journal));
        let (committed, undecided): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| record.state == State::Committed);
        let mut stuck = self.stuck_units();
        stuck.extend(
            undecided
                .into_iter()
                .filter(|_| self.target.header.phase == Phase::Open)
                .map(|record| record.name),
        );
        if !stuck.is_empty() {
            if !committed.iter().any(|record| stuck.contains(&record.name)) {
                self.source.free_shared(&self.target.header).await.unwrap_or_else(|error| warn!("{error:#}"));
            }
            bail!("neither finished nor undone: {}", some_of(stuck));
        }
        match self.target.header.phase {
            Phase::Open if wanted_alone || !committed.is_empty() => self.finish_move().await,
            Phase::Finishing => self.finish_move().await,
            Phase::TakingOver => Ok(()),
            Phase::Open | Phase::Undoing => self.undo_move().await,
        }
    }

    async fn enter(&self, phase: Phase) -> Result<()> {
        let header = Header { phase, ..self.target.header.clone() };
        self.source.journal.write_header(&header).await?;
        if self.session.locks.holds(Side::Target) {
            self.target.journal.write_header(&header).await
        } else {
            Ok(())
        }
    }

    async fn finish_move(&self) -> Result<()> {
        self.target.copier.note_commit();
        let (decided, look) = tokio::join!(self.enter(Phase::Finishing), self.look_at_shared());
        let look = decided.and(look)?;
        if self.target.header.phase == Phase::Open {
            self.report_deleted_originals(&look);
        }
        let look = self.release_or_keep_shared(look).await?;

        let for_staying = copies::classes_used_by(&look.target, look.source.of(CLUSTER));
        let on_both = for_staying.iter().filter(|copy| look.source.get(&copy.key).is_some());
        let unused =
            [self.target.unused_on_target(&look.target, on_both).await?, self.idle_pools(&look.plan).await?]
                .concat();
        self.target.remove("", &unused, &look.target).await?;
        self.target.hand_over_shared(&self.target.copier.brand, &look.target).await?;
        if self.target.verifier.is_active() { self.enter(Phase::TakingOver).await } else { Ok(()) }
    }

    /// The copies of pools whose users have stayed on the source, and that nothing on the target names.
    async fn idle_pools(&self, plan: &Plan) -> Result<Vec<Object>> {
        let is_pool =
            |shared: &&Shared| shared.kept == Some(POOL_IN_USE) && shared.object.has(Trait::Exclusive);
        let pools: Vec<_> = plan.shared.iter().filter(is_pool).map(|shared| &shared.object.key).collect();
        if pools.is_empty() {
            return Ok(Vec::new());
        }
        let view = self.target.viewer.view(&self.target.everything).await?;
        let is_idle = |copy: &&Object| {
            let uses = |object: &Object| {
                object.links().iter().any(|link| link.key == copy.key)
                    || object.owners().any(|owner| owner.uid() == copy.uid())
            };
            self.target.copier.brand.is_on(copy) && !view.iter().any(uses)
        };
        Ok(pools.into_iter().filter_map(|key| view.get(key)).filter(is_idle).cloned().collect())
    }

    async fn look_at_shared(&self) -> Result<Look> {
        let mut on_target = self.target.everything.clone();
        let written = self.target.copier.shared_keys();
        on_target
            .kinds
            .retain(|kind| self.source.pins.shared.iter().chain(&written).any(|key| kind.has(key)));
        let (source, target, staying) = tokio::join!(
            self.source.viewer.view(&self.source.everything),
            self.target.viewer.view(&on_target),
            self.source.all_clusters()
        );
        let source = source?;
        // What a unit came to refer to after the plan was made is borrowed like the rest.
        let mut pins = self.source.pins.clone();
        let late = written.iter().filter(|&key| !pins.shared.contains(key));
        pins.borrowed.extend(
            late.filter(|key| {
                source
                    .get(key)
                    .is_some_and(|object| !object.moves_hierarchy() && object.owners().next().is_none())
            })
            .cloned(),
        );
        pins.shared.extend(written);
        Ok(Look {
            plan: Plan::new(&source, &self.source.namespace, &staying?, &pins),
            source,
            target: target?,
        })
    }

    /// The Clusters that have moved may need the copy, so it is the user's to delete.
    fn report_deleted_originals(&self, Look { source, target, .. }: &Look) {
        for copy in target
            .iter()
            .filter(|copy| self.target.copier.brand.is_on(copy) && source.get(&copy.key).is_none())
        {
            self.session.recorder.finding(interference::outlived(copy));
        }
    }

    /// Returns the last look.
    async fn release_or_keep_shared(&self, mut look: Look) -> Result<Look> {
        let (mut rounds, started) = (0, Instant::now());
        loop {
            match self.release_shared(&look, started).await {
                Ok(true) => return Ok(look),
                Ok(false) if look.plan.shared_objects().any(blocks_move) => sleep(POLL * 5).await,
                Ok(false) if rounds < ROUNDS => rounds += 1,
                Ok(false) => bail!("the shared objects keep changing on the source"),
                Err(error) if look.plan.leaving_shared().any(Object::may_run_only_once) => return Err(error),
                // The Clusters have moved, and a second copy of these does no harm.
                Err(error) => {
                    let finding: Finding = error.downcast()?;
                    let message =
                        format!("the shared objects stay on the source too, since {}", finding.message);
                    self.session.recorder.finding(Finding { message, ..finding.softened() });
                    self.source.free_shared(&self.target.header).await?;
                    return self.look_at_shared().await;
                }
            }
            look = self.look_at_shared().await?;
        }
    }

    /// Returns whether the source now has only the shared objects that it keeps.
    async fn release_shared(&self, Look { plan, source, target }: &Look, started: Instant) -> Result<bool> {
        let shared: Vec<_> = plan.shared_objects().cloned().collect();
        if let Some(blocking) = shared.iter().find(|object| blocks_move(object)) {
            if started.elapsed() > self.session.settings.block_timeout {
                bail!(
                    Check::BlockMove
                        .error("still has block-move", "run the move again later")
                        .about(&blocking.key)
                );
            }
            return Ok(false);
        }
        if !self.target.copier.sync(&Batch { shared: &shared, ..Batch::default() }, target).await?.is_empty()
        {
            return Ok(false);
        }
        let (kept, leaving): (Vec<_>, Vec<_>) = plan.shared.iter().partition(|shared| shared.kept.is_some());
        let leaving: Vec<_> = leaving.into_iter().map(|shared| shared.object.clone()).collect();
        let stands_in = |object: &Object| {
            target.get(&object.key).is_some_and(|copy| {
                self.target.copier.brand.is_on(copy) || conflicts(object, copy).is_empty()
            })
        };
        if let Some(unlike) = leaving.iter().find(|object| !stands_in(object)) {
            let remedy = "remove them once you no longer need them";
            bail!(Check::Conflict.error("differs on the target", remedy).about(&unlike.key));
        }
        self.await_unused(&leaving).await?;
        let removed = self.source.remove("", &leaving, source).await?;
        lift(&self.source.api, kept.iter().map(|shared| &shared.object)).await?;
        Ok(removed)
    }

    /// A class is asked before its templates go, and its webhook may still see the old Clusters.
    async fn await_unused(&self, leaving: &[Object]) -> Result<()> {
        let guarded = |object: &&Object| {
            object.has(Trait::DeletableOnceUnused) && self.source.admission.may_refuse_delete(object)
        };
        let mut waiting: Vec<_> = leaving.iter().filter(guarded).cloned().collect();
        let started = Instant::now();
        loop {
            let mut refused = refused_deletes(&self.source.api, waiting).await?;
            refused.retain(|(_, reason)| !reason.contains(capi::DELETE_FOR_MOVE));
            match refused.first() {
                None => return Ok(()),
                Some((object, reason)) if started.elapsed() > CATCH_UP => {
                    bail!(admission::refused_delete(object, reason))
                }
                Some(_) => sleep(POLL).await,
            }
            waiting = refused.into_iter().map(|(object, _)| object).collect();
        }
    }

    /// The source's journal goes last, since only it knows of a namespace made before the target's.
    async fn undo_move(&self) -> Result<()> {
        let header = Header { phase: Phase::Undoing, ..self.target.header.clone() };
        self.source.journal.write_header(&header).await?;
        self.source.free_shared(&header).await?;
        self.target.withdraw().await?;
        self.source.journal.erase().await
    }
}

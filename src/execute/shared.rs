//! The beginning and the end of a move: the journal, and the objects that units share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use futures::future::try_join_all;
use tokio::time::sleep;
use tracing::{info, warn};

use super::copy::Batch;
use super::{Mover, Site, namespaces, records};
use crate::api::Side;
use crate::check::pause::blocks_move;
use crate::check::{Check, Finding, admission};
use crate::discover::probes::refused_deletes;
use crate::journal::{Header, Phase, State};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::{conflicts, some_of};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot, marks};
use crate::plan::{Plan, Unit, copies};

/// How long a controller's or a webhook's cache is given to catch up.
const CATCH_UP: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
const ROUNDS: usize = 10;

impl Site<'_> {
    /// On the source: lets the shared objects that are still there run again.
    pub async fn free_shared(&self, header: &Header) -> Result<()> {
        let view = self.viewer.view(&self.everything).await?;
        self.lift(header.shared.iter().filter_map(|key| view.get(key))).await
    }
}

impl Mover<'_> {
    /// Gives the target its namespaces, its journal and the shared objects.
    pub(super) async fn open(&self) -> Result<()> {
        let target = &self.target;
        try_join_all(self.header.created_namespaces.iter().map(|name| namespaces::ensure(&target.api, name)))
            .await?;
        self.session.locks.acquire(&target.api, &target.namespace).await?;
        target.journal.write_header(&self.header).await?;

        let shared: Vec<_> = self.plan.shared_objects().cloned().collect();
        let hold = shared.iter().filter(|object| object.has(Trait::PausedByAnnotation));
        let hold =
            async { Ok(try_join_all(hold.map(|object| self.source.api.edit(object, marks::hold))).await?) };
        let leaving =
            self.plan.shared.iter().filter(|shared| shared.kept.is_none()).map(|shared| &shared.object);
        let prepare =
            async { tokio::try_join!(hold, self.ensure_deletable(leaving), self.copy_ahead(&shared)) };
        let prepared = self.session.stop.run_until_cancelled(prepare).await;
        prepared.unwrap_or_else(|| Err(anyhow!("interrupted"))).map(drop)
    }

    /// Each unit confirms these again. Copying them first finds trouble before any pause.
    async fn copy_ahead(&self, shared: &[Object]) -> Result<()> {
        // A provider may lift block-move only in answer to a pause.
        if shared.iter().any(blocks_move) {
            return Ok(());
        }
        self.copier
            .sync(&Batch { unit: "", members: &[], shared, copy_shared: true }, &Snapshot::default())
            .await?;
        self.await_classes().await
    }

    /// Each write to a Cluster whose class is not reconciled costs 4 s in the webhooks.
    pub(super) fn classes_to_await(&self) -> Vec<&Object> {
        let guarded = |cluster: &&Object| self.target.admission.has_webhook_for(&cluster.kind);
        let used: Vec<_> = self
            .plan
            .units
            .iter()
            .flat_map(Unit::clusters)
            .filter(guarded)
            .filter_map(capi::class_of)
            .collect();
        self.plan
            .shared_objects()
            .filter(|class| used.contains(&class.key) && class.annotation(capi::PAUSED).is_none())
            .collect()
    }

    async fn await_classes(&self) -> Result<()> {
        let started = Instant::now();
        for class in self.classes_to_await() {
            while !self
                .target
                .api
                .get(&class.kind, &class.key)
                .await?
                .is_some_and(|copy| capi::class_is_reconciled(&copy))
            {
                if started.elapsed() > CATCH_UP {
                    info!(
                        "{} is not reconciled on the target yet; writes to its Clusters will be slow",
                        class.key
                    );
                    return Ok(());
                }
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    /// Ends a move whose units are all at rest. The shared objects follow the units if any has
    /// moved, or if they are `wanted_alone`.
    pub async fn settle(&self, wanted_alone: bool) -> Result<()> {
        tokio::join!(self.source.api.drain(), self.target.api.drain());
        let records = records(Some(self.source.journal), Some(self.target.journal));
        let committed: Vec<_> = records.iter().filter(|record| record.state == State::Committed).collect();
        if self.is_stuck() {
            let stuck = self.stuck_units();
            if !committed.iter().any(|record| stuck.contains(&record.name)) {
                self.source.free_shared(&self.header).await.unwrap_or_else(|error| warn!("{error:#}"));
            }
            bail!("neither finished nor undone: {}", some_of(stuck));
        }
        let phase = match self.header.phase {
            Phase::Open if wanted_alone || !committed.is_empty() => Phase::Finishing,
            Phase::Open => Phase::Undoing,
            decided => decided,
        };
        let header = Header { phase, ..self.header.clone() };
        let has_target = self.session.locks.holds(Side::Target);
        let decide = async {
            self.source.journal.write_header(&header).await?;
            if has_target { self.target.journal.write_header(&header).await } else { Ok(()) }
        };
        if phase == Phase::Finishing {
            let copies = self.finish_shared(decide).await?;
            let hand_over = self.target.lift(copies.iter().filter(|copy| self.copier.brand.is_on(copy)));
            tokio::try_join!(
                hand_over,
                self.source.journal.erase_units(),
                self.target.journal.erase_units()
            )?;
            tokio::try_join!(self.source.journal.erase_header(), self.target.journal.erase_header())?;
        } else {
            self.source.journal.write_header(&header).await?;
            let (freed, decided) = tokio::join!(self.source.free_shared(&header), decide);
            freed.and(decided)?;
            self.undo_shared(has_target).await?;
            self.source.journal.erase_units().await?;
            self.source.journal.erase_header().await?;
        }
        self.session.recorder.edit(|report| report.unfinished = false);
        Ok(())
    }

    /// Both views of the shared objects, with what the Clusters that stay make of them.
    async fn look_at_shared(&self) -> Result<(Plan, Arc<Snapshot>, Arc<Snapshot>)> {
        let mut on_target = self.target.everything.clone();
        let written = self.copier.shared_keys();
        on_target.kinds.retain(|kind| self.pins.shared.iter().chain(&written).any(|key| kind.has(key)));
        let (source, target, staying) = tokio::join!(
            self.source.viewer.view(&self.source.everything),
            self.target.viewer.view(&on_target),
            self.source.all_clusters()
        );
        let source = source?;
        Ok((Plan::new(&source, &self.source.namespace, &staying?, &self.pins), source, target?))
    }

    /// Returns the last view of the target.
    async fn finish_shared(&self, decide: impl Future<Output = Result<()>>) -> Result<Arc<Snapshot>> {
        let (decided, looked) = tokio::join!(decide, self.look_at_shared());
        let (mut plan, mut source, mut target) = decided.and(looked)?;
        let (mut rounds, started) = (0, Instant::now());
        loop {
            match self.release_shared(&plan, &source, &target, started).await {
                Ok(true) => break,
                Ok(false) if plan.shared_objects().any(blocks_move) => sleep(POLL * 5).await,
                Ok(false) if rounds < ROUNDS => rounds += 1,
                Ok(false) => bail!("the shared objects keep changing on the source"),
                // The Clusters have moved, and a second copy of these does no harm.
                Err(error) => {
                    let finding: Finding = error.downcast()?;
                    let message =
                        format!("the shared objects stay on the source too, since {}", finding.message);
                    self.session.recorder.finding(Finding { message, ..finding.softened() });
                    self.source.free_shared(&self.header).await?;
                    target = self.look_at_shared().await?.2;
                    break;
                }
            }
            (plan, source, target) = self.look_at_shared().await?;
        }

        let staying: Vec<_> = source.of(CLUSTER).collect();
        let for_staying = copies::classes_used_by(&target, staying);
        let unneeded = self
            .unused_on_target(&target, for_staying.iter().filter(|copy| source.get(&copy.key).is_some()))
            .await?;
        self.target.remove("", &unneeded, &target).await?;
        Ok(target)
    }

    /// Returns whether the source now has only the shared objects that it keeps.
    async fn release_shared(
        &self,
        plan: &Plan,
        source: &Snapshot,
        target: &Snapshot,
        started: Instant,
    ) -> Result<bool> {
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
        if !self
            .copier
            .sync(&Batch { unit: "", members: &[], shared: &shared, copy_shared: true }, target)
            .await?
            .is_empty()
        {
            return Ok(false);
        }
        let (kept, leaving): (Vec<_>, Vec<_>) = plan.shared.iter().partition(|shared| shared.kept.is_some());
        let leaving: Vec<_> = leaving.into_iter().map(|shared| shared.object.clone()).collect();
        let stands_in = |object: &Object| {
            target
                .get(&object.key)
                .is_some_and(|copy| self.copier.brand.is_on(copy) || conflicts(object, copy).is_empty())
        };
        if let Some(unlike) = leaving.iter().find(|object| !stands_in(object)) {
            bail!(
                Check::Conflict
                    .error("differs on the target", "remove them once you no longer need them")
                    .about(&unlike.key)
            );
        }
        self.await_unused(&leaving).await?;
        let removed = self.source.remove("", &leaving, source).await?;
        self.source.lift(kept.iter().map(|shared| &shared.object)).await?;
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

    /// Those of `candidates` that this move made, and that no Cluster on the target has come to use.
    async fn unused_on_target(
        &self,
        view: &Snapshot,
        candidates: impl Iterator<Item = &Object>,
    ) -> Result<Vec<Object>> {
        let mut ours: Vec<_> = candidates.filter(|copy| self.copier.brand.is_on(copy)).cloned().collect();
        if !ours.is_empty() {
            let used = copies::classes_used_by(view, &self.target.all_clusters().await?);
            ours.retain(|copy| used.get(&copy.key).is_none());
        }
        Ok(ours)
    }

    async fn undo_shared(&self, has_journal: bool) -> Result<()> {
        for round in 0.. {
            let view = self.target.viewer.view(&self.target.everything).await?;
            let unused = self.unused_on_target(&view, view.iter()).await?;
            if self.target.remove("", &unused, &view).await? {
                self.target.lift(view.iter().filter(|copy| self.copier.brand.is_on(copy))).await?;
                break;
            }
            anyhow::ensure!(round < ROUNDS, "the shared objects keep changing on the target");
        }
        if has_journal {
            self.target.journal.erase_units().await?;
            self.target.journal.erase_header().await?;
            self.session.locks.release(Side::Target).await;
        }
        for name in &self.header.created_namespaces {
            namespaces::remove_if_empty(&self.target.api, name).await?;
        }
        Ok(())
    }
}

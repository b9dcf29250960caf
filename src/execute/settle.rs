//! The end of a move: the shared objects go one way or the other, and the journal is erased.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use tokio::time::sleep;
use tracing::warn;

use super::copy::Batch;
use super::{CATCH_UP, Mover, POLL, ROUNDS, namespaces, records};
use crate::api::Side;
use crate::check::pause::blocks_move;
use crate::check::{Check, Finding, admission, interference};
use crate::discover::probes::refused_deletes;
use crate::journal::{Header, Phase, State};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::{conflicts, some_of};
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot};
use crate::plan::{Plan, copies};

/// Both sides, and what the Clusters that stay on the source make of the shared objects.
struct Look {
    plan: Plan,
    source: Arc<Snapshot>,
    target: Arc<Snapshot>,
}

impl Mover<'_> {
    /// Ends a move whose units are all at rest. The shared objects follow the units if any has
    /// moved, or if they are `wanted_alone`.
    pub async fn settle(&self, wanted_alone: bool) -> Result<()> {
        tokio::join!(self.source.api.drain(), self.target.api.drain());
        let records = records(Some(self.source.journal), Some(self.target.journal));
        let (committed, undecided): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| record.state == State::Committed);
        let mut stuck = self.stuck_units();
        stuck.extend(
            undecided.into_iter().filter(|_| self.header.phase == Phase::Open).map(|record| record.name),
        );
        if !stuck.is_empty() {
            if !committed.iter().any(|record| stuck.contains(&record.name)) {
                self.source.free_shared(&self.header).await.unwrap_or_else(|error| warn!("{error:#}"));
            }
            bail!("neither finished nor undone: {}", some_of(stuck));
        }
        match self.header.phase {
            Phase::Open if wanted_alone || !committed.is_empty() => self.finish_move().await?,
            Phase::Finishing => self.finish_move().await?,
            Phase::Open | Phase::Undoing => self.undo_move().await?,
        }
        self.session.recorder.edit(|report| report.unfinished = false);
        Ok(())
    }

    async fn finish_move(&self) -> Result<()> {
        let (source, target) = (self.source.journal, self.target.journal);
        let decide = async {
            let header = Header { phase: Phase::Finishing, ..self.header.clone() };
            source.write_header(&header).await?;
            if self.session.locks.holds(Side::Target) { target.write_header(&header).await } else { Ok(()) }
        };
        self.copier.note_commit();
        let (decided, look) = tokio::join!(decide, self.look_at_shared());
        let look = decided.and(look)?;
        if self.header.phase == Phase::Open {
            self.report_deleted_originals(&look);
        }
        let look = self.release_or_keep_shared(look).await?;

        let for_staying = copies::classes_used_by(&look.target, look.source.of(CLUSTER));
        let on_both = for_staying.iter().filter(|copy| look.source.get(&copy.key).is_some());
        self.target.remove("", &self.unused_on_target(&look.target, on_both).await?, &look.target).await?;
        let hand_over = self.target.hand_over_shared(&self.copier.brand, &look.target);
        tokio::try_join!(hand_over, source.erase_units(), target.erase_units())?;
        tokio::try_join!(source.erase_header(), target.erase_header()).map(drop)
    }

    async fn look_at_shared(&self) -> Result<Look> {
        let mut on_target = self.target.everything.clone();
        let written = self.copier.shared_keys();
        on_target.kinds.retain(|kind| self.pins.shared.iter().chain(&written).any(|key| kind.has(key)));
        let (source, target, staying) = tokio::join!(
            self.source.viewer.view(&self.source.everything),
            self.target.viewer.view(&on_target),
            self.source.all_clusters()
        );
        let source = source?;
        Ok(Look {
            plan: Plan::new(&source, &self.source.namespace, &staying?, &self.pins),
            source,
            target: target?,
        })
    }

    /// The Clusters that have moved may need the copy, so it is the user's to delete.
    fn report_deleted_originals(&self, Look { source, target, .. }: &Look) {
        for copy in
            target.iter().filter(|copy| self.copier.brand.is_on(copy) && source.get(&copy.key).is_none())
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
                // The Clusters have moved, and a second copy of these does no harm.
                Err(error) => {
                    let finding: Finding = error.downcast()?;
                    let message =
                        format!("the shared objects stay on the source too, since {}", finding.message);
                    self.session.recorder.finding(Finding { message, ..finding.softened() });
                    self.source.free_shared(&self.header).await?;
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
        if !self.copier.sync(&Batch { shared: &shared, ..Batch::default() }, target).await?.is_empty() {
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
            let remedy = "remove them once you no longer need them";
            bail!(Check::Conflict.error("differs on the target", remedy).about(&unlike.key));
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

    /// The source's journal goes last, since only it knows of a namespace made before the target's.
    async fn undo_move(&self) -> Result<()> {
        let (source, target) = (self.source.journal, self.target.journal);
        let header = Header { phase: Phase::Undoing, ..self.header.clone() };
        source.write_header(&header).await?;
        self.source.free_shared(&header).await?;
        let has_journal = self.session.locks.holds(Side::Target) && !target.is_empty();
        if has_journal {
            target.write_header(&header).await?;
        }
        self.remove_shared_copies().await?;
        if has_journal {
            target.erase().await?;
        }
        self.session.locks.release(Side::Target).await;
        for name in &header.created_namespaces {
            namespaces::remove_if_empty(&self.target.api, name).await?;
        }
        source.erase().await
    }

    async fn remove_shared_copies(&self) -> Result<()> {
        for _ in 0..ROUNDS {
            let view = self.target.viewer.view(&self.target.everything).await?;
            if self.target.remove("", &self.unused_on_target(&view, view.iter()).await?, &view).await? {
                return self.target.hand_over_shared(&self.copier.brand, &view).await;
            }
        }
        bail!("the shared objects keep changing on the target")
    }
}

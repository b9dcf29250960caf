//! The beginning of a move: the target gets its namespaces, its journal and the shared objects.

use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use tokio::time::sleep;
use tracing::info;

use super::copy::Batch;
use super::{CATCH_UP, Mover, POLL, namespaces};
use crate::check::pause::blocks_move;
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot, capi, marks};
use crate::plan::Unit;

impl Mover<'_> {
    pub(super) async fn open(&self) -> Result<()> {
        let target = &self.target;
        try_join_all(self.header.created_namespaces.iter().map(|name| namespaces::ensure(&target.api, name)))
            .await?;
        self.session.locks.acquire(&target.api, &target.namespace).await?;
        target.journal.write_header(&self.header).await?;

        let shared: Vec<_> = self.plan.shared_objects().cloned().collect();
        let held = shared.iter().filter(|object| object.has(Trait::PausedByAnnotation));
        let hold =
            async { Ok(try_join_all(held.map(|object| self.source.api.edit(object, marks::hold))).await?) };
        let leaving =
            self.plan.shared.iter().filter(|shared| shared.kept.is_none()).map(|shared| &shared.object);
        let prepare =
            async { tokio::try_join!(hold, self.ensure_deletable(leaving), self.copy_ahead(&shared)) };
        self.session.until_stopped(prepare).await.map(drop)
    }

    /// Each unit confirms these again. Copying them first finds trouble before more are paused.
    async fn copy_ahead(&self, shared: &[Object]) -> Result<()> {
        // A provider may lift block-move only in answer to a pause.
        if shared.iter().any(blocks_move) {
            return Ok(());
        }
        self.copier.sync(&Batch { shared, ..Batch::default() }, &Snapshot::default()).await?;
        self.await_classes().await
    }

    /// Each write to a Cluster whose class is not reconciled costs 4 s in the webhooks.
    pub(super) fn classes_to_await(&self) -> Vec<&Object> {
        let guarded = |cluster: &&Object| self.target.admission.has_webhook_for(&cluster.kind);
        let clusters = self.plan.units.iter().flat_map(Unit::clusters).filter(guarded);
        let used: Vec<_> = clusters.filter_map(capi::class_of).collect();
        let awaited = |class: &&Object| used.contains(&class.key) && class.annotation(capi::PAUSED).is_none();
        self.plan.shared_objects().filter(awaited).collect()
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
}

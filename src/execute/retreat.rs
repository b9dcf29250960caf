//! Removes from the target what a move, a restore or a drill has made there.

use anyhow::{Result, bail};

use super::arrival::Arrival;
use super::{ROUNDS, namespaces};
use crate::api::Side;
use crate::journal::{Header, Phase};
use crate::model::capi::CLUSTER;
use crate::model::rules::Trait;
use crate::model::{Object, Snapshot};
use crate::plan::copies;

impl Arrival<'_> {
    pub async fn remove_copies(&self, unit: &str) -> Result<()> {
        for _ in 0..ROUNDS {
            let view = self.viewer.view(&self.everything).await?;
            let ours = copies::of_unit(&view, &self.copier.brand, unit, |object| self.header.spares(object));
            let (last, first): (Vec<_>, Vec<_>) =
                ours.into_iter().partition(|o| o.is(CLUSTER) || o.has(Trait::MadeOnSight));
            if !first.is_empty() {
                self.doom(unit, &last).await?;
                self.remove(unit, &first, &view).await?;
            } else if self.remove(unit, &last, &view).await? {
                return Ok(());
            }
        }
        bail!("its copies keep changing on the target")
    }

    /// Those of `candidates` that this move made, and that no Cluster on the target has come to use.
    pub async fn unused_on_target(
        &self,
        view: &Snapshot,
        candidates: impl Iterator<Item = &Object>,
    ) -> Result<Vec<Object>> {
        let mut ours: Vec<_> = candidates.filter(|copy| self.copier.brand.is_on(copy)).cloned().collect();
        if !ours.is_empty() {
            let used = copies::classes_used_by(view, &self.all_clusters().await?);
            ours.retain(|copy| used.get(&copy.key).is_none());
        }
        Ok(ours)
    }

    /// Removes the shared copies, the journal, and the namespaces that were made for them.
    pub async fn withdraw(&self) -> Result<()> {
        let has_journal = self.session.locks.holds(Side::Target) && !self.journal.is_empty();
        if has_journal {
            self.journal.write_header(&Header { phase: Phase::Undoing, ..self.header.clone() }).await?;
        }
        self.remove_shared_copies().await?;
        if has_journal {
            self.journal.erase().await?;
        }
        self.session.locks.release(Side::Target).await;
        for name in &self.header.created_namespaces {
            namespaces::remove_if_empty(&self.api, name).await?;
        }
        Ok(())
    }

    async fn remove_shared_copies(&self) -> Result<()> {
        for _ in 0..ROUNDS {
            let view = self.viewer.view(&self.everything).await?;
            if self.remove("", &self.unused_on_target(&view, view.iter()).await?, &view).await? {
                return self.hand_over_shared(&self.copier.brand, &view).await;
            }
        }
        bail!("the shared objects keep changing on the target")
    }
}

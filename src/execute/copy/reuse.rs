//! Objects on the target whose content is not this move's to change.

use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::owners::Owners;
use super::{Copier, Pass, Synced};
use crate::check::{Check, conflicts};
use crate::model::content::{digest, essential_difference};
use crate::model::managers::has_our_manager;
use crate::model::rules::Trait;
use crate::model::{Object, marks};
use crate::sync::Locked;

impl Copier<'_> {
    /// Uses an object that the target had.
    pub(super) async fn reuse(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        found: &Object,
        owners: &Owners,
    ) -> Result<Synced> {
        if let Some(finding) = conflicts::conflict(source, found, pass.is_shared(source)) {
            self.session.tolerate(finding)?;
        }
        if !pass.is_shared(source) && !self.found.contains(found.uid()) {
            let finding =
                Check::Conflict.error("appeared on the target during the move", "run the move again");
            bail!(finding.unskippable().about(&source.key));
        }
        // Another move's brand would let that move's undo remove what this one relies on.
        let unbrand = |now: &Object| {
            let none = json!({ marks::COPY: null, marks::DIGEST: null });
            now.annotation(marks::COPY).map(|_| json!({ "metadata": { "annotations": none } }))
        };
        let found = self.api.edit(found, unbrand).await?.unwrap_or_else(|| found.clone());
        // An add-on that came with an earlier move must not act on a Cluster that is half there.
        let hold = |now: &Object| {
            marks::hold(now).filter(|_| now.has(Trait::PausedByAnnotation) && now.has(Trait::AlwaysShared))
        };
        if hold(&found).is_some() {
            pass.written.locked().insert(found.key.clone());
        }
        let found = self.api.edit(&found, hold).await?.unwrap_or(found);
        self.attach(pass, &found, owners).await
    }

    /// Whether the target has changed a shared copy since it began to use it, as when a
    /// running Cluster claims a spare host. Writing the source's version would take that back.
    pub(super) fn has_moved_on(&self, pass: &Pass, source: &Object, copy: &Object) -> bool {
        let by_webhooks = || {
            let written = self.written.locked();
            written
                .get(&source.key)
                .is_some_and(|last| essential_difference(&last.wanted, copy) == last.accepted)
        };
        self.live.load(Ordering::Relaxed)
            && pass.is_shared(source)
            && copy.annotation(marks::DIGEST).is_some_and(|copied| copied != digest(copy))
            && !by_webhooks()
    }

    pub(super) async fn respect(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        copy: &Object,
        owners: &Owners,
    ) -> Result<Synced> {
        let untouched = copy.annotation(marks::DIGEST) == Some(&digest(source));
        if let Some(finding) = conflicts::conflict(source, copy, true).filter(|_| !untouched) {
            bail!(finding.unskippable());
        }
        self.attach(pass, copy, owners).await
    }

    async fn attach(&self, pass: &Pass<'_>, existing: &Object, owners: &Owners) -> Result<Synced> {
        let attach = |now: &Object| {
            let references = owners.added_to(now);
            (references.len() > now.owners().count())
                .then(|| json!({ "metadata": { "ownerReferences": references } }))
        };
        let copy = self.api.edit(existing, attach).await?;
        let copy = copy.with_context(|| format!("{} has gone from the target", existing.key))?;
        if copy.resource_version() != existing.resource_version() {
            pass.written.locked().insert(existing.key.clone());
        }
        Ok(Synced { unchecked: has_our_manager(&copy), copy })
    }
}

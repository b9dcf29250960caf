//! Objects on the target whose content is not this move's to change.

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::owners::Owners;
use super::pass::{Pass, Synced};
use crate::api::Api;
use crate::check::{Check, Finding, conflicts};
use crate::execute::Session;
use crate::model::content::{completion, digest};
use crate::model::managers::has_our_manager;
use crate::model::rules::Trait;
use crate::model::{Object, marks};

/// For an object that has taken a member's name on the target since the preflight.
pub fn appeared(source: &Object, found: &Object) -> Finding {
    conflicts::of_member(source, found).unwrap_or_else(|| {
        let finding = Check::Conflict.error("appeared on the target during the move", "run the move again");
        finding.unskippable().about(&source.key)
    })
}

/// Uses an object that the target had.
pub async fn found(
    session: &Session,
    api: &Api,
    pass: &Pass<'_>,
    source: &Object,
    found: &Object,
    owners: &Owners,
) -> Result<Synced> {
    let conflict = if pass.is_shared(source) { conflicts::of_shared } else { conflicts::of_member };
    if let Some(finding) = conflict(source, found) {
        session.tolerate(finding)?;
    }
    // It may be another move's copy. That move's undo must not remove what this one relies on,
    // even if it has marked it for deletion already.
    let claim = |now: &Object| {
        let none = json!({ "metadata": { "annotations": { marks::COPY: null, marks::DIGEST: null } } });
        now.annotation(marks::COPY).and_then(|_| marks::both(Some(none), marks::cancel_deletion(now)))
    };
    let Some(found) = api.edit(found, claim).await? else {
        // That undo was quicker, and the next pass makes it again.
        pass.note_written(&source.key);
        return Ok(Synced { copy: found.clone(), needs_managers: false });
    };
    // An add-on that came with an earlier move must not act on a Cluster that is half there.
    let pause = |now: &Object| {
        if now.has(Trait::PausedByAnnotation) && now.has(Trait::AlwaysShared) {
            marks::pause_object(now)
        } else {
            None
        }
    };
    if pause(&found).is_some() {
        pass.note_written(&found.key);
    }
    let found = api.edit(&found, pause).await?.unwrap_or(found);
    // One that differs is used as it is, under a skip.
    let complete =
        |now: &Object| if conflict(source, now).is_none() { completion(source, now) } else { None };
    if complete(&found).is_some() {
        pass.note_written(&found.key);
    }
    let found = api.edit(&found, complete).await?.unwrap_or(found);
    attach(api, pass, &found, owners).await
}

/// Keeps the target's version of a shared copy, unless the source has changed it too.
pub async fn changed_copy(
    api: &Api,
    pass: &Pass<'_>,
    source: &Object,
    copy: &Object,
    owners: &Owners,
) -> Result<Synced> {
    let is_untouched = copy.annotation(marks::DIGEST) == Some(&digest(source));
    if !is_untouched && let Some(finding) = conflicts::of_shared(source, copy) {
        bail!(finding.unskippable());
    }
    attach(api, pass, copy, owners).await
}

async fn attach(api: &Api, pass: &Pass<'_>, existing: &Object, owners: &Owners) -> Result<Synced> {
    let attach = |now: &Object| {
        let references = owners.added_to(now);
        (references.len() > now.owners().count())
            .then(|| json!({ "metadata": { "ownerReferences": references } }))
    };
    let copy = api.edit(existing, attach).await?;
    let copy = copy.with_context(|| format!("{} has gone from the target", existing.key))?;
    if copy.resource_version() != existing.resource_version() {
        pass.note_written(&existing.key);
    }
    Ok(Synced { needs_managers: has_our_manager(&copy), copy })
}

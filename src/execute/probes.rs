//! Dry runs of the writes that come after the commit. A refusal now costs an undo; later it would
//! leave the Cluster paused on both sides.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::context::{Context, Site};
use super::dependents;
use crate::api::{Error, Fault};
use crate::check::{Check, Finding, acceptance, admission};
use crate::discover::probes::refused_deletes;
use crate::model::capi::{self, HEALTH_CHECK};
use crate::model::marks::{self, Group};
use crate::model::{Object, Snapshot};
use crate::protocol::Purpose;
use crate::sync::try_all;

/// Whether the source would let `objects` be marked, be taken off what they own in `view`, and be deleted.
pub async fn removal(cx: &Context<'_>, group: Group<'_>, objects: &[Object], view: &Snapshot) -> Result<()> {
    let Some(source) = cx.seen_source() else { return Ok(()) };
    if cx.session.skips(Check::SourceDelete) {
        return Ok(());
    }
    let has_no_effect = |stored: &Object| {
        marks::for_deletion(stored, group).is_some() || stored.finalizers().next().is_some()
    };
    let marks = objects
        .iter()
        .map(|object| refusal(source, object, marks::for_deletion(object, group), has_no_effect));
    let detachments = (dependents::of(objects, view).into_iter())
        .map(|dependent| refusal(source, dependent, dependents::detach(dependent, objects), |_| false));
    let (marks, detachments) = tokio::try_join!(try_all(marks), try_all(detachments))?;
    let refused = marks.into_iter().chain(detachments).flatten();
    report(cx, refused.map(|(object, reason)| admission::refused_update(object, &reason)))?;
    report(
        cx,
        deletes(source, objects)
            .await?
            .iter()
            .map(|(object, reason)| admission::refused_delete(object, reason)),
    )
}

/// Some webhooks agree only once they see delete-for-move, so a refusal is tried again with that.
async fn deletes(source: &Site<'_>, objects: &[Object]) -> Result<Vec<(Object, String)>> {
    let refused = refused_deletes(source.api, source.survey.admission.deletes_to_try(objects)).await?;
    let mark = |now: &Object| {
        now.annotation(capi::DELETE_FOR_MOVE)
            .is_none()
            .then(|| marks::annotate(capi::DELETE_FOR_MOVE, marks::OURS))
    };
    let marked = try_all(refused.iter().map(|(object, _)| source.api.edit(object, mark))).await?;
    Ok(refused_deletes(source.api, marked.into_iter().flatten().collect()).await?)
}

/// Whether the target would let these copies be unmarked and unpaused, and their health checks be held.
pub async fn hand_over(cx: &Context<'_>, copies: impl Iterator<Item = &Object>) -> Result<()> {
    let Some(target) = cx.seen_target() else { return Ok(()) };
    if cx.header.purpose == Purpose::Drill || cx.session.skips(Check::TargetAccepts) {
        return Ok(());
    }
    let probes = copies.map(|copy| {
        let is_held = copy.is(HEALTH_CHECK) && target.verifier.holds_health_checks();
        let pause = if is_held { marks::pause_object(copy) } else { None };
        let patch = marks::removal(copy).or(pause);
        refusal(&target.site, copy, patch, |stored| marks::paused_by_us(copy) && capi::is_paused(stored))
    });
    let refused = try_all(probes).await?.into_iter().flatten();
    report(cx, refused.map(|(copy, reason)| acceptance::refused_hand_over(copy, &reason)))
}

/// Whether the target would let a unit's mirror be rewritten, as the commit needs.
pub async fn mirror(cx: &Context<'_>, unit: &str) -> Result<()> {
    let site = &cx.target()?.site;
    let Some(stored) = site.journal.config_map(unit) else { return Ok(()) };
    let refused = refusal(site, &stored, Some(json!({ "data": { "record": "{}" } })), |_| false).await?;
    refused.map_or(Ok(()), |(stored, reason)| bail!(acceptance::rejected(stored, &reason).unskippable()))
}

async fn refusal<'o>(
    site: &Site<'_>,
    object: &'o Object,
    patch: Option<Value>,
    has_no_effect: impl Fn(&Object) -> bool,
) -> Result<Option<(&'o Object, String)>> {
    let Some(patch) = patch else { return Ok(None) };
    if !site.survey.admission.may_refuse_update(object) {
        return Ok(None);
    }
    match site.api.probe_edit(object, &patch).await {
        Ok(stored) => Ok(stored
            .filter(has_no_effect)
            .map(|_| (object, "a policy or a webhook takes the change back".into()))),
        Err(Error { fault: Fault::Rejected(reason) | Fault::Forbidden(reason), .. }) => {
            Ok(Some((object, reason)))
        }
        Err(error) => Err(error.into()),
    }
}

/// Of those that are not skipped, fails with the first and records the others.
fn report(cx: &Context, findings: impl Iterator<Item = Finding>) -> Result<()> {
    let mut findings =
        findings.filter(|found| found.clone().unless_skipped(&cx.session.settings.skipped).blocks());
    let Some(first) = findings.next() else { return Ok(()) };
    cx.session.recorder.findings(findings);
    bail!(first)
}

//! Server-side dry runs of the plan's deletes and creates. A real run asks again at the moment
//! that counts, so it tries only the deletes here, to warn early.

use anyhow::Result;

use super::Destination;
use crate::api::{Api, Fault};
use crate::check::{Check, Finding, acceptance, admission};
use crate::discover::probes::refused_deletes;
use crate::discover::{Survey, Target};
use crate::flags::Options;
use crate::model::capi::{self, CLUSTER};
use crate::model::content::{self, compare, some_of};
use crate::model::{Object, Renaming};
use crate::plan::Plan;
use crate::sync::try_all;

/// Stands in for a namespace that the target lacks, where the schema at least can be tried.
const STAND_IN: &str = "default";

fn unchecked(why: &str) -> Finding {
    Check::TargetAccepts.warning(
        format!("not checked: {why}"),
        "none is needed: a real run checks it before the point of no return, and is undone if it fails",
    )
}

fn webhook_is_down(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.check == Check::Webhook && finding.blocks())
}

/// `earlier` are the findings so far.
pub async fn creates(destination: &Destination, plan: &Plan, earlier: &[Finding]) -> Result<Vec<Finding>> {
    if webhook_is_down(earlier) {
        return Ok(vec![unchecked("any create or delete, as a webhook is not ready")]);
    }
    let target = &destination.offered;
    let new = plan
        .objects()
        .filter(|object| target.catalog.serves(&object.kind) && target.snapshot.get(&object.key).is_none());
    let mut findings =
        try_all(new.map(|object| create(&destination.survey.api, target, object))).await?.concat();
    if target.missing_namespaces().next().is_some() {
        let missing =
            some_of(target.missing_namespaces().map(|name| destination.survey.api.real_namespace(name)));
        let what = format!(
            "the target's webhooks and policies, since the namespace {missing} does not exist there yet"
        );
        findings.push(unchecked(&what));
    }
    Ok(findings)
}

pub async fn run(
    options: &Options,
    source: &Survey,
    target: Option<&Destination>,
    plan: &Plan,
    earlier: &[Finding],
) -> Result<Vec<Finding>> {
    let mut findings =
        if webhook_is_down(earlier) { Vec::new() } else { deletes(options, source, plan).await? };
    match target {
        _ if !options.dry_run => {}
        None => findings
            .push(Check::TargetAccepts.warning("not checked: anything on the target", "give --to as well")),
        Some(target) => findings.extend(creates(target, plan, earlier).await?),
    }
    if options.dry_run && source.has_traces() {
        let message =
            "a move of this namespace is under way or has stopped; the plan shows what is left on the source";
        findings.push(Check::UnfinishedMove.warning(message, "see `capi-move status`"));
    }
    Ok(findings)
}

async fn deletes(options: &Options, source: &Survey, plan: &Plan) -> Result<Vec<Finding>> {
    let refused = refused_deletes(&source.api, source.admission.deletes_to_try(plan.leaving())).await?;
    let finding = |(object, reason): (Object, String)| {
        let finding = admission::refused_delete(&object, &reason);
        let message = format!(
            "{} (a real move asks again with the delete-for-move annotation, before the point of no return)",
            finding.message
        );
        let finding = Finding { message, ..finding };
        (!admission::ends_once_marked(&object, &reason))
            .then(|| if options.dry_run { finding } else { finding.softened() })
    };
    Ok(refused.into_iter().filter_map(finding).collect())
}

async fn create(api: &Api, target: &Target, source: &Object) -> Result<Vec<Finding>> {
    let wanted = content::as_sent(&source.thawed());
    let in_place = !target.missing_namespaces().any(|missing| missing == &source.key.namespace);
    if !in_place && source.key.group.is_empty() {
        return Ok(Vec::new());
    }
    // The webhook would say that the class "must be created", which the move does first.
    let lacks_class = source.is(CLUSTER)
        && capi::class_of(source).is_some_and(|class| target.snapshot.get(&class).is_none());
    let outcome = if in_place && lacks_class {
        api.probe_create_alone(&wanted).await
    } else if in_place {
        api.probe_create(&wanted).await
    } else {
        // Its references go along, since v1beta1's webhooks want them in the object's own namespace.
        let stand_in =
            Renaming { from: source.key.namespace.clone(), to: STAND_IN.into(), native: [].into() };
        api.probe_create_alone(&stand_in.outward(&wanted)).await
    };
    let by_schema = |reason: &str| {
        reason.contains("strict decoding error")
            || (reason.contains(" is invalid") && !reason.contains("denied"))
    };
    match outcome {
        Ok(stored) if in_place => Ok(acceptance::altered(source, &compare(&wanted, &stored))),
        Ok(_) => Ok(Vec::new()),
        Err(error) => match &error.fault {
            Fault::Rejected(reason) if in_place || by_schema(reason) => {
                Ok(vec![acceptance::rejected(source, reason)])
            }
            // The other checks report a missing permission and a namesake.
            Fault::Rejected(_) | Fault::Forbidden(_) | Fault::AlreadyExists => Ok(Vec::new()),
            _ => Err(error.into()),
        },
    }
}

//! Server-side dry runs of the plan's deletes and creates. A real run asks again at the moment
//! that counts, so it tries only the deletes here, to warn early.

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::Map;

use super::preflight::Sides;
use crate::api::{Api, Fault};
use crate::check::{Check, Finding, acceptance, admission};
use crate::cli::args::Options;
use crate::discover::Target;
use crate::discover::probes::refused_deletes;
use crate::model::Object;
use crate::model::content::{self, compare, some_of};
use crate::model::rules::Trait;
use crate::plan::Plan;

/// Stands in for a namespace that the target lacks, where the schema at least can be tried.
const STAND_IN: &str = "default";

pub async fn run(
    options: &Options,
    sides: &Sides,
    plan: &Plan,
    webhooks_answer: bool,
) -> Result<Vec<Finding>> {
    let unchecked = |why: &str| {
        Check::TargetAccepts
            .warning(format!("not checked: {why}"), "a real run checks it, and undoes on a refusal")
    };
    if !webhooks_answer {
        return Ok(options
            .dry_run
            .then(|| unchecked("any create or delete, as a webhook is not ready"))
            .into_iter()
            .collect());
    }
    let mut findings = deletes(sides, plan, options.dry_run).await?;
    match &sides.target {
        _ if !options.dry_run => {}
        None => findings
            .push(Check::TargetAccepts.warning("not checked: anything on the target", "give --to as well")),
        Some((survey, target)) => {
            let new = plan.objects().filter(|object| {
                target.catalog.serves(&object.kind) && target.snapshot.get(&object.key).is_none()
            });
            findings
                .extend(try_join_all(new.map(|object| create(&survey.api, target, object))).await?.concat());
            if target.missing_namespaces().next().is_some() {
                let missing = some_of(target.missing_namespaces());
                findings.push(unchecked(&format!("what webhooks and policies make of objects in {missing}, which the target does not have yet")));
            }
        }
    }
    if options.dry_run && sides.source.0.has_traces() {
        let message =
            "a move of this namespace is under way or has stopped; the plan shows what is left on the source";
        findings.push(Check::UnfinishedMove.warning(message, "see `capi-move status`"));
    }
    Ok(findings)
}

async fn deletes(sides: &Sides, plan: &Plan, dry_run: bool) -> Result<Vec<Finding>> {
    let source = &sides.source.0;
    let guarded = |object: &&Object| {
        source.admission.may_refuse_delete(object) && !object.has(Trait::DeletableOnceUnused)
    };
    let refused = refused_deletes(&source.api, plan.leaving().filter(guarded).cloned().collect()).await?;
    let finding = |(object, reason): (Object, String)| {
        let finding = admission::refused_delete(&object, &reason);
        let message =
            format!("{} (the move asks again with delete-for-move, before it commits)", finding.message);
        let finding = Finding { message, ..finding };
        (!admission::ends_once_marked(&object, &reason))
            .then(|| if dry_run { finding } else { finding.softened() })
    };
    Ok(refused.into_iter().filter_map(finding).collect())
}

async fn create(api: &Api, target: &Target, source: &Object) -> Result<Vec<Finding>> {
    let wanted =
        content::copy(source, source, source.owners().map(|owner| owner.0.clone()).collect(), Map::new());
    let in_place = !target.missing_namespaces().any(|missing| missing == &source.key.namespace);
    if !in_place && source.key.group.is_empty() {
        return Ok(Vec::new());
    }
    let wanted = if in_place { wanted } else { wanted.with_metadata("namespace", STAND_IN) };
    let by_schema = |reason: &str| {
        reason.contains("strict decoding error")
            || (reason.contains(" is invalid") && !reason.contains("denied"))
    };
    match api.probe_create(&wanted).await {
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

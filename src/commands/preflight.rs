//! Gathers what the checks need, and runs them all.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::survey::{self, Survey};
use super::trial;
use crate::api::{Error, Fault, Side};
use crate::check::{
    Check, Finding, acceptance, compatibility, conflicts, gitops, rbac, readiness, rollouts, webhooks,
};
use crate::cli::args::Options;
use crate::discover::{self, OutsideOwners, Source, Target, probes};
use crate::journal::State;
use crate::model::marks::Brand;
use crate::model::{Catalog, Object};
use crate::plan::{Plan, Unit};

pub struct Sides {
    pub source: (Survey, Source),
    /// A dry run may have none.
    pub target: Option<(Survey, Target)>,
    pub unsteady: Vec<Error>,
    /// Whether the user may do anything, on the source and on the target.
    pub almighty: [bool; 2],
}

impl Sides {
    fn denied(&self) -> impl Iterator<Item = &Error> {
        let target =
            self.target.iter().flat_map(|(survey, target)| survey.denied.iter().chain(&target.denied.0));
        self.source.0.denied.iter().chain(&self.source.1.denied.0).chain(target)
    }

    pub fn is_readable(&self) -> bool {
        self.denied().next().is_none()
    }
}

/// Every finding, the worst first.
pub async fn check(
    options: &Options,
    sides: &mut Sides,
    whole: &Plan,
    namespace: &str,
) -> Result<Vec<Finding>> {
    // A committed unit only goes forward, whatever a check would say.
    let journal = &sides.source.0.journal;
    let undecided =
        |unit: &&Unit| journal.unit(&unit.name).is_none_or(|record| record.state == State::Started);
    let plan = &Plan { units: whole.units.iter().filter(undecided).cloned().collect(), ..whole.clone() };
    if let Some((survey, target)) = &mut sides.target {
        target.read_for(&survey.api, namespace, plan).await?;
    }
    let sides = &*sides;

    // What cannot be read would be left behind, or overlooked on the target.
    let mut findings: Vec<_> =
        sides.denied().map(|error| rbac::denial(error.to_string()).unskippable()).collect();
    findings.extend(sides.unsteady.iter().map(|error| {
        let message = format!("the {} does not answer steadily: {}", error.side, error.fault);
        Check::ApiStable.error(message, "wait until its API server has settled")
    }));
    findings.extend(of_source(sides, plan));
    let (permissions, hooks, syncers, target) = tokio::try_join!(
        permissions(sides, plan, namespace),
        hooks(sides, plan),
        syncers(sides, plan),
        of_target(sides, plan, namespace)
    )?;
    let hooks_answer = !hooks.iter().any(Finding::blocks);
    findings.extend([permissions, hooks, syncers, target].concat());
    findings.extend(trial::run(options, sides, plan, hooks_answer).await?);

    let mut findings: Vec<_> =
        findings.into_iter().map(|finding| finding.unless_skipped(&options.skip_check)).collect();
    findings.sort();
    findings.dedup();
    Ok(findings)
}

fn of_source(sides: &Sides, plan: &Plan) -> Vec<Finding> {
    let journal = &sides.source.0.journal;
    let unstarted: Vec<_> =
        plan.units.iter().filter(|unit| journal.unit(&unit.name).is_none()).cloned().collect();
    let mut findings: Vec<_> = unstarted.iter().flat_map(readiness::unit).collect();
    findings.extend(
        plan.shared_objects()
            .filter(|_| !unstarted.is_empty() || journal.is_empty())
            .filter_map(readiness::deleting),
    );
    findings.extend(rollouts::plan(&Plan { units: unstarted, ..plan.clone() }, Timestamp::now()));
    findings.extend(compatibility::left_behind(plan));
    findings
}

async fn of_target(sides: &Sides, plan: &Plan, namespace: &str) -> Result<Vec<Finding>> {
    let ((source, found), Some((survey, target))) = (&sides.source, &sides.target) else {
        return Ok(Vec::new());
    };
    if !target.denied.0.is_empty() {
        return Ok(Vec::new());
    }
    let mut findings = compatibility::providers(found.inventory.as_deref(), target.inventory.as_deref());
    findings.extend(compatibility::kinds(plan, &target.catalog));
    findings.extend(compatibility::namespaces(&target.namespaces));

    let header = survey::header(Some(source), Some(survey)).unwrap_or_default();
    let shared: BTreeSet<_> = plan.shared_objects().map(|object| &object.key).collect();
    let namesakes =
        conflicts::namesakes(plan, &target.snapshot, &Brand::shared(&source.identity, namespace), |object| {
            header.spares(object)
        });
    let conflict = |(object, existing): (&Object, &Object)| {
        conflicts::conflict(object, existing, shared.contains(&object.key))
    };
    findings.extend(namesakes.into_iter().filter_map(conflict));

    let planned: BTreeSet<_> = plan.objects().map(Object::uid).collect();
    let outside = OutsideOwners::new(survey.api.clone());
    let references = plan.objects().flat_map(|object| object.owners().map(move |owner| (object, owner)));
    let lookups =
        references.filter(|(_, owner)| !planned.contains(owner.uid())).map(async |(object, owner)| {
            match outside.find(owner, &object.key.namespace).await {
                Ok(namesake) => Ok(namesake.is_none().then(|| acceptance::dropped_owner(object, owner))),
                Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                    Ok(Some(rbac::denial(error.to_string())))
                }
                Err(error) => Err(error),
            }
        });
    findings.extend(futures::future::try_join_all(lookups).await?.into_iter().flatten());
    Ok(findings)
}

async fn permissions(sides: &Sides, plan: &Plan, namespace: &str) -> Result<Vec<Finding>> {
    let mut asked = vec![(&sides.source.0, rbac::on_source(plan, namespace))];
    if let Some((survey, target)) = &sides.target {
        let kinds: Vec<_> =
            sides.source.1.catalog.kinds().filter(|kind| target.catalog.serves(kind)).cloned().collect();
        asked.push((
            survey,
            rbac::on_target(plan, namespace, &kinds, target.missing_namespaces().next().is_some()),
        ));
    }
    let mut findings = Vec::new();
    for ((survey, needed), _) in asked.into_iter().zip(sides.almighty).filter(|(_, almighty)| !almighty) {
        let missing = probes::missing_permissions(&survey.api, needed).await?;
        findings.extend(rbac::findings(&survey.api.side.to_string(), missing));
    }
    Ok(findings)
}

async fn hooks(sides: &Sides, plan: &Plan) -> Result<Vec<Finding>> {
    let (survey, source) = &sides.source;
    let namespaces =
        survey.namespace.iter().map(|found| (found.key.name.clone(), Some(found.clone()))).collect();
    let mut findings = hooks_of(survey, &source.catalog, plan.leaving().collect(), &namespaces).await?;
    if let Some((survey, target)) = &sides.target {
        findings
            .extend(hooks_of(survey, &target.catalog, plan.objects().collect(), &target.namespaces).await?);
    }
    Ok(findings)
}

async fn hooks_of(
    survey: &Survey,
    catalog: &Catalog,
    objects: Vec<&Object>,
    namespaces: &BTreeMap<String, Option<Object>>,
) -> Result<Vec<Finding>> {
    let side = survey.api.side;
    let operations: &[_] = if side == Side::Source { &["UPDATE", "DELETE"] } else { &["CREATE", "UPDATE"] };
    let labels = |(name, found): (&String, &Option<Object>)| {
        let labels = found.as_ref().map(|found| found.metadata()["labels"].clone());
        (name.clone(), labels.unwrap_or_else(|| json!({ "kubernetes.io/metadata.name": name })))
    };
    let hooks = webhooks::hit(
        &survey.admission,
        catalog,
        &objects,
        operations,
        &namespaces.iter().map(labels).collect(),
    );
    let backends =
        discover::admission::backends(&survey.api, hooks.iter().map(|hook| hook.service.clone()).collect())
            .await?;
    let mut findings = webhooks::findings(&side.to_string(), &hooks, &backends);
    if survey.admission.hidden {
        let message = format!("the {side}'s webhooks were not checked: RBAC hides them");
        findings.push(Check::Webhook.warning(message, "allow listing webhook configurations"));
    }
    Ok(findings)
}

async fn syncers(sides: &Sides, plan: &Plan) -> Result<Vec<Finding>> {
    let claims = gitops::claims(plan.leaving());
    let syncers = discover::gitops::syncers(&sides.source.0.api, &claims.keys().cloned().collect()).await?;
    Ok(gitops::findings(&claims, &syncers))
}

//! Gathers what the checks need, and runs them all.

mod destination;
mod hooks;
mod restoring;
mod retry;
mod trial;

use std::time::Duration;

use anyhow::Result;
pub use destination::Destination;
use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
pub use restoring::{Prepared, Restoring};
pub use retry::{Retry, Verdict};

use super::sides;
use crate::api::{Api, Error, Fault};
use crate::check::left_behind::Of;
use crate::check::rbac::Permission;
use crate::check::{
    Check, Finding, fence, gitops, hosts, left_behind, others, provider_ids, providers, rbac, readiness,
    references, rollouts, wholeness, workload,
};
use crate::discover::{self, Source, Survey, probes};
use crate::execute::Session;
use crate::flags::Options;
use crate::journal::Journal;
use crate::model::Object;
use crate::model::capi::ADDRESS_CLAIM;
use crate::plan::{Pins, Plan, Unit};
use crate::protocol::{Header, State};
use crate::sync::Locked;

#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    /// End after the preflight, and pass over a run that has begun.
    Check,
    Execute,
}

pub struct Sides {
    pub source: Survey,
    /// On the source.
    pub found: Source,
    /// A dry run may have none.
    pub target: Option<Destination>,
    pub unsteady: Option<Finding>,
    /// Whether the user may do anything on the source.
    pub is_admin: bool,
}

impl Sides {
    pub fn surveys(&self) -> Vec<&Survey> {
        [&self.source].into_iter().chain(self.target.iter().map(|target| &target.survey)).collect()
    }

    fn denied(&self) -> impl Iterator<Item = &Error> {
        self.source.denied.iter().chain(&self.found.denied.0)
    }

    pub fn is_readable(&self) -> bool {
        self.denied().chain(self.target.iter().flat_map(Destination::denied)).next().is_none()
    }
}

pub async fn unsteady(session: &Session, api: &Api) -> Option<Finding> {
    let window = if session.skips(Check::ApiStable) { Duration::ZERO } else { session.settings.stable_for };
    let error = api
        .common
        .recently("steady", probes::steady(api, window, api.client.limits().retry_budget))
        .await
        .err()?;
    let message = format!("the {} does not answer steadily: {}", error.side, error.fault);
    Some(Check::ApiStable.error(message, "wait until its API server has settled"))
}

/// What cannot be read would be left behind, or overlooked on the target.
pub fn denial(error: &Error) -> Finding {
    rbac::denial(error.to_string()).unskippable()
}

/// The worst first.
pub fn sorted(session: &Session, findings: Vec<Finding>) -> Vec<Finding> {
    let mut findings: Vec<_> =
        findings.into_iter().map(|found| found.unless_skipped(&session.settings.skipped)).collect();
    findings.sort();
    findings.dedup();
    findings
}

/// A committed unit only goes forward, whatever a check would say.
pub fn undecided(plan: &Plan, journal: &Journal) -> Plan {
    let undecided =
        |unit: &&Unit| journal.unit(&unit.name).is_none_or(|record| record.state == State::Started);
    Plan { units: plan.units.iter().filter(undecided).cloned().collect(), ..plan.clone() }
}

/// Every finding on a move.
pub async fn check(
    options: &Options,
    session: &Session,
    sides: &mut Sides,
    (whole, pins): (&Plan, &Pins),
    namespace: &str,
) -> Result<Vec<Finding>> {
    let plan = &undecided(whole, &sides.source.journal);
    if let Some(target) = &mut sides.target {
        target.read_for(namespace, plan).await?;
    }
    let sides = &*sides;
    let Sides { source, found, .. } = sides;
    let on_target = async {
        let Some(target) = &sides.target else { return Ok(Vec::new()) };
        let earlier = sides::header(Some(source), Some(&target.survey)).unwrap_or_default();
        target
            .check(session, plan, namespace, &Header { source: source.identity.clone(), ..earlier }, found)
            .await
    };
    let namespaces =
        source.namespace.iter().map(|found| (found.key.name.clone(), Some(found.clone()))).collect();
    let (permissions, hooks, syncers, pools, workloads, target) = tokio::try_join!(
        permissions(sides, plan, namespace),
        hooks::check(source, &found.catalog, plan.leaving().collect(), &namespaces),
        syncers(&source.api, plan),
        pools(sides, whole),
        workloads(session, sides, plan),
        on_target
    )?;
    let mut findings =
        [permissions, hooks, syncers, pools, workloads, target, of_source(sides, whole, plan, pins)].concat();
    findings.extend(sides.denied().map(denial).chain(sides.unsteady.clone()));
    findings.extend(trial::run(options, sides, plan, &findings).await?);
    Ok(sorted(session, findings))
}

fn of_source(sides: &Sides, whole: &Plan, plan: &Plan, pins: &Pins) -> Vec<Finding> {
    let (journal, found) = (&sides.source.journal, &sides.found);
    let mut fresh = plan.clone();
    fresh.units.retain(|unit| journal.unit(&unit.name).is_none());
    if fresh.units.is_empty() && !journal.is_empty() {
        fresh.shared.clear();
    }
    let of_unit =
        |unit: Unit| [readiness::unit(&unit), rollouts::expiring_certificates(&unit, Timestamp::now())];
    let unseen = |error: &String| {
        let message = format!("{error}; a Cluster there may need what this move would delete");
        Check::OtherKind.error(message, "repair that API").unskippable()
    };
    let mut findings = [
        found.unseen_clusters.iter().map(unseen).collect(),
        fresh.units.iter().map(Unit::thawed).flat_map(of_unit).flatten().collect(),
        fresh.shared_objects().filter_map(readiness::deleting).collect(),
        fresh.objects().flat_map(providers::refusals).collect(),
        rollouts::classes(&fresh),
        references::parted_units(&fresh, pins),
        providers::managed_twice(plan),
        hosts::on_both_sides(&fresh),
        plan.units.iter().flat_map(hosts::endangered_by_pause).collect(),
        provider_ids::with_uids(&fresh),
        providers::named_after_uid(&fresh),
        others::findings(plan, &found.snapshot, &found.others),
        left_behind::findings(whole, found.seen(), Of::Move),
    ]
    .concat();
    if found.denied.0.is_empty() {
        let lacks = wholeness::lacks(&fresh, &found.snapshot);
        findings.extend(
            lacks.iter().map(|lack| lack.finding("the source", "restore it, or correct the reference")),
        );
    }
    findings
}

async fn permissions(sides: &Sides, plan: &Plan, namespace: &str) -> Result<Vec<Finding>> {
    let needed = if sides.is_admin { Vec::new() } else { rbac::on_source(plan, namespace) };
    let missing = probes::missing_permissions(&sides.source.api, needed);
    let fence = if sides.is_admin { Vec::new() } else { rbac::for_fence() };
    let (missing, unfenced) =
        tokio::try_join!(async { Ok(missing.await?) }, unfenced(&sides.source, fence, plan.leaving()))?;
    Ok([rbac::findings("source", missing), unfenced].concat())
}

/// Warns if a side cannot be fenced while `removed` are deleted there. `needed` is what to ask RBAC for.
async fn unfenced(
    side: &Survey,
    needed: Vec<Permission>,
    removed: impl Iterator<Item = &Object>,
) -> Result<Vec<Finding>> {
    let reason = if !probes::missing_permissions(&side.api, needed).await?.is_empty() {
        "this user may not manage ValidatingAdmissionPolicies"
    } else if side.admission.policies.is_none() {
        "it serves no ValidatingAdmissionPolicies, or this user may not list them"
    } else {
        return Ok(Vec::new());
    };
    Ok(fence::missing(&side.api.side.to_string(), reason, removed))
}

async fn syncers(source: &Api, plan: &Plan) -> Result<Vec<Finding>> {
    let claims = gitops::claims(plan.leaving());
    let syncers = discover::gitops::syncers(source, &claims.keys().cloned().collect()).await?;
    Ok(gitops::findings(&claims, &syncers))
}

async fn pools(sides: &Sides, plan: &Plan) -> Result<Vec<Finding>> {
    let Sides { source, found, .. } = sides;
    let is_global = |pool| found.snapshot.referent(pool).is_some_and(|pool| !pool.kind.namespaced);
    let claims =
        found.catalog.named(ADDRESS_CLAIM).filter(|_| plan.objects().flat_map(Object::pools).any(is_global));
    let mut far =
        match futures::future::OptionFuture::from(claims.map(|kind| source.api.list(kind, None, ""))).await {
            Some(Err(error)) if matches!(error.fault, Fault::Forbidden(_)) => {
                return Ok(vec![rbac::denial(error.to_string())]);
            }
            listed => listed.transpose()?.unwrap_or_default(),
        };
    far.retain(|claim| found.snapshot.get(&claim.key).is_none());
    Ok(references::split_pools(plan, found.snapshot.iter().chain(&far)))
}

/// Notes each workload cluster's health, if the move is to be verified.
async fn workloads(session: &Session, sides: &Sides, plan: &Plan) -> Result<Vec<Finding>> {
    let waits = sides.target.as_ref().is_some_and(|target| target.waits(session));
    let verifies = |cluster: &&Object| {
        (waits || session.settings.watches_or_records()) && !session.skips_for(Check::Workload, &cluster.key)
    };
    let read = async |cluster: &Object| match discover::workload::read(
        &sides.source.api,
        &cluster.key,
        Duration::ZERO,
    )
    .await
    {
        Ok(found) => {
            let findings = found.before(&cluster.key);
            session.workloads.locked().insert(cluster.key.clone(), found);
            findings
        }
        Err(error) => vec![workload::unreadable(&cluster.key, &error).softened()],
    };
    let reads = stream::iter(plan.clusters().filter(verifies)).map(read);
    Ok(reads.buffer_unordered(discover::workload::SIDE_BY_SIDE).concat().await)
}

//! Gathers what the checks need, and runs them all.

mod destination;
pub mod gitops;
mod hooks;
mod restoring;
mod trial;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use destination::{Destination, Provenance};
use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
pub use restoring::Restoring;

use super::fleet::Member;
use crate::api::{Api, Error, Fault};
use crate::check::left_behind::Of;
use crate::check::rbac::Permission;
use crate::check::{
    Check, Finding, fence, hosts, identity, left_behind, others, provider_ids, providers, rbac, readiness,
    references, rollouts, ties, wholeness, workload,
};
use crate::discover::{self, Source, Survey, probes, twins};
use crate::execute::Session;
use crate::journal::Journal;
use crate::model::capi::{self, ADDRESS_CLAIM};
use crate::model::table::Table;
use crate::model::{Key, Object, Side};
use crate::plan::{Pins, Plan, Unit};
use crate::protocol::{Header, State};
use crate::sync::Locked;

/// The source before anything is written to it.
pub struct Departure {
    pub survey: Survey,
    pub found: Source,
    unsteady: Option<Finding>,
    /// Whether the user may do anything.
    is_admin: bool,
}

impl Departure {
    /// For work that runs no preflight.
    pub fn of(survey: Survey, found: Source) -> Self {
        Self { survey, found, unsteady: None, is_admin: false }
    }

    pub async fn read(session: &Session, api: &Arc<Api>, namespace: &str, table: &Table) -> Result<Self> {
        let more = async {
            let (found, unsteady, is_admin) = tokio::join!(
                Source::read(api, namespace, table),
                unsteady(session, api),
                probes::may_do_anything(api)
            );
            Ok((Source { is_for_move: true, ..found? }, unsteady, is_admin?))
        };
        let (survey, (found, unsteady, is_admin)) =
            Survey::read(api, namespace, &session.ledger, more).await?;
        Ok(Self { survey, found, unsteady, is_admin })
    }

    pub fn denied(&self) -> impl Iterator<Item = &Error> {
        self.survey.denied.iter().chain(&self.found.denied.0)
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

/// Every finding on a move. A dry run may have no target. `earlier` is the header of the run that began it.
pub async fn check(
    member: &Member<'_>,
    source: &Departure,
    mut target: Option<&mut Destination>,
    (whole, pins): (&Plan, &Pins),
    earlier: Option<Header>,
) -> Result<Vec<Finding>> {
    let (session, namespace, Departure { survey, found, .. }) = (&member.session, member.namespace(), source);
    let plan = &undecided(whole, &survey.journal);
    let mut twins = Vec::new();
    if let Some(target) = &mut target {
        let api = target.survey.api.clone();
        ((), twins) =
            tokio::try_join!(target.read_for(namespace, plan), under_other_names(&api, found, plan))?;
    }
    let target = target.as_deref();
    let on_target = async {
        let Some(target) = target else { return Ok(Vec::new()) };
        let header = Header { source: survey.identity.clone(), ..earlier.unwrap_or_default() };
        target.check(session, plan, namespace, &header, Provenance::of_source(survey, found)).await
    };
    let namespaces =
        survey.namespace.iter().map(|found| (found.key.name.clone(), Some(found.clone()))).collect();
    let (permissions, hooks, pools, workloads, on_target) = tokio::try_join!(
        permissions(source, plan, namespace),
        hooks::check(survey, &found.catalog, plan.leaving().collect(), &namespaces),
        pools(source, whole),
        workloads(session, source, target, plan),
        on_target
    )?;
    let on_source = of_source(source, whole, plan, pins);
    let mut findings = [permissions, hooks, pools, workloads, on_target, twins, on_source].concat();
    findings.extend(source.denied().map(denial).chain(source.unsteady.clone()));
    findings.extend(trial::run(member.options, survey, target, plan, &findings).await?);
    Ok(sorted(session, findings))
}

/// What would keep a `retire` from removing the plan's objects from the source, or undo its work.
pub async fn of_removal(member: &Member<'_>, source: &Departure, plan: &Plan) -> Result<Vec<Finding>> {
    let (permissions, gitops) =
        tokio::try_join!(permissions(source, plan, member.namespace()), gitops::of_source(member, plan))?;
    let mut findings =
        [permissions, gitops, others::findings(plan, &source.found.snapshot, &source.found.others)].concat();
    findings.extend(source.denied().map(denial).chain(source.unsteady.clone()));
    Ok(findings)
}

/// The target may run a Cluster already, as after a restore with --to-namespace. No conflict of names shows that.
async fn under_other_names(target: &Api, source: &Source, plan: &Plan) -> Result<Vec<Finding>> {
    let wanted = plan.clusters().map(|cluster| cluster.key.clone()).collect();
    let twins = twins::find(target, &source.snapshot, &wanted, &wanted).await?;
    let finding = |(key, twin): &(Key, Object)| match source.snapshot.get(key) {
        // In the words of the last reading of both sides, so that it is one error.
        Some(original) if !capi::is_paused(original) && !capi::is_paused(twin) => {
            identity::runs_twice(original, twin)
        }
        _ => identity::two_managers(key, twin, Side::Target),
    };
    Ok(twins.iter().map(finding).collect())
}

fn of_source(source: &Departure, whole: &Plan, plan: &Plan, pins: &Pins) -> Vec<Finding> {
    let (journal, found) = (&source.survey.journal, &source.found);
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
        hosts::on_both_sides(&fresh),
        hosts::forsaken(&fresh, whole, found.seen()),
        ties::findings(&fresh),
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

async fn permissions(source: &Departure, plan: &Plan, namespace: &str) -> Result<Vec<Finding>> {
    let needed = if source.is_admin { Vec::new() } else { rbac::on_source(plan, namespace) };
    let missing = probes::missing_permissions(&source.survey.api, needed);
    let fence = if source.is_admin { Vec::new() } else { rbac::for_fence() };
    let (missing, unfenced) =
        tokio::try_join!(async { Ok(missing.await?) }, unfenced(&source.survey, fence, plan.leaving()))?;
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

async fn pools(source: &Departure, plan: &Plan) -> Result<Vec<Finding>> {
    let Departure { survey, found, .. } = source;
    let is_global = |pool| found.snapshot.referent(pool).is_some_and(|pool| !pool.kind.namespaced);
    let mut far = Vec::new();
    if let Some(kind) = found.catalog.named(ADDRESS_CLAIM)
        && plan.objects().flat_map(Object::pools).any(is_global)
    {
        far = match survey.api.list(kind, None, "").await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                return Ok(vec![rbac::denial(error.to_string())]);
            }
            listed => listed?,
        };
    }
    far.retain(|claim| found.snapshot.get(&claim.key).is_none());
    Ok(references::split_pools(plan, found.snapshot.iter().chain(&far)))
}

/// Notes each workload cluster's health, if the move is to be verified.
async fn workloads(
    session: &Session,
    source: &Departure,
    target: Option<&Destination>,
    plan: &Plan,
) -> Result<Vec<Finding>> {
    let waits = target.is_some_and(|target| target.waits(session));
    let verifies = |cluster: &&Object| {
        (waits || session.settings.watches_or_records()) && !session.skips_for(Check::Workload, &cluster.key)
    };
    let read = async |cluster: &Object| match discover::workload::read(
        &source.survey.api,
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

//! The comparison of Machines and Nodes for many Clusters at once: in a dry run, under `--hold`, in `verify`, and
//! before a restore unpauses the first of several that share hosts or pools.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream};

use super::connections;
use crate::api::Api;
use crate::check::baseline::Baseline;
use crate::check::nodes::{Allocations, Comparison};
use crate::check::{Check, identity};
use crate::discover::{self, Denied, Source, workload};
use crate::execute::Session;
use crate::execute::nodes::{Comparer, Stakes};
use crate::flags::Options;
use crate::journal::Journal;
use crate::model::{Key, Object};
use crate::plan::{Pins, Plan, Unit};
use crate::protocol::Stage;

/// Takes each Cluster from the first of `plans` that has it. Returns whether all of them may run.
pub async fn compare(
    options: &Options,
    session: &Session,
    saved: &[Baseline],
    plans: &[&Plan],
    stakes: Stakes,
) -> bool {
    let mut may_all_run = true;
    for (comparer, comparison, before) in read(options, session, saved, plans, stakes).await {
        may_all_run &= comparer.report(&comparison, before);
    }
    may_all_run
}

/// The Clusters that have, or may have, a Node whose host or address the backup takes to be free.
pub async fn with_unknown_servers(
    options: &Options,
    session: &Session,
    saved: &[Baseline],
    plans: &[&Plan],
) -> Vec<Key> {
    let mut clusters = Vec::new();
    for (_, comparison, _) in read(options, session, saved, plans, Stakes::Looking).await {
        if (comparison.has_unknown_server() || comparison.is_blind)
            && !session.skips_for(Check::Nodes, &comparison.cluster)
        {
            clusters.push(comparison.cluster);
        }
    }
    clusters
}

async fn read<'a>(
    options: &Options,
    session: &'a Session,
    saved: &'a [Baseline],
    plans: &[&Plan],
    stakes: Stakes,
) -> Vec<(Comparer<'a>, Comparison, &'a Baseline)> {
    let hands_out = plans.iter().any(|plan| Allocations::of(plan) == Allocations::InTheBackup);
    let allocations = if hands_out { Allocations::InTheBackup } else { Allocations::Elsewhere };
    let read = async |before: &'a Baseline| {
        let find = |unit: &Unit| unit.clusters().find(|cluster| cluster.key.name == before.cluster).cloned();
        let (plan, unit, cluster) = plans
            .iter()
            .find_map(|plan| plan.units.iter().find_map(|unit| Some((plan, unit, find(unit)?))))?;
        let objects: Vec<&Object> = unit.members.iter().chain(plan.shared_objects()).collect();
        let namespace = options.scope.to_namespace.as_ref().unwrap_or(&cluster.key.namespace).clone();
        let comparer =
            Comparer { session, limits: connections::limits(options), namespace, stakes, allocations };
        let comparison = comparer.read(&cluster, &objects, before).await;
        Some((comparer, comparison, before))
    };
    let all: Vec<_> = stream::iter(saved).map(read).buffer_unordered(workload::SIDE_BY_SIDE).collect().await;
    all.into_iter().flatten().collect()
}

/// Those of these Clusters that the target has whole, held or running. Their operator may have put them right.
pub async fn restored(
    session: &Session,
    target: Option<&Arc<Api>>,
    namespace: &str,
    saved: &[Baseline],
) -> Result<Plan> {
    let Some(target) = target else { return Ok(Plan::default()) };
    let clusters = Denied::default().or_empty(discover::clusters(target, Some(namespace)).await)?;
    let is_saved = |found: &Object| saved.iter().any(|baseline| baseline.cluster == found.key.name);
    if !clusters.iter().flatten().any(is_saved) {
        return Ok(Plan::default());
    }
    let stored = Denied::default().or_empty(Journal::stored(target, namespace).await)?;
    let journal = Journal::new(target, namespace, stored, &Arc::default())?;
    let (_, mut restored) = on_target(session, target, namespace, saved).await?;
    restored.units.retain(|unit| journal.stage(&unit.name) != Stage::Started);
    Ok(restored)
}

/// Whether the target has each Cluster of a backup's plan, whole.
pub async fn has_all(session: &Session, target: &Arc<Api>, namespace: &str, saved: &Plan) -> Result<bool> {
    let (found, plan) = on_target(session, target, namespace, &Baseline::all_of(saved)).await?;
    Ok(identity::are_restored(saved, &plan, &found.snapshot))
}

/// What the target has of these Clusters.
pub async fn on_target(
    session: &Session,
    target: &Arc<Api>,
    namespace: &str,
    saved: &[Baseline],
) -> Result<(Source, Plan)> {
    let chosen: BTreeSet<_> = saved.iter().map(|baseline| baseline.cluster.clone()).collect();
    let mut found = Source::read(target, namespace, &session.table).await?;
    let plan = found.plan(target, namespace, &Pins { chosen: Some(chosen), ..Pins::default() }).await?;
    Ok((found, plan))
}

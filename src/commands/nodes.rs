//! The comparison of Machines and Nodes for the commands that unpause nothing: a dry run, `--hold` and `verify`.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream};

use super::connections;
use crate::api::Api;
use crate::check::baseline::Baseline;
use crate::discover::{Source, workload};
use crate::execute::Session;
use crate::execute::nodes::{Comparer, Stakes};
use crate::flags::Options;
use crate::model::Object;
use crate::plan::{Pins, Plan, Unit};

/// Takes each Cluster from the first of `plans` that has it. Returns whether all of them may run.
pub async fn compare(
    options: &Options,
    session: &Session,
    saved: &[Baseline],
    plans: &[&Plan],
    stakes: Stakes,
) -> bool {
    let compare = async |before: &Baseline| {
        let find = |unit: &Unit| unit.clusters().find(|cluster| cluster.key.name == before.cluster).cloned();
        let found =
            plans.iter().find_map(|plan| plan.units.iter().find_map(|unit| Some((plan, unit, find(unit)?))));
        let Some((plan, unit, cluster)) = found else { return true };
        let objects: Vec<&Object> = unit.members.iter().chain(plan.shared_objects()).collect();
        let namespace = options.scope.to_namespace.as_ref().unwrap_or(&cluster.key.namespace).clone();
        let comparer = Comparer { session, limits: connections::limits(options), namespace, stakes };
        comparer.compare(&cluster, &objects, before).await.1
    };
    let verdicts = stream::iter(saved).map(compare).buffer_unordered(workload::SIDE_BY_SIDE);
    verdicts.fold(true, async |all, may_run| all && may_run).await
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

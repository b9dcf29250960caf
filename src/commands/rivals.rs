//! Before a restore writes anything: who else may run its Clusters, or use their hosts and addresses.

use std::collections::BTreeSet;

use anyhow::Result;

use super::parts::Part;
use super::{Connections, nodes};
use crate::backup::Saved;
use crate::check::baseline::Baseline;
use crate::check::nodes::Allocations;
use crate::check::stocks::{self, Stocks};
use crate::check::{Check, Finding, identity};
use crate::discover::twins;
use crate::execute::Session;
use crate::flags::Options;
use crate::model::capi::CLUSTER;
use crate::model::{Key, Object, Side};
use crate::protocol::Header;
use crate::repository::{Claimant, Pulse, Repository};

/// The saved Clusters of the scope.
pub fn wanted<'a>(options: &Options, saved: &'a Saved, parts: &[Part]) -> Vec<&'a Object> {
    let is_wanted = |cluster: &&Object| {
        options.scope.chooses(cluster) && parts.iter().any(|part| part.namespace == cluster.key.namespace)
    };
    saved.objects.of(CLUSTER).filter(is_wanted).collect()
}

/// The Clusters of the scope that the old source runs, or that the target runs under another name.
pub async fn other_managers(
    options: &Options,
    connections: &Connections,
    saved: &Saved,
    parts: &[Part],
) -> Result<Vec<Finding>> {
    let wanted: BTreeSet<_> =
        wanted(options, saved, parts).iter().map(|cluster| cluster.key.clone()).collect();
    let place = |key: &Key| {
        Key::new(CLUSTER, options.scope.to_namespace.as_ref().unwrap_or(&key.namespace), &key.name)
    };
    let mut findings = Vec::new();
    if let Some(target) = &connections.target {
        let twins = twins::find(target, &saved.objects, &wanted, &wanted.iter().map(place).collect()).await?;
        findings.extend(twins.iter().map(|(key, twin)| identity::two_managers(key, twin, Side::Target)));
    }
    if let Some(source) = &connections.source {
        findings.extend(twins::on_old_source(source, &saved.objects, &wanted).await);
    }
    Ok(findings)
}

/// `begun` are the target's headers, in which a standby has noted the followers that it has seen fall silent.
pub fn claimant_of<'r>(repository: &'r Repository, manager: String, begun: &[Header]) -> Claimant<'r> {
    let silent = begun.iter().flat_map(|header| &header.standby).flat_map(|standby| standby.silent.clone());
    Claimant { repository, manager, pulse: Pulse::new(repository, silent.collect()) }
}

/// The managers that the repository knows of. A restore that only `holds` waits for no follower.
pub async fn known_managers(
    claimant: &Claimant<'_>,
    session: &Session,
    clusters: Vec<&Object>,
    holds: bool,
) -> Vec<Finding> {
    let clusters: Vec<_> = clusters.iter().map(|cluster| (&cluster.key, cluster.uid())).collect();
    let mut findings = claimant.earlier_claims(&clusters).await;
    for (key, uid) in clusters {
        if !holds && !session.skips_for(Check::TwoManagers, key) {
            findings.extend(claimant.live_follower(key, uid).await);
        }
    }
    findings
}

/// Looks at the Nodes of all Clusters that share hosts or a pool, whether or not they were chosen.
pub async fn rivals_of_stale(
    options: &Options,
    session: &Session,
    connections: &Connections,
    saved: &Saved,
    parts: &[Part],
) -> Result<Vec<Finding>> {
    if !saved.objects.iter().any(Allocations::shows_in) {
        return Ok(Vec::new());
    }
    if let [only] = parts {
        connections.at(only.clone(), options, session)?;
    }
    let plans: Vec<_> =
        parts.iter().map(|part| (&part.namespace, saved.plan(&part.namespace, None).1)).collect();
    let mut stocks = Stocks::default();
    for unit in plans.iter().flat_map(|(_, plan)| &plan.units) {
        stocks.add(unit, &saved.objects);
    }
    let mut findings = Vec::new();
    for (namespace, plan) in &plans {
        let mut baselines = Baseline::all_of(plan);
        baselines.retain(|own| !stocks.rivals_of(&Key::new(CLUSTER, namespace, &own.cluster)).is_empty());
        if baselines.is_empty() {
            continue;
        }
        let held = nodes::restored(session, connections.target.as_ref(), namespace, &baselines).await?;
        for stale in nodes::with_unknown_servers(options, session, &baselines, &[&held, plan]).await {
            findings
                .extend(stocks.rivals_of(&stale).into_iter().map(|rival| stocks::waits_for(rival, &stale)));
        }
    }
    Ok(findings)
}

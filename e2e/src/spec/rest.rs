//! Whether a Cluster is built and at rest, by its controllers' word. Each error says why not.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Kinds;
use crate::remote::{Remote, condition, is_terminating};
use crate::{id, items, text};

/// The Cluster, once its control plane answers. Its namespace has its name.
pub async fn initialized(kinds: &Kinds, management: &Remote, name: &str) -> Result<Value> {
    let cluster =
        management.get(kinds.named("Cluster")?, name, name).await?.context("there is no Cluster")?;
    let status = &cluster["status"];
    ensure!(
        status["initialization"]["controlPlaneInitialized"] == true || status["controlPlaneReady"] == true,
        "the control plane is not initialized"
    );
    Ok(cluster)
}

pub async fn at_rest(kinds: &Kinds, management: &Remote, name: &str) -> Result<()> {
    let cluster = initialized(kinds, management, name).await?;
    ensure!(cluster["spec"]["paused"] != true, "the Cluster is paused");
    is_idle(&cluster)?;

    let reference = &cluster["spec"]["controlPlaneRef"];
    let control_plane = management.get(kinds.of(reference)?, name, text(&reference["name"])).await?;
    is_idle(&control_plane.context("there is no control plane")?)?;

    let deployments = management.list(kinds.named("MachineDeployment")?, name).await?;
    let planned = items(&cluster["spec"]["topology"]["workers"]["machineDeployments"]);
    ensure!(deployments.len() >= planned.len(), "the topology has not made every MachineDeployment");
    deployments.iter().try_for_each(is_idle)?;

    for machine in management.list(kinds.named("Machine")?, name).await? {
        ensure!(machine["status"]["nodeRef"].is_object(), "{} has no node", id(&machine));
        is_idle(&machine)?;
    }
    Ok(())
}

fn is_idle(object: &Value) -> Result<()> {
    let (own, status) = (id(object), &object["status"]);
    ensure!(!is_terminating(object), "{own} is being deleted");
    let generation = &object["metadata"]["generation"];
    let is_behind = status.get("observedGeneration").is_some_and(|observed| observed != generation);
    ensure!(status.is_object() && !is_behind, "{own} has not been reconciled");
    for busy in ["Paused", "RollingOut", "ScalingUp", "ScalingDown"] {
        ensure!(condition(object, busy) != "True", "{own} reports {busy}");
    }
    if let Some(wanted) = object["spec"]["replicas"].as_u64() {
        let count = |field: &str| status[field].as_u64();
        let up_to_date = count("upToDateReplicas").or(count("updatedReplicas"));
        let counts = [count("replicas"), count("readyReplicas"), up_to_date].map(Option::unwrap_or_default);
        ensure!(
            counts == [wanted; 3],
            "{own} wants {wanted} replicas; existing, ready, up to date: {counts:?}"
        );
    }
    Ok(())
}

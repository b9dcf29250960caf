//! The controllers of a Cluster and of its health checks.

use anyhow::Result;
use serde_json::{Value, json};

use super::pass::Pass;
use super::topology;
use crate::remote::CLUSTER_NAME;

pub async fn reconcile(pass: &Pass) -> Result<Value> {
    let mut spec = pass.object["spec"].clone();
    if spec["topology"].is_object() {
        (spec["infrastructureRef"], spec["controlPlaneRef"]) = topology::reconcile(pass).await?;
    }
    let infrastructure = pass.follow(&spec["infrastructureRef"]).await?;
    let control_plane = pass.follow(&spec["controlPlaneRef"]).await?;
    pass.adopt(&infrastructure, &pass.object, true).await?;
    pass.adopt(&control_plane, &pass.object, true).await?;

    let provisioned = infrastructure["status"]["initialization"]["provisioned"] == true;
    let initialized = control_plane["status"]["initialization"]["controlPlaneInitialized"] == true;
    Ok(json!({
        "phase": if provisioned { "Provisioned" } else { "Provisioning" },
        "initialization": {"infrastructureProvisioned": provisioned, "controlPlaneInitialized": initialized},
    }))
}

/// Workers go first and the infrastructure last. The garbage collector takes the rest.
pub async fn delete(pass: &Pass) -> Result<bool> {
    for kind in ["MachineDeployment", "LabControlPlane", "Machine", "DevCluster"] {
        let mut members = pass.list(kind).await?;
        members.retain(|member| member["metadata"]["labels"][CLUSTER_NAME] == pass.cluster_name());
        if !pass.delete(&members).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// It only joins its Cluster and answers pauses: no Node of the lab ever falls ill.
pub async fn reconcile_health_check(pass: &Pass) -> Result<Value> {
    pass.adopt(&pass.object, &pass.cluster, false).await?;
    Ok(json!({}))
}

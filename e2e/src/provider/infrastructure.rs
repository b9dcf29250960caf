//! The controllers that build and destroy things in the datacenter.

use anyhow::Result;
use serde_json::{Value, json};

use super::machines::CONTROL_PLANE;
use super::pass::Pass;
use crate::remote::name_of;

/// What has been built is noted in the spec, since a move does not carry the status.
pub async fn reconcile_cluster(pass: &Pass) -> Result<Value> {
    let spec = &pass.object["spec"];
    if spec["controlPlaneEndpoint"].is_null() {
        let in_containers = spec["backend"]["docker"].is_object();
        let port = pass.datacenter.start_cluster(pass.cluster_name(), in_containers).await?.plane.port;
        let endpoint = json!({"host": "127.0.0.1", "port": port});
        pass.patch(&pass.object, json!({"spec": {"controlPlaneEndpoint": endpoint}})).await?;
    }
    Ok(json!({"initialization": {"provisioned": true}}))
}

pub async fn delete_cluster(pass: &Pass) -> Result<bool> {
    pass.datacenter.destroy_cluster(pass.cluster_name());
    Ok(true)
}

pub async fn reconcile_server(pass: &Pass) -> Result<Value> {
    if pass.object["spec"]["providerID"].is_null() {
        if pass.cluster["status"]["initialization"]["infrastructureProvisioned"] != true {
            return Ok(json!({}));
        }
        let is_worker = pass.object["metadata"]["labels"][CONTROL_PLANE].is_null();
        let role = if is_worker { "worker" } else { "control-plane" };
        let id = pass.datacenter.start_server(pass.cluster_name(), name_of(&pass.object), role).await?;
        pass.patch(&pass.object, json!({"spec": {"providerID": id}})).await?;
    }
    Ok(json!({"initialization": {"provisioned": true}}))
}

pub async fn delete_server(pass: &Pass) -> Result<bool> {
    pass.datacenter.destroy_server(pass.cluster_name(), name_of(&pass.object)).await?;
    Ok(true)
}

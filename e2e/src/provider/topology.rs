//! Builds a Cluster's objects from its ClusterClass, and keeps them in line with it.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::pass::{Pass, owner_reference, reference};
use crate::{items, text};

const DEPLOYMENT_NAME: &str = "topology.cluster.x-k8s.io/deployment-name";

pub async fn reconcile_class(pass: &Pass) -> Result<Value> {
    let spec = &pass.object["spec"];
    let workers = items(&spec["workers"]["machineDeployments"]).iter().map(|class| &class["infrastructure"]);
    let parts =
        [&spec["infrastructure"], &spec["controlPlane"], &spec["controlPlane"]["machineInfrastructure"]];
    for part in parts.into_iter().chain(workers).collect::<Vec<_>>() {
        pass.adopt(&pass.follow(&part["templateRef"]).await?, &pass.object, false).await?;
    }
    Ok(json!({"conditions": [{"type": "VariablesReady", "status": "True"}]}))
}

/// Returns the references to the infrastructure and to the control plane.
pub async fn reconcile(pass: &Pass) -> Result<(Value, Value)> {
    let (spec, name) = (&pass.object["spec"], pass.cluster_name());
    let topology = &spec["topology"];
    let class = pass.follow(&json!({"kind": "ClusterClass", "name": topology["classRef"]["name"]})).await?;
    let class = &class["spec"];

    let infrastructure = match pass.get("DevCluster", name).await? {
        Some(found) => found,
        None => {
            let wanted = content(&pass.follow(&class["infrastructure"]["templateRef"]).await?);
            put(pass, "DevCluster", name, None, wanted).await?
        }
    };

    let current = pass.get("LabControlPlane", name).await?;
    let in_use = current.as_ref().map(|plane| &plane["spec"]["machineTemplate"]["spec"]["infrastructureRef"]);
    let machines = rotate(pass, name, &class["controlPlane"]["machineInfrastructure"], in_use).await?;
    let mut wanted = content(&pass.follow(&class["controlPlane"]["templateRef"]).await?);
    wanted["replicas"] = topology["controlPlane"]["replicas"].clone();
    wanted["version"] = topology["version"].clone();
    wanted["machineTemplate"] = json!({"spec": {"infrastructureRef": machines}});
    let control_plane = put(pass, "LabControlPlane", name, current, wanted).await?;

    for workers in items(&topology["workers"]["machineDeployments"]) {
        let classes = items(&class["workers"]["machineDeployments"]);
        let class = classes.iter().find(|class| class["class"] == workers["class"]);
        reconcile_workers(pass, workers, class.context("the ClusterClass has no such workers")?).await?;
    }

    let references = (reference(&infrastructure), reference(&control_plane));
    if spec["controlPlaneRef"].is_null() {
        let spec = json!({"infrastructureRef": references.0, "controlPlaneRef": references.1});
        pass.patch(&pass.object, json!({ "spec": spec })).await?;
    }
    Ok(references)
}

async fn reconcile_workers(pass: &Pass, workers: &Value, class: &Value) -> Result<()> {
    let (cluster, labels) = (pass.cluster_name(), json!({ DEPLOYMENT_NAME: workers["name"] }));
    let name = format!("{cluster}-{}", text(&workers["name"]));
    let current = pass.get("MachineDeployment", &name).await?;
    let in_use =
        current.as_ref().map(|deployment| &deployment["spec"]["template"]["spec"]["infrastructureRef"]);
    let machine = json!({
        "clusterName": cluster,
        "version": pass.object["spec"]["topology"]["version"],
        "infrastructureRef": rotate(pass, &name, &class["infrastructure"], in_use).await?,
    });
    let wanted = json!({
        "clusterName": cluster, "replicas": workers["replicas"], "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": machine},
    });
    put(pass, "MachineDeployment", &name, current, wanted).await?;

    if let Some(checks) = class["healthCheck"].get("checks") {
        let wanted = json!({"clusterName": cluster, "selector": {"matchLabels": labels}, "checks": checks});
        put(pass, "MachineHealthCheck", &name, pass.get("MachineHealthCheck", &name).await?, wanted).await?;
    }
    Ok(())
}

/// A reference to the Cluster's own copy of a class's machine template. Any difference between
/// the two gives a new copy under a new name, and that is what rolls Machines.
async fn rotate(pass: &Pass, prefix: &str, part: &Value, in_use: Option<&Value>) -> Result<Value> {
    let original = pass.follow(&part["templateRef"]).await?;
    if let Some(in_use) = in_use
        && pass.follow(in_use).await?["spec"] == original["spec"]
    {
        return Ok(in_use.clone());
    }
    let copy = json!({"metadata": {"generateName": format!("{prefix}-")}, "spec": original["spec"]});
    Ok(reference(&pass.create(text(&original["kind"]), owner_reference(&pass.object, false), copy).await?))
}

/// Creates an object of the Cluster, or brings its spec in line.
async fn put(pass: &Pass, kind: &str, name: &str, current: Option<Value>, spec: Value) -> Result<Value> {
    let Some(current) = current else {
        let object = json!({"metadata": {"name": name}, "spec": spec});
        return pass.create(kind, owner_reference(&pass.object, true), object).await;
    };
    if current["spec"] != spec {
        pass.patch(&current, json!({ "spec": spec })).await?;
    }
    Ok(current)
}

fn content(template: &Value) -> Value {
    template["spec"]["template"]["spec"].clone()
}

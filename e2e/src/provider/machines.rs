//! The controllers that make Machines, count them and replace them.

use std::slice::from_ref;

use anyhow::{Context, Result};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::pass::{Pass, owner_reference};
use crate::remote::{Remote, core, is_terminating, name_of};

pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
const CLONED_FROM: &str = "cluster.x-k8s.io/cloned-from-name";

/// What the Machines of a control plane or a MachineSet should be like.
struct Mould<'a> {
    template: &'a Value,
    version: &'a Value,
    labels: Value,
}

pub async fn reconcile_control_plane(pass: &Pass) -> Result<Value> {
    let spec = &pass.object["spec"];
    let template = &spec["machineTemplate"]["spec"]["infrastructureRef"];
    pass.adopt(&pass.follow(template).await?, &pass.cluster, false).await?;
    if pass.cluster["status"]["initialization"]["infrastructureProvisioned"] != true {
        return Ok(json!({}));
    }
    let name = format!("{}-kubeconfig", pass.cluster_name());
    if pass.get("Secret", &name).await?.is_none() {
        let file = pass.datacenter.cluster(pass.cluster_name())?.plane.file("kubeconfig");
        let secret = json!({
            "metadata": {"name": name}, "type": "cluster.x-k8s.io/secret",
            "stringData": {"value": std::fs::read_to_string(file)?},
        });
        pass.create("Secret", owner_reference(&pass.object, true), secret).await?;
    }
    let mould = Mould { template, version: &spec["version"], labels: json!({ CONTROL_PLANE: "" }) };
    let mut status = scale(pass, &mould).await?;
    status["initialization"] = json!({"controlPlaneInitialized": count(&status["readyReplicas"]) > 0});
    Ok(status)
}

/// A change to the template makes a new MachineSet, and the old ones shrink once it is ready.
pub async fn reconcile_deployment(pass: &Pass) -> Result<Value> {
    let spec = &pass.object["spec"];
    let template = pass.follow(&spec["template"]["spec"]["infrastructureRef"]).await?;
    pass.adopt(&pass.object, &pass.cluster, false).await?;
    pass.adopt(&template, &pass.cluster, false).await?;

    let sets = pass.controlled("MachineSet").await?;
    let current = match sets.iter().find(|set| set["spec"]["template"] == spec["template"]) {
        Some(set) => set.clone(),
        None => {
            let set = json!({
                "metadata": {
                    "generateName": format!("{}-", name_of(&pass.object)),
                    "labels": {"cluster.x-k8s.io/deployment-name": name_of(&pass.object)},
                },
                "spec": {"clusterName": pass.cluster_name(), "replicas": spec["replicas"], "template": spec["template"]},
            });
            pass.create("MachineSet", owner_reference(&pass.object, true), set).await?
        }
    };
    let is_ready = current["status"]["readyReplicas"] == spec["replicas"];
    for set in &sets {
        let wanted = if *set == current { Some(count(&spec["replicas"])) } else { is_ready.then_some(0) };
        if let Some(replicas) = wanted.filter(|&wanted| wanted != count(&set["spec"]["replicas"])) {
            pass.patch(set, json!({"spec": {"replicas": replicas}})).await?;
        }
    }
    let total = |field: &str| sets.iter().map(|set| count(&set["status"][field])).sum::<usize>();
    Ok(json!({
        "replicas": total("replicas"),
        "readyReplicas": total("readyReplicas"),
        "upToDateReplicas": count(&current["status"]["replicas"]),
    }))
}

pub async fn reconcile_set(pass: &Pass) -> Result<Value> {
    let wanted = &pass.object["spec"]["template"];
    let labels = wanted["metadata"]["labels"].clone();
    scale(
        pass,
        &Mould {
            template: &wanted["spec"]["infrastructureRef"],
            version: &wanted["spec"]["version"],
            labels,
        },
    )
    .await
}

/// Makes the Machines that are lacking, and deletes the rest once those have their nodes.
async fn scale(pass: &Pass, mould: &Mould<'_>) -> Result<Value> {
    let wanted = count(&pass.object["spec"]["replicas"]);
    let machines = pass.controlled("Machine").await?;
    let fits = |machine: &&Value| {
        machine["metadata"]["annotations"][CLONED_FROM] == mould.template["name"]
            && machine["spec"]["version"] == *mould.version
            && !is_terminating(machine)
    };
    let has_node = |machine: &&Value| machine["status"]["nodeRef"].is_object();
    let kept: Vec<_> = machines.iter().filter(fits).take(wanted).collect();
    for _ in kept.len()..wanted {
        create_machine(pass, mould).await?;
    }
    if kept.len() == wanted && kept.iter().all(has_node) {
        for surplus in machines.iter().filter(|machine| !kept.contains(machine)) {
            pass.delete(from_ref(surplus)).await?;
        }
    }
    Ok(json!({
        "replicas": machines.len() + wanted - kept.len(),
        "readyReplicas": machines.iter().filter(has_node).count(),
        "upToDateReplicas": wanted,
    }))
}

async fn create_machine(pass: &Pass, mould: &Mould<'_>) -> Result<()> {
    let template = pass.follow(mould.template).await?;
    let suffix: String = std::iter::repeat_with(fastrand::lowercase).take(5).collect();
    let name = format!("{}-{suffix}", name_of(&pass.object));
    let metadata =
        json!({"name": name, "labels": mould.labels, "annotations": {CLONED_FROM: name_of(&template)}});
    let server = json!({"apiGroup": mould.template["apiGroup"], "kind": "LabMachine", "name": name});
    let spec =
        json!({"clusterName": pass.cluster_name(), "version": mould.version, "infrastructureRef": server});
    let machine = json!({"metadata": metadata, "spec": spec});
    let machine = pass.create("Machine", owner_reference(&pass.object, true), machine).await?;
    let server = json!({"metadata": metadata, "spec": template["spec"]["template"]["spec"]});
    pass.create("LabMachine", owner_reference(&machine, true), server).await.map(drop)
}

/// The node is found through the kubeconfig Secret, so a move that loses it never ends.
pub async fn reconcile_machine(pass: &Pass) -> Result<Value> {
    if pass.object["status"]["nodeRef"].is_object() {
        return Ok(json!({}));
    }
    let server = pass.follow(&pass.object["spec"]["infrastructureRef"]).await?;
    let provider_id = &server["spec"]["providerID"];
    if server["status"]["initialization"]["provisioned"] != true {
        return Ok(json!({"phase": "Provisioning"}));
    }
    if pass.object["spec"]["providerID"] != *provider_id {
        pass.patch(&pass.object, json!({"spec": {"providerID": provider_id}})).await?;
    }
    let kubeconfig = pass.remote.workload_kubeconfig(pass.namespace(), pass.cluster_name()).await?;
    let nodes = Remote::new(Kubeconfig::from_yaml(&kubeconfig)?).await?.list(&core("Node"), "").await?;
    let node = nodes.iter().find(|node| node["spec"]["providerID"] == *provider_id);
    Ok(
        json!({"phase": "Running", "nodeRef": {"name": name_of(node.context("no Node has its provider ID")?)}}),
    )
}

fn count(replicas: &Value) -> usize {
    replicas.as_u64().unwrap_or_default() as usize
}

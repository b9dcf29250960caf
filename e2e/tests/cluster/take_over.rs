//! The take-over, the watch for a rollout, and `verify`. The tests play the target's controllers.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, until};
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::Lab;
use crate::webhook;

crate::tests![
    health_checks_are_held_until_each_machine_has_its_node,
    the_target_alone_or_no_wait_lets_held_checks_go,
    webhooks_on_the_target_make_it_wait_and_sleepers_are_woken,
    a_machine_that_comes_and_goes_during_the_watch_is_a_rollout,
    verify_finds_what_has_changed_since_the_record,
    the_workload_cluster_is_checked_before_and_after,
];

const CHECK: &str = "MachineHealthCheck/alpha-workers";

pub async fn with_workers(lab: Arc<Lab>) -> Result<Arc<Case>> {
    Case::on(lab, [fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat()).await
}

/// Gives these objects on the target the status that they had, once their Cluster is unpaused.
pub async fn rebuild_status(case: &Case, ids: &[&str]) -> Result<()> {
    let runs = || async {
        case.on_target("Cluster/alpha").await.is_ok_and(|cluster| cluster["spec"]["paused"] != true)
    };
    until("the Cluster runs on the target", runs).await?;
    for id in ids {
        let mut status = case.before()[0].0[*id]["status"].clone();
        status.as_object_mut().unwrap().remove("conditions");
        case.target().patch(&case.namespace, &format!("{id}/status"), json!({ "status": status })).await?;
    }
    Ok(())
}

pub async fn is_held(case: &Case) -> Result<bool> {
    Ok(case.on_target(CHECK).await?["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_string())
}

pub fn is_unpause(call: &Call) -> bool {
    let spec = &call.body["spec"];
    call.is(Side::Target, "PATCH", "/clusters/") && spec.is_object() && spec["paused"] != true
}

async fn health_checks_are_held_until_each_machine_has_its_node() -> Result<()> {
    let case = with_workers(Lab::common().await?).await?;
    case.once(is_unpause, async |case| {
        assert!(is_held(&case).await?);
        Ok(())
    });
    let flags = "--wait --take-over-timeout 1s";
    case.run(flags).await?.exits(3).says("[take-over]").says("is not initialized").says("stay paused");
    case.run("status").await?.exits(0).says("take-over");

    rebuild_status(&case, &["Cluster/alpha", "Machine/alpha-cp"]).await?;
    let run = case
        .run(flags)
        .await?
        .exits(3)
        .says(&format!("no node yet for Machine {}/alpha-worker", case.namespace));
    assert!(!run.mentions("alpha-cp") && is_held(&case).await?);

    rebuild_status(&case, &["Machine/alpha-worker"]).await?;
    case.run(flags).await?.exits(0).says("take-over: 1 passed");
    case.ensure_moved().await
}

async fn the_target_alone_or_no_wait_lets_held_checks_go() -> Result<()> {
    let case = with_workers(Lab::common().await?).await?;
    case.run("--wait --take-over-timeout 0s").await?.exits(3);
    case.run("abort --take-over-timeout 0s").await?.exits(3);
    assert!(is_held(&case).await?);
    rebuild_status(&case, &["Cluster/alpha", "Machine/alpha-cp", "Machine/alpha-worker"]).await?;
    case.run_alone("abort", Side::Target).await?.exits(0);
    assert!(!is_held(&case).await?);
    case.run("abort").await?.exits(0);
    case.ensure_moved().await?;

    let case = with_workers(Lab::common().await?).await?;
    case.kill_with("--wait", is_unpause).await?;
    assert!(is_held(&case).await?);
    case.run("--no-wait").await?.exits(0);
    case.ensure_moved().await
}

async fn webhooks_on_the_target_make_it_wait_and_sleepers_are_woken() -> Result<()> {
    let case = with_workers(Lab::common().await?).await?;
    case.patch_source("Cluster/alpha", json!({"spec": {"topology": null}})).await?;
    case.remember().await?;
    case.manage(Manner { machines_sleep: true, ..Manner::default() });
    let port = webhook::register(case.target(), &case.namespace, "Cluster").await?;
    let _server = webhook::serve(case.target(), port, |_| json!({ "allowed": true })).await?;
    let controllers = async {
        // A Machine that sleeps gets its node only once something has woken it.
        let is_nudge = |call: &Call| {
            call.is(Side::Target, "PATCH", "/machines/") && call.body.to_string().contains("nudge")
        };
        until("a Machine is woken", || async { case.wire.calls().iter().any(is_nudge) }).await?;
        rebuild_status(&case, &["Cluster/alpha", "Machine/alpha-cp", "Machine/alpha-worker"]).await
    };
    tokio::try_join!(case.run(""), controllers)?.0.exits(0).says("take-over: 1 passed");
    case.ensure_moved().await
}

fn machine(name: &str) -> Value {
    with(object(&format!("Machine/{name}"), &[]), &["spec", "clusterName"], "alpha")
}

async fn a_machine_that_comes_and_goes_during_the_watch_is_a_rollout() -> Result<()> {
    let (calm, restless) = (Case::new().await?, Case::new().await?);
    // Between two requests of the move, so that no listing can have seen it.
    restless.once(is_unpause, async |case| {
        case.target().create(&case.namespace, machine("alpha-brief")).await?;
        case.target().delete(&case.namespace, "Machine/alpha-brief").await.map(drop)
    });
    let (one, other) =
        tokio::try_join!(calm.run("--observe 1s -o junit"), restless.run("--observe 1s -o junit"))?;
    assert!(one.exits(0).stdout.contains("failures=\"0\""));
    let other = other.exits(4).says("alpha-brief has appeared");
    assert!(
        other.stdout.contains("<failure") && other.stdout.contains("/alpha: rollout"),
        "{}",
        other.stdout
    );
    calm.ensure_moved().await.and(restless.ensure_moved().await)
}

async fn verify_finds_what_has_changed_since_the_record() -> Result<()> {
    let case = with_workers(Lab::common().await?).await?;
    let (record, other) = (case.path("record.json"), case.path("notes"));
    std::fs::write(&other, "mine")?;
    case.run(&format!("--record {other}")).await?.exits(1).says("is not a record");
    case.ensure_untouched().await?;
    // The run that writes it is not the one that saw the source.
    case.kill_with(&format!("--record {record}"), is_unpause).await?;
    case.run(&format!("--record {record}")).await?.exits(0);

    let writes = case.wire.writes();
    let verify =
        async |flags: &str| case.run_alone(&format!("verify --against {record} {flags}"), Side::Target).await;
    verify("").await?.exits(0).says("found no difference");
    verify("--wait --take-over-timeout 0s").await?.exits(4).says("[take-over]");
    verify("--cluster beta").await?.exits(1);
    let (target, namespace) = (case.target(), &case.namespace);
    target.patch(namespace, "Machine/alpha-worker", json!({"spec": {"providerID": "lab://other"}})).await?;
    target
        .patch(namespace, "Machine/alpha-cp/status", json!({"status": {"nodeRef": {"name": "other"}}}))
        .await?;
    let template =
        json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "LabMachineTemplate", "name": "new"});
    target.create(namespace, object("LabMachineTemplate/new", &[])).await?;
    target
        .patch(namespace, "LabControlPlane/alpha", json!({"spec": {"infrastructureRef": template}}))
        .await?;
    target
        .create(namespace, with(object("MachineSet/alpha-new", &[]), &["spec", "clusterName"], "alpha"))
        .await?;
    let run = verify("-o json")
        .await?
        .exits(4)
        .says("provider ID")
        .says("its node")
        .says("has changed its templates")
        .says("alpha-new");
    assert_eq!((run.errors(), &run.json()["outcome"]), (vec!["rollout".to_owned(); 4], &json!("differs")));
    assert_eq!(case.wire.writes(), writes);
    Ok(())
}

/// Points alpha's kubeconfig Secret at the target, through the wire.
pub async fn make_target_the_workload(case: &Case) -> Result<()> {
    let mut config = case.target().config(0, ADMIN_TOKEN);
    config["clusters"][0]["cluster"] =
        json!({ "server": format!("http://127.0.0.1:{}", case.wire.ends[1].port) });
    case.patch_source(
        "Secret/alpha-kubeconfig",
        json!({"data": {"value": BASE64_STANDARD.encode(config.to_string())}}),
    )
    .await?;
    case.remember().await
}

async fn the_workload_cluster_is_checked_before_and_after() -> Result<()> {
    // No other test makes Nodes on this lab.
    let case = with_workers(Lab::of_providers().await?).await?;
    make_target_the_workload(&case).await?;
    let call = async |method: &str, path: &str, body: Value| {
        let content = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        case.target().call(method.parse()?, &format!("/api/v1/{path}"), content, &body).await
    };
    let report = async |path: &str, status: &str, message: &str| {
        let conditions = json!([{"type": "Ready", "status": status, "message": message}]);
        call("PATCH", &format!("{path}/status"), json!({"status": {"conditions": conditions}})).await
    };
    let (node, pods) = ("nodes/one", "namespaces/kube-system/pods");
    let proxy = &format!("{pods}/kube-proxy-one");
    call("POST", "nodes", json!({"metadata": {"name": "one"}})).await?;
    let spec = json!({"nodeName": "one", "containers": [{"name": "proxy", "image": "none"}]});
    call("POST", pods, json!({"metadata": {"name": "kube-proxy-one"}, "spec": spec})).await?;
    report(proxy, "True", "").await?;

    let record = case.path("record.json");
    report(node, "False", "node is shutting down").await?;
    case.run(&format!("--record {record}")).await?.exits(1).says("shutting down: one");
    report(node, "True", "").await?;
    case.run(&format!("--record {record}")).await?.exits(0).says("workload: 1 passed");

    let verify = async || case.run_alone(&format!("verify --against {record}"), Side::Target).await;
    report(proxy, "False", "").await?;
    verify().await?.exits(4).says("kube-proxy is no longer ready: one");
    report(node, "Unknown", "").await?;
    verify().await?.exits(4).says("no longer Ready: one");
    call("DELETE", node, Value::Null).await?;
    a_node_that_joins_between_the_checks_and_the_pause_is_no_rollout(case.lab.clone()).await
}

async fn a_node_that_joins_between_the_checks_and_the_pause_is_no_rollout(lab: Arc<Lab>) -> Result<()> {
    let case = with_workers(lab).await?;
    make_target_the_workload(&case).await?;
    case.once(Call::is_pause, async |case| {
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        case.target().create("", with(object("Node/joined", &[]), &["status"], ready)).await?;
        let joined = json!({"status": {"nodeRef": {"name": "joined"}}});
        case.patch_source("Machine/alpha-worker/status", joined).await.map(drop)
    });
    case.run(&format!("--record {}", case.path("record.json"))).await?.exits(0).says("workload: 1 passed");
    Ok(())
}

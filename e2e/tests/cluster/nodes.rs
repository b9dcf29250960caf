//! A restore's comparison of Machines and Nodes. The lab's source stands in for the workload cluster.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, items, until};
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, object, with};
use crate::lab::Lab;
use crate::run::Run;
use crate::take_over::{is_held, rebuild_status, with_workers};

crate::tests![
    a_stale_control_plane_stays_paused_and_keeps_no_other_cluster_paused,
    a_machine_that_the_operator_removes_from_a_held_restore_is_no_failure,
];

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// Nodes have no namespace, so only one test on each lab may do this.
pub async fn make_source_the_workload_cluster(case: &Case) -> Result<()> {
    let config = BASE64_STANDARD.encode(case.source().config(case.source().port, ADMIN_TOKEN).to_string());
    case.patch_source("Secret/alpha-kubeconfig", json!({"data": {"value": config}})).await.map(drop)
}

pub async fn add_node(case: &Case, name: &str) -> Result<()> {
    let labels = if name.contains("-cp") { json!({ CONTROL_PLANE: "" }) } else { json!({}) };
    let node = json!({"kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": {"providerID": format!("lab://{name}")}});
    case.source().create("", node).await.map(drop)
}

fn member(name: &str) -> Value {
    let spec = json!({"clusterName": "alpha", "providerID": format!("lab://{name}")});
    with(object(&format!("Machine/{name}"), &["LabControlPlane/alpha"]), &["spec"], spec)
}

/// The namespaces have `alpha`, with three control-plane Machines and a worker, and `beta`; and another `alpha`.
async fn a_stale_control_plane_stays_paused_and_keeps_no_other_cluster_paused() -> Result<()> {
    let lab = Lab::private(Vec::new()).await?;
    let objects = [
        fleet::shared()?,
        fleet::cluster_with_workers("alpha")?,
        fleet::cluster("beta")?,
        vec![member("alpha-cp2"), member("alpha-cp3")],
    ];
    let cases = [Case::on(lab.clone(), objects.concat()).await?, with_workers(lab).await?];
    // Namespaces are taken in the order of their names, and the one that is stuck has to come first.
    let [case, other] = &cases;
    make_source_the_workload_cluster(case).await?;
    case.stop_audit("the source stands for a cluster that is gone, and the operator edits the copies")
        .await?;
    for node in ["alpha-cp", "alpha-cp2", "alpha-cp3", "alpha-worker"] {
        add_node(case, node).await?;
    }
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let run = async |arguments: String| case.execute(case.unscoped_command(&arguments)?).await;
    let saved = &case.path("backup");
    run(format!("backup -A --no-pause --from {from} {saved}")).await?.exits(0);
    let restore = async |flags: &str| {
        let (own, others) = (&case.namespace, &other.namespace);
        let unreachable = format!("--skip-check nodes:Cluster/{own}/beta,nodes:Cluster/{others}/alpha");
        run(format!("restore {saved} --to {to} {unreachable} {flags}")).await
    };
    restore("--dry-run")
        .await?
        .exits(0)
        .says("alpha: its Machines match its 4 Nodes")
        .says("beta was not checked against its Nodes");

    case.source().delete("", "Node/alpha-cp3").await?;
    add_node(case, "alpha-cp4").await?;
    add_node(case, "alpha-new-worker").await?;
    let differs = |run: Run| {
        run.says("alpha-cp4 (lab://alpha-cp4): the control plane would remove its live etcd member")
            .says("Machine without a Node, alpha-cp3")
            .says("alpha-new-worker")
    };
    differs(run(format!("restore {saved} --dry-run")).await?.exits(1));
    let report = restore("--dry-run -o json").await?.exits(1).json();
    let found = items(&report["nodes"]).iter().find(|found| found["matched"] == 3).unwrap();
    assert_eq!(
        (&found["nodesWithoutMachine"][0]["role"], &found["machinesWithoutNode"][0]["name"]),
        (&json!("control-plane"), &json!("alpha-cp3"))
    );
    differs(restore("--hold").await?.exits(0));
    differs(run(format!("verify --against {saved} --to {to}")).await?.exits(4));

    let removal =
        format!("kubectl --kubeconfig {to} -n {} delete machine alpha-cp3 --wait=false", case.namespace);
    differs(restore("").await?.exits(3))
        .says(&removal)
        .says(&format!("--skip-check nodes:Cluster/{}/alpha", case.namespace));
    let pauses = async || {
        anyhow::Ok([
            case.is_paused(Side::Target, "Cluster/alpha").await?,
            case.is_paused(Side::Target, "Cluster/beta").await?,
            other.is_paused(Side::Target, "Cluster/alpha").await?,
        ])
    };
    assert_eq!(pauses().await?, [true, false, false]);
    restore(&format!("--dry-run --skip-check nodes:Cluster/{}/alpha", case.namespace)).await?.exits(0);

    case.target().delete(&case.namespace, "Machine/alpha-cp3").await?;
    restore("").await?.exits(3).says("alpha-cp4");
    case.source().delete("", "Node/alpha-cp4").await?;
    restore("--dry-run").await?.exits(0);
    restore("--observe 1s").await?.exits(0).says("worker Node without a Machine, alpha-new-worker");
    assert_eq!(pauses().await?, [false; 3]);

    for case in &cases {
        case.stop_controllers();
        for (id, _) in case.objects(Side::Target).await?.0 {
            let _ = case.force_delete(Side::Target, &id).await;
        }
        until("the target is empty again", || async {
            case.objects(Side::Target).await.unwrap().0.is_empty()
        })
        .await?;
        case.manage(Default::default());
    }
    one_take_over_waits_for_no_other(&cases, &format!("restore {saved} --to {to} --skip-check nodes")).await
}

/// The first namespace's Clusters are never taken over, and the run is stopped once the second's is.
async fn one_take_over_waits_for_no_other([case, other]: &[Arc<Case>; 2], restore: &str) -> Result<()> {
    let controllers = async {
        rebuild_status(other, &["Cluster/alpha", "Machine/alpha-cp", "Machine/alpha-worker"]).await?;
        until("its health checks run", || async { !is_held(other).await.unwrap() }).await?;
        until("the other is held", || async { is_held(case).await.unwrap_or_default() }).await?;
        case.signal(rustix::process::Signal::TERM)
    };
    let waiting = case.execute(case.unscoped_command(&format!("{restore} --wait --take-over-timeout 1h"))?);
    tokio::try_join!(waiting, controllers)?.0.exits(3).says("[nodes, skipped]");

    case.stop_controllers();
    let failing = json!([{"type": "InfrastructureReady", "status": "False", "message": "the credentials have expired"}]);
    case.target()
        .patch(&case.namespace, "Cluster/beta/status", json!({"status": {"conditions": failing}}))
        .await?;
    let timed_out =
        case.execute(case.unscoped_command(&format!("{restore} --take-over-timeout 0s"))?).await?;
    timed_out.exits(3).says(
        "beta is not taken over after 0s: it reports InfrastructureReady=False: the credentials have expired",
    );
    Ok(())
}

async fn a_machine_that_the_operator_removes_from_a_held_restore_is_no_failure() -> Result<()> {
    for is_forced in [false, true] {
        let case = with_workers(Lab::common().await?).await?;
        backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
        case.stop_audit("the source stands for a cluster that is gone, and the operator edits the copies")
            .await?;
        let restore = async |flags: &str| {
            case.run_alone(
                &format!("restore {} --skip-check nodes {flags}", case.path("backup")),
                Side::Target,
            )
            .await
        };
        restore("--hold").await?.exits(0);
        // The stand-in would count the end of this delete as harm.
        case.stop_controllers();
        if is_forced {
            case.force_delete(Side::Target, "Machine/alpha-worker").await?;
            case.force_delete(Side::Target, "LabMachine/alpha-worker").await.ok();
        } else {
            case.target().delete(&case.namespace, "Machine/alpha-worker").await?;
        }
        case.run_alone(&format!("verify --against {}", case.path("backup")), Side::Target).await?.exits(0);
        case.hook(async |case, call| {
            if crate::take_over::is_unpause(&call) {
                let replacement = with(
                    object("Machine/alpha-another", &["MachineSet/alpha-workers"]),
                    &["spec", "clusterName"],
                    "alpha",
                );
                fleet::load(case.target(), &case.namespace, vec![replacement]).await?;
            }
            Ok(Verdict::Pass)
        });
        if is_forced {
            // The last control-plane Machine is another matter.
            case.force_delete(Side::Target, "Machine/alpha-cp").await?;
            restore("").await?.exits(3).says("[whole-copy]").says("alpha-cp");
            fleet::load(case.target(), &case.namespace, vec![member("alpha-cp2")]).await?;
        }
        restore("--observe 1s").await?.exits(0).says("rollout: 1 passed");
    }
    Ok(())
}

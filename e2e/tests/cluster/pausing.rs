//! The pause, the controllers' answer to it, and block-move.

use std::time::Duration;

use anyhow::Result;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, until};
use serde_json::json;
use tokio::time::sleep;

use crate::case::{Case, object, with};

crate::tests![
    an_object_created_just_before_the_pause_moves,
    a_users_pauses_arrive_as_they_were,
    an_explicit_false_keeps_its_manager_on_either_side,
    nothing_is_deleted_until_slow_controllers_answer,
    silent_controllers_are_named_and_the_move_is_undone,
    an_old_true_is_no_answer,
    a_new_answer_that_looks_like_the_old_one_is_asked_for_again,
    a_machine_that_sleeps_through_the_pause_is_woken,
    block_move_is_honoured_whenever_it_appears,
    block_move_that_stays_undoes_the_move,
    block_move_on_a_shared_object_keeps_it_on_the_source,
];

pub const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";

fn deletes(case: &Case) -> usize {
    case.wire.calls().iter().filter(|call| call.is(Side::Source, "DELETE", "")).count()
}

async fn an_object_created_just_before_the_pause_moves() -> Result<()> {
    let case = Case::new().await?;
    case.once(Call::is_pause, async |case| {
        let unadopted = with(object("MachineDeployment/alpha-late", &[]), &["spec", "clusterName"], "alpha");
        fleet::load(
            case.source(),
            &case.namespace,
            vec![object("Widget/late", &["Machine/alpha-cp"]), unadopted],
        )
        .await
    });
    case.run("").await?.exits(0);
    let [left, arrived] = case.states().await?;
    assert!(
        left.0.is_empty()
            && ["Widget/late", "MachineDeployment/alpha-late"].iter().all(|id| arrived.0.contains_key(*id))
    );
    Ok(())
}

async fn a_users_pauses_arrive_as_they_were() -> Result<()> {
    let case = Case::new().await?;
    case.patch_source("Cluster/alpha", json!({"spec": {"paused": true}})).await?;
    for id in ["ClusterClass/small", "ClusterResourceSet/network", "Machine/alpha-cp"] {
        case.source().annotate(&case.namespace, id, "cluster.x-k8s.io/paused", Some("mine")).await?;
    }
    case.remember().await?;
    case.kill_at(Call::is_commit).await?;
    case.run("").await?.exits(0).says("by its user");
    case.ensure_moved().await
}

async fn an_explicit_false_keeps_its_manager_on_either_side() -> Result<()> {
    let mut cluster = fleet::cluster("beta")?;
    cluster[0]["spec"]["paused"] = false.into();
    let case = Case::with(cluster).await?;
    case.patch_source("Cluster/alpha?fieldManager=someone", json!({"spec": {"paused": false}})).await?;
    case.remember().await?;
    case.kill_at(|call| call.is(Side::Target, "POST", "/machines")).await?;
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await?;
    case.kill_at(|call| call.is(Side::Target, "PATCH", "/clusters/") && call.body["spec"]["paused"] == false)
        .await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn nothing_is_deleted_until_slow_controllers_answer() -> Result<()> {
    let case = Case::new().await?;
    case.stop_controllers();
    let answer_late = async {
        until("the Cluster is paused", || async { case.wire.calls().iter().any(Call::is_pause) }).await?;
        sleep(Duration::from_secs(5)).await;
        assert_eq!(deletes(&case), 0);
        case.manage(Manner::default());
        Ok(())
    };
    tokio::try_join!(case.run(""), answer_late)?.0.exits(0).says("waiting for");
    case.ensure_moved().await
}

async fn silent_controllers_are_named_and_the_move_is_undone() -> Result<()> {
    let case = Case::with(fleet::cluster_with_workers("beta")?).await?;
    case.stop_controllers();
    let run = case
        .run("--pause-timeout 2s")
        .await?
        .exits(1)
        .says("[pause-ack]")
        .says(&format!("LabMachine {}/alpha-cp", case.namespace));
    assert!(!run.mentions("MachineHealthCheck"));
    case.ensure_as_before().await?;
    case.run("--skip-check pause-ack").await?.exits(0);
    case.ensure_moved().await
}

async fn an_old_true_is_no_answer() -> Result<()> {
    let case = Case::new().await?;
    case.stop_controllers();
    for id in ["Cluster/alpha", "Machine/alpha-cp", "LabMachine/alpha-cp"] {
        let old = json!([{"type": "ControlPlaneInitialized", "status": "True"}, {"type": "Paused", "status": "True"}]);
        case.patch_source(&format!("{id}/status"), json!({"status": {"conditions": old}})).await?;
    }
    case.kill_at(Call::is_pause).await?;
    case.run("--pause-timeout 2s").await?.exits(1).says(&format!(" Machine {}/alpha-cp", case.namespace));
    case.ensure_as_before().await
}

/// A controller that lags behind an undo takes its old answer back only after the next pause.
async fn a_new_answer_that_looks_like_the_old_one_is_asked_for_again() -> Result<()> {
    async fn answer(case: &Case, status: &str, reason: &str) -> Result<()> {
        let conditions = json!([{"type": "Paused", "status": status, "message": reason}]);
        case.patch_source("Machine/alpha-cp/status", json!({"status": {"conditions": conditions}}))
            .await
            .map(drop)
    }
    let case = Case::new().await?;
    case.stop_controllers();
    answer(&case, "True", "its Cluster").await?;
    case.hook(async |case, call| {
        let annotations = &call.body["metadata"]["annotations"];
        let is_nudge =
            call.is(Side::Source, "PATCH", "/machines/") && !call.body.to_string().contains("delete-for");
        if call.is_pause() && case.first(Side::Source, "PATCH", "/machines/").is_err() {
            answer(&case, "False", "").await?;
        } else if is_nudge && annotations["cluster.x-k8s.io/paused"].is_string() {
            case.manage(Manner::default());
        } else if is_nudge {
            answer(&case, "True", "its Cluster").await?;
        }
        Ok(Verdict::Pass)
    });
    case.run("--pause-timeout 1m").await?.exits(0);
    case.ensure_moved().await
}

async fn a_machine_that_sleeps_through_the_pause_is_woken() -> Result<()> {
    let case = Case::new().await?;
    case.manage(Manner { restores_finalizers: true, machines_sleep: true });
    case.run("").await?.exits(0);
    assert!(
        case.wire
            .calls()
            .iter()
            .any(|call| call.is(Side::Source, "PATCH", "/machines/")
                && call.body.to_string().contains("nudge"))
    );
    case.ensure_moved().await
}

async fn block_move_is_honoured_whenever_it_appears() -> Result<()> {
    let moments: [fn(&Call) -> bool; 3] =
        [Call::is_pause, |call| call.is(Side::Target, "POST", "/machines"), Call::is_commit];
    let at = async |moment| {
        let case = Case::new().await?;
        case.once(moment, async |case| {
            case.source().annotate(&case.namespace, "LabCluster/alpha", BLOCK_MOVE, Some("")).await.map(drop)
        });
        let provider = async {
            let is_blocked = || async {
                case.on_source("LabCluster/alpha").await.unwrap().to_string().contains(BLOCK_MOVE)
            };
            until("the move is blocked", is_blocked).await?;
            sleep(Duration::from_secs(4)).await;
            assert_eq!(deletes(&case), 0);
            case.patch_source(
                "LabCluster/alpha",
                json!({"metadata": {"annotations": {BLOCK_MOVE: null, "lab.test/state": "saved"}}}),
            )
            .await
        };
        tokio::try_join!(case.run(""), provider)?.0.exits(0);
        let copy = case.on_target("LabCluster/alpha").await?;
        assert_eq!(copy["metadata"]["annotations"], json!({"lab.test/state": "saved"}));
        assert!(
            copy["metadata"]["finalizers"].is_array() && !copy.to_string().contains("capi-move"),
            "{copy}"
        );
        anyhow::Ok(())
    };
    futures::future::try_join_all(moments.map(at)).await.map(drop)
}

async fn block_move_that_stays_undoes_the_move() -> Result<()> {
    let case = Case::new().await?;
    case.source().annotate(&case.namespace, "LabCluster/alpha", BLOCK_MOVE, Some("")).await?;
    case.remember().await?;
    case.run("--block-move-timeout 1s").await?.exits(1).says("[block-move]").says("LabCluster");
    case.ensure_as_before().await
}

async fn block_move_on_a_shared_object_keeps_it_on_the_source() -> Result<()> {
    let case = Case::new().await?;
    case.once(
        |call| call.is(Side::Source, "DELETE", "/clusters/"),
        async |case| {
            case.source()
                .annotate(&case.namespace, "ClusterClass/small", BLOCK_MOVE, Some(""))
                .await
                .map(drop)
        },
    );
    case.run("--block-move-timeout 1s").await?.exits(0).says("still has the block-move");
    case.on_source("ClusterClass/small").await.map(drop)
}

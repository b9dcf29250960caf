//! What several Clusters share.

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side};
use serde_json::{Value, json};

use crate::case::{Case, Moment, is_copying, object, with};
use crate::lab::Lab;
use crate::pausing::BLOCK_MOVE;

crate::tests![
    what_two_clusters_own_arrives_with_both_owners,
    a_class_in_another_namespace_or_still_in_use_is_copied_and_kept,
    shared_objects_move_without_any_cluster,
    no_more_clusters_are_paused_than_allowed_and_a_pool_moves_as_one,
    a_pool_moves_though_its_user_has_paused_one_of_its_clusters,
    what_the_target_does_to_a_shared_object_in_use_is_not_taken_back,
    an_undo_spares_what_a_running_cluster_shares_with_it,
    a_kill_costs_a_shared_object_no_claim_on_its_owners,
    a_shared_object_that_one_side_loses_is_noticed,
    a_shared_object_that_stays_after_all_keeps_its_finalizers,
    an_undo_spares_a_class_that_a_cluster_on_the_target_has_come_to_use,
    an_undo_spares_a_class_that_another_move_has_come_to_use,
    a_host_that_cannot_leave_the_source_is_not_let_run_twice,
    an_undo_keeps_the_copy_of_a_pool_only_if_the_cluster_that_moved_names_it,
];

fn claim(cluster: &str) -> Value {
    let claim = object(&format!("IPAddressClaim/{cluster}"), &[&format!("Cluster/{cluster}")]);
    with(claim, &["spec", "poolRef"], json!({"apiGroup": "ipam.lab.test", "kind": "Pool", "name": "one"}))
}

fn beta_and_a_common_widget() -> Result<Vec<Value>> {
    Ok([fleet::cluster("beta")?, vec![object("Widget/common", &["Cluster/alpha", "Cluster/beta"])]].concat())
}

/// With `--max-paused 1`, alpha has moved by then.
fn is_copying_beta(call: &Call) -> bool {
    is_copying(call) && call.body["metadata"]["name"] == "beta-cp"
}

async fn what_two_clusters_own_arrives_with_both_owners() -> Result<()> {
    for flags in ["", "--max-paused 1"] {
        let common = vec![
            object("LabMachineTemplate/common", &["Cluster/alpha", "Cluster/beta"]),
            object("Secret/common", &["LabMachineTemplate/common"]),
        ];
        let case = Case::with([fleet::cluster("beta")?, common].concat()).await?;
        case.run(flags).await?.exits(0);
        case.ensure_moved().await?;
    }
    Ok(())
}

async fn a_class_in_another_namespace_or_still_in_use_is_copied_and_kept() -> Result<()> {
    let library = Case::without_target_namespace(
        Lab::common().await?,
        [fleet::shared()?, fleet::cluster("beta")?].concat(),
    )
    .await?;
    let case = Case::new().await?;
    let far = json!({"spec": {"topology": {"classRef": {"namespace": library.namespace}}}});
    case.patch_source("Cluster/alpha", far).await?;
    case.remember().await?;
    let class = library.before()[0].filtered(|id| id.ends_with("/small"));

    library.run("--dry-run").await?.exits(0).says("a Cluster that stays uses its ClusterClass");
    case.run("").await?.exits(0).says("source too: 2 shared objects");
    case.ensure_moved().await?;
    library.ensure_holds(&library.before()[0], &class).await?;

    let user = with(
        object("Cluster/late", &[]),
        &["spec", "topology", "classRef"],
        json!({"name": "small", "namespace": library.namespace}),
    );
    case.source().create(&case.namespace, user).await?;
    library.stop_audit("the class reached the target by the other case's wire").await?;
    library.run("").await?.exits(0);
    library.ensure_holds(&class, &library.before()[0]).await
}

async fn shared_objects_move_without_any_cluster() -> Result<()> {
    let case = Case::on(Lab::common().await?, fleet::shared()?).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn no_more_clusters_are_paused_than_allowed_and_a_pool_moves_as_one() -> Result<()> {
    let case = Case::with(
        [fleet::cluster("beta")?, fleet::cluster("gamma")?, vec![claim("alpha"), claim("gamma")]].concat(),
    )
    .await?;
    case.run("--max-paused 1 --concurrency 2").await?.exits(0);
    let toggle = |call: &Call| {
        if call.method != "PATCH" {
            return None;
        }
        let marks = call.body["metadata"]["annotations"].as_object()?;
        marks
            .contains_key("capi-move/paused-from")
            .then(|| format!("{:?} {}", call.side, call.path.rsplit('/').next().unwrap()))
    };
    let mut toggles: Vec<_> = case.wire.calls().iter().filter_map(toggle).collect();
    toggles.dedup();
    let resumed = toggles.iter().position(|toggle| toggle == "Source beta").unwrap();
    assert_eq!(toggles[..2], ["Source alpha", "Source gamma"]);
    assert!(
        ["Target alpha", "Target gamma"]
            .iter()
            .all(|toggle| toggles[..resumed].contains(&toggle.to_string())),
        "{toggles:?}"
    );
    case.ensure_moved().await
}

async fn a_pool_moves_though_its_user_has_paused_one_of_its_clusters() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, vec![claim("alpha"), claim("beta")]].concat()).await?;
    case.patch_source("Cluster/beta", json!({"spec": {"paused": true}})).await?;
    let has_answered =
        || async { case.on_source("Cluster/beta").await.unwrap().to_string().contains("is paused") };
    capi_move_e2e::until("the pause is answered", has_answered).await?;
    case.remember().await?;
    case.run("--pause-timeout 20s").await?.exits(0);
    case.ensure_moved().await
}

async fn what_the_target_does_to_a_shared_object_in_use_is_not_taken_back() -> Result<()> {
    for on_both in [false, true] {
        let case = Case::with(fleet::cluster("beta")?).await?;
        case.kill_with("--max-paused 1", is_copying_beta).await?;
        case.target()
            .patch(&case.namespace, "LabMachineTemplate/small", json!({"spec": {"claimedBy": "alpha"}}))
            .await?;
        if on_both {
            case.patch_source("LabMachineTemplate/small", json!({"spec": {"claimedBy": "beta"}})).await?;
        }
        let run = case.run("").await?.exits(on_both.into());
        assert_eq!(run.mentions("differs at spec.claimedBy"), on_both);
        let [left, arrived] = case.states().await?;
        assert_eq!(arrived.0["LabMachineTemplate/small"]["spec"]["claimedBy"], "alpha");
        assert_eq!(left.0.contains_key("LabMachineTemplate/small"), on_both);
        assert!(!json!([left.0, arrived.0]).to_string().contains("capi-move"));
    }
    Ok(())
}

async fn an_undo_spares_what_a_running_cluster_shares_with_it() -> Result<()> {
    let case = Case::with(beta_and_a_common_widget()?).await?;
    case.kill_with("--max-paused 1", is_copying_beta).await?;
    case.run_alone("abort", Side::Target).await?.exits(3);
    let before = case.on_target("Widget/common").await?;
    case.run("abort").await?.exits(0);
    let after = case.on_target("Widget/common").await?;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(after["metadata"]["ownerReferences"], json!([before["metadata"]["ownerReferences"][0]]));
    Ok(())
}

async fn a_kill_costs_a_shared_object_no_claim_on_its_owners() -> Result<()> {
    let case = Case::with(beta_and_a_common_widget()?).await?;
    let attaches_an_owner = |call: &Call| call.is(Side::Target, "PUT", "/widgets/common");
    case.kill_with("--max-paused 1", attaches_an_owner).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_shared_object_that_one_side_loses_is_noticed() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(Call::is_commit).await?;
    case.target().delete(&case.namespace, "LabMachineTemplate/small").await?;
    case.source().delete(&case.namespace, "ConfigMap/network").await?;
    case.once(
        |call| call.is(Side::Source, "DELETE", "/labmachines/"),
        async |case| case.on_target("LabMachineTemplate/small").await.map(drop),
    );
    case.run("").await?.exits(0).says("network was deleted on the source during the move");
    case.ensure_moved().await
}

async fn a_shared_object_that_stays_after_all_keeps_its_finalizers() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(|call| {
        call.is(Side::Source, "PATCH", "/clusterresourcesets/")
            && call.body.to_string().contains("delete-for-move")
    })
    .await?;
    case.run_alone("abort", Side::Source).await?.exits(0);
    case.states().await?[0].ensure_same(&case.before()[0].filtered(|id| !id.contains("alpha")))
}

async fn an_undo_spares_a_class_that_a_cluster_on_the_target_has_come_to_use() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_copying).await?;
    let user = with(object("Cluster/local", &[]), &["spec", "topology", "classRef", "name"], "small");
    case.target().create(&case.namespace, user).await?;
    case.run("abort").await?.exits(0);
    assert_eq!(
        case.states().await?[1].ids(),
        ["Cluster/local", "ClusterClass/small", "LabMachineTemplate/small"]
    );
    Ok(())
}

/// The other move arrives after the abort has found the class unused, and before it deletes it.
async fn an_undo_spares_a_class_that_another_move_has_come_to_use() -> Result<()> {
    let at = async |moment: Moment| {
        let library = Case::new().await?;
        let objects = [fleet::shared()?[2..].to_vec(), fleet::cluster("beta")?].concat();
        let tenant = Case::on(library.lab.clone(), objects).await?;
        let far = json!({"spec": {"topology": {"classRef": {"namespace": library.namespace}}}});
        tenant.patch_source("Cluster/beta", far).await?;
        tenant.remember().await?;

        library.kill_at(is_copying).await?;
        let other = tenant.clone();
        library.once(moment, move |_| {
            let other = other.clone();
            async move { other.run("").await.map(|run| drop(run.exits(0))) }
        });
        library.run("abort --request-timeout 2m").await?.exits(0);
        tenant.ensure_moved().await?;
        let [all, _] = library.before();
        library.ensure_holds(&all, &all.filtered(|id| id.ends_with("/small"))).await
    };
    let moments: [Moment; 2] = [
        |call| call.is(Side::Target, "PATCH", "/clusterclasses/"),
        |call| call.is(Side::Target, "DELETE", "/labmachinetemplates/") && call.write.is_some(),
    ];
    futures::future::try_join_all(moments.map(at)).await.map(drop)
}

async fn a_host_that_cannot_leave_the_source_is_not_let_run_twice() -> Result<()> {
    let objects =
        [fleet::shared()?, fleet::cluster("alpha")?, vec![object("BareMetalHost/spare", &[])]].concat();
    let case = Case::on(Lab::of_providers().await?, objects).await?;
    case.once(
        |call| call.is(Side::Source, "DELETE", "/clusters/"),
        async |case| {
            case.source()
                .annotate(&case.namespace, "BareMetalHost/spare", BLOCK_MOVE, Some(""))
                .await
                .map(drop)
        },
    );
    case.run("--block-move-timeout 1s").await?.exits(3).says("still has the block-move");
    case.source().annotate(&case.namespace, "BareMetalHost/spare", BLOCK_MOVE, None).await?;
    case.run("").await?.exits(0);
    assert!(case.states().await?[0].0.is_empty());
    Ok(())
}

async fn an_undo_keeps_the_copy_of_a_pool_only_if_the_cluster_that_moved_names_it() -> Result<()> {
    const POOL: &str = "InClusterIPPool/common";
    let naming = json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "common"});
    let pool =
        with(object(POOL, &[]), &["metadata", "labels", "clusterctl.cluster.x-k8s.io/move-hierarchy"], "");
    let claim = with(claim("beta"), &["spec", "poolRef"], naming.clone());
    let objects =
        [fleet::shared()?, fleet::cluster("alpha")?, fleet::cluster("beta")?, vec![pool, claim]].concat();
    for is_named in [false, true] {
        let case = Case::on(Lab::of_providers().await?, objects.clone()).await?;
        if is_named {
            case.patch_source("LabMachine/alpha-cp", json!({"spec": {"addressesFromPools": [naming]}}))
                .await?;
        }
        case.kill_with("--max-paused 1", is_copying_beta).await?;
        if is_named {
            // Both sides would hand out its addresses.
            case.run("abort").await?.exits(3).says("[two-managers] InClusterIPPool");
        }
        case.run(if is_named { "abort --skip-check two-managers" } else { "abort" }).await?.exits(0);
        assert_eq!(case.states().await?.map(|side| side.0.contains_key(POOL)), [true, is_named]);
    }
    Ok(())
}

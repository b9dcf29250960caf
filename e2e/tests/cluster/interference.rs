//! Someone else changes a side while it moves.

use anyhow::{Result, ensure};
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, text, until};
use serde_json::json;

use crate::case::{Case, Moment, is_copying, is_deleting, is_last_delete, object, with};

crate::tests![
    an_edit_reaches_the_target_at_any_moment,
    an_object_made_after_the_commit_moves_too,
    an_object_deleted_before_the_commit_does_not_arrive,
    a_cluster_deleted_before_the_commit_is_not_brought_back,
    an_object_that_keeps_changing_undoes_the_move,
    a_pause_lifted_before_the_commit_undoes_the_move,
    a_pause_lifted_after_the_commit_is_put_back,
    a_pause_lifted_among_the_deletes_is_put_back_before_they_end,
    what_controllers_did_while_the_move_was_dead_is_carried_over,
    a_copy_changed_on_the_target_is_repaired_before_the_commit,
    a_copy_lost_after_its_original_keeps_the_cluster_paused,
    a_cluster_made_again_on_the_source_keeps_its_copy_paused,
    a_remade_object_does_not_overwrite_the_one_that_moved,
    wiping_our_marks_in_mid_release_costs_no_copy,
    late_objects_keep_their_owners_across_a_kill,
    what_is_new_on_the_source_after_the_target_went_on_alone_is_not_deleted,
    marks_wiped_just_before_a_delete_are_put_back,
    a_cluster_whose_copy_went_in_mid_release_is_not_copied_again,
];

async fn lift_pause(case: &Case) -> Result<()> {
    case.patch_source("Cluster/alpha", json!({"spec": {"paused": null}})).await.map(drop)
}

async fn an_edit_reaches_the_target_at_any_moment() -> Result<()> {
    let moments: [(Moment, _); 6] = [
        (is_copying, "Machine/alpha-cp"),
        (is_copying, "ClusterClass/small"),
        (Call::is_commit, "Machine/alpha-cp"),
        (is_deleting, "LabMachine/alpha-cp"),
        (is_last_delete, "Cluster/alpha"),
        (|call| call.is(Side::Source, "DELETE", "/clusterclasses/"), "ClusterClass/small"),
    ];
    let at = async |(moment, id): (fn(&Call) -> bool, &'static str)| {
        let case = Case::new().await?;
        case.once(moment, move |case| async move {
            case.patch_source(&format!("{id}?fieldManager=editor"), json!({"spec": {"note": "late"}}))
                .await
                .map(drop)
        });
        case.run("").await?.exits(0);
        let copy = case.on_target(id).await?;
        assert_eq!(copy["spec"]["note"], "late", "{id}");
        assert_eq!(copy["metadata"]["finalizers"], case.before()[0].0[id]["metadata"]["finalizers"]);
        assert!(copy.to_string().contains("editor") && !copy.to_string().contains("capi-move"), "{copy}");
        let [left, arrived] = case.states().await?;
        assert!(left.0.is_empty() && arrived.ids() == case.before()[0].ids());
        anyhow::Ok(())
    };
    futures::future::try_join_all(moments.map(at)).await.map(drop)
}

async fn an_object_made_after_the_commit_moves_too() -> Result<()> {
    for (moment, owner) in
        [(Call::is_commit as fn(&Call) -> bool, "Machine/alpha-cp"), (is_deleting, "Cluster/alpha")]
    {
        let case = Case::new().await?;
        case.once(moment, move |case| async move {
            fleet::load(case.source(), &case.namespace, vec![object("Widget/late", &[owner])]).await
        });
        case.run("").await?.exits(0);
        let copy = case.on_target("Widget/late").await?;
        assert_eq!(
            copy["metadata"]["ownerReferences"][0]["uid"],
            case.on_target(owner).await?["metadata"]["uid"]
        );
        assert!(case.states().await?[0].0.is_empty() && !copy.to_string().contains("capi-move"));
    }
    Ok(())
}

async fn an_object_deleted_before_the_commit_does_not_arrive() -> Result<()> {
    let case = Case::new().await?;
    fleet::load(case.source(), &case.namespace, vec![object("Widget/brief", &["Cluster/alpha"])]).await?;
    case.once(is_copying, async |case| case.source().delete(&case.namespace, "Widget/brief").await.map(drop));
    case.run("").await?.exits(0).says("again, which changed");
    case.ensure_moved().await
}

async fn a_cluster_deleted_before_the_commit_is_not_brought_back() -> Result<()> {
    let case = Case::new().await?;
    case.stop_controllers();
    case.once(is_copying, async |case| {
        case.source().delete(&case.namespace, "Cluster/alpha").await.map(drop)
    });
    case.run("--skip-check pause-ack").await?.exits(1).says("is being deleted");
    let [left, arrived] = case.states().await?;
    assert!(
        arrived.0.is_empty()
            && left.ids() == case.before()[0].ids()
            && left.0["Cluster/alpha"]["spec"]["paused"].is_null()
    );
    Ok(())
}

async fn an_object_that_keeps_changing_undoes_the_move() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |case, call| {
        if call.write.is_some()
            && call.side == Side::Target
            && call.path.contains("/labclusters")
            && call.method != "DELETE"
        {
            case.patch_source("LabCluster/alpha", json!({"spec": {"beat": call.write}})).await?;
        }
        Ok(Verdict::Pass)
    });
    case.run("").await?.exits(1).says("kept changing").says("LabCluster");
    let [left, arrived] = case.states().await?;
    assert!(arrived.0.is_empty() && left.uids() == case.before()[0].uids());
    Ok(())
}

async fn a_pause_lifted_before_the_commit_undoes_the_move() -> Result<()> {
    let case = Case::new().await?;
    case.once(is_copying, async |case| lift_pause(&case).await);
    case.run("").await?.exits(1).says("had its pause lifted");
    case.ensure_as_before().await
}

async fn a_pause_lifted_after_the_commit_is_put_back() -> Result<()> {
    let at = async |moment: fn(&Call) -> bool| {
        let case = Case::new().await?;
        case.manage(capi_move_e2e::stand_in::Manner { restores_finalizers: true, machines_sleep: false });
        case.once(moment, async |case| lift_pause(&case).await);
        case.run("").await?.exits(0).says("it has been paused again");
        case.ensure_moved().await
    };
    futures::future::try_join_all([Call::is_commit, Call::is_mirror, is_last_delete].map(at)).await.map(drop)
}

async fn a_pause_lifted_among_the_deletes_is_put_back_before_they_end() -> Result<()> {
    let case = Case::new().await?;
    case.stop_audit("the deletes go on until the next look at the pause, and do not wait after it").await?;
    case.once(is_deleting, async |case| {
        lift_pause(&case).await?;
        // This delete is held up, so only the look beside the deletes can see it.
        let is_paused =
            || async { case.on_source("Cluster/alpha").await.is_ok_and(|now| now["spec"]["paused"] == true) };
        until("the pause is back", is_paused).await?;
        let has_retried = case.wire.calls().iter().filter(|call| is_deleting(call)).count() > 1;
        ensure!(!has_retried, "the pause came back only after the delete had timed out");
        Ok(())
    });
    case.run("").await?.exits(0).says("it has been paused again");
    case.ensure_moved().await
}

async fn what_controllers_did_while_the_move_was_dead_is_carried_over() -> Result<()> {
    let case = Case::with(vec![object("Widget/old", &["Cluster/alpha"])]).await?;
    case.kill_at(Call::is_commit).await?;
    lift_pause(&case).await?;
    case.source().delete(&case.namespace, "Widget/old").await?;
    fleet::load(case.source(), &case.namespace, vec![object("Widget/new", &["Cluster/alpha"])]).await?;
    case.run("").await?.exits(0).says("it has been paused again");
    let [left, arrived] = case.states().await?;
    assert!(left.0.is_empty() && arrived.filtered(|id| id.starts_with("Widget")).ids() == ["Widget/new"]);
    Ok(())
}

async fn a_copy_changed_on_the_target_is_repaired_before_the_commit() -> Result<()> {
    let case = Case::new().await?;
    case.once(is_copying, async |case| {
        case.target()
            .patch(&case.namespace, "Machine/alpha-cp", json!({"spec": {"providerID": "wrong"}}))
            .await?;
        case.target().delete(&case.namespace, "Secret/alpha-ca").await.map(drop)
    });
    case.run("").await?.exits(0).says("again, which changed");
    case.ensure_moved().await
}

async fn a_copy_lost_after_its_original_keeps_the_cluster_paused() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_last_delete).await?;
    case.force_delete(Side::Target, "LabMachine/alpha-cp").await?;
    let alone = case.bare_command(&format!("abort --to {}", case.kubeconfigs[1].display()))?;
    for run in [case.run("").await?, case.execute(alone).await?] {
        run.exits(3).says("[whole-copy]").says("LabMachine").says("alpha-cp");
        assert_eq!(case.on_target("Cluster/alpha").await?["spec"]["paused"], true);
    }
    case.stop_audit("the operator has it unpaused without the lost copy").await?;
    case.run("--skip-check whole-copy").await?.exits(0);
    assert!(case.on_target("Cluster/alpha").await?["spec"]["paused"].is_null());
    Ok(())
}

async fn a_cluster_made_again_on_the_source_keeps_its_copy_paused() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_last_delete).await?;
    if case.on_source("Cluster/alpha").await.is_ok() {
        case.patch_source("Cluster/alpha", json!({"metadata": {"finalizers": null}})).await?;
    }
    let again = case.source().create(&case.namespace, object("Cluster/alpha", &[])).await?;
    case.run("").await?.exits(3).says("was created again on the source after it had moved");
    assert_eq!(case.on_target("Cluster/alpha").await?["spec"]["paused"], true);
    assert_eq!(text(&case.on_source("Cluster/alpha").await?["metadata"]["uid"]), again["metadata"]["uid"]);
    case.source().delete(&case.namespace, "Cluster/alpha").await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_remade_object_does_not_overwrite_the_one_that_moved() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/secrets/alpha-ca")).await?;
    case.source()
        .create(
            &case.namespace,
            with(object("Secret/alpha-ca", &[]), &["stringData", "tls.key"], "a fresh key"),
        )
        .await?;
    case.run("").await?.exits(3).says("differs from the target's at data");
    case.source().delete(&case.namespace, "Secret/alpha-ca").await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn wiping_our_marks_in_mid_release_costs_no_copy() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/machines/")).await?;
    case.patch_source("Cluster/alpha", json!({"metadata": {"annotations": null}, "spec": {"paused": null}}))
        .await?;
    case.run("").await?.exits(0).says("it has been paused again");
    case.ensure_moved().await
}

async fn late_objects_keep_their_owners_across_a_kill() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_deleting).await?;
    let late = vec![object("Secret/late", &["Cluster/alpha"]), object("Widget/later", &["Secret/late"])];
    fleet::load(case.source(), &case.namespace, late).await?;
    case.kill_at(|call| call.is(Side::Target, "POST", "/secrets")).await?;
    case.run("").await?.exits(0);
    let (owner, dependent) = (case.on_target("Secret/late").await?, case.on_target("Widget/later").await?);
    assert_eq!(dependent["metadata"]["ownerReferences"][0]["uid"], owner["metadata"]["uid"]);
    assert!(!format!("{owner}{dependent}").contains("capi-move"));
    Ok(())
}

async fn what_is_new_on_the_source_after_the_target_went_on_alone_is_not_deleted() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(Call::is_mirror).await?;
    case.run_alone("abort", Side::Target).await?.exits(0);
    fleet::load(case.source(), &case.namespace, vec![object("Widget/new", &["Cluster/alpha"])]).await?;
    case.run("abort").await?.exits(3).says("only the source has Widget");
    case.source().delete(&case.namespace, "Widget/new").await?;
    case.run("abort").await?.exits(0);
    case.ensure_moved().await
}

async fn marks_wiped_just_before_a_delete_are_put_back() -> Result<()> {
    let case = Case::new().await?;
    case.once(is_deleting, async |case| {
        let paused = "cluster.x-k8s.io/paused";
        case.source().annotate(&case.namespace, "LabMachine/alpha-cp", paused, None).await.map(drop)
    });
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_cluster_whose_copy_went_in_mid_release_is_not_copied_again() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/machines/")).await?;
    case.force_delete(Side::Target, "Cluster/alpha").await?;
    case.stop_controllers();
    case.run("--skip-check whole-copy").await?.exits(3).says("[whole-copy]");
    assert!(case.on_target("Cluster/alpha").await.is_err());
    assert_eq!(case.on_source("Cluster/alpha").await?["spec"]["paused"], true);
    Ok(())
}

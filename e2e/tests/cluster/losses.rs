//! A journal, a namespace or the Cluster itself is deleted while the move is dead.

use std::sync::Arc;

use anyhow::{Context, Result};
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, until};
use futures::future::try_join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::case::{Case, Moment, is_copying, object};
use crate::lab::Lab;

crate::tests![
    only_its_own_skip_unpauses_a_cluster_that_is_being_deleted,
    without_both_journals_it_stops_and_loses_nothing,
    either_journal_is_enough_to_finish,
    abort_gives_the_cluster_back_when_the_targets_namespace_is_deleted,
    a_move_starts_over_when_the_targets_namespace_is_deleted,
    the_copy_runs_when_the_sources_namespace_is_deleted_after_the_commit,
    the_last_copy_of_a_cluster_is_deleted_only_on_request,
    nothing_is_deleted_for_a_namespace_that_is_deleted_at_the_commit,
    a_copy_deleted_at_the_last_moment_is_not_unpaused,
    one_cluster_that_runs_does_not_vouch_for_the_rest_of_its_unit,
];

/// By then the source has lost the Machine and the kubeconfig.
fn is_half_deleted(call: &Call) -> bool {
    call.is(Side::Source, "DELETE", "/labcontrolplanes/")
}

async fn delete_journal(case: &Case, side: Side) -> Result<()> {
    let records = case.states().await?[side as usize].filtered(|id| id.starts_with("ConfigMap/capi-move"));
    assert_eq!(records.0.len(), 2, "a header and a unit's record");
    for id in records.ids() {
        case.plane(side).delete(&case.namespace, id).await?;
    }
    Ok(())
}

/// How far the deletion of a namespace has got.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Deletion {
    /// The paused controllers keep their finalizers on, so it stays like this.
    Terminating,
    /// Someone has taken those off too.
    Gone,
}

/// Without the finalizer of the kind that knows of no pause, whose deletion logic no program can
/// keep from running once a namespace is deleted.
async fn without_network_finalizer() -> Result<Arc<Case>> {
    let mut objects = [fleet::shared()?, fleet::cluster("alpha")?].concat();
    for network in objects.iter_mut().filter(|object| object["kind"] == "LabCluster") {
        network["metadata"].as_object_mut().context("no metadata")?.remove("finalizers");
    }
    Case::on(Lab::common().await?, objects).await
}

async fn killed_at(moment: Moment) -> Result<Arc<Case>> {
    let case = without_network_finalizer().await?;
    case.kill_at(moment).await.map(|()| case)
}

async fn delete_namespace(case: &Case, side: Side, deletion: Deletion) -> Result<()> {
    let (plane, namespace) = (case.plane(side), format!("Namespace/{}", case.namespace));
    let objects = case.objects(side).await?;
    if deletion == Deletion::Gone {
        for id in objects.ids() {
            plane.patch(&case.namespace, id, json!({"metadata": {"finalizers": null}})).await?;
        }
    }
    plane.delete("", &namespace).await?;
    // The controller sets the conditions once it has been through every kind.
    until("the namespace is deleted", || async {
        let now = plane.get("", &namespace).await.unwrap();
        now.is_none_or(|now| deletion == Deletion::Terminating && now["status"]["conditions"].is_array())
    })
    .await?;
    if side == Side::Source {
        case.count_source_as_lost().await;
    } else if let Some(audit) = case.wire.audit().await.as_mut() {
        audit.read_again(side, &objects.ids()).await?;
    }
    Ok(())
}

/// With only its CA gone, the source looks like a Cluster that has not begun to move, and the
/// CA's copy like a stale one.
async fn without_both_journals_it_stops_and_loses_nothing() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |case, call| {
        if !call.is(Side::Source, "DELETE", "") || call.write.is_none() || call.path.ends_with("alpha-ca") {
            return Ok(Verdict::Pass);
        }
        until("the CA has gone", || async { case.on_source("Secret/alpha-ca").await.is_err() }).await?;
        // Each of the other deletes comes here, and only the first finds the program alive.
        let _ = case.signal(Signal::KILL);
        Ok(Verdict::Reset)
    });
    assert!(case.run("--lock-term 1s").await?.was_killed());
    case.wire.set_hook(None);
    delete_journal(&case, Side::Source).await?;
    delete_journal(&case, Side::Target).await?;
    let copies = case.objects(Side::Target).await?;
    // Nothing says which Clusters were chosen, so a `move` might take more than was meant.
    let status = case.run("status").await?.exits(0);
    assert!(
        status.command("The move's journal is lost").contains(" abort ") && !status.mentions("To finish")
    );
    for command in ["move", "abort"] {
        case.run(command).await?.exits(3).says("[whole-copy]");
        assert_eq!(case.objects(Side::Target).await?.uids(), copies.uids());
    }
    case.run("--skip-check whole-copy").await?.exits(0);
    case.ensure_moved().await
}

async fn either_journal_is_enough_to_finish() -> Result<()> {
    let without = async |side| {
        let case = Case::new().await?;
        case.kill_at(is_half_deleted).await?;
        delete_journal(&case, side).await?;
        case.run("").await?.exits(0);
        case.ensure_moved().await
    };
    try_join_all([Side::Source, Side::Target].map(without)).await.map(drop)
}

async fn abort_gives_the_cluster_back_when_the_targets_namespace_is_deleted() -> Result<()> {
    let trial = async |(moment, deletion): (Moment, Deletion)| {
        let case = killed_at(moment).await?;
        delete_namespace(&case, Side::Target, deletion).await?;
        case.run("abort").await?.exits(0);
        let ([left, _], [all, _]) = (case.states().await?, case.before());
        assert_eq!(left.uids(), all.uids());
        left.ensure_same(&all)?;
        case.ensure_no_fence(&case.namespace).await
    };
    // At the mirror the originals are marked, and have lost their finalizers.
    let trials: [(Moment, _); 4] = [
        (is_copying, Deletion::Terminating),
        (Call::is_commit, Deletion::Gone),
        (Call::is_mirror, Deletion::Terminating),
        (Call::is_mirror, Deletion::Gone),
    ];
    try_join_all(trials.map(trial)).await.map(drop)
}

async fn a_move_starts_over_when_the_targets_namespace_is_deleted() -> Result<()> {
    let trial = async |(moment, deletion): (Moment, Deletion)| {
        let case = killed_at(moment).await?;
        delete_namespace(&case, Side::Target, deletion).await?;
        case.run("").await?.exits(0);
        case.ensure_moved().await
    };
    let trials: [(Moment, _); 3] = [
        (is_copying, Deletion::Gone),
        (Call::is_commit, Deletion::Terminating),
        (Call::is_mirror, Deletion::Gone),
    ];
    try_join_all(trials.map(trial)).await.map(drop)
}

/// The source's journal goes with it, and at the commit itself the target has not heard of that.
async fn the_copy_runs_when_the_sources_namespace_is_deleted_after_the_commit() -> Result<()> {
    let trial = async |(moment, deletion): (Moment, Deletion)| {
        let case = killed_at(moment).await?;
        delete_namespace(&case, Side::Source, deletion).await?;
        if deletion == Deletion::Gone {
            // Nothing is left to tell of the commit, and an empty source may be the wrong one.
            case.run("").await?.exits(3).says("--skip-check two-managers");
            case.run_alone("abort --skip-check two-managers", Side::Target).await?.exits(0);
        } else {
            case.run("").await?.exits(0);
        }
        case.states().await?[1].ensure_same(&case.before()[0])?;
        case.ensure_no_fence(&case.namespace).await
    };
    let trials: [(Moment, _); 3] = [
        (Call::is_commit, Deletion::Terminating),
        (Call::is_commit, Deletion::Gone),
        (is_half_deleted, Deletion::Terminating),
    ];
    try_join_all(trials.map(trial)).await.map(drop)
}

/// Its servers may still be there, and nothing else knows of them.
async fn the_last_copy_of_a_cluster_is_deleted_only_on_request() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_copying).await?;
    case.stop_controllers();
    case.force_delete(Side::Source, "Cluster/alpha").await?;
    let copies = case.objects(Side::Target).await?;
    for command in ["move", "abort"] {
        case.run(command).await?.exits(3).says("[last-copy]");
        assert_eq!(case.objects(Side::Target).await?.uids(), copies.uids());
    }
    case.run("--skip-check last-copy").await?.exits(0).says("alpha: undone");
    let left =
        case.objects(Side::Target).await?.filtered(|id| id.contains("alpha") && !id.contains("Binding"));
    assert_eq!(left.ids(), [""; 0]);
    Ok(())
}

/// For some seconds the namespace still has every copy, and takes the journal's updates.
async fn nothing_is_deleted_for_a_namespace_that_is_deleted_at_the_commit() -> Result<()> {
    let case = without_network_finalizer().await?;
    case.stop_audit("the namespace takes its objects away behind the audit's back").await?;
    case.once(Call::is_commit, async |case| {
        case.target().delete("", &format!("Namespace/{}", case.namespace)).await.map(drop)
    });
    let moved = case.run("").await?;
    assert!(matches!(moved.code, Some(1 | 3)), "{}", moved.stderr);
    case.run("abort").await?.exits(0);
    case.states().await?[0].ensure_same(&case.before()[0])
}

/// Its finalizer keeps it there, and its controllers would destroy the servers.
async fn a_copy_deleted_at_the_last_moment_is_not_unpaused() -> Result<()> {
    let case = Case::new().await?;
    case.stop_audit("someone deletes the last copy").await?;
    let is_deleting_the_cluster =
        |call: &Call| call.write.is_some() && call.is(Side::Source, "DELETE", "/clusters/");
    case.once(is_deleting_the_cluster, async |case| {
        case.target().delete(&case.namespace, "Cluster/alpha").await.map(drop)
    });
    case.run("").await?.exits(3).says("someone has deleted it");
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    Ok(())
}

/// One Cluster owns the other, which makes them one unit.
async fn one_cluster_that_runs_does_not_vouch_for_the_rest_of_its_unit() -> Result<()> {
    let mut beta = fleet::cluster("beta")?;
    let cluster = beta.iter_mut().find(|object| object["kind"] == "Cluster").context("no Cluster")?;
    cluster["metadata"]["ownerReferences"] =
        object("Widget/any", &["Cluster/alpha"])["metadata"]["ownerReferences"].take();
    let case = Case::with(beta).await?;
    case.kill_at(Call::is_mirror).await?;
    case.stop_audit("someone unpauses one copy, and deletes another").await?;
    case.target().patch(&case.namespace, "Cluster/alpha", json!({"spec": {"paused": null}})).await?;
    case.target().delete(&case.namespace, "Secret/beta-ca").await?;
    case.run("").await?.exits(0);
    case.on_target("Secret/beta-ca").await.map(drop)
}

async fn only_its_own_skip_unpauses_a_cluster_that_is_being_deleted() -> Result<()> {
    let case = killed_at(Call::is_pause).await?;
    case.stop_controllers();
    delete_namespace(&case, Side::Source, Deletion::Terminating).await?;
    let skip = format!("--skip-check being-deleted:Cluster/{}/alpha", case.namespace);
    case.run("abort --skip-check last-copy,whole-copy,namesake").await?.exits(3).says(&skip);
    assert!(case.is_paused(Side::Source, "Cluster/alpha").await?);
    case.stop_audit("the operator lets the servers go").await?;
    case.run(&format!("abort {skip}")).await?.exits(0);
    assert!(!case.is_paused(Side::Source, "Cluster/alpha").await?);
    Ok(())
}

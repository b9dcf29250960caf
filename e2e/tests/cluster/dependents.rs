//! No delete of ours lets the garbage collector take anything.

use anyhow::Result;
use capi_move_e2e::until;
use capi_move_e2e::wire::{Call, Side, Verdict};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::case::{Case, Moment, is_copying, is_deleting, is_last_delete, object, with};
use crate::restores::refusal;

crate::tests![
    one_that_is_born_at_any_moment_of_a_move_survives_and_is_named,
    the_run_after_a_kill_frees_what_the_fence_has_kept,
    an_undo_takes_nothing_from_the_target_either,
    with_no_fence_every_kind_is_listed_before_the_deletes,
    the_garbage_of_others_is_collected_once_the_move_has_ended,
];

const SECRET: &str = "Secret/late";
const CLAIM: &str = "PersistentVolumeClaim/late";

async fn bear(case: &Case, side: Side, id: &str, owner: &str) -> Result<()> {
    let owner = case.plane(side).object(&case.namespace, owner).await?;
    let metadata = &owner["metadata"];
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"],
    });
    let mut dependent = with(object(id, &[]), &["metadata", "ownerReferences"], vec![reference]);
    if id == CLAIM {
        dependent["spec"] =
            json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    }
    case.plane(side).create(&case.namespace, dependent).await.map(drop)
}

/// A claim has a finalizer, so one that the collector has taken is still there, and terminating.
async fn ensure_freed(case: &Case, side: Side, id: &str) -> Result<()> {
    case.plane(side).await_garbage_collector().await?;
    let metadata = &case.plane(side).object(&case.namespace, id).await?["metadata"];
    assert_eq!([&metadata["deletionTimestamp"], &metadata["ownerReferences"]], [&Value::Null; 2], "{id}");
    case.ensure_no_fence(&case.namespace).await
}

async fn one_that_is_born_at_any_moment_of_a_move_survives_and_is_named() -> Result<()> {
    let trial = async |(moment, id, owner): (Moment, &'static str, &'static str)| {
        let case = Case::new().await?;
        *case.wire.audit().await = None;
        case.once(moment, move |case| async move { bear(&case, Side::Source, id, owner).await });
        case.run("")
            .await?
            .exits(0)
            .says("[left-behind]")
            .says(&format!("/late appeared under {}", &owner[..7]));
        case.states().await?[1].ensure_same(&case.before()[0])?;
        ensure_freed(&case, Side::Source, id).await
    };
    let trials: [(Moment, _, _); 5] = [
        (is_copying, CLAIM, "Cluster/alpha"),
        (is_deleting, SECRET, "LabControlPlane/alpha"),
        (|call| call.is(Side::Source, "DELETE", "/labcontrolplanes/"), SECRET, "LabControlPlane/alpha"),
        (is_last_delete, SECRET, "Cluster/alpha"),
        (|call| call.is(Side::Source, "DELETE", "/clusterclasses/"), CLAIM, "ClusterClass/small"),
    ];
    try_join_all(trials.map(trial)).await.map(drop)
}

async fn the_run_after_a_kill_frees_what_the_fence_has_kept() -> Result<()> {
    let trial = async |command: &str| {
        let case = Case::new().await?;
        case.kill_at(Call::is_mirror).await?;
        bear(&case, Side::Source, CLAIM, "LabControlPlane/alpha").await?;
        case.kill_at(is_last_delete).await?;
        case.source().await_garbage_collector().await?;
        case.run(command).await?.exits(0).says("/late appeared under");
        ensure_freed(&case, Side::Source, CLAIM).await
    };
    try_join_all(["move", "abort"].map(trial)).await.map(drop)
}

async fn an_undo_takes_nothing_from_the_target_either() -> Result<()> {
    let case = Case::new().await?;
    case.kill_before(Call::is_commit).await?;
    bear(&case, Side::Target, CLAIM, "Cluster/alpha").await?;
    case.run("abort").await?.exits(0).says("being removed from the target");
    case.ensure_as_before().await?;
    ensure_freed(&case, Side::Target, CLAIM).await
}

async fn with_no_fence_every_kind_is_listed_before_the_deletes() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |case, call| {
        if call.is(Side::Source, "POST", "/validatingadmissionpolicies") {
            return Ok(refusal());
        }
        if call.is_mirror() {
            bear(&case, Side::Source, CLAIM, "Cluster/alpha").await?;
        }
        Ok(Verdict::Pass)
    });
    case.run("").await?.exits(0).says("/late appeared under");
    ensure_freed(&case, Side::Source, CLAIM).await
}

async fn the_garbage_of_others_is_collected_once_the_move_has_ended() -> Result<()> {
    let case =
        Case::with(vec![object("Widget/unrelated", &[]), object(SECRET, &["Widget/unrelated"])]).await?;
    *case.wire.audit().await = None;
    case.once(is_deleting, async |case| {
        case.source().delete(&case.namespace, "Widget/unrelated").await.map(drop)
    });
    assert!(!case.run("").await?.exits(0).mentions("appeared under"));
    until("it is collected", || async { case.on_source(SECRET).await.is_err() }).await
}

//! Admission that would refuse or spoil a write after the commit is found before it.

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side};
use serde_json::{Value, json};

use crate::case::Case;
use crate::webhook;

crate::tests![
    a_source_that_denies_updates_to_secrets_keeps_its_cluster,
    a_target_that_denies_the_unpause_gets_no_cluster,
    a_quota_that_refuses_the_mirror_undoes_the_move,
    a_webhook_that_drops_our_annotations_leaves_the_target_clean,
];

async fn ensure_undone_in_time(case: &Case) -> Result<()> {
    assert!(!case.wire.calls().iter().any(Call::is_commit));
    case.ensure_as_before().await
}

/// No Secret could be marked for its delete.
async fn a_source_that_denies_updates_to_secrets_keeps_its_cluster() -> Result<()> {
    let case = Case::new().await?;
    webhook::guard(case.source(), &case.namespace, "UPDATE", "Secret", "false").await?;
    case.run("").await?.exits(1).says("[source-delete] Secret");
    ensure_undone_in_time(&case).await
}

async fn a_target_that_denies_the_unpause_gets_no_cluster() -> Result<()> {
    let case = Case::new().await?;
    let stays_paused = "has(object.spec.paused) && object.spec.paused";
    webhook::guard(case.target(), &case.namespace, "UPDATE", "Cluster", stays_paused).await?;
    case.run("").await?.exits(1).says("[target-accepts]").says("it is protected");
    ensure_undone_in_time(&case).await
}

async fn a_quota_that_refuses_the_mirror_undoes_the_move() -> Result<()> {
    let case = Case::new().await?;
    // The journal's header and the resource set's ConfigMap.
    webhook::limit_config_maps(case.target(), &case.namespace, 2).await?;
    case.run("").await?.exits(1).says("exceeded quota");
    let last = case.wire.calls().into_iter().rfind(|call| call.is(Side::Target, "POST", "/configmaps"));
    assert_eq!(last.unwrap().body["metadata"]["labels"]["capi-move/journal"], "unit");
    ensure_undone_in_time(&case).await
}

fn drop_our_annotations(object: &Value) -> Value {
    let names = object["metadata"]["annotations"].as_object().into_iter().flatten().map(|(name, _)| name);
    let remove = |name: &String| json!({"op": "remove", "path": format!("/metadata/annotations/{}", name.replace('/', "~1"))});
    webhook::patching(names.filter(|name| name.starts_with("capi-move/")).map(remove).collect())
}

/// They are all that tells our copies from the target's own objects.
async fn a_webhook_that_drops_our_annotations_leaves_the_target_clean() -> Result<()> {
    let trial = async |(operations, resources): (&[&str], &[&str])| {
        let case = Case::new().await?;
        let port = webhook::register_for(case.target(), &case.namespace, operations, resources).await?;
        let _server = webhook::serve(case.target(), port, drop_our_annotations).await?;
        case.run("").await?.exits(1).says("[target-accepts]");
        ensure_undone_in_time(&case).await
    };
    let trials: [(&[&str], &[&str]); 3] =
        [(&["CREATE", "UPDATE"], &["*"]), (&["UPDATE"], &["*"]), (&["CREATE", "UPDATE"], &["clusters"])];
    futures::future::try_join_all(trials.map(trial)).await.map(drop)
}

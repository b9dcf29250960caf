//! A move spares a small API server, and a namespace's unrelated Secrets.

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, until};
use http::Method;
use serde_json::{Value, json};

use crate::case::{Case, object, with};

crate::tests![it_backs_off_under_a_tight_priority_level, unrelated_secrets_are_not_downloaded];

async fn it_backs_off_under_a_tight_priority_level() -> Result<()> {
    let case = Case::new().await?;
    let user = &case.namespace;
    fleet::confine(case.target(), user).await?;
    let mut config: Value = serde_saphyr::from_str(&std::fs::read_to_string(&case.kubeconfigs[1])?)?;
    config["users"][0]["user"]["as"] = user.as_str().into();
    std::fs::write(&case.kubeconfigs[1], config.to_string())?;
    let metrics = || async {
        let (_, metrics) = case.target().raw(Method::GET, "/metrics", "", &Value::Null).await.unwrap();
        String::from_utf8_lossy(&metrics)
            .contains(&format!("nominal_limit_seats{{priority_level=\"{user}\"}}"))
    };
    until("the priority level holds", metrics).await?;
    case.run("-v 1").await?.exits(0).says("HTTP 429").says("slowing down to");
    case.ensure_moved().await
}

async fn unrelated_secrets_are_not_downloaded() -> Result<()> {
    let unrelated: Vec<_> = (0..30).map(|index| format!("Secret/release-{index}")).collect();
    let tied = vec![
        object("Secret/owned", &["Secret/alpha-ca"]),
        object("Secret/read", &[]),
        with(object("Secret/labelled", &[]), &["metadata", "labels", "clusterctl.cluster.x-k8s.io/move"], ""),
    ];
    let crowd: Vec<_> = unrelated.iter().map(|id| object(id, &[])).collect();
    let case = Case::with([crowd.clone(), tied].concat()).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"secretRef": {"name": "read"}}})).await?;
    fleet::load(case.target(), &case.namespace, crowd).await?;
    case.remember().await?;
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/secrets/owned")).await?;
    case.run("").await?.exits(0);

    let [all, _] = case.before();
    case.ensure_holds(&all.filtered(|id| id.contains("release") || id == "Secret/read"), &all).await?;
    let lists_whole =
        |call: &Call| call.path.ends_with("/secrets") && call.method == "GET" && !call.metadata_only;
    let is_bounded = |call: &Call| {
        call.query.contains("limit=16") || call.query.contains("labelSelector=cluster.x-k8s.io")
    };
    assert!(
        case.wire
            .calls()
            .iter()
            .all(|call| !call.path.contains("release") && (!lists_whole(call) || is_bounded(call)))
    );
    Ok(())
}

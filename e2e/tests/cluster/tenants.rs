//! What one namespace's move may take from another, and what it must leave to it.

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::Call;
use serde_json::json;

use crate::case::{Case, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};

crate::tests![
    a_tenant_takes_no_secret_of_another_namespace_by_naming_it,
    what_a_cluster_of_another_namespace_needs_is_copied_and_kept,
];

async fn a_tenant_takes_no_secret_of_another_namespace_by_naming_it() -> Result<()> {
    let secret = |name: &str, value: &str| with(object(name, &[]), &["stringData", "key"], value);
    let secrets = vec![secret("Secret/by-field", "source"), secret("Secret/by-variable", "source")];
    let (admin, case) = (Case::on(Lab::common().await?, secrets).await?, Case::new().await?);
    let far = &admin.namespace;
    admin.target().create(far, secret("Secret/by-variable", "target")).await?;
    admin.remember().await?;
    let variable = json!({"name": "v", "value": {"secretRef": {"name": "by-variable", "namespace": far}}});
    case.patch_source("Cluster/alpha", json!({"spec": {"topology": {"variables": [variable]}}})).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"credentialsName": format!("{far}/by-field")}}))
        .await?;
    case.remember().await?;

    // The remedy, for an operator who knows that the provider does follow that field.
    let references = json!([{"at": "/spec/credentialsName", "kind": "Secret"}]);
    let row = json!({"group": INFRASTRUCTURE, "kinds": ["LabCluster"], "references": references});
    let (profile, rows) =
        (case.path("profile"), json!({"format": 1, "providers": {"lab": [row]}}).to_string());
    let dry_run = format!("--dry-run --profile {profile}");
    std::fs::write(&profile, rows.replace("LabCluster", "LabClusters"))?;
    case.run(&dry_run).await?.exits(1).says("row 1 of lab in the profile").says("as \"LabCluster\"");
    std::fs::write(&profile, rows)?;
    case.run(&dry_run)
        .await?
        .exits(0)
        .says(&format!("From outside the scope:\n  Secret {far}/by-field  (named by"));

    (case.run("").await?.exits(0))
        .says(&format!("Secret {far}/by-field stays on the source"))
        .says(&format!("Secret {far}/by-variable is not taken"));
    case.ensure_moved().await?;
    admin.ensure_as_before().await
}

async fn what_a_cluster_of_another_namespace_needs_is_copied_and_kept() -> Result<()> {
    let labelled =
        with(object("Secret/login", &[]), &["metadata", "labels", "clusterctl.cluster.x-k8s.io/move"], "");
    let case = Case::with(vec![labelled, object("Secret/token", &["Cluster/alpha"])]).await?;
    let neighbour = Case::on(case.lab.clone(), [fleet::shared()?, fleet::cluster("beta")?].concat()).await?;
    let naming = |name| json!({"kind": "Secret", "name": name, "namespace": case.namespace});
    let spec = json!({"identityRef": naming("login"), "tokenSecretRef": naming("token")});
    neighbour.patch_source("LabCluster/beta", json!({ "spec": spec })).await?;
    case.kill_at(Call::is_commit).await?;
    // It does not look at other namespaces again, and goes by the journal.
    case.run("abort").await?.exits(0);
    case.source().await_garbage_collector().await?;
    let [left, arrived] = case.states().await?;
    assert_eq!(left.ids(), ["Secret/login", "Secret/token"]);
    arrived.ensure_same(&case.before()[0])
}

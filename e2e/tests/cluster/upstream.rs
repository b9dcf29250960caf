//! Cluster API's own CRDs, and a cluster that its controllers built.

use std::sync::Arc;

use anyhow::{Context, Result};
use capi_move_e2e::fleet::{self, UPSTREAM, Upstream};
use capi_move_e2e::text;
use capi_move_e2e::wire::{Call, Side};
use serde_json::json;

use crate::case::{Case, object, with};
use crate::lab::Lab;
use crate::restores::NO_NODES;

crate::tests![the_captured_cluster_moves_and_is_restored_whole, a_v1beta1_source_moves_to_a_v1beta2_target];

pub fn upstream() -> Result<Upstream> {
    Upstream::find().with_context(|| format!("{UPSTREAM} is not set; see docs/testing.md"))
}

async fn the_captured_cluster_moves_and_is_restored_whole() -> Result<()> {
    let (crds, objects) = (upstream()?.crds("v1.13.4")?, upstream()?.fleet(&["alpha".into()])?);
    let lab = Lab::start(crds.clone(), crds).await?;
    let case = Case::without_target_namespace(lab.clone(), objects.clone()).await?;
    assert_eq!(case.before()[0].0.len(), 48);
    assert!(!case.run("").await?.exits(0).mentions("warning"));
    case.target().await_garbage_collector().await?;
    case.ensure_moved().await?;
    // The next has the same servers and the same CA.
    case.target().patch(&case.namespace, "Cluster/alpha", json!({"spec": {"paused": true}})).await?;

    let case = Case::on(lab, objects).await?;
    case.kill_at(|call| call.is(Side::Target, "POST", "/kubeadmconfigs")).await?;
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await?;
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/machines/")).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await?;
    case.target().patch(&case.namespace, "Cluster/alpha", json!({"spec": {"paused": true}})).await?;
    secrets_of_files_are_copied_and_kept(&case.lab).await?;
    clusterctls_backup_is_restored(&case.lab).await
}

/// As people ship audit policies and registry credentials. The class has only a placeholder.
async fn secrets_of_files_are_copied_and_kept(lab: &Arc<Lab>) -> Result<()> {
    let mut objects = upstream()?.fleet(&["alpha".into()])?;
    for object in &mut objects {
        let (spec, secret) = match (text(&object["kind"]), text(&object["metadata"]["name"])) {
            ("KubeadmControlPlane", _) => ("/spec/kubeadmConfigSpec", "audit-policy"),
            ("KubeadmConfigTemplate", "standard-worker") => ("/spec/template/spec", "replace_me"),
            ("KubeadmConfigTemplate", _) => ("/spec/template/spec", "registry"),
            _ => continue,
        };
        object.pointer_mut(spec).context("the capture has changed")?["files"] =
            json!([{"path": "/etc/file", "contentFrom": {"secret": {"name": secret, "key": "file"}}}]);
    }
    let kept = ["Secret/audit-policy", "Secret/registry"];
    objects.extend(kept.map(|id| with(object(id, &[]), &["stringData", "file"], id)));
    let case = Case::on(lab.clone(), objects).await?;
    case.run("").await?.exits(0).says("source too: 2 shared objects");
    case.ensure_moved_and_kept(&kept).await
}

/// Its pauses are lifted, and its field managers come back. The target runs clones of it by now.
async fn clusterctls_backup_is_restored(lab: &Arc<Lab>) -> Result<()> {
    let case = Case::on(lab.clone(), upstream()?.fleet(&["alpha".into()])?).await?;
    let (folder, to) = (upstream()?.backup(), case.kubeconfigs[1].display());
    let flags = format!(
        "move --to-kubeconfig {to} --to-namespace {} --from-directory {} {NO_NODES},two-managers",
        case.namespace,
        folder.display()
    );
    let drilled = case.execute(crate::drills::local_drill(&case, &folder.display().to_string())?).await?;
    drilled.exits(0).says("restored: 48 passed").says("has no CRD");
    case.count_source_as_lost().await;
    case.execute(case.unscoped_command(&flags)?).await?.exits(0).says("1 Cluster and 48 objects");
    case.target().await_garbage_collector().await?;
    let [all, _] = case.before();
    case.ensure_holds(&all, &all).await
}

/// These CRDs have no conversion webhook, so the objects keep to fields that both versions have.
async fn a_v1beta1_source_moves_to_a_v1beta2_target() -> Result<()> {
    let (old, new) = (upstream()?.crds("v1.9")?, upstream()?.crds("v1.13.4")?);
    let lab = Lab::start(old.clone(), new).await?;
    for kind in old.iter().map(|crd| text(&crd["spec"]["names"]["kind"])) {
        lab.target.use_version(kind, &lab.source.kind(kind)?.api_version);
    }
    let condition = |name, status| json!([{"type": name, "status": status, "reason": "R", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
    let status = json!({
        "infrastructureReady": true,
        "conditions": condition("ControlPlaneInitialized", "True"),
        "v1beta2": {"conditions": condition("Paused", "False")},
    });
    let cluster = with(
        with(object("Cluster/alpha", &[]), &["spec", "clusterNetwork", "serviceDomain"], "a.test"),
        &["status"],
        status,
    );
    let infrastructure = with(
        object("DockerCluster/alpha", &["Cluster/alpha"]),
        &["spec", "controlPlaneEndpoint"],
        json!({"host": "a.test", "port": 6443}),
    );
    let binding = with(object("ClusterResourceSetBinding/alpha", &[]), &["spec", "clusterName"], "alpha");
    let case = Case::on(lab.clone(), Vec::new()).await?;
    case.stop_controllers();
    fleet::load(
        case.source(),
        &case.namespace,
        vec![cluster, infrastructure, binding, object("Secret/alpha-ca", &[])],
    )
    .await?;
    case.remember().await?;

    case.run("--pause-timeout 1s").await?.exits(1).says("[pause-ack]");
    case.ensure_as_before().await?;
    case.once(Call::is_pause, async |case| {
        let answer = json!([{"type": "Paused", "status": "True", "reason": "R", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
        case.patch_source("Cluster/alpha/status", json!({"status": {"v1beta2": {"conditions": answer}}})).await.map(drop)
    });
    case.run("").await?.exits(0);
    case.target().await_garbage_collector().await?;
    case.ensure_moved().await
}

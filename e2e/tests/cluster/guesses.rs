//! A provider that no row knows: what its objects name is copied, and what stays is named.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::items;
use capi_move_e2e::wire::{Call, Side, Verdict};
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, is_copying, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};

crate::tests![
    a_guess_is_copied_from_a_crowded_namespace_and_kept_through_a_kill,
    a_guess_that_is_missing_weak_or_hidden_refuses_nothing,
    a_secret_that_is_named_only_during_the_move_is_copied_and_kept,
    whatever_stays_is_named_in_any_scope,
];

async fn naming(spec: Value, more: Vec<Value>) -> Result<Arc<Case>> {
    let case = Case::with(more).await?;
    case.patch_source("LabCluster/alpha", json!({ "spec": spec })).await?;
    case.remember().await.map(|()| case)
}

async fn a_guess_is_copied_from_a_crowded_namespace_and_kept_through_a_kill() -> Result<()> {
    let crowd = (0..20).map(|n| object(&format!("Secret/crowd-{n}"), &[]));
    let case = naming(json!({"sites": {"north": {"credentials": "crowd-7"}}}), crowd.collect()).await?;
    let plan = case.run("--dry-run -o json").await?.exits(0).json()["plan"].take();
    let secret = items(&plan["shared"]).iter().find(|object| object["kind"] == "Secret").unwrap();
    assert_eq!(
        [&secret["rule"], &secret["by"]["kind"], &secret["field"]],
        ["field-name", "LabCluster", "/spec/sites/north/credentials"]
    );
    // By then nothing on the source names it any more.
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/clusters/")).await?;
    case.run("").await?.exits(0);
    let [all, _] = case.before();
    let is_crowd = |id: &str| id.starts_with("Secret/crowd-");
    case.ensure_holds(&all.filtered(is_crowd), &all.filtered(|id| !is_crowd(id) || id == "Secret/crowd-7"))
        .await
}

async fn a_guess_that_is_missing_weak_or_hidden_refuses_nothing() -> Result<()> {
    let spec = json!({
        "loginSecret": "absent",
        "clientSecret": "admin/hunter2",
        "endpoint": {"name": "weak", "key": "url"},
        "tokenSecret": {"name": "token", "namespace": "hidden"},
    });
    let case = naming(spec, vec![object("Secret/weak", &[])]).await?;
    case.hook(|_, call| {
        let denial = json!({"kind": "Status", "message": "it is forbidden: User \"u\" cannot get hunter2"});
        std::future::ready(Ok(if call.path.contains("/hidden/") || call.query.contains("hunter2") {
            Verdict::reply(403, denial)
        } else {
            Verdict::Pass
        }))
    });
    let own = &case.namespace;
    let weak = format!("though it may be what is named by LabCluster {own}/alpha in /spec/endpoint");
    backup(&case, &case.path("backup")).await?.exits(0).says(&format!("weak is not in the backup, {weak}"));
    let run =
        case.run("-v 5").await?.exits(0).says(&format!("Secret {own}/weak stays on the source, {weak}"));
    assert!(!run.says("not checked: whether LabCluster").mentions("hunter2"));
    case.ensure_moved_except(&["Secret/weak"]).await
}

async fn a_secret_that_is_named_only_during_the_move_is_copied_and_kept() -> Result<()> {
    let case =
        Case::with(vec![object("ConfigMap/vault", &[]), object("Secret/late", &["ConfigMap/vault"])]).await?;
    case.once(is_copying, async |case| {
        case.patch_source("LabCluster/alpha", json!({"spec": {"loginSecret": "late"}})).await.map(drop)
    });
    case.run("").await?.exits(0);
    tokio::try_join!(case.on_source("Secret/late"), case.on_target("Secret/late")).map(drop)
}

/// Cluster-scoped objects and `-A` reach beyond a namespace, so this has a lab of its own.
async fn whatever_stays_is_named_in_any_scope() -> Result<()> {
    let mut binding = unlabelled(crd("hosts.lab.test", "Binding")?);
    binding["spec"]["scope"] = "Cluster".into();
    let kinds = vec![binding, unlabelled(crd("hosts.lab.test", "Host")?), crd(INFRASTRUCTURE, "Rack")?];
    let lab = Lab::private(kinds).await?;
    let consumer =
        json!({"consumerRef": {"kind": "LabMachine", "name": "alpha-cp"}, "credentialsName": "bmc"});
    let more = vec![
        with(object("Host/used", &[]), &["spec"], consumer),
        object("Host/spare", &[]),
        object("Secret/bmc", &[]),
    ];
    let case = Case::on(lab.clone(), [fleet::shared()?, fleet::cluster("alpha")?, more].concat()).await?;
    let own = &case.namespace;
    let machine = json!({"kind": "LabMachine", "name": "alpha-cp", "namespace": own});
    case.source().create("", with(object("Binding/one", &[]), &["spec", "machine"], machine)).await?;
    assert_eq!(case.run("-o json").await?.exits(1).errors(), ["shared-host"; 2]);
    case.once(Call::is_commit, async |case| {
        case.source().create(&case.namespace, object("Rack/late", &[])).await.map(drop)
    });
    (case.run("--skip-check shared-host").await?.exits(0))
        .says(&format!("Host {own}/used stays on the source, though it names LabMachine {own}/alpha-cp in /spec/consumerRef"))
        .says(&format!("it also names Secret {own}/bmc"))
        .says(&format!("Host {own}/spare"))
        .says("Binding one stays on the source")
        .says(&format!("Rack {own}/late"));
    case.run("").await?.exits(0).says(&format!("Rack {own}/late"));

    // That namespace has nothing to move now. The remedy, as it is printed, takes a host along.
    let other =
        Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?, vec![object("Host/spare", &[])]].concat())
            .await?;
    let label = json!({"metadata": {"labels": {"clusterctl.cluster.x-k8s.io/move-hierarchy": ""}}});
    other.patch_source("Host/spare", label).await?;
    other.remember().await?;
    let [from, to] = other.kubeconfigs.each_ref().map(|path| path.display());
    let flags = format!("-A --from {from} --to {to} --include-kind Host.hosts.lab.test");
    other
        .execute(other.unscoped_command(&flags)?)
        .await?
        .exits(0)
        .says(&format!("Rack {own}/late"))
        .says(&format!("Host {own}/used"));
    other.ensure_moved().await
}

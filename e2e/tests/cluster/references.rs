//! What only a reference takes along, and what is said when a required object is missing.
//! tests/references.rs tries each rule by itself.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, id, items};
use serde_json::json;

use crate::backups::backup;
use crate::belongings::reading;
use crate::case::{Case, object};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    each_convention_takes_its_object_into_a_backup_and_a_move,
    a_placeholder_in_a_class_template_stops_neither_a_restore_nor_a_move,
    a_backup_that_lacks_a_secret_is_named_and_can_be_restored,
    verify_names_what_the_target_lacks,
    verify_blames_neither_a_bystander_nor_an_object_that_is_going,
];

const POLICY: &str = "Secret/audit-policy";

async fn each_convention_takes_its_object_into_a_backup_and_a_move() -> Result<()> {
    let named = [
        "Secret/by-content-from",
        "Secret/by-name",
        "Secret/by-ref",
        "Secret/by-variable",
        "ConfigMap/by-ref",
        "Widget/by-identity",
        "Widget/by-kind",
        "Widget/by-pool",
        "LabMachineTemplate/by-contract",
    ];
    let case =
        Case::with(named.iter().chain(&["Secret/unnamed"]).map(|id| object(id, &[])).collect()).await?;
    let to = |kind: &str, name: &str| json!({"apiGroup": INFRASTRUCTURE, "kind": kind, "name": name});
    let spec = json!({
        "tokenSecretName": "by-name",
        "loginSecretRef": {"name": "by-ref"},
        "configMapRef": {"name": "by-ref"},
        "identityRef": to("Widget", "by-identity"),
        "gatewayRef": to("Widget", "by-kind"),
        "addressesFromPools": [to("Widget", "by-pool")],
        "infrastructureTemplate": to("LabMachineTemplate", "by-contract"),
        "variables": [{"value": {"contentFrom": {"secret": {"name": "by-variable"}}}}],
    });
    case.patch_source("LabControlPlane/alpha", json!({ "spec": spec })).await?;
    case.patch_source("LabControlPlane/alpha", reading("by-content-from")).await?;
    case.remember().await?;

    let folder = case.path("backup");
    backup(&case, &folder).await?.exits(0).says(&format!("{} objects", case.before()[0].0.len() - 1));
    case.run("").await?.exits(0);
    let [all, _] = case.before();
    let left = all.filtered(|id| named.contains(&id) || id == "Secret/unnamed");
    case.ensure_holds(&left, &all.filtered(|id| id != "Secret/unnamed")).await
}

async fn a_placeholder_in_a_class_template_stops_neither_a_restore_nor_a_move() -> Result<()> {
    let case = Case::new().await?;
    let template = json!({"spec": {"template": reading("replace_me")}});
    case.patch_source("LabMachineTemplate/small", template).await?;
    case.remember().await?;
    let folder = case.path("backup");
    assert!(!backup(&case, &folder).await?.exits(0).mentions("replace_me"));
    assert!(!case.run("").await?.exits(0).mentions("replace_me"));
    case.ensure_moved().await?;

    // Beside the Cluster that has just moved there.
    let case = Case::on(case.lab.clone(), Vec::new()).await?;
    let flags = format!(
        "restore {folder} --to {} --to-namespace {} {NO_NODES},two-managers",
        case.kubeconfigs[1].display(),
        case.namespace
    );
    assert!(!case.execute(case.unscoped_command(&flags)?).await?.exits(0).mentions("replace_me"));
    case.on_target("LabMachineTemplate/small").await.map(drop)
}

/// The backup is as release 0.1.0 wrote it: whole by its manifest, and without the Secret.
async fn with_lacking_backup(lab: Arc<Lab>) -> Result<Arc<Case>> {
    let case = Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
    case.patch_source("LabControlPlane/alpha", reading("audit-policy")).await?;
    backup(&case, &case.path("backup")).await?.exits(0).says("audit-policy is needed by");
    case.count_source_as_lost().await;
    Ok(case)
}

fn names_the_gap(run: Run, case: &Case, place: &str) -> Run {
    let namespace = &case.namespace;
    run.says(&format!(
        "Secret {namespace}/audit-policy is needed by LabControlPlane {namespace}/alpha, and is not among the objects of {place}"
    ))
}

async fn a_backup_that_lacks_a_secret_is_named_and_can_be_restored() -> Result<()> {
    // A drill's scratch cluster must be empty.
    let lab = Lab::private(Vec::new()).await?;
    let (supplied, skipped) = (with_lacking_backup(lab.clone()).await?, with_lacking_backup(lab).await?);
    let run = async |case: &Case, command: &str| {
        case.run_alone(&format!("{command} {} {NO_NODES}", case.path("backup")), Side::Target).await
    };
    for command in ["drill", "restore --dry-run"] {
        names_the_gap(run(&skipped, command).await?.exits(1), &skipped, "the backup")
            .says("--skip-check reference");
    }
    skipped.states().await?[1].ensure_same(&skipped.before()[1])?;
    // A drill fails for the gap all the same.
    for (command, code) in [("drill", 4), ("restore", 0)] {
        run(&skipped, &format!("{command} --skip-check reference"))
            .await?
            .exits(code)
            .says("[reference, skipped]");
    }
    let verified = names_the_gap(run(&skipped, "verify --against").await?.exits(4), &skipped, "the backup");
    names_the_gap(verified, &skipped, "the target");

    let remedy = format!("create that Secret in namespace {} on the target", supplied.namespace);
    run(&supplied, "restore --hold").await?.exits(0).says(&remedy);
    names_the_gap(run(&supplied, "restore").await?.exits(3), &supplied, "the backup").says(&remedy);
    assert!(supplied.is_paused(Side::Target, "Cluster/alpha").await?);
    supplied.target().create(&supplied.namespace, object(POLICY, &[])).await?;
    run(&supplied, "restore").await?.exits(0).says("the one that the target has will be used");
    assert!(supplied.on_target("Cluster/alpha").await?["spec"]["paused"].is_null());
    let verified = names_the_gap(run(&supplied, "verify --against").await?.exits(0), &supplied, "the backup");
    assert!(!verified.mentions("objects of the target"));
    Ok(())
}

async fn verify_names_what_the_target_lacks() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, vec![object(POLICY, &[])]].concat()).await?;
    case.patch_source("LabControlPlane/alpha", reading("audit-policy")).await?;
    let record = case.path("record.json");
    case.run(&format!("--record {record}")).await?.exits(0);
    let verify =
        async |flags: &str| case.run_alone(&format!("verify --against {record} {flags}"), Side::Target).await;
    verify("").await?.exits(0).says("reference: 2 passed, 0 failed");

    case.target().delete(&case.namespace, POLICY).await?;
    names_the_gap(verify("").await?.exits(4), &case, "the target").says("reference: 1 passed, 1 failed");
    verify("--cluster beta").await?.exits(0);
    verify("--skip-check reference").await?.exits(0).says("[reference, skipped]");

    // Under RBAC that hides some kind, only what is seen to be missing counts.
    for (hidden, code) in [("/secrets", 0), ("/configmaps", 4)] {
        case.hook(move |_, call| {
            let denial = json!({"kind": "Status", "message": "it is forbidden: User \"u\" cannot list"});
            let is_hidden = call.path.contains(hidden) && call.path.contains("/namespaces/");
            std::future::ready(Ok(if is_hidden { Verdict::reply(403, denial) } else { Verdict::Pass }))
        });
        assert!(!verify("").await?.exits(code).says("not checked in full").mentions("reference: 1 passed"));
    }
    Ok(())
}

async fn verify_blames_neither_a_bystander_nor_an_object_that_is_going() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    let record = case.path("record.json");
    case.run(&format!("--record {record}")).await?.exits(0);
    case.stop_controllers();
    let (target, namespace) = (case.target(), &case.namespace);
    target.patch(namespace, "LabCluster/beta", reading("gone")).await?;
    target.patch(namespace, "LabMachineTemplate/small", reading("gone")).await?;
    let user = json!({"apiGroup": INFRASTRUCTURE, "kind": "LabMachineTemplate", "name": "small"});
    target.patch(namespace, "LabControlPlane/alpha", json!({"spec": {"infrastructureRef": user}})).await?;
    target.delete(namespace, "LabCluster/beta").await?;

    let report =
        case.run_alone(&format!("verify --against {record} -o json"), Side::Target).await?.exits(4).json();
    let failed = items(&report["verified"])
        .iter()
        .filter(|row| row["check"] == "reference" && row["failures"] != json!([]));
    assert_eq!(Vec::from_iter(failed.map(|row| id(&row["object"]))), ["LabMachineTemplate/small"]);
    Ok(())
}

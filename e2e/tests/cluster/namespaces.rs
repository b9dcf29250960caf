//! `-A`, which needs a lab to itself. The CRDs there have no clusterctl label, as after an install by Helm.

use std::sync::Arc;

use anyhow::{Context, Result};
use capi_move_e2e::fleet::{self, unlabelled};
use capi_move_e2e::wire::Verdict;
use capi_move_e2e::{id, items, text, until};
use serde_json::json;

use crate::case::{Case, Run};
use crate::lab::Lab;

crate::tests![every_namespace_is_saved_moved_and_restored];

const KEY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/formats/backup-1-test-key.txt");

async fn every_namespace_is_saved_moved_and_restored() -> Result<()> {
    let crds: Vec<_> = fleet::crds()?.into_iter().map(unlabelled).collect();
    let lab = Lab::start(crds.clone(), crds).await?;
    let case = Case::on(lab.clone(), [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
    let library = Case::on(lab.clone(), fleet::shared()?[..2].to_vec()).await?;
    let tenant = Case::on(lab, [fleet::shared()?[2..].to_vec(), fleet::cluster("beta")?].concat()).await?;
    let class = json!({"spec": {"topology": {"classRef": {"namespace": library.namespace}}}});
    tenant.patch_source("Cluster/beta", class).await?;
    tenant.remember().await?;
    save_as_the_cron_job(&case).await?.says("2 Clusters and 24 objects");

    // Trouble in the last namespace keeps the first from moving.
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let everything = format!("-A --from {from} --to {to}");
    tenant.patch_source("Machine/beta-cp/status", json!({"status": {"nodeRef": null}})).await?;
    run(&case, &everything).await?.exits(1).says("[provisioning]");
    case.ensure_as_before().await?;
    let moved = run(&case, &format!("{everything} --skip-check provisioning")).await?;
    moved.exits(0).says(&format!("{}/beta", tenant.namespace));
    for moved in [&case, &library, &tenant] {
        moved.ensure_moved().await?;
    }

    restore_despite_a_failure(&case, &tenant).await?;
    for restored in [&case, &library, &tenant] {
        restored.states().await?[0].ensure_same(&restored.before()[0])?;
    }
    Ok(())
}

/// With no namespace given.
async fn run(case: &Case, arguments: &str) -> Result<Run> {
    case.execute(case.unscoped_command(arguments)?).await
}

/// Runs the shipped CronJob's arguments as its service account.
async fn save_as_the_cron_job(case: &Case) -> Result<Run> {
    let key = std::fs::read_to_string(KEY)?;
    let recipient = key.split_whitespace().find(|word| word.starts_with("age1")).context("no public key")?;
    let template = include_str!("../../../templates/backup-cronjob.yaml");
    let objects = fleet::documents(template, &[("IMAGE", "capi-move"), ("RECIPIENT", recipient)])?;
    let job = objects.last().context("no CronJob")?;
    let (namespace, pod) =
        (text(&job["metadata"]["namespace"]), &job["spec"]["jobTemplate"]["spec"]["template"]["spec"]);

    let mut config = fleet::documents(&std::fs::read_to_string(&case.kubeconfigs[0])?, &[])?.swap_remove(0);
    let account = format!("system:serviceaccount:{namespace}:{}", text(&pod["serviceAccountName"]));
    config["users"][0]["user"]["as"] = account.into();
    let config = case.source().write_kubeconfig("cron-job", &config)?;
    let arguments: Vec<_> = items(&pod["containers"][0]["args"]).iter().map(text).collect();
    let arguments =
        format!("--from {} {}", config.display(), arguments.join(" ").replace("/backups/", &case.path("")));
    run(case, &arguments).await?.exits(1);

    for object in &objects {
        let path = case.source().path(namespace, text(&object["kind"]))?;
        let path = format!("{path}?fieldValidation=Strict");
        case.source()
            .call(http::Method::POST, &path, "application/json", object)
            .await
            .with_context(|| id(object))?;
    }
    let is_allowed = || async { run(case, &format!("{arguments} --dry-run")).await.unwrap().code == Some(0) };
    until("RBAC has caught up", is_allowed).await?;
    let saved = run(case, &arguments).await?.exits(0);
    case.ensure_untouched().await?;
    Ok(saved)
}

/// Back into the cluster that they have left. Nothing runs until every namespace is there.
async fn restore_despite_a_failure(case: &Arc<Case>, tenant: &Case) -> Result<()> {
    let (archive, source) = (case.path("fleet.tar.zst.age"), case.kubeconfigs[0].display());
    let restore = format!("restore {archive} --identity {KEY} --to {source}");
    case.stop_audit("the moved Cluster runs on the target beside the one that is restored").await?;
    let machines = format!("/{}/labmachines", tenant.namespace);
    case.hook(move |_, call| {
        let refused = call.write.is_some() && call.path.ends_with(&machines);
        std::future::ready(Ok(if refused { crate::restores::refusal() } else { Verdict::Pass }))
    });
    run(case, &restore).await?.exits(3);
    assert_eq!(case.on_source("Cluster/alpha").await?["spec"]["paused"], true);
    case.wire.set_hook(None);
    run(case, &restore).await?.exits(0);
    Ok(())
}

//! `-A`, which needs a lab to itself. The CRDs there have no clusterctl label, as after an install by Helm.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet::{self, unlabelled};
use capi_move_e2e::until;
use capi_move_e2e::wire::{Call, Side, Verdict};
use serde_json::json;

use crate::case::Case;
use crate::lab::Lab;
use crate::repositories::{KEY, offline as run, recipient};
use crate::restores::NO_NODES;
use crate::roles::Pod;
use crate::run::Run;

crate::tests![every_namespace_is_saved_moved_and_restored];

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
    save_despite_a_move(&case, &tenant).await?;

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

async fn save_as_the_cron_job(case: &Case) -> Result<Run> {
    let pod = Pod::of(case, Side::Source, "backup", &case.path("repository")).await?;
    pod.run(case).await?.exits(1);
    pod.apply(case).await?;
    let saved = pod.run(case).await?.exits(0);
    case.ensure_untouched().await?;
    Ok(saved)
}

/// `tenant` has an unfinished move.
async fn save_despite_a_move(case: &Case, tenant: &Arc<Case>) -> Result<()> {
    let (whole, repository) = (&case.path("whole"), case.path("repository"));
    let backup = async |place: &str| {
        run(case, &format!("backup -A --no-pause --from {} {place}", case.kubeconfigs[0].display())).await
    };
    let holds = async |place: &str| {
        run(case, &format!("graph {place} --identity {KEY}")).await.map(|run| run.exits(0))
    };
    backup(whole).await?.exits(0);
    tenant.kill_at(Call::is_pause).await?;

    backup(&case.path("first")).await?.exits(1).says("[unfinished-move]").says("1 Cluster");
    let first = holds(&case.path("first"))
        .await?
        .says(&format!("namespace {} is not in the backup", tenant.namespace));
    assert!(first.stdout.contains("alpha") && !first.stdout.contains("beta"));
    backup(whole).await?.exits(1).says("is left as it was").says("/partial-");
    holds(whole).await?.says("beta");
    backup(&format!("--repo {repository} --recipient {} --keep-last 1", recipient()?)).await?.exits(1);
    holds(&format!("--repo {repository}")).await?.says("beta").says("is in the backup as it was earlier");
    tenant.run("abort").await?.exits(0);
    // Or a restore would have to assume that the move has gone on.
    backup(whole).await?.exits(0);
    Ok(())
}

/// Back into the cluster that they have left. A namespace that fails keeps no other paused.
async fn restore_despite_a_failure(case: &Arc<Case>, tenant: &Case) -> Result<()> {
    let (whole, source) = (case.path("whole"), case.kubeconfigs[0].display());
    let restore = format!("restore {whole} --to {source} {NO_NODES}");
    case.stop_audit("the moved Cluster runs on the target beside the one that is restored").await?;
    let machines = format!("/{}/labmachines", case.namespace);
    let other = tenant.namespace.clone();
    case.hook(move |case, call| {
        let (is_refused, other) = (call.write.is_some() && call.path.ends_with(&machines), other.clone());
        async move {
            if !is_refused {
                return Ok(Verdict::Pass);
            }
            let has_begun = || async { case.source().object(&other, "Cluster/beta").await.is_ok() };
            until("the other namespace has begun", has_begun).await.map(|()| crate::restores::refusal())
        }
    });
    run(case, &format!("{restore} --max-failures 1")).await?.exits(3).says("[max-failures]");
    assert!(!tenant.is_paused(Side::Source, "Cluster/beta").await?);
    case.wire.set_hook(None);
    run(case, &restore).await?.exits(0);
    Ok(())
}

//! Which Cluster and which backup a restore is about, and the evidence that it needs to unpause.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::client::ADMIN_TOKEN;
use capi_move_e2e::fleet;
use capi_move_e2e::plane::free_port;
use capi_move_e2e::server::Server;
use capi_move_e2e::wire::Side;
use serde_json::json;

use crate::backups::backup;
use crate::case::{Case, is_copying, object};
use crate::lab::Lab;
use crate::repositories::offline;
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    a_control_plane_whose_nodes_cannot_be_read_stays_paused,
    a_rerun_goes_on_with_the_backup_that_it_began_with,
    a_namesake_is_not_taken_for_a_restored_cluster,
    a_cluster_is_found_under_another_name,
    a_cluster_that_the_old_source_takes_up_again_stays_paused,
    a_held_cluster_whose_ca_was_replaced_stays_paused,
    abort_gives_up_no_cluster_that_it_was_not_asked_to,
];

/// With a backup at `case.path("backup")`, and the source counted as lost.
async fn saved(more: Vec<serde_json::Value>) -> Result<Arc<Case>> {
    let case = Case::with(more).await?;
    backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
    case.count_source_as_lost().await;
    Ok(case)
}

async fn restore(case: &Case, flags: &str) -> Result<Run> {
    case.run_alone(&format!("restore {} {NO_NODES} {flags}", case.path("backup")), Side::Target).await
}

async fn a_control_plane_whose_nodes_cannot_be_read_stays_paused() -> Result<()> {
    // The control plane of `hosted` has no Machines.
    let mut hosted = fleet::cluster("hosted")?;
    hosted.retain(|object| !["Machine", "LabMachine"].iter().any(|kind| object["kind"] == *kind));
    let case = Case::with([fleet::cluster("beta")?, hosted].concat()).await?;
    let unavailable = async |_| Ok(http::Response::builder().status(503).body(Default::default())?);
    let server = Server::of_requests(0, Some(case.source().authority.server_config()?), unavailable).await?;
    for (cluster, port) in [("alpha", server.port), ("beta", free_port())] {
        let config = BASE64_STANDARD.encode(case.source().config(port, ADMIN_TOKEN).to_string());
        case.patch_source(&format!("Secret/{cluster}-kubeconfig"), json!({"data": {"value": config}}))
            .await?;
    }
    let folder = case.path("backup");
    backup(&case, &format!("{folder} --no-pause")).await?.exits(0);
    case.count_source_as_lost().await;
    let pauses = async || {
        let pauses = ["alpha", "beta", "hosted"]
            .map(async |name| case.is_paused(Side::Target, &format!("Cluster/{name}")).await);
        futures::future::try_join_all(pauses).await
    };
    let run = async |line: String| case.run_alone(&format!("{line} --retry-budget 0s"), Side::Target).await;

    run(format!("restore {folder} --dry-run")).await?.exits(1).says("HTTP 503");
    for line in [format!("restore {folder}"), format!("move --from-directory {folder}")] {
        run(line).await?.exits(3).says(&format!("--skip-check nodes:Cluster/{}/beta", case.namespace));
        assert_eq!(pauses().await?, [true, true, false]);
    }
    run(format!("restore {folder} --skip-check nodes:Cluster/alpha")).await?.exits(3);
    assert_eq!(pauses().await?, [false, true, false]);
    Ok(())
}

async fn a_rerun_goes_on_with_the_backup_that_it_began_with() -> Result<()> {
    for is_repository in [true, false] {
        let case = Case::new().await?;
        let place = format!("{} {}", if is_repository { "--repo" } else { "" }, case.path("saved"));
        let restore = async |flags: &str| {
            case.run_alone(&format!("restore {place} {NO_NODES} {flags}"), Side::Target).await
        };
        backup(&case, &format!("{place} --no-pause")).await?.exits(0);
        case.count_source_as_lost().await;
        restore("--hold").await?.exits(0);
        case.patch_source("ConfigMap/network", json!({"data": {"more": "text"}})).await?;
        let newer = backup(&case, &format!("{place} --no-pause -o json")).await?.exits(0).json();
        if is_repository {
            let newer = format!("--generation {}", capi_move_e2e::text(&newer["backup"]["generation"]));
            restore(&newer).await?.exits(1).says("and this is another");
            restore("").await?.exits(0);
            case.objects(Side::Target).await?.ensure_same(&case.before()[0])?;
        } else {
            restore("").await?.exits(1).says("and this is another");
            assert!(case.on_target("ConfigMap/network").await?["data"]["more"].is_null());
        }
    }
    Ok(())
}

async fn a_namesake_is_not_taken_for_a_restored_cluster() -> Result<()> {
    let (one, other) = (
        Case::new().await?,
        Case::on(Lab::common().await?, [fleet::shared()?, fleet::cluster("beta")?].concat()).await?,
    );
    let folder = one.path("backup");
    for case in [&one, &other] {
        case.run_alone(&format!("move --to-directory {folder}"), Side::Source).await?.exits(0);
    }
    one.count_source_as_lost().await;
    one.run_alone(&format!("restore {folder} --hold"), Side::Target).await?.exits(0);
    other.target().create(&other.namespace, object("Cluster/beta", &[])).await?;
    let run =
        offline(&one, &format!("restore {folder} {NO_NODES} --to {} -o json", one.kubeconfigs[1].display()))
            .await?;
    assert_eq!(run.errors(), ["conflict"]);
    assert_ne!(run.code, Some(0));
    Ok(())
}

async fn a_cluster_is_found_under_another_name() -> Result<()> {
    let case = saved(Vec::new()).await?;
    let onto_source =
        format!("restore {} {NO_NODES} --to {}", case.path("backup"), case.kubeconfigs[0].display());
    let run = offline(&case, &onto_source)
        .await?
        .exits(1)
        .says("the management cluster that the backup was taken of");
    assert!(!run.mentions("spec.paused"));

    let renamed = format!("renamed-{}", case.namespace);
    case.stop_audit("the copy is in another namespace").await?;
    restore(&case, &format!("--to-namespace {renamed}")).await?.exits(0);
    let alias = format!("as Cluster {renamed}/alpha, which has its servers");
    restore(&case, "").await?.exits(1).says(&format!("managed by the target {alias}"));
    let moving =
        case.run("-o json").await?.exits(3).says(&format!("on the target too as Cluster {renamed}/alpha"));
    assert_eq!(moving.errors(), ["two-managers"]);
    assert!(case.on_target("Cluster/alpha").await.is_err());
    // The same with the sides swapped, where it is the old source that runs it.
    let swapped = format!("{onto_source} --to-namespace {renamed} --from {}", case.kubeconfigs[1].display());
    offline(&case, &swapped).await?.exits(1).says(&format!("managed by the old source {alias}"));
    Ok(())
}

async fn a_cluster_that_the_old_source_takes_up_again_stays_paused() -> Result<()> {
    let case = saved(Vec::new()).await?;
    let pause = async |case: &Case, is_paused: bool| {
        case.patch_source("Cluster/alpha", json!({"spec": {"paused": is_paused}})).await.map(drop)
    };
    pause(&case, true).await?;
    case.once(is_copying, move |case| async move { pause(&case, false).await });
    let line = format!("restore {} {NO_NODES} -o json", case.path("backup"));
    assert_eq!(case.run(&line).await?.exits(3).errors(), ["two-managers"]);
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);

    pause(&case, true).await?;
    case.run(&line).await?.exits(0);
    assert!(!case.is_paused(Side::Target, "Cluster/alpha").await?);
    Ok(())
}

async fn a_held_cluster_whose_ca_was_replaced_stays_paused() -> Result<()> {
    let case = saved(Vec::new()).await?;
    restore(&case, "--hold").await?.exits(0);
    case.stop_audit("someone edits a copy").await?;
    case.target()
        .patch(&case.namespace, "Secret/alpha-ca", json!({"stringData": {"tls.key": "another"}}))
        .await?;
    assert_eq!(restore(&case, "-o json").await?.exits(3).errors(), ["authority"]);
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    restore(&case, "--skip-check authority").await?.exits(0);
    Ok(())
}

async fn abort_gives_up_no_cluster_that_it_was_not_asked_to() -> Result<()> {
    let case = saved(fleet::cluster("beta")?).await?;
    restore(&case, "--hold").await?.exits(0);
    let held = case.objects(Side::Target).await?;
    for scope in ["--cluster alpha", "-l cluster.x-k8s.io/cluster-name=alpha"] {
        case.run_alone(&format!("abort {scope}"), Side::Target).await?.exits(1).says("also has Cluster beta");
        assert_eq!(case.objects(Side::Target).await?.uids(), held.uids());
    }
    case.run_alone("abort --cluster alpha,beta", Side::Target).await?.exits(0);
    case.ensure_as_before().await
}

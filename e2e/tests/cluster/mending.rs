//! `restore --only` and `--missing`, and the generation that matches the Nodes. The lab's source is the management
//! cluster, and stands in for the workload cluster too.

use anyhow::Result;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, items, text};
use serde_json::json;

use crate::backups::backup;
use crate::case::{Case, object, with};
use crate::lab::Lab;
use crate::nodes::{add_node, make_source_the_workload_cluster};
use crate::restores::refusal;
use crate::run::Run;

crate::tests![
    a_lost_object_comes_from_the_newest_generation_that_has_it,
    a_machine_comes_back_only_with_its_server
];

async fn save(case: &Case) -> Result<String> {
    let saved = backup(case, &format!("--no-pause --repo {} -o json", case.path("repository"))).await?;
    Ok(text(&saved.json()["backup"]["generation"]).into())
}

async fn restore(case: &Case, side: Side, flags: &str) -> Result<Run> {
    let (repository, to) = (case.path("repository"), case.kubeconfigs[side as usize].display());
    case.execute(case.bare_command(&format!("restore --repo {repository} --to {to} {flags}"))?).await
}

/// The source is as it was, but that some objects have new UIDs.
async fn ensure_mended(case: &Case) -> Result<()> {
    case.source().snapshot(&case.namespace).await?.ensure_same(&case.before()[0])
}

async fn a_lost_object_comes_from_the_newest_generation_that_has_it() -> Result<()> {
    let case =
        &Case::on(Lab::common().await?, [fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat())
            .await?;
    case.stop_audit("the test deletes objects of a running Cluster").await?;
    let mend = async |flags: &str| restore(case, Side::Source, flags).await;
    let check = "MachineHealthCheck/alpha-workers";
    save(case).await?;
    case.patch_source(&format!("{check}?fieldManager=second"), json!({"spec": {"limit": 2}})).await?;
    case.remember().await?;
    let newest_with_it = save(case).await?;
    for id in [check, "LabMachineTemplate/small"] {
        case.source().delete(&case.namespace, id).await?;
    }
    save(case).await?;
    case.source().delete(&case.namespace, "Secret/alpha-ca").await?;

    mend("--only Secret/typo").await?.exits(1).says("no good generation has secret typo");
    mend(&format!("--only {check} --generation latest")).await?.exits(1).says("the backup has no");
    restore(case, Side::Target, &format!("--only {check}"))
        .await?
        .exits(1)
        .says("which the target does not have");
    mend(&format!("--only {check} --dry-run")).await?.exits(0).says("WOULD CREATE");
    assert_eq!(case.wire.writes(), 0);

    let report = mend("--only machinehealthcheck/alpha-workers -o json").await?.exits(0).json();
    assert_eq!(report["created"][0]["generation"], newest_with_it);

    // A run that ends between the create and the field managers is finished by the next that is asked about it.
    case.source().delete(&case.namespace, check).await?;
    case.hook(async |_, call| Ok(if call.method == "PATCH" { refusal() } else { Verdict::Pass }));
    mend(&format!("--only {check}")).await?.exits(1);
    assert_eq!(case.on_source(check).await?["metadata"]["managedFields"][0]["manager"], "capi-move");
    case.wire.set_hook(None);
    mend("--only Secret/alpha-ca").await?.exits(0);
    assert_eq!(case.on_source(check).await?["metadata"]["managedFields"][0]["manager"], "capi-move");
    case.source().delete(&case.namespace, "Secret/alpha-ca").await?;
    // The CA is in the newest generation, and the template is one that the class is seen to lack.
    mend("--missing").await?.exits(0).says("Created 2 objects");
    ensure_mended(case).await?;
    let written = case.wire.calls().into_iter().filter(|call| call.write.is_some());
    let is_meant = |path: &str| {
        ["/machinehealthchecks", "/secrets", "/labmachinetemplates"].iter().any(|it| path.contains(it))
    };
    assert!(written.into_iter().all(|call| is_meant(&call.path) && call.method != "DELETE"));
    mend("--missing").await?.exits(0).says("Nothing was created");

    case.patch_source("Secret/alpha-ca", json!({"data": {"tls.key": "YW5vdGhlcg=="}})).await?;
    mend("--only Secret/alpha-ca").await?.exits(1).says("differs from the backup's at data.tls.key");
    assert_eq!(case.on_source("Secret/alpha-ca").await?["data"]["tls.key"], "YW5vdGhlcg==");
    Ok(())
}

/// Nodes have no namespace, so it needs a lab to itself.
async fn a_machine_comes_back_only_with_its_server() -> Result<()> {
    let case = &Case::on(
        Lab::private(Vec::new()).await?,
        [fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat(),
    )
    .await?;
    case.stop_audit("the test deletes objects of a running Cluster").await?;
    let mend = async |flags: &str| restore(case, Side::Source, flags).await;
    make_source_the_workload_cluster(case).await?;
    case.remember().await?;
    add_node(case, "alpha-cp").await?;
    let with_worker = save(case).await?;
    for id in ["LabMachine/alpha-worker", "Machine/alpha-worker"] {
        case.force_delete(Side::Source, id).await?;
    }
    let both = "--only Machine/alpha-worker --only LabMachine/alpha-worker";
    assert_eq!(mend(&format!("{both} -o json")).await?.exits(1).errors(), ["nodes", "nodes"]);
    mend("--missing")
        .await?
        .exits(0)
        .says("is no ready Node (lab://alpha-worker)")
        .says("Nothing was created");

    add_node(case, "alpha-worker").await?;
    save(case).await?;
    let report = restore(case, Side::Target, "--dry-run -o json").await?.exits(0).json();
    let is_hint = |found: &&serde_json::Value| {
        text(&found["message"]).ends_with(&format!("match its Nodes in generation {with_worker}"))
    };
    assert_eq!(items(&report["findings"]).iter().filter(is_hint).count(), 1, "{report:#}");

    mend("--only LabMachine/alpha-worker").await?.exits(1).says("add --only Machine/alpha-worker");
    let successor =
        with(object("Machine/alpha-next", &["MachineSet/alpha-workers"]), &["spec", "clusterName"], "alpha");
    fleet::load(case.source(), &case.namespace, vec![successor]).await?;
    mend(both).await?.exits(1).says("would have too many Machines");
    assert_eq!(case.wire.writes(), 0);
    case.source().delete(&case.namespace, "Machine/alpha-next").await?;
    mend(both).await?.exits(0).says("Created 2 objects");
    ensure_mended(case).await
}

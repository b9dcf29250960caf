//! `--repo` with a folder, and the `backups` commands. Kills and second writers are tested beside that code.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::wire::Side;
use capi_move_e2e::{fleet, items, text};
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::Case;
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    generations_are_added_compared_pruned_and_restored,
    an_export_restores_as_its_generation_would_and_replaces_nothing,
    a_wiped_source_pushes_out_nothing,
    a_cluster_that_was_never_whole_is_saved_until_it_loses_more,
    standard_tools_open_it
];

pub const KEY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/formats/backup-1-test-key.txt");

pub fn recipient() -> Result<String> {
    Ok(std::fs::read_to_string(KEY)?
        .split_whitespace()
        .find(|word| word.starts_with("age1"))
        .context("no public key")?
        .into())
}

/// With no cluster and no namespace given.
pub async fn offline(case: &Case, arguments: &str) -> Result<Run> {
    case.execute(case.unscoped_command(arguments)?).await
}

pub async fn generations(case: &Case, repository: &str) -> Result<Vec<Value>> {
    let listed = offline(case, &format!("backups list --repo {repository} -o json")).await?.exits(0);
    Ok(items(&listed.json()["generations"]).to_vec())
}

async fn generations_are_added_compared_pruned_and_restored() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.patch_source("Cluster/beta?fieldManager=someone", json!({"spec": {"paused": true}})).await?;
    let (repository, from) = (&case.path("repository"), case.kubeconfigs[0].display());
    let read = async |arguments: &str| {
        offline(&case, &format!("{arguments} --repo {repository} --identity {KEY}")).await
    };
    read("backups list").await?.exits(1).says("cannot open the repository");
    let add = async |flags: &str| {
        backup(&case, &format!("--repo {repository} --recipient {} {flags}", recipient()?)).await
    };
    add("").await?.exits(0).says("2 Clusters and 20 objects").says("Wrote generation");
    let files = || {
        std::fs::read_dir(format!("{repository}/data")).unwrap().map(|file| file.unwrap().metadata().unwrap())
    };
    let parts = files().count();
    assert!(files().all(|file| file.permissions().mode() & 0o077 == 0));

    let value = BASE64_STANDARD.encode("a new key");
    case.patch_source("Secret/alpha-kubeconfig", json!({"data": {"value": value}})).await?;
    case.remember().await?;
    let live = read(&format!("backups diff --from {from} -v 5"))
        .await?
        .exits(0)
        .says("0 added, 0 removed, 1 changed");
    assert!(
        live.stdout.contains("alpha-kubeconfig")
            && live.stdout.contains("data.value")
            && !live.mentions(&value)
    );
    add("--no-pause").await?.exits(0);
    assert_eq!(files().count(), parts + 1);
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "late"}})).await?;
    add("--no-pause").await?.exits(0);

    let listed = generations(&case, repository).await?;
    let [first, second, third] = [0, 1, 2].map(|index| text(&listed[index]["id"]));
    assert_eq!(
        (&listed[2]["state"], &listed[2]["clusters"], &listed[2]["scope"]),
        (&json!("good"), &json!(2), &Value::Null)
    );
    read("backups list").await?.exits(0).says(&format!("namespace {}", case.namespace));
    offline(&case, &format!("backups list --repo {repository}")).await?.exits(0).says("changed 1 Cluster");
    let of_alpha = read("backups list --cluster alpha").await?.exits(0);
    of_alpha.says(third).says(&format!("changed {}/alpha", case.namespace));
    let of_beta = read("backups list --cluster beta -o json").await?.exits(0).json()["generations"].take();
    assert_eq!((items(&of_beta).len(), text(&of_beta[0]["id"])), (1, first));
    read("backups list --cluster gamma").await?.exits(1).says("has a Cluster gamma");
    offline(&case, &format!("backups list --repo {repository} --cluster beta"))
        .await?
        .exits(1)
        .says("--identity");
    read("backups show 0s").await?.exits(0).says(third);
    read("backups show 1day").await?.exits(1).says("from that time or before");
    read(&format!("backups show {first}")).await?.exits(0).says("/beta").says("by its user").says("v1.34.0");
    offline(&case, &format!("backups show --repo {repository}")).await?.exits(1).says("give --identity");
    let changes =
        read(&format!("backups diff {second} {third} -o json")).await?.exits(0).json()["diff"]["changes"]
            .take();
    assert_eq!((items(&changes).len(), &changes[0]["fields"]), (1, &json!(["spec.rack"])));

    let prune = format!("backups prune --repo {repository} --keep-last 2");
    offline(&case, &format!("{prune} --dry-run"))
        .await?
        .exits(0)
        .says(&format!("would prune 1 generation: {first}"));
    offline(&case, &prune).await?.exits(0);
    assert_eq!((generations(&case, repository).await?.len(), files().count()), (2, parts + 1));
    read(&format!("restore --dry-run --generation {first}")).await?.exits(1).says("has no generation");

    case.count_source_as_lost().await;
    let flags = format!(
        "restore --repo {repository} --identity {KEY} --generation {} {NO_NODES}",
        text(&listed[1]["time"])
    );
    case.run_alone(&flags, Side::Target).await?.exits(0).says(second);
    case.states().await?[1].ensure_same(&case.before()[0])
}

async fn an_export_restores_as_its_generation_would_and_replaces_nothing() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.patch_source("Cluster/beta?fieldManager=someone", json!({"spec": {"paused": true}})).await?;
    case.remember().await?;
    let (repository, recipient) = (case.path("repository"), recipient()?);
    let run = async |arguments: &str| {
        let mut command = case.unscoped_command(arguments)?;
        command.env("CAPI_MOVE_REPO", &repository).env("CAPI_MOVE_IDENTITY", KEY);
        case.execute(command).await
    };
    backup(&case, &format!("--repo {repository} --recipient {recipient} --no-pause")).await?.exits(0);

    let (folder, archive) = (case.path("exported"), case.path("exported.tar.zst.age"));
    run(&format!("backups export {folder}")).await?.exits(1).says("or else --no-encryption");
    assert!(!std::fs::exists(&folder)?);
    run(&format!("backups export {folder} --no-encryption -n other")).await?.exits(1).says("leave out -n");
    for flags in [format!("{folder} --no-encryption"), format!("{archive} --recipient {recipient}")] {
        let exported = run(&format!("backups export {flags} -o json")).await?.exits(0).json();
        assert_eq!(exported["exported"]["objects"], 20);
        run(&format!("backups export {flags}")).await?.exits(1).says("replaces nothing");
    }
    offline(&case, &format!("graph {archive}")).await?.exits(1).says("give --identity");
    run(&format!("restore {archive} --dry-run")).await?.exits(0).says("2 Clusters and 20 objects");

    case.count_source_as_lost().await;
    case.run_alone(&format!("restore {folder} {NO_NODES}"), Side::Target).await?.exits(0);
    case.states().await?[1].ensure_same(&case.before()[0])
}

async fn a_wiped_source_pushes_out_nothing() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.stop_controllers();
    let repository = &case.path("repository");
    let add = async || backup(&case, &format!("--repo {repository} --no-pause --keep-last 1")).await;
    add().await?.exits(0);
    case.force_delete(Side::Source, "LabMachine/alpha-cp").await?;
    add().await?.exits(1).says("alpha is in the backup as it was earlier");
    offline(&case, &format!("restore --repo {repository} --dry-run"))
        .await?
        .exits(0)
        .says("2 Clusters and 20 objects")
        .says("alpha-cp is missing");
    let exported = case.path("exported");
    offline(&case, &format!("backups export {exported} --repo {repository}"))
        .await?
        .exits(0)
        .says("as it was earlier");
    offline(&case, &format!("restore {exported} --dry-run")).await?.exits(0).says("alpha-cp is missing");

    case.force_delete(Side::Source, "Cluster/alpha").await?;
    add().await?.exits(0).says("Kept 2");
    offline(&case, &format!("backups prune --repo {repository} -n other --keep-last 1 --keep-deleted 0s"))
        .await?
        .exits(0)
        .says("Pruned 0");
    offline(&case, &format!("backup {repository}")).await?.exits(2).says("is a repository");
    case.force_delete(Side::Source, "Cluster/beta").await?;
    add().await?.exits(1).says("no Cluster left");
    let clusters: Vec<_> =
        generations(&case, repository).await?.iter().map(|row| row["clusters"].clone()).collect();
    assert_eq!(clusters, [2, 1, 0]);
    offline(&case, &format!("restore --repo {repository} --dry-run"))
        .await?
        .exits(0)
        .says("lacks 1 of the Clusters");
    Ok(())
}

/// With the manual's own commands. Debian's age is older than post-quantum keys, so the key is its own.
async fn standard_tools_open_it() -> Result<()> {
    let case = Case::new().await?;
    let (repository, key) = (&case.path("repository"), &case.path("key.txt"));
    let shell = async |script: &str| {
        let mut command = tokio::process::Command::new("bash");
        command.args(["-ec", script]).env("IDENTITY", key).env("REPOSITORY", repository);
        case.execute(command).await.map(|run| run.exits(0).stdout)
    };
    let public = shell(r#"age-keygen -o "$IDENTITY" && age-keygen -y "$IDENTITY""#).await?;
    backup(&case, &format!("--repo {repository} --no-pause --recipient {public}")).await?.exits(0);
    let manual = include_str!("../../../docs/repository-format.md");
    let commands =
        manual.split("```sh").nth(1).and_then(|rest| rest.split("```").next()).context("no commands")?;
    shell(&format!("cd \"$REPOSITORY\"{commands}")).await?;
    offline(&case, &format!("restore {repository}/opened --dry-run"))
        .await?
        .exits(0)
        .says("1 Cluster and 12 objects");
    Ok(())
}

async fn a_cluster_that_was_never_whole_is_saved_until_it_loses_more() -> Result<()> {
    let case = crate::take_over::with_workers(crate::lab::Lab::common().await?).await?;
    case.stop_controllers();
    let (repository, file) = (&case.path("repository"), &case.path("backup.tar.zst"));
    let add = async |flags: &str| {
        backup(&case, &format!("--repo {repository} --no-pause --keep-last 1 {flags}")).await
    };
    // A Machine that waits for its finalizer after its server has gone is no flaw, and is not saved.
    case.source().delete(&case.namespace, "Machine/alpha-worker").await?;
    case.force_delete(Side::Source, "LabMachine/alpha-worker").await?;
    backup(&case, &format!("{file} --no-pause")).await?.exits(0).says("15 objects");

    case.force_delete(Side::Source, "LabCluster/alpha").await?;
    add("").await?.exits(0).says("is in the backup, but not whole");
    case.source().delete(&case.namespace, "Secret/alpha-ca").await?;
    add("").await?.exits(1).says("as it was earlier");
    offline(&case, &format!("graph --repo {repository}")).await?.says("alpha-ca");
    add("--skip-check whole-copy").await?.exits(0);

    // Paused as well, it is what a stalled clusterctl leaves.
    case.patch_source("Cluster/alpha", json!({"spec": {"paused": true}})).await?;
    backup(&case, &format!("{file} --no-pause")).await?.exits(1).says("is left as it was");
    offline(&case, &format!("restore {file} --dry-run")).await?.exits(0).says("15 objects");
    Ok(())
}

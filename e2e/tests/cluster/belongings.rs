//! References, other kinds, and `graph`.

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, items};
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::lab::Lab;

crate::tests![
    what_is_referred_to_is_copied_and_kept,
    a_secret_that_one_cluster_owns_and_another_reads_is_shared,
    an_owned_object_of_another_kind_refuses_until_the_user_decides,
    a_kind_that_cannot_be_read_is_named,
    graph_gives_each_fate_and_its_reason,
];

pub fn reading(secret: &str) -> Value {
    json!({"spec": {"files": [{"contentFrom": {"secret": {"name": secret, "key": "k"}}}]}})
}

async fn what_is_referred_to_is_copied_and_kept() -> Result<()> {
    let identity = with(object("AzureClusterIdentity/id", &[]), &["spec", "clientSecret", "name"], "key");
    let keys = Case::on(
        Lab::of_providers().await?,
        vec![identity, object("Secret/key", &[]), object("Secret/other", &[])],
    )
    .await?;
    let case = Case::on(keys.lab.clone(), [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?;
    case.patch_source("LabControlPlane/alpha", reading("file")).await?;
    let reference = json!({"kind": "AzureClusterIdentity", "name": "id", "namespace": keys.namespace});
    case.patch_source("LabCluster/alpha", json!({"spec": {"identityRef": reference}})).await?;
    assert_eq!(
        case.run("-o json").await?.exits(1).says("/file is needed by LabControlPlane").errors(),
        ["reference"]
    );

    case.source().create(&case.namespace, object("Secret/file", &[])).await?;
    case.remember().await?;
    // By the time of the second run, nothing on the source refers to them.
    case.kill_at(|call| call.is(Side::Source, "DELETE", "/clusters/")).await?;
    case.run("").await?.exits(0);
    case.ensure_moved_and_kept(&["Secret/file"]).await?;
    let [all, _] = keys.before();
    keys.ensure_holds(&all, &all.filtered(|id| id != "Secret/other")).await
}

async fn a_secret_that_one_cluster_owns_and_another_reads_is_shared() -> Result<()> {
    let case =
        Case::with([fleet::cluster("beta")?, vec![object("Secret/common", &["Cluster/beta"])]].concat())
            .await?;
    case.patch_source("LabControlPlane/alpha", reading("common")).await?;
    case.remember().await?;
    case.run("--max-paused 1").await?.exits(0);
    case.ensure_moved().await
}

async fn an_owned_object_of_another_kind_refuses_until_the_user_decides() -> Result<()> {
    let start = async || {
        let owned = vec![
            object("Record/api", &["LabCluster/alpha"]),
            object("ServiceAccount/robot", &["Cluster/alpha"]),
        ];
        let case = Case::on(
            Lab::of_providers().await?,
            [fleet::shared()?, fleet::cluster("alpha")?, owned].concat(),
        )
        .await?;
        let run = case
            .run("--skip-check other-kind -o json")
            .await?
            .exits(1)
            .says("--leave-kind Record.dns.lab.test");
        assert_eq!(run.says(&format!("Record {}/api", case.namespace)).errors(), ["other-kind"; 2]);
        case.ensure_untouched().await.map(|()| case)
    };
    let case = start().await?;
    case.run("--include-kind records.dns.lab.test,ServiceAccount").await?.exits(0);
    case.on_target("ServiceAccount/robot").await?;
    case.ensure_moved().await?;

    // The journal remembers the decision.
    let case = start().await?;
    case.expect_to_stay(&["Record/api", "ServiceAccount/robot"]).await;
    case.kill_with("--leave-kind record --leave-kind serviceaccounts", Call::is_commit).await?;
    case.run("abort").await?.exits(0);
    case.source().await_garbage_collector().await?;
    let [left, arrived] = case.states().await?;
    assert_eq!(left.ids(), ["Record/api"]);
    assert!(left.0["Record/api"]["metadata"]["ownerReferences"].is_null());
    case.on_source("ServiceAccount/robot").await?;
    arrived.ensure_same(&case.before()[0].filtered(|id| id != "Record/api"))
}

async fn a_kind_that_cannot_be_read_is_named() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |_, call| {
        let status = |code, message| Verdict::reply(code, json!({"kind": "Status", "message": message}));
        Ok(match call.path.rsplit('/').next() {
            Some("pods") => status(403, "pods is forbidden: User \"u\" cannot list"),
            Some("services") => status(500, "its conversion webhook is down"),
            _ => Verdict::Pass,
        })
    });
    let run = case
        .run("--retry-budget 1s -o json")
        .await?
        .exits(1)
        .says("RBAC hides pods")
        .says("cannot list services");
    assert_eq!(run.errors(), ["other-kind"]);
    case.ensure_untouched().await
}

async fn graph_gives_each_fate_and_its_reason() -> Result<()> {
    let more = vec![
        object("Secret/file", &[]),
        object("Secret/stray", &[]),
        object("Kustomization/site", &["Machine/alpha-cp"]),
    ];
    let case = Case::with([fleet::cluster("beta")?, more].concat()).await?;
    case.patch_source("LabControlPlane/alpha", reading("file")).await?;
    case.remember().await?;
    let graph =
        async |flags: &str| case.run_alone(&format!("graph --cluster alpha {flags}"), Side::Source).await;

    let report = graph("--format json").await?.exits(0).json();
    let entries = items(&report["graph"]["objects"]);
    let fate = |name: &str| {
        entries.iter().find(|entry| entry["name"] == name).map(|entry| entry["fate"].to_string())
    };
    let fates =
        ["alpha-ca", "file", "small", "site", "stray", "beta"].map(|name| fate(name).unwrap_or_default());
    assert_eq!(fates, ["\"moved\"", "\"copied-and-kept\"", "\"copied-and-kept\"", "\"left\"", "", ""]);
    graph("").await?.exits(0).says(&format!("│  ├─ LabMachine {}/alpha-cp\n", case.namespace));
    assert_eq!(graph("--format dot").await?.exits(0).stdout.matches("label=").count(), entries.len());
    graph("--format mermaid").await?.exits(0).says("flowchart LR").says("-.->");

    let chain = graph("--explain labmachine/alpha-cp").await?.exits(0).stdout;
    let kinds: Vec<_> = chain
        .lines()
        .filter_map(|line| line.split(' ').find(|word| word.starts_with(char::is_uppercase)))
        .collect();
    assert_eq!(kinds, ["Cluster", "LabControlPlane", "Machine", "LabMachine"]);
    graph("--explain Secret/stray").await?.exits(0).says("nothing in the move owns it");
    graph("--explain Machine/beta-cp").await?.exits(0).says("was not chosen");
    graph("--explain Secret/none").await?.exits(1);
    case.ensure_untouched().await
}

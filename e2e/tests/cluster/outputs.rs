//! Reports that meet hostile text, a full disk or a quota, and the forms in which clusterctl's scripts call it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use anyhow::Result;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, items, text, until};
use http::Method;
use serde_json::json;

use crate::case::{Case, is_copying, object, with};
use crate::lab::Lab;
use crate::restores::NO_NODES;

crate::tests![
    junit_is_valid_and_passes_no_cluster_that_stays,
    an_escape_sequence_is_shown_as_text,
    a_result_that_cannot_be_written_is_an_error,
    a_quota_on_secrets_is_named,
    clusterctls_script_forms_lose_no_backup,
];

const HOSTILE: &str = "\u{1b}[2J\u{9b}\r\u{ffff}\u{fffe}\u{0}]]><";

async fn junit_is_valid_and_passes_no_cluster_that_stays() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.hook(async |_, call| {
        let refusal = json!({"kind": "Status", "reason": "Invalid", "message": HOSTILE});
        Ok(if is_copying(&call) { Verdict::reply(422, refusal) } else { Verdict::Pass })
    });
    let run = case.run("--max-paused 1 --max-failures 1 -o junit").await?.exits(1).says(r"\u{ffff}");
    let report = roxmltree::Document::parse(&run.stdout)?;
    let verdict = |cluster: &str| {
        let name = format!("Cluster {}/{cluster}: move", case.namespace);
        let found = report.descendants().find(|node| node.attribute("name") == Some(&name))?;
        Some(found.first_element_child()?.tag_name().name())
    };
    assert_eq!([verdict("alpha"), verdict("beta")], [Some("failure"), Some("skipped")]);
    assert!(!run.stderr.contains(['\u{1b}', '\u{9b}', '\r']));
    Ok(())
}

/// A file can have a name that no API server would take.
async fn an_escape_sequence_is_shown_as_text() -> Result<()> {
    let case =
        Case::with(vec![object("LabMachine/second", &["Machine/alpha-cp"]), object("Secret/login", &[])])
            .await?;
    let spec = json!({"\u{1b}[2J\u{9b}": {"secretRef": {"name": "login"}}});
    case.patch_source("LabMachine/second", json!({ "spec": spec })).await?;
    let saved = case.path("backup");
    case.run_alone(&format!("backup {saved} --no-pause"), Side::Source).await?.exits(0);
    fs::remove_file(Path::new(&saved).join("capi-move.manifest"))?;
    let file = Path::new(&saved).join(format!("LabMachine_{}_second.yaml", case.namespace));
    fs::write(&file, fs::read_to_string(&file)?.replace("\"second\"", "\"second\\u202e\""))?;

    let from = case.kubeconfigs[0].display();
    for command in [
        format!("--from {from} --dry-run -v 1"),
        format!("--from {from} --dry-run -o json"),
        format!("graph --from {from}"),
        format!("restore {saved} --dry-run -v 1"),
    ] {
        let run = case.execute(case.bare_command(&command)?).await?;
        assert!(run.mentions(r"\u{9b}") || run.mentions(r"\u009b"), "{command}: {}", run.stdout);
        assert!(!["\u{1b}", "\u{9b}", "\u{202e}"].iter().any(|raw| run.mentions(raw)), "{command}");
    }
    Ok(())
}

async fn a_result_that_cannot_be_written_is_an_error() -> Result<()> {
    let case = Case::new().await?;
    let from = case.kubeconfigs[0].display();
    let on_source = ["graph", "graph --format dot", "status -o json", "--dry-run -o junit"]
        .map(|words| format!("{words} --from {from}"));
    for words in on_source.iter().map(String::as_str).chain(["schema", "completions bash"]) {
        let mut command = case.bare_command(words)?;
        let full = File::options().write(true).open("/dev/full")?;
        let ended = command.stdout(full).stderr(Stdio::piped()).spawn()?.wait_with_output().await?;
        let said = String::from_utf8(ended.stderr)?;
        assert!(ended.status.code() == Some(1) && said.contains("No space left"), "{words}: {said}");
    }
    Ok(())
}

async fn a_quota_on_secrets_is_named() -> Result<()> {
    let case = Case::new().await?;
    let hard = json!({"secrets": "1"});
    case.target()
        .create(&case.namespace, with(object("ResourceQuota/few", &[]), &["spec", "hard"], hard.clone()))
        .await?;
    // The lab has no controller that would count.
    let status = json!({"status": {"hard": hard, "used": {"secrets": "1"}}});
    case.target().patch(&case.namespace, "ResourceQuota/few/status", status).await?;
    let (path, secret) = (
        format!("/api/v1/namespaces/{}/secrets?dryRun=All", case.namespace),
        with(object("Secret/probe", &[]), &["apiVersion"], "v1"),
    );
    until("the quota is in force", || async {
        let reply = case.target().raw(Method::POST, &path, "application/json", &secret).await;
        reply.is_ok_and(|(_, said)| String::from_utf8_lossy(&said).contains("exceeded quota"))
    })
    .await?;
    for flags in ["--dry-run", ""] {
        case.run(flags).await?.exits(1).says("exceeded quota: few").says("raise that ResourceQuota");
    }
    case.ensure_as_before().await
}

async fn clusterctls_script_forms_lose_no_backup() -> Result<()> {
    let (one, other) = (
        Case::new().await?,
        Case::on(Lab::common().await?, [fleet::shared()?, fleet::cluster("alpha")?].concat()).await?,
    );
    let folder = one.path("nightly");
    let save =
        async |case: &Case| case.run_alone(&format!("move --to-directory {folder}"), Side::Source).await;
    let files = |folder: &str| Ok::<_, std::io::Error>(fs::read_dir(folder)?.count());

    // Without its manifest, it is what clusterctl leaves.
    save(&one).await?.exits(0);
    fs::remove_file(Path::new(&folder).join("capi-move.manifest"))?;
    let (last_night, own) = (files(&folder)?, Path::new(&folder).join("cluster.yaml"));
    fs::write(&own, json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}}).to_string())?;
    save(&one).await?.exits(1).says("it holds cluster.yaml");
    assert_eq!(files(&folder)?, last_night + 1);
    fs::remove_file(own)?;
    let run = save(&one).await?.exits(0);
    assert_eq!(
        files(
            run.stderr.split("it is now in ").nth(1).unwrap_or_default().lines().next().unwrap_or_default()
        )?,
        last_night
    );

    // Two nights of a loop over the namespaces. What has been deleted meanwhile must not come back.
    one.source()
        .create(&one.namespace, with(object("Secret/alpha-apiserver-etcd-client", &[]), &["type"], "Opaque"))
        .await?;
    save(&one).await?.exits(0);
    save(&other).await?.exits(0);
    one.source().delete(&one.namespace, "Secret/alpha-apiserver-etcd-client").await?;
    save(&one).await?.exits(0);
    one.run_alone(&format!("backup {folder}"), Side::Source).await?.exits(1).says("another scope");

    one.count_source_as_lost().await;
    let mut restore = one.unscoped_command(&format!("move --from-directory {folder} -o json {NO_NODES}"))?;
    restore.env("KUBECONFIG", &one.kubeconfigs[1]);
    let report = one.execute(restore).await?.exits(0).json();
    let gaps: Vec<_> = items(&report["backup"]["gaps"]).iter().map(|gap| text(&gap["namespace"])).collect();
    assert_eq!(gaps, [&other.namespace]);
    for case in [&one, &other] {
        case.objects(Side::Target).await?.ensure_same(&case.before()[0])?;
    }
    Ok(())
}

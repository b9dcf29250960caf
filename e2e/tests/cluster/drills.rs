//! `drill`. A scratch cluster must be empty, and so needs a lab to itself.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::certificates::Authority;
use capi_move_e2e::fleet::{self, crd, unlabelled};
use capi_move_e2e::until;
use capi_move_e2e::wire::{Call, Side};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, is_copying, object, with};
use crate::endings::{WITHOUT_RETRIES, lose_from};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::run::Run;

crate::tests![
    a_drill_touches_nothing_and_finds_each_fault,
    a_local_drill_needs_no_cluster_and_leaves_nothing
];

const MARKER: &str = "marker-that-must-stay-secret";

async fn a_drill_touches_nothing_and_finds_each_fault() -> Result<()> {
    let mut contracted = crd("compute.lab.test", "Blade")?;
    contracted["metadata"]["labels"] = json!({"cluster.x-k8s.io/v1beta2": "v1beta2"});
    let (widget, chart) = (crd(INFRASTRUCTURE, "Widget")?, crd("addons.cluster.x-k8s.io", "HelmChartProxy")?);
    let mut both: Vec<_> = fleet::crds()?.into_iter().chain([chart]).map(unlabelled).collect();
    both.push(contracted);
    let mut strict = widget.clone();
    strict["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] =
        json!({"type": "object"});
    let lab = Lab::start(
        [both.clone(), vec![widget, crd(INFRASTRUCTURE, "Relic")?]].concat(),
        [both, vec![strict]].concat(),
    )
    .await?;

    let issued = Authority::new()?.issue()?;
    let keys = json!({"tls.crt": issued.certificate, "tls.key": issued.key, "note": MARKER});
    let more = vec![
        with(object("Secret/alpha-etcd", &[]), &["stringData"], keys),
        object("HelmChartProxy/cni", &[]),
        object("Blade/one", &["Cluster/alpha"]),
    ];
    let case = Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?, more].concat()).await?;
    drills_pass(&case).await?;
    drills_fail(&case).await?;
    case.run("").await?.exits(0);
    case.run(&format!("drill {}", case.path("backup"))).await?.exits(1).says("the scratch cluster manages");
    Ok(())
}

async fn drill(case: &Case, flags: &str) -> Result<Run> {
    case.run_alone(&format!("drill {} {flags}", case.path("backup")), Side::Target).await
}

async fn drills_pass(case: &Arc<Case>) -> Result<()> {
    let run = case.run("drill -o json --expiry-warning 365d").await?.exits(0);
    let report = &run.json()["drill"];
    assert_eq!(
        (&report["compared"], &report["dryRunOnly"][0]["name"]),
        (&json!(13), &json!("cni")),
        "{report}"
    );
    assert_eq!(report["certificates"][0]["keyMatches"], true);
    assert!(!case.wire.calls().iter().any(|call| call.side == Side::Source && call.write.is_some()));

    backup(case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
    lose_from(case, Side::Target, is_copying);
    let stopped = drill(case, WITHOUT_RETRIES).await?.exits(3);
    case.wire.set_hook(None);
    case.paste(&stopped.command("To remove what the drill")).await?.exits(0);
    case.ensure_as_before().await?;

    case.once(is_copying, async |case| case.signal(Signal::KILL));
    assert!(drill(case, "--lock-term 1s").await?.was_killed());
    case.run_alone(&format!("restore {}", case.path("backup")), Side::Target)
        .await?
        .exits(1)
        .says("unfinished drill");
    drill(case, "-o junit").await?.exits(0).says("failures=\"0\"").says("alpha-etcd: certificate");

    let sent: Vec<Call> = case.wire.calls().into_iter().filter(|call| call.side == Side::Target).collect();
    assert!(sent.iter().all(|call| !call.body.to_string().contains(&BASE64_STANDARD.encode(MARKER))));
    assert!(sent.iter().all(|call| !call.is(Side::Target, "POST", "/helmchartproxys")));
    let unpauses = |call: &&Call| {
        call.path.contains("/clusters")
            && call.body["spec"].is_object()
            && call.body["spec"]["paused"] != true
    };
    assert_eq!(sent.iter().filter(unpauses).count(), 0);
    case.ensure_as_before().await
}

async fn drills_fail(case: &Case) -> Result<()> {
    let (source, folder) = (case.kubeconfigs[0].display(), case.path("backup"));
    case.execute(case.bare_command(&format!("drill {folder} --to {source}"))?)
        .await?
        .exits(1)
        .says("is the source");
    let secret = format!("{folder}/Secret_{}_alpha-ca.yaml", case.namespace);
    let whole = std::fs::read_to_string(&secret)?;
    std::fs::write(&secret, whole.replace("\"tls.key\":\"", "\"tls.key\":\"AAAA"))?;
    drill(case, "").await?.exits(1).says("checksum");
    std::fs::write(&secret, whole)?;

    let with_one_more = async |new: Value| {
        let id = capi_move_e2e::id(&new);
        fleet::load(case.source(), &case.namespace, vec![new]).await?;
        let run = case.run("drill").await?;
        case.source().delete(&case.namespace, &id).await.map(|_| run)
    };
    with_one_more(object("Relic/old", &["Cluster/alpha"])).await?.exits(1).says("does not serve Relic");
    let pruned = with(object("Widget/one", &["Cluster/alpha"]), &["spec", "size"], 1);
    with_one_more(pruned).await?.exits(4).says("differs after the restore at spec.size");
    let (one, other) = (Authority::new()?.issue()?, Authority::new()?.issue()?);
    let mismatched = with(
        object("Secret/alpha-proxy", &[]),
        &["stringData"],
        json!({"tls.crt": one.certificate, "tls.key": other.key}),
    );
    with_one_more(mismatched).await?.exits(4).says("does not match");
    case.ensure_as_before().await
}

pub fn local_drill(case: &Case, arguments: &str) -> Result<tokio::process::Command> {
    let mut command = case.unscoped_command(&format!("drill --local {arguments}"))?;
    command.envs(
        ["PATH", "KUBEBUILDER_ASSETS"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))),
    );
    Ok(command)
}

async fn a_local_drill_needs_no_cluster_and_leaves_nothing() -> Result<()> {
    let case = Case::with(vec![with(object("Widget/one", &["Cluster/alpha"]), &["spec", "size"], 1)]).await?;
    let (repository, page, temporary) =
        (case.path("repository"), case.path("drill.html"), case.path("temporary"));
    crate::take_over::make_target_the_workload(&case).await?;
    backup(&case, &format!("--repo {repository} --no-pause")).await?.exits(0);
    std::fs::create_dir(&temporary)?;
    let local = |arguments: &str| {
        let mut command = local_drill(&case, arguments)?;
        command.env("TMPDIR", &temporary);
        anyhow::Ok(command)
    };
    let is_clean = || async {
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut folders = processes.filter_map(|process| std::fs::read_link(process.path().join("cwd")).ok());
        std::fs::read_dir(&temporary).unwrap().count() == 0
            && !folders.any(|folder| folder.starts_with(&temporary))
    };
    let (flags, calls) = (format!("--repo {repository} --report {page}"), case.wire.calls().len());
    let mut lacking = local(&flags)?;
    lacking.env("PATH", &temporary).env_remove("KUBEBUILDER_ASSETS");
    case.execute(lacking).await?.exits(1).says("--local needs etcd");
    assert!(std::fs::read_to_string(&page)?.contains("could not be completed"));

    let run = case
        .execute(local(&flags)?)
        .await?
        .exits(0)
        .says("restored 1 Cluster and 13 objects")
        .says("webhooks, policies");
    assert!(!run.mentions("has no CRD") && case.wire.calls().len() == calls);
    until("the servers are gone", is_clean).await?;
    let page = std::fs::read_to_string(&page)?;
    assert!(
        ["Passed", "Age of the backup", "Time to restore", "Widget", "restored as saved"]
            .iter()
            .all(|words| page.contains(words))
    );

    // Killed, a drill still takes its servers with it.
    let earlier = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/formats/backup-1");
    let killing = async {
        until("etcd runs", || async {
            std::fs::read_dir(&temporary).unwrap().flatten().any(|folder| folder.path().join("etcd").exists())
        })
        .await?;
        case.signal(Signal::KILL)
    };
    assert!(tokio::try_join!(case.execute(local(earlier)?), killing)?.0.was_killed());
    until("the servers are gone", is_clean).await
}

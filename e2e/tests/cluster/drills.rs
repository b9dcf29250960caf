//! What needs a lab to itself: a drill, whose scratch cluster must be empty, and `-A`. The CRDs
//! there have no clusterctl label, as after an install by Helm.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use capi_move_e2e::certificates::Authority;
use capi_move_e2e::fleet::{self, crd};
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{program, until};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::backups::backup;
use crate::case::{Case, Run, is_copying, object, with};
use crate::lab::{INFRASTRUCTURE, Lab, unlabelled};

crate::tests![a_drill_touches_nothing_and_then_every_namespace_moves];

const MARKER: &str = "marker-that-must-stay-secret";

async fn a_drill_touches_nothing_and_then_every_namespace_moves() -> Result<()> {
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
    every_namespace_moves(&case).await?;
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
    case.once(is_copying, async |case| case.signal(Signal::KILL));
    drill(case, "--lock-term 1s").await?;
    until("the wire is idle", || async { case.wire.is_idle() }).await?;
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
    std::fs::write(
        &secret,
        std::fs::read_to_string(&secret)?.replace("\"tls.key\":\"", "\"tls.key\":\"AAAA"),
    )?;
    drill(case, "").await?.exits(1).says("checksum");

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

async fn every_namespace_moves(case: &Arc<Case>) -> Result<()> {
    let library = Case::on(case.lab.clone(), fleet::shared()?[..2].to_vec()).await?;
    let tenant =
        Case::on(case.lab.clone(), [fleet::shared()?[2..].to_vec(), fleet::cluster("beta")?].concat())
            .await?;
    tenant
        .patch_source(
            "Cluster/beta",
            json!({"spec": {"topology": {"classRef": {"namespace": library.namespace}}}}),
        )
        .await?;
    tenant.remember().await?;
    let everywhere = async |arguments: &str| {
        let mut command = Command::new(program()?);
        command.arg("-A").arg("--from").arg(&case.kubeconfigs[0]).args(arguments.split_whitespace());
        case.execute(command).await
    };
    everywhere(&format!("backup {}", case.path("all.tar.zst")))
        .await?
        .exits(0)
        .says("2 Clusters and 27 objects");

    // Trouble in the last namespace keeps the first from moving.
    let to = &format!("--to {}", case.kubeconfigs[1].display());
    tenant.patch_source("Machine/beta-cp/status", json!({"status": {"nodeRef": null}})).await?;
    everywhere(to).await?.exits(1).says("[provisioning]");
    case.ensure_as_before().await?;
    everywhere(&format!("{to} --skip-check provisioning"))
        .await?
        .exits(0)
        .says(&format!("{}/beta", tenant.namespace));
    for moved in [case, &library, &tenant] {
        moved.ensure_moved().await?;
    }
    let mut back = Command::new(program()?);
    back.arg("restore").arg(case.path("all.tar.zst")).arg("--to").arg(&case.kubeconfigs[0]);
    case.execute(back).await?.exits(0);
    for restored in [case, &library, &tenant] {
        restored.states().await?[0].ensure_same(&restored.before()[0])?;
    }
    Ok(())
}

//! Hosts: no run images one again, lets two sides run one, or ends before its provider has taken over.

mod metal3;

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, items, text, until};
use metal3::{Metal3, PAUSE, STATUS};
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, object, with};
use crate::drills::local_drill;
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::nodes::{add_node, make_source_the_workload_cluster};
use crate::restores::NO_NODES;
use crate::run::Run;
use crate::take_over::{is_held, rebuild_status};

crate::tests![
    hosts_that_no_controller_runs_fail_the_take_over_and_no_later_pause_erases_their_state,
    the_take_over_waits_for_what_was_ready_unless_its_user_has_paused_it,
    a_spare_host_that_no_controller_runs_fails_the_take_over,
    a_restore_does_not_let_the_provider_overwrite_a_state,
    a_host_that_has_lost_its_state_is_an_error_in_every_command,
    a_state_that_is_lost_during_the_pause_undoes_the_move,
    a_spare_host_stays_until_the_last_cluster_leaves,
    a_host_that_both_sides_need_refuses_the_move,
    a_worker_that_the_backup_does_not_know_keeps_its_hosts_paused,
    a_provider_id_that_the_move_would_break_refuses_it,
];

const HOST: &str = "BareMetalHost/alpha";
const SERVER: &str = "Metal3Machine/alpha-cp";
const CORE_STATUS: [&str; 3] = ["Cluster/alpha", "Machine/alpha-cp", "Machine/alpha-worker"];
const BRIEFLY: &str = "--wait --take-over-timeout 4s";

fn host(name: &str, state: &str) -> Value {
    with(object(&format!("BareMetalHost/{name}"), &[]), &["status", "provisioning", "state"], state)
}

/// The Metal3Machine of a Cluster's control plane, and its host. Neither has the Cluster's label.
fn server_of(cluster: &str) -> Vec<Value> {
    let name = format!("{cluster}-cp");
    let consumer = json!({"apiGroup": INFRASTRUCTURE, "kind": "Metal3Machine", "name": name});
    let machine = object(&format!("Metal3Machine/{name}"), &[&format!("Machine/{name}")]);
    vec![
        with(machine, &["status", "ready"], true),
        with(host(cluster, "provisioned"), &["spec", "consumerRef"], consumer),
    ]
}

async fn on_metal(more: Vec<Value>) -> Result<(Arc<Case>, Arc<Metal3>)> {
    let objects = [fleet::shared()?, fleet::cluster_with_workers("alpha")?, server_of("alpha"), more];
    let case = Case::on(Lab::of_providers().await?, objects.concat()).await?;
    let metal3 = Metal3::play(&case);
    Ok((case, metal3))
}

/// Runs a move while the target's controllers give these objects their status again.
async fn move_and_rebuild(case: &Case, flags: &str, ids: &[&str]) -> Result<Run> {
    Ok(tokio::try_join!(case.run(flags), rebuild_status(case, ids))?.0)
}

async fn hosts_that_no_controller_runs_fail_the_take_over_and_no_later_pause_erases_their_state() -> Result<()>
{
    let (case, metal3) = on_metal(Vec::new()).await?;
    let (record, namespace) = (case.path("record"), &case.namespace);
    let idle = format!("no controller has rebuilt the status of BareMetalHost {namespace}/alpha");
    let all_but_the_host = [&CORE_STATUS[..], &[SERVER]].concat();
    let flags = format!("{BRIEFLY} --record {record}");
    move_and_rebuild(&case, &flags, &all_but_the_host).await?.exits(3).says(&idle).says("do not pause");
    assert!(is_held(&case).await?);
    let verify = format!("verify --against {record} --wait --take-over-timeout 0s");
    case.run_alone(&verify, Side::Target).await?.exits(4).says(&idle);

    case.run("--no-wait").await?.exits(0);
    let ([old, new], writes) = (case.kubeconfigs.each_ref().map(|path| path.display()), case.wire.writes());
    let run = async |line: String| case.execute(case.bare_command(&line)?).await;
    let back = format!("--from {new} --to {old} --skip-check host-state -o json");
    assert_eq!(run(back.clone()).await?.exits(1).says("overwrite that annotation").errors(), ["host-state"]);
    run(format!("backup {} --from {new}", case.path("backup"))).await?.exits(0).says("pauses nothing");
    assert_eq!(case.wire.writes(), writes);

    // The remedy that needs no operator.
    case.target().annotate(namespace, HOST, PAUSE, Some("by-hand")).await?;
    run(format!("{back} --dry-run")).await?.exits(0);
    run(format!("backup {} --from {new}", case.path("backup"))).await?.exits(0);
    assert!(case.wire.writes() > writes);
    case.target().annotate(namespace, HOST, PAUSE, None).await?;

    metal3.ensure_unharmed(&case).await?;
    case.run_alone(&verify.replace("0s", "1m"), Side::Target).await?.exits(0).says("take-over: 1 passed");
    Ok(())
}

async fn the_take_over_waits_for_what_was_ready_unless_its_user_has_paused_it() -> Result<()> {
    let (case, metal3) = on_metal(Vec::new()).await?;
    metal3.start_operator();
    let unready = format!("provisioned and ready Metal3Machine {}/alpha-cp", case.namespace);
    move_and_rebuild(&case, BRIEFLY, &CORE_STATUS).await?.exits(3).says(&unready);
    assert!(is_held(&case).await?);
    move_and_rebuild(&case, "--wait", &[SERVER]).await?.exits(0).says("take-over: 1 passed");
    metal3.ensure_unharmed(&case).await?;

    let (case, _) = on_metal(Vec::new()).await?;
    case.source().annotate(&case.namespace, HOST, PAUSE, Some("")).await?;
    move_and_rebuild(&case, "--wait --take-over-timeout 1m", &CORE_STATUS).await?.exits(0);
    assert_eq!(case.on_target(HOST).await?["metadata"]["annotations"][PAUSE], "");
    Ok(())
}

async fn a_spare_host_that_no_controller_runs_fails_the_take_over() -> Result<()> {
    for has_cluster in [true, false] {
        let cluster =
            if has_cluster { [fleet::shared()?, fleet::cluster("alpha")?].concat() } else { Vec::new() };
        let case = Case::on(Lab::of_providers().await?, [cluster, vec![host("spare", "available")]].concat())
            .await?;
        let metal3 = Metal3::play(&case);
        let at_once = async || case.run("--wait --take-over-timeout 0s").await.map(|run| run.exits(3));
        let idle = format!("BareMetalHost {}/spare is not taken over", case.namespace);
        if has_cluster {
            at_once().await?;
            rebuild_status(&case, &CORE_STATUS[..2]).await?;
            until("the Cluster is taken over", || async { at_once().await.unwrap().mentions(&idle) }).await?;
        } else {
            at_once().await?.says(&idle);
        }
        at_once().await?.says(&idle);
        metal3.start_operator();
        case.run("--wait").await?.exits(0);
        assert_eq!(
            case.on_target("BareMetalHost/spare").await?["status"]["provisioning"]["state"],
            "available"
        );
    }
    Ok(())
}

async fn restore(case: &Case, flags: &str) -> Result<Run> {
    case.run_alone(&format!("restore {} {flags}", case.path("backup")), Side::Target).await
}

/// Such a backup has no pause of the provider's, so the copy is held by our guard until just before the unpause.
async fn a_restore_does_not_let_the_provider_overwrite_a_state() -> Result<()> {
    let (case, metal3) = on_metal(Vec::new()).await?;
    backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
    case.count_source_as_lost().await;
    metal3.start_operator();
    restore(&case, NO_NODES).await?.exits(0);
    metal3.ensure_unharmed(&case).await
}

async fn lose_state(case: &Case) -> Result<()> {
    case.patch_source(&format!("{HOST}/status"), json!({"status": null})).await?;
    let emptied = json!({ PAUSE: "metal3.io/capm3", STATUS: r#"{"provisioning":{"state":""}}"# });
    case.patch_source(HOST, json!({"metadata": {"annotations": emptied}})).await.map(drop)
}

async fn a_host_that_has_lost_its_state_is_an_error_in_every_command() -> Result<()> {
    let (case, _) = on_metal(Vec::new()).await?;
    case.wire.set_hook(None);
    let (folder, repository) = (case.path("backup"), format!("--repo {}", case.path("repository")));
    let destinations = [folder.clone(), format!("{repository} --no-encryption --keep-last 1")];
    for destination in &destinations {
        backup(&case, &format!("{destination} --no-pause")).await?.exits(0);
    }
    lose_state(&case).await?;
    case.remember().await?;
    assert_eq!(case.run("-o json").await?.exits(1).errors(), ["host-state"]);
    for destination in &destinations {
        backup(&case, &format!("{destination} --no-pause")).await?.exits(1).says("[host-state]");
    }
    let partial = folder.replace(&case.namespace, &format!("partial-{}", case.namespace));
    for (saved, code) in [(&folder, 0), (&repository, 0), (&partial, 1)] {
        let run =
            case.run_alone(&format!("restore {saved} --dry-run {NO_NODES}"), Side::Target).await?.exits(code);
        assert_eq!(run.mentions("[host-state]"), code == 1);
    }
    case.execute(local_drill(&case, &partial)?).await?.exits(1).says("[host-state]");
    case.ensure_untouched().await?;
    case.run("--dry-run --skip-check host-state:BareMetalHost/alpha").await?.exits(0);

    case.run_alone(&format!("restore {partial} {NO_NODES}"), Side::Target)
        .await?
        .exits(3)
        .says("[host-state]");
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    assert!(case.on_target(HOST).await?["metadata"]["annotations"][PAUSE].is_string());
    Ok(())
}

async fn a_state_that_is_lost_during_the_pause_undoes_the_move() -> Result<()> {
    let (case, _) = on_metal(Vec::new()).await?;
    case.once(Call::is_pause, async |case| lose_state(&case).await);
    case.run("").await?.exits(1).says("[host-state]");
    assert_eq!(case.objects(Side::Target).await?.ids(), [""; 0]);
    Ok(())
}

fn owner_names(object: &Value) -> String {
    let mut names: Vec<_> =
        items(&object["metadata"]["ownerReferences"]).iter().map(|owner| text(&owner["name"])).collect();
    names.sort_unstable();
    names.join(" ")
}

/// The operator makes all hosts of one model own one FirmwareSchema, and they may share a BMC Secret.
async fn a_spare_host_stays_until_the_last_cluster_leaves() -> Result<()> {
    const SHARED: [&str; 2] = ["FirmwareSchema/model", "Secret/bmc"];
    let trial = async |beta_has_host: bool| {
        let names = if beta_has_host { &["alpha", "beta", "spare"][..] } else { &["alpha", "spare"] };
        let mut more = [fleet::cluster("beta")?, vec![host("spare", "available")]].concat();
        if beta_has_host {
            more.extend(server_of("beta"));
        }
        let of_kind = |kind: &str| Vec::from_iter(names.iter().map(|name| format!("{kind}/{name}")));
        let (hosts, settings) = (of_kind("BareMetalHost"), of_kind("HostFirmwareSettings"));
        more.extend(settings.iter().zip(&hosts).map(|(own, host)| object(own, &[host])));
        for (id, owners) in SHARED.into_iter().zip([&settings, &hosts]) {
            more.push(object(id, &Vec::from_iter(owners.iter().map(String::as_str))));
        }
        let (case, metal3) = on_metal(more).await?;
        let run = case.run("--cluster alpha").await?.exits(0);
        assert!(!run.stderr.contains("warning: ["), "{}", run.stderr);
        metal3.ensure_unharmed(&case).await?;
        let [left, arrived] = case.states().await?;
        assert_eq!(arrived.filtered(|id| id.ends_with("/spare") || id.ends_with("/beta")).ids(), [""; 0]);
        assert_eq!(left.0["BareMetalHost/spare"], case.before()[0].0["BareMetalHost/spare"]);
        for id in SHARED {
            assert_eq!(
                [&arrived.0[id], &left.0[id]].map(owner_names),
                ["alpha".into(), names[1..].join(" ")]
            );
        }

        case.run("--skip-check pause-ack").await?.exits(0);
        let [left, arrived] = case.states().await?;
        assert_eq!((left.ids(), arrived.ids()), (Vec::new(), case.before()[0].ids()));
        assert_eq!(SHARED.map(|id| owner_names(&arrived.0[id])), [names.join(" "), names.join(" ")]);
        anyhow::Ok(())
    };
    tokio::try_join!(trial(true), trial(false)).map(drop)
}

async fn a_host_that_both_sides_need_refuses_the_move() -> Result<()> {
    let (case, _) = on_metal([fleet::cluster("beta")?, vec![host("jump", "provisioned")]].concat()).await?;
    for user in ["LabCluster/alpha", "LabCluster/beta"] {
        let reference = json!({"apiGroup": "metal3.io", "kind": "BareMetalHost", "name": "jump"});
        case.patch_source(user, json!({"spec": {"hostRef": reference}})).await?;
    }
    case.remember().await?;
    assert_eq!(case.run("--cluster alpha -o json").await?.exits(1).errors(), ["shared-host"]);
    case.ensure_untouched().await?;
    case.run("").await?.exits(0);
    assert_eq!(case.objects(Side::Source).await?.ids(), [""; 0]);
    Ok(())
}

async fn a_worker_that_the_backup_does_not_know_keeps_its_hosts_paused() -> Result<()> {
    // `beta` has a host too, and `gamma` runs in a cloud.
    let others = [fleet::cluster("beta")?, server_of("beta"), fleet::cluster("gamma")?];
    let (case, metal3) = on_metal([others.concat(), vec![host("spare", "available")]].concat()).await?;
    make_source_the_workload_cluster(&case).await?;
    backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
    case.count_source_as_lost().await;
    for node in ["alpha-cp", "alpha-worker", "newer-worker"] {
        add_node(&case, node).await?;
    }
    metal3.start_operator();
    restore(&case, "--dry-run").await?.exits(1).says("could be imaged again");
    let run = restore(&case, "--skip-check nodes:Cluster/gamma")
        .await?
        .exits(3)
        .says("could be imaged again")
        .says("BEFORE the Cluster is unpaused");
    assert!(!run.says("from the same stock as").mentions("would run on"));
    for (cluster, is_paused) in [("Cluster/alpha", true), ("Cluster/beta", true), ("Cluster/gamma", false)] {
        assert_eq!(case.is_paused(Side::Target, cluster).await?, is_paused, "{cluster}");
    }
    for id in [HOST, "BareMetalHost/spare"] {
        assert!(case.on_target(id).await?["metadata"]["annotations"][PAUSE].is_string(), "{id}");
    }
    case.source().delete("", "Node/newer-worker").await?;
    restore(&case, "").await?.exits(3).says("from the same stock as");
    restore(&case, "--skip-check nodes:Cluster/beta").await?.exits(0);
    assert!(case.on_target("BareMetalHost/spare").await?["metadata"]["annotations"][PAUSE].is_null());
    metal3.ensure_unharmed(&case).await
}

async fn a_provider_id_that_the_move_would_break_refuses_it() -> Result<()> {
    let (case, _) = on_metal(Vec::new()).await?;
    let uid = case.on_source(HOST).await?["metadata"]["uid"].take();
    let renaming = format!("--to-namespace {}-new", case.namespace);
    for (id, flags, words) in [
        (format!("metal3://{}", text(&uid)), "", "holds the UID of a BareMetalHost"),
        (format!("metal3://{}/alpha/alpha-cp", case.namespace), &renaming, "holds the namespace"),
    ] {
        case.patch_source("Machine/alpha-cp", json!({"spec": {"providerID": id}})).await?;
        case.remember().await?;
        backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
        let flags = format!("{flags} -o json");
        for run in [case.run(&flags).await?, restore(&case, &flags).await?] {
            assert_eq!(run.exits(1).says(words).errors(), ["provider-id"]);
        }
        case.run(&format!("{flags} --dry-run --skip-check provider-id")).await?.exits(0);
    }
    case.run("--dry-run").await?.exits(0);
    case.ensure_untouched().await
}

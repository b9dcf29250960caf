//! The walk-throughs and the recovery by hand, as the manual gives them.

mod page;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use capi_move_e2e::provider::{Datacenter, Host, kind};
use capi_move_e2e::remote::Remote;
use capi_move_e2e::wire::{Call, Side};
use capi_move_e2e::{fleet, id, until};
use http::Method;
use page::Page;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::case::{Case, Moment, is_copying, is_deleting};
use crate::lab::Lab;
use crate::take_over::with_workers;
use crate::webhook;

crate::tests![a_pivot_a_fleets_move_and_a_disaster, a_move_that_stops, recovery_by_hand];

const TEMPLATE: &str = include_str!("../../../../templates/flavours/lab.yaml");

fn cluster(name: &str) -> String {
    TEMPLATE.replace("${CLUSTER_NAME}", name).replace("${LAB_BACKEND}", "inMemory")
}

/// One after the other, since each needs an empty management cluster that the one before has left.
async fn a_pivot_a_fleets_move_and_a_disaster() -> Result<()> {
    let folder = TempDir::new()?;
    let datacenter = Datacenter::open(None, &folder.path().join("log"))?;
    let all = async {
        let first = datacenter.start_bootstrap("first").await?;
        pivot(&first).await?;
        let second = datacenter.start_bootstrap("second").await?;
        move_fleet(&first, &second).await?;
        disaster(&second, first, &folder.path().join("log")).await
    };
    let ended = all.await;
    datacenter.close().await.and(ended)
}

async fn pivot(bootstrap: &Host) -> Result<()> {
    let mut page = Page::open("pivot.md")?;
    page.provide("boot.kubeconfig", &bootstrap.plane.file("kubeconfig"))?;
    fs::write(page.folder.path().join("mgmt.yaml"), cluster("mgmt"))?;
    let init = page.folder.path().join("init.sh");
    fs::write(
        &init,
        format!("#!/bin/sh\nexec {} install-stand-in \"$KUBECONFIG\"\n", env!("CARGO_BIN_EXE_e2e")),
    )?;
    fs::set_permissions(init, fs::Permissions::from_mode(0o755))?;
    for heading in ["Make the Cluster", "Pivot", "Check it again"] {
        page.run(heading).await?;
    }
    page.close()
}

/// Once so many Machines are left in the namespace, and each has its Node.
async fn await_machines(host: &Host, namespace: &str, count: usize) -> Result<Vec<Value>> {
    let machines = || host.plane.list(namespace, "Machine");
    let has_node = |machine: &Value| machine["status"]["nodeRef"].is_object();
    let is_ready = |pool: &Value| pool["status"]["readyReplicas"] == pool["spec"]["replicas"];
    let is_initialized =
        |cluster: &Value| cluster["status"]["initialization"]["controlPlaneInitialized"] == true;
    until("the Machines have their Nodes", || async {
        let pools = host.plane.list(namespace, "MachineDeployment").await.unwrap_or_default();
        let clusters = host.plane.list(namespace, "Cluster").await.unwrap_or_default();
        machines().await.is_ok_and(|all| all.len() == count && all.iter().all(has_node))
            && clusters.iter().all(is_initialized)
            && pools.iter().all(is_ready)
    })
    .await?;
    machines().await
}

async fn move_fleet(old: &Host, new: &Host) -> Result<()> {
    let remote = Remote::connect(&old.plane.file("kubeconfig")).await?;
    for (namespace, names) in [("team-a", &["alpha", "beta"][..]), ("team-b", &["gamma"])] {
        old.plane.create_namespace(namespace).await?;
        for object in names
            .iter()
            .map(|name| fleet::documents(&cluster(name), &[]))
            .collect::<Result<Vec<_>>>()?
            .concat()
        {
            remote.apply(namespace, &object, false).await?;
        }
    }
    tokio::try_join!(await_machines(old, "team-a", 6), await_machines(old, "team-b", 3))?;
    let mut page = Page::open("fleets.md")?;
    page.provide("old.kubeconfig", &old.plane.file("kubeconfig"))?;
    page.provide("new.kubeconfig", &new.plane.file("kubeconfig"))?;
    page.run("Look first").await?;
    page.run("Move").await?;
    ensure!(remote.list(&kind("Cluster"), "").await?.is_empty());
    page.close()
}

/// The whole guide: `old` is lost, `standby` takes over, and `old` comes back and is retired.
async fn disaster(old: &Host, standby: Host, log: &Path) -> Result<()> {
    let servers_touched = || anyhow::Ok(fs::read_to_string(log)?.matches(" the server ").count());
    let machines = async |host| {
        let (a, b) = tokio::try_join!(await_machines(host, "team-a", 6), await_machines(host, "team-b", 3))?;
        anyhow::Ok(Vec::from_iter(a.iter().chain(&b).map(|machine| (id(machine), machine["spec"].clone()))))
    };
    let before = (machines(old).await?, servers_touched()?);
    let mut page = Page::open("disaster-recovery.md")?;
    page.provide("mgmt.kubeconfig", &old.plane.file("kubeconfig"))?;
    page.provide("new.kubeconfig", &standby.plane.file("kubeconfig"))?;
    page.run("Make a key").await?;
    let follower = page.start("Keep the backup fresh")?;
    follower.until_healthy().await?;
    let keeper = page.start("Keep a standby")?;
    keeper.until_healthy().await?;
    page.run("Rehearse").await?;

    old.plane.delete("team-a", "MachineHealthCheck/alpha-workers").await?;
    follower.until_current().await?;
    page.run("Get one object back").await?;
    follower.until_current().await?;

    drop(follower);
    old.plane.kill_api_server();
    page.run("When the management cluster is lost").await?;
    keeper.stop().await?;

    old.plane.start_api_server().await?;
    let follower = page.start("Keep the backup fresh")?;
    follower
        .until_unhealthy("gamma has been restored to another management cluster. It is paused here")
        .await?;
    page.run("When the old management cluster comes back").await?;
    drop(follower);
    assert_eq!((machines(&standby).await?, servers_touched()?), before);

    page.run("A single backup").await?;
    standby
        .plane
        .patch("team-a", "MachineDeployment/alpha-workers", json!({"spec": {"replicas": 1}}))
        .await?;
    let before: Vec<_> = await_machines(&standby, "team-a", 5).await?.iter().map(id).collect();
    drop(standby);
    page.provide("fresh.kubeconfig", &old.plane.file("kubeconfig"))?;
    page.run("When the Machines do not match the Nodes").await?;
    assert_eq!(Vec::from_iter(await_machines(old, "team-a", 5).await?.iter().map(id)), before);
    page.close()
}

/// A move that was killed at that moment, and a page turned to it. Its commands do not go through the wire.
async fn killed(page: &mut Page, lab: &Arc<Lab>, moment: Moment) -> Result<Arc<Case>> {
    let case = with_workers(lab.clone()).await?;
    case.kill_at(moment).await?;
    page.words.insert("fleet".into(), case.namespace.clone());
    page.provide("old.kubeconfig", &case.source().file("kubeconfig"))?;
    page.provide("new.kubeconfig", &case.target().file("kubeconfig"))?;
    Ok(case)
}

async fn a_move_that_stops() -> Result<()> {
    let (mut page, lab) = (Page::open("recovery.md")?, Lab::common().await?);
    let case = killed(&mut page, &lab, is_deleting).await?;
    page.run("See where it stands").await?;
    page.run("Finish it").await?;
    case.ensure_moved().await?;

    let case = killed(&mut page, &lab, is_copying).await?;
    page.run("Or give it up").await?;
    case.ensure_as_before().await?;

    let case = killed(&mut page, &lab, Call::is_commit).await?;
    page.run("When one side is gone").await?;
    case.objects(Side::Source).await?.ensure_same(&case.before()[0])?;
    page.close()
}

/// Runs the blocks under `headings` on a side that has what `clusterctl init` leaves of a provider. The stand-in
/// runs there, and would destroy servers, until the Deployment is scaled down and its pod has gone.
async fn run_under_provider(page: &mut Page, headings: &[&str], case: &Case, side: Side) -> Result<()> {
    let (plane, namespace, labels) =
        (case.plane(side), &case.namespace, json!({"cluster.x-k8s.io/provider": "lab"}));
    let metadata = json!({"name": "manager", "labels": labels});
    let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "manager", "image": "none"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": pod});
    plane.create(namespace, json!({"kind": "Deployment", "metadata": metadata, "spec": spec})).await?;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    plane.call(Method::POST, &pods, "application/json", &pod).await?;
    let replicas = async || {
        plane.object(namespace, "Deployment/manager").await.map(|found| found["spec"]["replicas"].clone())
    };

    let kubelet = async {
        until("the provider is scaled down", || async {
            replicas().await.is_ok_and(|replicas| replicas == 0)
        })
        .await?;
        case.lab.controllers[side as usize].leave(namespace);
        plane.call(Method::DELETE, &format!("{pods}/manager"), "application/json", &Value::Null).await
    };
    let operator = async {
        for heading in headings {
            page.run(heading).await?;
        }
        Ok(())
    };
    tokio::try_join!(kubelet, operator)?;
    assert_eq!(replicas().await?, 1);
    assert_eq!(case.objects(side).await?.filtered(|id| id.contains("alpha")).ids(), [""; 0]);
    case.ensure_harmless().await
}

/// It needs a lab to itself: a pivot would wait for ever for the provider that it leaves.
async fn recovery_by_hand() -> Result<()> {
    let (mut page, lab) = (Page::open("by-hand.md")?, Lab::private(Vec::new()).await?);
    let mut last = None;
    for (heading, moment, winner, loser) in [
        ("Before the point of no return", is_copying as Moment, Side::Source, Side::Target),
        ("After the point of no return", is_deleting, Side::Target, Side::Source),
    ] {
        let case = killed(&mut page, &lab, moment).await?;
        // Nothing serves it, as when a provider's pods are stopped.
        webhook::register_for(case.plane(loser), &case.namespace, &["UPDATE", "DELETE"], &["labmachines"])
            .await?;
        let label = json!({"metadata": {"labels": {"cluster.x-k8s.io/provider": "lab"}}});
        case.plane(loser)
            .patch("", &format!("MutatingWebhookConfiguration/{}", case.namespace), label)
            .await?;
        run_under_provider(&mut page, &["Prepare", heading, "Finish"], &case, loser).await?;
        let [before, _] = case.before();
        let after = case.objects(winner).await?;
        assert_eq!(after.ids(), before.ids());
        for (id, object) in &after.0 {
            let [was, is] =
                [&before.0[id], object].map(|object| (&object["spec"], &object["metadata"]["annotations"]));
            assert_eq!(is, was, "{id}");
        }
        case.ensure_no_fence(&case.namespace).await?;
        last = Some(case);
    }
    let moved = last.context("no case has run")?;
    page.set("SIDE=$TARGET").await?;
    run_under_provider(&mut page, &["Removing any Cluster from one side"], &moved, Side::Target).await?;
    page.close()
}

/// Those of the manual's programs that are not on the PATH.
pub fn lacking_programs() -> Vec<&'static str> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let is_found =
        |name: &&str| std::env::split_paths(&folders).any(|folder| Path::new(&folder).join(name).is_file());
    ["age", "age-keygen", "jq", "kubectl", "zstd"].into_iter().filter(|name| !is_found(name)).collect()
}

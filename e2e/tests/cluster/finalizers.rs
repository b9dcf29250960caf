//! Controllers that put their finalizer back faster than an object can be deleted, where the user
//! may not raise a fence against them.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::stand_in::Manner;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, items, text};
use serde_json::{Value, json};

use crate::case::{Case, object, with};
use crate::roles;
use crate::watcher::Watcher;

crate::tests![
    cluster_apis_own_kinds_move_with_a_warning,
    one_that_reports_the_pause_sees_its_object_terminate_only_after_three_races,
    one_that_shows_no_sign_of_the_pause_never_sees_its_object_terminate,
    a_providers_shared_object_is_stripped_first_with_or_without_a_fence,
    a_providers_shared_object_is_never_trusted,
    a_third_partys_deletion_hook_is_named,
];

/// Of a provider's group, with no `Paused` condition.
pub const STUBBORN: &str = "Widget/alpha-stubborn";
/// Of a provider's group, and its controller reports the pause.
pub const SERVER: &str = "LabMachine/alpha-cp";
pub const DRAIN_HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/backup";
/// As a LinodeFirewall: it belongs to no Cluster and reports the pause, but ignores it once it terminates.
const FIREWALL: &str = "Widget/firewall";

pub fn stubborn(id: &str) -> Value {
    with(object(id, &["Cluster/alpha"]), &["metadata", "finalizers"], vec!["lab.test/stubborn"])
}

fn firewall() -> Value {
    let firewall = with(object(FIREWALL, &[]), &["metadata", "finalizers"], vec!["lab.test/firewall"]);
    with(firewall, &["metadata", "labels", "clusterctl.cluster.x-k8s.io/move-hierarchy"], "")
}

async fn report_pause(case: &Case, side: Side, id: &str) -> Result<()> {
    let status = json!({"status": {"conditions": [{"type": "Paused", "status": "True"}]}});
    case.plane(side).patch(&case.namespace, &format!("{id}/status"), status).await.map(drop)
}

fn is_delete_of(case: &Case, call: &Call, id: &str) -> bool {
    call.method == "DELETE"
        && call.write.is_some()
        && case.source().object_at(&call.path).is_some_and(|(_, deleted)| deleted == id)
}

/// Tries to give an object the finalizers that it began with. Returns false if the fence denies that.
pub async fn restore_finalizers(case: &Case, side: Side, id: &str) -> Result<bool> {
    let finalizers = case.before()[0].0[id]["metadata"]["finalizers"].clone();
    match case.plane(side).patch(&case.namespace, id, json!({"metadata": {"finalizers": finalizers}})).await {
        Err(error) if error.to_string().contains("capi-move-fence-") => Ok(false),
        patched => patched.map(|_| true),
    }
}

/// Wins the race against `call`, if that is a delete of the object and no fence is in the way.
pub async fn put_finalizer_back(case: &Case, call: &Call, id: &str) -> Result<()> {
    if is_delete_of(case, call, id) {
        restore_finalizers(case, call.side, id).await?;
    }
    Ok(())
}

pub fn race_every_delete(case: &Arc<Case>, id: &'static str) {
    case.hook(
        move |case, call| async move { put_finalizer_back(&case, &call, id).await.map(|()| Verdict::Pass) },
    );
}

async fn unfenced(more: Vec<Value>) -> Result<Arc<Case>> {
    let case = Case::with(more).await?;
    roles::forbid_fence(&case).await.map(|()| case)
}

async fn cluster_apis_own_kinds_move_with_a_warning() -> Result<()> {
    let case = unfenced(Vec::new()).await?;
    case.manage(Manner { restores_finalizers: true, ..Manner::default() });
    race_every_delete(&case, "Machine/alpha-cp");
    case.kill_before(Call::is_commit).await?;
    case.run("abort").await?.exits(0);
    case.ensure_as_before().await?;
    race_every_delete(&case, "Machine/alpha-cp");
    case.run("").await?.exits(0).says("[fence]");
    case.ensure_moved().await
}

async fn one_that_reports_the_pause_sees_its_object_terminate_only_after_three_races() -> Result<()> {
    let case = unfenced(Vec::new()).await?;
    let watcher = Watcher::start(&case, Side::Source, SERVER).await?;
    race_every_delete(&case, SERVER);
    case.run("").await?.exits(0);
    assert!(watcher.saw_it_terminate().await?);
    let deletes = case.wire.calls().iter().filter(|call| is_delete_of(&case, call, SERVER)).count();
    assert!(deletes > 3, "it was trusted at delete {deletes}");
    case.ensure_moved().await
}

/// Sidero's would wipe the server, and IBM's delete the image.
async fn one_that_shows_no_sign_of_the_pause_never_sees_its_object_terminate() -> Result<()> {
    let case = unfenced(vec![stubborn(STUBBORN)]).await?;
    let watcher = Watcher::start(&case, Side::Source, STUBBORN).await?;
    race_every_delete(&case, STUBBORN);
    case.run("").await?.exits(3).says("its finalizer keeps coming back").says("alpha-stubborn");
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    // With the binding gone, a resource set that ran here would apply its resources again.
    let set = case.on_source("ClusterResourceSet/network").await?;
    assert!(set["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_string());
    case.wire.set_hook(None);
    case.run("").await?.exits(0);
    assert!(!watcher.saw_it_terminate().await?);
    case.ensure_moved().await
}

async fn a_providers_shared_object_is_stripped_first_with_or_without_a_fence() -> Result<()> {
    let undo_and_move = async |case: Arc<Case>| {
        report_pause(&case, Side::Source, FIREWALL).await?;
        case.kill_before(Call::is_commit).await?;
        report_pause(&case, Side::Target, FIREWALL).await?;
        for (side, command) in [(Side::Target, "abort"), (Side::Source, "move")] {
            let watcher = Watcher::start(&case, side, FIREWALL).await?;
            case.run(command).await?.exits(0);
            assert!(!watcher.saw_it_terminate().await?, "it terminated on the {side:?}");
        }
        case.ensure_moved().await
    };
    let cases = [Case::with(vec![firewall()]).await?, unfenced(vec![firewall()]).await?];
    futures::future::try_join_all(cases.map(undo_and_move)).await.map(drop)
}

async fn a_providers_shared_object_is_never_trusted() -> Result<()> {
    let case = unfenced(vec![firewall()]).await?;
    report_pause(&case, Side::Source, FIREWALL).await?;
    let watcher = Watcher::start(&case, Side::Source, FIREWALL).await?;
    race_every_delete(&case, FIREWALL);
    case.run("").await?.exits(3).says("its finalizer keeps coming back");
    case.wire.set_hook(None);
    case.run("").await?.exits(0);
    assert!(!watcher.saw_it_terminate().await?);
    case.ensure_moved().await
}

/// Whoever set it watches Machines terminate, and may know of no pause. The control plane's own does.
async fn a_third_partys_deletion_hook_is_named() -> Result<()> {
    let case = unfenced([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
    for (machine, hook) in [
        ("Machine/alpha-cp", DRAIN_HOOK),
        ("Machine/beta-cp", "pre-terminate.delete.hook.machine.cluster.x-k8s.io/storage"),
        ("Machine/gamma-cp", "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup"),
    ] {
        case.source().annotate(&case.namespace, machine, hook, Some("")).await?;
    }
    let report = case.run("--dry-run -o json").await?.exits(0).json();
    let warnings = items(&report["findings"]).iter().filter(|finding| finding["check"] == "fence");
    let said: String = warnings.map(|finding| text(&finding["message"])).collect();
    assert_eq!(
        ["alpha-cp", "beta-cp", "gamma-cp"].map(|name| said.contains(name)),
        [true, true, false],
        "{said}"
    );
    Ok(())
}

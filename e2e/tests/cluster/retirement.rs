//! `retire`, after a restore beside a source that still runs.

use std::sync::Arc;

use anyhow::Result;
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, is_deleting, is_last_delete, object, with};
use crate::lab::Lab;
use crate::restores::NO_NODES;

crate::tests![
    it_removes_exactly_what_the_new_side_runs,
    a_kill_is_finished_by_any_command,
    it_deletes_nothing_once_the_new_side_has_lost_the_cluster,
    a_spare_host_leaves_with_the_last_cluster,
    it_pauses_though_it_may_not_remove
];

async fn restored(lab: Arc<Lab>, more: Vec<Value>, flags: &str) -> Result<Arc<Case>> {
    let case = Case::on(lab, [fleet::shared()?, fleet::cluster("alpha")?, more].concat()).await?;
    case.stop_audit("both sides are meant to run the Cluster").await?;
    backup(&case, &format!("{} --no-pause", case.path("backup"))).await?.exits(0);
    case.run_alone(&format!("restore {} {NO_NODES} {flags}", case.path("backup")), Side::Target)
        .await?
        .exits(0);
    case.remember().await?;
    Ok(case)
}

/// The source has lost alpha and nothing else, and the target is as it was.
async fn ensure_retired(case: &Case) -> Result<()> {
    let [old, new] = case.before();
    case.ensure_holds(&old.filtered(|id| !id.contains("alpha")), &new).await
}

async fn it_removes_exactly_what_the_new_side_runs() -> Result<()> {
    let others = ["beta", "gamma", "delta"].map(fleet::cluster).into_iter().collect::<Result<Vec<_>>>()?;
    let case = restored(Lab::common().await?, others.concat(), "--cluster alpha,delta").await?;
    // Git has made a bare gamma on the new side, and its operator has paused delta there.
    fleet::load(case.target(), &case.namespace, vec![object("Cluster/gamma", &[])]).await?;
    case.target().patch(&case.namespace, "Cluster/delta", json!({"spec": {"paused": true}})).await?;
    let spec = json!({"clusterName": "alpha", "providerID": "lab://made-since"});
    let newcomer = with(object("Machine/alpha-late", &["LabControlPlane/alpha"]), &["spec"], spec);
    fleet::load(case.source(), &case.namespace, vec![newcomer]).await?;
    case.remember().await?;

    let (writes, new) = (case.wire.writes(), case.kubeconfigs[1].display());
    case.run(&format!("retire --from {new}")).await?.exits(1).says("[same-cluster]");
    let dry_run = case.run("retire --dry-run").await?.exits(0).shows("alpha running running not started");
    dry_run
        .says("the target has no Cluster beta")
        .says("does not run delta yet")
        .says("check that --from is the old management cluster")
        .says("has another CA or other servers");
    assert_eq!(case.wire.writes(), writes);
    // The bare gamma is a second manager, and only its operator can tell which is to go.
    case.run("retire").await?.exits(3).shows("alpha absent running retired").says("lab://made-since");
    ensure_retired(&case).await?;
    case.run("retire --cluster alpha").await?.exits(0).says("Nothing to retire");
    Ok(())
}

async fn a_kill_is_finished_by_any_command() -> Result<()> {
    let killed = async |write: usize, command: &str| {
        let case = restored(Lab::common().await?, Vec::new(), "").await?;
        case.kill_at_write(write);
        let was_killed = case.run("retire --lock-term 1s").await?.was_killed();
        case.wire.set_hook(None);
        assert!(
            case.source()
                .get(&case.namespace, "Cluster/alpha")
                .await?
                .is_none_or(|it| it["spec"]["paused"] == true)
        );
        case.run(command).await?.exits(0);
        // An abort that comes before the first record has nothing to finish.
        case.run("retire").await?.exits(0);
        ensure_retired(&case).await.map(|()| was_killed)
    };
    let kills = (1..40).step_by(5).zip(["retire", "abort"].into_iter().cycle());
    let kills = try_join_all(kills.map(|(write, command)| killed(write, command))).await?;
    assert!(kills.iter().filter(|&&was_killed| was_killed).count() > 5);

    let case = restored(Lab::common().await?, Vec::new(), "").await?;
    case.kill_with("retire", is_deleting).await?;
    let finish = case.run("status").await?.exits(0).command("To finish");
    assert!(finish.contains(" retire "), "{finish}");
    // The old side may never answer again, and the new one's Clusters are whole all the while.
    let save = format!("backup {} --no-pause", case.path("meanwhile"));
    case.run_alone(&save, Side::Source).await?.exits(1).says("has an unfinished retire");
    case.execute(case.bare_command(&format!("{save} --from {}", case.kubeconfigs[1].display()))?)
        .await?
        .exits(0);
    case.paste(&finish).await?.exits(0);
    ensure_retired(&case).await
}

async fn it_deletes_nothing_once_the_new_side_has_lost_the_cluster() -> Result<()> {
    let case = restored(Lab::common().await?, Vec::new(), "").await?;
    let is_record = |call: &Call| {
        call.is(Side::Source, "POST", "/configmaps") && call.body.to_string().contains("committed")
    };
    case.once(is_record, async |case| case.force_delete(Side::Target, "Cluster/alpha").await);
    case.lab.controllers[1].leave(&case.namespace);
    case.run("retire").await?.exits(1).says("since the target has lost it meanwhile");
    assert!(!case.wire.calls().iter().any(is_last_delete));
    assert_eq!(case.objects(Side::Source).await?.ids(), case.before()[0].ids());
    assert!(case.is_paused(Side::Source, "Cluster/alpha").await?);
    Ok(())
}

async fn a_spare_host_leaves_with_the_last_cluster() -> Result<()> {
    let host = |name| with(object(name, &[]), &["status", "provisioning", "state"], "available");
    let case =
        restored(Lab::of_providers().await?, vec![host("BareMetalHost/alpha-spare")], "--no-wait").await?;
    case.target()
        .patch(&case.namespace, "BareMetalHost/alpha-spare", json!({"spec": {"online": true}}))
        .await?;
    fleet::load(case.source(), &case.namespace, vec![host("BareMetalHost/added-since")]).await?;
    case.remember().await?;
    case.run("retire").await?.exits(0).says("which the target has too: BareMetalHost");
    ensure_retired(&case).await?;

    // A namespace may have only hosts.
    for plane in [case.source(), case.target()] {
        fleet::load(plane, &case.namespace, vec![host("BareMetalHost/alpha-alone")]).await?;
    }
    case.remember().await?;
    case.run("retire").await?.exits(0);
    ensure_retired(&case).await
}

async fn it_pauses_though_it_may_not_remove() -> Result<()> {
    let case = restored(Lab::common().await?, fleet::cluster("beta")?, "--hold").await?;
    case.run_alone(&format!("restore {} {NO_NODES} --cluster alpha", case.path("backup")), Side::Target)
        .await?;
    case.run("retire").await?.exits(1).says("the target has an unfinished restore");
    assert!(
        case.is_paused(Side::Source, "Cluster/alpha").await?
            && !case.is_paused(Side::Source, "Cluster/beta").await?
    );
    assert_eq!(case.objects(Side::Source).await?.ids(), case.before()[0].ids());
    Ok(())
}

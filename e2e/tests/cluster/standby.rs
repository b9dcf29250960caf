//! `restore --hold --follow`, and the failover. Scheduled backups stand in for the follower.

use std::sync::Arc;

use anyhow::{Result, ensure};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::wire::{Side, Verdict};
use capi_move_e2e::{fleet, text, until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::restores::NO_NODES;
use crate::run::Run;

crate::tests![
    a_copy_that_cannot_be_updated_is_made_anew,
    a_cluster_that_was_asked_for_by_name_may_be_deleted,
    it_follows_changes_and_deletions_until_a_failover,
    a_failover_catches_up_with_a_standby_that_was_killed,
    a_host_follows_its_cluster_and_what_would_act_waits_for_the_failover,
    it_removes_nothing_of_a_copy_that_someone_has_unpaused
];

struct Standby {
    case: Arc<Case>,
}

impl Standby {
    async fn of(lab: Arc<Lab>, more: Vec<Value>) -> Result<Self> {
        let case =
            Case::on(lab, [fleet::shared()?, fleet::cluster_with_workers("alpha")?, more].concat()).await?;
        case.stop_audit("the tests change and delete objects on the source, which the standby follows later")
            .await?;
        let standby = Self { case };
        standby.save().await?;
        Ok(standby)
    }

    fn command(&self, flags: &str) -> String {
        format!(
            "restore --repo {} --to {} {flags}",
            self.case.path("repository"),
            self.case.kubeconfigs[1].display()
        )
    }

    fn start(&self) -> Result<Follower> {
        Follower::start(
            self.case.bare_command(&self.command("--hold --follow --lock-term 1s"))?,
            self.case.path("log"),
        )
    }

    async fn restore(&self, flags: &str) -> Result<Run> {
        self.case
            .execute(self.case.bare_command(&self.command(&format!("{NO_NODES} --no-wait {flags}")))?)
            .await
    }

    /// Returns the generation's ID.
    async fn save(&self) -> Result<String> {
        let saved =
            backup(&self.case, &format!("--no-pause --repo {} -o json", self.case.path("repository")))
                .await?;
        Ok(text(&saved.exits(0).json()["backup"]["generation"]).into())
    }

    /// Once a change to some Cluster has arrived, both sides have objects of the same names.
    async fn follow(&self, process: &Follower) -> Result<()> {
        let line = format!("in step with generation {}", self.save().await?);
        let arrived = until("it is in step", || async { process.log().contains(&line) }).await;
        ensure!(arrived.is_ok(), process.log());
        assert_eq!(
            self.case.objects(Side::Target).await?.ids(),
            self.case.objects(Side::Source).await?.ids()
        );
        assert!(self.case.is_paused(Side::Target, "Cluster/alpha").await?);
        Ok(())
    }

    /// Dependents come first in `ids`. No stand-in must take that for a deletion of servers.
    async fn remove(&self, ids: &[&str]) -> Result<()> {
        for id in ids {
            self.case.force_delete(Side::Source, id).await?;
        }
        Ok(())
    }

    async fn ensure_failed_over(&self) -> Result<()> {
        let source = self.case.objects(Side::Source).await?;
        self.case.ensure_holds(&source, &source).await
    }
}

fn worker(name: &str) -> Value {
    let spec = json!({"clusterName": "alpha", "providerID": format!("lab://{name}")});
    with(object(&format!("Machine/{name}"), &["MachineSet/alpha-workers"]), &["spec"], spec)
}

async fn it_follows_changes_and_deletions_until_a_failover() -> Result<()> {
    let standby = Standby::of(Lab::common().await?, fleet::cluster("beta")?).await?;
    let (case, process) = (&standby.case, standby.start()?);
    process.until_healthy().await?;
    let untouched = case.on_target("Machine/beta-cp").await?["metadata"]["uid"].take();

    // A roll, an edit, a field that goes, and a template that is made anew under its name.
    standby.remove(&["LabMachine/alpha-worker", "Machine/alpha-worker", "LabMachineTemplate/small"]).await?;
    let template = with(
        object("LabMachineTemplate/small", &["ClusterClass/small"]),
        &["spec", "template", "spec", "cores"],
        4,
    );
    fleet::load(case.source(), &case.namespace, vec![worker("alpha-next"), template]).await?;
    case.patch_source("Cluster/alpha", json!({"spec": {"topology": {"version": "v1.35.0"}}})).await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": null, "row": "b"}})).await?;
    case.patch_source("ConfigMap/network", json!({"data": {"more": "text"}})).await?;
    let asked = case.wire.calls().len();
    standby.follow(&process).await?;
    assert_eq!(case.on_target("Machine/beta-cp").await?["metadata"]["uid"], untouched);
    let sent = case.wire.calls().split_off(asked);
    assert!(!sent.iter().any(|call| call.write.is_some() && call.path.contains("/beta")));

    let beta = case.objects(Side::Source).await?.filtered(|id| id.contains("beta"));
    case.lab.controllers[0].leave(&case.namespace);
    let mut ids = beta.ids();
    ids.sort_by_key(|id| {
        ["Cluster/", "LabControlPlane/", "Machine/"].iter().rev().position(|kind| id.starts_with(kind))
    });
    standby.remove(&ids).await?;
    standby.follow(&process).await?;
    assert!(
        process.log().contains("/beta removed")
            && process.get("/metrics").await.contains("capi_move_standby_clusters 1")
    );

    // A refused failover leaves the standby as it is, and one that comes during a round waits for that.
    let sign = format!("{}/followers/other.json", case.path("repository"));
    std::fs::create_dir_all(format!("{}/followers", case.path("repository")))?;
    let beat = async {
        for beat in 0u64.. {
            std::fs::write(&sign, beat.to_string())?;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        anyhow::bail!("it has run out of beats")
    };
    let refused: Run = tokio::select! { refused = standby.restore("") => refused?, failed = beat => failed? };
    assert!(
        !refused.exits(1).says("whose follower is alive").command("To try again").contains("--generation")
    );
    std::fs::remove_file(&sign)?;
    case.hook(async |_, call| {
        if call.is(Side::Target, "PUT", "/labclusters/") {
            tokio::time::sleep(std::time::Duration::from_secs(4)).await;
        }
        Ok(Verdict::Pass)
    });
    case.patch_source("LabCluster/alpha", json!({"spec": {"row": "c"}})).await?;
    let asked = case.wire.calls().len();
    standby.save().await?;
    let is_busy = || async {
        case.wire.calls()[asked..].iter().any(|call| call.is(Side::Target, "PUT", "/labclusters/"))
    };
    until("the standby is at work", is_busy).await?;
    standby.restore("").await?.exits(0);
    process.until_unhealthy("which is no paused copy").await?;
    standby.ensure_failed_over().await?;
    process.stop().await
}

async fn a_failover_catches_up_with_a_standby_that_was_killed() -> Result<()> {
    let standby = Standby::of(Lab::common().await?, Vec::new()).await?;
    let (case, process) = (&standby.case, standby.start()?);
    process.until_healthy().await?;
    let status = case.run_alone("status", Side::Target).await?.exits(0).says("has a standby's paused copies");
    assert!(!status.command("To fail over").contains("--follow"));
    // It dies with the copy of a Machine made, which the next generation no longer has.
    let pid = rustix::process::Pid::from_raw(process.pid() as i32).unwrap();
    case.hook(move |_, call| async move {
        if call.is(Side::Target, "POST", "/machines") {
            rustix::process::kill_process(pid, Signal::KILL)?;
        }
        Ok(Verdict::Pass)
    });
    fleet::load(case.source(), &case.namespace, vec![worker("alpha-brief")]).await?;
    standby.save().await?;
    until("the copy is made", || async { case.on_target("Machine/alpha-brief").await.is_ok() }).await?;
    case.wire.set_hook(None);
    standby.remove(&["Machine/alpha-brief"]).await?;
    fleet::load(case.source(), &case.namespace, fleet::cluster("beta")?).await?;
    standby.save().await?;
    case.target().delete(&case.namespace, "Secret/alpha-ca").await?;

    // From the failover's first write on, a standby changes nothing, and what its operator edits is kept.
    standby.restore("--hold").await?.exits(0);
    for side in [Side::Source, Side::Target] {
        case.plane(side)
            .patch(&case.namespace, "LabCluster/alpha", json!({"spec": {"rack": "mine"}}))
            .await?;
    }
    let process = standby.start()?;
    process.until_unhealthy("a failover has begun").await?;
    standby.restore("").await?.exits(0);
    standby.ensure_failed_over().await
}

async fn a_host_follows_its_cluster_and_what_would_act_waits_for_the_failover() -> Result<()> {
    let host = with(object("BareMetalHost/one", &[]), &["status", "provisioning", "state"], "available");
    let more = vec![host, object("Metal3Machine/alpha-cp", &["Machine/alpha-cp"])];
    let standby = Standby::of(Lab::of_providers().await?, more).await?;
    let (case, process) = (&standby.case, standby.start()?);
    process.until_healthy().await?;
    let consumer = json!({"apiGroup": INFRASTRUCTURE, "kind": "Metal3Machine", "name": "alpha-cp"});
    for (consumer, state) in
        [(consumer.clone(), "provisioned"), (Value::Null, "available"), (consumer, "provisioned")]
    {
        case.patch_source("BareMetalHost/one", json!({"spec": {"consumerRef": consumer}})).await?;
        case.patch_source("BareMetalHost/one/status", json!({"status": {"provisioning": {"state": state}}}))
            .await?;
        standby.follow(&process).await?;
        let annotations = case.on_target("BareMetalHost/one").await?["metadata"]["annotations"].take();
        assert!(text(&annotations["baremetalhost.metal3.io/status"]).contains(state), "{annotations}");
        assert_eq!(annotations["baremetalhost.metal3.io/paused"], "capi-move");
    }

    fleet::load(case.source(), &case.namespace, vec![object("IPPool/alpha", &["Cluster/alpha"])]).await?;
    standby.save().await?;
    until("it says what it leaves out", || async { process.log().contains("leaves out 1 IPPool") }).await?;
    assert!(case.target().get(&case.namespace, "IPPool/alpha").await?.is_none());
    process.stop().await?;
    standby.restore("").await?.exits(0);
    assert_eq!(case.objects(Side::Target).await?.ids(), case.objects(Side::Source).await?.ids());
    Ok(())
}

async fn it_removes_nothing_of_a_copy_that_someone_has_unpaused() -> Result<()> {
    let standby = Standby::of(Lab::common().await?, Vec::new()).await?;
    let (case, process) = (&standby.case, standby.start()?);
    process.until_healthy().await?;
    let pause = async |is: bool| {
        case.target().patch(&case.namespace, "Cluster/alpha", json!({"spec": {"paused": is}})).await
    };
    pause(false).await?;
    standby.remove(&["LabMachine/alpha-worker", "Machine/alpha-worker"]).await?;
    standby.save().await?;
    process.until_unhealthy("which is no paused copy").await?;

    // Its controllers have made a Machine, of whose server no backup knows.
    fleet::load(case.target(), &case.namespace, vec![worker("alpha-own")]).await?;
    pause(true).await?;
    process.until_unhealthy("alpha-own").await?;
    case.on_target("Machine/alpha-own").await?;
    case.on_target("Machine/alpha-worker").await?;
    process.stop().await
}

async fn a_copy_that_cannot_be_updated_is_made_anew() -> Result<()> {
    let standby = Standby::of(Lab::common().await?, Vec::new()).await?;
    let (case, process) = (&standby.case, standby.start()?);
    process.until_healthy().await?;
    process.stop().await?;
    case.patch_source("Cluster/alpha", json!({"spec": {"topology": {"version": "v1.35.0"}}})).await?;
    standby.save().await?;
    case.hook(async |_, call| {
        let refusal = json!({"kind": "Status", "code": 422, "reason": "Invalid", "message": "version cannot be changed"});
        Ok(if call.is(Side::Target, "PUT", "/clusters/") { Verdict::reply(422, refusal.to_string()) } else { Verdict::Pass })
    });
    standby.restore("").await?.exits(0);
    assert!(case.wire.calls().iter().any(|call| call.is(Side::Target, "DELETE", "/clusters/alpha")));
    standby.ensure_failed_over().await
}

async fn a_cluster_that_was_asked_for_by_name_may_be_deleted() -> Result<()> {
    let standby = Standby::of(Lab::common().await?, vec![object("Cluster/beta", &[])]).await?;
    let (case, command) = (&standby.case, standby.command("--hold --follow --cluster alpha,beta"));
    let process = Follower::start(case.bare_command(&command)?, case.path("log"))?;
    process.until_healthy().await?;
    standby.remove(&["Cluster/beta"]).await?;
    standby.follow(&process).await?;
    process.stop().await
}

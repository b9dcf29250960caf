//! `backup --follow`, as the shipped Deployment runs it. It watches every namespace, so it needs a lab to itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use capi_move_e2e::fleet::{self, crd};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::until;
use capi_move_e2e::wire::{Call, Side, Verdict};
use serde_json::json;

use crate::case::{Case, is_deleting, object, with};
use crate::lab::{INFRASTRUCTURE, Lab};
use crate::repositories::{KEY, generations, offline};
use crate::restores::NO_NODES;
use crate::roles::Pod;
use crate::run::Run;

crate::tests![it_stores_each_change_and_outlives_outages_moves_and_a_wipe];

struct Followed {
    case: Arc<Case>,
    follower: Follower,
    repository: String,
}

impl Followed {
    /// Returns how many generations it has added, once it has caught up.
    async fn added(&self) -> Result<u64> {
        self.follower.until_current().await?;
        Ok(self.follower.metric("generations_total").await)
    }

    async fn read(&self, arguments: &str) -> Result<Run> {
        offline(&self.case, &format!("{arguments} --repo {} --identity {KEY}", self.repository)).await
    }

    /// The latest generation is what a backup would hold now.
    async fn ensure_current(&self) -> Result<()> {
        self.follower.until_current().await?;
        let diff = self.read(&format!("backups diff --from {}", self.case.kubeconfigs[0].display())).await?;
        diff.exits(0).says("0 added, 0 removed, 0 changed");
        Ok(())
    }

    async fn change(&self, rack: &str) -> Result<()> {
        self.case.patch_source("LabCluster/alpha", json!({"spec": {"rack": rack}})).await.map(drop)
    }
}

async fn it_stores_each_change_and_outlives_outages_moves_and_a_wipe() -> Result<()> {
    let objects = [fleet::shared()?, fleet::cluster_with_workers("alpha")?, fleet::cluster("beta")?].concat();
    let case = Case::on(Lab::private(Vec::new()).await?, objects).await?;
    let repository = case.path("repository");
    let mut pod = Pod::of(&case, Side::Source, "follower", &repository).await?;
    pod.arguments.retain(|flag| !flag.starts_with("--keep"));
    pod.arguments.push("--keep-last=3".into());
    pod.run(&case).await?.exits(1).says("forbidden");
    pod.apply(&case).await?;
    let follower = pod.start(&case)?;
    let followed = Followed { case, follower, repository };
    followed.ensure_current().await?;
    assert!(followed.follower.get("/healthz").await.contains(" 200 "));

    only_changes_are_sent(&followed).await?;
    only_whole_clusters_are_stored(&followed).await?;
    outages_are_outlived(&followed).await?;
    a_silent_source_is_noticed(&followed).await?;
    assert_eq!(followed.case.wire.writes(), 0);

    // A new process sends nothing again, and a signal loses nothing.
    let Followed { case, follower, repository } = followed;
    follower.stop().await?;
    let follower = pod.start(&case)?;
    let followed = Followed { case, follower, repository };
    assert_eq!((followed.added().await?, followed.follower.metric("sent_bytes_total").await), (0, 0));
    a_move_pushes_out_nothing(&followed).await?;
    followed.follower.stop().await
}

async fn only_changes_are_sent(followed: &Followed) -> Result<()> {
    let Followed { case, follower, .. } = followed;
    let (before, sent) = (followed.added().await?, follower.metric("sent_bytes_total").await);
    for phase in ["Pending", "Running"] {
        case.patch_source("Machine/alpha-cp/status", json!({"status": {"phase": phase}})).await?;
    }
    fleet::load(case.source(), &case.namespace, vec![object("Secret/unrelated", &[])]).await?;
    assert_eq!((followed.added().await?, follower.metric("sent_bytes_total").await), (before, sent));

    let asked = case.wire.calls().len();
    followed.change("b").await?;
    assert_eq!(followed.added().await?, before + 1);
    let log = follower.log();
    let line = log.lines().rfind(|line| line.contains("stored")).unwrap_or_default();
    assert!(line.ends_with(&format!(": changed {}/alpha", case.namespace)), "{log}");
    humantime::parse_rfc3339(line.split(' ').next().unwrap_or_default())?;
    let read: Vec<_> = case
        .wire
        .calls()
        .split_off(asked)
        .into_iter()
        .filter(|call| call.path.contains("/secrets/"))
        .collect();
    assert!(!read.is_empty() && read.iter().all(|call| call.path.contains("/alpha-")), "{read:?}");

    case.source().install(crd(INFRASTRUCTURE, "Widget")?).await?;
    fleet::load(case.source(), &case.namespace, vec![object("Widget/new", &["Cluster/beta"])]).await?;
    case.patch_source("ConfigMap/network", json!({"data": {"more": "text"}})).await?;
    let has_widget = || async { followed.read("graph").await.unwrap().mentions("Widget") };
    until("the new kind is stored", has_widget).await?;
    followed.ensure_current().await
}

async fn only_whole_clusters_are_stored(followed: &Followed) -> Result<()> {
    let Followed { case, follower, .. } = followed;
    let keys = case.on_source("Secret/alpha-ca").await?["data"].take();
    case.source().delete(&case.namespace, "Secret/alpha-ca").await?;
    followed.change("without a CA").await?;
    case.patch_source("LabCluster/beta", json!({"spec": {"rack": "b"}})).await?;
    follower.until_metric("gaps", |gaps| gaps == 1).await?;
    follower.until_current().await?;
    followed.read("graph").await?.exits(0).says("alpha-ca").says("has lost a certificate authority");
    let diff = followed.read(&format!("backups diff --from {}", case.kubeconfigs[0].display())).await?;
    assert!(!diff.says("0 added, 1 removed, 1 changed").stdout.contains("beta"));

    fleet::load(case.source(), &case.namespace, vec![with(object("Secret/alpha-ca", &[]), &["data"], keys)])
        .await?;
    follower.until_metric("gaps", |gaps| gaps == 0).await
}

async fn outages_are_outlived(followed: &Followed) -> Result<()> {
    let Followed { case, follower, repository } = followed;
    let (data, away) = (format!("{repository}/data"), format!("{repository}/away"));
    std::fs::rename(&data, &away)?;
    std::fs::write(&data, "")?;
    followed.change("while the store is down").await?;
    follower.until_metric("failures_total", |failures| failures > 0).await?;
    std::fs::remove_file(&data)?;
    std::fs::rename(&away, &data)?;
    followed.ensure_current().await?;

    // The first watch of each listing's version is told that it has expired, after a change that it never shows.
    let expired = Arc::new(AtomicUsize::new(0));
    let count = expired.clone();
    case.hook(move |case, call: Call| {
        let expires = call.path.ends_with("/labclusters")
            && call.query.contains("watch=true")
            && count.fetch_add(1, Ordering::Relaxed) == 0;
        async move {
            if !expires {
                return Ok(Verdict::Pass);
            }
            case.patch_source("LabCluster/beta", json!({"spec": {"rack": "unseen"}})).await?;
            Ok(Verdict::reply(200, format!("{}\n", json!({"type": "ERROR", "object": {"code": 410}}))))
        }
    });
    case.source().kill_api_server();
    case.source().start_api_server().await?;
    followed.change("after the restart").await?;
    until("it watches again", || async { expired.load(Ordering::Relaxed) > 1 }).await?;
    case.wire.set_hook(None);
    followed.ensure_current().await
}

async fn a_silent_source_is_noticed(followed: &Followed) -> Result<()> {
    let (answer, answering) = tokio::sync::watch::channel(false);
    followed.case.hook(move |_, _| {
        let mut answering = answering.clone();
        async move { Ok(answering.wait_for(|&is| is).await.map(|_| Verdict::Pass)?) }
    });
    followed.follower.until_unhealthy("behind: it is waiting for the source at").await?;
    answer.send(true)?;
    followed.case.wire.set_hook(None);
    followed.follower.until_healthy().await
}

async fn a_move_pushes_out_nothing(followed: &Followed) -> Result<()> {
    let Followed { case, follower, repository } = followed;
    case.target().install(crd(INFRASTRUCTURE, "Widget")?).await?;
    let ids = async || {
        anyhow::Ok(Vec::from_iter(generations(case, repository).await?.iter().map(|row| row["id"].clone())))
    };
    let before = ids().await?;
    assert_eq!(before.len(), 3);
    case.hook(async |case, call| {
        if is_deleting(&call) {
            case.signal(rustix::process::Signal::KILL).ok();
        }
        Ok(Verdict::Pass)
    });
    case.stop_audit("the follower's watches keep the wire busy, and moves are tested elsewhere").await?;
    assert!(case.run("--lock-term 1s").await?.was_killed());
    case.wire.set_hook(None);
    follower.until_metric("gaps", |gaps| gaps == 1).await?;
    assert!(follower.log().contains("unfinished move"), "{}", follower.log());
    case.run("").await?.exits(0);
    until("it sees that the source is empty", || async { follower.log().contains("has no Cluster") }).await?;

    // The Clusters run on the target now, so a restore must not let them run here too.
    assert!(ids().await?.starts_with(&before));
    let restore = format!(
        "restore --repo {repository} --identity {KEY} --to {} {NO_NODES}",
        case.kubeconfigs[0].display()
    );
    offline(case, &restore).await?.exits(3).says("[two-managers]").says("beta was being moved");
    assert!(case.is_paused(Side::Source, "Cluster/alpha").await?);
    // The restore's journal keeps the follower out, so its newest generation no longer shows that they have left.
    follower.until_metric("gaps", |gaps| gaps == 1).await?;
    let of_alpha = format!("{restore} --skip-check two-managers:Cluster/alpha");
    offline(case, &of_alpha).await?.exits(3).says("alpha had left the source");
    assert!(case.is_paused(Side::Source, "Cluster/alpha").await?);
    offline(case, &format!("{of_alpha} --skip-check departed:Cluster/alpha")).await?.exits(3);
    offline(case, &format!("{restore} --hold"))
        .await?
        .exits(0)
        .says("Unpaused by an earlier run, and left running");
    Ok(())
}

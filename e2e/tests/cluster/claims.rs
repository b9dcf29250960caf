//! One manager after a restore. A follower watches every namespace, so this needs a lab to itself.

use anyhow::Result;
use capi_move_e2e::wire::Side;
use capi_move_e2e::{fleet, until};
use serde_json::json;

use crate::backups::backup;
use crate::case::Case;
use crate::drills::local_drill;
use crate::lab::Lab;
use crate::repositories::{KEY, generations, offline, recipient};
use crate::restores::NO_NODES;
use crate::roles::Pod;

crate::tests![a_restore_waits_for_the_old_follower_which_pauses_what_it_has_lost];

async fn a_restore_waits_for_the_old_follower_which_pauses_what_it_has_lost() -> Result<()> {
    let clusters = ["alpha", "beta", "gamma"].map(fleet::cluster).into_iter().collect::<Result<Vec<_>>>()?;
    let case =
        &Case::on(Lab::private(Vec::new()).await?, [fleet::shared()?, clusters.concat()].concat()).await?;
    case.stop_audit("the follower's watches keep the wire busy, and both sides are meant to run a Cluster")
        .await?;
    let repository = &case.path("repository");
    let pod = Pod::of(case, Side::Source, "follower", repository).await?;
    pod.apply(case).await?;
    let reading = format!("--repo {repository} --identity {KEY}");
    let restore = async |flags: &str| {
        case.run_alone(&format!("restore {reading} {NO_NODES} {flags}"), Side::Target).await
    };
    let is_paused = async |side, name: &str| case.is_paused(side, &format!("Cluster/{name}")).await.unwrap();

    // A live follower refuses the restore before any write, and vouches for a backup that is older than --max-age.
    let follower = pod.start(case)?;
    follower.until_healthy().await?;
    restore("")
        .await?
        .exits(1)
        .says("alpha still runs on its old management cluster, whose follower is alive");
    assert_eq!(case.objects(Side::Target).await?.ids(), [""; 0]);
    let drill =
        async |age: &str| case.execute(local_drill(case, &format!("{reading} --max-age {age}"))?).await;
    let first = humantime::parse_rfc3339(generations(case, repository).await?[0]["time"].as_str().unwrap())?;
    until("the generation is old", || async { first.elapsed().is_ok_and(|age| age.as_secs() > 15) }).await?;
    drill("15s").await?.exits(0);

    // The skip is a planned failover, and a drill has claimed nothing.
    assert!(!is_paused(Side::Source, "gamma").await);
    restore("--cluster gamma --skip-check two-managers").await?.exits(0);
    until("the follower pauses gamma", || is_paused(Side::Source, "gamma")).await?;
    follower
        .until_unhealthy("gamma has been restored to another management cluster. It is paused here")
        .await?;
    assert!(!is_paused(Side::Source, "alpha").await);

    // A follower whose management cluster is down leaves no sign, though its process lives.
    case.source().kill_api_server();
    let (claims, aside) = (format!("{repository}/claims"), case.path("claims"));
    restore("--cluster alpha --hold").await?.exits(0);
    drop(follower);
    std::fs::rename(&claims, &aside)?;
    std::fs::write(&claims, "")?;
    restore("--cluster alpha").await?.says("cannot be claimed").says("--skip-check claim:Cluster/");
    assert!(is_paused(Side::Target, "alpha").await);
    std::fs::remove_file(&claims)?;
    std::fs::rename(&aside, &claims)?;
    restore("--cluster alpha").await?.exits(0).says("watching for up to 15 s");
    drill("15s").await?.exits(4).says("more than 15s ago");

    // It comes back. A schedule only reports that, and stores beta alone.
    case.source().start_api_server().await?;
    let scheduled = format!("--no-pause --repo {repository} --recipient {} -o json", recipient()?);
    let report = backup(case, &scheduled).await?.exits(1).says("It still runs here too").json();
    assert_eq!((&report["backup"]["clusters"], is_paused(Side::Source, "alpha").await), (&json!(1), false));
    let follower = pod.start(case)?;
    follower
        .until_unhealthy("alpha has been restored to another management cluster. It is paused here")
        .await?;
    assert_eq!(
        (follower.metric("claimed_clusters").await, is_paused(Side::Source, "beta").await),
        (2, false)
    );
    case.patch_source("Cluster/alpha", json!({"spec": {"paused": false}})).await?;
    until("it pauses alpha again", || is_paused(Side::Source, "alpha")).await?;
    follower.until_metric("clusters", |stored| stored == 1).await?;

    // A move back is no second manager.
    let [old, new] = case.kubeconfigs.each_ref().map(|path| path.display());
    let retire = format!("retire -A --from {old} --to {new}");
    let dry_run = offline(case, &format!("{retire} --dry-run")).await?.exits(1);
    assert_eq!(dry_run.says("beta is not removed").stderr.matches("is not removed").count(), 1);
    offline(case, &retire).await?.exits(1).says("Removed 2 Clusters").says("beta is not removed");
    follower.until_healthy().await?;
    let of_new_side = async || {
        offline(
            case,
            &format!("backup -A --no-pause --from {new} --repo {repository} --recipient {}", recipient()?),
        )
        .await
    };
    of_new_side().await?.exits(0);
    let back = format!("--from {new} --to {old} -n {} --skip-check provisioning,in-flight", case.namespace);
    offline(case, &back).await?.exits(0);
    follower.until_metric("clusters", |stored| stored == 3).await?;
    follower.until_healthy().await?;
    assert!(!is_paused(Side::Source, "alpha").await && !is_paused(Side::Source, "gamma").await);
    // The new side's backups are in the same repository, and count no more once it is empty.
    offline(case, &format!("backups show {reading}")).await?.exits(1).says("several scopes");
    of_new_side().await?.exits(1);
    offline(case, &format!("backups show {reading}")).await?.exits(0).says("/beta");
    follower.stop().await
}

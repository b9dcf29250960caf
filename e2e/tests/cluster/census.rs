//! Who runs each Cluster? The table, the exit code and `status` go by a fresh reading of both sides.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, until};
use futures::future::try_join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use crate::case::{Case, Moment, object};
use crate::lab::Lab;
use crate::restores::NO_NODES;
use crate::take_over::{is_held, is_unpause, with_workers};

crate::tests![
    a_cluster_that_git_makes_again_is_paused_and_is_one_error,
    a_newcomer_is_paused_while_the_run_goes_on,
    status_and_a_move_find_a_restored_cluster_that_the_source_runs_too,
    a_refused_move_waits_for_a_slow_census_and_not_for_one_that_stalls,
    a_namesake_with_its_own_servers_and_ca_is_another_cluster,
    a_cluster_that_its_user_deletes_after_the_commit_arrives_paused,
    a_scope_that_neither_side_has_is_an_error,
    an_interrupted_take_over_says_that_the_health_checks_stay_paused,
];

const CLUSTER: &str = "Cluster/alpha";

async fn apply_again(case: &Case) -> Result<()> {
    case.stop_audit("the test itself gives the Cluster a second manager").await?;
    case.source().create(&case.namespace, object(CLUSTER, &[])).await.map(drop)
}

/// Just after its delete the copy is still paused, and stays so. A moment later it runs.
async fn a_cluster_that_git_makes_again_is_paused_and_is_one_error() -> Result<()> {
    let trial = async |(flags, is_at_once): (&str, bool)| {
        let case = Case::new().await?;
        *case.wire.audit().await = None;
        let wire_of = Arc::downgrade(&case);
        let is_due = move |call: &Call| {
            let has_deleted = |case: Arc<Case>| case.first(Side::Source, "DELETE", "/clusters/").is_ok();
            let is_next_look =
                call.is(Side::Source, "GET", "/clusters/alpha") && wire_of.upgrade().is_some_and(has_deleted);
            if is_at_once { is_next_look } else { is_unpause(call) }
        };
        case.once(is_due, async |case| {
            case.source().create(&case.namespace, object(CLUSTER, &[])).await.map(drop)
        });
        let run = case.run(&format!("{flags} -o json")).await?.exits(3);
        assert_eq!(run.errors(), ["two-managers"], "{}", run.stderr);
        assert!(!run.mentions("take it too"));
        let (report, on_target) = (run.json(), if is_at_once { "paused" } else { "running" });
        assert_eq!(
            [&report["clusters"][0]["onSource"], &report["clusters"][0]["onTarget"]],
            ["paused", on_target]
        );
        assert!(case.is_paused(Side::Source, CLUSTER).await?);
        assert_eq!(case.is_paused(Side::Target, CLUSTER).await?, is_at_once);

        // No later run may take that pause for one of ours.
        case.run("abort").await?;
        assert!(case.is_paused(Side::Source, CLUSTER).await?);
        case.force_delete(Side::Source, CLUSTER).await.ok();
        until("the newcomer has gone", || async { case.on_source(CLUSTER).await.is_err() }).await?;
        case.run("").await?.exits(0);
        assert!(!case.is_paused(Side::Target, CLUSTER).await?);
        anyhow::Ok(())
    };
    try_join_all([("", true), ("", false), ("--cluster alpha", false)].map(trial)).await.map(drop)
}

async fn a_newcomer_is_paused_while_the_run_goes_on() -> Result<()> {
    let case = with_workers(Lab::common().await?).await?;
    let meddle = async {
        until("it has moved", || async { case.wire.calls().iter().any(is_unpause) }).await?;
        apply_again(&case).await?;
        until("the newcomer is paused", || async { case.is_paused(Side::Source, CLUSTER).await.unwrap() })
            .await?;
        case.signal(Signal::INT)
    };
    let (run, ()) = tokio::try_join!(case.run("--wait"), meddle)?;
    run.exits(3).says("it is now paused there").shows("alpha paused running");
    Ok(())
}

async fn status_and_a_move_find_a_restored_cluster_that_the_source_runs_too() -> Result<()> {
    let trial = async |is_renamed: bool| {
        let (case, elsewhere) = (Case::new().await?, Case::on(Lab::common().await?, Vec::new()).await?);
        case.run_alone(&format!("backup {}", case.path("saved")), Side::Source).await?.exits(0);
        case.stop_audit("the restore is not told of the source, which runs on").await?;
        let flags =
            if is_renamed { format!("--to-namespace {}", elsewhere.namespace) } else { String::new() };
        case.run_alone(&format!("restore {} {NO_NODES} {flags}", case.path("saved")), Side::Target)
            .await?
            .exits(0);

        case.run("status").await?.exits(0).says("[two-managers]");
        let status = case.run("status --exit-code -o json").await?.exits(3);
        assert_eq!(status.errors(), ["two-managers"]);
        assert_eq!(status.json()["twoManagers"][0]["name"], "alpha");
        case.run("abort").await?.exits(3).says("[two-managers]");
        if !is_renamed {
            case.run("")
                .await?
                .exits(3)
                .says("runs on the source, and on the target too")
                .shows("alpha running running");
        }
        case.patch_source(CLUSTER, json!({"spec": {"paused": true}})).await?;
        case.run("status --exit-code").await?.exits(0);
        anyhow::Ok(())
    };
    try_join_all([false, true].map(trial)).await.map(drop)
}

async fn a_refused_move_waits_for_a_slow_census_and_not_for_one_that_stalls() -> Result<()> {
    let run_with_delay = async |seconds: u64| {
        let case = Case::new().await?;
        case.stop_audit("the test itself gives the Cluster a second manager").await?;
        fleet::load(case.target(), &case.namespace, [fleet::shared()?, fleet::cluster("alpha")?].concat())
            .await?;
        // The census sends these two in turn, and nothing else does.
        case.hook(move |_, call| async move {
            let lists_all_machines =
                call.is(Side::Source, "GET", "/machines") && !call.path.contains("/namespaces/");
            if lists_all_machines || call.is(Side::Source, "GET", "/secrets/alpha-ca") {
                sleep(Duration::from_secs(seconds)).await;
            }
            Ok(Verdict::Pass)
        });
        case.run("").await
    };
    let (slow, stalled) = tokio::try_join!(run_with_delay(6), run_with_delay(25))?;
    slow.exits(3).says("[two-managers]");
    stalled.exits(1).says("cannot tell whether both sides run the same Cluster");
    Ok(())
}

async fn a_namesake_with_its_own_servers_and_ca_is_another_cluster() -> Result<()> {
    let case = Case::new().await?;
    fleet::load(case.target(), &case.namespace, [fleet::shared()?, fleet::cluster("alpha")?].concat())
        .await?;
    case.stop_audit("the two only have the same name").await?;
    let patch = async |id, patch| case.target().patch(&case.namespace, id, patch).await;
    patch("Machine/alpha-cp", json!({"spec": {"providerID": "lab://another"}})).await?;
    patch(CLUSTER, json!({"spec": {"controlPlaneEndpoint": {"host": "another.test"}}})).await?;
    case.run("status --exit-code").await?.exits(3);
    patch("Secret/alpha-ca", json!({"stringData": {"tls.key": "another", "tls.crt": "another"}})).await?;
    case.run("status --exit-code").await?.exits(0);
    Ok(())
}

/// Before our marks its finalizer keeps it, and after them it goes at once.
async fn a_cluster_that_its_user_deletes_after_the_commit_arrives_paused() -> Result<()> {
    let trial = async |(moment, is_killed): (Moment, bool)| {
        let case = Case::new().await?;
        *case.wire.audit().await = None;
        if is_killed {
            case.kill_at(moment).await?;
            case.source().delete(&case.namespace, CLUSTER).await?;
            // The run that has seen it is killed too, once nothing on the source shows it any more.
            case.kill_at(|call| call.is(Side::Target, "PATCH", "/clusters/")).await?;
        } else {
            case.once(moment, async |case| case.source().delete(&case.namespace, CLUSTER).await.map(drop));
        }
        case.run("").await?.exits(4).says("was deleted on the source by someone else");
        let ([left, arrived], [all, _]) = (case.states().await?, case.before());
        assert_eq!((left.ids(), arrived.ids()), (Vec::new(), all.ids()));
        let copy = case.on_target(CLUSTER).await?;
        assert!(copy["spec"]["paused"] == true && !copy.to_string().contains("capi-move"), "{copy}");
        anyhow::Ok(())
    };
    let trials: [(Moment, bool); 3] =
        [(Call::is_commit, false), (Call::is_mirror, false), (Call::is_commit, true)];
    try_join_all(trials.map(trial)).await.map(drop)
}

async fn a_scope_that_neither_side_has_is_an_error() -> Result<()> {
    let (case, library) = (Case::new().await?, Case::on(Lab::common().await?, fleet::shared()?).await?);
    case.patch_source(CLUSTER, json!({"metadata": {"labels": {"wave": "one"}}})).await?;
    for flags in ["-l wave=oen", "-n no-such-namespace", "-l wave=oen --dry-run"] {
        case.run(flags).await?.exits(1).says("[scope]").says("neither side has");
    }
    // A rerun of a move that has ended is no mistake.
    for (case, flags) in [(&case, "-l wave=one"), (&library, "")] {
        case.run(flags).await?.exits(0);
        case.run(flags).await?.exits(0).says("Nothing to move");
    }
    Ok(())
}

async fn an_interrupted_take_over_says_that_the_health_checks_stay_paused() -> Result<()> {
    const WORDS: &str = "The MachineHealthChecks of alpha stay paused";
    let case = with_workers(Lab::common().await?).await?;
    case.once(is_unpause, async |case| case.signal(Signal::INT));
    case.run("--wait").await?.exits(3).says(WORDS);
    assert!(is_held(&case).await?);
    case.run("status").await?.exits(0).says(WORDS);
    assert!(!case.run("--no-wait").await?.exits(0).mentions(WORDS) && !is_held(&case).await?);
    Ok(())
}

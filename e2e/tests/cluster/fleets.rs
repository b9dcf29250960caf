//! Many Clusters in one namespace: the watches that they are read by, the canary, and the limit on failures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, items, text};
use http::Method;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, is_copying, is_deleting, object, with};
use crate::lab::Lab;
use crate::restores::{NO_NODES, refusal};
use crate::run::Run;
use crate::take_over::{is_unpause, rebuild_status};

crate::tests![
    a_watch_that_stalls_hides_nothing_from_a_delete,
    a_fleet_moves_without_the_right_to_watch,
    the_abort_of_a_held_fleet_spares_a_cluster_that_has_run_meanwhile,
    no_cluster_starts_once_enough_have_failed,
    a_backup_a_drill_and_a_restore_stop_after_a_failure_too,
    a_restore_with_a_limit_on_failures_does_not_begin_all_at_once,
    no_cluster_follows_a_canary_that_is_not_taken_over,
    no_cluster_follows_a_canary_that_rolls,
    a_rollout_that_stops_a_fleet_is_not_taken_for_a_failed_move,
    a_fleet_with_no_canary_says_so,
    a_watched_fleet_outlives_a_kill_at_each_stage,
    a_record_too_long_for_plain_text_outlives_a_kill,
    an_object_that_cannot_be_parsed_is_not_left_out_of_a_listing,
];

/// With `alpha`, the fewest that are watched.
const OTHERS: [&str; 4] = ["beta", "delta", "gamma", "omega"];

async fn fleet_of(others: &[&str]) -> Result<Arc<Case>> {
    Case::with(others.iter().map(|name| fleet::cluster(name)).collect::<Result<Vec<_>>>()?.concat()).await
}

fn is_watch(call: &Call) -> bool {
    call.query.contains("watch=true")
}

/// Each Cluster of the report, as `name:step:location`.
fn rows(run: &Run) -> String {
    let row = |row: &Value| ["name", "step", "location"].map(|field| text(&row[field])).join(":");
    Vec::from_iter(items(&run.json()["clusters"]).iter().map(row)).join(" ")
}

fn paused(case: &Case) -> Vec<String> {
    let pauses = case
        .wire
        .calls()
        .into_iter()
        .filter(|call| call.is_pause() && !call.body.to_string().contains("delete-for"));
    pauses.filter_map(|call| Some(call.path.rsplit_once('/')?.1.into())).collect()
}

async fn a_watch_that_stalls_hides_nothing_from_a_delete() -> Result<()> {
    // Each alone, since one that is noticed makes the next look exact.
    for change in ["Widget/late", "Secret/omega-kubeconfig"] {
        let (case, has_stalled) = (fleet_of(&OTHERS).await?, Arc::new(AtomicBool::new(false)));
        case.hook(move |case, call| {
            let has_stalled = has_stalled.clone();
            async move {
                if is_watch(&call) {
                    let path = format!("{}?{}", call.path, call.query.replace("Seconds=60", "Seconds=1"));
                    let (code, events) =
                        case.plane(call.side).raw(Method::GET, &path, "", &Value::Null).await?;
                    let events = if has_stalled.load(Ordering::SeqCst) { &[][..] } else { &events };
                    return Ok(Verdict::reply(code, String::from_utf8_lossy(events)));
                }
                let is_last_commit = call.is_commit() && call.body.to_string().contains("omega");
                if is_last_commit && !has_stalled.swap(true, Ordering::SeqCst) {
                    if change == "Widget/late" {
                        let late = vec![object(change, &["Machine/omega-cp"])];
                        fleet::load(case.source(), &case.namespace, late).await?;
                    } else {
                        case.target().delete(&case.namespace, change).await?;
                    }
                }
                Ok(Verdict::Pass)
            }
        });
        case.run("").await?.exits(0).says("Moved 5 Clusters");
        assert!(case.wire.calls().iter().any(is_watch));
        case.on_target(change).await?;
        assert!(case.on_source(change).await.is_err());
    }
    Ok(())
}

async fn the_abort_of_a_held_fleet_spares_a_cluster_that_has_run_meanwhile() -> Result<()> {
    let (case, has_run) = (fleet_of(&OTHERS).await?, Arc::new(AtomicBool::new(false)));
    let saved = case.path("backup");
    backup(&case, &format!("{saved} --no-pause")).await?.exits(0);
    case.stop_audit("a copy is unpaused by hand beside its original").await?;
    case.run_alone(&format!("restore {saved} --hold {NO_NODES}"), Side::Target).await?.exits(0);
    case.hook(move |case, call| {
        let has_run = has_run.clone();
        async move {
            if call.is(Side::Target, "DELETE", "/clusters/") && !has_run.swap(true, Ordering::SeqCst) {
                let pause = |paused: bool| json!({"spec": {"paused": paused}});
                case.target().patch(&case.namespace, "Cluster/omega", pause(false)).await?;
                fleet::load(case.target(), &case.namespace, vec![object("Machine/new", &["Cluster/omega"])])
                    .await?;
                case.target().patch(&case.namespace, "Cluster/omega", pause(true)).await?;
            }
            Ok(Verdict::Pass)
        }
    });
    case.run_alone("abort --max-paused 1", Side::Target).await?.exits(3).says("[last-copy]");
    case.on_target("Machine/omega-cp").await?;
    assert!(case.on_target("Cluster/gamma").await.is_err());
    Ok(())
}

async fn a_fleet_moves_without_the_right_to_watch() -> Result<()> {
    let case = fleet_of(&OTHERS).await?;
    case.hook(async |_, call| {
        let denial =
            json!({"kind": "Status", "reason": "Forbidden", "message": "it is forbidden: User cannot watch"});
        Ok(if is_watch(&call) { Verdict::reply(403, denial) } else { Verdict::Pass })
    });
    case.run("")
        .await?
        .exits(0)
        .says("listing for each Cluster instead")
        .says(" paused, ")
        .says("Clusters: 1 done");
    case.ensure_moved().await
}

async fn no_cluster_starts_once_enough_have_failed() -> Result<()> {
    let case = fleet_of(&OTHERS[..3]).await?;
    case.hook(async |_, call| {
        let is_refused =
            call.is(Side::Target, "POST", "/labmachines") && call.body["metadata"]["name"] != "beta-cp";
        Ok(if is_refused { refusal() } else { Verdict::Pass })
    });
    let flags = "--max-paused 1 --max-failures 2 -o json";
    let run = case.run(flags).await?.exits(1).says("[max-failures]");
    assert_eq!(
        rows(&run),
        "alpha:undone:source beta:moved:target delta:undone:source gamma:not-started:source"
    );
    assert_eq!(paused(&case), ["alpha", "beta", "delta"]);
    case.ensure_only_moved("beta").await?;
    case.wire.set_hook(None);
    case.run(flags).await?.exits(0);
    case.ensure_moved().await
}

async fn a_backup_a_drill_and_a_restore_stop_after_a_failure_too() -> Result<()> {
    let objects = [fleet::shared()?, fleet::cluster("alpha")?, fleet::cluster("beta")?].concat();
    let case = Case::on(Lab::private(Vec::new()).await?, objects).await?;
    let saved = case.path("backup");
    backup(&case, &format!("{saved} --no-pause")).await?.exits(0);
    case.hook(async |_, call| {
        Ok(if call.is_pause() || is_copying(&call) { refusal() } else { Verdict::Pass })
    });
    for (command, side, code) in
        [("backup", Side::Source, 1), ("drill", Side::Target, 4), ("restore", Side::Target, 1)]
    {
        let line = format!("{command} {saved} --max-paused 1 --max-failures 1");
        let run = case.run_alone(&line, side).await?.exits(code).says("[max-failures]");
        assert!(!run.mentions("The drill restored"), "{}", run.stdout);
        let is_of_beta =
            |call: &Call| call.path.ends_with("/beta") || call.body["metadata"]["name"] == "beta";
        assert!(!case.wire.calls().iter().any(|call| call.write.is_some() && is_of_beta(call)), "{command}");
        case.ensure_as_before().await?;
    }
    Ok(())
}

async fn a_restore_with_a_limit_on_failures_does_not_begin_all_at_once() -> Result<()> {
    let case = fleet_of(&["b", "c", "d", "e", "f", "g", "h", "i", "j", "k"]).await?;
    let saved = case.path("backup");
    backup(&case, &format!("{saved} --no-pause")).await?.exits(0);
    case.hook(async |_, call| {
        Ok(if call.is(Side::Target, "POST", "/clusters") { refusal() } else { Verdict::Pass })
    });
    case.run_alone(&format!("restore {saved} --max-failures 1"), Side::Target)
        .await?
        .exits(1)
        .says("[max-failures]");
    assert!(
        !case.wire.calls().iter().any(|call| call.write.is_some() && call.body["metadata"]["name"] == "k")
    );
    case.ensure_as_before().await
}

async fn no_cluster_follows_a_canary_that_is_not_taken_over() -> Result<()> {
    let case = fleet_of(&OTHERS[..2]).await?;
    // The whole scope is checked before the canary moves.
    case.patch_source("Machine/delta-cp/status", json!({"status": {"nodeRef": null}})).await?;
    case.remember().await?;
    case.run("--canary 1").await?.exits(1).says("[provisioning]");
    case.ensure_untouched().await?;

    let flags = "--canary 1 --take-over-timeout 1s --skip-check provisioning -o json";
    let run = case.run(flags).await?.exits(3).says("[take-over]").says("[canary]");
    assert_eq!(rows(&run), "alpha:take-over:target beta:not-started:source delta:not-started:source");
    case.run(flags).await?.exits(3).says("[canary]");
    assert_eq!(paused(&case), ["alpha"]);

    rebuild_status(&case, &["Cluster/alpha", "Machine/alpha-cp"]).await?;
    case.run(flags).await?.exits(3).says("[canary]");
    assert_eq!(paused(&case), ["alpha", "beta"], "the first canary has passed, and this run has its own");
    case.run(&format!("{flags} --no-wait")).await?.exits(0).says("the canary has passed");
    case.ensure_moved().await
}

async fn no_cluster_follows_a_canary_that_rolls() -> Result<()> {
    let case = fleet_of(&OTHERS[..2]).await?;
    case.once(is_unpause, async |case| {
        let replacement = with(object("Machine/new", &[]), &["spec", "clusterName"], "alpha");
        case.target().create(&case.namespace, replacement).await.map(drop)
    });
    let run = case.run("--canary 1 --no-wait -o json").await?.exits(4).says("[rollout]").says("[canary]");
    assert_eq!(rows(&run), "alpha:moved:target beta:not-started:source delta:not-started:source");
    case.target().delete(&case.namespace, "Machine/new").await?;
    case.ensure_only_moved("alpha").await?;

    let steps = run.json()["nextSteps"].take();
    let others = items(&steps).iter().find(|step| text(&step["purpose"]).starts_with("To move the others"));
    let run = case
        .paste(text(&others.context("it offers no way on")?["command"]))
        .await?
        .exits(0)
        .says("the canary has passed");
    assert_eq!(rows(&run), "beta:moved:target delta:moved:target");
    case.ensure_moved().await
}

async fn a_rollout_that_stops_a_fleet_is_not_taken_for_a_failed_move() -> Result<()> {
    let case = fleet_of(&OTHERS[..2]).await?;
    // While beta moves, so that it has been seen by the time of delta's turn.
    let is_copying_beta = |call: &Call| is_copying(call) && call.body["metadata"]["name"] == "beta-cp";
    case.once(is_copying_beta, async |case| {
        let replacement = with(object("Machine/new", &[]), &["spec", "clusterName"], "alpha");
        case.target().create(&case.namespace, replacement).await.map(drop)
    });
    let run = case.run("--max-paused 1 --max-failures 1 --observe 1ms -o json").await?.exits(4);
    assert!(rows(&run.says("[max-failures]")).ends_with("delta:not-started:source"));
    Ok(())
}

async fn a_fleet_with_no_canary_says_so() -> Result<()> {
    let case = Case::new().await?;
    case.patch_source("Cluster/alpha", json!({"spec": {"paused": true}})).await?;
    case.remember().await?;
    case.run("--canary 1").await?.exits(0).says("there is no canary");
    case.ensure_moved().await
}

/// Its Secrets' annotations come through the watches too, and must stay out of the log.
async fn a_watched_fleet_outlives_a_kill_at_each_stage() -> Result<()> {
    let case = fleet_of(&OTHERS).await?;
    case.source().annotate(&case.namespace, "Secret/omega-ca", "applied", Some("hunter2")).await?;
    case.remember().await?;
    for moment in [is_copying, Call::is_commit] {
        case.kill_at(moment).await?;
        assert!(case.wire.calls().iter().any(is_watch));
    }
    assert!(!case.run("-v 10").await?.exits(0).mentions("hunter2"));
    case.ensure_moved().await
}

async fn a_record_too_long_for_plain_text_outlives_a_kill() -> Result<()> {
    let case = Case::new().await?;
    case.patch_source("Machine/alpha-cp", json!({"spec": {"providerID": "x".repeat(300 << 10)}})).await?;
    case.remember().await?;
    case.kill_at(is_deleting).await?;
    assert!(case.wire.calls().iter().any(|call| call.body["data"]["format"] == "3"));
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn an_object_that_cannot_be_parsed_is_not_left_out_of_a_listing() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |_, call| {
        let (open, close) = ("[".repeat(200), "]".repeat(200));
        let page = format!(
            r#"{{"metadata": {{}}, "items": [{{"metadata": {{"name": "w"}}, "spec": {open}{close}}}]}}"#
        );
        Ok(if call.is(Side::Source, "GET", "/widgets") { Verdict::reply(200, page) } else { Verdict::Pass })
    });
    case.run("").await?.exits(1).says("not the JSON that was expected");
    case.ensure_untouched().await
}

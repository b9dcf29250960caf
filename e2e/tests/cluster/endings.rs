//! Each kind of ending says where the Clusters are and what to type, and that command does what it promises.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, items, text};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::backups::backup;
use crate::case::{Case, Moment, is_copying, is_deleting, object, with};
use crate::restores::{NO_NODES, refusal};
use crate::take_over::is_unpause;

crate::tests![
    a_dry_run_a_refusal_and_an_undo_lead_to_a_move,
    a_stop_before_the_point_of_no_return_leads_back_and_one_after_it_on,
    status_tells_a_live_run_from_a_dead_one_and_keeps_its_scope,
    an_abort_with_one_side_asks_for_the_other,
    a_backup_that_stops_leads_to_its_unpause,
    a_held_restore_leads_to_its_removal_or_its_unpause,
    a_restore_that_stops_leads_to_its_end,
    status_says_that_it_could_not_read_a_side,
    a_rollout_leads_to_a_pause_with_kubectl,
    a_mistyped_namespace_gets_those_with_clusters,
];

/// With a shorter term, one slow renewal would fail a write for good.
pub const WITHOUT_RETRIES: &str = "--retry-budget 0s --lock-term 8s";

/// The reasons of the Events that `kubectl describe` would show for `alpha`.
async fn events(case: &Case, side: Side) -> Result<Vec<String>> {
    let uid = case.plane(side).object(&case.namespace, "Cluster/alpha").await?["metadata"]["uid"].take();
    let path = format!(
        "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={}",
        case.namespace,
        text(&uid)
    );
    let found = case.plane(side).read(&path).await?.unwrap_or_default();
    Ok(items(&found["items"]).iter().map(|event| text(&event["reason"]).into()).collect())
}

/// From that request on, a side is cut off.
pub fn lose_from(case: &Arc<Case>, side: Side, moment: Moment) {
    let is_lost = AtomicBool::new(false);
    case.hook(move |_, call| {
        let is_cut =
            (is_lost.fetch_or(moment(&call), Ordering::SeqCst) || moment(&call)) && call.side == side;
        std::future::ready(Ok(if is_cut { Verdict::Reset } else { Verdict::Pass }))
    });
}

async fn a_dry_run_a_refusal_and_an_undo_lead_to_a_move() -> Result<()> {
    let case = Case::new().await?;
    // Neither the source nor the namespace is on the command line, and the next shell has no KUBECONFIG.
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let mut config = fleet::documents(&std::fs::read_to_string(&case.kubeconfigs[0])?, &[])?.swap_remove(0);
    config["contexts"][0]["context"]["namespace"] = case.namespace.clone().into();
    case.source().write_kubeconfig(&case.namespace, &config)?;
    let mut first = case.unscoped_command(&format!("--to {to} --dry-run"))?;
    first.env("KUBECONFIG", from.to_string());
    let dry_run = case.execute(first).await?.exits(0).says("Source: http://127.0.0.1:").says("(context lab)");

    case.hook(async |_, call| {
        Ok(if call.method == "POST" && call.path.ends_with("/labmachines") {
            Verdict::reply(500, "")
        } else {
            Verdict::Pass
        })
    });
    case.run("--dry-run --retry-budget 0s")
        .await?
        .exits(1)
        .says("by a dry run, that it may create LabMachine");
    case.wire.set_hook(None);

    let set_node =
        |node: Value| case.patch_source("Machine/alpha-cp/status", json!({"status": {"nodeRef": node}}));
    set_node(Value::Null).await?;
    let refused =
        case.paste(&dry_run.command("To do it")).await?.exits(1).says("has not moved or paused any");
    case.paste(&refused.command("To read what"))
        .await?
        .exits(0)
        .says("infrastructure or control plane is not ready");
    set_node(json!({"name": "alpha-cp"})).await?;

    case.hook(async |_, call| Ok(if is_copying(&call) { refusal() } else { Verdict::Pass }));
    let undone =
        case.paste(&refused.command("To try again")).await?.exits(1).shows("alpha running absent undone");
    case.ensure_as_before().await?;
    assert_eq!(events(&case, Side::Source).await?, ["MoveUndone"]);

    case.wire.set_hook(None);
    case.paste(&undone.command("To try again")).await?.exits(0).shows("alpha absent running moved");
    assert_eq!(events(&case, Side::Target).await?, ["Moved"]);
    case.ensure_moved().await
}

async fn a_stop_before_the_point_of_no_return_leads_back_and_one_after_it_on() -> Result<()> {
    let (case, flags) = (Case::new().await?, WITHOUT_RETRIES);
    lose_from(&case, Side::Target, is_copying);
    let stopped = case.run(flags).await?.exits(3).shows("alpha running not seen undoing");
    case.wire.set_hook(None);
    case.paste(&stopped.command("Or, to undo")).await?.exits(0);
    case.ensure_as_before().await?;

    case.hook(async |_, call| Ok(if is_deleting(&call) { refusal() } else { Verdict::Pass }));
    let stopped =
        case.run(flags).await?.exits(3).shows("alpha paused paused deleting").says("Still paused: alpha.");
    assert!(!stopped.mentions("to undo"));
    case.paste(&stopped.command("To see where")).await?.exits(0).says("No run is at work");

    // A refused Event fails nothing.
    case.hook(async |_, call| Ok(if call.path.ends_with("/events") { refusal() } else { Verdict::Pass }));
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let swapped = case.execute(case.bare_command(&format!("--from {to} --to {from}"))?).await?.exits(1);
    let status = case.paste(&swapped.command("To see what is in the way")).await?.exits(0);
    let elsewhere = case.run("--to-namespace elsewhere").await?.exits(1);
    assert_eq!(elsewhere.command("To see what is in the way"), swapped.command("To see what is in the way"));
    assert_eq!(status.command("To finish"), stopped.command("To finish").replace(&format!(" {flags}"), ""));
    case.paste(&stopped.command("To finish")).await?.exits(0);
    case.first(Side::Target, "POST", "/events")?;
    case.ensure_moved().await
}

async fn status_tells_a_live_run_from_a_dead_one_and_keeps_its_scope() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    case.run("status --exit-code").await?.exits(0);
    case.once(is_deleting, async |case| {
        let mover = case.pid()?;
        let status =
            case.run("status --exit-code").await?.exits(3).says("The run is alive").says("is under way");
        assert!(!status.mentions("To finish"));
        Ok(rustix::process::kill_process(mover, Signal::KILL)?)
    });
    assert!(case.run("--cluster alpha --lock-term 8s --request-timeout 2m").await?.was_killed());

    let status = case.run("status --observe 1m").await?.exits(0).says("--observe does nothing for `status`");
    let status = status
        .says("The run is dead")
        .says("It began at 2")
        .shows("alpha paused paused deleting from the source finish finish");
    let work = case.run("status --exit-code -o json").await?.exits(3).json()["work"][0].take();
    assert_eq!((&work["purpose"], &work["run"]["alive"]), (&json!("move"), &json!(false)));
    case.paste(&status.command("To finish")).await?.exits(0);
    case.run("status --exit-code").await?.exits(0);
    case.ensure_only_moved("alpha").await
}

async fn an_abort_with_one_side_asks_for_the_other() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(Call::is_commit).await?;
    let stopped = case.run_alone("abort", Side::Source).await?.exits(3).shows("alpha paused not seen");
    let target = case.kubeconfigs[1].to_string_lossy();
    case.paste(&stopped.command("To finish the abort").replace("TARGET.kubeconfig", &target)).await?.exits(0);
    case.ensure_moved().await
}

async fn a_backup_that_stops_leads_to_its_unpause() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |_, call| {
        let is_unpause = call.is(Side::Source, "PATCH", "/clusters/") && !call.is_pause();
        Ok(if is_unpause { refusal() } else { Verdict::Pass })
    });
    let stopped = backup(&case, &case.path("backup")).await?.exits(3).says("Still paused: alpha.");
    assert!(!stopped.stdout.contains("TARGET"));
    case.wire.set_hook(None);
    case.paste(&stopped.command("Or, only to unpause")).await?.exits(0);
    case.ensure_as_before().await
}

async fn a_held_restore_leads_to_its_removal_or_its_unpause() -> Result<()> {
    let case = Case::new().await?;
    let saved = case.path("backup");
    backup(&case, &format!("{saved} --no-pause")).await?.exits(0);
    case.count_source_as_lost().await;
    let hold = async || case.run_alone(&format!("restore {saved} --hold {NO_NODES}"), Side::Target).await;
    let held = hold().await?.exits(0).shows("alpha paused restored, not unpaused");
    assert_eq!(events(&case, Side::Target).await?, ["RestoredPaused"]);
    case.paste(&held.command("Or, to remove")).await?.exits(0);
    case.ensure_as_before().await?;

    case.once(is_copying, async |case| case.signal(Signal::KILL));
    assert!(
        case.run_alone(&format!("restore {saved} --hold --lock-term 1s {NO_NODES}"), Side::Target)
            .await?
            .was_killed()
    );
    let killed = case.run_alone("status", Side::Target).await?.exits(0);
    case.paste(&killed.command("To finish the restore, and leave"))
        .await?
        .exits(0)
        .shows("alpha paused restored");
    // One that stops before it has looked must not call the paused copy absent.
    case.hook(async |_, call| {
        Ok(if call.write.is_some() && call.path.contains("/configmaps") { refusal() } else { Verdict::Pass })
    });
    let blind = case.run_alone(&format!("restore {saved} {NO_NODES}"), Side::Target).await?.exits(3);
    blind.shows("alpha not seen").says("Some may be paused.");
    case.wire.set_hook(None);
    let status = case.run_alone("status", Side::Target).await?.exits(0).says("is waiting to be unpaused");
    assert_eq!(status.command("To unpause"), held.command("To unpause"));
    let restored = case.paste(&status.command("To unpause")).await?.exits(0).shows("alpha running restored");
    assert!(!restored.mentions("moved") && !restored.mentions(" source"));
    assert_eq!(events(&case, Side::Target).await?, ["Restored", "RestoredPaused"]);
    Ok(())
}

async fn a_restore_that_stops_leads_to_its_end() -> Result<()> {
    let case = Case::new().await?;
    let saved = case.path("backup");
    backup(&case, &format!("{saved} --no-pause")).await?.exits(0);
    case.count_source_as_lost().await;
    lose_from(&case, Side::Target, is_copying);
    let line = format!("restore {saved} {WITHOUT_RETRIES} {NO_NODES}");
    let stopped = case.run_alone(&line, Side::Target).await?.exits(3);
    case.wire.set_hook(None);
    let mut last = String::new();
    // kubectl's current context is a cluster that has nothing to do with it, and whose login fails.
    for user in [
        json!({"token": "expired"}),
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}}),
    ] {
        let mut config = case.source().config(case.source().port, "");
        config["users"][0]["user"] = user;
        let current = case.source().write_kubeconfig(&format!("{}-current", case.namespace), &config)?;
        let line = format!("KUBECONFIG={} {}", current.display(), stopped.command("To see where"));
        let status = case.paste(&line).await?.exits(0).says("going on with the target alone");
        assert!(!status.command("Or, to remove").contains("--from"));
        last = line;
    }
    case.paste(&stopped.command("To finish the restore")).await?.exits(0).shows("alpha running restored");
    case.paste(&last).await?.exits(1).says("the target has nothing unfinished, but the source may");
    Ok(())
}

async fn status_says_that_it_could_not_read_a_side() -> Result<()> {
    let case = Case::new().await?;
    lose_from(&case, Side::Target, |_| true);
    case.run("status --retry-budget 0s").await?.exits(0).says("But the target could not be read");
    let report = case.run("status --retry-budget 0s --exit-code -o json").await?.exits(1).json();
    assert_eq!(report["unread"], json!(["target"]));
    Ok(())
}

async fn a_rollout_leads_to_a_pause_with_kubectl() -> Result<()> {
    let case = Case::new().await?;
    let renamed = format!("{}-new", case.namespace);
    let (flag, place) = (case.to_namespace(&renamed).await, renamed.clone());
    case.once(is_unpause, move |case| {
        let (place, new) =
            (place.clone(), with(object("Machine/new", &[]), &["spec", "clusterName"], "alpha"));
        async move { case.target().create(&place, new).await.map(drop) }
    });
    let run = case.run(&format!("{flag} --observe 1ms")).await?.exits(4).says("do not run it again");
    let run = run.says(&format!("Machine {renamed}/new has appeared"));
    case.stop_audit("the operator pauses the Cluster").await?;
    case.paste(&run.command("To look at the Machines")).await?.exits(0).says("/alpha-cp");
    case.paste(&run.command("To pause alpha")).await?.exits(0);
    assert_eq!(case.target().object(&renamed, "Cluster/alpha").await?["spec"]["paused"], true);
    Ok(())
}

async fn a_mistyped_namespace_gets_those_with_clusters() -> Result<()> {
    let case = Case::new().await?;
    let from = case.kubeconfigs[0].display();
    let run = async |words: &str| {
        case.execute(case.unscoped_command(&format!("{words} --from {from} -n flet"))?).await
    };
    let save = format!("backup {}", case.path("backup"));
    for (words, code) in [("--dry-run", 0), ("--dry-run --cluster alpha", 1), ("graph", 0), (&save, 1)] {
        let report = run(&format!("{words} -o json")).await?.exits(code).json();
        assert!(items(&report["otherNamespaces"]).contains(&json!(case.namespace)), "{words}");
    }
    run("status").await?.exits(0).says("namespace flet has no Cluster; namespaces with Clusters: ");
    Ok(())
}

//! `restore`.

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side, Verdict};
use rustix::process::Signal;
use serde_json::json;

use crate::backups::backup;
use crate::case::{Case, is_copying, object, with};
use crate::run::Run;
use crate::sweeps::{Then, Writes, use_first_program};
use crate::take_over::{is_unpause, rebuild_status};

crate::tests![
    an_encrypted_archive_comes_back_whole_through_a_pipe,
    a_held_restore_is_activated_or_removed,
    it_refuses_while_the_old_source_manages_the_cluster,
    a_damaged_backup_is_refused_before_any_write,
    a_failure_is_undone,
    the_next_run_tries_only_the_cluster_that_failed,
    abort_spares_a_held_cluster_that_someone_unpaused,
    a_kill_is_finished_or_aborted,
    a_restore_that_has_lost_an_object_stays_paused,
    abort_deletes_nothing_of_a_cluster_that_was_unpaused_before_it_was_whole,
    another_object_does_not_make_up_for_a_lost_one,
    the_controllers_get_a_moment_to_see_the_last_object,
];

/// For a Cluster of the templates, whose kubeconfig leads nowhere.
pub const NO_NODES: &str = "--skip-check nodes";

/// A case, with a backup of it at `case.path("backup")`.
async fn saved(more: Vec<serde_json::Value>) -> Result<Arc<Case>> {
    let case = Case::with(more).await?;
    backup(&case, &case.path("backup")).await?.exits(0);
    case.count_source_as_lost().await;
    Ok(case)
}

async fn restore(case: &Case, flags: &str) -> Result<Run> {
    case.run_alone(&format!("restore {} {NO_NODES} {flags}", case.path("backup")), Side::Target).await
}

async fn ensure_restored(case: &Case) -> Result<()> {
    let [all, _] = case.before();
    case.ensure_holds(&all, &all).await
}

async fn an_encrypted_archive_comes_back_whole_through_a_pipe() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
    case.patch_source("Cluster/beta?fieldManager=someone", json!({"spec": {"paused": true}})).await?;
    case.patch_source("Cluster/gamma?fieldManager=someone", json!({"spec": {"paused": false}})).await?;
    case.remember().await?;
    let [from, to] = case.kubeconfigs.each_ref().map(|path| path.display());
    let mut writer = case.bare_command(&format!("backup - --from {from}"))?;
    let archive = writer.env("CAPI_MOVE_PASSPHRASE", "right").stderr(Stdio::null()).output().await?.stdout;
    assert!(archive.starts_with(b"age-encryption.org/v1"));
    std::fs::write(case.path("archive"), archive)?;
    case.count_source_as_lost().await;

    for (passphrase, code) in [("wrong", 1), ("right", 0)] {
        let mut reader = case.bare_command(&format!("restore - --to {to} {NO_NODES}"))?;
        reader.env("CAPI_MOVE_PASSPHRASE", passphrase).stdin(std::fs::File::open(case.path("archive"))?);
        let output = reader.output().await?;
        assert_eq!(output.status.code(), Some(code), "{}", String::from_utf8_lossy(&output.stderr));
    }
    ensure_restored(&case).await
}

async fn a_held_restore_is_activated_or_removed() -> Result<()> {
    let case = saved(Vec::new()).await?;
    let writes = case.wire.writes();
    restore(&case, "--dry-run").await?.exits(0).says("Machines made since are unknown");
    assert_eq!(case.wire.writes(), writes);
    restore(&case, "--hold").await?.exits(0).says("Restored 1 Cluster, and left paused");
    assert_eq!(case.on_target("Cluster/alpha").await?["spec"]["paused"], true);
    case.run_alone("status", Side::Target).await?.exits(0).says("restored, not unpaused");
    case.run("").await?.exits(1).says("unfinished restore");
    case.run_alone("abort", Side::Target).await?.exits(0);
    case.ensure_as_before().await?;

    restore(&case, "--hold").await?.exits(0);
    restore(&case, "--wait --take-over-timeout 0s").await?.exits(3).says("[take-over]");
    rebuild_status(&case, &["Cluster/alpha", "Machine/alpha-cp"]).await?;
    restore(&case, "").await?.exits(0).says("take-over: 1 passed");
    ensure_restored(&case).await?;
    restore(&case, "").await?.exits(1).says("never adopted");

    let verify =
        async || case.run_alone(&format!("verify --against {}", case.path("backup")), Side::Target).await;
    verify().await?.exits(0);
    case.target()
        .create(&case.namespace, with(object("Machine/new", &[]), &["spec", "clusterName"], "alpha"))
        .await?;
    verify().await?.exits(4);
    Ok(())
}

async fn it_refuses_while_the_old_source_manages_the_cluster() -> Result<()> {
    let case = saved(Vec::new()).await?;
    let flags = &format!("restore {} --retry-budget 0s {NO_NODES}", case.path("backup"));
    case.run(flags).await?.exits(1).says("still managed by the old source");
    case.hook(async |_, call| Ok(if call.side == Side::Source { Verdict::Reset } else { Verdict::Pass }));
    case.run(flags).await?.exits(1).says("cannot tell whether");
    case.ensure_as_before().await?;
    // A pause of ours does not count, since the next run lifts it.
    case.once(Call::is_pause, async |case| case.signal(Signal::KILL));
    assert!(backup(&case, &format!("{} --lock-term 1s", case.path("killed"))).await?.was_killed());
    case.run(flags).await?.exits(1).says("still managed by the old source");
    case.run("abort").await?.exits(0);
    case.patch_source("Cluster/alpha", json!({"spec": {"paused": true}})).await?;
    case.run(flags).await?.exits(0).says("never unpause it there");
    Ok(())
}

async fn a_damaged_backup_is_refused_before_any_write() -> Result<()> {
    let case = saved(Vec::new()).await?;
    let (folder, writes) = (case.path("backup"), case.wire.writes());
    let file = |kind: &str, name: &str| format!("{folder}/{kind}_{}_{name}.yaml", case.namespace);
    let offline = async || case.execute(case.bare_command(&format!("restore {folder} --dry-run"))?).await;
    offline().await?.exits(0);
    case.execute(case.bare_command(&format!("graph {folder}"))?).await?.exits(0).says("LabMachine");

    let machine = std::fs::read_to_string(file("LabMachine", "alpha-cp"))?;
    std::fs::write(file("LabMachine", "alpha-cp"), machine.replace("\"cores\":2", "\"cores\":3"))?;
    restore(&case, "").await?.exits(1).says("LabMachine_").says("checksum");
    // With no manifest, only the graph can show what is missing.
    std::fs::remove_file(format!("{folder}/capi-move.manifest"))?;
    std::fs::remove_file(file("LabMachine", "alpha-cp"))?;
    offline().await?.exits(1).says("/alpha-cp is needed by Machine");
    let malformed = with(serde_json::from_str(&machine)?, &["metadata", "annotations"], json!(["a list"]));
    std::fs::write(file("LabMachine", "alpha-cp"), malformed.to_string())?;
    offline().await?.exits(1).says("LabMachine_").says("not a map");
    std::fs::write(file("LabMachine", "alpha-cp"), machine)?;
    std::fs::remove_file(file("Machine", "alpha-cp"))?;
    restore(&case, "").await?.exits(1).says("which the backup lacks");
    assert_eq!(case.wire.writes(), writes);
    Ok(())
}

async fn a_failure_is_undone() -> Result<()> {
    let case = saved(vec![with(object("Widget/big", &["Cluster/alpha"]), &["spec", "size"], 101)]).await?;
    restore(&case, "").await?.exits(1).says("[target-accepts]");
    case.ensure_as_before().await
}

pub fn refusal() -> Verdict {
    Verdict::reply(422, json!({"kind": "Status", "reason": "Invalid", "message": "not today"}))
}

async fn the_next_run_tries_only_the_cluster_that_failed() -> Result<()> {
    let case = saved(fleet::cluster("beta")?).await?;
    case.hook(async |_, call| {
        let refused = is_copying(&call) && call.write.is_some() && call.body["metadata"]["name"] == "beta-cp";
        Ok(if refused { refusal() } else { Verdict::Pass })
    });
    restore(&case, "").await?.exits(3);
    assert!(case.on_target("Cluster/beta").await.is_err());
    let running = case.on_target("Cluster/alpha").await?;
    assert_ne!(running["spec"]["paused"], true);
    case.wire.set_hook(None);
    restore(&case, "").await?.exits(0);
    assert_eq!(case.on_target("Cluster/alpha").await?["metadata"]["uid"], running["metadata"]["uid"]);
    ensure_restored(&case).await
}

async fn abort_spares_a_held_cluster_that_someone_unpaused() -> Result<()> {
    let case = saved(Vec::new()).await?;
    restore(&case, "--hold").await?.exits(0);
    case.target().patch(&case.namespace, "Cluster/alpha", json!({"spec": {"paused": null}})).await?;
    case.run_alone("abort", Side::Target).await?.exits(0);
    ensure_restored(&case).await
}

async fn a_kill_is_finished_or_aborted() -> Result<()> {
    let trial = async |write, then| {
        let case = saved(Vec::new()).await?;
        case.kill_at_write(write);
        use_first_program(&case)?;
        let killed = restore(&case, "--lock-term 1s").await?.was_killed();
        case.wire.set_hook(None);
        let committed = case
            .wire
            .calls()
            .iter()
            .any(|call| call.side == Side::Target && call.body.to_string().contains("committed"));
        if then == Then::Abort {
            // After the commit an abort unpauses, and so it too has to do without the Nodes.
            case.run_alone(&format!("abort {NO_NODES}"), Side::Target).await?.exits(0);
            let settled =
                if committed { ensure_restored(&case).await } else { case.ensure_as_before().await };
            return settled.map(|()| killed);
        }
        // Once its journal has gone, a restore is over and its Cluster is like any other.
        let over =
            case.wire.calls().iter().any(|call| {
                call.is(Side::Target, "DELETE", "/configmaps/") && call.path.ends_with("journal")
            });
        restore(&case, "").await?.exits(i32::from(over));
        ensure_restored(&case).await.map(|()| killed)
    };
    assert!(Writes::sample()?.sweep(0, trial).await? > 20);
    Ok(())
}

async fn a_restore_that_has_lost_an_object_stays_paused() -> Result<()> {
    for is_committed in [false, true] {
        let case = saved(Vec::new()).await?;
        restore(&case, "--hold").await?.exits(0);
        if is_committed {
            case.once(
                |call| {
                    call.is(Side::Target, "PUT", "/configmaps/")
                        && call.body.to_string().contains("committed")
                },
                async |case| case.signal(Signal::KILL),
            );
            assert!(restore(&case, "--lock-term 1s").await?.was_killed());
        }
        case.target().delete(&case.namespace, "Secret/alpha-ca").await?;
        restore(&case, "").await?.exits(3).says("[whole-copy]").says("alpha-ca");
        assert_eq!(case.on_target("Cluster/alpha").await?["spec"]["paused"], true);
        // It is committed only if it was before, so otherwise it can still be removed.
        case.run_alone("abort", Side::Target).await?.exits(if is_committed { 3 } else { 0 });
    }
    Ok(())
}

async fn abort_deletes_nothing_of_a_cluster_that_was_unpaused_before_it_was_whole() -> Result<()> {
    let case = saved(Vec::new()).await?;
    case.once(is_copying, async |case| case.signal(Signal::KILL));
    assert!(restore(&case, "--lock-term 1s").await?.was_killed());
    case.target().patch(&case.namespace, "Cluster/alpha", json!({"spec": {"paused": null}})).await?;
    let copies = async || anyhow::Ok(case.states().await?[1].filtered(|id| !id.contains("capi-move")));
    let before = copies().await?;
    case.run_alone("abort", Side::Target).await?.exits(3).says("was unpaused before it was whole");
    assert_eq!(copies().await?.uids(), before.uids());
    Ok(())
}

/// The count is right again, and a control plane that runs without its CA makes a new one.
async fn another_object_does_not_make_up_for_a_lost_one() -> Result<()> {
    let case = saved(Vec::new()).await?;
    restore(&case, "--hold").await?.exits(0);
    case.target().delete(&case.namespace, "Secret/alpha-ca").await?;
    fleet::load(case.target(), &case.namespace, vec![object("Secret/other", &["Cluster/alpha"])]).await?;
    restore(&case, "").await?.exits(3).says("[whole-copy]").says("alpha-ca");
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    Ok(())
}

/// A control plane whose cache has not yet seen its CA would make a new one.
async fn the_controllers_get_a_moment_to_see_the_last_object() -> Result<()> {
    let case = saved(Vec::new()).await?;
    let created_at = Mutex::new(Instant::now());
    case.hook(move |_, call| {
        let mut created_at = created_at.lock().unwrap();
        if call.is(Side::Target, "POST", "") && call.body["metadata"]["name"] == "alpha-cp" {
            *created_at = Instant::now();
        }
        let waited = created_at.elapsed();
        async move {
            ensure!(!is_unpause(&call) || waited > Duration::from_millis(900), "it waited only {waited:?}");
            Ok(Verdict::Pass)
        }
    });
    restore(&case, "").await?.exits(0);
    assert!(case.wire.calls().iter().any(is_unpause));
    ensure_restored(&case).await
}

//! Status, abort, the lock, signals, and a side that is gone.

use std::sync::Arc;

use anyhow::{Context, Result};
use capi_move_e2e::wire::{Call, Side, Verdict};
use capi_move_e2e::{fleet, items, text, until};
use rustix::process::{Signal, kill_process};
use serde_json::Value;
use tokio::sync::SetOnce;

use crate::case::{Case, is_copying, object};
use crate::lab::Lab;
use crate::run::Run;

crate::tests![
    status_shows_each_step_and_abort_settles_each_cluster,
    a_started_unit_is_not_checked_again,
    a_second_run_is_refused_while_the_first_lives,
    a_run_frozen_before_its_commit_loses_to_an_abort,
    the_source_alone_undoes_what_is_not_committed,
    the_target_alone_finishes_what_is_committed,
    neither_side_alone_decides_what_needs_the_other,
    an_unfinished_move_cannot_be_turned_around,
    an_undo_leaves_a_namespace_that_someone_has_come_to_use,
    a_signal_finishes_the_committed_and_undoes_the_rest,
    a_second_signal_or_the_grace_period_ends_it_at_once,
    a_signal_early_in_a_second_run_undoes_what_the_first_left,
    an_abort_loses_to_a_commit_that_lands_after_it_has_read_the_journal,
];

fn steps(run: &Run) -> Vec<String> {
    let row = |cluster: &Value| {
        format!("{} {} {}", text(&cluster["name"]), text(&cluster["step"]), text(&cluster["location"]))
    };
    items(&run.json()["clusters"]).iter().map(row).collect()
}

/// Leaves `alpha` just committed and `beta` copied, by never letting `beta`'s commit through.
async fn hold_beta_back(case: &Arc<Case>, signal: Signal, flags: &str) -> Result<Run> {
    let (beta_ready, signalled) = (Arc::new(SetOnce::new()), Arc::new(SetOnce::new()));
    case.hook(move |case, call| {
        let (beta_ready, signalled) = (beta_ready.clone(), signalled.clone());
        async move {
            if call.is(Side::Target, "POST", "/labmachines")
                && call.body["metadata"]["name"] == "beta-cp"
                && !signalled.initialized()
            {
                let _ = beta_ready.set(());
                signalled.wait().await;
            } else if call.is_mirror() && !signalled.initialized() {
                beta_ready.wait().await;
                case.signal(signal)?;
                let _ = signalled.set(());
            }
            Ok(Verdict::Pass)
        }
    });
    let run = case.run(flags).await?;
    until("the wire is idle", || async { case.wire.is_idle() }).await?;
    Ok(run)
}

async fn status_shows_each_step_and_abort_settles_each_cluster() -> Result<()> {
    let case = Case::with([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
    case.run("status").await?.exits(0).says("There is no unfinished move");
    case.run("abort").await?.exits(0).says("There is no unfinished move");
    case.ensure_untouched().await?;
    hold_beta_back(&case, Signal::KILL, "--max-paused 2 --lock-term 1s").await?;

    let writes = case.wire.writes();
    let status = case.run("status -o json").await?.exits(0);
    assert_eq!(steps(&status), ["alpha release target", "beta copy source", "gamma not-started source"]);
    case.run("status -n default").await?.exits(0).says(&case.namespace);
    case.run("--dry-run").await?.exits(0).says("[unfinished-move]");
    assert_eq!(case.wire.writes(), writes);
    assert_eq!(
        steps(&case.run("abort -o json").await?.exits(0)),
        ["alpha moved target", "beta undone source"]
    );
    case.ensure_only_moved("alpha").await
}

async fn a_started_unit_is_not_checked_again() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_copying).await?;
    case.patch_source("LabControlPlane/alpha/status", serde_json::json!({"status": {"replicas": 0}})).await?;
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn a_second_run_is_refused_while_the_first_lives() -> Result<()> {
    let case = Case::new().await?;
    case.once(Call::is_commit, async |case| {
        for command in ["move", "abort"] {
            case.run(command).await?.exits(1).says("holds the lock");
        }
        Ok(())
    });
    case.run("--request-timeout 2m").await?.exits(0);
    case.ensure_moved().await
}

async fn a_run_frozen_before_its_commit_loses_to_an_abort() -> Result<()> {
    let case = Case::new().await?;
    let after_abort = Arc::new(SetOnce::new());
    let writes = after_abort.clone();
    // The commit is already on its way, and lands once the abort is over.
    case.once(Call::is_commit, move |case| {
        let writes = writes.clone();
        async move {
            let frozen = case.pid()?;
            kill_process(frozen, Signal::STOP)?;
            let aborted = case.run("abort").await;
            writes.set(case.wire.writes())?;
            kill_process(frozen, Signal::CONT)?;
            aborted?.exits(0).says("1 Cluster undone");
            Ok(())
        }
    });
    case.run("--lock-term 2s --request-timeout 2m").await?.exits(3).says("lost its lock");
    assert_eq!(Some(&case.wire.writes()), after_abort.get());
    until("the commit has landed", || async { case.wire.is_idle() }).await?;
    case.ensure_as_before().await
}

async fn the_source_alone_undoes_what_is_not_committed() -> Result<()> {
    for (then, named) in [("abort", true), ("move", false)] {
        let case = Case::new().await?;
        case.kill_at(is_copying).await?;
        case.hook(async |_, call| Ok(if call.side == Side::Target { Verdict::Reset } else { Verdict::Pass }));
        case.run("--retry-budget 1s").await?.exits(3).says("cannot reach the target");
        let run = if named {
            case.run("abort --retry-budget 1s").await?
        } else {
            case.run_alone("abort", Side::Source).await?
        };
        run.exits(0).says("the target was not seen");
        case.states().await?[0].ensure_same(&case.before()[0])?;

        case.wire.set_hook(None);
        case.run(then).await?.exits(0);
        if then == "abort" { case.ensure_as_before().await? } else { case.ensure_moved().await? }
    }
    Ok(())
}

async fn the_target_alone_finishes_what_is_committed() -> Result<()> {
    for named in [true, false] {
        let case = Case::new().await?;
        case.kill_at(|call| call.is(Side::Source, "DELETE", "/machines/")).await?;
        case.hook(async |_, call| Ok(if call.side == Side::Source { Verdict::Reset } else { Verdict::Pass }));
        assert_eq!(steps(&case.run_alone("status -o json", Side::Target).await?), ["alpha resume target"]);
        let run = if named {
            case.run("abort --retry-budget 1s").await?
        } else {
            case.run_alone("abort", Side::Target).await?
        };
        run.exits(0).says("the source was not seen");
        case.states().await?[1].ensure_same(&case.before()[0])?;

        case.wire.set_hook(None);
        case.run("abort").await?.exits(0);
        case.ensure_moved().await?;
    }
    Ok(())
}

async fn neither_side_alone_decides_what_needs_the_other() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(Call::is_commit).await?;
    case.run_alone("abort", Side::Source).await?.exits(3).says("cannot take it back");
    case.run_alone("abort", Side::Target).await?.exits(3).says("not known how far the move got");
    assert!(case.states().await?.iter().all(|side| side.0["Cluster/alpha"]["spec"]["paused"] == true));
    case.run("abort").await?.exits(0);
    case.ensure_moved().await
}

async fn an_unfinished_move_cannot_be_turned_around() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_copying).await?;
    let (writes, [from, to]) = (case.wire.writes(), case.kubeconfigs.each_ref().map(|path| path.display()));
    for command in ["move", "abort"] {
        case.run(&format!("{command} --from {to} --to {from}")).await?.exits(1).says("[unfinished-move]");
    }
    case.run_alone("abort", Side::Source).await?.exits(0);
    let reversed = case.bare_command(&format!("abort --from {to}"))?;
    let writes = writes.max(case.wire.writes());
    case.execute(reversed).await?.exits(1).says("[unfinished-move]");
    assert_eq!(case.wire.writes(), writes);
    Ok(())
}

async fn an_undo_leaves_a_namespace_that_someone_has_come_to_use() -> Result<()> {
    let case = Case::without_target_namespace(
        Lab::common().await?,
        [fleet::shared()?, fleet::cluster("alpha")?].concat(),
    )
    .await?;
    case.kill_at(is_copying).await?;
    case.target().create(&case.namespace, object("ServiceAccount/newcomer", &[])).await?;
    case.run("abort").await?.exits(0).says("now holds ServiceAccount");
    assert!(
        case.on_target(&format!("Namespace/{}", case.namespace)).await?["metadata"]["deletionTimestamp"]
            .is_null()
    );
    case.ensure_as_before().await
}

async fn a_signal_finishes_the_committed_and_undoes_the_rest() -> Result<()> {
    for signal in [Signal::INT, Signal::TERM] {
        let case = Case::with([fleet::cluster("beta")?, fleet::cluster("gamma")?].concat()).await?;
        let run = hold_beta_back(&case, signal, "--max-paused 2 -o json").await?.exits(1);
        assert_eq!(steps(&run), ["alpha moved target", "beta undone source", "gamma not-started source"]);
        let (before_undo, _) = run.stderr.split_once("beta: undo").context("beta was not undone")?;
        assert!(before_undo.contains("alpha: moved"), "{}", run.stderr);
        case.ensure_only_moved("alpha").await?;
    }
    Ok(())
}

async fn a_second_signal_or_the_grace_period_ends_it_at_once() -> Result<()> {
    for (flags, signals, words) in
        [("--grace-period 1h", 2, "second signal"), ("--grace-period 1s", 1, "grace-period ran out")]
    {
        let case = Case::new().await?;
        case.hook(async |_, call| {
            Ok(if call.is(Side::Source, "DELETE", "") { Verdict::reply(503, "") } else { Verdict::Pass })
        });
        let flags = format!("{flags} --lock-term 1s");
        let stop = async {
            for _ in 0..signals {
                let seen = case.wire.writes();
                until("it is still trying", || async {
                    case.wire
                        .calls()
                        .iter()
                        .any(|call| call.method == "DELETE" && call.write > Some(seen + 4))
                })
                .await?;
                case.signal(Signal::TERM)?;
            }
            Ok(())
        };
        tokio::try_join!(case.run(&flags), stop)?.0.exits(3).says(words).says("Stopped midway");
        case.wire.set_hook(None);
        case.run("").await?.exits(0);
        case.ensure_moved().await?;
    }
    Ok(())
}

async fn a_signal_early_in_a_second_run_undoes_what_the_first_left() -> Result<()> {
    let case = Case::new().await?;
    case.kill_at(is_copying).await?;
    case.once(|call| call.is(Side::Target, "GET", "/labmachines"), async |case| case.signal(Signal::TERM));
    case.run("").await?.exits(1);
    case.ensure_as_before().await
}

async fn an_abort_loses_to_a_commit_that_lands_after_it_has_read_the_journal() -> Result<()> {
    let case = Case::new().await?;
    case.hook(async |case, call| {
        Ok(if call.is_commit() { case.signal(Signal::KILL).map(|()| Verdict::Reset)? } else { Verdict::Pass })
    });
    assert!(case.run("--lock-term 1s").await?.was_killed());
    let commit = case.wire.calls().into_iter().find(Call::is_commit).context("it never tried to commit")?;
    let is_undoing = |call: &Call| call.write.is_some() && !call.path.contains("/leases");
    case.once(is_undoing, move |case| {
        let Call { method, path, body, .. } = commit.clone();
        async move { case.source().call(method, &path, "application/json", &body).await.map(drop) }
    });
    case.run("abort").await?.exits(0).says("0 Clusters undone, 1 finished");
    case.ensure_moved().await
}

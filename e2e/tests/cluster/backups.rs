//! `backup` and `--backup-to`. What concerns only files is tested beside that code.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Side, Verdict};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::case::{Case, is_deleting, object, with};
use crate::restores::NO_NODES;
use crate::run::Run;
use crate::sweeps::use_first_program;

crate::tests![
    a_backup_pauses_briefly_and_leaves_the_source_as_it_was,
    a_kill_at_any_write_is_put_right_by_the_next_run_or_by_abort,
    no_pause_only_reads_until_it_is_steady,
    a_backup_that_a_move_overtakes_replaces_nothing,
    an_unhealthy_cluster_is_saved_with_a_warning_and_nothing_is_an_error,
    a_move_saves_each_unit_before_its_commit,
];

pub async fn backup(case: &Case, arguments: &str) -> Result<Run> {
    case.run_alone(&format!("backup {arguments}"), Side::Source).await
}

fn saved(case: &Case, folder: &str, id: &str) -> Result<Value> {
    let file = format!("{}.yaml", id.replace('/', &format!("_{}_", case.namespace)));
    Ok(serde_json::from_slice(&std::fs::read(Path::new(folder).join(file))?)?)
}

async fn a_backup_pauses_briefly_and_leaves_the_source_as_it_was() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    let folder = &case.path("backup");
    backup(&case, &format!("{folder} --dry-run")).await?.exits(0);
    assert!(!Path::new(folder).exists());
    case.ensure_untouched().await?;

    case.run_alone(&format!("move --to-directory {folder}"), Side::Source)
        .await?
        .exits(0)
        .says("2 Clusters and 20 objects");
    assert!(case.wire.calls().iter().any(Call::is_pause));
    case.ensure_as_before().await?;
    let cluster = saved(&case, folder, "Cluster/alpha")?;
    assert!(cluster["spec"]["paused"] == true && !cluster.to_string().contains("capi-move"), "{cluster}");

    let writes = case.wire.writes();
    backup(&case, &format!("{folder} --cluster alpha")).await?.exits(1).says("another scope");
    assert_eq!(case.wire.writes(), writes);
    Ok(())
}

async fn a_kill_at_any_write_is_put_right_by_the_next_run_or_by_abort() -> Result<()> {
    let case = Case::new().await?;
    let flags = &format!("{} --lock-term 1s", case.path("backup"));
    for write in 0.. {
        case.kill_at_write(write);
        use_first_program(&case)?;
        if !backup(&case, flags).await?.was_killed() {
            assert!(write > 6);
            break;
        }
        if write % 2 == 0 {
            backup(&case, flags).await?.exits(0)
        } else {
            case.run("abort").await?.exits(0)
        };
        case.ensure_as_before().await?;
    }
    case.once(Call::is_pause, async |case| case.signal(Signal::KILL));
    assert!(backup(&case, flags).await?.was_killed());
    case.run("").await?.exits(0);
    case.ensure_moved().await
}

async fn no_pause_only_reads_until_it_is_steady() -> Result<()> {
    let case = Case::new().await?;
    let folder = &case.path("backup");
    let changing = |times: usize| {
        let seen = case.wire.calls().len();
        case.hook(move |case, call| async move {
            let is_listing = |call: &Call| call.path.ends_with("/labclusters");
            let listings = case.wire.calls()[seen..].iter().filter(|call| is_listing(call)).count();
            if is_listing(&call) && listings <= times {
                case.patch_source("LabCluster/alpha", json!({"spec": {"rack": listings}})).await?;
            }
            Ok(Verdict::Pass)
        });
    };
    changing(3);
    backup(&case, &format!("{folder} --no-pause")).await?.exits(0);
    assert!(
        saved(&case, folder, "LabCluster/alpha")?["spec"]["rack"] == 3
            && saved(&case, folder, "Cluster/alpha")?["spec"]["paused"] == true
    );
    changing(usize::MAX);
    backup(&case, &format!("{folder} --no-pause --pause-timeout 1s")).await?.exits(1).says("[steady]");
    assert_eq!(
        (saved(&case, folder, "LabCluster/alpha")?["spec"]["rack"].as_u64(), case.wire.writes()),
        (Some(3), 0)
    );
    Ok(())
}

/// The move is ours and is killed amid its deletes, or it is clusterctl's, which has no journal.
async fn a_backup_that_a_move_overtakes_replaces_nothing() -> Result<()> {
    for is_ours in [true, false] {
        let case = Case::new().await?;
        let (folder, from) = (&case.path("backup"), case.source().file("kubeconfig"));
        backup(&case, &format!("{folder} --no-pause")).await?.exits(0);
        // The backup goes past the wire, and is frozen from its first reading until the move has done its harm.
        let mut command =
            case.bare_command(&format!("backup {folder} --no-pause --from {}", from.display()))?;
        case.patch_source("Machine/alpha-cp/status", json!({"status": {"nodeRef": null}})).await?;
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let (mut log, mut said) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !said.contains("[provisioning]") {
            ensure!(log.read_line(&mut said).await? > 0, "{said}");
        }
        let pid = Pid::from_raw(child.id().unwrap() as i32).unwrap();
        kill_process(pid, Signal::STOP)?;
        if is_ours {
            case.kill_with("--skip-check provisioning", is_deleting).await?;
        } else {
            case.patch_source("Cluster/alpha", json!({"spec": {"paused": true}})).await?;
            case.force_delete(Side::Source, "LabMachine/alpha-cp").await?;
        }
        kill_process(pid, Signal::CONT)?;
        log.read_to_string(&mut said).await?;
        assert!(
            child.wait().await?.code() == Some(1) && said.contains("a move began while it was being read"),
            "{said}"
        );
        saved(&case, folder, "LabMachine/alpha-cp")?;
    }
    Ok(())
}

async fn an_unhealthy_cluster_is_saved_with_a_warning_and_nothing_is_an_error() -> Result<()> {
    let case = Case::with(vec![with(
        object("Machine/alpha-new", &["Cluster/alpha"]),
        &["spec", "clusterName"],
        "alpha",
    )])
    .await?;
    case.stop_controllers();
    let folder = &case.path("backup");
    backup(&case, &format!("{folder} --pause-timeout 1s"))
        .await?
        .exits(0)
        .says("[provisioning]")
        .says("[pause-ack]");
    saved(&case, folder, "Machine/alpha-new")?;
    backup(&case, &format!("{} -l tier=none", case.path("empty"))).await?.exits(1).says("nothing to save");
    case.ensure_as_before().await
}

async fn a_move_saves_each_unit_before_its_commit() -> Result<()> {
    let case = Case::with(fleet::cluster("beta")?).await?;
    let folder = &case.path("backup");
    case.run(&format!("--backup-to {}.zip", case.path("wrong"))).await?.exits(1);
    case.ensure_untouched().await?;
    let flags = &format!("--backup-to {folder} --max-paused 1");
    case.kill_with(flags, Call::is_commit).await?;
    assert!(
        saved(&case, folder, "Secret/alpha-ca").is_ok() && saved(&case, folder, "Secret/beta-ca").is_err()
    );
    case.run(flags).await?.exits(0);
    case.ensure_moved().await?;

    case.stop_audit("the moved Clusters run on the target beside those that are restored").await?;
    let source = case.kubeconfigs[0].display();
    case.execute(case.bare_command(&format!("restore {folder} --to {source} {NO_NODES}"))?).await?.exits(0);
    case.states().await?[0].ensure_same(&case.before()[0])
}

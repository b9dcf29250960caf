//! How many requests each command sends, and how many round trips it waits for one after another. Neither is timed.
//!
//! The wire holds every request until the program has nothing left to do but wait, and then answers them all. Each
//! such answer is one round trip.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use capi_move_e2e::fleet;
use capi_move_e2e::wire::{Call, Verdict};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::case::Case;
use crate::lab::Lab;
use crate::restores::NO_NODES;

crate::tests![
    no_command_outgrows_its_budget,
    no_command_lists_a_fleet_for_each_cluster,
    the_clusters_of_a_restore_share_one_reading
];

/// In this order, each finds what it needs. `FROM`, `TO`, `FOLDER` and `REPO` stand for the flags and the paths.
/// After each come the most requests, and the most round trips in sequence.
const BUDGETS: [(&str, usize, usize); 12] = [
    ("graph FROM", 52, 3),
    ("status FROM TO", 99, 13),
    ("move --dry-run FROM TO", 114, 5),
    ("backup FOLDER FROM", 126, 17),
    ("backup REPO FROM", 126, 17),
    ("drill FOLDER TO", 300, 53),
    ("restore FOLDER TO --hold", 180, 31),
    ("abort TO", 228, 44),
    ("move FROM TO", 450, 52),
    ("verify --against FOLDER TO --skip-check workload", 89, 8),
    ("backup FOLDER-2 --from TARGET --no-pause", 93, 6),
    ("restore REPO --to SOURCE", 145, 34),
];

/// For this many samples in a row, the program must be asleep and send nothing.
const QUIET_SAMPLES: usize = 10;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(3);

/// How many of these there are depends on the clock: the lock's renewals, and the probes of the fence and the server.
fn is_on_a_timer(call: &Call) -> bool {
    (call.method == "PATCH" && call.path.contains("/leases/"))
        || call.path.ends_with("/namespaces/kube-system")
}

fn counted(case: &Case) -> usize {
    case.wire.calls().iter().filter(|call| !is_on_a_timer(call)).count()
}

/// A thread that is only waiting for a core is not asleep.
fn is_asleep(case: &Case) -> bool {
    let threads =
        case.pid().ok().and_then(|pid| std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).ok());
    let sleeps = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") S "))
    };
    threads.is_some_and(|threads| threads.flatten().all(sleeps))
}

async fn until_quiet(case: &Case, held: &watch::Sender<()>) {
    let mut quiet = 0;
    while quiet < QUIET_SAMPLES {
        let before = held.receiver_count();
        sleep(SAMPLE_INTERVAL).await;
        let waits = before > 0 && held.receiver_count() == before && case.wire.unanswered() == before;
        quiet = if waits && is_asleep(case) { quiet + 1 } else { 0 };
    }
}

fn spelled_out(case: &Case, line: &str) -> String {
    let [source, target] = case.kubeconfigs.each_ref().map(|path| path.display().to_string());
    let skip = if line.starts_with("restore") { NO_NODES } else { "" };
    let words = [
        ("FROM", format!("--from {source}")),
        ("TO", format!("--to {target}")),
        ("SOURCE", source),
        ("TARGET", target),
        ("FOLDER", case.path("folder")),
        ("REPO", format!("--repo {}", case.path("repository"))),
    ];
    let spell = |word: &str| match words.iter().find(|(name, _)| word.starts_with(name)) {
        Some((name, spelled)) => word.replacen(name, spelled, 1),
        None => word.into(),
    };
    format!("{} {skip}", Vec::from_iter(line.split(' ').map(spell)).join(" "))
}

/// The requests and the round trips of a run that succeeds.
async fn count(case: &Arc<Case>, line: &str) -> Result<(usize, usize)> {
    let (held, before, mut round_trips) = (watch::Sender::new(()), counted(case), 0);
    let gate = held.clone();
    case.hook(move |_, call| {
        let answer = (!is_on_a_timer(&call)).then(|| gate.subscribe());
        async move {
            if let Some(mut answer) = answer {
                answer.changed().await?;
            }
            Ok(Verdict::Pass)
        }
    });
    let answer_in_rounds = async {
        loop {
            until_quiet(case, &held).await;
            round_trips += 1;
            held.send_replace(());
        }
    };
    let command = case.bare_command(&spelled_out(case, line))?;
    tokio::select! {
        run = case.execute(command) => drop(run?.exits(0)),
        () = answer_in_rounds => {}
    }
    case.wire.set_hook(None);
    Ok((counted(case) - before, round_trips))
}

/// On servers of its own, since other tests' policies and kinds would add requests.
async fn over_budget() -> Result<Vec<&'static str>> {
    let objects = [fleet::shared()?, fleet::cluster_with_workers("alpha")?].concat();
    let case = Case::on(Lab::private(Vec::new()).await?, objects).await?;
    case.stop_audit("a restore to the source makes a second manager").await?;
    let mut excess = Vec::new();
    for (line, most_requests, most_round_trips) in BUDGETS {
        let (requests, round_trips) = count(&case, line).await?;
        println!("{line}: {requests} requests, {round_trips} round trips");
        if requests > most_requests || round_trips > most_round_trips {
            excess.push(line);
        }
    }
    Ok(excess)
}

async fn no_command_outgrows_its_budget() -> Result<()> {
    let mut excess = over_budget().await?;
    // A stall of the proxy can split one round trip in two, and never joins two.
    if !excess.is_empty() {
        let again = over_budget().await?;
        excess.retain(|line| again.contains(line));
    }
    ensure!(
        excess.is_empty(),
        "{excess:?} took more than before, as printed above. If that is meant, raise BUDGETS."
    );
    Ok(())
}

async fn twelve_clusters() -> Result<Arc<Case>> {
    let clusters = (0..12).map(|number| fleet::cluster(&format!("c{number}"))).collect::<Result<Vec<_>>>()?;
    Case::on(Lab::private(Vec::new()).await?, [fleet::shared()?, clusters.concat()].concat()).await
}

async fn the_clusters_of_a_restore_share_one_reading() -> Result<()> {
    let case = twelve_clusters().await?;
    case.stop_audit("the source runs them too").await?;
    // Each write that loses to a controller's is followed by a read.
    case.stop_controllers();
    case.execute(case.bare_command(&spelled_out(&case, "backup FOLDER FROM --no-pause"))?).await?.exits(0);
    let before = case.wire.calls().len();
    let restore = case.bare_command(&spelled_out(&case, "restore FOLDER TO"))?;
    case.execute(restore).await?.exits(0).says("Restored 12 Clusters");
    let calls = case.wire.calls().split_off(before);
    let first_copy = calls.iter().position(|call| call.method == "POST" && call.path.ends_with("/machines"));
    let reads_exactly = |call: &&Call| {
        call.method == "GET" && call.path.contains("/machines") && !call.query.contains("NotOlderThan")
    };
    assert_eq!(
        calls[first_copy.context("no Machine was created")?..].iter().filter(reads_exactly).count(),
        1
    );
    Ok(())
}

/// That would cost the square of the fleet's size.
async fn no_command_lists_a_fleet_for_each_cluster() -> Result<()> {
    let case = twelve_clusters().await?;
    let lists_all_machines = |call: &&Call| {
        call.method == "GET"
            && call.path.ends_with("/machines")
            && !call.metadata_only
            && !call.query.contains("labelSelector")
    };
    let lines =
        ["backup FOLDER FROM", "drill FOLDER TO", "restore FOLDER TO --hold", "abort TO", "move FROM TO"];
    for line in lines {
        let before = case.wire.calls().len();
        let command = case.bare_command(&format!("{} --max-paused 2", spelled_out(&case, line)))?;
        case.execute(command).await?.exits(0);
        let listings = case.wire.calls()[before..].iter().filter(lists_all_machines).count();
        ensure!(listings <= 5, "`{line}` listed all Machines {listings} times");
    }
    case.ensure_moved().await
}

//! Keeps a standby of a followed fleet, and measures how soon a change arrives there, and the failover.

use std::time::{Duration, Instant};

use anyhow::Result;
use capi_move_e2e::follower::Follower;
use capi_move_e2e::measure::{cost, peak_memory_kib};
use capi_move_e2e::{id, program};
use serde_json::json;
use tokio::process::Command;
use tokio::time::sleep;

use crate::job::{KEY_FILE, NO_NODES, recipient};
use crate::stage::Stage;
use crate::{NAMESPACE, print_row};

const CHANGES: usize = 5;
const POLL: Duration = Duration::from_millis(100);
/// Nobody decides on a failover sooner, and by then the standby has seen the follower fall silent.
const HESITATION: Duration = Duration::from_secs(25);

pub async fn measure(stage: &Stage, flags: &[String]) -> Result<()> {
    stage.rewind().await?;
    let (source, target) = (&stage.source, &stage.target);
    source.note_change();
    target.note_change();
    let repository = source.file(&format!("repository-{:08x}", fastrand::u32(..)));
    let command = |arguments: String| {
        let mut command = Command::new(program()?);
        command.args(arguments.split(' ')).arg("--repo").arg(&repository);
        anyhow::Ok(command)
    };
    let (from, to) = (source.kubeconfig.display(), target.kubeconfig.display());
    let restore = format!("restore --identity {KEY_FILE} --to {to}");
    let follow = format!("backup --follow -A --from {from} --recipient {}", recipient()?);
    let follower = Follower::start(command(follow)?, source.file("follower.log"))?;
    follower.until_healthy().await?;

    let started = Instant::now();
    let standby =
        Follower::start(command(format!("{restore} --hold --follow"))?, target.file("standby.log"))?;
    let row = |what: &str, time: Duration| {
        let peak = peak_memory_kib(standby.pid()).unwrap_or_default() / 1024;
        println!("{what:44}  {:6.1} s  {peak:7} MiB", time.as_secs_f64());
    };
    standby.until_healthy().await?;
    row("the first copy", started.elapsed());

    let machines = source.list(NAMESPACE, "Machine").await?;
    let (mut slowest_edit, mut slowest_deletion) = (Duration::ZERO, Duration::ZERO);
    for machine in machines.iter().cycle().step_by(7).take(CHANGES) {
        let (metadata, value) = (&machine["metadata"], fastrand::u32(..).to_string());
        let started = Instant::now();
        source.patch(NAMESPACE, &id(machine), json!({"metadata": {"labels": {"changed": value}}})).await?;
        while target.object(NAMESPACE, &id(machine)).await?["metadata"]["labels"]["changed"] != value {
            sleep(POLL).await;
        }
        slowest_edit = slowest_edit.max(started.elapsed());

        let owned = json!({"name": "brief", "ownerReferences": metadata["ownerReferences"]});
        source.create(NAMESPACE, json!({"kind": "Secret", "metadata": owned})).await?;
        while target.get(NAMESPACE, "Secret/brief").await?.is_none() {
            sleep(POLL).await;
        }
        let started = Instant::now();
        source.delete(NAMESPACE, "Secret/brief").await?;
        while target.get(NAMESPACE, "Secret/brief").await?.is_some() {
            sleep(POLL).await;
        }
        slowest_deletion = slowest_deletion.max(started.elapsed());
    }
    row(&format!("the slowest of {CHANGES} edits"), slowest_edit);
    row(&format!("the slowest of {CHANGES} deletions"), slowest_deletion);

    drop(follower);
    sleep(HESITATION).await;
    let (measures, _) = stage.measure(cost(command(format!("{restore} {NO_NODES}"))?.args(flags))).await?;
    if !flags.is_empty() {
        eprint!("{}", measures.cost.log);
    }
    stage.ensure_holds(target, &stage.fleet).await?;
    print_row("failover", &measures, measures.cost.time);
    standby.stop().await
}

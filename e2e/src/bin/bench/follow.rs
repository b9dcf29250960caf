//! Follows a fleet into an encrypted folder, and measures the follower's memory and how soon it stores a change.

use std::time::{Duration, Instant};

use anyhow::Result;
use capi_move_e2e::follower::Follower;
use capi_move_e2e::measure::peak_memory_kib;
use capi_move_e2e::{id, program};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::sleep;

use crate::job::recipient;
use crate::stage::Stage;
use crate::{NAMESPACE, floor};

const CHANGES: usize = 10;

pub async fn measure(stage: &Stage, flags: &[String]) -> Result<()> {
    stage.rewind().await?;
    stage.source.note_change();
    let source = &stage.source;
    let machines: Vec<_> = source.list(NAMESPACE, "Machine").await?.iter().map(id).collect();
    let clusters: Vec<_> = source.list(NAMESPACE, "Cluster").await?.iter().map(id).collect();
    let mut command = Command::new(program()?);
    command.args(["backup", "--follow", "-A", "--keep-last=5", "--recipient", recipient()?]).args(flags);
    command.arg("--from").arg(source.file("kubeconfig")).arg("--repo").arg(source.file("repository"));

    let started = Instant::now();
    floor::list(stage).await?;
    let listing = started.elapsed();

    let follower = Follower::start(command, source.file("follower.log"))?;
    let row = async |what: &str, since: Instant, sent_before: u64| {
        let (seconds, sent) =
            (since.elapsed().as_secs_f64(), follower.metric("sent_bytes_total").await - sent_before);
        let peak = peak_memory_kib(follower.pid()).unwrap_or_default() / 1024;
        println!("{what:44}  {seconds:6.1} s  {:7} KiB  {peak:7} MiB", sent / 1024);
    };
    // Changes each of `ids`, and returns once the follower says that it has stored all that the source had then.
    let change = async |ids: &[String], place: &str, patch: Value| {
        let patches = stream::iter(ids)
            .map(async |id| source.patch(NAMESPACE, &format!("{id}{place}"), patch.clone()).await.map(drop));
        patches.buffer_unordered(8).try_collect::<()>().await
    };
    let stored = async |generations: u64| {
        while follower.metric("generations_total").await <= generations {
            sleep(Duration::from_millis(50)).await;
        }
    };
    let label = |value: usize| json!({"metadata": {"labels": {"changed": value.to_string()}}});
    let counts =
        async || (follower.metric("generations_total").await, follower.metric("sent_bytes_total").await);

    println!("{:44}      time         sent  peak memory", "");
    println!("{:44}  {:6.1} s", "the floor: one listing", listing.as_secs_f64());
    let started = Instant::now();
    stored(0).await;
    row("the first generation", started, 0).await;

    let (mut slowest, sent) = (Duration::ZERO, counts().await.1);
    for round in 0..CHANGES {
        follower.until_current().await?;
        let (generations, started) = (counts().await.0, Instant::now());
        change(&machines[round % machines.len()..][..1], "", label(round)).await?;
        stored(generations).await;
        slowest = slowest.max(started.elapsed());
    }
    follower.until_current().await?;
    row(&format!("the slowest of {CHANGES} changes, and what all sent"), Instant::now() - slowest, sent)
        .await;

    let (started, sent) = (Instant::now(), counts().await.1);
    change(&machines, "/status", json!({"status": {"phase": "Unknown"}})).await?;
    follower.until_current().await?;
    row("a new status for every Machine", started, sent).await;

    let sent = counts().await.1;
    change(&clusters, "", label(0)).await?;
    let started = Instant::now();
    follower.until_current().await?;
    row("a change to every Cluster, after the last", started, sent).await;

    source.kill_api_server();
    source.start_api_server().await?;
    let ((generations, sent), started) = (counts().await, Instant::now());
    change(&machines[..1], "", label(CHANGES)).await?;
    stored(generations).await;
    row("a change just after the API server's restart", started, sent).await;
    follower.stop().await?;

    source.kill_api_server();
    source.start_api_server().await?;
    let started = Instant::now();
    // A server refuses to list a kind until it has filled its cache.
    while floor::list(stage).await.is_err() {
        sleep(Duration::from_millis(100)).await;
    }
    println!("{:44}  {:6.1} s", "the floor: one listing after a restart", started.elapsed().as_secs_f64());
    Ok(())
}

//! A running `backup --follow`, seen through its metrics.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::plane::free_port;
use crate::until;

pub struct Follower {
    child: Child,
    port: u16,
    log: PathBuf,
}

impl Follower {
    /// `command` has every flag but the address of the metrics.
    pub fn start(mut command: Command, log: impl Into<PathBuf>) -> Result<Self> {
        let (port, log) = (free_port(), log.into());
        command.arg(format!("--metrics-address=127.0.0.1:{port}")).stdin(Stdio::null()).stdout(Stdio::null());
        Ok(Self { child: command.stderr(File::create(&log)?).kill_on_drop(true).spawn()?, port, log })
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap_or_default()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// The whole reply, or nothing while it does not listen.
    pub async fn get(&self, path: &str) -> String {
        let read = async {
            let (mut stream, mut reply) =
                (TcpStream::connect(("127.0.0.1", self.port)).await?, String::new());
            stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
            stream.read_to_string(&mut reply).await.map(|_| reply)
        };
        read.await.unwrap_or_default()
    }

    pub async fn metric(&self, name: &str) -> u64 {
        let (metrics, name) = (self.get("/metrics").await, format!("capi_move_backup_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap_or_default()
    }

    pub async fn until_metric(&self, name: &str, holds: impl Fn(u64) -> bool) -> Result<()> {
        until(name, || async { holds(self.metric(name).await) }).await.with_context(|| self.log())
    }

    pub async fn until_unhealthy(&self, words: &str) -> Result<()> {
        let waited = until("it is unhealthy", || async { self.get("/healthz").await.contains(words) }).await;
        let health = self.get("/healthz").await;
        waited.with_context(|| format!("expected {words:?} in {health}\n{}", self.log()))
    }

    pub async fn until_healthy(&self) -> Result<()> {
        until("it is healthy", || async { self.get("/healthz").await.contains(" 200 ") })
            .await
            .with_context(|| self.log())
    }

    /// Returns once it says that the repository has the source's state of a moment after this call.
    pub async fn until_current(&self) -> Result<()> {
        let now = std::time::UNIX_EPOCH.elapsed()?.as_secs();
        self.until_metric("last_success_timestamp_seconds", |time| time > now + 1).await
    }

    /// As Kubernetes ends a pod.
    pub async fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_raw(self.pid() as i32).context("it has ended")?, Signal::TERM)?;
        let status = self.child.wait().await?;
        ensure!(status.success(), "{status}: {}", self.log());
        Ok(())
    }
}

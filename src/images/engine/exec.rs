//! Runs a program in a container.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bollard::Docker;
use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use bytes::Bytes;
use futures::stream::LocalBoxStream;
use futures::{Stream, TryStreamExt};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tracing::{debug, trace};

use super::{REQUEST_TIMEOUT, patiently};

/// Far above any listing. It bounds the progress that `ctr` 2 prints for as long as it imports.
const MOST_OUTPUT: usize = 8 << 20;

pub struct Exit {
    pub code: i64,
    pub stdout: String,
    pub stderr: String,
}

impl Exit {
    /// Its stdout, if it succeeded.
    pub fn success(self) -> Result<String> {
        // The engine's complaint about a program that cannot start comes on stdout.
        let last_line = [&self.stderr, &self.stdout].into_iter().find_map(|text| text.trim().lines().last());
        ensure!(self.code == 0, "exit code {}: {}", self.code, last_line.unwrap_or("no output"));
        Ok(self.stdout)
    }
}

pub async fn run(
    docker: &Docker,
    container: &str,
    command: &[&str],
    stdin: Option<LocalBoxStream<'_, Result<Bytes>>>,
) -> Result<Exit> {
    trace!("{container}: {}", command.join(" "));
    // No terminal: the engine would scan the input for its detach keys.
    let config = ExecConfig {
        cmd: Some(command.iter().map(|&word| word.into()).collect()),
        attach_stdin: Some(stdin.is_some()),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..ExecConfig::default()
    };
    let id = docker.create_exec(container, config).await?.id;
    let StartExecResults::Attached { output, input } = docker.start_exec(&id, None).await? else {
        bail!("the engine did not attach to the program");
    };
    // Both at once, or each side could wait for the other to read.
    let mut printed = pin!(collect(output));
    let (stdout, stderr) = tokio::select! {
        printed = &mut printed => printed,
        fed = feed(stdin, input) => {
            fed?;
            patiently(async { anyhow::Ok(printed.await) }).await?
        }
    };
    let code = timeout(REQUEST_TIMEOUT, exit_code(docker, &id)).await;
    let code = code.map_err(|_| anyhow!("the stream was cut short, and the program still runs"))??;
    Ok(Exit { code, stdout, stderr })
}

/// The end of the output does not mean that the program has ended, let alone well.
async fn exit_code(docker: &Docker, id: &str) -> Result<i64> {
    loop {
        let state = docker.inspect_exec(id).await?;
        if state.running != Some(true) {
            return state.exit_code.context("the engine gives no exit code");
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// A broken pipe is no error here: the program's own words and exit code say more.
async fn feed(
    chunks: Option<LocalBoxStream<'_, Result<Bytes>>>,
    mut stdin: impl AsyncWrite + Unpin,
) -> Result<()> {
    let Some(mut chunks) = chunks else { return Ok(()) };
    while let Some(chunk) = chunks.try_next().await? {
        if let Err(error) = patiently(async { anyhow::Ok(stdin.write_all(&chunk).await) }).await? {
            debug!("the program stopped reading: {error}");
            break;
        }
    }
    // Dropping it would not do, since it is half of a socket.
    let _ = stdin.shutdown().await;
    Ok(())
}

/// Stdout and stderr, up to their end or to where the connection broke.
async fn collect(
    mut output: impl Stream<Item = Result<LogOutput, bollard::errors::Error>> + Unpin,
) -> (String, String) {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while let Ok(Some(chunk)) = output.try_next().await {
        let kept = if matches!(chunk, LogOutput::StdErr { .. }) { &mut stderr } else { &mut stdout };
        if kept.len() < MOST_OUTPUT {
            kept.extend_from_slice(&chunk.into_bytes());
        }
    }
    (String::from_utf8_lossy(&stdout).into(), String::from_utf8_lossy(&stderr).into())
}

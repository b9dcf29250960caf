//! Runs `capi-move` and the config's commands, with their output in a log file.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::Config;

const LINES_QUOTED: usize = 15;

/// Runs one of the config's commands against a cluster.
pub async fn shell(config: &Config, script: &str, kubeconfig: &Path, log: &Path) -> Result<()> {
    let mut command = Command::new("sh");
    command.args(["-c", script]).env("KUBECONFIG", kubeconfig);
    expect_exit(0, config, &mut command, log).await.with_context(|| format!("`{}` failed", script.trim()))
}

pub async fn expect_exit(code: i32, config: &Config, command: &mut Command, log: &Path) -> Result<()> {
    let variables = config.variables.keys().filter_map(|name| Some((name, config.variable(name)?)));
    let file = File::create(log)?;
    command.envs(variables).current_dir(&config.folder).kill_on_drop(true);
    let status = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).status().await?;
    let printed = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    let lines: Vec<_> = printed.lines().collect();
    let last = lines[lines.len().saturating_sub(LINES_QUOTED)..].join("\n  ");
    ensure!(status.code() == Some(code), "{status}, not {code}; {} ends:\n  {last}", log.display());
    Ok(())
}

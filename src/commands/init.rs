//! `--init-command`: installs the providers on the target, and waits for them. It has to be safe to repeat.

use std::env::{join_paths, split_paths};
use std::ffi::OsString;
use std::io::{Write, stderr};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use humantime::format_duration;
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::api::{Api, Fault};
use crate::check::{Check, compatibility, installation};
use crate::discover::{self, Denied, workload};
use crate::execute::Session;
use crate::flags::Options;
use crate::model::content::some_of;
use crate::model::saved::Provider;
use crate::model::{Kind, Object, capi};

const INTERVAL: Duration = Duration::from_millis(500);

/// Polls until `lack` finds nothing, or returns what it still finds after `limit`.
pub async fn outlast(
    limit: Duration,
    mut lack: impl AsyncFnMut() -> Result<Option<String>>,
) -> Result<Option<String>> {
    let (started, mut said) = (Instant::now(), String::new());
    loop {
        match lack().await? {
            Some(lack) if started.elapsed() < limit => {
                if said != lack {
                    info!("waiting, since {lack}");
                }
                said = lack;
            }
            outcome => return Ok(outcome),
        }
        sleep(INTERVAL).await;
    }
}

/// The providers of a source, which must not be the target.
pub async fn providers_of(source: &Api, target: &Api) -> Result<Vec<Provider>> {
    let (from, to) = tokio::try_join!(discover::identity(source), discover::identity(target))?;
    if from == to {
        bail!(compatibility::same_cluster());
    }
    let inventory = Denied::default().or_empty(discover::inventory(source).await)?;
    Ok(inventory.iter().flatten().map(Provider::of).collect())
}

/// Runs --init-command against the kubeconfig in `secret`, or else against that of --to.
pub async fn run_command(options: &Options, providers: &[Provider], secret: Option<&Object>) -> Result<()> {
    let Some(command) = &options.init_command else { return Ok(()) };
    // Only its owner can read it, and it goes when the command has ended.
    let mut first = NamedTempFile::with_prefix("capi-move-kubeconfig-")?;
    let mut files = vec![first.path().to_owned()];
    match (secret, &options.to_context) {
        (Some(secret), _) => first.write_all(&workload::kubeconfig_in(secret)?.0)?,
        // In a list of files, the first one's current context counts.
        (None, Some(context)) => {
            write!(first, "{}", json!({"apiVersion": "v1", "kind": "Config", "current-context": context}))?
        }
        (None, None) => files.clear(),
    }
    if secret.is_none() {
        let default = || std::env::home_dir().map(|home| home.join(".kube/config").into_os_string());
        let given = |list: Option<OsString>| list.filter(|list| !list.is_empty());
        let list =
            given(options.to.clone()).or_else(|| given(std::env::var_os("KUBECONFIG"))).or_else(default);
        files.extend(list.iter().flat_map(split_paths));
    }
    info!("running the init command");
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(command).env("KUBECONFIG", join_paths(files)?).stdin(Stdio::null()).stdout(stderr());
    shell.env("CAPI_MOVE_PROVIDERS", installation::init_flags(providers).join(" "));
    let status = shell.kill_on_drop(true).status().await.context("cannot run the init command")?;
    // Its last line may have no end.
    let _ = writeln!(stderr());
    ensure!(
        status.success(),
        "the init command ended with {status}, and nothing has moved; put it right and run this again"
    );
    Ok(())
}

/// Waits for the Deployments of the providers. The move then waits for their kinds and webhooks.
pub async fn await_providers(options: &Options, session: &Session, target: &Api) -> Result<()> {
    if session.skips(Check::Provider) {
        return Ok(());
    }
    let lack = outlast(options.provider_timeout, async || {
        let deployments = match target.list(&Kind::built_in::<Deployment>(), None, capi::PROVIDER).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => Vec::new(),
            listed => listed?,
        };
        let down: Vec<_> =
            deployments.iter().filter(|one| !capi::condition_is(one, "Available", "True")).collect();
        Ok((!down.is_empty())
            .then(|| format!("{} is not available", some_of(down.iter().map(|one| &one.key)))))
    });
    match lack.await? {
        Some(lack) => {
            let message =
                format!("after {}, {lack} on the target", format_duration(options.provider_timeout));
            bail!(
                Check::Provider.error(message, "see why its pods do not start, or raise --provider-timeout")
            )
        }
        None => Ok(()),
    }
}

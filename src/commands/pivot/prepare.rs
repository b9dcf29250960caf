//! Makes a workload cluster fit to be a management cluster.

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
use tracing::{info, warn};

use crate::api::{Api, Fault};
use crate::check::{Check, readiness};
use crate::discover::{self, workload};
use crate::execute::Session;
use crate::flags::{Options, Pivot};
use crate::images::{self, Wanted};
use crate::model::content::some_of;
use crate::model::{Key, Kind, Object, capi};

const INTERVAL: Duration = Duration::from_millis(500);

/// Polls until `lack` finds nothing, or returns what it still finds after `limit`.
async fn outlast(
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

/// Returns the Cluster once it has its infrastructure reference and its kubeconfig.
pub async fn await_cluster(
    pivot: &Pivot,
    options: &Options,
    session: &Session,
    source: &Api,
    key: &Key,
) -> Result<Object> {
    let read = async || {
        let clusters = discover::clusters(source, Some(&key.namespace)).await?.unwrap_or_default();
        clusters.into_iter().find(|cluster| &cluster.key == key).with_context(|| format!("{key} has gone"))
    };
    let mut looks = 0;
    let lack = outlast(pivot.provider_timeout, async || {
        let cluster = read().await?;
        looks += 1;
        Ok(
            if !cluster.at("/spec/infrastructureRef").is_object() && cluster.at("/spec/topology").is_object()
            {
                Some(format!("{key} has no spec.infrastructureRef yet"))
            } else if !options.has_target() && workload::secret_of(source, key).await?.is_none() {
                Some(format!("{key} has no kubeconfig Secret yet"))
            } else {
                None
            },
        )
    });
    if let Some(lack) = lack.await? {
        let message = format!("after {}, {lack}", format_duration(pivot.provider_timeout));
        bail!(
            Check::Provisioning
                .error(message, "see what its controllers say, or raise --provider-timeout")
                .unskippable()
        );
    }
    // A node that comes later would lack the images. The move itself refuses what is still not ready.
    let limit =
        options.limits.wait_ready.max(if looks > 1 { pivot.provider_timeout } else { Duration::ZERO });
    outlast(limit, async || {
        let mut objects = discover::all_of(source, "machines.cluster.x-k8s.io", Some(&key.namespace))
            .await?
            .unwrap_or_default();
        objects.retain(|machine| capi::cluster_name(machine) == Some(&key.name));
        objects.insert(0, read().await?);
        let mut objects: Vec<_> =
            objects.iter().map(|object| object.of_kind(&session.table.attach(&object.kind))).collect();
        objects.retain(|object| !session.skips_for(Check::Provisioning, &object.key));
        Ok(objects.iter().find_map(|object| {
            Some(format!(
                "{} is still provisioning: {}",
                object.key,
                readiness::provisioning(object, readiness::Activity::Running)?
            ))
        }))
    })
    .await?;
    read().await
}

pub async fn load_images(
    pivot: &Pivot,
    options: &Options,
    session: &Session,
    source: &Api,
    cluster: &Object,
) -> Result<()> {
    if pivot.image.is_empty() && pivot.optional_image.is_empty() {
        return Ok(());
    }
    let on_docker = match cluster.at("/spec/infrastructureRef/kind").as_str() {
        Some("DockerCluster") => true,
        Some("DevCluster") => {
            let all = discover::all_of(
                source,
                "devclusters.infrastructure.cluster.x-k8s.io",
                Some(&cluster.key.namespace),
            )
            .await?;
            let is_own = |infrastructure: &&Object| {
                cluster.at("/spec/infrastructureRef/name") == infrastructure.key.name.as_str()
            };
            all.iter().flatten().find(is_own).is_some_and(|own| own.at("/spec/backend/docker").is_object())
        }
        _ => false,
    };
    if !on_docker {
        warn!(
            "{} does not run on Docker, so no image is loaded; its nodes must be able to pull them",
            cluster.key
        );
        return Ok(());
    }
    let (images, optional, cluster) =
        (pivot.image.clone(), pivot.optional_image.clone(), cluster.key.name.clone());
    let wanted =
        Wanted { cluster, images, optional, pull: pivot.pull, dry_run: options.dry_run, ..Wanted::default() };
    images::load(&wanted, &session.recorder).await
}

/// Runs --init-command against the kubeconfig in `secret`, or else against that of --to.
pub async fn initialize(pivot: &Pivot, options: &Options, secret: Option<&Object>) -> Result<()> {
    let Some(command) = &pivot.init_command else { return Ok(()) };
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
pub async fn await_providers(pivot: &Pivot, session: &Session, target: &Api) -> Result<()> {
    if session.skips(Check::Provider) {
        return Ok(());
    }
    let lack = outlast(pivot.provider_timeout, async || {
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
            let message = format!("after {}, {lack} on the target", format_duration(pivot.provider_timeout));
            bail!(
                Check::Provider.error(message, "see why its pods do not start, or raise --provider-timeout")
            )
        }
        None => Ok(()),
    }
}

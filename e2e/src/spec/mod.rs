//! The self-hosted spec. It knows clusters only by their kubeconfigs, so the same steps run on
//! the lab and on real providers.

mod census;
mod commands;
mod config;
mod dump;
mod kinds;
mod observe;
mod rest;
mod suite;
mod template;
mod trial;
mod witness;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures::future::join_all;
use futures::{FutureExt, TryFutureExt};

pub use self::census::Census;
pub use self::commands::shell;
pub use self::config::{Config, Flavour};
pub use self::kinds::Kinds;
pub use self::observe::Disturbed;
pub use self::suite::{Suite, write_junit};
pub use self::trial::{Side, Trial};
use crate::remote::{Remote, core};

#[derive(Clone)]
pub struct Options {
    pub artifacts: PathBuf,
    /// Where each cluster gets a folder for what must not be published.
    pub secrets: PathBuf,
    /// Leaves the clusters running.
    pub keep: bool,
}

/// Runs every flavour side by side. `disaster` destroys the bootstrap cluster and puts an empty
/// one behind its kubeconfig; without it nothing is backed up or restored.
pub async fn run(
    config: &Config,
    options: &Options,
    disaster: Option<impl Future<Output = Result<()>>>,
) -> Result<Vec<Suite>> {
    let start = |flavour: &Flavour| {
        Ok((Trial::new(config, flavour, &flavour.name, options)?, Suite::new(&flavour.name)))
    };
    let mut runs = config.flavours.iter().map(start).collect::<Result<Vec<_>>>()?;

    join_all(runs.iter_mut().map(async |(trial, suite)| {
        suite.step("create the workload cluster", trial.create()).await;
        suite.step("pivot, and see no rollout", trial.pivot()).await;
        suite.step("dump the resources", trial.dump("self-hosted", Side::Workload)).await;
        suite.step("move back, and see no rollout", trial.move_back()).await;
        if disaster.is_some() {
            suite.step("back up", trial.back_up()).await;
        }
    }))
    .await;

    if let Some(disaster) = disaster {
        // A flavour that failed has no backup, and the disaster would orphan its servers.
        let all_saved = runs.iter().all(|(_, suite)| suite.has_passed());
        let replaced =
            replace_bootstrap(config, options, disaster).map_err(|error| format!("{error:#}")).shared();
        join_all(runs.iter_mut().map(async |(trial, suite)| {
            let replaced = replaced.clone().map_err(anyhow::Error::msg);
            suite.step_if(all_saved, "replace the management cluster", replaced).await;
            suite.step_if(all_saved, "restore, and see no rollout", trial.restore()).await;
        }))
        .await;
    }

    let finish = async |(trial, mut suite): (Trial, Suite)| {
        if !suite.has_passed() {
            trial.dump_what_answers("failed").await;
        }
        if options.keep || !suite.always("clean up", trial.clean_up()).await {
            let (name, folder) = (&trial.name, trial.private.display());
            println!("{name} is left as it is. Its kubeconfig and any backup are in {folder}");
        }
        suite
    };
    Ok(join_all(runs.into_iter().map(finish)).await)
}

async fn replace_bootstrap(
    config: &Config,
    options: &Options,
    disaster: impl Future<Output = Result<()>>,
) -> Result<()> {
    let identity = async || {
        let system =
            Remote::connect(&config.kubeconfig).await?.get(&core("Namespace"), "", "kube-system").await?;
        anyhow::Ok(system.unwrap_or_default()["metadata"]["uid"].take())
    };
    let old = identity().await?;
    disaster.await?;
    ensure!(identity().await? != old, "the kubeconfig still reaches the old management cluster");
    shell(config, &config.init_command, &config.kubeconfig, &options.artifacts.join("init.log")).await
}

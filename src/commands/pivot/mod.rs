//! `pivot`: makes a Cluster manage itself. Every step before the move is safe to repeat.

mod prepare;

use anyhow::{Context, Result, anyhow};
use futures::future::OptionFuture;
use tracing::warn;

use super::census::Census;
use super::login::Login;
use super::moving::Mover;
use super::stash::{self, forget_stashes, with_stashed_target};
use super::{Connections, Need, init, parts, preflight};
use crate::discover::workload;
use crate::execute::Session;
use crate::flags::{Options, Pivot};
use crate::journal::Journal;
use crate::journal::lock::Held;
use crate::model::Key;
use crate::model::capi::CLUSTER;
use crate::record_file::RecordFile;
use crate::report::Outcome;

pub async fn pivot(pivot: &Pivot, options: &Options, session: &Session) -> Result<Outcome> {
    options.take_over.record.iter().try_for_each(|path| RecordFile::ensure_writable(path))?;
    let connections = Connections::open(options, session, Need::Always).await?;
    let mut connections = with_stashed_target(options, session, connections).await?;
    let (source, namespace) = (connections.source()?.clone(), connections.part.namespace.clone());
    let key = Key::new(CLUSTER, &namespace, options.scope.cluster.first().context("give --cluster")?);
    let parts = parts::on_source(options, session, &connections).await?;

    let is_here = parts.iter().any(|part| part.has_clusters);
    let begun = !Journal::stored(&source, &namespace).await?.is_empty();
    if is_here && (!begun || connections.target.is_none()) {
        let prepare = async {
            let cluster = prepare::await_cluster(options, session, &source, &key).await?;
            if !options.has_target() {
                let found =
                    workload::secret_of(&source, &key).await?.context("its kubeconfig Secret has gone")?;
                workload::kubeconfig_in(&found).map_err(|error| anyhow!("{error:#}; give --to"))?;
                let login = Login::new(&source, &key, found);
                (connections.target, connections.login) =
                    (Some(login.connect(options, session).await?), Some(login));
            }
            let target = connections.target()?;
            let providers = init::providers_of(&source, target).await?;
            prepare::load_images(pivot, options, session, &source, &cluster).await?;
            if options.dry_run {
                return Ok(None);
            }
            if options.init_command.is_some() {
                preflight::gitops::before_installing(session, Some(&source), target, &[cluster]).await?;
            }
            // Each of these steps may outlast a token.
            let secret = || OptionFuture::from(connections.login.as_ref().map(|login| login.read()));
            init::run_command(options, &providers, secret().await.as_ref()).await?;
            init::await_providers(options, session, target).await?;
            Ok(secret().await)
        };
        if let Some(secret) = session.until_stopped(prepare).await? {
            stash::keep(&source, &key, &secret).await?;
        }
    }
    let mover = Mover { options, session, connections: &connections };
    let census = Census::new(options, session, &connections);
    let moving = census.around(mover.each(parts));
    let following = connections
        .login
        .as_ref()
        .zip(connections.target.as_ref())
        .map(|(login, target)| login.follow(target));
    let moved = tokio::select! {
        moved = moving => moved,
        Some(never) = OptionFuture::from(following) => match never {},
    };
    if let Some(login) = &connections.login
        && session.has_stopped_midway()
    {
        warn!(
            "if the kubeconfig of {} holds a token that expires, as on EKS, give the next run --to with one of your own",
            login.cluster
        );
    }
    if !options.dry_run && !moved.as_ref().is_err_and(|error| error.is::<Held>()) {
        forget_stashes(options, &connections).await;
    }
    moved
}

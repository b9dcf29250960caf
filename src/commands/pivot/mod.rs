//! `pivot`: makes a Cluster manage itself. Every step before the move is safe to repeat.

mod prepare;

use anyhow::{Context, Result, anyhow, bail};

use super::connections::connect;
use super::moving::move_part;
use super::stash::{self, forget_stashes, with_stashed_target};
use super::{Connections, Need, parts};
use crate::api::Side;
use crate::check::compatibility;
use crate::discover::{self, workload};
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
            let cluster = prepare::await_cluster(pivot, options, session, &source, &key).await?;
            let mut secret = None;
            if !options.has_target() {
                let found =
                    workload::secret_of(&source, &key).await?.context("its kubeconfig Secret has gone")?;
                let (_, endpoint) =
                    workload::kubeconfig_in(&found).map_err(|error| anyhow!("{error:#}; give --to"))?;
                (connections.target, secret) =
                    (Some(connect(options, session, Side::Target, endpoint).await?), Some(found));
            }
            let target = connections.target()?;
            let (from, to) = tokio::try_join!(discover::identity(&source), discover::identity(target))?;
            if from == to {
                bail!(compatibility::same_cluster());
            }
            prepare::load_images(pivot, options, session, &source, &cluster).await?;
            if !options.dry_run {
                prepare::initialize(pivot, options, secret.as_ref()).await?;
                prepare::await_providers(pivot, session, target).await?;
            }
            Ok(secret.filter(|_| !options.dry_run))
        };
        if let Some(secret) = session.until_stopped(prepare).await? {
            stash::keep(&source, &key, &secret).await?;
        }
    }
    let moved = parts::each(options, session, &connections, parts, async |part| {
        move_part(options, session, part).await
    })
    .await;
    if !options.dry_run && !moved.as_ref().is_err_and(|error| error.is::<Held>()) {
        forget_stashes(options, &connections).await;
    }
    moved
}

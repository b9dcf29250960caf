//! Makes a workload cluster fit to be a management cluster.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use humantime::format_duration;
use tracing::warn;

use crate::api::Api;
use crate::check::{Check, readiness};
use crate::commands::init::outlast;
use crate::discover::{self, workload};
use crate::execute::Session;
use crate::flags::{Options, Pivot};
use crate::images::{self, Wanted};
use crate::model::{Key, Object, capi};

/// Returns the Cluster once it has its infrastructure reference and its kubeconfig.
pub async fn await_cluster(options: &Options, session: &Session, source: &Api, key: &Key) -> Result<Object> {
    let read = async || {
        let clusters = discover::clusters(source, Some(&key.namespace)).await?.unwrap_or_default();
        clusters.into_iter().find(|cluster| &cluster.key == key).with_context(|| format!("{key} has gone"))
    };
    let mut looks = 0;
    let lack = outlast(options.provider_timeout, async || {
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
        let message = format!("after {}, {lack}", format_duration(options.provider_timeout));
        bail!(
            Check::Provisioning
                .error(message, "see what its controllers say, or raise --provider-timeout")
                .unskippable()
        );
    }
    // A node that comes later would lack the images. The move itself refuses what is still not ready.
    let limit =
        options.limits.wait_ready.max(if looks > 1 { options.provider_timeout } else { Duration::ZERO });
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

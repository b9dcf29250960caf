//! Reads a workload cluster through its kubeconfig Secret.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::{Node, Pod};

use crate::api::{Api, Limits};
use crate::check::workload::Workload;
use crate::kubeconfig::{self, Endpoint};
use crate::model::Side;
use crate::model::{Key, Kind, Object, capi, text};

/// How many workload clusters are read at a time.
pub const SIDE_BY_SIDE: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn kubeconfig_in(secret: &Object) -> Result<(Vec<u8>, Endpoint)> {
    let bytes = BASE64_STANDARD.decode(text(secret.at("/data/value"))).unwrap_or_default();
    let endpoint = kubeconfig::self_contained(&bytes);
    Ok((bytes, endpoint.with_context(|| format!("cannot use the kubeconfig in {}", secret.key))?))
}

pub async fn secret_of(management: &Api, cluster: &Key) -> Result<Option<Object>> {
    Ok(management.get(&Kind::secret(), &capi::kubeconfig_of(cluster)).await?)
}

/// With `timeout`, a cluster that does not answer is tried again for that long.
pub async fn read(management: &Api, cluster: &Key, timeout: Duration) -> Result<Workload> {
    let secret = secret_of(management, cluster).await?;
    let api = connect(secret.as_ref(), management.client.limits(), timeout).await?;
    let nodes = api.list(&Kind::built_in::<Node>(), None, "").await?;
    Ok(Workload::of(&nodes, &api.list(&Kind::built_in::<Pod>(), Some("kube-system"), "").await?))
}

/// One lost packet must not pass for a cluster that cannot be reached, so it is tried for a while.
pub async fn nodes(secret: Option<&Object>, limits: Limits) -> Result<Vec<Object>> {
    let api = connect(secret, limits, limits.retry_budget.min(TIMEOUT / 2)).await?;
    Ok(api.list(&Kind::built_in::<Node>(), None, "").await?)
}

async fn connect(secret: Option<&Object>, limits: Limits, retry_budget: Duration) -> Result<Arc<Api>> {
    let endpoint = kubeconfig_in(secret.context("it has no kubeconfig Secret")?)?.1;
    let limits = Limits { retry_budget, request_timeout: limits.request_timeout.min(TIMEOUT), ..limits };
    Api::new(Side::Workload, endpoint, limits).await
}

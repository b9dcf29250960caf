//! The kinds that the stand-in serves.

use anyhow::Result;
use futures::future::try_join_all;
use kube::api::{ApiResource, GroupVersionKind};
use serde_json::Value;

use crate::fleet;
use crate::remote::{Remote, core};

/// `DevCluster` has the name and the `spec.backend` of the Docker provider's kind, by which a
/// pivot knows that the nodes are containers.
const BEYOND_THE_TEMPLATES: [&str; 3] = ["DevCluster", "DevClusterTemplate", "LabControlPlaneTemplate"];

pub fn kind(name: &str) -> ApiResource {
    let group = match name {
        "Secret" | "ConfigMap" => return core(name),
        _ if name.starts_with("LabControlPlane") => "controlplane.cluster.x-k8s.io",
        _ if name.starts_with("Lab") || name.starts_with("Dev") => "infrastructure.cluster.x-k8s.io",
        _ => "cluster.x-k8s.io",
    };
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1beta2", name))
}

pub fn crds() -> Result<Vec<Value>> {
    let more = BEYOND_THE_TEMPLATES.into_iter().map(|name| fleet::crd(&kind(name).group, name));
    fleet::crds()?.into_iter().map(Ok).chain(more).collect()
}

/// What `clusterctl init` is to the real providers. The controllers start once the CRDs are there.
pub async fn install(cluster: &Remote) -> Result<()> {
    try_join_all(crds()?.iter().map(|crd| cluster.apply("", crd, false))).await.map(drop)
}

//! Finds a cluster's nodes by the labels that kind and the Docker provider share.

use anyhow::{Result, ensure};
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};

use crate::images::engine::Engine;

const CLUSTER_LABEL: &str = "io.x-k8s.kind.cluster";
const ROLE_LABEL: &str = "io.x-k8s.kind.role";

/// Load balancers and external etcd have other roles, and no containerd.
const NODE_ROLES: [&str; 2] = ["control-plane", "worker"];

/// In the order of their names. `only` is empty for all.
pub async fn find(engine: &Engine, cluster: &str, only: &[String]) -> Result<Vec<ContainerSummary>> {
    let mut nodes = engine.containers(format!("{CLUSTER_LABEL}={cluster}")).await?;
    nodes.retain(|container| {
        let role = container.labels.as_ref().and_then(|labels| labels.get(ROLE_LABEL));
        role.is_some_and(|role| NODE_ROLES.contains(&role.as_str()))
    });
    nodes.sort_by(|one, other| name(one).cmp(name(other)));
    ensure!(
        !nodes.is_empty(),
        "the engine at {} has no nodes of a cluster {cluster:?}; check the name, and the Docker context",
        engine.address
    );

    let names: Vec<_> = nodes.iter().map(name).collect();
    let unknown: Vec<_> = only.iter().map(String::as_str).filter(|wanted| !names.contains(wanted)).collect();
    ensure!(
        unknown.is_empty(),
        "cluster {cluster} has no node {}; its nodes are {}",
        unknown.join(" and no "),
        names.join(", ")
    );
    nodes.retain(|node| only.is_empty() || only.iter().any(|wanted| wanted == name(node)));

    let stopped: Vec<_> = (nodes.iter().filter(|node| node.state != Some(State::RUNNING)))
        .map(|node| format!("{} ({})", name(node), node.state.unwrap_or(State::EMPTY)))
        .collect();
    ensure!(
        stopped.is_empty(),
        "not every node of cluster {cluster} is running: {}; start it, or choose the others with --nodes",
        stopped.join(", ")
    );
    Ok(nodes)
}

/// Its own name; the others, with a slash inside, are links to it.
pub fn name(container: &ContainerSummary) -> &str {
    let mut names = container.names.iter().flatten().map(|name| name.trim_start_matches('/'));
    names.find(|name| !name.contains('/')).or(container.id.as_deref()).unwrap_or_default()
}

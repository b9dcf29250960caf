//! A pivot deletes the Secret that tells it where the target is. A copy stays on the source
//! until the pivot ends, so that a later run can find the target with no local file.

use anyhow::Result;
use serde_json::json;
use tracing::{debug, warn};

use crate::api::{Api, Error, Fault, Side, UnknownFields};
use crate::cli::args::Options;
use crate::commands::Connections;
use crate::commands::connections::connect;
use crate::discover::workload;
use crate::execute::Session;
use crate::model::capi::CLUSTER;
use crate::model::managers::OUR_MANAGER;
use crate::model::{Key, Kind, Object};
use crate::report::Outcome;

const LABEL: &str = "capi-move/pivot";
const PREFIX: &str = "capi-move-pivot.";

fn key_for(cluster: &Key) -> Key {
    Kind::secret().key(&cluster.namespace, &format!("{PREFIX}{}", cluster.name))
}

pub async fn keep(source: &Api, cluster: &Key, kubeconfig: &Object) -> Result<()> {
    let Key { namespace, name, .. } = key_for(cluster);
    let metadata = json!({"name": name, "namespace": namespace, "labels": {LABEL: "1"}});
    let stash = Object::new(&Kind::secret(), json!({ "metadata": metadata, "data": kubeconfig.at("/data") }));
    match source.create(&stash, OUR_MANAGER, UnknownFields::Refuse).await {
        Err(error) if error.fault == Fault::AlreadyExists => {}
        created => return Ok(created.map(drop)?),
    }
    if let Some(earlier) = source.get(&stash.kind, &stash.key).await? {
        let renew = |now: &Object| {
            (now.at("/data") != stash.at("/data")).then(|| json!({ "data": stash.at("/data") }))
        };
        source.edit(&earlier, renew).await?;
    }
    Ok(())
}

pub async fn forget(source: &Api, cluster: &Key) {
    let forget = async {
        if let Some(stash) = source.get(&Kind::secret(), &key_for(cluster)).await? {
            source.delete(&stash).await?;
        }
        Ok::<_, Error>(())
    };
    forget.await.unwrap_or_else(|error| warn!("{error}; it holds a kubeconfig, so delete it"));
}

/// The stashes of the namespace that the flags can mean, each with its Cluster.
async fn stashes(options: &Options, connections: &Connections) -> Vec<(Key, Object)> {
    let namespace = &connections.part.namespace;
    let Some(source) =
        connections.source.as_ref().filter(|_| !options.has_target() && !options.scope.all_namespaces)
    else {
        return Vec::new();
    };
    // The command's own first read reports a source that does not answer.
    let found =
        source.list(&Kind::secret(), Some(namespace), LABEL).await.inspect_err(|error| debug!("{error}"));
    let meant = |name: &&str| {
        options.scope.cluster.is_empty() || options.scope.cluster.iter().any(|given| given == name)
    };
    let cluster = |stash: &Object| {
        Some(Key::new(CLUSTER, namespace, stash.key.name.strip_prefix(PREFIX).filter(meant)?))
    };
    found.unwrap_or_default().into_iter().filter_map(|stash| Some((cluster(&stash)?, stash))).collect()
}

/// With no --to, the target is that of the pivot which is under way, if there is just one.
pub async fn with_stashed_target(
    options: &Options,
    session: &Session,
    mut connections: Connections,
) -> Result<Connections> {
    let found = session.until_stopped(async { Ok(stashes(options, &connections).await) }).await?;
    if let [(_, stash)] = found.as_slice() {
        connections.target =
            Some(connect(options, session, Side::Target, workload::kubeconfig_in(stash)?.1).await?);
    }
    Ok(connections)
}

/// After an `abort` that has left nothing to finish.
pub async fn forget_stashes(options: &Options, connections: &Connections, outcome: Outcome) {
    if let Some(source) =
        connections.source.as_ref().filter(|_| outcome <= Outcome::Done && connections.target.is_some())
    {
        for (cluster, _) in stashes(options, connections).await {
            forget(source, &cluster).await;
        }
    }
}

//! A pivot deletes the Secret that tells it where the target is. A copy stays on the source
//! until the pivot ends, so that a later run can find the target with no local file.

use anyhow::Result;
use futures::FutureExt;
use serde_json::json;
use tracing::{debug, info, warn};

use crate::api::{Api, Error, Fault, UnknownFields};
use crate::commands::Connections;
use crate::commands::login::Login;
use crate::discover;
use crate::execute::Session;
use crate::flags::Options;
use crate::journal::Journal;
use crate::model::capi::CLUSTER;
use crate::model::managers::OUR_MANAGER;
use crate::model::{Key, Kind, Object};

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

/// The stashes of the namespace that `--cluster` can mean, each with its Cluster.
async fn stashes(options: &Options, connections: &Connections) -> Vec<(Key, Object)> {
    let (Some(source), namespace) = (&connections.source, &connections.part.namespace) else {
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
    if options.has_target() || options.scope.all_namespaces {
        return Ok(connections);
    }
    if let [(cluster, stash)] =
        session.until_stopped(stashes(options, &connections).map(Ok)).await?.as_slice()
    {
        let login = Login::new(connections.source()?, cluster, stash.clone());
        (connections.target, connections.login) = (Some(login.connect(options, session).await?), Some(login));
    }
    Ok(connections)
}

/// Removes the stashes whose Clusters are seen to be at rest on one side. Any other may be
/// the only way into a Cluster that is paused on itself.
pub async fn forget_stashes(options: &Options, connections: &Connections) {
    let Some(source) = connections.source.as_ref().filter(|source| !source.client.is_down()) else {
        return;
    };
    for (cluster, stash) in stashes(options, connections).await {
        let holds = async |api: &Api| {
            let clusters = discover::clusters(api, Some(&cluster.namespace)).await?.unwrap_or_default();
            Ok::<_, Error>(clusters.iter().any(|found| found.key == cluster))
        };
        let is_settled =
            async |api: &Api| Journal::stored(api, &cluster.namespace).await.map(|stored| stored.is_empty());
        let forget = async {
            let at_rest = is_settled(source).await?
                && match &connections.target {
                    _ if holds(source).await? => true,
                    Some(target) => {
                        !target.client.is_down() && is_settled(target).await? && holds(target).await?
                    }
                    None => false,
                };
            if at_rest { source.delete(&stash).await.map(|_| true) } else { Ok(false) }
        };
        match forget.await {
            Ok(true) => {}
            Ok(false) => info!("{} stays on the source until the pivot has ended", stash.key),
            Err(error) => {
                warn!("{error}; {} holds a kubeconfig, so delete it once the pivot has ended", stash.key)
            }
        }
    }
}

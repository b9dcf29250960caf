//! Finds the Clusters of a backup on a management cluster, under any name.

use std::collections::{BTreeSet, HashMap};

use super::{CLUSTERS, Denied, clusters, kinds, readable};
use crate::api::{Api, Error, Fault, Side};
use crate::check::identity::Identity;
use crate::model::{Key, Kind, Object, Snapshot, authorities};

/// Each of the `wanted` Clusters of `saved` with what is the same Cluster there. `places` are where they are to go.
pub async fn find(
    api: &Api,
    saved: &Snapshot,
    wanted: &BTreeSet<Key>,
    places: &BTreeSet<Key>,
) -> Result<Vec<(Key, Object)>, Error> {
    let mut denied = Denied::default();
    let (mut found, is_all) = denied.or_empty(all(api, CLUSTERS).await)?;
    if !is_all {
        for namespace in BTreeSet::from_iter(wanted.iter().map(|cluster| &cluster.namespace)) {
            let listed = clusters(api, Some(namespace)).await;
            // A user of the target may be allowed only the namespace that --to-namespace names.
            found.extend(
                if api.side == Side::Target { denied.or_empty(listed)? } else { listed? }
                    .into_iter()
                    .flatten(),
            );
        }
    }
    found.retain(|cluster| !places.contains(&cluster.key));
    let is_original = |cluster: &mut Object| {
        let own = saved.get(&cluster.key).filter(|own| wanted.contains(&own.key));
        own.is_some_and(|own| api.side == Side::Source || own.uid() == cluster.uid())
    };
    let mut twins: Vec<_> = found.extract_if(.., is_original).map(|twin| (twin.key.clone(), twin)).collect();
    if found.is_empty() {
        return Ok(twins);
    }

    let machines = denied.or_empty(all(api, "machines.cluster.x-k8s.io").await)?.0;
    let (ours, mut theirs) =
        (Identity::all(saved), Identity::all(&found.iter().cloned().chain(machines).collect()));
    let by_server: HashMap<_, _> = (ours.iter().filter(|(key, _)| wanted.contains(key)))
        .flat_map(|(key, own)| own.servers.iter().map(move |server| (server, (key, own))))
        .collect();
    for cluster in found {
        let Some(mut identity) = theirs.remove(&cluster.key) else { continue };
        let Some(&(key, own)) = identity.servers.iter().find_map(|server| by_server.get(server)) else {
            continue;
        };
        // Two that the backup has side by side are two.
        if key != &cluster.key && ours.contains_key(&cluster.key) {
            continue;
        }
        identity.authority = match api.get(&Kind::secret(), &authorities::secret_of(&cluster.key, "ca")).await
        {
            // It has the same servers, and nothing shows that it is another.
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => own.authority.clone(),
            secret => secret?.as_ref().map(authorities::digest),
        };
        twins.extend(own.is(&identity).then(|| (key.clone(), cluster)));
    }
    Ok(twins)
}

/// Those that can be read, and whether that is all of them.
async fn all(api: &Api, resource: &str) -> Result<(Vec<Object>, bool), Error> {
    let Some(definition) = kinds::named(api, resource).await? else { return Ok((Vec::new(), true)) };
    readable(api, &definition.kind).await.map(|(objects, failed)| (objects, failed.is_empty()))
}

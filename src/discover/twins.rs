//! Finds the Clusters of a backup, or of the source, on another management cluster under any name.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{CLUSTERS, Denied, all_of, cluster_kind, clusters, kinds, readable};
use crate::api::{Api, Error, Fault};
use crate::check::identity::{self, Identity};
use crate::check::{Check, Finding};
use crate::model::Side;
use crate::model::{Key, Kind, Object, Snapshot, authorities, capi};
use crate::sync::try_all;

const MACHINES: &str = "machines.cluster.x-k8s.io";

/// Each of the `wanted` Clusters of `saved` with what is the same Cluster there. `places` are where they are to go.
pub async fn find(
    api: &Api,
    saved: &Snapshot,
    wanted: &BTreeSet<Key>,
    places: &BTreeSet<Key>,
) -> Result<Vec<(Key, Object)>, Error> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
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

    let machines = denied.or_empty(all(api, MACHINES).await)?.0;
    let (ours, mut theirs) =
        (Identity::all(saved), Identity::all(&found.iter().cloned().chain(machines).collect()));
    let by_server: HashMap<_, _> = (ours.iter().filter(|(key, _)| wanted.contains(key)))
        .flat_map(|(key, own)| own.servers.iter().map(move |server| (server, (key, own))))
        .collect();
    let mut alike = Vec::new();
    for cluster in found {
        let Some(identity) = theirs.remove(&cluster.key) else { continue };
        let Some(&(key, own)) = identity.servers.iter().find_map(|server| by_server.get(server)) else {
            continue;
        };
        // Two that the backup has side by side are two.
        if key != &cluster.key && ours.contains_key(&cluster.key) {
            continue;
        }
        alike.push((key, own, cluster, identity));
    }
    let digests = digests(api, alike.iter().map(|(_, _, cluster, _)| &cluster.key)).await?;
    for (key, own, cluster, mut identity) in alike {
        // If it may not be read, nothing shows that one with the same servers is another.
        identity.authority = digests.get(&cluster.key).unwrap_or(&own.authority).clone();
        if own.is(&identity) {
            twins.push((key.clone(), cluster));
        }
    }
    Ok(twins)
}

/// Why each of the `wanted` Clusters of `saved` must not run elsewhere.
pub async fn on_old_source(api: &Api, saved: &Snapshot, wanted: &BTreeSet<Key>) -> Vec<Finding> {
    against_old_source(find(api, saved, wanted, &BTreeSet::new()).await)
}

/// The same for one Cluster under its own name, which takes no listing.
pub async fn original_on_old_source(api: &Api, cluster: &Key) -> Vec<Finding> {
    let read = async {
        let Some(kind) = cluster_kind(api).await? else { return Ok(Vec::new()) };
        Ok(Vec::from_iter(api.get(&kind, cluster).await?.map(|original| (cluster.clone(), original))))
    };
    against_old_source(read.await)
}

/// A source that cannot be read may run them all.
fn against_old_source(twins: Result<Vec<(Key, Object)>, Error>) -> Vec<Finding> {
    match twins {
        Ok(twins) => {
            twins.iter().map(|(key, twin)| identity::two_managers(key, twin, Side::Source)).collect()
        }
        Err(error) => {
            let message = format!("cannot tell whether the old source still manages these Clusters: {error}");
            vec![Check::TwoManagers.error(message, "if it is gone for good, leave out --from")]
        }
    }
}

/// Each of `originals` that the target runs too, with what it is there.
pub async fn running_too(
    source: &Api,
    target: &Api,
    originals: Vec<Object>,
) -> Result<Vec<(Object, Object)>, Error> {
    if originals.is_empty() {
        return Ok(Vec::new());
    }
    let namespaces: BTreeSet<_> = originals.iter().map(|cluster| cluster.key.namespace.as_str()).collect();
    let mut running = in_reach(target, CLUSTERS, &namespaces).await?;
    // With the same UID it is the same object, on a cluster that was given as both sides.
    let uids: HashSet<_> = originals.iter().map(Object::uid).collect();
    running.retain(|cluster| !capi::is_paused(cluster) && !uids.contains(cluster.uid()));
    if running.is_empty() {
        return Ok(Vec::new());
    }
    let machines =
        tokio::try_join!(in_reach(source, MACHINES, &namespaces), in_reach(target, MACHINES, &namespaces))?;
    let ours = Identity::all(&originals.iter().cloned().chain(machines.0).collect());
    let theirs = Identity::all(&running.iter().cloned().chain(machines.1).collect());

    let mut alike = Vec::new();
    for original in &originals {
        for other in &running {
            let (Some(own), Some(its)) = (ours.get(&original.key), theirs.get(&other.key)) else { continue };
            if original.key == other.key || !own.servers.is_disjoint(&its.servers) {
                alike.push(((original, own), (other, its)));
            }
        }
    }
    let (on_source, on_target) = tokio::try_join!(
        digests(source, alike.iter().map(|((original, _), _)| &original.key)),
        digests(target, alike.iter().map(|(_, (other, _))| &other.key))
    )?;

    let mut twins = Vec::new();
    for ((original, own), (other, its)) in alike {
        let both = on_source.get(&original.key).cloned().zip(on_target.get(&other.key).cloned());
        let (one, another) = both.unwrap_or_default();
        let own = Identity { servers: own.servers.clone(), authority: one };
        let its = Identity { servers: its.servers.clone(), authority: another };
        if own.is(&its) || (original.key == other.key && own.may_be(&its)) {
            twins.push((original.clone(), other.clone()));
        }
    }
    twins.dedup_by_key(|(original, _)| original.key.clone());
    Ok(twins)
}

/// Those of every namespace, or else of these. Under `--to-namespace` two namespaces would go by one name.
async fn in_reach(
    api: &Api,
    resource: &'static str,
    namespaces: &BTreeSet<&str>,
) -> Result<Vec<Object>, Error> {
    let mut denied = Denied::default();
    if api.renaming().is_none() {
        let (found, _) = denied.or_empty(all(api, resource).await)?;
        if denied.0.is_empty() {
            return Ok(found);
        }
    }
    let mut found = Vec::new();
    for namespace in namespaces {
        found.extend(denied.or_empty(all_of(api, resource, Some(namespace)).await)?.into_iter().flatten());
    }
    Ok(found)
}

/// The digest of each Cluster's CA if it has one. A Cluster is left out if RBAC hides that.
async fn digests(
    api: &Api,
    clusters: impl Iterator<Item = &Key>,
) -> Result<HashMap<Key, Option<String>>, Error> {
    let read =
        async |cluster: &Key| match api.get(&Kind::secret(), &authorities::secret_of(cluster, "ca")).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => Ok(None),
            secret => Ok(Some((cluster.clone(), secret?.as_ref().map(authorities::digest)))),
        };
    let found = try_all(BTreeSet::from_iter(clusters).into_iter().map(read)).await?;
    Ok(found.into_iter().flatten().collect())
}

/// Those that can be read, and whether that is all of them.
async fn all(api: &Api, resource: &'static str) -> Result<(Vec<Object>, bool), Error> {
    let read = async {
        let Some(kind) = kinds::kind_named(api, resource).await? else { return Ok((Vec::new(), true)) };
        readable(api, &kind).await.map(|(objects, failed)| (objects, failed.is_empty()))
    };
    api.common.recently(resource, read).await
}

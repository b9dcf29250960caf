//! The first look at the source: all that might move.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use futures::future::join_all;

use super::{Denied, inventory, kinds};
use crate::api::Api;
use crate::model::capi::{self, CLUSTER, CLUSTER_CLASS};
use crate::model::{Catalog, Key, Kind, Object, Snapshot, text};

pub struct Source {
    pub catalog: Catalog,
    pub inventory: Option<Vec<Object>>,
    pub snapshot: Snapshot,
    /// The Clusters of every other namespace.
    pub elsewhere: Vec<Object>,
    pub denied: Denied,
}

impl Source {
    pub async fn read(api: &Api, namespace: &str) -> Result<Self> {
        let mut denied = Denied::default();
        let (catalog, inventory) = tokio::join!(kinds::labelled(api), inventory(api));
        let (catalog, inventory) = (denied.or_empty(catalog)?, denied.or_empty(inventory)?);
        if catalog.named(CLUSTER).is_none() && denied.0.is_empty() {
            bail!(
                "the source at {} has no Cluster CRD with the label {}, so it is not a management \
                 cluster that clusterctl set up; check --from, or label the CRDs of all its providers",
                api.server(),
                capi::CLUSTERCTL
            );
        }

        let secret = Kind::secret();
        let provider_namespaces: BTreeSet<_> = (inventory.iter().flatten())
            .filter(|provider| text(provider.at("/type")) == "InfrastructureProvider")
            .map(|provider| provider.key.namespace.as_str())
            .filter(|&other| other != namespace)
            .collect();
        let listings = (catalog.kinds())
            .map(|kind| (kind, Some(namespace).filter(|_| !kind.is(CLUSTER))))
            .chain(provider_namespaces.into_iter().map(|other| (&secret, Some(other))));
        let (mut snapshot, mut elsewhere) = (Snapshot::default(), Vec::new());
        for listing in join_all(listings.map(|(kind, namespace)| api.list(kind, namespace, ""))).await {
            let is_elsewhere = |object: &Object| object.is(CLUSTER) && object.key.namespace != namespace;
            let (clusters, objects): (Vec<_>, Vec<_>) =
                denied.or_empty(listing)?.into_iter().partition(is_elsewhere);
            elsewhere.extend(clusters);
            snapshot.extend(objects);
        }

        let mut source = Self { catalog, inventory, snapshot, elsewhere, denied };
        let classes = source.snapshot.of(CLUSTER).filter_map(capi::class_of).collect();
        source.fetch_from_other_namespaces(api, namespace, classes).await?;
        let templates = source.snapshot.of(CLUSTER_CLASS).flat_map(capi::references).collect();
        source.fetch_from_other_namespaces(api, namespace, templates).await?;
        Ok(source)
    }

    pub async fn fetch_from_other_namespaces(
        &mut self,
        api: &Api,
        namespace: &str,
        keys: BTreeSet<Key>,
    ) -> Result<()> {
        let reads = (keys.iter())
            .filter(|key| key.namespace != namespace && self.snapshot.get(key).is_none())
            .filter_map(|key| Some(api.get(self.catalog.kind_of(key)?, key)));
        for read in join_all(reads).await {
            self.snapshot.extend(self.denied.or_empty(read)?);
        }
        Ok(())
    }
}

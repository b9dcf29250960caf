//! Reads the two clusters. Nothing here changes either.

pub mod admission;
mod controllers;
mod definitions;
pub mod everywhere;
pub mod gitops;
mod guessed;
mod inventory;
pub mod kinds;
mod lister;
pub mod others;
mod owners;
pub mod probes;
mod source;
mod survey;
mod target;
mod traces;
pub mod twins;
mod viewer;
pub mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use definitions::Definitions;
use futures::future::try_join_all;
pub use inventory::inventory;
pub use owners::OutsideOwners;
use serde_json::Value;
pub use source::{Source, not_managing};
pub use survey::Survey;
pub use target::Target;
pub use traces::traces;
pub use viewer::{Focus, Viewer};

use crate::api::{Api, Error, Fault};
use crate::journal::Journal;
use crate::model::Side;
use crate::model::rules::Trait;
use crate::model::table::Table;
use crate::model::{Catalog, Kind, Object, capi, text};

const CLUSTERS: &str = "clusters.cluster.x-k8s.io";

#[derive(Debug, thiserror::Error)]
#[error("cannot reach the {side} at {server}")]
pub struct Unreachable {
    side: Side,
    server: String,
}

/// What tells one cluster from another, whatever address it is reached by.
pub async fn identity(api: &Api) -> Result<String> {
    let (side, server) = (api.side, api.client.server());
    let system = match namespace(api, "kube-system").await {
        Err(error) if error.fault.is_transient() => return Err(error).context(Unreachable { side, server }),
        read => read.with_context(|| format!("cannot use the {side} at {server}"))?,
    };
    Ok(system.with_context(|| format!("the {} has no kube-system namespace", api.side))?.uid().into())
}

pub async fn namespace(api: &Api, name: &str) -> Result<Option<Object>, Error> {
    let kind = Kind::namespace();
    api.get(&kind, &kind.key("", name)).await
}

/// The objects of a kind of Cluster API's, or `None` where it is not installed.
pub async fn all_of(
    api: &Api,
    resource: &str,
    namespace: Option<&str>,
) -> Result<Option<Vec<Object>>, Error> {
    match kinds::kind_named(api, resource).await? {
        Some(kind) => api.list(&kind, namespace, "").await.map(Some),
        None => Ok(None),
    }
}

pub async fn clusters(api: &Api, namespace: Option<&str>) -> Result<Option<Vec<Object>>, Error> {
    all_of(api, CLUSTERS, namespace).await
}

pub async fn cluster_kind(api: &Api) -> Result<Option<Arc<Kind>>, Error> {
    kinds::kind_named(api, CLUSTERS).await
}

/// Those of a namespace, or of all that can be read.
pub async fn readable_clusters(api: &Api, namespace: Option<&str>) -> Result<Vec<Object>, Error> {
    let Some(kind) = cluster_kind(api).await? else { return Ok(Vec::new()) };
    match namespace {
        Some(_) => api.list(&kind, namespace, "").await,
        None => Ok(readable(api, &kind).await?.0),
    }
}

/// The kinds that move by their CRDs' labels, and those that the table or a flag includes and are `wanted`.
pub async fn catalog(api: &Api, table: &Table, wanted: fn(&Kind) -> bool) -> Result<Catalog, Error> {
    let (mut catalog, served) = tokio::try_join!(kinds::movable(api), kinds::served(api))?;
    let is_added = |kind: &Kind| kind.is_ruled(Trait::Included) && wanted(kind);
    let added = served
        .kinds
        .iter()
        .filter(|kind| is_added(&table.attach(kind)) && catalog.definition(kind).is_none());
    let added = try_join_all(added.map(|kind| kinds::define_served(api, kind))).await?;
    catalog.extend(added);
    Ok(catalog.under(table))
}

/// The namespaces that have an object which moves though no Cluster owns it, or that cannot be read and so may.
pub async fn namespaces_with_roots(api: &Api, table: &Table) -> Result<Vec<String>, Error> {
    let catalog = catalog(api, table, |kind| kind.is_ruled(Trait::Root)).await?;
    let listings =
        catalog.kinds().filter(|kind| kind.namespaced && !kind.is_ruled(Trait::Left)).flat_map(|kind| {
            let all = kind.moves || kind.moves_hierarchy || kind.is_ruled(Trait::Root);
            let selectors: &[&str] = if all { &[""] } else { &[capi::MOVE, capi::MOVE_HIERARCHY] };
            selectors.iter().map(move |labels| {
                everywhere::list(api, kind, |request| {
                    api.pages::<Value>(request.selector(labels).metadata_only())
                })
            })
        });
    let mut namespaces = Vec::new();
    for found in try_join_all(listings).await? {
        namespaces.extend(
            found.listings.iter().flatten().map(|object| text(&object["metadata"]["namespace"]).into()),
        );
        namespaces.extend(found.failed.into_keys());
    }
    Ok(namespaces)
}

/// Those of every namespace that can be read, and why each of the others cannot.
async fn readable(api: &Api, kind: &Arc<Kind>) -> Result<(Vec<Object>, BTreeMap<String, String>), Error> {
    let found = everywhere::list(api, kind, |request| api.objects(kind, request)).await?;
    let failed = found.failed.into_iter().map(|(namespace, error)| (namespace, error.to_string()));
    Ok((found.listings.concat(), failed.collect()))
}

/// For `-A`: all Clusters that can be read, and the namespaces that may have others.
pub async fn all_clusters(api: &Api) -> Result<(Vec<Object>, Vec<String>)> {
    let kind = cluster_kind(api).await?.with_context(|| not_managing(api))?;
    let (clusters, failed) = readable(api, &kind).await?;
    Ok((clusters, failed.into_keys().collect()))
}

/// Why the Clusters of a namespace may not be whole, if a move or a restore has a journal there.
pub async fn work_under_way(api: &Arc<Api>, namespace: &str) -> Result<Option<String>> {
    let journal = Journal::new(api, namespace, Journal::stored(api, namespace).await?, &Arc::default())?;
    let Some(header) = journal.header() else { return Ok(None) };
    let may_split = header.may_split_clusters(&identity(api).await?);
    Ok(may_split.then(|| format!("it has an unfinished {}, so its Clusters may not be whole", header.noun())))
}

/// Collects the reads that RBAC refused, so that all of them can be reported at once.
#[derive(Default)]
pub struct Denied(pub Vec<Error>);

impl Denied {
    pub fn or_empty<T: Default>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        match result {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                self.0.push(error);
                Ok(T::default())
            }
            result => result,
        }
    }
}

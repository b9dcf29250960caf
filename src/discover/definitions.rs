//! What a follower must know of the source beside its objects: the kinds that move, and the providers.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use super::{Source, catalog, inventory};
use crate::api::Api;
use crate::model::capi::CLUSTER;
use crate::model::saved::{Origin, Provider};
use crate::model::table::Table;
use crate::model::{Catalog, Kind, Object};

pub struct Definitions {
    pub catalog: Catalog,
    /// Where the infrastructure providers keep their Secrets.
    pub provider_namespaces: BTreeSet<String>,
    providers: Vec<Provider>,
    /// As far as RBAC lets on.
    namespaces: Vec<Object>,
}

impl Definitions {
    pub async fn read(api: &Arc<Api>, table: &Table) -> Result<Self> {
        let (catalog, inventory) = tokio::try_join!(catalog(api, table, |_| true), inventory(api))?;
        table.ensure_rows_fit(&Vec::from_iter(catalog.kinds()))?;
        let mut source = Source { catalog, inventory, ..Source::default() };
        for kind in source.catalog.kinds().filter(|kind| !kind.namespaced) {
            source.snapshot.extend(source.denied.or_empty(api.list(kind, None, "").await)?);
        }
        source.find_controllers(api).await?;
        let provider_namespaces = source.provider_namespaces().into_iter().map(Into::into).collect();
        let namespaces = source.denied.or_empty(api.list(&Kind::namespace(), None, "").await)?;
        Ok(Self { provider_namespaces, providers: source.providers(), namespaces, catalog: source.catalog })
    }

    pub fn has_clusters(&self) -> bool {
        self.catalog.named(CLUSTER).is_some()
    }

    pub fn describe(&self, origin: &Origin) -> Origin {
        let kinds = self.catalog.kinds().map(|kind| (**kind).clone()).collect();
        let mut origin = Origin { providers: self.providers.clone(), kinds, ..origin.clone() };
        for namespace in &self.namespaces {
            origin.note_labels(namespace);
        }
        origin
    }
}

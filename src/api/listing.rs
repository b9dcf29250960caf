//! Listings, from the store itself or from the API server's cache.

use std::collections::HashMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::warn;

use super::{Api, Error, Fault, Request};
use crate::model::{Kind, Object, marks, packing};
use crate::sync::Locked;

const PAGE_SIZE: &str = "200";
const RESTARTS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// As the store has it now. Unless the server and its etcd are recent, it decodes every
    /// object of the kind in the namespace for this, whatever the selector.
    Exact,
    /// From the server's cache, and no older than any object of the kind that this client has
    /// read or written. It comes in one page, since many servers page only from the store.
    Cached,
}

/// By resource, the newest version that a reply has shown. A cache is sure to reach such a
/// version, but not a list's own, which may come from a write to another kind.
#[derive(Default)]
pub(super) struct Floors {
    newest: HashMap<String, u64>,
    cache_failed: bool,
}

impl Floors {
    pub(super) fn note(&mut self, object: &Object) {
        if let (Ok(version), false) = (object.resource_version().parse(), object.key.name.is_empty()) {
            let newest = self.newest.entry(object.kind.resource()).or_default();
            *newest = (*newest).max(version);
        }
    }

    fn of(&self, kind: &Kind) -> Option<u64> {
        self.newest.get(&kind.resource()).copied().filter(|&version| version > 0 && !self.cache_failed)
    }
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    // Required, though it may be null: a gateway's `{}` must not pass for an empty list.
    #[serde(deserialize_with = "Option::deserialize", bound = "T: Deserialize<'de>")]
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default, rename = "continue")]
    next: String,
}

/// Packed as it is parsed, so that no page is ever whole as a tree.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct Packed(Value);

impl From<Value> for Packed {
    fn from(mut object: Value) -> Self {
        packing::pack(&mut object);
        Self(object)
    }
}

#[derive(Deserialize)]
struct Outline {
    metadata: Ties,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Ties {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    labels: Value,
    annotations: Map<String, Value>,
    owner_references: Value,
}

impl Api {
    /// Whether any reply so far has held an object of this kind.
    pub fn has_seen(&self, kind: &Kind) -> bool {
        self.floors.locked().newest.contains_key(&kind.resource())
    }

    pub async fn pages<T: DeserializeOwned>(&self, request: Request) -> Result<Vec<T>, Error> {
        let first = request.query("limit", PAGE_SIZE);
        let (mut request, mut items, mut restarts) = (first.clone(), Vec::new(), 0);
        loop {
            match self.send::<Page<T>>(&request).await {
                Ok(page) => {
                    items.extend(page.items.into_iter().flatten());
                    if page.metadata.next.is_empty() {
                        return Ok(items);
                    }
                    request = first.clone().query("continue", page.metadata.next);
                }
                Err(error) if error.fault == Fault::Expired && restarts < RESTARTS => {
                    warn!("retrying: {error}");
                    (request, items, restarts) = (first.clone(), Vec::new(), restarts + 1);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// With no namespace, lists them all.
    pub async fn list(
        &self,
        kind: &Arc<Kind>,
        namespace: Option<&str>,
        labels: &str,
    ) -> Result<Vec<Object>, Error> {
        self.objects(kind, Request::list(kind, namespace).selector(labels), Freshness::Exact).await
    }

    pub async fn objects(
        &self,
        kind: &Arc<Kind>,
        request: Request,
        freshness: Freshness,
    ) -> Result<Vec<Object>, Error> {
        let items = self.items(kind, request, freshness).await?;
        Ok(items.into_iter().map(|Packed(item)| self.received(kind, item)).collect())
    }

    /// The same, or `None` if there are more than `most`.
    pub async fn few(
        &self,
        kind: &Arc<Kind>,
        request: Request,
        freshness: Freshness,
        most: usize,
    ) -> Result<Option<Vec<Object>>, Error> {
        let request = request.query("limit", most.to_string());
        let Page { metadata, items } = match self.cached(kind, &request, freshness).await {
            Some(page) => page,
            None => self.send(&request).await?,
        };
        let objects = items.into_iter().flatten().map(|Packed(item)| self.received(kind, item));
        Ok(metadata.next.is_empty().then(|| objects.collect()))
    }

    /// Objects with only what ties them to others: names, labels, owners and our marks.
    pub async fn outlines(
        &self,
        kind: &Arc<Kind>,
        request: Request,
        freshness: Freshness,
    ) -> Result<Vec<Object>, Error> {
        let items: Vec<Outline> = self.items(kind, request.metadata_only(), freshness).await?;
        let outline = |Outline { mut metadata }| {
            metadata.annotations.retain(|name, value| marks::is_ours(name, value));
            self.received(kind, json!({ "metadata": metadata }))
        };
        Ok(items.into_iter().map(outline).collect())
    }

    async fn items<T: DeserializeOwned>(
        &self,
        kind: &Kind,
        request: Request,
        freshness: Freshness,
    ) -> Result<Vec<T>, Error> {
        match self.cached(kind, &request, freshness).await {
            Some(Page { metadata, items }) if metadata.next.is_empty() => Ok(items.unwrap_or_default()),
            _ => self.pages(request).await,
        }
    }

    /// `None` if the store has to be asked.
    async fn cached<T: DeserializeOwned>(
        &self,
        kind: &Kind,
        request: &Request,
        freshness: Freshness,
    ) -> Option<Page<T>> {
        let floor = self.floors.locked().of(kind).filter(|_| freshness == Freshness::Cached)?;
        let request = (request.clone().impatient())
            .query("resourceVersion", floor.to_string())
            .query("resourceVersionMatch", "NotOlderThan");
        let page = self.send(&request).await;
        if let Err(error) = &page
            && self.down_for().is_zero()
            && !std::mem::replace(&mut self.floors.locked().cache_failed, true)
        {
            warn!("{error}; reading past its cache from now on, which may be slow");
        }
        page.ok()
    }
}

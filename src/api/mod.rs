//! Objects and listings of one cluster. No write here but `annotate` can hit a newer object than the caller saw.

mod bridge;
mod client;
mod error;
mod feed;
mod gate;
#[cfg(test)]
pub mod in_memory;
mod in_use;
mod listing;
mod recent;
mod replica;
mod request;
mod silence;
mod store;
mod throttle;
mod transport;
mod unparsed;
mod versions;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use client::Client;
pub use client::Limits;
pub use error::{Error, Fault, is_refusal};
pub use feed::{Feed, Shown, Watch};
pub use gate::{Gate, Moment};
use http::Method;
use in_use::InUse;
use listing::{Item, MinimumVersions, Page, parse_object};
use recent::{Common, Recent};
pub use replica::{Replica, Sighting};
pub use request::Request;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
pub use store::{Contents, Entry, Keeper, Labels, NamesOnly, Store};
pub use throttle::Load;
use tokio::time::Instant;
use tracing::warn;
use unparsed::Unparsed;
use versions::Versions;

use crate::kubeconfig::Endpoint;
use crate::model::managers::OUR_MANAGER;
use crate::model::{Freezer, Key, Kind, Object, Renaming, Side};
use crate::sync::Locked;

const EDIT_ATTEMPTS: usize = 20;
const RESTARTS: usize = 5;

/// What the server does with a field that its schema lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum UnknownFields {
    Refuse,
    Drop,
}

pub struct Api {
    pub side: Side,
    pub client: Client,
    minimum_versions: Arc<Mutex<MinimumVersions>>,
    renaming: Mutex<Option<Arc<Renaming>>>,
    versions: Arc<Versions>,
    /// By resource, the kinds whose CRDs this run has read. A CRD runs to hundreds of kilobytes.
    pub defined: Arc<Mutex<HashMap<String, Arc<Kind>>>>,
    in_use: Mutex<InUse>,
    replica: Arc<OnceLock<Replica>>,
    pub common: Common,
}

impl Api {
    pub async fn new(side: Side, endpoint: Endpoint, limits: Limits) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self::of(side, Client::new(side, endpoint, limits).await?)))
    }

    /// One for each of some namespaces that are worked on side by side, each under its own lock.
    pub fn side_by_side(&self) -> impl Iterator<Item = Arc<Self>> {
        let (replica, common) = (Arc::<OnceLock<_>>::default(), Common::shared());
        std::iter::repeat_with(move || {
            Arc::new(Self {
                minimum_versions: self.minimum_versions.clone(),
                versions: self.versions.clone(),
                defined: self.defined.clone(),
                replica: replica.clone(),
                common: common.clone(),
                ..Self::of(self.side, self.client.with_own_gate())
            })
        })
    }

    fn of(side: Side, client: Client) -> Self {
        Self {
            side,
            client,
            minimum_versions: Arc::default(),
            renaming: Mutex::default(),
            versions: Arc::default(),
            defined: Arc::default(),
            in_use: Mutex::default(),
            replica: Arc::default(),
            common: Common::default(),
        }
    }

    /// From now on the side is watched: in `namespace`, or in all if this is one of several.
    pub fn replicate(&self, namespace: &str) -> &Replica {
        self.replica.get_or_init(|| {
            let own = Self {
                renaming: self.renaming().into(),
                minimum_versions: self.minimum_versions.clone(),
                ..Self::of(self.side, self.client.with_own_gate())
            };
            Replica::new(Arc::new(own), if self.common.is_shared() { None } else { Some(namespace.into()) })
        })
    }

    pub fn replica(&self, namespace: &str) -> Option<&Replica> {
        self.replica.get().filter(|replica| replica.covers(namespace) && !replica.is_refused())
    }

    /// That version of an object, if this run has read it and still has it.
    pub fn in_use(&self, kind: &Kind, uid: &str, version: &str) -> Option<Object> {
        self.in_use.locked().get(uid, version).filter(|known| known.kind.is_known_as(kind))
    }

    /// From now on, callers go by the source's namespace and the server by the other.
    pub fn rename(&self, renaming: Option<Renaming>) {
        *self.renaming.locked() = renaming.map(Arc::new);
    }

    /// Notes which objects the source already has in the namespace that it is renamed to.
    pub fn keep_native<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) {
        if let Some(renaming) = self.renaming.locked().as_mut().map(Arc::make_mut) {
            renaming.native.extend(keys.into_iter().filter(|key| key.namespace == renaming.to).cloned());
        }
    }

    pub fn renaming(&self) -> Option<Arc<Renaming>> {
        self.renaming.locked().clone()
    }

    pub fn real_namespace(&self, namespace: &str) -> String {
        self.renaming()
            .filter(|renaming| renaming.from == namespace)
            .map_or(namespace.into(), |r| r.to.clone())
    }

    pub async fn send<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        self.client.send(&request.renamed(self.renaming().as_deref())).await
    }

    pub async fn send_once<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        self.client.send_once(&request.renamed(self.renaming().as_deref())).await
    }

    pub async fn get(&self, kind: &Arc<Kind>, key: &Key) -> Result<Option<Object>, Error> {
        unless_gone(self.fetch(kind, Request::object(Method::GET, kind, key)).await)
    }

    pub async fn create(
        &self,
        object: &Object,
        manager: &str,
        unknown: UnknownFields,
    ) -> Result<Object, Error> {
        let request = self.whole(Method::POST, object, manager, unknown);
        // A ResourceQuota answers "conflict" when it loses a race for its own counter. Nothing is stored then.
        for _ in 1..EDIT_ATTEMPTS {
            match self.fetch(&object.kind, request.clone()).await {
                Err(error) if error.fault == Fault::Conflict => tokio::time::sleep(client::FIRST_DELAY).await,
                result => return result,
            }
        }
        self.fetch(&object.kind, request).await
    }

    /// `object` carries the resource version that it replaces.
    pub async fn replace(&self, object: &Object, unknown: UnknownFields) -> Result<Object, Error> {
        self.fetch(&object.kind, self.whole(Method::PUT, object, OUR_MANAGER, unknown).replacing(object))
            .await
    }

    /// Merge-patches `object` with what `change` asks, reading it again whenever someone else
    /// got there first. `None` means that it is gone, or that another has taken its name.
    pub async fn edit(
        &self,
        object: &Object,
        mut change: impl FnMut(&Object) -> Option<Value>,
    ) -> Result<Option<Object>, Error> {
        let (mut current, mut attempts) = (object.clone(), 0);
        while let Some(mut patch) = change(&current) {
            if let Some(entries) = patch.pointer_mut("/metadata/managedFields") {
                self.versions.fit(&self.client, &current.kind, entries).await?;
            }
            patch["metadata"]["resourceVersion"] = current.resource_version().into();
            let request = Request::object(Method::PATCH, &current.kind, &current.key).replacing(&current);
            attempts += 1;
            match self.fetch(&current.kind, request.query("fieldManager", OUR_MANAGER).body(&patch)).await {
                Err(error) if error.fault == Fault::Conflict && attempts < EDIT_ATTEMPTS => {}
                result => return unless_gone(result),
            }
            match self.refresh(object).await? {
                Some(newer) => current = newer,
                None => return Ok(None),
            }
        }
        Ok(Some(current))
    }

    /// Sets or removes an annotation of our own, on whichever version the object has by now. One that its
    /// controller is busy with would fail an [edit](Self::edit) again and again.
    pub async fn annotate(
        &self,
        object: &Object,
        name: &str,
        value: Option<String>,
    ) -> Result<Option<Object>, Error> {
        let patch = json!({"metadata": {"uid": object.uid(), "annotations": { name: value }}});
        let request =
            Request::object(Method::PATCH, &object.kind, &object.key).query("fieldManager", OUR_MANAGER);
        match self.fetch(&object.kind, request.body(&patch)).await {
            // Another has taken its name.
            Err(_) if self.refresh(object).await?.is_none() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Merges fields into the status. A field that the schema lacks is refused.
    pub async fn set_status(&self, object: &Object, status: Value, manager: &str) -> Result<Object, Error> {
        let patch = json!({"metadata": {"resourceVersion": object.resource_version()}, "status": status});
        let mut request =
            Request::object(Method::PATCH, &object.kind, &object.key).replacing(object).body(&patch);
        request.path.push_str("/status");
        self.fetch(&object.kind, request.query("fieldManager", manager).query("fieldValidation", "Strict"))
            .await
    }

    /// The object as it is now, unless it is gone or another has taken its name.
    pub async fn refresh(&self, object: &Object) -> Result<Option<Object>, Error> {
        Ok(self.get(&object.kind, &object.key).await?.filter(|now| now.uid() == object.uid()))
    }

    /// Deletes exactly this version. Returns the object if finalizers keep it.
    pub async fn delete(&self, object: &Object) -> Result<Option<Object>, Error> {
        let preconditions = json!({ "uid": object.uid(), "resourceVersion": object.resource_version() });
        let options = json!({ "preconditions": preconditions, "propagationPolicy": "Background" });
        let request = Request::object(Method::DELETE, &object.kind, &object.key).body(&options);
        let left = unless_gone(self.fetch(&object.kind, request).await)?;
        let left = left.filter(|left| left.is_terminating() && left.finalizers().next().is_some());
        if left.is_none()
            && let Some(replica) = self.replica.get()
        {
            replica.note_deleted(object);
        }
        Ok(left)
    }

    /// For an object of our own, which is safe to delete in any version.
    pub async fn delete_by_name(&self, kind: &Kind, key: &Key) -> Result<(), Error> {
        unless_gone(self.send::<IgnoredAny>(&Request::object(Method::DELETE, kind, key)).await).map(drop)
    }

    /// Asks whether a delete would be refused.
    pub async fn probe_delete(&self, object: &Object) -> Result<(), Error> {
        // With a body the server ignores `dryRun` in the query, and really deletes. The query
        // is there for a proxy that drops the body.
        let request = Request::object(Method::DELETE, &object.kind, &object.key)
            .body(&json!({ "dryRun": ["All"], "propagationPolicy": "Background" }))
            .dry_run();
        unless_gone(self.send::<IgnoredAny>(&request).await).map(drop)
    }

    /// Returns what a merge patch would store, whatever has changed since `object` was read.
    pub async fn probe_edit(&self, object: &Object, patch: &Value) -> Result<Option<Object>, Error> {
        let request = Request::object(Method::PATCH, &object.kind, &object.key).body(patch);
        unless_gone(self.fetch(&object.kind, request.dry_run().muted()).await)
    }

    /// Returns what a create would store.
    pub async fn probe_create(&self, object: &Object) -> Result<Object, Error> {
        self.fetch(&object.kind, self.dry_create(object)).await
    }

    /// The same without the server's warnings, for an object whose neighbours are not there yet.
    pub async fn probe_create_alone(&self, object: &Object) -> Result<Object, Error> {
        self.fetch(&object.kind, self.dry_create(object).muted()).await
    }

    fn dry_create(&self, object: &Object) -> Request {
        self.whole(Method::POST, object, OUR_MANAGER, UnknownFields::Refuse).dry_run()
    }

    async fn fetch(&self, kind: &Arc<Kind>, request: Request) -> Result<Object, Error> {
        let (sent, renamed) = (Instant::now(), request.renamed(self.renaming().as_deref()).into_owned());
        let object = self.received(kind, self.client.send_with(&renamed, parse_object).await?);
        if request.method == Method::DELETE {
            return Ok(object);
        }
        if object.key.name.is_empty() {
            return Err(self.client.error(&request, Fault::Unusable("the reply is not an object".into())));
        }
        // The reply to a dry run has the version of the stored object, and not its content.
        if request.writes || request.method == Method::GET {
            // A write that changes nothing gets no new version, and no watch shows it.
            let is_new = request.method == Method::POST
                || request.replaces.as_ref().is_some_and(|before| before != object.resource_version());
            self.note(&object, is_new.then_some(sent));
        }
        Ok(object)
    }

    /// `object` is whole, and as the server has stored it.
    fn note(&self, object: &Object, written: Option<Instant>) {
        self.in_use.locked().note(object);
        if let Some(replica) = self.replica.get() {
            replica.note_reply(object, written);
        }
    }

    /// A unit is listed again and again, and is not to be in memory once for each time.
    fn listed(
        &self,
        kind: &Arc<Kind>,
        listed: Unparsed,
        freezer: Option<&mut Freezer>,
    ) -> Result<Object, Fault> {
        let object = match (self.in_use(kind, listed.uid(), listed.resource_version()), freezer) {
            (Some(known), Some(_)) => known,
            (Some(known), None) => known.thawed(),
            (None, Some(freezer)) => self.received(kind, listed.item.json()?).frozen(freezer),
            (None, None) => self.received(kind, listed.item.json()?),
        };
        self.note(&object, None);
        Ok(object)
    }

    pub fn received(&self, kind: &Arc<Kind>, json: Value) -> Object {
        let object = Object::packed(kind, json);
        self.minimum_versions.locked().note(&object);
        self.inward(object)
    }

    fn inward(&self, object: Object) -> Object {
        match self.renaming() {
            Some(renaming) => renaming.inward(object),
            None => object,
        }
    }

    fn whole(&self, method: Method, object: &Object, manager: &str, unknown: UnknownFields) -> Request {
        let renamed = self.renaming().map(|renaming| renaming.outward(object));
        Request::object(method, &object.kind, &object.key)
            .query("fieldManager", manager)
            .query("fieldValidation", if unknown == UnknownFields::Refuse { "Strict" } else { "Ignore" })
            .body(&renamed.as_ref().unwrap_or(object).whole())
    }

    /// Whether any reply so far has held an object of this kind.
    pub fn has_seen(&self, kind: &Kind) -> bool {
        self.minimum_versions.locked().has(kind)
    }

    pub async fn pages<T: DeserializeOwned>(&self, request: Request) -> Result<Vec<T>, Error> {
        self.paged(request, Ok).await
    }

    /// What `make` makes of each item. It holds one page at a time.
    async fn paged<T: DeserializeOwned, U>(
        &self,
        request: Request,
        mut make: impl FnMut(T) -> Result<U, Fault>,
    ) -> Result<Vec<U>, Error> {
        let limit = request.page_size().to_string();
        let first = request.query("limit", limit);
        let (mut request, mut items, mut restarts) = (first.clone(), Vec::new(), 0);
        loop {
            match self.send::<Page<T>>(&request).await {
                Ok(page) => {
                    items.extend(self.unpack(&request, page.items, &mut make)?);
                    if page.metadata.next.is_empty() {
                        return Ok(items);
                    }
                    request = first.clone().query("continue", page.metadata.next);
                }
                Err(error) if error.fault == Fault::Expired && restarts < RESTARTS => {
                    warn!("retrying: {error}");
                    request = first.clone();
                    items.clear();
                    restarts += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn unpack<T, U>(
        &self,
        request: &Request,
        items: Option<Vec<T>>,
        make: impl FnMut(T) -> Result<U, Fault>,
    ) -> Result<Vec<U>, Error> {
        let made: Result<_, _> = items.into_iter().flatten().map(make).collect();
        made.map_err(|fault| self.client.error(request, fault))
    }

    /// With no namespace, lists them all.
    pub async fn list(
        &self,
        kind: &Arc<Kind>,
        namespace: Option<&str>,
        labels: &str,
    ) -> Result<Vec<Object>, Error> {
        self.objects(kind, Request::list(kind, namespace).selector(labels)).await
    }

    pub async fn objects(&self, kind: &Arc<Kind>, request: Request) -> Result<Vec<Object>, Error> {
        self.items(kind, request, |item| self.listed(kind, item, None)).await
    }

    /// The same from etcd, with each object [frozen](Object::frozen).
    pub async fn frozen_objects(&self, kind: &Arc<Kind>, request: Request) -> Result<Vec<Object>, Error> {
        let mut freezer = Freezer::default();
        self.paged(request, |item| self.listed(kind, item, Some(&mut freezer))).await
    }

    /// The same, or `None` if there are more than `most`.
    pub async fn few(
        &self,
        kind: &Arc<Kind>,
        request: Request,
        most: usize,
    ) -> Result<Option<Vec<Object>>, Error> {
        let request = request.query("limit", most.to_string());
        let Page { metadata, items } = match self.cached(kind, &request).await {
            Some(page) => page,
            None => self.send(&request).await?,
        };
        if !metadata.next.is_empty() {
            return Ok(None);
        }
        self.unpack(&request, items, |item| self.listed(kind, item, None)).map(Some)
    }

    /// Objects with only what ties them to others: names, labels, owners and our marks.
    pub async fn outlines(&self, kind: &Arc<Kind>, request: Request) -> Result<Vec<Object>, Error> {
        let make = |item: Item| Ok(self.received(kind, item.outline()?));
        self.items(kind, request.metadata_only(), make).await
    }

    async fn items<T: DeserializeOwned>(
        &self,
        kind: &Kind,
        request: Request,
        make: impl FnMut(T) -> Result<Object, Fault>,
    ) -> Result<Vec<Object>, Error> {
        match self.cached(kind, &request).await {
            Some(Page { metadata, items }) if metadata.next.is_empty() => self.unpack(&request, items, make),
            _ => self.paged(request, make).await,
        }
    }

    /// A listing that the server's cache may answer, as it is sent. `None` for any other.
    fn for_cache(&self, kind: &Kind, request: &Request) -> Option<Request> {
        let minimum = self.minimum_versions.locked().of(kind).filter(|_| request.cached)?;
        let request = request.clone().impatient().query("resourceVersion", minimum.to_string());
        Some(request.query("resourceVersionMatch", "NotOlderThan"))
    }

    /// `None` if etcd has to be asked.
    async fn cached<T: DeserializeOwned>(&self, kind: &Kind, request: &Request) -> Option<Page<T>> {
        let page = self.send(&self.for_cache(kind, request)?).await;
        if let Err(error) = &page
            && !matches!(error.fault, Fault::Network(_))
            && !std::mem::replace(&mut self.minimum_versions.locked().cache_failed, true)
        {
            warn!("{error}; reading past its cache from now on, which may be slow");
        }
        page.ok()
    }
}

fn unless_gone<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.fault == Fault::Gone => Ok(None),
        result => result.map(Some),
    }
}

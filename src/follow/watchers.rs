//! One task for each kind, which keeps the cache in step with the source.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use super::cache::{Cache, Entry, Watching, token};
use crate::api::{Api, Error, Fault, Item, Request, Watch, outline};
use crate::discover::everywhere;
use crate::model::{Catalog, Kind, Object, Presence, capi};
use crate::sync::Locked;

const AFTER_FAILURE: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub struct Watchers {
    api: Arc<Api>,
    pub cache: Arc<Mutex<Cache>>,
    /// By the kind's whole description, so that one whose hints have changed is read again.
    tasks: BTreeMap<String, (Arc<Kind>, JoinSet<()>)>,
}

#[derive(Clone)]
struct Watcher {
    api: Arc<Api>,
    cache: Arc<Mutex<Cache>>,
    kind: Arc<Kind>,
}

#[derive(Deserialize)]
struct Versioned<'a> {
    #[serde(borrow)]
    metadata: Version<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Version<'a> {
    namespace: &'a str,
    name: &'a str,
    uid: &'a str,
    resource_version: &'a str,
}

impl Watchers {
    pub fn new(api: &Arc<Api>) -> Self {
        Self { api: api.clone(), cache: Arc::default(), tasks: BTreeMap::new() }
    }

    /// Watches just these kinds, and the CRDs, in every namespace: a Cluster may need an object in any.
    pub async fn follow(&mut self, catalog: &Catalog) {
        let kinds = catalog.kinds().cloned().chain([Kind::built_in::<CustomResourceDefinition>()]);
        let wanted: BTreeMap<_, _> = kinds.map(|kind| (json!(kind).to_string(), kind)).collect();
        while let Some((_, (kind, mut task))) =
            self.tasks.extract_if(.., |name, _| !wanted.contains_key(name)).next()
        {
            task.shutdown().await;
            let cache = &mut self.cache.locked();
            cache.keep_only(&kind, &HashSet::new());
            cache.watching.remove(&kind.resource());
        }
        for (name, kind) in wanted {
            if !self.tasks.contains_key(&name) {
                self.tasks.insert(name, (kind.clone(), self.start(kind)));
            }
        }
    }

    /// Lists every kind again. Over HTTP/1.1 nothing else ends a watch that has died silently.
    pub async fn restart(&mut self) {
        for (name, (kind, mut task)) in std::mem::take(&mut self.tasks) {
            task.shutdown().await;
            self.tasks.insert(name, (kind.clone(), self.start(kind)));
        }
    }

    fn start(&self, kind: Arc<Kind>) -> JoinSet<()> {
        let (watcher, mut task) =
            (Watcher { api: self.api.clone(), cache: self.cache.clone(), kind }, JoinSet::new());
        watcher.set(Watching::Behind(None));
        task.spawn(watcher.run());
        task
    }

    /// A role that is too narrow from the start is a mistake, and ends the run.
    pub async fn first_listings(&self) -> Result<()> {
        loop {
            sleep(super::TICK).await;
            let cache = self.cache.locked();
            match &cache.first_failure {
                Some(Err(refusal)) => bail!(
                    "{refusal}; a follower lists and watches in every namespace, as templates/backup-follower.yaml allows"
                ),
                // A kind that has gone meanwhile would never be listed.
                Some(Ok(())) => return Ok(()),
                None if cache.is_listed() => return Ok(()),
                None => {}
            }
        }
    }
}

impl Watcher {
    fn set(&self, watching: Watching) {
        self.cache.locked().watching.insert(self.kind.resource(), watching);
    }

    fn is_of_crds(&self) -> bool {
        self.kind == Kind::built_in::<CustomResourceDefinition>()
    }

    /// After any break it lists again. The server may have come back with an older etcd, whose watch would only be silent.
    async fn run(self) {
        let mut said = String::new();
        loop {
            let Err(error) = self.list_and_watch().await;
            let (cause, fault) =
                (format!("{error:#}"), error.downcast_ref::<Error>().map(|error| &error.fault));
            let is_refused = matches!(fault, Some(Fault::Forbidden(_)));
            // A server that is starting refuses too. What was listed before must not then pass for current, nor a
            // Cluster for whole without its Machines or its Secrets.
            let is_essential = self.kind.group == capi::CORE || self.kind.is_data();
            let is_hidden = is_refused && !is_essential && !self.cache.locked().has_any(&self.kind);
            if is_refused && std::mem::replace(&mut said, cause.clone()) != cause {
                let loss = if is_hidden {
                    "objects of that kind are left out"
                } else {
                    "nothing is stored meanwhile"
                };
                warn!("{cause}; {loss}");
            }
            let outcome = if is_refused { Err(cause.clone()) } else { Ok(()) };
            self.cache.locked().first_failure.get_or_insert(outcome);
            self.set(if is_hidden { Watching::Forbidden(cause) } else { Watching::Behind(Some(cause)) });
            sleep(if is_hidden { AFTER_REFUSAL } else { AFTER_FAILURE }).await;
        }
    }

    async fn list_and_watch(&self) -> Result<std::convert::Infallible> {
        let is_outlined = self.kind.is_data() || self.is_of_crds();
        let listed = |item: Item| {
            let Versioned { metadata } =
                serde_json::from_str(item.text()).ok().context("an object has no metadata")?;
            let key = self.kind.key(metadata.namespace, metadata.name);
            if !self.cache.locked().has_version(&key, metadata.uid, metadata.resource_version) {
                self.put(item.text().as_bytes())?;
            }
            anyhow::Ok(token("", metadata.uid))
        };
        let listed = |item| listed(item).map_err(|error| Fault::Unavailable(format!("{error:#}")));
        let list = |request: Request| {
            self.api.paged(if is_outlined { request.metadata_only() } else { request }, listed)
        };
        let bookmark = loop {
            let mut found = everywhere::list(&self.api, &self.kind, list).await?;
            let uids = found.listings.iter().flat_map(|(uids, _)| uids).copied().collect();
            self.cache.locked().keep_only(&self.kind, &uids);
            if let Some((_, bookmark)) = found.listings.pop().filter(|_| !found.is_divided) {
                break bookmark;
            }
            // The server cannot watch a kind of which it cannot read every object.
            self.set(Watching::Live(
                found.failed.into_iter().map(|(name, error)| (name, error.to_string())).collect(),
            ));
            sleep(AFTER_FAILURE).await;
        };
        let mut watch = Watch::after(&self.api, &self.kind, bookmark, is_outlined);
        let mut failure = Ok(());
        loop {
            let seen = |json: Value, presence| match presence {
                Presence::Deleted if !self.is_of_crds() => {
                    self.cache.locked().remove(&Object::new(&self.kind, json).key)
                }
                _ => {
                    if let Err(error) = self.put(json.to_string().as_bytes()) {
                        self.set(Watching::Behind(Some(error.to_string())));
                        failure = Err(error);
                    }
                }
            };
            watch.term(|| self.set(Watching::Live(BTreeMap::new())), seen).await?;
            std::mem::replace(&mut failure, Ok(()))?;
        }
    }

    /// No parser's error is passed on, as it may quote a Secret's annotation.
    fn put(&self, json: &[u8]) -> Result<()> {
        if self.is_of_crds() {
            self.cache.locked().redefinitions += 1;
            return Ok(());
        }
        let parsed =
            serde_json::from_slice(json).ok().filter(|parsed: &Value| parsed["metadata"].is_object());
        let parsed = parsed.with_context(|| format!("an object of {} is damaged", self.kind.resource()))?;
        let entry =
            |object: &Object, json: &[u8]| anyhow::Ok((object.key.clone(), Entry::new(object, json)?));
        let (key, entry) = if self.kind.is_data() {
            let outline = outline(parsed);
            entry(&Object::new(&self.kind, outline.clone()), outline.to_string().as_bytes())?
        } else {
            entry(&Object::new(&self.kind, parsed), json)?
        };
        self.cache.locked().put(&key.namespace, entry);
        Ok(())
    }
}

//! One task for each kind, which keeps the cache in step with the source, and says when it is not.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use super::cache::{Cache, Watching};
use crate::api::{Api, Error, Fault, Feed, NamesOnly, Request, Shown, Store};
use crate::discover::everywhere;
use crate::model::{Catalog, Kind, capi};
use crate::sync::Locked;

const AFTER_FAILURE: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub struct Watchers {
    api: Arc<Api>,
    pub cache: Arc<Mutex<Cache>>,
    /// By the kind's whole description, so that one whose hints have changed is read again.
    tasks: BTreeMap<String, (Arc<Kind>, JoinSet<()>)>,
}

struct Watcher {
    api: Arc<Api>,
    cache: Arc<Mutex<Cache>>,
    kind: Arc<Kind>,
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
            cache.keeper.watching.remove(&kind.resource());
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
            let notes = &self.cache.locked().keeper;
            match &notes.first_failure {
                Some(Err(refusal)) => bail!(
                    "{refusal}; a follower lists and watches in every namespace, as templates/deploy/follower allows"
                ),
                // A kind that has gone meanwhile would never be listed.
                Some(Ok(())) => return Ok(()),
                None if notes.is_listed() => return Ok(()),
                None => {}
            }
        }
    }
}

impl Watcher {
    fn set(&self, watching: Watching) {
        let notes = &mut self.cache.locked().keeper;
        notes.has_listed_clusters |= self.kind.is(capi::CLUSTER) && matches!(watching, Watching::Live(_));
        notes.watching.insert(self.kind.resource(), watching);
    }

    fn is_of_crds(&self) -> bool {
        self.kind == Kind::built_in::<CustomResourceDefinition>()
    }

    /// After any break it lists again. The server may have come back with an older etcd, whose watch would only be silent.
    async fn run(self) {
        let mut said = String::new();
        loop {
            let Err(error) = self.list_and_watch().await;
            let (cause, is_refused) = (error.to_string(), matches!(error.fault, Fault::Forbidden(_)));
            // A server that is starting refuses too. What was listed before must not then pass for current, nor a
            // Cluster for whole without its Machines or its Secrets.
            let is_essential = self.kind.group == capi::CORE || self.kind.is_data();
            let is_hidden = is_refused && !is_essential && self.cache.locked().count(&self.kind) == 0;
            if is_refused && std::mem::replace(&mut said, cause.clone()) != cause {
                let loss = if is_hidden {
                    "objects of that kind are left out"
                } else {
                    "nothing is stored meanwhile"
                };
                warn!("{cause}; {loss}");
            }
            let outcome = if is_refused { Err(cause.clone()) } else { Ok(()) };
            self.cache.locked().keeper.first_failure.get_or_insert(outcome);
            self.set(if is_hidden { Watching::Forbidden(cause) } else { Watching::Behind(Some(cause)) });
            sleep(if is_hidden { AFTER_REFUSAL } else { AFTER_FAILURE }).await;
        }
    }

    fn feed(&self, listing: Request) -> Feed {
        let listing =
            if self.kind.is_data() || self.is_of_crds() { listing.metadata_only() } else { listing };
        Feed { api: self.api.clone(), kind: self.kind.clone(), listing }
    }

    async fn list_and_watch(&self) -> Result<Infallible, Error> {
        let all = Request::list(&self.kind, None);
        let feed = self.feed(if self.kind.namespaced { all.divisible() } else { all });
        // No plan is to have the CRDs among its objects.
        let crds = Mutex::new(Store::<NamesOnly>::default());
        let (mut watch, mut is_listed) = (feed.watch(), false);
        loop {
            let shown =
                if self.is_of_crds() { watch.next(&crds).await } else { watch.next(&self.cache).await };
            match shown {
                Ok(Shown::Watching { .. }) => self.set(Watching::Live(BTreeMap::new())),
                Ok(_) if self.is_of_crds() => self.cache.locked().keeper.redefinitions += 1,
                Ok(Shown::AllListed { .. }) => is_listed = true,
                Ok(Shown::Listed(_) | Shown::Changed(..)) => {}
                Err(error) if !is_listed && self.kind.namespaced && error.fault.is_of_one_object() => {
                    self.list_by_namespace().await?;
                    sleep(AFTER_FAILURE).await;
                    watch = feed.watch();
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The server cannot watch a kind of which it cannot read every object.
    async fn list_by_namespace(&self) -> Result<(), Error> {
        let list = |request| async move { self.feed(request).list(&self.cache).await };
        let found = everywhere::by_namespace(&self.api, &self.kind, list).await?;
        self.cache.locked().keep_only(&self.kind, &found.listings.into_iter().flatten().collect());
        let unread = found.failed.into_iter().map(|(name, error)| (name, error.to_string()));
        self.set(Watching::Live(unread.collect()));
        Ok(())
    }
}

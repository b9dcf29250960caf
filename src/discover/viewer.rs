//! Fresh looks at one side while a move runs. A fleet's go by the replica. Otherwise units that ask at
//! the same time share a listing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::lister::{Lister, Listing};
use crate::api::{Api, Error, Labels, Replica};
use crate::model::capi::{CLUSTER, CLUSTER_NAME};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};
use crate::sync::{Locked, try_all};

/// If the Clusters to leave out take more bytes than this, two short selectors replace one long one.
const LONGEST_EXCLUSION: usize = 2000;
/// With this many Clusters for each one in focus, reading by name is less work than a listing.
const FLEET: usize = 8;

/// These may have no label, so that a listing for a few Clusters would bring those of all.
fn has_clusters_name(kind: &Kind) -> bool {
    kind.is(CLUSTER) || kind.is_ruled(Trait::MadeOnSight)
}

/// What a view must hold at least, and how fresh. A view is as fresh as etcd, but for the kinds in `cached`.
#[derive(Clone, Default)]
pub struct Focus {
    pub kinds: BTreeSet<Arc<Kind>>,
    /// More kinds, which may come from a cache or a watch that shows all that this run has read or written of them.
    pub cached: BTreeSet<Arc<Kind>>,
    /// Objects that must be exact even so.
    pub named: BTreeMap<Key, Arc<Kind>>,
    /// Values of the cluster-name label. Objects without it are always in the view.
    pub labels: BTreeSet<String>,
    /// Whatever the label.
    pub whole: bool,
}

impl Focus {
    pub fn everything(kinds: BTreeSet<Arc<Kind>>) -> Self {
        Self { kinds, whole: true, ..Self::default() }
    }

    pub fn on<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Self {
        let mut focus = Self::default();
        for object in objects {
            focus.kinds.insert(object.kind.clone());
            focus.labels.extend(object.label(CLUSTER_NAME).map(str::to_owned));
            if has_clusters_name(&object.kind) {
                focus.labels.insert(object.key.name.clone());
            }
        }
        focus
    }

    /// An exact listing for each unit would cost a fleet the square of its size.
    pub fn cached_if(mut self, may: impl Fn(&Kind) -> bool) -> Self {
        self.cached.extend(self.kinds.extract_if(.., |kind| may(kind) && !has_clusters_name(kind)));
        self
    }

    pub fn cached(self) -> Self {
        self.cached_if(|_| true)
    }

    /// These objects are exact, and the cache only adds others.
    pub fn cached_except<'a>(self, objects: impl IntoIterator<Item = &'a Object>) -> Self {
        let named = objects.into_iter().map(|object| (object.key.clone(), object.kind.clone())).collect();
        Self { named, ..self.cached() }
    }

    pub fn add(&mut self, other: &Self) {
        self.cached.extend(other.cached.iter().cloned());
        self.named.extend(other.named.clone());
        self.kinds.extend(other.kinds.iter().cloned());
        self.labels.extend(other.labels.iter().cloned());
        self.whole |= other.whole;
    }
}

pub struct Viewer {
    api: Arc<Api>,
    namespace: String,
    /// The namespace's Clusters, whose objects a view can leave out by label.
    clusters: BTreeSet<String>,
    /// Those in other namespaces are read one by one.
    shared: BTreeSet<Key>,
    lister: Lister,
    /// For the whole namespace, of which few objects are then read.
    freezing_lister: Lister,
    gathering: Mutex<Arc<Batch>>,
    turn: tokio::sync::Mutex<()>,
}

struct Query<'a> {
    focus: &'a Focus,
    replica: Option<&'a Replica>,
    labels: Labels,
    began: Instant,
}

#[derive(Default)]
struct Batch {
    focus: Mutex<Focus>,
    view: OnceCell<Arc<Snapshot>>,
}

impl Viewer {
    pub fn new(api: Arc<Api>, namespace: &str, clusters: BTreeSet<String>, shared: &BTreeSet<Key>) -> Self {
        Self {
            lister: Lister::new(&api, namespace),
            freezing_lister: Lister::new(&api, namespace).freezing(),
            api,
            namespace: namespace.into(),
            clusters,
            shared: shared.clone(),
            gathering: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// For a fleet: from now on, views go by watches. These kinds are watched at once, and others when first asked for.
    pub async fn replicate(&self, kinds: &BTreeSet<Arc<Kind>>) {
        let replica = self.api.replicate(&self.namespace);
        join_all(kinds.iter().filter(|kind| !has_clusters_name(kind)).map(|kind| replica.follow(kind))).await;
    }

    /// A view whose every read began after this call. With one Cluster in the move, it is all exact.
    pub async fn view(&self, focus: &Focus) -> Result<Arc<Snapshot>, Error> {
        if !focus.whole
            && !focus.cached.is_empty()
            && let Some(replica) = self.api.replica(&self.namespace)
        {
            return self.read(focus, Some(replica)).await.map(Arc::new);
        }
        let batch = {
            // Under one lock, or the batch could be read between the joining and the adding.
            let gathering = self.gathering.locked();
            gathering.focus.locked().add(focus);
            gathering.clone()
        };
        let read = async || {
            // Units that start together all join before the first of them reads.
            tokio::task::yield_now().await;
            let _turn = self.turn.lock().await;
            let focus = {
                let mut gathering = self.gathering.locked();
                if Arc::ptr_eq(&gathering, &batch) {
                    *gathering = Arc::default();
                }
                batch.focus.locked().clone()
            };
            self.read(&focus, None).await.map(Arc::new)
        };
        let view = batch.view.get_or_try_init(read).await?;
        let is_shared = batch.focus.locked().labels != focus.labels;
        Ok(if is_shared && !focus.whole { Arc::new(self.share_of(view, focus)) } else { view.clone() })
    }

    /// Without the other Clusters of its batch. A unit goes through its view many times.
    fn share_of(&self, view: &Snapshot, focus: &Focus) -> Snapshot {
        let is_anothers = |name: &str| !focus.labels.contains(name) && self.clusters.contains(name);
        let is_wanted = |object: &&Object| {
            !object.label(CLUSTER_NAME).is_some_and(is_anothers)
                || focus.named.contains_key(&object.key)
                || self.shared.contains(&object.key)
        };
        view.iter().filter(is_wanted).cloned().collect()
    }

    async fn read(&self, focus: &Focus, replica: Option<&Replica>) -> Result<Snapshot, Error> {
        let query = Query { focus, replica, labels: labels(focus, &self.clusters), began: Instant::now() };
        let kinds = || focus.kinds.union(&focus.cached);
        let outside = self.shared.iter().filter(|key| self.is_outside(key));
        let outside = outside.filter_map(|key| Some((key.clone(), kinds().find(|kind| kind.has(key))?)));
        let named = focus.named.iter().filter(|(key, _)| self.is_outside(key));
        let outside: BTreeMap<_, _> = outside.chain(named.map(|(key, kind)| (key.clone(), kind))).collect();

        let listings = try_all(kinds().map(|kind| self.read_kind(&query, kind)));
        let (listed, read) = tokio::try_join!(listings, self.by_name(outside))?;
        let Listing { objects, mut outlines } = listed.into_iter().collect();
        let mut view = objects.into_iter().chain(read).collect();
        self.lister.complete(&mut view, &mut outlines, |key| self.shared.contains(key)).await?;
        Ok(view)
    }

    fn is_outside(&self, key: &Key) -> bool {
        !key.namespace.is_empty() && key.namespace != self.namespace
    }

    async fn read_kind(&self, query: &Query<'_>, kind: &Arc<Kind>) -> Result<Listing, Error> {
        let focus = query.focus;
        if has_clusters_name(kind) && !focus.whole && self.clusters.len() > focus.labels.len() * FLEET {
            let keys = focus.labels.iter().map(|name| (kind.key(&self.namespace, name), kind));
            return self.by_name(keys).await.map(Listing::from);
        }
        let names_most = !focus.named.is_empty() && self.clusters.len() <= focus.labels.len() * 2;
        let may_be_cached = (query.replica.is_some() || (self.clusters.len() > 1 && !names_most))
            && !focus.whole
            && !focus.kinds.contains(kind);
        let named = focus.named.keys().filter(|key| may_be_cached && kind.has(key) && !self.is_outside(key));
        let named: BTreeSet<_> = named.collect();
        if let Some(replica) = query.replica
            && !has_clusters_name(kind)
            && (!may_be_cached || !(named.is_empty() || replica.has_few(kind)))
            && let Some(entries) = replica.exact(kind, &self.namespace, &query.labels, query.began).await?
        {
            return self.lister.fetch(kind, entries).await;
        }
        let by_name = self.by_name(named.iter().map(|&key| (key.clone(), kind)));
        let (mut listing, read) = tokio::try_join!(self.list(query, kind, may_be_cached), by_name)?;
        listing.outlines.retain(|outline| !named.contains(&outline.key));
        listing.objects.retain(|object| !named.contains(&object.key));
        listing.objects.extend(read);
        Ok(listing)
    }

    async fn list(&self, query: &Query<'_>, kind: &Arc<Kind>, may_be_cached: bool) -> Result<Listing, Error> {
        if may_be_cached
            && let Some(replica) = query.replica
            && let Some(entries) = replica.caught_up(kind, &self.namespace, &query.labels).await
        {
            return self.lister.fetch(kind, entries).await;
        }
        let labels = if self.api.has_seen(kind) { &query.labels } else { &Labels::Any };
        if query.focus.whole {
            self.freezing_lister.list(kind, labels).await
        } else if may_be_cached {
            self.lister.list_cached(kind, labels).await
        } else {
            self.lister.list(kind, labels).await
        }
    }

    async fn by_name(&self, keys: impl IntoIterator<Item = (Key, &Arc<Kind>)>) -> Result<Vec<Object>, Error> {
        let reads = keys.into_iter().map(async |(key, kind)| self.api.get(kind, &key).await);
        Ok(try_all(reads).await?.into_iter().flatten().collect())
    }
}

fn labels(focus: &Focus, clusters: &BTreeSet<String>) -> Labels {
    if focus.whole {
        return Labels::Any;
    }
    let (mut excluded, mut length) = (BTreeSet::new(), 0);
    for name in clusters.difference(&focus.labels) {
        length += name.len() + 1;
        if length > LONGEST_EXCLUSION {
            return Labels::Among(focus.labels.clone());
        }
        excluded.insert(name.clone());
    }
    if excluded.is_empty() { Labels::Any } else { Labels::NotAmong(excluded) }
}

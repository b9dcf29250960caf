//! Fresh looks at one side while a move runs. Units that ask at the same time share a listing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use tokio::sync::OnceCell;

use super::lister::{Labels, Lister, Listing};
use crate::api::{Api, Error, Freshness};
use crate::model::capi::{CLUSTER, CLUSTER_NAME};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};
use crate::sync::Locked;

/// If the Clusters to leave out take more bytes than this, two short selectors replace one long one.
const LONGEST_EXCLUSION: usize = 2000;
/// With this many Clusters for each one in focus, reading by name is less work than a listing.
const FLEET: usize = 8;

/// These may have no label, so that a listing for a few Clusters would bring those of all.
fn has_clusters_name(kind: &Kind) -> bool {
    kind.is(CLUSTER) || kind.is_ruled(Trait::MadeOnSight)
}

/// What a view must hold at least.
#[derive(Clone, Default)]
pub struct Focus {
    pub kinds: BTreeSet<Arc<Kind>>,
    /// More kinds, for which [`Freshness::Cached`] will do.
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
    gathering: Mutex<Arc<Batch>>,
    turn: tokio::sync::Mutex<()>,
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
            api,
            namespace: namespace.into(),
            clusters,
            shared: shared.clone(),
            gathering: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// A view whose every read began after this call. With one Cluster in the namespace, it is all exact.
    pub async fn view(&self, focus: &Focus) -> Result<Arc<Snapshot>, Error> {
        let batch = {
            // Under one lock, or the batch could be read between the joining and the adding.
            let gathering = self.gathering.locked();
            gathering.focus.locked().add(focus);
            gathering.clone()
        };
        let read = async || {
            let _turn = self.turn.lock().await;
            let focus = {
                let mut gathering = self.gathering.locked();
                if Arc::ptr_eq(&gathering, &batch) {
                    *gathering = Arc::default();
                }
                batch.focus.locked().clone()
            };
            self.read(&focus).await.map(Arc::new)
        };
        batch.view.get_or_try_init(read).await.cloned()
    }

    async fn read(&self, focus: &Focus) -> Result<Snapshot, Error> {
        let labels = labels(focus, &self.clusters);
        let in_a_fleet = !focus.whole && self.clusters.len() > focus.labels.len() * FLEET;
        let is_cached = |kind: &Arc<Kind>| {
            self.clusters.len() > 1
                && !focus.whole
                && focus.cached.contains(kind)
                && !focus.kinds.contains(kind)
        };
        let kinds = || focus.kinds.union(&focus.cached);
        let listings = kinds().map(async |kind| {
            if in_a_fleet && has_clusters_name(kind) {
                let keys = focus.labels.iter().map(|name| (kind.key(&self.namespace, name), kind));
                return self.by_name(keys).await.map(Listing::from);
            }
            let labels = if self.api.has_seen(kind) { &labels } else { &Labels::Any };
            self.lister
                .list(kind, labels, if is_cached(kind) { Freshness::Cached } else { Freshness::Exact })
                .await
        });
        let is_outside = |key: &Key| !key.namespace.is_empty() && key.namespace != self.namespace;
        let outside = self.shared.iter().filter(|key| is_outside(key));
        let mut named: BTreeMap<_, _> =
            outside.filter_map(|key| Some((key.clone(), kinds().find(|kind| kind.has(key))?))).collect();
        named.extend(
            focus.named.iter().filter(|(_, kind)| is_cached(kind)).map(|(key, kind)| (key.clone(), kind)),
        );

        let (listed, read) = tokio::try_join!(try_join_all(listings), self.by_name(named.clone()))?;
        let Listing { objects, mut outlines } = listed.into_iter().collect();
        outlines.retain(|outline| !named.contains_key(&outline.key));
        let mut view =
            objects.into_iter().filter(|object| !named.contains_key(&object.key)).chain(read).collect();
        self.lister.complete(&mut view, &mut outlines, |key| self.shared.contains(key)).await?;
        Ok(view)
    }

    async fn by_name(&self, keys: impl IntoIterator<Item = (Key, &Arc<Kind>)>) -> Result<Vec<Object>, Error> {
        let reads = keys.into_iter().map(async |(key, kind)| self.api.get(kind, &key).await);
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
    }
}

fn labels(focus: &Focus, clusters: &BTreeSet<String>) -> Labels {
    // A Cluster's name may be too long for a label, and would then spoil the selector.
    let join = |names: Vec<&String>| {
        let usable = names.into_iter().filter(|name| name.len() <= 63).map(String::as_str);
        usable.collect::<Vec<_>>().join(",")
    };
    let excluded: Vec<_> = clusters.difference(&focus.labels).collect();
    match excluded.iter().map(|name| name.len() + 1).sum() {
        _ if focus.whole => Labels::Any,
        0 => Labels::Any,
        1..=LONGEST_EXCLUSION => Labels::NotAmong(join(excluded)),
        _ => Labels::Among(join(focus.labels.iter().collect())),
    }
}

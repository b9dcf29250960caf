//! Fresh looks at one side while a move runs. Units that ask at the same time share a listing.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use tokio::sync::OnceCell;

use super::lister::{Labels, Lister, Listing};
use crate::api::{Api, Error};
use crate::model::capi::{CLUSTER, CLUSTER_NAME};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};
use crate::sync::Locked;

/// With more Clusters than this to leave out, two short selectors replace one long one.
const MOST_EXCLUDED: usize = 24;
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
    /// Values of the cluster-name label. Objects without it are always in the view.
    pub labels: BTreeSet<String>,
    /// Whatever the label.
    pub whole: bool,
}

impl Focus {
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

    pub fn add(&mut self, other: &Self) {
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

    /// A view whose every read began after this call.
    pub async fn view(&self, focus: &Focus) -> Result<Arc<Snapshot>, Error> {
        let batch = self.gathering.locked().clone();
        batch.focus.locked().add(focus);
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
        let listings = focus.kinds.iter().map(async |kind| {
            if !(in_a_fleet && has_clusters_name(kind)) {
                return self.lister.list(kind, &labels).await;
            }
            let reads = focus
                .labels
                .iter()
                .map(async |name| self.api.get(kind, &kind.key(&self.namespace, name)).await);
            Ok(try_join_all(reads).await?.into_iter().flatten().collect::<Vec<_>>().into())
        });
        let outside =
            self.shared.iter().filter(|key| !key.namespace.is_empty() && key.namespace != self.namespace);
        let reads =
            outside.filter_map(|key| Some(self.api.get(focus.kinds.iter().find(|kind| kind.has(key))?, key)));
        let (listed, read) = tokio::try_join!(try_join_all(listings), try_join_all(reads))?;
        let Listing { objects, mut outlines } = listed.into_iter().collect();
        let mut view = objects.into_iter().chain(read.into_iter().flatten()).collect();
        self.lister.complete(&mut view, &mut outlines, |key| self.shared.contains(key)).await?;
        Ok(view)
    }
}

fn labels(focus: &Focus, clusters: &BTreeSet<String>) -> Labels {
    // A Cluster's name may be too long for a label, and would then spoil the selector.
    let join = |names: Vec<&String>| {
        let usable = names.into_iter().filter(|name| name.len() <= 63).map(String::as_str);
        usable.collect::<Vec<_>>().join(",")
    };
    let excluded: Vec<_> = clusters.difference(&focus.labels).collect();
    match excluded.len() {
        _ if focus.whole => Labels::Any,
        0 => Labels::Any,
        1..=MOST_EXCLUDED => Labels::NotAmong(join(excluded)),
        _ => Labels::Among(join(focus.labels.iter().collect())),
    }
}

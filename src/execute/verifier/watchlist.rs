//! The Clusters that are being verified, and how far each has come.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::time::Instant;

use crate::api::Api;
use crate::check::baseline::{self, Baseline};
use crate::discover::{Focus, Viewer};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot, capi, hosts};
use crate::sync::Locked;

pub struct Watchlist {
    pub api: Arc<Api>,
    pub namespace: String,
    pub kinds: BTreeSet<Arc<Kind>>,
    viewer: Viewer,
    clusters: Mutex<BTreeMap<String, Watched>>,
    /// Kept so that the next look reads only what has changed.
    last_view: Mutex<Arc<Snapshot>>,
}

#[derive(Clone)]
pub struct Watched {
    pub key: Key,
    pub unit: String,
    pub baseline: Arc<Baseline>,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// About to be unpaused.
    Expected,
    Awaited {
        since: Instant,
        nudges: u32,
    },
    Running,
    TimedOut,
}

impl Watchlist {
    /// `clusters` are those whose objects a listing may leave out.
    pub fn new(
        api: &Arc<Api>,
        namespace: &str,
        mut kinds: BTreeSet<Arc<Kind>>,
        clusters: BTreeSet<String>,
    ) -> Self {
        kinds.retain(|kind| kind.namespaced && !kind.group.is_empty() && !kind.is_ruled(Trait::MadeOnSight));
        let viewer = Viewer::new(api.clone(), namespace, clusters, &BTreeSet::new());
        Self {
            api: api.clone(),
            namespace: namespace.into(),
            kinds,
            viewer,
            clusters: Mutex::default(),
            last_view: Mutex::default(),
        }
    }

    pub fn add(&self, unit: &str, baseline: &Baseline, stage: Stage) {
        let key = Key::new(capi::CLUSTER, &self.namespace, &baseline.cluster);
        let watched = Watched { key, unit: unit.into(), baseline: Arc::new(baseline.clone()), stage };
        self.clusters.locked().insert(baseline.cluster.clone(), watched);
    }

    pub fn advance(&self, cluster: &Watched, stage: Stage) {
        self.clusters.locked().entry(cluster.key.name.clone()).and_modify(|cluster| cluster.stage = stage);
    }

    pub fn at(&self, wanted: impl Fn(Stage) -> bool) -> Vec<Watched> {
        self.clusters.locked().values().filter(|cluster| wanted(cluster.stage)).cloned().collect()
    }

    /// The Cluster that an object is part of.
    pub fn covering(&self, object: &Object) -> Option<Watched> {
        let clusters = self.clusters.locked();
        let named = capi::cluster_name(object).and_then(|name| clusters.get(name));
        named.or_else(|| clusters.values().find(|cluster| cluster.baseline.covers(object))).cloned()
    }

    /// The objects of each of these Clusters, as the target's cache or a watch has them now.
    pub async fn look(&self, clusters: &[Watched]) -> Result<Vec<Vec<Object>>> {
        let labels = clusters.iter().map(|cluster| cluster.key.name.clone()).collect();
        self.read(clusters, Focus { kinds: self.kinds.clone(), labels, ..Focus::default() }.cached()).await
    }

    /// The same from etcd, which costs as much for one Cluster as for all.
    pub async fn look_exactly(&self, clusters: &[Watched]) -> Result<Vec<Vec<Object>>> {
        self.read(clusters, Focus::everything(self.kinds.clone())).await
    }

    async fn read(&self, clusters: &[Watched], focus: Focus) -> Result<Vec<Vec<Object>>> {
        let view = self.viewer.view(&focus).await?;
        *self.last_view.locked() = view.clone();
        Ok(objects_of(clusters, &view))
    }

    /// The namespace's unpaused hosts that no controller has run.
    pub async fn idle_hosts(&self) -> Result<Vec<Object>> {
        let mut idle = Vec::new();
        for kind in self.kinds.iter().filter(|kind| kind.rule.0.status_annotation.is_some()) {
            idle.extend(self.api.list(kind, Some(&self.namespace), "").await?);
        }
        idle.retain(|host| hosts::awaits_its_controller(host) && hosts::pause(host).is_none());
        Ok(idle)
    }
}

fn objects_of(clusters: &[Watched], view: &Snapshot) -> Vec<Vec<Object>> {
    let mut by_cluster: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in view.iter() {
        by_cluster.entry(capi::cluster_name(object)).or_default().push(object);
    }
    // An infrastructure object or a host need not have the Cluster's label.
    let mut unlabelled: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &object in by_cluster.get(&None).into_iter().flatten() {
        unlabelled.entry(baseline::label(&object.key)).or_default().push(object);
    }
    let of = |cluster: &Watched| {
        let name = cluster.key.name.as_str();
        let mut objects = by_cluster.get(&Some(name)).cloned().unwrap_or_default();
        objects.extend(
            cluster.baseline.infrastructure.keys().filter_map(|label| unlabelled.get(label)).flatten(),
        );
        let plane = view.get(&cluster.key).and_then(capi::control_plane_of).and_then(|key| view.get(key));
        objects.extend(plane.filter(|plane| capi::cluster_name(plane) != Some(name)));
        objects.into_iter().cloned().collect()
    };
    clusters.iter().map(of).collect()
}

//! Did the target take over, and did anything roll? It works beside the move, so a Cluster
//! that is waited for holds up no other.

mod observe;
mod take_over;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::LocalBoxFuture;
use tokio_util::sync::CancellationToken;

use super::{Session, Site};
use crate::api::Api;
use crate::check::baseline::Baseline;
use crate::discover::{Focus, Viewer};
use crate::journal::proof::Proof;
use crate::journal::{Header, UnitRecord};
use crate::model::content::some_of;
use crate::model::{Key, Kind, Object, Snapshot, capi};
use crate::report::Step;
use crate::sync::Locked;

pub struct Verifier<'a> {
    session: &'a Session,
    api: Arc<Api>,
    namespace: String,
    kinds: BTreeSet<Arc<Kind>>,
    viewer: Viewer,
    waits: bool,
    /// Some run of this move may have held health checks.
    held: bool,
    /// On its own, it only reads.
    alone: bool,
    wards: Mutex<BTreeMap<String, Ward>>,
}

/// A Cluster that is being verified.
#[derive(Clone)]
struct Ward {
    unit: String,
    baseline: Arc<Baseline>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// About to be unpaused.
    Expected,
    Awaited {
        since: Instant,
        nudged: Option<Instant>,
    },
    Running,
    TimedOut,
}

impl<'a> Verifier<'a> {
    pub fn alone(
        session: &'a Session,
        api: &Arc<Api>,
        namespace: &str,
        mut kinds: BTreeSet<Arc<Kind>>,
        waits: bool,
    ) -> Self {
        kinds.retain(|kind| kind.namespaced && !kind.group.is_empty());
        let viewer = Viewer::new(api.clone(), namespace, BTreeSet::new(), &BTreeSet::new());
        let namespace = namespace.into();
        Self {
            session,
            api: api.clone(),
            namespace,
            kinds,
            viewer,
            waits,
            held: false,
            alone: true,
            wards: Mutex::default(),
        }
    }

    pub(super) fn of_move(session: &'a Session, target: &Site, header: &Header) -> Self {
        let (api, namespace, held) = (&target.api, &target.namespace, header.holds_health_checks);
        let viewer = Viewer::new(
            api.clone(),
            namespace,
            target.pins.units.keys().cloned().collect(),
            &BTreeSet::new(),
        );
        let waits = session.settings.wait.unwrap_or(held);
        Self {
            viewer,
            held,
            alone: false,
            ..Self::alone(session, api, namespace, target.everything.kinds.clone(), waits)
        }
    }

    pub fn is_active(&self) -> bool {
        self.alone || self.held || self.session.settings.verifies(self.waits)
    }

    pub fn holds_health_checks(&self) -> bool {
        self.held && self.waits
    }

    /// From now on, a change to these Clusters' Machines counts.
    pub fn expect(&self, record: &UnitRecord) {
        let baselines = record.clusters.values().map(|recorded| &recorded.baseline);
        baselines
            .filter(|_| self.is_active())
            .for_each(|baseline| self.add(&record.name, baseline, Stage::Expected));
    }

    /// A unit has been unpaused.
    pub fn begin(&self, record: &UnitRecord) {
        if !self.is_active() {
            return self.session.recorder.step(&record.name, Step::Moved);
        }
        self.session.recorder.expect_recorded(record);
        self.session.recorder.step(&record.name, Step::TakeOver);
        record.clusters.values().for_each(|recorded| self.await_cluster(&record.name, &recorded.baseline));
    }

    pub fn await_cluster(&self, unit: &str, baseline: &Baseline) {
        self.add(unit, baseline, Stage::Awaited { since: Instant::now(), nudged: None });
    }

    fn add(&self, unit: &str, baseline: &Baseline, stage: Stage) {
        let ward = Ward { unit: unit.into(), baseline: Arc::new(baseline.clone()), stage };
        self.wards.locked().insert(baseline.cluster.clone(), ward);
    }

    fn wards(&self, wanted: impl Fn(Stage) -> bool) -> Vec<Ward> {
        self.wards.locked().values().filter(|ward| wanted(ward.stage)).cloned().collect()
    }

    /// Runs `work`, which unpauses units, and returns once they too have been verified. A rollout
    /// is a finding and no error: the move is over all the same.
    pub async fn beside<T>(&self, work: LocalBoxFuture<'_, Result<T>>) -> Result<T> {
        if !self.is_active() {
            return work.await;
        }
        let all_begun = CancellationToken::new();
        let (watching, begin) = tokio::sync::oneshot::channel();
        let work = async {
            // Whether or not the watch has started: a move must be able to end without it.
            let _ = begin.await;
            let _done = all_begun.clone().drop_guard();
            work.await.and_then(|done| self.write_record().map(|()| done))
        };
        let verify = async {
            let steps = async {
                self.take_over(&all_begun).await?;
                let late: Vec<_> = self.wards(|stage| stage == Stage::TimedOut);
                let names = some_of(late.iter().map(|ward| &ward.baseline.cluster));
                ensure!(self.alone || late.is_empty(), "the target has not taken over Cluster {names}");
                self.observe().await
            };
            self.session.until_stopped(self.watched(watching, steps)).await
        };
        let (done, verified) = tokio::join!(work, verify);
        // With nothing unpaused there is nothing to verify, and so nothing that a signal cut short.
        done.and_then(|done| if self.wards.locked().is_empty() { Ok(done) } else { verified.map(|()| done) })
    }

    fn write_record(&self) -> Result<()> {
        let baselines: Vec<_> = self.wards(|_| true).iter().map(|ward| (*ward.baseline).clone()).collect();
        let settings = &self.session.settings;
        match settings.record.as_ref().filter(|_| !self.alone && !baselines.is_empty()) {
            Some(path) => Proof::write(
                path,
                self.api.real_namespace(&self.namespace),
                baselines,
                self.session.has_recorded.swap(true, Ordering::Relaxed) || settings.all_namespaces,
            ),
            None => Ok(()),
        }
    }

    /// The objects of each of these Clusters, as the target has them now.
    async fn look(&self, wards: &[Ward]) -> Result<Vec<Vec<Object>>> {
        let labels = wards.iter().map(|ward| ward.baseline.cluster.clone()).collect();
        let view = self
            .viewer
            .view(&Focus { kinds: self.kinds.clone(), labels, ..Focus::default() }.cached())
            .await?;
        Ok(objects_of(wards, &view, &self.namespace))
    }
}

fn objects_of(wards: &[Ward], view: &Snapshot, namespace: &str) -> Vec<Vec<Object>> {
    let mut by_cluster: BTreeMap<_, Vec<_>> = BTreeMap::new();
    view.iter()
        .for_each(|object| by_cluster.entry(capi::cluster_name(object)).or_default().push(object.clone()));
    let of = |ward: &Ward| {
        let name = ward.baseline.cluster.as_str();
        let mut objects = by_cluster.get(&Some(name)).cloned().unwrap_or_default();
        let cluster = view.get(&Key::new(capi::CLUSTER, namespace, name));
        let plane = cluster.and_then(capi::control_plane_of).and_then(|key| view.get(key));
        objects.extend(plane.filter(|plane| capi::cluster_name(plane) != Some(name)).cloned());
        objects
    };
    wards.iter().map(of).collect()
}

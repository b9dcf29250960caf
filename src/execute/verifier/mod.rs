//! Did the target take over, and did anything roll? It works beside the move, so a Cluster
//! that is waited for holds up no other.

mod observe;
mod take_over;
mod watchlist;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use futures::future::LocalBoxFuture;
use observe::Observer;
use serde_json::Value;
use take_over::{Role, TakeOver};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use watchlist::{Stage, Watchlist};

use super::Session;
use super::context::Site;
use crate::api::Api;
use crate::check::admission::Admission;
use crate::check::baseline::Baseline;
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::{Catalog, Key, Kind};
use crate::plan::Pins;
use crate::protocol::{Header, UnitRecord};
use crate::record_file::{Earlier, RecordFile};
use crate::report::Step;

pub struct Verifier<'a> {
    session: &'a Session,
    watchlist: Watchlist,
    role: Role,
    waits: bool,
    /// What is unpaused only after the last Cluster. `verify` knows of none.
    shared: BTreeSet<Key>,
}

impl<'a> Verifier<'a> {
    /// For `verify`, which only reads. `labels` are those of the namespace.
    pub fn alone(
        session: &'a Session,
        target: &Arc<Api>,
        namespace: &str,
        catalog: &Catalog,
        admission: &Admission,
        labels: &Value,
        baselines: &[Baseline],
    ) -> Self {
        let clusters = baselines.iter().map(|baseline| baseline.cluster.clone()).collect();
        let kinds: BTreeSet<Arc<Kind>> = catalog.kinds().cloned().collect();
        let has_controllers =
            || catalog.named(CLUSTER).is_some_and(|kind| admission.has_webhook_for(kind, labels));
        Self {
            session,
            watchlist: Watchlist::new(target, namespace, kinds, clusters),
            role: Role::Reader,
            waits: session.settings.wait.unwrap_or_else(has_controllers),
            shared: BTreeSet::new(),
        }
    }

    pub(super) fn of_move(
        session: &'a Session,
        target: &Site,
        namespace: &str,
        header: &Header,
        pins: &Pins,
    ) -> Self {
        let (kinds, clusters) = (target.everything.kinds.clone(), pins.units.keys().cloned().collect());
        Self {
            session,
            watchlist: Watchlist::new(target.api, namespace, kinds, clusters),
            role: if header.holds_health_checks { Role::HolderOfHealthChecks } else { Role::Mover },
            waits: session.settings.wait.unwrap_or(header.holds_health_checks),
            shared: pins.shared.clone(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.role != Role::Mover || self.waits || self.session.settings.watches_or_records()
    }

    pub fn holds_health_checks(&self) -> bool {
        self.role == Role::HolderOfHealthChecks && self.waits
    }

    /// From now on, a change to these Clusters' Machines counts.
    pub fn expect(&self, record: &UnitRecord) {
        if !self.is_active() {
            return;
        }
        for baseline in baselines(record) {
            self.watchlist.add(&record.name, baseline, Stage::Expected);
        }
    }

    /// A unit has been unpaused.
    pub fn begin(&self, record: &UnitRecord) {
        self.session.recorder.expect_recorded(record);
        if !self.is_active() || baselines(record).next().is_none() {
            return self.session.recorder.step(&record.name, Step::Moved);
        }
        self.session.recorder.step(&record.name, Step::TakeOver);
        for baseline in baselines(record) {
            self.await_cluster(&record.name, baseline);
        }
    }

    pub fn await_cluster(&self, unit: &str, baseline: &Baseline) {
        self.watchlist.add(unit, baseline, Stage::Awaited { since: Instant::now(), nudges: 0 });
    }

    /// Runs `work`, which unpauses units, and returns once they too have been verified. A rollout
    /// is a finding and no error: the move is over all the same.
    pub async fn beside<T>(&self, work: LocalBoxFuture<'_, Result<T>>) -> Result<T> {
        let (session, watchlist) = (self.session, &self.watchlist);
        let all_begun = CancellationToken::new();
        let (watching, begin) = tokio::sync::oneshot::channel();
        let work = async {
            // Whether or not the watch has started: a move must be able to end without it.
            let _ = begin.await;
            let _done = all_begun.clone().drop_guard();
            work.await.and_then(|done| self.write_record().map(|()| done))
        };
        let observer = Observer { session, watchlist, role: self.role };
        let take_over =
            TakeOver { session, watchlist, role: self.role, waits: self.waits, shared: &self.shared };
        let steps = async {
            take_over.await_all(&all_begun).await?;
            let late = watchlist.at(|stage| stage == Stage::TimedOut);
            let names = some_of(late.iter().map(|cluster| &cluster.key.name));
            ensure!(
                self.role == Role::Reader || late.is_empty(),
                "the target has not taken over Cluster {names}"
            );
            observer.observe().await
        };
        let (done, verified) = tokio::join!(work, session.until_stopped(observer.watch(watching, steps)));
        let done = done?;
        // With no Cluster unpaused there is none to verify, and so nothing that a signal cut short.
        if !watchlist.at(|_| true).is_empty() {
            verified?;
        } else if session.stop.is_cancelled() {
            return Ok(done);
        }
        session.until_stopped(take_over.await_spare_hosts()).await?;
        Ok(done)
    }

    fn write_record(&self) -> Result<()> {
        let (settings, watchlist) = (&self.session.settings, &self.watchlist);
        let baselines: Vec<_> =
            watchlist.at(|_| true).iter().map(|cluster| (*cluster.baseline).clone()).collect();
        let Some(path) = &settings.record else { return Ok(()) };
        if self.role == Role::Reader || baselines.is_empty() {
            return Ok(());
        }
        let is_begun = self.session.has_recorded.swap(true, Ordering::Relaxed) || settings.all_namespaces;
        let earlier = if is_begun { Earlier::Keep } else { Earlier::Replace };
        RecordFile::write(path, watchlist.api.real_namespace(&watchlist.namespace), baselines, earlier)
    }
}

/// A unit that only marks have told of may have none.
fn baselines(record: &UnitRecord) -> impl Iterator<Item = &Baseline> {
    record
        .clusters
        .values()
        .map(|recorded| &recorded.baseline)
        .filter(|baseline| !baseline.cluster.is_empty())
}

//! The target's half of a move, which a restore and a drill use too.

use std::ops::Deref;
use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use tokio::time::sleep;
use tracing::info;

use super::copy::{Batch, Copier};
use super::verifier::Verifier;
use super::{CATCH_UP, End, POLL, Session, Site, namespaces};
use crate::check::baseline::Baseline;
use crate::check::pause::blocks_move;
use crate::journal::{Header, Purpose, UnitRecord};
use crate::model::marks::Brand;
use crate::model::{Object, Snapshot, capi};
use crate::plan::{Pins, Plan, Unit};

pub struct Arrival<'a> {
    pub session: &'a Session,
    site: Site<'a>,
    end: End<'a>,
    pub plan: &'a Plan,
    pub header: Header,
    pub copier: Copier<'a>,
    pub verifier: Verifier<'a>,
}

impl<'a> Deref for Arrival<'a> {
    type Target = Site<'a>;

    fn deref(&self) -> &Site<'a> {
        &self.site
    }
}

impl<'a> Arrival<'a> {
    pub fn new(
        session: &'a Session,
        end: End<'a>,
        namespace: &str,
        header: Header,
        plan: &'a Plan,
        pins: &Pins,
    ) -> Self {
        let site = Site::new(end, namespace, header.copied_kinds(&session.table), pins);
        let brand = Brand::shared(&header.source, namespace);
        let copier = Copier::new(session, site.api.clone(), brand, &header, plan);
        Self {
            session,
            verifier: Verifier::of_move(session, &site, &header),
            site,
            end,
            plan,
            header,
            copier,
        }
    }

    /// Gives the target its namespaces, the lock and the journal.
    pub async fn open(&self) -> Result<()> {
        try_join_all(self.header.created_namespaces.iter().map(|name| namespaces::ensure(&self.api, name)))
            .await?;
        self.session.locks.acquire(&self.api, &self.namespace).await?;
        self.journal.write_header(&self.header).await
    }

    /// Puts in a unit's record what has been confirmed.
    pub fn note_confirmed(&self, record: &mut UnitRecord, unit: &Unit, view: &Snapshot) {
        record.objects = self.count_copies(view, &record.name);
        record.newest = unit.members.iter().map(Object::created).max().unwrap_or_default().into();
        for cluster in unit.clusters() {
            if let (Some(recorded), Some(copy)) =
                (record.clusters.get_mut(&cluster.key.name), view.get(&cluster.key))
            {
                recorded.generation = cluster.generation();
                recorded.copy_uid = copy.uid().into();
                let workload = self.session.workload(&cluster.key).or(recorded.baseline.workload.take());
                recorded.baseline = Baseline { workload, ..Baseline::of(cluster, &unit.members) };
            }
        }
    }

    /// Hands a unit to the controllers, and to the verifier.
    pub async fn resume(&self, record: &UnitRecord, view: &Snapshot, was_running: bool) -> Result<()> {
        let hold = self.verifier.holds_health_checks() && !was_running;
        self.verifier.expect(record);
        self.site.resume(record, &self.copier.brand, view, hold).await?;
        if !was_running && self.header.purpose == Purpose::Move {
            self.session.recorder.unpaused(record);
        }
        self.verifier.begin(record);
        Ok(())
    }

    /// Each unit confirms these again. Copying them first finds trouble before more are paused.
    pub async fn copy_ahead(&self, shared: &[Object]) -> Result<()> {
        // A provider may lift block-move only in answer to a pause.
        if shared.iter().any(blocks_move) {
            return Ok(());
        }
        self.copier.sync(&Batch { shared, ..Batch::default() }, &Snapshot::default()).await?;
        self.await_classes().await
    }

    /// Each write to a Cluster whose class is not reconciled costs 4 s in the webhooks.
    pub fn classes_to_await(&self) -> Vec<&Object> {
        let guarded = |cluster: &&Object| self.end.has_webhook_for(&cluster.kind);
        let clusters = self.plan.clusters().filter(guarded);
        let used: Vec<_> = clusters.filter_map(capi::class_of).collect();
        let awaited = |class: &&Object| used.contains(&class.key) && class.annotation(capi::PAUSED).is_none();
        self.plan.shared_objects().filter(awaited).collect()
    }

    async fn await_classes(&self) -> Result<()> {
        let started = Instant::now();
        for class in self.classes_to_await() {
            while !self
                .api
                .get(&class.kind, &class.key)
                .await?
                .is_some_and(|copy| capi::class_is_reconciled(&copy))
            {
                if started.elapsed() > CATCH_UP {
                    info!(
                        "{} is not reconciled on the target yet; writes to its Clusters will be slow",
                        class.key
                    );
                    return Ok(());
                }
                sleep(POLL).await;
            }
        }
        Ok(())
    }
}

//! A move as a whole: its units side by side, and those that an earlier run has left.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use tokio::sync::{RwLock, SetOnce};

use super::arrival::Arrival;
use super::departure::Departure;
use super::{End, Saver, Session, Site, alone, pause, pins, records};
use crate::api;
use crate::journal::{Header, Phase, State, UnitRecord};
use crate::model::rules::Trait;
use crate::model::{Catalog, Snapshot, capi, marks};
use crate::plan::{Plan, Shared, Unit};
use crate::report::Step;
use crate::sync::Locked;

pub struct Mover<'a> {
    pub(super) session: &'a Session,
    pub(super) source: Departure<'a>,
    pub(super) target: Arrival<'a>,
    pub(super) plan: &'a Plan,
    pub saver: Option<Arc<Saver>>,
    /// Whether the target has been made ready for the units, once that is known.
    pub(super) prepared: SetOnce<bool>,
    /// Read-locked by each committed unit, so that a shutdown can let those go first.
    pub(super) finishing: RwLock<()>,
    /// Units that could neither be finished nor undone.
    stuck: Mutex<BTreeSet<String>>,
}

impl<'a> Mover<'a> {
    pub fn new(
        session: &'a Session,
        [source, target]: [End<'a>; 2],
        namespace: &str,
        catalog: &Catalog,
        header: Header,
        plan: &'a Plan,
    ) -> Self {
        let records = records(Some(source.journal), Some(target.journal));
        let mut pins = pins(Some(&header), &records);
        pins.add(plan);
        let site = Site::new(source, namespace, catalog.kinds().cloned().collect(), &pins);
        let target = Arrival::new(session, target, namespace, header, plan, &pins);
        if records.iter().any(|record| record.state == State::Committed) {
            target.copier.note_commit();
        }
        Self {
            session,
            source: Departure { session, site, plan },
            target,
            plan,
            saver: None,
            prepared: SetOnce::new(),
            finishing: RwLock::default(),
            stuck: Mutex::default(),
        }
    }

    /// Moves every unit of the plan that no earlier run has decided. Returns whether all went well.
    pub async fn run(&self) -> Result<bool> {
        let undecided =
            |unit: &&Unit| self.source.journal.unit(&unit.name).is_none_or(|r| r.state == State::Started);
        let mut units: Vec<_> = self.plan.units.iter().filter(undecided).collect();
        // Those that an earlier run left paused have waited longest.
        units.sort_by_key(|unit| self.source.journal.unit(&unit.name).is_none());
        units.iter().for_each(|unit| self.session.recorder.expect(unit, None));
        let earlier = self.session.recorder.edit(|report| std::mem::replace(&mut report.unfinished, true));
        if let Err(error) = self.source.journal.write_header(&self.target.header).await {
            self.session.recorder.edit(|report| report.unfinished = earlier || !api::is_refusal(&error));
            return Err(error);
        }
        let open = async {
            let opened = self.open().await;
            let _ = self.prepared.set(opened.is_ok());
            opened
        };
        let moves = async {
            // The target is prepared while the first pauses settle, unless that may take long.
            if !self.target.classes_to_await().is_empty() {
                self.prepared.wait().await;
            }
            let moves = stream::iter(&units).map(|unit| self.move_unit(unit));
            moves.buffer_unordered(self.session.settings.max_paused).collect::<Vec<bool>>().await
        };
        let work = async {
            let (opened, moved) = tokio::join!(open, moves);
            match (self.settle_shared(opened.is_ok() && units.is_empty()).await, opened) {
                (Err(then), Err(cause)) => Err(cause.context(then)),
                (settled, opened) => settled.map(|()| opened.map(|()| moved.into_iter().all(|moved| moved))),
            }
        };
        self.verified(Box::pin(work)).await?
    }

    /// Prepares the target, and stills the shared objects that no Cluster's pause reaches.
    async fn open(&self) -> Result<()> {
        self.target.open().await?;
        let needs_restraint =
            |shared: &&Shared| shared.kept.is_none() || shared.object.has(Trait::AlwaysShared);
        let restrain = self
            .plan
            .shared
            .iter()
            .filter(needs_restraint)
            .map(|shared| self.source.api.edit(&shared.object, marks::restrain));
        let restrain = async { Ok(try_join_all(restrain).await?) };
        let leaving = self.plan.leaving_shared();
        let shared: Vec<_> = self.plan.shared_objects().cloned().collect();
        // Each unit saves them again, but there may be none.
        if let Some(saver) = self.saver.as_ref().filter(|_| self.plan.units.is_empty() && !shared.is_empty())
        {
            saver.save(shared.iter(), None).await?;
        }
        let prepare = async {
            tokio::try_join!(restrain, self.ensure_deletable(leaving), self.target.copy_ahead(&shared))
        };
        self.session.until_stopped(prepare).await.map(drop)
    }

    /// Finishes the units that are committed, and undoes those that were being undone or have
    /// lost a Cluster. With `give_up` it undoes the undecided ones too.
    pub async fn recover(&self, give_up: bool) -> Result<()> {
        if self.target.header.phase != Phase::Open {
            return Ok(());
        }
        let mut records = records(Some(self.source.journal), Some(self.target.journal));
        if give_up || self.source.journal.header().is_none() {
            records.extend(self.unrecorded_units(&records).await?);
        }
        let is_there = |record: &UnitRecord| {
            let unit = self.plan.unit(&record.name);
            record
                .clusters
                .values()
                .all(|recorded| unit.clusters().any(|cluster| cluster.uid() == recorded.uid))
        };
        records.retain(|record| give_up || record.state != State::Started || !is_there(record));
        records.sort_by_key(|record| record.state != State::Committed);
        let steps = records.into_iter().map(async |record| {
            let unit = self.plan.unit(&record.name);
            self.session.recorder.expect(&unit, Some(&record));
            let mut job = self.source.job(unit, record);
            // It is not known what an earlier run has left where.
            job.seen.add(&self.target.everything);
            match job.record.state {
                State::Committed => drop(self.finish(&mut job, false).await),
                _ => self.undo(&mut job).await,
            }
        });
        stream::iter(steps).buffer_unordered(self.session.settings.max_paused).count().await;
        Ok(())
    }

    /// Units with marks but no record: the source was aborted alone, or a write landed late.
    async fn unrecorded_units(&self, records: &[UnitRecord]) -> Result<Vec<UnitRecord>> {
        let copies: Arc<Snapshot> = self.target.viewer.view(&self.target.everything).await?;
        let paused = self.plan.units.iter().filter(|unit| unit.clusters().any(marks::paused_by_us));
        let names: BTreeSet<_> = (copies.iter().filter_map(|copy| self.target.copier.brand.unit_of(copy)))
            .chain(paused.map(|unit| unit.name.as_str()))
            .filter(|&name| records.iter().all(|record| record.name != name))
            .collect();
        let mut unrecorded = Vec::new();
        for name in names {
            let unit = self.plan.unit(name);
            if unit.members.iter().any(|member| member.is(capi::CLUSTER)) {
                unrecorded.push(UnitRecord { state: State::Undoing, ..pause::record(&unit, None) });
            } else {
                self.session.recorder.finding(alone::uncommitted_copy(name));
                self.stuck.locked().insert(name.into());
            }
        }
        Ok(unrecorded)
    }

    /// Takes over the units that an earlier stage of this run could not settle.
    pub fn inherit_stuck(&self, units: BTreeSet<String>) {
        self.stuck.locked().extend(units);
    }

    pub fn stuck_units(&self) -> BTreeSet<String> {
        self.stuck.locked().clone()
    }

    pub(super) fn step(&self, unit: &str, step: Step) {
        self.session.recorder.step(unit, step);
    }

    pub(super) fn give_up_on(&self, unit: &str, error: &anyhow::Error) {
        self.session.recorder.failed(unit, error);
        self.stuck.locked().insert(unit.into());
    }
}

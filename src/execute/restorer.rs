//! A move's target half with a backup for its source. The journal is on the target alone, and
//! a unit is committed only when it is about to be unpaused.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};

use super::arrival::Arrival;
use super::confirm::RECOPIES;
use super::copy::Batch;
use super::release::{has_taken_over, incomplete};
use super::{End, Session, pause, pins};
use crate::check::Check;
use crate::discover::Focus;
use crate::journal::{Header, Phase, Purpose, State, UnitRecord};
use crate::model::content::some_of;
use crate::model::managers::{Managers, PAUSE_FIELD};
use crate::model::{Object, Snapshot, capi};
use crate::plan::{Plan, Unit};
use crate::report::Step;

pub struct Restorer<'a>(Arrival<'a>);

impl<'a> Restorer<'a> {
    pub fn new(session: &'a Session, end: End<'a>, namespace: &str, header: Header, plan: &'a Plan) -> Self {
        let records = end.journal.units();
        let mut pins = pins(Some(&header), &records);
        pins.add(plan);
        let target = Arrival::new(session, end, namespace, header, plan, &pins);
        if records.iter().any(|record| record.state == State::Committed) {
            target.copier.note_commit();
        }
        Self(target)
    }

    /// Removes what is not committed, and finishes the rest.
    pub async fn abort(session: &Session, end: End<'_>, namespace: &str) -> Result<()> {
        Restorer::new(session, end, namespace, end.journal.header().unwrap_or_default(), &Plan::default())
            .give_up()
            .await
    }

    pub async fn give_up(&self) -> Result<()> {
        let target = &self.0;
        let work = async {
            let settle = async |record: UnitRecord| {
                if record.state == State::Committed {
                    self.resume(&record, None).await
                } else if record.objects > 0 && self.is_running(&record).await? {
                    self.activate(record, None).await
                } else {
                    self.undo(&record).await
                }
            };
            let settled: Vec<_> = stream::iter(target.journal.units())
                .map(settle)
                .buffer_unordered(self.side_by_side())
                .collect()
                .await;
            settled.into_iter().collect::<Result<()>>()?;
            self.settle(target.header.has_moved(), true).await
        };
        target.verifier.beside(Box::pin(work)).await?;
        self.close().await
    }

    /// Restores every unit of the plan, and unpauses it unless `hold`. Returns whether all went well.
    pub async fn run(&self, hold: bool) -> Result<bool> {
        let (target, recorder) = (&self.0, &self.0.session.recorder);
        target.plan.units.iter().for_each(|unit| recorder.expect(unit, None));
        recorder.edit(|report| (report.unfinished, report.held) = (true, false));
        let work = async {
            let shared: Vec<_> = target.plan.shared_objects().cloned().collect();
            let opened = async {
                target.open().await?;
                target.session.until_stopped(target.copy_ahead(&shared)).await
            };
            if let Err(error) = opened.await {
                // What earlier runs have restored stays as it is, and so does their journal.
                if target.journal.units().is_empty() {
                    self.settle(false, false).await?;
                }
                return Ok(Err(error));
            }
            let restores =
                stream::iter(&target.plan.units).map(|unit| self.restore_unit(unit, &shared, hold));
            let restored: Vec<_> = restores.buffer_unordered(self.side_by_side()).collect().await;
            let complete =
                restored.into_iter().collect::<Result<Vec<_>>>()?.into_iter().all(|restored| restored);
            if hold && (complete || !target.journal.units().is_empty()) {
                recorder.edit(|report| report.held = complete);
                return Ok(Ok(complete));
            }
            let others = target.journal.units().into_iter().filter(|record| record.state == State::Committed);
            for record in others.filter(|record| target.plan.unit(&record.name).members.is_empty()) {
                self.resume(&record, None).await?;
            }
            self.settle(target.plan.units.is_empty(), complete).await.map(|()| Ok(complete))
        };
        let restored = target
            .verifier
            .beside(Box::pin(work))
            .await
            .inspect_err(|_| recorder.edit(|report| report.held = false))?;
        self.close().await?;
        restored
    }

    fn side_by_side(&self) -> usize {
        self.0.session.settings.max_paused
    }

    /// Returns whether it is restored. An error means that it could not be undone or finished either.
    async fn restore_unit(&self, unit: &Unit, shared: &[Object], hold: bool) -> Result<bool> {
        let (target, recorder) = (&self.0, &self.0.session.recorder);
        let mut record = match target.journal.unit(&unit.name) {
            Some(record) if hold && record.objects > 0 && record.state != State::Undoing => {
                recorder.found_at(&unit.name, Step::Held);
                return Ok(true);
            }
            Some(record) if record.state == State::Committed => {
                return self.resume(&record, None).await.map(|()| true);
            }
            // What was put right while it was held is not copied over.
            Some(record) if record.state == State::Started && record.objects > 0 => {
                return self.activate(record, None).await.map(|()| true);
            }
            Some(record) if record.state == State::Undoing => {
                self.undo(&record).await.map(|()| fresh_record(unit))?
            }
            _ => fresh_record(unit),
        };
        if target.session.stop.is_cancelled() {
            return Ok(false);
        }
        recorder.step(&unit.name, Step::Copy);
        let confirm = async {
            target.journal.write_unit(&record).await?;
            target.session.until_stopped(self.copy_until_confirmed(unit, shared)).await
        };
        let view = match confirm.await {
            Ok(view) => view,
            Err(error) => {
                recorder.failed(&unit.name, &error);
                return self.undo(&record).await.map(|()| false);
            }
        };
        target.note_confirmed(&mut record, unit, &view);
        target.copier.forget(&unit.name);
        if hold {
            target.journal.write_unit(&record).await?;
            recorder.step(&unit.name, Step::Held);
        } else {
            self.activate(record, Some(view)).await?;
        }
        Ok(true)
    }

    /// Commits a unit that was confirmed, and unpauses it.
    async fn activate(&self, record: UnitRecord, view: Option<Arc<Snapshot>>) -> Result<()> {
        let view = self.or_read(view, &record).await?;
        self.ensure_whole(&record, &view)?;
        let record = UnitRecord { state: State::Committed, ..record };
        self.0.journal.write_unit(&record).await?;
        self.0.copier.note_commit();
        self.resume(&record, Some(view)).await
    }

    async fn or_read(&self, view: Option<Arc<Snapshot>>, record: &UnitRecord) -> Result<Arc<Snapshot>> {
        let unit = self.0.plan.unit(&record.name);
        let focus = Focus {
            whole: unit.members.is_empty(),
            kinds: self.0.everything.kinds.clone(),
            ..Focus::on(&unit.members)
        };
        Ok(if let Some(view) = view {
            view
        } else {
            self.0.viewer.view(&focus.cached_except(&unit.members)).await?
        })
    }

    fn ensure_whole(&self, record: &UnitRecord, view: &Snapshot) -> Result<()> {
        let copies = self.0.count_copies(view, &record.name);
        ensure!(
            copies >= record.objects || self.0.session.skips(Check::WholeCopy),
            incomplete(record, copies)
        );
        Ok(())
    }

    /// Whether someone has unpaused a restored Cluster by hand. Its controllers then know more than the backup.
    async fn is_running(&self, record: &UnitRecord) -> Result<bool> {
        let is_own = |cluster: &&Object| {
            cluster.key.namespace == self.0.namespace && record.clusters.contains_key(&cluster.key.name)
        };
        let is_branded = |cluster: &&Object| self.0.copier.brand.unit_of(cluster).is_some();
        let clusters = self.0.all_clusters().await?;
        Ok(self.0.header.purpose == Purpose::Restore
            && !clusters.iter().filter(is_own).filter(is_branded).all(capi::is_paused))
    }

    async fn copy_until_confirmed(&self, unit: &Unit, shared: &[Object]) -> Result<Arc<Snapshot>> {
        let batch = Batch { unit: &unit.name, members: &unit.members, shared, ..Batch::default() };
        let objects = || unit.members.iter().chain(shared);
        let (focus, mut written) = (Focus::on(objects()).cached_except(objects()), Vec::new());
        for _ in 0..RECOPIES {
            let view = self.0.viewer.view(&focus).await?;
            written = self.0.copier.sync(&batch, &view).await?;
            if written.is_empty() {
                return Ok(view);
            }
        }
        bail!("{} kept changing on the target", some_of(written))
    }

    /// With no `view`, the unit was committed by an earlier run.
    async fn resume(&self, record: &UnitRecord, view: Option<Arc<Snapshot>>) -> Result<()> {
        let target = &self.0;
        target.session.recorder.expect_recorded(record);
        let view = self.or_read(view, record).await?;
        let running = target.header.has_moved() || has_taken_over(record, &target.copier.brand, &view);
        if !running {
            self.ensure_whole(record, &view)?;
        }
        target.resume(record, &view, running).await
    }

    async fn undo(&self, record: &UnitRecord) -> Result<()> {
        let target = &self.0;
        target.session.recorder.expect_recorded(record);
        target.api.drain().await;
        ensure!(
            !self.is_running(record).await?,
            "Cluster {} was unpaused before it was whole; pause it, and run this again",
            record.name
        );
        target.begin_undo(record).await?;
        target.remove_copies(&record.name).await?;
        target.journal.erase_unit(&record.name).await?;
        target.copier.forget(&record.name);
        target.session.recorder.step(&record.name, Step::Undone);
        Ok(())
    }

    /// The shared objects stay if a unit does, or if they are `wanted_alone`. The journal stays
    /// open unless the restore is `complete`: it is how the next run knows what is restored.
    async fn settle(&self, wanted_alone: bool, complete: bool) -> Result<()> {
        let target = &self.0;
        target.api.drain().await;
        let (committed, held): (Vec<_>, Vec<_>) =
            target.journal.units().into_iter().partition(|record| record.state == State::Committed);
        target.session.recorder.edit(|report| report.held = complete && !held.is_empty());
        if committed.is_empty() && !wanted_alone {
            return if held.is_empty() { target.withdraw().await } else { Ok(()) };
        }
        if complete && held.is_empty() {
            target
                .journal
                .write_header(&Header { phase: Phase::TakingOver, ..target.header.clone() })
                .await?;
        }
        target.hand_over_shared(&target.copier.brand, &*target.viewer.view(&target.everything).await?).await
    }

    async fn close(&self) -> Result<()> {
        let (journal, recorder) = (self.0.journal, &self.0.session.recorder);
        if journal.header().is_some_and(|header| header.has_moved()) {
            journal.erase().await?;
        }
        recorder.edit(|report| report.unfinished = !journal.is_empty());
        Ok(())
    }

    /// All that the target has of the restored kinds.
    pub async fn view(&self) -> Result<Arc<Snapshot>> {
        Ok(self.0.viewer.view(&self.0.everything).await?)
    }
}

fn fresh_record(unit: &Unit) -> UnitRecord {
    let mut record = pause::record(unit, None);
    for (recorded, cluster) in record.clusters.values_mut().zip(unit.clusters()) {
        recorded.pause_managers = Managers::of(cluster).on(PAUSE_FIELD);
    }
    record
}

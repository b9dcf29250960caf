//! Carries a plan out, and takes it back. Every step reads where things stand before it acts,
//! so a run that starts after a kill takes the same path as one that was never stopped.

pub mod alone;
mod confirm;
mod copy;
mod namespaces;
mod open;
mod pause;
mod release;
mod remove;
mod schedule;
mod settle;
mod site;
mod undo;
mod unit;

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
pub use site::Site;
use tokio::sync::{RwLock, SetOnce};
use tokio_util::sync::CancellationToken;

use crate::api::{self, Api};
use crate::check::admission::Admission;
use crate::check::{Check, Finding};
use crate::journal::lock::Locks;
use crate::journal::{Header, Journal, Phase, State, UnitRecord};
use crate::model::marks::{self, Brand};
use crate::model::{Catalog, Snapshot, capi};
use crate::plan::{Pins, Plan, Unit};
use crate::report::{Recorder, Step};
use crate::sync::Locked;

/// How long a controller's or a webhook's cache is given to catch up.
const CATCH_UP: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
/// How often to look again at objects that keep changing.
const ROUNDS: usize = 20;

pub struct Settings {
    pub max_paused: usize,
    pub pause_timeout: Duration,
    pub block_timeout: Duration,
    pub grace_period: Duration,
    pub skipped: Vec<Check>,
}

/// What lasts for the whole process.
pub struct Session {
    pub settings: Settings,
    pub recorder: Recorder,
    pub locks: Locks,
    /// Cancelled by the first signal.
    pub stop: CancellationToken,
}

impl Session {
    pub fn skips(&self, check: Check) -> bool {
        self.settings.skipped.contains(&check)
    }

    /// Fails with the finding, unless it is a warning or its check is skipped.
    pub fn tolerate(&self, finding: Finding) -> Result<Finding> {
        match finding.unless_skipped(&self.settings.skipped) {
            finding if finding.blocks() => Err(finding.into()),
            finding => Ok(finding),
        }
    }

    /// For work that a signal may simply end.
    pub async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(anyhow::anyhow!("interrupted")))
    }
}

/// One side as the survey found it.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub api: &'a Arc<Api>,
    pub journal: &'a Journal,
    pub admission: &'a Admission,
}

pub struct Mover<'a> {
    session: &'a Session,
    source: Site<'a>,
    target: Site<'a>,
    header: Header,
    plan: &'a Plan,
    pins: Pins,
    copier: copy::Copier<'a>,
    /// Whether the target has been made ready for the units, once that is known.
    prepared: SetOnce<bool>,
    /// Read-locked by each committed unit, so that a shutdown can let those go first.
    finishing: RwLock<()>,
    /// Units that could neither be finished nor undone.
    stuck: Mutex<BTreeSet<String>>,
}

/// What the journals say about a plan, whichever side still has them.
pub fn pins(header: Option<&Header>, records: &[UnitRecord]) -> Pins {
    let units =
        records.iter().flat_map(|unit| unit.clusters.keys().map(|name| (name.clone(), unit.name.clone())));
    Pins { shared: header.map(|header| header.shared.clone()).unwrap_or_default(), units: units.collect() }
}

/// The source's records, and the mirrors of any that it no longer has.
pub fn records(source: Option<&Journal>, target: Option<&Journal>) -> Vec<UnitRecord> {
    let mut records = source.map(Journal::units).unwrap_or_default();
    let known: HashSet<_> = records.iter().map(|record| record.name.clone()).collect();
    let mirrors =
        target.map(Journal::units).into_iter().flatten().filter(|mirror| !known.contains(&mirror.name));
    // A mirror is written before the first delete, so it cannot say that there has been none.
    records.extend(mirrors.map(|mirror| UnitRecord { deleting: true, ..mirror }));
    records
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
        pins.shared.extend(plan.shared_objects().map(|object| object.key.clone()));
        for unit in &plan.units {
            pins.units.extend(unit.clusters().map(|cluster| (cluster.key.name.clone(), unit.name.clone())));
        }
        let copies = header.kinds.iter().cloned().map(Arc::new).collect();
        let source = Site::new(source, namespace, catalog.kinds().cloned().collect(), &pins);
        let target = Site::new(target, namespace, copies, &pins);
        let brand = Brand::shared(&header.source, namespace);
        let copier = copy::Copier::new(session, target.api.clone(), brand, &header, plan);
        if records.iter().any(|record| record.state == State::Committed) {
            copier.note_commit();
        }
        Self {
            session,
            source,
            target,
            header,
            plan,
            pins,
            copier,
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
        if let Err(error) = self.source.journal.write_header(&self.header).await {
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
            if !self.classes_to_await().is_empty() {
                self.prepared.wait().await;
            }
            let moves = stream::iter(&units).map(|unit| self.move_unit(unit));
            moves.buffer_unordered(self.session.settings.max_paused).collect::<Vec<bool>>().await
        };
        let (opened, moved) = tokio::join!(open, moves);
        let settled = self.settle(opened.is_ok() && units.is_empty()).await;
        match (opened, settled) {
            (Err(cause), Err(then)) => Err(cause.context(then)),
            (opened, settled) => opened.and(settled).map(|()| moved.into_iter().all(|moved| moved)),
        }
    }

    /// Finishes the units that are committed, and undoes those that were being undone or have
    /// lost a Cluster. With `give_up` it undoes the undecided ones too.
    pub async fn recover(&self, give_up: bool) -> Result<()> {
        if self.header.phase != Phase::Open {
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
            let mut job = self.job(unit, record);
            job.look_at_everything(&self.source, &self.target);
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
        let names: BTreeSet<_> = (copies.iter().filter_map(|copy| self.copier.brand.unit_of(copy)))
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

    fn step(&self, unit: &str, step: Step) {
        self.session.recorder.step(unit, step);
    }

    fn give_up_on(&self, unit: &str, error: &anyhow::Error) {
        self.session.recorder.failed(unit, error);
        self.stuck.locked().insert(unit.into());
    }

    fn plan_of(&self, view: &Snapshot) -> Plan {
        Plan::new(view, &self.source.namespace, &[], &self.pins)
    }
}

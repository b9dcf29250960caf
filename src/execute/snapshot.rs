//! Reads units in one consistent state each, for a backup.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::departure::{Departure, Job};
use super::lifting::lift;
use super::{End, Harvest, Session, Site, pause};
use crate::api::{Api, is_refusal};
use crate::check::{Check, Finding};
use crate::discover::{Focus, Viewer};
use crate::journal::Header;
use crate::model::content::{compare, some_of};
use crate::model::{Catalog, Key, Object};
use crate::plan::{Pins, Plan, Unit};
use crate::report::Step;
use crate::sync::Locked;

/// Between two readings that have to agree. A running controller gets longer to show itself.
const GAP_PAUSED: Duration = Duration::from_millis(200);
const GAP_RUNNING: Duration = Duration::from_secs(1);

/// The objects in which two readings differ, status aside.
fn changes(before: &[Object], now: &[Object]) -> Vec<Key> {
    let mut before: BTreeMap<_, _> = before.iter().map(|object| (&object.key, object)).collect();
    let is_same = |old: &Object, new: &Object| {
        old.uid() == new.uid()
            && (old.resource_version() == new.resource_version() || compare(old, new).is_none())
    };
    let changed: Vec<_> =
        now.iter().filter(|new| !before.remove(&new.key).is_some_and(|old| is_same(old, new))).collect();
    changed.into_iter().map(|object| &object.key).chain(before.into_keys()).cloned().collect()
}

/// Fails once the time for a steady reading is up, unless the check is skipped.
fn is_steady_enough(session: &Session, changes: &[Key], since: Instant) -> Result<bool> {
    if changes.is_empty() || since.elapsed() < session.settings.pause_timeout {
        return Ok(changes.is_empty());
    }
    let message = format!("{} kept changing, so no two readings agreed", some_of(changes));
    session.recorder.finding(
        session.tolerate(
            Check::Steady.error(message, "stop whatever writes to them, or raise --pause-timeout"),
        )?,
    );
    Ok(true)
}

/// Writes nothing: it reads until each unit, and what they share, has been the same twice running.
pub async fn running(
    session: &Session,
    api: &Arc<Api>,
    namespace: &str,
    catalog: &Catalog,
    plan: &Plan,
    pins: &Pins,
) -> Result<Plan> {
    let outside = plan.shared_objects().map(|object| object.key.clone()).collect();
    let viewer = Viewer::new(api.clone(), namespace, [].into(), &outside);
    let everything = Focus { kinds: catalog.kinds().cloned().collect(), whole: true, ..Focus::default() };
    let (mut before, mut steady, since) = (plan.clone(), BTreeMap::new(), Instant::now());
    loop {
        sleep(GAP_RUNNING).await;
        let mut now = Plan::new(&*viewer.view(&everything).await?, namespace, &[], pins);
        let shared = |plan: &Plan| plan.shared_objects().cloned().collect::<Vec<_>>();
        let mut changed = changes(&shared(&before), &shared(&now));
        for unit in &now.units {
            if !steady.contains_key(&unit.name) {
                match changes(&before.unit(&unit.name).members, &unit.members) {
                    none if none.is_empty() => drop(steady.insert(unit.name.clone(), unit.clone())),
                    some => changed.extend(some),
                }
            }
        }
        if is_steady_enough(session, &changed, since)? {
            now.units.iter_mut().for_each(|unit| *unit = steady.remove(&unit.name).unwrap_or(unit.clone()));
            return Ok(now);
        }
        before = now;
    }
}

/// Pauses each unit for as long as it takes to read it. The journal lets a later run unpause.
pub async fn paused(
    session: &Session,
    end: End<'_>,
    namespace: &str,
    catalog: &Catalog,
    header: &Header,
    plan: &Plan,
    harvest: &mut Harvest,
) -> Result<()> {
    let mut pins = Pins { chosen: header.chosen.clone(), ..Pins::default() };
    pins.add(plan);
    let source = Departure {
        session,
        site: Site::new(end, namespace, catalog.kinds().cloned().collect(), &pins),
        plan,
    };
    plan.units.iter().for_each(|unit| session.recorder.expect(unit, None));
    harvest.add(plan.shared_objects(), None);
    session.recorder.edit(|report| report.unfinished = true);
    if let Err(error) = source.journal.write_header(header).await {
        session.recorder.edit(|report| report.unfinished = !is_refusal(&error));
        return Err(error);
    }
    let harvest = Mutex::new(harvest);
    let reads = stream::iter(&plan.units).map(async |unit| {
        let read =
            source.read_paused(unit).await.inspect_err(|error| session.recorder.failed(&unit.name, error));
        read.map(|job| harvest.locked().add(job.unit.members.iter().chain(&job.shared), Some(&job.record)))
            .is_ok()
    });
    let saved: Vec<_> = reads.buffer_unordered(session.settings.max_paused).collect().await;
    let paused: Vec<_> = source.journal.units().into_iter().map(|record| record.name).collect();
    ensure!(paused.is_empty(), "the pause of {} could not be put back", some_of(paused));
    source.journal.erase().await?;
    session.recorder.edit(|report| report.unfinished = false);
    ensure!(
        saved.into_iter().all(|saved| saved),
        "not every Cluster could be read, so no backup was written"
    );
    Ok(())
}

impl Departure<'_> {
    async fn read_paused(&self, unit: &Unit) -> Result<Job> {
        let recorder = &self.session.recorder;
        ensure!(!self.session.stop.is_cancelled(), "interrupted");
        let mut job = self.job(unit.clone(), pause::record(unit, None));
        recorder.step(&unit.name, Step::Pause);
        let read = async {
            self.pause(&mut job).await?;
            self.session.until_stopped(self.read_steadily(&mut job)).await
        };
        let read = read.await;
        self.api.drain().await;
        if read.is_ok() {
            self.unpause(&job.record).await?;
            recorder.unpaused(&job.record);
            lift(&self.api, &job.unit.members).await?;
        } else {
            self.restore_unit(&job.record, recorder).await?;
        }
        self.journal.erase_unit(&unit.name).await?;
        recorder.step(&unit.name, if read.is_ok() { Step::Saved } else { Step::Undone });
        read.map(|()| job)
    }

    async fn read_steadily(&self, job: &mut Job) -> Result<()> {
        // Nothing is deleted, so the shared objects need no pause and silence only warns.
        job.shared.clear();
        if let Err(error) = self.await_controllers(job).await {
            self.session.recorder.finding(error.downcast::<Finding>()?.softened());
        }
        let since = Instant::now();
        self.look(self.focus(job).cached(), job).await?;
        loop {
            let before = [&job.unit.members[..], &job.shared].concat();
            sleep(GAP_PAUSED).await;
            self.look(self.focus(job).cached_except(&before), job).await?;
            self.ensure_paused(job)?;
            if is_steady_enough(
                self.session,
                &changes(&before, &[&job.unit.members[..], &job.shared].concat()),
                since,
            )? {
                return Ok(());
            }
        }
    }
}

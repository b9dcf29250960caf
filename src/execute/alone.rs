//! What one side can settle when the other is gone. Neither can make a second manager: the
//! source only takes back what was never committed, and the target only resumes what was.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::arrival::Arrival;
use super::release::{has_taken_over, incomplete};
use super::{End, Session, Site, pause, pins};
use crate::check::{Check, Finding};
use crate::journal::{State, UnitRecord};
use crate::model::Catalog;
use crate::model::marks;
use crate::plan::{Plan, Unit};
use crate::report::Step;

const BY_HAND: &str =
    "run `abort` with both sides; if the other is gone for good, docs/recovery.md says how to go on by hand";

pub fn uncommitted_copy(unit: &str) -> Finding {
    let message = format!(
        "the target has a paused copy of Cluster {unit} that was never committed, and may be incomplete"
    );
    Check::UnfinishedMove.error(message, BY_HAND)
}

pub async fn source(
    session: &Session,
    end: End<'_>,
    namespace: &str,
    catalog: &Catalog,
    plan: &Plan,
) -> Result<()> {
    let header = end.journal.header().unwrap_or_default();
    let mut records = end.journal.units();
    let unrecorded =
        |unit: &&Unit| unit.clusters().any(marks::paused_by_us) && end.journal.unit(&unit.name).is_none();
    records.extend(plan.units.iter().filter(unrecorded).map(|unit| pause::record(unit, None)));
    let pins = pins(Some(&header), &records);
    let site = Site::new(end, namespace, catalog.kinds().cloned().collect(), &pins);
    let mut settled = true;
    for record in &records {
        let unit = plan.unit(&record.name);
        session.recorder.expect(&unit, Some(record));
        if record.state != State::Committed {
            site.begin_undo(record).await?;
            site.restore_unit(record, &session.recorder).await?;
            site.journal.erase_unit(&record.name).await?;
            session.recorder.step(&record.name, Step::Undone);
        } else if unit.members.is_empty() || header.has_moved() {
            session.recorder.found_at(&record.name, Step::Moved);
        } else {
            let message = format!(
                "Cluster {} is committed to the target, so the source cannot take it back",
                record.name
            );
            session.recorder.found_at(&record.name, Step::Release);
            session.recorder.finding(Check::UnfinishedMove.error(message, BY_HAND));
            settled = false;
        }
    }
    site.free_shared(&header).await?;
    ensure!(settled, "some Clusters need the target");
    close(session, &site).await
}

pub async fn target(session: &Session, end: End<'_>, namespace: &str) -> Result<()> {
    let header = end.journal.header().unwrap_or_default();
    let records = end.journal.units();
    let pins = pins(Some(&header), &records);
    let nothing = Plan::default();
    let site = Arrival::new(session, end, namespace, header.clone(), &nothing, &pins);
    site.verifier.beside(resume_committed(&site, &records)).await?;
    close(session, &site).await
}

async fn resume_committed(site: &Arrival<'_>, records: &[UnitRecord]) -> Result<()> {
    let (session, brand) = (site.session, &site.copier.brand);
    let view = site.viewer.view(&site.everything).await?;
    let mut unsettled: BTreeSet<_> = view.iter().filter_map(|copy| brand.unit_of(copy)).collect();
    unsettled.retain(|unit| site.journal.unit(unit).is_none());
    unsettled.iter().for_each(|unit| session.recorder.finding(uncommitted_copy(unit)));
    for record in records {
        session.recorder.expect_recorded(record);
        session.recorder.found_at(&record.name, Step::Resume);
        let copies = site.count_copies(&view, &record.name);
        let running = site.header.has_moved() || has_taken_over(record, brand, &view);
        if copies < record.objects && !running && !session.skips(Check::WholeCopy) {
            session.recorder.finding(incomplete(record, copies));
            unsettled.insert(&record.name);
            continue;
        }
        site.resume(record, &view, running).await?;
    }
    // With the source gone these may be the only copies, so they stay in any case.
    if unsettled.is_empty() || !records.is_empty() {
        site.hand_over_shared(brand, &view).await?;
    }
    ensure!(unsettled.is_empty(), "some Clusters need the source");
    Ok(())
}

async fn close(session: &Session, site: &Site<'_>) -> Result<()> {
    site.journal.erase().await?;
    session.recorder.edit(|report| report.unfinished = false);
    Ok(())
}

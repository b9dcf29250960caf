//! Finds what earlier runs have left in a namespace, for the commands that finish, undo or show it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;

use super::sides::Sides;
use crate::check::{Check, Finding};
use crate::discover::{Focus, Survey, Viewer, kinds};
use crate::execute::{Context, Driver, Ends, Fates, Fence, Session, recollect};
use crate::model::Side;
use crate::model::capi::CLUSTER;
use crate::model::rules::Trait;
use crate::model::{Catalog, Kind, Object, Snapshot, marks};
use crate::plan::{Pins, Plan};
use crate::protocol::{Header, Phase, Purpose, Reach, UnitRecord};

pub struct Unfinished {
    pub header: Header,
    pub records: Vec<UnitRecord>,
    /// What is left on the source, in the scope of the run that began it.
    pub plan: Plan,
}

impl Unfinished {
    /// It only reads. `None` means that no journal and no mark tells of a run.
    pub async fn find(session: &Session, namespace: &str, sides: &mut Sides) -> Result<Option<Self>> {
        // A backup's pauses are the source's own, whatever a target has.
        let is_of_backup = sides.source().is_some_and(|source| source.is_journal_of(Purpose::Backup));
        let count = if is_of_backup { 1 } else { 2 };
        let begun = sides.header();
        let mut records = recollect::records(sides.surveys().take(count).map(|side| &side.journal));
        let mut plan = sides.plan(namespace, &recollect::pins(begun.as_ref(), &records)).await?;
        let found = sides.source.as_ref().map(|source| &source.found);
        let originals = found.map(|found| found.snapshot.clone()).unwrap_or_default();

        let mut header = begun.clone().unwrap_or_default();
        let mut copies = Arc::default();
        if let Some(target) = sides.target()
            && !is_of_backup
        {
            if begun.is_none() {
                header.kinds = served_kinds(target, found.map(|found| &found.catalog)).await?;
            }
            let viewer = Viewer::new(target.api.clone(), namespace, BTreeSet::new(), &header.shared);
            copies = viewer.view(&Focus::everything(header.copied_kinds(&session.table))).await?;
        }
        if begun.is_none() {
            header = reconstruct(header, namespace, sides.source(), sides.target(), &originals, &copies);
        }
        let unrecorded = recollect::unrecorded(&header, namespace, &records, &plan, &originals, &copies);
        let knows_more = begun.is_none() || !unrecorded.is_empty();
        records.extend(unrecorded);
        if begun.is_none() && records.is_empty() && header.shared.is_empty() {
            return Ok(None);
        }
        if knows_more {
            plan = sides.plan(namespace, &recollect::pins(Some(&header), &records)).await?;
        }
        for side in sides.surveys().take(count).filter(|side| !side.can_be_locked()) {
            side.journal.keep_in_memory();
        }
        Ok(Some(Self { header, records, plan }))
    }

    /// Whether a move can go on under the same journals. Any other is first brought to its end.
    pub fn is_resumable(&self, sides: &Sides) -> bool {
        let on_source = sides.source().and_then(|source| source.journal.header());
        self.header.purpose == Purpose::Move
            && !self.header.retires
            && on_source.is_some_and(|header| header.phase == Phase::Open)
            && sides.target().is_some_and(Survey::can_be_locked)
    }

    pub fn context<'a>(&'a self, session: &'a Session, namespace: &'a str, sides: &'a Sides) -> Context<'a> {
        let source = sides.source.as_ref().map(|source| (&source.survey, &source.found.catalog));
        let mut ends = Ends {
            source: reach(session, Side::Source, source),
            target: reach(session, Side::Target, sides.target()),
        };
        match self.header.purpose {
            Purpose::Restore | Purpose::Drill => ends.source = Reach::NoSuchSide,
            Purpose::Backup => ends.target = Reach::NoSuchSide,
            Purpose::Move => {}
        }
        Context::new(session, ends, namespace, self.header.clone(), &self.records, &self.plan)
    }

    pub async fn abort(&self, session: &Session, namespace: &str, sides: &Sides) -> Result<()> {
        Driver::new(self.context(session, namespace, sides), Fates::new()).abort(self.records.clone()).await
    }

    pub async fn recover(&self, session: &Session, namespace: &str, sides: &Sides) -> Result<Fates> {
        Driver::new(self.context(session, namespace, sides), Fates::new()).recover(self.records.clone()).await
    }
}

/// A side that is named and silent may be back at any moment, whatever is skipped.
fn reach<T>(session: &Session, side: Side, seen: Option<T>) -> Reach<T> {
    match seen {
        Some(seen) => Reach::Seen(seen),
        None if session.skips(Check::TwoManagers) && !session.settings.named.contains(&side) => {
            Reach::WrittenOff
        }
        None => Reach::Unreachable,
    }
}

/// The kinds that a move may have copied, where no journal lists them.
async fn served_kinds(target: &Survey, source: Option<&Catalog>) -> Result<BTreeSet<Kind>> {
    let mut catalog = kinds::movable(&target.api).await?;
    let Some(source) = source else { return Ok(catalog.kinds().map(|kind| (**kind).clone()).collect()) };
    let unlabelled =
        source.kinds().filter(|kind| kind.is_ruled(Trait::Included) && catalog.definition(kind).is_none());
    let defined = try_join_all(unlabelled.map(|kind| kinds::define(&target.api, kind))).await?;
    catalog.extend(defined.into_iter().flatten());
    Ok(source.kinds().filter(|kind| catalog.serves(kind)).map(|kind| (**kind).clone()).collect())
}

/// As much of a lost header as the marks tell.
fn reconstruct(
    header: Header,
    namespace: &str,
    source: Option<&Survey>,
    target: Option<&Survey>,
    originals: &Snapshot,
    copies: &Snapshot,
) -> Header {
    let named =
        copies.iter().filter_map(marks::origin).find(|&(_, its)| its == namespace).map(|(origin, _)| origin);
    let origin = source.map(|source| source.identity.as_str()).or(named).unwrap_or_default();
    let move_id = marks::MoveId::new(origin, namespace);
    let is_shared_original = |object: &&Object| recollect::is_marked_original(object, namespace);
    let units = Plan::new(originals, namespace, &[], &Pins::default());
    let marked = units.shared_objects().filter(is_shared_original);
    let shared = marked.chain(copies.iter().filter(|copy| move_id.is_on(copy)));
    Header {
        purpose: [Purpose::Restore, Purpose::Drill]
            .into_iter()
            .find(|purpose| origin.starts_with(&format!("{purpose}-")))
            .unwrap_or_default(),
        source: origin.into(),
        target: target.map(|target| target.identity.clone()).unwrap_or_default(),
        renamed: target.and_then(Survey::renamed),
        shared: shared.map(|object| object.key.clone()).collect(),
        ..header
    }
}

/// Tells if the source is itself the target of a run whose journal is gone.
pub fn stray_copy(sides: &Sides) -> Option<Finding> {
    let source = sides.source.as_ref().filter(|source| source.survey.journal.is_empty())?;
    let copy = source.found.snapshot.of(CLUSTER).find(|cluster| cluster.annotation(marks::COPY).is_some())?;
    let message =
        "is a copy that an unfinished move or restore has made on this cluster, and may not be whole";
    Some(Check::UnfinishedMove.error(message, "run `abort` with this cluster as --to").about(&copy.key))
}

/// A kill between the erasing of the journal and that of the fence leaves only the fence.
pub async fn lower_leftover_fences(sides: &Sides, namespace: &str) -> Result<()> {
    let lower = async |side| Fence::new(side, namespace, &BTreeSet::new(), &BTreeSet::new()).lower().await;
    try_join_all(sides.surveys().map(lower)).await.map(drop)
}

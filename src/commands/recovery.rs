//! Finds what earlier runs have left in a namespace, for the commands that finish, undo or show it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures::future::try_join_all;

use super::sides;
use crate::check::Check;
use crate::discover::{Focus, Source, Survey, Viewer, kinds};
use crate::execute::{Context, Driver, Ends, Fates, Fence, Session, recollect};
use crate::model::Side;
use crate::model::capi::CLUSTER;
use crate::model::rules::Trait;
use crate::model::{Catalog, Kind, Object, Snapshot, marks};
use crate::plan::{Pins, Plan};
use crate::protocol::{Header, Phase, Purpose, Reach, UnitRecord};

/// The sides that answer.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    /// With the kinds that it serves.
    pub source: Option<(&'a Survey, &'a Catalog)>,
    pub target: Option<&'a Survey>,
}

pub struct Unfinished {
    pub header: Header,
    pub records: Vec<UnitRecord>,
    /// What is left on the source, in the scope of the run that began it.
    pub plan: Plan,
}

impl Unfinished {
    /// It only reads. `None` means that no journal and no mark tells of a run.
    pub async fn find(
        session: &Session,
        namespace: &str,
        mut source: Option<(&Survey, &mut Source)>,
        target: Option<&Survey>,
    ) -> Result<Option<Self>> {
        let from = source.as_ref().map(|(survey, _)| *survey);
        let target = target.filter(|_| !from.is_some_and(|source| source.is_journal_of(Purpose::Backup)));
        let surveys = || from.into_iter().chain(target);
        let (begun, mut records) =
            (sides::header(from, target), recollect::records(surveys().map(|side| &side.journal)));
        let mut plan = plan(&mut source, namespace, begun.as_ref(), &records).await?;
        let originals = source.as_ref().map(|(_, found)| found.snapshot.clone()).unwrap_or_default();

        let mut header = begun.clone().unwrap_or_default();
        let mut copies = Arc::default();
        if let Some(target) = target {
            if begun.is_none() {
                header.kinds = served_kinds(target, source.as_ref().map(|(_, found)| &found.catalog)).await?;
            }
            let viewer = Viewer::new(target.api.clone(), namespace, BTreeSet::new(), &header.shared);
            copies = viewer.view(&Focus::everything(header.copied_kinds(&session.table))).await?;
        }
        if begun.is_none() {
            header = reconstruct(header, namespace, from, target, &originals, &copies);
        }
        records.extend(recollect::unrecorded(&header, namespace, &records, &plan, &originals, &copies));
        if begun.is_none() && records.is_empty() && header.shared.is_empty() {
            return Ok(None);
        }
        if begun.is_none()
            || records.iter().any(|record| surveys().all(|side| side.journal.unit(&record.name).is_none()))
        {
            plan = self::plan(&mut source, namespace, Some(&header), &records).await?;
        }
        surveys().filter(|side| !side.can_be_locked()).for_each(|side| side.journal.keep_in_memory());
        Ok(Some(Self { header, records, plan }))
    }

    /// Whether a move can go on under the same journals. Any other is first brought to its end.
    pub fn is_resumable(&self, source: &Survey, target: &Survey) -> bool {
        self.header.purpose == Purpose::Move
            && source.journal.header().is_some_and(|header| header.phase == Phase::Open)
            && target.can_be_locked()
    }

    pub fn context<'a>(&'a self, session: &'a Session, namespace: &'a str, seen: Seen<'a>) -> Context<'a> {
        let purpose = self.header.purpose;
        let ends = Ends {
            source: if purpose.restores() {
                Reach::NoSuchSide
            } else {
                reach(session, Side::Source, seen.source)
            },
            target: if purpose == Purpose::Backup {
                Reach::NoSuchSide
            } else {
                reach(session, Side::Target, seen.target)
            },
        };
        Context::new(session, ends, namespace, self.header.clone(), &self.records, &self.plan)
    }

    pub async fn abort(&self, session: &Session, namespace: &str, seen: Seen<'_>) -> Result<()> {
        Driver::new(self.context(session, namespace, seen), Fates::new()).abort(self.records.clone()).await
    }

    pub async fn recover(&self, session: &Session, namespace: &str, seen: Seen<'_>) -> Result<Fates> {
        Driver::new(self.context(session, namespace, seen), Fates::new()).recover(self.records.clone()).await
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

async fn plan(
    source: &mut Option<(&Survey, &mut Source)>,
    namespace: &str,
    header: Option<&Header>,
    records: &[UnitRecord],
) -> Result<Plan> {
    match source {
        Some((survey, found)) => found.plan(&survey.api, namespace, &recollect::pins(header, records)).await,
        None => Ok(Plan::default()),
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

/// Whether the source has marks of a run from this namespace.
pub fn has_marks(source: &Source, namespace: &str) -> bool {
    source.snapshot.iter().any(|object| recollect::is_marked_original(object, namespace))
}

/// Fails if the source is itself the target of a run whose journal is gone.
pub fn ensure_no_copy(source: &Survey, found: &Source) -> Result<()> {
    let mut clusters = found.snapshot.of(CLUSTER).filter(|_| source.journal.is_empty());
    if let Some(copy) = clusters.find(|cluster| cluster.annotation(marks::COPY).is_some()) {
        let message =
            "is a copy that an unfinished move or restore has made on this cluster, and may not be whole";
        bail!(Check::UnfinishedMove.error(message, "run `abort` with this cluster as --to").about(&copy.key));
    }
    Ok(())
}

/// A kill between the erasing of the journal and that of the fence leaves only the fence.
pub async fn lower_leftover_fences(sides: &[&Survey], namespace: &str) -> Result<()> {
    let lower =
        async |side: &&Survey| Fence::new(side, namespace, &BTreeSet::new(), &BTreeSet::new()).lower().await;
    try_join_all(sides.iter().map(lower)).await.map(drop)
}

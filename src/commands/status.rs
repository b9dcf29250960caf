//! `status`: where each Cluster of an unfinished move stands. It only reads.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::survey::{self, Survey};
use super::{Connections, Need, parts, pivot};
use crate::cli::args::Options;
use crate::execute::{self, Session};
use crate::journal::{Header, Purpose, State, UnitRecord};
use crate::model::capi::{self, CLUSTER};
use crate::model::marks::Brand;
use crate::model::{Object, Snapshot};
use crate::plan::Unit;
use crate::report::{Outcome, Step};

pub async fn status(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = pivot::with_stashed_target(
        options,
        session,
        Connections::open(options, session, Need::IfFound).await?,
    )
    .await?;
    let parts = parts::unfinished(options, session, &connections).await?;
    let show = async |part: &Connections| session.until_stopped(show(session, &mut part.clone())).await;
    parts::each(options, session, &connections, parts, show).await
}

async fn show(session: &Session, connections: &mut Connections) -> Result<Outcome> {
    let (source, target) = survey::both(session, connections).await?;
    let (namespace, recorder) = (&connections.part.namespace, &session.recorder);
    let surveys: Vec<_> = source.iter().chain(&target).collect();
    if let Some(denial) = surveys.iter().flat_map(|side| &side.denied).next() {
        bail!("{denial}");
    }
    let holders = surveys.iter().filter_map(|side| Some((side.api.side, side.lock_holder.clone()?)));
    recorder.edit(|report| report.lock_holders = holders.collect());
    let Some(header) = survey::header(source.as_ref(), target.as_ref()) else {
        let others = survey::other_moves(&surveys).await?;
        recorder.edit(|report| report.other_namespaces = others);
        return Ok(Outcome::NothingToDo);
    };

    let (originals, copies) =
        tokio::try_join!(clusters(&source, &header, namespace), clusters(&target, &header, namespace))?;
    let brand = Brand::shared(&header.source, namespace);
    for record in execute::records(source.as_ref().map(|s| &s.journal), target.as_ref().map(|t| &t.journal)) {
        let named = |side: &Snapshot| {
            side.iter().filter(|c| record.clusters.contains_key(&c.key.name)).cloned().collect::<Vec<_>>()
        };
        let (originals, copies) = (named(&originals), named(&copies));
        let copied = copies.iter().any(|copy| brand.unit_of(copy).is_some());
        recorder.expect(&Unit { name: record.name.clone(), members: originals.clone() }, Some(&record));
        let step = match (step(&record, &originals, copied, target.is_some()), header.purpose) {
            (Step::Pause | Step::Copy, Purpose::Restore | Purpose::Drill) if record.objects > 0 => Step::Held,
            (Step::Pause, Purpose::Restore | Purpose::Drill) => Step::Copy,
            (Step::Moved, _) if header.holds_health_checks => Step::TakeOver,
            (step, _) => step,
        };
        recorder.found_at(&record.name, step);
    }
    let alone = |cluster: &Object, name: &str| {
        recorder.expect(&Unit { name: name.into(), members: vec![cluster.clone()] }, None)
    };
    let pins = execute::pins(Some(&header), &[]);
    originals
        .iter()
        .filter(|cluster| pins.takes(&cluster.key.name))
        .for_each(|cluster| alone(cluster, &cluster.key.name));
    // The target alone has no record of what was never committed, only its copies.
    for (copy, unit) in copies.iter().filter_map(|copy| Some((copy, brand.unit_of(copy)?))) {
        if surveys.iter().all(|side| side.journal.unit(unit).is_none()) {
            alone(copy, unit);
            recorder.found_at(unit, Step::Copy);
        }
    }
    Ok(Outcome::Done)
}

async fn clusters(side: &Option<Survey>, header: &Header, namespace: &str) -> Result<Snapshot> {
    let Some((side, kind)) = side.as_ref().zip(header.kinds.iter().find(|kind| kind.is(CLUSTER))) else {
        return Ok(Snapshot::default());
    };
    Ok(side.api.list(&Arc::new(kind.clone()), Some(namespace), "").await?.into_iter().collect())
}

/// The record holds only the decision; the step follows from where the Clusters are.
fn step(record: &UnitRecord, originals: &[Object], copied: bool, sees_target: bool) -> Step {
    match record.state {
        State::Undoing => Step::Undo,
        State::Started if copied && originals.iter().all(capi::is_paused) => Step::Copy,
        State::Started => Step::Pause,
        State::Committed if !originals.is_empty() => Step::Release,
        State::Committed if copied || !sees_target => Step::Resume,
        State::Committed => Step::Moved,
    }
}

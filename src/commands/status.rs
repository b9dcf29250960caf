//! `status`: where each Cluster of an unfinished move stands, and what would become of it. It only reads.

use std::sync::Arc;

use anyhow::{Result, bail};
use tracing::warn;

use super::recovery::{Seen, Unfinished};
use super::{Connections, Need, parts, sides, stash};
use crate::discover::Survey;
use crate::execute::{Session, Sight, recollect, report_outlook};
use crate::flags::Options;
use crate::model::Catalog;
use crate::model::capi::CLUSTER;
use crate::plan::Plan;
use crate::protocol::ending::Standing;
use crate::report::Outcome;

pub async fn status(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = Connections::open(options, session, Need::IfFound).await?;
    let connections = stash::with_stashed_target(options, session, connections).await?;
    let parts = parts::unfinished(options, session, &connections).await?;
    let show = async |part: &Connections| session.until_stopped(show(session, &mut part.clone())).await;
    parts::in_turn(options, session, &connections, parts, show).await
}

async fn show(session: &Session, connections: &mut Connections) -> Result<Outcome> {
    let (source, target) = sides::both(session, connections).await?;
    let (namespace, recorder) = (&connections.part.namespace, &session.recorder);
    let surveys: Vec<_> = source.iter().chain(&target).collect();
    if let Some(denial) = surveys.iter().flat_map(|side| &side.denied).next() {
        bail!("{denial}");
    }
    recorder.edit(|report| {
        report.lock_holders =
            surveys.iter().filter_map(|side| Some((side.api.side, side.lock_holder.clone()?))).collect();
        report.fences.extend(surveys.iter().filter_map(|side| Some((side.api.side, side.fence.clone()?))));
    });
    let (source, target) = (source.as_ref(), target.as_ref());
    let (unfinished, catalog, sight) = match read(session, namespace, source, target).await {
        Ok((unfinished, catalog)) => (unfinished, catalog, Sight::Everything),
        Err(error) => {
            warn!("going by the journals and the Clusters alone: {error:#}");
            let (unfinished, catalog) = by_journals(source, target).unzip();
            (unfinished, catalog.unwrap_or_default(), Sight::OnlyClusters)
        }
    };
    let Some(unfinished) = unfinished else {
        let others = sides::other_moves(&surveys).await?;
        recorder.edit(|report| report.other_namespaces = others);
        return Ok(Outcome::NothingToDo);
    };
    session.ledger.conclude(namespace, Standing::Unfinished);
    let seen = Seen { source: source.map(|source| (source, &catalog)), target };
    report_outlook(&unfinished.context(session, namespace, seen), unfinished.records.clone(), sight).await?;
    Ok(Outcome::Done)
}

async fn read(
    session: &Session,
    namespace: &str,
    source: Option<&Survey>,
    target: Option<&Survey>,
) -> Result<(Option<Unfinished>, Catalog)> {
    let Some(source) = source else {
        return Ok((Unfinished::find(session, namespace, None, target).await?, Catalog::default()));
    };
    let mut found = sides::read_source(session, source, target, namespace).await?;
    if let Some(denial) = found.denied.0.first() {
        bail!("{denial}");
    }
    Ok((Unfinished::find(session, namespace, Some((source, &mut found)), target).await?, found.catalog))
}

/// For a user who may read no Secrets, say.
fn by_journals(source: Option<&Survey>, target: Option<&Survey>) -> Option<(Unfinished, Catalog)> {
    let mut header = sides::header(source, target)?;
    header.kinds.retain(|kind| kind.is(CLUSTER));
    let catalog = header.kinds.iter().map(|kind| Arc::new(kind.clone()).into()).collect();
    let records = recollect::records(source.into_iter().chain(target).map(|side| &side.journal));
    Some((Unfinished { header, records, plan: Plan::default() }, catalog))
}

//! `status`: where each Cluster of an unfinished move stands, and what would become of it. It only reads.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use tracing::warn;

use super::census::Census;
use super::fleet::{Fleet, Member};
use super::recovery::Unfinished;
use super::sides::Sides;
use super::{Connections, Need, parts, stash};
use crate::execute::{Session, Sight, report_outlook};
use crate::flags::{Options, Status};
use crate::journal::{lock, migration};
use crate::model::Side;
use crate::model::capi::CLUSTER;
use crate::plan::Plan;
use crate::protocol::ending::Standing;
use crate::protocol::{Purpose, Stage};
use crate::report::{Event, Outcome, Work};
use crate::sync::Locked;

pub async fn status(flags: &Status, options: &Options, session: &Session) -> Result<Outcome> {
    let connections = Connections::open(options, session, Need::IfFound).await?;
    let _busy = session.recorder.busy("reading the journals");
    let connections = stash::with_stashed_target(options, session, connections).await?;
    let parts = parts::unfinished(options, session, &connections).await?;
    let found = RefCell::new(Vec::new());
    let fleet = Fleet::new(options, session, &connections, parts)?;
    let outcome = fleet.each(async |member| session.until_stopped(show(member, &found)).await).await;
    let mut work = found.take();
    work.sort_by(|one: &Work, other| one.namespace.cmp(&other.namespace));
    let watched = session.until_stopped(watch_locks(&connections, &mut work)).await;
    let is_at_rest = work.iter().all(|work| work.purpose.is_none() && !work.is_alive());
    session.recorder.note(Event::Unfinished(work));
    let outcome = watched.and(outcome)?;
    let has_two_managers = Census::new(options, session, &connections).take().await?;

    let unread = connections.unread.locked().first().copied();
    match unread {
        _ if flags.exit_code && (has_two_managers || !is_at_rest) => Ok(Outcome::Stopped),
        Some(side) if flags.exit_code => {
            bail!("the {side} could not be read, so it may have something unfinished")
        }
        _ => connections.unless_source_refused(outcome),
    }
}

/// All at once, since it takes a whole --lock-term to tell that a run is dead.
async fn watch_locks(connections: &Connections, work: &mut [Work]) -> Result<()> {
    let watch = async |work: &mut Work| {
        let Some(side) = work.locked else { return Ok(()) };
        let api = if side == Side::Source { connections.source()? } else { connections.target()? };
        work.run = lock::run(api, &work.namespace).await?;
        anyhow::Ok(())
    };
    try_join_all(work.iter_mut().map(watch)).await.map(drop)
}

/// Adds to `found` what the namespace has unfinished.
async fn show(member: &Member<'_>, found: &RefCell<Vec<Work>>) -> Result<Outcome> {
    let (session, namespace) = (&member.session, member.namespace());
    let _turn = session.scheduler.check().await?;
    let mut sides = Sides::of_unfinished(session, &mut member.connections.clone()).await?;
    sides.ensure_readable()?;
    for survey in sides.surveys() {
        let side = survey.api.side;
        if let Some(holder) = survey.lock_holder.clone() {
            session.recorder.note(Event::Locked { side, holder });
        }
        if let Some(name) = survey.fence.clone() {
            session.recorder.note(Event::Fenced { side, name });
        }
    }
    let (unfinished, sight) = match by_objects(session, namespace, &mut sides).await {
        Ok(unfinished) => (unfinished, Sight::Everything),
        Err(error) => {
            warn!(
                "cannot say what a rerun or an abort would do, since not all objects can be read: {error:#}"
            );
            (by_journals(&mut sides), Sight::OnlyClusters)
        }
    };
    let locked = sides.surveys().find(|side| side.lock_holder.is_some()).map(|side| side.api.side);
    let work = Work { namespace: namespace.into(), locked, ..Work::default() };
    let Some(unfinished) = unfinished else {
        sides.note_other_moves(member).await?;
        if locked.is_some() {
            found.borrow_mut().push(work);
        }
        return Ok(Outcome::NothingToDo);
    };
    session.ledger.conclude(namespace, Standing::Unfinished);
    report_outlook(&unfinished.context(session, namespace, &sides), unfinished.records.clone(), sight)
        .await?;
    let is_pivot = member.connections.login.is_some();
    let Unfinished { header, records, .. } = &unfinished;
    let began = records.iter().map(|record| record.started_at).min();
    let work = Work {
        purpose: Some(header.purpose),
        began: began.and_then(|millis| Timestamp::from_millisecond(millis.try_into().ok()?).ok()),
        held: header.purpose == Purpose::Restore
            && !records.is_empty()
            && records.iter().all(|record| record.stage() == Stage::Confirmed),
        standby: header.follows(),
        command_line: sides.header().map(|header| migration::command(&header, namespace, is_pivot)),
        ..work
    };
    found.borrow_mut().push(work);
    Ok(Outcome::Done)
}

async fn by_objects(session: &Session, namespace: &str, sides: &mut Sides) -> Result<Option<Unfinished>> {
    sides.read_source(session, namespace).await?;
    sides.ensure_readable()?;
    Unfinished::find(session, namespace, sides).await
}

/// For a user who may read no Secrets, say.
fn by_journals(sides: &mut Sides) -> Option<Unfinished> {
    let mut header = sides.header()?;
    header.kinds.retain(|kind| kind.is(CLUSTER));
    if let Some(source) = &mut sides.source {
        source.found.catalog = header.kinds.iter().map(|kind| Arc::new(kind.clone()).into()).collect();
    }
    Some(Unfinished { header, records: sides.records(), plan: Plan::default() })
}

//! `backup`: a move's discovery and plan, with files for a target.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use tokio::task::spawn_blocking;
use tracing::info;

use super::recovery::{self, Seen, Unfinished};
use super::{Connections, Need, parts, preflight, sides, store};
use crate::backup::{self, Keys, Origin};
use crate::check::{Check, Finding, backups, left_behind, others, references};
use crate::discover::{self, Source, Survey};
use crate::execute::{Collected, Context, Driver, Ends, Fates, Session, steady};
use crate::flags::{self, Options};
use crate::model::capi::CLUSTER;
use crate::model::{Object, marks};
use crate::plan::{Pins, Plan};
use crate::protocol::ending::Units;
use crate::protocol::{Goal, Header, Phase, Purpose, Reach};
use crate::report::{BackupReport, Outcome, PlanReport, Step};
use crate::sync::Locked;

/// How a backup gets each Cluster in one consistent state.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    Paused,
    /// Until two readings agree. Nothing is written to the source.
    Running,
}

pub async fn backup(flags: &flags::Backup, options: &Options, session: &Session) -> Result<Outcome> {
    let (place, reading) = (&flags.place, if flags.no_pause { Reading::Running } else { Reading::Paused });
    let keys = Arc::new(Keys::load(&options.keys)?);
    let connections =
        Connections { target: None, ..Connections::open(options, session, Need::Always).await? };
    let identity = session.until_stopped(discover::identity(connections.source()?)).await?;
    let (scope, own) = (store::scope(options, &connections), (place.clone(), keys.clone()));
    spawn_blocking(move || backup::ensure_writable(&own.0, &own.1, &scope, &identity)).await??;

    let (origin, objects) = take(options, session, &connections, reading).await?;
    if options.dry_run {
        return Ok(Outcome::Done);
    }
    let clusters = objects.iter().filter(|object| object.is(CLUSTER)).count();
    let summary = BackupReport {
        place: place.to_string(),
        time: Some(origin.time),
        age_seconds: None,
        objects: objects.len(),
        clusters,
    };
    let place = place.clone();
    spawn_blocking(move || backup::write(&place, &keys, &origin, &objects)).await??;
    session.recorder.edit(|report| report.backup = Some(summary));
    Ok(Outcome::Done)
}

/// Reads the whole scope from the source, in the form in which it is stored.
pub(super) async fn take(
    options: &Options,
    session: &Session,
    connections: &Connections,
    reading: Reading,
) -> Result<(Origin, Vec<Object>)> {
    let (mut collected, mut origin) = (Collected::default(), None::<Origin>);
    let parts = parts::on_source(options, session, connections).await?;
    let each = async |part: &Connections| {
        let (survey, source, plan, pins) = read(options, session, part, reading).await?;
        let (namespace, catalog) = (&part.part.namespace, &source.catalog);
        if plan.units.is_empty()
            && (pins.chosen.is_some() || plan.objects().all(|object| &object.key.namespace != namespace))
        {
            return Ok(Outcome::NothingToDo);
        }
        let more = store::origin(store::scope(options, connections), &survey, &source);
        let kinds = &mut origin.get_or_insert_with(|| more.clone()).kinds;
        kinds.extend(more.kinds.into_iter().filter(|kind| !kinds.contains(kind)).collect::<Vec<_>>());
        session.recorder.edit(|report| report.plan = Some(PlanReport::from(&plan)));
        warnings(&plan, &source).into_iter().for_each(|finding| session.recorder.finding(finding));
        if options.dry_run {
            collected.add(plan.objects(), None);
        } else if reading == Reading::Running {
            let plan = session
                .until_stopped(steady::running(session, &survey.api, namespace, catalog, &plan, &pins))
                .await?;
            collected.add(plan.objects(), None);
            for unit in &plan.units {
                session.recorder.expect(unit, None);
                session.recorder.found_at(&unit.name, Step::Saved);
            }
        } else {
            let rules = session.table.overrides(catalog.kinds());
            let kinds = catalog.named(CLUSTER).map(|kind| (**kind).clone()).into_iter().collect();
            let header = Header {
                purpose: Purpose::Backup,
                source: survey.identity.clone(),
                chosen: pins.chosen,
                kinds,
                rules,
                ..Header::default()
            };
            collected.add(plan.shared_objects(), None);
            let ends = Ends { source: Reach::Seen((&survey, catalog)), target: Reach::NoSuchSide };
            let driver =
                Driver::new(Context::new(session, ends, namespace, header, &[], &plan), Fates::new());
            ensure!(
                driver.run(Goal::Finish).await? == Units::AtRest,
                "not every Cluster could be read, so no backup was written"
            );
            collected.absorb(std::mem::take(&mut driver.cx.collected.locked()));
        }
        Ok(Outcome::Done)
    };
    parts::each(options, session, connections, parts, each).await?;
    // Exit code 0 would let a schedule with a wrong namespace pass for a working one.
    let origin = origin.with_context(|| {
        Check::Scope.error("there is nothing to save in this scope", "check -n, -A and -l")
    })?;
    Ok((
        Origin { paused_by_user: collected.paused_by_user, ..origin },
        collected.objects.iter().cloned().collect(),
    ))
}

/// Plans a namespace. One that is to be paused is locked first, and rid of an earlier backup's pauses.
async fn read(
    options: &Options,
    session: &Session,
    connections: &Connections,
    reading: Reading,
) -> Result<(Survey, Source, Plan, Pins)> {
    let (api, namespace) = (connections.source()?, &connections.part.namespace);
    let writes = reading == Reading::Paused && !options.dry_run;
    loop {
        let read =
            Survey::read(api, namespace, &session.ledger, Source::read(api, namespace, &session.table));
        let (survey, mut source) = session.until_stopped(read).await?;
        let earlier = survey.journal.header();
        let is_ours = writes && survey.is_journal_of(Purpose::Backup);
        if !is_ours {
            session.ledger.disown(namespace);
        }
        // Once the objects are where they stay, a side that has them can be read.
        if let Some(header) = earlier.filter(|header| {
            header.purpose != Purpose::Backup && (writes || header.phase != Phase::TakingOver)
        }) {
            let message = format!(
                "namespace {namespace} has an unfinished {}, so its Clusters may not be whole",
                header.purpose
            );
            bail!(Check::UnfinishedMove.error(message, "finish or abort it first"));
        }
        recovery::ensure_no_copy(&survey, &source)?;
        let pins = Pins { chosen: connections.part.chosen.clone(), ..Pins::default() };
        let plan = source.plan(api, namespace, &pins).await?;
        if let Some(denial) = source.denied.0.iter().chain(survey.denied.iter().filter(|_| writes)).next() {
            bail!(preflight::denial(denial));
        }
        if let Some(marked) = plan.objects().find(|object| marks::deleted_with(object).is_some()) {
            let message =
                "is marked for deletion by a move whose journal is gone, so its Cluster may not be whole";
            bail!(Check::UnfinishedMove.error(message, "finish or abort that move first").about(&marked.key));
        }
        let was_locked = !sides::lacks_lock(session, &[&survey]);
        if writes && (sides::lock(session, &[&survey], namespace).await? || (is_ours && !was_locked)) {
            continue;
        }
        if !is_ours {
            return Ok((survey, source, plan, pins));
        }
        info!("putting back the pauses of an unfinished backup of {namespace}");
        if let Some(unfinished) =
            Unfinished::find(session, namespace, Some((&survey, &mut source)), None).await?
        {
            unfinished
                .abort(session, namespace, Seen { source: Some((&survey, &source.catalog)), target: None })
                .await?;
        }
    }
}

/// Nothing here refuses: a backup with a flaw that is named is better than none.
fn warnings(plan: &Plan, source: &Source) -> Vec<Finding> {
    let findings = [
        backups::health(plan),
        references::missing_on_source(plan, &source.snapshot),
        others::unsaved(plan, &source.others),
        left_behind::findings(plan, source.seen(), left_behind::Of::Backup),
    ];
    findings.concat().into_iter().map(Finding::softened).collect()
}

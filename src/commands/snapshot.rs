//! Reads a scope from the source as a backup holds it: a move's discovery and plan, with no target.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use tracing::info;

use super::recovery::{self, Seen, Unfinished};
use super::{Connections, parts, preflight, sides, store};
use crate::backup::{Backup, Gap, Origin, Reach as GapReach};
use crate::check::wholeness::{Cause, Flaw};
use crate::check::{
    Check, Finding, backups, hosts, left_behind, others, provider_ids, references, wholeness,
};
use crate::discover::{self, Source, Survey, kinds};
use crate::execute::{Collected, Context, Driver, Ends, Fates, Session, steady};
use crate::flags::Options;
use crate::model::capi::{self, CLUSTER};
use crate::model::{Object, Snapshot, marks};
use crate::plan::{Pins, Plan, Unit};
use crate::protocol::ending::Units;
use crate::protocol::{Goal, Header, Purpose, Reach};
use crate::report::{Outcome, Step};
use crate::sync::Locked;

/// How a backup gets each Cluster in one consistent state.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    Paused,
    /// Until two readings agree. Nothing is written to the source.
    Running,
}

/// The objects are in the form in which they are stored.
pub struct Taken {
    /// Its gaps are the namespaces that could not be read.
    pub origin: Origin,
    pub objects: Snapshot,
    /// Each with the reason why it is not whole, if it is not.
    pub units: Vec<(Unit, Option<Flaw>)>,
    /// A restore would have some server imaged again. That has been reported.
    pub has_stateless_host: bool,
}

impl From<Taken> for Backup {
    fn from(Taken { origin, objects, .. }: Taken) -> Self {
        let objects = objects.iter().map(|object| ("the source".into(), object.json().clone())).collect();
        Self { origin: Some(origin), objects, newest_file: None, notes: Vec::new() }
    }
}

/// Exit code 0 would let a schedule with a wrong namespace pass for a working one.
pub fn nothing_to_save() -> Finding {
    Check::Scope.error("there is nothing to save in this scope", "check -n, -A and -l")
}

/// `None` if the scope is empty. With `-A`, a namespace that fails stops no other.
pub async fn take(
    options: &Options,
    session: &Session,
    connections: &Connections,
    reading: Reading,
) -> Result<Option<Taken>> {
    let (read, parts) = (Mutex::new(BTreeMap::new()), parts::on_source(options, session, connections).await?);
    let each = async |session: &Session, part: &Connections| {
        let (scope, name) = (store::scope(options, connections), &part.part.namespace);
        let result = match namespace(options, session, part, reading, scope).await {
            Ok(None) => return Ok(Outcome::NothingToDo),
            Ok(Some(taken)) => Ok(taken),
            Err(error) if options.scope.all_namespaces && !session.stop.is_cancelled() => {
                session.recorder.error(&error);
                session.recorder.failed_namespace(name);
                let is_move = error
                    .downcast_ref()
                    .is_some_and(|finding: &Finding| finding.check == Check::UnfinishedMove);
                let flaw = if is_move { Cause::Move } else { Cause::Other }.since(format!("{error:#}"));
                Err(Gap::new(name, GapReach::Namespace, flaw))
            }
            Err(error) => return Err(error),
        };
        read.locked().insert(name.clone(), result);
        Ok(Outcome::Done)
    };
    parts::side_by_side(options, session, connections, parts, each).await?;
    let (mut taken, mut gaps) = (None::<Taken>, Vec::new());
    for result in std::mem::take(&mut *read.locked()).into_values() {
        match (result, &mut taken) {
            (Ok(first), None) => taken = Some(first),
            (Ok(more), Some(all)) => all.absorb(more),
            (Err(gap), _) => gaps.push(gap),
        }
    }
    let Some(mut taken) = taken else {
        ensure!(gaps.is_empty(), "no namespace could be read, so nothing was saved");
        return Ok(None);
    };
    let used: BTreeSet<_> = taken.objects.iter().map(|object| &*object.kind).collect();
    let crds = async { Ok(kinds::portable(connections.source()?, used).await?) };
    (taken.origin.crds, taken.origin.gaps) = (session.until_stopped(crds).await?, gaps);
    Ok(Some(taken))
}

impl Taken {
    /// Whether a namespace could not be read, or a host has lost its state.
    pub fn has_failed(&self) -> bool {
        !self.origin.gaps.is_empty() || self.has_stateless_host
    }

    fn absorb(&mut self, more: Self) {
        let kinds = &mut self.origin.kinds;
        kinds.extend(more.origin.kinds.into_iter().filter(|kind| !kinds.contains(kind)).collect::<Vec<_>>());
        self.origin.paused_by_user.extend(more.origin.paused_by_user);
        self.objects.extend(more.objects.iter().cloned());
        self.units.extend(more.units);
        self.has_stateless_host |= more.has_stateless_host;
    }
}

async fn namespace(
    options: &Options,
    session: &Session,
    connections: &Connections,
    mut reading: Reading,
    scope: crate::backup::Scope,
) -> Result<Option<Taken>> {
    let (survey, source, plan, pins) = read(options, session, connections, &mut reading).await?;
    let (namespace, catalog) = (&connections.part.namespace, &source.catalog);
    if plan.units.is_empty()
        && (pins.chosen.is_some() || plan.objects().all(|object| &object.key.namespace != namespace))
    {
        return Ok(None);
    }
    let (origin, mut collected) = (store::origin(scope, &survey, &source), Collected::default());
    session.recorder.planned(&plan);
    warnings(&plan, &source).into_iter().for_each(|finding| session.recorder.finding(finding));
    if options.dry_run {
        collected.add(plan.objects(), None);
    } else if reading == Reading::Running {
        let read = steady::running(session, &survey.api, namespace, catalog, &plan, &pins);
        let last = session.until_stopped(read).await?;
        // A move that has stalled is steady too, with half of its Cluster deleted.
        let under_way = session.until_stopped(discover::work_under_way(&survey.api, namespace)).await?;
        if let Some(sign) = under_way.or_else(|| wholeness::overtaken(&plan, &last)) {
            let message = format!(
                "namespace {namespace} was not saved, since a move began while it was being read: {sign}"
            );
            bail!(
                Check::UnfinishedMove
                    .error(message, "run the backup again once that move is finished or aborted")
            );
        }
        collected.add(last.objects(), None);
        for unit in &last.units {
            session.recorder.expect(unit, None);
            session.recorder.found_at(&unit.name, Step::Saved);
        }
    } else {
        let header = Header {
            purpose: Purpose::Backup,
            source: survey.identity.clone(),
            chosen: pins.chosen,
            kinds: catalog.named(CLUSTER).map(|kind| (**kind).clone()).into_iter().collect(),
            rules: session.table.overrides(catalog.kinds()),
            ..Header::default()
        };
        collected.add(plan.shared_objects(), None);
        let ends = Ends { source: Reach::Seen((&survey, catalog)), target: Reach::NoSuchSide };
        let driver = Driver::new(Context::new(session, ends, namespace, header, &[], &plan), Fates::new());
        let is_read = driver.run(Goal::Finish).await? == Units::AtRest;
        ensure!(
            is_read,
            "not every Cluster of namespace {namespace} could be read, so none of them was saved"
        );
        collected.absorb(std::mem::take(&mut driver.cx.collected.locked()));
    }
    let units = judged_units(&mut collected, &source.snapshot, namespace);
    let lost_states = preflight::sorted(session, hosts::lost_states(collected.objects.iter()));
    let has_stateless_host = lost_states.iter().any(Finding::blocks);
    for finding in lost_states {
        session.recorder.finding(finding);
    }
    let origin = Origin { paused_by_user: collected.paused_by_user, ..origin };
    Ok(Some(Taken { origin, objects: collected.objects, units, has_stateless_host }))
}

/// A backup that a pause would make worthless is taken without one.
fn may_pause(session: &Session, plan: &Plan) -> bool {
    let dangers: Vec<_> = plan.units.iter().flat_map(hosts::endangered_by_pause).collect();
    for danger in &dangers {
        let message = format!("{}, so this backup pauses nothing in its namespace", danger.message);
        let remedy = "start the host's controller, and check that it watches this namespace".into();
        session.recorder.finding(Finding { message, remedy, ..danger.clone().softened() });
    }
    dangers.is_empty()
}

/// Takes out the remains of Machines first. `around` has the owners that are outside the scope.
fn judged_units(collected: &mut Collected, around: &Snapshot, namespace: &str) -> Vec<(Unit, Option<Flaw>)> {
    let plan = Plan::new(&collected.objects, namespace, &[], &Pins::default());
    let missing = references::missing(&plan, &collected.objects);
    let remains: BTreeSet<_> =
        plan.units.iter().flat_map(|unit| wholeness::remains(&unit.members, &missing)).collect();
    let uids: HashSet<_> = plan.objects().chain(around.iter()).map(Object::uid).collect();
    let judge = |unit: &Unit| {
        let mut unit = unit.clone();
        unit.members.retain(|member| !remains.contains(&member.key));
        let is_paused = unit.clusters().any(|cluster| collected.paused_by_user.contains(&cluster.key));
        let flaw = wholeness::flaw(&unit.members, is_paused, &missing, |_, owner| uids.contains(owner.uid()));
        (unit, flaw)
    };
    let units = plan.units.iter().map(judge).collect();
    collected.objects =
        collected.objects.iter().filter(|object| !remains.contains(&object.key)).cloned().collect();
    units
}

/// Plans a namespace. One that is to be paused is locked first, and rid of an earlier backup's pauses.
/// `reading` becomes `Running` if a pause would do harm.
async fn read(
    options: &Options,
    session: &Session,
    connections: &Connections,
    reading: &mut Reading,
) -> Result<(Survey, Source, Plan, Pins)> {
    let (api, namespace) = (connections.source()?, &connections.part.namespace);
    let writes = *reading == Reading::Paused && !options.dry_run;
    if writes {
        session.await_opening().await?;
    }
    loop {
        let read = async {
            let _turn = session.scheduler.check().await?;
            let _busy = session.recorder.busy("reading the source");
            Survey::read(api, namespace, &session.ledger, Source::read(api, namespace, &session.table)).await
        };
        let (survey, mut source) = session.until_stopped(read).await?;
        let earlier = survey.journal.header();
        let is_ours = writes && survey.is_journal_of(Purpose::Backup);
        if !is_ours {
            session.ledger.disown(namespace);
        }
        // A backup that pauses needs the journal's place for its own.
        if let Some(header) = earlier.filter(|header| header.may_split_clusters() || (writes && !is_ours)) {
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
        let leaving =
            |unit: &Unit| wholeness::leaving(&unit.members, unit.clusters().any(capi::is_paused)).cloned();
        let shared = plan.shared_objects().find(|object| marks::deleted_with(object).is_some());
        if let Some(marked) = plan.units.iter().find_map(leaving).or(shared.map(|object| object.key.clone()))
        {
            let message =
                "is marked for deletion by a move that has no journal here, so its Cluster may not be whole";
            bail!(Check::UnfinishedMove.error(message, "finish or abort that move first").about(&marked));
        }
        if *reading == Reading::Paused && !is_ours && !may_pause(session, &plan) {
            *reading = Reading::Running;
            return Ok((survey, source, plan, pins));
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
        provider_ids::with_uids(plan),
        references::missing_on_source(plan, &source.snapshot),
        others::unsaved(plan, &source.others),
        left_behind::findings(plan, source.seen(), left_behind::Of::Backup),
    ];
    findings.concat().into_iter().map(Finding::softened).collect()
}

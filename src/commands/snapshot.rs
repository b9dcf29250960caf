//! Reads a scope from the source as a backup holds it: a move's discovery and plan, with no target.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use anyhow::{Context as _, Result, bail, ensure};

use super::fleet::{Fleet, Member};
use super::namespace::{Checked, Preparation, Prepared, Work};
use super::preflight::{self, Departure};
use super::sides::Sides;
use super::{Connections, parts, recovery, store};
use crate::backup::{Backup, Taken};
use crate::check::{
    Check, Finding, backups, gitops, hosts, left_behind, others, provider_ids, syncers, wholeness, writers,
};
use crate::discover::{self, Source, Survey, kinds};
use crate::execute::{Collected, Context, Driver, Ends, Fates, Session, steady};
use crate::flags::Options;
use crate::model::capi::{self, CLUSTER};
use crate::model::marks;
use crate::model::saved::{Cause, Gap, Origin, Reach as GapReach, Scope};
use crate::plan::{Pins, Plan, Unit};
use crate::protocol::ending::Units;
use crate::protocol::namespace::{Aim, Facts, Job};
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

impl From<Taken> for Backup {
    fn from(Taken { origin, objects, .. }: Taken) -> Self {
        let objects = objects.iter().map(|object| ("the source".into(), object.json().clone())).collect();
        Self { origin: Some(origin), objects, newest_file: None, generation: None, notes: Vec::new() }
    }
}

/// Exit code 0 would let a schedule with a wrong namespace pass for a working one.
pub fn nothing_to_save() -> Finding {
    Check::Scope.error("there is nothing to save in this scope", "check -n, -A and -l")
}

/// With `-A`, a namespace that fails stops no other.
pub async fn take(
    options: &Options,
    session: &Session,
    connections: &Connections,
    reading: Reading,
) -> Result<Taken> {
    let (read, parts) = (Mutex::new(BTreeMap::new()), parts::on_source(options, session, connections).await?);
    let each = async |member: &Member| {
        let name = member.namespace();
        let result = match namespace(member, reading, store::scope(options, connections)).await {
            Ok(None) => return Ok(Outcome::NothingToDo),
            Ok(Some(taken)) => Ok(taken),
            Err(error) if options.scope.all_namespaces && !session.stop.is_cancelled() => {
                session.recorder.error(&error);
                session.outcomes.note_failed_namespace(name);
                let is_move = error
                    .downcast_ref()
                    .is_some_and(|finding: &Finding| finding.check == Check::UnfinishedMove);
                let flaw = if is_move { Cause::Move } else { Cause::Other }.since(format!("{error:#}"));
                Err(Gap::new(name, GapReach::Namespace, flaw))
            }
            Err(error) => return Err(error),
        };
        read.locked().insert(name.to_owned(), result);
        Ok(Outcome::Done)
    };
    Fleet::new(options, session, connections, parts)?.each(each).await?;
    let (api, scope) = (connections.source()?, store::scope(options, connections));
    let identity = session.until_stopped(discover::identity(api)).await?;
    let mut taken = Taken::new(Origin::new(&identity, api.client.server(), scope));
    for (namespace, result) in std::mem::take(&mut *read.locked()) {
        match result {
            Ok((origin, collected)) => {
                let plan = Plan::new(&collected.objects, &namespace, &[], &Pins::default());
                taken.origin.time = taken.origin.time.min(origin.time);
                taken.origin.absorb(origin)?;
                taken.origin.paused_by_user.extend(collected.paused_by_user);
                taken.add(&plan, &collected.objects);
            }
            Err(gap) => taken.origin.gaps.push(gap),
        }
    }
    session.recorder.findings(lacks(session, &taken));
    let used: BTreeSet<_> = taken.objects.iter().map(|object| &*object.kind).collect();
    taken.origin.crds = session.until_stopped(async { Ok(kinds::portable(api, used).await?) }).await?;
    Ok(taken)
}

/// A backup with a flaw that is named is better than none, but a host's state may soon be gone for good.
pub fn lacks(session: &Session, taken: &Taken) -> Vec<Finding> {
    let findings =
        taken.lacks.iter().map(|lack| lack.finding("the source", "restore it, or correct the reference"));
    let weigh = |finding: Finding| match finding.check {
        Check::HostState => finding.unless_skipped(&session.settings.skipped),
        _ => finding.softened(),
    };
    findings.map(weigh).collect()
}

async fn namespace(
    member: &Member<'_>,
    reading: Reading,
    scope: Scope,
) -> Result<Option<(Origin, Collected)>> {
    let (session, namespace) = (&member.session, member.namespace());
    let aim = if reading == Reading::Paused && !member.options.dry_run { Aim::Execute } else { Aim::Check };
    let pins = Pins { chosen: member.connections.part.chosen.clone(), ..Pins::default() };
    let mut work = Planning { reading, writes: aim == Aim::Execute, pins, plan: Plan::default() };
    let mut preparation = Preparation::new(member.queue(aim).await?);
    let pauses = matches!(preparation.run(member, &mut work, aim).await?, Prepared::Ready);
    let Planning { pins, plan, .. } = work;
    let Departure { survey, found: source, .. } =
        preparation.sides.source.as_ref().context("there is no source")?;
    let catalog = &source.catalog;
    if plan.units.is_empty()
        && (pins.chosen.is_some() || plan.objects().all(|object| object.key.namespace != namespace))
    {
        return Ok(None);
    }
    let origin =
        Origin { unsaved: others::unsaved(&plan, &source.others), ..store::origin(scope, survey, source) };
    let mut collected = Collected::default();
    session.recorder.planned(&plan);
    session.recorder.findings(warnings(&plan, source, &origin));
    if member.options.dry_run {
        collected.add(plan.objects(), None);
    } else if !pauses {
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
        let ends = Ends { source: Reach::Seen((survey, catalog)), target: Reach::NoSuchSide };
        let driver = Driver::new(Context::new(session, ends, namespace, header, &[], &plan), Fates::new());
        let is_read = driver.run(Goal::Finish, preparation.ticket).await? == Units::AtRest;
        ensure!(
            is_read,
            "not every Cluster of namespace {namespace} could be read, so none of them was saved"
        );
        collected.absorb(std::mem::take(&mut driver.cx.collected.locked()));
    }
    Ok(Some((origin, collected)))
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

/// One namespace of a backup. It is ready only if its Clusters are to be paused.
struct Planning {
    reading: Reading,
    writes: bool,
    pins: Pins,
    plan: Plan,
}

impl Work for Planning {
    fn job(&self) -> Job {
        Job::Backup
    }

    async fn read(&mut self, member: &Member<'_>) -> Result<Sides> {
        let (session, namespace, api) = (&member.session, member.namespace(), member.connections.source()?);
        let _busy = session.recorder.busy("reading the source");
        let (survey, found) =
            Survey::read(api, namespace, &session.ledger, Source::read(api, namespace, &session.table))
                .await?;
        let is_ours = self.writes && survey.is_journal_of(Purpose::Backup);
        if !is_ours {
            session.ledger.disown(namespace);
        }
        // A backup that pauses needs the journal's place for its own.
        if let Some(header) = survey.journal.header()
            && (header.may_split_clusters(&survey.identity) || (self.writes && !is_ours))
        {
            let message = format!(
                "namespace {namespace} has an unfinished {}, so its Clusters may not be whole",
                header.noun()
            );
            bail!(Check::UnfinishedMove.error(message, "finish or abort it first"));
        }
        let mut source = Departure::of(survey, found);
        if !self.writes {
            // Then it needs neither the journal nor the lock.
            source.survey.denied.clear();
        }
        let mut sides = Sides { source: Some(source), ..Sides::default() };
        if let Some(finding) = recovery::stray_copy(&sides) {
            bail!(finding);
        }
        self.plan = sides.plan(namespace, &self.pins).await?;
        if let Some(denial) = sides.denied().next() {
            bail!(preflight::denial(denial));
        }
        ensure_none_leaves(&self.plan)?;
        Ok(sides)
    }

    async fn check(&mut self, member: &Member<'_>, sides: &mut Sides, _: &Facts) -> Result<Checked> {
        // A namespace that is being deleted takes no lock.
        let pauses = self.reading == Reading::Paused
            && sides.surveys().all(Survey::can_be_locked)
            && may_pause(&member.session, &self.plan);
        Ok(if pauses { Checked::Findings(Vec::new()) } else { Checked::Ended(Outcome::Done) })
    }
}

fn ensure_none_leaves(plan: &Plan) -> Result<()> {
    let leaving =
        |unit: &Unit| wholeness::leaving(&unit.members, unit.clusters().any(capi::is_paused)).cloned();
    let shared = plan.shared_objects().find(|object| marks::deleted_with(object).is_some());
    if let Some(marked) = plan.units.iter().find_map(leaving).or(shared.map(|object| object.key.clone())) {
        let message =
            "is marked for deletion by a move that has no journal here, so its Cluster may not be whole";
        bail!(Check::UnfinishedMove.error(message, "finish or abort that move first").about(&marked));
    }
    Ok(())
}

/// Nothing here refuses: a backup with a flaw that is named is better than none.
fn warnings(plan: &Plan, source: &Source, origin: &Origin) -> Vec<Finding> {
    let findings = [
        backups::health(plan),
        provider_ids::with_uids(plan),
        others::not_in_backup(&origin.unsaved),
        gitops::not_in_backup(&syncers::claims(plan.objects())),
        writers::not_in_backup(plan),
        others::unseen(&source.others),
        left_behind::findings(plan, source.seen(), left_behind::Of::Backup),
    ];
    findings.concat().into_iter().map(Finding::softened).collect()
}

//! `retire`: the second half of a move, for Clusters whose copies a restore has made and unpaused.
//!
//! It records each of them as a committed unit. From there on it is the recovery of a move, which any command finishes.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::future::join_all;
use tracing::info;

use super::census::Census;
use super::fleet::{Fleet, Member};
use super::namespace::{Checked, Preparation, Prepared, Work};
use super::preflight::{self, Departure, Destination};
use super::recovery::{self, Unfinished};
use super::sides::Sides;
use super::{Connections, Need, parts, remainder};
use crate::check::retirement::{self, Verdict};
use crate::check::{Check, Finding, compatibility};
use crate::discover::{self, Source};
use crate::execute::{Session, pause_for_good, recollect};
use crate::flags::Options;
use crate::model::content::some_of;
use crate::model::{Key, Object, Snapshot, marks};
use crate::plan::{Pins, Plan};
use crate::protocol::namespace::{Aim, Facts, Job, Recovery};
use crate::protocol::{Header, Phase, Purpose};
use crate::report::{ClusterState, Event, Outcome};
use crate::sync::try_all;

/// What a controller was about to create when its Cluster was paused is there after this long.
const SETTLE: Duration = Duration::from_secs(2);

pub async fn retire(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let (old, new) = (connections.source()?, connections.target()?);
    let identities = async { tokio::try_join!(discover::identity(old), discover::identity(new)) };
    let (one, other) = session.until_stopped(identities).await?;
    // The old name may lead to the new management cluster by now, and the pause comes before any other check.
    if one == other {
        session.recorder.finding(compatibility::same_cluster());
        return Ok(Outcome::Refused);
    }
    let retire_all = async {
        let parts = parts::on_source(options, session, connections).await?;
        let fleet = Fleet::new(options, session, connections, parts)?;
        // Every namespace is paused before the first waits for a lock.
        if !options.dry_run {
            let paused =
                join_all(fleet.members.iter().map(|member| session.until_stopped(pause(member)))).await;
            if paused.into_iter().collect::<Result<Vec<_>>>()?.contains(&true) {
                session.pause_for(SETTLE).await?;
            }
        }
        let (mut outcome, staying) = (Outcome::NothingToDo, RefCell::default());
        // One after the other, since two namespaces may share a pool. Those with no Cluster come last.
        for member in &fleet.members {
            let mut tasks = Default::default();
            member.add_to(&mut tasks, async || remove(member, &staying).await);
            outcome = outcome.max(fleet.run(tasks).await?.worst()?);
        }
        if outcome > Outcome::Done || !options.scope.all_namespaces || options.scope.is_narrowed() {
            return Ok(outcome);
        }
        // As after a move of every namespace, exit code 0 has to mean that the source may be destroyed.
        let (mut left, _) = discover::all_clusters(old).await?;
        left.retain(|cluster| !options.dry_run || staying.borrow().contains(&cluster.key));
        let remedy = "do not destroy the source yet: the warning above says why the Cluster stays";
        Ok(remainder::name_clusters(session, &left, "is not removed from the source", remedy)
            .unwrap_or(outcome))
    };
    if options.dry_run {
        retire_all.await
    } else {
        Census::new(options, session, connections).around(retire_all).await
    }
}

/// Whatever may then stand in the way of their removal, two managers are worse. Returns whether any Cluster ran.
async fn pause(member: &Member<'_>) -> Result<bool> {
    let api = member.connections.source()?;
    let mut source = Source::read(api, member.namespace(), &member.session.table).await?;
    let Retirement { plan, .. } = Retirement::find(member, &mut source).await?;
    let running: Vec<_> = plan.clusters().filter(|cluster| !marks::paused_by_user(cluster)).collect();
    for cluster in join_all(running.iter().map(|cluster| pause_for_good(api, cluster))).await {
        if marks::paused_by_user(&cluster) {
            info!("{} is now paused on the source", cluster.key);
        }
    }
    Ok(!running.is_empty())
}

/// It adds to `staying` the Clusters that may not go.
async fn remove(member: &Member<'_>, staying: &RefCell<Vec<Key>>) -> Result<Outcome> {
    let (session, namespace) = (&member.session, member.namespace());
    let aim = if member.options.dry_run { Aim::DryRun } else { Aim::Execute };
    let (mut preparation, mut work) = (Preparation::new(Default::default()), Retirement::default());
    let prepared = preparation.run(member, &mut work, aim).await?;
    staying.borrow_mut().append(&mut work.staying);
    match prepared {
        Prepared::Ready if aim == Aim::Execute => {}
        Prepared::Ready | Prepared::Begun => return Ok(Outcome::Done),
        Prepared::Ended(outcome) => return Ok(outcome),
    }
    let (sides, Retirement { plan, chosen, on_target, .. }) = (&preparation.sides, work);
    let (source, target) =
        sides.source.as_ref().zip(sides.target.as_ref()).context("retire needs both sides")?;
    let header = Header {
        source: source.survey.identity.clone(),
        chosen,
        // With no Cluster to commit, this is what takes the hosts forward.
        phase: if plan.units.is_empty() { Phase::Finishing } else { Phase::Open },
        retires: true,
        ..Header::default()
    };
    let mut header = target.opening_header(session, header, &source.found.catalog, &plan, namespace);
    header.holds_health_checks = false;
    header.created_namespaces.clear();
    header.found.clear();
    for side in sides.surveys() {
        side.journal.write_header(&header).await?;
    }
    let records: Vec<_> = plan.units.iter().map(|unit| recollect::handed_over(unit, &on_target)).collect();
    try_all(records.iter().map(|record| source.survey.journal.write_unit(record))).await?;
    let retired: BTreeSet<_> = plan.clusters().map(|cluster| cluster.uid().to_owned()).collect();
    Unfinished { header, records, plan }.abort(session, namespace, sides).await?;

    // The source takes back a Cluster that the target has lost meanwhile.
    let mut left = discover::readable_clusters(&source.survey.api, Some(namespace)).await?;
    left.retain(|cluster| retired.contains(cluster.uid()));
    let message = "stays on the source, paused, since the target has lost it meanwhile";
    let remedy = "find out who has deleted it on the target, and whether its servers still run";
    Ok(remainder::name_clusters(session, &left, message, remedy).unwrap_or(Outcome::Done))
}

#[derive(Default)]
struct Retirement {
    /// Of the Clusters that the target is seen to run.
    plan: Plan,
    /// Their names, unless they are all that the namespace has.
    chosen: Option<BTreeSet<String>>,
    staying: Vec<Key>,
    on_target: Snapshot,
    findings: Vec<Finding>,
}

impl Retirement {
    async fn find(member: &Member<'_>, source: &mut Source) -> Result<Self> {
        let Member { session, connections, .. } = member;
        let (old, new, namespace) = (connections.source()?, connections.target()?, member.namespace());
        let pins = Pins { chosen: connections.part.chosen.clone(), ..Pins::default() };
        let mut target = Source::read(new, namespace, &session.table).await?;
        let (asked, found) =
            tokio::try_join!(source.plan(old, namespace, &pins), target.plan(new, namespace, &pins))?;
        let (mut chosen, mut staying, mut findings) = (BTreeSet::new(), Vec::new(), Vec::new());
        for unit in &asked.units {
            match retirement::judge(unit, &found, &target.snapshot) {
                Verdict::Goes(warning) => {
                    chosen.extend(unit.clusters().map(|cluster| cluster.key.name.clone()));
                    findings.extend(warning);
                }
                Verdict::Stays(reason) => {
                    staying.extend(unit.clusters().map(|cluster| cluster.key.clone()));
                    findings.push(reason);
                }
            }
        }
        findings.extend(target.denied.0.iter().map(preflight::denial));
        let takes_all = pins.chosen.is_none() && chosen.len() == asked.clusters().count();
        let chosen = (!takes_all).then_some(chosen);
        let plan = source.plan(old, namespace, &Pins { chosen: chosen.clone(), ..pins }).await?;
        Ok(Self { plan, chosen, staying, on_target: target.snapshot, findings })
    }
}

impl Work for Retirement {
    fn job(&self) -> Job {
        Job::Move
    }

    async fn read(&mut self, member: &Member<'_>) -> Result<Sides> {
        let (session, namespace, connections) = (&member.session, member.namespace(), &member.connections);
        let _busy = session.recorder.busy("reading both sides");
        let (source, target) = tokio::join!(
            Departure::read(session, connections.source()?, namespace, &session.table),
            Destination::read(session, connections.target()?, namespace)
        );
        let mut sides = Sides { source: Some(source?), target: Some(target?), ..Sides::default() };
        sides.obstacles = sides.mismatches(session, namespace);
        if sides.obstacles.is_empty()
            && sides.header().is_some_and(|it| it.purpose == Purpose::Move && !it.retires)
        {
            session.ledger.disown(namespace);
            let message = "this namespace has an unfinished move between these two sides";
            sides.obstacles.push(Check::UnfinishedMove.error(message, "finish or abort that move first"));
        }
        sides.obstacles.extend(recovery::stray_copy(&sides));
        Ok(sides)
    }

    async fn check(&mut self, member: &Member<'_>, sides: &mut Sides, facts: &Facts) -> Result<Checked> {
        let (session, namespace) = (&member.session, member.namespace());
        let (source, target) =
            sides.source.as_mut().zip(sides.target.as_mut()).context("retire needs both sides")?;
        *self = Self::find(member, &mut source.found).await?;
        let (plan, mut findings) = (&self.plan, self.findings.clone());
        let is_on_both =
            |shared: &&Object| shared.may_run_only_once() && self.on_target.get(&shared.key).is_some();
        let hosts = some_of(plan.leaving_shared().filter(is_on_both).map(|shared| &shared.key));
        if plan.units.is_empty()
            && hosts.is_empty()
            && facts.is_readable
            && !findings.iter().any(Finding::blocks)
        {
            session.recorder.findings(findings);
            let has_worked = matches!(facts.recovery, Recovery::Ended(Purpose::Move, _));
            return Ok(Checked::Ended(if has_worked { Outcome::Done } else { Outcome::NothingToDo }));
        }
        // It finds the kinds whose CRDs have no label, of which the engine has to see the target's objects.
        target.read_for(namespace, plan).await?;
        findings.extend(preflight::of_removal(member, source, plan).await?);
        if !hosts.is_empty() {
            info!("the source also loses these hosts and pools, which the target has too: {hosts}");
        }
        for unit in &plan.units {
            session.recorder.expect(unit, None);
            for cluster in unit.clusters() {
                let (on_source, on_target) =
                    (Some(ClusterState::of(Some(cluster))), Some(ClusterState::Running));
                session.recorder.note(Event::Seen { cluster: cluster.key.clone(), on_source, on_target });
                if !member.options.dry_run && !marks::paused_by_user(cluster) {
                    let message = "is not paused on the source, though the target runs it";
                    let remedy = "stop whatever lifts or refuses its pause, and run this again";
                    findings
                        .push(Check::TwoManagers.error(message, remedy).unskippable().about(&cluster.key));
                }
            }
        }
        Ok(Checked::Findings(preflight::sorted(session, findings)))
    }
}

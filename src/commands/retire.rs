//! `retire`: the second half of a move, for Clusters whose copies a restore has made and unpaused.
//!
//! It records each of them as a committed unit. From there on it is the recovery of a move, which any command finishes.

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
use crate::check::{Check, Finding};
use crate::discover::{self, Source};
use crate::execute::{Session, pause_for_good, recollect};
use crate::flags::Options;
use crate::model::{Snapshot, marks};
use crate::plan::{Pins, Plan};
use crate::protocol::namespace::{Aim, Facts, Job, Recovery};
use crate::protocol::{Header, Purpose};
use crate::report::{ClusterState, Event, Outcome};
use crate::sync::try_all;

/// What a controller was about to create when its Cluster was paused is there after this long.
const SETTLE: Duration = Duration::from_secs(2);

pub async fn retire(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let retire_all = async {
        let mut parts = parts::on_source(options, session, connections).await?;
        parts.retain(|part| part.has_clusters || part.is_begun || !options.scope.all_namespaces);
        let fleet = Fleet::new(options, session, connections, parts)?;
        // Every namespace is paused before the first waits for a lock.
        if !options.dry_run {
            let paused =
                join_all(fleet.members.iter().map(|member| session.until_stopped(pause(member)))).await;
            if paused.into_iter().collect::<Result<Vec<_>>>()?.contains(&true) {
                session.pause_for(SETTLE).await?;
            }
        }
        let mut outcome = Outcome::NothingToDo;
        // One after the other, since two namespaces may share a pool.
        for member in &fleet.members {
            let mut tasks = Default::default();
            member.add_to(&mut tasks, async || remove(member).await);
            outcome = outcome.max(fleet.run(tasks).await?.worst()?);
        }
        Ok(outcome)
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

async fn remove(member: &Member<'_>) -> Result<Outcome> {
    let (session, namespace) = (&member.session, member.namespace());
    let aim = if member.options.dry_run { Aim::DryRun } else { Aim::Execute };
    let (mut preparation, mut work) = (Preparation::new(Default::default()), Retirement::default());
    match preparation.run(member, &mut work, aim).await? {
        Prepared::Ready if aim == Aim::Execute => {}
        Prepared::Ready | Prepared::Begun => return Ok(Outcome::Done),
        Prepared::Ended(outcome) => return Ok(outcome),
    }
    let (sides, Retirement { plan, on_target, .. }) = (&preparation.sides, work);
    let (source, target) =
        sides.source.as_ref().zip(sides.target.as_ref()).context("retire needs both sides")?;
    let header = Header {
        source: source.survey.identity.clone(),
        chosen: Some(plan.clusters().map(|cluster| cluster.key.name.clone()).collect()),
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
        let (mut chosen, mut findings) = (BTreeSet::new(), Vec::new());
        for unit in &asked.units {
            match retirement::judge(unit, &found, &target.snapshot) {
                Verdict::Goes(warning) => {
                    chosen.extend(unit.clusters().map(|cluster| cluster.key.name.clone()));
                    findings.extend(warning);
                }
                Verdict::Stays(reason) => findings.push(reason),
            }
        }
        findings.extend(target.denied.0.iter().map(preflight::denial));
        let plan = source.plan(old, namespace, &Pins { chosen: Some(chosen), ..pins }).await?;
        Ok(Self { plan, on_target: target.snapshot, findings })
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
        if plan.units.is_empty() && facts.is_readable && !findings.iter().any(Finding::blocks) {
            session.recorder.findings(findings);
            let has_worked = matches!(facts.recovery, Recovery::Ended(Purpose::Move, _));
            return Ok(Checked::Ended(if has_worked { Outcome::Done } else { Outcome::NothingToDo }));
        }
        // It finds the kinds whose CRDs have no label, of which the engine has to see the target's objects.
        target.read_for(namespace, plan).await?;
        findings.extend(preflight::of_removal(member, source, plan).await?);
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

//! `move`: the order in which the namespaces of a scope are checked and moved.
//!
//! With `-A`, those that an earlier run has begun go first. Then all others are checked, and none of them is written
//! to unless all pass. Within each of these stages, [`Precedence`] gives the edges between the tasks. The namespaces
//! that have only shared objects go last.

use anyhow::{Result, bail};
use futures::future::join_all;
use tracing::{info, warn};

use super::census::Census;
use super::fleet::Fleet;
use super::move_namespace::{NamespaceMove, footprint_of_begun};
use super::parts::{self, Part};
use super::{Connections, Need, canary, init, preflight, remainder};
use crate::check::Check;
use crate::discover::{self, Source};
use crate::execute::{Needs, Results, Session, TaskId, Tasks};
use crate::flags::Options;
use crate::journal::Journal;
use crate::model::Side;
use crate::plan::Pins;
use crate::plan::precedence::{Footprint, Precedence, Wait};
use crate::protocol::Purpose;
use crate::report::Outcome;

pub async fn move_scope(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let mover = Mover { options, session, connections };
    if options.init_command.is_some() && !options.dry_run {
        session.until_stopped(mover.initialize()).await?;
    }
    let outcome = if options.dry_run {
        mover.move_all().await?
    } else {
        Census::new(options, session, connections).around(mover.move_all()).await?
    };
    if outcome == Outcome::NothingToDo {
        session.until_stopped(mover.ensure_target_has_scope()).await?;
    }
    Ok(outcome)
}

pub(super) struct Mover<'a> {
    pub options: &'a Options,
    pub session: &'a Session,
    pub connections: &'a Connections,
}

/// The namespaces that an earlier run had begun, and that are still on the source. Each has its footprint, if that
/// could be read.
type Unmoved = Vec<(String, Option<Footprint>)>;

impl<'a> Mover<'a> {
    /// A move that has begun has had its providers, and must not wait for them with Clusters paused.
    async fn initialize(&self) -> Result<()> {
        let Self { options, session, connections } = *self;
        let (source, target) = (connections.source()?, connections.target()?);
        let providers = init::providers_of(source, target).await?;
        let namespace = if options.scope.all_namespaces { None } else { Some(&*connections.part.namespace) };
        if Journal::headers(source, namespace).await?.iter().any(|header| header.purpose == Purpose::Move) {
            return Ok(());
        }
        let clusters = discover::readable_clusters(source, namespace).await?;
        preflight::gitops::before_installing(session, Some(source), target, &clusters).await?;
        init::run_command(options, &providers, None).await?;
        init::await_providers(options, session, target).await
    }

    async fn move_all(&self) -> Result<Outcome> {
        let Self { options, session, connections } = *self;
        let mut outcome = Outcome::NothingToDo;
        if let Some(count) = options.take_over.canary
            && !options.dry_run
        {
            outcome = canary::fly(self, count.get()).await?;
            if outcome > Outcome::Done {
                return Ok(outcome);
            }
        }
        let mut parts = parts::on_source(options, session, connections).await?;
        if !options.scope.all_namespaces || options.dry_run {
            return Ok(outcome.max(self.each(parts).await?));
        }

        // What a stop has left paused does not wait for the checks of other namespaces.
        let (results, unmoved) = self.resume(parts.extract_if(.., |part| part.is_begun).collect()).await?;
        let resumed = results.worst();
        if session.stop.is_cancelled() {
            return resumed;
        }
        if let Some((namespace, _)) = unmoved.iter().find(|(_, footprint)| footprint.is_none()) {
            if !parts.is_empty() {
                warn!(
                    "starting no other namespace, since it is not known which of their objects {namespace} needs"
                );
            }
            return resumed;
        }
        let unmoved = unmoved.into_iter().filter_map(|(_, footprint)| footprint).collect();
        outcome = outcome.max(self.start(parts, unmoved).await?).max(resumed?);
        let is_over = |outcome| outcome > Outcome::Done || session.has_stopped_midway();
        if options.scope.is_narrowed() || is_over(outcome) {
            return Ok(outcome);
        }

        // A class or an identity leaves the source only once the Clusters of every namespace have.
        let mut rest = parts::on_source(options, session, connections).await?;
        rest.retain(|part| !part.has_clusters);
        outcome = outcome.max(self.each(rest).await?);
        if is_over(outcome) {
            return Ok(outcome);
        }
        let source = connections.source()?;
        let catalog = discover::catalog(source, &session.table, |_| true).await?;
        Ok(remainder::name_all(session, source, &catalog, None).await?.unwrap_or(outcome))
    }

    pub fn fleet(&self, parts: Vec<Part>) -> Result<Fleet<'a>> {
        Fleet::new(self.options, self.session, self.connections, parts)
    }

    /// No part waits for another, or stops at its refusal.
    pub async fn each(&self, parts: Vec<Part>) -> Result<Outcome> {
        self.fleet(parts)?.each(async |member| NamespaceMove::default().run(member).await).await
    }

    /// Goes on with what an earlier run has begun.
    pub async fn resume(&self, parts: Vec<Part>) -> Result<(Results, Unmoved)> {
        for part in &parts {
            // It decides the exit code if the run ends before it has read the journals.
            self.session.ledger.note_journal(&part.namespace, Side::Source);
        }
        let fleet = self.fleet(parts)?;
        let footprints = join_all(fleet.members.iter().map(async |member| {
            if member.is_one_of_several() { footprint_of_begun(member).await.ok() } else { None }
        }));
        let footprints = footprints.await;
        let known: Vec<_> =
            footprints.iter().map(|footprint| footprint.clone().unwrap_or_default()).collect();
        let moves = fleet.members.iter().map(|_| NamespaceMove::default()).collect();
        let (tasks, ids) = graph(&fleet, moves, &known);
        let results = fleet.run(tasks).await?;
        let mut unmoved = Unmoved::new();
        for ((member, footprint), id) in fleet.members.iter().zip(footprints).zip(ids) {
            if !results.has_succeeded(id) {
                unmoved.push((member.namespace().into(), footprint));
            }
        }
        Ok((results, unmoved))
    }

    /// Checks all of `parts`. Unless one is refused, it then moves those that have Clusters. `unmoved` are other
    /// namespaces that this run has left on the source, and that still need what they borrow.
    pub async fn start(&self, parts: Vec<Part>, unmoved: Vec<Footprint>) -> Result<Outcome> {
        if !self.options.scope.all_namespaces {
            return self.each(parts).await;
        }
        let fleet = self.fleet(parts)?;
        let (moves, outcome) = look(&fleet).await?;
        if outcome > Outcome::Done {
            return Ok(outcome);
        }
        let mut footprints = Vec::new();
        for (member, looked) in fleet.members.iter().zip(&moves) {
            let footprint =
                if member.connections.part.has_clusters { looked.footprint.clone() } else { None };
            footprints.push(footprint.unwrap_or_default());
            // The table has them all, though some may never get their turn.
            for unit in &looked.plan().units {
                member.session.recorder.expect(unit, None);
            }
        }
        footprints.extend(unmoved);
        fleet.run(graph(&fleet, moves, &footprints).0).await?.worst()
    }

    /// With nothing to move, exit code 0 says that all has moved before. A mistyped scope must not pass for that.
    async fn ensure_target_has_scope(&self) -> Result<()> {
        let (scope, table) = (&self.options.scope, &self.session.table);
        let (Some(target), namespace) = (&self.connections.target, &self.connections.part.namespace) else {
            return Ok(());
        };
        let clusters =
            discover::readable_clusters(target, (!scope.all_namespaces).then_some(namespace)).await?;
        if clusters.iter().any(|cluster| scope.chooses(cluster)) {
            return Ok(());
        }
        let has_shared_objects = if scope.is_narrowed() || discover::cluster_kind(target).await?.is_none() {
            false
        } else if scope.all_namespaces {
            !discover::namespaces_with_roots(target, table).await?.is_empty()
        } else {
            let mut found = Source::read(target, namespace, table).await?;
            let plan = found.plan(target, namespace, &Pins::default()).await?;
            plan.objects().any(|object| &object.key.namespace == namespace)
        };
        if has_shared_objects {
            return Ok(());
        }
        let place =
            if scope.all_namespaces { "any namespace".into() } else { format!("namespace {namespace}") };
        let what = if scope.is_narrowed() { "a Cluster with those labels" } else { "anything to move" };
        bail!(Check::Scope.error(format!("neither side has {what} in {place}"), "check -n, -l and --from"))
    }
}

/// Runs the checks of each member, and writes nothing.
pub async fn look(fleet: &Fleet<'_>) -> Result<(Vec<NamespaceMove>, Outcome)> {
    let mut moves: Vec<_> = fleet.members.iter().map(|_| NamespaceMove::default()).collect();
    let mut tasks = Tasks::default();
    for (member, its_move) in fleet.members.iter().zip(&mut moves) {
        member.add_to(&mut tasks, async move || its_move.look(member).await);
    }
    let outcome = fleet.run(tasks).await?.worst()?;
    Ok((moves, outcome))
}

/// One task for each footprint: those of the members, and then of any namespaces that have failed to move already.
fn graph<'t>(
    fleet: &'t Fleet<'_>,
    moves: Vec<NamespaceMove>,
    footprints: &[Footprint],
) -> (Tasks<'t>, Vec<TaskId>) {
    let precedence = Precedence::of(footprints);
    let (mut tasks, mut ids) = (Tasks::default(), Vec::new());
    for (place, (member, mut its_move)) in fleet.members.iter().zip(moves).enumerate() {
        // The move that it waits for will change what was checked.
        if precedence.before(place).next().is_some() {
            its_move.forget_reading();
        }
        let Part { has_clusters, is_begun, .. } = member.connections.part;
        ids.push(member.add_to(&mut tasks, async move || {
            if has_clusters || is_begun { its_move.run(member).await } else { Ok(Outcome::NothingToDo) }
        }));
    }
    ids.resize_with(footprints.len(), || tasks.add(async || Ok(Outcome::Refused)));
    for (place, member) in fleet.members.iter().enumerate() {
        for (other, wait) in precedence.before(place) {
            tasks.order(
                ids[other],
                ids[place],
                needs(member.namespace(), &footprints[other].namespace, wait),
            );
        }
    }
    (tasks, ids)
}

/// It also says that the one waits for the other.
fn needs(namespace: &str, other: &str, wait: &Wait) -> Needs {
    match wait {
        Wait::Loan(object) => {
            info!("{namespace} waits for {other}, which needs {object} on the source");
            let message = format!(
                "namespace {namespace} was not started: its move would delete {object}, which {other} still needs on the source"
            );
            Needs::SuccessOr(
                Check::Reference.error(message, format!("move namespace {other} first")).unskippable(),
            )
        }
        Wait::Overlap => {
            info!("{namespace} waits for {other}, as one needs an object that the other moves");
            let message = format!(
                "namespace {namespace} was not started, since it shares objects with {other}, whose move is unfinished"
            );
            Needs::RestOr(other.into(), Check::UnfinishedMove.error(message, "run the same command again"))
        }
    }
}

//! `move`: the order in which the namespaces of a scope are checked and moved.
//!
//! With `-A`, those that an earlier run has begun go first. Then all others are checked, and none of them is written
//! to unless all pass. Within each of these stages, [`Precedence`] says which waits for which. The namespaces that have
//! only shared objects go last.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Result, bail};
use futures::future::join_all;
use tracing::{info, warn};

use super::attempt::{self, Trial, move_part};
use super::census::Census;
use super::fleet::{self, Fleet, Member, Pace};
use super::parts::{self, Part};
use super::{Connections, Need, canary, remainder};
use crate::check::Check;
use crate::discover::{self, Source};
use crate::execute::Session;
use crate::flags::Options;
use crate::model::Side;
use crate::plan::precedence::{Footprint, Precedence, Wait};
use crate::plan::{Order, Pins};
use crate::protocol::ending::Standing;
use crate::report::Outcome;

pub async fn move_scope(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let mover = Mover { options, session, connections, moved: RefCell::default() };
    let outcome = if options.dry_run {
        mover.move_all().await?
    } else {
        Census { options, session, connections }.around(mover.move_all()).await?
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
    /// The namespaces whose last move in this run has ended well.
    moved: RefCell<BTreeSet<String>>,
}

impl Mover<'_> {
    async fn move_all(&self) -> Result<Outcome> {
        let Self { options, session, connections, .. } = *self;
        let mut outcome = Outcome::NothingToDo;
        if let Some(count) = options.take_over.canary.filter(|_| !options.dry_run) {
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
        let begun: Vec<_> = parts.extract_if(.., |part| part.is_begun).collect();
        let (resumed, footprints) = self.resume(begun.clone()).await;
        if session.stop.is_cancelled() {
            return resumed;
        }
        let mut unmoved = Vec::new();
        for (Part { namespace, .. }, footprint) in begun.iter().zip(footprints) {
            match footprint {
                _ if self.moved.borrow().contains(namespace) => {}
                Some(footprint) => unmoved.push(footprint),
                None if parts.is_empty() => return resumed,
                None => {
                    warn!(
                        "starting no other namespace, since it is not known which of their objects {namespace} needs"
                    );
                    return resumed;
                }
            }
        }
        let resumed = resumed.inspect_err(|error| session.recorder.error(error));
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

    /// No part waits for another, or stops at its refusal.
    async fn each(&self, parts: Vec<Part>) -> Result<Outcome> {
        let Self { options, session, connections, .. } = *self;
        let pace = if options.dry_run { Pace::AllAtOnce } else { Pace::FewAtATime };
        let moving =
            async |session: &Session, part: &Connections| move_part(options, session, part, None).await;
        fleet::side_by_side(options, session, connections, parts, pace, moving).await
    }

    /// Goes on with what an earlier run has begun. It also returns each part's footprint, if that could be read.
    pub async fn resume(&self, parts: Vec<Part>) -> (Result<Outcome>, Vec<Option<Footprint>>) {
        if !self.options.scope.all_namespaces || parts.is_empty() {
            return (self.each(parts).await, Vec::new());
        }
        for part in &parts {
            // It decides the exit code if the run ends before it has read the journals.
            self.session.ledger.note_journal(&part.namespace, Side::Source);
        }
        let fleet = Fleet::new(self.session, self.connections, parts);
        let read =
            async |member: &Member| attempt::footprint(&member.session, &member.connections).await.ok();
        let footprints = join_all(fleet.members.iter().map(read)).await;
        let known: Vec<_> =
            footprints.iter().map(|footprint| footprint.clone().unwrap_or_default()).collect();
        let trials = fleet.members.iter().map(|_| Trial::Begun(None)).collect();
        (self.in_order(&fleet, &known, trials, Pace::AllAtOnce).await, footprints)
    }

    /// Checks all of `parts`. Unless one is refused, it then moves those that have Clusters. `unmoved` are other
    /// namespaces that this run has left on the source, and that still need what they borrow.
    pub async fn start(&self, parts: Vec<Part>, unmoved: Vec<Footprint>) -> Result<Outcome> {
        if !self.options.scope.all_namespaces || parts.is_empty() {
            return self.each(parts).await;
        }
        let fleet = Fleet::new(self.session, self.connections, parts);
        let trials = match self.check(&fleet).await {
            Ok(trials) => trials,
            Err(refused) => return refused,
        };
        let mut footprints = Vec::new();
        for (member, trial) in fleet.members.iter().zip(&trials) {
            let footprint = if member.connections.part.has_clusters { trial.footprint() } else { None };
            footprints.push(footprint.cloned().unwrap_or_default());
            // The table has them all, though some may never get their turn.
            for unit in trial.plan().iter().flat_map(|plan| &plan.units) {
                member.session.recorder.expect(unit, None);
            }
        }
        footprints.extend(unmoved);
        self.in_order(&fleet, &footprints, trials, Pace::FewAtATime).await
    }

    /// What the checks make of each member, or else how the run ends, since one has not passed them.
    pub async fn check(&self, fleet: &Fleet<'_>) -> Result<Vec<Trial>, Result<Outcome>> {
        let look =
            async |member: &Member| attempt::look(self.options, &member.session, &member.connections).await;
        let trials = join_all(fleet.members.iter().map(look)).await;
        if trials.iter().all(|trial| trial.as_ref().is_ok_and(|trial| trial.outcome() <= Outcome::Done)) {
            return Ok(trials.into_iter().flatten().collect());
        }
        let (order, trials) = (Order::free(trials.len()), Handout::new(trials));
        let tell = async |place, _: &Member| {
            trials.take(place).map_or(Ok(Outcome::Done), |trial| Ok(trial?.outcome()))
        };
        Err(fleet.run(&order, Pace::AllAtOnce, tell).await)
    }

    /// `footprints` are those of the members, and then of any namespaces that have ended already.
    async fn in_order(
        &self,
        fleet: &Fleet<'_>,
        footprints: &[Footprint],
        trials: Vec<Trial>,
        pace: Pace,
    ) -> Result<Outcome> {
        let (precedence, trials) = (Precedence::of(footprints), Handout::new(trials));
        for (place, member) in fleet.members.iter().enumerate() {
            self.moved.borrow_mut().remove(member.namespace());
            for (other, wait) in precedence.before(place) {
                let (namespace, other) = (member.namespace(), &footprints[other].namespace);
                match wait {
                    Wait::Loan(object) => {
                        info!("{namespace} waits for {other}, which needs {object} on the source")
                    }
                    Wait::Overlap => {
                        info!("{namespace} waits for {other}, as one needs an object that the other moves")
                    }
                }
            }
        }
        let work = async |place: usize, member: &Member| {
            let (Member { session, connections }, mut trial) = (member, trials.take(place));
            if !connections.part.has_clusters && !connections.part.is_begun {
                session.recorder.take_plan();
                return Ok(Outcome::NothingToDo);
            }
            for (other, wait) in precedence.before(place) {
                self.ensure_out_of_the_way(member.namespace(), &footprints[other].namespace, wait)?;
                // The other's move has changed what was checked.
                trial = None;
            }
            let outcome = move_part(self.options, session, connections, trial).await?;
            if outcome <= Outcome::Done {
                self.moved.borrow_mut().insert(member.namespace().into());
            }
            Ok(outcome)
        };
        fleet.run(&precedence.order(), pace, work).await
    }

    fn ensure_out_of_the_way(&self, namespace: &str, other: &str, wait: &Wait) -> Result<()> {
        match wait {
            Wait::Loan(object) if !self.moved.borrow().contains(other) => {
                let message = format!(
                    "namespace {namespace} was not started: its move would delete {object}, which {other} still needs on the source"
                );
                bail!(Check::Reference.error(message, format!("move namespace {other} first")).unskippable())
            }
            Wait::Overlap if self.session.ledger.standing_of(other) == Standing::Unfinished => {
                let message = format!(
                    "namespace {namespace} was not started, since it shares objects with {other}, whose move is unfinished"
                );
                bail!(Check::UnfinishedMove.error(message, "run the same command again"))
            }
            Wait::Loan(_) | Wait::Overlap => Ok(()),
        }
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

/// One value for each member of a fleet, which it takes when its turn comes.
struct Handout<T>(RefCell<Vec<Option<T>>>);

impl<T> Handout<T> {
    fn new(values: Vec<T>) -> Self {
        Self(RefCell::new(values.into_iter().map(Some).collect()))
    }

    fn take(&self, place: usize) -> Option<T> {
        self.0.borrow_mut().get_mut(place)?.take()
    }
}

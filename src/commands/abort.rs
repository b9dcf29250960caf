//! `abort`: undoes what is not committed and finishes the rest, with both sides or with one.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use tracing::warn;

use super::census::Census;
use super::fleet::{Fleet, Member};
use super::namespace::{Checked, Preparation, Prepared, Work};
use super::recovery::{self, Unfinished};
use super::sides::Sides;
use super::{Connections, Need, parts, stash};
use crate::check::Check;
use crate::discover;
use crate::execute::{Needs, Session, Tasks, Ticket};
use crate::flags::Options;
use crate::flags::scope::Scope;
use crate::model::content::some_of;
use crate::protocol::namespace::{Aim, Facts, Job, Recovery};
use crate::protocol::{Purpose, State};
use crate::report::Outcome;

pub async fn abort(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = Connections::open(options, session, Need::IfFound).await?;
    let connections = &stash::with_stashed_target(options, session, connections).await?;
    let parts = parts::unfinished(options, session, connections).await?;
    let fleet = Fleet::new(options, session, connections, parts)?;
    let (mut tasks, mut previous) = (Tasks::default(), None);
    for member in &fleet.members {
        let task = member.add_to(&mut tasks, async || {
            let outcome = give_up(member, Some(&options.scope)).await?;
            stash::forget_stashes(options, &member.connections).await;
            Ok(outcome)
        });
        // Two namespaces may share objects, and no plan is at hand to say which.
        if let Some(previous) = previous.replace(task) {
            tasks.order(previous, task, Needs::End);
        }
    }
    let aborting = async { fleet.run(tasks).await?.worst() };
    let outcome = Census::new(options, session, connections).around(aborting).await?;
    connections.unless_source_refused(outcome)
}

/// With a `scope`, it refuses to undo a Cluster outside it.
pub(super) async fn give_up(member: &Member<'_>, scope: Option<&Scope>) -> Result<Outcome> {
    let mut work = Abort { scope, connections: member.connections.clone() };
    match Preparation::new(Ticket::default()).run(member, &mut work, Aim::Execute).await? {
        Prepared::Ended(outcome) => Ok(outcome),
        Prepared::Ready | Prepared::Begun => bail!("this is a bug: an abort has ended without an outcome"),
    }
}

struct Abort<'a> {
    scope: Option<&'a Scope>,
    /// Without a side that has been found silent, so that it is waited for only once.
    connections: Connections,
}

impl Work for Abort<'_> {
    fn job(&self) -> Job {
        Job::Abort
    }

    async fn read(&mut self, member: &Member<'_>) -> Result<Sides> {
        let (session, namespace) = (&member.session, member.namespace());
        let _busy = session.recorder.busy("reading both sides");
        let mut sides = Sides::of_unfinished(session, &mut self.connections).await?;
        sides.read_source(session, namespace).await?;
        sides.ensure_readable()?;
        sides.unfinished = Unfinished::find(session, namespace, &mut sides).await?;
        if let (Some(unfinished), Some(scope)) = (&sides.unfinished, self.scope)
            && scope.is_narrowed()
        {
            let chosen = ensure_chosen(unfinished, scope, &sides, namespace).await;
            chosen.inspect_err(|_| session.ledger.disown(namespace))?;
        }
        Ok(sides)
    }

    async fn check(&mut self, member: &Member<'_>, sides: &mut Sides, facts: &Facts) -> Result<Checked> {
        let Recovery::Ended(purpose, _) = facts.recovery else {
            if let Some(finding) = recovery::stray_copy(sides) {
                bail!(finding);
            }
            sides.note_other_moves(member).await?;
            return Ok(Checked::Ended(Outcome::NothingToDo));
        };
        if purpose == Purpose::Move && sides.source.is_none() {
            warn!(
                "the source was not seen; if it comes back, keep it paused and run `abort` with both sides"
            );
        } else if purpose == Purpose::Move && sides.target.is_none() {
            warn!(
                "the target was not seen; if it comes back, run `abort` with both sides, as its copies are still paused"
            );
        }
        Ok(Checked::Ended(Outcome::Done))
    }
}

/// A namespace has one journal, and its shared objects go with it, so an abort takes all of its Clusters.
async fn ensure_chosen(unfinished: &Unfinished, scope: &Scope, sides: &Sides, namespace: &str) -> Result<()> {
    let undone = unfinished.records.iter().filter(|record| record.state != State::Committed);
    let mut others: BTreeSet<_> =
        undone.flat_map(|record| record.clusters.keys().chain([&record.name])).collect();
    others.retain(|name| !scope.cluster.contains(name));
    for side in sides.surveys() {
        let clusters = discover::clusters(&side.api, Some(namespace)).await?.unwrap_or_default();
        others.retain(|name| {
            !clusters.iter().any(|cluster| &&cluster.key.name == name && scope.chooses(cluster))
        });
    }
    let message = format!(
        "an abort gives up the whole {} of namespace {namespace}, which also has Cluster {}",
        unfinished.header.purpose,
        some_of(&others)
    );
    let remedy = "first finish the Clusters that are to stay, with --cluster on the command that began it; or leave \
                  out --cluster and -l to give up all";
    ensure!(others.is_empty(), Check::Scope.error(message, remedy));
    Ok(())
}

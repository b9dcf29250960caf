//! The namespaces of a scope, each with a session and locks of its own, as tasks of one graph.
//!
//! None waits for another's take-over or stops at its error, unless an edge says so. They share the scheduler and the
//! budget of requests.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::try_join_all;

use super::Connections;
use super::parts::Part;
use crate::execute::{Neighbours, Results, Session, TaskId, Tasks, Ticket, namespaces};
use crate::flags::Options;
use crate::journal::lock::Held;
use crate::protocol::namespace::Aim;
use crate::report::{Event, Outcome};
use crate::sync::Locked;

pub struct Fleet<'a> {
    session: &'a Session,
    connections: &'a Connections,
    neighbours: Arc<Neighbours>,
    pub members: Vec<Member<'a>>,
}

/// One namespace of a fleet.
pub struct Member<'a> {
    pub options: &'a Options,
    pub session: Session,
    pub connections: Connections,
}

impl<'a> Fleet<'a> {
    pub fn new(
        options: &'a Options,
        session: &'a Session,
        connections: &'a Connections,
        parts: Vec<Part>,
    ) -> Result<Self> {
        let neighbours = Arc::new(Neighbours { count: parts.len(), ..Neighbours::default() });
        let mut members = Vec::new();
        if let [part] = &parts[..]
            && !options.scope.all_namespaces
        {
            let connections = connections.at(part.clone(), options, session)?;
            let session = session.for_namespace(session.recorder.for_namespace(&part.namespace), None);
            members.push(Member { options, session, connections });
        } else {
            session.recorder.note(Event::Scope { namespace: String::new(), to_namespace: None });
            let [mut sources, mut targets] = [&connections.source, &connections.target]
                .map(|api| api.as_ref().map(|api| api.side_by_side()));
            for part in parts {
                let [source, target] = [&mut sources, &mut targets].map(|apis| apis.as_mut()?.next());
                let recorder = session.recorder.for_namespace(&part.namespace).among_several();
                let session = session.for_namespace(recorder, Some(neighbours.clone()));
                let connections = Connections { source, target, part, ..connections.clone() };
                members.push(Member { options, session, connections });
            }
        }
        Ok(Self { session, connections, neighbours, members })
    }

    /// For namespaces that need no order. The worst outcome counts.
    pub async fn each(&self, work: impl AsyncFn(&Member<'a>) -> Result<Outcome>) -> Result<Outcome> {
        let mut tasks = Tasks::default();
        for member in &self.members {
            member.add_to(&mut tasks, async || work(member).await);
        }
        self.run(tasks).await?.worst()
    }

    pub async fn run(&self, tasks: Tasks<'_>) -> Result<Results> {
        let results =
            tasks.run(&self.session.ledger, |finding| self.session.recorder.finding(finding)).await?;
        let unneeded = std::mem::take(&mut *self.neighbours.unneeded_namespaces.locked());
        if let Some(target) = &self.connections.target {
            try_join_all(unneeded.iter().map(|name| namespaces::remove_if_empty(target, name))).await?;
        }
        Ok(results)
    }
}

impl Member<'_> {
    pub fn namespace(&self) -> &str {
        &self.connections.part.namespace
    }

    pub fn is_one_of_several(&self) -> bool {
        self.session.neighbours.is_some()
    }

    /// The task ends as soon as a lock is lost, and gives up its locks however it ends.
    pub fn add_to<'t>(
        &'t self,
        tasks: &mut Tasks<'t>,
        work: impl AsyncFnOnce() -> Result<Outcome> + 't,
    ) -> TaskId {
        tasks.add(async move || {
            let ended = tokio::select! {
                ended = work().boxed_local() => ended,
                error = self.session.locks.lost() => Err(error),
            };
            let ended = if self.is_one_of_several() { self.tell(ended) } else { ended };
            self.session.locks.release_both().await;
            ended
        })
    }

    /// Waits until the namespace may open. Work that only reads does not wait, nor does what a stop has left paused.
    pub async fn queue(&self, aim: Aim) -> Result<Ticket> {
        if aim != Aim::Execute || self.connections.part.is_begun {
            return Ok(Ticket::default());
        }
        self.session.until_stopped(self.session.scheduler.queue()).await
    }

    /// Tells its error at once, since the run goes on.
    fn tell(&self, ended: Result<Outcome>) -> Result<Outcome> {
        let (session, namespace) = (&self.session, self.namespace());
        let ended = ended.with_context(|| format!("namespace {namespace}"));
        if !session.stop.is_cancelled() && !ended.as_ref().is_ok_and(|&outcome| outcome <= Outcome::Done) {
            if let Err(error) = &ended {
                session.recorder.error(error);
            }
            session.outcomes.note_failed_namespace(namespace);
        }
        // What another run is at work on must not hide from the exit code what this one has left elsewhere.
        if ended.as_ref().is_err_and(|error| error.is::<Held>()) {
            session.ledger.disown(namespace);
            return Ok(Outcome::Refused);
        }
        ended
    }
}

//! Works on several namespaces side by side, so that none waits for another's take-over or stops at its error.
//!
//! Each has a session with locks of its own. They share the scheduler and the budget of requests.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::sync::Semaphore;

use super::Connections;
use super::parts::{self, Part};
use crate::execute::{Neighbours, Session, in_order, namespaces};
use crate::flags::Options;
use crate::plan::Order;
use crate::report::Outcome;
use crate::sync::Locked;

/// How many namespaces may be under way before their last unit has had its turn.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// For work that only reads, and for what an earlier run has left paused.
    AllAtOnce,
    /// As many as `--max-paused`. Each renews two locks, and has its shared objects paused.
    FewAtATime,
}

pub struct Member {
    pub session: Session,
    pub connections: Connections,
}

pub struct Fleet<'a> {
    session: &'a Session,
    connections: &'a Connections,
    neighbours: Arc<Neighbours>,
    pub members: Vec<Member>,
}

/// For namespaces that need no order.
pub async fn side_by_side(
    options: &Options,
    session: &Session,
    connections: &Connections,
    parts: Vec<Part>,
    pace: Pace,
    command: impl AsyncFn(&Session, &Connections) -> Result<Outcome>,
) -> Result<Outcome> {
    if parts.len() <= 1 {
        return parts::in_turn(options, session, connections, parts, async |part| {
            command(session, part).await
        })
        .await;
    }
    let order = Order::free(parts.len());
    let fleet = Fleet::new(session, connections, parts);
    fleet.run(&order, pace, async |_, member| command(&member.session, &member.connections).await).await
}

impl Member {
    pub fn namespace(&self) -> &str {
        &self.connections.part.namespace
    }
}

impl<'a> Fleet<'a> {
    pub fn new(session: &'a Session, connections: &'a Connections, parts: Vec<Part>) -> Self {
        // A second signal ends the run before its reports are joined.
        session.recorder.edit(|report| report.namespace.clear());
        let neighbours = Arc::new(Neighbours { count: parts.len(), ..Neighbours::default() });
        let [mut sources, mut targets] =
            [&connections.source, &connections.target].map(|api| api.as_ref().map(|api| api.side_by_side()));
        let member = |part: Part| {
            let [source, target] = [&mut sources, &mut targets].map(|apis| apis.as_mut()?.next());
            Member {
                session: session.beside(&part.namespace, &neighbours),
                connections: Connections { source, target, part, ..connections.clone() },
            }
        };
        let members = parts.into_iter().map(member).collect();
        Self { session, connections, neighbours, members }
    }

    /// Runs `work` on each member, by its place, once those before it in `order` have ended in whatever way. The worst
    /// outcome counts. Places beyond the members are those of namespaces that have ended already.
    pub async fn run(
        &self,
        order: &Order,
        pace: Pace,
        work: impl AsyncFn(usize, &Member) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let openings = Arc::new(Semaphore::new(self.session.settings.max_paused));
        let endings = RefCell::new(Vec::new());
        let turn = async |place: usize| {
            let Some(member) = self.members.get(place) else { return Ok(()) };
            let session = &member.session;
            let work = async {
                if pace == Pace::FewAtATime {
                    let opening =
                        session.until_stopped(async { Ok(openings.clone().acquire_owned().await?) }).await?;
                    *session.opening.locked() = Some(opening);
                }
                work(place, member).await
            };
            let ended = tokio::select! {
                ended = work.boxed_local() => ended,
                error = session.locks.lost() => Err(error),
            };
            endings.borrow_mut().push((place, parts::told(session, member.namespace(), ended)));
            session.leave(member.namespace()).await;
            Ok(())
        };
        in_order(order, turn).await?;

        let plans = self.members.iter().map(|member| member.session.recorder.take_plan());
        parts::join_reports(self.session, [self.session.recorder.take_plan()].into_iter().chain(plans), true);
        let unneeded = std::mem::take(&mut *self.neighbours.unneeded_namespaces.locked());
        if let Some(target) = &self.connections.target {
            try_join_all(unneeded.iter().map(|name| namespaces::remove_if_empty(target, name))).await?;
        }
        let mut endings = endings.into_inner();
        endings.sort_by_key(|(place, _)| *place);
        parts::worst(endings.into_iter().map(|(_, ended)| ended).collect())
    }
}

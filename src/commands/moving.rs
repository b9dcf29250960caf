//! `move`: the order in which the namespaces of a scope are checked and moved.

use anyhow::Result;
use tracing::warn;

use super::attempt::{Attempt, move_part};
use super::ballot::Ballot;
use super::parts::{self, Part};
use super::preflight::Aim;
use super::{Connections, Need, canary, remainder};
use crate::discover;
use crate::execute::Session;
use crate::flags::Options;
use crate::report::Outcome;

pub async fn move_scope(options: &Options, session: &Session) -> Result<Outcome> {
    let connections = &Connections::open(options, session, Need::Always).await?;
    let mut outcome = Outcome::NothingToDo;
    if let Some(count) = options.take_over.canary.filter(|_| !options.dry_run) {
        match canary::fly(options, session, connections, count.get()).await? {
            Some(ended) => return Ok(ended),
            None if session.recorder.edit(|report| report.clusters.is_empty()) => {}
            None => outcome = Outcome::Done,
        }
    }
    let mut parts = parts::on_source(options, session, connections).await?;
    if !options.scope.all_namespaces || options.dry_run {
        return Ok(outcome.max(move_each(options, session, connections, parts).await?));
    }
    // What a stop has left paused does not wait for the checks of other namespaces.
    let begun: Vec<_> = parts.extract_if(.., |part| part.is_begun).collect();
    let resumed = move_each(options, session, connections, begun.clone()).await;
    if session.stop.is_cancelled() {
        return resumed;
    }
    if let Some(Part { namespace, .. }) = begun.iter().find(|part| !session.loans.knows(&part.namespace)) {
        if !parts.is_empty() {
            warn!(
                "starting no other namespace, since it is not known which of their objects {namespace} needs"
            );
        }
        return resumed;
    }
    let resumed = resumed.inspect_err(|error| session.recorder.error(error));
    outcome = outcome.max(move_together(options, session, connections, parts).await?).max(resumed?);
    let is_over = |outcome| outcome > Outcome::Done || session.has_stopped_midway();
    if options.scope.is_narrowed() || is_over(outcome) {
        return Ok(outcome);
    }
    // A class or an identity leaves the source only once the Clusters of every namespace have.
    let mut rest = parts::on_source(options, session, connections).await?;
    rest.retain(|part| !part.has_clusters);
    outcome = outcome.max(move_each(options, session, connections, rest).await?);
    if is_over(outcome) {
        return Ok(outcome);
    }
    let source = connections.source()?;
    let catalog = discover::catalog(source, &session.table, |_| true).await?;
    Ok(remainder::name_all(session, source, &catalog, None).await?.unwrap_or(outcome))
}

/// No part waits for another's checks, or stops at its refusal.
pub(super) async fn move_each(
    options: &Options,
    session: &Session,
    connections: &Connections,
    parts: Vec<Part>,
) -> Result<Outcome> {
    let moving = async |session: &Session, part: &Connections| move_part(options, session, part).await;
    parts::side_by_side(options, session, connections, parts, moving).await
}

/// Checks all of `parts`. Unless one is refused, it then moves those that have Clusters.
pub(super) async fn move_together(
    options: &Options,
    session: &Session,
    connections: &Connections,
    parts: Vec<Part>,
) -> Result<Outcome> {
    let ballot = Ballot::new(parts.len());
    let moving = async |session: &Session, part: &Connections| {
        let mut attempt = Attempt::new(options, session, part, Aim::Check);
        let checked = attempt.run().await;
        let has_passed = checked.as_ref().is_ok_and(|&outcome| outcome != Outcome::Refused);
        if !ballot.vote(&part.part.namespace, has_passed).await {
            return checked;
        }
        if !part.part.has_clusters {
            session.recorder.take_plan();
            return Ok(Outcome::NothingToDo);
        }
        attempt.finish().await
    };
    parts::side_by_side(options, session, connections, parts, moving).await
}

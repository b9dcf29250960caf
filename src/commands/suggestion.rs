//! For a namespace that is mistyped or forgotten: the ones that have Clusters.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;
use tracing::warn;

use crate::check::{Check, Finding};
use crate::discover;
use crate::execute::Session;
use crate::flags::Command;
use crate::model::content::some_of;
use crate::report::{Event, Outcome};

const PATIENCE: Duration = Duration::from_secs(5);

/// It is only a hint, so a side that does not answer, or RBAC, just leaves it out.
pub async fn suggest_namespaces(command: &Command, session: &Session, result: &Result<Outcome>) {
    let has_found_nothing = match result {
        Ok(outcome) => *outcome == Outcome::NothingToDo,
        Err(error) => error.downcast_ref().is_some_and(|finding: &Finding| finding.check == Check::Scope),
    };
    let (command, asked) =
        (command.name(), session.command_line().value("namespace").unwrap_or_default().to_owned());
    let is_of_both_sides = matches!(command, "status" | "abort");
    if !has_found_nothing || asked.is_empty() || matches!(command, "restore" | "drill" | "verify") {
        return;
    }
    let mut inhabited = BTreeSet::new();
    for api in session.recorder.sides().iter().take(if is_of_both_sides { 2 } else { 1 }) {
        if let Ok(Ok(Some(clusters))) = timeout(PATIENCE, discover::clusters(api, None)).await {
            inhabited.extend(clusters.iter().map(|cluster| cluster.key.namespace.clone()));
        }
    }
    if inhabited.is_empty() || inhabited.contains(&asked) {
        return;
    }
    if is_of_both_sides {
        // Their `otherNamespaces` are those with an unfinished move.
        warn!("namespace {asked} has no Cluster; namespaces with Clusters: {}", some_of(inhabited));
    } else {
        session.recorder.note(Event::OtherNamespaces(inhabited.into_iter().collect()));
    }
}

//! `--canary`: a few Clusters move first, as a move of their own. The others follow only if those pass.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tracing::info;

use super::move_namespace::NamespaceMove;
use super::moving::{self, Mover};
use super::parts::{self, Part};
use crate::check::Check;
use crate::execute::Session;
use crate::model::capi;
use crate::model::content::some_of;
use crate::plan::precedence::{Precedence, Wait};
use crate::report::Outcome;

/// The Clusters of each unit that can serve as a canary, by namespace.
type Candidates = BTreeMap<String, Vec<Vec<String>>>;

/// The others may follow unless the outcome is worse than `Done`.
pub async fn fly(mover: &Mover<'_>, count: usize) -> Result<Outcome> {
    let session = mover.session;
    let parts = parts::on_source(mover.options, session, mover.connections).await?;
    // An earlier run's canary is finished and judged before any other Cluster is touched.
    let mut begun: Vec<_> = parts.iter().filter(|part| part.is_begun).cloned().collect();
    let (mut outcome, mut looked) = (Outcome::NothingToDo, Vec::new());
    for _ in 0..2 {
        if !begun.is_empty() {
            let only_begun = begun.iter().map(|part| Part { is_begun: true, ..only(part, []) }).collect();
            let resumed = mover.resume(only_begun).await.and_then(|(results, _)| results.worst());
            outcome = outcome.max(judge(session, resumed)?);
            if outcome > Outcome::Done {
                return Ok(outcome);
            }
        }
        // The whole scope, so that no canary moves ahead of a refusal.
        let verdict;
        (looked, verdict) = moving::look(&mover.fleet(parts.clone())?).await?;
        if verdict > Outcome::Done {
            return Ok(Outcome::Refused);
        }
        let still_begun = parts.iter().zip(&looked).filter(|(_, its_move)| its_move.is_begun);
        begun = still_begun.map(|(part, _)| part.clone()).collect();
        if begun.is_empty() {
            break;
        }
    }
    if let Some(part) = begun.first() {
        let message = format!(
            "no canary was chosen, since namespace {} still has the journal or the lock of an earlier run",
            part.namespace
        );
        session.recorder.finding(Check::Canary.error(message, "see `capi-move status`"));
        return Ok(Outcome::Refused);
    }

    let has_clusters = looked.iter().any(|its_move| !its_move.plan().units.is_empty());
    let candidates = candidates(session, &parts, looked);
    let chosen = choose(&candidates, count);
    if chosen.is_empty() {
        if has_clusters {
            session.recorder.finding(Check::Canary.warning(
                "there is no canary: each Cluster that could move first is paused by its user, so no controller would take it over",
                "those arrive paused; unpause one first, and check it with `capi-move verify`",
            ));
        }
        return Ok(outcome);
    }
    let names = chosen
        .iter()
        .flat_map(|(namespace, names)| names.iter().map(move |name| format!("{namespace}/{name}")));
    info!("moving the canary first: {}", some_of(names));
    let first =
        parts.iter().filter_map(|part| Some(only(part, chosen.get(&*part.namespace)?.iter().cloned())));
    let outcome = judge(session, mover.start(first.collect(), Vec::new()).await)?;
    if outcome <= Outcome::Done {
        info!("the canary has passed");
    }
    Ok(outcome)
}

/// Gives every Cluster its row in the report too.
fn candidates(session: &Session, parts: &[Part], looked: Vec<NamespaceMove>) -> Candidates {
    let footprints: Vec<_> =
        looked.iter().map(|its_move| its_move.footprint.clone().unwrap_or_default()).collect();
    let (precedence, mut candidates) = (Precedence::of(&footprints), Candidates::new());
    for (place, (part, its_move)) in parts.iter().zip(&looked).enumerate() {
        let is_lender = precedence.before(place).any(|(_, wait)| matches!(wait, Wait::Loan(_)));
        for unit in &its_move.plan().units {
            session.recorder.for_namespace(&part.namespace).expect(unit, None);
            // No controller takes over a Cluster that its user has paused.
            if !is_lender && !unit.clusters().all(capi::is_paused) {
                let names = unit.clusters().map(|cluster| cluster.key.name.clone()).collect();
                candidates.entry(part.namespace.clone()).or_default().push(names);
            }
        }
    }
    candidates
}

/// The outcome is worse than `Done` unless all has moved and passed its checks.
fn judge(session: &Session, moved: Result<Outcome>) -> Result<Outcome> {
    let has_passed = moved.as_ref().is_ok_and(|&outcome| outcome <= Outcome::Done)
        && session.outcomes.failures() == 0
        && !session.has_stopped_midway();
    if has_passed {
        return moved;
    }
    if !session.stop.is_cancelled() {
        session.recorder.finding(Check::Canary.error(
            "the canary has not passed, so no other Cluster was started",
            "put right what the other errors name, and run the same command again",
        ));
    }
    session.outcomes.note_halt();
    moved.map(|outcome| if outcome <= Outcome::Done { Outcome::Failed } else { outcome })
}

fn only(part: &Part, clusters: impl IntoIterator<Item = String>) -> Part {
    Part { chosen: Some(clusters.into_iter().collect()), has_clusters: true, is_begun: false, ..part.clone() }
}

/// The first `count` by name, and any that cannot be parted from them.
fn choose(candidates: &Candidates, count: usize) -> BTreeMap<&str, BTreeSet<String>> {
    let (mut chosen, mut left) = (BTreeMap::<_, BTreeSet<_>>::new(), count);
    for (namespace, units) in candidates {
        for clusters in units {
            if left > 0 {
                chosen.entry(namespace.as_str()).or_default().extend(clusters.iter().cloned());
                left = left.saturating_sub(clusters.len());
            }
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_never_cut_in_two() {
        let units =
            |units: &[&str]| Vec::from_iter(units.iter().map(|unit| unit.chars().map(Into::into).collect()));
        let candidates =
            Candidates::from([("x".into(), units(&["a", "bc"])), ("y".into(), units(&["d", "e"]))]);
        let chosen = |count| choose(&candidates, count).into_values().flatten().collect::<String>();
        assert_eq!([1, 2, 3, 4, 9].map(chosen), ["a", "abc", "abc", "abcd", "abcde"]);
    }
}

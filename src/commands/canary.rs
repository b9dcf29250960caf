//! `--canary`: a few Clusters move first, as a move of their own. The others follow only if those pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use anyhow::Result;
use tracing::info;

use super::attempt::{self, Trial};
use super::parts::{self, Part};
use super::{Connections, moving};
use crate::check::Check;
use crate::execute::Session;
use crate::flags::Options;
use crate::model::content::some_of;
use crate::report::{Outcome, Step};
use crate::sync::Locked;

/// The Clusters of each unit that can serve as a canary, by namespace.
type Candidates = BTreeMap<String, Vec<Vec<String>>>;

/// Returns the outcome if the run must end here.
pub async fn fly(
    options: &Options,
    session: &Session,
    connections: &Connections,
    count: usize,
) -> Result<Option<Outcome>> {
    let canary = Canary { options, session, connections };
    let parts = parts::on_source(options, session, connections).await?;
    // An earlier run's canary is finished and judged before any other Cluster is touched.
    let mut begun: Vec<_> = parts.iter().filter(|part| part.is_begun).cloned().collect();
    let mut candidates = Candidates::new();
    for _ in 0..2 {
        if !begun.is_empty() {
            let only_begun = begun.iter().map(|part| only(part, [])).collect();
            if let Some(outcome) =
                canary.judge(moving::move_each(options, session, connections, only_begun).await)?
            {
                return Ok(Some(outcome));
            }
        }
        let Some(checked) = canary.check(&parts).await? else { return Ok(Some(Outcome::Refused)) };
        (candidates, begun) = checked;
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
        return Ok(Some(Outcome::Refused));
    }
    candidates.retain(|namespace, _| session.loans.of(namespace).is_empty());
    let chosen = choose(&candidates, count);
    let names = chosen
        .iter()
        .flat_map(|(namespace, names)| names.iter().map(move |name| format!("{namespace}/{name}")));
    let names: Vec<_> = names.collect();
    if names.is_empty() {
        if session.recorder.edit(|report| report.clusters.iter().any(|row| row.step == Step::NotStarted)) {
            session.recorder.finding(Check::Canary.warning(
                "there is no canary: each Cluster that could move first is paused by its user, so no controller would take it over",
                "those arrive paused; unpause one first, and check it with `capi-move verify`",
            ));
        }
        return Ok(None);
    }
    info!("moving the canary first: {}", some_of(&names));
    let first =
        parts.iter().filter_map(|part| Some(only(part, chosen.get(&*part.namespace)?.iter().cloned())));
    let ended = canary.judge(moving::move_together(options, session, connections, first.collect()).await)?;
    if ended.is_none() {
        info!("the canary has passed");
    }
    Ok(ended)
}

fn only(part: &Part, clusters: impl IntoIterator<Item = String>) -> Part {
    Part { chosen: Some(clusters.into_iter().collect()), has_clusters: true, ..part.clone() }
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

struct Canary<'a> {
    options: &'a Options,
    session: &'a Session,
    connections: &'a Connections,
}

impl Canary<'_> {
    /// Checks the whole scope, so that no canary moves ahead of a refusal. Also returns the parts
    /// that an earlier run has begun.
    async fn check(&self, parts: &[Part]) -> Result<Option<(Candidates, Vec<Part>)>> {
        let (Self { options, session, connections }, found) =
            (self, Mutex::new((Candidates::new(), Vec::new())));
        let check = async |session: &Session, connections: &Connections| {
            let part = &connections.part;
            match attempt::try_part(options, session, connections).await? {
                Trial::Passed(units) => drop(found.locked().0.insert(part.namespace.clone(), units)),
                Trial::Begun => found.locked().1.push(part.clone()),
                Trial::Ended(outcome) => return Ok(outcome),
            }
            Ok(Outcome::Done)
        };
        let checked = parts::side_by_side(options, session, connections, parts.to_vec(), check).await?;
        if checked > Outcome::Done {
            return Ok(None);
        }
        session.recorder.edit(|report| report.plan = None);
        Ok(Some(std::mem::take(&mut *found.locked())))
    }

    /// Returns the outcome, unless all has moved and passed its checks.
    fn judge(&self, moved: Result<Outcome>) -> Result<Option<Outcome>> {
        let session = self.session;
        let has_passed = moved.as_ref().is_ok_and(|&outcome| outcome <= Outcome::Done)
            && session.recorder.failures() == 0
            && !session.has_stopped_midway();
        if !has_passed && !session.stop.is_cancelled() {
            session.recorder.finding(Check::Canary.error(
                "the canary has not passed, so no other Cluster was started",
                "put right what the other errors name, and run the same command again",
            ));
        }
        Ok(Some(moved?).filter(|_| !has_passed))
    }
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

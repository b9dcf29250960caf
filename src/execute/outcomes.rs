//! What has become of each Cluster in this run. The run steers by this and the exit code follows from it, so nothing
//! has to read the report back.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Mutex;

use anyhow::Result;

use crate::check::{Check, Finding};
use crate::journal::lock::Held;
use crate::model::capi::CLUSTER;
use crate::model::{Key, Object};
use crate::protocol::ending::Standing;
use crate::report::Outcome;
use crate::sync::Locked;

#[derive(Default)]
pub struct Outcomes(Mutex<Known>);

#[derive(Default)]
struct Known {
    failed_clusters: BTreeSet<Key>,
    failed_namespaces: BTreeSet<String>,
    /// The objects that have failed a check after the move.
    differing: BTreeSet<Key>,
    /// Each Cluster that is past the point of no return, with the UID of its original.
    committed: BTreeMap<Key, String>,
    /// The objects that stay on a side, and that the operator has been told of.
    named: HashSet<Key>,
    /// The Clusters whose restored Machines are not their Nodes.
    with_other_nodes: BTreeSet<Key>,
    has_two_managers: bool,
    /// By `--max-failures`, or by a canary.
    is_halted: bool,
}

impl Outcomes {
    pub fn note_failure(&self, cluster: Key) {
        self.0.locked().failed_clusters.insert(cluster);
    }

    pub fn note_failed_namespace(&self, namespace: &str) {
        self.0.locked().failed_namespaces.insert(namespace.into());
    }

    pub fn note_difference(&self, object: &Key) {
        self.0.locked().differing.insert(object.clone());
    }

    pub fn note_commit(&self, cluster: Key, uid: &str) {
        self.0.locked().committed.insert(cluster, uid.into());
    }

    pub fn note_named<'k>(&self, objects: impl IntoIterator<Item = &'k Key>) {
        self.0.locked().named.extend(objects.into_iter().cloned());
    }

    pub fn note_other_nodes(&self, cluster: &Key) {
        self.0.locked().with_other_nodes.insert(cluster.clone());
    }

    pub fn with_other_nodes(&self) -> BTreeSet<Key> {
        self.0.locked().with_other_nodes.clone()
    }

    pub fn note_two_managers(&self) {
        self.0.locked().has_two_managers = true;
    }

    pub fn note_halt(&self) {
        self.0.locked().is_halted = true;
    }

    /// For work that is tried again, and may pass.
    pub fn forget_failures(&self) {
        let mut known = self.0.locked();
        known.failed_clusters.clear();
        known.failed_namespaces.clear();
    }

    pub fn has_failed(&self, cluster: &Key) -> bool {
        self.0.locked().failed_clusters.contains(cluster)
    }

    pub fn has_named(&self, object: &Key) -> bool {
        self.0.locked().named.contains(object)
    }

    pub fn has_commits(&self) -> bool {
        !self.0.locked().committed.is_empty()
    }

    /// Whether a Cluster on the source has taken the name of one that this run has moved.
    pub fn is_newcomer(&self, cluster: &Object) -> bool {
        self.0.locked().committed.get(&cluster.key).is_some_and(|original| original != cluster.uid())
    }

    /// The Clusters with an error or a failed check. A namespace that has failed as a whole counts as one.
    pub fn failures(&self) -> usize {
        let known = self.0.locked();
        let differing = known.differing.iter().filter(|key| key.is(CLUSTER));
        let clusters: BTreeSet<_> = known.failed_clusters.iter().chain(differing).collect();
        let is_uncounted =
            |namespace: &&String| clusters.iter().all(|cluster| &&cluster.namespace != namespace);
        clusters.len() + known.failed_namespaces.iter().filter(is_uncounted).count()
    }

    /// What the run leaves in the clusters comes before whatever else went wrong. `standing` is that of its journals.
    pub fn conclude(&self, result: &Result<Outcome>, standing: Standing, only_reads: bool) -> Outcome {
        let known = self.0.locked();
        let is_locked_out = result.as_ref().is_err_and(|error| error.is::<Held>());
        let is_out_of_scope = |finding: &Finding| finding.check == Check::Scope;
        let outcome = match result {
            Ok(outcome) => *outcome,
            Err(error) if is_locked_out || error.downcast_ref().is_some_and(is_out_of_scope) => {
                Outcome::Refused
            }
            Err(_) => Outcome::Failed,
        };
        let is_unfinished = match standing {
            Standing::AtRest => known.has_two_managers,
            Standing::Held => known.has_two_managers || outcome != Outcome::Done,
            Standing::Unfinished => true,
        };
        // What another run is at work on is not this one's to finish.
        if is_unfinished && !only_reads && !is_locked_out {
            return Outcome::Stopped;
        }
        // Exit code 1 would invite a rerun, which knows nothing of the rollouts that have halted this one.
        let was_only_halted = known.is_halted && result.is_ok() && known.failed_clusters.is_empty();
        if !known.differing.is_empty() && (outcome == Outcome::Done || was_only_halted) {
            return Outcome::Differs;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::model::Side;
    use crate::model::samples::object;

    #[test]
    fn the_exit_code_follows_from_what_is_left_and_then_from_what_went_wrong() {
        let cluster = object("Cluster", "a").key.clone();
        let held = || Err(Held { holder: String::new(), side: Side::Source }.into());
        let differs = |outcomes: &Outcomes| outcomes.note_difference(&cluster);
        let halts = |outcomes: &Outcomes| {
            differs(outcomes);
            outcomes.note_halt();
        };
        let fails = |outcomes: &Outcomes| {
            halts(outcomes);
            outcomes.note_failure(cluster.clone());
        };
        type Row<'a> = (&'a dyn Fn(&Outcomes), Result<Outcome>, Standing, u8);
        let rows: [Row; 10] = [
            (&|_| {}, Ok(Outcome::Done), Standing::AtRest, 0),
            (&|_| {}, Ok(Outcome::Done), Standing::Held, 0),
            (&|_| {}, Ok(Outcome::Failed), Standing::Held, 3),
            (&|_| {}, Err(anyhow!("down")), Standing::AtRest, 1),
            (&|_| {}, held(), Standing::Unfinished, 1),
            (&Outcomes::note_two_managers, Ok(Outcome::Done), Standing::AtRest, 3),
            (&differs, Ok(Outcome::Done), Standing::AtRest, 4),
            (&differs, Ok(Outcome::Done), Standing::Unfinished, 3),
            (&halts, Ok(Outcome::Failed), Standing::AtRest, 4),
            (&fails, Ok(Outcome::Failed), Standing::AtRest, 1),
        ];
        for (row, (note, result, standing, code)) in rows.into_iter().enumerate() {
            let outcomes = Outcomes::default();
            note(&outcomes);
            assert_eq!(outcomes.conclude(&result, standing, false).exit_code(), code, "row {row}");
            assert_ne!(outcomes.conclude(&result, standing, true), Outcome::Stopped, "row {row}");
        }
    }
}

//! What namespaces that are worked on side by side must know of each other.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tokio_util::sync::{CancellationToken, DropGuard};

use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot};
use crate::plan::Plan;
use crate::sync::Locked;

#[derive(Default)]
pub struct Neighbours {
    pub count: usize,
    /// In the order of their turns.
    claims: Mutex<Vec<Arc<Claim>>>,
    /// Namespaces that were made on the target for a run that was undone. Another may still need them.
    pub unneeded_namespaces: Mutex<BTreeSet<String>>,
}

/// What one namespace's move does to the source.
pub struct Claim {
    pub namespace: String,
    /// What it copies from outside its namespace.
    borrows: Vec<Key>,
    /// What it deletes, or pauses by itself.
    changes: Snapshot,
    pub ended: CancellationToken,
}

impl Neighbours {
    pub fn new(count: usize) -> Self {
        Self { count, ..Self::default() }
    }

    /// Returns the earlier claims that this one must wait for, and what ends it.
    pub fn claim(&self, namespace: &str, plan: &Plan) -> (Vec<Arc<Claim>>, DropGuard) {
        let is_stilled =
            |object: &&Object| object.has(Trait::PausedByAnnotation) && object.has(Trait::AlwaysShared);
        let claim = Arc::new(Claim {
            namespace: namespace.into(),
            borrows: plan.shared_outside(namespace).cloned().collect(),
            changes: plan.leaving().chain(plan.shared_objects().filter(is_stilled)).cloned().collect(),
            ended: CancellationToken::new(),
        });
        let mut claims = self.claims.locked();
        let earlier = claims.iter().filter(|other| claim.disturbs(other) || other.disturbs(&claim));
        let earlier = earlier.cloned().collect();
        claims.push(claim.clone());
        (earlier, claim.ended.clone().drop_guard())
    }
}

impl Claim {
    fn disturbs(&self, other: &Self) -> bool {
        other.borrows.iter().any(|key| self.changes.get(key).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::samples::borrowing;

    #[test]
    fn a_namespace_waits_only_for_one_that_deletes_what_it_borrows_or_borrows_what_it_deletes() {
        let neighbours = Neighbours::new(4);
        let waits_for = |own: &str, borrowed: &str| {
            Vec::from_iter(
                neighbours
                    .claim(own, &borrowing(own, borrowed))
                    .0
                    .iter()
                    .map(|claim| claim.namespace.clone()),
            )
        };
        assert_eq!(waits_for("a", "common"), [""; 0]);
        assert_eq!(waits_for("b", "common"), [""; 0]);
        assert_eq!(waits_for("c", "a"), ["a"]);
        assert_eq!(waits_for("common", "none"), ["a", "b"]);
    }
}

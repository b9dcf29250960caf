//! How two backups differ.
//!
//! It names fields and never their values, since the object may be a Secret.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use crate::model::content::{Difference, essential_difference};
use crate::model::{Key, Object, Snapshot, marks};

/// An object in which two backups differ. `-o json` prints this.
#[derive(Clone, JsonSchema, Serialize)]
pub struct Changed {
    #[serde(flatten)]
    pub key: Key,
    pub change: Change,
    /// Never their values.
    pub fields: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Added,
    Removed,
    Changed,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Status and UIDs do not count, so a restored cluster is like its backup.
pub fn changes(old: &Snapshot, new: &Snapshot) -> Vec<Changed> {
    let keys: BTreeSet<_> = old.iter().chain(new.iter()).map(|object| &object.key).collect();
    let owners = |object: &Object| BTreeSet::from_iter(object.owners().map(|owner| owner.key("")));
    let change = |key: &Key| {
        let (change, fields) = match (old.get(key), new.get(key)) {
            (Some(old), Some(new)) => {
                let Difference { lost, added, .. } = essential_difference(old, new);
                let others = [
                    ("metadata.ownerReferences", owners(old) != owners(new)),
                    (
                        "metadata.finalizers",
                        BTreeSet::from_iter(old.finalizers()) != new.finalizers().collect(),
                    ),
                    ("metadata.deletionTimestamp", old.is_terminating() != new.is_terminating()),
                    ("spec.paused", marks::paused_by_user(old) != marks::paused_by_user(new)),
                ];
                let others =
                    others.into_iter().filter(|(_, differs)| *differs).map(|(field, _)| field.into());
                let fields = Vec::from_iter(lost.into_iter().chain(added).chain(others));
                (Change::Changed, Some(fields).filter(|fields| !fields.is_empty())?)
            }
            (Some(_), None) => (Change::Removed, Vec::new()),
            (None, _) => (Change::Added, Vec::new()),
        };
        Some(Changed { key: key.clone(), change, fields })
    };
    keys.into_iter().filter_map(change).collect()
}

//! One pass over a batch of objects, and what it has done so far.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use tokio::time::Instant;

use crate::model::{Key, Object, Snapshot, marks};
use crate::sync::Locked;

#[derive(Default)]
pub struct Batch<'b> {
    /// The unit of the members, if there are any.
    pub unit: Option<&'b str>,
    pub members: &'b [Object],
    pub shared: &'b [Object],
    /// Objects whose copies serve as owners, and are left as they are.
    pub bystanders: &'b [Object],
    /// Copies that are known to be the unit's, though their originals may have lost the owners that show it.
    pub copies: &'b [Object],
    pub committed: bool,
}

pub struct Copied {
    /// The objects that had to be written.
    pub written: Vec<Key>,
    /// The batch on the target, as the pass has left it.
    pub copies: Snapshot,
    /// When the last of them was there, with only owners and field managers still to come.
    pub existing_since: Instant,
}

/// An object on the target after its turn.
pub struct Synced {
    pub copy: Object,
    /// Its field managers may not be right yet.
    pub needs_managers: bool,
}

/// Objects go by their UID on the source.
pub struct Pass<'b> {
    pub batch: &'b Batch<'b>,
    members: HashSet<&'b str>,
    known: HashSet<&'b str>,
    copies: Mutex<HashMap<String, Object>>,
    /// The batch's `copies`, by their UID on the target.
    pub known_copies: HashSet<&'b str>,
    /// By their UID on the target.
    members_copies: Mutex<HashSet<String>>,
    written: Mutex<BTreeSet<Key>>,
}

impl<'b> Pass<'b> {
    pub fn new(batch: &'b Batch<'b>, target: &Snapshot) -> Self {
        let known = || batch.shared.iter().chain(batch.members).chain(batch.bystanders);
        let copy_of = |source: &Object| Some((source.uid().to_owned(), target.get(&source.key)?.clone()));
        Self {
            batch,
            members: batch.members.iter().map(Object::uid).collect(),
            known: known().map(Object::uid).collect(),
            copies: Mutex::new(known().filter_map(copy_of).collect()),
            known_copies: batch.copies.iter().map(Object::uid).collect(),
            members_copies: Mutex::new(
                batch
                    .members
                    .iter()
                    .filter_map(|member| Some(target.get(&member.key)?.uid().into()))
                    .collect(),
            ),
            written: Mutex::default(),
        }
    }

    pub fn knows(&self, uid: &str) -> bool {
        self.known.contains(uid)
    }

    pub fn is_member(&self, uid: &str) -> bool {
        self.members.contains(uid)
    }

    pub fn is_shared(&self, source: &Object) -> bool {
        !self.is_member(source.uid())
    }

    /// `None` for a shared object.
    pub fn unit_of(&self, source: &Object) -> Option<&'b str> {
        if self.is_shared(source) { None } else { self.batch.unit }
    }

    /// Whether the original may have lost finalizers and owners on its way out, which its copy keeps.
    pub fn is_leaving(&self, source: &Object) -> bool {
        marks::deleted_with(source).is_some() || source.is_terminating()
    }

    pub fn copy_of(&self, uid: &str) -> Option<Object> {
        self.copies.locked().get(uid).cloned()
    }

    /// `uid` is one of the target's.
    pub fn is_members_copy(&self, uid: &str) -> bool {
        self.members_copies.locked().contains(uid)
    }

    pub fn note_copy(&self, source: &Object, copy: Object) {
        self.members_copies.locked().extend((!self.is_shared(source)).then(|| copy.uid().into()));
        self.copies.locked().insert(source.uid().into(), copy);
    }

    pub fn note_written(&self, key: &Key) {
        self.written.locked().insert(key.clone());
    }

    pub fn result(&self, existing_since: Instant) -> Copied {
        Copied {
            existing_since,
            written: self.written.locked().iter().cloned().collect(),
            copies: self.copies.locked().values().cloned().collect(),
        }
    }
}

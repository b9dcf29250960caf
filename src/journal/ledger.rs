//! What this run knows to be unfinished. The exit code is derived from it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use crate::model::Side;
use crate::protocol::ending::Standing;
use crate::sync::Locked;

#[derive(Default)]
pub struct Ledger(Mutex<BTreeMap<String, Namespace>>);

#[derive(Default)]
struct Namespace {
    /// The sides that have a journal. A write whose outcome is unknown counts.
    journals: BTreeSet<Side>,
    /// What the driver made of the Clusters. They can be unfinished with no journal left.
    concluded: Standing,
}

impl Ledger {
    fn edit(&self, namespace: &str, change: impl FnOnce(&mut Namespace)) {
        change(self.0.locked().entry(namespace.into()).or_default());
    }

    pub fn note_journal(&self, namespace: &str, side: Side) {
        self.edit(namespace, |entry| entry.journals.extend([side]));
    }

    /// The journal is gone, or is not this run's to finish.
    pub fn drop_journal(&self, namespace: &str, side: Side) {
        self.edit(namespace, |entry| entry.journals.retain(|&other| other != side));
    }

    /// This run leaves the namespace alone, whatever it holds.
    pub fn disown(&self, namespace: &str) {
        self.0.locked().remove(namespace);
    }

    pub fn disown_all(&self) {
        self.0.locked().clear();
    }

    pub fn conclude(&self, namespace: &str, standing: Standing) {
        self.edit(namespace, |entry| entry.concluded = standing);
    }

    /// That of the worst namespace.
    pub fn standing(&self) -> Standing {
        self.0.locked().values().map(Namespace::standing).max().unwrap_or_default()
    }

    /// The namespaces that are not at rest.
    pub fn unfinished(&self) -> Vec<String> {
        let namespaces = self.0.locked();
        let unfinished = namespaces.iter().filter(|(_, entry)| entry.standing() != Standing::AtRest);
        unfinished.map(|(name, _)| name.clone()).collect()
    }

    pub fn standing_of(&self, namespace: &str) -> Standing {
        self.0.locked().get(namespace).map(Namespace::standing).unwrap_or_default()
    }
}

impl Namespace {
    fn standing(&self) -> Standing {
        match self.concluded {
            Standing::AtRest if !self.journals.is_empty() => Standing::Unfinished,
            concluded => concluded,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_on_either_side_is_unfinished_unless_it_is_held() {
        let ledger = Ledger::default();
        ledger.note_journal("a", Side::Source);
        ledger.note_journal("a", Side::Target);
        ledger.drop_journal("a", Side::Source);
        ledger.conclude("b", Standing::AtRest);
        assert_eq!(ledger.standing(), Standing::Unfinished);
        ledger.conclude("a", Standing::Held);
        assert_eq!((ledger.standing(), ledger.unfinished()), (Standing::Held, vec!["a".to_owned()]));
        ledger.disown("a");
        assert_eq!(ledger.standing(), Standing::AtRest);
        ledger.conclude("b", Standing::Unfinished);
        assert_eq!(ledger.standing(), Standing::Unfinished);
    }
}

//! Which namespaces of a move need an object that another's move deletes from the source. The borrower
//! goes first: its Clusters would otherwise run on the source without that object.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

use crate::model::{Key, Snapshot};
use crate::plan::Plan;
use crate::sync::Locked;

/// By namespace, for those that have been planned.
#[derive(Default)]
pub struct Loans(Mutex<BTreeMap<String, Entry>>);

#[derive(Default)]
struct Entry {
    borrows: Vec<Key>,
    deletes: Snapshot,
    ended: CancellationToken,
}

pub struct Loan {
    pub borrower: String,
    pub object: Key,
    /// Cancelled once the borrower's move has ended, in whatever way.
    pub ended: CancellationToken,
}

impl Loans {
    pub fn declare(&self, namespace: &str, plan: &Plan, ended: &CancellationToken) {
        let entry = Entry {
            borrows: plan.shared_outside(namespace).filter(|_| !plan.units.is_empty()).cloned().collect(),
            deletes: plan.leaving().cloned().collect(),
            ended: ended.clone(),
        };
        self.0.locked().insert(namespace.into(), entry);
    }

    pub fn note_moved(&self, namespace: &str) {
        self.0.locked().insert(namespace.into(), Entry::default());
    }

    pub fn knows(&self, namespace: &str) -> bool {
        self.0.locked().contains_key(namespace)
    }

    /// Those that must end before `lender` starts. In a circle no order is right, and none waits.
    pub fn of(&self, lender: &str) -> Vec<Loan> {
        let entries = self.0.locked();
        let leads_back = |loan: &Loan| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![loan.borrower.clone()]);
            while let Some(namespace) = next.pop() {
                let further = direct(&entries, &namespace).into_iter().map(|loan| loan.borrower);
                next.extend(further.filter(|borrower| seen.insert(borrower.clone())));
            }
            seen.contains(lender)
        };
        direct(&entries, lender).into_iter().filter(|loan| !leads_back(loan)).collect()
    }
}

fn direct(entries: &BTreeMap<String, Entry>, lender: &str) -> Vec<Loan> {
    let Some(own) = entries.get(lender) else { return Vec::new() };
    let is_lent = |key: &&Key| key.namespace == lender && own.deletes.get(key).is_some();
    let loan = |(name, other): (&String, &Entry)| {
        let object = other.borrows.iter().find(is_lent)?.clone();
        Some(Loan { borrower: name.clone(), object, ended: other.ended.clone() })
    };
    entries.iter().filter_map(loan).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::samples::borrowing;

    #[test]
    fn a_lender_waits_for_its_borrowers_until_they_have_moved_unless_they_wait_for_it() {
        let loans = Loans::default();
        for (own, lender) in [("a", "b"), ("b", "c"), ("c", "a"), ("d", "a"), ("e", "d")] {
            loans.declare(own, &borrowing(own, lender), &CancellationToken::new());
        }
        let waits = || {
            ["a", "b", "c", "d", "e"]
                .map(|lender| String::from_iter(loans.of(lender).into_iter().map(|loan| loan.borrower)))
        };
        assert_eq!(waits(), ["d", "", "", "e", ""]);
        ["b", "e"].into_iter().for_each(|moved| loans.note_moved(moved));
        assert_eq!(waits(), ["cd", "", "", "", ""]);
    }
}

//! The decision table for the end of a run: where the shared objects go, and whether the journal stays.

#![deny(clippy::wildcard_enum_match_arm)]

use super::facts::{Goal, Phase, Reach};

/// How the units came out. The worst one counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Units {
    /// Each has moved, or was never asked to.
    AtRest,
    /// One that was to move is whole and running on the source, or is not restored.
    SomeFailed,
    StuckBeforeCommit,
    StuckAfterCommit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoveFacts {
    pub source: Reach<()>,
    pub target: Reach<()>,
    pub phase: Phase,
    pub units: Units,
    /// A journal that is seen has a committed unit.
    pub has_commit: bool,
    /// A restore's journal has a unit that is not committed.
    pub has_held: bool,
    /// The scope has shared objects and no Cluster.
    pub is_only_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// The shared objects go to the target, and the journal is erased.
    Forward,
    /// The shared objects stay on the source, and the journal is erased.
    Back,
    /// Clusters run on the target and need the shared objects. The journal stays.
    ForwardSoFar,
    /// Clusters run on the source and need the shared objects. The target and the journal stay as they are.
    BackSoFar,
    /// Everything stays as it is.
    Wait,
}

impl Ending {
    pub fn erases_journal(self) -> bool {
        matches!(self, Self::Forward | Self::Back)
    }
}

/// What a run leaves in a namespace. The exit code follows from the worst one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Standing {
    #[default]
    AtRest,
    /// A restore has left Clusters paused, as it was asked to.
    Held,
    Unfinished,
}

pub fn close(facts: &MoveFacts, goal: Goal) -> Ending {
    let has_moved = facts.phase.has_moved() || facts.has_commit || facts.is_only_shared;
    let settled = if has_moved { Ending::Forward } else { Ending::Back };
    match (facts.source, facts.units) {
        (Reach::Seen(()), Units::AtRest | Units::SomeFailed) => settled,
        (Reach::Seen(()), Units::StuckBeforeCommit) => Ending::BackSoFar,
        // With a Cluster's binding deleted, a resource set that ran would apply its resources again.
        (Reach::Seen(()), Units::StuckAfterCommit) => Ending::Wait,

        (Reach::Unreachable | Reach::WrittenOff, Units::AtRest | Units::SomeFailed) => settled,
        (Reach::Unreachable | Reach::WrittenOff, Units::StuckBeforeCommit | Units::StuckAfterCommit) => {
            if has_moved {
                Ending::ForwardSoFar
            } else {
                Ending::Wait
            }
        }

        (Reach::NoSuchSide, Units::StuckBeforeCommit | Units::StuckAfterCommit) => Ending::Wait,
        (Reach::NoSuchSide, Units::AtRest | Units::SomeFailed) => {
            let is_complete = facts.units == Units::AtRest;
            match (goal == Goal::Hold, has_moved) {
                (true, true | false) if is_complete || facts.has_held || facts.has_commit => Ending::Wait,
                (true, true | false) => Ending::Back,
                // The journal is how the next run knows which Clusters are restored.
                (false, true) if facts.has_held || !is_complete => Ending::ForwardSoFar,
                (false, false) if facts.has_held => Ending::Wait,
                (false, true | false) => settled,
            }
        }
    }
}

pub fn standing(ending: Ending, units: Units) -> Standing {
    match (ending.erases_journal(), units) {
        (true, Units::AtRest | Units::SomeFailed) => Standing::AtRest,
        (false, Units::AtRest) => Standing::Held,
        (false, Units::SomeFailed) | (true | false, Units::StuckBeforeCommit | Units::StuckAfterCommit) => {
            Standing::Unfinished
        }
    }
}

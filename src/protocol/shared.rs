//! The decision table for one shared object, once the units are at rest.

#![deny(clippy::wildcard_enum_match_arm)]

use super::ending::Ending;
use super::facts::Reach::{NoSuchSide, Seen, Unreachable, WrittenOff};
use super::facts::{Reach, Waivers};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Original {
    /// Not there, or being deleted with its namespace.
    Absent,
    /// It has marks of ours, which keep its controller still.
    Marked,
    Running,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counterpart {
    Absent,
    /// This move's copy, as still as we can keep it.
    Copy,
    /// This move's copy, which someone else has let run.
    RunningCopy,
    /// The target's own, which we have paused for the move.
    Paused,
    /// The target's own, from before the move.
    Found,
    /// Our copy after its hand-over, or else of unknown origin.
    Running,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedFacts {
    pub source: Reach<Original>,
    pub target: Reach<Counterpart>,
    pub is_exclusive: bool,
    /// An exclusive object that is a server, and that any Cluster may claim once it runs.
    pub is_host: bool,
    pub is_needed_on_source: bool,
    pub is_needed_on_target: bool,
    /// The source's journal is there, and says that no unit was ever committed.
    pub is_known_uncommitted: bool,
    /// A copy pass over this reading had nothing to write.
    pub is_confirmed: bool,
    pub waivers: Waivers,
}

/// Of the actions that the shared objects need, the first in this order is taken first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    /// Pause an exclusive original that runs, and only then copy: a target that finished alone
    /// would let the copy run.
    Copy,
    /// Take our marks off the original.
    Unpause,
    DeleteCopy,
    DeleteOriginal,
    /// It is exclusive, and may run on the other side.
    Stop,
    /// Take our marks off the target's object.
    HandOver,
    Rest,
}

pub fn next(facts: &SharedFacts, ending: Ending) -> Action {
    match ending {
        Ending::Wait => Action::Rest,
        // A restored Cluster that is still paused may have a Node on it which the backup does not know.
        Ending::ForwardSoFar if facts.is_host && facts.source == NoSuchSide => Action::Rest,
        Ending::Forward | Ending::ForwardSoFar => match (facts.source, facts.target) {
            (Seen(original), Seen(counterpart)) => forward(facts, original, counterpart),
            (Seen(original), Unreachable | WrittenOff | NoSuchSide) => unpause_alone(facts, original),
            (Unreachable | WrittenOff | NoSuchSide, Seen(counterpart)) => hand_over(counterpart),
            (Unreachable | WrittenOff | NoSuchSide, Unreachable | WrittenOff | NoSuchSide) => Action::Rest,
        },
        // The stuck Cluster may be running on the target, so nothing changes there.
        Ending::BackSoFar => match facts.source {
            Seen(Original::Marked) if !facts.is_exclusive => Action::Unpause,
            Seen(Original::Marked) if facts.is_known_uncommitted && !is_contested(facts) => Action::Unpause,
            Seen(Original::Marked | Original::Running | Original::Absent)
            | Unreachable
            | WrittenOff
            | NoSuchSide => Action::Rest,
        },
        Ending::Back => match (facts.source, facts.target) {
            (Seen(original), Seen(counterpart)) => back(facts, original, counterpart),
            (Seen(original), Unreachable | WrittenOff | NoSuchSide) => unpause_alone(facts, original),
            (NoSuchSide, Seen(counterpart)) => withdraw(facts, counterpart),
            // With the source gone it may be the only copy, so it stays in any case.
            (Unreachable, Seen(Counterpart::Copy)) if facts.is_exclusive => Action::Stop,
            (Unreachable | WrittenOff, Seen(counterpart)) => hand_over(counterpart),
            (Unreachable | WrittenOff | NoSuchSide, Unreachable | WrittenOff | NoSuchSide) => Action::Rest,
        },
    }
}

fn forward(facts: &SharedFacts, original: Original, counterpart: Counterpart) -> Action {
    let is_spare = facts.is_needed_on_source && !facts.is_needed_on_target;
    match original {
        Original::Absent => hand_over(counterpart),
        // The copy goes first: a target that finished alone would let it run.
        Original::Marked | Original::Running if is_spare && counterpart == Counterpart::Copy => {
            Action::DeleteCopy
        }
        Original::Marked | Original::Running if is_spare => back(facts, original, counterpart),
        // Clusters on both sides need it, and only one side may run it.
        Original::Marked | Original::Running if facts.is_needed_on_source && is_contested(facts) => {
            Action::Stop
        }
        Original::Marked | Original::Running if !facts.is_confirmed => Action::Copy,
        Original::Marked | Original::Running if !facts.is_needed_on_source => Action::DeleteOriginal,
        Original::Marked => Action::Unpause,
        Original::Running => hand_over(counterpart),
    }
}

/// Whether it is exclusive, and the target is seen to run it or to need it.
fn is_contested(facts: &SharedFacts) -> bool {
    let may_run_there = |counterpart| match counterpart {
        Counterpart::RunningCopy | Counterpart::Running => true,
        Counterpart::Copy => facts.is_needed_on_target,
        Counterpart::Absent | Counterpart::Paused | Counterpart::Found => false,
    };
    facts.is_exclusive && facts.target.seen().is_some_and(may_run_there) && !facts.waivers.two_managers
}

fn back(facts: &SharedFacts, original: Original, counterpart: Counterpart) -> Action {
    let is_unused_copy = counterpart == Counterpart::Copy && !facts.is_needed_on_target;
    let is_contested = is_contested(facts);
    match original {
        Original::Absent => hand_over(counterpart),
        // The journals that told of a commit are gone, and the target has it in use.
        Original::Marked if is_contested && !facts.is_needed_on_source => {
            if facts.is_confirmed {
                Action::DeleteOriginal
            } else {
                Action::Copy
            }
        }
        Original::Marked if is_contested => Action::Stop,
        // Another unit may be committed, and then a target that finished alone would let the copy run.
        Original::Marked if facts.is_exclusive && is_unused_copy => Action::DeleteCopy,
        Original::Marked => Action::Unpause,
        Original::Running if is_contested && counterpart != Counterpart::Running => Action::Stop,
        Original::Running => withdraw(facts, counterpart),
    }
}

/// The object is safe on the source, or in the backup.
fn withdraw(facts: &SharedFacts, counterpart: Counterpart) -> Action {
    match counterpart {
        Counterpart::Copy if !facts.is_needed_on_target => Action::DeleteCopy,
        Counterpart::Copy
        | Counterpart::RunningCopy
        | Counterpart::Paused
        | Counterpart::Absent
        | Counterpart::Found
        | Counterpart::Running => hand_over(counterpart),
    }
}

fn hand_over(counterpart: Counterpart) -> Action {
    match counterpart {
        Counterpart::Copy | Counterpart::RunningCopy | Counterpart::Paused => Action::HandOver,
        Counterpart::Absent | Counterpart::Found | Counterpart::Running => Action::Rest,
    }
}

fn unpause_alone(facts: &SharedFacts, original: Original) -> Action {
    let may_run_there = facts.target == Unreachable && !facts.is_known_uncommitted;
    match original {
        Original::Marked if facts.is_exclusive && may_run_there => Action::Stop,
        Original::Marked => Action::Unpause,
        Original::Absent | Original::Running => Action::Rest,
    }
}

//! The writes that carry out each action of a unit, in their order. `execute::Turn` sends exactly these, and the
//! model explores exactly these, so a change of order here is a change to both.
//!
//! The header of `protocol` gives the reason for each order.

#![deny(clippy::wildcard_enum_match_arm)]

use super::facts::{Stage, UnitFacts};
use super::unit::{Action, Rest, Stop};
use crate::model::Side::{self, Source, Target};

pub struct Step {
    /// Each is sent once the one before it has landed.
    pub writes: Vec<Write>,
    pub then: Then,
    /// What to read if a write finds that the unit is no longer as it was read. The rest of the step is dropped.
    pub if_overtaken: Need,
}

/// One request, or the same request for each of some objects. Each is safe to repeat, and to cut short.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Record(Side, Stage),
    /// On both sides at once, so either may land without the other.
    RecordOnBoth(Stage),
    EraseRecord(Side),
    /// Says in the source's header that a unit was committed, before its record stops saying so.
    NoteCommit,
    /// Gives a side that has lost its header a new one, which says that a unit was committed.
    ReplaceLostHeaders,
    /// For `--backup-to`.
    Save,
    /// Pauses the source's Clusters, and the members that their pause does not reach.
    Pause,
    /// The same for Clusters whose pause someone has lifted after the commit.
    PauseAgain,
    /// Pauses the shared originals that must not run on both sides.
    PauseExclusive,
    /// One pass, which puts the inventory in the records. It is no list of writes, since a webhook's answer to one
    /// changes the next.
    Copy,
    /// Marks for deletion: on the source every original, and on the target the Clusters' copies.
    Mark(Side),
    /// Puts the finalizers back on the originals.
    CancelDeletion,
    DeleteMembers(Side),
    DeleteClusters(Side),
    /// Takes our marks off all but the Clusters.
    UnmarkMembers(Side),
    HoldHealthChecks,
    /// Takes our marks off the Clusters, and our pause with them.
    Unpause(Side),
}

/// What follows once every write has landed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Then {
    /// The replies have told all that the next decision needs.
    Decide,
    Read(Need),
    /// Wait until the controllers have had the pause, and read.
    AwaitControllers,
    /// The same for a unit that runs on the target, which it confirms if they have.
    Confirm,
    CheckFitness,
    /// The unit runs on the source again.
    Unpaused,
    Moved,
    Undone,
    Rest(Rest),
    Stop(Stop),
}

/// What has to be read, and how fresh it has to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// Both sides, from etcd.
    Now,
    /// Both sides, and a cache will do that shows the writes which this turn has just made.
    AfterWrites,
    /// The source, and any cache will do.
    AnySource,
    WholeSource,
    WholeTarget,
}

impl Step {
    fn new(writes: impl Into<Vec<Write>>, then: Then) -> Self {
        Self { writes: writes.into(), then, if_overtaken: Need::Now }
    }

    fn if_overtaken(self, need: Need) -> Self {
        Self { if_overtaken: need, ..self }
    }
}

pub fn of(action: Action, facts: &UnitFacts) -> Step {
    let (source, target) = (facts.source.seen(), facts.target.seen());
    let on_source = source.map_or(Stage::Unrecorded, |source| source.record);
    let on_target = target.map_or(Stage::Unrecorded, |target| target.record);
    // The side whose record decides.
    let home = if source.is_some() { Source } else { Target };
    let mut writes = Vec::new();
    match action {
        Action::Pause if source.is_none() => Step::new([Write::Record(Target, Stage::Started)], Then::Decide),
        Action::Pause => {
            let writes = [Write::Record(Source, Stage::Started), Write::Pause];
            // A backup's copy step waits for the controllers itself, since their silence only warns.
            let then = if target.is_some() { Then::AwaitControllers } else { Then::Decide };
            Step::new(writes, then).if_overtaken(Need::AnySource)
        }
        Action::PauseAgain => Step::new([Write::PauseAgain], Then::Read(Need::Now)),
        Action::Copy => Step::new([Write::Copy], Then::Decide),
        Action::AwaitPause => Step::new([], Then::Confirm),
        Action::CheckFitness => Step::new([], Then::CheckFitness),
        Action::Commit => Step::new([Write::Save, Write::Record(home, Stage::Committed)], Then::Decide),
        Action::Mark if on_source == Stage::Deleting && on_target.is_committed() => {
            Step::new([Write::Mark(Source)], Then::Read(Need::Now))
        }
        // The next step can only be the mirror, which ends with a reading.
        Action::Mark => Step::new([Write::Mark(Source)], Then::Decide),
        Action::Mirror => {
            // A commit that only the objects tell of may come after an undo has let an exclusive object run.
            if on_source == Stage::Unrecorded {
                writes.push(Write::PauseExclusive);
            }
            writes.push(Write::ReplaceLostHeaders);
            if !on_source.is_committed() {
                writes.push(Write::Record(Target, Stage::Deleting));
            }
            writes.push(Write::RecordOnBoth(Stage::Deleting));
            // Not beside the writes: they can take as long as an outage, and the first delete goes by this reading.
            Step::new(writes, Then::Read(Need::AfterWrites))
        }
        Action::DeleteMembers => Step::new([Write::DeleteMembers(Source)], Then::Read(Need::AfterWrites)),
        Action::DeleteClusters => Step::new([Write::DeleteClusters(Source)], Then::Decide),
        Action::Resume => Step::new(
            [Write::UnmarkMembers(Target), Write::HoldHealthChecks, Write::Unpause(Target)],
            Then::Moved,
        ),
        Action::BeginUndo => {
            if on_source.is_committed() {
                writes.push(Write::NoteCommit);
            }
            // It would let the target resume the unit alone.
            if home == Source && on_target.is_committed() {
                writes.push(Write::EraseRecord(Target));
            }
            writes.push(Write::Record(home, Stage::Undoing));
            Step::new(writes, Then::Decide)
        }
        // A controller that runs must find its finalizers on. The other marks go last, which wakes the Machines that
        // would sleep through the unpause.
        Action::Unpause => {
            let writes = [Write::CancelDeletion, Write::Unpause(Source), Write::UnmarkMembers(Source)];
            Step::new(writes, Then::Unpaused).if_overtaken(Need::WholeSource)
        }
        Action::RemoveCopies => {
            // The Clusters are marked first and deleted last, so that no copy is ever without its pause.
            if target.is_some_and(|target| target.has_members) {
                writes.extend([Write::Mark(Target), Write::DeleteMembers(Target)]);
            } else {
                writes.push(Write::DeleteClusters(Target));
            }
            Step::new(writes, Then::Read(Need::WholeTarget)).if_overtaken(Need::WholeTarget)
        }
        Action::Erase => {
            if on_source.is_committed() {
                writes.push(Write::NoteCommit);
            }
            writes.extend([Write::EraseRecord(Target), Write::EraseRecord(Source)]);
            Step::new(writes, Then::Undone)
        }
        Action::Rest(rest) => Step::new([], Then::Rest(rest)),
        Action::Stop(stop) => Step::new([], Then::Stop(stop)),
    }
}

//! What the decisions go by. The journal stores [`Purpose`] and [`Phase`], so their spelling is released.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A move has a journal on both sides, a backup on the source, and the others on the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    #[default]
    Move,
    Backup,
    Restore,
    Drill,
}

impl Purpose {
    /// Whether a backup stands in for the source.
    pub fn restores(self) -> bool {
        matches!(self, Self::Restore | Self::Drill)
    }
}

impl std::fmt::Display for Purpose {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// How far the move as a whole has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    #[default]
    Open,
    /// No unit is under way, and the shared objects are leaving the source.
    Finishing,
    /// The objects are where they stay, and the target has yet to show that it runs them.
    TakingOver,
    /// No unit has moved, and the shared objects are leaving the target.
    Undoing,
}

impl Phase {
    /// Whether every unit is at rest, and the shared objects go to the target.
    pub fn has_moved(self) -> bool {
        matches!(self, Self::Finishing | Self::TakingOver)
    }
}

/// What the operator has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Goal {
    /// Take each unit to the target, or into the backup.
    Finish,
    /// Restore each unit, and leave it paused.
    Hold,
    /// Settle what an earlier run has decided, and leave the rest to [`Goal::Finish`].
    Recover,
    /// Undo what is not committed, and finish the rest.
    Abort,
}

/// What a run knows of one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach<T> {
    Seen(T),
    /// It was not named, or does not answer. It may come back.
    Unreachable,
    /// The operator says that it is gone for good.
    WrittenOff,
    /// The source of a restore, and the target of a backup.
    NoSuchSide,
}

impl<T> Reach<T> {
    pub fn map<U>(self, read: impl FnOnce(T) -> U) -> Reach<U> {
        match self {
            Self::Seen(found) => Reach::Seen(read(found)),
            Self::Unreachable => Reach::Unreachable,
            Self::WrittenOff => Reach::WrittenOff,
            Self::NoSuchSide => Reach::NoSuchSide,
        }
    }

    pub fn as_ref(&self) -> Reach<&T> {
        match self {
            Self::Seen(found) => Reach::Seen(found),
            Self::Unreachable => Reach::Unreachable,
            Self::WrittenOff => Reach::WrittenOff,
            Self::NoSuchSide => Reach::NoSuchSide,
        }
    }

    pub fn seen(self) -> Option<T> {
        match self {
            Self::Seen(found) => Some(found),
            Self::Unreachable | Self::WrittenOff | Self::NoSuchSide => None,
        }
    }
}

/// What one side's journal says of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Unrecorded,
    Started,
    /// The target has had all of it, and the record has the inventory.
    Confirmed,
    Committed,
    /// Committed, and originals may have been deleted.
    Deleting,
    Undoing,
}

impl Stage {
    pub fn is_committed(self) -> bool {
        matches!(self, Self::Committed | Self::Deleting)
    }
}

/// What this run has done with a unit. A kill takes it back to `Nothing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Progress {
    Nothing,
    /// It may have recorded and paused the unit.
    Begun,
    /// The controllers have acknowledged the pause, and the last reading left nothing to copy.
    Confirmed,
    /// It has let the unit run on the source again.
    Unpaused,
}

/// Whether a side has every object of the inventory, by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Completeness {
    Whole,
    Lacking,
    /// No journal has an inventory.
    Unknown,
}

/// A unit's Cluster on the source. Of several, the first that holds counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SourceCluster {
    /// Another object has its name.
    Namesake,
    Running,
    Absent,
    /// Paused, and being deleted by itself or with its namespace.
    Terminating,
    Paused,
}

/// A unit's Cluster on the target. Of several, the first that holds counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TargetCluster {
    /// Still marked as our copy, and unpaused by someone else.
    Running,
    /// Our copy, with its marks off. The target's controllers may have changed it since.
    HandedOver,
    /// Another object has its name.
    Namesake,
    /// Not there, or being deleted by itself or with its namespace.
    Absent,
    Paused,
}

/// Our marks on a unit's originals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Marks {
    None,
    /// Those of the pause.
    Pause,
    /// Only a committed unit is ever marked for deletion.
    SomeForDeletion,
    AllForDeletion,
}

/// What is left of a unit on the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Left {
    Nothing,
    OnlyClusters,
    Members,
}

/// Whether a restored unit may run: its Machines are its Nodes, and no other manager is feared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fitness {
    /// Not by this turn. An earlier run's word is no evidence.
    Unchecked,
    Fit,
    Unfit,
}

/// A unit on the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Originals {
    pub record: Stage,
    pub cluster: SourceCluster,
    pub marks: Marks,
    pub left: Left,
    pub completeness: Completeness,
    /// It has a member that the target lacks, and that is not in the inventory.
    pub has_more: bool,
}

/// A unit on the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Copies {
    /// The mirror, or for a restore the record itself.
    pub record: Stage,
    pub cluster: TargetCluster,
    /// Some copy has not been handed over, or is under one that has not.
    pub exist: bool,
    /// One of them has to be deleted before the Clusters.
    pub has_members: bool,
    /// What the source is seen to have counts as here, since it can be copied again.
    pub completeness: Completeness,
    /// One of them has no original; for a restore, it is not in the inventory.
    pub has_more: bool,
    /// The Cluster may have been unpaused and paused again while no run was watching.
    pub may_have_run: bool,
}

/// The evidence that the operator has told us to do without, with `--skip-check`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Waivers {
    pub whole_copy: bool,
    pub last_copy: bool,
    pub being_deleted: bool,
    pub namesake: bool,
    pub two_managers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnitFacts {
    pub purpose: Purpose,
    pub source: Reach<Originals>,
    pub target: Reach<Copies>,
    pub progress: Progress,
    pub fitness: Fitness,
    pub waivers: Waivers,
}

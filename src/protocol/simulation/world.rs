//! The two management clusters, reduced to what a decision or a promise can depend on.

use std::ops::{Index, IndexMut};

use super::names::{CLUSTER, MADE_ON_TARGET, NONE, Names};
use crate::protocol::{Phase, Stage};

/// Cluster `a` has a member, and takes the hand edits.
pub const A: usize = 0;
/// Cluster `b` is there to be at another stage than `a`.
pub const B: usize = 1;

pub fn letter(unit: usize) -> char {
    ['a', 'b'][unit]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Source,
    Target,
}

pub const SIDES: [Side; 2] = [Side::Source, Side::Target];

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Source => Self::Target,
            Self::Target => Self::Source,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Both<T> {
    pub source: T,
    pub target: T,
}

impl<T> Index<Side> for Both<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Source => &self.source,
            Side::Target => &self.target,
        }
    }
}

impl<T> IndexMut<Side> for Both<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Source => &mut self.source,
            Side::Target => &mut self.target,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Cluster {
    #[default]
    Absent,
    Running,
    Paused,
    /// Deleted while paused, so its finalizer holds it. An unpause would destroy its servers.
    Terminating,
    /// Somebody else's, under the same name.
    Namesake,
}

/// A unit's objects on one side.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Objects {
    pub cluster: Cluster,
    pub members: Names,
    /// On the source, marked for deletion. On the target, marked as our copy.
    pub marked: Names,
    pub has_pause_mark: bool,
    /// Someone has unpaused our copy, which its generation shows.
    pub has_run: bool,
}

impl Objects {
    pub fn present(&self) -> Names {
        self.intact() | CLUSTER.only_if(self.cluster == Cluster::Terminating)
    }

    pub fn intact(&self) -> Names {
        self.members | CLUSTER.only_if(matches!(self.cluster, Cluster::Running | Cluster::Paused))
    }

    /// On the target: what has our mark, or is under a Cluster that has.
    pub fn copies(&self) -> Names {
        if self.marked.has(CLUSTER) { self.present() } else { self.marked }
    }

    pub fn has_marks(&self) -> bool {
        self.has_pause_mark || !self.marked.is_empty()
    }

    pub fn remove(&mut self, names: Names) {
        if names.has(CLUSTER) {
            self.cluster = Cluster::Absent;
            self.has_pause_mark = false;
            self.has_run = false;
        }
        self.members = self.members - names;
        self.marked = self.marked - names;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Shared {
    #[default]
    Absent,
    /// It has no mark of ours.
    Running,
    /// The original, or the target's own, paused by us.
    Paused,
    Copy,
    /// Our copy, unpaused by hand.
    RunningCopy,
    /// Someone else has let it run, and our marks are off. No read tells it from `Running`.
    UnpausedByHand,
}

impl Shared {
    pub fn runs(self) -> bool {
        matches!(self, Self::Running | Self::RunningCopy | Self::UnpausedByHand)
    }

    pub fn has_marks(self) -> bool {
        matches!(self, Self::Paused | Self::Copy | Self::RunningCopy)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Record {
    pub stage: Stage,
    /// Empty until the unit is confirmed.
    pub inventory: Names,
}

impl Default for Record {
    fn default() -> Self {
        Self { stage: Stage::Unrecorded, inventory: NONE }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Journal {
    pub header: Option<Phase>,
    /// Part of the header: a unit was committed, though its record no longer says so.
    pub had_commit: bool,
    pub records: [Record; 2],
}

impl Journal {
    pub fn is_empty(&self) -> bool {
        self.header.is_none()
            && self.records[A].stage == Stage::Unrecorded
            && self.records[B].stage == Stage::Unrecorded
    }

    pub fn has_commit(&self) -> bool {
        self.records[A].stage.is_committed() || self.records[B].stage.is_committed()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Namespace {
    #[default]
    Active,
    Terminating,
    Gone,
    /// With the whole management cluster, which will never answer again.
    Destroyed,
}

/// The moved namespace of one management cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Site {
    pub namespace: Namespace,
    pub journal: Journal,
    pub units: [Objects; 2],
    pub shared: Shared,
    /// A Cluster that is no part of this move needs the shared object.
    pub has_other_user: bool,
}

impl Site {
    /// What a Cluster has made for itself goes with it, and a terminating namespace with its last object.
    pub fn collect_garbage(&mut self) {
        let [a, b] = &mut self.units;
        if matches!(a.cluster, Cluster::Absent) {
            a.remove(MADE_ON_TARGET);
        }
        if matches!(self.namespace, Namespace::Terminating) && (a.present() | b.present()).is_empty() {
            self.namespace = Namespace::Gone;
        }
    }

    pub fn has_traces(&self) -> bool {
        !self.journal.is_empty()
            || self.shared.has_marks()
            || self.units[A].has_marks()
            || self.units[B].has_marks()
    }
}

/// What is so of a unit, though no read can show it. Only the promises go by it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Truth {
    /// What its users have made, and have not deleted on purpose.
    pub wanted: Names,
    /// The originals that have changed since they were copied.
    pub changed: Names,
    /// The source's controllers have seen the pause.
    pub is_still: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct World {
    pub sites: Both<Site>,
    pub truth: [Truth; 2],
}

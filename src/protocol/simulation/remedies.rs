//! The ways on that a stop offers the operator. `stops` has them in words.

use super::events::Event;
use super::names::{CLUSTER, SHARED};
use super::state::State;
use super::world::Side::{Source, Target};
use super::world::{Cluster, Namespace, Shared, Side};
use crate::protocol::shared;
use crate::protocol::unit::{Action, Stop};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remedy {
    Pause(Side, usize),
    /// Create what the side lacks, from the other side or from a backup.
    PutBack(Side, usize),
    RemoveNamesake(Side, usize),
    SkipWholeCopy,
    SkipLastCopy,
    SkipBeingDeleted,
    SkipNamesake,
    SkipTwoManagers,
}

/// Naming both sides, or writing one off, is a command and so is always on offer.
pub fn offered(event: Event) -> Vec<Remedy> {
    let (unit, stop) = match event {
        Event::Decide(unit, Action::Stop(stop)) => (unit, stop),
        Event::DecideShared(shared::Action::Stop) => return vec![Remedy::SkipTwoManagers],
        _ => return Vec::new(),
    };
    match stop {
        Stop::NeedsTarget => vec![],
        Stop::NeedsSource => vec![Remedy::SkipLastCopy],
        Stop::RunsOnTarget => vec![Remedy::Pause(Target, unit)],
        Stop::RunsOnBoth => vec![Remedy::Pause(Source, unit)],
        Stop::OnlyOnTarget => vec![Remedy::PutBack(Source, unit), Remedy::SkipLastCopy],
        Stop::OnlyOnSource | Stop::TargetIncomplete => {
            vec![Remedy::PutBack(Target, unit), Remedy::SkipWholeCopy]
        }
        Stop::NeitherWhole => {
            vec![Remedy::PutBack(Source, unit), Remedy::SkipWholeCopy, Remedy::SkipLastCopy]
        }
        Stop::Vanished => vec![Remedy::SkipLastCopy],
        Stop::SourceBeingDeleted => vec![Remedy::SkipBeingDeleted],
        Stop::NamesakeOnSource => vec![Remedy::RemoveNamesake(Source, unit)],
        Stop::NamesakeOnTarget => vec![Remedy::RemoveNamesake(Target, unit), Remedy::SkipTwoManagers],
        Stop::NamesakeOfCopy => vec![Remedy::RemoveNamesake(Target, unit), Remedy::SkipNamesake],
    }
}

impl Remedy {
    pub fn side(self) -> Option<Side> {
        match self {
            Self::Pause(side, _) | Self::PutBack(side, _) | Self::RemoveNamesake(side, _) => Some(side),
            Self::SkipWholeCopy
            | Self::SkipLastCopy
            | Self::SkipBeingDeleted
            | Self::SkipNamesake
            | Self::SkipTwoManagers => None,
        }
    }

    /// The run is over by the time the operator has read its words.
    pub fn apply(self, state: &mut State) {
        state.run = None;
        state.is_undisturbed = false;
        let world = &mut state.world;
        match self {
            Self::Pause(side, unit) => {
                let objects = &mut world.sites[side].units[unit];
                if objects.cluster == Cluster::Running {
                    objects.cluster = Cluster::Paused;
                }
            }
            // A Cluster that is made again has another UID, so only the rest can be put back.
            Self::PutBack(side, unit) => {
                let recorded = |side: Side| world.sites[side].journal.records[unit].inventory;
                let names = world.truth[unit].wanted | recorded(Source) | recorded(Target);
                let site = &mut world.sites[side];
                if site.namespace == Namespace::Active {
                    site.units[unit].members = site.units[unit].members | (names - CLUSTER - SHARED);
                    if names.has(SHARED) && site.shared == Shared::Absent {
                        site.shared = if side == Source { Shared::Paused } else { Shared::Copy };
                    }
                }
            }
            Self::RemoveNamesake(side, unit) => {
                let objects = &mut world.sites[side].units[unit];
                if objects.cluster == Cluster::Namesake {
                    objects.cluster = Cluster::Absent;
                }
            }
            Self::SkipWholeCopy => state.waivers.whole_copy = true,
            Self::SkipLastCopy => state.waivers.last_copy = true,
            Self::SkipBeingDeleted => state.waivers.being_deleted = true,
            Self::SkipNamesake => state.waivers.namesake = true,
            Self::SkipTwoManagers => state.waivers.two_managers = true,
        }
    }
}

//! What one search is about: the command, the objects at the start, and the bounds.

use super::edits::{ALL_EDITS, Edit};
use super::names::{CLUSTER, Names, SECRET, SHARED};
use super::world::{A, B, Cluster, Shared, Side, Site, World};
use crate::protocol::Purpose;

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub purpose: Purpose,
    pub clusters: usize,
    pub shared: SharedKind,
    /// The Clusters that need the shared object.
    pub users: &'static [usize],
    /// How many hand edits a history may have.
    pub most_edits: usize,
    /// The kinds that they may be of.
    pub edits: &'static [Edit],
    pub second: Second,
}

/// Where kills, errors and edits can strike during the turn of `b`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Second {
    AtEveryWrite,
    AtStart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SharedKind {
    /// Like a ClusterClass, it needs no pause.
    Inert,
    /// Like a ClusterResourceSet, it is paused for the move.
    Active,
    /// The same, and the target has one of its own already.
    ActiveOnBoth,
    /// Like a BareMetalHost.
    Exclusive,
}

/// One Cluster and its ClusterClass.
pub const MOVE: Scenario = Scenario {
    purpose: Purpose::Move,
    clusters: 1,
    shared: SharedKind::Inert,
    users: &[A],
    most_edits: 1,
    edits: ALL_EDITS,
    second: Second::AtEveryWrite,
};

/// One Cluster and a BareMetalHost that it does not use.
pub const SPARE_HOST: Scenario = Scenario { shared: SharedKind::Exclusive, users: &[], ..MOVE };

pub const TWO_CLUSTERS: Scenario = Scenario { clusters: 2, users: &[A, B], most_edits: 0, ..MOVE };

pub const RESTORE: Scenario = Scenario { purpose: Purpose::Restore, ..MOVE };

pub const BACKUP: Scenario = Scenario { purpose: Purpose::Backup, shared: SharedKind::Active, ..MOVE };

impl Scenario {
    /// What the unit has at the start, and so what a backup holds.
    pub fn objects(&self, unit: usize) -> Names {
        (CLUSTER | SECRET.only_if(unit == A)).only_if(unit < self.clusters)
    }

    pub fn needs(&self, unit: usize) -> Names {
        SHARED.only_if(self.users.contains(&unit))
    }

    pub fn is_shared_needed(&self, site: &Site) -> bool {
        site.has_other_user || self.users.iter().any(|&unit| site.units[unit].present().has(CLUSTER))
    }

    pub fn has(&self, side: Side) -> bool {
        match self.purpose {
            Purpose::Move => true,
            Purpose::Backup => side == Side::Source,
            Purpose::Restore | Purpose::Drill => side == Side::Target,
        }
    }

    pub fn world(&self) -> World {
        let mut world = World::default();
        for unit in 0..self.clusters {
            world.truth[unit].wanted = self.objects(unit) | self.needs(unit);
            if self.has(Side::Source) {
                let originals = &mut world.sites.source.units[unit];
                originals.cluster = Cluster::Running;
                originals.members = self.objects(unit) - CLUSTER;
            }
        }
        if self.has(Side::Source) {
            world.sites.source.shared = Shared::Running;
        }
        if self.shared == SharedKind::ActiveOnBoth {
            world.sites.target.shared = Shared::Running;
        }
        world
    }
}

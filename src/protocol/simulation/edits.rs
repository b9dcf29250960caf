//! What people and accidents do to the world while a move is unfinished.

use std::fmt;

use super::names::{CLUSTER, MADE_ON_SOURCE, MADE_ON_TARGET, NONE, Names, SECRET, SHARED};
use super::scenario::{Scenario, SharedKind};
use super::state::{State, Task};
use super::world::{A, B, Cluster, Journal, Namespace, SIDES, Shared, Side, Site, World};
use super::writes::Write;
use crate::protocol::Purpose;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    DeleteJournal,
    DeleteBothJournals,
    /// Paused Clusters keep their finalizers, and so the namespace stays terminating.
    DeleteNamespace,
    PurgeNamespace,
    Destroy,
    Unpause,
    /// One edit, since it is the controllers that make the Machine.
    UnpauseAndScale,
    Pause,
    AddMachine,
    ChangeSecret,
    DeleteSecret,
    DeleteCluster,
    PurgeCluster,
    CreateNamesake,
    UnpauseShared,
    DeleteShared,
    UseShared,
}

pub const ALL_EDITS: &[Edit] = &[
    Edit::DeleteJournal,
    Edit::DeleteBothJournals,
    Edit::DeleteNamespace,
    Edit::PurgeNamespace,
    Edit::Destroy,
    Edit::Unpause,
    Edit::UnpauseAndScale,
    Edit::Pause,
    Edit::AddMachine,
    Edit::ChangeSecret,
    Edit::DeleteSecret,
    Edit::DeleteCluster,
    Edit::PurgeCluster,
    Edit::CreateNamesake,
    Edit::UnpauseShared,
    Edit::DeleteShared,
    Edit::UseShared,
];

impl Edit {
    pub fn is_possible(self, scenario: &Scenario, state: &State, side: Side) -> bool {
        let site = &state.world.sites[side];
        let objects = &site.units[A];
        let is_active = site.namespace == Namespace::Active;
        let is_turn_of_b = state.run.as_ref().is_some_and(|run| run.task == Task::Unit(B));
        match self {
            Self::DeleteJournal => !site.journal.is_empty(),
            Self::DeleteBothJournals => {
                side == Side::Source
                    && !site.journal.is_empty()
                    && !state.world.sites.target.journal.is_empty()
            }
            Self::DeleteNamespace => {
                is_active && site.units.iter().any(|unit| unit.cluster == Cluster::Paused)
            }
            Self::PurgeNamespace => is_active,
            // To a run that is at work, it is an outage.
            Self::Destroy => {
                let has_survivor = state.world.sites[side.other()].namespace != Namespace::Destroyed;
                scenario.purpose == Purpose::Move && state.run.is_none() && is_active && has_survivor
            }
            Self::UnpauseShared => matches!(site.shared, Shared::Paused | Shared::Copy),
            Self::DeleteShared => site.shared != Shared::Absent,
            Self::UseShared => scenario.shared == SharedKind::Inert && site.shared == Shared::Copy,
            // The turn of `b` reads nothing of `a`, so the same edit just after it does as well.
            _ if is_turn_of_b => false,
            Self::Unpause | Self::UnpauseAndScale | Self::DeleteCluster => objects.cluster == Cluster::Paused,
            Self::Pause => objects.cluster == Cluster::Running && objects.has_marks(),
            Self::AddMachine => objects.intact().has(CLUSTER) && !objects.members.has(made_on(side)),
            Self::ChangeSecret => {
                side == Side::Source
                    && objects.members.has(SECRET)
                    && state.world.sites.target.units[A].members.has(SECRET)
            }
            Self::DeleteSecret => objects.members.has(SECRET),
            Self::PurgeCluster => objects.present().has(CLUSTER),
            Self::CreateNamesake => is_active && objects.cluster == Cluster::Absent,
        }
    }

    pub fn apply(self, state: &mut State, side: Side) {
        let before = state.world.sites[side].units[A];
        self.change(&mut state.world, side);
        state.world.sites[side].collect_garbage();
        let after = state.world.sites[side].units[A];
        state.is_undisturbed = false;
        let Some(run) = &mut state.run else { return };
        run.is_overtaken = true;

        // A delete names the resourceVersion that was read. After a conflict the run reads again.
        let touched = (before.present() - after.present())
            | CLUSTER.only_if(before.cluster != after.cluster)
            | SECRET.only_if(self == Self::ChangeSecret);
        let conflicts = |write: &Write| match *write {
            Write::Delete(at, unit, name) => at == side && unit == A && touched.has(name),
            Write::DeleteShared(at) => at == side && self == Self::UnpauseShared,
            _ => false,
        };
        if let Some(place) = run.pending.iter().position(conflicts) {
            run.pending.truncate(place);
        }
    }

    fn change(self, world: &mut World, side: Side) {
        let has_copy = world.sites.target.units[A].intact().has(CLUSTER);
        let (site, truth) = (&mut world.sites[side], &mut world.truth[A]);
        // Deleting such an original is tidying up, and no wish to destroy the Cluster.
        let has_moved =
            has_copy && (site.journal.records[A].stage.is_committed() || !site.units[A].marked.is_empty());
        let objects = &mut site.units[A];
        // Whoever deletes an original means it. A copy or a namespace is deleted by mistake.
        let mut give_up = |names: Names| truth.wanted = truth.wanted - names.only_if(side == Side::Source);
        match self {
            Self::DeleteJournal => site.journal = Journal::default(),
            Self::DeleteBothJournals => {
                for side in SIDES {
                    Self::DeleteJournal.change(world, side);
                }
            }
            Self::DeleteNamespace => terminate(site),
            Self::PurgeNamespace => *site = Site { namespace: Namespace::Gone, ..Site::default() },
            Self::Destroy => *site = Site { namespace: Namespace::Destroyed, ..Site::default() },
            Self::Unpause => {
                objects.cluster = Cluster::Running;
                objects.has_run = side == Side::Target;
                truth.is_still &= side == Side::Target;
            }
            Self::UnpauseAndScale => {
                Self::Unpause.change(world, side);
                Self::AddMachine.change(world, side);
            }
            Self::Pause => objects.cluster = Cluster::Paused,
            Self::AddMachine => {
                objects.members = objects.members | made_on(side);
                // Under a copy that has never run, it has no server, and counts as a stale copy.
                let is_real = side == Side::Source || objects.has_run || objects.cluster == Cluster::Running;
                truth.wanted = truth.wanted | made_on(side).only_if(is_real);
            }
            Self::ChangeSecret => truth.changed = SECRET,
            Self::DeleteSecret => {
                objects.remove(SECRET);
                give_up(SECRET);
            }
            Self::DeleteCluster => {
                objects.cluster = Cluster::Terminating;
                give_up(CLUSTER.only_if(!has_moved));
            }
            Self::PurgeCluster => {
                objects.remove(CLUSTER);
                give_up(CLUSTER.only_if(!has_moved));
            }
            Self::CreateNamesake => objects.cluster = Cluster::Namesake,
            Self::UnpauseShared if site.shared == Shared::Copy => site.shared = Shared::RunningCopy,
            Self::UnpauseShared => site.shared = Shared::UnpausedByHand,
            Self::UseShared => site.has_other_user = true,
            Self::DeleteShared => {
                site.shared = Shared::Absent;
                if side == Side::Source {
                    for truth in &mut world.truth {
                        truth.wanted = truth.wanted - SHARED;
                    }
                }
            }
        }
    }
}

fn made_on(side: Side) -> Names {
    match side {
        Side::Source => MADE_ON_SOURCE,
        Side::Target => MADE_ON_TARGET,
    }
}

/// All that has no finalizer goes at once, and the controllers let a running Cluster go.
fn terminate(site: &mut Site) {
    site.namespace = Namespace::Terminating;
    site.journal = Journal::default();
    site.shared = Shared::Absent;
    for objects in &mut site.units {
        let is_held = matches!(objects.cluster, Cluster::Paused | Cluster::Terminating);
        objects.remove(objects.members | if is_held { NONE } else { CLUSTER });
        if is_held {
            objects.cluster = Cluster::Terminating;
        }
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeleteJournal => "deletes the journal",
            Self::DeleteBothJournals => "deletes the journal, and the other side's too",
            Self::DeleteNamespace => "deletes the namespace, which stays terminating",
            Self::PurgeNamespace => "deletes the namespace, which goes",
            Self::Destroy => "destroys the management cluster",
            Self::Unpause => "unpauses a",
            Self::UnpauseAndScale => "unpauses a, which makes a Machine",
            Self::Pause => "pauses a",
            Self::AddMachine => "adds a Machine to a",
            Self::ChangeSecret => "changes the Secret of a",
            Self::DeleteSecret => "deletes the Secret of a",
            Self::DeleteCluster => "deletes Cluster a, which stays terminating",
            Self::PurgeCluster => "deletes Cluster a, which goes",
            Self::CreateNamesake => "creates another Cluster called a",
            Self::UnpauseShared => "unpauses the shared object",
            Self::DeleteShared => "deletes the shared object",
            Self::UseShared => "makes another Cluster use the shared object",
        })
    }
}

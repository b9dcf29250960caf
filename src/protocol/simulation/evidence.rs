//! The facts that a run can read off the world. This mirrors `execute::evidence`.

use super::names::{CLUSTER, NONE, Names, SHARED};
use super::scenario::{Scenario, SharedKind};
use super::state::{Link, Run};
use super::world::{A, B, Cluster, Shared, Side, World};
use crate::protocol::ending::MoveFacts;
use crate::protocol::shared::{Counterpart, Original, SharedFacts};
use crate::protocol::{
    Completeness, Copies, Fitness, Left, Marks, Originals, Phase, Progress, Reach, SourceCluster, Stage,
    TargetCluster, UnitFacts, Waivers,
};

/// One look at both sides.
pub struct Reading<'a> {
    pub scenario: &'a Scenario,
    pub world: &'a World,
    pub run: &'a Run,
    pub waivers: Waivers,
}

impl Reading<'_> {
    pub fn unit(&self, unit: usize) -> UnitFacts {
        UnitFacts {
            purpose: self.scenario.purpose,
            source: self.reach(Side::Source, || self.originals(unit)),
            target: self.reach(Side::Target, || self.copies(unit)),
            progress: self.run.progress,
            // The model has no Nodes.
            fitness: Fitness::Fit,
            waivers: self.waivers,
        }
    }

    pub fn whole_move(&self) -> MoveFacts {
        let journals = &self.run.journals;
        let is_held = |unit: usize| match journals.target.records[unit].stage {
            // This run has held it, and the journal has gone since.
            Stage::Unrecorded => self.world.sites.target.units[unit].has_marks(),
            stage => !stage.is_committed(),
        };
        MoveFacts {
            source: self.reach(Side::Source, || ()),
            target: self.reach(Side::Target, || ()),
            phase: self.phase(),
            units: self.run.outcome,
            has_commit: journals.source.has_commit() || journals.target.has_commit(),
            has_held: !self.scenario.has(Side::Source) && (is_held(A) || is_held(B)),
            is_only_shared: false,
        }
    }

    pub fn shared(&self) -> SharedFacts {
        let (sites, journal) = (&self.world.sites, &self.run.journals.source);
        let original = || match sites.source.shared {
            Shared::Absent => Original::Absent,
            Shared::Paused => Original::Marked,
            Shared::Running | Shared::UnpausedByHand | Shared::Copy | Shared::RunningCopy => {
                Original::Running
            }
        };
        let counterpart = || match sites.target.shared {
            Shared::Absent => Counterpart::Absent,
            Shared::Copy => Counterpart::Copy,
            Shared::RunningCopy => Counterpart::RunningCopy,
            Shared::Paused => Counterpart::Paused,
            Shared::Running | Shared::UnpausedByHand if self.scenario.shared == SharedKind::ActiveOnBoth => {
                Counterpart::Found
            }
            Shared::Running | Shared::UnpausedByHand => Counterpart::Running,
        };
        SharedFacts {
            source: self.reach(Side::Source, original),
            target: self.reach(Side::Target, counterpart),
            is_exclusive: self.scenario.shared == SharedKind::Exclusive,
            is_host: self.scenario.shared == SharedKind::Exclusive && self.scenario.users.is_empty(),
            is_needed_on_source: self.run.sees(Side::Source) && self.scenario.is_shared_needed(&sites.source),
            is_needed_on_target: self.run.sees(Side::Target) && self.scenario.is_shared_needed(&sites.target),
            is_known_uncommitted: journal.header.is_some_and(|phase| !phase.has_moved())
                && !journal.has_commit()
                && !journal.had_commit,
            is_confirmed: self.run.progress == Progress::Confirmed,
            waivers: self.waivers,
        }
    }

    pub fn phase(&self) -> Phase {
        self.run.journals.source.header.or(self.run.journals.target.header).unwrap_or_default()
    }

    /// Whether a journal or a mark tells of the unit.
    pub fn has_trace_of(&self, unit: usize) -> bool {
        let is_marked = |side| self.run.sees(side) && self.world.sites[side].units[unit].has_marks();
        self.is_recorded(unit) || is_marked(Side::Source) || is_marked(Side::Target)
    }

    fn is_recorded(&self, unit: usize) -> bool {
        let has_record = |side| self.run.journals[side].records[unit].stage != Stage::Unrecorded;
        has_record(Side::Source) || has_record(Side::Target)
    }

    fn reach<T>(&self, side: Side, read: impl FnOnce() -> T) -> Reach<T> {
        match self.run.links[side] {
            Link::Answers => Reach::Seen(read()),
            Link::Unreachable => Reach::Unreachable,
            Link::WrittenOff => Reach::WrittenOff,
            Link::NoSuchSide => Reach::NoSuchSide,
        }
    }

    /// What a side is seen to have of the unit, and of what the unit needs.
    fn found(&self, side: Side, unit: usize) -> Names {
        let site = &self.world.sites[side];
        (site.units[unit].intact() | SHARED.only_if(site.shared != Shared::Absent))
            .only_if(self.run.sees(side))
    }

    fn completeness(&self, unit: usize, found: Names) -> Completeness {
        match self.run.best_record(unit).inventory {
            NONE => Completeness::Unknown,
            inventory if found.has(inventory) => Completeness::Whole,
            _ => Completeness::Lacking,
        }
    }

    fn originals(&self, unit: usize) -> Originals {
        let objects = &self.world.sites.source.units[unit];
        let present = objects.present();
        Originals {
            record: self.run.journals.source.records[unit].stage,
            cluster: match objects.cluster {
                // Only a record has the UID that tells the two apart.
                Cluster::Namesake if self.is_recorded(unit) => SourceCluster::Namesake,
                Cluster::Running | Cluster::Namesake => SourceCluster::Running,
                Cluster::Absent => SourceCluster::Absent,
                Cluster::Terminating => SourceCluster::Terminating,
                Cluster::Paused => SourceCluster::Paused,
            },
            marks: match objects.marked {
                NONE if objects.has_pause_mark => Marks::Pause,
                NONE => Marks::None,
                marked if marked == present => Marks::AllForDeletion,
                _ => Marks::SomeForDeletion,
            },
            left: match present {
                NONE => Left::Nothing,
                CLUSTER => Left::OnlyClusters,
                _ => Left::Members,
            },
            completeness: self.completeness(unit, self.found(Side::Source, unit)),
            has_more: !(self.found(Side::Target, unit) | self.run.best_record(unit).inventory)
                .has(objects.members),
        }
    }

    fn copies(&self, unit: usize) -> Copies {
        let objects = &self.world.sites.target.units[unit];
        let inventory = self.run.best_record(unit).inventory;
        let is_marked = objects.marked.has(CLUSTER);
        let explained = if self.run.sees(Side::Source) {
            self.world.sites.source.units[unit].present()
        } else if inventory == NONE {
            self.scenario.objects(unit)
        } else {
            inventory
        };
        Copies {
            record: self.run.journals.target.records[unit].stage,
            cluster: match objects.cluster {
                Cluster::Absent | Cluster::Terminating => TargetCluster::Absent,
                Cluster::Running if is_marked => TargetCluster::Running,
                Cluster::Paused if is_marked => TargetCluster::Paused,
                // The copy's UID is recorded together with the inventory.
                Cluster::Running | Cluster::Paused if inventory != NONE => TargetCluster::HandedOver,
                Cluster::Running | Cluster::Paused | Cluster::Namesake => TargetCluster::Namesake,
            },
            exist: !objects.copies().is_empty(),
            has_members: !(objects.copies() - CLUSTER).is_empty(),
            completeness: self
                .completeness(unit, self.found(Side::Target, unit) | self.found(Side::Source, unit)),
            has_more: !explained.has(objects.copies()),
            may_have_run: objects.has_run,
        }
    }
}

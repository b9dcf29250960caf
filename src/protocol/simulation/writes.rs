//! The single writes that actions consist of, and what an API server makes of each.

use std::fmt;

use super::names::{CLUSTER, Names};
use super::state::Run;
use super::world::{Cluster, Namespace, Record, Shared, Side, World, letter};
use crate::protocol::{Phase, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Write {
    CreateNamespace,
    /// `None` erases it.
    Header(Side, Option<Phase>),
    /// Notes in the source's header that a unit was committed.
    NoteCommit,
    /// One in place of a lost one, which says that too.
    NewHeader(Side, Phase),
    Record(Side, usize, Record),
    Pause(usize),
    /// Creates or updates a copy.
    Copy(usize, Names),
    MarkForDeletion(usize, Names),
    Unmark(Side, usize, Names),
    /// Takes our pause off a Cluster, and every other mark with it.
    Unpause(Side, usize),
    Delete(Side, usize, Names),
    PauseShared(Side),
    CopyShared,
    UnpauseShared(Side),
    DeleteShared(Side),
}

/// The write has had no effect.
pub struct Refused;

impl Write {
    pub fn side(self) -> Side {
        match self {
            Self::NoteCommit | Self::Pause(_) | Self::MarkForDeletion(..) => Side::Source,
            Self::CreateNamespace | Self::Copy(..) | Self::CopyShared => Side::Target,
            Self::Header(side, _)
            | Self::NewHeader(side, _)
            | Self::Record(side, ..)
            | Self::Unmark(side, ..)
            | Self::Unpause(side, _)
            | Self::Delete(side, ..)
            | Self::PauseShared(side)
            | Self::UnpauseShared(side)
            | Self::DeleteShared(side) => side,
        }
    }

    pub fn apply(self, world: &mut World, run: &mut Run) -> Result<(), Refused> {
        let side = self.side();
        let site = &mut world.sites[side];
        let is_active = site.namespace == Namespace::Active;
        match self {
            Self::CreateNamespace if site.namespace == Namespace::Terminating => return Err(Refused),
            Self::CreateNamespace => site.namespace = Namespace::Active,
            Self::Header(_, phase) => {
                let known = &mut run.journals[side].header;
                swap(is_active.then_some(&mut site.journal.header), known, phase)?;
                site.journal.had_commit &= phase.is_some();
                run.journals[side].had_commit = site.journal.had_commit;
            }
            Self::NewHeader(_, phase) => {
                let known = &mut run.journals[side].header;
                swap(is_active.then_some(&mut site.journal.header), known, Some(phase))?;
                site.journal.had_commit = is_active;
                run.journals[side].had_commit = true;
            }
            Self::NoteCommit if site.journal.header.is_none() => return Err(Refused),
            Self::NoteCommit => (site.journal.had_commit, run.journals.source.had_commit) = (true, true),
            Self::Record(_, unit, record) => {
                let known = &mut run.journals[side].records[unit];
                swap(is_active.then_some(&mut site.journal.records[unit]), known, record)?;
            }
            Self::Pause(unit) => {
                let objects = &mut site.units[unit];
                if objects.cluster == Cluster::Running {
                    objects.cluster = Cluster::Paused;
                    objects.has_pause_mark = true;
                }
            }
            Self::Copy(unit, name) => {
                let objects = &mut site.units[unit];
                if !is_active || (name == CLUSTER && objects.cluster != Cluster::Absent) {
                    return Err(Refused);
                }
                if name == CLUSTER {
                    objects.cluster = Cluster::Paused;
                }
                objects.members = objects.members | (name - CLUSTER);
                objects.marked = objects.marked | name;
                world.truth[unit].changed = world.truth[unit].changed - name;
            }
            Self::MarkForDeletion(unit, name) => {
                let objects = &mut site.units[unit];
                objects.marked = objects.marked | (name & objects.present());
            }
            Self::Unmark(_, unit, name) => site.units[unit].marked = site.units[unit].marked - name,
            Self::Unpause(_, unit) => {
                let objects = &mut site.units[unit];
                objects.marked = objects.marked - CLUSTER;
                objects.has_pause_mark = false;
                objects.has_run = false;
                match objects.cluster {
                    Cluster::Paused => objects.cluster = Cluster::Running,
                    Cluster::Terminating => objects.remove(CLUSTER),
                    Cluster::Absent | Cluster::Running | Cluster::Namesake => {}
                }
                world.truth[unit].is_still &= side == Side::Target;
            }
            Self::Delete(_, unit, name) => site.units[unit].remove(name),
            Self::PauseShared(_) if site.shared.runs() && !site.shared.has_marks() => {
                site.shared = Shared::Paused
            }
            Self::CopyShared if !is_active => return Err(Refused),
            Self::CopyShared if site.shared == Shared::Absent => site.shared = Shared::Copy,
            Self::UnpauseShared(_) if site.shared == Shared::RunningCopy => {
                site.shared = Shared::UnpausedByHand
            }
            Self::UnpauseShared(_) if site.shared.has_marks() => site.shared = Shared::Running,
            Self::DeleteShared(_) => site.shared = Shared::Absent,
            Self::PauseShared(_) | Self::CopyShared | Self::UnpauseShared(_) => {}
        }
        site.collect_garbage();
        Ok(())
    }
}

/// A journal's compare-and-swap. With the namespace lost there is nowhere to store an entry, and
/// only the run knows it.
fn swap<T: Copy + Default + PartialEq>(stored: Option<&mut T>, known: &mut T, new: T) -> Result<(), Refused> {
    if let Some(stored) = stored {
        if *stored != *known && *stored != new {
            return Err(Refused);
        }
        *stored = new;
    }
    *known = new;
    Ok(())
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::CreateNamespace => write!(f, "create the namespace"),
            Self::Header(_, Some(phase)) => write!(f, "write the header as {phase:?}"),
            Self::Header(_, None) => write!(f, "erase the header"),
            Self::NewHeader(..) => write!(f, "write a new header"),
            Self::NoteCommit => write!(f, "note the commit in the header"),
            Self::Record(_, unit, Record { stage: Stage::Unrecorded, .. }) => {
                write!(f, "erase the record of {}", letter(unit))
            }
            Self::Record(_, unit, Record { stage, .. }) => write!(f, "record {} as {stage:?}", letter(unit)),
            Self::Pause(unit) => write!(f, "pause {}", letter(unit)),
            Self::Copy(unit, name) => write!(f, "write {name} of {}", letter(unit)),
            Self::MarkForDeletion(unit, name) => write!(f, "mark {name} of {} for deletion", letter(unit)),
            Self::Unmark(_, unit, name) => write!(f, "unmark {name} of {}", letter(unit)),
            Self::Unpause(_, unit) => write!(f, "unpause {}", letter(unit)),
            Self::Delete(_, unit, name) => write!(f, "delete {name} of {}", letter(unit)),
            Self::PauseShared(_) => write!(f, "pause the shared object"),
            Self::CopyShared => write!(f, "write the shared object"),
            Self::UnpauseShared(_) => write!(f, "unpause the shared object"),
            Self::DeleteShared(_) => write!(f, "delete the shared object"),
        }?;
        write!(f, " on the {:?}", self.side())
    }
}

//! A unit in progress, as this run last saw it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::copy::Batch;
use crate::discover::Focus;
use crate::model::{Key, Object, Snapshot};
use crate::plan::Unit;
use crate::protocol::{Progress, UnitRecord};

/// How much a look at the sides may lean on the API servers' watch caches. The Clusters never come from there.
#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    /// For the first copy: only the kinds that the unit is known to have.
    Known,
    /// Before the commit. What a cache hides is found by the look before the first delete.
    Cached,
    /// For a backup or a restore: the known objects from etcd, and any others from the caches.
    Confirming,
    /// Straight after every member was marked on the source. A cache that shows those writes has
    /// all the earlier ones to their kinds too. Each copy is read from etcd.
    AfterMarking,
    /// Straight after the members were deleted. A cache that shows those deletes has all the earlier
    /// writes to their kinds, so it hides no object that was made meanwhile.
    AfterDeleting,
    Exact,
    /// All of the namespace, since it is not known what an earlier run or a failure has left where.
    Whole,
}

pub struct Job {
    /// What the journal says, or will once it is next written.
    pub record: UnitRecord,
    /// The originals: on the source, or in the backup.
    pub unit: Unit,
    pub shared: Vec<Object>,
    pub source: Arc<Snapshot>,
    pub target: Arc<Snapshot>,
    /// What of `target` is this unit's to change or remove.
    pub copies: Vec<Object>,
    /// All that the unit has been seen to consist of.
    pub seen: Focus,
    /// When the last look began, and which it was.
    pub read_at: Instant,
    pub look: Look,
    /// The look that the writes since the last one allow.
    pub after_writes: Option<Look>,
    pub progress: Progress,
    /// An earlier run has found it at rest, and it has been paused ever since.
    pub was_checked: bool,
    pub pauses: usize,
    /// Not while an undo unpauses the source with the target down.
    pub sees_target: bool,
    /// When the controllers were last given reason to think again.
    pub paused_at: Instant,
    pub blocked_since: Option<Instant>,
    pub copy_passes: usize,
    /// What last made a step go round again.
    pub changed: Vec<Key>,
}

impl Job {
    pub fn new(unit: Unit, record: UnitRecord, shared: Vec<Object>) -> Self {
        Self {
            seen: Focus::on(unit.members.iter().chain(&shared)),
            record,
            unit,
            shared,
            source: Arc::default(),
            target: Arc::default(),
            copies: Vec::new(),
            read_at: Instant::now(),
            look: Look::Exact,
            after_writes: None,
            progress: Progress::Nothing,
            was_checked: false,
            pauses: 0,
            sees_target: true,
            paused_at: Instant::now(),
            blocked_since: None,
            copy_passes: 0,
            changed: Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.unit.members.iter().chain(&self.shared)
    }

    /// All of it, for a copy pass before the commit.
    pub fn batch(&self) -> Batch<'_> {
        Batch {
            unit: Some(self.name()),
            members: &self.unit.members,
            shared: &self.shared,
            ..Batch::default()
        }
    }

    /// How long the pause had held when the last look began.
    pub fn quiet_for(&self) -> Duration {
        self.read_at.saturating_duration_since(self.paused_at)
    }
}

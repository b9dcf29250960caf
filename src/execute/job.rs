//! A unit in progress, as this run last saw it, and how fresh each look at it must be.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::copy::Batch;
use crate::discover::Focus;
use crate::model::Side::{self, Source, Target, Workload};
use crate::model::{Key, Kind, Object, Snapshot};
use crate::plan::Unit;
use crate::protocol::{Fitness, Progress, UnitRecord};

/// The occasion of a look at the sides. [`Job::focus`] says what each must read, and how fresh.
#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    /// For the first copy.
    Known,
    /// Before the commit.
    Cached,
    /// A backup's second reading, or a restore's confirmation.
    Confirming,
    /// Straight after every member was marked on the source.
    AfterMarking,
    /// Straight after the members were deleted.
    AfterDeleting,
    Exact,
    /// It is not known what an earlier run or a failure has left where.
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
    /// It is a restore's or a drill's, and nothing has made a copy since the whole target was read from etcd.
    pub has_only_idle_copies: bool,
    pub progress: Progress,
    pub fitness: Fitness,
    /// An earlier run has found it at rest, and it has been paused ever since.
    pub was_checked: bool,
    pub pauses: usize,
    /// Not while an undo unpauses the source with the target down.
    pub sees_target: bool,
    /// When the controllers were last given reason to think again.
    pub paused_at: Instant,
    pub blocked_since: Option<Instant>,
    /// While it is held, the other units of a restore put off the reading of their copies.
    pub copying: Option<watch::Receiver<()>>,
    pub copy_passes: usize,
    pub removal_passes: usize,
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
            has_only_idle_copies: false,
            progress: Progress::Nothing,
            fitness: Fitness::Unchecked,
            was_checked: false,
            pauses: 0,
            sees_target: true,
            paused_at: Instant::now(),
            blocked_since: None,
            copying: None,
            copy_passes: 0,
            removal_passes: 0,
            changed: Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.unit.members.iter().chain(&self.shared)
    }

    /// What `look` reads of a side that has these `kinds`. All comes from etcd unless it is called cached here, and
    /// the Clusters always do.
    pub fn focus(&self, look: Look, side: Side, kinds: &BTreeSet<Arc<Kind>>, is_restore: bool) -> Focus {
        // A new member may be of any kind. A copy is of one that the unit has been seen to have.
        let kinds = match side {
            Source if look == Look::Known => self.seen.kinds.clone(),
            Source => kinds.clone(),
            Target | Workload if self.seen.whole => return Focus::everything(kinds.clone()),
            Target | Workload => &self.seen.kinds & kinds,
        };
        let focus = Focus { kinds, ..self.seen.clone() };
        match (look, side) {
            (Look::Exact | Look::Whole, _) | (_, Workload) => focus,
            // What a cache hides before the commit is found by the look before the first delete.
            (Look::Known | Look::Cached, _) => focus.cached(),
            // One that it hides now was made during the deletes. No look is sure to see such an object, so `dependents`
            // keeps it from the garbage collector, and names it.
            (Look::AfterDeleting, _) => focus.cached(),
            // A cache that shows our marks has all earlier writes to their kinds. An object with no namespace is never
            // a member, and no member can own it.
            (Look::AfterMarking, Source) => {
                let written = Focus::on(&self.unit.members).kinds;
                focus.cached_if(|kind| written.contains(kind) || !kind.namespaced)
            }
            // The first delete goes by these copies, a backup by these originals, and a restore by these copies.
            (Look::AfterMarking, Target) | (Look::Confirming, Source) => focus.cached_except(self.objects()),
            (Look::Confirming, Target) if is_restore => focus.cached_except(self.objects()),
            (Look::Confirming, Target) => focus.cached(),
        }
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

//! The source's half of a move, which a backup uses too: units are paused and read here.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::{Session, Site};
use crate::discover::Focus;
use crate::journal::UnitRecord;
use crate::model::{Object, Snapshot};
use crate::plan::{Plan, Unit, copies};

pub struct Departure<'a> {
    pub session: &'a Session,
    pub site: Site<'a>,
    pub plan: &'a Plan,
}

impl<'a> Deref for Departure<'a> {
    type Target = Site<'a>;

    fn deref(&self) -> &Site<'a> {
        &self.site
    }
}

/// A unit in progress.
pub struct Job {
    pub record: UnitRecord,
    /// As last seen on the source.
    pub unit: Unit,
    pub shared: Vec<Object>,
    /// When the controllers were last given reason to think again.
    pub paused_at: Instant,
    pub blocked_since: Option<Instant>,
    /// All that the unit has been seen to consist of.
    pub seen: Focus,
}

impl Job {
    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.unit.members.iter().chain(&self.shared)
    }

    fn note_seen(&mut self) {
        self.seen.add(&Focus::on(self.objects()));
    }
}

impl Departure<'_> {
    pub fn job(&self, unit: Unit, record: UnitRecord) -> Job {
        let shared = self.plan.shared_objects().cloned().collect();
        let mut job = Job {
            record,
            unit,
            shared,
            paused_at: Instant::now(),
            blocked_since: None,
            seen: Focus::default(),
        };
        job.note_seen();
        job
    }

    /// Wherever the unit may have an object, old or new.
    pub fn focus(&self, job: &Job) -> Focus {
        Focus { kinds: self.everything.kinds.clone(), ..job.seen.clone() }
    }

    /// Reads the source again, and takes the unit as it stands there.
    pub async fn look(&self, focus: Focus, job: &mut Job) -> Result<Arc<Snapshot>> {
        let view = self.viewer.view(&focus).await?;
        let plan = Plan::new(&view, &self.namespace, &[], &self.pins);
        job.unit = plan.unit(job.name());
        // With its Cluster out of view, another unit's object can pass for a shared one. So of
        // those that were not planned as shared, take only what this unit is seen to need.
        let classes = copies::classes_used_by(&view, job.unit.clusters());
        let owners: HashSet<_> =
            job.unit.members.iter().flat_map(Object::owners).map(|owner| owner.uid()).collect();
        let referred: HashSet<_> =
            job.unit.members.iter().flat_map(Object::links).map(|link| &link.key).collect();
        let needed = |object: &&Object| {
            self.pins.shared.contains(&object.key)
                || classes.get(&object.key).is_some()
                || owners.contains(object.uid())
                || referred.contains(&object.key)
        };
        job.shared = plan.shared_objects().filter(needed).cloned().collect();
        job.note_seen();
        Ok(view)
    }
}

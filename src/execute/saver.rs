//! Turns units into what a backup holds, and for `--backup-to` writes each before its commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::job::Job;
use crate::backup::{self, Keys, Place, stored_form};
use crate::model::capi::CLUSTER;
use crate::model::managers::Managers;
use crate::model::saved::Origin;
use crate::model::{Key, Object, Snapshot, marks};
use crate::protocol::UnitRecord;

/// Objects in the form in which they are stored.
#[derive(Default)]
pub struct Collected {
    pub objects: Snapshot,
    pub paused_by_user: BTreeSet<Key>,
}

impl Collected {
    pub fn absorb(&mut self, more: Self) {
        self.objects.extend(more.objects.iter().cloned());
        self.paused_by_user.extend(more.paused_by_user);
    }

    /// `record` is that of the unit, if we have paused it.
    pub fn add<'a>(&mut self, objects: impl IntoIterator<Item = &'a Object>, record: Option<&UnitRecord>) {
        let none = Managers::default();
        for object in objects {
            let recorded = match record {
                Some(record) if object.is(CLUSTER) => record.clusters.get(&object.key.name),
                _ => None,
            };
            self.objects
                .extend([stored_form(object, recorded.map_or(&none, |recorded| &recorded.pause_managers))]);
            if marks::paused_by_user(object) {
                self.paused_by_user.insert(object.key.clone());
            }
        }
    }
}

pub struct Saver {
    pub place: Place,
    pub keys: Keys,
    pub origin: Origin,
}

impl Saver {
    pub(super) async fn save_unit(self: &Arc<Self>, job: &Job) -> Result<()> {
        self.save(job.objects(), Some(&job.record)).await
    }

    pub(super) async fn save(
        self: &Arc<Self>,
        objects: impl Iterator<Item = &Object>,
        record: Option<&UnitRecord>,
    ) -> Result<()> {
        let (saver, mut collected) = (self.clone(), Collected::default());
        collected.add(objects, record);
        let origin = Origin { paused_by_user: collected.paused_by_user, ..self.origin.clone() };
        let objects: Vec<_> = collected.objects.iter().cloned().collect();
        spawn_blocking(move || backup::extend(&saver.place, &saver.keys, &origin, &objects)).await?
    }
}

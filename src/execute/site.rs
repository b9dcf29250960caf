//! One side of a move, and what can be done there without the other.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;

use super::End;
use crate::api::Api;
use crate::check::admission::Admission;
use crate::discover::{Focus, Viewer};
use crate::journal::{Header, Journal, UnitRecord};
use crate::model::capi::CLUSTER;
use crate::model::managers::{Managers, has_our_manager};
use crate::model::marks::{self, Brand};
use crate::model::{Kind, Object, Snapshot};
use crate::plan::Pins;

pub struct Site<'a> {
    pub api: Arc<Api>,
    pub journal: &'a Journal,
    pub admission: &'a Admission,
    pub namespace: String,
    pub viewer: Viewer,
    pub everything: Focus,
}

impl<'a> Site<'a> {
    pub fn new(end: End<'a>, namespace: &str, kinds: BTreeSet<Arc<Kind>>, pins: &Pins) -> Self {
        Self {
            api: end.api.clone(),
            journal: end.journal,
            admission: end.admission,
            namespace: namespace.into(),
            viewer: Viewer::new(
                end.api.clone(),
                namespace,
                pins.units.keys().cloned().collect(),
                &pins.shared,
            ),
            everything: Focus { kinds, whole: true, ..Focus::default() },
        }
    }

    fn cluster_kind(&self) -> Result<&Arc<Kind>> {
        let kind = self.everything.kinds.iter().find(|kind| kind.is(CLUSTER));
        kind.with_context(|| format!("the {} does not serve Clusters", self.api.side))
    }

    /// The Clusters of every namespace.
    pub async fn all_clusters(&self) -> Result<Vec<Object>> {
        Ok(self.api.list(self.cluster_kind()?, None, "").await?)
    }

    /// Takes our marks off objects, and then our name off their field managers.
    pub async fn lift<'o>(&self, objects: impl IntoIterator<Item = &'o Object>) -> Result<()> {
        let none = Managers::default();
        try_join_all(objects.into_iter().map(|object| self.lift_one(object, &none))).await.map(drop)
    }

    async fn lift_one(&self, object: &Object, pause_managers: &Managers) -> Result<()> {
        if let Some(lifted) = self.api.edit(object, marks::lift).await? {
            let restore = |now: &Object| {
                let claims = if now.at("/spec/paused") == false {
                    pause_managers.clone()
                } else {
                    Managers::default()
                };
                Managers::of(now).and(claims).patch(now).filter(|_| has_our_manager(now))
            };
            self.api.edit(&lifted, restore).await?;
        }
        Ok(())
    }

    /// On the source: puts the pause of a unit's Clusters back as it was.
    pub async fn unpause(&self, record: &UnitRecord) -> Result<()> {
        let kind = self.cluster_kind()?;
        let unpause = record.clusters.iter().map(async |(name, recorded)| {
            match self.api.get(kind, &kind.key(&self.namespace, name)).await? {
                Some(cluster) if cluster.uid() == recorded.uid => {
                    self.lift_one(&cluster, &recorded.pause_managers).await
                }
                _ => Ok(()),
            }
        });
        try_join_all(unpause).await.map(drop)
    }

    /// On the source: lets the shared objects that are still there run again.
    pub async fn free_shared(&self, header: &Header) -> Result<()> {
        let view = self.viewer.view(&self.everything).await?;
        self.lift(header.shared.iter().filter_map(|key| view.get(key))).await
    }

    /// On the target: makes the shared copies the target's own.
    pub async fn hand_over_shared(&self, brand: &Brand, view: &Snapshot) -> Result<()> {
        self.lift(view.iter().filter(|copy| brand.is_on(copy))).await
    }

    /// On the target: hands a unit to the controllers. The Clusters go last, each losing its
    /// marks in the write that unpauses it, since a class patch can read annotations.
    pub async fn resume(&self, record: &UnitRecord, brand: &Brand, view: &Snapshot) -> Result<()> {
        let brand = brand.unit(&record.name);
        self.lift(view.iter().filter(|copy| brand.is_on(copy) && !copy.is(CLUSTER))).await?;
        let clusters = view.of(CLUSTER).filter_map(|cluster| {
            let recorded = record.clusters.get(&cluster.key.name)?;
            (recorded.copy_uid == cluster.uid()).then(|| self.lift_one(cluster, &recorded.pause_managers))
        });
        try_join_all(clusters).await.map(drop)
    }
}

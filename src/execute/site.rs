//! One side of a move, and what can be done there without the other.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;

use super::End;
use super::lifting::{lift, lift_one};
use crate::api::Api;
use crate::check::admission::Admission;
use crate::discover::{Focus, Viewer};
use crate::journal::{Header, Journal, UnitRecord};
use crate::model::capi::{self, CLUSTER, HEALTH_CHECK};
use crate::model::marks::{self, Brand};
use crate::model::{Kind, Object, Snapshot};
use crate::plan::{Pins, Plan};

pub struct Site<'a> {
    pub api: Arc<Api>,
    pub journal: &'a Journal,
    pub admission: &'a Admission,
    pub namespace: String,
    pub viewer: Viewer,
    pub everything: Focus,
    pub pins: Pins,
}

impl<'a> Site<'a> {
    pub fn new(end: End<'a>, namespace: &str, kinds: BTreeSet<Arc<Kind>>, pins: &Pins) -> Self {
        end.api.keep_native(&pins.shared);
        Self {
            pins: pins.clone(),
            api: end.api.clone(),
            journal: end.journal,
            admission: end.admission,
            namespace: namespace.into(),
            viewer: Viewer::new(
                end.api.clone(),
                namespace,
                pins.units.keys().chain(&pins.bystanders).cloned().collect(),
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

    /// On the source: puts the pause of a unit's Clusters back as it was.
    pub async fn unpause(&self, record: &UnitRecord) -> Result<()> {
        let kind = self.cluster_kind()?;
        let unpause = record.clusters.iter().map(async |(name, recorded)| {
            match self.api.get(kind, &kind.key(&self.namespace, name)).await? {
                Some(cluster) if cluster.uid() == recorded.uid => {
                    lift_one(&self.api, &cluster, &recorded.pause_managers).await
                }
                _ => Ok(()),
            }
        });
        try_join_all(unpause).await.map(drop)
    }

    /// On the source: lets the shared objects that are still there run again.
    pub async fn free_shared(&self, header: &Header) -> Result<()> {
        let view = self.viewer.view(&self.everything).await?;
        lift(&self.api, header.shared.iter().filter_map(|key| view.get(key))).await
    }

    /// On the target: how many objects of a unit there are. A later run compares it with the record.
    pub fn count_copies(&self, view: &Snapshot, unit: &str) -> usize {
        let members = Plan::new(view, &self.namespace, &[], &self.pins).unit(unit).members;
        members.iter().filter(|member| !member.is_terminating()).count()
    }

    /// On the target: makes the shared copies the target's own.
    pub async fn hand_over_shared(&self, brand: &Brand, view: &Snapshot) -> Result<()> {
        let is_held =
            |found: &Object| self.pins.shared.contains(&found.key) && found.annotation(marks::COPY).is_none();
        lift(&self.api, view.iter().filter(|copy| brand.is_on(copy) || is_held(copy))).await
    }

    /// On the target: hands a unit to the controllers. The Clusters go last, each losing its
    /// marks in the write that unpauses it, since a class patch can read annotations.
    pub async fn resume(
        &self,
        record: &UnitRecord,
        brand: &Brand,
        view: &Snapshot,
        hold: bool,
    ) -> Result<()> {
        let brand = brand.unit(&record.name);
        lift(&self.api, view.iter().filter(|copy| brand.is_on(copy) && !copy.is(CLUSTER))).await?;
        // A target that cannot reach the workload cluster sees no Nodes, and would replace them all.
        let is_exposed = |check: &&Object| {
            let recorded = capi::cluster_name(check).and_then(|name| record.clusters.get(name));
            hold && recorded.is_some_and(|recorded| !recorded.baseline.paused)
        };
        try_join_all(view.of(HEALTH_CHECK).filter(is_exposed).map(|check| self.api.edit(check, marks::hold)))
            .await?;
        let clusters = view.of(CLUSTER).filter_map(|cluster| {
            let recorded = record.clusters.get(&cluster.key.name)?;
            (recorded.copy_uid == cluster.uid())
                .then(|| lift_one(&self.api, cluster, &recorded.pause_managers))
        });
        try_join_all(clusters).await.map(drop)
    }
}

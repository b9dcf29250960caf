//! The first look at the target: what it offers, and what is in the way.

use std::collections::{BTreeMap, BTreeSet};

use std::sync::Arc;

use anyhow::Result;
use futures::future::join_all;

use super::lister::{Lister, Listing};
use super::{Denied, inventory, kinds};
use crate::api::{Api, Labels};
use crate::model::{Catalog, Object, Snapshot};
use crate::plan::Plan;

#[derive(Default)]
pub struct Target {
    pub catalog: Catalog,
    pub inventory: Option<Vec<Object>>,
    /// Its objects of the plan's kinds.
    pub snapshot: Snapshot,
    /// Each namespace that the plan needs, and whether the target has it.
    pub namespaces: BTreeMap<String, Option<Object>>,
    pub denied: Denied,
}

impl Target {
    /// Reads what does not depend on the plan, so that it can run beside the source's listing.
    pub async fn read(api: &Api) -> Result<Self> {
        let mut denied = Denied::default();
        let (catalog, inventory) = tokio::join!(kinds::movable(api), inventory(api));
        let (catalog, inventory) = (denied.or_empty(catalog)?, denied.or_empty(inventory)?);
        Ok(Self { catalog, inventory, snapshot: Snapshot::default(), namespaces: BTreeMap::new(), denied })
    }

    pub async fn read_for(&mut self, api: &Arc<Api>, namespace: &str, plan: &Plan) -> Result<()> {
        let unlabelled = plan.kinds().into_iter().filter(|kind| self.catalog.definition(kind).is_none());
        for read in join_all(unlabelled.map(async |kind| kinds::define(api, &kind).await)).await {
            self.catalog.extend(self.denied.or_empty(read)?);
        }

        let served: Vec<_> = plan.kinds().into_iter().filter(|kind| self.catalog.serves(kind)).collect();
        let outside = |object: &&Object| object.kind.namespaced && object.key.namespace != namespace;
        let outside: Vec<_> = plan.objects().filter(outside).collect();
        let namespaces: BTreeSet<_> =
            outside.iter().map(|o| o.key.namespace.as_str()).chain([namespace]).collect();
        let lister = Lister::new(api, namespace);
        let (listings, reads, states) = tokio::join!(
            join_all(served.iter().map(|kind| lister.list(kind, &Labels::Any))),
            join_all(outside.iter().filter(|o| served.contains(&o.kind)).map(|o| api.get(&o.kind, &o.key))),
            join_all(namespaces.iter().map(|name| super::namespace(api, name))),
        );
        let listings = listings.into_iter().map(|listing| self.denied.or_empty(listing));
        let Listing { objects, mut outlines } = listings.collect::<Result<_, _>>()?;
        self.snapshot.extend(objects);
        let planned: BTreeSet<_> = plan.objects().map(|object| &object.key).collect();
        let completed = lister.complete(&mut self.snapshot, &mut outlines, |key| planned.contains(key)).await;
        self.denied.or_empty(completed)?;
        for read in reads {
            self.snapshot.extend(self.denied.or_empty(read)?);
        }
        for (name, state) in namespaces.into_iter().zip(states) {
            self.namespaces.insert(name.into(), self.denied.or_empty(state)?);
        }
        Ok(())
    }

    pub fn missing_namespaces(&self) -> impl Iterator<Item = &String> {
        self.namespaces.iter().filter(|(_, state)| state.is_none()).map(|(name, _)| name)
    }
}

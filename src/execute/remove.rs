//! Deletes objects so that no controller runs its deletion logic: the source's in a release,
//! and the target's in an undo.

use std::collections::HashSet;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::Site;
use super::schedule::in_order;
use crate::api::Fault;
use crate::model::capi::{self, CLUSTER};
use crate::model::content::same_essence;
use crate::model::{Key, Object, Snapshot, marks};
use crate::plan::Order;

const ATTEMPTS: usize = 40;
/// Lost races with a controller that puts its finalizer back, before it is trusted to pause.
const RACES: usize = 3;

#[derive(Debug, thiserror::Error)]
#[error("{0} changed since it was last read")]
struct Changed(Key);

impl Site<'_> {
    /// Marks objects as about to be deleted. Their finalizers go in the same write, which
    /// saves one later wherever no controller puts them back. A Cluster whose spec has changed
    /// is left unmarked, for the caller's next look.
    pub async fn doom(&self, unit: &str, objects: &[Object]) -> Result<Vec<Option<Object>>> {
        let doom = |seen: &Object, now: &Object| {
            let mut patch = marks::doom(now, unit)?;
            if now.is(CLUSTER) {
                return (now.generation() == seen.generation()).then_some(patch);
            }
            // A shared object may yet turn out to be needed here.
            if !now.is_terminating() && !unit.is_empty() {
                patch["metadata"]["finalizers"] = Value::Null;
            }
            Some(patch)
        };
        Ok(try_join_all(objects.iter().map(|seen| self.api.edit(seen, move |now| doom(seen, now)))).await?)
    }

    /// Deletes `objects`, dependents first, and frees whatever else in `view` they own.
    /// Returns false, having deleted only some, if one is no longer as the caller saw it.
    pub async fn remove(&self, unit: &str, objects: &[Object], view: &Snapshot) -> Result<bool> {
        let doomed = self.doom(unit, objects).await?;
        self.detach_from(objects, view).await?;
        let order = Order::of_deletion(objects);
        let deleted = in_order(&order, async |index| match &doomed[index] {
            Some(current) => self.delete(unit, &objects[index], current.clone()).await,
            None => Ok(()),
        });
        match deleted.await {
            Err(error) if error.is::<Changed>() => {
                tracing::info!("{error} on the {}; looking again", self.api.side);
                self.api.drain().await;
                Ok(false)
            }
            deleted => deleted.map(|()| true),
        }
    }

    async fn detach_from(&self, owners: &[Object], view: &Snapshot) -> Result<()> {
        let going: HashSet<_> = owners.iter().map(Object::uid).collect();
        let detach = |now: &Object| {
            let kept: Vec<_> =
                now.owners().filter(|owner| !going.contains(owner.uid())).map(|owner| owner.0).collect();
            (kept.len() < now.owners().count()).then(|| json!({ "metadata": { "ownerReferences": kept } }))
        };
        let staying = view.iter().filter(|object| !going.contains(object.uid()) && detach(object).is_some());
        try_join_all(staying.map(|object| self.api.edit(object, detach))).await?;
        Ok(())
    }

    /// A controller that honours the pause may see its object terminate, since the same version
    /// tells it to keep still. Any other never does: its finalizer is off before the delete.
    async fn delete(&self, unit: &str, seen: &Object, mut current: Object) -> Result<()> {
        let strip =
            |now: &Object| now.finalizers().next().map(|_| json!({ "metadata": { "finalizers": null } }));
        let mut races = 0;
        for _ in 0..ATTEMPTS {
            if !same_essence(seen, &current) {
                bail!(Changed(seen.key.clone()));
            }
            let honours_pause = capi::condition(&current, "Paused").is_some()
                || (races >= RACES && current.must_honour_pause());
            let next = if marks::doom(&current, unit).is_some() {
                self.api.edit(&current, |now| marks::doom(now, unit)).await?
            } else if strip(&current).is_some() && current.is_terminating() {
                self.api.edit(&current, strip).await?.filter(|left| strip(left).is_some())
            } else if strip(&current).is_some() && !honours_pause {
                races += 1;
                self.api.edit(&current, strip).await?
            } else {
                match self.api.delete(&current).await {
                    Err(error) if error.fault == Fault::Conflict => self.api.refresh(&current).await?,
                    left => left?,
                }
            };
            let Some(next) = next else { return Ok(()) };
            current = next;
        }
        bail!(
            "{} keeps changing on the {}, or its finalizer keeps coming back; stop its controller",
            seen.key,
            self.api.side
        )
    }
}

//! Deletes objects so that no controller runs its deletion logic: the originals in a release,
//! and the copies in an undo.

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};
use tracing::info;

use super::context::Site;
use super::ordered::in_order;
use super::writes::Reply;
use super::{CATCH_UP, POLL, dependents};
use crate::api::{Api, Error, Fault};
use crate::check::fence::{Cover, may_be_seen_terminating};
use crate::model::capi::CLUSTER;
use crate::model::content::same_essence;
use crate::model::marks::{self, Group};
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, finalizers};
use crate::plan::Order;
use crate::sync::try_all;

const ATTEMPTS: usize = 40;

#[derive(Debug, thiserror::Error)]
#[error("{0} changed since it was last read")]
struct Changed(Key);

/// Marks objects for deletion, and returns those that are still there.
pub async fn mark(site: &Site<'_>, group: Group<'_>, objects: &[Object]) -> Result<Vec<Object>> {
    let marked = try_all(objects.iter().map(|seen| mark_one(site, group, seen))).await?;
    Ok(marked.into_iter().flatten().collect())
}

/// Marks an object behind the fence, and returns it if it is still there.
///
/// Two are left unmarked, for the caller's next look: a Cluster whose spec has changed, as it may
/// have been unpaused, and a copy that another move has come to use.
pub async fn mark_one(site: &Site<'_>, group: Group<'_>, seen: &Object) -> Result<Option<Object>> {
    site.fence.await_everywhere().await?;
    let patch = |now: &Object| {
        let is_edited = now.is(CLUSTER) && now.generation() != seen.generation();
        if is_edited || is_claimed(seen, now) { None } else { marks::for_deletion(now, group) }
    };
    Ok(site.api.edit(seen, patch).await?)
}

fn is_claimed(seen: &Object, now: &Object) -> bool {
    seen.annotation(marks::COPY) != now.annotation(marks::COPY)
}

pub fn are_marked(group: Group, objects: &[Object]) -> bool {
    objects.iter().all(|object| marks::for_deletion(object, group).is_none())
}

/// Deletes `objects`, dependents first, and frees whatever else in `view` they own. If one has changed, it and those
/// after it are still there.
pub async fn remove(site: &Site<'_>, group: Group<'_>, objects: &[Object], view: &Snapshot) -> Result<Reply> {
    if objects.is_empty() {
        return Ok(Reply::Landed);
    }
    let marked = mark(site, group, objects).await?;
    if !are_marked(group, &marked) {
        return Ok(Reply::Overtaken);
    }
    let cover = site.fence.await_everywhere().await?;
    let detach = |dependent| site.api.edit(dependent, |now| dependents::detach(now, objects));
    try_all(dependents::of(objects, view).into_iter().map(detach)).await?;
    if cover == Cover::Unfenced {
        dependents::free_unseen(site, objects, view).await?;
    }
    site.removed.note(objects.iter().map(|object| &object.key));
    let (marked, order) = (Snapshot::from_iter(marked), Order::of_deletion(objects));
    let deleted = in_order(&order, async |index| match marked.get(&objects[index].key) {
        Some(current) => delete(site.api, group, cover, &objects[index], current.clone()).await,
        None => Ok(()),
    });
    match deleted.await.map_err(anyhow::Error::downcast::<Changed>) {
        Ok(()) => Ok(Reply::Landed),
        Err(Ok(changed)) => {
            info!("{changed} on the {}; looking again", site.api.side);
            site.api.client.drain().await;
            Ok(Reply::Overtaken)
        }
        Err(Err(error)) => Err(error),
    }
}

/// A pool's webhook counts its addresses from a cache, which may still hold those just deleted.
async fn delete_once_unused(api: &Api, object: &Object) -> Result<Option<Object>, Error> {
    let started = Instant::now();
    loop {
        match api.delete(object).await {
            Err(Error { fault: Fault::Rejected(_), .. })
                if object.has(Trait::DeletableOnceUnused) && started.elapsed() < CATCH_UP =>
            {
                sleep(POLL).await
            }
            outcome => return outcome,
        }
    }
}

/// The delete names the version that had no finalizer. So one that comes back makes it fail, and
/// its controller never sees the object terminate.
async fn delete(api: &Api, group: Group<'_>, cover: Cover, seen: &Object, mut current: Object) -> Result<()> {
    let (known, mut races) = (finalizers::of([seen]), 0);
    for _ in 0..ATTEMPTS {
        let has_new_finalizer = finalizers::of([&current]).iter().any(|name| !known.contains(name));
        let is_unmarked = marks::for_deletion(&current, group).is_some();
        if !same_essence(seen, &current) || has_new_finalizer || is_unmarked {
            bail!(Changed(seen.key.clone()));
        }
        let has_finalizer = |object: &Object| object.finalizers().next().is_some();
        let strip =
            |now: &Object| if marks::deleted_with(now).is_some() { finalizers::take(now) } else { None };
        let next = if has_finalizer(&current) && current.is_terminating() {
            api.edit(&current, strip).await?.filter(has_finalizer)
        } else if has_finalizer(&current) && !may_be_seen_terminating(&current, group, cover, races) {
            races += 1;
            if cover == Cover::Fenced {
                sleep(POLL).await;
            }
            api.edit(&current, strip).await?
        } else {
            match delete_once_unused(api, &current).await {
                Err(error) if error.fault == Fault::Conflict => api.refresh(&current).await?,
                left => left?,
            }
        };
        let Some(next) = next else { return Ok(()) };
        current = next;
    }
    let remedy = match cover {
        Cover::Fenced => "check that every API server applies admission policies",
        Cover::Unfenced => {
            "grant templates/rbac-fence.yaml (Kubernetes 1.30 or later) so that capi-move can block the finalizer"
        }
    };
    bail!(
        "{} keeps changing on the {}, or its finalizer keeps coming back. It was not deleted, because its controller might \
         destroy the real server or cloud resource. Scale that controller to 0, or {remedy}. Then run this again",
        seen.key,
        api.side
    )
}

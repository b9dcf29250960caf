//! What does a delete take? Only the object named: whatever it owns is detached, and named if nobody knew of it.
//!
//! A dependent can be born after the last look, or be of a kind that no look lists. Behind the fence the garbage
//! collector cannot take it, so every kind is listed once, before the fence comes down. With no fence they are listed
//! before the deletes, and one that is born after that is lost.

use std::collections::HashSet;
use std::sync::Mutex;

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::context::Site;
use crate::check::interference;
use crate::discover::others;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Owner, Snapshot, marks};
use crate::sync::Locked;

/// What this run, or an earlier one, may have deleted from a side since its fence was raised.
#[derive(Default)]
pub struct Removed(Mutex<HashSet<Key>>);

impl Removed {
    pub fn note<'k>(&self, keys: impl IntoIterator<Item = &'k Key>) {
        self.0.locked().extend(keys.into_iter().cloned());
    }
}

/// The objects of `view` that stay, and that the garbage collector would take with `owners`.
pub fn of<'o>(owners: &[Object], view: &'o Snapshot) -> Vec<&'o Object> {
    let going: HashSet<_> = owners.iter().map(Object::uid).collect();
    let is_orphaned = |object: &&Object| {
        !going.contains(object.uid()) && object.owners().any(|owner| going.contains(owner.uid()))
    };
    view.iter().filter(is_orphaned).collect()
}

/// The patch that drops an object's references to `owners`.
pub fn detach(object: &Object, owners: &[Object]) -> Option<Value> {
    without_owners(object, |uid| owners.iter().any(|going| going.uid() == uid))
}

fn without_owners(object: &Object, is_going: impl Fn(&str) -> bool) -> Option<Value> {
    let stays = |reference: &&Value| !is_going(Owner::of(reference).uid());
    let kept: Vec<_> = object.owner_references().iter().filter(stays).collect();
    (kept.len() < object.owners().count()).then(|| json!({ "metadata": { "ownerReferences": kept } }))
}

/// Before `owners` are deleted with no fence: frees what they own and `view` does not have.
pub async fn free_unseen(site: &Site<'_>, owners: &[Object], view: &Snapshot) -> Result<()> {
    let everything = others::everything(site.api, &site.namespace, &site.session.table).await?;
    let going: HashSet<_> = owners.iter().map(Object::uid).collect();
    let mut unseen = of(owners, &everything);
    unseen.retain(|object| view.get(&object.key).is_none() && !object.has(Trait::MadeOnSight));
    try_join_all(unseen.into_iter().map(|object| free(site, object, &going))).await?;
    Ok(())
}

/// Before the fence comes down: frees each object that it has kept from the garbage collector.
pub async fn free_orphans(site: &Site<'_>) -> Result<()> {
    let removed = site.removed.0.locked().clone();
    if removed.is_empty() || !site.fence.may_stand() || site.survey.is_lost() {
        return Ok(());
    }
    let everything = others::everything(site.api, &site.namespace, &site.session.table).await?;
    let present: HashSet<_> = everything.iter().map(Object::uid).collect();
    let (mut orphans, mut gone) = (Vec::new(), HashSet::new());
    for object in everything.iter() {
        if removed.contains(&object.key) && marks::deleted_with(object).is_some()
            || object.has(Trait::MadeOnSight)
        {
            continue;
        }
        for owner in object.owners().filter(|owner| !present.contains(owner.uid())) {
            if gone.contains(owner.uid()) || was_removed(site, owner, &removed).await? {
                gone.insert(owner.uid());
                orphans.push(object);
            }
        }
    }
    orphans.dedup_by_key(|object| object.uid());
    try_join_all(orphans.into_iter().map(|object| free(site, object, &gone))).await?;
    Ok(())
}

/// It asks the server, since an owner may also be missing from the listing because its kind could not be listed.
async fn was_removed(site: &Site<'_>, owner: Owner<'_>, removed: &HashSet<Key>) -> Result<bool> {
    let Some(key) = removed.get(&owner.key(&site.namespace)).or_else(|| removed.get(&owner.key(""))) else {
        return Ok(false);
    };
    let Some(kind) = site.everything.kinds.iter().find(|kind| kind.has(key)) else { return Ok(false) };
    Ok(site.api.get(kind, key).await?.is_none_or(|found| found.uid() != owner.uid()))
}

async fn free(site: &Site<'_>, object: &Object, owners: &HashSet<&str>) -> Result<()> {
    let Some(owner) = object.owners().find(|owner| owners.contains(owner.uid())) else { return Ok(()) };
    let freed = site.api.edit(object, |now| without_owners(now, |uid| owners.contains(uid))).await?;
    if freed.is_some() {
        site.session.outcomes.note_named([&object.key]);
        site.session.recorder.finding(interference::detached(object, owner, site.api.side));
    }
    Ok(())
}

//! What a standby adds to a held restore: its copies were made from an earlier generation, and have to follow.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::context::Context;
use super::job::Job;
use super::remove;
use super::writes::Reply;
use crate::check::{Check, Finding};
use crate::discover::probes::refused_deletes;
use crate::model::digest::short;
use crate::model::marks::{self, Group};
use crate::model::rules::Trait;
use crate::model::{Key, Object, content, status};
use crate::plan::{Plan, Unit};
use crate::protocol::{Stage, State, UnitRecord};
use crate::sync::try_all;

pub fn digest(unit: &Unit) -> String {
    short(&String::from_iter(unit.members.iter().map(|member| short(&member.json().to_string()))))
}

/// Whether the copies that `record` tells of were made of another state of the unit.
fn is_outdated(record: &UnitRecord, unit: &Unit) -> bool {
    record.state == State::Started && record.content.as_ref().is_some_and(|content| *content != digest(unit))
}

/// Whether a restore's `record` says that the target has all of the unit, paused, and as it is wanted now.
pub fn is_held(record: &UnitRecord, unit: &Unit) -> bool {
    record.stage() == Stage::Confirmed && !is_outdated(record, unit)
}

/// Whether the unit has to be copied again. Once a failover has begun, what is missing its operator may have removed.
pub(super) fn is_due(cx: &Context, job: &Job) -> bool {
    let record = &job.record;
    let lacks_a_copy = || job.unit.members.iter().any(|member| job.target.get(&member.key).is_none());
    let is_damaged = cx.repairs && record.state == State::Started && record.objects > 0 && lacks_a_copy();
    !job.unit.members.is_empty() && (is_damaged || is_outdated(record, &job.unit))
}

/// A webhook may refuse an update and accept a create. Cluster API's refuses a new version for a Cluster with no status.
pub(super) fn may_start_over(cx: &Context, job: &Job, error: &anyhow::Error) -> bool {
    let is_rejection =
        error.downcast_ref().is_some_and(|finding: &Finding| finding.check == Check::TargetAccepts);
    is_rejection && cx.repairs && !job.copies.is_empty()
}

/// The unit's copies that have to go before the next copy pass. Only what a run has meant to copy is ever among them.
pub(super) fn stale_copies(job: &Job) -> Vec<Object> {
    let Some(inventory) = job.record.inventory.as_ref().filter(|_| job.record.content.is_some()) else {
        return Vec::new();
    };
    let saved: HashMap<_, _> = job.objects().map(|object| (&object.key, object)).collect();
    let is_stale = |copy: &&Object| {
        inventory.members().contains(&copy.key)
            && saved.get(&copy.key).is_none_or(|saved| must_be_replaced(saved, copy))
    };
    job.copies.iter().filter(is_stale).cloned().collect()
}

/// Webhooks let no template change, and a copy pass never overwrites a status.
fn cannot_be_updated(saved: &Object) -> bool {
    saved.key.is_template() || saved.at("/immutable") == true || status::is_carried(saved)
}

fn must_be_replaced(saved: &Object, copy: &Object) -> bool {
    cannot_be_updated(saved)
        && (!content::essential_difference(saved, copy).lost.is_empty()
            || (status::is_carried(saved) && status::to_carry(saved) != status::to_carry(copy)))
}

/// The units that have to go whole: their Clusters have gone, or a member now belongs elsewhere, as a host that was freed.
pub fn withdrawn_units(mut records: Vec<UnitRecord>, wanted: &Plan) -> Vec<UnitRecord> {
    let mut homes: HashMap<_, _> = wanted.shared_objects().map(|object| (&object.key, "")).collect();
    for unit in &wanted.units {
        homes.extend(unit.members.iter().map(|member| (&member.key, unit.name.as_str())));
    }
    records.retain(|record| {
        let unit = wanted.unit(&record.name);
        let recorded = BTreeSet::from_iter(record.clusters.values().map(|cluster| cluster.uid.as_str()));
        let mut members = record.inventory.iter().flat_map(|inventory| inventory.members());
        recorded != unit.clusters().map(Object::uid).collect()
            || members.any(|key| homes.get(key).is_some_and(|home| *home != record.name))
    });
    records
}

/// Removes the shared copies that `wanted` no longer shares, or that have to be made anew. Returns the keys of those.
pub(super) async fn withdraw_shared(cx: &Context<'_>, wanted: &Plan) -> Result<BTreeSet<Key>> {
    let site = &cx.target()?.site;
    let saved: HashMap<_, _> = wanted.shared_objects().map(|object| (&object.key, object)).collect();
    let mut keys: BTreeSet<_> = cx.header.shared.clone();
    keys.retain(|key| saved.get(key).is_none_or(|saved| cannot_be_updated(saved)));
    let kind_of = |key: &Key| site.everything.kinds.iter().find(|kind| kind.has(key));
    let reads = keys.iter().filter_map(|key| Some(site.api.get(kind_of(key)?, key)));
    let mut copies: Vec<_> = try_all(reads).await?.into_iter().flatten().collect();
    // A class's templates are many, and the mark spares comparing what the target's webhooks have defaulted.
    let is_current = |copy: &Object| {
        saved.get(&copy.key).is_some_and(|saved| {
            let has_same_status = !status::is_carried(saved) || !must_be_replaced(saved, copy);
            copy.annotation(marks::DIGEST) == Some(&content::digest(saved)) && has_same_status
        })
    };
    for copy in copies.extract_if(.., |copy| is_current(copy)) {
        keys.remove(&copy.key);
    }
    copies.retain(|copy| cx.move_id.is_on(copy));

    // Another namespace's standby copies may still need one, and a Cluster its class until this run has changed it.
    let held_by_others: Vec<_> = copies.extract_if(.., |copy| cx.move_id.leave(copy).is_some()).collect();
    try_all(held_by_others.iter().map(|copy| site.api.edit(copy, |now| cx.move_id.leave(now)))).await?;
    let guarded = copies.iter().filter(|copy| copy.has(Trait::DeletableOnceUnused)).cloned().collect();
    for (in_use, _) in refused_deletes(site.api, guarded).await? {
        copies.retain(|copy| copy.key != in_use.key);
        keys.remove(&in_use.key);
    }
    if !copies.is_empty() {
        let removal = remove::remove(site, Group::Shared, &copies, &*site.view().await?).await?;
        anyhow::ensure!(
            removal == Reply::Landed,
            "something else writes to the shared objects on the target"
        );
    }
    Ok(keys)
}

//! References that point nowhere, and pools that a move would cut in two.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Check, Finding};
use crate::model::capi::CLUSTER_CLASS;
use crate::model::content::some_of;
use crate::model::references::Link;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, marks};
use crate::plan::{POOL_IN_USE, Pins, Plan};

/// A required object that is not there.
pub struct Missing<'a> {
    pub key: &'a Key,
    pub needed_by: Vec<&'a Key>,
}

impl Missing<'_> {
    /// `place` is where it was looked for.
    pub fn finding(&self, place: &str, remedy: &str) -> Finding {
        let message =
            format!("is needed by {}, and is not among the objects of {place}", some_of(&self.needed_by));
        Check::Reference.error(message, remedy).about(self.key)
    }
}

/// What the plan's objects require and `snapshot` lacks.
pub fn missing<'a>(plan: &'a Plan, snapshot: &Snapshot) -> Vec<Missing<'a>> {
    let owns_namesake = |object: &Object, link: &Link| {
        let is_it = |other: &&Object| other.key.cluster_scoped() == link.key.cluster_scoped();
        !object.kind.namespaced
            && snapshot.iter().filter(is_it).flat_map(Object::owners).any(|owner| owner.uid() == object.uid())
    };
    // A class's template may name a placeholder, such as `replace_me`, which a patch replaces.
    // Each Cluster's own copy of the template has the real name, and is checked.
    let named_by_class: HashSet<_> =
        snapshot.of(CLUSTER_CLASS).flat_map(Object::links).map(|link| &link.key).collect();
    let is_class_template = |object: &Object| {
        object.key.is_template()
            && (named_by_class.contains(&object.key)
                || object.owners().any(|owner| owner.key("").is(CLUSTER_CLASS)))
    };
    let mut referrers: BTreeMap<&Key, Vec<&Key>> = BTreeMap::new();
    for object in plan.objects().filter(|object| !is_class_template(object)) {
        let is_missing = |link: &&Link| link.required && snapshot.referent(&link.key).is_none();
        for link in object.links().iter().filter(is_missing).filter(|link| !owns_namesake(object, link)) {
            referrers.entry(&link.key).or_default().push(&object.key);
        }
    }
    let missing = |(key, mut needed_by): (_, Vec<_>)| {
        needed_by.dedup();
        Missing { key, needed_by }
    };
    referrers.into_iter().map(missing).collect()
}

pub fn missing_on_source(plan: &Plan, source: &Snapshot) -> Vec<Finding> {
    let finding = |missing: &Missing| missing.finding("the source", "restore it, or correct the reference");
    missing(plan, source).iter().map(finding).collect()
}

/// A chosen Cluster takes its whole unit along, which the user must ask for.
pub fn parted_units(plan: &Plan, pins: &Pins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for unit in &plan.units {
        let (chosen, others): (Vec<_>, Vec<_>) =
            unit.clusters().map(|cluster| &cluster.key.name).partition(|name| pins.takes(name));
        if !others.is_empty() {
            let pools: BTreeSet<_> = unit.members.iter().flat_map(Object::pools).collect();
            let tie = if pools.is_empty() {
                "one owns the other".into()
            } else {
                format!("they allocate from {}", some_of(pools))
            };
            let message =
                format!("Cluster {} cannot be parted from {}: {tie}", some_of(chosen), some_of(others));
            findings.push(Check::SplitPool.error(message, "move them together").unskippable());
        }
    }
    findings
}

/// Two management clusters that each know only some of a pool's addresses hand out the others.
pub fn split_pools<'a>(plan: &Plan, claims: impl Iterator<Item = &'a Object>) -> Vec<Finding> {
    let leaving: HashSet<_> = plan.leaving().map(|object| &object.key).collect();
    let global: HashSet<_> =
        plan.objects().filter(|o| !o.kind.namespaced).map(|object| &object.key).collect();
    let identify =
        |pool: &Key| Some(pool.cluster_scoped()).filter(|key| global.contains(key)).unwrap_or(pool.clone());
    let members = plan.units.iter().flat_map(|unit| &unit.members);
    let mut moving: HashSet<_> = members.flat_map(Object::pools).map(identify).collect();
    moving.extend(plan.leaving().filter(|object| object.has(Trait::Exclusive)).map(|pool| pool.key.clone()));
    // A unit that an earlier run has committed is no longer in the plan, and its claims are leaving too.
    let stays = |claim: &&Object| !leaving.contains(&claim.key) && marks::doomed_with(claim).is_none();
    let mut staying: BTreeMap<Key, Vec<&Key>> = BTreeMap::new();
    for claim in claims.filter(stays) {
        for pool in claim.pools().map(identify).filter(|pool| moving.contains(pool)) {
            staying.entry(pool).or_default().push(&claim.key);
        }
    }
    let named = plan
        .shared
        .iter()
        .filter(|shared| shared.kept == Some(POOL_IN_USE) && moving.contains(&shared.object.key));
    for pool in named.map(|shared| &shared.object.key) {
        let users = plan
            .staying
            .iter()
            .flat_map(|unit| &unit.members)
            .filter(|user| user.links().iter().any(|link| &link.key == pool));
        staying.entry(pool.clone()).or_insert_with(|| users.map(|user| &user.key).collect());
    }
    let finding = |(pool, claims): (Key, Vec<&Key>)| {
        let message = format!(
            "would be split: the source goes on using it for [{}], so an address may be handed out twice",
            some_of(claims)
        );
        Check::SplitPool.error(message, "give each side a range of its own first").about(&pool)
    };
    staying.into_iter().map(finding).collect()
}

//! References that point nowhere, and pools that a move would cut in two.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER_CLASS, MACHINE};
use crate::model::content::some_of;
use crate::model::guesses::Names;
use crate::model::references::Link;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, marks};
use crate::plan::{Kept, Pins, Plan};

/// What the plan's objects require and `snapshot` lacks, each with those that require it.
pub(super) fn missing<'a>(plan: &'a Plan, snapshot: &Snapshot) -> BTreeMap<&'a Key, Vec<&'a Key>> {
    let owns_namesake = |object: &Object, link: &Link| {
        let is_it = |other: &&Object| other.key.cluster_scoped() == link.key.cluster_scoped();
        !object.kind.namespaced
            && snapshot.iter().filter(is_it).flat_map(Object::owners).any(|owner| owner.uid() == object.uid())
    };
    let mut idle = idle_templates(snapshot);
    idle.extend(plan.shared.iter().filter(|shared| shared.is_guessed).map(|shared| &shared.object.key));
    let mut referrers: BTreeMap<&Key, Vec<&Key>> = BTreeMap::new();
    for object in plan.objects().filter(|object| !idle.contains(&object.key)) {
        // A reference with no group is taken to be in its own, and the kind may be in another.
        let is_guessed = |link: &Link| {
            let names: Names = snapshot.iter().filter(|other| other.key.name == link.key.name).collect();
            names.guesses(object).any(|guess| link.at.as_ref() == Some(&guess.at))
        };
        let is_missing = |link: &&Link| {
            link.required
                && snapshot.referent(&link.key).is_none()
                && !has_booted(object, snapshot)
                && !is_guessed(link)
        };
        for link in object.links().iter().filter(is_missing).filter(|link| !owns_namesake(object, link)) {
            referrers.entry(&link.key).or_default().push(&object.key);
        }
    }
    for keys in referrers.values_mut() {
        keys.dedup();
    }
    referrers
}

/// The templates from which nothing is made as they stand. A class's may name a placeholder, such as
/// `replace_me`, which a patch replaces in each Cluster's copy. One that a rollout has left to an
/// emptied MachineSet may name a Secret that has since been deleted.
fn idle_templates(snapshot: &Snapshot) -> HashSet<&Key> {
    let (mut idle, mut used) = (HashSet::new(), HashSet::new());
    for object in snapshot.iter() {
        let templates = object.links().iter().map(|link| &link.key).filter(|key| key.is_template());
        if object.is(CLUSTER_CLASS) || capi::is_emptied_set(object) {
            idle.extend(templates);
        } else if !object.key.is_template() {
            used.extend(templates);
        } else if object.owners().any(|owner| owner.key("").is(CLUSTER_CLASS)) {
            idle.insert(&object.key);
        }
    }
    &idle - &used
}

/// Whether it is the bootstrap config of a Machine that has its data, so that its Secrets are not
/// read again. A MachinePool's are, for each new token.
fn has_booted(config: &Object, snapshot: &Snapshot) -> bool {
    let owners = config.owners().filter_map(|owner| snapshot.get(&owner.key(&config.key.namespace)));
    owners.filter(|owner| owner.is(MACHINE)).any(|machine| {
        let is_its_config =
            |link: &Link| link.key == config.key && link.at.as_deref() == Some("/spec/bootstrap/configRef");
        machine.at("/spec/bootstrap/dataSecretName").is_string() && machine.links().iter().any(is_its_config)
    })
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
    let stays = |claim: &&Object| !leaving.contains(&claim.key) && marks::deleted_with(claim).is_none();
    let mut staying: BTreeMap<Key, Vec<&Key>> = BTreeMap::new();
    for claim in claims.filter(stays) {
        for pool in claim.pools().map(identify).filter(|pool| moving.contains(pool)) {
            staying.entry(pool).or_default().push(&claim.key);
        }
    }
    let named = plan
        .shared
        .iter()
        .filter(|shared| shared.kept == Some(Kept::PoolInUse) && moving.contains(&shared.object.key));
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::capi::{DELETE_FOR_MOVE, MOVE_HIERARCHY};
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::{choosing, plan, plan_with, snapshot};

    fn reading(referrer: Object, secret: &str) -> Object {
        let file = json!({"contentFrom": {"secret": {"name": secret}}});
        referrer.with("/spec/files", json!([file, file]))
    }

    fn missing_among(objects: &[Object]) -> Vec<Finding> {
        let lacks = crate::check::wholeness::lacks(&plan(objects), &snapshot(objects));
        lacks.iter().map(|lack| lack.finding("the source", "remedy")).collect()
    }

    #[test]
    fn a_required_object_is_named_once_with_all_that_need_it() {
        let cluster = reading(object("Cluster", "a"), "there").with("/spec/secretName", "optional");
        let reader = |name| reading(object("BoxTemplate", name).owned_by(&cluster), "gone");
        assert_findings(
            missing_among(&[reader("x"), reader("y"), object("Secret", "there"), cluster.clone()]),
            &[
                "error reference: Secret fleet/gone is needed by BoxTemplate fleet/x, BoxTemplate fleet/y, and",
            ],
        );
    }

    #[test]
    fn nothing_is_required_by_an_object_that_is_only_guessed() {
        let cluster = object("Cluster", "a");
        let user = of_group("boxes.test", "Box", "b").owned_by(&cluster).with("/spec/templateName", "t");
        let objects =
            [cluster, user, reading(of_group("infrastructure.cluster.x-k8s.io", "BoxTemplate", "t"), "gone")];
        assert_eq!(plan(&objects).shared.len(), 1);
        assert_findings(missing_among(&objects), &[]);
    }

    #[test]
    fn of_all_under_a_class_only_a_template_may_name_a_placeholder() {
        let class = object("ClusterClass", "class");
        let naming = class.with("/spec/ref", json!({"kind": "BoxTemplate", "name": "box"}));
        let template = reading(object("BoxTemplate", "box"), "replace_me");
        assert_findings(missing_among(&[naming, template.clone()]), &[]);
        assert_findings(missing_among(&[template.owned_by(&class), class.clone()]), &[]);
        let other = reading(object("Box", "box").owned_by(&class), "gone");
        assert_findings(missing_among(&[other, class]), &["error reference: gone"]);
    }

    #[test]
    fn a_template_of_a_class_or_an_emptied_set_counts_only_while_something_else_uses_it() {
        let cluster = object("Cluster", "a");
        let naming = |user: Object| user.with("/spec/ref", json!({"kind": "BoxTemplate", "name": "box"}));
        let set = |name, replicas| {
            naming(object("MachineSet", name).owned_by(&cluster)).with("/spec/replicas", replicas)
        };
        let template = reading(object("BoxTemplate", "box").owned_by(&cluster), "gone");
        for idle in [naming(object("ClusterClass", "class")), set("old", 0)] {
            let objects = [set("new", 1), cluster.clone(), template.clone(), idle];
            assert_findings(missing_among(&objects[1..]), &[]);
            assert_findings(missing_among(&objects), &["error reference: gone is needed by BoxTemplate"]);
        }
    }

    #[test]
    fn a_bootstrap_config_needs_its_secrets_until_its_machine_has_its_data() {
        let cluster = object("Cluster", "a");
        for (kind, field, data, missed) in [
            ("Machine", "/spec/bootstrap/configRef", Some("data"), 0),
            ("Machine", "/spec/bootstrap/configRef", None, 1),
            ("Machine", "/spec/infrastructureRef", Some("data"), 1),
            ("MachinePool", "/spec/bootstrap/configRef", Some("data"), 1),
        ] {
            let owner = object(kind, "m").owned_by(&cluster).with("/spec/bootstrap/dataSecretName", data);
            let owner = owner.with(field, json!({"kind": "Config", "name": "c"}));
            let config = reading(object("Config", "c").owned_by(&owner), "gone");
            assert_eq!(missing_among(&[cluster.clone(), owner, config]).len(), missed, "{kind} {field}");
        }
    }

    #[test]
    fn a_cluster_scoped_object_may_own_its_secret_in_any_namespace() {
        for (kind, name, is_owned, missed) in [
            ("GlobalIdentity", "key", true, 0),
            ("GlobalIdentity", "key", false, 1),
            ("GlobalIdentity", "other", true, 1),
            ("Identity", "key", true, 1),
        ] {
            let identity = reading(object(kind, "id").labelled(MOVE_HIERARCHY, ""), "key");
            let secret = object("Secret", name).with("/metadata/namespace", "provider");
            let secret = secret.owned_by(if is_owned { &identity } else { &secret });
            assert_eq!(missing_among(&[identity, secret]).len(), missed, "{kind} {name} {is_owned}");
        }
    }

    fn claim(name: &str, kind: &str) -> Object {
        object("IPAddressClaim", name).with("/spec/poolRef", json!({"kind": kind, "name": "pool"}))
    }

    #[test]
    fn a_choice_that_parts_a_unit_is_refused_with_the_tie() {
        let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
        let parted = |objects: &[Object], pins: &Pins| parted_units(&plan_with(objects, pins), pins);
        let owning = [b.owned_by(&a), a.clone()];
        assert_findings(parted(&owning, &Pins::default()), &[]);
        assert_findings(
            parted(&owning, &choosing("a")),
            &["final split-pool: a cannot be parted from b: one owns"],
        );
        let pooling = [claim("x", "IPPool").owned_by(&a), claim("y", "IPPool").owned_by(&b), a, b];
        assert_findings(
            parted(&pooling, &choosing("a")),
            &["final split-pool: allocate from IPPool fleet/pool"],
        );
    }

    #[test]
    fn a_pool_is_split_by_a_claim_that_stays() {
        let cluster = object("Cluster", "a");
        let split = |kind: &str, other: Object| {
            let objects =
                [cluster.clone(), claim("own", kind).owned_by(&cluster), object(kind, "pool"), other];
            split_pools(&plan(&objects), objects.iter())
        };
        let (local, global) = ("InClusterIPPool", "GlobalInClusterIPPool");
        let far = |kind| claim("other", kind).with("/metadata/namespace", "far");
        assert_findings(
            split(local, claim("other", local)),
            &["error split-pool: [IPAddressClaim fleet/other]"],
        );
        assert_findings(split(global, far(global)), &["error split-pool: [IPAddressClaim far/other]"]);
        assert_findings(split(local, far(local)), &[]);
        assert_findings(split(local, claim("other", local).annotated(DELETE_FOR_MOVE, "capi-move/b")), &[]);
    }

    #[test]
    fn a_pool_is_split_by_a_cluster_that_stays_and_only_names_it() {
        let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
        let naming =
            json!([{"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "pool"}]);
        let user = |name, owner| {
            object("BoxTemplate", name).owned_by(owner).with("/spec/addressesFromPools", naming.clone())
        };
        let split = |own: Object| {
            let pool = object("InClusterIPPool", "pool").labelled(MOVE_HIERARCHY, "");
            let objects = [own, user("theirs", &b), pool, a.clone(), b.with("/spec/secretName", "s")];
            split_pools(&plan_with(&objects, &choosing("a")), objects.iter())
        };
        assert_findings(
            split(claim("own", "InClusterIPPool").owned_by(&a)),
            &["error split-pool: [BoxTemplate fleet/theirs]"],
        );
        assert_findings(split(user("own", &a)), &[]);
    }

    #[test]
    fn a_pool_that_moves_with_no_claim_is_split_by_one_that_stays() {
        let objects = [
            object("InClusterIPPool", "pool").labelled(MOVE_HIERARCHY, ""),
            claim("other", "InClusterIPPool"),
        ];
        assert_findings(split_pools(&plan(&objects), objects.iter()), &["error split-pool: fleet/other"]);
    }
}

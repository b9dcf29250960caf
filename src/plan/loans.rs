//! The Secrets, templates and identities that a move would delete, though something that stays owns or needs them.
//! A second copy of those does no harm, so they are kept.

use std::collections::{BTreeSet, HashSet};

use super::{Pins, Plan};
use crate::model::guesses::{self, Names};
use crate::model::rules::Trait;
use crate::model::{Key, Object, capi, marks};

/// `seen` is all that was read of the source.
pub fn of<'a>(plan: &Plan, pins: &Pins, seen: impl Iterator<Item = &'a Object>) -> BTreeSet<Key> {
    // What a unit consists of is settled once it has begun.
    let units = plan.units.iter().filter(|unit| pins.units.values().all(|begun| *begun != unit.name));
    let members = units.flat_map(|unit| &unit.members);
    let lendable: Vec<_> =
        members.chain(plan.leaving_shared()).filter(|object| may_be_lent(object)).collect();
    let names: Names = lendable.iter().copied().collect();
    let shared: HashSet<_> = plan.leaving_shared().map(|object| &object.key).collect();
    let leaving: HashSet<_> = plan.leaving().map(Object::uid).collect();
    let copied: HashSet<_> = plan.shared_objects().map(Object::uid).collect();

    let (mut lent, mut staying) = (BTreeSet::new(), HashSet::new());
    for user in seen.filter(|object| !leaving.contains(object.uid())) {
        let is_orphan =
            !copied.contains(user.uid()) && user.owners().any(|owner| leaving.contains(owner.uid()));
        if is_orphan || user.has(Trait::Left) || marks::deleted_with(user).is_some() {
            continue;
        }
        staying.insert(user.uid());
        // A Cluster's own Secret is kept only for another namespace. A tool beside the Cluster that reads its
        // kubeconfig would go on writing to the workload cluster from the source.
        let is_far = user.kind.namespaced && user.key.namespace != plan.namespace;
        let declared = user.links().iter().map(|link| &link.key);
        for key in declared.chain(names.guesses(user).map(|guess| &guess.referent.key)) {
            let is_lendable = names.called(&key.name).any(|object| &object.key == key);
            if is_lendable && (is_far || shared.contains(key)) {
                lent.insert(key.clone());
            }
        }
    }
    for object in lendable {
        // A Cluster's authorities and its kubeconfig leave with it, whoever has made them.
        let is_the_clusters = !shared.contains(&object.key) && capi::named_cluster(object).is_some();
        if !is_the_clusters && object.owners().any(|owner| staying.contains(owner.uid())) {
            lent.insert(object.key.clone());
        }
    }
    lent
}

/// For when other namespaces cannot be read. What is labelled to move belongs to no Cluster, so any may use it.
pub fn unseen(plan: &Plan) -> impl Iterator<Item = Key> {
    let labelled = plan.leaving_shared().filter(|object| object.moves_by_label() || object.moves_hierarchy());
    labelled.filter(|object| may_be_lent(object)).map(|object| object.key.clone())
}

fn may_be_lent(object: &Object) -> bool {
    guesses::is_only_read(object) && marks::deleted_with(object).is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::{fates_with, plan};

    #[test]
    fn what_a_staying_object_owns_or_needs_is_kept() {
        let (cluster, vault) = (object("Cluster", "a"), of_group("vault.test", "Sync", "v"));
        let (labelled, own) =
            (object("Secret", "s").labelled(capi::MOVE, ""), object("Secret", "s").owned_by(&cluster));
        let far =
            of_group("infrastructure.cluster.x-k8s.io", "BoxCluster", "b").with("/metadata/namespace", "far");
        let far = far.with("/spec/identityRef", json!({"kind": "Secret", "name": "s", "namespace": "fleet"}));
        let reader = vault.with("/spec/secretRef/name", "s");
        for (secret, user, fate) in [
            (labelled.clone(), &far, "s:kept"),
            (own.clone(), &far, "s:kept"),
            (labelled.clone(), &reader, "s:kept"),
            (own.clone(), &reader, "s:a"),
            (labelled.owned_by(&vault), &vault, "s:kept"),
            (own.owned_by(&vault), &vault, "s:kept"),
            (object("Secret", "a-ca").owned_by(&vault), &vault, "a-ca:a"),
            (labelled, &vault, "s:shared"),
        ] {
            let objects = [cluster.clone(), secret];
            let lent = of(&plan(&objects), &Pins::default(), objects.iter().chain([user]));
            let fates = fates_with(&objects, &[], &Pins { lent, ..Pins::default() });
            assert!(fates.contains(fate), "expected {fate} beside {}, and found {fates}", user.key);
        }
    }

    #[test]
    fn where_other_namespaces_cannot_be_read_only_what_is_labelled_is_kept() {
        let cluster = object("Cluster", "a");
        let own = object("Secret", "own").owned_by(&cluster).labelled(capi::MOVE, "");
        let plan = plan(&[object("Secret", "loose").labelled(capi::MOVE, ""), own, cluster]);
        assert_eq!(Vec::from_iter(unseen(&plan).map(|key| key.name)), ["loose"]);
    }
}

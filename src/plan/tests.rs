use serde_json::json;

use super::graph::Graph;
use super::samples::{choosing, fates, fates_with, plan_with};
use super::*;
use crate::model::capi::{DELETE_FOR_MOVE, MOVE, MOVE_HIERARCHY};
use crate::model::samples::{object, of_group};

#[test]
fn secrets_move_by_each_known_suffix_and_no_other() {
    for suffix in ["ca", "etcd", "sa", "proxy", "kubeconfig", "apiserver-etcd-client"] {
        let secret = object("Secret", &format!("a-b-{suffix}"));
        let others = [object("Cluster", "a"), object("Cluster", "a-b"), object("Secret", "a-b-notes")];
        let expected = format!("a-b-{suffix}:a-b a-b:a-b a:a");
        assert_eq!(fates(&[&others[..], std::slice::from_ref(&secret)].concat()), expected);
        assert_eq!(fates(&[&others[..], &[secret.owned_by(&object("Vault", "outside"))]].concat()), expected);
    }
}

#[test]
fn move_takes_one_object_and_move_hierarchy_all_under_it() {
    let (one, all) =
        (object("Widget", "one").labelled(MOVE, ""), object("Widget", "all").labelled(MOVE_HIERARCHY, ""));
    let dependents = [object("Secret", "x").owned_by(&one), object("Secret", "y").owned_by(&all)];
    assert_eq!(fates(&[&[one, all][..], &dependents].concat()), "all:shared one:shared x:left y:shared");
}

#[test]
fn a_binding_goes_with_its_cluster_and_what_two_clusters_own_is_shared() {
    let (a, b, set) = (object("Cluster", "a"), object("Cluster", "b"), object("ClusterResourceSet", "set"));
    let binding = object("ClusterResourceSetBinding", "bound").owned_by(&set).with("/spec/clusterName", "b");
    let both = object("Widget", "both").owned_by(&a).owned_by(&b);
    let addon = object("ConfigMap", "addon").owned_by(&set).owned_by(&a);
    assert_eq!(
        fates(&[a, b, set, binding, both, addon]),
        "a:a addon:shared b:b both:shared bound:b set:shared"
    );
}

#[test]
fn a_class_is_kept_in_another_namespace_or_while_a_cluster_that_stays_uses_it() {
    let class = object("ClusterClass", "class").with(
        "/spec/infrastructure/ref",
        json!({"apiVersion": "cluster.x-k8s.io/v1", "kind": "BoxTemplate", "name": "box"}),
    );
    let objects = [class, object("BoxTemplate", "box")];
    assert_eq!(fates(&objects), "box:shared class:shared");
    assert_eq!(
        fates(&objects.clone().map(|o| o.with("/metadata/namespace", "other"))),
        "box:kept class:kept"
    );
    for topology in [
        json!({"classRef": {"name": "class", "namespace": "fleet"}}),
        json!({"class": "class", "classNamespace": "fleet"}),
    ] {
        let user =
            object("Cluster", "far").with("/metadata/namespace", "other").with("/spec/topology", topology);
        assert_eq!(fates_with(&objects, &[user], &Pins::default()), "box:kept class:kept");
    }
}

#[test]
fn an_identity_is_kept_while_another_namespace_has_clusters() {
    let objects = [object("Cluster", "a"), object("CloudIdentity", "id").labelled(MOVE_HIERARCHY, "")];
    let far = object("Cluster", "b").with("/metadata/namespace", "other");
    assert_eq!(fates(&objects), "a:a id:shared");
    assert_eq!(fates_with(&objects, &[far], &Pins::default()), "a:a id:kept");
}

#[test]
fn what_one_cluster_owns_and_another_reads_is_shared() {
    let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
    let reader = object("Box", "box").owned_by(&b).with("/spec/secretRef/name", "key");
    assert_eq!(fates(&[object("Secret", "key").owned_by(&a), reader, a, b]), "a:a b:b box:b key:shared");
}

#[test]
fn what_a_cluster_scoped_object_owns_is_kept_even_under_a_cluster() {
    let (identity, a) = (object("GlobalIdentity", "id").labelled(MOVE_HIERARCHY, ""), object("Cluster", "a"));
    let secret = object("Secret", "key").owned_by(&identity).owned_by(&a);
    assert_eq!(fates(&[identity, a, secret, object("GlobalIdentity", "unlabelled")]), "a:a id:kept key:kept");
}

#[test]
fn an_object_that_no_controller_has_adopted_yet_moves_with_what_it_refers_to() {
    let to = |kind, name| json!({"apiGroup": "cluster.x-k8s.io", "kind": kind, "name": name});
    let spec = json!({"clusterName": "a", "infrastructureRef": to("Box", "box"), "bootstrap": {"configRef": to("BootTemplate", "boot")}});
    let objects = [
        object("Cluster", "a"),
        object("MachinePool", "new").with("/spec", spec),
        object("Box", "box"),
        object("BootTemplate", "boot"),
    ];
    assert_eq!(fates(&objects), "a:a boot:kept box:a new:a");
}

#[test]
fn clusters_that_share_a_pool_or_own_each_other_form_one_unit() {
    let [a, b, c] = ["a", "b", "c"].map(|name| object("Cluster", name));
    let claim = |name, cluster, pool| {
        object("IPAddressClaim", name)
            .owned_by(cluster)
            .with("/spec/poolRef", json!({"apiGroup": "g", "kind": "Pool", "name": pool}))
    };
    let claims = [claim("x", &a, "one"), claim("y", &b, "one"), claim("z", &c, "two")];
    assert_eq!(fates(&[&[a.clone(), b.clone(), c][..], &claims].concat()), "a:a b:a c:c x:a y:a z:c");
    assert_eq!(fates(&[b.owned_by(&a), a, object("Machine", "m").owned_by(&b)]), "a:a b:a m:a");
}

#[test]
fn a_half_released_source_is_planned_as_it_was_begun() {
    let b = object("Cluster", "b");
    let (once_shared, orphan) = (
        object("Widget", "both").owned_by(&b),
        object("Widget", "orphan").annotated(DELETE_FOR_MOVE, "capi-move/a"),
    );
    let pins = Pins {
        shared: [once_shared.key.clone()].into(),
        units: [("a".into(), "a".into())].into(),
        ..Pins::default()
    };
    assert_eq!(fates_with(&[b, once_shared, orphan], &[], &pins), "b:b both:shared orphan:a");
}

#[test]
fn a_machine_a_host_or_a_claim_stays_with_its_cluster_whoever_names_it() {
    let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
    let claim = object("IPAddressClaim", "own").with("/spec/poolRef", json!({"kind": "Pool", "name": "p"}));
    for own in [object("Machine", "own"), of_group("metal3.io", "BareMetalHost", "own"), claim] {
        let naming = json!({"apiGroup": own.key.group, "kind": own.key.kind, "name": "own"});
        let reader = object("Box", "box").owned_by(&b).with("/spec/peerRef", naming);
        assert_eq!(fates(&[own.owned_by(&a), reader, a.clone(), b.clone()]), "a:a b:b box:b own:a");
    }
    let reader = object("Box", "box").owned_by(&a).with("/spec/secretName", "key");
    assert_eq!(fates(&[object("Secret", "key").owned_by(&a), reader, a]), "a:a box:a key:a");
}

#[test]
fn a_host_goes_with_its_consumer_and_a_metal3_pool_with_its_claims() {
    let a = object("Cluster", "a");
    let consumer = json!({"apiVersion": "cluster.x-k8s.io/v1", "kind": "Box", "name": "box"});
    let objects = [
        object("Box", "box").owned_by(&a),
        of_group("metal3.io", "BareMetalHost", "host").with("/spec/consumerRef", consumer),
        of_group("ipam.metal3.io", "IPClaim", "claim").owned_by(&a).with("/spec/pool/name", "pool"),
        of_group("ipam.metal3.io", "IPPool", "pool"),
        a,
    ];
    assert_eq!(fates(&objects), "a:a box:a claim:a host:a pool:a");
}

#[test]
fn pins_hold_what_was_planned_once_a_cluster_has_left() {
    let (a, b) = (object("Cluster", "a").with("/spec/secretName", "read"), object("Cluster", "b"));
    let both = object("Widget", "both").owned_by(&a).owned_by(&b);
    let mut pins = choosing("a");
    pins.add(&plan_with(&[a, b, both, object("Secret", "read")], &pins));
    let names = |keys: &BTreeSet<Key>| Vec::from_iter(keys.iter().map(|key| key.name.clone())).join(" ");
    assert_eq!((names(&pins.shared), names(&pins.borrowed)), ("read both".into(), "read".into()));
    assert_eq!((pins.units, pins.bystanders), ([("a".into(), "a".into())].into(), ["b".into()].into()));
}

#[test]
fn a_mark_of_a_unit_that_is_not_in_this_move_takes_nothing_along() {
    let marked = object("Widget", "old").annotated(DELETE_FOR_MOVE, "capi-move/gone");
    assert_eq!(fates(&[object("Cluster", "a"), marked]), "a:a");
}

#[test]
fn a_cluster_scoped_identity_brings_the_secret_that_it_names_and_owns_in_any_namespace() {
    let identity = object("GlobalIdentity", "id").with("/spec/secretName", "key");
    let secret = |name| object("Secret", name).with("/metadata/namespace", "provider").owned_by(&identity);
    let naming = json!({"apiGroup": "cluster.x-k8s.io", "kind": "GlobalIdentity", "name": "id"});
    let objects =
        [object("Cluster", "a").with("/spec/identityRef", naming), secret("key"), secret("other"), identity];
    assert_eq!(fates(&objects), "a:a id:kept key:kept other:left");
}

#[test]
fn a_secret_that_one_cluster_owns_does_not_go_with_the_cluster_that_its_name_suggests() {
    let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
    assert_eq!(fates(&[object("Secret", "b-ca").owned_by(&a), a, b]), "a:a b-ca:a b:b");
}

#[test]
fn a_unit_that_has_begun_takes_in_no_other_cluster() {
    let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
    let pins = Pins { units: [("b".into(), "b".into())].into(), ..Pins::default() };
    assert_eq!(
        fates_with(&[a.owned_by(&b), object("Cluster", "c").owned_by(&b), b], &[], &pins),
        "a:a b:b c:c"
    );
}

fn random_graph(random: &mut fastrand::Rng) -> Vec<Object> {
    let kinds = [
        "Cluster",
        "Cluster",
        "ClusterClass",
        "ClusterResourceSet",
        "GlobalIdentity",
        "Machine",
        "Widget",
        "Widget",
        "Secret",
    ];
    let plain: Vec<_> = (0..random.usize(1..30))
        .map(|n| object(kinds[random.usize(..kinds.len())], &format!("o{n}")))
        .collect();
    let decorate = |object: &Object| {
        let labelled = match random.u8(..8) {
            0 => object.labelled(MOVE, ""),
            1 => object.labelled(MOVE_HIERARCHY, ""),
            _ => object.clone(),
        };
        let owners = if object.kind.namespaced { random.usize(..3) } else { 0 };
        (0..owners).fold(labelled, |object, _| object.owned_by(&plain[random.usize(..plain.len())]))
    };
    plain.iter().map(decorate).collect()
}

#[test]
fn in_any_graph_each_object_has_one_fate_and_none_is_left_to_the_garbage_collector_unnamed() {
    for seed in 0..500 {
        let objects = random_graph(&mut fastrand::Rng::with_seed(seed));
        let plan = Plan::new(&objects.iter().cloned().collect(), "fleet", &[], &Pins::default());
        let planned: BTreeSet<_> = plan.objects().map(Object::uid).collect();
        assert_eq!(planned.len(), plan.objects().count(), "seed {seed}");
        assert!(plan.leaving().all(|object| object.kind.namespaced), "seed {seed}");
        for object in &objects {
            let in_unit =
                |uid| plan.units.iter().position(|unit| unit.members.iter().any(|m| m.uid() == uid));
            let named = plan.left.iter().any(|left| left.key == object.key);
            assert!(!object.is(CLUSTER) || in_unit(object.uid()).is_some(), "seed {seed}");
            for owner in object.owners().map(|owner| owner.uid()) {
                assert!(!planned.contains(owner) || planned.contains(object.uid()) || named, "seed {seed}");
                assert!(in_unit(owner).is_none() || planned.contains(object.uid()), "seed {seed}");
                let across =
                    in_unit(owner).zip(in_unit(object.uid())).is_some_and(|(theirs, own)| theirs != own);
                assert!(!across, "seed {seed}: {} is owned from another unit", object.key);
            }
        }
    }
}

#[test]
fn in_any_graph_owners_are_created_first_and_deleted_last_unless_they_are_owned_in_turn() {
    for seed in 0..500 {
        let objects = random_graph(&mut fastrand::Rng::with_seed(seed));
        let graph = Graph::new(&objects);
        let [created, deleted] =
            [Order::of_creation(&objects), Order::of_deletion(&objects)].map(|order| order.sequence());
        assert_eq!((created.len(), deleted.len()), (objects.len(), objects.len()), "seed {seed}");
        let place =
            |order: &[usize], node: graph::Node| order.iter().position(|&index| index == node.index());
        for node in graph.nodes(|object| !object.is(CLUSTER)) {
            let below = graph.under(vec![node], |object| !object.is(CLUSTER));
            let clusters = graph.nodes(|object| object.is(CLUSTER));
            for first in graph.owners(node).filter(|&owner| !below.has(owner)).chain(clusters) {
                assert!(place(&created, first) < place(&created, node), "seed {seed}");
                assert!(place(&deleted, first) > place(&deleted, node), "seed {seed}");
            }
        }
    }
}

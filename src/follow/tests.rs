//! The follower's plans, made piece by piece and kept between changes, against a plan of everything.

use std::collections::BTreeSet;

use serde_json::json;

use super::cache::{Cache, Contents, Notes};
use super::fleet::{Cluster, Fleet};
use super::planning::Surroundings;
use crate::api::Keeper;
use crate::check::copies::Found;
use crate::model::capi::{self, CLUSTER_NAME};
use crate::model::samples::{object, of_group};
use crate::model::{Key, Object};
use crate::plan::samples::plan;

const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

/// Every way in which an object comes to be in a plan, and two that are in none.
fn world() -> Vec<Object> {
    let class = object("ClusterClass", "class");
    let identity = of_group(INFRASTRUCTURE, "GlobalIdentity", "identity")
        .with("/spec/secretRef", json!({"name": "login", "namespace": "far"}));
    let mut objects = vec![
        of_group(INFRASTRUCTURE, "BoxTemplate", "template").owned_by(&class),
        class,
        object("Secret", "login").with("/metadata/namespace", "far"),
        identity,
        object("Secret", "unrelated"),
        object("ConfigMap", "loose").labelled(CLUSTER_NAME, "a"),
    ];
    for name in ["a", "b"] {
        let named = |kind, suffix: &str| object(kind, &format!("{name}-{suffix}"));
        let cluster = object("Cluster", name).with("/spec/topology/class", "class");
        let machine = named("Machine", "m").owned_by(&cluster).labelled(CLUSTER_NAME, name);
        let identity = json!({"apiGroup": INFRASTRUCTURE, "kind": "GlobalIdentity", "name": "identity"});
        let server = of_group(INFRASTRUCTURE, "Box", &format!("{name}-box"))
            .with("/spec", json!({"identityRef": identity, "tokenSecretName": format!("{name}-token")}));
        objects.extend([
            server.owned_by(&machine),
            named("Secret", "data").owned_by(&server),
            named("Secret", "ca"),
            named("Secret", "token"),
        ]);
        objects.extend([
            named("ClusterResourceSetBinding", "binding").with("/spec/clusterName", name),
            machine,
            cluster,
        ]);
    }
    objects
}

fn put(cache: &mut Cache, object: &Object) {
    cache.set(&object.key, Notes::entry(object).unwrap());
}

/// Plans what the changes have outdated, as a round does. Returns how many Clusters that were.
fn catch_up(cache: &mut Cache, fleet: &mut Fleet) -> usize {
    let (contents, changes) = cache.take_if_due(true, true).unwrap();
    fleet.note(&contents, &changes, Some("fleet"), &BTreeSet::new());
    let Some(namespace) = fleet.0.get_mut("fleet").filter(|namespace| !namespace.is_current) else {
        return 0;
    };
    let around = Surroundings::new(&contents, "fleet", &BTreeSet::new()).unwrap();
    let outdated: Vec<_> = around.clusters().filter(|name| !namespace.clusters.contains_key(*name)).collect();
    for name in &outdated {
        let planned = around.cluster(name).unwrap();
        let mut found = Found::unit("source", &planned.objects, &planned.lacks, false);
        found.label.content = describe(&contents, planned.objects.iter().map(|object| &object.key));
        let cluster = Cluster { stored: Some(found), needs: planned.needs, interest: planned.interest };
        namespace.clusters.insert((*name).into(), cluster);
    }
    let planned = around.shared(namespace.needs()).unwrap();
    namespace.shared = planned.objects.into_iter().map(|object| object.key.clone()).collect();
    namespace.interest = planned.interest;
    namespace.is_current = true;
    outdated.len()
}

fn describe<'a>(contents: &Contents, keys: impl Iterator<Item = &'a Key>) -> String {
    keys.map(|key| format!("{key} at {}\n", contents.get(key).map_or("none", |entry| &entry.version)))
        .collect()
}

#[test]
fn after_any_changes_it_holds_the_current_version_of_all_that_a_backup_would() {
    for seed in 0..20 {
        let (mut random, mut cache, mut fleet) =
            (fastrand::Rng::with_seed(seed), Cache::default(), Fleet::default());
        let mut objects: Vec<_> = world().into_iter().map(|object| (object, true)).collect();
        for (object, _) in &objects {
            put(&mut cache, object);
        }
        for step in 0..30 {
            catch_up(&mut cache, &mut fleet);
            let contents = cache.take_if_due(true, true).unwrap().0;
            let shared = describe(&contents, fleet.shared().into_values().flatten());
            let held: String = fleet
                .clusters()
                .flat_map(|cluster| &cluster.stored)
                .map(|found| &*found.label.content)
                .chain([&*shared])
                .collect();
            let present: Vec<_> =
                objects.iter().filter(|(_, is_there)| *is_there).map(|(object, _)| object.clone()).collect();
            let whole = describe(&contents, plan(&present).objects().map(|object| &object.key));
            let everything = describe(&contents, present.iter().map(|object| &object.key));
            assert!(
                whole.lines().all(|line| held.lines().any(|own| own == line)),
                "seed {seed}, step {step}:\n{whole}\n{held}"
            );
            assert!(
                held.lines().all(|line| everything.lines().any(|own| own == line)),
                "seed {seed}, step {step}:\n{held}"
            );
            assert!(!held.contains("unrelated") && (step > 0 || held.contains("far/login")));

            let index = random.usize(..objects.len());
            let (object, is_there) = &mut objects[index];
            *is_there = !*is_there || random.u8(..3) > 0;
            *object = object
                .labelled("step", &step.to_string())
                .with("/metadata/resourceVersion", step.to_string());
            if *is_there { put(&mut cache, object) } else { cache.set(&object.key, None) }
        }
    }
}

#[test]
fn a_change_has_only_its_own_cluster_planned_again_and_status_none() {
    let (mut cache, mut fleet) = (Cache::default(), Fleet::default());
    for object in world() {
        put(&mut cache, &object);
    }
    assert_eq!(catch_up(&mut cache, &mut fleet), 2);
    let named = |name: &str| world().into_iter().find(|object| object.key.name == name).unwrap();
    put(&mut cache, &named("a-m").reporting("Ready", "False").with("/metadata/resourceVersion", "9"));
    assert!(!cache.keeper.has_changes());
    for (changed, clusters) in [("a-box", 1), ("class", 0), ("identity", 0)] {
        put(&mut cache, &named(changed).annotated(capi::PROVIDER, "changed"));
        assert_eq!(catch_up(&mut cache, &mut fleet), clusters, "{changed}");
    }
}

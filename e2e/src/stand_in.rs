//! A stand-in for Cluster API's controllers, as far as a move can tell: it answers pauses,
//! and runs deletion logic on whatever terminates while it believes it unpaused.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::client::Client;
use crate::{id, items, text};

const REPORTING: [&str; 10] = [
    "Cluster",
    "ClusterResourceSet",
    "Machine",
    "MachineSet",
    "MachineDeployment",
    "LabMachine",
    "DevCluster",
    "DevMachine",
    "KubeadmConfig",
    "KubeadmControlPlane",
];
/// As some providers' kinds do, this one has a finalizer and knows of no pause.
const IGNORES_PAUSE: &str = "LabCluster";

/// How it behaves in one namespace.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// Puts a missing finalizer back before it looks at the pause, as v1.9 and later do.
    pub restores_finalizers: bool,
    /// Machines do not wake for a change to their Cluster.
    pub machines_sleep: bool,
}

#[derive(Default)]
struct World {
    manners: HashMap<String, Manner>,
    /// By namespace, then by `Kind/name`.
    objects: HashMap<String, BTreeMap<String, Value>>,
    finalizers: HashMap<String, Value>,
    destroyed: Vec<(String, String)>,
}

pub struct StandIn {
    controller: Controller,
    _watches: JoinSet<()>,
}

#[derive(Clone)]
struct Controller {
    client: Client,
    world: Arc<Mutex<World>>,
}

impl StandIn {
    pub fn start(client: &Client) -> Self {
        let controller = Controller { client: client.clone(), world: Arc::default() };
        let mut watches = JoinSet::new();
        for kind in REPORTING.into_iter().chain([IGNORES_PAUSE]).filter(|kind| client.kind(kind).is_ok()) {
            let controller = controller.clone();
            watches.spawn(async move {
                loop {
                    let _ = controller
                        .client
                        .watch(kind, |deleted, object| controller.observe(deleted, object))
                        .await;
                    sleep(Duration::from_millis(200)).await;
                }
            });
        }
        Self { controller, _watches: watches }
    }

    /// It leaves a namespace alone until told.
    pub fn manage(&self, namespace: &str, manner: Manner) {
        self.controller.world.lock().unwrap().manners.insert(namespace.into(), manner);
        self.controller.wake(namespace, |_| true);
    }

    pub fn leave(&self, namespace: &str) {
        self.controller.world.lock().unwrap().manners.remove(namespace);
    }

    /// The objects whose deletion logic it has run.
    pub fn destroyed(&self, namespace: &str) -> Vec<String> {
        let world = self.controller.world.lock().unwrap();
        world.destroyed.iter().filter(|(place, _)| place == namespace).map(|(_, id)| id.clone()).collect()
    }
}

fn cluster_of(object: &Value) -> &str {
    let named = if object["kind"] == "Cluster" {
        &object["metadata"]["name"]
    } else {
        &object["spec"]["clusterName"]
    };
    named.as_str().unwrap_or(text(&object["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"]))
}

impl Controller {
    fn observe(&self, deleted: bool, object: Value) {
        let (namespace, own) = (text(&object["metadata"]["namespace"]).to_owned(), id(&object));
        let mut world = self.world.lock().unwrap();
        if object["metadata"]["finalizers"].is_array() {
            world
                .finalizers
                .insert(text(&object["metadata"]["uid"]).into(), object["metadata"]["finalizers"].clone());
        }
        let sleepy = world.manners.get(&namespace).is_some_and(|manner| manner.machines_sleep);
        let objects = world.objects.entry(namespace.clone()).or_default();
        if deleted {
            objects.remove(&own);
            return;
        }
        let before = objects.insert(own.clone(), object.clone());
        drop(world);
        let toggled = object["kind"] == "Cluster"
            && before.is_none_or(|old| old["spec"]["paused"] != object["spec"]["paused"]);
        if toggled {
            let name = text(&object["metadata"]["name"]);
            self.wake(&namespace, |other| {
                cluster_of(other) == name && !(sleepy && other["kind"] == "Machine")
            });
        } else {
            self.wake_one(&namespace, own);
        }
    }

    fn wake(&self, namespace: &str, wanted: impl Fn(&Value) -> bool) {
        let world = self.world.lock().unwrap();
        let objects = world.objects.get(namespace).into_iter().flatten();
        for (own, _) in objects.filter(|(_, object)| wanted(object)) {
            self.wake_one(namespace, own.clone());
        }
    }

    fn wake_one(&self, namespace: &str, own: String) {
        let (controller, namespace) = (self.clone(), namespace.to_owned());
        tokio::spawn(async move {
            // A conflict needs no retry, as the write that caused it wakes the object again.
            while let Some((subresource, patch)) = controller.decide(&namespace, &own) {
                match controller.client.patch(&namespace, &format!("{own}{subresource}"), patch).await {
                    Err(error) if !error.to_string().contains(": 4") => {
                        sleep(Duration::from_millis(500)).await
                    }
                    _ => break,
                }
            }
        });
    }

    /// The one write that an object needs next, from the cache alone.
    fn decide(&self, namespace: &str, own: &str) -> Option<(&'static str, Value)> {
        let mut world = self.world.lock().unwrap();
        let manner = *world.manners.get(namespace)?;
        let objects = world.objects.get(namespace)?;
        let object = objects.get(own)?.clone();
        let metadata = &object["metadata"];
        let cluster = objects.get(&format!("Cluster/{}", cluster_of(&object)));
        let reasons = [
            cluster
                .is_some_and(|cluster| cluster["spec"]["paused"] == true)
                .then_some("the Cluster is paused"),
            metadata["annotations"]["cluster.x-k8s.io/paused"].is_string().then_some("it is annotated"),
        ];
        let reasons = if object["kind"] == IGNORES_PAUSE {
            Vec::new()
        } else {
            reasons.into_iter().flatten().collect()
        };
        let version = &metadata["resourceVersion"];

        if metadata["deletionTimestamp"].is_string() {
            if !reasons.is_empty() || metadata["finalizers"].is_null() {
                return None;
            }
            world.destroyed.push((namespace.into(), own.into()));
            return Some(("", json!({ "metadata": { "finalizers": null } })));
        }
        if object["kind"] == IGNORES_PAUSE {
            return None;
        }
        if manner.restores_finalizers
            && metadata["finalizers"].is_null()
            && let Some(finalizers) = world.finalizers.get(text(&metadata["uid"]))
        {
            return Some((
                "",
                json!({ "metadata": { "finalizers": finalizers, "resourceVersion": version } }),
            ));
        }
        let answer = json!({
            "type": "Paused",
            "status": if reasons.is_empty() { "False" } else { "True" },
            "reason": if reasons.is_empty() { "NotPaused" } else { "Paused" },
            "message": reasons.join(", "),
            "observedGeneration": metadata["generation"],
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let (old, mut conditions): (Vec<_>, Vec<_>) = items(&object["status"]["conditions"])
            .iter()
            .cloned()
            .partition(|condition| condition["type"] == "Paused");
        let same = |old: &Value| old["status"] == answer["status"] && (reasons.is_empty() || old == &answer);
        if old.iter().any(same) {
            return None;
        }
        conditions.push(answer);
        Some((
            "/status",
            json!({ "metadata": { "resourceVersion": version }, "status": { "conditions": conditions } }),
        ))
    }
}

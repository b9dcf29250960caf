//! Two management clusters, those who act on them beside us, and the promises that must hold after every write.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use http::Request;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::server::{CRDS, Place, Reply, Server, finalizers, is_marked};
use crate::check::fence;
use crate::model::{items, text};

pub const NAMESPACE: &str = "fleet";
pub const SOURCE: usize = 0;
const CLUSTERS: [&str; 2] = ["alpha", "beta"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Broken {
    TwoManagers,
    RunsIncomplete,
    /// An object, or an edit of one, is on neither side.
    Lost,
    /// A controller has seen its object terminate, and has destroyed the server.
    Destroyed,
    NotAtRest,
}

/// What a user does to `alpha` on the source, if it is still there.
#[derive(Clone, Copy, Debug)]
pub enum Edit {
    ChangeSecret,
    AddSecret,
    /// Of a kind that does not move.
    AddClaim,
}

/// What the servers get wrong, to show that the promises are really checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    FenceLetsCollectorThrough,
    DeletesAnyVersion,
}

#[derive(Clone)]
pub struct World {
    pub sides: [Server; 2],
    pub random: Rng,
    pub flaw: Flaw,
    /// How long the API server that the controllers use takes to load a policy. Ours takes half a second.
    pub lag: Duration,
    pub broken: Option<(Broken, String)>,
    /// When each side's fence was bound.
    fenced_at: [Option<Instant>; 2],
    /// What the users have made, as they last left it.
    wanted: BTreeMap<Place, Value>,
    /// What the Clusters consisted of at the start.
    members: Vec<Place>,
    started: Instant,
}

fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

fn place(resource: &str, name: &str) -> Place {
    (resource.into(), NAMESPACE.into(), name.into())
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        // One in four is slower than Kubernetes promises, and lets finalizers back in the first deletes.
        let most = if random.u8(..4) == 0 { 4000 } else { 1000 };
        let mut world = Self {
            sides: [Server::new("source"), Server::new("target")],
            lag: Duration::from_millis(random.u64(..most)),
            random,
            flaw: Flaw::None,
            broken: None,
            fenced_at: [None; 2],
            wanted: BTreeMap::new(),
            members: Vec::new(),
            started: Instant::now(),
        };
        let crds = documents(include_str!("../../templates/crds.yaml")).remove(0);
        for server in &mut world.sides {
            let namespaces =
                ["kube-system", NAMESPACE].map(|name| ("namespaces", json!({"metadata": {"name": name}})));
            for (resource, object) in
                items(&crds["items"]).iter().map(|crd| (CRDS, crd.clone())).chain(namespaces)
            {
                let place = (resource.into(), String::new(), text(&object["metadata"]["name"]).into());
                server.create(place, object, false).unwrap();
            }
        }
        let cluster = |name| include_str!("../../templates/cluster.yaml").replace("${CLUSTER}", name);
        let yaml =
            [include_str!("../../templates/shared.yaml").into(), cluster(CLUSTERS[0]), cluster(CLUSTERS[1])];
        for object in documents(&yaml.join("---\n")) {
            world.add(object);
        }
        world.members = world.wanted.keys().cloned().collect();
        world
    }

    /// On the source. Its owners are given by kind and name.
    fn add(&mut self, mut object: Value) {
        let source = &mut self.sides[SOURCE];
        for reference in object["metadata"]["ownerReferences"].as_array_mut().into_iter().flatten() {
            let owner = place(&source.resource_of(text(&reference["kind"])), text(&reference["name"]));
            let Some(owner) = source.objects.get(&owner) else { return };
            reference["uid"] = owner["metadata"]["uid"].clone();
            reference["apiVersion"] = owner["apiVersion"].clone();
        }
        object["metadata"]["namespace"] = NAMESPACE.into();
        let place = place(&source.resource_of(text(&object["kind"])), text(&object["metadata"]["name"]));
        let mut stored = source.create(place.clone(), object.clone(), false).unwrap();
        if let Some(status) = object.get_mut("status") {
            // No controller here acknowledges a pause.
            if let Some(conditions) = status["conditions"].as_array_mut() {
                conditions.retain(|condition| condition["type"] != "Paused");
            }
            stored["status"] = status.take();
        }
        self.wanted.insert(place.clone(), source.store(place, stored));
    }

    pub fn edit(&mut self, edit: Edit) {
        let owned = |kind, owner| {
            let owner = json!({"kind": owner, "name": CLUSTERS[0]});
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "late", "ownerReferences": [owner]}})
        };
        match edit {
            Edit::AddSecret => self.add(owned("Secret", "LabControlPlane")),
            Edit::AddClaim => self.add(owned("PersistentVolumeClaim", "Cluster")),
            Edit::ChangeSecret => {
                let (source, place) = (&mut self.sides[SOURCE], place("secrets", "alpha-kubeconfig"));
                if let Some(mut secret) = source.objects.get(&place).cloned() {
                    secret["data"] = json!({"renewed": "eWVz"});
                    self.wanted.insert(place.clone(), source.store(place, secret));
                }
            }
        }
    }

    /// One request of ours, and then what the controllers make of it.
    pub fn answer(&mut self, side: usize, mut request: Request<Value>) -> Reply {
        let (name, is_write) = (fence::name(NAMESPACE), request.method() != "GET");
        if self.flaw == Flaw::DeletesAnyVersion && request.method() == "DELETE" {
            *request.body_mut() = Value::Null;
        }
        let fence = self.has_fence(side, Duration::from_millis(500)).then_some(name.as_str());
        self.sides[side].clock = self.started.elapsed().as_secs();
        let reply = self.sides[side].answer(&request, fence);
        if is_write {
            let is_bound = self.sides[side].of("validatingadmissionpolicybindings").next().is_some();
            self.fenced_at[side] = is_bound.then(|| self.fenced_at[side].unwrap_or_else(Instant::now));
            self.reconcile(side);
            self.collect_garbage(side);
            self.check();
        }
        reply
    }

    fn has_fence(&self, side: usize, lag: Duration) -> bool {
        self.fenced_at[side].is_some_and(|at| at.elapsed() >= lag)
    }

    /// These controllers ignore the pause: they put their finalizers back, and destroy what they see terminate.
    /// With no fence at all, a move counts on Cluster API's own not to destroy anything of a paused Cluster.
    fn reconcile(&mut self, side: usize) {
        let is_fenced = self.has_fence(side, self.lag);
        for (place, wanted) in &self.wanted {
            let Some(object) = self.sides[side].objects.get(place) else { continue };
            if object["metadata"]["deletionTimestamp"].is_string() {
                let is_spared = self.fenced_at[side].is_none()
                    && text(&object["apiVersion"]).starts_with("cluster.x-k8s.io/")
                    && CLUSTERS.iter().any(|name| place.2.starts_with(name) && self.is_paused(side, name));
                if !is_spared {
                    self.broken.get_or_insert((Broken::Destroyed, format!("{place:?}")));
                }
            } else if finalizers(object) != finalizers(wanted)
                && !(is_fenced && is_marked(object))
                && self.random.bool()
            {
                let mut object = object.clone();
                object["metadata"]["finalizers"] = finalizers(wanted).into();
                self.sides[side].store(place.clone(), object);
            }
        }
    }

    fn collect_garbage(&mut self, side: usize) {
        let is_fenced = self.has_fence(side, self.lag) && self.flaw != Flaw::FenceLetsCollectorThrough;
        // A fence that is late holds nothing back, which is the limit that docs/journal.md states for having none.
        let is_excused = self.lag > Duration::from_secs(1) && self.fenced_at[side].is_some();
        let server = &mut self.sides[side];
        let exists =
            |owner: &Value| server.objects.values().any(|object| object["metadata"]["uid"] == owner["uid"]);
        let mut garbage = Vec::new();
        for (place, object) in &server.objects {
            let owners = items(&object["metadata"]["ownerReferences"]);
            if !owners.is_empty()
                && !owners.iter().any(exists)
                && (is_marked(object) || !(is_fenced || is_excused))
            {
                garbage.push(place.clone());
            }
        }
        for place in garbage {
            server.delete(&place);
        }
    }

    fn runs(&self, side: usize, cluster: &str) -> bool {
        self.sides[side]
            .objects
            .get(&place("clusters", cluster))
            .is_some_and(|it| it["spec"]["paused"] != true)
    }

    fn is_paused(&self, side: usize, cluster: &str) -> bool {
        self.sides[side].objects.contains_key(&place("clusters", cluster)) && !self.runs(side, cluster)
    }

    fn note(&mut self, broken: Broken, what: impl std::fmt::Debug) {
        self.broken.get_or_insert((broken, format!("{what:?}")));
    }

    fn check(&mut self) {
        for cluster in CLUSTERS {
            let running: Vec<_> = (0..2).filter(|&side| self.runs(side, cluster)).collect();
            if running.len() > 1 {
                self.note(Broken::TwoManagers, cluster);
            }
            for side in running {
                let is_lacking = |place: &&Place| {
                    place.2.starts_with(cluster) && !self.sides[side].objects.contains_key(place)
                };
                if let Some(lacking) = self.members.iter().find(is_lacking).cloned() {
                    self.note(Broken::RunsIncomplete, lacking);
                }
            }
        }
        let is_lost = |(place, wanted): &(&Place, &Value)| {
            self.sides
                .iter()
                .all(|side| side.objects.get(place).is_none_or(|found| found["data"] != wanted["data"]))
        };
        if let Some(lost) = self.wanted.iter().find(is_lost).map(|(place, _)| place.clone()) {
            self.note(Broken::Lost, lost);
        }
    }

    /// Each Cluster runs on one side and has left the other, all is as its users made it, and nothing of ours is left.
    pub fn check_at_rest(&mut self) {
        for side in 0..2 {
            self.collect_garbage(side);
            let mut faults = Vec::new();
            for (place, object) in &self.sides[side].objects {
                let is_as_made = self.wanted.get(place).is_none_or(|wanted| {
                    finalizers(object) == finalizers(wanted) && object["spec"] == wanted["spec"]
                });
                let is_twice = place.2.starts_with("alpha") || place.2.starts_with("beta");
                let is_twice = is_twice && self.sides[1 - side].objects.contains_key(place);
                if !is_as_made || is_twice || object.to_string().contains("capi-move") {
                    faults.push(object.to_string());
                }
            }
            if !faults.is_empty() {
                self.note(Broken::NotAtRest, faults);
            }
        }
        self.check();
    }

    pub fn has_moved(&self) -> bool {
        CLUSTERS.iter().all(|cluster| self.runs(1 - SOURCE, cluster))
    }
}

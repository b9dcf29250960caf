//! Checks after every write that there is one manager and that nothing is lost.
//!
//! An object belongs to the Cluster whose name begins its own, and otherwise to all of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;

use crate::client::Client;
use crate::state::State;
use crate::wire::{Call, Side};
use crate::{id, items, text};

const SETTLE: Duration = Duration::from_secs(2);

pub struct Audit {
    original: State,
    /// The source and the target, as the writes have left them.
    sides: [State; 2],
    paths: HashMap<String, String>,
    paused_at: HashMap<String, Instant>,
    pub breaches: Vec<String>,
}

impl Audit {
    pub fn new(client: &Client, namespace: &str, source: State, target: State) -> Result<Self> {
        let paths = source.ids().into_iter().map(|id| Ok((client.path(namespace, id)?, id.to_owned())));
        let paths = paths.collect::<Result<_>>()?;
        Ok(Self {
            original: source.clone(),
            sides: [source, target],
            paths,
            paused_at: HashMap::new(),
            breaches: Vec::new(),
        })
    }

    pub async fn after(&mut self, call: &Call, client: &Client) -> Result<()> {
        let created = format!("{}/{}", call.path, text(&call.body["metadata"]["name"]));
        let path = if call.method == "POST" { &created } else { &call.path };
        if let Some(own) = self.paths.get(path).cloned() {
            let now = client.read(path).await?;
            self.observe(call, &own, now);
        }
        Ok(())
    }

    pub fn observe(&mut self, call: &Call, own: &str, now: Option<Value>) {
        if call.is_pause() && self.is_running(0, own) {
            self.paused_at.insert(own.into(), Instant::now());
        }
        let mut breaches =
            if call.method == "DELETE" { self.unsafe_delete(call.side, own) } else { Vec::new() };
        let side = &mut self.sides[call.side as usize].0;
        match now {
            Some(object) => side.insert(own.into(), object),
            None => side.remove(own),
        };
        breaches.extend(self.broken_promises());
        self.breaches.extend(
            breaches
                .into_iter()
                .map(|breach| format!("after {} {own} on {:?}: {breach}", call.method, call.side)),
        );
    }

    fn clusters(&self) -> impl Iterator<Item = &str> {
        self.original.0.keys().filter(|own| own.starts_with("Cluster/")).map(String::as_str)
    }

    fn cluster_of(&self, own: &str) -> Option<&str> {
        self.clusters().find(|cluster| own.contains(cluster.trim_start_matches("Cluster")))
    }

    fn is_running(&self, side: usize, cluster: &str) -> bool {
        self.sides[side].0.get(cluster).is_some_and(|cluster| cluster["spec"]["paused"] != true)
    }

    fn is_whole(&self, side: usize, own: &str) -> bool {
        let (Some(original), Some(now)) = (self.original.0.get(own), self.sides[side].0.get(own)) else {
            return false;
        };
        let holds = |place: &str| {
            let mut fields = original.pointer(place).and_then(Value::as_object).into_iter().flatten();
            fields.all(|(name, value)| {
                name == "paused" || now.pointer(place).is_some_and(|fields| &fields[name] == value)
            })
        };
        now["metadata"]["deletionTimestamp"].is_null()
            && now["metadata"]["finalizers"] == original["metadata"]["finalizers"]
            && ["/spec", "/data", "/metadata/labels", "/metadata/annotations"].into_iter().all(holds)
    }

    fn broken_promises(&self) -> Vec<String> {
        let lost = self.original.0.keys().filter(|own| !self.is_whole(0, own) && !self.is_whole(1, own));
        let mut breaches: Vec<_> = lost.map(|own| format!("{own} is whole on neither side")).collect();
        for cluster in self.clusters() {
            if self.is_running(0, cluster) && self.is_running(1, cluster) {
                breaches.push(format!("{cluster} has two managers"));
            }
            let parts =
                || self.original.0.keys().filter(|own| self.cluster_of(own).is_none_or(|of| of == cluster));
            for side in (0..2).filter(|&side| self.is_running(side, cluster)) {
                let absent = parts().filter(|own| !self.is_whole(side, own));
                breaches.extend(absent.map(|own| format!("{cluster} runs without {own}")));
            }
        }
        breaches
    }

    fn unsafe_delete(&self, side: Side, own: &str) -> Vec<String> {
        let objects = &self.sides[side as usize].0;
        let Some(object) = objects.get(own) else { return Vec::new() };
        let annotations = &object["metadata"]["annotations"];
        let mut kept = self.original.0[own]["metadata"]["annotations"].as_object().into_iter().flatten();
        let above = ancestors(&self.original.0, own);
        let cluster = self.cluster_of(own);
        let hasty = cluster
            .and_then(|cluster| self.paused_at.get(cluster))
            .is_some_and(|at| at.elapsed() < SETTLE * 19 / 20);
        let last = cluster == Some(own);
        let checks = [
            (
                annotations["clusterctl.cluster.x-k8s.io/delete-for-move"].is_string(),
                "it lacks delete-for-move",
            ),
            (
                annotations["cluster.x-k8s.io/paused"].is_string() != last,
                "only the Cluster may lack the paused annotation",
            ),
            (kept.all(|(name, value)| &annotations[name] == value), "it has lost an annotation"),
            (
                cluster.is_none_or(|cluster| !self.is_running(side as usize, cluster)),
                "its Cluster is not paused",
            ),
            (side == Side::Target || !hasty, "the pause has not settled"),
            (
                objects.keys().all(|other| above.contains(other) || !ancestors(objects, other).contains(own)),
                "it still owns something",
            ),
        ];
        checks.into_iter().filter(|(holds, _)| !holds).map(|(_, breach)| breach.to_owned()).collect()
    }
}

/// All that own an object, directly or not. Only those in a cycle with it may outlive it under it.
fn ancestors(objects: &BTreeMap<String, Value>, own: &str) -> HashSet<String> {
    let (mut found, mut open) = (HashSet::new(), vec![own.to_owned()]);
    while let Some(next) = open.pop() {
        let owners =
            objects.get(&next).into_iter().flat_map(|object| items(&object["metadata"]["ownerReferences"]));
        open.extend(owners.map(id).filter(|owner| found.insert(owner.clone())));
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn breaches(steps: &[(Side, &str, &str, Option<Value>)]) -> String {
        let objects = [("Cluster/a", json!({"spec": {}})), ("Machine/a-1", json!({"spec": {"size": 1}}))];
        let original = State(objects.into_iter().map(|(own, object)| (own.to_owned(), object)).collect());
        let sides = [original.clone(), State::default()];
        let mut audit =
            Audit { original, sides, paths: HashMap::new(), paused_at: HashMap::new(), breaches: Vec::new() };
        for (side, method, own, now) in steps {
            let (path, body) = ("/clusters/a".into(), now.clone().unwrap_or_default());
            let call = Call {
                side: *side,
                method: method.parse().unwrap(),
                path,
                query: String::new(),
                body,
                token: String::new(),
                metadata_only: false,
                write: None,
            };
            audit.observe(&call, own, now.clone());
        }
        audit.breaches.join("\n")
    }

    #[test]
    fn each_promise_can_be_seen_to_break() {
        let pause = (Side::Source, "PATCH", "Cluster/a", Some(json!({"spec": {"paused": true}})));
        assert_eq!(breaches(std::slice::from_ref(&pause)), "");
        let unpaused_copy = breaches(&[(Side::Target, "POST", "Cluster/a", Some(json!({"spec": {}})))]);
        assert!(unpaused_copy.contains("two managers") && unpaused_copy.contains("runs without Machine/a-1"));
        let altered_copy = (Side::Target, "POST", "Machine/a-1", Some(json!({"spec": {"size": 2}})));
        let early_delete = breaches(&[pause, altered_copy, (Side::Source, "DELETE", "Machine/a-1", None)]);
        for breach in ["whole on neither side", "has not settled", "lacks delete-for-move"] {
            assert!(early_delete.contains(breach), "{early_delete}");
        }
    }
}

//! One manager, nothing lost, and no delete that a controller could take as an order.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::parts::{self, is_named_after, owners};
use crate::text;
use crate::wire::Side;

const SETTLE: Duration = Duration::from_secs(2);
const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
const PAUSED: &str = "cluster.x-k8s.io/paused";
/// Kinds whose controllers know of no Cluster, and the field that keeps each of them still.
const GUARDS: [(&str, &str, Option<&str>); 3] = [
    ("BareMetalHost/", "/metadata/annotations/baremetalhost.metal3.io~1paused", None),
    ("ResourceGroup/", "/metadata/annotations/serviceoperator.azure.com~1reconcile-policy", Some("skip")),
    ("Image/", "/spec/managedOptions/onDelete", Some("detach")),
];

/// Objects go by `Kind/name`.
#[derive(Default)]
pub struct Promises {
    /// Each version that its users have written on the source. Any of them counts as whole.
    versions: BTreeMap<String, Vec<Value>>,
    /// The source and the target, as the writes have left them.
    sides: [BTreeMap<String, Value>; 2],
    whole: [BTreeSet<String>; 2],
    parts: BTreeMap<String, BTreeSet<String>>,
    paused_at: HashMap<String, Instant>,
    /// Clusters that someone else has unpaused on the source, which the program has yet to see.
    lifted: BTreeSet<String>,
    /// What was wrong before the write in hand.
    broken: BTreeSet<String>,
    /// The test restores, and the source stands for a cluster that is gone.
    pub source_is_lost: bool,
    /// Objects that the test expects to go on running on the source, with or without a copy.
    pub staying: BTreeSet<String>,
    pub breaches: Vec<String>,
}

impl Promises {
    /// Takes in what someone other than the program has written or deleted.
    pub fn take_in(&mut self, edits: Vec<(Side, Option<Value>, String)>) {
        let has_edits = !edits.is_empty();
        for (side, now, id) in edits {
            match now.as_ref().filter(|now| !is_terminating(now)) {
                _ if side == Side::Target || id.contains("/capi-move") => {}
                None => drop(self.versions.remove(&id)),
                Some(now) if is_marked_for_deletion(now) => {}
                Some(now) => self.versions.entry(id.clone()).or_default().push(without_marks(now)),
            }
            self.store(side, &id, now);
            if side == Side::Source && self.paused_at.contains_key(&id) && self.is_running(side, &id) {
                self.lifted.insert(id);
            }
        }
        if has_edits {
            let newest =
                self.versions.iter().filter_map(|(id, versions)| Some((id.as_str(), versions.last()?)));
            self.parts = parts::by_cluster(&newest.collect());
            self.broken = self.broken_now();
        }
    }

    pub fn forget_target(&mut self) {
        self.sides[1] = Default::default();
        self.whole[1] = Default::default();
    }

    /// `now` is the object as the write has left it, and `breaches` were found as it was sent.
    pub fn check_write(
        &mut self,
        side: Side,
        method: &str,
        id: &str,
        now: Option<Value>,
        mut breaches: Vec<String>,
    ) {
        let was_running = self.is_running(side, id);
        self.store(side, id, now);
        if side == Side::Source && self.parts.contains_key(id) && was_running && !self.is_running(side, id) {
            self.paused_at.insert(id.into(), Instant::now());
            self.lifted.remove(id);
        }
        let broken = self.broken_now();
        breaches.extend(broken.difference(&self.broken).cloned());
        self.broken = broken;
        self.breaches
            .extend(breaches.iter().map(|breach| format!("after {method} {id} on {side:?}: {breach}")));
    }

    fn store(&mut self, side: Side, id: &str, now: Option<Value>) {
        match now {
            Some(object) => self.sides[side as usize].insert(id.into(), object),
            None => self.sides[side as usize].remove(id),
        };
        for (objects, whole) in self.sides.iter().zip(&mut self.whole) {
            let is_whole = |now: &Value, version: &Value| {
                now["metadata"]["finalizers"] == version["metadata"]["finalizers"]
                    && has_content(now, version)
            };
            match objects.get(id).zip(self.versions.get(id)) {
                Some((now, versions)) if versions.iter().any(|version| is_whole(now, version)) => {
                    whole.insert(id.into())
                }
                _ => whole.remove(id),
            };
        }
    }

    fn get(&self, side: Side, id: &str) -> Option<&Value> {
        if side == Side::Source && self.source_is_lost {
            return None;
        }
        self.sides[side as usize].get(id)
    }

    fn is_running(&self, side: Side, cluster: &str) -> bool {
        self.get(side, cluster).is_some_and(|cluster| cluster["spec"]["paused"] != true)
    }

    fn broken_now(&self) -> BTreeSet<String> {
        let sides = [Side::Source, Side::Target];
        let mut broken = BTreeSet::new();
        for id in self.versions.keys() {
            if self.whole.iter().all(|whole| !whole.contains(id)) {
                broken.insert(format!("{id} is whole on neither side"));
            }
            let is_live = |&side| self.get(side, id).is_some_and(|object| is_unguarded(id, object));
            if sides.iter().all(is_live) && !self.staying.contains(id) {
                broken.insert(format!("{id} is live on both sides"));
            }
        }
        for (cluster, parts) in &self.parts {
            if sides.iter().all(|&side| self.is_running(side, cluster)) {
                broken.insert(format!("{cluster} has two managers"));
            }
            let is_others_doing = |side| side == Side::Source && self.lifted.contains(cluster);
            for side in
                sides.into_iter().filter(|&side| self.is_running(side, cluster) && !is_others_doing(side))
            {
                let absent =
                    parts.difference(&self.whole[side as usize]).filter(|id| !self.staying.contains(*id));
                broken.extend(absent.map(|id| format!("{cluster} runs on {side:?} without {id}")));
            }
        }
        broken
    }

    pub fn unsafe_delete(&self, side: Side, id: &str) -> Vec<String> {
        let objects = &self.sides[side as usize];
        let Some(object) = objects.get(id) else { return Vec::new() };
        let annotations = &object["metadata"]["annotations"];
        let keeps_annotations = self.versions.get(id).is_none_or(|versions| {
            versions
                .iter()
                .any(|version| has_fields(&without_marks(object), version, "/metadata/annotations"))
        });
        let is_copied = side == Side::Target
            || is_terminating(object)
            || self.sides[1].get(id).is_some_and(|copy| has_content(copy, &without_marks(object)));
        let users = || {
            let uses = |(cluster, parts): &(&String, &BTreeSet<String>)| {
                parts.contains(id) || is_named_after(id, cluster)
            };
            self.parts.iter().filter(uses).map(|(cluster, _)| cluster)
        };
        let is_hasty = side == Side::Source
            && users()
                .filter_map(|cluster| self.paused_at.get(cluster))
                .any(|at| at.elapsed() < SETTLE * 19 / 20);
        // One of a cycle has to go first, and the rest are a cycle still.
        let above = ancestors(|id| objects.get(id).or_else(|| self.versions.get(id)?.last()), id);
        let owns_something = objects
            .iter()
            .any(|(other, dependent)| !above.contains(other) && owners(dependent).any(|owner| owner == id));
        let faults = [
            (!annotations[DELETE_FOR_MOVE].is_string(), "it lacks delete-for-move"),
            (
                annotations[PAUSED].is_string() == id.starts_with("Cluster/"),
                "all but the Cluster must have the paused annotation",
            ),
            (!keeps_annotations, "it has lost an annotation"),
            (is_unguarded(id, object), "it lacks its guard"),
            (!is_copied, "the target lacks this version of it"),
            (users().any(|cluster| self.is_running(side, cluster)), "its Cluster is not paused"),
            (is_hasty, "the pause has not settled"),
            // A Metal3 pool goes first, since it would hand a claim that has lost its address another.
            (owns_something && !id.starts_with("IPPool/"), "it still owns something"),
        ];
        faults.into_iter().filter(|(holds, _)| *holds).map(|(_, fault)| fault.to_owned()).collect()
    }
}

fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

fn is_marked_for_deletion(object: &Value) -> bool {
    text(&object["metadata"]["annotations"][DELETE_FOR_MOVE]).starts_with("capi-move/")
}

fn is_unguarded(id: &str, object: &Value) -> bool {
    GUARDS.iter().any(|&(kind, field, value)| {
        id.starts_with(kind)
            && object.pointer(field).is_none_or(|now| value.is_some_and(|value| now != value))
    })
}

/// As its users wrote it: without the program's annotations and pause, and with a guard's old value.
fn without_marks(object: &Value) -> Value {
    let mut object = object.clone();
    let guard: Value =
        serde_json::from_str(text(&object["metadata"]["annotations"]["capi-move/guard"])).unwrap_or_default();
    if let Some(field) = guard["at"].as_str().and_then(|at| object.pointer_mut(at)) {
        *field = guard["was"].clone();
    }
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.retain(|name, value| {
            !name.starts_with("capi-move/") && !text(value).starts_with("capi-move") && !value.is_null()
        });
    }
    object.get_mut("spec").and_then(Value::as_object_mut).and_then(|spec| spec.remove("paused"));
    object
}

fn has_fields(object: &Value, version: &Value, place: &str) -> bool {
    let mut fields = version.pointer(place).and_then(Value::as_object).into_iter().flatten();
    fields.all(|(name, value)| object.pointer(place).is_some_and(|fields| &fields[name] == value))
}

fn has_content(object: &Value, version: &Value) -> bool {
    let (places, object) =
        (["/spec", "/data", "/metadata/labels", "/metadata/annotations"], without_marks(object));
    !is_terminating(&object) && places.into_iter().all(|place| has_fields(&object, version, place))
}

/// All that own an object, directly or not. Only those in a cycle with it may outlive it under it.
fn ancestors<'a>(object: impl Fn(&str) -> Option<&'a Value>, id: &str) -> BTreeSet<String> {
    let (mut found, mut open) = (BTreeSet::new(), vec![id.to_owned()]);
    while let Some(next) = open.pop() {
        open.extend(object(&next).into_iter().flat_map(owners).filter(|owner| found.insert(owner.clone())));
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HOST_PAUSE: &str = "baremetalhost.metal3.io/paused";

    fn cluster(paused: bool) -> Option<Value> {
        Some(json!({"metadata": {"name": "a"}, "spec": {"paused": paused}}))
    }

    fn machine(size: u8) -> Option<Value> {
        let owners = json!([{"kind": "Cluster", "name": "a"}]);
        let metadata = json!({"ownerReferences": owners, "annotations": {"keep": "disks"}});
        Some(json!({"metadata": metadata, "spec": {"size": size}}))
    }

    fn annotated(annotations: Value) -> Option<Value> {
        Some(json!({"metadata": {"annotations": annotations}}))
    }

    fn write(promises: &mut Promises, side: Side, method: &str, id: &str, now: Option<Value>) {
        let breaches = if method == "DELETE" { promises.unsafe_delete(side, id) } else { Vec::new() };
        promises.check_write(side, method, id, now, breaches);
    }

    fn running() -> Promises {
        let objects = [
            ("Cluster/a", cluster(false)),
            ("Machine/m", machine(1)),
            ("BareMetalHost/h", annotated(json!({}))),
        ];
        let mut promises = Promises::default();
        promises.take_in(objects.into_iter().map(|(id, object)| (Side::Source, object, id.into())).collect());
        promises
    }

    #[test]
    fn each_promise_can_be_seen_to_break() {
        use Side::{Source, Target};
        let pause = (Source, "PATCH", "Cluster/a", cluster(true));
        let delete = |id| (Source, "DELETE", id, None);
        for (steps, breach) in [
            (vec![(Target, "POST", "Cluster/a", cluster(false))], "has two managers"),
            (vec![(Target, "POST", "Cluster/a", cluster(false))], "runs on Target without Machine/m"),
            (vec![(Target, "POST", "BareMetalHost/h", annotated(json!({})))], "is live on both sides"),
            (vec![(Target, "POST", "Machine/m", machine(2)), delete("Machine/m")], "whole on neither side"),
            (vec![(Target, "POST", "Machine/m", machine(2)), delete("Machine/m")], "lacks this version"),
            (vec![delete("Machine/m")], "lacks delete-for-move"),
            (vec![delete("Machine/m")], "must have the paused annotation"),
            (vec![delete("Machine/m")], "its Cluster is not paused"),
            (
                vec![(Source, "PATCH", "Machine/m", annotated(json!({}))), delete("Machine/m")],
                "lost an annotation",
            ),
            (vec![delete("BareMetalHost/h")], "lacks its guard"),
            (vec![pause.clone(), delete("Machine/m")], "has not settled"),
            (vec![pause.clone(), delete("Cluster/a")], "still owns something"),
        ] {
            let mut promises = running();
            for (side, method, id, now) in steps {
                write(&mut promises, side, method, id, now);
            }
            assert!(
                promises.breaches.iter().any(|found| found.contains(breach)),
                "{breach}: {:?}",
                promises.breaches
            );
        }
    }

    #[test]
    fn the_program_is_blamed_neither_for_a_safe_write_nor_for_someone_elses() {
        let mut promises = running();
        write(&mut promises, Side::Target, "POST", "BareMetalHost/h", annotated(json!({ HOST_PAUSE: "" })));
        write(&mut promises, Side::Target, "POST", "Cluster/a", cluster(true));
        promises.take_in(vec![(Side::Target, cluster(false), "Cluster/a".into())]);
        write(&mut promises, Side::Source, "PATCH", "Machine/m", machine(1));
        assert_eq!(promises.breaches, [""; 0]);
    }
}

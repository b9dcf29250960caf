//! What a Cluster's Machines were before a move, and which change since then is a rollout.
//! The journal and `--record` store this, so its fields are released.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::infrastructure::{self, Sign};
use super::workload::Workload;
use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER, MACHINE, MACHINE_DEPLOYMENT, MACHINE_POOL, MACHINE_SET};
use crate::model::content::some_of;
use crate::model::{Key, Kind, Object, Presence, authorities, items, marks, text};
use crate::plan::{Plan, Unit};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    pub cluster: String,
    /// By its user, so that nothing takes it over.
    pub paused: bool,
    /// The provider ID and the node of each.
    pub machines: BTreeMap<String, (String, String)>,
    /// By `Kind/name`, what each maker of Machines makes them from.
    pub makers: BTreeMap<String, BTreeSet<String>>,
    /// By `Kind/name`, what its provider reported of each infrastructure object and host.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub infrastructure: BTreeMap<String, BTreeSet<Sign>>,
    /// By purpose, a digest of each certificate authority.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub authorities: BTreeMap<String, String>,
    pub workload: Option<Workload>,
    /// Machines of a restore that have no Node, or that the operator has removed. Each may go and be replaced.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub excused: BTreeSet<String>,
}

/// Whether a rollout shows on objects of this kind.
pub fn is_telling(kind: &Kind) -> bool {
    [CLUSTER, MACHINE, MACHINE_SET, MACHINE_DEPLOYMENT, MACHINE_POOL].into_iter().any(|name| kind.is(name))
        || (kind.group.starts_with("controlplane.") && !kind.name.ends_with("Template"))
}

pub fn label(key: &Key) -> String {
    format!("{}/{}", key.kind, key.name)
}

fn identity(machine: &Object) -> (String, String) {
    (text(machine.at("/spec/providerID")).into(), capi::node_of(machine).into())
}

/// A pool without Machines shows a replacement only in its provider IDs.
fn sources(maker: &Object) -> BTreeSet<String> {
    let templates = maker.links().iter().filter(|link| link.key.is_template() || maker.is(MACHINE_POOL));
    let servers = items(maker.at("/spec/providerIDList")).iter().map(|id| text(id).to_owned());
    templates.map(|link| label(&link.key)).chain(servers).collect()
}

impl Baseline {
    pub fn of<'a>(cluster: &Object, objects: impl IntoIterator<Item = &'a Object>) -> Self {
        let paused = marks::paused_by_user(cluster);
        let mut baseline = Self { cluster: cluster.key.name.clone(), paused, ..Self::default() };
        let objects: Vec<_> = objects.into_iter().filter(|object| !object.is(CLUSTER)).collect();
        baseline.authorities = authorities::of(&cluster.key, objects.iter().copied());
        let contracted: HashSet<_> =
            objects.iter().copied().chain([cluster]).filter_map(capi::infrastructure_of).collect();
        for object in objects {
            let is_anothers = capi::cluster_name(object).is_some_and(|name| name != cluster.key.name);
            if !is_anothers
                && infrastructure::is_infrastructure(object, &contracted)
                && let Some(signs) = infrastructure::expected(object)
            {
                baseline.infrastructure.insert(label(&object.key), signs);
            }
            let own = capi::cluster_name(object) == Some(&cluster.key.name) && is_telling(&object.kind);
            if own && object.is(MACHINE) {
                baseline.machines.insert(object.key.name.clone(), identity(object));
            } else if own || capi::control_plane_of(cluster) == Some(&object.key) {
                baseline.makers.insert(label(&object.key), sources(object));
            }
        }
        baseline
    }

    /// One for each Cluster of the plan.
    pub fn all_of(plan: &Plan) -> Vec<Self> {
        let of_unit =
            |unit: &Unit| Vec::from_iter(unit.clusters().map(|cluster| Self::of(cluster, &unit.members)));
        plan.units.iter().flat_map(of_unit).collect()
    }

    /// Takes in the Machines that the operator has added to a paused Cluster, or removed from it.
    pub fn accept_edits(&mut self, cluster: &Object, objects: &[&Object]) {
        let now = Self::of(cluster, objects.iter().copied().filter(|object| !object.is_terminating()));
        self.excused.extend(self.machines.keys().filter(|name| !now.machines.contains_key(*name)).cloned());
        for (name, identity) in now.machines {
            self.machines.entry(name).or_insert(identity);
        }
    }

    /// A provider's kind may have the name of one of Cluster API's, as Tinkerbell's Machine has.
    pub fn signs_of(&self, object: &Object) -> Option<&BTreeSet<Sign>> {
        if object.key.group == capi::CORE {
            return None;
        }
        self.infrastructure.get(&label(&object.key))
    }

    pub fn covers(&self, object: &Object) -> bool {
        capi::cluster_name(object) == Some(&self.cluster) || self.makers.contains_key(&label(&object.key))
    }

    /// The sign of a rollout in one state of an object that this covers.
    pub fn judge(&self, object: &Object, presence: Presence) -> Option<Finding> {
        let deleted = presence == Presence::Deleted;
        let (name, maker) = (&object.key.name, self.makers.get(&label(&object.key)));
        let machine = if object.is(MACHINE) { self.machines.get(name) } else { None };
        let (server, node) = identity(object);
        let change = match (machine, maker) {
            (Some(_), _) if self.excused.contains(name) => return None,
            // `compare` counts the replacements.
            (None, None) if object.is(MACHINE) && !self.excused.is_empty() => return None,
            (None, None) if object.is(MACHINE) || object.is(MACHINE_SET) => "has appeared".into(),
            (None, None) if !object.is(CLUSTER) => return None,
            // A deployment prunes its empty sets, and the Machines show any other loss.
            (None, Some(_)) if object.is(MACHINE_SET) && (deleted || object.is_terminating()) => return None,
            _ if deleted => "is gone".into(),
            _ if object.is_terminating() => "is being deleted".into(),
            (Some((was, _)), _) if !was.is_empty() && was != &server => {
                format!("has changed its provider ID from {was:?} to {server:?}")
            }
            // The node is unknown until the target has rebuilt the status.
            (Some((_, was)), _) if !was.is_empty() && !node.is_empty() && was != &node => {
                format!("has changed its node from {was} to {node}")
            }
            (_, Some(was)) if was != &sources(object) => {
                let now = sources(object);
                format!(
                    "has changed its templates or provider IDs: it now has [{}], and no longer has [{}]",
                    some_of(&now - was),
                    some_of(was - &now)
                )
            }
            _ => return None,
        };
        Some(self.rollout(&object.key, &change))
    }

    /// The signs of a rollout in all that this covers, as it is now.
    pub fn compare(&self, namespace: &str, now: &[Object]) -> Vec<Finding> {
        let present: BTreeSet<_> = now.iter().map(|object| &object.key).collect();
        let expected = self
            .machines
            .keys()
            .filter(|name| !self.excused.contains(*name))
            .map(|name| Key::new(MACHINE, namespace, name));
        let gone = expected
            .chain([Key::new(CLUSTER, namespace, &self.cluster)])
            .filter(|key| !present.contains(key));
        let changed = now.iter().filter_map(|object| self.judge(object, Presence::Present));
        let labels: BTreeSet<_> = present.iter().map(|key| label(key)).collect();
        let lost = self
            .makers
            .keys()
            .filter(|maker| !labels.contains(*maker))
            .filter_map(|maker| maker.split_once('/'));
        let lost = lost
            .filter(|&(kind, _)| kind != MACHINE_SET.1)
            .map(|(kind, name)| Key::new(("", kind), namespace, name));
        let is_new = |object: &&Object| object.is(MACHINE) && !self.machines.contains_key(&object.key.name);
        let mut findings: Vec<_> =
            gone.chain(lost).map(|key| self.rollout(&key, "is gone")).chain(changed).collect();
        if !self.excused.is_empty() {
            let surplus = now.iter().filter(is_new).skip(self.excused.len());
            findings.extend(surplus.map(|machine| self.rollout(&machine.key, "has appeared")));
        }
        findings
    }

    fn rollout(&self, key: &Key, change: &str) -> Finding {
        let remedy = format!(
            "pause Cluster {} to halt it, and read its controllers' logs for the cause",
            self.cluster
        );
        Check::Rollout.error(change, remedy).about(key)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Presence::{Deleted, Present};
    use crate::model::samples::{object, of_group};

    #[test]
    fn each_sign_of_a_rollout_is_named_and_a_status_being_rebuilt_is_none() {
        let own = |kind, name| object(kind, name).with("/spec/clusterName", "a");
        let cluster = object("Cluster", "a");
        let machine = own("Machine", "m").with("/spec/providerID", "p").with("/status/nodeRef/name", "n");
        let from = |name| json!({"apiGroup": "g", "kind": "BoxTemplate", "name": name});
        let deployment =
            |name| own("MachineDeployment", "d").with("/spec/template/spec/infrastructureRef", from(name));
        let pool = |id| own("MachinePool", "p").with("/spec/providerIDList", json!([id]));
        let before = [cluster.clone(), machine.clone(), deployment("old"), pool("1")];
        let baseline = Baseline::of(&cluster, &before);
        assert_eq!(baseline.compare("fleet", &before), []);
        assert_eq!(baseline.judge(&machine.with("/status", json!({})), Present), None);
        for (changed, presence, sign) in [
            (own("Machine", "new"), Present, "Machine fleet/new has appeared"),
            (own("MachineSet", "new"), Present, "MachineSet fleet/new has appeared"),
            (machine.clone(), Deleted, "is gone"),
            (machine.with("/metadata/deletionTimestamp", "now"), Present, "is being deleted"),
            (machine.with("/spec/providerID", "q"), Present, "provider ID"),
            (machine.with("/status/nodeRef/name", "o"), Present, "node from n to o"),
            (deployment("new"), Present, "now has [BoxTemplate/new], and no longer has [BoxTemplate/old]"),
            (pool("1"), Deleted, "is gone"),
            (pool("2"), Present, "now has [2], and no longer has [1]"),
        ] {
            assert!(
                baseline.judge(&changed, presence).is_some_and(|found| found.message.contains(sign)),
                "{sign}"
            );
        }
        assert_eq!(baseline.compare("fleet", &[]).len(), before.len());
    }

    #[test]
    fn a_baseline_covers_its_own_cluster_and_control_plane_and_no_other() {
        let planes = "controlplane.cluster.x-k8s.io";
        let cluster = object("Cluster", "a")
            .with("/spec/controlPlaneRef", json!({"apiGroup": planes, "kind": "Plane", "name": "p"}));
        let of = |cluster: &str, object: Object| object.with("/spec/clusterName", cluster);
        let (plane, set) = (of_group(planes, "Plane", "p"), of("a", object("MachineSet", "s")));
        let (stranger, other) = (of("b", object("Machine", "m")), of("a", object("Box", "b")));
        let baseline = Baseline::of(&cluster, [&plane, &set, &stranger, &other]);
        assert_eq!(Vec::from_iter(baseline.makers.keys()), ["MachineSet/s", "Plane/p"]);
        assert!(baseline.machines.is_empty() && !baseline.covers(&stranger));
        assert!(baseline.covers(&plane) && baseline.covers(&other));
        assert!(is_telling(&plane.kind) && !is_telling(&of_group(planes, "PlaneTemplate", "t").kind));

        let is_loss = |object| baseline.judge(object, Deleted).is_some();
        assert_eq!([&cluster, &plane, &set, &other].map(is_loss), [true, true, false, false]);
    }

    #[test]
    fn a_machine_that_the_operator_removed_may_be_replaced_once_and_no_other_may_go() {
        let (cluster, machine) =
            (object("Cluster", "a"), |name| object("Machine", name).with("/spec/clusterName", "a"));
        let mut baseline = Baseline::of(&cluster, &[machine("kept"), machine("stale")]);
        let stale = machine("stale").with("/metadata/deletionTimestamp", "now");
        baseline.accept_edits(&cluster, &[&machine("kept"), &stale, &machine("added")]);
        let signs = |names: &[&'static str]| {
            let now: Vec<_> = names.iter().map(|name| machine(name)).chain([cluster.clone()]).collect();
            baseline.compare("fleet", &now).into_iter().map(|found| found.message).collect::<String>()
        };
        assert_eq!(
            (baseline.judge(&stale, Present), signs(&["kept", "added", "new"])),
            (None, String::new())
        );
        assert_eq!(signs(&["kept", "added", "new", "more"]), "Machine fleet/more has appeared");
        assert_eq!(signs(&["added"]), "Machine fleet/kept is gone");
    }

    #[test]
    fn only_its_users_pause_spares_a_cluster_the_take_over() {
        let is_paused = |cluster: &Object| Baseline::of(cluster, []).paused;
        let (running, paused) = (object("Cluster", "a"), object("Cluster", "a").with("/spec/paused", true));
        let by_us = paused.annotated(marks::PAUSED_FROM, "unset");
        assert_eq!([&running, &paused, &by_us].map(is_paused), [false, true, false]);
    }
}

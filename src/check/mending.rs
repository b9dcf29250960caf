//! Whether a lost object can be created again under running controllers, without harm.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::identity::{self, Identity};
use super::{Check, Finding, wholeness};
use crate::model::capi::{self, CLUSTER, MACHINE, MACHINE_SET};
use crate::model::{Key, Object, Snapshot, status, text};

pub struct Mending<'a> {
    /// All that the backups have shown.
    pub saved: &'a Snapshot,
    /// What the target has. It must have been asked for each owner and each referent of a lost object.
    pub live: &'a Snapshot,
    /// What is to be created.
    pub lost: &'a BTreeMap<Key, Object>,
    /// The Cluster of each saved object that has one.
    pub clusters: &'a HashMap<Key, Key>,
    /// By Cluster, as far as they could be read.
    pub nodes: &'a HashMap<Key, Result<Vec<Object>, String>>,
}

/// Its owners, and what it cannot do without.
pub fn needs(object: &Object) -> Vec<Key> {
    let required = object.links().iter().filter(|link| link.required).map(|link| link.key.clone());
    object.owners().map(|owner| owner.key(&object.key.namespace)).chain(required).collect()
}

impl Mending<'_> {
    /// The first reason not to create it.
    pub fn objection(&self, object: &Object) -> Option<Finding> {
        let objection = self
            .of_its_cluster(object)
            .or_else(|| of_its_state(object))
            .or_else(|| self.of_its_server(object))
            .or_else(|| self.of_its_needs(object));
        objection.map(|finding| finding.about(&object.key))
    }

    /// Why servers would be made or deleted. It counts on the other lost objects, so it is asked once those are settled.
    pub fn rollout(&self, object: &Object) -> Option<Finding> {
        self.of_replicas(object).map(|finding| finding.about(&object.key))
    }

    /// Whether it is a template or an emptied MachineSet that nothing uses, such as a rollout leaves and later removes.
    /// A request for a remediation goes when that is over, and would have a healthy server restarted.
    pub fn is_obsolete(&self, object: &Object) -> bool {
        let is_user = |other: &Object| other.links().iter().any(|link| link.key == object.key);
        capi::is_emptied_set(object)
            || object.key.kind.ends_with("Remediation")
            || (object.key.is_template() && !self.afterwards().any(is_user))
    }

    fn afterwards(&self) -> impl Iterator<Item = &Object> {
        self.live.iter().filter(|object| !object.is_terminating()).chain(self.lost.values())
    }

    fn of_its_cluster(&self, object: &Object) -> Option<Finding> {
        let cluster = self.clusters.get(&object.key)?;
        let Some(live) = self.live.get(cluster).filter(|live| !live.is_terminating()) else {
            let message = format!("is part of {cluster}, which the target does not have, or is deleting");
            let remedy =
                format!("if its servers still run, restore it whole, with --cluster {}", cluster.name);
            return Some(Check::Scope.error(message, remedy));
        };
        if self.saved.get(cluster).is_some_and(|saved| saved.uid() == live.uid()) {
            return None;
        }
        // The CA cannot tell, since it may be just what is lost.
        let servers = |objects| Identity::all(objects).remove(cluster).unwrap_or_default().servers;
        let message =
            format!("is part of {cluster}, and the target's Cluster of that name has none of its servers");
        let another = Check::Conflict.error(message, "check --to, and the backup").unskippable();
        servers(self.saved).is_disjoint(&servers(self.live)).then_some(another)
    }

    /// Deleting a Machine, or a Cluster's infrastructure, mostly destroys what it stands for.
    fn of_its_server(&self, object: &Object) -> Option<Finding> {
        let cluster = self.clusters.get(&object.key)?;
        let is_its = |holder: &&Object| {
            holder.key == object.key
                || [capi::infrastructure_of(holder), capi::control_plane_of(holder)]
                    .contains(&Some(&object.key))
        };
        let holder = self.afterwards().filter(|other| other.is(MACHINE) || other.is(CLUSTER)).find(is_its)?;
        let nodes = match self.nodes.get(cluster)? {
            Ok(nodes) => nodes,
            Err(cause) => {
                let message =
                    format!("may stand for something that is gone, and the Nodes cannot be read: {cause}");
                let remedy =
                    "run this where the workload cluster can be reached, or look at your provider yourself";
                return Some(Check::Nodes.error(message, remedy));
            }
        };
        if holder.is(CLUSTER) {
            return None;
        }
        let server = identity::server_of(holder);
        let has_it = |other: &&Object| server.is_some() && identity::server_of(other) == server;
        if let Some(other) = self.live.of(MACHINE).filter(|other| other.key != holder.key).find(has_it) {
            let message = format!("stands for a server that {} has by now", other.key);
            return Some(Check::Conflict.error(message, "leave it out").unskippable());
        }
        // A Node outlives its server until something removes it.
        let is_alive = |node: &Object| {
            capi::condition(node, "Ready").is_none_or(|ready| ready["status"] == "True")
                && !node.is_terminating()
        };
        let message = format!(
            "stands for a server that is no ready Node ({}), so that has probably gone",
            server.as_deref().unwrap_or("it has no provider ID").escape_debug()
        );
        let gone = Check::Nodes.error(message, "leave it out: its owner makes a new Machine if it needs one");
        (!nodes.iter().filter(has_it).any(is_alive)).then_some(gone)
    }

    /// An owner outside the backup is looked for when the object is created.
    fn of_its_needs(&self, object: &Object) -> Option<Finding> {
        let is_lacking = |key: &Key| {
            let Some(saved) = self.saved.referent(key) else { return false };
            !self.lost.contains_key(&saved.key)
                && self.live.get(&saved.key).is_none_or(Object::is_terminating)
        };
        let lacking = needs(object).into_iter().find(is_lacking)?;
        let remedy = format!("add --only {}/{}, or use --missing", lacking.kind, lacking.name);
        Some(Check::Reference.error(format!("needs {lacking}, which is lost too"), remedy).unskippable())
    }

    fn of_replicas(&self, object: &Object) -> Option<Finding> {
        let machines = || self.afterwards().filter(|other| other.is(MACHINE));
        if object.is(MACHINE) {
            let owner = object.owners().next()?.key(&object.key.namespace);
            let wanted = self.afterwards().find(|other| other.key == owner)?.at("/spec/replicas").as_u64()?;
            let is_sibling =
                |other: &&Object| other.owners().any(|its| its.key(&other.key.namespace) == owner);
            let message =
                format!("has been replaced, so {owner} would have too many Machines, and delete one");
            let remedy = "raise its replicas first, or leave this Machine out and remove its server by hand";
            return (machines().filter(is_sibling).count() as u64 > wanted)
                .then(|| Check::WillRoll.error(message, remedy));
        }
        let is_control_plane =
            self.live.of(CLUSTER).any(|it| capi::control_plane_of(it) == Some(&object.key));
        if object.at("/spec/replicas").as_u64().is_none_or(|replicas| replicas == 0) && !is_control_plane {
            return None;
        }
        let neighbours = self.saved.iter().filter(|other| other.key.namespace == object.key.namespace);
        let below = wholeness::with_dependents(
            BTreeSet::from([object.key.clone()]),
            &Vec::from_iter(neighbours.cloned()),
        );
        // An owner is created before what it owns, and its controller would find nothing there.
        let is_lost_too = |key: &&Key| {
            *key != &object.key && (key.is(MACHINE) || key.is(MACHINE_SET)) && self.lost.contains_key(key)
        };
        let cluster = self.clusters.get(&object.key).and_then(|cluster| self.live.get(cluster));
        if let Some(child) = below.iter().find(is_lost_too).filter(|_| !cluster.is_some_and(capi::is_paused))
        {
            let message =
                format!("would be there before {child}, and its controller would make another at once");
            let remedy = "set the Cluster's spec.paused, run this again, and then unpause it";
            return Some(Check::WillRoll.error(message, remedy).unskippable());
        }
        if machines().any(|machine| below.contains(&machine.key)) {
            return None;
        }
        if is_control_plane {
            let message = "has lost all of its Machines, so it would start a new, empty cluster";
            let finding = Check::WillRoll.error(message, "bring back a Machine with it, if a server is left");
            return below.iter().any(|key| key.is(MACHINE)).then(|| finding.unskippable());
        }
        let message = "has none of its Machines left, so it would make new servers";
        Some(Check::WillRoll.error(message, "skip this check if you want those"))
    }
}

fn of_its_state(object: &Object) -> Option<Finding> {
    if object.is_terminating() {
        let message =
            format!("was being deleted already at {}", text(object.at("/metadata/deletionTimestamp")));
        return Some(
            Check::Departed.error(message, "take it from an earlier generation, with --at").unskippable(),
        );
    }
    let holds_state =
        object.may_run_only_once() || status::is_carried(object) || object.pools().next().is_some();
    let message =
        "holds the state of a server or of addresses, which a running controller would take for new";
    let remedy = "write the generation to a folder with `backups export`, and follow your provider's own recovery guide";
    holds_state.then(|| Check::HostState.error(message, remedy).unskippable())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{claimed_host, object};
    use crate::plan::samples::snapshot;

    fn cluster() -> Object {
        object("Cluster", "a").with("/spec/controlPlaneRef", json!({"kind": "Plane", "name": "p"}))
    }

    fn machine(name: &str, owner: &Object) -> Object {
        object("Machine", name)
            .owned_by(owner)
            .with("/spec", json!({"clusterName": "a", "providerID": "lab://1"}))
    }

    /// The objection to the first of `lost`. The backup also has what is `gone` and is not to come back.
    fn objection(
        lost: &[&Object],
        live: &[&Object],
        gone: &[&Object],
        node: Option<&str>,
    ) -> Option<Finding> {
        let owned = |objects: &[&Object]| Vec::from_iter(objects.iter().map(|&object| object.clone()));
        let saved = snapshot(&[owned(lost), owned(gone), vec![cluster()]].concat());
        let node = node
            .map(|ready| object("Node", "n").with("/spec/providerID", "lab://1").reporting("Ready", ready));
        let mending = Mending {
            saved: &saved,
            live: &snapshot(&owned(live)),
            lost: &owned(lost).into_iter().map(|object| (object.key.clone(), object)).collect(),
            clusters: &[(lost[0].key.clone(), cluster().key.clone())].into(),
            nodes: &[(cluster().key.clone(), node.map(|node| vec![node]).ok_or("refused".into()))].into(),
        };
        mending.objection(lost[0]).or_else(|| mending.rollout(lost[0]))
    }

    #[test]
    fn each_harm_is_refused() {
        let (cluster, secret, host) = (&cluster(), &object("Secret", "s"), &claimed_host("h"));
        let (set, plane) = (&object("MachineSet", "w").with("/spec/replicas", 1), &object("Plane", "p"));
        let (worker, member, heir) = (&machine("w", set), &machine("cp", plane), &machine("heir", cluster));
        let (another, dying) =
            (&cluster.with("/metadata/uid", "another"), &secret.with("/metadata/deletionTimestamp", "now"));
        let ready = Some("True");
        for (found, expected) in [
            (objection(&[secret], &[cluster], &[], None), &[][..]),
            (objection(&[secret], &[], &[], None), &["final scope: does not have"]),
            (objection(&[secret], &[another], &[], None), &["final conflict: has none of its servers"]),
            (objection(&[dying], &[cluster], &[], None), &["final departed: was being deleted"]),
            (objection(&[host], &[cluster], &[], ready), &["final host-state: would take for new"]),
            (objection(&[worker], &[cluster, set], &[], ready), &[]),
            (objection(&[worker], &[cluster, set], &[], Some("Unknown")), &["error nodes: no ready Node"]),
            (objection(&[worker], &[cluster, set], &[], None), &["error nodes: cannot be read"]),
            (
                objection(&[worker], &[cluster, set, heir], &[], ready),
                &["final conflict: Machine fleet/heir"],
            ),
            (objection(&[worker], &[cluster], &[set], ready), &["final reference: MachineSet fleet/w"]),
            (objection(&[set], &[cluster, worker], &[worker], None), &[]),
            (objection(&[set], &[cluster], &[worker], None), &["error will-roll: new servers"]),
            (objection(&[plane, member], &[cluster], &[], ready), &["final will-roll: make another at once"]),
            (objection(&[plane, member], &[&cluster.with("/spec/paused", true)], &[], ready), &[]),
            (objection(&[plane], &[cluster], &[member], ready), &["final will-roll: new, empty cluster"]),
        ] {
            assert_findings(found, expected);
        }
    }
}

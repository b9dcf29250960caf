//! Whether a reading of a Cluster is fit to take the place of its last backup. One that is being moved
//! or wiped looks, object by object, like one that is being changed.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::hosts;
use super::references::Missing;
use crate::model::capi::{self, CLUSTER, DELETE_FOR_MOVE, MACHINE};
use crate::model::{Key, Object, Owner, marks};
use crate::plan::Plan;

/// Backups store this.
#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct Flaw {
    pub cause: Cause,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// Another management cluster may run it by now.
    Move,
    Deletion,
    Other,
}

impl Cause {
    pub fn since(self, reason: impl Into<String>) -> Flaw {
        Flaw { cause: self, reason: reason.into() }
    }
}

/// Why these members of a unit are not the whole of it. `missing` is that of their plan.
pub fn flaw(
    members: &[Object],
    is_paused: bool,
    missing: &[Missing],
    exists: impl Fn(&Object, Owner) -> bool,
) -> Option<Flaw> {
    let is_member = |key: &&&Key| members.iter().any(|member| &member.key == **key);
    let lacking =
        missing.iter().find_map(|missing| Some(lack(missing.key, missing.needed_by.iter().find(is_member)?)));
    let orphan = members.iter().find_map(|member| {
        let is_gone =
            |owner: &Owner| capi::is_cluster_api_group(&owner.key("").group) && !exists(member, *owner);
        let owner = member.owners().find(is_gone)?.key(&member.key.namespace);
        Some(Cause::Other.since(format!("{owner} is missing, and it owns {}", member.key)))
    });
    let mut clusters = members.iter().filter(|member| member.is(CLUSTER));
    // What a stalled clusterctl leaves: it deletes the leaves first, which nothing is seen to require.
    let is_gutted = |cluster: &Object| {
        let is_kubeadm =
            capi::control_plane_of(cluster).is_some_and(|plane| plane.kind == "KubeadmControlPlane");
        let authority = Key::new(("", "Secret"), &cluster.key.namespace, &format!("{}-ca", cluster.key.name));
        let is_vital = [
            members.iter().any(|member| member.key == authority),
            has_control_plane_machine(cluster, members),
        ];
        is_paused && is_kubeadm && capi::control_plane_is_initialized(cluster) && is_vital.contains(&false)
    };
    (leaving(members, is_paused).map(|key| Cause::Move.since(format!("a move is taking {key} away"))))
        .or_else(|| {
            clusters.clone().any(Object::is_terminating).then(|| Cause::Deletion.since("it is being deleted"))
        })
        .or(lacking)
        .or(orphan)
        .or_else(|| lost_state(members))
        .or_else(|| {
            clusters.any(is_gutted).then(|| {
                Cause::Other.since("it is paused, and lacks its CA or all of its control-plane Machines")
            })
        })
}

pub fn lost_state(objects: &[Object]) -> Option<Flaw> {
    let host = objects.iter().find(|object| hosts::has_lost_state(object))?;
    Some(Cause::Other.since(format!("{} is in use, but has no record of its state", host.key)))
}

pub fn lack(key: &Key, user: &Key) -> Flaw {
    Cause::Other.since(format!("{key} is missing, and {user} needs it"))
}

/// A Machine that is being deleted outlives its server and its bootstrap config, for days if a hook holds it.
/// A restore could only refuse what is left of it, so a backup leaves that out.
pub fn remains(members: &[Object], missing: &[Missing]) -> BTreeSet<Key> {
    let lacks_something =
        |member: &&Object| missing.iter().any(|missing| missing.needed_by.contains(&&member.key));
    let going =
        members.iter().filter(|member| member.is(MACHINE) && member.is_terminating()).filter(lacks_something);
    with_dependents(going.map(|machine| machine.key.clone()).collect(), members)
}

/// `keys`, and those of `objects` that the garbage collector would delete after them.
pub fn with_dependents(mut keys: BTreeSet<Key>, objects: &[Object]) -> BTreeSet<Key> {
    while !keys.is_empty() {
        let is_orphan = |object: &&Object| {
            let mut owners = object.owners().map(|owner| owner.key(&object.key.namespace)).peekable();
            !keys.contains(&object.key)
                && owners.peek().is_some()
                && owners.all(|owner| keys.contains(&owner))
        };
        match Vec::from_iter(objects.iter().filter(is_orphan).map(|object| object.key.clone())) {
            none if none.is_empty() => break,
            orphans => keys.extend(orphans),
        }
    }
    keys
}

fn has_control_plane_machine(cluster: &Object, members: &[Object]) -> bool {
    members.iter().any(|member| member.is(MACHINE) && capi::is_in_control_plane(member, cluster))
}

/// The sign that a move, which may be another tool's or over by now, has come between two readings.
pub fn overtaken(first: &Plan, last: &Plan) -> Option<String> {
    first.units.iter().chain(&last.units).find_map(|unit| {
        let (before, now) = (first.unit(&unit.name), last.unit(&unit.name));
        let is_paused = before.clusters().chain(now.clusters()).any(capi::is_paused);
        let is_gone = |member: &&Object| {
            !member.is_terminating() && now.members.iter().all(|other| other.key != member.key)
        };
        let lost = before.members.iter().filter(is_gone).find(|member| is_paused || member.is(CLUSTER));
        let leaving = leaving(&now.members, is_paused).map(|key| format!("a move is taking {key} away"));
        leaving.or(lost.map(|member| format!("{} went while it was being read, as in a move", member.key)))
    })
}

/// A member that a move, ours or clusterctl's, is about to delete. Every move pauses first.
pub fn leaving(members: &[Object], is_paused: bool) -> Option<&Key> {
    let is_marked = |member: &&Object| {
        marks::deleted_with(member).is_some() || (is_paused && member.annotation(DELETE_FOR_MOVE).is_some())
    };
    members.iter().find(is_marked).map(|member| &member.key)
}

/// Counts what no running Cluster ever loses: each of its authorities, and its last control-plane Machine.
pub fn vitals(members: &[Object]) -> usize {
    let of = |cluster: &Object| {
        let is_authority = |member: &&Object| {
            let suffix = member.key.name.strip_prefix(&cluster.key.name).filter(|_| member.key.is_secret());
            matches!(suffix, Some("-ca" | "-etcd" | "-sa" | "-proxy"))
        };
        members.iter().filter(is_authority).count() + usize::from(has_control_plane_machine(cluster, members))
    };
    members.iter().filter(|member| member.is(CLUSTER)).map(of).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::references::missing;
    use crate::model::samples::{claimed_host, object};
    use crate::plan::samples::{plan, snapshot};

    #[test]
    fn each_sign_of_a_move_or_a_wipe_is_a_flaw() {
        let cluster = object("Cluster", "a");
        let machine = object("Machine", "m").owned_by(&cluster);
        let server = json!({"apiGroup": "cluster.x-k8s.io", "kind": "Box", "name": "m"});
        let marked = machine.annotated(DELETE_FOR_MOVE, "");
        for (objects, expected) in [
            ([cluster.clone(), machine.clone()], ""),
            ([cluster.clone(), marked.clone()], ""),
            ([cluster.with("/spec/paused", true), marked], "a move is taking Machine fleet/m away"),
            ([cluster.with("/metadata/deletionTimestamp", "now"), machine.clone()], "it is being deleted"),
            (
                [cluster.clone(), machine.with("/spec/infrastructureRef", server)],
                "Box fleet/m is missing, and Machine fleet/m needs it",
            ),
            (
                [cluster.clone(), claimed_host("h").owned_by(&cluster)],
                "BareMetalHost fleet/h is in use, but has no record of its state",
            ),
            (
                [cluster.clone(), machine.owned_by(&object("MachineSet", "s"))],
                "MachineSet fleet/s is missing, and it owns Machine fleet/m",
            ),
        ] {
            let (plan, snapshot) = (plan(&objects), snapshot(&objects));
            let exists = |_: &Object, owner: Owner| snapshot.iter().any(|object| object.uid() == owner.uid());
            assert_eq!(
                flaw(&objects, capi::is_paused(&objects[0]), &missing(&plan, &snapshot), exists)
                    .map(|flaw| flaw.reason)
                    .unwrap_or_default(),
                expected
            );
        }
    }

    #[test]
    fn a_paused_kubeadm_cluster_without_its_ca_or_its_machines_is_half_moved() {
        let cluster = object("Cluster", "a").with("/status/controlPlaneReady", true);
        let cluster =
            cluster.with("/spec/controlPlaneRef", json!({"kind": "KubeadmControlPlane", "name": "p"}));
        let all =
            [object("Secret", "a-ca"), cluster, object("Machine", "m").labelled(capi::CONTROL_PLANE, "")];
        let is_flawed = |(members, is_paused)| flaw(members, is_paused, &[], |_, _| true).is_some();
        let cases = [(&all[..], true), (&all[1..], true), (&all[..2], true), (&all[1..], false)];
        assert_eq!(cases.map(is_flawed), [false, true, true, false]);
    }

    #[test]
    fn only_a_machine_that_is_being_deleted_and_has_lost_its_server_is_left_out() {
        let server = json!({"apiGroup": "cluster.x-k8s.io", "kind": "Box", "name": "m"});
        let (cluster, machine) =
            (object("Cluster", "a"), object("Machine", "m").with("/spec/infrastructureRef", server));
        let machine = machine.owned_by(&cluster);
        let going = machine.with("/metadata/deletionTimestamp", "now");
        let left_out = |machine: &Object, other: &str| {
            let objects = [cluster.clone(), machine.clone(), object(other, "m").owned_by(machine)];
            remains(&objects, &missing(&plan(&objects), &snapshot(&objects))).len()
        };
        assert_eq!(
            [left_out(&going, "Secret"), left_out(&going, "Box"), left_out(&machine, "Secret")],
            [2, 0, 0]
        );
    }

    #[test]
    fn a_reading_is_overtaken_if_a_cluster_goes_or_loses_an_object_while_it_is_paused() {
        let (running, paused) = (object("Cluster", "a"), object("Cluster", "a").with("/spec/paused", true));
        let machine = object("Machine", "m").owned_by(&running);
        let first = plan(&[running.clone(), machine.clone()]);
        assert_eq!(overtaken(&first, &plan(&[paused.clone(), machine])), None);
        assert_eq!(overtaken(&first, &plan(std::slice::from_ref(&running))), None);
        assert!(overtaken(&first, &plan(&[paused])).unwrap().starts_with("Machine fleet/m went"));
        assert!(overtaken(&first, &plan(&[])).unwrap().starts_with("Cluster fleet/a went"));
        assert_eq!(overtaken(&plan(&[running.with("/metadata/deletionTimestamp", "now")]), &plan(&[])), None);
    }

    #[test]
    fn only_authorities_and_the_last_control_plane_machine_are_vital() {
        let member = |name| object("Machine", name).labelled(capi::CONTROL_PLANE, "");
        let others = [object("Secret", "a-kubeconfig"), object("Machine", "worker"), object("Cluster", "a")];
        assert_eq!(vitals(&others), 0);
        assert_eq!(vitals(&[&others[..], &[object("Secret", "a-ca"), member("1"), member("2")]].concat()), 2);
    }
}

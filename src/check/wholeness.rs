//! Is a Cluster whole? A move, a backup, the follower, a restore, a drill and `verify` all ask [`lacks`].
//! One that is being moved or wiped looks, object by object, like one that is being changed.

use std::collections::{BTreeMap, BTreeSet};

use super::{Check, Finding, hosts, references};
use crate::model::capi::{self, CLUSTER, DELETE_FOR_MOVE, MACHINE, control_plane_machines};
use crate::model::content::some_of;
use crate::model::saved::{Cause, Flaw};
use crate::model::{Key, Object, Snapshot, authorities, marks};
use crate::plan::{Plan, Unit};

/// Something that a Cluster or a shared object cannot do without.
#[derive(Clone)]
pub struct Lack {
    pub need: Need,
    /// What is missing. For a state or a control plane's Machines, what they are of.
    pub key: Key,
    pub users: Vec<Key>,
}

#[derive(Clone, PartialEq)]
pub enum Need {
    Reference,
    Owner,
    Authority,
    Machines,
    /// With the annotation that would carry it.
    State(String),
}

/// What the objects of the plan need, and `snapshot` does not have.
pub fn lacks(plan: &Plan, snapshot: &Snapshot) -> Vec<Lack> {
    let mut lacks = vital_lacks(&Vec::from_iter(plan.shared_objects().cloned()));
    lacks.extend(plan.units.iter().flat_map(|unit| vital_lacks(&unit.members)));
    for (key, users) in references::missing(plan, snapshot) {
        lacks.push(Lack {
            need: Need::Reference,
            key: key.clone(),
            users: users.into_iter().cloned().collect(),
        });
    }
    for (key, users) in missing_owners(plan, snapshot) {
        if lacks.iter().all(|lack| lack.key != key) {
            lacks.push(Lack { need: Need::Owner, key, users });
        }
    }
    lacks
}

/// Those that show among a unit's own objects.
pub fn vital_lacks(objects: &[Object]) -> Vec<Lack> {
    let mut lacks = Vec::new();
    let mut add =
        |need, key: &Key, user: &Key| lacks.push(Lack { need, key: key.clone(), users: vec![user.clone()] });
    let find = |key: &Key| objects.iter().find(|object| &object.key == key);
    for cluster in objects.iter().filter(|object| object.is(CLUSTER)) {
        let Some(plane) = started_kubeadm_plane(cluster, objects) else { continue };
        for purpose in purposes(find(plane)) {
            let secret = authorities::secret_of(&cluster.key, purpose);
            if find(&secret).is_none() {
                add(Need::Authority, &secret, &cluster.key);
            }
        }
        if control_plane_machines(cluster, objects).next().is_none() {
            add(Need::Machines, plane, &cluster.key);
        }
    }
    for host in objects.iter().filter(|object| hosts::has_lost_state(object)) {
        add(Need::State(host.rule().status_annotation.clone().unwrap_or_default()), &host.key, &host.key);
    }
    lacks
}

/// A KubeadmControlPlane makes up whatever it does not find. A copy has no status, so its servers count too.
fn started_kubeadm_plane<'a>(cluster: &'a Object, members: &[Object]) -> Option<&'a Key> {
    let plane = capi::control_plane_of(cluster).filter(|plane| plane.kind == "KubeadmControlPlane")?;
    let has_server = |machine: &Object| machine.thawed().at("/spec/providerID").is_string();
    let has_started = capi::control_plane_is_initialized(&cluster.thawed())
        || control_plane_machines(cluster, members).any(has_server);
    has_started.then_some(plane)
}

/// The authorities that a KubeadmControlPlane needs. An external etcd has its own.
fn purposes(plane: Option<&Object>) -> &'static [&'static str] {
    let external = "/spec/kubeadmConfigSpec/clusterConfiguration/etcd/external";
    match plane {
        Some(plane) if plane.thawed().at(external).is_null() => &["ca", "sa", "proxy", "etcd"],
        _ => &["ca", "sa", "proxy"],
    }
}

/// Only those of Cluster API's own kinds, since any other owner may be outside the plan.
fn missing_owners(plan: &Plan, snapshot: &Snapshot) -> BTreeMap<Key, Vec<Key>> {
    let mut missing: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in plan.units.iter().flat_map(|unit| &unit.members) {
        for owner in member.owners().map(|owner| owner.key(&member.key.namespace)) {
            if owner.group == capi::CORE && snapshot.get(&owner).is_none() {
                missing.entry(owner).or_default().push(member.key.clone());
            }
        }
    }
    missing
}

impl Lack {
    pub fn bears_on(&self, objects: &[Object]) -> bool {
        objects.iter().any(|object| self.users.contains(&object.key))
    }

    /// The Clusters that it keeps from running. There are none if only shared objects have the need.
    pub fn clusters<'a>(&self, plan: &'a Plan) -> Vec<&'a Key> {
        let units = plan.units.iter().filter(|unit| self.bears_on(&unit.members));
        units.flat_map(Unit::clusters).map(|cluster| &cluster.key).collect()
    }

    /// `place` is where it was looked for. `remedy` is for an object that is missing there.
    pub fn finding(&self, place: &str, remedy: &str) -> Finding {
        let users = some_of(&self.users);
        let finding = match &self.need {
            Need::Reference => Check::Reference
                .error(format!("is needed by {users}, and is not among the objects of {place}"), remedy),
            Need::Owner => {
                Check::Reference.error(format!("owns {users}, and is not among the objects of {place}"), remedy)
            }
            Need::Machines => Check::Reference
                .error(format!("has no Machine in {place}, so it would start a new, empty cluster"), remedy),
            Need::Authority => Check::Authority.error(
                format!(
                    "is not among the objects of {place}, so the control plane would make a new certificate \
                     authority, which the running cluster does not trust"
                ),
                "put the Secret back, from an earlier backup or from /etc/kubernetes/pki on a control-plane server",
            ),
            Need::State(annotation) => return hosts::lost_state(&self.key, annotation),
        };
        finding.about(&self.key)
    }

    pub fn flaw(&self) -> Flaw {
        let (key, user) = (&self.key, some_of(self.users.first()));
        Cause::Other.since(match self.need {
            Need::Reference => format!("{key} is missing, and {user} needs it"),
            Need::Owner => format!("{key} is missing, and it owns {user}"),
            Need::Authority => format!("it has lost a certificate authority, {key}"),
            Need::Machines => format!("{key} has no Machine"),
            Need::State(_) => format!("{key} is in use, but has no record of its state"),
        })
    }
}

/// `before` and `now` are digests of a Cluster's authorities, by purpose. `now` is of the target.
pub fn replaced_authorities(
    cluster: &Key,
    before: &BTreeMap<String, String>,
    now: &BTreeMap<String, String>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (purpose, _) in before.iter().filter(|&(purpose, digest)| now.get(purpose) != Some(digest)) {
        let message = "is missing on the target or has other keys than before, and the running cluster trusts \
                       only the earlier ones";
        let remedy =
            "put the earlier Secret back, or skip this check if the authority was rotated on purpose";
        findings
            .push(Check::Authority.error(message, remedy).about(&authorities::secret_of(cluster, purpose)));
    }
    findings
}

/// The sign that these members of a unit are on their way out, or have not yet all arrived.
pub fn in_transit(members: &[Object], is_paused: bool) -> Option<Flaw> {
    if let Some(key) = leaving(members, is_paused) {
        return Some(Cause::Move.since(format!("a move is taking {key} away")));
    }
    let mut clusters = members.iter().filter(|member| member.is(CLUSTER));
    if clusters.clone().any(|cluster| marks::origin(cluster).is_some()) {
        return Some(Cause::Move.since("a move or a restore has not finished with it"));
    }
    let deleted = clusters.find(|cluster| cluster.is_terminating())?;
    Some(Cause::Deletion.since(format!("{} is being deleted", deleted.key)))
}

/// A Machine that is being deleted outlives its server and its bootstrap config, for days if a hook holds it.
/// A restore could only refuse what is left of it, so a backup leaves that out.
pub fn remains(members: &[Object], lacks: &[Lack]) -> BTreeSet<Key> {
    let lacks_something = |member: &&Object| lacks.iter().any(|lack| lack.users.contains(&member.key));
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{claimed_host, object};
    use crate::plan::samples::{plan, snapshot};

    fn lacks_among(objects: &[Object]) -> Vec<Lack> {
        lacks(&plan(objects), &snapshot(objects))
    }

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
            (
                [cluster.with("/metadata/deletionTimestamp", "now"), machine.clone()],
                "Cluster fleet/a is being deleted",
            ),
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
            let flaw = in_transit(&objects, capi::is_paused(&objects[0]));
            let flaw = flaw.or(lacks_among(&objects).first().map(Lack::flaw));
            assert_eq!(flaw.map(|flaw| flaw.reason).unwrap_or_default(), expected);
        }
    }

    #[test]
    fn a_kubeadm_control_plane_that_has_started_needs_its_authorities_and_a_machine() {
        let of = |kind: &str| {
            object("Cluster", "a").with("/spec/controlPlaneRef", json!({"kind": kind, "name": "p"}))
        };
        let (new, plane) = (of("KubeadmControlPlane"), object("KubeadmControlPlane", "p"));
        let started = new.with("/status/controlPlaneReady", true);
        let machine = object("Machine", "m").labelled(capi::CONTROL_PLANE, "").owned_by(&new);
        let external = plane.with("/spec/kubeadmConfigSpec/clusterConfiguration/etcd/external", json!({}));
        let authorities = ["error authority: a-ca is not", "error authority: a-etcd is not"];
        for (objects, expected) in [
            (vec![new.clone(), plane.clone(), machine.clone()], &[][..]),
            (vec![started.clone(), plane.clone(), machine.clone()], &authorities),
            (vec![new, plane, machine.with("/spec/providerID", "p")], &authorities),
            (vec![started, external], &[authorities[0], "error reference: has no Machine"]),
            (vec![of("Plane").with("/status/controlPlaneReady", true), object("Plane", "p")], &[]),
        ] {
            let objects = [objects, vec![object("Secret", "a-sa"), object("Secret", "a-proxy")]].concat();
            assert_findings(
                lacks_among(&objects).iter().map(|lack| lack.finding("here", "remedy")),
                expected,
            );
        }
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
            remains(&objects, &lacks_among(&objects)).len()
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
}

//! Whether a reading of a Cluster is fit to take the place of its last backup. One that is being moved
//! or wiped looks, object by object, like one that is being changed.

use super::references::Missing;
use crate::model::capi::{self, CLUSTER, DELETE_FOR_MOVE, MACHINE};
use crate::model::{Key, Object, Owner, marks};
use crate::plan::Plan;

/// Why these members of a unit are not the whole of it. `missing` is that of their plan.
pub fn flaw(
    members: &[Object],
    is_paused: bool,
    missing: &[Missing],
    exists: impl Fn(&Object, Owner) -> bool,
) -> Option<String> {
    let is_member = |key: &&&Key| members.iter().any(|member| &member.key == **key);
    let lacking =
        missing.iter().find_map(|missing| Some((missing.key, missing.needed_by.iter().find(is_member)?)));
    let orphan = members.iter().find_map(|member| {
        let is_gone =
            |owner: &Owner| capi::is_cluster_api_group(&owner.key("").group) && !exists(member, *owner);
        Some((member.owners().find(is_gone)?.key(&member.key.namespace), &member.key))
    });
    let is_going = |member: &Object| member.is(CLUSTER) && member.is_terminating();
    (members.iter().any(is_going).then(|| BEING_DELETED.into()))
        .or_else(|| leaving(members, is_paused).map(|key| format!("a move is taking {key} away")))
        .or_else(|| lacking.map(|(key, user)| lack(key, user)))
        .or_else(|| orphan.map(|(owner, key)| format!("{owner} is missing, and it owns {key}")))
}

pub const BEING_DELETED: &str = "it is being deleted";

pub fn lack(key: &Key, user: &Key) -> String {
    format!("{key} is missing, and {user} needs it")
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
        let is_in_plane = |member: &Object| member.is(MACHINE) && capi::is_in_control_plane(member, cluster);
        members.iter().filter(is_authority).count() + usize::from(members.iter().any(is_in_plane))
    };
    members.iter().filter(|member| member.is(CLUSTER)).map(of).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::references::missing;
    use crate::model::samples::object;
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
            ([cluster.with("/metadata/deletionTimestamp", "now"), machine.clone()], BEING_DELETED),
            (
                [cluster.clone(), machine.with("/spec/infrastructureRef", server)],
                "Box fleet/m is missing, and Machine fleet/m needs it",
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
                    .unwrap_or_default(),
                expected
            );
        }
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

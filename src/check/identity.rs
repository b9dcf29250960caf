//! Who runs it? A Cluster is known by its servers and its CA, whatever its name or namespace.

use std::collections::{BTreeSet, HashMap};

use super::{Check, Finding, wholeness};
use crate::model::Side;
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::digest::short;
use crate::model::{Key, Object, Snapshot, authorities, marks, text};
use crate::plan::Plan;

pub const REMOVE_NEWCOMER: &str = "stop whatever creates it, such as Flux or Argo CD. Do not use `kubectl delete`, which can \
    destroy its servers: remove it from the source as docs/by-hand.md says under \"Removing any Cluster from one side\"";
const RETIRE: &str = "Do not use `kubectl delete`, which can destroy its servers: remove it with `capi-move retire --from \
    OLD --to NEW`, where NEW is the management cluster that is to run it";

#[derive(Default)]
pub struct Identity {
    /// Its Machines' provider IDs, and its API server's address.
    pub servers: BTreeSet<String>,
    /// A digest of its CA.
    pub authority: Option<String>,
}

impl Identity {
    /// One for each Cluster among `objects`.
    pub fn all(objects: &Snapshot) -> HashMap<Key, Self> {
        let mut all = HashMap::new();
        for cluster in objects.of(CLUSTER) {
            let endpoint = cluster.at("/spec/controlPlaneEndpoint");
            let address = endpoint["host"].as_str().filter(|host| !host.is_empty());
            let servers = address.map(|host| format!("{host}:{}", endpoint["port"])).into_iter().collect();
            let authority = objects.get(&authorities::secret_of(&cluster.key, "ca")).map(authorities::digest);
            all.insert(cluster.key.clone(), Self { servers, authority });
        }
        for machine in objects.of(MACHINE) {
            let cluster =
                Key::new(CLUSTER, &machine.key.namespace, capi::cluster_name(machine).unwrap_or_default());
            if let Some((identity, server)) = all.get_mut(&cluster).zip(server_of(machine)) {
                identity.servers.insert(server);
            }
        }
        all
    }

    /// Some providers make an ID of a Machine's name alone, and networks reuse addresses, so the CA has to agree too.
    pub fn is(&self, other: &Self) -> bool {
        self.authority == other.authority && !self.servers.is_disjoint(&other.servers)
    }

    /// For a Cluster on the source, and one of its name on the target, whose providers would give cloud resources the
    /// same names. Either may be the other, applied again from Git, so it takes a sign that they are two.
    pub fn may_be(&self, namesake: &Self) -> bool {
        if self.servers.is_empty() || !self.servers.is_disjoint(&namesake.servers) {
            return true;
        }
        match (&self.authority, &namesake.authority) {
            (Some(own), Some(its)) => own == its,
            _ => namesake.servers.is_empty(),
        }
    }
}

/// Azure spells one ID in either case.
pub fn server_of(machine: &Object) -> Option<String> {
    Some(text(machine.at("/spec/providerID")).to_lowercase()).filter(|id| !id.is_empty())
}

/// Whether the target has each Cluster of `saved` whole, and not just another of its name.
pub fn are_restored(saved: &Plan, found: &Plan, target: &Snapshot) -> bool {
    let (before, now) = (Identity::all(&saved.objects().cloned().collect()), Identity::all(target));
    let is_there = |cluster: &Object| {
        let (Some(own), Some(other)) = (before.get(&cluster.key), now.get(&cluster.key)) else {
            return false;
        };
        let infrastructure = target.get(&cluster.key).and_then(capi::infrastructure_of);
        // The operator may have supplied a CA that the backup lacks.
        let has_its_ca = own.authority.is_none() || own.authority == other.authority;
        let has_its_servers = own.servers.is_empty() || !own.servers.is_disjoint(&other.servers);
        infrastructure == capi::infrastructure_of(cluster) && has_its_ca && has_its_servers
    };
    // What the backup lacked has been skipped on purpose.
    let skipped = wholeness::lacks(saved, &saved.objects().cloned().collect());
    let is_known = |lack: &wholeness::Lack| skipped.iter().any(|known| known.key == lack.key);
    saved.clusters().all(is_there)
        && wholeness::lacks(found, target)
            .iter()
            .all(|lack| is_known(lack) || lack.clusters(found).is_empty())
}

/// `twin` is the Cluster `saved` as `side` has it.
pub fn two_managers(saved: &Key, twin: &Object, side: Side) -> Finding {
    let place = if side == Side::Source { "the old source" } else { "the target" };
    let alias =
        if &twin.key == saved { String::new() } else { format!(" as {}, which has its servers", twin.key) };
    // A pause of ours will be lifted.
    let finding = if marks::paused_by_user(twin) {
        Check::TwoManagers.warning(format!("is still on {place}{alias}, paused"), "never unpause it there")
    } else {
        Check::TwoManagers.error(
            format!("is still managed by {place}{alias}"),
            "move it instead, or pause it there for good",
        )
    };
    finding.about(saved)
}

/// `twin` is the source's Cluster as the target has it.
pub fn runs_twice(original: &Object, twin: &Object) -> Finding {
    let alias = if twin.key == original.key { String::new() } else { format!(" as {}", twin.key) };
    let message =
        format!("runs on the source, and on the target too{alias}; each may replace the other's Machines");
    let remedy = format!("set spec.paused now on the one that is not to run it. {RETIRE}");
    Check::TwoManagers.error(message, remedy).about(&original.key)
}

/// For a Cluster on a management cluster that was given up for lost, and is back.
pub fn claimed(cluster: &Object) -> Finding {
    let (state, first) = if marks::paused_by_user(cluster) {
        ("It is paused here", "")
    } else {
        ("It still runs here too", "set its spec.paused here now. ")
    };
    let message =
        format!("has been restored to another management cluster. {state}, and is no longer backed up");
    let remedy = format!(
        "{first}{RETIRE}. Only if that restore was given up, or its target is gone for good, delete claims/{} from the \
         repository, and unpause it here",
        short(cluster.uid())
    );
    Check::TwoManagers.error(message, remedy).unskippable().about(&cluster.key)
}

pub fn still_followed(cluster: &Key) -> Finding {
    let remedy = "move it instead, or shut the old management cluster down. If you skip this check, that follower pauses \
                  it within seconds, and until then both management clusters run it";
    let message = "still runs on its old management cluster, whose follower is alive";
    Check::TwoManagers.error(message, remedy).about(cluster)
}

pub fn maybe_followed(cluster: &Key, error: &anyhow::Error) -> Finding {
    let message =
        format!("may still run on its old management cluster, whose follower cannot be watched: {error:#}");
    let remedy = "put that right, or skip this check once you know that the old management cluster is gone";
    Check::TwoManagers.error(message, remedy).about(cluster)
}

pub fn restored_elsewhere(cluster: &Key) -> Finding {
    let remedy = "if that one is lost too, prefer its own backups, which are newer. If you skip this check, a follower of \
                  that one which uses this repository pauses the Cluster there";
    let message = "has been restored from this repository to another management cluster, which may run it";
    Check::TwoManagers.error(message, remedy).about(cluster)
}

pub fn unclaimed(cluster: &Key, error: &anyhow::Error) -> Finding {
    let message = format!(
        "cannot be claimed in the repository, so nothing would pause it on the old management cluster if that came \
         back: {error:#}"
    );
    let remedy = "run this with credentials that may list and write under claims/ in the repository. Skip this check \
                  only if the old management cluster can never come back";
    Check::Claim.error(message, remedy).about(cluster)
}

/// For a Cluster on the source that has taken the name of one that this run has moved.
pub fn newcomer(cluster: &Object) -> Finding {
    let state = if capi::is_paused(cluster) {
        "it is now paused there"
    } else {
        "it could not be paused: do that now"
    };
    let message = format!("was created again on the source after it had moved; {state}");
    Check::TwoManagers.error(message, REMOVE_NEWCOMER).unskippable().about(&cluster.key)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;
    use crate::plan::samples::{plan, snapshot};

    fn unit(name: &str, server: &str, key: &str) -> Vec<Object> {
        let cluster = object("Cluster", name);
        let machine =
            object("Machine", name).with("/spec", json!({"clusterName": name, "providerID": server}));
        vec![
            machine.owned_by(&cluster),
            object("Secret", &format!("{name}-ca")).with("/data/tls.key", key),
            cluster,
        ]
    }

    #[test]
    fn a_cluster_is_known_by_its_servers_and_its_ca_and_not_by_its_name() {
        let saved = unit("a", "lab://1", "MQ==");
        let identity = |objects: &[Object]| Identity::all(&snapshot(objects)).into_values().next().unwrap();
        for (other, is_same, is_restored) in [
            (saved.clone(), true, true),
            (unit("b", "LAB://1", "MQ=="), true, false),
            (unit("a", "lab://2", "MQ=="), false, false),
            (unit("a", "lab://1", "Mg=="), false, false),
            (vec![object("Cluster", "a")], false, false),
        ] {
            assert_eq!(identity(&saved).is(&identity(&other)), is_same);
            assert_eq!(are_restored(&plan(&saved), &plan(&other), &snapshot(&other)), is_restored);
        }
    }

    #[test]
    fn a_namesake_is_another_only_with_servers_or_a_ca_of_its_own() {
        let identity = |objects: &[Object]| Identity::all(&snapshot(objects)).into_values().next().unwrap();
        for (other, may_be) in [
            (vec![object("Cluster", "a")], true),
            (unit("a", "lab://1", "Mg=="), true),
            (unit("a", "lab://2", "MQ=="), true),
            (unit("a", "lab://2", "Mg=="), false),
        ] {
            assert_eq!(identity(&unit("a", "lab://1", "MQ==")).may_be(&identity(&other)), may_be);
        }
    }

    #[test]
    fn the_old_source_manages_a_cluster_unless_its_user_has_paused_it() {
        let running = object("Cluster", "a");
        let paused = running.with("/spec/paused", true);
        for (old, expected) in [
            (paused.annotated(marks::PAUSED_FROM, "unset"), "error two-managers: still managed"),
            (running.clone(), "error two-managers: still managed"),
            (paused, "warning two-managers: paused"),
            (object("Cluster", "b"), "error two-managers: as Cluster fleet/b, which has its servers"),
        ] {
            assert_findings([two_managers(&running.key, &old, Side::Source)], &[expected]);
        }
    }
}

//! What a backup itself says against restoring it, and what a later one does.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Check, Finding, identity, providers, readiness};
use crate::model::digest::short;
use crate::model::saved::Cause;
use crate::model::saved::{Gap, Reach, Scope};
use crate::model::{Key, Object, Snapshot, capi};
use crate::plan::Plan;

pub const WHOLE: &str = "use a backup that has it, or take a new one if the source is still there";

const GONE: &str = "skip this check only if its servers still run and no other management cluster has it; \
                    otherwise leave it out with --cluster, after `abort`";

/// A backup of the same source that is newer than the one which is restored.
#[derive(Default)]
pub struct Later {
    /// As a message calls it.
    pub name: String,
    pub scope: Scope,
    pub gaps: Vec<Gap>,
    /// Its Clusters and Machines.
    pub objects: Snapshot,
    /// The IDs of its Clusters by its index, since a damaged file may hold one.
    pub listed: HashSet<String>,
    /// Why its gaps are not known, if it may have any.
    pub unread: Option<String>,
}

/// What would refuse a move. A Cluster in that state is still better saved, or restored, than not.
pub fn health(plan: &Plan) -> Vec<Finding> {
    let unready = plan.units.iter().flat_map(readiness::unit);
    let soften = |finding: Finding| {
        Finding {
        remedy: "it is saved and restored as it is. If its source still runs, take a new backup once it is healthy".into(),
        ..finding.softened()
    }
    };
    unready.chain(plan.objects().flat_map(providers::refusals)).map(soften).collect()
}

/// For a backup with no manifest, of which one of the `files` may be missing unnoticed.
pub fn lost_files(plan: &Plan, saved: &Snapshot, files: &HashMap<Key, String>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let uids: HashSet<_> = saved.iter().map(Object::uid).collect();
    let staying: HashSet<_> = plan.staying.iter().flat_map(|unit| &unit.members).map(Object::uid).collect();
    let neighbours: HashSet<_> = plan.staying.iter().map(|unit| unit.name.as_str()).collect();
    let is_ours = |object: &&Object| {
        !staying.contains(object.uid())
            && !capi::cluster_name(object).is_some_and(|name| neighbours.contains(name))
    };
    for object in saved.iter().filter(is_ours) {
        for owner in object
            .owners()
            .filter(|owner| !uids.contains(owner.uid()))
            .map(|owner| owner.key(&object.key.namespace))
        {
            if capi::is_cluster_api_group(&owner.group)
                || object.owners().all(|owner| !uids.contains(owner.uid()))
                    && !plan.objects().any(|o| o.key == object.key)
            {
                let file = files.get(&object.key).map_or("", String::as_str);
                let message = format!("in {file} is owned by {owner}, which the backup lacks");
                findings.push(Check::Backup.error(message, WHOLE).about(&object.key));
            }
        }
    }
    findings
}

/// The Secret that a finding says the backup lacks. Unlike a Machine's server, an operator can
/// safely make one by hand: no controller acts on it.
pub fn lacking_secret(finding: &Finding) -> Option<&Key> {
    finding
        .object
        .as_ref()
        .filter(|key| matches!(finding.check, Check::Reference | Check::Authority) && key.is_secret())
}

/// `namespace` is the Secret's namespace on the target.
pub fn to_be_supplied(finding: &Finding, namespace: &str) -> Finding {
    let remedy = format!(
        "create that Secret in namespace {namespace} on the target, from the old management cluster or your \
         own records, and run this again"
    );
    Finding { remedy, ..finding.clone() }
}

pub fn supplied(secret: &Key) -> Finding {
    let message = "is not in the backup, so the one that the target has will be used";
    Check::Reference.warning(message, "take a new backup after the restore").about(secret)
}

/// Why a saved Cluster may run elsewhere by now, be gone on purpose, or have other servers. `gaps` are its
/// backup's, and `later` has the newest first.
pub fn doubts(cluster: &Object, members: &[Object], gaps: &[Gap], later: &[Later]) -> Vec<Finding> {
    let key = &cluster.key;
    // One that has missed the namespace must not hide what the one before it saw there.
    let mut witnesses = Vec::new();
    for later in later.iter().filter(|later| later.scope.namespace.iter().all(|name| name == &key.namespace))
    {
        witnesses.push(later);
        if later.unread.is_none() && !later.has_missed(key) {
            break;
        }
    }
    let all_gaps = gaps.iter().chain(witnesses.iter().flat_map(|later| &later.gaps));
    let causes: Vec<_> = all_gaps.filter(|gap| gap.has_cluster(key)).map(|gap| gap.flaw.cause).collect();

    let mut doubts = Vec::new();
    if causes.contains(&Cause::Move) {
        doubts.push(Check::TwoManagers.error(
            "was being moved when a backup was made, so another management cluster may run it",
            "look at the target of that move; skip this check only if the Cluster does not run there",
        ));
    }
    if cluster.is_terminating() || causes.contains(&Cause::Deletion) {
        let message =
            "was being deleted when a backup was made, so its servers may be gone, and would be made anew";
        doubts.push(Check::Departed.error(message, GONE));
    }
    doubts.extend(witnesses.iter().flat_map(|later| later.doubts(cluster, members)));
    doubts.into_iter().map(|doubt| doubt.about(key)).collect()
}

impl Later {
    fn has_missed(&self, cluster: &Key) -> bool {
        self.gaps.iter().any(|gap| gap.reach == Reach::Namespace && gap.has_cluster(cluster))
    }

    fn doubts(&self, cluster: &Object, members: &[Object]) -> Vec<Finding> {
        let (Self { name, objects, listed, unread, .. }, mut doubts) = (self, Vec::new());
        if let Some(cause) = unread {
            doubts.push(Check::NewerBackup.error(
                format!(
                    "may have been moved or deleted by the time of {name}, which cannot be read: {cause}"
                ),
                "skip this check only if its servers still run and no other management cluster has it",
            ));
        }
        let servers = |machines: &mut dyn Iterator<Item = &Object>| {
            BTreeSet::from_iter(machines.filter_map(identity::server_of))
        };
        match objects.get(&cluster.key).filter(|newer| newer.uid() == cluster.uid()) {
            None if self.has_missed(&cluster.key) || listed.contains(&short(cluster.uid())) => {}
            None => {
                let message =
                    format!("had left the source by the time of {name}, so it has been deleted or moved");
                doubts.push(Check::Departed.error(message, GONE));
            }
            Some(newer) => {
                let before = servers(&mut capi::control_plane_machines(cluster, members));
                if before != servers(&mut capi::control_plane_machines(newer, objects.iter())) {
                    doubts.push(Check::NewerBackup.error(
                        format!("has other control-plane Machines in {name}, and its control plane would remove those from etcd"),
                        format!("`abort`, and restore {name}; skip this check only if the Nodes match these Machines"),
                    ));
                }
            }
        }
        doubts
    }
}

/// What a plan has that hands out addresses or hosts, and that other namespaces may draw on too.
pub fn pools(plan: &Plan) -> BTreeSet<Key> {
    let claimed: HashSet<_> =
        plan.objects().flat_map(Object::pools).flat_map(|key| [key.clone(), key.cluster_scoped()]).collect();
    let is_pool = |object: &&Object| object.may_run_only_once() || claimed.contains(&object.key);
    plan.objects().filter(is_pool).map(|pool| pool.key.clone()).collect()
}

/// Why a namespace must not run while another is not restored whole: a pool that lacks some of its claims would
/// hand their addresses out again.
pub fn shared_pool(own: &str, pool: &Key, failed: &str) -> Finding {
    let message = format!(
        "namespace {own} stays paused: it shares {pool} with namespace {failed}, which is not restored whole"
    );
    Check::SplitPool.error(message, format!("put namespace {failed} right, and run this again")).unskippable()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::{choosing, plan, plan_with, snapshot};

    fn gaps_without_manifest(objects: &[Object], plan: &Plan) -> Vec<Finding> {
        let files =
            objects.iter().map(|object| (object.key.clone(), format!("{}.yaml", object.key.name))).collect();
        lost_files(plan, &snapshot(objects), &files)
    }

    #[test]
    fn with_no_manifest_a_missing_owner_shows_a_missing_file() {
        let (a, b) = (object("Cluster", "a"), object("Cluster", "b"));
        let (set, vault) = (object("MachineSet", "gone"), of_group("vault.test", "Vault", "outside"));
        let orphan = object("Machine", "m").owned_by(&set);
        for (extra, expected) in [
            (orphan.clone(), &["final backup: in m.yaml is owned by MachineSet fleet/gone"][..]),
            (orphan.owned_by(&a), &["final backup: MachineSet fleet/gone"]),
            (object("Secret", "s").owned_by(&vault), &["final backup: Vault fleet/outside"]),
            // An owner outside Cluster API is no loss to an object that is restored all the same.
            (object("Secret", "a-ca").owned_by(&vault), &[]),
            (object("Secret", "s").owned_by(&vault).owned_by(&a), &[]),
            // Nor does a Cluster that was not chosen stop this one.
            (orphan.owned_by(&b), &[]),
            (object("Secret", "s").owned_by(&set).labelled(capi::CLUSTER_NAME, "b"), &[]),
        ] {
            let objects = [a.clone(), b.clone(), extra];
            let plan = plan_with(&objects, &choosing("a"));
            assert_findings(gaps_without_manifest(&objects, &plan), expected);
        }
    }

    #[test]
    fn only_a_secret_that_is_required_can_be_supplied_on_the_target() {
        let about = |check: Check, kind| check.error("", "").about(&object(kind, "a").key);
        assert_eq!(lacking_secret(&about(Check::Reference, "Box")), None);
        assert_eq!(lacking_secret(&about(Check::Backup, "Secret")), None);
    }

    #[test]
    fn a_namespace_waits_for_one_that_failed_only_if_they_share_a_pool() {
        let claiming = |pool: &str| {
            let (cluster, pool) = (object("Cluster", "a"), object("GlobalInClusterIPPool", pool));
            let reference = json!({"apiGroup": pool.key.group, "kind": pool.key.kind, "name": pool.key.name});
            plan(&[
                object("IPAddressClaim", "c").owned_by(&cluster).with("/spec/poolRef", reference),
                cluster,
                pool,
            ])
        };
        let waits = |own, failed| {
            let shared = (&pools(&claiming(own)) & &pools(&claiming(failed))).pop_first();
            shared.map(|pool| shared_pool("a", &pool, "b"))
        };
        assert_findings(
            waits("one", "one"),
            &["final split-pool: shares GlobalInClusterIPPool one with namespace b"],
        );
        assert_eq!(waits("one", "other"), None);
    }

    #[test]
    fn a_cluster_that_was_not_ready_only_warns() {
        assert_findings(health(&plan(&[object("Cluster", "a")])), &["warning provisioning: Cluster fleet/a"]);
    }

    #[test]
    fn a_later_backup_tells_that_a_cluster_has_gone_or_has_another_control_plane() {
        let cluster = object("Cluster", "a");
        let with = |server: &str| {
            [
                cluster.clone(),
                object("Machine", server).labelled(capi::CONTROL_PLANE, "").with("/spec/providerID", server),
            ]
        };
        let later = |objects: &[Object], gaps: &[Gap]| Later {
            name: "generation 2".into(),
            gaps: gaps.into(),
            objects: snapshot(objects),
            ..Later::default()
        };
        let gap = |cause: Cause| [Gap::new("fleet", Reach::Namespace, cause.since("reason"))];
        for (later, expected) in [
            (later(&with("one"), &[]), &[][..]),
            (later(&with("other"), &[]), &["error newer-backup: in generation 2"]),
            (later(&[], &[]), &["error departed: had left the source"]),
            (later(&[], &gap(Cause::Other)), &[]),
            (later(&[], &gap(Cause::Move)), &["error two-managers: was being moved"]),
            (later(&with("one"), &gap(Cause::Deletion)), &["error departed: was being deleted"]),
            (
                later(&with("other"), &gap(Cause::Move)),
                &["error two-managers: was being moved", "error newer-backup: in generation 2"],
            ),
            (later(&[cluster.with("/metadata/uid", "new")], &[]), &["error departed: had left the source"]),
            (
                Later { unread: Some("damaged".into()), ..later(&with("one"), &[]) },
                &["error newer-backup: cannot be read: damaged"],
            ),
            (Later { listed: [short(cluster.uid())].into(), ..later(&[], &[]) }, &[]),
            (
                Later {
                    scope: Scope { namespace: Some("other".into()), ..Scope::default() },
                    ..later(&[], &[])
                },
                &[],
            ),
        ] {
            assert_findings(doubts(&cluster, &with("one"), &[], &[later]), expected);
        }
        let missed = later(&with("one"), &gap(Cause::Other));
        let hidden = doubts(&cluster, &with("one"), &[], &[missed, later(&[], &[])]);
        assert_findings(hidden, &["error departed: had left the source"]);
        let outdated = doubts(&cluster, &with("one"), &[], &[later(&with("one"), &[]), later(&[], &[])]);
        assert_findings(outdated, &[]);
    }
}

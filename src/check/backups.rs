//! Whether a backup is whole, and whether restoring it would give a Cluster two managers.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::references::Missing;
use super::wholeness::Cause;
use super::{Check, Finding, providers, readiness, references};
use crate::backup::Gap;
use crate::model::capi::{self, CLUSTER};
use crate::model::{Key, Object, Snapshot, marks};
use crate::plan::Plan;

/// Without these, a KubeadmControlPlane on a new management cluster makes up new ones.
const AUTHORITIES: [&str; 3] = ["ca", "sa", "proxy"];

const WHOLE: &str = "use a backup that has it, or take a new one if the source is still there";

/// What would refuse a move. A Cluster in that state is still better saved, or restored, than not.
pub fn health(plan: &Plan) -> Vec<Finding> {
    let unready = plan.units.iter().flat_map(readiness::unit);
    let soften = |finding: Finding| Finding {
        remedy: "it is saved and restored as it is; take a new backup once it is healthy".into(),
        ..finding.softened()
    };
    unready.chain(plan.objects().flat_map(providers::refusals)).map(soften).collect()
}

/// `files` is given for a backup with no manifest, of which a file may be missing unnoticed.
pub fn gaps(plan: &Plan, saved: &Snapshot, files: Option<&HashMap<Key, String>>) -> Vec<Finding> {
    let lacking = |missing: &Missing| missing.finding("the backup", WHOLE);
    let mut findings: Vec<_> = references::missing(plan, saved).iter().map(lacking).collect();
    let Some(files) = files else {
        // A manifest vouches that the source had none either.
        return findings
            .into_iter()
            .chain(lacking_authorities(plan, saved).into_iter().map(Finding::softened))
            .collect();
    };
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
    [findings, lacking_authorities(plan, saved)].concat()
}

fn lacking_authorities(plan: &Plan, saved: &Snapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    for cluster in plan.clusters().filter(|cluster| capi::control_plane_is_initialized(cluster)) {
        let is_kubeadm =
            capi::control_plane_of(cluster).is_some_and(|plane| plane.kind == "KubeadmControlPlane");
        let secrets = AUTHORITIES.map(|suffix| {
            Key::new(("", "Secret"), &cluster.key.namespace, &format!("{}-{suffix}", cluster.key.name))
        });
        findings.extend(secrets.iter().filter(|secret| is_kubeadm && saved.get(secret).is_none()).map(
            |secret| {
                let message = "is not in the backup, so the control plane would make a new authority";
                Check::Reference.error(message, WHOLE).about(secret)
            },
        ));
    }
    findings
}

/// The Secret that a finding says the backup lacks. Unlike a Machine's server, an operator can
/// safely make one by hand: no controller acts on it.
pub fn lacking_secret(finding: &Finding) -> Option<&Key> {
    finding.object.as_ref().filter(|key| finding.check == Check::Reference && key.is_secret())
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

/// `old` are the Clusters that the old source has now.
pub fn two_managers(plan: &Plan, old: &[Object]) -> Vec<Finding> {
    let finding = |cluster: &Object| {
        let old = old.iter().find(|old| old.key == cluster.key)?;
        // A pause of ours will be lifted.
        let finding = match marks::paused_by_user(old) {
            true => {
                Check::TwoManagers.warning("is still on the old source, paused", "never unpause it there")
            }
            false => Check::TwoManagers
                .error("is still managed by the old source", "move it instead, or pause it there for good"),
        };
        Some(finding.about(&cluster.key))
    };
    plan.objects().filter(|object| object.is(CLUSTER)).filter_map(finding).collect()
}

/// The Clusters that a move was taking from the source when the backup was made.
pub fn may_have_moved(plan: &Plan, gaps: &[Gap]) -> Vec<Finding> {
    let is_in_doubt = |cluster: &&Object| {
        gaps.iter().any(|gap| gap.flaw.cause == Cause::Move && gap.has_cluster(&cluster.key))
    };
    let message = "was being moved when the backup was made, so another management cluster may run it";
    let remedy = "look at the target of that move; skip this check only if the Cluster does not run there";
    plan.clusters()
        .filter(is_in_doubt)
        .map(|cluster| Check::TwoManagers.error(message, remedy).about(&cluster.key))
        .collect()
}

/// Why a namespace must not run while another, given with its plan, is not restored whole: a pool that
/// lacks some of its claims would hand their addresses out again.
pub fn shared_pool((own, plan): (&str, &Plan), (failed, failed_plan): (&str, &Plan)) -> Option<Finding> {
    let pools = |plan: &Plan| -> BTreeSet<Key> {
        let claimed: HashSet<_> = plan
            .objects()
            .flat_map(Object::pools)
            .flat_map(|key| [key.clone(), key.cluster_scoped()])
            .collect();
        let is_pool = |object: &&Object| object.may_run_only_once() || claimed.contains(&object.key);
        plan.objects().filter(is_pool).map(|pool| pool.key.clone()).collect()
    };
    let pool = (&pools(plan) & &pools(failed_plan)).pop_first()?;
    let message = format!(
        "namespace {own} stays paused: it shares {pool} with namespace {failed}, which is not restored whole"
    );
    Some(
        Check::SplitPool
            .error(message, format!("put namespace {failed} right, and run this again"))
            .unskippable(),
    )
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
        gaps(plan, &snapshot(objects), Some(&files))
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
            assert_findings(gaps(&plan, &snapshot(&objects), None), &[]);
        }
    }

    #[test]
    fn a_running_kubeadm_control_plane_needs_its_authorities() {
        let lacking = |kind: &str, initialized: bool| {
            let cluster = object("Cluster", "a")
                .with("/spec/controlPlaneRef", json!({"kind": kind, "name": "p"}))
                .with("/status/controlPlaneReady", initialized);
            let objects = [cluster, object(kind, "p"), object("Secret", "a-sa")];
            gaps_without_manifest(&objects, &plan(&objects))
        };
        let findings = lacking("KubeadmControlPlane", true);
        assert!(findings.iter().all(|finding| lacking_secret(finding).is_some()));
        assert_findings(findings, &["error reference: a-ca is not in", "error reference: a-proxy is not in"]);
        assert_findings(
            [lacking("KubeadmControlPlane", false), lacking("TalosControlPlane", true)].concat(),
            &[],
        );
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
        let waits = |own, failed| shared_pool(("a", &claiming(own)), ("b", &claiming(failed)));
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
    fn the_old_source_manages_a_cluster_unless_its_user_has_paused_it() {
        let (running, plan) = (object("Cluster", "a"), plan(&[object("Cluster", "a")]));
        let paused = running.with("/spec/paused", true);
        let managed = &["error two-managers: still managed"][..];
        for (old, expected) in [
            (paused.annotated(marks::PAUSED_FROM, "unset"), managed),
            (running, managed),
            (paused, &["warning two-managers: paused"]),
            (object("Cluster", "b"), &[]),
        ] {
            assert_findings(two_managers(&plan, &[old]), expected);
        }
    }
}

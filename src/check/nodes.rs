//! Whether a Cluster's Machines are its Nodes. A backup knows nothing of a Machine that was made or
//! deleted since, and the controllers act on the difference as soon as the Cluster is unpaused.

use schemars::JsonSchema;
use serde::Serialize;

use super::baseline::Baseline;
use super::{Check, Finding};
use crate::model::capi::{self, MACHINE, MACHINE_POOL};
use crate::model::content::quoted;
use crate::model::rules::Trait;
use crate::model::{Key, Object, items, text};
use crate::plan::Plan;

const CONTROL_PLANE_ROLES: [&str; 3] = ["control-plane", "master", "etcd"];

/// `-o json` prints this.
#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub cluster: Key,
    /// Why the Nodes could not be read.
    pub not_checked: Option<String>,
    pub matched: usize,
    pub nodes_without_machine: Vec<Unmatched>,
    pub machines_without_node: Vec<Unmatched>,
    #[serde(skip)]
    matched_in_control_plane: usize,
    /// The Nodes could not be read, and a difference could cost a server.
    #[serde(skip)]
    pub is_blind: bool,
}

#[derive(Clone, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unmatched {
    pub name: String,
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub role: Role,
    /// What the controllers would do about it.
    pub consequence: &'static str,
    #[serde(skip)]
    counts_as_free: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    ControlPlane,
    Worker,
    MachinePool,
}

/// Who knows which servers and addresses are taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Allocations {
    /// A cloud, which forgets nothing when a management cluster is lost.
    Elsewhere,
    /// The backup's hosts and pools, to which all that was taken since counts as free.
    InTheBackup,
}

impl Allocations {
    /// Whether it is a host, a pool, or a claim on one.
    pub fn shows_in(object: &Object) -> bool {
        object.has(Trait::Exclusive) || object.pools().next().is_some()
    }

    pub fn of(backup: &Plan) -> Self {
        let staying = backup.staying.iter().flat_map(|unit| &unit.members);
        if backup.objects().chain(staying).any(Self::shows_in) { Self::InTheBackup } else { Self::Elsewhere }
    }
}

fn provider_id(object: &Object) -> &str {
    text(object.at("/spec/providerID"))
}

/// Azure spells one resource group in either case.
fn is_same_server(one: &str, other: &str) -> bool {
    !one.is_empty() && one.eq_ignore_ascii_case(other)
}

impl Comparison {
    pub fn unchecked(
        cluster: &Object,
        objects: &[&Object],
        allocations: Allocations,
        error: &anyhow::Error,
    ) -> Self {
        let is_blind =
            has_control_plane_machines(cluster, objects) || allocations == Allocations::InTheBackup;
        Self { not_checked: Some(format!("{error:#}")), is_blind, ..Self::empty(&cluster.key) }
    }

    fn empty(cluster: &Key) -> Self {
        Self {
            cluster: cluster.clone(),
            not_checked: None,
            matched: 0,
            nodes_without_machine: Vec::new(),
            machines_without_node: Vec::new(),
            matched_in_control_plane: 0,
            is_blind: false,
        }
    }

    /// `objects` may hold other Clusters' too. `before` remembers each Machine's Node, which a copy does not.
    pub fn new(
        cluster: &Object,
        objects: &[&Object],
        before: &Baseline,
        nodes: &[Object],
        allocations: Allocations,
    ) -> Self {
        let own = |kind| {
            let is_own = move |object: &&Object| capi::cluster_name(object) == Some(&cluster.key.name);
            objects.iter().copied().filter(move |object| object.is(kind)).filter(is_own)
        };
        let mut comparison = Self::empty(&cluster.key);
        let mut unclaimed: Vec<_> = nodes.iter().collect();
        for machine in own(MACHINE).filter(|machine| !machine.is_terminating()) {
            let known = before.machines.get(&machine.key.name).map_or("", |(_, node)| node);
            // A Node has no provider ID until its cloud provider has seen it.
            let is_its = |node: &&Object| match provider_id(node) {
                "" => [known, capi::node_of(machine)].contains(&node.key.name.as_str()),
                id => is_same_server(id, provider_id(machine)),
            };
            let role = role_of_machine(cluster, machine);
            if let Some(place) = unclaimed.iter().position(is_its) {
                unclaimed.remove(place);
                comparison.matched += 1;
                comparison.matched_in_control_plane += usize::from(role == Role::ControlPlane);
            } else if !machine.rule().without_node.iter().any(|condition| condition.holds(machine)) {
                comparison.machines_without_node.push(unmatched(machine, role, fate_of_machine(role)));
            }
        }

        let has_control_plane_machines = has_control_plane_machines(cluster, objects);
        let pooled: Vec<_> =
            own(MACHINE_POOL).flat_map(|pool| items(pool.at("/spec/providerIDList"))).collect();
        for node in unclaimed {
            let is_its = |id: &str| is_same_server(id, provider_id(node));
            if pooled.iter().any(|id| is_its(text(id))) {
                comparison.matched += 1;
                continue;
            }
            let role = role_of_node(node, has_control_plane_machines);
            let found = if own(MACHINE).any(|machine| is_its(provider_id(machine))) {
                let fate =
                    "its Machine is being deleted, so the Node would be drained and its server destroyed";
                unmatched(node, role, fate)
            } else {
                let counts_as_free = allocations == Allocations::InTheBackup && role != Role::MachinePool;
                Unmatched { counts_as_free, ..unmatched(node, role, fate_of_node(role, allocations)) }
            };
            comparison.nodes_without_machine.push(found);
        }
        comparison
    }

    /// Errors for the control plane and for a server that counts as free, and warnings for the rest. `kubectl` is the start of a command
    /// that reaches the Cluster's namespace on the target.
    pub fn findings(&self, kubectl: &str) -> Vec<Finding> {
        if let Some(cause) = &self.not_checked {
            let message = format!("was not checked against its Nodes, which cannot be read: {cause}");
            let remedy = "run this where the workload cluster can be reached, or compare its Machines with its \
                          servers by hand: a control plane removes from etcd each server that has no Machine";
            let finding = Check::Nodes.error(message, remedy).about(&self.cluster);
            return vec![if self.is_blind { finding } else { finding.softened() }];
        }
        let finding = |found: &Unmatched, (own, other): (&str, &str), remedy: String| {
            let id = Some(found.provider_id.as_str()).filter(|id| !id.is_empty()).unwrap_or("no provider ID");
            let role = match found.role {
                Role::ControlPlane => "control-plane",
                Role::Worker => "worker",
                Role::MachinePool => "MachinePool",
            };
            let (name, id, consequence) = (found.name.escape_debug(), id.escape_debug(), found.consequence);
            let message = format!("has a {role} {own} without a {other}, {name} ({id}): {consequence}");
            let finding = Check::Nodes.error(message, remedy).about(&self.cluster);
            if found.role == Role::ControlPlane || found.counts_as_free {
                finding
            } else {
                finding.softened()
            }
        };
        let nodes = self.nodes_without_machine.iter();
        let machines = self.machines_without_node.iter();
        (nodes.map(|node| finding(node, ("Node", "Machine"), self.remedy_for_node(node, kubectl))))
            .chain(
                machines.map(|found| {
                    finding(found, ("Machine", "Node"), self.remedy_for_machine(found, kubectl))
                }),
            )
            .collect()
    }

    /// A MachinePool follows its servers by itself, so its Nodes do not count.
    pub fn differs(&self) -> bool {
        let mut unmatched = self.nodes_without_machine.iter().chain(&self.machines_without_node);
        unmatched.any(|found| found.role != Role::MachinePool)
    }

    /// Whether some Node runs on a host or an address that the backup takes to be free.
    pub fn has_unknown_server(&self) -> bool {
        self.nodes_without_machine.iter().any(|node| node.counts_as_free)
    }

    /// Whether etcd keeps its quorum without the members that have no Machine.
    fn can_spare_unknown_members(&self) -> bool {
        let unknown = self.nodes_without_machine.iter().filter(|node| node.role == Role::ControlPlane);
        self.matched_in_control_plane > unknown.count()
    }

    fn remedy_for_node(&self, node: &Unmatched, kubectl: &str) -> String {
        let (cluster, name) = (&self.cluster.name, quoted(&node.name));
        let (secret, file) =
            (quoted(&format!("{cluster}-kubeconfig")), quoted(&format!("{cluster}.kubeconfig")));
        let removal = format!(
            "\n    (umask 077; {kubectl} get secret {secret} -o jsonpath='{{.data.value}}' | base64 -d > {file})\
             \n    kubectl --kubeconfig {file} drain {name} --ignore-daemonsets --delete-emptydir-data\
             \n    # shut its server down at your provider, and then:\
             \n    kubectl --kubeconfig {file} delete node {name}"
        );
        match node.role {
            Role::MachinePool => "none is needed".into(),
            Role::Worker if node.counts_as_free => format!(
                "use a newer backup if there is one. Otherwise take the Node out BEFORE the Cluster is unpaused, and \
                 restore again:{removal}"
            ),
            Role::Worker => format!(
                "use a newer backup if there is one. Otherwise the Node may go on working as it is. When you no \
                 longer want it, and the cluster has room for its pods, take it out:{removal}"
            ),
            Role::ControlPlane if self.can_spare_unknown_members() => format!(
                "use a newer backup if there is one. Otherwise check that the other control-plane Nodes are \
                 Ready, take this one out, and restore again; the control plane then makes a new one:{removal}"
            ),
            Role::ControlPlane => "use a newer backup, or create a Machine for it as docs/disaster-recovery.md \
                 describes. Do NOT remove the Node: too few control-plane Nodes have a Machine for etcd to survive that"
                .into(),
        }
    }

    fn remedy_for_machine(&self, machine: &Unmatched, kubectl: &str) -> String {
        match machine.role {
            Role::MachinePool => "none is needed".into(),
            Role::ControlPlane if self.matched_in_control_plane == 0 => {
                "use a newer backup: no control-plane Machine of this one has a Node. Check too that the \
                 kubeconfig Secret leads to the right cluster"
                    .into()
            }
            // Deleting the Machine releases its host, on which that Node may run by now.
            Role::Worker if self.has_unknown_server() => {
                "take out the Nodes without a Machine first, since one of them may run on this Machine's host"
                    .into()
            }
            Role::ControlPlane | Role::Worker => format!(
                "if its server is gone, delete the Machine from the restored Cluster, and it is replaced once \
                 that runs:\n    {kubectl} delete machine {} --wait=false",
                quoted(&machine.name)
            ),
        }
    }
}

/// A managed or hosted control plane has no Machines, and no controller that would remove a member.
fn has_control_plane_machines(cluster: &Object, objects: &[&Object]) -> bool {
    let plane = objects.iter().find(|object| capi::control_plane_of(cluster) == Some(&object.key));
    capi::control_plane_machines(cluster, objects.iter().copied()).next().is_some()
        || plane.is_some_and(|plane| plane.links().iter().any(|link| link.key.is_template()))
}

fn unmatched(object: &Object, role: Role, consequence: &'static str) -> Unmatched {
    Unmatched {
        name: object.key.name.clone(),
        provider_id: provider_id(object).into(),
        role,
        consequence,
        counts_as_free: false,
    }
}

fn role_of_machine(cluster: &Object, machine: &Object) -> Role {
    if machine.owners().any(|owner| owner.key("").is(MACHINE_POOL)) {
        Role::MachinePool
    } else if capi::is_in_control_plane(machine, cluster) {
        Role::ControlPlane
    } else {
        Role::Worker
    }
}

fn role_of_node(node: &Object, has_control_plane_machines: bool) -> Role {
    let has_role = |role: &&str| node.label(&format!("node-role.kubernetes.io/{role}")).is_some();
    match node.annotation("cluster.x-k8s.io/owner-kind") {
        Some("MachinePool") => Role::MachinePool,
        _ if has_control_plane_machines && CONTROL_PLANE_ROLES.iter().any(has_role) => Role::ControlPlane,
        _ => Role::Worker,
    }
}

fn fate_of_node(role: Role, allocations: Allocations) -> &'static str {
    match role {
        Role::ControlPlane => {
            "the control plane would remove its live etcd member, and leave its server running unmanaged"
        }
        Role::Worker if allocations == Allocations::InTheBackup => {
            "the backup does not know that its host or its addresses are taken, so the server could be imaged \
             again or switched off under its pods, and its addresses given to another Machine"
        }
        Role::Worker => "its server would run on, and Cluster API would never upgrade, repair or delete it",
        Role::MachinePool => "its pool takes it up again from the provider's list of servers",
    }
}

fn fate_of_machine(role: Role) -> &'static str {
    match role {
        Role::ControlPlane => {
            "the control plane would count it as an unhealthy member, and stop scaling and upgrading until it is replaced"
        }
        Role::Worker => {
            "it would count as a replica that never becomes ready, until a MachineHealthCheck replaces it"
        }
        Role::MachinePool => "its pool drops it, going by the provider's list of servers",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::samples::plan;

    fn worker(name: &str) -> Object {
        object("Machine", name)
            .with("/spec", json!({"clusterName": "a", "providerID": format!("lab://{name}")}))
    }

    fn member(name: &str) -> Object {
        worker(name).labelled(capi::CONTROL_PLANE, "")
    }

    fn node(name: &str) -> Object {
        let node = object("Node", &format!("node-{name}")).with("/spec/providerID", format!("lab://{name}"));
        if name.starts_with("cp") { node.labelled("node-role.kubernetes.io/control-plane", "") } else { node }
    }

    fn compare(objects: &[Object], nodes: &[Object]) -> Vec<Finding> {
        let cluster =
            object("Cluster", "a").with("/spec/controlPlaneRef", json!({"kind": "Plane", "name": "p"}));
        let before = Baseline::of(&cluster, objects);
        let allocations = Allocations::of(&plan(objects));
        Comparison::new(&cluster, &Vec::from_iter(objects), &before, nodes, allocations)
            .findings("kubectl -n fleet")
    }

    #[test]
    fn a_control_plane_that_differs_is_an_error_and_a_worker_a_warning() {
        let machines = [member("cp1"), member("cp2"), member("cp3"), worker("w1")];
        assert_findings(compare(&machines, &["cp1", "cp2", "cp3", "w1"].map(node)), &[]);
        let findings = compare(&machines, &["cp1", "cp2", "cp4", "w2"].map(node));
        assert!(findings[0].remedy.contains("kubectl --kubeconfig a.kubeconfig delete node node-cp4"));
        assert!(findings[2].remedy.contains("kubectl -n fleet delete machine cp3 --wait=false"));
        let expected = [
            "error nodes: Node without a Machine, node-cp4 (lab://cp4): the control plane would remove its live etcd member",
            "warning nodes: worker Node without a Machine, node-w2",
            "error nodes: control-plane Machine without a Node, cp3",
            "warning nodes: worker Machine without a Node, w1",
        ];
        assert_findings(findings, &expected);
    }

    #[test]
    fn where_the_backup_hands_out_hosts_or_addresses_an_unknown_worker_is_an_error() {
        let pool = object("InClusterIPPool", "p").labelled(capi::MOVE, "");
        for giver in [of_group("metal3.io", "BareMetalHost", "spare"), pool] {
            let findings = compare(&[worker("w1"), giver], &[node("w2")]);
            assert!(findings[0].remedy.contains("BEFORE") && !findings[1].remedy.contains("delete"));
            assert_findings(
                findings,
                &["error nodes: could be imaged again", "warning nodes: without a Node, w1"],
            );
        }
    }

    #[test]
    fn no_remedy_takes_away_the_quorum_or_the_last_machine() {
        let machines = [member("cp1"), member("cp2"), member("cp3")];
        let outvoted = compare(&machines, &["cp1", "cp4", "cp5"].map(node));
        assert!(outvoted.len() == 4 && outvoted.iter().all(|found| !found.remedy.contains("delete node")));
        let strangers = compare(&machines, &["cp4", "cp5", "cp6"].map(node));
        assert!(strangers.len() == 6 && strangers.iter().all(|found| !found.remedy.contains("delete")));
    }

    #[test]
    fn a_machine_that_is_being_deleted_counts_only_while_its_node_lives() {
        let machines = [member("cp1"), member("cp2").with("/metadata/deletionTimestamp", "now")];
        assert_findings(compare(&machines, &[node("cp1")]), &[]);
        assert_findings(compare(&machines, &["cp1", "cp2"].map(node)), &["error nodes: server destroyed"]);
    }

    #[test]
    fn a_server_is_known_by_its_id_in_any_case_or_else_by_its_nodes_name() {
        let machine = [member("cp1").with("/status/nodeRef/name", "node-cp1")];
        for (id, differences) in [("LAB://CP1", 0), ("", 0), ("lab://other", 2)] {
            assert_eq!(
                compare(&machine, &[node("cp1").with("/spec/providerID", id)]).len(),
                differences,
                "{id}"
            );
        }
        let unborn = [member("cp1").with("/spec/providerID", "")];
        assert_eq!(compare(&unborn, &[node("cp1").with("/spec/providerID", "")]).len(), 2);
        assert_eq!(compare(&[member("cp1").with("/spec/clusterName", "b")], &[]), []);
    }

    #[test]
    fn a_hosted_control_plane_a_pool_and_a_controller_with_no_node_stop_nothing() {
        let hosted = object("Plane", "p");
        assert_findings(compare(std::slice::from_ref(&hosted), &[node("cp1")]), &["warning nodes: node-cp1"]);
        let template = json!({"apiGroup": "g", "kind": "BoxTemplate", "name": "t"});
        let emptied = hosted.with("/spec/machineTemplate/spec/infrastructureRef", template);
        assert_findings(compare(&[emptied], &[node("cp1")]), &["error nodes: node-cp1"]);

        let pool = object("MachinePool", "p")
            .with("/spec", json!({"clusterName": "a", "providerIDList": ["lab://w1"]}));
        let scaled_up = node("w2").annotated("cluster.x-k8s.io/owner-kind", "MachinePool");
        let findings = compare(&[worker("w3").owned_by(&pool), pool], &[node("w1"), scaled_up]);
        assert_findings(
            findings,
            &["warning nodes: its pool takes it up", "warning nodes: its pool drops it"],
        );

        let k0s = member("cp1").with("/spec/bootstrap/configRef/kind", "K0sControllerConfig");
        assert_eq!(compare(&[k0s], &[]), []);
    }

    #[test]
    fn a_nodes_name_stays_text_in_a_message_and_in_a_command() {
        let finding = &compare(&[], &[node("$(x)\u{1b}")])[0];
        assert!(
            finding.remedy.contains("delete node \"node-\"'$(x)'") || finding.remedy.contains("'node-$(x)")
        );
        assert!(!format!("{finding}{}", finding.remedy).contains('\u{1b}'));
    }
}

//! The fence: an admission policy that keeps finalizers off the objects marked for deletion, and holds the
//! garbage collector back from what they own. Also whose controller may see an object terminate where there is none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

use super::{Check, Finding};
use crate::model::capi::{self, DELETE_FOR_MOVE, MACHINE, RESOURCE_SET};
use crate::model::content::some_of;
use crate::model::marks::{Group, OURS};
use crate::model::rules::Trait;
use crate::model::{Kind, Object};

pub const PREFIX: &str = "capi-move-fence-";
/// How often a controller must have put its finalizer back before we stop taking it off first.
const RACES: usize = 3;
const HOOKS: [&str; 2] =
    ["pre-drain.delete.hook.machine.cluster.x-k8s.io", "pre-terminate.delete.hook.machine.cluster.x-k8s.io"];
/// KubeadmControlPlane sets it on its own Machines, and honours the pause.
const OWN_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup";
const REMEDY: &str =
    "grant templates/rbac-fence.yaml on Kubernetes 1.30 or later, or stop those controllers for the move";

/// The lock of a namespace covers its fence too, so two moves never share one.
pub fn name(namespace: &str) -> String {
    format!("{PREFIX}{namespace}")
}

/// Those of the policy, and of its binding.
pub fn kinds() -> [Arc<Kind>; 2] {
    [Kind::built_in::<ValidatingAdmissionPolicy>(), Kind::built_in::<ValidatingAdmissionPolicyBinding>()]
}

/// The policy and its binding, for a move of `namespace` that deletes in `namespaces`.
pub fn objects(namespace: &str, namespaces: &BTreeSet<String>, moved: &BTreeSet<Arc<Kind>>) -> [Object; 2] {
    // Leases are covered so that a dry run on the lock can show the fence in force.
    let mut rules = rules_for("UPDATE", moved.iter().chain([&Kind::built_in::<Lease>()]));
    rules.push(json!({
        "apiGroups": ["*"], "apiVersions": ["*"], "operations": ["DELETE"], "resources": ["*"], "scope": "Namespaced",
    }));
    let in_namespaces = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
    let mut constraints =
        json!({"namespaceSelector": {"matchExpressions": [in_namespaces]}, "resourceRules": rules});
    // Controllers make these anew for each Cluster that they see, so one that has lost its Cluster is of no use.
    let disposable = rules_for("DELETE", moved.iter().filter(|kind| kind.is_ruled(Trait::MadeOnSight)));
    if !disposable.is_empty() {
        constraints["excludeResourceRules"] = disposable.into();
    }

    let is_going = format!("{} && (request.dryRun || {})", is_marked("object"), is_marked("oldObject"));
    let applies =
        format!("request.operation == 'DELETE' ? ({}) : ({is_going})", is_collection(namespace, moved));
    let adds_no_finalizer = "request.operation == 'DELETE' || !has(object.metadata.finalizers) || \
        object.metadata.finalizers.all(name, has(oldObject.metadata.finalizers) && name in oldObject.metadata.finalizers)";
    let policy = json!({
        // A fault in the policy must not stop the cluster's writes. Each delete names its version without it too.
        "failurePolicy": "Ignore",
        "matchConstraints": constraints,
        "matchConditions": [{"name": "marked-for-deletion", "expression": applies}],
        "validations": [
            {"expression": adds_no_finalizer, "message": "capi-move is removing this object, so it takes no new finalizer"},
            {"expression": "request.operation != 'DELETE'", "message": "garbage collection waits until capi-move has ended"},
        ],
    });
    let name = name(namespace);
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    let [policy_kind, binding_kind] = kinds();
    [(policy_kind, policy), (binding_kind, binding)]
        .map(|(kind, spec)| Object::new(&kind, json!({"metadata": {"name": name}, "spec": spec})))
}

fn rules_for<'k>(operation: &str, kinds: impl Iterator<Item = &'k Arc<Kind>>) -> Vec<Value> {
    let mut resources = BTreeMap::<_, Vec<_>>::new();
    for kind in kinds {
        resources.entry(&kind.group).or_default().push(&kind.plural);
    }
    let rule = |(group, resources)| json!({"apiGroups": [group], "apiVersions": ["*"], "operations": [operation], "resources": resources});
    resources.into_iter().map(rule).collect()
}

/// In CEL: whether `object` has our mark for deletion.
fn is_marked(object: &str) -> String {
    let annotations = format!("{object}.metadata.annotations");
    format!(
        "has({annotations}) && '{DELETE_FOR_MOVE}' in {annotations} && {annotations}['{DELETE_FOR_MOVE}'].startsWith('{OURS}/')"
    )
}

/// In CEL: whether a delete is the garbage collector's, of an object whose owner we may have deleted. Its user name
/// differs between distributions, but only it and we send both preconditions and a propagation policy
/// (`deleteObject` in kubernetes/kubernetes, `pkg/controller/garbagecollector/operations.go`).
fn is_collection(namespace: &str, moved: &BTreeSet<Arc<Kind>>) -> String {
    let owners = json!(BTreeSet::from_iter(moved.iter().map(|kind| &kind.name)));
    let conditions = [
        format!("request.namespace == '{namespace}'"),
        "has(request.options.preconditions) && has(request.options.propagationPolicy)".into(),
        "has(oldObject.metadata.ownerReferences)".into(),
        format!("oldObject.metadata.ownerReferences.exists(owner, owner.kind in {owners})"),
        format!("!({})", is_marked("oldObject")),
    ];
    conditions.join(" && ")
}

/// Whether a side's fence is in force.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cover {
    Fenced,
    Unfenced,
}

/// Whether an object may be deleted with its finalizer on, which shows its controller that it
/// terminates. `races` is how often that finalizer has come back.
pub fn may_be_seen_terminating(object: &Object, group: Group, cover: Cover, races: usize) -> bool {
    // Behind the fence a finalizer comes back only through an API server that has yet to load it.
    if cover == Cover::Fenced {
        return false;
    }
    let reports_pause = capi::condition_is(object, "Paused", "True");
    let is_upstreams = object.key.group == capi::CORE
        || (capi::is_cluster_api_group(&object.key.group) && object.key.kind.starts_with("Kubeadm"))
        || (object.is(RESOURCE_SET) && reports_pause);
    if is_upstreams {
        races >= RACES || (reports_pause && !has_foreign_hook(object))
    } else {
        // A LinodeFirewall reports the pause, and ignores it once it terminates with no Cluster.
        races >= RACES && reports_pause && group != Group::Shared && !object.has(Trait::ActsWhilePaused)
    }
}

fn has_foreign_hook(object: &Object) -> bool {
    let mut names = object.annotation_names().into_iter();
    object.is(MACHINE)
        && names.any(|name| name != OWN_HOOK && HOOKS.iter().any(|hook| name.starts_with(hook)))
}

/// For a side on which no fence can be raised. `removed` are the objects that may be deleted there.
pub fn missing<'a>(side: &str, reason: &str, removed: impl Iterator<Item = &'a Object>) -> Vec<Finding> {
    let message = format!(
        "the {side} cannot be fenced with the admission policy that keeps finalizers off deleted objects, since {reason}; the move stops at any controller that keeps putting its finalizer back and does not report the pause, and the garbage collector takes an object that is made under a Cluster just as that is deleted"
    );
    let hooked: Vec<_> =
        removed.filter(|object| has_foreign_hook(object)).map(|object| &object.key).collect();
    let hooks = (!hooked.is_empty()).then(|| {
        let message = format!(
            "a third party's deletion hook is on {}, and without that admission policy the hook may run when they are deleted from the {side}",
            some_of(hooked)
        );
        Check::Fence.warning(message, REMEDY)
    });
    [Check::Fence.warning(message, REMEDY)].into_iter().chain(hooks).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::{object, of_group};

    fn reporting(object: Object) -> Object {
        object.with("/status/conditions", json!([{"type": "Paused", "status": "True"}]))
    }

    fn races_until_trusted(object: &Object, group: Group, cover: Cover) -> Option<usize> {
        (0..100).find(|&races| may_be_seen_terminating(object, group, cover, races))
    }

    #[test]
    fn only_a_sign_of_honouring_the_pause_earns_trust() {
        let (unit, machine) = (Group::Unit("a"), reporting(object("Machine", "m")));
        let server = of_group("infrastructure.cluster.x-k8s.io", "BoxMachine", "m");
        for (object, group, cover, races) in [
            (machine.clone(), unit, Cover::Unfenced, Some(0)),
            (machine.clone(), unit, Cover::Fenced, None),
            (machine.annotated(OWN_HOOK, ""), unit, Cover::Unfenced, Some(0)),
            (machine.annotated(HOOKS[0], ""), unit, Cover::Unfenced, Some(RACES)),
            (reporting(server.clone()), unit, Cover::Unfenced, Some(RACES)),
            (reporting(server.clone()), Group::Shared, Cover::Unfenced, None),
            (reporting(of_group(&server.key.group, "MetalMachine", "m")), unit, Cover::Unfenced, None),
            (reporting(of_group(&server.key.group, "IBMPowerVSImage", "i")), unit, Cover::Unfenced, None),
            (server, unit, Cover::Unfenced, None),
        ] {
            assert_eq!(
                races_until_trusted(&object, group, cover),
                races,
                "{} {group:?} {cover:?}",
                object.key
            );
        }
    }
}

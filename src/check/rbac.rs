//! The permissions that a plan needs. docs/rbac.md gives them as roles.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use serde::Serialize;

use super::{Check, Finding, baseline, fence};
use crate::model::capi::CLUSTER;
use crate::model::rules::Trait;
use crate::model::status;
use crate::model::{Kind, Object};
use crate::plan::Plan;

/// In the shape of a review's `resourceAttributes`. An empty namespace means all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permission {
    namespace: String,
    group: String,
    resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    subresource: Option<&'static str>,
    verb: &'static str,
}

#[derive(Default)]
struct Needs(BTreeSet<Permission>);

impl Needs {
    fn new(namespace: &str) -> Self {
        let mut needs = Self::default();
        needs.add(&Kind::config_map(), namespace, &["get", "list", "create", "update", "delete"]);
        needs.add(&Kind::built_in::<Lease>(), namespace, &["get", "create", "update", "patch", "delete"]);
        needs
    }

    fn add(&mut self, kind: &Kind, namespace: &str, verbs: &[&'static str]) {
        let namespace = if kind.namespaced { namespace } else { "" };
        self.0.extend(verbs.iter().map(|&verb| Permission {
            namespace: namespace.into(),
            group: kind.group.clone(),
            resource: kind.plural.clone(),
            subresource: None,
            verb,
        }));
    }

    fn add_each<'a>(&mut self, objects: impl Iterator<Item = &'a Object>, verbs: &[&'static str]) {
        let places: BTreeSet<_> = objects.map(|object| (&object.kind, &object.key.namespace)).collect();
        for (kind, namespace) in places {
            self.add(kind, namespace, verbs);
        }
    }
}

/// The source's listings are left out, since reading it has already tried them.
pub fn on_source(plan: &Plan, namespace: &str) -> Vec<Permission> {
    let mut needs = Needs::new(namespace);
    needs.add_each(plan.leaving(), &["get", "patch", "delete"]);
    needs.add_each(
        plan.shared_objects().filter(|object| {
            (object.owners().next().is_some() || object.has(Trait::PausedByAnnotation))
                && object.key.namespace == namespace
        }),
        &["get", "patch"],
    );
    needs.0.into_iter().collect()
}

/// `kinds` are all that an undo or a later run would list.
pub fn on_target(plan: &Plan, namespace: &str, kinds: &[Arc<Kind>]) -> Vec<Permission> {
    let mut needs = Needs::new(namespace);
    needs.add_each(plan.objects(), &["get", "create", "update", "patch", "delete"]);
    for kind in plan.objects().filter(|object| status::is_carried(object)).map(|object| &object.kind) {
        let subresource = Some("status");
        let namespace = if kind.namespaced { namespace.into() } else { String::new() };
        needs.0.insert(Permission {
            namespace,
            group: kind.group.clone(),
            resource: kind.plural.clone(),
            subresource,
            verb: "patch",
        });
    }
    for kind in kinds {
        needs.add(kind, if kind.is(CLUSTER) { "" } else { namespace }, &["list"]);
    }
    needs.0.into_iter().collect()
}

/// For `--observe`.
pub fn for_watch(namespace: &str, kinds: &[Arc<Kind>]) -> Vec<Permission> {
    let mut needs = Needs::default();
    for kind in kinds.iter().filter(|kind| baseline::is_telling(kind)) {
        needs.add(kind, namespace, &["watch"]);
    }
    needs.0.into_iter().collect()
}

pub fn for_new_namespace() -> Vec<Permission> {
    let mut needs = Needs::default();
    needs.add(&Kind::namespace(), "", &["create"]);
    needs.0.into_iter().collect()
}

/// What it takes to raise the fence, and to take it down.
pub fn for_fence() -> Vec<Permission> {
    let mut needs = Needs::default();
    for kind in fence::kinds().iter() {
        needs.add(kind, "", &["get", "create", "update", "delete"]);
    }
    needs.0.into_iter().collect()
}

pub fn findings(side: &str, missing: Vec<Permission>) -> Vec<Finding> {
    let mut verbs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for Permission { namespace, group, resource, subresource, verb } in missing {
        let resource = subresource.map_or(resource.clone(), |part| format!("{resource}/{part}"));
        let place = if namespace.is_empty() { "cluster-wide".into() } else { format!("in {namespace}") };
        verbs
            .entry(format!("{} {place}", format!("{resource}.{group}").trim_end_matches('.')))
            .or_default()
            .push(verb);
    }
    let finding = |(what, verbs): (String, Vec<&str>)| {
        denial(format!("on the {side}, this user may not {} {what}", verbs.join(", ")))
    };
    verbs.into_iter().map(finding).collect()
}

pub fn denial(message: String) -> Finding {
    Check::Rbac.error(message, "grant it; docs/rbac.md has the roles that a move needs")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::object;
    use crate::plan::samples::{choosing, plan, plan_with};

    /// What a user who may do nothing is told to ask for, beside the journal and the lock.
    fn asked(needed: Vec<Permission>) -> Vec<String> {
        let findings = findings("side", needed).into_iter();
        let mut asked: Vec<_> =
            findings.map(|found| found.message.replace("on the side, this user may not ", "")).collect();
        assert_eq!(
            asked.extract_if(.., |what| what.contains("configmaps in") || what.contains("leases")).count(),
            2
        );
        asked
    }

    #[test]
    fn on_the_source_only_what_leaves_is_deleted_and_what_is_kept_is_at_most_patched() {
        let (a, b) = (object("Cluster", "a").with("/spec/secretName", "read"), object("Cluster", "b"));
        let set = object("ClusterResourceSet", "set").with("/spec/clusterSelector", json!({}));
        let far = object("Gadget", "far").with("/metadata/namespace", "other");
        let objects = [
            object("Widget", "both").owned_by(&a).owned_by(&b),
            far.owned_by(&set),
            object("Secret", "read"),
            set,
            a,
            b,
        ];
        assert_eq!(
            asked(on_source(&plan_with(&objects, &choosing("a")), "fleet")),
            [
                "get, patch clusterresourcesets.addons.cluster.x-k8s.io in fleet",
                "delete, get, patch clusters.cluster.x-k8s.io in fleet",
                "get, patch widgets.cluster.x-k8s.io in fleet",
            ]
        );
    }

    #[test]
    fn on_the_target_a_watch_and_a_new_namespace_are_asked_for_only_when_needed() {
        let kinds = ["Cluster", "Widget"].map(|kind| object(kind, "a").kind.clone());
        let plan = plan(&[object("Cluster", "a")]);
        let (all, own) =
            ("list clusters.cluster.x-k8s.io cluster-wide", "list widgets.cluster.x-k8s.io in fleet");
        let writes =
            |more| format!("create, delete, get, patch, update{more} clusters.cluster.x-k8s.io in fleet");
        assert_eq!(asked(on_target(&plan, "fleet", &kinds)), [all, &writes(""), own]);
        assert_eq!(
            asked(
                [on_target(&plan, "fleet", &kinds), for_watch("fleet", &kinds), for_new_namespace()].concat()
            ),
            [all, &writes(", watch"), "create namespaces cluster-wide", own]
        );
    }
}

//! Flux and Argo CD would lift the pause, or create the deleted Cluster again on the source.

use std::collections::BTreeMap;

use super::{Check, Finding};
use crate::model::content::some_of;
use crate::model::{Key, Object, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    Kustomization,
    HelmRelease,
    Application,
}

/// The object that an object says it is synced by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub tool: Tool,
    namespace: Option<String>,
    name: String,
    /// Argo CD's default label is also Helm's, so alone it proves nothing.
    certain: bool,
}

impl Tool {
    pub fn resource(self) -> &'static str {
        match self {
            Self::Kustomization => "kustomizations.kustomize.toolkit.fluxcd.io",
            Self::HelmRelease => "helmreleases.helm.toolkit.fluxcd.io",
            Self::Application => "applications.argoproj.io",
        }
    }
}

/// The objects under each claim.
pub fn claims<'a>(leaving: impl Iterator<Item = &'a Object>) -> BTreeMap<Claim, Vec<&'a Key>> {
    let mut claims: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in leaving {
        let flux = [(Tool::Kustomization, "kustomize"), (Tool::HelmRelease, "helm")]
            .map(|(tool, prefix)| flux(object, tool, prefix));
        for claim in flux.into_iter().chain([argo(object)]).flatten() {
            claims.entry(claim).or_default().push(&object.key);
        }
    }
    claims
}

fn flux(object: &Object, tool: Tool, prefix: &str) -> Option<Claim> {
    let field = |name: &str| format!("{prefix}.toolkit.fluxcd.io/{name}");
    let says = |name: &str, value: &str| {
        let set = object.annotation(&field(name)).or(object.label(&field(name)));
        set.is_some_and(|set| set.eq_ignore_ascii_case(value))
    };
    if tool == Tool::Kustomization && (says("reconcile", "disabled") || says("ssa", "ignore")) {
        return None;
    }
    let name = object.label(&field("name"))?.into();
    Some(Claim { tool, namespace: object.label(&field("namespace")).map(Into::into), name, certain: true })
}

fn argo(object: &Object) -> Option<Claim> {
    // The id names the object it was put on, and does not count on one that inherited it.
    let tracked = (object.annotation("argocd.argoproj.io/tracking-id"))
        .filter(|id| id.ends_with(&format!("/{}", object.key.name)))
        .and_then(|id| id.split(':').next());
    let own = tracked.or(object.label("argocd.argoproj.io/instance"));
    let instance = own.or(object.label("app.kubernetes.io/instance"))?;
    let written = object.thawed().managed_fields().any(|entry| text(&entry["manager"]).starts_with("argocd"));
    let (namespace, name) =
        instance.split_once('_').map_or((None, instance), |(ns, name)| (Some(ns.into()), name));
    Some(Claim { tool: Tool::Application, namespace, name: name.into(), certain: own.is_some() || written })
}

pub fn findings(claims: &BTreeMap<Claim, Vec<&Key>>, syncers: &[Object]) -> Vec<Finding> {
    let finding = |(claim, keys): (&Claim, &Vec<&Key>)| {
        let mut named = syncers.iter().filter(|syncer| claim.means(syncer)).peekable();
        let objects = some_of(keys);
        if named.peek().is_none() {
            let owner = if claim.tool == Tool::Application { "Argo CD" } else { "Flux" };
            let message = format!(
                "cannot tell whether {owner}'s {:?} {} still syncs {objects}: it cannot be read on the source",
                claim.tool, claim.name
            );
            return claim.certain.then(|| Check::Gitops.warning(message, "suspend it wherever it runs"));
        }
        let active = named.find(|syncer| is_active(claim.tool, syncer))?;
        let Key { namespace, name, .. } = &active.key;
        let remedy = match claim.tool {
            Tool::Kustomization => format!("run `flux suspend kustomization {name} -n {namespace}`"),
            Tool::HelmRelease => format!("run `flux suspend helmrelease {name} -n {namespace}`"),
            Tool::Application => format!(
                "run `argocd app set {namespace}/{name} --sync-policy none`, and let a running sync end"
            ),
        };
        let message = format!("syncs {objects}, and would lift the pause or create them again");
        Some(Check::Gitops.error(message, remedy).about(&active.key))
    };
    claims.iter().filter_map(finding).collect()
}

impl Claim {
    fn means(&self, syncer: &Object) -> bool {
        syncer.kind.resource() == self.tool.resource()
            && syncer.key.name == self.name
            && self.namespace.as_ref().is_none_or(|namespace| namespace == &syncer.key.namespace)
    }
}

fn is_active(tool: Tool, syncer: &Object) -> bool {
    if tool != Tool::Application {
        return syncer.at("/spec/suspend") != true;
    }
    let automated = syncer.at("/spec/syncPolicy/automated");
    let skipped = syncer.annotation("argocd.argoproj.io/skip-reconcile") == Some("true");
    let running =
        syncer.at("/operation").is_object() || syncer.at("/status/operationState/phase") == "Running";
    !skipped && (running || (automated.is_object() && automated["enabled"] != false))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::Severity::{self, Error, Warning};
    use crate::model::Kind;
    use crate::model::samples::object;

    fn severity(cluster: &Object, syncers: &[Object]) -> Option<Severity> {
        findings(&claims([cluster].into_iter()), syncers).first().map(|finding| finding.severity)
    }

    fn syncer(tool: Tool) -> Object {
        let (plural, group) = tool.resource().split_once('.').unwrap();
        let kind = Kind::new(&format!("{group}/v1"), &format!("{tool:?}"), plural);
        Object::new(&kind, json!({"metadata": {"name": "site", "namespace": "ops"}}))
    }

    #[test]
    fn flux_refuses_until_suspended_and_warns_when_out_of_sight() {
        for (tool, prefix) in [(Tool::Kustomization, "kustomize"), (Tool::HelmRelease, "helm")] {
            let cluster =
                object("Cluster", "a").labelled(&format!("{prefix}.toolkit.fluxcd.io/name"), "site");
            assert_eq!(severity(&cluster, &[syncer(tool)]), Some(Error));
            assert_eq!(severity(&cluster, &[syncer(tool).with("/spec/suspend", true)]), None);
            assert_eq!(severity(&cluster, &[]), Some(Warning));
        }
    }

    #[test]
    fn argo_refuses_only_while_it_syncs_by_itself() {
        let tracked =
            object("Cluster", "a").annotated("argocd.argoproj.io/tracking-id", "ops_site:g/Cluster:fleet/a");
        let manual = syncer(Tool::Application);
        let automated = [manual.with("/spec/syncPolicy/automated", json!({}))];
        assert_eq!(severity(&tracked, &automated), Some(Error));
        assert_eq!(
            severity(&tracked, &[automated[0].with("/spec/syncPolicy/automated/enabled", false)]),
            None
        );
        assert_eq!(
            severity(&tracked, &[manual.with("/status/operationState/phase", "Running")]),
            Some(Error)
        );
        assert_eq!(severity(&tracked, &[manual]), None);
        assert_eq!(severity(&tracked, &[]), Some(Warning));
        let maybe_helm = object("Cluster", "a").labelled("app.kubernetes.io/instance", "site");
        assert_eq!(severity(&maybe_helm, &automated), Some(Error));
        assert_eq!(severity(&maybe_helm, &[]), None);
    }

    #[test]
    fn only_the_syncer_that_an_object_names_counts_and_only_if_it_applies_the_object() {
        let field = |name| format!("kustomize.toolkit.fluxcd.io/{name}");
        let cluster =
            object("Cluster", "a").labelled(&field("name"), "site").labelled(&field("namespace"), "ops");
        let active = [syncer(Tool::Kustomization)];
        let others = [
            active[0].with("/metadata/name", "other"),
            active[0].with("/metadata/namespace", "other"),
            syncer(Tool::HelmRelease),
        ];
        assert_eq!(severity(&cluster, &others), Some(Warning));
        assert_eq!(severity(&cluster.annotated(&field("reconcile"), "Disabled"), &active), None);
        assert_eq!(severity(&cluster.labelled(&field("ssa"), "Ignore"), &active), None);
    }
}

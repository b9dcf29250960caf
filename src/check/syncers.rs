//! Flux's and Argo CD's objects that apply what Git holds: which one an object belongs to, whether that is live, and
//! how it is suspended and resumed. docs/gitops.md gives the facts from their source that this relies on.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::{Key, Object, items, text};

const SKIP_RECONCILE: &str = "argocd.argoproj.io/skip-reconcile";
/// With the value `disabled`, a Kustomization neither applies nor prunes an object that exists.
const RECONCILE: &str = "kustomize.toolkit.fluxcd.io/reconcile";
/// On a syncer that we have suspended: the namespaces whose moves still rely on that, with commas between.
const SUSPENDED_FOR: &str = "capi-move/suspended-for";
/// On a syncer to which we have also given [`RECONCILE`].
const KEPT_FROM_PARENT: &str = "capi-move/kept-from-parent";
pub const APPLICATION_SETS: &str = "applicationsets.argoproj.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tool {
    Kustomization,
    HelmRelease,
    Application,
}

/// The syncer that an object says it is applied by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim {
    pub tool: Tool,
    namespace: Option<String>,
    name: String,
    /// Argo CD's default label is also Helm's, so alone it proves nothing.
    pub certain: bool,
}

/// The objects under each claim.
pub type Claims<'a> = BTreeMap<Claim, Vec<&'a Key>>;

#[derive(Clone)]
pub struct Syncer {
    pub tool: Tool,
    pub object: Object,
}

impl Tool {
    pub const ALL: [Self; 3] = [Self::Kustomization, Self::HelmRelease, Self::Application];

    pub fn resource(self) -> &'static str {
        match self {
            Self::Kustomization => "kustomizations.kustomize.toolkit.fluxcd.io",
            Self::HelmRelease => "helmreleases.helm.toolkit.fluxcd.io",
            Self::Application => "applications.argoproj.io",
        }
    }

    pub fn field_manager(self) -> &'static str {
        match self {
            Self::Kustomization => "kustomize-controller",
            Self::HelmRelease => "helm-controller",
            Self::Application => "argocd-controller",
        }
    }
}

pub fn claims<'a>(objects: impl Iterator<Item = &'a Object>) -> Claims<'a> {
    let mut claims = Claims::new();
    for object in objects {
        for claim in Claim::all_on(object) {
            claims.entry(claim).or_default().push(&object.key);
        }
    }
    claims
}

impl Claim {
    /// An object that opts out of Flux still counts: once it is deleted, so is its annotation, and Flux applies it.
    pub fn all_on(object: &Object) -> impl Iterator<Item = Self> {
        let flux = |tool, prefix: &str| {
            let label =
                |name: &str| object.label(&format!("{prefix}.toolkit.fluxcd.io/{name}")).map(String::from);
            Some(Self { tool, name: label("name")?, namespace: label("namespace"), certain: true })
        };
        [flux(Tool::Kustomization, "kustomize"), flux(Tool::HelmRelease, "helm"), Self::of_argo(object)]
            .into_iter()
            .flatten()
    }

    fn of_argo(object: &Object) -> Option<Self> {
        // The id names the object it was put on, and does not count on one that inherited it.
        let tracked = (object.annotation("argocd.argoproj.io/tracking-id"))
            .filter(|id| id.ends_with(&format!("/{}", object.key.name)))
            .and_then(|id| id.split(':').next());
        let own = tracked.or(object.label("argocd.argoproj.io/instance"));
        let instance = own.or(object.label("app.kubernetes.io/instance"))?;
        let written =
            object.thawed().managed_fields().any(|entry| text(&entry["manager"]).starts_with("argocd"));
        let (namespace, name) =
            instance.split_once('_').map_or((None, instance), |(ns, name)| (Some(ns.into()), name));
        Some(Self {
            tool: Tool::Application,
            namespace,
            name: name.into(),
            certain: own.is_some() || written,
        })
    }

    pub fn means(&self, syncer: &Syncer) -> bool {
        let Key { namespace, name, .. } = &syncer.object.key;
        syncer.tool == self.tool
            && name == &self.name
            && self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    pub fn is_on(&self, object: &Object) -> bool {
        Self::all_on(object)
            .any(|own| (own.tool, &own.namespace, &own.name) == (self.tool, &self.namespace, &self.name))
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let maker = if self.tool == Tool::Application { "Argo CD" } else { "Flux" };
        let namespace = self.namespace.as_ref().map(|name| format!("{name}/")).unwrap_or_default();
        write!(f, "{maker}'s {:?} {}", self.tool, format!("{namespace}{}", self.name).escape_debug())
    }
}

impl Syncer {
    /// Then it applies and prunes nothing, even if someone asks it to or deletes it.
    pub fn is_suspended(&self) -> bool {
        match self.tool {
            Tool::Application => self.object.annotation(SKIP_RECONCILE) == Some("true"),
            Tool::Kustomization | Tool::HelmRelease => self.object.at("/spec/suspend") == true,
        }
    }

    /// Whether it is in the middle of a sync, which a suspension does not cut short.
    pub fn is_busy(&self) -> bool {
        let object = &self.object;
        if self.tool == Tool::Application {
            // A suspended one no longer updates its status.
            let is_running =
                object.at("/operation").is_object() || object.at("/status/operationState/phase") == "Running";
            return is_running && !self.is_suspended();
        }
        let has = |name: &str, field: &str, value: &str| {
            items(object.at("/status/conditions")).iter().any(|it| it["type"] == name && it[field] == value)
        };
        // A HelmRelease that waits for a dependency says both, for as long as it is suspended.
        has("Reconciling", "reason", "Progressing") && !has("Ready", "status", "False")
    }

    /// Whether it may apply something with nobody asking it to.
    pub fn is_live(&self) -> bool {
        let automated = self.object.at("/spec/syncPolicy/automated");
        let is_automatic =
            self.tool != Tool::Application || (automated.is_object() && automated["enabled"] != false);
        self.is_busy() || (is_automatic && !self.is_suspended())
    }

    /// Whether it applies to another cluster than its own.
    pub fn is_remote(&self) -> bool {
        if self.tool != Tool::Application {
            return self.object.at("/spec/kubeConfig").is_object();
        }
        let destination = self.object.at("/spec/destination");
        let server = text(&destination["server"]).trim_end_matches('/');
        server != "https://kubernetes.default.svc" && destination["name"] != "in-cluster"
    }

    /// Whether its status says that it applies this object, or would.
    pub fn lists(&self, key: &Key) -> bool {
        let Key { group, kind, namespace, name } = key;
        let id = format!("{namespace}_{name}_{group}_{kind}");
        let is_it = |it: &Value| {
            [("group", group), ("kind", kind), ("namespace", namespace), ("name", name)]
                .iter()
                .all(|(field, own)| text(&it[field]) == *own)
        };
        items(self.object.at("/status/inventory/entries")).iter().any(|entry| entry["id"] == id)
            || items(self.object.at("/status/resources")).iter().any(is_it)
    }

    /// Whether its status has a list of what it applies.
    pub fn has_list(&self) -> bool {
        ["/status/inventory/entries", "/status/resources"].iter().any(|list| self.object.at(list).is_array())
    }

    /// Whether the two apply the same folder of the same repository. A chart is no sign: many releases share one.
    pub fn has_folder_of(&self, other: &Self) -> bool {
        let fields = match self.tool {
            Tool::Kustomization => {
                ["/spec/path", "/spec/sourceRef/name", "/spec/targetNamespace", "/spec/postBuild"]
            }
            Tool::Application => {
                ["/spec/source/path", "/spec/source", "/spec/sources", "/spec/destination/namespace"]
            }
            Tool::HelmRelease => return false,
        };
        self.object.at(fields[0]).is_string()
            && fields.iter().all(|field| self.object.at(field) == other.object.at(field))
    }

    /// The ApplicationSet that would take [`SKIP_RECONCILE`] off again, unless it is among `sets` and preserves that.
    pub fn resuming_set(&self, sets: &[Object]) -> Option<Key> {
        let owner = self.object.owners().find(|owner| owner.key("").kind == "ApplicationSet")?;
        let preserves = |set: &Object| {
            set.uid() == owner.uid()
                && items(set.at("/spec/preservedFields/annotations")).contains(&SKIP_RECONCILE.into())
        };
        if sets.iter().any(preserves) { None } else { Some(owner.key(&self.object.key.namespace)) }
    }

    /// The patch that suspends it, for no move in particular.
    pub fn plain_suspension(&self) -> Value {
        let mut patch = match self.tool {
            Tool::Application => json!({"metadata": {"annotations": {SKIP_RECONCILE: "true"}}}),
            Tool::Kustomization | Tool::HelmRelease => json!({"spec": {"suspend": true}}),
        };
        if self.follows_parent() {
            patch["metadata"]["annotations"][RECONCILE] = "disabled".into();
            patch["metadata"]["annotations"][KEPT_FROM_PARENT] = "true".into();
        }
        patch
    }

    /// Whether a Kustomization applies it, and so lifts its suspension if Git says so.
    fn follows_parent(&self) -> bool {
        let has_parent = Claim::all_on(&self.object).any(|claim| claim.tool == Tool::Kustomization);
        has_parent && self.object.annotation(RECONCILE).is_none()
    }

    /// The patch that suspends it for the move of a namespace. One that its user has suspended stays the user's.
    pub fn suspension(&self, namespace: &str) -> Option<Value> {
        let holders = self.holders();
        if self.is_suspended() && holders.as_ref().is_none_or(|holders| holders.contains(namespace)) {
            return None;
        }
        let mut holders = holders.unwrap_or_default();
        holders.insert(namespace);
        let mut patch = self.plain_suspension();
        patch["metadata"]["annotations"][SUSPENDED_FOR] = Vec::from_iter(holders).join(",").into();
        Some(patch)
    }

    /// The patch by which the move of a namespace no longer relies on its suspension.
    pub fn release(&self, namespace: &str) -> Option<Value> {
        let mut holders = self.holders()?;
        if !holders.remove(namespace) {
            return None;
        }
        Some(json!({"metadata": {"annotations": {SUSPENDED_FOR: Vec::from_iter(holders).join(",")}}}))
    }

    /// Whether we have suspended it, and no move relies on that any longer.
    pub fn is_released(&self) -> bool {
        self.holders().is_some_and(|holders| holders.is_empty())
    }

    /// Whether some move relies on its suspension.
    pub fn is_held(&self) -> bool {
        self.holders().is_some_and(|holders| !holders.is_empty())
    }

    /// The patch that suspends it for good: neither a later abort nor a change in Git lifts that.
    pub fn retirement(&self) -> Option<Value> {
        if self.is_suspended() && !self.follows_parent() && self.holders().is_none() {
            return None;
        }
        let mut patch = self.plain_suspension();
        patch["metadata"]["annotations"][SUSPENDED_FOR] = Value::Null;
        Some(patch)
    }

    pub fn resumption(&self) -> Option<Value> {
        if !self.is_suspended() && self.holders().is_none() {
            return None;
        }
        let mut patch = json!({"metadata": {"annotations": {SUSPENDED_FOR: null, KEPT_FROM_PARENT: null}}});
        if self.object.annotation(KEPT_FROM_PARENT).is_some() {
            patch["metadata"]["annotations"][RECONCILE] = Value::Null;
        }
        match self.tool {
            Tool::Application => patch["metadata"]["annotations"][SKIP_RECONCILE] = Value::Null,
            Tool::Kustomization | Tool::HelmRelease => patch["spec"]["suspend"] = Value::Null,
        }
        Some(patch)
    }

    fn holders(&self) -> Option<BTreeSet<&str>> {
        Some(self.object.annotation(SUSPENDED_FOR)?.split(',').filter(|name| !name.is_empty()).collect())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::model::Kind;
    use crate::model::samples::object;

    /// One that is live, and applies to its own cluster.
    pub fn syncer(tool: Tool) -> Syncer {
        let (plural, group) = tool.resource().split_once('.').unwrap();
        let kind = Kind::new(&format!("{group}/v1"), &format!("{tool:?}"), plural);
        let spec = json!({"syncPolicy": {"automated": {}}, "destination": {"name": "in-cluster"}});
        let object =
            Object::new(&kind, json!({"metadata": {"name": "site", "namespace": "ops"}, "spec": spec}));
        Syncer { tool, object }
    }

    impl Syncer {
        pub fn patched(&self, patch: Value) -> Self {
            Self { object: self.object.patched(&patch), ..self.clone() }
        }
    }

    #[test]
    fn argo_is_live_only_while_it_syncs_by_itself() {
        let automated = syncer(Tool::Application);
        let manual = automated.patched(json!({"spec": {"syncPolicy": null}}));
        let running = manual.patched(json!({"status": {"operationState": {"phase": "Running"}}}));
        let disabled = automated.patched(json!({"spec": {"syncPolicy": {"automated": {"enabled": false}}}}));
        let skipped = running.patched(running.plain_suspension());
        assert_eq!(
            [automated, manual, running, disabled, skipped].map(|it| it.is_live()),
            [true, false, true, false, false]
        );
    }

    #[test]
    fn flux_is_live_until_its_last_run_has_ended() {
        let suspended = syncer(Tool::HelmRelease).patched(json!({"spec": {"suspend": true}}));
        let with = |reason: &str| {
            let condition = json!({"type": "Reconciling", "status": "True", "reason": reason});
            suspended.patched(json!({"status": {"conditions": [condition]}})).is_live()
        };
        assert_eq!(
            [suspended.is_live(), with("Progressing"), with("ProgressingWithRetry")],
            [false, true, false]
        );
    }

    #[test]
    fn a_release_that_waits_for_a_dependency_is_not_busy() {
        let conditions =
            json!([{"type": "Reconciling", "reason": "Progressing"}, {"type": "Ready", "status": "False"}]);
        assert!(!syncer(Tool::HelmRelease).patched(json!({"status": {"conditions": conditions}})).is_busy());
    }

    #[test]
    fn a_suspension_lasts_until_the_last_namespace_has_let_go_and_then_leaves_no_trace() {
        for tool in Tool::ALL {
            let labels = json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "parent"}}});
            let before = syncer(tool).patched(labels);
            let mut now = before.clone();
            for namespace in ["a", "b"] {
                now = now.patched(now.suspension(namespace).unwrap());
                assert_eq!(now.suspension(namespace), None);
            }
            assert_eq!(now.object.annotation(RECONCILE), Some("disabled"));
            now = now.patched(now.release("a").unwrap());
            assert!(!now.is_live() && now.is_held() && !now.is_released());
            now = now.patched(now.release("b").unwrap());
            assert!(now.is_released());
            now = now.patched(now.resumption().unwrap());
            assert!(
                now.object.annotation_names().is_empty()
                    && now.object.at("/spec") == before.object.at("/spec")
            );

            let by_user = before.patched(before.plain_suspension());
            assert!(by_user.suspension("a").is_none() && !by_user.is_released());
            let by_git = by_user.patched(json!({"metadata": {"annotations": {RECONCILE: null}}}));
            let retired = by_git.patched(by_git.retirement().unwrap());
            assert!(retired.retirement().is_none() && retired.object.annotation(RECONCILE).is_some());
            assert!(retired.patched(retired.resumption().unwrap()).object.annotation_names().is_empty());
        }
    }

    #[test]
    fn a_claim_means_only_the_syncer_that_it_names() {
        let field = |name| format!("kustomize.toolkit.fluxcd.io/{name}");
        let cluster =
            object("Cluster", "a").labelled(&field("name"), "site").labelled(&field("namespace"), "ops");
        let claim = Claim::all_on(&cluster.annotated(RECONCILE, "disabled")).next().unwrap();
        let own = syncer(Tool::Kustomization);
        let others = ["name", "namespace"].map(|field| own.patched(json!({"metadata": {field: "other"}})));
        assert!(claim.means(&own) && !claim.means(&syncer(Tool::HelmRelease)));
        assert!(!others.iter().any(|other| claim.means(other)));
    }

    #[test]
    fn an_application_set_takes_a_suspension_off_unless_it_preserves_it() {
        let owner = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "ApplicationSet", "name": "all", "uid": "1"});
        let owned = syncer(Tool::Application).patched(json!({"metadata": {"ownerReferences": [owner]}}));
        let set = object("ApplicationSet", "all").with("/metadata/uid", "1");
        assert!(
            owned
                .resuming_set(&[set.with("/spec/preservedFields/annotations", json!([SKIP_RECONCILE]))])
                .is_none()
        );
        assert_eq!(owned.resuming_set(&[set]).unwrap().name, "all");
        assert!(syncer(Tool::Application).resuming_set(&[]).is_none());
    }
}

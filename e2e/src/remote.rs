//! A cluster that is known only by its kubeconfig, with objects as plain JSON.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::config::Kubeconfig;
use kube::discovery::{self, Scope};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Config};
use serde_json::{Value, json};

use crate::{id, items, text};

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
const REWATCH_AFTER: Duration = Duration::from_millis(250);

/// Throughout, an empty namespace means all of them, or a kind that has none.
#[derive(Clone)]
pub struct Remote(kube::Client);

impl Remote {
    pub async fn connect(kubeconfig: &Path) -> Result<Self> {
        let read = Kubeconfig::read_from(kubeconfig);
        Self::new(read.with_context(|| format!("cannot read {}", kubeconfig.display()))?).await
    }

    pub async fn new(kubeconfig: Kubeconfig) -> Result<Self> {
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        // As in kubectl, loopback is never proxied.
        config.proxy_url.take_if(|_| config.cluster_url.host() == Some("127.0.0.1"));
        Ok(Self(config.try_into()?))
    }

    pub fn api(&self, kind: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        match namespace {
            "" => Api::all_with(self.0.clone(), kind),
            _ => Api::namespaced_with(self.0.clone(), namespace, kind),
        }
    }

    pub async fn get(&self, kind: &ApiResource, namespace: &str, name: &str) -> Result<Option<Value>> {
        Ok(self.api(kind, namespace).get_opt(name).await?.map(|object| to_json(kind, &object)))
    }

    pub async fn list(&self, kind: &ApiResource, namespace: &str) -> Result<Vec<Value>> {
        let list = self.api(kind, namespace).list(&Default::default()).await;
        let list = list.with_context(|| format!("cannot list {}", kind.plural))?;
        Ok(list.iter().map(|object| to_json(kind, object)).collect())
    }

    /// Goes on through every error, so it can be started before the kind is served.
    pub fn watch(&self, kind: &ApiResource, namespace: &str) -> BoxStream<'static, Event<DynamicObject>> {
        let events = watcher(self.api(kind, namespace), watcher::Config::default());
        let patient = events.or_else(|error| async {
            tokio::time::sleep(REWATCH_AFTER).await;
            Err(error)
        });
        patient.filter_map(|event| async { event.ok() }).boxed()
    }

    pub async fn create(&self, kind: &ApiResource, namespace: &str, mut object: Value) -> Result<Value> {
        object["apiVersion"] = json!(kind.api_version);
        object["kind"] = json!(kind.kind);
        let object = serde_json::from_value(object)?;
        Ok(to_json(kind, &self.api(kind, namespace).create(&Default::default(), &object).await?))
    }

    /// A merge patch.
    pub async fn patch(&self, kind: &ApiResource, namespace: &str, name: &str, patch: Value) -> Result<()> {
        self.api(kind, namespace).patch(name, &Default::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    pub async fn report(&self, kind: &ApiResource, namespace: &str, name: &str, status: Value) -> Result<()> {
        let patch = Patch::Merge(json!({ "status": status }));
        self.api(kind, namespace).patch_status(name, &Default::default(), &patch).await?;
        Ok(())
    }

    /// One that is gone already is no error. A Pod gets no time to end.
    pub async fn delete(&self, kind: &ApiResource, namespace: &str, name: &str) -> Result<()> {
        self.api(kind, namespace).delete_opt(name, &DeleteParams::default().grace_period(0)).await?;
        Ok(())
    }

    /// A server-side apply of any kind, which refuses unknown fields.
    pub async fn apply(&self, namespace: &str, object: &Value, dry_run: bool) -> Result<()> {
        let apply = async {
            let (group, version) = group_and_version(text(&object["apiVersion"]));
            let wanted = GroupVersionKind::gvk(group, version, text(&object["kind"]));
            let (kind, abilities) = discovery::pinned_kind(&self.0, &wanted).await?;
            let namespace = object["metadata"]["namespace"].as_str().unwrap_or(namespace);
            let api = self.api(&kind, if abilities.scope == Scope::Cluster { "" } else { namespace });
            let params = PatchParams { dry_run, ..PatchParams::apply("capi-move-e2e").validation_strict() };
            api.patch(name_of(object), &params, &Patch::Apply(object)).await
        };
        apply.await.map(drop).with_context(|| format!("cannot apply {}", id(object)))
    }

    /// The namespaced kinds whose CRDs have clusterctl's label, at their storage versions.
    pub async fn labelled_kinds(&self) -> Result<Vec<ApiResource>> {
        let crds = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
        let labelled = kube::api::ListParams::default().labels("clusterctl.cluster.x-k8s.io");
        let crds = self.api(&ApiResource::from_gvk(&crds), "").list(&labelled).await?;
        let kind = |spec: &Value| {
            let stored = items(&spec["versions"]).iter().find(|version| version["storage"] == true)?;
            let (group, names) = (text(&spec["group"]), &spec["names"]);
            let kind = GroupVersionKind::gvk(group, text(&stored["name"]), text(&names["kind"]));
            Some(ApiResource::from_gvk_with_plural(&kind, text(&names["plural"])))
        };
        let specs = crds.iter().map(|crd| &crd.data["spec"]);
        Ok(specs.filter(|spec| spec["scope"] == "Namespaced").filter_map(kind).collect())
    }

    /// The kubeconfig in a Cluster's Secret, as YAML.
    pub async fn workload_kubeconfig(&self, namespace: &str, cluster: &str) -> Result<String> {
        let name = format!("{cluster}-kubeconfig");
        let secret = self.get(&core("Secret"), namespace, &name).await?;
        let secret = secret.with_context(|| format!("there is no Secret {name}"))?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"]["value"]))?)?)
    }
}

/// A kind of the core group.
pub fn core(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind))
}

/// The items of a list come without their kind.
pub fn to_json(kind: &ApiResource, object: &DynamicObject) -> Value {
    let mut object = json!(object);
    object["apiVersion"] = json!(kind.api_version);
    object["kind"] = json!(kind.kind);
    object
}

pub fn group_and_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

pub fn name_of(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn owners(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

pub fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// The status of a condition, or "" if the object does not report it.
pub fn condition<'a>(object: &'a Value, name: &str) -> &'a str {
    let conditions = items(&object["status"]["conditions"]);
    conditions.iter().find(|condition| condition["type"] == name).map_or("", |found| text(&found["status"]))
}

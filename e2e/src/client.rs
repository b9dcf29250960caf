//! An administrator's client. It shares no code with the product, so it cannot share a bug.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde_json::{Value, json};

use crate::state::State;
use crate::{id, items, text, until};

pub const ADMIN_TOKEN: &str = "lab-admin-token";
const MERGE: &str = "application/merge-patch+json";

#[derive(Clone)]
pub struct Kind {
    pub api_version: String,
    pub plural: String,
    pub namespaced: bool,
    /// Whether a snapshot holds it.
    movable: bool,
}

#[derive(Clone)]
pub struct Client {
    http: hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    pub port: u16,
    kinds: Arc<RwLock<BTreeMap<String, Kind>>>,
    /// By namespace, the objects that it has written since the audit last asked.
    edits: Arc<Mutex<BTreeMap<String, BTreeSet<String>>>>,
}

impl Client {
    pub fn new(port: u16, tls: rustls::ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let https =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().wrap_connector(tcp);
        let (rbac, admission) = ("rbac.authorization.k8s.io/v1", "admissionregistration.k8s.io/v1");
        let beta = "admissionregistration.k8s.io/v1beta1";
        let built_in = [
            ("Secret", "v1", "secrets", true),
            ("ConfigMap", "v1", "configmaps", true),
            ("Lease", "coordination.k8s.io/v1", "leases", true),
            ("Namespace", "v1", "namespaces", false),
            ("PersistentVolumeClaim", "v1", "persistentvolumeclaims", true),
            ("Service", "v1", "services", true),
            ("ServiceAccount", "v1", "serviceaccounts", true),
            ("ResourceQuota", "v1", "resourcequotas", true),
            ("CronJob", "batch/v1", "cronjobs", true),
            ("Deployment", "apps/v1", "deployments", true),
            ("Node", "v1", "nodes", false),
            ("Endpoints", "v1", "endpoints", true),
            ("EndpointSlice", "discovery.k8s.io/v1", "endpointslices", true),
            ("CustomResourceDefinition", "apiextensions.k8s.io/v1", "customresourcedefinitions", false),
            ("Role", rbac, "roles", true),
            ("RoleBinding", rbac, "rolebindings", true),
            ("ClusterRole", rbac, "clusterroles", false),
            ("ClusterRoleBinding", rbac, "clusterrolebindings", false),
            ("MutatingWebhookConfiguration", admission, "mutatingwebhookconfigurations", false),
            ("ValidatingWebhookConfiguration", admission, "validatingwebhookconfigurations", false),
            ("ValidatingAdmissionPolicy", admission, "validatingadmissionpolicies", false),
            ("ValidatingAdmissionPolicyBinding", admission, "validatingadmissionpolicybindings", false),
            ("MutatingAdmissionPolicy", beta, "mutatingadmissionpolicies", false),
            ("MutatingAdmissionPolicyBinding", beta, "mutatingadmissionpolicybindings", false),
        ];
        let kinds = built_in.map(|(name, version, plural, namespaced)| {
            let movable = ["Secret", "ConfigMap", "Lease"].contains(&name);
            (
                name.to_owned(),
                Kind { api_version: version.into(), plural: plural.into(), namespaced, movable },
            )
        });
        // The API server closes a connection that has been idle for 90 s, even as a request is sent on it.
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(30))
            .build(https);
        Self { http, port, kinds: Arc::new(RwLock::new(kinds.into())), edits: Arc::default() }
    }

    /// For another API server of the same cluster.
    pub fn on_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    pub fn kind(&self, name: &str) -> Result<Kind> {
        self.kinds.read().unwrap().get(name).cloned().with_context(|| format!("the lab has no kind {name}"))
    }

    /// Reads and writes a kind at another version from now on.
    pub fn use_version(&self, kind: &str, api_version: &str) {
        self.kinds
            .write()
            .unwrap()
            .entry(kind.into())
            .and_modify(|kind| kind.api_version = api_version.into());
    }

    /// The path of `Kind`, or of `Kind/name`. An empty namespace means all of them.
    pub fn path(&self, namespace: &str, id: &str) -> Result<String> {
        let (kind, rest) = id.split_at(id.find('/').unwrap_or(id.len()));
        let Kind { api_version, plural, namespaced, .. } = self.kind(kind)?;
        let root = if api_version == "v1" { "api" } else { "apis" };
        let scope = if namespaced && !namespace.is_empty() {
            format!("/namespaces/{namespace}")
        } else {
            String::new()
        };
        Ok(format!("/{root}/{api_version}{scope}/{plural}{rest}"))
    }

    /// The namespace and `Kind/name` of a path, if a snapshot would hold that object.
    pub fn object_at(&self, path: &str) -> Option<(String, String)> {
        let (_, rest) = path.split('?').next()?.split_once("/namespaces/")?;
        let [namespace, plural, name] = rest.split('/').collect::<Vec<_>>()[..] else { return None };
        let kinds = self.kinds.read().unwrap();
        let (kind, _) = kinds.iter().find(|(_, kind)| kind.movable && kind.plural == plural)?;
        Some((namespace.into(), format!("{kind}/{name}")))
    }

    pub fn has_edits(&self, namespace: &str) -> bool {
        self.edits.lock().unwrap().contains_key(namespace)
    }

    pub fn take_edits(&self, namespace: &str) -> BTreeSet<String> {
        self.edits.lock().unwrap().remove(namespace).unwrap_or_default()
    }

    /// Sends a request that has only a path for its URI, as the administrator.
    pub async fn send(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        *request.uri_mut() = format!("https://127.0.0.1:{}{}", self.port, request.uri()).parse()?;
        request.headers_mut().insert("authorization", format!("Bearer {ADMIN_TOKEN}").parse()?);
        Ok(self.http.request(request).await?)
    }

    pub async fn raw(&self, method: Method, path: &str, content: &str, body: &Value) -> Result<(u16, Bytes)> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let request = Request::builder().method(method).uri(path).header("content-type", content);
        let reply = self.send(request.header("user-agent", "lab").body(Full::new(body))?).await?;
        Ok((reply.status().as_u16(), reply.collect().await?.to_bytes()))
    }

    pub async fn call(&self, method: Method, path: &str, content: &str, body: &Value) -> Result<Value> {
        let (code, reply) = self.raw(method.clone(), path, content, body).await?;
        ensure!(code < 300, "{method} {path}: {code} {}", String::from_utf8_lossy(&reply));
        let reply: Value = serde_json::from_slice(&reply)?;
        let created = format!("{path}/{}", text(&reply["metadata"]["name"]));
        let written = self.object_at(if method == Method::POST { &created } else { path });
        if method != Method::GET
            && let Some((namespace, id)) = written
        {
            self.edits.lock().unwrap().entry(namespace).or_default().insert(id);
        }
        Ok(reply)
    }

    pub async fn read(&self, path: &str) -> Result<Option<Value>> {
        match self.raw(Method::GET, path, "", &Value::Null).await? {
            (200, reply) => Ok(Some(serde_json::from_slice(&reply)?)),
            (404, _) => Ok(None),
            (code, _) => anyhow::bail!("GET {path}: {code}"),
        }
    }

    pub async fn get(&self, namespace: &str, id: &str) -> Result<Option<Value>> {
        self.read(&self.path(namespace, id)?).await
    }

    /// The object, which must exist.
    pub async fn object(&self, namespace: &str, id: &str) -> Result<Value> {
        self.get(namespace, id).await?.with_context(|| format!("{id} is missing from {namespace}"))
    }

    /// In pages, since a slow server gives up on a whole fleet's Machines after a minute.
    pub async fn list(&self, namespace: &str, kind: &str) -> Result<Vec<Value>> {
        let (mut found, mut next) = (Vec::new(), String::new());
        loop {
            let path = format!("{}?limit=500&continue={next}", self.path(namespace, kind)?);
            let mut page = self.read(&path).await?.with_context(|| format!("{kind} is not served"))?;
            found.extend(page["items"].as_array_mut().map(std::mem::take).unwrap_or_default());
            next = text(&page["metadata"]["continue"]).into();
            if next.is_empty() {
                break;
            }
        }
        for item in &mut found {
            item["kind"] = kind.into();
            item["apiVersion"] = self.kind(kind)?.api_version.into();
        }
        Ok(found)
    }

    /// Shows `seen` every object of a kind and then each change, with whether it was a deletion.
    pub async fn watch(&self, kind: &str, seen: impl Fn(bool, Value)) -> Result<()> {
        let request = Request::get(format!("{}?watch=true&resourceVersion=0", self.path("", kind)?))
            .body(Full::default())?;
        let reply = self.send(request).await?;
        ensure!(reply.status().is_success(), "cannot watch {kind}: {}", reply.status());
        let (mut body, mut buffer) = (reply.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            buffer.extend(frame?.into_data().unwrap_or_default());
            while let Some(end) = buffer.iter().position(|&byte| byte == b'\n') {
                let mut event: Value = serde_json::from_slice(buffer.drain(..=end).as_slice())?;
                seen(event["type"] == "DELETED", event["object"].take());
            }
        }
        Ok(())
    }

    pub async fn create(&self, namespace: &str, mut object: Value) -> Result<Value> {
        let kind = text(&object["kind"]).to_owned();
        object["apiVersion"] = self.kind(&kind)?.api_version.into();
        self.call(Method::POST, &self.path(namespace, &kind)?, "application/json", &object).await
    }

    /// A merge patch. `id` may end in a subresource or a query.
    pub async fn patch(&self, namespace: &str, id: &str, patch: Value) -> Result<Value> {
        self.call(Method::PATCH, &self.path(namespace, id)?, MERGE, &patch).await
    }

    pub async fn annotate(
        &self,
        namespace: &str,
        id: &str,
        name: &str,
        value: Option<&str>,
    ) -> Result<Value> {
        self.patch(namespace, id, json!({ "metadata": { "annotations": { name: value } } })).await
    }

    pub async fn delete(&self, namespace: &str, id: &str) -> Result<Value> {
        self.call(Method::DELETE, &self.path(namespace, id)?, "application/json", &Value::Null).await
    }

    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        self.create("", json!({ "kind": "Namespace", "metadata": { "name": name } })).await.map(drop)
    }

    pub async fn install(&self, crd: Value) -> Result<()> {
        let spec = self.create("", crd).await?["spec"].take();
        let stored = items(&spec["versions"])
            .iter()
            .find(|version| version["storage"] == true)
            .context("no version")?;
        let kind = Kind {
            api_version: format!("{}/{}", text(&spec["group"]), text(&stored["name"])),
            plural: text(&spec["names"]["plural"]).into(),
            namespaced: spec["scope"] == "Namespaced",
            movable: true,
        };
        let name = text(&spec["names"]["kind"]);
        let path = format!("/apis/{}", kind.api_version);
        self.kinds.write().unwrap().insert(name.into(), kind);
        until("a CRD is served", || async { self.list("default", name).await.is_ok() }).await?;
        // On a busy machine, discovery learns of it a moment later.
        until("a CRD is discovered", || async {
            let found = self.call(Method::GET, &path, "", &Value::Null).await.unwrap_or_default();
            items(&found["resources"]).iter().any(|resource| resource["kind"] == name)
        })
        .await
    }

    /// Every object that a move might take or leave. An empty namespace means all of them.
    pub async fn movable(&self, namespace: &str) -> Result<Vec<Value>> {
        let kinds = self.kinds.read().unwrap().clone();
        let kinds = kinds.iter().filter(|(_, kind)| kind.namespaced && kind.movable);
        let listings = try_join_all(kinds.map(|(name, _)| self.list(namespace, name))).await?;
        Ok(listings.into_iter().flatten().collect())
    }

    pub async fn snapshot(&self, namespace: &str) -> Result<State> {
        Ok(State(self.movable(namespace).await?.into_iter().map(|object| (id(&object), object)).collect()))
    }
}

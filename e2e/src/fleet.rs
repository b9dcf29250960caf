//! The objects of a fleet, from our templates or from an upstream capture, and loading them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};

use crate::client::Client;
use crate::{id, items, text};

/// Names a folder with upstream's CRDs and a capture; docs/testing.md has its layout.
pub const UPSTREAM: &str = "CAPI_MOVE_UPSTREAM";
const CAPTURED_CLUSTER: &str = "alpha";

/// The documents of a YAML stream, with `${NAME}` replaced and Lists opened.
pub fn documents(yaml: &str, variables: &[(&str, &str)]) -> Result<Vec<Value>> {
    let yaml = variables
        .iter()
        .fold(yaml.to_owned(), |yaml, (name, value)| yaml.replace(&format!("${{{name}}}"), value));
    let options = serde_saphyr::options! { budget: None, strict_booleans: true };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&yaml, options)?;
    let open = |document: Value| {
        if document["kind"] == "List" { items(&document["items"]).to_vec() } else { vec![document] }
    };
    Ok(documents.into_iter().flat_map(open).collect())
}

pub fn crds() -> Result<Vec<Value>> {
    documents(include_str!("../../templates/crds.yaml"), &[])
}

pub fn shared() -> Result<Vec<Value>> {
    documents(include_str!("../../templates/shared.yaml"), &[])
}

pub fn cluster(name: &str) -> Result<Vec<Value>> {
    documents(include_str!("../../templates/cluster.yaml"), &[("CLUSTER", name)])
}

pub fn cluster_with_workers(name: &str) -> Result<Vec<Value>> {
    Ok([cluster(name)?, documents(include_str!("../../templates/workers.yaml"), &[("CLUSTER", name)])?]
        .concat())
}

/// Another CRD in the manner of the templates'.
pub fn crd(group: &str, kind: &str) -> Result<Value> {
    let mut crd = crds()?.swap_remove(0);
    let plural = format!("{}s", kind.to_lowercase());
    crd["metadata"]["name"] = format!("{plural}.{group}").into();
    crd["spec"]["group"] = group.into();
    crd["spec"]["names"] = json!({ "kind": kind, "plural": plural });
    Ok(crd)
}

pub fn unlabelled(mut crd: Value) -> Value {
    crd["metadata"]["labels"] = Value::Null;
    crd
}

pub struct Upstream(PathBuf);

impl Upstream {
    pub fn find() -> Option<Self> {
        std::env::var_os(UPSTREAM).filter(|folder| !folder.is_empty()).map(|folder| Self(folder.into()))
    }

    fn files(&self, folder: impl AsRef<Path>) -> Result<Vec<String>> {
        let folder = self.0.join(folder);
        let entries = fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
        entries.map(|entry| Ok(fs::read_to_string(entry?.path())?)).collect()
    }

    pub fn backup(&self) -> PathBuf {
        self.0.join("backup-by-clusterctl")
    }

    pub fn crds(&self, release: &str) -> Result<Vec<Value>> {
        let files = self.files(Path::new("crds").join(release))?;
        Ok(files.iter().map(|yaml| documents(yaml, &[])).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Clones of the captured cluster, as they ran before clusterctl paused them, and what they share.
    pub fn fleet(&self, names: &[String]) -> Result<Vec<Value>> {
        let mut objects = Vec::new();
        for file in self.files(self.backup())? {
            let mut object: Value = serde_json::from_str(&file)?;
            unpause(&mut object);
            if text(&object["metadata"]["name"]).starts_with(CAPTURED_CLUSTER) {
                // By word, which spares the base64 of the Secrets.
                let json = object.to_string();
                for name in names {
                    let renamed = ["\"", "/"].iter().fold(json.clone(), |json, before| {
                        json.replace(&format!("{before}{CAPTURED_CLUSTER}\""), &format!("{before}{name}\""))
                            .replace(&format!("{before}{CAPTURED_CLUSTER}-"), &format!("{before}{name}-"))
                    });
                    objects.push(serde_json::from_str(&renamed)?);
                }
            } else {
                objects.push(object);
            }
        }
        Ok(objects)
    }
}

fn unpause(object: &mut Value) {
    for (place, field) in [("/spec", "paused"), ("/metadata/annotations", "cluster.x-k8s.io/paused")] {
        object.pointer_mut(place).and_then(Value::as_object_mut).and_then(|fields| fields.remove(field));
    }
    if let Some(Value::Array(entries)) = object.pointer_mut("/metadata/managedFields") {
        entries.retain(|entry| entry["manager"] != "clusterctl");
    }
    // Loading starts each generation again.
    if let Some(generation) = object.pointer_mut("/status/observedGeneration") {
        *generation = 1.into();
    }
    for condition in
        object.pointer_mut("/status/conditions").and_then(Value::as_array_mut).into_iter().flatten()
    {
        condition["observedGeneration"] = 1.into();
        if condition["type"] == "Paused" {
            condition["status"] = "False".into();
            condition["reason"] = "NotPaused".into();
            condition["message"] = "".into();
        }
    }
}

/// Groups objects so that each comes after its owners.
pub fn levels(mut objects: Vec<Value>) -> Result<Vec<Vec<Value>>> {
    let mut levels = Vec::new();
    while !objects.is_empty() {
        let waiting: HashSet<_> = objects.iter().map(id).collect();
        let is_ready = |object: &Value| {
            items(&object["metadata"]["ownerReferences"]).iter().all(|owner| !waiting.contains(&id(owner)))
        };
        let (ready, rest): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_ready);
        ensure!(!ready.is_empty(), "these objects own each other; link them after loading");
        levels.push(ready);
        objects = rest;
    }
    Ok(levels)
}

/// Creates objects, owners first. An owner that is not among them must exist already.
pub async fn load(client: &Client, namespace: &str, objects: Vec<Value>) -> Result<()> {
    let mut uids = HashMap::new();
    for level in levels(objects)? {
        let loads = level.into_iter().map(|object| load_one(client, namespace, object, &uids));
        let loaded: Vec<_> = stream::iter(loads).buffer_unordered(16).try_collect().await?;
        uids.extend(loaded);
    }
    Ok(())
}

async fn load_one(
    client: &Client,
    namespace: &str,
    mut object: Value,
    uids: &HashMap<String, Value>,
) -> Result<(String, Value)> {
    let own = id(&object);
    // A Cluster is known by its servers and its CA, and many namespaces have an `alpha` with the same servers.
    if let Some(key) = object.pointer_mut("/stringData/tls.key") {
        *key = format!("{} of {namespace}", text(key)).into();
    }
    let mut take = |place: &str, field: &str| object.pointer_mut(place)?.as_object_mut()?.remove(field);
    let (status, mut managers) =
        (take("", "status"), take("/metadata", "managedFields").map(|entries| entries.to_string()));
    // Without managers of its own it gets two, as under a controller that applies and one that updates.
    let finalizers = managers.is_none().then(|| take("/metadata", "finalizers")).flatten();
    for field in ["uid", "resourceVersion", "namespace", "creationTimestamp", "generation"] {
        take("/metadata", field);
    }
    for owner in
        object.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut).into_iter().flatten()
    {
        let uid = match uids.get(&id(owner)) {
            Some(uid) => uid.clone(),
            None => client.object(namespace, &id(owner)).await?["metadata"]["uid"].take(),
        };
        managers = managers.map(|entries| entries.replace(text(&owner["uid"]), text(&uid)));
        owner["apiVersion"] = client.kind(text(&owner["kind"]))?.api_version.into();
        owner["uid"] = uid;
    }

    object["apiVersion"] = client.kind(text(&object["kind"]))?.api_version.into();
    let mut created = if managers.is_some() || object["apiVersion"] == "v1" {
        client.create(namespace, object).await?
    } else {
        let path = format!("{}?fieldManager=capi-topology", client.path(namespace, &own)?);
        client.call(Method::PATCH, &path, "application/apply-patch+yaml", &object).await?
    };
    if let Some(finalizers) = finalizers {
        client.patch(namespace, &own, json!({ "metadata": { "finalizers": finalizers } })).await?;
    }
    if let Some(status) = status {
        client.patch(namespace, &format!("{own}/status"), json!({ "status": status })).await?;
    }
    if let Some(managers) = managers {
        client
            .patch(
                namespace,
                &own,
                json!({ "metadata": { "managedFields": serde_json::from_str::<Value>(&managers)? } }),
            )
            .await?;
    }
    Ok((own, created["metadata"]["uid"].take()))
}

/// Writes clusterctl's inventory entry for a provider, in a namespace named after it.
pub async fn add_provider(client: &Client, name: &str, role: &str, version: &str) -> Result<()> {
    client.create_namespace(name).await?;
    let provider = json!({"kind": "Provider", "metadata": {"name": name}, "type": role, "providerName": name, "version": version});
    client.create(name, provider).await.map(drop)
}

pub fn inventory_crd() -> Result<Value> {
    let mut crd = unlabelled(crd("clusterctl.cluster.x-k8s.io", "Provider")?);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    crd["spec"]["versions"] =
        json!([{"name": "v1alpha3", "served": true, "storage": true, "schema": schema}]);
    Ok(crd)
}

/// Lets `user` do anything, but only some three requests at a time, and with no queue.
pub async fn confine(client: &Client, user: &str) -> Result<()> {
    let (subjects, metadata) = (json!([{"kind": "User", "name": user}]), json!({ "name": user }));
    let role = json!({"kind": "ClusterRole", "name": "cluster-admin"});
    client.create("", json!({"kind": "ClusterRoleBinding", "metadata": metadata, "roleRef": role, "subjects": subjects})).await?;
    let limited = json!({"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let everything = json!([{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true}]);
    let rules =
        json!([{"subjects": [{"kind": "User", "user": {"name": user}}], "resourceRules": everything}]);
    for (plural, spec) in [
        ("prioritylevelconfigurations", json!({"type": "Limited", "limited": limited})),
        (
            "flowschemas",
            json!({"matchingPrecedence": 50, "priorityLevelConfiguration": metadata, "rules": rules}),
        ),
    ] {
        let path = format!("/apis/flowcontrol.apiserver.k8s.io/v1/{plural}");
        client
            .call(Method::POST, &path, "application/json", &json!({"metadata": metadata, "spec": spec}))
            .await?;
    }
    Ok(())
}

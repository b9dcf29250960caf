//! Reads CRDs. Their schemas run to megabytes, and are skipped unparsed.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::Method;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use serde_json::Value;

use crate::api::{Api, Error, Fault, Request};
use crate::model::{Catalog, Definition, Kind, capi, items, text};

#[derive(Deserialize)]
struct Crd {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Spec {
    group: String,
    names: Value,
    scope: String,
    versions: Vec<Version>,
    #[serde(default)]
    conversion: Value,
}

#[derive(Deserialize)]
struct Version {
    name: String,
    served: bool,
    storage: bool,
    #[serde(default)]
    subresources: Value,
}

impl Crd {
    fn definition(self) -> Option<Definition> {
        let Self { metadata, spec } = self;
        let served = || spec.versions.iter().filter(|version| version.served);
        let version = served().find(|version| version.storage).or_else(|| served().next_back())?;
        let kind = Kind {
            group: spec.group.clone(),
            version: version.name.clone(),
            name: text(&spec.names["kind"]).into(),
            plural: text(&spec.names["plural"]).into(),
            namespaced: spec.scope == "Namespaced",
            status_is_data: version.subresources["status"].is_null(),
            moves: metadata.labels.contains_key(capi::MOVE),
            moves_hierarchy: metadata.labels.contains_key(capi::MOVE_HIERARCHY),
        };
        Some(Definition {
            kind: Arc::new(kind),
            served: served().map(|version| version.name.clone()).collect(),
            conversion: spec.conversion["webhook"].get("clientConfig").cloned(),
        })
    }
}

/// The kinds whose CRDs have clusterctl's label.
pub async fn labelled(api: &Api) -> Result<Catalog, Error> {
    let request = Request::list(&Kind::built_in::<CustomResourceDefinition>(), None);
    let crds: Vec<Crd> = api.pages(request.selector(capi::CLUSTERCTL)).await?;
    let mut catalog = Catalog::default();
    catalog.extend(crds.into_iter().filter_map(Crd::definition));
    Ok(catalog)
}

/// One CRD by its name, such as `machines.cluster.x-k8s.io`.
pub async fn named(api: &Api, resource: &str) -> Result<Option<Definition>, Error> {
    let kind = Kind::built_in::<CustomResourceDefinition>();
    match api.send::<Crd>(&Request::object(Method::GET, &kind, &kind.key("", resource))).await {
        Err(error) if error.fault == Fault::Gone => Ok(None),
        reply => Ok(reply?.definition()),
    }
}

/// The API versions that the server serves, of any kind.
pub async fn api_versions(api: &Api) -> Result<Vec<String>, Error> {
    let reply: Value = api.send(&Request::new(Method::GET, "/apis", "list the API groups")).await?;
    let versions = items(&reply["groups"]).iter().flat_map(|group| items(&group["versions"]));
    Ok(versions.map(|version| text(&version["groupVersion"]).to_owned()).chain(["v1".into()]).collect())
}

/// The kinds that can be listed in an API version that the server serves.
pub async fn in_version(api: &Api, version: &str) -> Result<Vec<Arc<Kind>>, Error> {
    let root = if version.contains('/') { "apis" } else { "api" };
    let request =
        Request::new(Method::GET, format!("/{root}/{version}"), format!("list the kinds of {version}"));
    let reply: Value = api.send(&request).await?;
    let listable = |resource: &&Value| {
        !text(&resource["name"]).contains('/') && items(&resource["verbs"]).contains(&"list".into())
    };
    let kind = |r: &Value| Kind::new(version, text(&r["kind"]), text(&r["name"]), r["namespaced"] == true);
    Ok(items(&reply["resources"]).iter().filter(listable).map(kind).collect())
}

//! Reads which kinds there are. The schemas of CRDs run to megabytes, so only one version's is parsed.
//!
//! kube's `Discovery` asks one group after another and fails on the first that is down. Its aggregated form does
//! not say which are, so a kind that cannot be seen would pass for one that does not exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{join_all, ready, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::api::{Api, Error, Fault, Request};
use crate::model::hints::Hints;
use crate::model::{Catalog, Definition, Kind, capi, crd, items, text};
use crate::sync::Locked;

const CRDS_AT_A_TIME: usize = 16;

#[derive(Deserialize)]
struct Crd {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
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
    schema: Option<Box<RawValue>>,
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
            ..Kind::default()
        };
        let schema: Value = match &version.schema {
            Some(raw) if spec.group != capi::CORE => serde_json::from_str(raw.get()).unwrap_or_default(),
            _ => Value::Null,
        };
        Some(Definition {
            kind: kind.with_hints(Hints::of_schema(&schema["openAPIV3Schema"])),
            served: served().map(|version| version.name.clone()).collect(),
            conversion: spec.conversion["webhook"].get("clientConfig").cloned(),
        })
    }
}

/// The kinds whose CRDs have clusterctl's label. An install by other means has none, so Cluster
/// API's groups, its contract labels and the move labels count as that label.
pub async fn movable(api: &Api) -> Result<Catalog, Error> {
    api.common.recently("CRDs", read_movable(api)).await
}

async fn read_movable(api: &Api) -> Result<Catalog, Error> {
    #[derive(Deserialize)]
    struct Named {
        metadata: Metadata,
    }
    let request = Request::list(&Kind::built_in::<CustomResourceDefinition>(), None);
    let unlabelled = async {
        let others = request.clone().selector(&format!("!{}", capi::CLUSTERCTL)).metadata_only();
        let others: Vec<Named> = api.pages(others).await?;
        let counts = |crd: &&Named| {
            crd.metadata.name.split_once('.').is_some_and(|(_, group)| capi::is_cluster_api_group(group))
                || crd
                    .metadata
                    .labels
                    .keys()
                    .any(|label| label.starts_with(capi::CONTRACT) || label.starts_with(capi::MOVE))
        };
        try_join_all(others.iter().filter(counts).map(|crd| named(api, &crd.metadata.name))).await
    };
    let (labelled, unlabelled) =
        tokio::try_join!(api.pages(request.clone().selector(capi::CLUSTERCTL)), unlabelled)?;
    let mut catalog = Catalog::default();
    catalog.extend(labelled.into_iter().filter_map(Crd::definition).chain(unlabelled.into_iter().flatten()));
    api.defined.locked().extend(catalog.kinds().map(|kind| (kind.resource(), kind.clone())));
    Ok(catalog)
}

/// The definition of a kind that may be built in.
pub async fn define(api: &Api, kind: &Kind) -> Result<Option<Definition>, Error> {
    if let Some(definition) = named(api, &kind.resource()).await? {
        return Ok(Some(definition));
    }
    let same = |served: &Arc<Kind>| served.resource() == kind.resource();
    Ok(served(api).await?.kinds.into_iter().find(same).map(Definition::from))
}

/// As [`define`], for a kind that discovery has just given, and so without asking it again.
pub async fn define_served(api: &Api, kind: &Arc<Kind>) -> Result<Definition, Error> {
    Ok(named(api, &kind.resource()).await?.unwrap_or_else(|| kind.clone().into()))
}

/// The kind that a CRD defines, as this run last read it. One that was not there is looked for again.
pub async fn kind_named(api: &Api, resource: &str) -> Result<Option<Arc<Kind>>, Error> {
    if let Some(known) = api.defined.locked().get(resource) {
        return Ok(Some(known.clone()));
    }
    let Some(Definition { kind, .. }) = named(api, resource).await? else { return Ok(None) };
    api.defined.locked().insert(resource.into(), kind.clone());
    Ok(Some(kind))
}

/// One CRD by its name, such as `machines.cluster.x-k8s.io`.
async fn named(api: &Api, resource: &str) -> Result<Option<Definition>, Error> {
    let kind = Kind::built_in::<CustomResourceDefinition>();
    match api.send::<Crd>(&Request::object(Method::GET, &kind, &kind.key("", resource))).await {
        Err(error) if error.fault == Fault::Gone => Ok(None),
        reply => Ok(reply?.definition()),
    }
}

/// The CRDs of those kinds that have one, as a backup carries them. Few at a time, since they are large.
pub async fn portable<'a>(api: &Api, kinds: impl IntoIterator<Item = &'a Kind>) -> Result<Vec<Value>, Error> {
    let definition = Kind::built_in::<CustomResourceDefinition>();
    let read = async |kind: &Kind| {
        let found = api.get(&definition, &definition.key("", &kind.resource())).await?;
        Ok(found.map(|found| crd::portable(found.whole(), &kind.version)))
    };
    let reads =
        stream::iter(kinds).filter(|kind| ready(kind.group.contains('.'))).map(read).buffered(CRDS_AT_A_TIME);
    reads.try_filter_map(|found| ready(Ok(found))).try_collect().await
}

/// The API versions that the server serves, of any kind.
pub async fn api_versions(api: &Api) -> Result<Vec<String>, Error> {
    let reply: Value = api.send(&Request::new(Method::GET, "/apis", "list the API groups")).await?;
    let versions = items(&reply["groups"]).iter().flat_map(|group| items(&group["versions"]));
    Ok(versions.map(|version| text(&version["groupVersion"]).to_owned()).chain(["v1".into()]).collect())
}

/// The kinds that are stored in an API version that the server serves.
pub async fn in_version(api: &Api, version: &str) -> Result<Vec<Arc<Kind>>, Error> {
    let root = if version.contains('/') { "apis" } else { "api" };
    let request =
        Request::new(Method::GET, format!("/{root}/{version}"), format!("list the kinds of {version}"));
    let reply: Value = api.send(&request.impatient()).await?;
    let stored = |resource: &&Value| !text(&resource["name"]).contains('/') && is_stored(resource);
    let kind = |resource: &Value| {
        let kind = Kind::new(version, text(&resource["kind"]), text(&resource["name"]));
        if resource["namespaced"] == true { kind } else { kind.cluster_scoped() }
    };
    Ok(items(&reply["resources"]).iter().filter(stored).map(kind).collect())
}

fn is_stored(resource: &Value) -> bool {
    ["list", "delete"].into_iter().all(|verb| items(&resource["verbs"]).contains(&verb.into()))
}

/// Every kind that the server stores, each at its preferred version.
#[derive(Clone, Default)]
pub struct Served {
    pub kinds: Vec<Arc<Kind>>,
    /// API versions whose own server does not answer.
    pub unavailable: Vec<String>,
}

pub async fn served(api: &Api) -> Result<Served, Error> {
    api.common.recently("kinds", read_served(api)).await
}

async fn read_served(api: &Api) -> Result<Served, Error> {
    let root = async |path| {
        api.send::<Value>(&Request::new(Method::GET, path, "list the API groups").aggregated_discovery())
            .await
    };
    let (core, groups) = tokio::try_join!(root("/api"), root("/apis"))?;
    let mut served = Served::default();
    for group in items(&core["items"]).iter().chain(items(&groups["items"])) {
        for version in items(&group["versions"]) {
            let api_version = format!("{}/{}", text(&group["metadata"]["name"]), text(&version["version"]));
            if version["freshness"] == "Stale" {
                served.unavailable.push(api_version);
                continue;
            }
            served.kinds.extend(items(&version["resources"]).iter().filter(|r| is_stored(r)).map(
                |resource| {
                    let (name, plural) =
                        (text(&resource["responseKind"]["kind"]), text(&resource["resource"]));
                    let kind = Kind::new(&api_version, name, plural);
                    if resource["scope"] == "Namespaced" { kind } else { kind.cluster_scoped() }
                },
            ));
        }
    }
    // Before Kubernetes 1.27, each version is asked by itself.
    if groups["kind"] != "APIGroupDiscoveryList" {
        let versions = api_versions(api).await?;
        for (version, kinds) in
            versions.iter().zip(join_all(versions.iter().map(|v| in_version(api, v))).await)
        {
            match kinds {
                Err(error) if error.fault.is_transient() => served.unavailable.push(version.clone()),
                kinds => served.kinds.extend(kinds?),
            }
        }
    }
    served.kinds.retain(|kind| kind.plural != "events");
    served.kinds.sort_by_key(|kind| kind.resource());
    served.kinds.dedup_by_key(|kind| kind.resource());
    Ok(served)
}

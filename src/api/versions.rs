//! The versions that a server has of each kind. Sent one field manager at any other version, it
//! drops all the object's managers and answers 200 (kubernetes/kubernetes#111937).

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use http::Method;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use super::client::Client;
use super::{Error, Fault, Request};
use crate::model::{Kind, items, managers};

#[derive(Deserialize)]
struct Crd {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    name: String,
}

/// By resource. `None` for a kind whose CRD cannot be read.
#[derive(Default)]
pub struct Versions(Mutex<HashMap<String, Option<Vec<String>>>>);

impl Versions {
    /// Moves the `entries` of `managedFields` that are at a version which the server lacks to that of `kind`.
    pub async fn fit(&self, client: &Client, kind: &Kind, entries: &mut Value) -> Result<(), Error> {
        let own = kind.api_version();
        if items(entries)
            .iter()
            .filter_map(|entry| entry["apiVersion"].as_str())
            .all(|version| version == own)
        {
            return Ok(());
        }
        let mut known = self.0.lock().await;
        let versions = match known.entry(kind.resource()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(read(client, kind).await?),
        };
        if let Some(versions) = versions {
            *entries = managers::at_versions(items(entries), versions, &own);
        }
        Ok(())
    }
}

async fn read(client: &Client, kind: &Kind) -> Result<Option<Vec<String>>, Error> {
    let crds = Kind::built_in::<CustomResourceDefinition>();
    let qualified = |version: Version| format!("{}/{}", kind.group, version.name);
    match client.send::<Crd>(&Request::object(Method::GET, &crds, &crds.key("", &kind.resource()))).await {
        Err(Error { fault: Fault::Gone | Fault::Forbidden(_), .. }) => Ok(None),
        crd => Ok(Some(crd?.spec.versions.into_iter().map(qualified).collect())),
    }
}

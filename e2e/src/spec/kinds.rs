//! The kinds that a management cluster's providers serve, at whichever version it stores them.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kube::api::ApiResource;
use serde_json::Value;

use crate::remote::{Remote, core, group_and_version};
use crate::text;

pub struct Kinds(Vec<ApiResource>);

impl Kinds {
    pub async fn discover(management: &Remote) -> Result<Self> {
        Ok(Self([management.labelled_kinds().await?, vec![core("Secret"), core("ConfigMap")]].concat()))
    }

    /// One of Cluster API's own.
    pub fn named(&self, kind: &str) -> Result<&ApiResource> {
        self.find("cluster.x-k8s.io", kind)
    }

    /// The kind of an object, or of what a reference points to in either contract.
    pub fn of(&self, object: &Value) -> Result<&ApiResource> {
        let (group, _) = group_and_version(text(&object["apiVersion"]));
        self.find(object["apiGroup"].as_str().unwrap_or(group), text(&object["kind"]))
    }

    fn find(&self, group: &str, name: &str) -> Result<&ApiResource> {
        let found = self.0.iter().find(|kind| kind.group == group && kind.kind == name);
        found.with_context(|| {
            format!("the bootstrap cluster has no kind {name:?}; are the providers installed?")
        })
    }

    pub async fn list_all(&self, cluster: &Remote, namespace: &str) -> Result<Vec<Value>> {
        Ok(try_join_all(self.0.iter().map(|kind| cluster.list(kind, namespace))).await?.concat())
    }
}

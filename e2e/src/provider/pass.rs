//! One reconcile of one object, and the reads and writes that it can make in its namespace.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Datacenter, kind};
use crate::remote::{CLUSTER_NAME, Remote, is_terminating, name_of, owners};
use crate::{id, items, text};

pub struct Pass {
    pub datacenter: Arc<Datacenter>,
    pub host: String,
    pub remote: Remote,
    pub object: Value,
    /// Null if the object has no Cluster, or the cache does not have it.
    pub cluster: Value,
}

pub fn owner_reference(owner: &Value, controller: bool) -> Value {
    json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name_of(owner),
        "uid": owner["metadata"]["uid"], "controller": controller.then_some(true),
    })
}

pub fn reference(object: &Value) -> Value {
    json!({"apiGroup": kind(text(&object["kind"])).group, "kind": object["kind"], "name": name_of(object)})
}

fn is_owned_by(object: &Value, owner: &Value) -> bool {
    owners(object).iter().any(|reference| reference["uid"] == owner["metadata"]["uid"])
}

impl Pass {
    pub fn namespace(&self) -> &str {
        text(&self.object["metadata"]["namespace"])
    }

    /// Known even when the Cluster is gone.
    pub fn cluster_name(&self) -> &str {
        let labelled = text(&self.object["metadata"]["labels"][CLUSTER_NAME]);
        self.cluster["metadata"]["name"].as_str().unwrap_or(labelled)
    }

    pub async fn get(&self, kind_name: &str, name: &str) -> Result<Option<Value>> {
        self.remote.get(&kind(kind_name), self.namespace(), name).await
    }

    /// The object that a reference names, which must exist.
    pub async fn follow(&self, reference: &Value) -> Result<Value> {
        let found = self.get(text(&reference["kind"]), text(&reference["name"])).await?;
        found.with_context(|| format!("{} is missing", id(reference)))
    }

    pub async fn list(&self, kind_name: &str) -> Result<Vec<Value>> {
        self.remote.list(&kind(kind_name), self.namespace()).await
    }

    /// Ownership goes by UID, so an object whose reference is lost or stale does not count.
    pub async fn controlled(&self, kind_name: &str) -> Result<Vec<Value>> {
        let mut found = self.list(kind_name).await?;
        found.retain(|object| is_owned_by(object, &self.object));
        Ok(found)
    }

    /// Creates an object of the Cluster.
    pub async fn create(&self, kind_name: &str, owner: Value, mut object: Value) -> Result<Value> {
        object["metadata"]["labels"][CLUSTER_NAME] = self.cluster_name().into();
        object["metadata"]["ownerReferences"] = json!([owner]);
        let created = self.remote.create(&kind(kind_name), self.namespace(), object).await?;
        self.log("created", &created);
        Ok(created)
    }

    pub async fn patch(&self, object: &Value, patch: Value) -> Result<()> {
        self.remote.patch(&kind(text(&object["kind"])), self.namespace(), name_of(object), patch).await
    }

    /// Adds an owner reference unless it is there. A Cluster labels what it adopts.
    pub async fn adopt(&self, object: &Value, owner: &Value, controller: bool) -> Result<()> {
        if is_owned_by(object, owner) {
            return Ok(());
        }
        let all = [owners(object), &[owner_reference(owner, controller)]].concat();
        let mut metadata =
            json!({"ownerReferences": all, "resourceVersion": object["metadata"]["resourceVersion"]});
        if owner["kind"] == "Cluster" {
            metadata["labels"][CLUSTER_NAME] = name_of(owner).into();
        }
        self.patch(object, json!({ "metadata": metadata })).await
    }

    /// Returns whether there were none to delete.
    pub async fn delete(&self, objects: &[Value]) -> Result<bool> {
        for object in objects.iter().filter(|object| !is_terminating(object)) {
            self.remote.delete(&kind(text(&object["kind"])), self.namespace(), name_of(object)).await?;
            self.log("deleted", object);
        }
        Ok(objects.is_empty())
    }

    pub async fn delete_controlled(&self, kind_name: &str) -> Result<bool> {
        self.delete(&self.controlled(kind_name).await?).await
    }

    /// Writes these fields of the status and the `Paused` condition, unless they are so already.
    pub async fn report(&self, mut status: Value, paused_because: &[&str]) -> Result<()> {
        let paused = json!({
            "type": "Paused",
            "status": if paused_because.is_empty() { "False" } else { "True" },
            "message": paused_because.join(", "),
            "observedGeneration": self.object["metadata"]["generation"],
        });
        status["conditions"] = [items(&status["conditions"]), &[paused]].concat().into();
        let mut fields = status.as_object().into_iter().flatten();
        if fields.all(|(name, value)| self.object["status"][name] == *value) {
            return Ok(());
        }
        let own = kind(text(&self.object["kind"]));
        self.remote.report(&own, self.namespace(), name_of(&self.object), status).await
    }

    fn log(&self, verb: &str, object: &Value) {
        self.datacenter.log(format_args!("{}: {} {verb} {}", self.host, id(&self.object), id(object)));
    }
}

//! The least that moves a cluster, with a flaw to order. It exists to be caught.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::remote::{Remote, condition, name_of, owners};
use crate::spec::Kinds;
use crate::{id, text, until};

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    SkipsPause,
    /// A worker Machine arrives without its MachineSet.
    DropsOwner,
    /// The class's template for workers arrives with another size.
    ChangesTemplate,
}

pub struct NaiveMover<'a> {
    pub source: Remote,
    pub target: Remote,
    pub kinds: &'a Kinds,
    /// Of the Cluster and of its namespace, which both sides must have.
    pub name: &'a str,
    pub flaw: Option<Flaw>,
}

impl NaiveMover<'_> {
    pub async fn run(self) -> Result<()> {
        let pauses = self.flaw != Some(Flaw::SkipsPause);
        if pauses {
            self.set_pause(&self.source, true.into()).await?;
            let is_running =
                |object: &Value| object["kind"] != "ClusterClass" && condition(object, "Paused") == "False";
            until("the source's controllers have the pause", || async {
                self.kinds
                    .list_all(&self.source, self.name)
                    .await
                    .is_ok_and(|all| !all.iter().any(is_running))
            })
            .await?;
        }
        let mut objects = owners_first(self.kinds.list_all(&self.source, self.name).await?)?;
        self.spoil(&mut objects)?;
        let mut uids = HashMap::new();
        for object in &objects {
            let uid = self.copy(object, &uids).await?;
            uids.insert(id(object), uid);
        }
        for object in objects.iter().rev() {
            self.remove(object).await?;
        }
        if pauses {
            self.set_pause(&self.target, Value::Null).await?;
        }
        Ok(())
    }

    async fn set_pause(&self, side: &Remote, paused: Value) -> Result<()> {
        side.patch(self.kinds.named("Cluster")?, self.name, self.name, json!({"spec": {"paused": paused}}))
            .await
    }

    fn spoil(&self, objects: &mut [Value]) -> Result<()> {
        let is_under = |object: &Value, kind: &str| owners(object).iter().any(|owner| owner["kind"] == kind);
        match self.flaw {
            Some(Flaw::DropsOwner) => {
                let machine = objects.iter_mut().find(|object| is_under(object, "MachineSet"));
                machine.context("there is no worker")?["metadata"]["ownerReferences"] = json!([]);
            }
            Some(Flaw::ChangesTemplate) => {
                let is_for_workers = |object: &&mut Value| {
                    is_under(object, "ClusterClass") && name_of(object).ends_with("worker")
                };
                let template =
                    objects.iter_mut().find(is_for_workers).context("there is no worker template")?;
                template["spec"]["template"]["spec"]["cores"] = 64.into();
            }
            Some(Flaw::SkipsPause) | None => {}
        }
        Ok(())
    }

    /// Returns the copy's UID.
    async fn copy(&self, object: &Value, uids: &HashMap<String, Value>) -> Result<Value> {
        let (kind, metadata, mut copy) = (self.kinds.of(object)?, &object["metadata"], object.clone());
        let mut references = owners(object).to_vec();
        for owner in &mut references {
            owner["uid"] = uids[&id(owner)].clone();
        }
        copy["metadata"] = json!({
            "name": metadata["name"], "labels": metadata["labels"], "annotations": metadata["annotations"],
            "finalizers": metadata["finalizers"], "ownerReferences": references,
        });
        let mut created = match self.target.create(kind, self.name, copy).await {
            Ok(created) => created,
            // Controllers that were not paused may have been quicker.
            Err(error) => self.target.get(kind, self.name, name_of(object)).await?.ok_or(error)?,
        };
        Ok(created["metadata"]["uid"].take())
    }

    /// Lets an object's controller act before it takes the finalizers off. A real mover would
    /// race it, and a test must not depend on who wins.
    async fn remove(&self, object: &Value) -> Result<()> {
        let (kind, name) = (self.kinds.of(object)?, name_of(object));
        self.source.delete(kind, self.name, name).await?;
        if condition(object, "Paused") == "True" && object["metadata"]["finalizers"].is_array() {
            return self.source.patch(kind, self.name, name, json!({"metadata": {"finalizers": null}})).await;
        }
        let is_same = |now: Value| now["metadata"]["uid"] == object["metadata"]["uid"];
        until(&format!("{} is gone", id(object)), || async {
            self.source.get(kind, self.name, name).await.is_ok_and(|now| !now.is_some_and(is_same))
        })
        .await
    }
}

fn owners_first(mut waiting: Vec<Value>) -> Result<Vec<Value>> {
    let mut sorted: Vec<Value> = Vec::new();
    while !waiting.is_empty() {
        let is_sorted =
            |owner: &Value| sorted.iter().any(|done| text(&done["metadata"]["uid"]) == owner["uid"]);
        let ready: Vec<_> = waiting.extract_if(.., |object| owners(object).iter().all(is_sorted)).collect();
        ensure!(!ready.is_empty(), "an owner of {} is missing", id(&waiting[0]));
        sorted.extend(ready);
    }
    Ok(sorted)
}

//! The floor of each job: a bare client that gets the same objects to the same place with the fewest requests.
//! It checks nothing, records nothing and waits for no controller, so it is safe only on the lab.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use capi_move_e2e::client::Client;
use capi_move_e2e::measure::{Cost, cpu_time};
use capi_move_e2e::{fleet, id, items, text};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};

use crate::job::Job;
use crate::stage::{Measures, Stage};

/// As many as capi-move sends to one server.
const AT_A_TIME: usize = 48;

pub async fn measure(job: Job, stage: &Stage) -> Result<(Measures, usize)> {
    let (source, target) = (Bare::new(&stage.source.client), Bare::new(&stage.target.client));
    // It stands for the backup.
    let saved = list(stage).await?;
    if job == Job::Abort {
        target.create(stage, &saved).await?;
        target.requests.set(0);
    }
    let work = async {
        let (started, cpu_before) = (Instant::now(), own_cpu());
        match job {
            Job::Move => {
                let objects = list(stage).await?;
                target.create(stage, &objects).await?;
                source.delete(&objects).await?;
            }
            Job::DryRunTo => target.try_out(&list(stage).await?).await?,
            Job::Drill => {
                target.create(stage, &saved).await?;
                target.delete(&saved).await?;
            }
            Job::Abort => target.delete(&list_on(stage, target.client).await?).await?,
            _ if job.is_restore() => target.create(stage, &saved).await?,
            _ if job.is_backup() => source.back_up(stage).await?,
            _ => drop(list(stage).await?),
        }
        Ok(Cost { time: started.elapsed(), cpu: own_cpu() - cpu_before, peak_kib: 0, log: String::new() })
    };
    let (measures, pauses) = stage.measure(work).await?;
    Ok((Measures { requests: source.requests.get() + target.requests.get(), ..measures }, pauses))
}

fn own_cpu() -> Duration {
    cpu_time(std::process::id()).unwrap_or_default()
}

/// The fleet on the source.
pub async fn list(stage: &Stage) -> Result<Vec<Value>> {
    list_on(stage, &stage.source.client).await
}

async fn list_on(stage: &Stage, client: &Client) -> Result<Vec<Value>> {
    let only = if let [only] = &stage.namespaces[..] { only } else { "" };
    let mut objects = client.movable(only).await?;
    objects.retain(|object| stage.fleet.contains(&format!("{}/{}", namespace(object), id(object))));
    Ok(objects)
}

fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

struct Bare<'a> {
    client: &'a Client,
    /// All but the listings.
    requests: Cell<u64>,
}

impl<'a> Bare<'a> {
    fn new(client: &'a Client) -> Self {
        Self { client, requests: Cell::new(0) }
    }

    async fn each<I, T>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        send: impl AsyncFn(I) -> Result<T>,
    ) -> Result<Vec<T>> {
        let replies: Vec<T> =
            stream::iter(inputs).map(|input| send(input)).buffer_unordered(AT_A_TIME).try_collect().await?;
        self.requests.set(self.requests.get() + replies.len() as u64);
        Ok(replies)
    }

    async fn post(&self, namespace: &str, object: &Value, query: &str) -> Result<Value> {
        let path = format!("{}?{query}", self.client.path(namespace, text(&object["kind"]))?);
        self.client.call(Method::POST, &path, "application/json", object).await
    }

    async fn patch(&self, object: &Value, patch: Value) -> Result<()> {
        self.client.patch(namespace(object), &id(object), patch).await.map(drop)
    }

    /// A create for each object, and a patch where one create cannot give it its field managers.
    async fn create(&self, stage: &Stage, objects: &[Value]) -> Result<()> {
        self.each(&stage.namespaces, async |name| self.client.create_namespace(name).await).await?;
        let mut uids = HashMap::new();
        for level in fleet::levels(objects.to_vec())? {
            let create = async |object: &Value| {
                let mut copy = content(object);
                let owners = copy.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
                for owner in owners.into_iter().flatten() {
                    owner["uid"] = json!(uids.get(text(&owner["uid"])));
                }
                let query = format!("fieldManager={}", sole_updater(object).unwrap_or("floor"));
                let created = self.post(namespace(object), &copy, &query).await?;
                Ok((
                    text(&object["metadata"]["uid"]).to_owned(),
                    text(&created["metadata"]["uid"]).to_owned(),
                ))
            };
            let created = self.each(&level, create).await?;
            uids.extend(created);
        }
        let set_managers = async |object: &Value| {
            let mut entries = json!(managers(object)).to_string();
            for owner in items(&object["metadata"]["ownerReferences"]) {
                entries = entries.replace(text(&owner["uid"]), &uids[text(&owner["uid"])]);
            }
            self.patch(object, json!({"metadata": {"managedFields": entries.parse::<Value>()?}})).await
        };
        self.each(objects.iter().filter(|object| sole_updater(object).is_none()), set_managers)
            .await
            .map(drop)
    }

    /// A patch where there is a finalizer, and a delete for each object.
    async fn delete(&self, objects: &[Value]) -> Result<()> {
        let has_finalizer = |object: &&Value| !items(&object["metadata"]["finalizers"]).is_empty();
        let strip = async |object| self.patch(object, json!({"metadata": {"finalizers": null}})).await;
        self.each(objects.iter().filter(has_finalizer), strip).await?;
        for level in fleet::levels(objects.to_vec())?.iter().rev() {
            self.each(level, async |object| {
                self.client.delete(namespace(object), &id(object)).await.map(drop)
            })
            .await?;
        }
        Ok(())
    }

    /// The target lacks the namespace, so only the schemas of custom resources can be tried.
    async fn try_out(&self, objects: &[Value]) -> Result<()> {
        let custom = objects.iter().filter(|object| object["apiVersion"] != "v1");
        self.each(custom, async |object| self.post("default", &content(object), "dryRun=All").await.map(drop))
            .await
            .map(drop)
    }

    /// A listing while every Cluster is paused, and a file for each object.
    async fn back_up(&self, stage: &Stage) -> Result<()> {
        let listings = stage.namespaces.iter().map(|name| self.client.list(name, "Cluster"));
        let clusters = try_join_all(listings).await?.concat();
        self.each(&clusters, async |cluster| self.patch(cluster, json!({"spec": {"paused": true}})).await)
            .await?;
        let objects = list(stage).await?;
        self.each(&clusters, async |cluster| self.patch(cluster, json!({"spec": {"paused": null}})).await)
            .await?;
        let folder = stage.source.file(&format!("floor-{:08x}", fastrand::u32(..)));
        std::fs::create_dir(&folder)?;
        for (number, object) in objects.iter().enumerate() {
            std::fs::write(folder.join(number.to_string()), object.to_string())?;
        }
        Ok(())
    }
}

/// Without what the server sets.
fn content(object: &Value) -> Value {
    let mut copy = object.clone();
    if let Some(fields) = copy.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = copy["metadata"].as_object_mut() {
        for field in
            ["namespace", "uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"]
        {
            metadata.remove(field);
        }
    }
    copy
}

fn managers(object: &Value) -> Vec<&Value> {
    items(&object["metadata"]["managedFields"])
        .iter()
        .filter(|entry| entry["subresource"].is_null())
        .collect()
}

fn sole_updater(object: &Value) -> Option<&str> {
    match managers(object)[..] {
        [only] if only["operation"] == "Update" => only["manager"].as_str(),
        _ => None,
    }
}

//! The floor of each job: a bare client that gets the same objects to the same place with the fewest requests.
//! It checks nothing, records nothing and waits for no controller, so it is safe only on the lab.
//!
//! A move and a restore have a second floor, with the requests and the wait that our promises cannot do without.
//! A move has a third, which sends those for a few Clusters at a time, so that each pause is short.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;
use capi_move_e2e::client::Client;
use capi_move_e2e::measure::{Cost, cpu_time};
use capi_move_e2e::{fleet, id, items, text};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::job::Job;
use crate::stage::{Measures, Stage};

/// As many as capi-move sends to one server.
const AT_A_TIME: usize = 64;

/// What controllers get to see a pause.
const SETTLE: Duration = Duration::from_secs(2);
/// What they get to see a restored Cluster's CA, before it runs.
const CACHES_FILL: Duration = Duration::from_secs(1);

/// As many as capi-move pauses at a time.
const PAUSED_AT_A_TIME: usize = 10;
/// Without it, they would all wait for their controllers at the same time, and leave the servers idle.
const SPACING: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub enum Floor {
    Bare,
    Safe,
    Paced,
}

pub async fn measure(job: Job, floor: Floor, stage: &Stage) -> Result<(Measures, usize)> {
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
            Job::Move if floor == Floor::Safe => move_safely(stage, &source, &target).await?,
            Job::Move if floor == Floor::Paced => move_in_turn(stage, &source, &target).await?,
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
            _ if job.is_restore() && floor == Floor::Safe => restore_safely(stage, &saved, &target).await?,
            _ if job.is_restore() => target.create(stage, &saved).await?,
            _ if job.is_backup() => source.back_up(stage).await?,
            _ => drop(list(stage).await?),
        }
        Ok(Cost { time: started.elapsed(), cpu: own_cpu() - cpu_before, peak_kib: 0, log: String::new() })
    };
    let (measures, pauses) = stage.measure(work).await?;
    Ok((Measures { requests: source.requests.get() + target.requests.get(), ..measures }, pauses))
}

/// The whole fleet goes through each step at once, so every Cluster is paused from start to end.
async fn move_safely(stage: &Stage, source: &Bare<'_>, target: &Bare<'_>) -> Result<()> {
    let clusters = source.clusters(stage).await?;
    let (originals, copies) = (list(stage), list_on(stage, target.client));
    target.create_namespaces(stage).await?;
    hand_over(source, target, &clusters, originals, copies).await?;
    tokio::try_join!(source.erase_records(&clusters), target.erase_records(&clusters)).map(drop)
}

/// Each Cluster goes by the one listing that was made before any pause, and its copies are read by name.
async fn move_in_turn(stage: &Stage, source: &Bare<'_>, target: &Bare<'_>) -> Result<()> {
    let mut units: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in list(stage).await? {
        units.entry(cluster_of(&object)).or_default().push(object);
    }
    let shared = units.remove(&None).unwrap_or_default();
    target.create(stage, &shared).await?;
    let last_start = Mutex::new(Instant::now() - SPACING);
    let turn = async |mut members: Vec<Value>| {
        let mut last = last_start.lock().await;
        tokio::time::sleep(SPACING.saturating_sub(last.elapsed())).await;
        *last = Instant::now();
        drop(last);
        let mut clusters = Vec::new();
        for cluster in members.iter_mut().filter(|member| member["kind"] == "Cluster") {
            cluster["spec"]["paused"] = true.into();
            clusters.push(cluster.clone());
        }
        let read = async |member: &Value| target.client.get(namespace(member), &id(member)).await;
        let originals = async { Ok(members.clone()) };
        hand_over(source, target, &clusters, originals, target.each(&members, read)).await?;
        anyhow::Ok(clusters)
    };
    let turns = stream::iter(units.into_values()).map(turn).buffer_unordered(PAUSED_AT_A_TIME);
    let clusters: Vec<_> = turns.try_concat().await?;
    source.delete(&shared).await?;
    tokio::try_join!(source.erase_records(&clusters), target.erase_records(&clusters)).map(drop)
}

/// Its namespace and name. `None` for an object that the Clusters share.
fn cluster_of(object: &Value) -> Option<(String, String)> {
    let name = match text(&object["kind"]) {
        "Cluster" | "ClusterResourceSetBinding" => &object["metadata"]["name"],
        _ => &object["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"],
    };
    Some((namespace(object).into(), name.as_str()?.into()))
}

/// From the pause of `clusters` to their unpause on the target.
async fn hand_over<T>(
    source: &Bare<'_>,
    target: &Bare<'_>,
    clusters: &[Value],
    read_originals: impl Future<Output = Result<Vec<Value>>>,
    read_copies: impl Future<Output = Result<T>>,
) -> Result<()> {
    source.record(clusters, "started").await?;
    source.set_pause(clusters, true.into()).await?;
    let paused_at = Instant::now();
    let objects = read_originals.await?;
    target.copy(&objects).await?;
    tokio::try_join!(source.record(clusters, "copied"), target.record(clusters, "started"))?;
    tokio::time::sleep(SETTLE.saturating_sub(paused_at.elapsed())).await;

    source.record(clusters, "committed").await?;
    let annotations =
        json!({"clusterctl.cluster.x-k8s.io/delete-for-move": "", "cluster.x-k8s.io/paused": ""});
    let mark = json!({"metadata": {"annotations": annotations, "finalizers": null}});
    source.each(&objects, async |object| source.patch(object, mark.clone()).await).await?;
    tokio::try_join!(source.record(clusters, "deleting"), target.record(clusters, "deleting"))?;
    // No delete without a reading of the copies.
    read_copies.await?;
    source.delete_in_order(&objects).await?;
    target.set_pause(clusters, Value::Null).await
}

async fn restore_safely(stage: &Stage, saved: &[Value], target: &Bare<'_>) -> Result<()> {
    let (mut objects, mut clusters) = (saved.to_vec(), Vec::new());
    for cluster in objects.iter_mut().filter(|object| object["kind"] == "Cluster") {
        cluster["spec"]["paused"] = true.into();
        clusters.push(cluster.clone());
    }
    target.create(stage, &objects).await?;
    let wait = tokio::time::sleep(CACHES_FILL);
    target.record(&clusters, "started").await?;
    // No unpause without a reading of the copies.
    list_on(stage, target.client).await?;
    target.record(&clusters, "copied").await?;
    wait.await;
    target.record(&clusters, "committed").await?;
    target.set_pause(&clusters, Value::Null).await?;
    target.erase_records(&clusters).await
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
    /// From each original's UID to its copy's.
    uids: RefCell<HashMap<String, String>>,
}

impl<'a> Bare<'a> {
    fn new(client: &'a Client) -> Self {
        Self { client, requests: Cell::new(0), uids: RefCell::default() }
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

    async fn create(&self, stage: &Stage, objects: &[Value]) -> Result<()> {
        self.create_namespaces(stage).await?;
        self.copy(objects).await
    }

    async fn create_namespaces(&self, stage: &Stage) -> Result<()> {
        self.each(&stage.namespaces, async |name| self.client.create_namespace(name).await).await.map(drop)
    }

    /// A create for each object, and a patch where one create cannot give it its field managers.
    async fn copy(&self, objects: &[Value]) -> Result<()> {
        for level in fleet::levels(objects.to_vec())? {
            let create = async |object: &Value| {
                let mut copy = content(object);
                let owners = copy.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
                for owner in owners.into_iter().flatten() {
                    owner["uid"] = json!(self.uids.borrow().get(text(&owner["uid"])));
                }
                let query = format!("fieldManager={}", sole_updater(object).unwrap_or("floor"));
                let created = self.post(namespace(object), &copy, &query).await?;
                Ok((
                    text(&object["metadata"]["uid"]).to_owned(),
                    text(&created["metadata"]["uid"]).to_owned(),
                ))
            };
            let created = self.each(&level, create).await?;
            self.uids.borrow_mut().extend(created);
        }
        let set_managers = async |object: &Value| {
            let mut entries = json!(managers(object)).to_string();
            for owner in items(&object["metadata"]["ownerReferences"]) {
                entries = entries.replace(text(&owner["uid"]), &self.uids.borrow()[text(&owner["uid"])]);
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
        self.delete_in_order(objects).await
    }

    async fn delete_in_order(&self, objects: &[Value]) -> Result<()> {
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

    async fn clusters(&self, stage: &Stage) -> Result<Vec<Value>> {
        Ok(try_join_all(stage.namespaces.iter().map(|name| self.client.list(name, "Cluster")))
            .await?
            .concat())
    }

    async fn set_pause(&self, clusters: &[Value], paused: Value) -> Result<()> {
        self.each(clusters, async |cluster| self.patch(cluster, json!({"spec": {"paused": paused}})).await)
            .await
            .map(drop)
    }

    /// One ConfigMap for each Cluster.
    async fn record(&self, clusters: &[Value], state: &str) -> Result<()> {
        let write = async |cluster: &Value| {
            let metadata = json!({"name": format!("record-{}", text(&cluster["metadata"]["name"]))});
            let record = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"state": state}});
            let path =
                format!("{}?fieldManager=floor", self.client.path(namespace(cluster), &record_of(cluster))?);
            self.client.call(Method::PATCH, &path, "application/apply-patch+yaml", &record).await.map(drop)
        };
        self.each(clusters, write).await.map(drop)
    }

    async fn erase_records(&self, clusters: &[Value]) -> Result<()> {
        let erase = async |cluster: &Value| self.client.delete(namespace(cluster), &record_of(cluster)).await;
        self.each(clusters, erase).await.map(drop)
    }

    /// A listing while every Cluster is paused, and a file for each object.
    async fn back_up(&self, stage: &Stage) -> Result<()> {
        let clusters = self.clusters(stage).await?;
        self.set_pause(&clusters, true.into()).await?;
        let objects = list(stage).await?;
        self.set_pause(&clusters, Value::Null).await?;
        let folder = stage.source.file(&format!("floor-{:08x}", fastrand::u32(..)));
        std::fs::create_dir(&folder)?;
        for (number, object) in objects.iter().enumerate() {
            std::fs::write(folder.join(number.to_string()), object.to_string())?;
        }
        Ok(())
    }
}

fn record_of(cluster: &Value) -> String {
    format!("ConfigMap/record-{}", text(&cluster["metadata"]["name"]))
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

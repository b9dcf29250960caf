//! What stands for the cloud: the control planes and servers that outlive any management cluster.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::sync::RwLock;
use tokio::task::JoinSet;

use super::{controllers, crds};
use crate::nodes::Engine;
use crate::plane::Plane;
use crate::remote::{Remote, core};

pub struct Datacenter {
    docker: Option<Docker>,
    clusters: Mutex<HashMap<String, Arc<Host>>>,
    /// Every cluster that has had a container, destroyed or not.
    labels: Mutex<BTreeSet<String>>,
    /// Read while a container is being made, so that none appears after `close`.
    open: Arc<RwLock<bool>>,
    log: File,
    opened_at: Instant,
}

#[derive(Clone)]
pub struct Docker {
    pub engine: Engine,
    /// Stands for the controllers' image: they do not start on nodes that lack it.
    pub image: String,
}

/// A control plane, on which the stand-in runs as soon as it is installed.
pub struct Host {
    // Before `plane`, so that they end first.
    _controllers: JoinSet<()>,
    pub plane: Plane,
    remote: Remote,
}

impl Datacenter {
    /// With no Docker, a server is only its Node.
    pub fn open(docker: Option<Docker>, log: &Path) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            docker,
            clusters: Mutex::default(),
            labels: Mutex::default(),
            open: Arc::new(RwLock::new(true)),
            log: File::create(log)?,
            opened_at: Instant::now(),
        }))
    }

    /// Ends every workload cluster and removes its containers.
    pub async fn close(&self) -> Result<()> {
        *self.open.write().await = false;
        for (_, host) in self.clusters.lock().unwrap().drain() {
            host.plane.stop();
        }
        let Some(Docker { engine, .. }) = &self.docker else { return Ok(()) };
        let labels = self.labels.lock().unwrap().clone();
        try_join_all(labels.iter().map(|cluster| engine.remove_cluster(cluster))).await.map(drop)
    }

    /// The workload clusters that are running, and the containers of any that ever ran.
    pub async fn holdings(&self) -> Result<Vec<String>> {
        let mut holdings: Vec<_> = self.clusters.lock().unwrap().keys().cloned().collect();
        let labels = self.labels.lock().unwrap().clone();
        for cluster in labels {
            holdings.extend(self.containers(&cluster).await?);
        }
        Ok(holdings)
    }

    pub(super) fn log(&self, line: impl Display) {
        let line = format!("{:6.1}s {line}\n", self.opened_at.elapsed().as_secs_f32());
        let _ = (&self.log).write_all(line.as_bytes());
    }

    /// A management cluster with the stand-in installed. It ends when dropped.
    pub async fn start_bootstrap(self: &Arc<Self>, name: &str) -> Result<Host> {
        self.start_host(name, crds()?).await
    }

    async fn start_host(self: &Arc<Self>, name: &str, crds: Vec<Value>) -> Result<Host> {
        let plane = Plane::start(crds).await?;
        let remote = Remote::connect(&plane.file("kubeconfig")).await?;
        let mut controllers = JoinSet::new();
        controllers.spawn(controllers::run(self.clone(), name.to_owned(), remote.clone()));
        Ok(Host { _controllers: controllers, plane, remote })
    }

    pub(super) fn cluster(&self, name: &str) -> Result<Arc<Host>> {
        let host = self.clusters.lock().unwrap().get(name).cloned();
        host.with_context(|| format!("the datacenter has no cluster {name}"))
    }

    pub(super) async fn start_cluster(
        self: &Arc<Self>,
        name: &str,
        in_containers: bool,
    ) -> Result<Arc<Host>> {
        if let Ok(host) = self.cluster(name) {
            return Ok(host);
        }
        if in_containers {
            ensure!(self.docker.is_some(), "the backend is docker, but there is no Docker engine");
            self.labels.lock().unwrap().insert(name.into());
        }
        let host = Arc::new(self.start_host(name, Vec::new()).await?);
        self.clusters.lock().unwrap().insert(name.into(), host.clone());
        self.log(format_args!("started the control plane of {name}"));
        Ok(host)
    }

    pub(super) fn destroy_cluster(&self, name: &str) {
        if let Some(host) = self.clusters.lock().unwrap().remove(name) {
            host.plane.stop();
            self.log(format_args!("destroyed the control plane of {name}"));
        }
    }

    fn engine_of(&self, cluster: &str) -> Option<&Engine> {
        if !self.labels.lock().unwrap().contains(cluster) {
            return None;
        }
        self.docker.as_ref().map(|docker| &docker.engine)
    }

    async fn containers(&self, cluster: &str) -> Result<Vec<String>> {
        match self.engine_of(cluster) {
            Some(engine) => engine.containers(cluster).await,
            None => Ok(Vec::new()),
        }
    }

    /// Returns once every node container of a cluster has the controllers' image.
    pub(super) async fn await_image(&self, cluster: &str) {
        let Some(Docker { engine, image }) = &self.docker else { return };
        let is_loaded = async || {
            for node in self.containers(cluster).await? {
                ensure!(engine.has_image(&node, image).await?, "{node} lacks the image {image}");
            }
            Ok(())
        };
        while let Err(error) = is_loaded().await {
            self.log(format_args!("{cluster}: the controllers cannot start: {error:#}"));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Starts a server and does its kubelet's part. Returns its provider ID.
    pub(super) async fn start_server(&self, cluster: &str, name: &str, role: &'static str) -> Result<String> {
        let (workload, provider_id) = (self.cluster(cluster)?.remote.clone(), format!("lab://{name}"));
        if let Some(engine) = self.engine_of(cluster).cloned()
            && !engine.is_running(name).await
        {
            let open = self.open.clone().read_owned().await;
            ensure!(*open, "the datacenter is closed");
            let (cluster, name) = (cluster.to_owned(), name.to_owned());
            // Its own task, as the engine would go on with a request that is dropped.
            let start = tokio::spawn(async move {
                let _open = open;
                engine.start_node(&cluster, &name, role).await
            });
            start.await??;
        }
        let node = json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"providerID": provider_id},
        });
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": kube_proxy(name), "labels": {"k8s-app": "kube-proxy"}},
            "spec": {"nodeName": name, "containers": [{"name": "kube-proxy", "image": "kube-proxy"}]},
        });
        let ready = json!([{"type": "Ready", "status": "True"}]);
        workload.apply("", &node, false).await?;
        workload.report(&core("Node"), "", name, json!({ "conditions": ready })).await?;
        workload.apply("kube-system", &pod, false).await?;
        let running = json!({"phase": "Running", "conditions": ready});
        workload.report(&core("Pod"), "kube-system", &kube_proxy(name), running).await?;
        self.log(format_args!("started the server {name}"));
        Ok(provider_id)
    }

    pub(super) async fn destroy_server(&self, cluster: &str, name: &str) -> Result<()> {
        if let Ok(workload) = self.cluster(cluster).map(|host| host.remote.clone()) {
            workload.delete(&core("Pod"), "kube-system", &kube_proxy(name)).await?;
            workload.delete(&core("Node"), "", name).await?;
        }
        if let Some(engine) = self.engine_of(cluster) {
            engine.remove_node(name).await?;
        }
        self.log(format_args!("destroyed the server {name}"));
        Ok(())
    }
}

fn kube_proxy(node: &str) -> String {
    format!("kube-proxy-{node}")
}

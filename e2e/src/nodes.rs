//! Node containers with a real containerd, on the Docker engine of this machine.
//!
//! A node is labelled as kind and the Docker provider label theirs, and runs containerd alone.
//! Its image is made from this machine's own programs, so no registry is needed.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bollard::errors::Error::DockerResponseServerError;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, ListContainersOptions, RemoveContainerOptions,
    RemoveImageOptions, UploadToContainerOptions,
};
use bollard::{Docker, body_full};
use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::until;

const CLUSTER_LABEL: &str = "io.x-k8s.kind.cluster";
const ROLE_LABEL: &str = "io.x-k8s.kind.role";
const CONFIG_PATH: &str = "etc/containerd/config.toml";
const PROGRAMS: [&str; 2] = ["containerd", "ctr"];

/// Why nodes cannot run on this machine, if they cannot.
pub async fn unavailable() -> Option<String> {
    let needs = async {
        ensure!(
            cfg!(target_os = "linux"),
            "the node image is made of this machine's programs: it takes Linux"
        );
        PROGRAMS.into_iter().try_for_each(|name| on_path(name).map(drop))?;
        Engine::connect().await
    };
    needs.await.err().map(|error| format!("{error:#}"))
}

#[derive(Clone)]
pub struct Engine {
    pub docker: Docker,
}

impl Engine {
    /// The engine at `DOCKER_HOST`, or else at Docker's usual socket.
    pub async fn connect() -> Result<Self> {
        let docker = Docker::connect_with_defaults().context("cannot find a Docker engine")?;
        docker.ping().await.context("the Docker engine does not answer")?;
        Ok(Self { docker })
    }

    /// Starts the container `name`, and waits for its containerd. `role` is `control-plane` or
    /// `worker` for a node.
    pub async fn start_node(&self, cluster: &str, name: &str, role: &str) -> Result<()> {
        self.create_node(cluster, name, role).await?;
        self.boot(name).await
    }

    /// The first half of [`Self::start_node`].
    pub async fn create_node(&self, cluster: &str, name: &str, role: &str) -> Result<()> {
        let labels = [(CLUSTER_LABEL, cluster), (ROLE_LABEL, role)];
        let body = ContainerCreateBody {
            image: Some(self.node_image().await?.into()),
            cmd: Some(vec!["/usr/bin/containerd".into()]),
            labels: Some(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()),
            // Snapshots cannot be mounted on top of the container's own overlay.
            volumes: Some(vec!["/var/lib/containerd".into()]),
            host_config: Some(HostConfig {
                // Unpacking a layer mounts it.
                cap_add: Some(vec!["SYS_ADMIN".into()]),
                network_mode: Some("none".into()),
                ..HostConfig::default()
            }),
            ..ContainerCreateBody::default()
        };
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        self.docker.create_container(Some(options), body).await?;
        Ok(())
    }

    /// Replaces containerd's configuration in a node that has not booted yet.
    pub async fn configure(&self, node: &str, config: &str) -> Result<()> {
        let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        let files = tar(&[(CONFIG_PATH, config)])?;
        Ok(self.docker.upload_to_container(node, Some(options), body_full(files.into())).await?)
    }

    /// The second half of [`Self::start_node`].
    pub async fn boot(&self, node: &str) -> Result<()> {
        self.docker.start_container(node, None).await?;
        let settled = || async { self.ctr(node, "version").await.is_ok() || !self.is_running(node).await };
        until(&format!("containerd answers in {node}"), settled).await?;
        ensure!(self.is_running(node).await, "containerd has ended; see `docker logs {node}`");
        Ok(())
    }

    pub async fn is_running(&self, node: &str) -> bool {
        let container = self.docker.inspect_container(node, None).await;
        container.is_ok_and(|container| container.state.and_then(|state| state.running) == Some(true))
    }

    /// Removes a node with its volume. One that is gone already is no error.
    pub async fn remove_node(&self, node: &str) -> Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        unless_absent(self.docker.remove_container(node, Some(options)).await)
    }

    /// The names of a cluster's containers, running or not.
    pub async fn containers(&self, cluster: &str) -> Result<Vec<String>> {
        let filters = HashMap::from([("label".into(), vec![format!("{CLUSTER_LABEL}={cluster}")])]);
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let found = self.docker.list_containers(Some(options)).await?;
        let names = found.into_iter().filter_map(|container| container.names?.pop());
        Ok(names.map(|name| name.trim_start_matches('/').into()).collect())
    }

    pub async fn remove_cluster(&self, cluster: &str) -> Result<()> {
        try_join_all(self.containers(cluster).await?.iter().map(|node| self.remove_node(node))).await?;
        Ok(())
    }

    /// Makes an image of one file of random bytes, unlike any other, and returns its ID.
    pub async fn make_image(&self, name: &str, bytes: usize) -> Result<String> {
        self.import(name, random_layer(bytes)?).await?;
        self.docker.inspect_image(name).await?.id.context("the image has no ID")
    }

    /// One that is gone already is no error.
    pub async fn remove_image(&self, name: &str) -> Result<()> {
        let options = RemoveImageOptions { force: true, ..Default::default() };
        unless_absent(self.docker.remove_image(name, Some(options), None).await)
    }

    /// Whether a node has an image whole, and unpacked by the default snapshotter. The name must
    /// be in full, as in `docker.io/library/app:1`.
    pub async fn has_image(&self, node: &str, image: &str) -> Result<bool> {
        let table = self.ctr(node, &format!("images check name==\"{image}\"")).await?;
        Ok(table.lines().any(|row| row.contains(" complete ") && row.trim_end().ends_with(" true")))
    }

    /// Runs `ctr` in the namespace that Kubernetes uses, and returns what it printed.
    pub async fn ctr(&self, node: &str, arguments: &str) -> Result<String> {
        let words = ["ctr", "--namespace=k8s.io"].into_iter().chain(arguments.split_whitespace());
        let config = ExecConfig {
            cmd: Some(words.map(String::from).collect()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..ExecConfig::default()
        };
        let id = self.docker.create_exec(node, config).await?.id;
        let StartExecResults::Attached { output, .. } = self.docker.start_exec(&id, None).await? else {
            bail!("the engine did not attach to ctr");
        };
        let printed: String = output.map_ok(|chunk| chunk.to_string()).try_collect().await?;
        let ended = || async { !self.docker.inspect_exec(&id).await.is_ok_and(|e| e.running == Some(true)) };
        until("ctr has ended", ended).await?;
        ensure!(self.docker.inspect_exec(&id).await?.exit_code == Some(0), "ctr {arguments}: {printed}");
        Ok(printed)
    }

    /// The image is tagged by its content and left on the engine, for the next run.
    async fn node_image(&self) -> Result<&'static str> {
        static NAME: OnceCell<String> = OnceCell::const_new();
        let make = async || {
            let root = node_root().await?;
            let name = format!("capi-move-lab-node:{}", &sha256(&root)[..12]);
            if self.docker.inspect_image(&name).await.is_err() {
                self.import(&name, root).await?;
            }
            anyhow::Ok(name)
        };
        Ok(NAME.get_or_try_init(make).await?)
    }

    async fn import(&self, name: &str, root: Vec<u8>) -> Result<()> {
        let options =
            CreateImageOptions { from_src: Some("-".into()), repo: Some(name.into()), ..Default::default() };
        let progress = self.docker.create_image(Some(options), Some(body_full(root.into())), None);
        progress.try_collect::<Vec<_>>().await.with_context(|| format!("cannot make the image {name}"))?;
        Ok(())
    }
}

fn unless_absent<T>(result: Result<T, bollard::errors::Error>) -> Result<()> {
    match result {
        Ok(_) | Err(DockerResponseServerError { status_code: 404, .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn on_path(program: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file());
    found.with_context(|| format!("{program} is not on PATH; install the containerd package"))
}

/// The programs and the libraries that they link, as a tar.
async fn node_root() -> Result<Vec<u8>> {
    // `containerd config dump` fails without the file.
    let mut files = vec![(CONFIG_PATH.to_owned(), b"version = 2\n".to_vec()), ("tmp/.keep".into(), vec![])];
    let mut libraries = BTreeSet::new();
    for name in PROGRAMS {
        let program = on_path(name)?;
        files.push((format!("usr/bin/{name}"), std::fs::read(&program)?));
        let linked = String::from_utf8(Command::new("ldd").arg(program).output().await?.stdout)?;
        libraries
            .extend(linked.split_whitespace().filter_map(|word| Some(word.strip_prefix('/')?.to_owned())));
    }
    for library in libraries {
        let content = std::fs::read(format!("/{library}"))?;
        files.push((library, content));
    }
    tar(&files)
}

/// A tar of one file of random bytes.
pub fn random_layer(bytes: usize) -> Result<Vec<u8>> {
    // Repeating a block is much faster in a debug build, and no layer is compressed on its way.
    let mut block = vec![0; bytes.clamp(1, 1 << 20)];
    fastrand::fill(&mut block);
    tar(&[("data", block.repeat(bytes.div_ceil(block.len())))])
}

/// The same files always give the same bytes.
pub fn tar(files: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.as_ref().len() as u64);
        header.set_mode(0o755);
        archive.append_data(&mut header, path.as_ref(), content.as_ref())?;
    }
    Ok(archive.into_inner()?)
}

/// In hexadecimal.
pub fn sha256(content: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

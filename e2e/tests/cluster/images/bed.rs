//! A cluster of node containers, its images, and runs of `load-images` on it.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use anyhow::Result;
use capi_move_e2e::nodes::Engine;
use capi_move_e2e::{items, program, text};
use futures::future::try_join_all;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::run::Run;

/// Large enough for a tap to tell an import from a request.
pub const IMAGE_BYTES: usize = 1 << 20;

/// Removes its containers and images when dropped.
pub struct Bed {
    pub engine: Engine,
    pub cluster: String,
    pub folder: TempDir,
    images: Mutex<Vec<String>>,
}

impl Bed {
    /// With a running worker for each letter of `nodes`.
    pub async fn new(nodes: &str) -> Result<Self> {
        let cluster = format!("capi-move-test-{:08x}", fastrand::u32(..));
        let bed = Self {
            engine: Engine::connect().await?,
            cluster,
            folder: TempDir::new()?,
            images: Mutex::default(),
        };
        let start = async |letter| bed.engine.start_node(&bed.cluster, &bed.node(letter), "worker").await;
        try_join_all(nodes.chars().map(start)).await?;
        Ok(bed)
    }

    pub fn node(&self, letter: char) -> String {
        format!("{}-{letter}", self.cluster)
    }

    pub async fn add_configured(&self, letter: char, config: &str) -> Result<()> {
        self.engine.create_node(&self.cluster, &self.node(letter), "control-plane").await?;
        self.engine.configure(&self.node(letter), config).await?;
        self.engine.boot(&self.node(letter)).await
    }

    /// A short name that no other test uses.
    pub fn name(&self, tag: &str) -> String {
        format!("{}:{tag}", self.cluster)
    }

    pub fn full_name(&self, tag: &str) -> String {
        format!("docker.io/library/{}", self.name(tag))
    }

    /// Makes the image of that tag on the engine, and returns its ID.
    pub async fn image(&self, tag: &str) -> Result<String> {
        let id = self.engine.make_image(&self.name(tag), IMAGE_BYTES).await?;
        self.remove_later(&id);
        Ok(id)
    }

    pub fn remove_later(&self, image: &str) {
        self.images.lock().unwrap().push(image.into());
    }

    pub async fn has(&self, node: char, tag: &str) -> Result<bool> {
        self.engine.has_image(&self.node(node), &self.full_name(tag)).await
    }

    /// Every name and ID on a node with its manifest, usable or not.
    pub async fn listing(&self, node: char) -> Result<Vec<(String, String)>> {
        let table = self.engine.ctr(&self.node(node), "images list").await?;
        let rows = table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>());
        Ok(rows.map(|row| (row[0].into(), row[2].into())).collect())
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap())?;
        std::fs::write(&path, content)?;
        Ok(path)
    }

    /// With no PATH, so that it could not run `docker` or `kind` if it tried. `%` stands for the
    /// cluster's name.
    pub fn bare_command(&self, arguments: &str) -> Result<Command> {
        let mut command = Command::new(program()?);
        command.env_clear().env("PATH", "").env("HOME", self.folder.path()).current_dir(self.folder.path());
        command.args(["load-images", "--name", &self.cluster]);
        command.args(arguments.replace('%', &self.cluster).split_whitespace());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        Ok(command)
    }

    pub fn command(&self, arguments: &str) -> Result<Command> {
        let mut command = self.bare_command(arguments)?;
        command.env("DOCKER_HOST", format!("unix://{}", super::tap::engine_socket()));
        Ok(command)
    }

    pub async fn run(&self, arguments: &str) -> Result<Run> {
        finish(self.command(arguments)?.spawn()?).await
    }

    /// A run that must succeed, as the action of each row of its report.
    pub async fn actions(&self, arguments: &str) -> Result<String> {
        Ok(actions(self.run(&format!("-o json {arguments}")).await?))
    }

    async fn clear(&self) -> Result<()> {
        self.engine.remove_cluster(&self.cluster).await?;
        let images = self.images.lock().unwrap().clone();
        try_join_all(images.iter().map(|image| self.engine.remove_image(image))).await.map(drop)
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        let runtime = tokio::runtime::Handle::current();
        let cleared = std::thread::scope(|scope| scope.spawn(|| runtime.block_on(self.clear())).join());
        if let Ok(Err(error)) = cleared {
            eprintln!("cannot clear away {}: {error:#}", self.cluster);
        }
    }
}

pub async fn finish(child: Child) -> Result<Run> {
    let output =
        tokio::time::timeout(std::time::Duration::from_secs(300), child.wait_with_output()).await??;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Run { code: output.status.code(), stdout, stderr })
}

/// From `-o json`, with `?` after each that is not done.
#[track_caller]
pub fn actions(run: Run) -> String {
    let report = run.exits(0).json();
    let rows = items(&report["images"]).iter();
    let actions =
        rows.map(|row| format!("{}{}", text(&row["action"]), if row["done"] == true { "" } else { "?" }));
    actions.collect::<Vec<_>>().join(" ")
}

//! A node's containerd, driven through the `ctr` in its container.

mod find;
mod output;

use anyhow::{Context, Result};
use bollard::models::ContainerSummary;
use bytes::Bytes;
pub use find::find;
use futures::stream::LocalBoxStream;
pub use output::{Holdings, Names};
use tracing::debug;

use super::engine::{Engine, Exit};
use super::image::Platform;

pub struct Node {
    engine: Engine,
    pub name: String,
    pub platform: Platform,
    snapshotter_flag: String,
    needs_local_import: bool,
    /// As the survey found them.
    pub holdings: Holdings,
}

impl Node {
    pub async fn survey(engine: &Engine, container: ContainerSummary) -> Result<Self> {
        let name = find::name(&container);
        let survey = async {
            // The file on disk may be of an older version, and leaves out the defaults.
            let dump =
                engine.run(name, &["containerd", "config", "dump"], None).await.and_then(Exit::success);
            let output::Config { snapshotter, needs_local_import } =
                output::config(&dump.context("cannot read its configuration")?)?;
            let platform = engine.platform_of(&container).await?;
            debug!("{name} runs {platform}, with the snapshotter {snapshotter}");
            let node = Self {
                engine: engine.clone(),
                name: name.into(),
                platform,
                snapshotter_flag: format!("--snapshotter={snapshotter}"),
                needs_local_import,
                holdings: Holdings::default(),
            };
            anyhow::Ok(Self { holdings: node.current_holdings().await?, ..node })
        };
        survey.await.with_context(|| format!("cannot use containerd on node {name}"))
    }

    pub async fn current_holdings(&self) -> Result<Holdings> {
        // Not `--quiet`, which in 1.6 also lists images that failed to unpack.
        let listing = self.images(&["check", &self.snapshotter_flag], None).await.and_then(|exit| {
            // One unreadable image fails the command, after the whole table is printed.
            if exit.stdout.starts_with("REF") { Ok(exit.stdout) } else { exit.success() }
        });
        Ok(Holdings::parse(&listing.context("cannot check its images")?))
    }

    pub async fn names(&self) -> Result<Names> {
        let listing = self.images(&["list"], None).await.and_then(Exit::success);
        Ok(Names(listing.context("cannot list its images")?))
    }

    pub async fn import(&self, archive: LocalBoxStream<'_, Result<Bytes>>) -> Result<()> {
        let local = self.needs_local_import.then_some("--local");
        let arguments: Vec<_> =
            ["import", &self.snapshotter_flag].into_iter().chain(local).chain(["-"]).collect();
        let exit = self.images(&arguments, Some(archive)).await;
        exit.and_then(Exit::success).map(drop).context("the import failed")
    }

    pub async fn tag(&self, id: &str, name: &str) -> Result<()> {
        let exit = self.images(&["tag", "--force", id, name], None).await;
        exit.and_then(Exit::success).map(drop).context("cannot tag it")
    }

    pub async fn remove(&self, ids: impl Iterator<Item = &str>) -> Result<()> {
        let arguments: Vec<_> = ["remove"].into_iter().chain(ids).collect();
        self.images(&arguments, None).await?.success().map(drop)
    }

    async fn images(
        &self,
        arguments: &[&str],
        stdin: Option<LocalBoxStream<'_, Result<Bytes>>>,
    ) -> Result<Exit> {
        let command = [&["ctr", "--namespace=k8s.io", "images"], arguments].concat();
        self.engine.run(&self.name, &command, stdin).await
    }
}

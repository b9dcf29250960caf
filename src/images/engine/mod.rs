//! The Docker engine, or another that speaks its API.

mod endpoint;
mod exec;

use std::collections::HashMap;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bollard::errors::Error::DockerResponseServerError;
use bollard::models::{ContainerSummary, ProgressDetail};
use bollard::query_parameters::{CreateImageOptions, ListContainersOptions};
use bollard::{API_DEFAULT_VERSION, Docker};
use bytes::Bytes;
use endpoint::Endpoint;
pub use exec::Exit;
use futures::stream::LocalBoxStream;
use futures::{Stream, TryStreamExt};
use tokio::time::timeout;
use tracing::debug;

use super::PATIENCE;
use super::image::{Platform, Variant};
use super::progress::Progress;

const REQUEST_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct Engine {
    docker: Docker,
    pub address: String,
}

impl Engine {
    pub async fn connect() -> Result<Self> {
        let endpoint = endpoint::find(|name| std::env::var(name).ok(), Path::new("/"))?;
        let answering = async {
            let docker = client(&endpoint)?;
            docker.ping().await?;
            anyhow::Ok(docker)
        };
        let docker =
            answering.await.with_context(|| format!("cannot reach the engine at {}", endpoint.address))?;
        debug!("using the engine at {}", endpoint.address);
        Ok(Self { docker, address: endpoint.address })
    }

    /// Running or not.
    pub async fn containers(&self, label: String) -> Result<Vec<ContainerSummary>> {
        let filters = HashMap::from([("label".into(), vec![label])]);
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let containers = self.docker.list_containers(Some(options)).await;
        containers.with_context(|| format!("cannot list the containers at {}", self.address))
    }

    /// That of its image, which under emulation is not the engine's.
    pub async fn platform_of(&self, container: &ContainerSummary) -> Result<Platform> {
        let exact = container.image_manifest_descriptor.as_ref().and_then(|image| image.platform.clone());
        if let Some(exact) = exact {
            return Ok(platform(exact.os, exact.architecture));
        }
        if let Some(id) = &container.image_id
            && let Some(image) = self.inspect(id).await?
        {
            return Ok(image.platform);
        }
        let version = self.docker.version().await?;
        Ok(platform(version.os, version.arch))
    }

    /// With Docker's containerd image store, the ID is that of an index or manifest. No node knows
    /// it, so the image is exported, and the export gives the real one.
    pub async fn inspect(&self, name: &str) -> Result<Option<Variant>> {
        let image = match self.docker.inspect_image(name).await {
            Err(DockerResponseServerError { status_code: 404, .. }) => return Ok(None),
            other => other.with_context(|| format!("cannot look up {name} at {}", self.address))?,
        };
        let id = image.id.with_context(|| format!("the engine gives no ID for {name}"))?;
        Ok(Some(Variant { id, platform: platform(image.os, image.architecture), content: None }))
    }

    pub async fn pull(&self, repository: &str, version: &str, mut progress: Progress) -> Result<()> {
        let options = CreateImageOptions {
            from_image: Some(repository.into()),
            tag: Some(version.into()),
            ..Default::default()
        };
        let docker = self.docker.clone().with_timeout(PATIENCE);
        let (mut events, mut layers) = (pin!(docker.create_image(Some(options), None, None)), HashMap::new());
        while let Some(event) = patiently(events.try_next()).await? {
            if let Some(ProgressDetail { current: Some(current), .. }) = event.progress_detail
                && event.status.as_deref() == Some("Downloading")
            {
                let before = layers.insert(event.id, current).unwrap_or_default();
                progress.advance(current.saturating_sub(before).try_into().unwrap_or_default());
            }
        }
        Ok(())
    }

    pub fn export(&self, ids: &[&str]) -> impl Stream<Item = Result<Bytes>> {
        self.docker.clone().with_timeout(PATIENCE).export_images(ids).map_err(|error| match error {
            DockerResponseServerError { .. } => error.into(),
            broken => anyhow!(broken).context("the stream is cut short"),
        })
    }

    pub async fn run(
        &self,
        container: &str,
        command: &[&str],
        stdin: Option<LocalBoxStream<'_, Result<Bytes>>>,
    ) -> Result<Exit> {
        exec::run(&self.docker, container, command, stdin).await
    }
}

/// For one step of a stream, which bollard does not limit.
pub async fn patiently<T, E: Into<anyhow::Error>>(step: impl Future<Output = Result<T, E>>) -> Result<T> {
    let stalled = |_| anyhow!("the stream stood still for {}", humantime::format_duration(PATIENCE));
    timeout(PATIENCE, step).await.map_err(stalled)?.map_err(Into::into)
}

fn platform(os: Option<String>, architecture: Option<String>) -> Platform {
    Platform::new(&os.unwrap_or_default(), &architecture.unwrap_or_default())
}

fn client(Endpoint { address, certificates }: &Endpoint) -> Result<Docker> {
    let (seconds, version) = (REQUEST_TIMEOUT.as_secs(), API_DEFAULT_VERSION);
    Ok(match (address.split_once("://"), certificates) {
        (Some(("unix", _)), _) => Docker::connect_with_unix(address, seconds, version)?,
        (Some(("tcp" | "http", _)), None) => Docker::connect_with_http(address, seconds, version)?,
        (Some(("tcp" | "https", _)), Some(folder)) => {
            let [key, certificate, authority] =
                ["key.pem", "cert.pem", "ca.pem"].map(|name| folder.join(name));
            Docker::connect_with_ssl(address, &key, &certificate, &authority, seconds, version)?
        }
        _ => bail!("only unix:// and tcp:// are supported; forward the engine's socket, and set DOCKER_HOST"),
    })
}

//! Two control planes, the first with a fleet, and what a piece of work costs them.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use capi_move_e2e::client::Client;
use capi_move_e2e::measure::Cost;
use capi_move_e2e::minio::{Minio, UNSIGNED};
use capi_move_e2e::plane::{COUNTED_TOKEN, Plane};
use capi_move_e2e::server::Server;
use capi_move_e2e::stand_in::{Manner, StandIn};
use capi_move_e2e::{fleet, relay};
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::pauses::Pauses;
use crate::{NAMESPACE, Options};

/// The servers are at rest once they take less than a tenth of this in CPU time.
const QUIET_SPELL: Duration = Duration::from_millis(500);

pub struct Stage {
    pub source: Side,
    pub target: Side,
    pub namespaces: Vec<String>,
    /// As `namespace/Kind/name`.
    pub fleet: BTreeSet<String>,
    pub unrelated: BTreeSet<String>,
    pub clusters: usize,
    has_controllers: bool,
    bucket: OnceCell<Minio>,
}

pub struct Side {
    plane: Plane,
    /// These two go by the relay.
    pub kubeconfig: PathBuf,
    pub client: Client,
    _relay: Option<Server>,
    is_changed: Cell<bool>,
}

pub struct Measures {
    pub cost: Cost,
    pub longest_pause: Duration,
    pub requests: u64,
    pub rejected: u64,
    /// The CPU time of both API servers, of both etcds, and of both controller managers.
    pub servers: Vec<Duration>,
}

impl std::ops::Deref for Side {
    type Target = Plane;

    fn deref(&self) -> &Plane {
        &self.plane
    }
}

impl Side {
    async fn start(options: &Options) -> Result<Self> {
        let plane = Plane::start(options.shape.crds()?).await?;
        fleet::add_provider(&plane, "cluster-api", "CoreProvider", "v1.13.4").await?;
        fleet::add_provider(&plane, "lab", "InfrastructureProvider", "v1.13.4").await?;
        let relay =
            if options.rtt.is_zero() { None } else { Some(relay::start(plane.port, options.rtt).await?) };
        let port = relay.as_ref().map_or(plane.port, |relay| relay.port);
        let mut config = plane.config(port, COUNTED_TOKEN);
        if options.confined {
            fleet::confine(&plane, "confined").await?;
            config["users"][0]["user"]["as"] = "confined".into();
        }
        let (kubeconfig, client) = (plane.write_kubeconfig("measured", &config)?, plane.on_port(port));
        Ok(Self { plane, kubeconfig, client, _relay: relay, is_changed: true.into() })
    }

    pub fn note_change(&self) {
        self.is_changed.set(true);
    }

    async fn rewind(&self) -> Result<()> {
        if self.is_changed.replace(false) { self.plane.rewind().await } else { Ok(()) }
    }

    /// The sum of the API server's counters that begin so.
    async fn counter(&self, start: &str) -> Result<f64> {
        let (_, metrics) = self.raw(http::Method::GET, "/metrics", "", &Value::Null).await?;
        let mut total = 0.0;
        for line in String::from_utf8_lossy(&metrics).lines().filter(|line| line.starts_with(start)) {
            total += line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(total)
    }
}

impl Stage {
    pub async fn build(options: &Options) -> Result<Self> {
        let (source, target) = tokio::try_join!(Side::start(options), Side::start(options))?;
        let shape = &options.shape;
        let mut namespaces: Vec<_> =
            (1..shape.namespaces).map(|index| format!("{NAMESPACE}-{index}")).collect();
        namespaces.push(NAMESPACE.into());
        for namespace in &namespaces {
            source.create_namespace(namespace).await?;
            fleet::load(&source, namespace, shape.unrelated()).await?;
        }
        let unrelated = names(&source, &namespaces).await?;
        for namespace in &namespaces {
            fleet::load(&source, namespace, shape.objects()?).await?;
        }
        let fleet = &names(&source, &namespaces).await? - &unrelated;
        let (clusters, has_controllers) = (shape.clusters * shape.namespaces, shape.controllers);
        Ok(Self {
            source,
            target,
            namespaces,
            fleet,
            unrelated,
            clusters,
            has_controllers,
            bucket: OnceCell::new(),
        })
    }

    /// Puts the fleet back on the source, and empties the target.
    pub async fn rewind(&self) -> Result<()> {
        tokio::try_join!(self.source.rewind(), self.target.rewind())?;
        self.await_rest().await;
        Ok(())
    }

    /// It has one bucket, `backups`.
    pub async fn bucket(&self) -> Result<&Minio> {
        if let Some(running) = self.bucket.get() {
            return Ok(running);
        }
        let server = Minio::start(TempDir::with_prefix("capi-move-s3-")?).await?;
        server.curl("s3", "backups", &["-X", "PUT", "-H", UNSIGNED]).await?;
        Ok(self.bucket.get_or_init(|| server))
    }

    /// Returns also how many pauses have ended.
    pub async fn measure(&self, work: impl Future<Output = Result<Cost>>) -> Result<(Measures, usize)> {
        let controllers = self.has_controllers.then(|| StandIn::start(&self.source));
        if let Some(controllers) = &controllers {
            for namespace in &self.namespaces {
                controllers.manage(namespace, Manner::default());
            }
        }
        let pauses = Pauses::watch([&self.source, &self.target]);
        let [requests_before, rejected_before] = self.counts().await?;
        self.await_rest().await;

        let before = self.cpu_times();
        let cost = work.await?;
        let servers =
            self.cpu_times().into_iter().zip(before).map(|(after, before)| after - before).collect();

        self.await_rest().await;
        let [requests, rejected] = self.counts().await?;
        let (requests, rejected) = (requests - requests_before, rejected - rejected_before);
        let lengths = pauses.lengths();
        let longest_pause = lengths.iter().copied().max().unwrap_or_default();
        Ok((Measures { cost, longest_pause, requests, rejected, servers }, lengths.len()))
    }

    pub async fn ensure_holds(&self, side: &Side, expected: &BTreeSet<String>) -> Result<()> {
        side.await_garbage_collector().await?;
        let found = names(side, &self.namespaces).await?;
        let wrong: Vec<_> = found.symmetric_difference(expected).take(5).collect();
        ensure!(wrong.is_empty(), "these are missing, or should not be there: {wrong:?}");
        Ok(())
    }

    /// Lets the servers finish the work that they have.
    async fn await_rest(&self) {
        loop {
            let before: Duration = self.cpu_times().iter().sum();
            sleep(QUIET_SPELL).await;
            if self.cpu_times().iter().sum::<Duration>() - before < QUIET_SPELL / 10 {
                return;
            }
        }
    }

    fn cpu_times(&self) -> Vec<Duration> {
        let pairs = self.source.cpu_times().into_iter().zip(self.target.cpu_times());
        pairs.map(|(one, other)| one + other).collect()
    }

    /// The requests of the measured user so far, and all that were rejected.
    async fn counts(&self) -> Result<[u64; 2]> {
        let (mut requests, mut rejected) = (0.0, 0.0);
        for side in [&self.source, &self.target] {
            requests += side.counter("authenticated_user_requests{username=\"client\"}").await?;
            rejected += side.counter("apiserver_flowcontrol_rejected_requests_total{").await?;
        }
        Ok([requests as u64, rejected as u64])
    }
}

async fn names(plane: &Plane, namespaces: &[String]) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for namespace in namespaces {
        names.extend(plane.snapshot(namespace).await?.0.into_keys().map(|id| format!("{namespace}/{id}")));
    }
    Ok(names)
}

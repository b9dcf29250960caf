//! One move of a generated fleet between fresh control planes, measured from outside.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use capi_move_e2e::measure::{Cost, cost};
use capi_move_e2e::plane::{COUNTED_TOKEN, Plane};
use capi_move_e2e::stand_in::{Manner, StandIn};
use capi_move_e2e::{fleet, relay, text};
use serde_json::Value;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::shape::Shape;
use crate::{NAMESPACE, Options};

pub struct Measures {
    pub cost: Cost,
    pub longest_pause: Duration,
    pub objects: usize,
    pub requests: u64,
    pub rejected: u64,
    /// The CPU time of both API servers, of both etcds, and of both controller managers.
    pub servers: Vec<Duration>,
}

pub async fn measure(program: &Path, flags: &[String], shape: &Shape, options: &Options) -> Result<Measures> {
    let (source, target) = tokio::try_join!(Plane::start(shape.crds()?), Plane::start(shape.crds()?))?;
    let mut namespaces: Vec<_> = (1..shape.namespaces).map(|index| format!("{NAMESPACE}-{index}")).collect();
    namespaces.push(NAMESPACE.into());
    for namespace in &namespaces {
        source.create_namespace(namespace).await?;
        fleet::load(&source, namespace, shape.unrelated()).await?;
    }
    let unrelated = names(&source, &namespaces).await?;
    for namespace in &namespaces {
        fleet::load(&source, namespace, shape.objects()?).await?;
    }
    let moving = &names(&source, &namespaces).await? - &unrelated;
    let controllers = shape.controllers.then(|| StandIn::start(&source));
    if let Some(controllers) = &controllers {
        for namespace in &namespaces {
            controllers.manage(namespace, Manner::default());
        }
    }

    let mut command = Command::new(program);
    let scope: &[&str] = if namespaces.len() > 1 { &["-A"] } else { &["-n", NAMESPACE] };
    command.arg("move").args(scope).args(flags).env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
    let mut relays = Vec::new();
    for (plane, flag) in [(&source, "--kubeconfig"), (&target, "--to-kubeconfig")] {
        fleet::add_provider(plane, "cluster-api", "CoreProvider", "v1.13.4").await?;
        fleet::add_provider(plane, "lab", "InfrastructureProvider", "v1.13.4").await?;
        let mut port = plane.port;
        if !options.rtt.is_zero() {
            relays.push(relay::start(port, options.rtt).await?);
            port = relays[relays.len() - 1].port;
        }
        let mut config = plane.config(port, COUNTED_TOKEN);
        if options.confined {
            fleet::confine(plane, "confined").await?;
            config["users"][0]["user"]["as"] = "confined".into();
        }
        command.arg(flag).arg(plane.write_kubeconfig("measured", &config)?);
    }
    let (pauses, _watches) = watch_pauses(&source, &target);
    // Lets the servers finish the work that starting up and loading gave them.
    sleep(Duration::from_secs(5)).await;

    let planes = [&source, &target];
    let before = cpu_times(planes);
    let cost = cost(&mut command).await?;
    let servers = cpu_times(planes).into_iter().zip(before).map(|(after, before)| after - before).collect();

    target.await_garbage_collector().await?;
    ensure!(names(&target, &namespaces).await? == moving, "not just the fleet arrived");
    ensure!(names(&source, &namespaces).await? == unrelated, "not just the fleet left");
    let pauses: Vec<_> = pauses.lock().unwrap().values().filter_map(|&(from, to)| Some(to? - from)).collect();
    ensure!(pauses.len() == shape.clusters * namespaces.len(), "only {} pauses were seen", pauses.len());
    let longest_pause = pauses.into_iter().max().unwrap_or_default();
    let requests = total(planes, "authenticated_user_requests{username=\"client\"}").await?;
    ensure!(requests > 0, "the API servers do not count requests by user");
    let rejected = total(planes, "apiserver_flowcontrol_rejected_requests_total{").await?;
    Ok(Measures { cost, longest_pause, objects: moving.len(), requests, rejected, servers })
}

fn cpu_times([source, target]: [&Plane; 2]) -> Vec<Duration> {
    source.cpu_times().into_iter().zip(target.cpu_times()).map(|(one, other)| one + other).collect()
}

async fn names(plane: &Plane, namespaces: &[String]) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for namespace in namespaces {
        names.extend(plane.snapshot(namespace).await?.0.into_keys().map(|id| format!("{namespace}/{id}")));
    }
    Ok(names)
}

type Pauses = Arc<Mutex<HashMap<String, (Instant, Option<Instant>)>>>;

/// For each Cluster, when it was seen paused on the source and then unpaused on the target.
fn watch_pauses(source: &Plane, target: &Plane) -> (Pauses, JoinSet<Result<()>>) {
    let (pauses, mut watches) = (Pauses::default(), JoinSet::new());
    for (plane, is_source) in [(source, true), (target, false)] {
        let (client, pauses) = ((**plane).clone(), pauses.clone());
        watches.spawn(async move {
            let note = |_, cluster: Value| {
                let name = ["namespace", "name"].map(|part| text(&cluster["metadata"][part])).join("/");
                let mut pauses = pauses.lock().unwrap();
                match (is_source, cluster["spec"]["paused"] == true) {
                    (true, true) => drop(pauses.entry(name).or_insert((Instant::now(), None))),
                    (false, false) => drop(
                        pauses.entry(name).and_modify(|pause| pause.1 = pause.1.or(Some(Instant::now()))),
                    ),
                    _ => {}
                }
            };
            client.watch("Cluster", note).await
        });
    }
    (pauses, watches)
}

/// The sum of the servers' counters that begin so.
async fn total(planes: [&Plane; 2], counter: &str) -> Result<u64> {
    let mut total = 0.0;
    for plane in planes {
        let (_, metrics) = plane.raw(http::Method::GET, "/metrics", "", &Value::Null).await?;
        for line in String::from_utf8_lossy(&metrics).lines().filter(|line| line.starts_with(counter)) {
            total += line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?;
        }
    }
    Ok(total as u64)
}

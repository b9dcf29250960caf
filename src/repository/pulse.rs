//! The followers' signs of life. Whoever wants to know whether one is alive watches its file change, and so no two
//! clocks are ever compared.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::generation::{self, FORMAT};
use super::{Generation, Repository};
use crate::model::digest::short;

const FOLLOWERS: &str = "followers";
/// How often a follower writes its sign.
pub const BEAT: Duration = Duration::from_secs(3);
/// One that has missed four beats is taken for gone.
const SILENCE: Duration = Duration::from_secs(13);
const POLL: Duration = Duration::from_millis(500);

/// A follower writes it only while its management cluster answers. docs/repository-format.md describes the fields.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sign {
    format: u64,
    beat: u64,
    manager: String,
    running: BTreeSet<String>,
    current: Option<Currency>,
}

/// When a generation was last known to have the source's state.
#[derive(Clone, Serialize, Deserialize)]
pub struct Currency {
    pub generation: String,
    pub at: Timestamp,
}

fn file(scope: &str) -> String {
    format!("{FOLLOWERS}/{scope}.json")
}

impl Sign {
    /// `manager` is the UID of a kube-system, and `running` has the IDs of the Clusters that are not paused there.
    pub fn new(manager: &str, running: BTreeSet<String>, current: Option<Currency>) -> Self {
        Self { format: FORMAT, beat: fastrand::u64(..1 << 48), manager: short(manager), running, current }
    }

    pub async fn write(&self, repository: &Repository, scope: &str) -> Result<()> {
        repository.store.put_uncounted(&file(scope), serde_json::to_vec(self)?).await
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|sign: &Self| sign.format == FORMAT)
    }
}

/// A quiet fleet gets no new generation, so the last one is as fresh as its follower last said.
pub async fn last_current(repository: &Repository, generation: &Generation) -> Result<Timestamp> {
    let sign = repository.store.get(&file(&generation.scope)).await?.and_then(|bytes| Sign::decode(&bytes));
    let current = sign.and_then(|sign| sign.current).filter(|current| current.generation == generation.id);
    Ok(current.map_or(generation.time, |current| current.at.max(generation.time)))
}

/// Watches the signs of all followers.
pub struct Pulse<'r> {
    repository: &'r Repository,
    watch: Mutex<Watch>,
}

#[derive(Default)]
struct Watch {
    /// By file.
    followers: BTreeMap<String, Follower>,
    /// When the last reading began.
    read_at: Option<Instant>,
    /// The digests of the signs that have stayed as they are for long enough.
    silent: BTreeSet<String>,
    has_announced_wait: bool,
}

struct Follower {
    digest: String,
    /// `None` if it cannot be read, and so may be of any Cluster.
    sign: Option<Sign>,
    since: Instant,
    has_changed: bool,
}

impl<'r> Pulse<'r> {
    /// `silent` are the signs that a standby has watched for long enough already.
    pub fn new(repository: &'r Repository, silent: BTreeSet<String>) -> Self {
        Self { repository, watch: Mutex::new(Watch { silent, ..Watch::default() }) }
    }

    /// Reads the signs, and returns the digests of the silent ones.
    pub async fn look(&self) -> Result<BTreeSet<String>> {
        let mut watch = self.watch.lock().await;
        watch.read(self.repository).await?;
        Ok(watch.silent.clone())
    }

    /// Whether the follower of any management cluster but `manager` is alive, and says that the Cluster runs there.
    pub async fn is_run_elsewhere(&self, cluster: &str, manager: &str) -> Result<bool> {
        let manager = short(manager);
        let may_run_it = |follower: &&Follower| {
            follower
                .sign
                .as_ref()
                .is_none_or(|sign| sign.manager != manager && sign.running.contains(cluster))
        };
        loop {
            let mut watch = self.watch.lock().await;
            watch.read(self.repository).await?;
            let suspects = watch.followers.values().filter(may_run_it);
            let suspects = suspects.filter(|follower| !watch.silent.contains(&follower.digest));
            match suspects.map(|follower| follower.has_changed).max() {
                None => return Ok(false),
                Some(true) => return Ok(true),
                Some(false) => {}
            }
            if !std::mem::replace(&mut watch.has_announced_wait, true) {
                info!("watching for up to 15 s whether the old management cluster's follower is still alive");
            }
            drop(watch);
            sleep(POLL).await;
        }
    }
}

impl Watch {
    /// The Clusters of a fleet share one reading.
    async fn read(&mut self, repository: &Repository) -> Result<()> {
        if self.read_at.is_some_and(|at| at.elapsed() < POLL) {
            return Ok(());
        }
        let (began, files) = (Instant::now(), repository.store.list(FOLLOWERS).await?);
        self.followers.retain(|path, _| files.contains_key(path));
        for path in files.into_keys().filter(|path| path.ends_with(".json")) {
            let Some(bytes) = repository.store.get(&path).await? else { continue };
            let digest = generation::digest(&bytes);
            match self.followers.get(&path) {
                Some(known) if known.digest == digest => {
                    if began >= known.since + SILENCE {
                        self.silent.insert(digest);
                    }
                }
                known => {
                    let (sign, has_changed) = (Sign::decode(&bytes), known.is_some());
                    self.followers
                        .insert(path, Follower { digest, sign, since: Instant::now(), has_changed });
                }
            }
        }
        self.silent.retain(|digest| self.followers.values().any(|follower| &follower.digest == digest));
        self.read_at = Some(began);
        Ok(())
    }
}

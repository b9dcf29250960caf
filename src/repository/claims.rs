//! Which management cluster has taken a Cluster over.
//!
//! A claim names the Cluster by its UID on the management cluster that has lost it. A move gives a Cluster a new UID,
//! so no claim ever applies to one that was moved, or moved back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::generation::{self, FORMAT};
use super::{Pulse, Repository};
use crate::check::{Finding, identity};
use crate::model::Key;
use crate::model::digest::short;

const CLAIMS: &str = "claims";

/// By the ID of a Cluster, the IDs of the management clusters that have claimed it. The files' names say as much.
#[derive(Default)]
pub struct Claims(BTreeMap<String, BTreeSet<String>>);

#[derive(Serialize, Deserialize)]
struct Claim {
    format: u64,
    /// The ID of the Cluster that the restore has made.
    copy: String,
    /// For people. Nothing goes by it.
    time: Timestamp,
}

fn file(cluster: &str, manager: &str) -> String {
    format!("{CLAIMS}/{cluster}/{manager}.json")
}

impl Claims {
    pub async fn read(repository: &Repository) -> Result<Self> {
        Self::under(repository, CLAIMS).await
    }

    async fn under(repository: &Repository, folder: &str) -> Result<Self> {
        let mut claims = Self::default();
        for path in repository.store.list(folder).await?.keys() {
            if let Some(path) = path.strip_suffix(".json")
                && let [_, cluster, manager] = Vec::from_iter(path.split('/'))[..]
            {
                claims.0.entry(cluster.into()).or_default().insert(manager.into());
            }
        }
        Ok(claims)
    }

    /// The IDs of the Clusters that some other management cluster has claimed. `manager` is the UID of a kube-system.
    pub fn against(&self, manager: &str) -> BTreeSet<String> {
        self.0.keys().filter(|cluster| self.rivals(cluster, manager).next().is_some()).cloned().collect()
    }

    pub fn is_held_by(&self, cluster: &str, manager: &str) -> bool {
        self.0.get(cluster).is_some_and(|managers| managers.contains(&short(manager)))
    }

    pub fn has_any_of(&self, manager: &str) -> bool {
        self.0.keys().any(|cluster| self.is_held_by(cluster, manager))
    }

    fn rivals(&self, cluster: &str, manager: &str) -> impl Iterator<Item = &String> {
        let own = short(manager);
        self.0.get(cluster).into_iter().flatten().filter(move |other| **other != own)
    }
}

/// The target of a restore, as the repository sees it.
pub struct Claimant<'r> {
    pub repository: &'r Repository,
    /// The UID of its kube-system.
    pub manager: String,
    pub pulse: Pulse<'r>,
}

impl Claimant<'_> {
    /// Whether an earlier restore has taken these saved Clusters elsewhere. Each comes with its UID.
    pub async fn earlier_claims(&self, clusters: &[(&Key, &str)]) -> Vec<Finding> {
        match Claims::read(self.repository).await {
            Ok(claims) => {
                let taken = claims.against(&self.manager);
                let taken = clusters.iter().filter(|(_, uid)| taken.contains(&short(uid)));
                taken.map(|(key, _)| identity::restored_elsewhere(key)).collect()
            }
            Err(error) => clusters.iter().map(|(key, _)| identity::unclaimed(key, &error)).collect(),
        }
    }

    /// Whether its old management cluster is seen to run it still. That may take a while to tell.
    pub async fn live_follower(&self, cluster: &Key, uid: &str) -> Option<Finding> {
        match self.pulse.is_run_elsewhere(&short(uid), &self.manager).await {
            Ok(is_alive) => is_alive.then(|| identity::still_followed(cluster)),
            Err(error) => Some(identity::maybe_followed(cluster, &error)),
        }
    }

    /// Records the claim, and then looks for another: of two restores at the same time, at least one sees the other.
    /// If it `overrules` that, the other's copy is claimed too, so that its follower pauses it.
    pub async fn claim(
        &self,
        cluster: &Key,
        (uid, copy_uid): (&str, &str),
        overrules: bool,
    ) -> Option<Finding> {
        match self.record(short(uid), short(copy_uid), overrules).await {
            Ok(has_rival) => has_rival.then(|| identity::restored_elsewhere(cluster)),
            Err(error) => Some(identity::unclaimed(cluster, &error)),
        }
    }

    async fn record(&self, original: String, copy: String, overrules: bool) -> Result<bool> {
        let store = &self.repository.store;
        let claim =
            serde_json::to_vec(&Claim { format: FORMAT, copy: copy.clone(), time: Timestamp::now() })?;
        let (mut open, mut seen, mut has_rival) = (vec![original], BTreeSet::from([copy]), false);
        while let Some(cluster) = open.pop() {
            if !seen.insert(cluster.clone()) {
                continue;
            }
            store.put_uncounted(&file(&cluster, &short(&self.manager)), claim.clone()).await?;
            let claims = Claims::under(self.repository, &format!("{CLAIMS}/{cluster}")).await?;
            for rival in claims.rivals(&cluster, &self.manager) {
                has_rival = true;
                let path = file(&cluster, rival);
                if overrules && let Some(bytes) = store.get(&path).await? {
                    open.push(copy_in(&bytes).with_context(|| format!("cannot read {path}"))?);
                }
            }
        }
        Ok(has_rival)
    }
}

fn copy_in(bytes: &[u8]) -> Result<String> {
    let claim: Claim = serde_json::from_slice(bytes).ok().context("it is damaged")?;
    generation::ensure_known(claim.format)?;
    // It becomes part of a path.
    Some(claim.copy).filter(|copy| generation::is_hex(copy, 16)).context("it is damaged")
}

//! Keeps a management cluster that was given up for lost from running what another has taken over, and otherwise tells
//! the repository that it is alive. It works beside the rounds, so that a long round delays neither.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Follower;
use super::cache::Cache;
use super::status::Status;
use crate::api::Api;
use crate::check::identity;
use crate::discover;
use crate::execute::pause_for_good;
use crate::model::Object;
use crate::model::digest::short;
use crate::model::saved::Origin;
use crate::report::log;
use crate::repository::{BEAT, Claims, Repository, Sign};
use crate::sync::Locked;

/// A management cluster that is starting is asked often, since its controllers start with it.
const SOON: Duration = Duration::from_millis(500);

/// Those of the source's Clusters that another management cluster has claimed. `manager` is the UID of its kube-system.
pub async fn claimed_clusters(
    api: &Api,
    repository: &Repository,
    manager: &str,
    namespace: Option<&str>,
) -> Result<Vec<Object>> {
    let claimed = Claims::read(repository).await?.against(manager);
    if claimed.is_empty() {
        return Ok(Vec::new());
    }
    let mut clusters = discover::readable_clusters(api, namespace).await?;
    clusters.retain(|cluster| claimed.contains(&short(cluster.uid())));
    Ok(clusters)
}

pub struct Sentinel<'a> {
    follower: &'a Follower<'a>,
    status: &'a Status,
    /// As last read. They still count while the store is down.
    claims: Claims,
    /// What the log has been told.
    said: BTreeSet<String>,
}

impl<'a> Sentinel<'a> {
    pub fn new(follower: &'a Follower<'a>, status: &'a Status) -> Self {
        status.edit(|figures| figures.sign_trouble = Some("it has yet to leave a sign of life".into()));
        Self { follower, status, claims: Claims::default(), said: BTreeSet::new() }
    }

    /// Before anything is watched, which takes a large fleet a while.
    pub async fn first_look(&mut self, manager: &str) -> Result<()> {
        let Follower { api, repository, .. } = self.follower;
        self.pause(claimed_clusters(api, repository, manager, None).await?).await;
        Ok(())
    }

    pub async fn keep_watch(&mut self, cache: &Mutex<Cache>) -> Infallible {
        loop {
            let began = Instant::now();
            match self.look(cache).await {
                Ok(true) => {
                    self.status.edit(|figures| figures.sign_trouble = None);
                    sleep_until(began + BEAT).await;
                }
                Ok(false) => sleep(SOON).await,
                Err(error) => {
                    self.status.edit(|figures| figures.sign_trouble = Some(format!("{error:#}")));
                    sleep_until(began + BEAT).await;
                }
            }
        }
    }

    /// Returns whether it has left a sign. The watches tell why the source does not answer.
    async fn look(&mut self, cache: &Mutex<Cache>) -> Result<bool> {
        let Follower { api, repository, scope, .. } = self.follower;
        let Ok(Ok(manager)) = timeout(BEAT, discover::identity(api)).await else { return Ok(false) };
        let read = Claims::read(repository).await.map(|claims| self.claims = claims);
        let Some(clusters) = cache.locked().clusters() else { return Ok(false) };

        let (claimed, mut taken, mut running) = (self.claims.against(&manager), Vec::new(), BTreeSet::new());
        for entry in clusters {
            let id = short(&entry.uid);
            if claimed.contains(&id) {
                taken.push(entry.object()?);
            }
            if !entry.detail.is_paused_by_user {
                running.insert(id);
            }
        }
        self.pause(taken).await;
        read?;
        let subject = Origin::new(&manager, String::new(), scope.clone()).subject();
        Sign::new(&manager, running, self.status.currency()).write(repository, &subject).await?;
        Ok(true)
    }

    async fn pause(&mut self, claimed: Vec<Object>) {
        let pause = async |cluster: &Object| {
            // A webhook that is still starting must not cost the others their pause, nor the next sign of life.
            timeout(BEAT, pause_for_good(self.follower.api, cluster))
                .await
                .unwrap_or_else(|_| cluster.clone())
        };
        let findings: Vec<_> =
            join_all(claimed.iter().map(pause)).await.iter().map(identity::claimed).collect();
        let said = std::mem::replace(&mut self.said, findings.iter().map(|it| it.message.clone()).collect());
        for finding in findings.iter().filter(|finding| !said.contains(&finding.message)) {
            log::finding(finding);
        }
        self.status.edit(|figures| figures.claimed = findings);
    }
}

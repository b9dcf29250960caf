//! Watches for a rollout from before the first unpause, and then looks at each Cluster once more.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use humantime::format_duration;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::{info, warn};

use super::take_over::Role;
use super::watchlist::{Stage, Watched, Watchlist};
use crate::api::{Error, Feed, NamesOnly, Request, Shown, Store, Watch};
use crate::check::baseline::is_telling;
use crate::check::{Check, workload};
use crate::discover;
use crate::execute::Session;
use crate::model::{Kind, Object, Presence};

/// For a workload cluster that answered before the move.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Observer<'v> {
    pub session: &'v Session,
    pub watchlist: &'v Watchlist,
    pub role: Role,
}

type Seen = Mutex<Store<NamesOnly>>;

impl Observer<'_> {
    /// Runs `steps` under the watch, once it has told `watching` that no change can slip past.
    pub async fn watch(
        &self,
        watching: oneshot::Sender<()>,
        steps: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let observes = !self.session.settings.observe.is_zero();
        let kinds: Vec<_> = self.watchlist.kinds.iter().filter(|kind| observes && is_telling(kind)).collect();
        let seen = Seen::default();
        let watches = try_join_all(kinds.iter().map(|kind| self.start(kind, &seen))).await?;
        let _ = watching.send(());
        let watches = kinds.iter().zip(watches).map(|(kind, watch)| self.follow(kind, watch, &seen));
        tokio::select! {
            done = steps => done,
            Err(error) = try_join_all(watches) => Err(error.into()),
        }
    }

    /// The watch will show all that happens after this call.
    async fn start(&self, kind: &Arc<Kind>, seen: &Seen) -> Result<Watch, Error> {
        let listing = Request::list(kind, Some(&self.watchlist.namespace));
        let mut watch = Feed { api: self.watchlist.api.clone(), kind: kind.clone(), listing }.watch();
        while !matches!(watch.next(seen).await?, Shown::AllListed { .. }) {}
        Ok(watch)
    }

    /// After a break it resumes, since no listing shows a Machine that has come and gone.
    async fn follow(&self, kind: &Kind, mut watch: Watch, seen: &Seen) -> Result<Infallible, Error> {
        loop {
            match watch.next(seen).await {
                Ok(Shown::Watching { .. }) => {}
                Ok(Shown::Changed(object, presence)) => self.judge(&object, presence),
                Ok(Shown::Listed(object)) => self.judge(&object, Presence::Present),
                Ok(Shown::AllListed { gone }) => {
                    let resource = kind.resource();
                    warn!(
                        "the watch on {resource} fell behind; a change that was undone meanwhile is missed"
                    );
                    for object in &gone {
                        self.judge(object, Presence::Deleted);
                    }
                }
                Err(error) if error.fault.may_pass() => watch.resume().await?,
                Err(error) => return Err(error),
            }
        }
    }

    fn judge(&self, object: &Object, presence: Presence) {
        if let Some(cluster) = self.watchlist.covering(object)
            && let Some(finding) = cluster.baseline.judge(object, presence)
        {
            self.session.verified(&cluster.key, Check::Rollout, vec![finding]);
        }
    }

    pub async fn observe(&self) -> Result<()> {
        let (clusters, period) =
            (self.watchlist.at(|stage| stage != Stage::Expected), self.session.settings.observe);
        if clusters.is_empty() {
            return Ok(());
        }
        if !period.is_zero() {
            info!("watching for a rollout for {}", format_duration(period));
            sleep(period).await;
        }
        // `verify` has made no write that a cache would have to show, so its verdict goes by etcd.
        if self.role == Role::Reader {
            self.compare(&clusters, self.watchlist.look_exactly(&clusters).await?);
        } else {
            for some in clusters.chunks(discover::workload::SIDE_BY_SIDE) {
                self.compare(some, self.watchlist.look(some).await?);
            }
        }
        let checks = clusters.iter().map(|cluster| self.check_workload(cluster));
        stream::iter(checks).buffer_unordered(discover::workload::SIDE_BY_SIDE).count().await;
        Ok(())
    }

    fn compare(&self, clusters: &[Watched], objects: Vec<Vec<Object>>) {
        for (cluster, objects) in clusters.iter().zip(objects) {
            let findings = cluster.baseline.compare(&self.watchlist.namespace, &objects);
            self.session.verified(&cluster.key, Check::Rollout, findings);
        }
    }

    async fn check_workload(&self, watched: &Watched) {
        let Some(before) = &watched.baseline.workload else { return };
        if self.session.skips_for(Check::Workload, &watched.key) {
            return;
        }
        let cluster = watched.key.clone();
        let findings = match discover::workload::read(&self.watchlist.api, &cluster, PATIENCE).await {
            Ok(now) => before.after(&now, &cluster),
            Err(error) => vec![workload::unreadable(&cluster, &error)],
        };
        self.session.verified(&cluster, Check::Workload, findings);
    }
}

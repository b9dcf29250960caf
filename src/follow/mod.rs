//! `backup --follow`: watches the source, and adds a generation whenever a Cluster has changed.
//!
//! The watchers keep a `cache` of every kind that moves. Each round takes that cache as it is at one moment,
//! plans again what the changes touch (`fleet`, `planning`), and stores the parts that differ (`round`).

mod cache;
mod fleet;
mod planning;
mod round;
mod status;
#[cfg(test)]
mod tests;
mod watchers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use k8s_openapi::jiff::Timestamp;
use round::{Ended, Rounds};
use status::Status;
use tracing::{info, warn};
use watchers::Watchers;

use crate::api::Api;
use crate::backup::{Keys, Origin, Scope};
use crate::discover::{self, Definitions};
use crate::execute::Session;
use crate::flags::Options;
use crate::repository::{Policy, Repository, Writer, prune};
use crate::sync::Locked;

const TICK: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// How often the repository and the kinds are looked at though nothing has changed.
const ROUTINE: Duration = Duration::from_mins(5);

/// How many stored parts are read back each time.
const PARTS_CHECKED: usize = 20;

pub struct Follower<'a> {
    pub options: &'a Options,
    pub session: &'a Session,
    pub api: &'a Arc<Api>,
    pub scope: Scope,
    pub repository: &'a Repository,
    pub keys: Keys,
    pub policy: &'a Policy,
}

/// The following of one management cluster.
struct Run<'a> {
    watchers: Watchers,
    definitions: Definitions,
    rounds: Rounds<'a>,
    looked_around: Instant,
    /// A generation has been added since the last prune that ran to its end.
    owes_prune: bool,
}

impl Follower<'_> {
    /// Runs until it is told to stop. Only what fails at the very start ends it.
    pub async fn follow(&self, listen: Option<SocketAddr>) -> Result<()> {
        let (session, status) = (self.session, Arc::<Status>::default());
        let _server = status::serve(listen, &status).await?;
        let mut run = session.until_stopped(self.begin(&status)).await?;
        session.until_stopped(run.watchers.first_listings()).await?;
        info!("following {} of {} into {}", self.scope, self.api.client.server(), self.repository.location);
        let mut last_failure = String::new();
        loop {
            // What has changed just before a signal is stored too.
            let is_last = session.pause_for(TICK).await.is_err();
            let step = self.step(&mut run, &status, is_last);
            let stepped = if is_last { step.await } else { session.until_stopped(step).await };
            status.edit(|figures| figures.sent_bytes = self.repository.sent());
            match stepped {
                stepped if is_last => return stepped,
                Ok(()) => last_failure.clear(),
                Err(_) if session.stop.is_cancelled() => {}
                Err(error) => {
                    let failure = format!("{error:#}");
                    status.edit(|figures| {
                        (figures.failures, figures.trouble) = (figures.failures + 1, failure.clone())
                    });
                    if std::mem::replace(&mut last_failure, failure) != last_failure {
                        warn!("{last_failure}; trying again");
                    }
                    let _ = session.pause_for(AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn begin(&self, status: &Arc<Status>) -> Result<Run<'_>> {
        let source = discover::identity(self.api).await?;
        let definitions = Definitions::read(self.api, &self.session.table).await?;
        if !definitions.has_clusters() {
            bail!(discover::not_managing(self.api));
        }
        let origin = Origin::new(&source, self.api.client.server(), self.scope.clone());
        let writer =
            Writer::new(self.repository, &self.keys, self.options.repository.no_encryption, &origin).await?;
        status.edit(|figures| figures.note(writer.last_good()));
        let mut watchers = Watchers::new(self.api);
        watchers.follow(&definitions.catalog).await;
        let rounds =
            Rounds::new(self.api, &self.options.scope, &self.session.settings.skipped, writer, origin);
        Ok(Run { watchers, definitions, rounds, looked_around: Instant::now(), owes_prune: false })
    }

    async fn step<'a>(&'a self, run: &mut Run<'a>, status: &Arc<Status>, is_last: bool) -> Result<()> {
        let is_routine = run.looked_around.elapsed() > ROUTINE;
        if run.watchers.cache.locked().needs_definitions() || is_routine {
            run.watchers.cache.locked().begin_definitions();
            run.definitions = Definitions::read(self.api, &self.session.table).await?;
            run.watchers.follow(&run.definitions.catalog).await;
            run.watchers.cache.locked().end_definitions();
            run.rounds.redefine();
        }
        if is_routine {
            run.rounds.writer.catch_up().await?;
            run.rounds.writer.check_parts(PARTS_CHECKED).await?;
            run.looked_around = Instant::now();
        }
        let began = Timestamp::now();
        let (due, behind) = {
            let cache = &mut run.watchers.cache.locked();
            (cache.take_if_due(is_last || run.rounds.is_owed()), cache.why_behind())
        };
        let Some((contents, changes)) = due else {
            if let Some(cause) = behind.as_ref().filter(|_| is_last) {
                bail!("the last changes may not be stored: {cause}");
            }
            // A change that waits for its Cluster to settle is not in the repository yet.
            let is_current = run.rounds.is_current() && !run.watchers.cache.locked().has_changes();
            status.edit(|figures| figures.look(is_current.then_some(began), behind));
            return Ok(());
        };
        run.rounds.note(&contents, &changes, &run.definitions);
        if discover::identity(self.api).await? != run.rounds.source() {
            warn!(
                "the source is another cluster now, so its generations are kept apart from the earlier ones"
            );
            *run = self.begin(status).await?;
            return Ok(());
        }
        let ended = run.rounds.run(&contents, &run.definitions).await?;
        status.edit(|figures| {
            figures.note(run.rounds.writer.last_good());
            (figures.gaps, figures.sent_bytes) = (run.rounds.gaps(), self.repository.sent());
            figures.generations += u64::from(ended == Ended::Added);
            figures
                .look(run.rounds.is_current().then_some(began), behind.or(ended.trouble().map(Into::into)));
        });
        run.owes_prune |= ended == Ended::Added && self.policy.is_set();
        self.prune(run).await
    }

    /// One that a signal cuts short is left to the last round. One that fails waits for the next generation.
    async fn prune(&self, run: &mut Run<'_>) -> Result<()> {
        if !run.owes_prune {
            return Ok(());
        }
        let scope = run.rounds.writer.scope();
        let pruned = prune(self.repository, self.policy, |other| other == scope, false).await;
        run.owes_prune = false;
        pruned.map(drop)
    }
}

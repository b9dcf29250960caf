//! `backup --follow`: watches the source, and adds a generation whenever a Cluster has changed.
//!
//! The watchers keep a `cache` of every kind that moves. Each round takes that cache as it is at one moment,
//! plans again what the changes touch (`fleet`, `planning`), and stores the parts that differ (`round`).
//! Beside that, the `sentinel` looks for claims and leaves signs of life.

mod cache;
mod fleet;
mod planning;
mod round;
mod sentinel;
pub mod status;
#[cfg(test)]
mod tests;
mod watchers;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use round::Rounds;
use sentinel::Sentinel;
pub use sentinel::claimed_clusters;
use status::Status;
use tracing::{info, warn};
use watchers::Watchers;

use crate::api::Api;
use crate::backup::{Keys, Written};
use crate::check::others;
use crate::discover::{self, Definitions};
use crate::execute::Session;
use crate::flags::Options;
use crate::model::saved::Cause;
use crate::model::saved::{Gap, Origin, Scope};
use crate::repository::{Policy, Repository, Writer, prune};
use crate::sync::Locked;

const TICK: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A round is run this often though nothing has changed, to see that both servers answer and no file has gone.
const IDLE_ROUND: Duration = Duration::from_secs(10);
/// How often the kinds are looked at though no CRD has changed, and some stored files are read back.
const ROUTINE: Duration = Duration::from_mins(5);
const FILES_CHECKED: usize = 20;
/// The kinds that are not watched are listed along with a change, but no more often than this.
const OTHER_KINDS: Duration = Duration::from_mins(1);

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
    /// The cache's count of redefinitions that `definitions` have caught up with.
    defined: u64,
    last_routine: Instant,
    /// `None` while one is owed.
    last_round: Option<Instant>,
    last_look_at_others: Option<Instant>,
    /// A generation has been added since the last prune that ran to its end.
    owes_prune: bool,
    /// The last round's warnings, each of which is said once.
    said: BTreeSet<String>,
}

impl Follower<'_> {
    /// Runs until it is told to stop. Only what fails at the very start ends it.
    pub async fn follow(&self, listen: Option<SocketAddr>) -> Result<()> {
        let (session, status) = (self.session, Arc::new(Status::new("backup")));
        let _server = status::serve(listen, &status).await?;
        let mut sentinel = Sentinel::new(self, &status);
        let source = session.until_stopped(discover::identity(self.api)).await?;
        session.until_stopped(sentinel.first_look(&source)).await?;
        let watchers = Watchers::new(self.api);
        let cache = watchers.cache.clone();
        tokio::select! {
            ended = self.keep_up(&source, watchers, &status) => ended,
            never = sentinel.keep_watch(&cache) => match never {},
        }
    }

    async fn keep_up(&self, source: &str, watchers: Watchers, status: &Status) -> Result<()> {
        let session = self.session;
        let mut run = session.until_stopped(self.begin(source, watchers)).await?;
        session.until_stopped(run.watchers.first_listings()).await?;
        info!("following {} of {} into {}", self.scope, self.api.client.server(), self.repository.location());
        let mut last_failure = String::new();
        loop {
            // What has changed just before a signal is stored too.
            let is_last = session.pause_for(TICK).await.is_err();
            let step = self.step(&mut run, status, is_last);
            let stepped = if is_last { step.await } else { session.until_stopped(step).await };
            status.edit(|figures| figures.sent_bytes = self.repository.sent());
            match stepped {
                stepped if is_last => return stepped,
                Ok(()) => last_failure.clear(),
                Err(_) if session.stop.is_cancelled() => {}
                Err(error) => {
                    let failure = format!("{error:#}");
                    status.edit(|figures| figures.fail(&failure));
                    if std::mem::replace(&mut last_failure, failure) != last_failure {
                        warn!("{last_failure}; trying again");
                    }
                    let _ = session.pause_for(AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn begin(&self, source: &str, mut watchers: Watchers) -> Result<Run<'_>> {
        let definitions = Definitions::read(self.api, &self.session.table).await?;
        if !definitions.has_clusters() {
            bail!(discover::not_managing(self.api));
        }
        watchers.follow(&definitions.catalog).await;
        let (rounds, last_routine) = (self.rounds(source).await?, Instant::now());
        let (defined, last_round, last_look_at_others, owes_prune, said) = Default::default();
        Ok(Run {
            watchers,
            definitions,
            rounds,
            defined,
            last_routine,
            last_round,
            last_look_at_others,
            owes_prune,
            said,
        })
    }

    async fn rounds(&self, source: &str) -> Result<Rounds<'_>> {
        let origin = Origin::new(source, self.api.client.server(), self.scope.clone());
        let no_encryption = self.options.repository.no_encryption;
        Ok(Rounds::new(self, Writer::new(self.repository, &self.keys, no_encryption, &origin).await?, origin))
    }

    async fn step<'a>(&'a self, run: &mut Run<'a>, status: &Status, is_last: bool) -> Result<()> {
        status.edit(|figures| figures.awaited = format!("the source at {}", self.api.client.server()));
        self.keep_definitions(run).await?;
        let (began, is_owed) =
            (Instant::now(), run.last_round.is_none_or(|last| last.elapsed() > IDLE_ROUND));
        let (due, unread, is_current, trouble) = {
            let cache = &mut run.watchers.cache.locked();
            // A change that waits for its Cluster to settle is not in the repository yet.
            let is_current = cache.keeper.is_listed() && !cache.keeper.has_changes();
            (
                cache.take_if_due(is_last || run.last_round.is_none(), is_owed),
                cache.keeper.unread(),
                is_current,
                cache.keeper.trouble(),
            )
        };
        status.edit(|figures| figures.watch_trouble.clone_from(&trouble));
        let Some(due) = due else {
            if is_last {
                bail!(
                    "the last changes may not be stored: {}",
                    trouble.unwrap_or("the source has not been listed".into())
                );
            }
            status.edit(|figures| figures.note_quiet(is_current));
            return Ok(());
        };
        run.last_round = None;
        run.rounds.note(&due, unread, &run.definitions);
        let identity = discover::identity(self.api).await;
        if identity.is_err() || began.elapsed() > IDLE_ROUND {
            run.watchers.restart().await;
            identity?;
            bail!("the source has been silent for a while, so its watches may be dead");
        }
        let source = identity?;
        if source != run.rounds.origin.source {
            warn!(
                "the source is another cluster now, so its generations are kept apart from the earlier ones"
            );
            run.watchers.restart().await;
            run.watchers.cache.locked().keeper.redefinitions += 1;
            run.rounds = self.rounds(&source).await?;
            return Ok(());
        }
        let (contents, changes) = &due;
        if run
            .last_look_at_others
            .is_none_or(|last| !changes.touched.is_empty() && last.elapsed() > OTHER_KINDS)
        {
            run.rounds.others = discover::others::owned(self.api, &run.definitions.catalog).await?;
            run.last_look_at_others = Some(Instant::now());
        }

        status.edit(|figures| figures.awaited = format!("the repository {}", self.repository.location()));
        let (written, added) = run.rounds.run(contents, &run.definitions).await?;
        run.last_round = Some(began);
        for generation in &added {
            info!("stored {}", run.rounds.describe(generation));
        }
        let good = added.iter().find(|generation| generation.complete).or(run.rounds.writer.basis());
        let is_empty = written.is_emptied || good.is_none_or(|good| good.clusters() == 0);
        let emptied =
            if is_empty { Some("the source has no Cluster in this scope".to_owned()) } else { None };
        status.edit(|figures| {
            figures.gaps.clone_from(&written.gaps);
            figures.generations += added.len() as u64;
            figures.note_round(began, good, emptied.is_none(), emptied.clone().or(unrestorable(&written)));
        });
        run.owes_prune |= !added.is_empty() && !written.is_emptied && self.policy.is_set();
        let unsaved =
            others::not_in_backup(&run.rounds.origin.unsaved).into_iter().map(|finding| finding.message);
        let notes = written.gaps.iter().map(Gap::to_string).chain(emptied).chain(unsaved).collect();
        let before = std::mem::replace(&mut run.said, notes);
        for note in run.said.difference(&before) {
            warn!("{note}");
        }
        self.prune(run).await
    }

    async fn keep_definitions(&self, run: &mut Run<'_>) -> Result<()> {
        let (redefinitions, is_routine) =
            (run.watchers.cache.locked().keeper.redefinitions, run.last_routine.elapsed() > ROUTINE);
        if redefinitions != run.defined || is_routine {
            run.definitions = Definitions::read(self.api, &self.session.table).await?;
            run.watchers.follow(&run.definitions.catalog).await;
            run.defined = redefinitions;
            run.rounds.definitions = None;
            run.last_round = None;
            run.last_look_at_others = None;
        }
        if is_routine {
            self.repository.distrust(FILES_CHECKED);
            run.last_routine = Instant::now();
        }
        Ok(())
    }

    /// One that a signal cuts short is left to the last round. One that fails waits for the next generation.
    async fn prune(&self, run: &mut Run<'_>) -> Result<()> {
        if !run.owes_prune {
            return Ok(());
        }
        let pruned =
            prune(self.repository, self.policy, |scope| scope == run.rounds.writer.scope(), false).await;
        run.owes_prune = false;
        if let Some(refusal) = pruned?.refusal {
            warn!("not all was pruned: {refusal}");
        }
        Ok(())
    }
}

/// Why a restore would not bring back some Cluster as it is now. One that is being deleted is not missed.
fn unrestorable(written: &Written) -> Option<String> {
    let matters = |gap: &&Gap| written.is_passed_over || gap.flaw.cause != Cause::Deletion;
    written.gaps.iter().find(matters).map(Gap::to_string)
}

//! `restore --hold --follow`: a held restore of each new generation, over the copies of the one before.
//!
//! It holds the lock only during a round, so a plain `restore` can fail over while it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures::TryFutureExt;
use tracing::{info, warn};

use super::fleet::{Fleet, Member};
use super::namespace::{Preparation, Prepared};
use super::parts::{self, Part};
use super::preflight::{Destination, Restoring};
use super::{Connections, Need, restore, store};
use crate::api::Api;
use crate::backup::Saved;
use crate::check::{Check, Finding, drill};
use crate::discover;
use crate::execute::Session;
use crate::flags::{Options, Restore};
use crate::follow::status::{self, Status};
use crate::journal::Journal;
use crate::model::capi::CLUSTER;
use crate::model::content::{counted, some_of};
use crate::model::saved::Gap;
use crate::model::{Catalog, Object};
use crate::plan::Plan;
use crate::protocol::ending::Units;
use crate::protocol::namespace::{Aim, Job};
use crate::protocol::{Goal, Header, Purpose, Standby};
use crate::report::{Conclusion, Outcome, Recorder, Report, Step, log};
use crate::repository::{Generation, Pulse, Reader, Wanted};

const TICK: Duration = Duration::from_secs(1);
const RECOUNT: Duration = Duration::from_secs(5);
/// How often every copy is looked at, though no generation has come.
const ROUTINE: Duration = Duration::from_mins(5);
const LONGEST_BACKOFF: Duration = Duration::from_mins(1);

/// Runs until it is told to stop. Only what fails at the very start ends it.
pub async fn follow(flags: &Restore, options: &Options, session: &Session) -> Result<Outcome> {
    let status = Arc::new(Status::new("standby"));
    let _server = status::serve(flags.metrics_address, &status).await?;
    let connections = Connections::open(options, session, Need::IfNamed).await?;
    session.until_stopped(discover::identity(connections.target()?)).await?;
    let repository = session.until_stopped(store::repository(options)).await?;
    let reader = store::reader(options, &repository)?;
    let pulse = Pulse::new(&repository, BTreeSet::new());
    let mut keeper = Keeper {
        options,
        session,
        connections,
        reader,
        pulse,
        status: &status,
        kept: None,
        said: BTreeSet::new(),
    };
    let mut delay = TICK;
    loop {
        delay = match keeper.tick().await {
            Ok(()) => TICK,
            Err(_) if session.stop.is_cancelled() => return Ok(Outcome::Done),
            Err(error) => {
                let failure = format!("{error:#}");
                status.edit(|figures| figures.fail(&failure));
                if keeper.said.insert(failure.clone()) {
                    warn!("{failure}; trying again");
                }
                LONGEST_BACKOFF.min(delay * 2)
            }
        };
        if session.pause_for(delay).await.is_err() {
            return Ok(Outcome::Done);
        }
    }
}

struct Keeper<'a> {
    options: &'a Options,
    session: &'a Session,
    /// Only for the looks between the rounds. Each round has its own, with nothing cached.
    connections: Connections,
    reader: Reader<'a>,
    pulse: Pulse<'a>,
    status: &'a Status,
    /// `None` while a round is owed.
    kept: Option<Kept>,
    /// What the log has been told since the last good round.
    said: BTreeSet<String>,
}

/// What the last good round went by.
struct Kept {
    files: BTreeSet<String>,
    silent: BTreeSet<String>,
    generation: Arc<Generation>,
    namespaces: usize,
    last_count: Instant,
    last_routine: Instant,
}

impl Keeper<'_> {
    async fn tick(&mut self) -> Result<()> {
        let (began, repository) = (Instant::now(), self.reader.repository);
        self.status.edit(|figures| {
            figures.awaited = format!("the repository {}, or the target", repository.location())
        });
        let mut last = self.kept.take().filter(|kept| kept.last_routine.elapsed() < ROUTINE);
        let look = async { tokio::try_join!(repository.glance(), self.pulse.look()) };
        let (files, silent) = self.session.until_stopped(look).await?;
        if let Some(kept) = last.as_mut().filter(|kept| kept.last_count.elapsed() > RECOUNT) {
            kept.last_count = began;
            if self.count_namespaces().await? != kept.namespaces {
                last = None;
            }
        }
        let kept = match last {
            Some(kept) if (&kept.files, &kept.silent) == (&files, &silent) => kept,
            last => {
                let generation = self.round(&silent, last.is_none()).await?;
                let last_routine = last.map_or(began, |last| last.last_routine);
                let namespaces = self.count_namespaces().await?;
                Kept { files, silent, generation, namespaces, last_count: Instant::now(), last_routine }
            }
        };
        self.status.edit(|figures| figures.note_round(began, Some(&kept.generation), true, None));
        self.kept = Some(kept);
        Ok(())
    }

    /// Those in which the copies follow. A failover or an `abort` changes that with no new generation.
    async fn count_namespaces(&self) -> Result<usize> {
        let scope = &self.options.scope;
        let headers =
            Journal::headers(self.connections.target()?, scope.to_namespace.as_deref().or(scope.namespace()));
        let headers = self.session.until_stopped(headers.err_into()).await?;
        Ok(headers.iter().filter(|header| header.follows()).count())
    }

    /// Unless it `is_thorough`, it looks only at the Clusters that have changed in the backup.
    async fn round(&mut self, silent: &BTreeSet<String>, is_thorough: bool) -> Result<Arc<Generation>> {
        let session = self.session.afresh(Recorder::quiet("restore"));
        let standby = Standby { follows: true, silent: silent.clone() };
        let restored = self.restore(&session, standby, is_thorough).await;
        let report = session.recorder.finish(None, Conclusion::default());
        let said = std::mem::take(&mut self.said);
        for finding in &report.findings {
            if self.said.insert(finding.message.clone()) && !said.contains(&finding.message) {
                log::finding(finding);
            }
        }
        match restored {
            Ok((Outcome::Done | Outcome::NothingToDo, generation, gaps)) => {
                let changes = changes(&report);
                self.status.edit(|figures| {
                    figures.gaps = gaps;
                    figures.generations += u64::from(changes.is_some());
                });
                if let Some(changes) = changes {
                    info!(
                        "in step with generation {} (Clusters: {}): {changes}",
                        generation.id,
                        generation.clusters()
                    );
                }
                Ok(generation)
            }
            failed => {
                self.said.extend(said);
                let mut causes: BTreeSet<_> = report.errors().map(Finding::to_string).collect();
                // The log has had these above, with their remedies.
                self.said.insert(some_of(&causes));
                causes.extend(report.clusters.iter().filter_map(|row| row.error.clone()));
                match failed {
                    Err(error) if causes.is_empty() => Err(error),
                    _ => bail!(some_of(causes)),
                }
            }
        }
    }

    async fn restore(
        &self,
        session: &Session,
        standby: Standby,
        is_thorough: bool,
    ) -> Result<(Outcome, Arc<Generation>, Vec<Gap>)> {
        let options = self.options;
        let read = store::generation(options, session, &self.reader, &Wanted::Latest);
        let (chosen, backup) = session.until_stopped(read).await?;
        let saved = store::open(session, backup, &Catalog::default())?;
        let connections = Connections::open(options, session, Need::IfNamed).await?;
        let parts = parts_of(options, &saved, connections.target()?).await?;
        let fleet = Fleet::new(options, session, &connections, parts)?;
        let outcome = fleet.each(async |member| keep(member, &saved, &standby, is_thorough).await).await?;
        Ok((outcome, chosen.listed.generation, saved.origin.map(|origin| origin.gaps).unwrap_or_default()))
    }
}

/// Those of the backup, and one with nothing chosen for each namespace that the standby has and the backup no longer has.
async fn parts_of(options: &Options, saved: &Saved, target: &Api) -> Result<Vec<Part>> {
    let (identity, scope) = (saved.identity(Purpose::Restore, true), &options.scope);
    let headers = match scope.namespace() {
        Some(name) => {
            let mut found = Journal::headers(target, scope.to_namespace.as_deref().or(Some(name))).await?;
            [(name.to_owned(), found.pop())].into()
        }
        None if scope.to_namespace.is_some() => BTreeMap::new(),
        None => Journal::namespaces(target).await?,
    };
    let is_ours = |header: &Header| header.source == identity && header.follows();
    let held: Vec<_> = headers
        .into_iter()
        .filter(|(_, it)| it.as_ref().is_some_and(is_ours))
        .map(|(name, _)| name)
        .collect();
    let mut parts = match store::parts(options, saved) {
        // The scope was right once, so what it lacks now has been deleted.
        Err(_) if !held.is_empty() => {
            let is_asked =
                |cluster: &&Object| scope.namespace().is_none_or(|asked| asked == cluster.key.namespace);
            parts::of(scope, &Vec::from_iter(saved.objects.of(CLUSTER).filter(is_asked).cloned()), [])
        }
        parts => parts?,
    };
    for namespace in held {
        if parts.iter().all(|part| part.namespace != namespace) {
            parts.push(Part { has_clusters: false, chosen: Some(BTreeSet::new()), ..Part::whole(namespace) });
        }
    }
    Ok(parts)
}

/// One namespace's round.
async fn keep(member: &Member<'_>, saved: &Saved, standby: &Standby, is_thorough: bool) -> Result<Outcome> {
    let (session, namespace, part) = (&member.session, member.namespace(), &member.connections.part);
    let mut preparation = Preparation::new(member.queue(Aim::Execute).await?);
    let has_gone = part.chosen.as_ref().is_some_and(BTreeSet::is_empty);
    let whole = if has_gone { Plan::default() } else { restore::plan(saved, &member.connections).0 };
    let (plan, acting) = drill::split(&whole);
    let mut offline = Vec::new();
    if !acting.is_empty() {
        let message = format!(
            "the standby leaves out {} of namespace {namespace}, on which a controller would act even while paused",
            counted(acting.iter().map(|object| &object.key))
        );
        offline.push(Check::Standby.warning(message, "none is needed: a failover creates them"));
    }
    let mut work =
        Restoring { saved, plan: &plan, job: Job::Restore, standby: Some(standby.clone()), offline };
    let target = match (preparation.run(member, &mut work, Aim::Execute).await?, &preparation.sides.target) {
        (Prepared::Ready, Some(target)) => target,
        (Prepared::Ready | Prepared::Begun, _) => return Ok(Outcome::Done),
        (Prepared::Ended(outcome), _) => return Ok(outcome),
    };
    let journal = &target.survey.journal;
    if has_gone {
        let Some(header) = journal.header() else { return Ok(Outcome::Done) };
        return target
            .restorer(session, namespace, header, &plan)
            .abort(journal.units())
            .await
            .map(|()| Outcome::Done);
    }
    withdraw(member, target, &plan).await?;
    let due = if is_thorough { plan.clone() } else { work.left_to_copy(&target.survey) };
    let mut driver = target.restorer(session, namespace, work.opening_header(member, target), &due);
    driver.cx.repairs = true;
    driver.cx.origin = saved.origin.as_ref();
    let held = driver.run(Goal::Hold, preparation.ticket).await?;
    Ok(if held == Units::AtRest { Outcome::Done } else { Outcome::Failed })
}

/// Comes before a standby's copies are brought up to `wanted`, also in a failover. It goes by the header as it was, which
/// says what the earlier generation shared.
pub async fn withdraw(member: &Member<'_>, target: &Destination, wanted: &Plan) -> Result<()> {
    let Some(header) = target.survey.journal.header().filter(Header::follows) else { return Ok(()) };
    target.restorer(&member.session, member.namespace(), header, &Plan::default()).withdraw(wanted).await
}

/// What a round has done to the Clusters, unless that is nothing.
fn changes(report: &Report) -> Option<String> {
    let names = |step| {
        let rows = report.clusters.iter().filter(|row| row.step == step);
        some_of(rows.map(|row| format!("{}/{}", row.namespace, row.name)))
    };
    let told = [("up to date", names(Step::Held)), ("removed", names(Step::Undone))];
    let told: Vec<_> = told
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("{names} {what}"))
        .collect();
    (!told.is_empty()).then(|| told.join("; "))
}

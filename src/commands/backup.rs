//! `backup`: to a directory, an archive or stdout, or as a generation of a repository.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::snapshot::{self, Reading};
use super::{Connections, Need, backups, connections, store};
use crate::backup::{self, Keys, Place, Taken, Written};
use crate::check::{Check, Finding, identity};
use crate::discover;
use crate::execute::Session;
use crate::flags::{self, Options};
use crate::follow::{Follower, claimed_clusters};
use crate::model::capi::CLUSTER;
use crate::model::saved::Cause;
use crate::model::saved::{Gap, Holds, Origin, Reach};
use crate::report::{BackupReport, Event, Outcome};
use crate::repository::fingerprint::{self, fingerprint};
use crate::repository::{self, Commit, Generation, RACES, Repository, Writer};
use crate::store::{Location, SIDE_BY_SIDE};

pub async fn backup(flags: &flags::Backup, options: &Options, session: &Session) -> Result<Outcome> {
    let keys = Keys::load(&options.keys)?;
    let connections =
        &Connections { target: None, ..Connections::open(options, session, Need::Always).await? };
    let reading = if flags.no_pause { Reading::Running } else { Reading::Paused };
    let backup = Run { options, session, connections, reading, keys };
    match (&flags.place, &options.repository.repo) {
        (Some(place), _) => backup.write(place, flags.may_share_folder).await,
        (None, location) => {
            backup.add_to_repository(location.as_ref().context("give a PATH or --repo")?, flags).await
        }
    }
}

struct Run<'a> {
    options: &'a Options,
    session: &'a Session,
    connections: &'a Connections,
    reading: Reading,
    keys: Keys,
}

impl Run<'_> {
    async fn take(&self) -> Result<Taken> {
        snapshot::take(self.options, self.session, self.connections, self.reading).await
    }

    /// With nothing known yet but the source and the scope.
    async fn origin(&self) -> Result<Origin> {
        let api = self.connections.source()?;
        let identity = self.session.until_stopped(discover::identity(api)).await?;
        Ok(Origin::new(&identity, api.client.server(), store::scope(self.options, self.connections)))
    }

    async fn dry_run(&self) -> Result<Outcome> {
        let taken = self.take().await?;
        if taken.objects.iter().next().is_none() {
            return Err(nothing_saved(&taken));
        }
        Ok(self.outcome(&taken, &taken.origin.gaps))
    }

    async fn write(&self, place: &Place, may_share_folder: bool) -> Result<Outcome> {
        let writer = Arc::new(backup::Writer {
            place: place.clone(),
            keys: self.keys.clone(),
            may_share_folder,
            no_expansion_limit: self.options.limits.no_expansion_limit,
            table: self.session.table.clone(),
            skips: self.session.settings.skipped.clone(),
        });
        let (checker, origin) = (writer.clone(), self.origin().await?);
        spawn_blocking(move || checker.ensure_writable(&origin)).await??;
        if self.options.dry_run {
            return self.dry_run().await;
        }
        let taken = self.take().await?;
        let (written, taken) = spawn_blocking(move || (writer.write(&taken), taken)).await?;
        let written = written?.ok_or_else(|| nothing_saved(&taken))?;
        if let Some(aside) = &written.aside {
            warn!(
                "{place} held a backup that may have Clusters which this one lacks. Delete it once you no longer \
                 need them: it is now in {}",
                aside.display()
            );
        }
        if written.beside.is_some() {
            warn!("{place} is left as it was, since this backup is not as good");
        }
        let (objects, clusters) = (taken.objects.iter().count(), taken.objects.of(CLUSTER).count());
        let about = Origin { gaps: written.gaps.iter().map(Gap::as_found).collect(), ..taken.origin.clone() };
        let summary =
            BackupReport::new(written.beside.clone().unwrap_or(place.to_string()), &about, objects, clusters);
        let outcome = self.report(&written, summary).max(self.outcome(&taken, &written.gaps));
        Ok(if written.beside.is_some() { Outcome::Failed } else { outcome })
    }

    async fn add_to_repository(self, location: &Location, flags: &flags::Backup) -> Result<Outcome> {
        let Self { options, session, connections, .. } = self;
        Writer::ensure_keys_suit(location, &self.keys, options.repository.no_encryption)?;
        if options.dry_run {
            return self.dry_run().await;
        }
        let origin = self.origin().await?;
        let mut limits = connections::limits(options);
        if flags.follow {
            // On a management cluster that is starting, the store may be out of reach at first, and a pod that ended
            // would be kept waiting while the controllers run.
            session.until_stopped(Repository::create(location, limits)).await?;
            // From then on it tries again by itself, and its health check has to give the cause.
            limits.retry_budget = limits.retry_budget.min(Duration::from_secs(10));
        }
        let repository = &session.until_stopped(Repository::create(location, limits)).await?;
        if flags.follow {
            let (api, scope) = (connections.source()?, origin.scope);
            let follower =
                Follower { options, session, api, scope, repository, keys: self.keys, policy: &flags.policy };
            return follower.follow(flags.metrics_address).await.map(|()| Outcome::Done);
        }
        let claimed = claimed_clusters(
            connections.source()?,
            repository,
            &origin.source,
            origin.scope.namespace.as_deref(),
        );
        let mut claimed = session.until_stopped(claimed).await?;
        claimed.retain(|cluster| options.scope.chooses(cluster));
        session.recorder.findings(claimed.iter().map(identity::claimed));
        let writer = Writer::new(repository, &self.keys, options.repository.no_encryption, &origin);
        let mut writer = session.until_stopped(writer).await?;
        let taken = self.take().await?;
        let (written, added) = session.until_stopped(self.add_generation(&mut writer, &taken)).await?;
        if written.is_emptied && !claimed.is_empty() {
            bail!(
                "each Cluster in this scope has been restored elsewhere, so the last good generation stays as it is"
            );
        }
        let Some(first) = added.first() else {
            ensure!(written.is_emptied, "nothing has changed since the last generation, which is incomplete");
            bail!(emptied());
        };
        let about = Origin { gaps: written.gaps.clone(), ..taken.origin.clone() };
        let summary = BackupReport::new(
            location.to_string(),
            &about,
            first.objects() as usize,
            first.clusters() as usize,
        );
        let outcome = self.report(&written, BackupReport { generation: Some(first.id.clone()), ..summary });
        if written.is_passed_over {
            return Ok(Outcome::Failed);
        }
        if flags.policy.is_set() {
            let prune = repository::prune(repository, &flags.policy, |scope| scope == writer.scope(), false);
            let pruned = session.until_stopped(prune).await;
            let pruned = pruned.context("the generation was added, but older ones could not be pruned")?;
            let generations = backups::report_prune(session, &pruned);
            session.recorder.note(Event::Generations(Box::new(generations)));
        }
        Ok(if claimed.is_empty() {
            outcome.max(self.outcome(&taken, &written.gaps))
        } else {
            Outcome::Failed
        })
    }

    async fn add_generation(
        &self,
        writer: &mut Writer<'_>,
        taken: &Taken,
    ) -> Result<(Written, Vec<Generation>)> {
        let (mut pieces, paused) = (taken.pieces(), &taken.origin.paused_by_user);
        for (found, objects) in &mut pieces {
            let fingerprints = objects.iter().map(|object| fingerprint(object, paused.contains(&object.key)));
            found.label.content = fingerprint::content(fingerprints);
        }
        for _ in 0..RACES {
            writer.look().await?;
            if pieces.is_empty() && writer.basis().is_none_or(|basis| basis.clusters() == 0) {
                return Err(nothing_saved(taken));
            }
            let stores = pieces
                .iter()
                .map(|(found, objects)| writer.store(&found.label, objects.clone(), paused.clone()));
            stream::iter(stores).buffer_unordered(SIDE_BY_SIDE).try_collect::<()>().await?;
            let found: Vec<_> = pieces.iter().map(|(found, _)| found).collect();
            let (definitions, skips) =
                (writer.store_definitions(&taken.origin).await?, &self.session.settings.skipped);
            if let Commit::Done(written, added) =
                writer.commit((&found, &definitions), &taken.origin, skips, true).await?
            {
                return Ok((written, added));
            }
        }
        bail!("another writer kept pruning the generation that this one builds on; run the backup again")
    }

    fn report(&self, written: &Written, summary: BackupReport) -> Outcome {
        let mut findings = Vec::new();
        if written.is_emptied {
            findings.push(emptied());
        }
        // A namespace has had its error already.
        for gap in
            written.gaps.iter().filter(|gap| gap.reach != Reach::Namespace && gap.holds == Holds::EarlierCopy)
        {
            let mut message = format!("{}, so its earlier copy is kept", gap.problem());
            message.extend(
                written.beside.iter().map(|beside| format!("; what there is now is saved as {beside}")),
            );
            let remedy = format!(
                "put it right, and run the backup again. If it is meant, as after the rotation of a CA, run the \
                 backup once with --skip-check {}",
                gap.skip()
            );
            let finding = Check::Backup.error(message, remedy);
            let is_expected = gap.flaw.cause == Cause::Deletion && summary.generation.is_some();
            findings.push(if is_expected { finding.softened() } else { finding });
        }
        let outcome = if findings.iter().any(Finding::blocks) { Outcome::Failed } else { Outcome::Done };
        self.session.recorder.findings(findings);
        self.session.recorder.note(Event::BackupWritten(summary));
        outcome
    }

    fn outcome(&self, taken: &Taken, gaps: &[Gap]) -> Outcome {
        let has_errors = snapshot::lacks(self.session, taken).iter().any(Finding::blocks);
        if has_errors || gaps.iter().any(|gap| gap.reach == Reach::Namespace) {
            Outcome::Failed
        } else {
            Outcome::Done
        }
    }
}

fn nothing_saved(taken: &Taken) -> anyhow::Error {
    if taken.origin.gaps.is_empty() {
        return snapshot::nothing_to_save().into();
    }
    anyhow::anyhow!("no namespace could be read, so nothing was saved")
}

fn emptied() -> Finding {
    Check::Scope.error(
        "the source has no Cluster left in this scope, so the last backup that has some stays the one to restore",
        "if that is meant, stop this schedule. A restore will leave those Clusters paused, since they may run elsewhere",
    )
}

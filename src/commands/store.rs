//! What the commands do alike with a backup's place: reading it, and describing what they write.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::task::spawn_blocking;
use tracing::info;

use super::Connections;
use super::parts::{self, Part};
use crate::backup::{self, Backup, Holds, Keys, Origin, Place, Saved, Scope};
use crate::check::Check;
use crate::discover::{Source, Survey, kinds};
use crate::execute::{Saver, Session};
use crate::flags::Options;
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::{Catalog, Object};
use crate::plan::Plan;
use crate::report::{self, BackupReport};
use crate::repository::{Listed, RACES, Reader, Repository, Wanted, choose};

pub const SEVERAL_NAMESPACES: &str =
    "--to-namespace takes one namespace, and the backup has several: choose one with -n";

/// The backup at `place`, or else a generation of --repo. The report is told which.
pub async fn read(options: &Options, session: &Session, place: Option<Place>) -> Result<Backup> {
    let _busy = session.recorder.busy("reading the backup");
    let read = async {
        let (keys, is_unlimited) = (options.keys.clone(), options.limits.no_expansion_limit);
        if let Some(place) = place {
            let name = place.to_string();
            let backup =
                spawn_blocking(move || backup::read(&place, &Keys::load(&keys)?, is_unlimited)).await??;
            return Ok((backup, name, None));
        }
        let repository =
            Repository::open(options.repository.repo.as_ref().context("give a backup, or --repo")?).await?;
        let wanted = options.repository.generation.clone().unwrap_or_default();
        let (Listed { generation, .. }, backup) =
            generation(options, session, &reader(options, &repository)?, &wanted).await?;
        info!("reading generation {} of {:.0}", generation.id, generation.time);
        Ok((backup, repository.location.to_string(), Some(generation.id.clone())))
    };
    let (backup, place, generation) = session.until_stopped(read).await?;
    session.recorder.edit(|report| {
        // A schedule may add a newer one before the next command is typed.
        if let Some(id) = &generation {
            report.command_line = report.command_line.with("generation", Some(id));
        }
        report.backup = Some(BackupReport { place, generation, ..BackupReport::default() });
    });
    Ok(backup)
}

pub fn reader<'r>(options: &Options, repository: &'r Repository) -> Result<Reader<'r>> {
    Ok(Reader {
        repository,
        keys: Keys::load(&options.keys)?,
        no_expansion_limit: options.limits.no_expansion_limit,
    })
}

/// One that cannot be read is never passed over for an older one unasked: that one knows less of the Machines.
pub async fn generation(
    options: &Options,
    session: &Session,
    reader: &Reader<'_>,
    wanted: &Wanted,
) -> Result<(Listed, Backup)> {
    let has_skipped = Cell::new(false);
    let damaged = |message: String| {
        has_skipped.set(true);
        let remedy = "take another generation with --generation, or skip this check to go on without what that file holds";
        session
            .tolerate(Check::Damaged.error(message, remedy))
            .map(|skipped| session.recorder.finding(skipped))
    };
    let mut races = 0;
    loop {
        let contents = reader.repository.contents().await?;
        let (listed, findings) = choose(reader, &contents, wanted, &options.scope.to_saved(None)).await?;
        let backup = reader.backup(&listed.generation, damaged).await;
        races += 1;
        // A prune that has removed the generation meanwhile makes its files look lost.
        if (!has_skipped.take() && backup.is_ok())
            || races > RACES
            || reader.repository.has(&listed.generation).await?
        {
            findings.into_iter().for_each(|finding| session.recorder.finding(finding));
            return Ok((listed, backup?));
        }
    }
}

/// Takes a backup's objects in, and puts its age and its gaps in the report.
pub fn open(session: &Session, backup: Backup, known: &Catalog) -> Result<Saved> {
    let saved = Saved::new(backup, known, &session.table)?;
    saved.notes.iter().for_each(|note| info!("{note}"));
    let (objects, clusters) = (saved.objects.iter().count(), saved.objects.of(CLUSTER).count());
    ensure!(objects > 0, "the backup holds no objects");
    let (providers, gaps) = saved
        .origin
        .as_ref()
        .map(|origin| (origin.providers.clone(), origin.gaps.clone()))
        .unwrap_or_default();
    for gap in &gaps {
        let remedy = match gap.holds {
            Holds::Nothing => "restore it from another backup, if it is wanted",
            Holds::EarlierCopy => {
                "find out whether it has changed, moved or been deleted since; a restore brings it back as it was then"
            }
            Holds::WhatWasThere => "prefer an earlier backup of it, or supply what it lacks",
        };
        session.recorder.finding(Check::Backup.warning(gap.to_string(), remedy));
    }
    session.recorder.edit(|report| {
        let (time, age_seconds) = (saved.time, saved.time.map(report::age));
        let read = report.backup.take().unwrap_or_default();
        report.backup = Some(BackupReport { time, age_seconds, objects, clusters, providers, gaps, ..read });
    });
    Ok(saved)
}

/// The parts of the scope in a backup. With no -n, that is every namespace.
pub fn parts(options: &Options, saved: &Saved) -> Result<Vec<Part>> {
    let scope = &options.scope;
    let is_asked = |object: &&Object| scope.namespace().is_none_or(|asked| asked == object.key.namespace);
    let clusters: Vec<_> = saved.objects.of(CLUSTER).filter(is_asked).cloned().collect();
    if !clusters.is_empty() {
        parts::ensure_known(scope, &clusters, &[], "the backup")?;
    }
    // A Secret on its own comes along with any namespace's plan.
    let is_root =
        |object: &&Object| (object.moves_hierarchy() || object.moves_by_label()) && object.kind.namespaced;
    let roots = saved
        .objects
        .iter()
        .filter(is_asked)
        .filter(is_root)
        .filter(|root| !root.key.is_secret() || clusters.is_empty());
    let more =
        roots.filter(|_| !scope.is_narrowed() && (scope.to_namespace.is_none() || clusters.is_empty()));
    let parts = parts::of(scope, &clusters, more.map(|root| root.key.namespace.clone()));
    if parts.is_empty() {
        let known =
            format!("check -n and -l; these namespaces have Clusters: {}", some_of(saved.namespaces()));
        bail!(Check::Scope.error("the backup has nothing in this scope", known));
    }
    ensure!(scope.to_namespace.is_none() || parts.len() == 1, SEVERAL_NAMESPACES);
    Ok(parts)
}

pub fn scope(options: &Options, connections: &Connections) -> Scope {
    options.scope.to_saved(Some(&connections.part.namespace))
}

/// It has yet to be told of its CRDs, and which Clusters their users have paused.
pub fn origin(scope: Scope, survey: &Survey, source: &Source) -> Origin {
    let kinds = source.catalog.kinds().map(|kind| (**kind).clone()).collect();
    Origin {
        providers: source.providers(),
        kinds,
        ..Origin::new(&survey.identity, survey.api.client.server(), scope)
    }
}

/// For --backup-to, once its place is known to take this move's units.
pub async fn saver(
    options: &Options,
    connections: &Connections,
    survey: &Survey,
    source: &Source,
    plan: &Plan,
) -> Result<Option<Arc<Saver>>> {
    let Some(path) = &options.backup_to else { return Ok(None) };
    let crds = kinds::portable(&survey.api, plan.kinds().iter().map(|kind| &**kind)).await?;
    let origin = Origin { crds, ..origin(scope(options, connections), survey, source) };
    let saver = Arc::new(Saver { place: Place::new(path), keys: Keys::load(&options.keys)?, origin });
    spawn_blocking(move || {
        backup::ensure_extendable(&saver.place, &saver.keys, &saver.origin.scope, &saver.origin.source)
            .map(|()| Some(saver))
    })
    .await?
}

//! What the commands do alike with a backup's place: reading it, and describing what they write.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::task::spawn_blocking;
use tracing::info;

use super::parts::{self, Part};
use super::{Connections, connections};
use crate::backup::{self, Backup, Keys, Place, Saved};
use crate::check::{Check, others};
use crate::discover::{Source, Survey, kinds};
use crate::execute::{Saver, Session};
use crate::flags::Options;
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::saved::{Holds, Origin, Scope};
use crate::model::{Catalog, Object};
use crate::plan::Plan;
use crate::report::{self, BackupReport, Event};
use crate::repository::{Chosen, DamagedHead, Generation, RACES, Reader, Repository, Wanted, choose};

pub const SEVERAL_NAMESPACES: &str =
    "--to-namespace takes one namespace, and the backup has several: choose one with -n";

/// The backup at `place`, or else a generation of --repo. The report is told which.
pub async fn read(options: &Options, session: &Session, place: Option<Place>) -> Result<Backup> {
    let Some(place) = place else {
        let repository = session.until_stopped(repository(options)).await?;
        return Ok(read_generation(options, session, &repository, &[]).await?.1);
    };
    let _busy = session.recorder.busy("reading the backup");
    let backup = session.until_stopped(read_place(options, place.clone())).await?;
    session.recorder.note(Event::BackupFound { place: place.to_string(), generation: None });
    Ok(backup)
}

/// With no --generation it takes one of the `preferred` IDs, if the repository has one.
pub async fn read_generation(
    options: &Options,
    session: &Session,
    repository: &Repository,
    preferred: &[&String],
) -> Result<(Chosen, Backup)> {
    let _busy = session.recorder.busy("reading the backup");
    let read = async {
        let mut wanted = options.repository.generation.clone();
        if wanted.is_none() && !preferred.is_empty() {
            let contents = repository.contents().await?;
            let begun = contents.finished().find(|listed| preferred.contains(&&listed.generation.id));
            wanted = begun.map(|listed| Wanted::Id(listed.generation.id.clone()));
        }
        generation(options, session, &reader(options, repository)?, &wanted.unwrap_or_default()).await
    };
    let (chosen, backup) = session.until_stopped(read).await?;
    let Generation { id, time, .. } = &*chosen.listed.generation;
    info!("reading generation {id} of {time:.0}");
    // A schedule may add a newer one before the next command is typed.
    session.edit_command_line(|line| line.with("generation", Some(id)));
    let place = repository.location().to_string();
    session.recorder.note(Event::BackupFound { place, generation: Some(id.clone()) });
    Ok((chosen, backup))
}

pub async fn read_place(options: &Options, place: Place) -> Result<Backup> {
    let (keys, is_unlimited) = (options.keys.clone(), options.limits.no_expansion_limit);
    spawn_blocking(move || backup::read(&place, &Keys::load(&keys)?, is_unlimited)).await?
}

pub async fn repository(options: &Options) -> Result<Repository> {
    let location = options.repository.repo.as_ref().context("give a backup, or --repo")?;
    Repository::open(location, connections::limits(options)).await
}

pub fn reader<'r>(options: &Options, repository: &'r Repository) -> Result<Reader<'r>> {
    Ok(Reader {
        repository,
        keys: Keys::load(&options.keys)?,
        no_expansion_limit: options.limits.no_expansion_limit,
    })
}

pub async fn generation(
    options: &Options,
    session: &Session,
    reader: &Reader<'_>,
    wanted: &Wanted,
) -> Result<(Chosen, Backup)> {
    let mut races = 0;
    loop {
        let contents = reader.repository.contents().await?;
        let (chosen, damage) = (
            choose(reader, &contents, wanted, &options.scope.to_saved(None)).await?,
            RefCell::new(Vec::new()),
        );
        let remedy = format!("{}, or skip this check to go on without what that file holds", chosen.remedy);
        let damaged = |message| {
            session.tolerate(Check::Damaged.error(message, &remedy)).map(|it| damage.borrow_mut().push(it))
        };
        let backup = reader.backup(&chosen.listed.generation, damaged).await;
        races += 1;
        // A prune that has removed the generation meanwhile makes its files look lost.
        let is_whole = backup.is_ok() && damage.borrow().is_empty();
        if is_whole || races > RACES || reader.repository.has(&chosen.listed.generation).await? {
            for finding in chosen.findings.iter().cloned().chain(damage.into_inner()) {
                session.recorder.finding(session.tolerate(finding)?);
            }
            if let Some(error) = backup.as_ref().err().filter(|error| error.is::<DamagedHead>()) {
                bail!(Check::Damaged.error(format!("{error:#}"), chosen.remedy).unskippable());
            }
            return Ok((chosen, backup?));
        }
    }
}

/// Takes a backup's objects in, and puts its age and its gaps in the report.
pub fn open(session: &Session, backup: Backup, known: &Catalog) -> Result<Saved> {
    let saved = Saved::new(backup, known, &session.table)?;
    for note in &saved.notes {
        info!("{note}");
    }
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
    for finding in saved.origin.iter().flat_map(|origin| others::not_in_backup(&origin.unsaved)) {
        session.recorder.finding(finding);
    }
    let (time, age_seconds) = (saved.time, saved.time.map(report::age));
    let contents =
        BackupReport { time, age_seconds, objects, clusters, providers, gaps, ..BackupReport::default() };
    session.recorder.note(Event::BackupOpened(contents));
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
    let more = if !scope.is_narrowed() && (scope.to_namespace.is_none() || clusters.is_empty()) {
        roots.map(|root| root.key.namespace.clone()).collect()
    } else {
        Vec::new()
    };
    let parts = parts::of(scope, &clusters, more);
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
    let mut origin = Origin {
        providers: source.providers(),
        kinds,
        ..Origin::new(&survey.identity, survey.api.client.server(), scope)
    };
    if let Some(namespace) = &survey.namespace {
        origin.note_labels(namespace);
    }
    origin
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

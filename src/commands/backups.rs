//! `backups`: lists, shows, compares, exports and prunes a repository's generations.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use futures::future::OptionFuture;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::snapshot::{self, Reading};
use super::{Connections, Need, store};
use crate::backup::{self, Backup, Keys, Place, Saved};
use crate::check::Check;
use crate::execute::Session;
use crate::flags::Options;
use crate::flags::repository::Backups;
use crate::model::Catalog;
use crate::model::diff;
use crate::report::generations::{Diff, Exported, GenerationRow, GenerationsReport, Shown};
use crate::report::{Event, Outcome};
use crate::repository::{self, Changes, Chosen, ClusterNames, Contents, Listed, Pruned, Reader, Wanted};

pub async fn backups(command: &Backups, options: &Options, session: &Session) -> Result<Outcome> {
    let work = async {
        let repository = &store::repository(options).await?;
        let reader = || store::reader(options, repository);
        let or_flag = |wanted: &Option<Wanted>| {
            wanted.clone().or(options.repository.generation.clone()).unwrap_or_default()
        };
        match command {
            Backups::List => list(options, session, &reader()?, &repository.contents().await?).await,
            Backups::Show { which } => {
                let (Chosen { listed, .. }, backup) =
                    store::generation(options, session, &reader()?, &or_flag(which)).await?;
                let saved = Saved::new(backup, &Catalog::default(), &session.table)?;
                Ok(GenerationsReport {
                    generation: Some(Shown::new(&listed, &saved)),
                    ..GenerationsReport::default()
                })
            }
            Backups::Diff { old, new } => {
                diff(options, session, &reader()?, &or_flag(old), new.as_ref()).await
            }
            Backups::Export { place } => export(options, session, &reader()?, &or_flag(&None), place).await,
            Backups::Prune(policy) => {
                let scopes = OptionFuture::from(
                    options.scope.namespace().map(async |asked| scopes_of(&reader()?, asked).await),
                );
                let scopes = scopes.await.transpose()?;
                let is_judged = |scope: &str| scopes.as_ref().is_none_or(|scopes| scopes.contains(scope));
                Ok(report_prune(
                    session,
                    &repository::prune(repository, policy, is_judged, options.dry_run).await?,
                ))
            }
        }
    };
    let generations = session.until_stopped(work).await?;
    session.recorder.note(Event::Generations(Box::new(generations)));
    Ok(Outcome::Done)
}

pub fn report_prune(session: &Session, pruned: &Pruned) -> GenerationsReport {
    if let Some(refusal) = &pruned.refusal {
        let remedy = "nothing, if the bucket is locked: a later prune tries again. Otherwise allow this user to delete";
        session.recorder.finding(Check::Backup.warning(format!("not all was pruned: {refusal}"), remedy));
    }
    GenerationsReport::of_prune(pruned)
}

/// The digests of the scopes that are of just this namespace.
async fn scopes_of(reader: &Reader<'_>, namespace: &str) -> Result<BTreeSet<String>> {
    let mut scopes = BTreeSet::new();
    for (scope, generation) in reader.repository.contents().await?.latest_of_each_scope() {
        let origin = reader
            .origin(generation)
            .await
            .context("cannot tell which generations -n means; without -n, every scope is pruned")?;
        scopes.extend((origin.scope.namespace.as_deref() == Some(namespace)).then(|| scope.to_owned()));
    }
    Ok(scopes)
}

/// Without a key that opens them, the scopes and the Clusters have only their digests.
async fn list(
    options: &Options,
    session: &Session,
    reader: &Reader<'_>,
    contents: &Contents,
) -> Result<GenerationsReport> {
    for (cause, _) in &contents.unreadable {
        let remedy =
            "nothing of that generation can be restored, and no space is freed until that file is deleted";
        session.recorder.finding(Check::Backup.warning(format!("an index cannot be read: {cause}"), remedy));
    }
    let latest = contents.latest_of_each_scope();
    let mut origins = BTreeMap::new();
    for (scope, generation) in
        latest.into_iter().filter(|(_, its)| its.encryption.is_none() || reader.keys.can_decrypt())
    {
        origins.extend(
            reader
                .origin(generation)
                .await
                .inspect_err(|error| warn!("{error:#}"))
                .map(|origin| (scope, origin)),
        );
    }
    let mut rows = with_changes(contents);
    let asked = &options.scope.cluster;
    let changed: HashSet<_> =
        rows.iter().flat_map(|(_, changes)| changes).flat_map(Changes::cluster_ids).collect();
    let names = reader.cluster_names(contents, |id| !asked.is_empty() || changed.contains(id)).await;
    if !asked.is_empty() {
        let ids = ids_of(asked, &names, reader)?;
        rows.retain(|(listed, changes)| match changes {
            Some(changes) => changes.cluster_ids().any(|id| ids.contains(id)),
            None => listed.generation.cluster_ids().any(|id| ids.contains(id)),
        });
    }
    let mut generations = Vec::new();
    for (listed, changes) in rows {
        let mut row = GenerationRow::new(listed, origins.get(listed.generation.scope.as_str()));
        row.changes = changes.map(|changes| changes.named(&names));
        generations.push(row);
    }
    Ok(GenerationsReport { generations: Some(generations), ..GenerationsReport::default() })
}

/// The oldest of each scope has nothing to be compared with.
fn with_changes(contents: &Contents) -> Vec<(&Listed, Option<Changes>)> {
    let (mut rows, mut previous) = (Vec::new(), HashMap::new());
    for listed in contents.finished() {
        let generation = &*listed.generation;
        let earlier = previous.insert(&generation.scope, generation);
        rows.push((listed, earlier.map(|earlier| Changes::between(earlier, generation))));
    }
    rows
}

/// A name has several if it is in several namespaces, or its Cluster was made again.
fn ids_of<'n>(asked: &[String], names: &'n ClusterNames, reader: &Reader) -> Result<HashSet<&'n String>> {
    if let Some(unknown) = asked.iter().find(|name| names.values().all(|key| key.name != **name)) {
        let remedy = if reader.keys.can_decrypt() {
            "check the name; `backups show` lists a generation's Clusters"
        } else {
            "check the name. If the repository is encrypted, the names are too: give --identity or the passphrase"
        };
        bail!(Check::Scope.error(format!("no generation that can be read has a Cluster {unknown}"), remedy));
    }
    Ok(names.iter().filter(|(_, key)| asked.contains(&key.name)).map(|(id, _)| id).collect())
}

async fn export(
    options: &Options,
    session: &Session,
    reader: &Reader<'_>,
    wanted: &Wanted,
    place: &Place,
) -> Result<GenerationsReport> {
    let (Chosen { listed, .. }, backup) = store::generation(options, session, reader, wanted).await?;
    let (generation, origin) = (&listed.generation, backup.origin.as_ref().context("it has no manifest")?);
    ensure!(
        options.scope.namespace().is_none_or(|asked| origin.scope.namespace.as_deref() == Some(asked)),
        "an export has all of its generation, and generation {} is of {}: leave out -n",
        generation.id,
        origin.scope
    );
    let keys = if options.repository.no_encryption {
        let has_recipient = !options.keys.recipient.is_empty() || !options.keys.recipients_file.is_empty();
        ensure!(!has_recipient, "--no-encryption goes with no recipient");
        Keys::default()
    } else {
        let keys = reader.keys.without_identities();
        ensure!(
            generation.encryption.is_none() || !keys.is_empty(),
            "the generation is encrypted, and holds each cluster's CA keys: give --recipient and a name that ends in \
             .tar.zst.age, or else --no-encryption"
        );
        keys
    };
    let exported = Exported {
        generation: generation.id.clone(),
        time: generation.time,
        place: if place == &Place::Stream { "stdout".into() } else { place.to_string() },
        objects: backup.objects.len(),
        gaps: origin.gaps.clone(),
    };
    let place = place.clone();
    spawn_blocking(move || backup::export(backup, &place, &keys)).await??;
    Ok(GenerationsReport { exported: Some(exported), ..GenerationsReport::default() })
}

async fn diff(
    options: &Options,
    session: &Session,
    reader: &Reader<'_>,
    old: &Wanted,
    new: Option<&Wanted>,
) -> Result<GenerationsReport> {
    let (Chosen { listed, .. }, before) = store::generation(options, session, reader, old).await?;
    let (name, now) = match new {
        Some(new) => store::generation(options, session, reader, new)
            .await
            .map(|(chosen, now)| (chosen.listed.generation.id.clone(), now))?,
        None => ("live".into(), live(options, session, &before).await?),
    };
    let objects = |backup| Saved::new(backup, &Catalog::default(), &session.table).map(|saved| saved.objects);
    let mut changes = diff::changes(&objects(before)?, &objects(now)?);
    changes.retain(|change| options.scope.namespace().is_none_or(|asked| asked == change.key.namespace));
    let diff = Diff { old: listed.generation.id.clone(), new: name, changes };
    Ok(GenerationsReport { diff: Some(diff), ..GenerationsReport::default() })
}

/// What a backup of the same scope would hold now. It only reads.
async fn live(options: &Options, session: &Session, before: &Backup) -> Result<Backup> {
    let origin = before.origin.as_ref().context("it has no manifest")?;
    let options = &Options { scope: options.scope.as_saved(&origin.scope)?, ..options.clone() };
    let connections =
        Connections { target: None, ..Connections::open(options, session, Need::Always).await? };
    let taken = snapshot::take(options, session, &connections, Reading::Running).await?;
    session.recorder.note(Event::SourceSampled);
    if let Some(gap) = taken.origin.gaps.first() {
        anyhow::bail!(
            "cannot compare with the live cluster, since namespace {} could not be read",
            gap.namespace
        );
    }
    if taken.origin.source != origin.source {
        warn!("the live cluster is not the one that this generation was taken of");
    }
    Ok(taken.into())
}

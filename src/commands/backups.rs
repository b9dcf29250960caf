//! `backups`: lists, shows, compares and prunes a repository's generations.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use tracing::warn;

use super::snapshot::{self, Reading};
use super::{Connections, Need, store};
use crate::backup::{Backup, Saved};
use crate::check::Check;
use crate::execute::Session;
use crate::flags::Options;
use crate::flags::repository::Backups;
use crate::model::Catalog;
use crate::model::diff;
use crate::report::generations::{Diff, GenerationRow, GenerationsReport, Shown};
use crate::report::{Event, Outcome};
use crate::repository::{self, Chosen, Contents, Pruned, Reader, Wanted};

pub async fn backups(command: &Backups, options: &Options, session: &Session) -> Result<Outcome> {
    let work = async {
        let repository = &store::repository(options).await?;
        let reader = || store::reader(options, repository);
        let or_flag = |wanted: &Option<Wanted>| {
            wanted.clone().or(options.repository.generation.clone()).unwrap_or_default()
        };
        match command {
            Backups::List => list(session, &reader()?, &repository.contents().await?).await,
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

/// Without a key that opens them, the scopes have only their digests.
async fn list(session: &Session, reader: &Reader<'_>, contents: &Contents) -> Result<GenerationsReport> {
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
    let rows = contents
        .finished()
        .map(|listed| GenerationRow::new(listed, origins.get(listed.generation.scope.as_str())));
    Ok(GenerationsReport { generations: Some(rows.collect()), ..GenerationsReport::default() })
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

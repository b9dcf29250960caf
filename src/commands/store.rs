//! What the commands do alike with a backup's place: reading it, and describing what they write.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use tokio::task::spawn_blocking;
use tracing::info;

use super::Connections;
use super::parts::{self, Part};
use crate::backup::{self, Backup, Keys, Origin, Place, Provider, Saved, Scope};
use crate::check::Check;
use crate::discover::{Source, Survey};
use crate::execute::{Saver, Session};
use crate::flags::Options;
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::{Catalog, Object, text};
use crate::report::BackupReport;

pub const SEVERAL_NAMESPACES: &str =
    "--to-namespace takes one namespace, and the backup has several: choose one with -n";

pub async fn read(options: &Options, session: &Session, place: &Place) -> Result<Backup> {
    let (flags, place) = (options.keys.clone(), place.clone());
    session
        .until_stopped(async { spawn_blocking(move || backup::read(&place, &Keys::load(&flags)?)).await? })
        .await
}

/// Takes a backup's objects in, and puts its age in the report.
pub fn open(session: &Session, backup: Backup, known: &Catalog) -> Result<Saved> {
    let saved = Saved::new(backup, known, &session.table)?;
    saved.notes.iter().for_each(|note| info!("{note}"));
    let (objects, clusters) = (saved.objects.iter().count(), saved.objects.of(CLUSTER).count());
    ensure!(objects > 0, "the backup holds no objects");
    let age_seconds =
        saved.time.map(|time| Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or(0));
    let summary = BackupReport { place: String::new(), time: saved.time, age_seconds, objects, clusters };
    session.recorder.edit(|report| report.backup = Some(summary));
    Ok(saved)
}

/// The parts of the scope in a backup. With no -n, that is every namespace.
pub fn parts(options: &Options, saved: &Saved) -> Result<Vec<Part>> {
    let scope = &options.scope;
    let is_asked = |object: &&Object| scope.namespace().is_none_or(|asked| asked == object.key.namespace);
    let clusters: Vec<_> = saved.objects.of(CLUSTER).filter(is_asked).cloned().collect();
    parts::ensure_known(scope, &clusters, &[], "the backup")?;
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
        let known = some_of(saved.objects.of(CLUSTER).map(|cluster| &cluster.key));
        bail!(
            Check::Scope
                .error("the backup has nothing in this scope", format!("check -n and -l; it has [{known}]"))
        );
    }
    ensure!(scope.to_namespace.is_none() || parts.len() == 1, SEVERAL_NAMESPACES);
    Ok(parts)
}

pub fn scope(options: &Options, connections: &Connections) -> Scope {
    Scope {
        namespace: Some(connections.part.namespace.clone()).filter(|_| !options.scope.all_namespaces),
        clusters: options.scope.cluster.clone(),
        selector: options.scope.selector.as_ref().map(|selector| selector.text.clone()),
    }
}

/// It has yet to be told which Clusters their users have paused.
pub fn origin(scope: Scope, survey: &Survey, source: &Source) -> Origin {
    let provider = |entry: &Object| {
        let field = |name| text(entry.at(name)).to_owned();
        Provider { name: field("/providerName"), r#type: field("/type"), version: field("/version") }
    };
    Origin {
        source: survey.identity.clone(),
        server: survey.api.client.server(),
        time: Timestamp::now(),
        scope,
        providers: source.inventory.iter().flatten().map(provider).collect(),
        kinds: source.catalog.kinds().map(|kind| (**kind).clone()).collect(),
        paused_by_user: [].into(),
    }
}

/// For --backup-to, once its place is known to take this move's units.
pub async fn saver(
    options: &Options,
    connections: &Connections,
    survey: &Survey,
    source: &Source,
) -> Result<Option<Arc<Saver>>> {
    let Some(path) = &options.backup_to else { return Ok(None) };
    let origin = origin(scope(options, connections), survey, source);
    let saver = Arc::new(Saver { place: Place::new(path), keys: Keys::load(&options.keys)?, origin });
    spawn_blocking(move || {
        backup::ensure_extendable(&saver.place, &saver.keys, &saver.origin.scope, &saver.origin.source)
            .map(|()| Some(saver))
    })
    .await?
}

//! Reads the backups that are newer than the one which is restored. They know what has become of its Clusters.

use std::collections::HashSet;

use anyhow::Result;

use super::store;
use crate::backup::{Backup, Place, Saved};
use crate::check::Check;
use crate::check::backups::Later;
use crate::execute::Session;
use crate::flags::Options;
use crate::model::Catalog;
use crate::model::capi::{CLUSTER, MACHINE};
use crate::repository::{Listed, Repository};

/// The newest generation of the scope.
pub async fn generation(
    options: &Options,
    session: &Session,
    repository: &Repository,
    newest: &Listed,
) -> Result<Vec<Later>> {
    let (generation, reader) = (&newest.generation, store::reader(options, repository)?);
    let backup = reader.backup(generation, |_| Ok(())).await;
    let listed = generation.cluster_ids().cloned().collect();
    Ok(Vec::from_iter(
        open(session, format!("generation {}", generation.id), backup).map(|later| Later { listed, ..later }),
    ))
}

/// Those that were written beside `place`, since they were not as good as `saved`. The newest is first.
pub async fn partials(options: &Options, session: &Session, place: &Place, saved: &Saved) -> Vec<Later> {
    let (Some(own), mut all) = (&saved.origin, Vec::new()) else { return Vec::new() };
    for partial in place.partials().take_while(|partial| partial.path().is_some_and(|path| path.exists())) {
        let backup = store::read_place(options, partial.clone()).await;
        let origin = backup.as_ref().ok().map(|backup| backup.origin.as_ref());
        let time = origin.flatten().filter(|origin| origin.source == own.source).map(|origin| origin.time);
        if backup.is_err() || time > Some(own.time) {
            all.extend(open(session, partial.to_string(), backup).map(|later| (time, later)));
        }
    }
    all.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    for (_, Later { name, .. }) in all.iter().take(1) {
        let message = format!("{name} is newer, but was not as good as this backup");
        session.recorder.finding(Check::Backup.warning(message, "look at it with `restore --dry-run`"));
    }
    all.into_iter().map(|(_, later)| later).collect()
}

fn open(session: &Session, name: String, backup: Result<Backup>) -> Option<Later> {
    match backup.and_then(|backup| Saved::new(backup, &Catalog::default(), &session.table)) {
        Ok(Saved { origin, objects, .. }) => {
            let objects = objects.of(CLUSTER).chain(objects.of(MACHINE)).cloned().collect();
            origin.map(|origin| Later {
                name,
                scope: origin.scope,
                gaps: origin.gaps,
                objects,
                listed: HashSet::new(),
            })
        }
        Err(error) => {
            let message = format!("{name} may be newer, and cannot be compared: {error:#}");
            let remedy = "make sure that no Cluster has been deleted or moved since";
            session.recorder.finding(Check::Backup.warning(message, remedy));
            None
        }
    }
}

//! `--to-directory`. clusterctl adds to whatever a folder holds, so scripts aim it at last night's
//! folder, or at one folder for each namespace in turn. Neither may cost a backup that is there.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;

use super::batch::Batch;
use super::limits::Tally;
use super::manifest::Maker;
use super::names::{self, Role};
use super::staging::View;
use super::{Gap, Holds, Origin, Reach, Saved, Scope, contents, directory, disk, documents, stored_form};
use crate::check::wholeness::Cause;
use crate::model::managers::Managers;
use crate::model::table::Table;
use crate::model::{Catalog, Object, Snapshot};

/// Refuses whatever [`write`] can be known to refuse, and changes nothing.
pub fn ensure_writable(folder: &Path, scope: &Scope, source: &str) -> Result<()> {
    disk::ensure_can_create_in(folder)?;
    if folder.exists() {
        let _lock = disk::lock_to_read(folder);
        inspect(folder, scope, source)?;
    }
    Ok(())
}

/// Returns where a backup of clusterctl's has been put, if there was one.
pub fn write(folder: &Path, origin: &Origin, objects: &[Object], table: &Table) -> Result<Option<PathBuf>> {
    disk::create_directory(folder)?;
    let _lock = disk::lock_to_write(folder);
    let (view, clusterctls) = inspect(folder, &origin.scope, &origin.source)?;
    let with_others = namespace_to_join(&view, &origin.scope).map(|namespace| {
        let earlier = directory::read_view(View::of(folder)?, &mut Tally::default())?;
        joined(Saved::new(earlier.into(), &Catalog::default(), table)?, namespace, origin, objects)
    });
    let with_others = with_others.transpose()?;
    let (origin, objects) =
        with_others.as_ref().map_or((origin, objects), |(origin, objects)| (origin, objects));
    let batch = Batch::new(origin, Maker::Backup, objects)?;
    let aside = (!clusterctls.is_empty()).then(|| set_aside(folder, clusterctls)).transpose()?;
    let written = directory::put(folder, &view, &batch);
    match &aside {
        Some(aside) => {
            written.with_context(|| format!("clusterctl's backup is now in {}", aside.display()))?
        }
        None => written?,
    }
    Ok(aside)
}

/// The folder without the files that clusterctl has written, and the names of those.
fn inspect(folder: &Path, scope: &Scope, source: &str) -> Result<(View, Vec<String>)> {
    let mut view = View::of(folder)?;
    let is_clusterctls = |&(name, path): &(&str, &Path)| {
        let objects =
            || contents::load_file(path, Role::Objects).and_then(|bytes| documents::objects(&bytes));
        view.manifest.is_none()
            && names::is_of_an_object(name)
            && matches!(objects().as_deref(), Ok([(key, _)]) if name == names::clusterctls(key))
    };
    let clusterctls: Vec<_> =
        directory::unlisted(&view).filter(is_clusterctls).map(|(name, _)| name.to_owned()).collect();
    clusterctls.iter().for_each(|name| drop(view.files.remove(name)));
    let earlier = view.manifest.as_ref().map(|manifest| &manifest.head.origin.scope);
    directory::ensure_replaceable(
        &view,
        namespace_to_join(&view, scope).and(earlier).unwrap_or(scope),
        source,
    )?;
    Ok((view, clusterctls))
}

/// The one that `scope` is of, if the folder has a backup of other whole namespaces.
fn namespace_to_join<'s>(view: &View, scope: &'s Scope) -> Option<&'s str> {
    let earlier = &view.manifest.as_ref()?.head.origin.scope;
    let is_whole = |scope: &Scope| scope.clusters.is_empty() && scope.selector.is_none();
    scope.namespace.as_deref().filter(|_| is_whole(scope) && is_whole(earlier) && earlier != scope)
}

/// The new backup of `namespace`, with all that the earlier one has for the others. Each of those is named with its time.
fn joined(
    earlier: Saved,
    namespace: &str,
    new: &Origin,
    objects: &[Object],
) -> Result<(Origin, Vec<Object>)> {
    let mut others: BTreeSet<_> = earlier.namespaces();
    others.remove(namespace);
    let mut all: Snapshot =
        earlier.objects.iter().filter(|object| object.key.namespace != namespace).cloned().collect();
    // A Cluster of another namespace may need a Secret of this one, which no Cluster here does.
    others.iter().for_each(|other| all.extend(earlier.plan(other, None).1.objects().cloned()));
    let mut all: Snapshot = all.iter().map(|object| stored_form(object, &Managers::default())).collect();
    all.extend(objects.iter().cloned());

    let mut origin = earlier.origin.context("it has no manifest")?;
    origin.paused_by_user.retain(|cluster| cluster.namespace != namespace);
    origin.paused_by_user.extend(new.paused_by_user.iter().cloned());
    origin.gaps.retain(|gap| gap.namespace != namespace);
    others.retain(|other| {
        !origin.gaps.iter().any(|gap| &gap.namespace == other && gap.reach == Reach::Namespace)
    });
    let flaw = Cause::Other.since(format!("another run saved it, at {:.0}", origin.time));
    let older = others
        .iter()
        .map(|other| Gap { holds: Holds::EarlierCopy, ..Gap::new(other, Reach::Namespace, flaw.clone()) });
    origin.gaps.extend(older.chain(new.gaps.iter().cloned()));
    (origin.scope, origin.time) = (Scope::default(), new.time);
    origin.absorb(Origin { scope: Scope::default(), ..new.clone() })?;
    Ok((origin, all.iter().cloned().collect()))
}

/// Beside the folder, since clusterctl cannot restore one that has a folder in it. It only renames: a copy
/// might leave a volume for a container's own disk.
fn set_aside(folder: &Path, mut files: Vec<String>) -> Result<PathBuf> {
    let folder = fs::canonicalize(folder)?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let aside =
        folder.with_file_name(format!("{name}.clusterctl-{}", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
    // What a kill leaves here must not pass for a backup, so the Clusters go first.
    files.sort_by_key(|file| !names::is_of_a_cluster(file));
    let moved = fs::create_dir(&aside)
        .and_then(|()| fs::set_permissions(&aside, fs::metadata(&folder)?.permissions()))
        .and_then(|()| files.iter().try_for_each(|file| fs::rename(folder.join(file), aside.join(file))));
    moved.inspect_err(|_| drop(fs::remove_dir(&aside))).with_context(|| {
        format!(
            "it holds a backup by clusterctl, which cannot be moved to {}: move it away yourself",
            aside.display()
        )
    })?;
    Ok(aside)
}

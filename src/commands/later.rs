//! Reads other backups than the one which is restored. The newer ones know what has become of its Clusters.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};

use super::{connections, store};
use crate::backup::{Backup, Place, Saved};
use crate::check::Check;
use crate::check::backups::Later;
use crate::check::baseline::Baseline;
use crate::check::nodes::{Allocations, Comparison};
use crate::discover::workload;
use crate::execute::Session;
use crate::flags::Options;
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::digest::short;
use crate::model::saved::{Label, Origin, Reach};
use crate::model::{Catalog, Key};
use crate::repository::{Generation, History, Listed, Reader, Repository};

/// How many generations are read in the search for one that matches the Nodes.
const FARTHEST_SEARCH: usize = 200;

/// Of the `newer` generations, the newest, and for each namespace that it has missed the newest that has not.
pub async fn generations(
    options: &Options,
    session: &Session,
    repository: &Repository,
    newer: &[Listed],
) -> Result<Vec<Later>> {
    let reader = store::reader(options, repository)?;
    let mut all = Vec::new();
    // At first it is every namespace.
    let mut unseen: Option<BTreeSet<String>> = None;
    for Listed { generation, .. } in newer {
        let missed = missed_namespaces(&reader, generation).await;
        if unseen.as_ref().is_some_and(|unseen| unseen.is_subset(&missed)) {
            continue;
        }
        let (_, mut later) = open(session, reader.backup(generation, |_| Ok(())).await);
        // Its index is in the clear, and says which Clusters it has, and whether anything was amiss.
        later.unread.take_if(|_| generation.gaps == 0);
        let listed = generation.cluster_ids().cloned().collect();
        all.push(Later { name: format!("generation {}", generation.id), listed, ..later });
        unseen = Some(unseen.map_or(missed.clone(), |unseen| &unseen & &missed));
        if missed.is_empty() {
            break;
        }
    }
    Ok(all)
}

/// None if its head cannot be read. The caller then meets that error itself, and it counts against the restore.
async fn missed_namespaces(reader: &Reader<'_>, generation: &Generation) -> BTreeSet<String> {
    if generation.gaps == 0 {
        return BTreeSet::new();
    }
    let gaps = reader.origin(generation).await.map(|origin| origin.gaps).unwrap_or_default();
    gaps.into_iter().filter(|gap| gap.reach == Reach::Namespace).map(|gap| gap.namespace).collect()
}

/// For each Cluster whose Machines in `restored` are not its Nodes, names the newest generation in which they are.
pub async fn name_matching(
    options: &Options,
    session: &Session,
    repository: &Repository,
    restored: &Generation,
    saved: &Saved,
) -> Result<()> {
    let differing = session.outcomes.with_other_nodes();
    if differing.is_empty() {
        return Ok(());
    }
    let _busy = session.recorder.busy("looking for a generation that matches the Nodes");
    let read = async |cluster: &Key| {
        let nodes =
            workload::nodes(saved.objects.get(&capi::kubeconfig_of(cluster)), connections::limits(options));
        Some((short(saved.objects.get(cluster)?.uid()), nodes.await.ok()?))
    };
    let reads = stream::iter(&differing).map(read).buffer_unordered(workload::SIDE_BY_SIDE);
    let mut sought: HashMap<_, _> = reads.filter_map(std::future::ready).collect().await;

    let reader = store::reader(options, repository)?;
    let mut history = History::beside(&reader, restored).await?;
    for _ in 0..FARTHEST_SEARCH {
        let is_sought = |label: &Label| label.cluster_ids().any(|id| sought.contains_key(id));
        let Some(backup) = history.next(is_sought).await else { break };
        let other = Saved::new(backup, &saved.catalog, &session.table)?;
        for cluster in other.objects.of(CLUSTER) {
            let id = short(cluster.uid());
            let Some(nodes) = sought.get(&id) else { continue };
            let objects: Vec<_> =
                other.objects.iter().filter(|it| it.key.namespace == cluster.key.namespace).collect();
            let baseline = Baseline::of(cluster, objects.iter().copied());
            if Comparison::new(cluster, &objects, &baseline, nodes, Allocations::Elsewhere).differs() {
                continue;
            }
            let generation = other.edition.as_deref().unwrap_or_default();
            let remedy = format!(
                "while the Cluster is still paused, prefer that one: `abort` this restore if it has written anything, \
                 and restore with --generation {generation}"
            );
            let message = format!("has Machines that match its Nodes in generation {generation}");
            session.recorder.finding(Check::Nodes.warning(message, remedy).about(&cluster.key));
            sought.remove(&id);
        }
    }
    Ok(())
}

/// Those that the same schedule has written at `place` or beside it since `saved`. The newest is first.
pub async fn neighbours(options: &Options, session: &Session, place: &Place, saved: &Saved) -> Vec<Later> {
    let Some(own) = &saved.origin else { return Vec::new() };
    let mut all = Vec::new();
    for neighbour in place.neighbours() {
        let (origin, mut later) = open(session, store::read_place(options, neighbour.clone()).await);
        later.name = neighbour.to_string();
        match origin {
            None => {
                later.listed = saved.objects.of(CLUSTER).map(|cluster| short(cluster.uid())).collect();
                all.push((None, later));
            }
            Some(origin) if origin.source == own.source && origin.time > own.time_of(&origin.scope) => {
                let message = format!("{neighbour} is a newer backup of the same source");
                session
                    .recorder
                    .finding(Check::Backup.warning(message, "look at it with `restore --dry-run`"));
                all.push((Some(Reverse(origin.time)), later));
            }
            Some(_) => {}
        }
    }
    all.sort_by_key(|(age, _)| *age);
    all.into_iter().map(|(_, later)| later).collect()
}

/// There is no origin if it cannot be read.
fn open(session: &Session, backup: Result<Backup>) -> (Option<Origin>, Later) {
    let saved = backup.and_then(|backup| Saved::new(backup, &Catalog::default(), &session.table));
    match saved.and_then(|saved| Ok((saved.origin.context("it has no manifest")?, saved.objects))) {
        Ok((origin, objects)) => {
            let objects = objects.of(CLUSTER).chain(objects.of(MACHINE)).cloned().collect();
            let (scope, gaps) = (origin.scope.clone(), origin.gaps.clone());
            (Some(origin), Later { scope, gaps, objects, ..Later::default() })
        }
        Err(error) => (None, Later { unread: Some(format!("{error:#}")), ..Later::default() }),
    }
}

//! Removes generations, and then the parts that no other has.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use tracing::warn;

use super::generation::{index_file, is_part_file};
use super::retention::Reasons;
use super::store::{DATA, GENERATIONS};
use super::{Listed, Policy, Repository, State};

/// After this many seconds, what no finished generation names was left by a writer that was killed.
const ABANDONED: i64 = 24 * 3600;

pub struct Pruned {
    /// The finished generations that were judged, the oldest first.
    pub listed: Vec<Listed>,
    /// Those that are not in here were removed.
    pub reasons: Reasons,
}

/// Only the generations of the scopes that `is_judged` may go. With `dry_run`, nothing is removed.
pub async fn prune(
    repository: &Repository,
    policy: &Policy,
    is_judged: impl Fn(&str) -> bool,
    dry_run: bool,
) -> Result<Pruned> {
    let (store, contents) = (&repository.store, repository.contents().await?);
    let is_judged = |listed: &&Listed| is_judged(&listed.generation.scope);
    let listed: Vec<_> = contents.finished().filter(is_judged).cloned().collect();
    let mut scopes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    listed.iter().for_each(|listed| scopes.entry(&listed.generation.scope).or_default().push(listed));
    let reasons: Reasons = scopes.values().flat_map(|scope| policy.keep(scope, Timestamp::now())).collect();
    if dry_run {
        return Ok(Pruned { listed, reasons });
    }

    // By the store's own clock, or by ours if that is behind it.
    let files = store.list(GENERATIONS).await?;
    let now =
        files.values().map(|file| file.modified).max().unwrap_or_default().min(Timestamp::now().as_second());
    let is_abandoned = |listed: &&Listed| {
        let index = index_file(&listed.generation.id);
        let file = index.rsplit('/').next().and_then(|name| files.get(name));
        listed.state == State::Unfinished && file.is_some_and(|file| now - file.modified > ABANDONED)
    };
    let unwanted = listed.iter().filter(|listed| !reasons.contains_key(&listed.generation.id));
    let removed: Vec<_> = unwanted
        .chain(contents.listed.iter().filter(is_abandoned))
        .map(|listed| &listed.generation)
        .collect();
    store.delete(removed.iter().map(|generation| generation.head_file())).await?;
    store.delete(removed.iter().map(|generation| index_file(&generation.id))).await?;

    let data = store.list(DATA).await?;
    let old = data
        .iter()
        .filter(|(name, file)| is_part_file(name) && now - file.modified > ABANDONED)
        .map(|(name, _)| name);
    let mut unused: HashSet<_> =
        old.chain(removed.iter().flat_map(|generation| &generation.parts).map(|part| &part.file)).collect();
    // Twice, since one listing can miss both an index that is being added and its parent that is being removed.
    for _ in 0..2 {
        let left = repository.contents().await?;
        if let Some(cause) = left.unreadable.first() {
            warn!("no space was freed, since an index cannot be read and may need any part: {cause}");
            return Ok(Pruned { listed, reasons });
        }
        for part in left.listed.iter().flat_map(|listed| &listed.generation.parts) {
            unused.remove(&part.file);
        }
        if unused.is_empty() {
            break;
        }
    }
    store.delete(unused.into_iter().map(|name| format!("{DATA}/{name}"))).await?;
    Ok(Pruned { listed, reasons })
}

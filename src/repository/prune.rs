//! Removes generations, and then the parts that no other has.
//!
//! No generation goes until those that are kept have been read back. Indexes go before their parts, so a kill leaves
//! only unused parts. No part goes while an index cannot be read, since that index may need it.

use std::collections::HashSet;

use anyhow::Result;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tracing::warn;

use super::generation::{index_file, is_part_file};
use super::retention::Reasons;
use super::{DATA, GENERATIONS, Generation, Listed, Policy, Repository, State};
use crate::store::Stored;

/// After this long, what no finished generation names was left by a writer that was killed.
const ABANDONED: SignedDuration = SignedDuration::from_hours(24);

pub struct Pruned {
    /// The finished generations that were judged, the oldest first.
    pub listed: Vec<Listed>,
    /// Those that are not in here were removed.
    pub reasons: Reasons,
    /// The words in which the store has refused a delete, as a locked bucket does.
    pub refusal: Option<String>,
}

/// Only the generations of the scopes that `is_judged` may go. With `dry_run`, nothing is removed.
pub async fn prune(
    repository: &Repository,
    policy: &Policy,
    is_judged: impl Fn(&str) -> bool,
    dry_run: bool,
) -> Result<Pruned> {
    let (store, mut contents) = (&repository.store, repository.contents().await?);
    let mut pruned = loop {
        let listed: Vec<_> =
            contents.finished().filter(|listed| is_judged(&listed.generation.scope)).cloned().collect();
        let scopes: HashSet<_> = listed.iter().map(|listed| &listed.generation.scope).collect();
        let keep = |scope: &String| policy.keep(&Vec::from_iter(contents.of_scope(scope)), Timestamp::now());
        let reasons: Reasons = scopes.into_iter().flat_map(keep).collect();
        // Nothing goes for the sake of a generation that has not been read.
        let is_kept = |generation: &Generation| reasons.contains_key(&generation.id);
        if reasons.len() == listed.len() || !repository.read_back(&mut contents, is_kept).await? {
            break Pruned { listed, reasons, refusal: None };
        }
    };
    if dry_run {
        return Ok(pruned);
    }

    // By the store's own clock, or by ours if that is behind it.
    let indexes = contents.files.iter().filter(|(path, _)| path.starts_with(GENERATIONS));
    let now = indexes.map(|(_, file)| file.modified).max().unwrap_or_default().min(Timestamp::now());
    let is_old = |file: &Stored| now.duration_since(file.modified) > ABANDONED;
    let is_abandoned = |listed: &&Listed| {
        listed.state == State::Unfinished
            && contents.files.get(&index_file(&listed.generation.id)).is_some_and(is_old)
    };
    let unwanted = pruned.listed.iter().filter(|listed| !pruned.reasons.contains_key(&listed.generation.id));
    let mut removed: Vec<_> = unwanted
        .chain(contents.listed.iter().filter(is_abandoned))
        .map(|listed| &listed.generation)
        .collect();
    let mut refusals = store.delete(removed.iter().map(|generation| generation.head_file())).await?;
    for locked in removed.extract_if(.., |generation| refusals.contains_key(&generation.head_file())) {
        pruned.reasons.insert(locked.id.clone(), vec!["the store refuses to delete it"]);
    }
    refusals.extend(store.delete(removed.iter().map(|generation| index_file(&generation.id))).await?);

    let is_part = |path: &str| {
        path.strip_prefix(DATA).and_then(|rest| rest.strip_prefix('/')).is_some_and(is_part_file)
    };
    let old = contents
        .files
        .iter()
        .filter(|(path, file)| is_part(path) && is_old(file))
        .map(|(path, _)| path.clone());
    let mut unused: HashSet<_> =
        old.chain(removed.iter().flat_map(|generation| &generation.parts).map(|part| part.path())).collect();
    // Twice, since one listing can miss both an index that is being added and its parent that is being removed.
    for _ in 0..2 {
        if unused.is_empty() {
            break;
        }
        let left = repository.contents().await?;
        for part in left.listed.iter().flat_map(|listed| &listed.generation.parts) {
            unused.remove(&part.path());
        }
        if let Some((cause, _)) = left.unreadable.first() {
            warn!("no space was freed, since an index cannot be read and may need any part: {cause}");
            unused.clear();
        }
    }
    refusals.extend(store.delete(unused).await?);
    pruned.refusal = refusals.into_values().min();
    Ok(pruned)
}

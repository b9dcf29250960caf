//! Reads the shared objects on both sides, and who needs them, as the facts of their decision table.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tracing::debug;

use crate::check::Check;
use crate::execute::context::{Context, Site, Target};
use crate::execute::reading::{needs, target_view};
use crate::model::capi::{self, CLUSTER};
use crate::model::managers::has_our_manager;
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot, hosts, marks};
use crate::plan::{Kept, Plan, copies};
use crate::protocol::ending::Ending;
use crate::protocol::shared::{Counterpart, Original, SharedFacts};
use crate::protocol::{Reach, State};

/// How much of the target is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Breadth {
    /// The kinds that this run has planned or copied. No earlier run has made others.
    Planned,
    Everything,
}

pub struct Reading {
    pub source: Arc<Snapshot>,
    pub target: Arc<Snapshot>,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub key: Key,
    pub original: Option<Object>,
    pub counterpart: Option<Object>,
    pub facts: SharedFacts,
}

impl Entry {
    /// It may run on one side only, and nothing that stays on the source needs it.
    pub fn must_leave_source(&self) -> bool {
        self.facts.is_exclusive && self.original.is_some() && !self.facts.is_needed_on_source
    }
}

impl Reading {
    pub async fn take(cx: &Context<'_>, ending: Ending, breadth: Breadth) -> Result<Self> {
        let mut keys = cx.pins.shared.clone();
        keys.extend(cx.seen_target().into_iter().flat_map(|target| target.copier.writer.shared_keys()));
        let ((source, staying), target) =
            tokio::try_join!(read_source(cx), read_target(cx, ending, breadth, &keys))?;
        let reach = if target.is_none() && cx.seen_target().is_some() {
            Reach::Unreachable
        } else {
            cx.target.as_ref().map(drop)
        };
        let mut target = target.unwrap_or_default();
        keys.extend(target.iter().filter(|copy| cx.move_id.is_on(copy)).map(|copy| copy.key.clone()));
        let plan = plan(cx, &source, &staying, &keys);
        keys.extend(plan.shared_objects().map(|object| object.key.clone()));

        let mut unneeded = BTreeSet::new();
        if let Some(site) = cx.seen_target()
            && reach == Reach::Seen(())
        {
            unneeded = match ending {
                Ending::Forward | Ending::ForwardSoFar => {
                    spares(cx, site, &plan, &source, &mut target).await?
                }
                Ending::Back | Ending::BackSoFar | Ending::Wait => unused(cx, &site.site, &target).await?,
            };
        }
        let leaving: BTreeSet<_> = plan.leaving_shared().map(|object| &object.key).collect();
        let takes_back_clusters =
            ending == Ending::Back && staying.iter().any(|c| c.key.namespace == cx.namespace);
        let is_known_uncommitted = cx.seen_source().is_some_and(is_known_uncommitted);
        let entry = |key: &Key| {
            let (original, counterpart) = (source.get(key), target.get(key));
            let mut waivers = cx.session.waivers(key);
            // The preflight has had its say on these.
            waivers.two_managers |= cx.session.skips_for(Check::SplitPool, key)
                || cx.plan.shared.iter().any(|shared| &shared.object.key == key && shared.kept.is_some());
            let is_exclusive = original.or(counterpart).is_some_and(Object::may_run_only_once);
            // A `retire` copies nothing, and takes from the source only the hosts and pools that the target runs too.
            let is_spared = cx.header.retires && !(is_exclusive && counterpart.is_some());
            let facts = SharedFacts {
                source: cx.source.as_ref().map(|site| state_of_original(cx, site, original)),
                target: reach.map(|()| state_of_counterpart(cx, counterpart)),
                is_exclusive,
                is_host: original.or(counterpart).is_some_and(hosts::is_host),
                is_needed_on_source: original.is_some()
                    && (takes_back_clusters || is_spared || !leaving.contains(key)),
                is_needed_on_target: !unneeded.contains(key),
                is_known_uncommitted,
                is_confirmed: cx.header.retires,
                waivers,
            };
            Entry { key: key.clone(), original: original.cloned(), counterpart: counterpart.cloned(), facts }
        };
        let entries = keys.iter().map(entry).collect();
        Ok(Self { source, target, entries })
    }
}

/// With the Clusters of every namespace.
async fn read_source(cx: &Context<'_>) -> Result<(Arc<Snapshot>, Vec<Object>)> {
    let Some(site) = cx.seen_source() else { return Ok(Default::default()) };
    tokio::try_join!(site.view(), site.all_clusters())
}

/// A target that is down must not keep the source's shared objects from the Clusters that run there.
async fn read_target(
    cx: &Context<'_>,
    ending: Ending,
    breadth: Breadth,
    keys: &BTreeSet<Key>,
) -> Result<Option<Arc<Snapshot>>> {
    let Some(target) = cx.seen_target() else { return Ok(None) };
    let mut focus = target.site.everything.clone();
    if ending == Ending::Forward && breadth == Breadth::Planned {
        focus.kinds.retain(|kind| keys.iter().any(|key| kind.has(key)));
    }
    match ending {
        Ending::BackSoFar if target.site.api.client.is_down() => Ok(None),
        Ending::BackSoFar => {
            Ok(target_view(target, &focus).await.inspect_err(|error| debug!("{error:#}")).ok())
        }
        _ => Ok(Some(tokio::try_join!(target_view(target, &focus), target.site.notice_lost_namespace())?.0)),
    }
}

/// What the Clusters that stay on the source make of the shared objects.
fn plan(cx: &Context, source: &Snapshot, staying: &[Object], keys: &BTreeSet<Key>) -> Plan {
    let mut pins = cx.pins.clone();
    // What a unit came to refer to after the plan was made is borrowed like the rest.
    let is_loose = |object: &Object| {
        let is_shared = |owner: Key| keys.contains(&owner) || keys.contains(&owner.cluster_scoped());
        !object.moves_hierarchy() && !object.owners().any(|owner| is_shared(owner.key(&object.key.namespace)))
    };
    let late = keys.difference(&cx.pins.shared).filter(|key| source.get(key).is_some_and(is_loose));
    pins.borrowed.extend(late.cloned());
    pins.shared.clone_from(keys);
    Plan::new(source, cx.namespace, staying, &pins)
}

fn is_known_uncommitted(source: &Site) -> bool {
    source.journal.header().is_some_and(|header| !header.phase.has_moved() && !header.had_commit)
        && source.journal.units().iter().all(|record| record.state != State::Committed)
}

fn state_of_original(cx: &Context, source: &Site, original: Option<&Object>) -> Original {
    match original {
        None => Original::Absent,
        Some(original) if source.survey.is_lost() && original.key.namespace == cx.namespace => {
            Original::Absent
        }
        // Those are the marks of a move that has this side for its target.
        Some(original) if original.annotation(marks::COPY).is_some() => Original::Running,
        Some(original) if marks::has_any(original) || has_our_manager(original) => Original::Marked,
        Some(_) => Original::Running,
    }
}

fn state_of_counterpart(cx: &Context, counterpart: Option<&Object>) -> Counterpart {
    let Some(object) = counterpart else { return Counterpart::Absent };
    let was_found = cx.header.found.contains(object.uid());
    if cx.move_id.is_on(object) {
        if marks::pause_or_guard(object).is_some() { Counterpart::RunningCopy } else { Counterpart::Copy }
    } else if object.annotation(marks::COPY).is_some() {
        Counterpart::Found
    } else if marks::has_any(object) || (was_found && has_our_manager(object)) {
        Counterpart::Paused
    } else if has_our_manager(object) {
        // A kill came between the two writes of its hand-over.
        Counterpart::RunningCopy
    } else if was_found {
        Counterpart::Found
    } else {
        Counterpart::Running
    }
}

/// The classes and pools that only the Clusters which stay on the source use. It may read more of the target.
async fn spares(
    cx: &Context<'_>,
    target: &Target<'_>,
    plan: &Plan,
    source: &Snapshot,
    view: &mut Arc<Snapshot>,
) -> Result<BTreeSet<Key>> {
    let for_staying = copies::classes_used_by(view, source.of(CLUSTER));
    let mut spares: BTreeSet<_> =
        for_staying.iter().filter(|copy| cx.move_id.is_on(copy)).map(|copy| copy.key.clone()).collect();
    if !spares.is_empty() {
        let used = copies::classes_used_by(view, &target.site.all_clusters().await?);
        spares.retain(|key| used.get(key).is_none());
    }
    let pools = plan
        .shared
        .iter()
        .filter(|shared| shared.kept == Some(Kept::PoolInUse) && shared.object.has(Trait::Exclusive));
    let pools: Vec<_> = pools.map(|shared| &shared.object.key).collect();
    if !pools.is_empty() {
        *view = target_view(target, &target.site.everything).await?;
        let is_used = |copy: &Object| {
            view.iter().any(|object| {
                object.links().iter().any(|link| link.key == copy.key)
                    || object.owners().any(|owner| owner.uid() == copy.uid())
            })
        };
        spares.extend(pools.into_iter().filter(|key| !view.get(key).is_some_and(is_used)).cloned());
    }
    Ok(spares)
}

/// The shared copies that no Cluster on the target has come to use.
async fn unused(cx: &Context<'_>, target: &Site<'_>, view: &Snapshot) -> Result<BTreeSet<Key>> {
    let mut unused: BTreeSet<_> =
        view.iter().filter(|copy| cx.move_id.is_on(copy)).map(|copy| copy.key.clone()).collect();
    if unused.is_empty() {
        return Ok(unused);
    }
    let is_lost = |object: &Object| target.survey.is_lost() && object.key.namespace == cx.namespace;
    let mut clusters = target.all_clusters().await?;
    clusters.retain(|cluster| !is_lost(cluster));
    let is_of_a_cluster = |object: &&Object| {
        let is_its = |cluster: &Object| {
            cluster.key.namespace == object.key.namespace
                && capi::cluster_name(object) == Some(&cluster.key.name)
        };
        !unused.contains(&object.key) && clusters.iter().any(is_its)
    };
    let mut users: Vec<_> = view.iter().filter(is_of_a_cluster).chain(&clusters).cloned().collect();
    while !users.is_empty() {
        let needed = needs(view, &users).into_iter().filter(|key| unused.remove(key));
        users = needed.filter_map(|key| view.get(&key).cloned()).collect();
    }
    Ok(unused)
}

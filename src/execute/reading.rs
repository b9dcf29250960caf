//! Looks at the sides for one unit. Every fact that a decision goes by comes from here.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::OptionFuture;
use serde_json::json;
use tokio::time::Instant;
use tracing::debug;

use super::context::{Context, Site, Target};
use super::job::{Job, Look};
use crate::discover::Focus;
use crate::model::capi::{self, CLUSTER};
use crate::model::guesses::Names;
use crate::model::managers::Managers;
use crate::model::{Key, Object, Snapshot, marks};
use crate::plan::{Plan, Unit, copies};
use crate::protocol::steps::Need;
use crate::protocol::{Progress, State, UnitRecord};

/// How long an overview counts as a fresh look.
const FRESH: Duration = Duration::from_secs(1);

/// Both sides in full, for the units of an earlier run to start from.
pub struct Overview {
    at: Instant,
    source: Arc<Snapshot>,
    target: Arc<Snapshot>,
    plan: Plan,
}

impl Overview {
    pub async fn read(cx: &Context<'_>) -> Result<Self> {
        let at = Instant::now();
        let source = cx.seen_source().map(Site::view);
        let target = cx.seen_target().map(|target| target_view(target, &target.site.everything));
        let (source, target) = tokio::join!(OptionFuture::from(source), OptionFuture::from(target));
        let (source, target) =
            (source.transpose()?.unwrap_or_default(), target.transpose()?.unwrap_or_default());
        Ok(Self { at, plan: Plan::new(&source, cx.namespace, &[], &cx.pins), source, target })
    }

    pub fn is_old(&self) -> bool {
        self.at.elapsed() > FRESH
    }

    /// Those that the move takes.
    pub fn units(&self) -> impl Iterator<Item = &Unit> {
        self.plan.units.iter()
    }

    pub fn job(&self, cx: &Context, record: UnitRecord) -> Job {
        let mut job = Job::new(Unit { name: record.name.clone(), members: Vec::new() }, record, Vec::new());
        if cx.seen_source().is_some() {
            take_source(cx, &mut job, self.source.clone(), &self.plan);
        }
        take_target(cx, &mut job, self.target.clone());
        job.read_at = self.at;
        job.look = Look::Whole;
        job.seen.whole = true;
        job.has_only_idle_copies = cx.seen_source().is_none() && job.record.state != State::Committed;
        job
    }
}

pub async fn target_view(target: &Target<'_>, focus: &Focus) -> Result<Arc<Snapshot>> {
    Ok(target.copier.writer.with_lost_marks(target.site.viewer.view(focus).await?))
}

/// What a step asks for.
pub async fn meet(cx: &Context<'_>, job: &mut Job, need: Need) -> Result<()> {
    match need {
        // Nothing is left to delete or to hand over, so no decision would go by it.
        Need::AfterWrites if job.unit.members.is_empty() && job.copies.is_empty() => Ok(()),
        Need::AfterWrites => read(cx, job, job.after_writes.unwrap_or(Look::Exact)).await,
        Need::Now => read(cx, job, Look::Exact).await,
        Need::AnySource => read_source(cx, job, Look::Cached).await,
        Need::WholeSource => read_source(cx, job, Look::Whole).await,
        Need::WholeTarget => read_target(cx, job).await,
    }
}

/// Reads each side that is seen. What was confirmed before is not confirmed for this reading.
pub async fn read(cx: &Context<'_>, job: &mut Job, look: Look) -> Result<()> {
    let started = begin(job, look);
    let source = async {
        Ok(match cx.seen_source() {
            Some(site) => Some(site.viewer.view(&focus(cx, site, job, look)).await?),
            None => None,
        })
    };
    let target = async {
        match cx.seen_target() {
            Some(target) if look == Look::Whole => all_copies(cx, target, job).await,
            Some(target) => target_view(target, &focus(cx, &target.site, job, look)).await,
            None => Ok(Arc::default()),
        }
    };
    let namespace = async {
        // These two come before the commit, and nothing is deleted or unpaused by them.
        match cx.seen_target() {
            Some(target) if !matches!(look, Look::Known | Look::Cached) => {
                target.site.notice_lost_namespace().await
            }
            _ => Ok(()),
        }
    };
    let (source, target, ()) = tokio::try_join!(source, target, namespace)?;
    if let Some(view) = source {
        take_source(cx, job, view.clone(), &Plan::new(&view, cx.namespace, &[], &cx.pins));
    }
    take_target(cx, job, target);
    job.read_at = started;
    Ok(())
}

/// After a failure. The copies stay paused throughout an undo, so the source need not wait for a target that is down.
pub async fn read_what_answers(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    job.has_only_idle_copies = false;
    if cx.seen_source().is_none() {
        return read(cx, job, Look::Whole).await;
    }
    read_source(cx, job, Look::Whole).await?;
    if let Some(target) = cx.seen_target() {
        job.sees_target = !target.site.api.client.is_down()
            && read_target(cx, job).await.inspect_err(|error| debug!("{error:#}")).is_ok();
    }
    Ok(())
}

/// A Cluster that goes with its namespace was not deleted for its own sake, and its journal goes too.
pub async fn notice_lost_namespace(cx: &Context<'_>, job: &Job) -> Result<()> {
    let is_going = |cluster: &Object| cluster.is_terminating() && marks::deleted_with(cluster).is_none();
    match cx.seen_source().filter(|site| !site.survey.is_lost() && job.unit.clusters().any(is_going)) {
        Some(site) => site.notice_lost_namespace().await,
        None => Ok(()),
    }
}

pub async fn read_source(cx: &Context<'_>, job: &mut Job, look: Look) -> Result<()> {
    let (site, started) = (cx.source()?, begin(job, look));
    let view = site.viewer.view(&focus(cx, site, job, look)).await?;
    take_source(cx, job, view.clone(), &Plan::new(&view, cx.namespace, &[], &cx.pins));
    job.read_at = started;
    Ok(())
}

async fn read_target(cx: &Context<'_>, job: &mut Job) -> Result<()> {
    let target = cx.target()?;
    let (view, ()) = tokio::try_join!(all_copies(cx, target, job), target.site.notice_lost_namespace())?;
    take_target(cx, job, view);
    Ok(())
}

/// A view of the target with all that may be the unit's. To list the namespace for each would cost a fleet's drill
/// the square of its size. So a watch will do for copies that etcd has shown once, and that no one has unpaused since.
async fn all_copies(cx: &Context<'_>, target: &Target<'_>, job: &Job) -> Result<Arc<Snapshot>> {
    let site = &target.site;
    if job.has_only_idle_copies && site.api.replica(cx.namespace).is_some() {
        let mut focus = Focus { kinds: site.everything.kinds.clone(), ..Focus::on(&job.copies) };
        focus.labels.extend(job.record.clusters.keys().cloned());
        let view = target_view(target, &focus.cached()).await?;
        let is_idle = |name: &String| {
            let key = cx.key_of(name);
            let Some(now) = view.get(&key) else { return true };
            capi::is_paused(now)
                && job.target.get(&key).is_some_and(|before| before.generation() == now.generation())
        };
        if job.record.clusters.keys().all(is_idle) {
            return Ok(view);
        }
    }
    target_view(target, &site.everything).await
}

fn begin(job: &mut Job, look: Look) -> Instant {
    job.look = look;
    job.after_writes = None;
    job.seen.whole |= look == Look::Whole;
    if job.progress == Progress::Confirmed {
        job.progress = Progress::Begun;
    }
    Instant::now()
}

fn focus(cx: &Context, site: &Site, job: &Job, look: Look) -> Focus {
    job.focus(look, site.api.side, &site.everything.kinds, cx.seen_source().is_none())
}

fn take_source(cx: &Context, job: &mut Job, view: Arc<Snapshot>, plan: &Plan) {
    let mut unit = plan.unit(job.name());
    // Once someone has deleted its Cluster or its owner, nothing else ties it to the unit.
    if let Some(inventory) = &job.record.inventory
        && job.record.state == State::Committed
    {
        let known: HashSet<_> = unit.members.iter().map(|member| member.key.clone()).collect();
        let has_lost_cluster = unit.clusters().count() < job.record.clusters.len();
        let is_left_over = |object: &&Object| {
            object.is_terminating() || (has_lost_cluster && job.record.has_confirmed(object))
        };
        let left =
            inventory.members().iter().filter(|&key| !known.contains(key)).filter_map(|key| view.get(key));
        unit.members.extend(left.filter(is_left_over).cloned());
    }
    // The pause may have been lifted and set again between two looks.
    let is_edited =
        |before: &&Object| view.get(&before.key).is_some_and(|now| now.generation() != before.generation());
    let edited: Vec<_> = job.unit.clusters().filter(is_edited).map(|cluster| cluster.key.clone()).collect();
    if !edited.is_empty() {
        job.paused_at = Instant::now();
        job.changed = edited;
    }
    // With its Cluster out of view, another unit's object can pass for a shared one. So of
    // those that were not planned as shared, take only what this unit is seen to need.
    let needed = if unit.members.is_empty() { BTreeSet::new() } else { needs(&view, &unit.members) };
    let is_wanted = |object: &&Object| cx.pins.shared.contains(&object.key) || needed.contains(&object.key);
    job.shared = plan.shared_objects().filter(is_wanted).cloned().collect();
    job.unit = unit;
    job.source = view;
    job.seen.add(&Focus::on(job.unit.members.iter().chain(&job.shared)));
}

/// The objects of `view` that `members` name, are owned by, or use as a class.
pub fn needs(view: &Snapshot, members: &[Object]) -> BTreeSet<Key> {
    let classes = copies::classes_used_by(view, members.iter().filter(|member| member.is(CLUSTER)));
    let owners: HashSet<_> = members.iter().flat_map(Object::owners).map(|owner| owner.uid()).collect();
    let referred = members.iter().flat_map(Object::links).filter_map(|link| view.referent(&link.key));
    let names: Names = view.iter().collect();
    let referred =
        referred.chain(members.iter().flat_map(|member| names.guesses(member)).map(|guess| guess.referent));
    let owners = view.iter().filter(|object| owners.contains(object.uid()));
    classes.iter().chain(owners).chain(referred).map(|object| object.key.clone()).collect()
}

fn take_target(cx: &Context, job: &mut Job, mut view: Arc<Snapshot>) {
    let remarked: Vec<_> =
        job.record.clusters.keys().filter_map(|name| remarked_cluster(cx, job, &view, name)).collect();
    if !remarked.is_empty() {
        Arc::make_mut(&mut view).extend(remarked);
    }
    job.copies = copies::of_unit(&view, &cx.move_id, job.name(), |object| cx.header.spares(object));
    if cx.seen_target().is_some_and(|target| target.site.survey.is_lost()) {
        job.copies.extend(orphaned_copies(cx, job, &view));
    }
    job.target = view;
}

/// The deletion of a namespace takes owners first, and leaves the copies that have finalizers.
fn orphaned_copies(cx: &Context, job: &Job, view: &Snapshot) -> Vec<Object> {
    let recorded = job.record.inventory.iter().flat_map(|inventory| inventory.members());
    let mut keys: BTreeSet<_> = job.unit.members.iter().map(|member| &member.key).chain(recorded).collect();
    for copy in &job.copies {
        keys.remove(&copy.key);
    }
    let is_orphan = |object: &&Object| {
        object.is_terminating()
            && !object.is(CLUSTER)
            && object.annotation(marks::COPY).is_none()
            && !cx.header.spares(object)
    };
    keys.into_iter().filter_map(|key| view.get(key)).filter(is_orphan).cloned().collect()
}

/// A Cluster's copy with the marks that someone has wiped off it. Its generation shows that it
/// was never unpaused, so it has not been handed over.
fn remarked_cluster(cx: &Context, job: &Job, view: &Snapshot, name: &str) -> Option<Object> {
    let (recorded, copy) =
        (job.record.clusters.get(name)?, view.get(&Key::new(CLUSTER, cx.namespace, name))?);
    let is_untouched = recorded.copy_uid == copy.uid() && recorded.copy_generation == Some(copy.generation());
    let mut marks = json!({ marks::COPY: cx.move_id.unit(job.name()).as_str() });
    if !recorded.baseline.paused && !recorded.was_deleted && !marks::paused_by_us(copy) {
        let was = if recorded.pause_managers == Managers::default() { "unset" } else { "false" };
        marks[marks::PAUSED_FROM] = was.into();
    } else if copy.annotation(marks::COPY).is_some() || job.record.state == State::Committed {
        // A Cluster that its user has paused looks like this after its hand-over too.
        return None;
    }
    if !is_untouched || !capi::is_paused(copy) {
        return None;
    }
    Some(copy.patched(&json!({ "metadata": { "annotations": marks } })))
}

//! Turns the last reading of a unit into the facts that the decision table takes.

use std::collections::BTreeSet;

use super::context::{Context, Site};
use super::job::Job;
use super::renewal;
use crate::check::{Finding, wholeness};
use crate::journal::migration;
use crate::model::capi::{self, CLUSTER, MACHINE};
use crate::model::content::some_of;
use crate::model::marks::{self, Group};
use crate::model::rules::Trait;
use crate::model::{Key, Object, Snapshot};
use crate::protocol::stops::{self, Particulars};
use crate::protocol::unit::Stop;
use crate::protocol::{
    ClusterRecord, Completeness, Copies, Inventory, Left, Marks, Originals, Purpose, Reach, SourceCluster,
    Stage, State, TargetCluster, UnitFacts,
};

pub fn facts(cx: &Context, job: &Job) -> UnitFacts {
    UnitFacts {
        purpose: cx.header.purpose,
        source: cx.source.as_ref().map(|site| originals(site, job)),
        target: if job.sees_target {
            cx.target.as_ref().map(|target| copies(cx, &target.site, job))
        } else {
            Reach::Unreachable
        },
        progress: job.progress,
        fitness: job.fitness,
        waivers: cx.waivers(job.name()),
    }
}

/// What a stop says of this unit.
pub fn finding(cx: &Context, job: &Job, stop: Stop) -> Finding {
    let mut only_on_target: Vec<_> = only_on_target(cx, job).cloned().collect();
    if only_on_target.is_empty() {
        only_on_target.extend(job.copies.iter().map(|copy| copy.key.clone()));
    }
    let particulars = Particulars {
        lost_on_target: lost_on_target(cx, job),
        only_on_source: only_on_source(job).cloned().collect(),
        only_on_target,
    };
    let name = cx.session.recorder.full_name(job.name());
    stops::of_unit(stop, cx.header.purpose, &name, &cx.key_of(job.name()), &particulars)
}

fn originals(site: &Site, job: &Job) -> Originals {
    let cluster = |(name, recorded): (&String, &ClusterRecord)| match job
        .unit
        .clusters()
        .find(|cluster| &cluster.key.name == name)
    {
        None => SourceCluster::Absent,
        Some(cluster) if cluster.uid() != recorded.uid => SourceCluster::Namesake,
        Some(cluster) if !capi::is_paused(cluster) => SourceCluster::Running,
        Some(cluster) if cluster.is_terminating() || site.survey.is_lost() => SourceCluster::Terminating,
        Some(_) => SourceCluster::Paused,
    };
    let members = &job.unit.members;
    Originals {
        record: site.journal.stage(job.name()),
        cluster: job.record.clusters.iter().map(cluster).min().unwrap_or(SourceCluster::Absent),
        marks: marks_on(members, job.name()),
        left: if members.is_empty() {
            Left::Nothing
        } else if members.iter().all(goes_last) {
            Left::OnlyClusters
        } else {
            Left::Members
        },
        completeness: match &job.record.inventory {
            Some(inventory) if inventory.all().all(|key| has(&job.source, key)) => Completeness::Whole,
            Some(_) => Completeness::Lacking,
            None => Completeness::Unknown,
        },
        has_more: only_on_source(job).next().is_some(),
    }
}

/// The Clusters of a committed unit that someone else has deleted from the source. Ours are marked first and go last.
/// One that goes with its namespace was not deleted for its own sake.
pub fn deleted_by_others(cx: &Context, job: &Job) -> Vec<String> {
    if cx.header.retires || cx.seen_source().is_none_or(|source| source.survey.is_lost()) {
        return Vec::new();
    }
    let has_members =
        job.unit.members.iter().any(|member| !goes_last(member) && job.record.has_confirmed(member));
    let mut deleted = Vec::new();
    for name in job.record.clusters.keys() {
        let was_deleted = match job.unit.clusters().find(|cluster| &cluster.key.name == name) {
            Some(cluster) => cluster.is_terminating() && marks::deleted_with(cluster).is_none(),
            None => has_members || !job.record.deleting,
        };
        if was_deleted {
            deleted.push(name.clone());
        }
    }
    deleted
}

/// Controllers make a new binding for each Cluster that they see, so it is deleted with the Cluster.
pub fn goes_last(member: &Object) -> bool {
    member.is(CLUSTER) || member.has(Trait::MadeOnSight)
}

fn marks_on(members: &[Object], unit: &str) -> Marks {
    let is_ready = |member: &Object| {
        member.has(Trait::MadeOnSight) || marks::for_deletion(member, Group::Unit(unit)).is_none()
    };
    if members.iter().all(|member| marks::deleted_with(member) != Some(Group::Unit(unit))) {
        if members.iter().any(marks::has_any) { Marks::Pause } else { Marks::None }
    } else if members.iter().all(is_ready) {
        Marks::AllForDeletion
    } else {
        Marks::SomeForDeletion
    }
}

fn has(view: &Snapshot, key: &Key) -> bool {
    view.get(key).is_some_and(|object| !object.is_terminating())
}

fn only_on_source(job: &Job) -> impl Iterator<Item = &Key> {
    let is_new = |member: &&Object| match &job.record.inventory {
        Some(inventory) => !inventory.members().contains(&member.key),
        None => member.created() > job.record.newest.as_str(),
    };
    job.unit
        .members
        .iter()
        .filter(is_new)
        .map(|member| &member.key)
        .filter(|key| job.target.get(key).is_none())
}

fn only_on_target<'j>(cx: &Context, job: &'j Job) -> impl Iterator<Item = &'j Key> {
    let is_source_seen = cx.seen_source().is_some();
    let has_no_original = move |key: &&Key| match &job.record.inventory {
        _ if is_source_seen => job.source.get(key).is_none(),
        Some(inventory) => !inventory.members().contains(key),
        None => false,
    };
    job.copies
        .iter()
        .filter(|copy| !copy.has(Trait::MadeOnSight))
        .map(|copy| &copy.key)
        .filter(has_no_original)
}

fn copies(cx: &Context, site: &Site, job: &Job) -> Copies {
    let copy_of = |name: &str| {
        let copy = job.target.get(&Key::new(CLUSTER, cx.namespace, name));
        copy.filter(|copy| !copy.is_terminating() && !site.survey.is_lost())
    };
    let is_marked = |copy: &Object| cx.move_id.unit_of(copy) == Some(job.name());
    let cluster = |(name, recorded): (&String, &ClusterRecord)| match copy_of(name) {
        None => TargetCluster::Absent,
        Some(copy) if is_marked(copy) && capi::is_paused(copy) => TargetCluster::Paused,
        Some(copy) if is_marked(copy) => TargetCluster::Running,
        Some(copy) if copy.uid() == recorded.copy_uid => TargetCluster::HandedOver,
        Some(_) => TargetCluster::Namesake,
    };
    let is_edited = |(name, recorded): (&String, &ClusterRecord)| {
        copy_of(name)
            .is_some_and(|copy| is_marked(copy) && copy.generation() != recorded.copy_generation.unwrap_or(1))
    };
    let (record, clusters) = (site.journal.stage(job.name()), &job.record.clusters);
    let states: Vec<_> = clusters.iter().map(cluster).collect();
    let cluster = match states.iter().copied().min() {
        Some(_) if runs_only_in_part(cx, job, &states) => TargetCluster::Paused,
        first => first.unwrap_or(TargetCluster::Absent),
    };
    let is_running = matches!(cluster, TargetCluster::Running | TargetCluster::HandedOver);
    Copies {
        // The record of a standby's earlier copies says nothing of those that are wanted now.
        record: if !is_running && renewal::is_due(cx, job) { Stage::Unrecorded } else { record },
        cluster,
        exist: !job.copies.is_empty(),
        has_members: !job.copies.iter().all(goes_last),
        completeness: match job.record.objects {
            // Nothing asks, and a count would cost a fleet a plan for each unit that has moved.
            _ if is_running => Completeness::Unknown,
            0 => Completeness::Unknown,
            _ if lost_on_target(cx, job).is_some() => Completeness::Lacking,
            _ => Completeness::Whole,
        },
        has_more: only_on_target(cx, job).next().is_some(),
        may_have_run: clusters.iter().any(is_edited),
    }
}

/// Whether one Cluster of a committed unit runs, while another does not and may lack something. The
/// one that runs then vouches for nothing, and the unit is checked like a paused one.
fn runs_only_in_part(cx: &Context, job: &Job, states: &[TargetCluster]) -> bool {
    let has_any = |wanted: [TargetCluster; 2]| states.iter().any(|state| wanted.contains(state));
    let lacks_something = || match &job.record.inventory {
        Some(inventory) => !inventory.all().all(|key| has(&job.target, key)),
        None => states.contains(&TargetCluster::Absent) || lost_on_target(cx, job).is_some(),
    };
    job.record.state == State::Committed
        && has_any([TargetCluster::Running, TargetCluster::HandedOver])
        && has_any([TargetCluster::Paused, TargetCluster::Absent])
        && !cx.waivers(job.name()).whole_copy
        && lacks_something()
}

/// The Machines that are gone from a held restore, with all that only they own. The runbook has the operator
/// delete those whose servers are gone. A control plane left with none would start a new cluster.
pub fn removed_by_operator(cx: &Context, job: &Job) -> BTreeSet<Key> {
    if cx.header.purpose != Purpose::Restore || job.record.stage() != Stage::Confirmed {
        return BTreeSet::new();
    }
    let members = job.record.inventory.iter().flat_map(Inventory::members);
    let mut removed: BTreeSet<_> =
        members.filter(|key| key.is(MACHINE) && !has(&job.target, key)).cloned().collect();
    for cluster in job.unit.clusters() {
        let is_member = |machine: &&Object| {
            machine.is(MACHINE)
                && capi::cluster_name(machine) == Some(&cluster.key.name)
                && capi::is_in_control_plane(machine, cluster)
        };
        if job.target.iter().filter(is_member).all(Object::is_terminating) {
            removed
                .retain(|key| !job.unit.members.iter().filter(is_member).any(|machine| &machine.key == key));
        }
    }
    wholeness::with_dependents(removed, &job.unit.members)
}

/// What the target lacks, and the source cannot give it again.
fn lost_on_target(cx: &Context, job: &Job) -> Option<String> {
    if let Some(inventory) = &job.record.inventory {
        let removed = removed_by_operator(cx, job);
        let is_lost =
            |key: &&Key| !has(&job.target, key) && job.source.get(key).is_none() && !removed.contains(key);
        let lost: Vec<_> = inventory.all().filter(is_lost).collect();
        return (!lost.is_empty()).then(|| some_of(lost));
    }
    migration::lost_by_count(&job.record, &job.unit, (&job.source, &job.target), cx.namespace, &cx.pins)
}

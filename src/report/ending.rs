//! The last lines of a run: how it has ended, what that means for the Clusters, and what to type next.

use std::fmt::{Display, Formatter, Result};

use super::{ClusterReport, ClusterState, Course, Outcome, Report, Step, escape};
use crate::backup::Place;
use crate::model::Side;
use crate::model::content::{count, some_of};

pub struct Ending<'a>(pub &'a Report);

impl Display for Ending<'_> {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let report = self.0;
        match (report.outcome, report.command) {
            (_, "backups" | "load-images") | (Outcome::Done, "graph") => {}
            (Outcome::NothingToDo | Outcome::Done | Outcome::Stopped, "status") => self.status(f)?,
            (_, "status") if !report.work.is_empty() => self.status(f)?,
            (Outcome::NothingToDo, _) => self.nothing_to_do(f)?,
            (Outcome::Done, _) if report.dry_run => self.dry_run(f)?,
            (Outcome::Done, _) => self.done(f)?,
            (Outcome::Refused | Outcome::Failed, _) => self.failed(f)?,
            (Outcome::Stopped, _) if !report.unfinished => {
                writeln!(f, "Stopped: do not destroy either side yet.")?
            }
            (Outcome::Stopped, _) => self.stopped(f)?,
            (Outcome::Differs, _) => self.differs(f)?,
        }
        if !report.two_managers.is_empty() {
            writeln!(
                f,
                "On both sides: {}. The error above says what to do.",
                some_of(&report.two_managers)
            )?;
        }
        for step in &report.next_steps {
            writeln!(f, "\n{}:\n  {}", step.purpose, escape::line(&step.command))?;
        }
        Ok(())
    }
}

impl Ending<'_> {
    /// The names of the Clusters that pass `test`, unless there are none.
    fn names(&self, test: impl Fn(&ClusterReport) -> bool) -> Option<String> {
        let clusters = self.0.clusters.iter().filter(|cluster| test(cluster));
        Some(some_of(clusters.map(|cluster| self.0.name_of(cluster)))).filter(|names| !names.is_empty())
    }

    fn nothing_to_do(&self, f: &mut Formatter) -> Result {
        let Report { command, namespace, .. } = self.0;
        let place =
            if namespace.is_empty() { "any namespace".into() } else { format!("namespace {namespace}") };
        match *command {
            "status" | "abort" => writeln!(f, "There is no unfinished move, restore or backup in {place}.")?,
            "retire" => {
                writeln!(f, "Nothing to retire in {place}: the source has no Cluster that the target runs.")?
            }
            "restore" if self.0.brings_objects_back() => writeln!(
                f,
                "Nothing was created. If something is missing all the same, name it with --only."
            )?,
            _ => writeln!(f, "Nothing to move in {place}.")?,
        }
        for side in &self.0.unread {
            writeln!(f, "But the {side} could not be read, and may have one.")?;
        }
        self.other_namespaces(f)
    }

    fn other_namespaces(&self, f: &mut Formatter) -> Result {
        let what =
            if matches!(self.0.command, "status" | "abort") { "an unfinished move" } else { "Clusters" };
        match self.0.other_namespaces.as_slice() {
            [] => Ok(()),
            others => writeln!(f, "These namespaces have {what}: {}. Choose one with -n.", some_of(others)),
        }
    }

    fn status(&self, f: &mut Formatter) -> Result {
        let report = self.0;
        report.work.iter().try_for_each(|work| work.fmt(f))?;
        if report.work.is_empty() {
            self.nothing_to_do(f)?;
        }
        for (side, name) in &report.fences {
            writeln!(f, "The {side} has the admission policy {name}, which the next move or abort removes.")?;
        }
        let is_past =
            |cluster: &ClusterReport| cluster.on_abort == Some(Course::Finish) && !cluster.is_restored();
        self.names(is_past).iter().try_for_each(|names| {
            writeln!(f, "Past the point of no return, so `abort` would finish and not undo: {names}.")
        })?;
        if report.work.iter().all(|work| work.is_alive() || work.standby) {
            Ok(())
        } else {
            self.left_paused(f)
        }
    }

    fn dry_run(&self, f: &mut Formatter) -> Result {
        if self.0.servers.contains_key(&Side::Target) || self.0.command == "backup" {
            return writeln!(f, "Dry run: nothing stands in the way, and nothing was written.");
        }
        let checked = if self.0.command == "restore" { "in the backup" } else { "on the source" };
        writeln!(f, "Dry run: nothing stands in the way {checked}, and nothing was written.")?;
        writeln!(f, "No target was checked: give --to for that.")
    }

    fn done(&self, f: &mut Formatter) -> Result {
        let report = self.0;
        let (moved, seconds) = (report.at(Step::Moved).count(), report.seconds);
        match report.command {
            "verify" => writeln!(f, "The verification found no difference."),
            "drill" => writeln!(f, "The drill found no difference, and removed all that it made."),
            "backup" => self.written(f),
            "abort" => {
                let undone = count(report.at(Step::Undone).count(), "Cluster");
                writeln!(f, "Aborted: {undone} undone, {moved} finished.")
            }
            "retire" => {
                writeln!(f, "Removed {} from the source. No server was touched.", count(moved, "Cluster"))
            }
            "restore" if report.command_line.has("follow") => {
                writeln!(f, "The standby has stopped. Copies that no failover has taken stay paused.")
            }
            "restore" if report.brings_objects_back() => {
                writeln!(f, "Created {}.", count(report.created.len(), "object"))
            }
            "restore" if report.held => {
                writeln!(
                    f,
                    "Restored {}, and left paused as --hold asks.",
                    count(report.at(Step::Held).count(), "Cluster")
                )?;
                let running = self.names(|cluster| cluster.step == Step::Moved);
                running.iter().try_for_each(|names| {
                    writeln!(f, "Unpaused by an earlier run, and left running: {names}.")
                })
            }
            "restore" => writeln!(f, "Restored {} in {seconds:.1} s.", count(moved, "Cluster")),
            _ => {
                let (shared, kept) =
                    report.plan.as_ref().map_or((0, 0), |plan| (plan.shared.len(), plan.kept().count()));
                let with = Some(shared - kept)
                    .filter(|&moved| moved > 0)
                    .map(|moved| format!(" and {}", count(moved, "shared object")));
                writeln!(
                    f,
                    "Moved {}{} in {seconds:.1} s.",
                    count(moved, "Cluster"),
                    with.unwrap_or_default()
                )?;
                if kept > 0 {
                    writeln!(f, "Copied, and kept on the source too: {}.", count(kept, "shared object"))?;
                }
                Ok(())
            }
        }
    }

    fn written(&self, f: &mut Formatter) -> Result {
        let Some(backup) = &self.0.backup else { return Ok(()) };
        let what = backup.generation.as_ref().map_or("the backup".into(), |id| format!("generation {id}"));
        let place = if backup.place == Place::Stream.to_string() { "stdout" } else { &backup.place };
        writeln!(f, "Wrote {what} to {place} in {:.1} s.", self.0.seconds)?;
        backup.gaps.iter().try_for_each(|gap| writeln!(f, "But {gap}."))
    }

    fn failed(&self, f: &mut Formatter) -> Result {
        let report = self.0;
        let (moved, all) = (report.at(Step::Moved).count(), count(report.clusters.len(), "Cluster"));
        let is_untouched = report.clusters.iter().all(|cluster| cluster.step == Step::NotStarted);
        match report.command {
            "backup" if report.backup.is_some() => return self.written(f),
            _ if report.outcome == Outcome::Refused && report.errors().next().is_some() => {
                write!(f, "Refused, with {}.", count(report.errors().count(), "error"))?;
            }
            _ if report.outcome == Outcome::Refused => write!(f, "Refused.")?,
            "status" | "graph" => return Ok(()),
            _ => write!(f, "The {} has failed.", report.noun())?,
        }
        match report.command {
            "backup" if !report.command_line.has("follow") => {
                writeln!(f, " No backup was written, and it has left no Cluster paused.")?
            }
            "backup" | "verify" | "drill" | "status" | "graph" => writeln!(f)?,
            "retire" => writeln!(f, " Removed {} from the source.", count(moved, "Cluster"))?,
            "restore" if report.brings_objects_back() && !report.dry_run => {
                writeln!(f, " It has created {}.", count(report.created.len(), "object"))?
            }
            _ if is_untouched => writeln!(f, " This run has not moved or paused any Cluster.")?,
            "restore" => writeln!(f, " Restored {moved} of {all}.")?,
            _ => {
                writeln!(f, " Moved {moved} of {all}.")?;
                let back = self.names(|cluster| cluster.step != Step::Moved);
                back.iter().try_for_each(|names| writeln!(f, "On the source as before: {names}."))?;
            }
        }
        self.other_namespaces(f)
    }

    fn stopped(&self, f: &mut Formatter) -> Result {
        let report = self.0;
        if report.command_line.has("local") {
            return writeln!(f, "The drill was cut short. It has written only to its own throwaway servers.");
        }
        writeln!(f, "Stopped midway: the {} is not finished.", report.noun())?;
        let is_unseen = |cluster: &ClusterReport| {
            cluster.step == Step::NotStarted && cluster.on_target == Some(ClusterState::Unknown)
        };
        if report.clusters.is_empty() || report.clusters.iter().any(is_unseen) {
            writeln!(f, "This run did not get to see all of its Clusters. Some may be paused.")?;
        }
        self.left_paused(f)
    }

    fn left_paused(&self, f: &mut Formatter) -> Result {
        if let Some(names) = self.names(ClusterReport::is_left_paused) {
            writeln!(
                f,
                "Still paused: {names}. The servers keep running, but nothing repairs or scales them."
            )?;
        }
        if let Some(names) = self.names(|cluster| cluster.step == Step::TakeOver) {
            writeln!(
                f,
                "Unpaused on the target, whose controllers have yet to show that they run it: {names}."
            )?;
        }
        if let Some(names) =
            self.names(|cluster| cluster.step == Step::TakeOver && cluster.health_checks_paused)
        {
            writeln!(
                f,
                "The MachineHealthChecks of {names} stay paused until this is finished, so no failed Machine is replaced."
            )?;
        }
        Ok(())
    }

    fn differs(&self, f: &mut Formatter) -> Result {
        let report = self.0;
        let is_complete = report.at(Step::NotStarted).next().is_none();
        match report.command {
            "drill" => writeln!(f, "The drill found a difference, and removed all that it made."),
            "verify" => writeln!(f, "The verification found a difference. It has changed nothing."),
            noun => {
                writeln!(f, "The check afterwards found a difference.")?;
                if is_complete {
                    writeln!(f, "The {noun} itself is complete: do not run it again.")
                } else {
                    writeln!(f, "The Clusters that were not started run on the source as before.")
                }
            }
        }
    }
}

//! The report for a person. Findings and errors have already gone to stderr.

use std::collections::BTreeSet;
use std::fmt::{Display, Formatter, Result};
use std::time::Duration;

use super::{ClusterReport, Outcome, PlanReport, PlannedObject, Report, Step};
use crate::model::content::some_of;
use crate::plan::Rule;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if let Some(plan) = self.plan.as_ref().filter(|_| self.dry_run) {
            plan.fmt(f)?;
        }
        if let Some(graph) = &self.graph {
            return graph.fmt(f);
        }
        if self.command == "backups" {
            self.repository.fmt(f)?;
            return self.repository.pruning(f, self.dry_run);
        }
        super::images::table(f, &self.images)?;
        self.table(f)?;
        self.saved(f)?;
        self.nodes(f)?;
        self.verifications(f)?;
        for (side, holder) in &self.lock_holders {
            writeln!(f, "The lock on the {side} names {holder}.")?;
        }
        for (side, name) in &self.fences {
            writeln!(
                f,
                "The {side} has the fence {name}, an admission policy that the next move or abort removes."
            )?;
        }
        self.verdict(f)
    }
}

impl Report {
    fn table(&self, f: &mut Formatter) -> Result {
        let clusters = &self.clusters;
        let name = |row: &ClusterReport| {
            if self.namespace.is_empty() {
                format!("{}/{}", row.namespace, row.name)
            } else {
                row.name.clone()
            }
        };
        let Some(width) = clusters.iter().map(|cluster| name(cluster).len().max("CLUSTER".len())).max()
        else {
            return Ok(());
        };
        let foresees = clusters.iter().any(|cluster| cluster.next.is_some());
        let last = |paused: &str, next: &str, on_abort: &str| {
            if foresees { format!("{paused:11}  {next:8}  {on_abort}") } else { paused.into() }
        };
        writeln!(
            f,
            "{:width$}  {:11}  {:8}  {:>7}  {}",
            "CLUSTER",
            "STEP",
            "LIVES ON",
            "OBJECTS",
            last("PAUSED", "ON RERUN", "ON ABORT")
        )?;
        for cluster in clusters {
            let paused: String = match cluster.paused_seconds {
                _ if cluster.paused_by_user => "by its user".into(),
                Some(seconds) => format!("{seconds:.1} s"),
                None if cluster.step == Step::Held => "still".into(),
                None if cluster.step.is_at_rest() || cluster.step == Step::TakeOver => "-".into(),
                None => "still".into(),
            };
            let [next, on_abort] = [cluster.next, cluster.on_abort]
                .map(|course| course.map_or("-".into(), |course| course.to_string()));
            let paused = last(&paused, &next, &on_abort);
            let (step, side) = (cluster.step.to_string(), cluster.location.to_string());
            writeln!(f, "{:width$}  {step:11}  {side:8}  {:>7}  {paused}", name(cluster), cluster.objects)?;
        }
        Ok(())
    }

    fn saved(&self, f: &mut Formatter) -> Result {
        if let Some(backup) = &self.backup {
            let (objects, clusters) = (count(backup.objects, "object"), count(backup.clusters, "Cluster"));
            let age =
                backup.age_seconds.map(|age| format!(", and is {} old", rounded(age))).unwrap_or_default();
            writeln!(f, "The backup holds {clusters} and {objects}{age}.")?;
            if self.dry_run && !backup.providers.is_empty() {
                let providers = backup
                    .providers
                    .iter()
                    .map(|own| format!("{} ({}) {}", own.name, own.r#type, own.version));
                writeln!(f, "Its providers: {}.", providers.collect::<Vec<_>>().join(", ").escape_debug())?;
            }
        }
        self.repository.pruning(f, false)?;
        let Some(drill) = &self.drill else { return Ok(()) };
        writeln!(f, "Restored {} in {:.1} s.", count(drill.compared, "object"), drill.restore_seconds)?;
        if !drill.dry_run_only.is_empty() {
            writeln!(f, "Only sent as a dry run, since they would act: {}.", some_of(&drill.dry_run_only))?;
        }
        writeln!(f, "This drill does not prove:")?;
        drill.not_proven.iter().try_for_each(|limit| writeln!(f, "  that {limit}"))?;
        let soon = drill.certificates.iter().filter(|certificate| certificate.expires_soon);
        soon.filter_map(|c| Some((c, c.not_after?)))
            .try_for_each(|(c, at)| writeln!(f, "{} {} expires at {at}.", c.secret, c.field))
    }

    fn nodes(&self, f: &mut Formatter) -> Result {
        for found in &self.nodes {
            let (cluster, matched) = (&found.cluster, count(found.matched, "Node"));
            let (nodes, machines) = (found.nodes_without_machine.len(), found.machines_without_node.len());
            match (&found.not_checked, nodes + machines) {
                (Some(_), _) => writeln!(f, "{cluster}: its Nodes were not checked.")?,
                (None, 0) => writeln!(f, "{cluster}: its Machines match its {matched}.")?,
                (None, _) => {
                    let (nodes, machines) = (count(nodes, "Node"), count(machines, "Machine"));
                    writeln!(
                        f,
                        "{cluster}: {matched} matched, {nodes} without a Machine, {machines} without a Node."
                    )?;
                }
            }
        }
        Ok(())
    }

    fn verifications(&self, f: &mut Formatter) -> Result {
        let checks: BTreeSet<_> = self.verified.iter().map(|row| row.check).collect();
        for check in checks {
            let (passed, failed): (Vec<_>, Vec<_>) = self
                .verified
                .iter()
                .filter(|row| row.check == check)
                .partition(|row| row.failures.is_empty());
            writeln!(f, "{check}: {} passed, {} failed", passed.len(), failed.len())?;
            failed.iter().flat_map(|row| &row.failures).try_for_each(|failure| writeln!(f, "  {failure}"))?;
        }
        Ok(())
    }

    fn verdict(&self, f: &mut Formatter) -> Result {
        let namespace = if self.namespace.is_empty() {
            "any namespace".into()
        } else {
            format!("namespace {}", self.namespace)
        };
        let at = |step| self.clusters.iter().filter(|cluster| cluster.step == step).count();
        let (moved, errors) =
            (at(Step::Moved), self.findings.iter().filter(|finding| finding.blocks()).count());
        let others = self.other_namespaces.join(", ");
        match (self.outcome, self.command) {
            (Outcome::NothingToDo, command) => {
                let (nothing, elsewhere) = match command {
                    "status" | "abort" => ("No move is under way", "These have one"),
                    _ => ("Nothing to move", "These hold Clusters"),
                };
                match others.is_empty() {
                    true => writeln!(f, "{nothing} in {namespace}."),
                    false => {
                        writeln!(f, "{nothing} in {namespace}. {elsewhere}: {others}. Choose one with -n.")
                    }
                }
            }
            (Outcome::Differs, "drill") => {
                writeln!(f, "The drill found a difference, and removed all that it made.")
            }
            (Outcome::Differs, _) => writeln!(f, "The verification found a difference."),
            (Outcome::Done, "verify") => writeln!(f, "The verification found no difference."),
            (_, "load-images") => Ok(()),
            (Outcome::Done, "status") => {
                writeln!(f, "A move in {namespace} is under way, or has stopped midway.")
            }
            (Outcome::Done, "abort") => {
                writeln!(f, "Aborted: {} undone, {moved} finished.", count(at(Step::Undone), "Cluster"))
            }
            (Outcome::Done, _) if self.dry_run => {
                writeln!(f, "Dry run: nothing stands in the way, and nothing was written.")
            }
            (Outcome::Done, "drill") => {
                writeln!(f, "The drill found no difference, and removed all that it made.")
            }
            (Outcome::Done | Outcome::Failed, "backup") => self.backup.iter().try_for_each(|backup| {
                let what =
                    backup.generation.as_ref().map_or("it".into(), |id| format!("it as generation {id}"));
                writeln!(f, "Wrote {what} to {} in {:.1} s.", backup.place, self.seconds)?;
                backup.gaps.iter().try_for_each(|gap| writeln!(f, "But {gap}."))
            }),
            (Outcome::Done, "restore") if self.held => {
                writeln!(
                    f,
                    "Held {} paused{}. The same command without --hold activates, and `abort` removes.",
                    count(at(Step::Held), "Cluster"),
                    if moved == 0 {
                        String::new()
                    } else {
                        format!("; {moved} that an earlier run unpaused stay running")
                    }
                )
            }
            (Outcome::Done, "restore") => {
                writeln!(f, "Restored {} in {:.1} s.", count(moved, "Cluster"), self.seconds)
            }
            (Outcome::Done, _) => {
                let shared = self.plan.iter().flat_map(|plan| &plan.shared);
                let kept = shared.clone().filter(|object| object.kept.is_some()).count();
                let kept =
                    if kept == 0 { String::new() } else { format!(" ({kept} also kept on the source)") };
                let (clusters, shared) = (count(moved, "Cluster"), count(shared.count(), "shared object"));
                writeln!(f, "Moved {clusters} and {shared}{kept} in {:.1} s.", self.seconds)
            }
            (Outcome::Refused, _) if errors > 0 => {
                writeln!(
                    f,
                    "Refused, with {}.{}",
                    count(errors, "error"),
                    if moved == 0 { " Nothing was changed." } else { "" }
                )
            }
            (Outcome::Failed, "move" | "pivot") if !self.clusters.is_empty() => {
                writeln!(
                    f,
                    "Moved {moved} of {}. Each is whole on the side shown.",
                    count(self.clusters.len(), "Cluster")
                )
            }
            (Outcome::Refused | Outcome::Failed, _) => Ok(()),
            (Outcome::Stopped, "restore") if at(Step::Held) > 0 => {
                let held = self.clusters.iter().filter(|cluster| cluster.step == Step::Held);
                let held = some_of(held.map(|cluster| format!("{}/{}", cluster.namespace, cluster.name)));
                writeln!(
                    f,
                    "Restored, but still paused: {held}. Put right what the errors name, and run the same command again."
                )
            }
            (Outcome::Stopped, _) => {
                writeln!(
                    f,
                    "Stopped midway. Run the same command again, or `capi-move abort` with the same flags."
                )
            }
        }
    }
}

/// To the minute, once it is more than one.
pub fn rounded(seconds: u64) -> impl Display {
    humantime::format_duration(Duration::from_secs(if seconds < 60 { seconds } else { seconds / 60 * 60 }))
}

/// A table whose cells may be anyone's text.
pub(super) fn columns<const N: usize>(
    f: &mut Formatter,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result {
    let rows = rows.map(|row| row.map(|cell| cell.replace(char::is_control, "\u{fffd}")));
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    // The formatter takes no width beyond 65,535.
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(200)).max().unwrap_or(0)
    });
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl Display for PlanReport {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if !self.shared.is_empty() {
            writeln!(f, "Shared, copied first and removed last ({}):", count(self.shared.len(), "object"))?;
            self.shared.iter().try_for_each(|object| object.fmt(f))?;
        }
        for unit in &self.units {
            writeln!(
                f,
                "Cluster {} ({}):",
                unit.clusters.join(" with "),
                count(unit.objects.len(), "object")
            )?;
            unit.objects.iter().try_for_each(|object| object.fmt(f))?;
        }
        Ok(())
    }
}

impl Display for PlannedObject {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let Self { key, kept, cause } = self;
        match kept {
            Some(reason) => writeln!(f, "  copy  {key}  (kept: {reason})\n          {cause}"),
            None if matches!(cause.rule, Rule::Cluster | Rule::Owned) => writeln!(f, "  move  {key}"),
            None => writeln!(f, "  move  {key}  ({cause})"),
        }
    }
}

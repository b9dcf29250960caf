//! The report for a person, up to its [ending](super::Ending). Findings and errors go to stderr.

use std::collections::BTreeSet;
use std::fmt::{Display, Formatter, Result};
use std::time::Duration;

use super::{Report, clusters, escape, images};
use crate::check::Check;
use crate::model::Side;
use crate::model::content::{count, some_of};

#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// That of the terminal, if it is shown on one.
    pub width: Option<usize>,
    pub lists_objects: bool,
}

pub struct Body<'a> {
    pub report: &'a Report,
    pub layout: Layout,
}

impl Display for Body<'_> {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let Self { report, layout } = *self;
        if let Some(graph) = &report.graph {
            return graph.show(f, layout.width);
        }
        if report.command == "backups" {
            report.repository.fmt(f)?;
            return report.repository.pruning(f, report.dry_run);
        }
        for &side in report.servers.keys() {
            let title = if side == Side::Source { "Source" } else { "Target" };
            writeln!(f, "{title}: {}", report.server(side))?;
        }
        match &report.plan {
            Some(plan) if report.dry_run => plan.show(f, report.command, layout)?,
            Some(plan) => plan.show_outside(f)?,
            None => {}
        }
        images::table(f, &report.images)?;
        clusters::table(f, report)?;
        let created = report
            .created
            .iter()
            .map(|row| [row.object.to_string(), row.generation.clone().unwrap_or_default()]);
        columns(f, [if report.dry_run { "WOULD CREATE" } else { "CREATED" }, "FROM GENERATION"], created)?;
        report.saved(f)?;
        report.nodes(f)?;
        report.verifications(f)
    }
}

impl Report {
    /// Its address, and the context that led there.
    pub(super) fn server(&self, side: Side) -> String {
        let address = self.servers.get(&side).cloned().unwrap_or_default();
        self.contexts
            .get(&side)
            .map_or(address.clone(), |name| format!("{address} (context {})", escape::line(name)))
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
        let (clusters, objects) = (count(drill.clusters, "Cluster"), count(drill.compared, "object"));
        let seconds = drill.restore_seconds;
        if self.verified.iter().any(|row| row.check == Check::Restored && !row.failures.is_empty()) {
            writeln!(f, "The drill tried to restore {clusters} and {objects}, for {seconds:.1} s.")?;
        } else {
            writeln!(f, "The drill restored {clusters} and {objects} in {seconds:.1} s.")?;
        }
        if !drill.dry_run_only.is_empty() {
            writeln!(
                f,
                "These were only sent as a dry run, since a controller would act on them even while paused: {}.",
                some_of(&drill.dry_run_only)
            )?;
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
            failed
                .iter()
                .flat_map(|row| &row.failures)
                .try_for_each(|failure| writeln!(f, "  {}", escape::line(failure)))?;
        }
        Ok(())
    }
}

/// To the minute, once it is more than one.
pub fn rounded(seconds: u64) -> impl Display {
    humantime::format_duration(Duration::from_secs(if seconds < 60 { seconds } else { seconds / 60 * 60 }))
}

/// A table whose cells may be anyone's text. A column with nothing in it is left out.
pub(super) fn columns<const N: usize>(
    f: &mut Formatter,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result {
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape::line(&cell))).collect();
    if rows.is_empty() {
        return Ok(());
    }
    // The formatter takes no width beyond 65,535.
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count().min(200)).max().filter(|&most| most > 0)
    };
    let shown: Vec<_> =
        (0..N).filter_map(|column| Some((column, width(column)?.max(titles[column].len())))).collect();
    for row in [&titles.map(String::from)].into_iter().chain(&rows) {
        let line: String = shown.iter().map(|&(column, width)| format!("{:width$}  ", row[column])).collect();
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}

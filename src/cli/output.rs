//! Puts a finished report where it was asked for.

use std::io::{self, ErrorKind, Write, stderr, stdout};

use anyhow::{Context, Result};

use crate::backup::Place;
use crate::flags::repository::Backups;
use crate::flags::{Command, Drill, Format, Options};
use crate::report::graph::Style;
use crate::report::text::{Body, Layout};
use crate::report::{Ending, Report, escape, html, junit, log};

pub fn format(command: &Command, options: &Options) -> Format {
    match command {
        Command::Graph(graph) if graph.format == Style::Json => Format::Json,
        _ => options.output,
    }
}

/// A dry run's findings would scroll away above its plan.
pub fn has_findings_last(command: &Command, options: &Options) -> bool {
    options.dry_run && format(command, options) == Format::Text
}

pub fn report(report: &Report, command: &Command, options: &Options) -> Result<()> {
    let print = |text: &str| match command {
        Command::Backup(backup) if backup.place == Some(Place::Stream) => write(stderr(), text),
        Command::Backups(Backups::Export { place: Place::Stream }) => write(stderr(), text),
        _ => write(stdout(), text),
    };
    let printed = match format(command, options) {
        Format::Text => {
            let width = console::Term::stdout().size_checked().map(|(_, columns)| columns.into());
            let body = Body { report, layout: Layout { width, lists_objects: options.verbosity > 0 } };
            let printed = print(&escape::text(&body.to_string()));
            if has_findings_last(command, options) {
                for finding in report.findings.iter().rev() {
                    log::finding(finding);
                }
            }
            printed.and_then(|()| print(&escape::text(&Ending(report).to_string())))
        }
        Format::Json => print(&escape::json(&format!("{:#}\n", serde_json::json!(report)))),
        Format::Junit => print(&junit::render(report)),
    };
    if let Command::Drill(Drill { report: Some(path), .. }) = command {
        std::fs::write(path, escape::text(&html::render(report)))
            .with_context(|| format!("cannot write the report to {}", path.display()))?;
    }
    let outcome = serde_json::json!(report.outcome);
    printed.with_context(|| {
        format!("cannot write the result of `{}`, whose outcome is {outcome}", report.command)
    })
}

/// A reader that has seen enough and left, as `head` does, is no failure.
pub fn write(mut place: impl Write, text: &str) -> io::Result<()> {
    match place.write_all(text.as_bytes()).and_then(|()| place.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

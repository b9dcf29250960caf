//! Parses the command line, runs a command until it ends or is stopped, and prints its report.

mod manual;
mod usage;

use std::future::ready;
use std::io::{Write, stderr, stdout};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use futures::FutureExt;
use indicatif::MultiProgress;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use crate::backup::Place;
use crate::commands;
use crate::execute::{Scheduler, Session, Settings};
use crate::flags::{Cli, Command, Drill, Format, Options};
use crate::journal::lock::Locks;
use crate::protocol::ending::Standing;
use crate::report::graph::Style;
use crate::report::{Outcome, Recorder, html, junit, log};

pub async fn run() -> ExitCode {
    let Cli { command, options } = Cli::parse();
    let command = usage::command(command, &options)
        .unwrap_or_else(|mistake| Cli::command().error(ErrorKind::ArgumentConflict, mistake).exit());
    if let Some(printed) = manual::print(&command) {
        return printed.map_or_else(
            |error| {
                let _ = writeln!(stderr(), "error: {error:#}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        );
    }
    let bars = MultiProgress::new();
    log::start(&bars, options.verbosity);

    let recorder = Recorder::new(command.name(), bars);
    recorder.edit(|report| report.dry_run = options.dry_run);
    let report = match options.scope.table() {
        Ok(table) => {
            let (settings, locks) = (settings(&command, &options), Locks::new(options.limits.lock_term));
            let scheduler = Scheduler::new(settings.max_paused);
            let session = Session {
                settings,
                table,
                recorder,
                locks,
                ledger: Arc::default(),
                stop: CancellationToken::new(),
                workloads: Mutex::default(),
                has_recorded: Arc::default(),
                scheduler: Arc::new(scheduler),
                neighbours: None,
                opening: Mutex::default(),
            };
            let result = supervise(&command, &options, &session).await;
            session.recorder.finish(result, session.ledger.standing())
        }
        Err(error) => recorder.finish(Err(error), Standing::AtRest),
    };
    let format = match &command {
        Command::Graph(graph) if graph.format == Style::Json => Format::Json,
        _ => options.output,
    };
    let mut out: Box<dyn Write> = match &command {
        Command::Backup(backup) if backup.place == Some(Place::Stream) => Box::new(stderr()),
        _ => Box::new(stdout()),
    };
    // The exit code tells of the move, whether or not anyone reads stdout.
    let _ = match format {
        Format::Text => write!(out, "{report}"),
        Format::Json => writeln!(out, "{:#}", serde_json::json!(report)),
        Format::Junit => write!(out, "{}", junit::render(&report)),
    };
    let code = report.outcome.exit_code();
    if let Command::Drill(Drill { report: Some(path), .. }) = &command
        && let Err(error) = std::fs::write(path, html::render(&report))
    {
        error!("cannot write the report to {}: {error}", path.display());
        return ExitCode::from(code.max(1));
    }
    ExitCode::from(code)
}

fn settings(command: &Command, options: &Options) -> Settings {
    let (limits, take_over) = (&options.limits, &options.take_over);
    let (stable_for, observe, provider_timeout) = match command {
        Command::Pivot(pivot) => (Duration::from_secs(5), Duration::from_secs(30), pivot.provider_timeout),
        _ => (Duration::from_millis(400), Duration::ZERO, Duration::ZERO),
    };
    Settings {
        max_paused: limits.max_paused.get().into(),
        max_failures: limits.max_failures.map(NonZeroUsize::get),
        has_canary: take_over.canary.is_some(),
        pause_timeout: limits.pause_timeout,
        block_timeout: limits.block_move_timeout,
        grace_period: limits.grace_period,
        skipped: crate::check::Skips(options.skip_check.clone()),
        wait_ready: limits.wait_ready,
        stable_for: limits.stable_for.unwrap_or(stable_for),
        provider_timeout,
        wait: (take_over.wait || take_over.no_wait || take_over.canary.is_some())
            .then_some(take_over.wait || !take_over.no_wait),
        take_over_timeout: take_over.take_over_timeout,
        observe: take_over.observe.unwrap_or(observe),
        record: take_over.record.clone(),
        all_namespaces: options.scope.all_namespaces,
        only_reads: options.dry_run || matches!(command, Command::Status | Command::Backups(_)),
        target_kubectl: options.target_kubectl(),
    }
}

/// Runs a command until it ends, its lock is lost, or a signal's grace period is over.
async fn supervise(command: &Command, options: &Options, session: &Session) -> Result<Outcome> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let shutdown = async {
        signalled().await;
        let ending = match command {
            Command::Backup(backup) if backup.follow => "the last changes will be stored first",
            _ => "committed Clusters are finished and the others undone",
        };
        warn!("stopping: {ending}; a second signal exits at once");
        session.stop.cancel();
        match timeout(options.limits.grace_period, signalled()).await {
            Ok(()) => anyhow!("stopped at once by a second signal"),
            Err(_) => anyhow!("the grace period is over"),
        }
    };
    let work = async {
        let running = match command {
            Command::Move => commands::move_scope(options, session).boxed_local(),
            Command::Status => commands::status(options, session).boxed_local(),
            Command::Abort => commands::abort(options, session).boxed_local(),
            Command::Graph(graph) => commands::graph(graph, options, session).boxed_local(),
            Command::Pivot(pivot) => commands::pivot(pivot, options, session).boxed_local(),
            Command::Verify(verify) => commands::verify(verify, options, session).boxed_local(),
            Command::Backup(backup) => commands::backup(backup, options, session).boxed_local(),
            Command::Backups(backups) => commands::backups(backups, options, session).boxed_local(),
            Command::Restore(restore) => commands::restore(restore, options, session).boxed_local(),
            Command::Drill(drill) => commands::drill(drill, options, session).boxed_local(),
            Command::Completions { .. } | Command::Manual(_) => ready(Ok(Outcome::Done)).boxed_local(),
            Command::LoadImages(wanted) => commands::load_images(wanted, options, session).boxed_local(),
        };
        let result = running.await;
        session.locks.release_both().await;
        result
    };
    tokio::select! {
        result = Box::pin(work) => result,
        error = shutdown => Err(error),
        error = session.locks.lost() => Err(error),
    }
}

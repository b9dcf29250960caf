//! Parses the command line, runs a command until it ends or is stopped, and prints its report.

pub mod args;
pub mod images;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use args::{Cli, Command, Format, Options};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use indicatif::MultiProgress;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::api::Side;
use crate::commands;
use crate::execute::{Session, Settings};
use crate::journal::lock::Locks;
use crate::report::{Outcome, Recorder, log};

pub async fn run() -> ExitCode {
    let Cli { command, options } = Cli::parse();
    let command = command.unwrap_or_default();
    if let Some(mistake) = misuse(&command, &options) {
        Cli::command().error(ErrorKind::ArgumentConflict, mistake).exit();
    }
    let bars = MultiProgress::new();
    log::start(&bars, options.verbosity);

    let session = session(&command, &options, bars);
    let report = session.recorder.finish(supervise(&command, &options, &session).await);
    // The exit code tells of the move, whether or not anyone reads stdout.
    let _ = match options.output {
        Format::Text => write!(stdout(), "{report}"),
        Format::Json => writeln!(stdout(), "{:#}", serde_json::json!(report)),
    };
    ExitCode::from(report.outcome.exit_code())
}

fn misuse(command: &Command, options: &Options) -> Option<&'static str> {
    match command {
        Command::Move if !options.has_target() && !options.dry_run => {
            Some("a move needs a target: give --to, or --dry-run")
        }
        Command::Abort if options.dry_run => {
            Some("abort has no dry run; `status` shows what it would act on")
        }
        _ => None,
    }
}

fn session(command: &Command, options: &Options, bars: MultiProgress) -> Session {
    let limits = &options.limits;
    let settings = Settings {
        max_paused: limits.max_paused.get().into(),
        pause_timeout: limits.pause_timeout,
        block_timeout: limits.block_move_timeout,
        grace_period: limits.grace_period,
        skipped: options.skip_check.clone(),
    };
    let recorder = Recorder::new(command.name(), bars);
    recorder.edit(|report| report.dry_run = options.dry_run);
    Session { settings, recorder, locks: Locks::new(limits.lock_term), stop: CancellationToken::new() }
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
        warn!(
            "stopping: committed Clusters are finished and the others undone; a second signal exits at once"
        );
        session.stop.cancel();
        match timeout(options.limits.grace_period, signalled()).await {
            Ok(()) => anyhow!("stopped at once by a second signal"),
            Err(_) => anyhow!("the grace period is over"),
        }
    };
    let work = async {
        let result = match command {
            Command::Move => commands::move_namespace(options, session).await,
            Command::Status => commands::status(options, session).await,
            Command::Abort => commands::abort(options, session).await,
            Command::LoadImages(wanted) => commands::load_images(wanted, options, session).await,
        };
        tokio::join!(session.locks.release(Side::Source), session.locks.release(Side::Target));
        result
    };
    tokio::select! {
        result = Box::pin(work) => result,
        error = shutdown => Err(error),
        () = session.locks.lost() => Err(anyhow!("this run has lost its lock to another, and has stopped writing")),
    }
}

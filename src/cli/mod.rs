//! Parses the command line, runs a command until it ends or is stopped, and prints its report.

mod environment;
mod help;
mod manual;
mod misuse;
mod output;
#[cfg(test)]
mod tests;
pub mod usage;
mod word_order;

use std::future::ready;
use std::io::stdout;
use std::num::{NonZeroU16, NonZeroUsize};
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tracing::{error, warn};

use self::usage::Request;
use crate::command_line::CommandLine;
use crate::commands;
use crate::execute::{Session, Settings};
use crate::flags::{Command, Options};
use crate::journal::lock::Locks;
use crate::protocol::ending::Standing;
use crate::protocol::steps;
use crate::report::{Conclusion, Event, Outcome, Recorder, Report, log, terminal};

pub async fn run() -> ExitCode {
    let Request { command, options, line, idle_flags } =
        usage::parse(std::env::args_os().collect(), |name| std::env::var_os(name))
            .unwrap_or_else(|error| error.exit());
    let bars = terminal::bars();
    log::start(&bars, options.verbosity, line.has("follow"));
    for flag in idle_flags {
        warn!("--{flag} does nothing for `{}`", command.name());
    }
    let (code, printed) = match manual::text(&command) {
        Some(text) => {
            (0, text.and_then(|text| output::write(stdout(), &text).context("cannot write to stdout")))
        }
        None => {
            let recorder = Recorder::new(command.name(), bars);
            let settings = settings(&command, &options);
            let report = carry_out(&command, &options, line, settings, recorder, signals()).await;
            (report.outcome.exit_code(), output::report(&report, &command, &options))
        }
    };
    let has_failed = printed.inspect_err(|error| error!("{error:#}")).is_err();
    ExitCode::from(code.max(has_failed.into()))
}

/// Each SIGINT and SIGTERM from now on.
fn signals() -> Result<impl Stream<Item = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let interrupts = stream::poll_fn(move |cx| interrupt.poll_recv(cx));
    Ok(stream::select(interrupts, stream::poll_fn(move |cx| terminate.poll_recv(cx))))
}

pub async fn carry_out(
    command: &Command,
    options: &Options,
    line: CommandLine,
    settings: Settings,
    recorder: Recorder,
    signals: Result<impl Stream<Item = ()>>,
) -> Report {
    if options.dry_run {
        recorder.note(Event::DryRun);
    }
    if output::has_findings_last(command, options) {
        recorder.keep_findings_quiet();
    }
    let (table, signals) = match options.scope.table().and_then(|table| Ok((table, signals?))) {
        Ok(both) => both,
        Err(error) => {
            return recorder.finish(Some(error), Conclusion { command_line: line, ..Conclusion::default() });
        }
    };
    let locks = Locks::new(options.limits.lock_term);
    let session = Session::new(settings, table, recorder, locks, line);
    let result = supervise(command, options, &session, signals).await;

    let standing = session.ledger.standing();
    let outcome = session.outcomes.conclude(&result, standing, session.settings.only_reads);
    let conclusion = Conclusion {
        outcome,
        is_held: standing == Standing::Held && matches!(result, Ok(Outcome::Done)),
        was_interrupted: session.stop.is_cancelled(),
        unfinished_in: session.ledger.unfinished(),
        command_line: session.command_line(),
    };
    session.recorder.finish(result.err(), conclusion)
}

pub fn settings(command: &Command, options: &Options) -> Settings {
    let (limits, take_over) = (&options.limits, &options.take_over);
    let is_pivot = matches!(command, Command::Pivot(_));
    let (stable_for, observe) = if is_pivot {
        (Duration::from_secs(5), Duration::from_secs(30))
    } else {
        (Duration::from_millis(400), Duration::ZERO)
    };
    let installs = is_pivot || (options.init_command.is_some() && !options.dry_run);
    let provider_timeout = if installs { options.provider_timeout } else { Duration::ZERO };
    // A Cluster that is being restored has had no manager, so its pause costs nothing. But --max-failures could
    // stop none of a fleet that has all begun.
    let restores = matches!(command, Command::Restore(_) | Command::Drill(_));
    let max_paused = if restores && limits.max_failures.is_none() { 100 } else { 10 };
    Settings {
        max_paused: limits.max_paused.map_or(max_paused, NonZeroU16::get).into(),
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
        step_of: steps::of,
        named: options.named_sides(),
        only_reads: options.dry_run || matches!(command, Command::Status(_) | Command::Backups(_)),
    }
}

/// Runs a command until it ends, or a signal's grace period is over.
async fn supervise(
    command: &Command,
    options: &Options,
    session: &Session,
    signals: impl Stream<Item = ()>,
) -> Result<Outcome> {
    let mut signals = pin!(signals);
    let shutdown = async {
        signals.next().await;
        let ending = match command {
            Command::Backup(backup) if backup.follow => "the last changes will be stored first",
            _ if session.settings.only_reads => "nothing was changed",
            Command::Move | Command::Pivot(_) | Command::Abort => {
                "Clusters past the point of no return are finished, and the others undone"
            }
            Command::Backup(_) => "the Clusters that it has paused are unpaused first",
            Command::Restore(restore) if restore.follow => "no Cluster that runs is changed",
            Command::Restore(_) => "Clusters that are half restored are removed from the target first",
            Command::Retire => "the Clusters that it has begun to remove are finished first",
            Command::Drill(_) => "what the drill has made is removed first",
            _ => "no Cluster was changed",
        };
        warn!("stopping: {ending}. A second signal exits at once");
        session.stop.cancel();
        match timeout(options.limits.grace_period, signals.next()).await {
            Ok(_) => anyhow!("stopped at once by a second signal"),
            Err(_) => anyhow!("--grace-period ran out before the run had wound down"),
        }
    };
    let work = async {
        let running = match command {
            Command::Move => commands::move_scope(options, session).boxed_local(),
            Command::Status(status) => commands::status(status, options, session).boxed_local(),
            Command::Abort => commands::abort(options, session).boxed_local(),
            Command::Graph(graph) => commands::graph(graph, options, session).boxed_local(),
            Command::Pivot(pivot) => commands::pivot(pivot, options, session).boxed_local(),
            Command::Verify(verify) => commands::verify(verify, options, session).boxed_local(),
            Command::Backup(backup) => commands::backup(backup, options, session).boxed_local(),
            Command::Backups(backups) => commands::backups(backups, options, session).boxed_local(),
            Command::Restore(restore) => commands::restore(restore, options, session).boxed_local(),
            Command::Retire => commands::retire(options, session).boxed_local(),
            Command::Drill(drill) => commands::drill(drill, options, session).boxed_local(),
            Command::Explain { .. }
            | Command::Schema
            | Command::Version
            | Command::Completions { .. }
            | Command::Manual(_) => ready(Ok(Outcome::Done)).boxed_local(),
            Command::LoadImages(wanted) => commands::load_images(wanted, options, session).boxed_local(),
        };
        let result = running.await;
        tokio::join!(session.events.sent(), commands::suggest_namespaces(command, session, &result));
        result
    };
    tokio::select! {
        result = Box::pin(work) => result,
        error = shutdown => Err(error),
    }
}

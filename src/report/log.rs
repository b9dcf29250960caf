//! Logs on stderr, above the progress bars.

use std::io::{self, Write};

use indicatif::MultiProgress;
use k8s_openapi::jiff::Timestamp;
use tracing::{Event, Level, Subscriber, error, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use super::escape;
use crate::check::{Finding, Severity};

/// `has_times` is for a log that is read days later.
pub fn start(bars: &MultiProgress, verbosity: i32, has_times: bool) {
    let level = match verbosity {
        ..=0 => Level::INFO,
        1..=4 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let bars = bars.clone();
    let lines = tracing_subscriber::fmt::layer()
        .event_format(Plain { has_times })
        .with_writer(move || AboveBars(bars.clone()));
    // Only our own events, at any level: the libraries' may hold bodies and headers.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let _ = tracing_subscriber::registry().with(lines).with(ours).try_init();
}

pub fn finding(Finding { severity, check, message, remedy, skip, .. }: &Finding) {
    let message = escape::line(message);
    let skip =
        skip.as_ref().map(|skip| format!("\n  to go on all the same: --skip-check {}", escape::line(skip)));
    match severity {
        Severity::Error => error!("[{check}] {message}\n  remedy: {remedy}{}", skip.unwrap_or_default()),
        Severity::Skipped => warn!("[{check}, skipped] {message}"),
        Severity::Warning => warn!("[{check}] {message}\n  remedy: {remedy}"),
    }
}

struct Plain {
    has_times: bool,
}

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut line: Writer, event: &Event) -> std::fmt::Result {
        if self.has_times {
            write!(line, "{:.0} ", Timestamp::now())?;
        }
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        // Only a message's first line starts at the margin, so a server's words cannot pass for another message.
        let indent = |text: &str| if text.starts_with(' ') { text.to_owned() } else { format!("  {text}") };
        let message = escape::text(&message);
        let (first, rest) = message.split_once('\n').unwrap_or((&message, ""));
        writeln!(line, "{first}")?;
        rest.lines().try_for_each(|text| writeln!(line, "{}", indent(text)))
    }
}

struct AboveBars(MultiProgress);

impl Write for AboveBars {
    /// A closed stderr must not stop a move.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.suspend(|| io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

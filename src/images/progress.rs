//! The bytes of one transfer: a bar on a terminal, and a line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar};
use tracing::info;

use crate::report::Recorder;

const BETWEEN_LINES: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub fn start(recorder: &Recorder, what: String, total: Option<u64>) -> Self {
        let bar = recorder.bar(match total {
            Some(_) => "{elapsed:>4} {bar:30} {bytes}/{total_bytes} {wide_msg}",
            None => "{elapsed:>4} {spinner} {bytes} {wide_msg}",
        });
        if let Some(total) = total {
            bar.set_length(total);
        }
        bar.set_message(what);
        Self { bar, last_line: Instant::now() }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.last_line.elapsed() >= BETWEEN_LINES {
            self.line();
        }
    }

    fn line(&mut self) {
        self.last_line = Instant::now();
        if self.bar.is_hidden() {
            let total = self.bar.length().map(|total| format!(" of {}", HumanBytes(total)));
            info!("{}: {}{}", self.bar.message(), HumanBytes(self.bar.position()), total.unwrap_or_default());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.bar.position() > 0 {
            self.line();
        }
        self.bar.finish_and_clear();
    }
}

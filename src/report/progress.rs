//! How far a fleet has come: on a terminal as bars, and otherwise as lines of the log.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle, WeakProgressBar};
use tracing::{debug, info};

use super::{ClusterReport, Step, escape, rounded};

/// Between two lines of the log about the whole fleet.
const INTERVAL: Duration = Duration::from_secs(2);
const SPINNER: &str = "{elapsed:>4} {spinner} {wide_msg}";

/// How much of the bar one Cluster has.
const SHARE: u64 = 8;

#[derive(Default)]
pub struct Progress {
    /// When the first Cluster was begun, and how many needed nothing more by then.
    begun: Option<(Instant, usize)>,
    last_line: Option<Instant>,
    busy: Option<WeakProgressBar>,
    overall: Option<ProgressBar>,
    units: HashMap<String, ProgressBar>,
    /// By unit. A run that finishes an earlier one's work comes to the take-over by two ways.
    last_said: HashMap<String, Step>,
}

/// The number of Clusters in each state.
#[derive(Default)]
struct Tally {
    done: usize,
    failed: usize,
    /// Running on the target, whose controllers have yet to show it.
    taking_over: usize,
    paused: usize,
    waiting: usize,
    seconds_left: Option<u64>,
}

impl Progress {
    /// One spinner for all who read at the same time. It goes when the last has dropped it.
    pub fn busy(&mut self, bars: &MultiProgress, doing: &'static str) -> ProgressBar {
        let spinner =
            self.busy.as_ref().and_then(WeakProgressBar::upgrade).unwrap_or_else(|| bar(bars, SPINNER));
        spinner.set_message(doing);
        self.busy = Some(spinner.downgrade());
        spinner
    }

    /// `cluster` is one of the unit's, at its new step.
    pub fn step(
        &mut self,
        bars: &MultiProgress,
        unit: &str,
        cluster: &ClusterReport,
        rows: &[ClusterReport],
    ) {
        let (step, line) = (cluster.step, escape::line(&format!("{unit}: {}", cluster.doing())));
        if self.last_said.insert(unit.into(), step) == Some(step) {
            return;
        }
        let mut tally = Tally::of(rows);
        let (since, before) = *self.begun.get_or_insert((Instant::now(), tally.unpaused()));
        tally.estimate(since.elapsed(), before);
        if bars.is_hidden() {
            info!("{line}");
            let is_due = self.last_line.is_none_or(|at| at.elapsed() >= INTERVAL);
            if rows.len() > 1 && is_due && (step.is_at_rest() || step == Step::TakeOver) {
                self.last_line = Some(Instant::now());
                info!("{tally}");
            }
            return;
        }
        debug!("{line}");
        let overall = self.overall.get_or_insert_with(|| bar(bars, "{elapsed:>4} {bar:16} {wide_msg}"));
        overall.set_length(rows.len() as u64 * SHARE);
        overall.set_position(rows.iter().map(part_done).sum());
        overall.set_message(tally.to_string());
        // A fleet may have hundreds that wait for their take-over, and the first line counts those.
        if step.is_at_rest() || (step == Step::TakeOver && rows.len() > 1) {
            if let Some(bar) = self.units.remove(unit) {
                bar.finish_and_clear();
            }
        } else {
            let bar = self.units.entry(unit.into()).or_insert_with(|| bar(bars, SPINNER));
            bar.set_message(line);
        }
    }

    pub fn clear(&self) {
        for bar in self.overall.iter().chain(self.units.values()) {
            bar.finish_and_clear();
        }
    }
}

/// Out of [`SHARE`].
fn part_done(cluster: &ClusterReport) -> u64 {
    match cluster.step {
        Step::NotStarted => 0,
        Step::Pause => 1,
        Step::Copy => 2,
        Step::Confirm => 3,
        Step::Commit => 4,
        Step::Release => 5,
        Step::Resume | Step::Undo => 6,
        Step::TakeOver => 7,
        Step::Moved | Step::Undone | Step::Saved | Step::Held => SHARE,
    }
}

pub fn bar(bars: &MultiProgress, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bars.add(ProgressBar::no_length().with_style(style));
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

impl Tally {
    fn of(rows: &[ClusterReport]) -> Self {
        let mut tally = Self::default();
        for row in rows {
            *match row.step {
                step if step.is_at_rest() && row.error.is_some() => &mut tally.failed,
                Step::NotStarted => &mut tally.waiting,
                Step::TakeOver => &mut tally.taking_over,
                step if step.is_at_rest() => &mut tally.done,
                _ => &mut tally.paused,
            } += 1;
        }
        tally
    }

    fn unpaused(&self) -> usize {
        self.done + self.failed + self.taking_over
    }

    /// Until the last is unpaused, at the pace so far. One that is paused counts as half done.
    fn estimate(&mut self, elapsed: Duration, before: usize) {
        let (finished, half) = (self.unpaused().saturating_sub(before), self.paused as f64 / 2.0);
        let left = elapsed.as_secs_f64() * (self.waiting as f64 + half) / (finished as f64 + half);
        self.seconds_left = (finished > 0 && left > 0.0).then_some(left.ceil() as u64);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Clusters: {} done", self.done)?;
        for (count, state) in [(self.failed, "failed"), (self.taking_over, "in take-over")] {
            if count > 0 {
                write!(f, ", {count} {state}")?;
            }
        }
        write!(f, ", {} paused, {} waiting", self.paused, self.waiting)?;
        self.seconds_left.iter().try_for_each(|&seconds| write!(f, "; about {} left", rounded(seconds)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_goes_by_the_pace_of_this_run() {
        let after_ten_seconds = |mut tally: Tally, before| {
            tally.estimate(Duration::from_secs(10), before);
            tally.to_string()
        };
        let tally = || Tally { done: 7, taking_over: 2, paused: 2, waiting: 29, ..Tally::default() };
        let counts = "Clusters: 7 done, 2 in take-over, 2 paused, 29 waiting";
        assert_eq!(after_ten_seconds(tally(), 0), format!("{counts}; about {} left", rounded(30)));
        assert_eq!(after_ten_seconds(tally(), 5), format!("{counts}; about {} left", rounded(60)));
        assert_eq!(after_ten_seconds(tally(), 9), counts);
    }
}

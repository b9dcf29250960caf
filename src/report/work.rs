//! What `status` has found in a namespace, beside its Clusters.

use std::fmt::{Display, Formatter, Result};

use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::{age, escape, rounded};
use crate::command_line::CommandLine;
use crate::journal::lock::Run;
use crate::model::Side;
use crate::protocol::Purpose;

#[derive(Clone, Default, JsonSchema, Serialize)]
pub struct Work {
    pub namespace: String,
    /// None if there is only a lock.
    pub purpose: Option<Purpose>,
    /// When its first Cluster was paused or restored, by the clock of the machine that did it.
    pub began: Option<Timestamp>,
    /// The run that has the lock. None if the last one has ended, and has given it up.
    pub run: Option<Run>,
    /// It is a restore whose Clusters are all whole, and paused.
    pub held: bool,
    /// Its copies are a standby's, and no failover has begun.
    pub standby: bool,
    /// A side that has its lock.
    #[serde(skip)]
    pub locked: Option<Side>,
    /// What began it, as far as the journal says. None if that is lost, and the scope with it.
    #[serde(skip)]
    pub command_line: Option<CommandLine>,
}

impl Work {
    pub fn is_alive(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.alive != Some(false))
    }
}

impl Display for Work {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let Self { namespace, purpose, began, run, held, .. } = self;
        // A standby has the lock only while it writes, so the lock says nothing of whether it is alive.
        if self.standby {
            return writeln!(
                f,
                "Namespace {namespace} has a standby's paused copies. Its log or /healthz says whether it is in step."
            );
        }
        let when = |words: &str, time: &Option<Timestamp>| {
            time.map(|time| format!(" {words} {time:.0}, {} ago", rounded(age(time)))).unwrap_or_default()
        };
        match purpose {
            Some(_) if *held => write!(f, "The restore of namespace {namespace} is waiting to be unpaused.")?,
            Some(purpose) if self.is_alive() => {
                write!(f, "The {purpose} of namespace {namespace} is under way.")?
            }
            Some(purpose) => write!(f, "The {purpose} of namespace {namespace} has stopped midway.")?,
            None => write!(f, "Namespace {namespace} is locked, and has nothing unfinished.")?,
        }
        if began.is_some() {
            write!(f, "{}.", when("It began at", began))?;
        }
        let Some(Run { holder, alive, since, last_seen }) = run else {
            return writeln!(f, "\nNo run is at work on it.");
        };
        let holder = escape::line(holder);
        match alive {
            Some(true) => {
                writeln!(f, "\nThe run is alive ({holder}). It has had the lock{}.", when("since", since))
            }
            Some(false) => writeln!(
                f,
                "\nThe run is dead ({holder}). It last renewed its lock{}.",
                when("at", last_seen)
            ),
            None => writeln!(
                f,
                "\nThe run may be alive ({holder}). It last renewed its lock{}.",
                when("at", last_seen)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_locks_holder_cannot_pass_for_a_next_step() {
        let run = Run { holder: "x\nTo finish:".into(), alive: Some(false), since: None, last_seen: None };
        assert_eq!(Work { run: Some(run), ..Work::default() }.to_string().lines().count(), 2);
    }
}

//! The decision table for a namespace, from the first reading until its units may start. Every command that writes
//! goes by it.
//!
//! - Nothing is written without the locks, and nothing is decided by a reading that another run may have overtaken.
//! - What an earlier run has left is settled before the checks, so that no refusal keeps a Cluster paused.
//! - Where no run has left anything, the locks come after the checks, so that a refusal writes nothing.

#![deny(clippy::wildcard_enum_match_arm)]

use super::facts::{Phase, Purpose};

/// What a command is there to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    Move,
    Abort,
    Backup,
    Restore,
    /// A restore that only holds its Clusters for now. Its next pass awaits any take-over.
    RestoreAhead,
    Drill,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aim {
    /// Only read, and leave alone what an earlier run has begun.
    Check,
    /// Only read, and check what an earlier run has left over as well.
    DryRun,
    Execute,
}

/// What this run has done about earlier ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recovery {
    NotYet,
    NothingFound,
    /// What they had decided is carried out, and this run goes on under their journals.
    Resumed,
    /// Their work is brought to its end. This is where it had got to.
    Ended(Purpose, Phase),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Unchecked,
    Passed,
    /// All that stands in the way may clear by itself, and its time is not up.
    MayPass,
    Refused,
}

/// What the sides show of earlier runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traces {
    /// A journal, a lock, a fence or a mark.
    pub any: bool,
    /// The header that decides.
    pub header: Option<(Purpose, Phase)>,
    pub has_header_on_source: bool,
    /// Not counting one that goes with its namespace.
    pub has_journal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Facts {
    /// The sides have been read, and no run can have changed them since.
    pub is_fresh: bool,
    /// RBAC has hidden nothing.
    pub is_readable: bool,
    /// A side has the journal or the copies of other work.
    pub is_obstructed: bool,
    pub traces: Traces,
    /// On each side that can have one.
    pub holds_locks: bool,
    pub recovery: Recovery,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Read,
    Lock,
    /// Finish or undo what earlier runs have left, and lower any fence of theirs.
    Recover,
    /// Plan, and run the checks.
    Check,
    Wait,
    Refuse,
    /// Leave an earlier run's work for a later pass.
    PassOver,
    Go,
}

pub fn next(facts: &Facts, job: Job, aim: Aim) -> Action {
    let executes = aim == Aim::Execute;
    // An abort may have given up a lock with its namespace, and has only its outcome left to tell.
    if job == Job::Abort && matches!(facts.recovery, Recovery::Ended(..)) {
        return Action::Check;
    }
    if !facts.is_fresh {
        return Action::Read;
    }
    if facts.is_obstructed {
        return Action::Refuse;
    }
    if executes && (facts.traces.any || facts.recovery == Recovery::Resumed) && !facts.holds_locks {
        return Action::Lock;
    }
    if needs_recovery(facts, job, aim) {
        let has_moved = facts.traces.header.is_some_and(|(_, phase)| phase.has_moved());
        match aim {
            Aim::Check => return Action::PassOver,
            Aim::Execute if job == Job::RestoreAhead && has_moved => return Action::PassOver,
            Aim::Execute if facts.is_readable => return Action::Recover,
            // The checks say what is hidden, or that a move is under way.
            Aim::Execute | Aim::DryRun => {}
        }
    }
    match facts.verdict {
        Verdict::Unchecked => Action::Check,
        Verdict::MayPass => Action::Wait,
        Verdict::Refused => Action::Refuse,
        Verdict::Passed if executes && !facts.holds_locks => Action::Lock,
        Verdict::Passed => Action::Go,
    }
}

fn needs_recovery(facts: &Facts, job: Job, aim: Aim) -> bool {
    let Traces { any, header, has_header_on_source, has_journal } = facts.traces;
    match (job, facts.recovery) {
        (Job::Move | Job::Abort, Recovery::NotYet) => any,
        // A new header would say that no unit was ever committed.
        (Job::Move | Job::Abort, Recovery::Resumed) => !has_header_on_source,
        (Job::Move | Job::Abort, Recovery::NothingFound | Recovery::Ended(..)) => has_journal,
        // One that pauses nothing reads past an earlier backup's pauses. None ever settles a move.
        (Job::Backup, _) => aim == Aim::Execute && matches!(header, Some((Purpose::Backup, _))),
        // An open restore goes on under its journal, held Clusters and all.
        (Job::Restore | Job::RestoreAhead, _) => header.is_some_and(|(_, phase)| phase != Phase::Open),
        // What an earlier drill has left is of no use, whichever backup it was of.
        (Job::Drill, _) => header.is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOBS: [Job; 6] = [Job::Move, Job::Abort, Job::Backup, Job::Restore, Job::RestoreAhead, Job::Drill];
    const AIMS: [Aim; 3] = [Aim::Check, Aim::DryRun, Aim::Execute];

    /// Seeded, and enough to meet each combination of any few facts.
    fn cases() -> impl Iterator<Item = (Facts, Job, Aim)> {
        let mut random = fastrand::Rng::with_seed(1);
        let case = move || {
            let purposes = [Purpose::Move, Purpose::Backup, Purpose::Restore, Purpose::Drill];
            let phases = [Phase::Open, Phase::Finishing, Phase::TakingOver, Phase::Undoing];
            let (purpose, phase) = (random.choice(purposes).unwrap(), random.choice(phases).unwrap());
            let header = random.choice([None, Some((purpose, phase))]).unwrap();
            let traces = Traces {
                any: header.is_some() || random.bool(),
                header,
                has_header_on_source: header.is_some() && random.bool(),
                has_journal: header.is_some(),
            };
            let recoveries = [
                Recovery::NotYet,
                Recovery::NothingFound,
                Recovery::Resumed,
                Recovery::Ended(purpose, phase),
            ];
            let verdicts = [Verdict::Unchecked, Verdict::Passed, Verdict::MayPass, Verdict::Refused];
            let facts = Facts {
                is_fresh: random.bool(),
                is_readable: random.bool(),
                is_obstructed: random.bool(),
                traces,
                holds_locks: random.bool(),
                recovery: random.choice(recoveries).unwrap(),
                verdict: random.choice(verdicts).unwrap(),
            };
            (facts, random.choice(JOBS).unwrap(), random.choice(AIMS).unwrap())
        };
        std::iter::repeat_with(case).take(50_000)
    }

    /// The first rule that `action` breaks.
    fn broken_rule(facts: &Facts, job: Job, aim: Aim, action: Action) -> Option<&'static str> {
        let writes = action == Action::Recover || (action == Action::Go && aim == Aim::Execute);
        let is_of_move = matches!(facts.traces.header, Some((Purpose::Move, _)));
        let has_traces = facts.traces.any || facts.recovery == Recovery::Resumed;
        let rules = [
            ("only reads", aim != Aim::Execute && matches!(action, Action::Lock | Action::Recover)),
            ("locked", writes && !facts.holds_locks),
            ("fresh", writes && !facts.is_fresh),
            ("its own work", facts.is_obstructed && (writes || action == Action::Lock)),
            ("checked", action == Action::Go && facts.verdict != Verdict::Passed),
            ("all is seen", action == Action::Recover && !facts.is_readable),
            ("a backup settles no move", action == Action::Recover && job == Job::Backup && is_of_move),
            (
                "a refusal writes nothing",
                action == Action::Lock && !has_traces && facts.verdict != Verdict::Passed,
            ),
        ];
        rules.into_iter().find(|(_, is_broken)| *is_broken).map(|(rule, _)| rule)
    }

    #[test]
    fn no_row_breaks_a_rule() {
        for (facts, job, aim) in cases() {
            assert_eq!(
                broken_rule(&facts, job, aim, next(&facts, job, aim)),
                None,
                "{job:?} {aim:?} {facts:?}"
            );
        }
    }

    #[test]
    fn a_table_that_overlooks_a_fact_breaks_its_rule() {
        type Misreading = fn(Facts) -> Facts;
        let rows: [(Misreading, &str); 5] = [
            (|facts| Facts { holds_locks: true, ..facts }, "locked"),
            (|facts| Facts { is_fresh: true, ..facts }, "fresh"),
            (|facts| Facts { is_obstructed: false, ..facts }, "its own work"),
            (|facts| Facts { is_readable: true, ..facts }, "all is seen"),
            (|facts| Facts { verdict: Verdict::Passed, ..facts }, "checked"),
        ];
        for (misread, rule) in rows {
            let breaks = |(facts, job, aim): (Facts, Job, Aim)| {
                broken_rule(&facts, job, aim, next(&misread(facts), job, aim)) == Some(rule)
            };
            assert!(cases().any(breaks), "{rule}");
        }
    }
}

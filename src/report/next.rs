//! The commands that a run ends with, whole and ready to paste.
//!
//! An operator pastes these unread. So each has to parse, which `cli/tests.rs` tries, and an `abort` reaches no
//! further than the namespaces that this run has left unfinished.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use super::{ClusterReport, ClusterState, Course, Outcome, Report, Step, Work};
use crate::check::Check;
use crate::check::resumption::Advice;
use crate::command_line::{CommandLine, WITHHELD, placeholder};
use crate::model::Side;
use crate::model::content::quoted;
use crate::protocol::Purpose;

const UNDO_MOVE: &str = "Or, to undo each Cluster that is before the point of no return";
const UNPAUSE_RESTORE: &str = "To unpause, once the Machines match the Nodes";
const FAIL_OVER: &str = "To fail over, only if the management cluster that runs them is lost";
const UNDO_RESTORE: &str =
    "Or, to remove the paused Clusters from the target again, which leaves their servers alone";

#[derive(Clone, PartialEq, JsonSchema, Serialize)]
pub struct NextStep {
    /// What it would do, and when to type it.
    pub purpose: String,
    /// For a POSIX shell.
    pub command: String,
}

struct Steps<'a> {
    report: &'a Report,
    line: &'a CommandLine,
    steps: Vec<NextStep>,
}

pub fn steps(report: &Report) -> Vec<NextStep> {
    let mut next = Steps { report, line: &report.command_line, steps: Vec::new() };
    // With no side there is only the command line to put right, and it may hold a kubeconfig's content.
    if !report.servers.is_empty() && report.command != "backups" {
        for Advice { purpose, side, arguments } in report.advice.values().flatten() {
            next.add_text(purpose, format!("{} {arguments}", next.line.kubectl(*side)));
        }
        match report.outcome {
            _ if !report.work.is_empty() => {
                for work in &report.work {
                    next.of_work(work);
                }
            }
            _ if !report.two_managers.is_empty() && !report.unfinished => {
                let status = next.line.as_command("status").with("exit-code", None);
                next.add("To check that only one side runs it", &status);
            }
            Outcome::NothingToDo => next.in_other_namespace(),
            Outcome::Done => next.after_success(),
            Outcome::Refused | Outcome::Failed => next.after_failure(),
            Outcome::Stopped => next.after_stop(),
            Outcome::Differs => next.after_difference(),
        }
        for status in &report.obstacles {
            next.add("To see what is in the way, and its command", status);
        }
    }
    let checks: BTreeSet<_> = report.errors().map(|finding| finding.check.to_string()).collect();
    if !checks.is_empty() {
        let words = ["explain".into()].into_iter().chain(checks).collect();
        next.add(
            "To read what the errors mean",
            &CommandLine { words, flags: Vec::new(), ..next.line.clone() },
        );
    }
    next.steps
}

impl Steps<'_> {
    fn add(&mut self, purpose: &str, line: &CommandLine) {
        let pipe = if line.is_piped() { ", in the same pipeline as before" } else { "" };
        self.add_text(&format!("{purpose}{pipe}"), line.to_string());
    }

    fn add_text(&mut self, purpose: &str, command: String) {
        let mut purpose = purpose.to_owned();
        for side in
            [Side::Source, Side::Target].into_iter().filter(|&side| command.contains(&placeholder(side)))
        {
            purpose += &format!(", with the {side}'s kubeconfig for {}", placeholder(side));
        }
        if command.contains(WITHHELD) {
            purpose +=
                &format!(" (put your own value for {WITHHELD}: it may hold credentials, so it is not shown)");
        }
        if self.steps.iter().all(|step| step.command != command) {
            self.steps.push(NextStep { purpose, command });
        }
    }

    fn has_error(&self, check: Check) -> bool {
        self.report.errors().any(|finding| finding.check == check)
    }

    /// A signal fails whatever was under way, and is nothing to put right.
    fn when(&self, has_failed: bool) -> &'static str {
        let has_cause = self.report.errors().next().is_some() || (has_failed && !self.report.was_interrupted);
        if has_cause { ", once the cause is put right" } else { "" }
    }

    fn add_look_at_target(&mut self, purpose: &str) {
        let place = match self.report.to_namespace.as_ref().unwrap_or(&self.report.namespace).as_str() {
            "" => "-A".into(),
            name => format!("-n {}", quoted(name)),
        };
        self.add_text(purpose, format!("{} get clusters,machines {place}", self.line.kubectl(Side::Target)));
    }

    fn in_other_namespace(&mut self) {
        let [only] = self.report.other_namespaces.as_slice() else { return };
        let line = self.line.in_namespace(only);
        match self.report.command {
            "status" | "abort" => self.add("To look at it", &line.as_command("status")),
            "graph" => self.add("To look at it", &line),
            _ => self.add("To try that one, without changing anything", &line.with("dry-run", None)),
        }
    }

    fn after_success(&mut self) {
        let Report { command, dry_run, held, servers, .. } = self.report;
        if *dry_run && (servers.contains_key(&Side::Target) || *command == "backup") {
            self.add("To do it", &self.line.without(&["dry-run"]));
        } else if *held {
            self.add(UNPAUSE_RESTORE, &self.line.without(&["hold", "init-command"]));
            self.add_abort(UNDO_RESTORE);
        } else if self.line.names(Side::Target) && self.report.at(Step::Moved).next().is_some() {
            self.add_look_at_target("To look at the result");
        }
    }

    fn after_failure(&mut self) {
        let report = self.report;
        if !report.obstacles.is_empty() {
            return;
        }
        if !report.lock_holders.is_empty() || self.has_error(Check::UnfinishedMove) {
            if report.command != "status" {
                self.add(
                    "To see what is unfinished, and whether its run is alive",
                    &self.on_own_sides("status"),
                );
            }
        } else if self.has_error(Check::Scope) || self.has_error(Check::SameCluster) {
            self.in_other_namespace();
        } else {
            self.add(&format!("To try again{}", self.when(true)), self.line);
        }
    }

    fn after_stop(&mut self) {
        let (report, line) = (self.report, self.line);
        let when = self.when(report.clusters.iter().any(|row| row.error.is_some()));
        let status = self.on_own_sides("status");
        match report.command {
            "abort" => self.after_stopped_abort(when),
            // It has no target to name, and without one `abort` would act on kubectl's current cluster.
            "drill" if line.has("local") => return self.add("To run the drill again", line),
            "drill" => self.add_abort("To remove what the drill has left on the scratch cluster"),
            "backup" => {
                self.add(&format!("To unpause the Clusters and take the backup{when}"), line);
                self.add_abort("Or, only to unpause them");
            }
            "retire" => self.add(&format!("To finish the retirement{when}"), line),
            "restore" => {
                self.add(&format!("To finish the restore{when}"), &line.without(&["init-command"]));
                self.add_abort(UNDO_RESTORE);
            }
            _ => {
                // A move that has begun does not run that again.
                self.add(&format!("To finish the move{when}"), &line.without(&["init-command"]));
                let can_be_undone =
                    |cluster: &ClusterReport| cluster.location == Side::Source && !cluster.step.is_at_rest();
                if report.clusters.is_empty() || report.clusters.iter().any(can_be_undone) {
                    self.add_abort(UNDO_MOVE);
                }
            }
        }
        self.add("To see where each Cluster stands now", &status);
    }

    /// Only in this run's namespaces: `abort -A` would also undo what others have left unfinished elsewhere.
    fn add_abort(&mut self, purpose: &str) {
        let abort = self.on_own_sides("abort");
        match self.report.unfinished_in.as_slice() {
            [] => {}
            [only] => self.add(purpose, &abort.in_namespace(only)),
            several => {
                let names = Vec::from_iter(several.iter().map(|name| quoted(name))).join(" ");
                let abort = abort.without(&["all-namespaces", "namespace"]);
                self.add_text(
                    purpose,
                    format!("for namespace in {names}; do {abort} -n \"$namespace\"; done"),
                );
            }
        }
    }

    /// A restore's or a drill's `--from` is the old source, which has no part in its journal.
    fn on_own_sides(&self, command: &str) -> CommandLine {
        let line = match self.report.namespace.as_str() {
            "" => self.line.as_command(command),
            only => self.line.in_namespace(only).as_command(command),
        };
        if matches!(self.report.command, "restore" | "drill") {
            line.without_side(Side::Source)
        } else {
            line
        }
    }

    fn after_stopped_abort(&mut self, when: &str) {
        let is_unseen = |side| {
            let state =
                |row: &ClusterReport| if side == Side::Source { row.on_source } else { row.on_target };
            self.report.clusters.iter().any(|row| state(row) == Some(ClusterState::Unknown))
        };
        let Some(side) = [Side::Source, Side::Target].into_iter().find(|&side| is_unseen(side)) else {
            return self.add(&format!("To finish the abort{when}"), self.line);
        };
        if self.report.servers.contains_key(&side) && self.line.names(side) {
            self.add(&format!("To finish the abort, once the {side} answers again"), self.line);
        } else {
            self.add("To finish the abort", &self.line.with_placeholder(side));
        }
        let is_waivable = self.has_error(Check::UnfinishedMove) && !self.line.has("skip-check");
        if is_waivable {
            let alone =
                self.line.without_side(side).with("skip-check", Some(&Check::TwoManagers.to_string()));
            let purpose =
                format!("Only if the {side} is gone for good, to run the Clusters on the side that is left");
            self.add(&purpose, &alone);
        }
    }

    fn after_difference(&mut self) {
        let report = self.report;
        if report.command == "drill" {
            return;
        }
        self.add_look_at_target("To look at the Machines");
        let kubectl = self.line.kubectl(Side::Target);
        let rolling =
            report.verified.iter().filter(|row| row.check == Check::Rollout && !row.failures.is_empty());
        for cluster in rolling.map(|row| &row.object) {
            let namespace = quoted(report.to_namespace.as_ref().unwrap_or(&cluster.namespace));
            let patch = r#"--type merge -p '{"spec":{"paused":true}}'"#;
            self.add_text(
                &format!("To pause {}, so that no more of its Machines are replaced", cluster.name),
                format!("{kubectl} patch cluster {} -n {namespace} {patch}", quoted(&cluster.name)),
            );
        }
        if report.at(Step::NotStarted).next().is_some() {
            self.add("To move the others, once the cause is put right", self.line);
        }
    }

    /// A journal has paths as they were typed, perhaps on another machine.
    fn add_rerun(&mut self, goal: &str, rerun: CommandLine) {
        match Vec::from_iter(rerun.files().map(quoted)).join(" and ").as_str() {
            "" => self.add(goal, &rerun),
            files => self.add(&format!("{goal}, with the first run's {files}"), &rerun),
        }
    }

    /// For `status`.
    fn of_work(&mut self, work: &Work) {
        let here = self.line.in_namespace(&work.namespace);
        if work.is_alive() {
            return self.add("Let that run work. To look again", self.line);
        }
        let Some(purpose) = work.purpose else { return };
        let abort = match purpose {
            Purpose::Move => here.as_command("abort"),
            Purpose::Backup => here.as_command("abort").without_side(Side::Target),
            Purpose::Restore | Purpose::Drill => here.as_command("abort").without_side(Side::Source),
        };
        let Some(recorded) = &work.command_line else {
            return self
                .add(&format!("The {purpose}'s journal is lost. To undo what can safely be undone"), &abort);
        };
        let rerun = self.line.resuming(recorded);
        let unnamed =
            [Side::Source, Side::Target].into_iter().find(|side| !self.report.servers.contains_key(side));
        let mut own = self.report.clusters.iter().filter(|row| row.namespace == work.namespace);
        match purpose {
            Purpose::Move => {
                self.add_rerun(
                    "To finish the move",
                    unnamed.map_or(rerun.clone(), |side| rerun.with_placeholder(side)),
                );
                if own.any(|row| row.on_abort.is_some_and(|course| course == Course::Undo)) {
                    self.add(UNDO_MOVE, &abort);
                } else if unnamed.is_some() {
                    self.add(
                        "Or, if the other side cannot be reached, to finish or undo what is safe without it",
                        &abort,
                    );
                }
            }
            Purpose::Restore => {
                let rerun = rerun.without_side(Side::Source);
                let (goal, rerun) = match (work.held, rerun.has("hold")) {
                    _ if work.standby => (FAIL_OVER, rerun.without(&["hold"])),
                    (true, _) => (UNPAUSE_RESTORE, rerun.without(&["hold"])),
                    (false, true) => ("To finish the restore, and leave its Clusters paused", rerun),
                    (false, false) => ("To finish the restore", rerun),
                };
                self.add_rerun(
                    goal,
                    if recorded.had_source { rerun.with_placeholder(Side::Source) } else { rerun },
                );
                self.add(UNDO_RESTORE, &abort);
            }
            Purpose::Backup => self.add("To unpause the Clusters", &abort),
            Purpose::Drill => self.add("To remove what the drill has left", &abort),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;
    use crate::plan::Unit;
    use crate::report::{Conclusion, Recorder};

    fn typed(words: &str) -> CommandLine {
        let mut parts = words.split(" --");
        let words = parts.next().unwrap().split(' ').map(Into::into).collect();
        let flag = |part: &str| match part.split_once(' ') {
            Some((name, value)) => (name.into(), Some(value.into())),
            None => (part.into(), None),
        };
        CommandLine {
            program: "capi-move".into(),
            words,
            flags: parts.map(flag).collect(),
            had_source: false,
        }
    }

    /// Of a run that has stopped midway, with a Cluster in each of the namespaces.
    fn stopped(command: &'static str, flags: &str, namespaces: &[&str]) -> Report {
        let recorder = Recorder::new(command, Default::default());
        let unit = Unit { name: "a".into(), members: vec![object("Cluster", "a")] };
        for name in namespaces {
            recorder.for_namespace(name).expect(&unit, None);
        }
        let servers = [(Side::Target, String::new())].into();
        let unfinished_in = namespaces.iter().map(|&name| name.into()).collect();
        let command_line = typed(&format!("{command} {flags}"));
        let conclusion =
            Conclusion { outcome: Outcome::Stopped, unfinished_in, command_line, ..Conclusion::default() };
        Report { servers, ..recorder.finish(None, conclusion) }
    }

    fn commands(report: &Report) -> Vec<String> {
        steps(report).into_iter().map(|step| step.command).collect()
    }

    #[test]
    fn an_abort_reaches_no_further_than_the_run() {
        let abort = |command, flags, namespaces: &[&str]| {
            commands(&stopped(command, flags, namespaces)).into_iter().find(|line| line.contains("abort"))
        };
        assert_eq!(
            abort("restore", "saved --to t", &["a", "b"]).unwrap(),
            r#"for namespace in a b; do capi-move abort --to t -n "$namespace"; done"#
        );
        assert_eq!(abort("restore", "saved --to t", &[]), None);
        assert_eq!(
            abort("backup", "saved --all-namespaces --selector x", &["a"]).unwrap(),
            "capi-move abort -n a"
        );
        assert_eq!(abort("backup", "saved --all-namespaces", &["a"]).unwrap(), "capi-move abort -n a");
        assert_eq!(commands(&stopped("drill", "saved --local", &["a"])), ["capi-move drill saved --local"]);
    }

    #[test]
    fn a_step_says_what_its_command_cannot_hold() {
        let purposes = |report: &Report| Vec::from_iter(steps(report).into_iter().map(|step| step.purpose));
        let piped = purposes(&stopped("restore", "- --to t", &["a"]));
        assert_eq!(piped[0], "To finish the restore, in the same pipeline as before");
        assert_eq!(piped[1], UNDO_RESTORE);

        for (was_interrupted, expected) in
            [(true, "To try again"), (false, "To try again, once the cause is put right")]
        {
            let failed =
                Report { outcome: Outcome::Failed, was_interrupted, ..stopped("move", "--to t", &[]) };
            assert_eq!(purposes(&failed), [expected]);
        }

        let rolled = Report { outcome: Outcome::Differs, ..stopped("pivot", "x --from s", &[]) };
        assert_eq!(
            purposes(&rolled),
            ["To look at the Machines, with the target's kubeconfig for TARGET.kubeconfig"]
        );

        let command_line = Some(typed("restore saved --identity key --max-paused 1").for_journal());
        let work = vec![Work { purpose: Some(Purpose::Restore), command_line, ..Work::default() }];
        let status = Report { work, ..stopped("status", "x --to t", &[]) };
        assert_eq!(purposes(&status)[0], "To finish the restore, with the first run's key");
        assert!(commands(&status)[0].ends_with("--max-paused 1"));
    }

    #[test]
    fn status_offers_a_restore_with_the_safeguards_that_it_had() {
        let first = |recorded: Option<&str>, held| {
            let command_line = recorded.map(|line| typed(line).for_journal());
            let work = Work {
                namespace: "a".into(),
                purpose: Some(Purpose::Restore),
                held,
                command_line,
                ..Work::default()
            };
            commands(&Report { work: vec![work], ..stopped("status", "--from other --to t", &[]) }).remove(0)
        };
        let plain = "capi-move restore saved --to t";
        assert_eq!(first(Some("restore saved --to x --hold"), false), format!("{plain} --hold"));
        assert_eq!(first(Some("restore saved --to x --hold"), true), plain);
        assert_eq!(
            first(Some("restore saved --to x --from old"), false),
            "capi-move restore saved --from SOURCE.kubeconfig --to t"
        );
        assert_eq!(first(None, false), "capi-move abort --to t -n a");
    }
}

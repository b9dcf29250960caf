//! The command lines that have to parse: those of the help, of every release's docs, and of a run's next steps.

use std::collections::BTreeSet;

use super::help;
use super::usage::{self, Request};
use crate::flags::groups::shared_flags;
use crate::model::Side;
use crate::protocol::Purpose;
use crate::report::{Outcome, Report, Work, next};

#[track_caller]
fn parse(line: &str) -> Request {
    let words = shlex::split(line).unwrap().into_iter().map(Into::into).collect();
    usage::parse(words, |_| None).unwrap_or_else(|error| panic!("{line}: {error}"))
}

/// A command's flags, without those that it only ignores.
fn flags_of(name: &str) -> BTreeSet<String> {
    let root = help::command();
    let command = name.split(' ').fold(&root, |parent, word| parent.find_subcommand(word).unwrap());
    let taken = command.get_arguments().filter(|flag| !flag.is_hide_set());
    taken.filter_map(|flag| flag.get_long()).map(String::from).collect()
}

#[test]
fn each_example_and_each_released_command_line_is_right_usage_with_no_idle_flag() {
    help::command().debug_assert();
    for text in [include_str!("examples.txt"), include_str!("../../tests/released/command-lines.txt")] {
        let lines: Vec<_> = text.lines().filter(|line| line.trim().starts_with("capi-move ")).collect();
        assert!(lines.len() > 20);
        for line in lines {
            assert_eq!(parse(line).idle_flags, [""; 0], "{line}");
        }
    }
}

#[test]
fn each_command_takes_the_flags_that_a_release_listed_for_it() {
    for row in include_str!("../../tests/released/flags.txt").lines() {
        let (command, flags) = row.split_once(": ").unwrap();
        let taken = flags_of(command);
        for flag in flags.split(' ') {
            assert!(taken.contains(flag), "{command} --{flag}");
        }
    }
}

#[test]
fn each_shared_flag_is_taken_by_some_command() {
    let taken: BTreeSet<_> = ["move", "backup", "restore"].into_iter().flat_map(flags_of).collect();
    for flag in shared_flags() {
        assert!(taken.contains(flag.get_long().unwrap()), "{}", flag.get_id());
    }
}

#[test]
fn status_and_abort_accept_every_flag_of_a_move() {
    let root = help::command();
    for name in ["status", "abort"] {
        let accepted = root.find_subcommand(name).unwrap().get_arguments().filter_map(|flag| flag.get_long());
        assert!(flags_of("move").is_subset(&accepted.map(String::from).collect()), "{name}");
    }
    let status = parse("capi-move status --to t --dry-run --backup-to saved --cluster a");
    assert_eq!(status.idle_flags, ["dry-run", "backup-to"]);
    assert_eq!(status.line.to_string(), "capi-move status --to t --cluster a");
    assert!(!status.options.dry_run);
}

#[test]
fn flags_mean_the_same_before_the_command_and_their_values_are_no_commands() {
    for (typed, meant) in [
        ("--to t -n abort status", "status --to t -n abort"),
        ("--to t -Al abort status", "status --to t -A --selector abort"),
        ("--to=t -A abort", "abort --to t -A"),
        ("--to status", "move --to status"),
        ("--dry-run restore move", "restore move --dry-run"),
        ("--cluster a graph --cluster b", "graph --cluster a --cluster b"),
        ("-v5 backups --repo list show", "backups show --v 5 --repo list"),
    ] {
        assert_eq!(parse(&format!("capi-move {typed}")).line.to_string(), format!("capi-move {meant}"));
    }
}

#[test]
fn the_environment_gives_a_repository_and_keys_only_where_none_is_typed() {
    let variable = |name: &str| Some(name.trim_start_matches("CAPI_MOVE_").to_lowercase().into());
    for (typed, added) in [
        ("backups list", "repo identity"),
        ("backups export saved", "repo identity recipient"),
        ("backups export saved --no-encryption --repo all", "identity"),
        ("backup --follow", "repo recipient"),
        ("backup saved.age", "recipient"),
        ("backup --passphrase-file words", "repo"),
        ("--to t restore --at 1h", "repo identity"),
        ("restore --to t --identity key -- saved", ""),
        ("verify --to t --against saved", "identity"),
        ("drill --local", "repo identity"),
        ("drill --local --from s", "identity"),
        ("graph", "identity"),
        ("graph --at 1h", "repo identity"),
        ("--to t --backup-to saved.age", "recipient"),
        ("--to t", ""),
        ("status --to t --backup-to saved.age", ""),
    ] {
        let words = format!("capi-move {typed}").split(' ').map(Into::into).collect();
        let line = usage::parse(words, variable).unwrap_or_else(|error| panic!("{typed}: {error}")).line;
        let mut flags = vec!["repo", "identity", "recipient"];
        flags.retain(|&flag| line.value(flag) == Some(flag));
        assert_eq!(flags.join(" "), added, "{typed}");
    }
}

#[test]
fn each_next_step_is_right_usage_with_no_idle_flag() {
    let moving =
        "--from s --to t -n a --to-namespace b --cluster c --profile p --wait --record r --max-paused 1";
    let reading =
        "--repo all --generation 0123456789ab --identity key --no-expansion-limit --skip-check nodes";
    let mut commands = BTreeSet::new();
    for typed in [
        format!("move {moving} --canary 1 --backup-to saved --recipient key --wait-ready 1m"),
        format!("move {moving} --dry-run"),
        format!("pivot {moving} --init-command init --image a:1"),
        format!("status {moving} --canary 1 --exit-code"),
        format!("abort {moving} --canary 1"),
        format!("restore {moving} {reading} --hold"),
        format!("restore --to t {reading} -n ''"),
        format!("verify --to t {reading} --observe 1m"),
        format!("drill --to t {reading} -A --report page"),
        format!("drill --local {reading}"),
        format!("graph {reading} -l a"),
        "pivot --from s --cluster c".into(),
        "backup --from s -A --repo all --keep-last 1 --recipient key".into(),
        "--to-directory saved --kubeconfig s -n a".into(),
        "--from-directory saved --to-kubeconfig t --no-expansion-limit".into(),
    ] {
        for report in endings(&parse(&format!("capi-move {typed}"))) {
            for step in next::steps(&report) {
                if !step.command.starts_with("capi-move ") {
                    continue;
                }
                let next = parse(&step.command);
                assert_eq!(next.idle_flags, [""; 0], "{}", step.command);
                commands.insert(next.command.name());
            }
        }
    }
    assert_eq!(commands.len(), 9, "{commands:?}");
}

/// The run's report for each outcome, and that of a `status` which finds its journal.
fn endings(Request { command, line, .. }: &Request) -> Vec<Report> {
    let mut base = Report::default();
    base.servers.extend([Side::Source, Side::Target].map(|side| (side, String::new())));
    base.unfinished_in.push("a".into());
    // `suggest_namespaces` has none for a command that takes its namespaces from a backup.
    if !matches!(command.name(), "restore" | "drill" | "verify") {
        base.other_namespaces.push("other".into());
    }

    let mut reports = Vec::new();
    for outcome in [Outcome::Done, Outcome::NothingToDo, Outcome::Failed, Outcome::Stopped, Outcome::Differs]
    {
        let mut report = base.clone();
        report.command = command.name();
        report.command_line = line.clone();
        report.dry_run = line.has("dry-run");
        report.held = line.has("hold");
        report.outcome = outcome;
        reports.push(report);
    }
    let purpose = match command.name() {
        "move" | "pivot" => Purpose::Move,
        "restore" => Purpose::Restore,
        "backup" => Purpose::Backup,
        "drill" => Purpose::Drill,
        _ => return reports,
    };
    base.command = "status";
    base.command_line = parse("capi-move status --from s --to t -A").line;
    base.work.push(Work {
        namespace: "a".into(),
        purpose: Some(purpose),
        command_line: Some(line.for_journal()),
        ..Work::default()
    });
    reports.push(base);
    reports
}

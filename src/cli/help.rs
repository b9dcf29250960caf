//! Gives each command a `--help` that starts with examples, and has only the flags that bear on it.

use clap::{Arg, ArgAction, Command, CommandFactory};

use super::bearing::bears_on;
use crate::flags::Cli;

/// Each paragraph has a command's name on its first line.
const EXAMPLES: &str = include_str!("examples.txt");
const LAYOUT: &str = "{about-with-newline}\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}";

/// The shared flags that most runs need.
const COMMON: [&str; 9] =
    ["from", "to", "namespace", "all-namespaces", "cluster", "dry-run", "repo", "output", "help"];

/// What `-h` prints, which fits a screen. It parses as [`command`] does.
pub fn short() -> Command {
    shorten(command())
}

fn shorten(command: Command) -> Command {
    let is_rare = |flag: &Arg| {
        let is_shared = flag.is_global_set() && flag.get_long().is_some_and(|long| !COMMON.contains(&long));
        is_shared || flag.get_help_heading() == Some("Pruning") && command.get_name() == "backup"
    };
    let rare: Vec<_> =
        command.get_arguments().filter(|flag| is_rare(flag)).map(|flag| flag.get_id().clone()).collect();
    let command = command.mut_args(|flag| {
        let is_hidden = flag.is_hide_set() || rare.contains(flag.get_id());
        flag.hide(is_hidden).help_heading(None)
    });
    let layout = if command.has_subcommands() {
        "{about-with-newline}\n{usage-heading} {usage}\n\nCommands:\n{subcommands}{after-help}"
    } else {
        "{about-with-newline}\n{usage-heading} {usage}\n\n{all-args}{after-help}"
    };
    command.help_template(layout).after_help("--help has examples, and all flags.").mut_subcommands(shorten)
}

pub fn command() -> Command {
    let root = Cli::command();
    let shared: Vec<_> = root.get_arguments().cloned().collect();
    // With no command it moves.
    let root = with_examples(root, "move").mut_args(|flag| fitted(flag, "move"));
    // Clap's own --help would give each flag several lines.
    let help = Arg::new("help")
        .short('h')
        .long("help")
        .help("Print help; -h is shorter")
        .action(ArgAction::HelpShort);
    let help = help.help_heading(None);
    root.mut_subcommands(|command| fit(command, "", &shared)).disable_help_flag(true).arg(help.global(true))
}

/// Clap passes a shared flag down only to a command that has none of that name.
fn fit(command: Command, parent: &str, shared: &[Arg]) -> Command {
    let name = format!("{parent} {}", command.get_name()).trim_start().to_owned();
    let command = with_examples(command, &name).args(shared.iter().map(|flag| fitted(flag.clone(), &name)));
    command.mut_subcommands(|inner| fit(inner, &name, shared))
}

fn fitted(flag: Arg, command: &str) -> Arg {
    let is_idle = flag.get_long().is_some_and(|long| !bears_on(long, command));
    match (flag.get_long(), command) {
        (Some("from"), "restore") => flag.help(
            "The kubeconfig of the old management cluster, if it still exists. The restore is refused if that \
             runs these Clusters or cannot be reached",
        ),
        _ => flag.hide(is_idle),
    }
}

fn with_examples(command: Command, name: &str) -> Command {
    match examples(name).as_slice() {
        [] => command,
        own => command.help_template(LAYOUT).before_help(format!("Examples:\n{}", own.join("\n"))),
    }
}

/// With those of its subcommands.
fn examples(command: &str) -> Vec<&'static str> {
    let all = EXAMPLES.trim_end().split("\n\n").filter_map(|paragraph| paragraph.split_once('\n'));
    all.filter(|(name, _)| *name == command || name.split(' ').next() == Some(command))
        .map(|(_, own)| own)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::usage;

    #[test]
    fn each_example_is_right_usage_with_no_idle_flag() {
        command().debug_assert();
        let lines: Vec<_> = EXAMPLES.lines().filter(|line| line.starts_with("  capi-move ")).collect();
        assert!(lines.len() > 20);
        for line in lines {
            let request = usage::parse(line.split_whitespace().map(Into::into).collect());
            assert_eq!(
                request.unwrap_or_else(|error| panic!("{line}: {error}")).idle_flags,
                [""; 0],
                "{line}"
            );
        }
    }
}

//! Gives each command a `-h` that fits a screen, and a `--help` with examples and all of its flags.

use clap::{Command, CommandFactory};

use crate::flags::Cli;

/// Each paragraph has a command's name on its first line.
const EXAMPLES: &str = include_str!("examples.txt");
const LAYOUT: &str = "{about-with-newline}\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}";
const EXIT_CODES: &str = "\
Exit codes, of which `capi-move explain CODE` says more:
  0  done, or nothing to do
  1  refused or failed; each Cluster that it touched is whole and running on one side
  2  wrong usage
  3  stopped midway: run it again, or abort
  4  finished, but a check afterwards found a difference";

pub fn command() -> Command {
    const MORE: &str = "Each command's --help has examples, and all of its flags.";
    // With no command it moves.
    with_examples(Cli::command(), "move")
        .after_help(MORE)
        .after_long_help(format!("{MORE}\n\n{EXIT_CODES}"))
        .mut_subcommands(|command| with_help(command, ""))
}

fn with_help(command: Command, parent: &str) -> Command {
    let name = format!("{parent} {}", command.get_name()).trim_start().to_owned();
    with_examples(command, &name)
        .mut_args(|flag| {
            let is_rare = flag.get_help_heading().is_some() || flag.is_hide_short_help_set();
            flag.hide_short_help(is_rare)
        })
        .after_help("--help has examples, and all flags.")
        .after_long_help("")
        .mut_subcommands(|inner| with_help(inner, &name))
}

/// With those of its subcommands.
fn with_examples(command: Command, name: &str) -> Command {
    let examples: Vec<_> = (EXAMPLES.trim_end().split("\n\n"))
        .filter_map(|paragraph| paragraph.split_once('\n'))
        .filter(|(title, _)| *title == name || title.split(' ').next() == Some(name))
        .map(|(_, lines)| lines)
        .collect();
    if examples.is_empty() {
        return command;
    }
    command.help_template(LAYOUT).before_long_help(format!("Examples:\n{}", examples.join("\n")))
}

//! Turns a command line into what it asks for.
//!
//! [`Request::line`] is printed and stored in the journal, so it never holds a private key or `--init-command`.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};

use super::{environment, help, misuse, word_order};
use crate::backup::Place;
use crate::command_line::{CommandLine, WITHHELD};
use crate::flags::{Backup, Cli, Command, Options, Restore, groups};
use crate::kubeconfig;

pub struct Request {
    pub command: Command,
    pub options: Options,
    /// Without the idle flags.
    pub line: CommandLine,
    /// The flags of a move that `status` or `abort` was given, and that do nothing for it.
    pub idle_flags: Vec<String>,
}

/// `variable` looks a name up in the environment.
pub fn parse(
    arguments: Vec<OsString>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Request, clap::Error> {
    let mut root = help::command();
    let program = arguments.first().map(|program| program.to_string_lossy().into()).unwrap_or_default();
    let arguments = word_order::command_first(&root, arguments);
    let arguments = environment::with_defaults(&root, arguments, variable);
    let unused_root = root.clone();
    let matches = root.try_get_matches_from_mut(&arguments)?;
    let Cli { command } = Cli::from_arg_matches(&matches)?;

    let mut line = CommandLine { program, ..CommandLine::default() };
    let (mut parser, mut matches) = (&root, &matches);
    while let Some((name, inner)) = matches.subcommand()
        && let Some(subcommand) = parser.find_subcommand(name)
    {
        line.words.push(name.into());
        parser = subcommand;
        matches = inner;
    }
    let mut options = options(unused_root, &arguments)?;
    let wrong_usage = |mistake| parser.clone().error(ErrorKind::ArgumentConflict, mistake);
    let command = as_of_clusterctl(command, &mut options).map_err(wrong_usage)?;
    // A standby mostly runs in a pod of its own management cluster. An empty --to is a variable that was not set.
    options.has_default_target |=
        options.to.is_none() && matches!(&command, Command::Restore(restore) if restore.follow);
    misuse::check(&command, &options).map_err(wrong_usage)?;

    let idle_flags = read_flags(&mut line, parser, matches);
    // `--dry-run=false` is as good as none, and so is `status --dry-run`.
    options.dry_run &= line.has("dry-run");
    if !options.dry_run {
        line = line.without(&["dry-run"]);
    }
    Ok(Request { command, options, line, idle_flags })
}

/// Reads a line that is known to be right as if its command had every flag, which gives the others their defaults.
fn options(root: clap::Command, arguments: &[OsString]) -> Result<Options, clap::Error> {
    fn with_every_flag(command: clap::Command) -> clap::Command {
        groups::add_missing(command, groups::shared_flags()).mut_subcommands(with_every_flag)
    }
    let mut matches = with_every_flag(root).try_get_matches_from(arguments)?;
    while let Some((_, inner)) = matches.remove_subcommand() {
        matches = inner;
    }
    Options::from_arg_matches(&matches)
}

/// Adds the flags and operands that were typed to `line`, and returns the idle flags.
fn read_flags(line: &mut CommandLine, parser: &clap::Command, matches: &ArgMatches) -> Vec<String> {
    let mut idle_flags = Vec::new();
    for argument in parser.get_arguments() {
        let id = argument.get_id().as_str();
        if matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        if argument.is_hide_set() {
            idle_flags.extend(argument.get_long().map(String::from));
            continue;
        }
        let has_value = argument.get_num_args().is_some_and(|range| range.min_values() > 0);
        for value in matches.get_raw(id).into_iter().flatten() {
            let value = value.to_string_lossy().into_owned();
            // A private key where a public one or a file's name belongs, and a command that may hold credentials.
            let is_secret = value.to_uppercase().contains("AGE-SECRET-KEY") || id == "init_command";
            let value = if is_secret { WITHHELD.into() } else { value };
            match argument.get_long() {
                Some(long) => line.flags.push((long.into(), has_value.then_some(value))),
                None => line.words.push(value),
            }
        }
    }
    idle_flags
}

/// clusterctl says backup and restore with flags of its move.
fn as_of_clusterctl(command: Command, options: &mut Options) -> Result<Command> {
    if !matches!(command, Command::Move) {
        return Ok(command);
    }
    let directory = |flag: &Option<OsString>| {
        flag.clone().filter(|path| !path.is_empty()).map(|path| Place::Directory(path.into()))
    };
    Ok(match (directory(&options.to_directory), directory(&options.from_directory)) {
        (None, None) => command,
        (place @ Some(_), None) => {
            Command::Backup(Backup { place, may_share_folder: true, ..Backup::default() })
        }
        (None, place @ Some(_)) => {
            // clusterctl passes over --kubeconfig here, and restores to a cluster that its user may not have meant.
            // An empty --to-kubeconfig is more likely a variable that was not set.
            options.has_default_target = options.to.is_none()
                && !options.names_source()
                && (!options.dry_run || kubeconfig::has_default());
            Command::Restore(Restore { place, ..Restore::default() })
        }
        (Some(_), Some(_)) => bail!("--to-directory and --from-directory go only one at a time"),
    })
}

//! What a command line asks for, and the mistakes in it that clap cannot see.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};

use super::bearing::bears_on;
use super::help;
use crate::backup::Place;
use crate::command_line::{CommandLine, WITHHELD};
use crate::flags::repository::Backups;
use crate::flags::{Backup, Cli, Command, Options, Restore};
use crate::kubeconfig;
use crate::repository::MARKER;
use crate::store::Location;

pub struct Request {
    pub command: Command,
    pub options: Options,
    /// Without the idle flags.
    pub line: CommandLine,
    /// Those that were given, and do nothing for this command.
    pub idle_flags: Vec<String>,
}

pub fn parse(arguments: Vec<OsString>) -> Result<Request, clap::Error> {
    let mut parser = if arguments.iter().any(|word| word == "-h") { help::short() } else { help::command() };
    let matches = parser.try_get_matches_from_mut(&arguments)?;
    let Cli { command, mut options } = Cli::from_arg_matches(&matches)?;
    let command = self::command(command, &mut options)
        .map_err(|mistake| parser.error(ErrorKind::ArgumentConflict, mistake))?;

    let program = arguments.first().map(|program| program.to_string_lossy().into()).unwrap_or_default();
    let mut line = CommandLine { program, ..CommandLine::default() };
    let typed = read_line(&mut line, &parser, &matches);
    let name = if typed == "move" { command.name() } else { &typed };
    let bears = |flag: &str| match flag {
        "config" | "to-directory" | "from-directory" => bears_on(flag, &typed),
        // With no target, it tells which pivot is meant.
        "cluster" if matches!(command, Command::Status(_) | Command::Abort) => !options.has_target(),
        _ => bears_on(flag, name),
    };
    // `--dry-run=false` is as good as none.
    line.flags.retain(|(flag, _)| flag != "dry-run" || options.dry_run);
    let mut idle_flags: Vec<_> =
        line.flags.extract_if(.., |(flag, _)| !bears(flag)).map(|(flag, _)| flag).collect();
    options.dry_run &= line.has("dry-run");
    idle_flags.dedup();
    Ok(Request { command, options, line, idle_flags })
}

/// Returns the command's name as it was typed.
fn read_line(line: &mut CommandLine, mut parser: &clap::Command, mut matches: &ArgMatches) -> String {
    while let Some((name, inner)) = matches.subcommand()
        && let Some(command) = parser.find_subcommand(name)
    {
        line.words.push(name.into());
        (parser, matches) = (command, inner);
    }
    if line.words.is_empty() {
        line.words.push("move".into());
    }
    let name = line.words.join(" ");
    for argument in parser.get_arguments().filter(|argument| matches.ids().any(|id| id == argument.get_id()))
    {
        let id = argument.get_id().as_str();
        let is_given = matches.value_source(id) == Some(ValueSource::CommandLine);
        for value in matches.get_raw(id).filter(|_| is_given).into_iter().flatten() {
            let value = value.to_string_lossy().into_owned();
            // A private key where a public one or a file's name belongs, and a command that may hold credentials.
            let is_secret = value.to_uppercase().contains("AGE-SECRET-KEY") || id == "init_command";
            let value = if is_secret { WITHHELD.into() } else { value };
            let has_value = argument.get_num_args().is_some_and(|range| range.min_values() > 0);
            match argument.get_long() {
                Some(long) => line.flags.push((long.into(), has_value.then_some(value))),
                None => line.words.push(value),
            }
        }
    }
    name
}

/// clusterctl says backup and restore with flags of its move.
fn command(given: Option<Command>, options: &mut Options) -> Result<Command, &'static str> {
    let directory = |flag: &Option<OsString>| {
        flag.clone().filter(|path| !path.is_empty()).map(|path| Place::Directory(path.into()))
    };
    let command = match (
        given.unwrap_or_default(),
        directory(&options.to_directory),
        directory(&options.from_directory),
    ) {
        (command, None, None) => command,
        (Command::Move, Some(place), None) => {
            Command::Backup(Backup { place: Some(place), may_share_folder: true, ..Backup::default() })
        }
        (Command::Move, None, Some(place)) => {
            // clusterctl passes over --kubeconfig here, and restores to a cluster that its user may not have meant.
            // An empty --to-kubeconfig is more likely a variable that was not set.
            options.has_default_target = options.to.is_none()
                && !options.names_source()
                && (!options.dry_run || kubeconfig::has_default());
            Command::Restore(Restore { place: Some(place), hold: false })
        }
        _ => return Err("--to-directory and --from-directory go only with a move, and only one at a time"),
    };
    misuse_of_repository(&command, options).or_else(|| misuse(&command, options)).map_or(Ok(command), Err)
}

fn misuse(command: &Command, options: &Options) -> Option<&'static str> {
    match command {
        Command::Move if !options.has_target() && !options.dry_run => {
            Some("a move needs a target: give --to, or --dry-run")
        }
        _ if options.take_over.canary.is_some()
            && !matches!(command, Command::Move | Command::Status(_) | Command::Abort) =>
        {
            Some("--canary goes with a move; to try another command on a few Clusters, give it --cluster")
        }
        Command::Abort if options.dry_run => {
            Some("abort has no dry run; `status` shows what it would act on")
        }
        Command::Verify(_) if !options.has_target() => Some("verify needs the target: give --to"),
        Command::Pivot(_) if options.scope.cluster.len() != 1 || options.scope.all_namespaces => {
            Some("a pivot is of one Cluster in one namespace: give --cluster once")
        }
        Command::Restore(_) if !options.has_target() && !options.dry_run => {
            Some("a restore needs a target: give --to, or --dry-run to check the backup alone")
        }
        Command::Backup(_) if options.has_target() || options.scope.to_namespace.is_some() => {
            Some("a backup has no target; to save what a move takes, give the move --backup-to")
        }
        Command::Drill(drill) if drill.local == options.has_target() => {
            Some("a drill needs one scratch cluster: give either --to or --local")
        }
        Command::Drill(drill)
            if drill.backup.is_none() && options.repository.repo.is_none() && !options.names_source() =>
        {
            Some("a drill needs a backup, --repo or --from")
        }
        Command::Move | Command::Pivot(_) => options.scope.misuse(),
        _ if options.backup_to.is_some() && !matches!(command, Command::Status(_) | Command::Abort) => {
            Some("--backup-to goes with a move or a pivot")
        }
        _ => options.scope.misuse(),
    }
}

fn misuse_of_repository(command: &Command, options: &Options) -> Option<&'static str> {
    let (flags, place) =
        (&options.repository, |place: &Option<Place>| place.as_ref().map(ToString::to_string));
    let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
    let (path, takes_repository, needs_either) = match command {
        Command::Backup(Backup { place: given, .. }) | Command::Restore(Restore { place: given, .. }) => {
            (place(given), true, true)
        }
        Command::Verify(verify) => (path(&verify.against), true, true),
        Command::Drill(drill) => (path(&drill.backup), true, false),
        Command::Graph(graph) => (path(&graph.backup), true, false),
        Command::Backups(_) => (None, true, false),
        _ => (path(&options.backup_to), false, false),
    };
    let (has_repository, backup) =
        (flags.repo.is_some(), if let Command::Backup(backup) = command { Some(backup) } else { None });
    let prunes = matches!(command, Command::Backups(Backups::Prune(_)));
    let mistakes = [
        (
            path.as_deref().is_some_and(Location::is_url),
            "a URL is no path: a bucket holds a repository, which `backup`, `restore` and `drill` take as --repo",
        ),
        (
            has_repository && !takes_repository,
            "--repo goes with backup, backups, restore, drill, verify and graph",
        ),
        (
            path.as_ref().is_some_and(|path| Path::new(path).join(MARKER).exists()),
            "that folder is a repository: give it as --repo",
        ),
        (
            prunes && options.scope.is_narrowed(),
            "a prune removes whole generations, so it takes no --cluster and no -l",
        ),
        (has_repository && path.is_some(), "give either a path or --repo"),
        (
            needs_either && !has_repository && path.is_none(),
            "give the backup's path (for verify, as --against), or --repo",
        ),
        (!has_repository && matches!(command, Command::Backups(_)), "give the repository as --repo"),
        (
            flags.generation.is_some() && (!has_repository || backup.is_some() || prunes),
            "--generation picks the one to read from --repo",
        ),
        (
            !has_repository
                && backup.is_some_and(|own| {
                    own.follow || own.policy.is_set() || own.policy.keep_deleted.is_some()
                }),
            "--follow and the --keep flags need --repo",
        ),
        (options.dry_run && backup.is_some_and(|own| own.follow), "--follow has no dry run"),
        (
            matches!(command, Command::Backups(Backups::Prune(policy)) if !policy.is_set()),
            "say what to keep, with --keep-last, --keep-hourly, --keep-daily or --keep-weekly",
        ),
    ];
    mistakes.into_iter().find_map(|(made, mistake)| made.then_some(mistake))
}

//! Which command the flags mean, and the mistakes that clap cannot see.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::backup::Place;
use crate::flags::repository::Backups;
use crate::flags::{Backup, Command, Options, Restore};
use crate::repository::{Location, MARKER};

/// clusterctl says backup and restore with flags of its move.
pub fn command(given: Option<Command>, options: &Options) -> Result<Command, &'static str> {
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
            Command::Backup(Backup { place: Some(place), ..Backup::default() })
        }
        (Command::Move, None, Some(place)) => Command::Restore(Restore { place: Some(place), hold: false }),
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
            && !matches!(command, Command::Move | Command::Status | Command::Abort) =>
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
        _ if options.backup_to.is_some() && !matches!(command, Command::Status | Command::Abort) => {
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

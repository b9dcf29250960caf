//! Which command the flags mean, and the mistakes that clap cannot see.

use std::ffi::OsString;

use crate::backup::Place;
use crate::flags::{Backup, Command, Options, Restore};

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
        (Command::Move, Some(place), None) => Command::Backup(Backup { place, no_pause: false }),
        (Command::Move, None, Some(place)) => Command::Restore(Restore { place, hold: false }),
        _ => return Err("--to-directory and --from-directory go only with a move, and only one at a time"),
    };
    misuse(&command, options).map_or(Ok(command), Err)
}

fn misuse(command: &Command, options: &Options) -> Option<&'static str> {
    match command {
        Command::Move if !options.has_target() && !options.dry_run => {
            Some("a move needs a target: give --to, or --dry-run")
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
        Command::Drill(_) if !options.has_target() => Some("a drill needs a scratch cluster: give --to"),
        Command::Drill(drill) if drill.backup.is_none() && !options.names_source() => {
            Some("a drill needs a backup, or --from")
        }
        Command::Move | Command::Pivot(_) => options.scope.misuse(),
        _ if options.backup_to.is_some() && !matches!(command, Command::Status | Command::Abort) => {
            Some("--backup-to goes with a move or a pivot")
        }
        _ => options.scope.misuse(),
    }
}

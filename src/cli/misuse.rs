//! The mistakes in a command line that clap cannot see, since they depend on a flag's value or on the disk.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::backup::Place;
use crate::flags::repository::Backups;
use crate::flags::{Backup, Command, Options, Restore};
use crate::repository::MARKER;
use crate::store::Location;

pub fn check(command: &Command, options: &Options) -> Result<()> {
    if let Some(path) = path_of_backup(command, options) {
        ensure!(
            !Location::is_url(&path),
            "a URL is no path: a bucket holds a repository, which `backup`, `restore` and `drill` take as --repo"
        );
        ensure!(!Path::new(&path).join(MARKER).exists(), "that folder is a repository: give it as --repo");
    }
    let scope = &options.scope;
    if scope.all_namespaces && scope.to_namespace.is_some() {
        bail!("--to-namespace takes one namespace, so not -A");
    }
    ensure!(!scope.includes_a_kind_that_it_leaves(), "a kind cannot be both included and left");

    // `--to=` names no target, and `--dry-run=false` asks for no dry run.
    let (has_target, dry_run) = (options.has_target(), options.dry_run);
    match command {
        Command::Move => ensure!(has_target || dry_run, "a move needs a target: give --to, or --dry-run"),
        Command::Abort => ensure!(!dry_run, "abort has no dry run; `status` shows what it would act on"),
        Command::Verify(_) => ensure!(has_target, "verify needs the target: give --to"),
        Command::Pivot(_) => {
            ensure!(scope.cluster.len() == 1, "a pivot is of one Cluster: give --cluster once");
        }
        Command::Retire => ensure!(
            has_target && options.names_source(),
            "retire needs both sides: give the old management cluster as --from, and the new one as --to"
        ),
        Command::Restore(restore) if restore.follow => {
            ensure!(has_target && !dry_run, "--follow needs a target, and has no dry run");
        }
        Command::Restore(restore) if restore.missing || !restore.only.is_empty() => {
            ensure!(has_target, "give --to the management cluster that has lost the objects");
        }
        Command::Restore(_) => ensure!(
            has_target || dry_run,
            "a restore needs a target: give --to, or --dry-run to check the backup alone"
        ),
        Command::Backup(backup) => {
            ensure!(
                !has_target,
                "a backup has no target; to save what a move takes, give the move --backup-to"
            );
            ensure!(!(backup.follow && dry_run), "--follow has no dry run");
        }
        Command::Drill(drill) => {
            ensure!(
                drill.local != has_target,
                "a drill needs one scratch cluster: give either --to or --local"
            );
            ensure!(
                drill.backup.is_some() || options.repository.repo.is_some() || options.names_source(),
                "a drill needs a backup, --repo or --from"
            );
        }
        _ => {}
    }
    Ok(())
}

fn path_of_backup(command: &Command, options: &Options) -> Option<String> {
    let path = match command {
        Command::Backup(Backup { place, .. }) | Command::Restore(Restore { place, .. }) => {
            return place.as_ref().map(Place::to_string);
        }
        Command::Backups(Backups::Export { place }) => return Some(place.to_string()),
        Command::Verify(verify) => &verify.against,
        Command::Drill(drill) => &drill.backup,
        Command::Graph(graph) => &graph.backup,
        _ => &options.backup_to,
    };
    path.as_ref().map(|path| path.display().to_string())
}

//! Which of the shared flags have an effect on which command. Every command accepts all of them, since a
//! script may give `status` and `abort` the flags of its move.

const ON_A_SOURCE: &str = "move,pivot,status,abort,graph,backup,restore,drill,backups diff";
const ON_A_TARGET: &str = "move,pivot,status,abort,verify,restore,drill";
const ON_OBJECTS: &str =
    "move,pivot,status,abort,graph,verify,backup,restore,drill,backups show,backups diff";
const WRITING: &str = "move,pivot,abort,backup,restore,drill";
const READING_A_BACKUP: &str = "graph,verify,restore,drill,backups show,backups diff";

/// Each row has flags, and then the commands that they bear on.
const ROWS: &[(&str, &[&str])] = &[
    ("from from-context", &[ON_A_SOURCE]),
    ("to to-context to-namespace", &[ON_A_TARGET]),
    ("concurrency", &[ON_A_SOURCE, ON_A_TARGET]),
    ("request-timeout retry-budget", &[ON_OBJECTS, "backups list,backups prune"]),
    ("output v", &[ON_OBJECTS, "backups list,backups prune,load-images"]),
    ("namespace", &[ON_OBJECTS, "backups prune"]),
    ("skip-check include-kind leave-kind profile", &[ON_OBJECTS]),
    ("all-namespaces", &["move,status,abort,graph,verify,backup,restore,drill"]),
    ("cluster", &["move,pivot,backup", READING_A_BACKUP]),
    ("selector", &["move,backup", READING_A_BACKUP]),
    ("dry-run", &["move,pivot,backup,restore,drill,backups prune,load-images"]),
    ("canary config to-directory from-directory", &["move"]),
    ("backup-to wait-ready", &["move,pivot"]),
    ("wait no-wait take-over-timeout observe", &["move,pivot,abort,verify,restore"]),
    ("record", &["move,pivot,abort,restore"]),
    ("max-paused grace-period lock-term hide-api-warnings", &[WRITING]),
    ("max-failures", &["move,backup,restore,drill"]),
    ("pause-timeout", &["move,pivot,abort,backup,drill,backups diff"]),
    ("block-move-timeout", &["move,pivot,abort,backup"]),
    ("webhook-timeout stable-for", &["move,pivot,restore,drill"]),
    ("repo", &[READING_A_BACKUP, "backup,backups list,backups prune"]),
    ("generation", &[READING_A_BACKUP]),
    ("no-expansion-limit", &[READING_A_BACKUP, "backup"]),
    ("no-encryption", &["backup"]),
    ("recipient recipients-file", &["move,pivot,backup"]),
    ("identity passphrase-file", &[READING_A_BACKUP, "move,pivot,backup,backups list,backups prune"]),
];

/// `flag` is a long name, and `command` is spelled as in `backups list`. A command's own flags have no row.
pub fn bears_on(flag: &str, command: &str) -> bool {
    let row = ROWS.iter().find(|(flags, _)| flags.split(' ').any(|name| name == flag));
    let is_meant =
        |name: &str| name == command || name.split_once(' ').is_some_and(|(parent, _)| parent == command);
    row.is_none_or(|(_, commands)| commands.iter().flat_map(|list| list.split(',')).any(is_meant))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::CommandFactory;

    use super::*;
    use crate::flags::Cli;

    #[test]
    fn each_shared_flag_has_a_row_and_each_row_names_real_commands() {
        let root = Cli::command();
        let shared: BTreeSet<_> = root.get_arguments().filter_map(|flag| flag.get_long()).collect();
        assert_eq!(shared, ROWS.iter().flat_map(|(flags, _)| flags.split(' ')).collect());
        for name in ROWS.iter().flat_map(|(_, commands)| *commands).flat_map(|list| list.split(',')) {
            assert!(
                name.split(' ').try_fold(&root, |parent, word| parent.find_subcommand(word)).is_some(),
                "{name}"
            );
        }
    }
}

//! Adds the repository and the keys that the environment names, where the command line names none.
//!
//! They become flags, so that a printed command and the journal have them too. Clap's own `env` will not do: it would
//! make `restore PATH` wrong usage, and have `drill --from` read the repository.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

const REPO: &str = "CAPI_MOVE_REPO";
const IDENTITY: &str = "CAPI_MOVE_IDENTITY";
const RECIPIENT: &str = "CAPI_MOVE_RECIPIENT";

/// `words` have the command's name first. An empty variable is as good as none.
pub fn with_defaults(
    root: &Command,
    mut words: Vec<OsString>,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Vec<OsString> {
    let [repo, identity, recipient] =
        [REPO, IDENTITY, RECIPIENT].map(|name| variable(name).filter(|value| !value.is_empty()));
    if repo.is_none() && identity.is_none() && recipient.is_none() {
        return words;
    }
    // A flag that is required may be just what is missing.
    let Ok(matches) = root.clone().ignore_errors(true).try_get_matches_from(&words) else { return words };
    let (mut command, mut typed) = (Vec::new(), &matches);
    while let Some((name, inner)) = typed.subcommand() {
        command.push(name);
        typed = inner;
    }

    let mut add = |flag: &str, value: Option<OsString>| {
        let Some(value) = value else { return };
        let mut word = OsString::from(format!("--{flag}="));
        word.push(value);
        words.insert(1 + command.len(), word);
    };
    if needs_repository(&command, typed) {
        add("repo", repo);
    }
    if reads_a_backup(&command) && !has_any(typed, &["identity", "passphrase_file"]) {
        add("identity", identity);
    }
    let keys = ["recipient", "recipients_file", "passphrase_file", "no_encryption"];
    if writes_a_backup(&command, typed) && !has_any(typed, &keys) {
        add("recipient", recipient);
    }
    words
}

fn needs_repository(command: &[&str], typed: &ArgMatches) -> bool {
    match command {
        ["backups", _] => !has_any(typed, &["repo"]),
        ["backup" | "restore"] => !has_any(typed, &["repo", "place"]),
        ["verify"] => !has_any(typed, &["repo", "against"]),
        ["drill"] => !has_any(typed, &["repo", "backup", "from", "from_context"]),
        ["graph"] => has_any(typed, &["generation"]) && !has_any(typed, &["repo", "backup"]),
        _ => false,
    }
}

fn reads_a_backup(command: &[&str]) -> bool {
    matches!(command, ["backups", _] | ["restore" | "verify" | "drill" | "graph"])
}

fn writes_a_backup(command: &[&str], typed: &ArgMatches) -> bool {
    match command {
        ["backup"] | ["backups", "export"] => true,
        ["move" | "pivot"] => has_any(typed, &["backup_to", "to_directory"]),
        _ => false,
    }
}

fn has_any(typed: &ArgMatches, ids: &[&str]) -> bool {
    let mut known = typed.ids().map(|id| id.as_str()).filter(|id| ids.contains(id));
    known.any(|id| typed.value_source(id) == Some(ValueSource::CommandLine))
}

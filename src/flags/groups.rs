//! The groups in which a command takes the flags of [`Options`].
//!
//! A command takes a flag only if it acts on it, so any other flag is wrong usage. The exceptions are `status`
//! and `abort`, which an operator gives the flags of the move that has stopped: see [`Declare::ignores`].

use clap::{Arg, Args, Command};

use super::Options;

/// Flags by their long names.
pub type Group = &'static [&'static str];

pub const OUTPUT: Group = &["output", "v"];
pub const DRY_RUN: Group = &["dry-run"];
pub const RETRIES: Group = &["request-timeout", "retry-budget"];
pub const SOURCE: Group = &["from", "from-context", "concurrency", "hide-api-warnings"];
pub const TARGET: Group = &["to", "to-context", "to-namespace", "concurrency", "hide-api-warnings"];
pub const SCOPE: Group = &["namespace", "cluster", "include-kind", "leave-kind", "profile", "skip-check"];
pub const FLEET: Group = &["all-namespaces", "selector"];
pub const WRITING: Group = &["max-paused", "max-failures", "grace-period", "lock-term"];
pub const PAUSING: Group = &["pause-timeout", "block-move-timeout"];
pub const LEAVING: Group = &["wait-ready", "backup-to", "hand-over-gitops"];
pub const ARRIVING: Group = &["webhook-timeout", "stable-for"];
pub const INSTALLING: Group = &["init-command", "provider-timeout"];
pub const TAKE_OVER: Group = &["wait", "no-wait", "take-over-timeout", "observe"];
pub const RECORD: Group = &["record"];
pub const REPOSITORY: Group = &["repo", "identity", "passphrase-file"];
pub const READING_A_BACKUP: Group =
    &["repo", "generation", "identity", "passphrase-file", "no-expansion-limit"];
/// A writer reads the earlier backup too, to know that the new one is as good.
pub const WRITING_A_BACKUP: Group =
    &["recipient", "recipients-file", "identity", "passphrase-file", "no-expansion-limit"];

/// Of `move` and `pivot`.
pub const MOVING: &[Group] = &[
    SOURCE,
    TARGET,
    SCOPE,
    DRY_RUN,
    OUTPUT,
    RETRIES,
    WRITING,
    PAUSING,
    LEAVING,
    ARRIVING,
    INSTALLING,
    TAKE_OVER,
    RECORD,
    WRITING_A_BACKUP,
];
/// What `move` has beyond a pivot.
pub const MOVE_ONLY: &[Group] = &[FLEET, &["canary", "config", "to-directory", "from-directory"]];

/// Every flag of [`Options`].
pub fn shared_flags() -> Vec<Arg> {
    Options::augment_args(Command::new("")).get_arguments().cloned().collect()
}

/// For a command's `#[command(…)]` attribute.
pub trait Declare {
    fn takes(self, groups: &[Group]) -> Self;
    /// Accepts those that it does not take, and hides them. A hidden flag gets a warning that it does nothing.
    fn ignores(self, groups: &[Group]) -> Self;
}

impl Declare for Command {
    fn takes(self, groups: &[Group]) -> Self {
        add_missing(self, flags_in(groups))
    }

    fn ignores(self, groups: &[Group]) -> Self {
        add_missing(self, flags_in(groups).map(|flag| flag.hide(true)))
    }
}

fn flags_in(groups: &[Group]) -> impl Iterator<Item = Arg> {
    let names = groups.concat();
    shared_flags().into_iter().filter(move |flag| flag.get_long().is_some_and(|long| names.contains(&long)))
}

/// The help lists them after the flags that the command has already.
pub fn add_missing(mut command: Command, flags: impl IntoIterator<Item = Arg>) -> Command {
    for flag in flags {
        if command.get_arguments().all(|own| own.get_id() != flag.get_id()) {
            command = command.arg(flag.display_order(None));
        }
    }
    command
}

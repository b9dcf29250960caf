//! Lets flags stand before the command, as in `clusterctl -v 5 move` and `kubectl -n fleet get`.
//!
//! A flag's value is never taken for the command: `-n abort status` is a `status`.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Moves the command's name to the front, which is where clap looks for it. With no name, it is `move`.
pub fn command_first(root: &Command, mut words: Vec<OsString>) -> Vec<OsString> {
    let switches = switches(root);
    let mut command = Some(root);
    // The program's name and the command's words so far are before `front`.
    let mut front = 1;
    let mut place = 1;
    while let Some(parent) = command.filter(|command| command.has_subcommands())
        && let Some(word) = words.get(place).map(|word| word.to_string_lossy())
    {
        if !word.starts_with('-') {
            command = parent.find_subcommand(&*word);
            words[front..=place].rotate_right(1);
            front += 1;
        } else if is_followed_by_value(&word, &switches) {
            place += 1;
        }
        place += 1;
    }
    let asks_about_program = words.get(1).is_some_and(|word| BUILT_IN.iter().any(|own| word == own));
    if front == 1 && !asks_about_program {
        words.insert(words.len().min(1), "move".into());
    }
    words
}

/// Clap adds these by itself.
const BUILT_IN: [&str; 4] = ["-h", "--help", "-V", "--version"];

/// The flags of all commands that take no value from the next word.
fn switches(command: &Command) -> Vec<&Arg> {
    let is_switch = |flag: &&Arg| !flag.get_action().takes_values() || flag.is_require_equals_set();
    command.get_arguments().filter(is_switch).chain(command.get_subcommands().flat_map(switches)).collect()
}

/// An unknown flag counts as one that is, so that clap's error names the flag and not its value.
fn is_followed_by_value(word: &str, switches: &[&Arg]) -> bool {
    if BUILT_IN.contains(&word) {
        return false;
    }
    if let Some(long) = word.strip_prefix("--") {
        return !long.contains('=') && switches.iter().all(|switch| switch.get_long() != Some(long));
    }
    // `-l` and `-Al` are, and `-A` and `-v5` are not.
    let is_switch = |letter: &char| switches.iter().any(|switch| switch.get_short() == Some(*letter));
    word.chars().skip(1).skip_while(is_switch).count() == 1
}

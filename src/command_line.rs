//! A run's command line, from which the commands that it tells its operator to type are made.
//!
//! Anyone who can write a ConfigMap can forge a journal. So a recorded line is filtered again when it is read,
//! and can name neither a kubeconfig nor a program to run.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::Side;
use crate::model::content::quoted;

/// Stands for a value that is not to be shown or stored.
pub const WITHHELD: &str = "WITHHELD";

const SIDES: [&str; 4] = ["from", "from-context", "to", "to-context"];
/// With the sides, what `status` and `abort` need to find the same work.
const PLACE: [&str; 4] = ["namespace", "all-namespaces", "to-namespace", "profile"];
/// With those, what a journal keeps, and all that is believed of one. None of them runs a program.
const RECORDED: [&str; 26] = [
    "cluster",
    "selector",
    "include-kind",
    "leave-kind",
    "skip-check",
    "canary",
    "hold",
    "hand-over-gitops",
    "max-failures",
    "max-paused",
    "concurrency",
    "no-expansion-limit",
    "wait",
    "no-wait",
    "observe",
    "record",
    "backup-to",
    "to-directory",
    "from-directory",
    "repo",
    "generation",
    "no-encryption",
    "recipient",
    "recipients-file",
    "identity",
    "passphrase-file",
];

/// Those that name a file which a run reads.
const FILES: [&str; 4] = ["profile", "recipients-file", "identity", "passphrase-file"];

/// The journal stores this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CommandLine {
    /// As it was typed, so that the shell finds it again.
    #[serde(skip)]
    pub program: String,
    /// The subcommand, and then its operands.
    pub words: Vec<String>,
    /// By their long names.
    pub flags: Vec<(String, Option<String>)>,
    /// A restore that is given the old source checks it, and so must the one that finishes it.
    #[serde(default, rename = "hadSource")]
    pub had_source: bool,
}

impl CommandLine {
    pub fn value(&self, flag: &str) -> Option<&str> {
        self.flags.iter().find(|(name, _)| name == flag)?.1.as_deref().filter(|value| !value.is_empty())
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|(name, value)| name == flag && value.as_deref() != Some(""))
    }

    pub fn names(&self, side: Side) -> bool {
        flags_of(side).iter().any(|flag| self.has(flag))
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.flags
            .iter()
            .filter(|(name, _)| FILES.contains(&name.as_str()))
            .filter_map(|(_, file)| file.as_deref())
    }

    /// Whether a backup goes through its stdin or its stdout.
    pub fn is_piped(&self) -> bool {
        self.words.iter().any(|word| word == "-")
            || self.flags.iter().any(|(_, value)| value.as_deref() == Some("-"))
    }

    /// For a side whose kubeconfig this run does not know.
    pub fn with_placeholder(&self, side: Side) -> Self {
        self.with(flags_of(side)[0], Some(&placeholder(side)))
    }

    pub fn with(&self, flag: &str, value: Option<&str>) -> Self {
        let mut line = self.without(&[flag]);
        line.flags.push((flag.into(), value.map(Into::into)));
        line
    }

    pub fn without(&self, flags: &[&str]) -> Self {
        self.keeping(|flag| !flags.contains(&flag))
    }

    pub fn without_side(&self, side: Side) -> Self {
        self.without(&flags_of(side))
    }

    fn keeping(&self, is_kept: impl Fn(&str) -> bool) -> Self {
        let mut line = self.clone();
        line.flags.retain(|(name, _)| is_kept(name));
        line
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        self.without(&["all-namespaces"]).with("namespace", Some(namespace))
    }

    /// Another command on the same sides and namespaces.
    pub fn as_command(&self, command: &str) -> Self {
        // With no target, it is the Cluster that tells which pivot is meant.
        let picks_pivot = self.words.first().is_some_and(|own| own == "pivot") && !self.names(Side::Target);
        let line = self.keeping(|flag| {
            SIDES.contains(&flag) || PLACE.contains(&flag) || (flag == "cluster" && picks_pivot)
        });
        let line = Self { words: vec![command.into()], ..line };
        // A restore with no -n takes every namespace, and the other commands take only one.
        if line.has("namespace") { line } else { line.without(&["namespace"]).with("all-namespaces", None) }
    }

    pub fn with_sides_swapped(&self) -> Self {
        let mut line = self.clone();
        for (name, _) in &mut line.flags {
            if let Some(place) = SIDES.iter().position(|side| side == name) {
                *name = SIDES[(place + 2) % SIDES.len()].into();
            }
        }
        line
    }

    /// Without the kubeconfigs, which are this machine's.
    pub fn for_journal(&self) -> Self {
        Self {
            program: String::new(),
            had_source: self.names(Side::Source),
            ..self.keeping(|flag| PLACE.contains(&flag) || RECORDED.contains(&flag))
        }
    }

    /// The command that a journal has, with this one's program and kubeconfigs.
    pub fn resuming(&self, recorded: &Self) -> Self {
        let (mut line, recorded) = (self.keeping(|flag| SIDES.contains(&flag)), recorded.for_journal());
        line.words = recorded.words;
        line.flags.extend(recorded.flags);
        line
    }

    /// The flags by which clusterctl reaches the target, each after a space.
    pub fn clusterctl_flags(&self) -> String {
        let [file, context] = flags_of(Side::Target).map(|flag| self.value(flag));
        // It takes no list, and with no flag at all it would act on whatever cluster is current.
        let file = match file {
            Some(file) if !file.contains(':') => quoted(file),
            _ => placeholder(Side::Target),
        };
        let context = context.map(|name| format!(" --kubeconfig-context {}", quoted(name)));
        format!(" --kubeconfig {file}{}", context.unwrap_or_default())
    }

    /// How kubectl reaches a side, with a placeholder if the flags do not say.
    pub fn kubectl(&self, side: Side) -> String {
        let [files, context] = flags_of(side).map(|flag| self.value(flag));
        let context = context.map(|name| format!(" --context {}", quoted(name))).unwrap_or_default();
        let kubectl = match files {
            // Only the variable takes a list.
            Some(list) if list.contains(':') => format!("KUBECONFIG={} kubectl", quoted(list)),
            Some(file) => format!("kubectl --kubeconfig {}", quoted(file)),
            None if self.names(side) => "kubectl".into(),
            None => format!("kubectl --kubeconfig {}", placeholder(side)),
        };
        kubectl + &context
    }
}

/// Stands for a side's kubeconfig.
pub fn placeholder(side: Side) -> String {
    format!("{}.kubeconfig", side.to_string().to_uppercase())
}

/// Those for its kubeconfig and for its context.
pub fn flags_of(side: Side) -> [&'static str; 2] {
    if side == Side::Source { [SIDES[0], SIDES[1]] } else { [SIDES[2], SIDES[3]] }
}

/// Ready for a shell. The sides and the namespace come first, wherever they were given.
impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quoted(&self.program))?;
        for word in &self.words {
            // An operand is a path, and must not pass for a flag.
            let folder = if word.len() > 1 && word.starts_with('-') { "./" } else { "" };
            write!(f, " {}", quoted(&format!("{folder}{word}")))?;
        }
        let mut flags: Vec<_> = self.flags.iter().collect();
        flags.sort_by_key(|(name, _)| SIDES.iter().chain(&PLACE).take_while(|first| *first != name).count());
        for (name, value) in flags {
            match (name.as_str(), value) {
                ("all-namespaces", _) => f.write_str(" -A")?,
                ("namespace", Some(value)) => write!(f, " -n {}", quoted(value))?,
                (_, Some(value)) if value.starts_with('-') => write!(f, " --{name}={}", quoted(value))?,
                (_, Some(value)) => write!(f, " --{name} {}", quoted(value))?,
                (_, None) => write!(f, " --{name}")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(words: &[&str], flags: &[(&str, &str)]) -> CommandLine {
        CommandLine {
            program: "capi-move".into(),
            words: words.iter().map(|&word| word.into()).collect(),
            flags: flags.iter().map(|&(name, value)| (name.into(), Some(value.into()))).collect(),
            had_source: false,
        }
    }

    #[test]
    fn a_shell_gets_each_value_back_as_one_word() {
        let shown =
            line(&["restore", "-x $(y)"], &[("selector", "a in (b)"), ("to", "it's"), ("record", "-r")]);
        assert_eq!(
            shlex::split(&shown.to_string()).unwrap(),
            ["capi-move", "restore", "./-x $(y)", "--to", "it's", "--selector", "a in (b)", "--record=-r"]
        );
    }

    #[test]
    fn a_journal_cannot_name_a_kubeconfig_or_a_program() {
        let forged =
            [("cluster", "a"), ("to", "theirs"), ("kubeconfig", "theirs"), ("init-command", "reboot")];
        let resumed =
            line(&["status"], &[("from", "mine"), ("output", "json")]).resuming(&line(&["pivot"], &forged));
        assert_eq!(resumed.to_string(), "capi-move pivot --from mine --cluster a");
    }

    #[test]
    fn kubectl_gets_a_list_of_files_in_its_variable() {
        let kubectl = |flags| line(&[], flags).kubectl(Side::Target);
        assert_eq!(kubectl(&[("to", "a:b"), ("to-context", "c")]), "KUBECONFIG=a:b kubectl --context c");
        assert_eq!(kubectl(&[("from", "a")]), "kubectl --kubeconfig TARGET.kubeconfig");
    }
}

//! Answers from a journal of an earlier format, which has not recorded all that today's does.

use crate::command_line::CommandLine;
use crate::model::Snapshot;
use crate::plan::{Pins, Plan, Unit};
use crate::protocol::{Header, Purpose, UnitRecord};

/// The command that goes on with a header's work. Where none is recorded, a restore may have had --hold, which is the
/// safe guess.
pub fn command(header: &Header, namespace: &str, is_pivot: bool) -> CommandLine {
    // Whoever can write a ConfigMap must not get any other command printed as our advice.
    if let Some(line) = &header.command
        && line
            .words
            .first()
            .is_some_and(|word| ["move", "pivot", "restore", "retire"].contains(&word.as_str()))
    {
        return line.clone();
    }
    let words: &[&str] = match header.purpose {
        Purpose::Restore => &["restore", "PATH-OF-THE-BACKUP"],
        _ if is_pivot => &["pivot"],
        _ => &["move"],
    };
    let mut flags = Vec::new();
    for name in header.chosen.iter().flatten() {
        flags.push(("cluster".into(), Some(name.clone())));
    }
    if let Some((_, to)) = &header.renamed {
        flags.push(("to-namespace".into(), Some(to.clone())));
    }
    if header.purpose == Purpose::Restore {
        flags.push(("hold".into(), None));
    }
    let words = words.iter().map(|&word| word.into()).collect();
    CommandLine { words, flags, ..CommandLine::default() }.in_namespace(namespace)
}

/// What the target has lost of a unit. Format 1 has a count of its objects, and not their names.
pub fn lost_by_count(
    record: &UnitRecord,
    unit: &Unit,
    (source, target): (&Snapshot, &Snapshot),
    namespace: &str,
    pins: &Pins,
) -> Option<String> {
    if record.objects == 0 {
        return None;
    }
    let copies = Plan::new(target, namespace, &[], pins).unit(&record.name).members;
    let uncopied = unit
        .members
        .iter()
        .filter(|member| source.get(&member.key).is_some() && target.get(&member.key).is_none());
    let (found, expected) =
        (copies.iter().filter(|copy| !copy.is_terminating()).chain(uncopied).count(), record.objects);
    if found >= expected {
        return None;
    }
    Some(format!("{} of the {expected} objects that were copied to it", expected - found))
}

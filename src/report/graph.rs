//! A plan as a tree, or as a picture's source. A name may hold any character, so each format
//! escapes it.

use std::collections::BTreeMap;
use std::fmt::{Formatter, Result};

use schemars::JsonSchema;
use serde::Serialize;

use super::escape;
use crate::model::capi::CLUSTER;
use crate::model::content::count;
use crate::plan::explain::{Entry, Fate, OWNED};

/// The columns that the text of a line has, however deep it is.
const NARROWEST: usize = 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Style {
    Tree,
    Dot,
    Mermaid,
    Json,
}

#[derive(Clone, JsonSchema, Serialize)]
pub struct GraphReport {
    #[serde(skip)]
    pub style: Style,
    #[serde(skip)]
    pub is_of_backup: bool,
    pub objects: Vec<Entry>,
}

fn colour(fate: Fate) -> &'static str {
    match fate {
        Fate::Moved => "#d3f0d3",
        Fate::CopiedAndKept => "#d6e6fb",
        Fate::Left => "#fbdcd6",
    }
}

/// Replaces each character that is not plainly text.
fn escaped(text: &str, escape: impl Fn(u32) -> String) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " ./-:".contains(c);
    text.chars().map(|c| if is_plain(c) { c.into() } else { escape(c.into()) }).collect()
}

impl GraphReport {
    /// `width` is that of the terminal, if it is shown on one.
    pub(super) fn show(&self, f: &mut Formatter, width: Option<usize>) -> Result {
        match self.style {
            Style::Dot => self.dot(f),
            Style::Mermaid => self.mermaid(f),
            Style::Tree | Style::Json => self.tree(f, width.unwrap_or(usize::MAX)),
        }
    }

    fn words(&self, fate: Fate) -> &'static str {
        match fate {
            Fate::Left if self.is_of_backup => "would not be restored",
            _ if self.is_of_backup => "would be restored",
            Fate::Moved => "would move",
            Fate::CopiedAndKept => "would be copied and kept",
            Fate::Left => "would stay",
        }
    }

    /// What there is to say of an object, unless its owner simply takes it along.
    fn notes(&self, entry: &Entry) -> Vec<String> {
        let Entry { fate, parent, via, reason, cause, .. } = entry;
        let tie = match (cause.as_ref().filter(|cause| cause.field.is_some()), parent) {
            (Some(cause), _) => Some(cause.to_string()),
            (None, Some(_)) if *via == OWNED => None,
            (None, Some(parent)) => Some(format!("{via} {}", self.objects[*parent].key)),
            (None, None) => (!entry.key.is(CLUSTER)).then(|| (*via).into()),
        };
        let is_plain = *fate == Fate::Moved || (self.is_of_backup && *fate != Fate::Left);
        let fate = match reason {
            Some(reason) if !is_plain => Some(format!("{}: {reason}", self.words(*fate))),
            _ => None,
        };
        tie.into_iter().chain(fate).map(|note| format!("({note})")).collect()
    }

    /// A line that is too long goes on under its own start, so that the branches stay whole.
    fn tree(&self, f: &mut Formatter, width: usize) -> Result {
        let mut children = vec![Vec::new(); self.objects.len()];
        let mut open = Vec::new();
        for (index, entry) in self.objects.iter().enumerate().rev() {
            match entry.parent {
                Some(parent) => children[parent].push(index),
                None => open.push((index, String::new(), "", "")),
            }
        }
        while let Some((index, indent, branch, trunk)) = open.pop() {
            let entry = &self.objects[index];
            let first = format!("{indent}{branch}");
            let further = format!("{indent}{trunk}{}", if children[index].is_empty() { "  " } else { "│ " });
            let mut paragraph = |text: &str, start: &str| {
                let options = textwrap::Options::new(width.max(further.chars().count() + NARROWEST))
                    .word_splitter(textwrap::WordSplitter::NoHyphenation);
                writeln!(
                    f,
                    "{}",
                    textwrap::fill(
                        &escape::line(text),
                        options.initial_indent(start).subsequent_indent(&further)
                    )
                )
            };
            paragraph(&entry.key.to_string(), &first)?;
            self.notes(entry).iter().try_for_each(|note| paragraph(note, &further))?;
            open.extend(children[index].iter().enumerate().map(|(from_last, &child)| {
                let (branch, next) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
                (child, format!("{indent}{trunk}"), branch, next)
            }));
        }
        let mut totals = BTreeMap::<_, usize>::new();
        for entry in &self.objects {
            *totals.entry(self.words(entry.fate)).or_default() += 1;
        }
        totals.iter().try_for_each(|(fate, &objects)| writeln!(f, "{} {fate}.", count(objects, "object")))
    }

    fn dot(&self, f: &mut Formatter) -> Result {
        writeln!(
            f,
            "digraph plan {{\n  rankdir=LR\n  node [shape=box, style=\"filled,rounded\", fontname=\"sans-serif\"]"
        )?;
        for (index, Entry { key, fate, parent, via, .. }) in self.objects.iter().enumerate() {
            // Graphviz reads entities first and backslashes second.
            let name = escaped(&key.to_string().replace('\\', "\\\\"), |code| format!("&#{code};"));
            writeln!(
                f,
                "  n{index} [label=\"{name}\\n{}\", fillcolor=\"{}\"]",
                self.words(*fate),
                colour(*fate)
            )?;
            if let Some(parent) = parent {
                writeln!(f, "  n{parent} -> n{index}{}", if *via == OWNED { "" } else { " [style=dashed]" })?;
            }
        }
        writeln!(f, "}}")
    }

    fn mermaid(&self, f: &mut Formatter) -> Result {
        writeln!(f, "flowchart LR")?;
        for (index, Entry { key, fate, parent, via, .. }) in self.objects.iter().enumerate() {
            // Mermaid draws `fa:fa-x` as an icon.
            let name = escaped(&key.to_string(), |code| format!("#{code};")).replace(':', "#58;");
            writeln!(f, "  n{index}[\"{name}<br>{}\"]:::fate{}", self.words(*fate), *fate as u8)?;
            if let Some(parent) = parent {
                writeln!(f, "  n{parent} {} n{index}", if *via == OWNED { "-->" } else { "-.->" })?;
            }
        }
        let fates = [Fate::Moved, Fate::CopiedAndKept, Fate::Left];
        fates.into_iter().try_for_each(|fate| {
            writeln!(f, "  classDef fate{} fill:{},color:#000", fate as u8, colour(fate))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Key;

    #[test]
    fn a_name_stays_text_in_every_format() {
        let key = Key::new(("rbac.authorization.k8s.io", "Role"), "fleet", "a\"];\n\u{1b}[2J<b>\\N`x`");
        let objects =
            vec![Entry { key, fate: Fate::Left, parent: None, via: "root", reason: None, cause: None }];
        let show = |style| {
            let graph = GraphReport { style, is_of_backup: false, objects: objects.clone() };
            std::fmt::from_fn(|f| graph.show(f, None)).to_string()
        };
        assert_eq!(show(Style::Tree).lines().count(), 3, "its name, its note and the total");
        assert!(!show(Style::Tree).contains('\u{1b}'));
        assert!(
            show(Style::Dot)
                .contains("fleet/a&#34;&#93;&#59;&#10;&#27;&#91;2J&#60;b&#62;&#92;&#92;N&#96;x&#96;\\n")
        );
        assert!(
            show(Style::Mermaid).contains("fleet/a#34;#93;#59;#10;#27;#91;2J#60;b#62;#92;N#96;x#96;<br>")
        );
    }
}

//! A plan as a tree, or as a picture's source. A name may hold any character, so each format
//! escapes it.

use std::fmt::{Display, Formatter, Result};

use serde::Serialize;

use crate::plan::explain::{Entry, Fate, OWNED};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Style {
    Tree,
    Dot,
    Mermaid,
    Json,
}

#[derive(Clone, Serialize)]
pub struct GraphReport {
    #[serde(skip)]
    pub style: Style,
    pub objects: Vec<Entry>,
}

impl Display for GraphReport {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self.style {
            Style::Dot => self.dot(f),
            Style::Mermaid => self.mermaid(f),
            Style::Tree | Style::Json => self.tree(f),
        }
    }
}

fn words(fate: Fate) -> &'static str {
    match fate {
        Fate::Moved => "moved",
        Fate::CopiedAndKept => "copied and kept",
        Fate::Left => "left",
    }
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
    fn tree(&self, f: &mut Formatter) -> Result {
        let mut children = vec![Vec::new(); self.objects.len()];
        let mut open = Vec::new();
        for (index, entry) in self.objects.iter().enumerate().rev() {
            match entry.parent {
                Some(parent) => children[parent].push(index),
                None => open.push((index, String::new(), "", "")),
            }
        }
        while let Some((index, indent, branch, trunk)) = open.pop() {
            let Entry { key, fate, parent, via, reason, cause } = &self.objects[index];
            let tie = if parent.is_some() { format!("{via} the above") } else { (*via).into() };
            let tie = cause.as_ref().filter(|cause| cause.field.is_some()).map_or(tie, ToString::to_string);
            let why = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let name = key.to_string();
            writeln!(f, "{indent}{branch}{}  [{}{why}]  ({tie})", name.escape_debug(), words(*fate))?;
            open.extend(children[index].iter().enumerate().map(|(from_last, &child)| {
                let (branch, next) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
                (child, format!("{indent}{trunk}"), branch, next)
            }));
        }
        Ok(())
    }

    fn dot(&self, f: &mut Formatter) -> Result {
        writeln!(
            f,
            "digraph plan {{\n  rankdir=LR\n  node [shape=box, style=\"filled,rounded\", fontname=\"sans-serif\"]"
        )?;
        for (index, Entry { key, fate, parent, via, .. }) in self.objects.iter().enumerate() {
            // Graphviz reads entities first and backslashes second.
            let name = escaped(&key.to_string().replace('\\', "\\\\"), |code| format!("&#{code};"));
            writeln!(f, "  n{index} [label=\"{name}\\n{}\", fillcolor=\"{}\"]", words(*fate), colour(*fate))?;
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
            writeln!(f, "  n{index}[\"{name}<br>{}\"]:::fate{}", words(*fate), *fate as u8)?;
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
        let show = |style| GraphReport { style, objects: objects.clone() }.to_string();
        assert_eq!(show(Style::Tree).lines().count(), 1);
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

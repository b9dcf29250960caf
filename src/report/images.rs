//! What became of each image on each node.

use std::fmt::{Formatter, Result};

use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Default, JsonSchema, Serialize)]
pub struct ImageReport {
    /// Its full name, or its ID if it has none.
    pub image: String,
    pub node: String,
    /// The digest of its configuration, by which the kubelet knows it.
    pub id: Option<String>,
    pub optional: bool,
    /// None if nothing could be planned; the error says why.
    pub action: Option<Action>,
    /// Whether the node is confirmed to have it.
    pub done: bool,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Skip,
    Tag,
    Load,
    /// Only in a dry run, which cannot tell what would follow the pull.
    Pull,
}

impl ImageReport {
    fn result(&self) -> &'static str {
        let action = if self.error.is_none() { self.action } else { None };
        match (action, self.done) {
            (None, _) if self.optional => "left out",
            (None, _) => "failed",
            (Some(Action::Skip), _) => "already there",
            (Some(Action::Tag), true) => "tagged",
            (Some(Action::Tag), false) => "to tag",
            (Some(Action::Load), true) => "loaded",
            (Some(Action::Load), false) => "to load",
            (Some(Action::Pull), _) => "to pull",
        }
    }
}

pub fn table(f: &mut Formatter, rows: &[ImageReport]) -> Result {
    if rows.is_empty() {
        return Ok(());
    }
    let images = rows.iter().map(|row| row.image.len()).fold("IMAGE".len(), usize::max);
    let nodes = rows.iter().map(|row| row.node.len()).fold("NODE".len(), usize::max);
    writeln!(f, "{:images$}  {:nodes$}  RESULT", "IMAGE", "NODE")?;
    rows.iter()
        .try_for_each(|row| writeln!(f, "{:images$}  {:nodes$}  {}", row.image, row.node, row.result()))
}

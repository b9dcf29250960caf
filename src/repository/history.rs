//! Goes back through the generations of a scope, and reads each part only once.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use tracing::warn;

use super::{Generation, Reader};
use crate::backup::Backup;
use crate::model::saved::Label;

pub struct History<'a> {
    reader: &'a Reader<'a>,
    /// The oldest first.
    unread: Vec<Arc<Generation>>,
    seen: HashSet<String>,
}

impl<'a> History<'a> {
    /// The parts of `known` are not read again. An incomplete generation is passed over, since it may have a CA that
    /// a controller made after the true one was lost.
    pub async fn beside(reader: &'a Reader<'a>, known: &Generation) -> Result<Self> {
        let contents = reader.repository.contents().await?;
        let generations = contents.of_scope(&known.scope).map(|listed| listed.generation.clone());
        let unread = generations.filter(|generation| generation.complete).collect();
        Ok(Self { reader, unread, seen: known.parts.iter().map(|part| part.file.clone()).collect() })
    }

    /// The wanted parts of the next older generation that has any new ones.
    pub async fn next(&mut self, is_wanted: impl Fn(&Label) -> bool) -> Option<Backup> {
        while let Some(generation) = self.unread.pop() {
            let mut parts = generation.parts.clone();
            parts.retain(|part| {
                part.label.objects > 0 && is_wanted(&part.label) && self.seen.insert(part.file.clone())
            });
            if parts.is_empty() {
                continue;
            }
            let few = Generation { parts, ..(*generation).clone() };
            match self.reader.backup(&few, |damage| Err(anyhow::anyhow!(damage))).await {
                Ok(backup) => return Some(backup),
                Err(error) => warn!("{error:#}; going on with the generations before it"),
            }
        }
        None
    }
}

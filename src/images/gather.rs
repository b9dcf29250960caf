//! Turns what was asked for into images, with the content of those that some node lacks.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use super::archive::{self, Entry};
use super::engine::Engine;
use super::image::{Image, Supply, Variant};
use super::node::Node;
use super::progress::Progress;
use super::{Reference, Wanted};
use crate::report::Recorder;

pub async fn images(
    engine: &Engine,
    wanted: &Wanted,
    nodes: &[Node],
    recorder: &Recorder,
) -> Result<Vec<Image>> {
    let source = Source { engine, wanted, nodes, recorder };
    let mut images = source.images(&references(&wanted.images)?).await?;
    for path in &wanted.archives {
        let entries = archive::open(path, recorder).await;
        for entry in entries.with_context(|| format!("cannot read the archive {}", path.display()))? {
            add_archived(&mut images, entry, path)?;
        }
    }
    // One at a time, so that the failure of one costs no other.
    for reference in references(&wanted.optional)? {
        if images.iter().all(|image| image.label != reference.label()) {
            let found = source.images(std::slice::from_ref(&reference)).await;
            let found =
                found.unwrap_or_else(|error| vec![image(&reference, Supply::Lacking(format!("{error:#}")))]);
            images.extend(found.into_iter().map(|image| Image { optional: true, ..image }));
        }
    }
    Ok(images)
}

/// Without repeats, however they are spelled.
fn references(texts: &[String]) -> Result<Vec<Reference>> {
    let mut references = Vec::<Reference>::new();
    for text in texts {
        let reference =
            Reference::parse(text).with_context(|| format!("{text:?} is not an image reference"))?;
        if references.iter().all(|other| other.label() != reference.label()) {
            references.push(reference);
        }
    }
    Ok(references)
}

fn image(reference: &Reference, supply: Supply) -> Image {
    Image { label: reference.label(), name: reference.full_name(), optional: false, supply }
}

/// Entries of one name are one image, as long as each is for another platform.
fn add_archived(images: &mut Vec<Image>, entry: Entry, path: &Path) -> Result<()> {
    let Entry { name, variants, .. } = entry;
    let Some(first) = variants.first() else { return Ok(()) };
    let label = name.clone().unwrap_or_else(|| first.id.clone());
    let Some(Image { supply: Supply::Ready(known), .. }) =
        images.iter_mut().find(|image| image.label == label)
    else {
        if name.is_none() {
            warn!("{} gives no full name to the image {label}, so pods can only use that ID", path.display());
        }
        images.push(Image { label, name, optional: false, supply: Supply::Ready(variants) });
        return Ok(());
    };
    for variant in
        variants.into_iter().filter(|new| known.iter().all(|old| old.id != new.id)).collect::<Vec<_>>()
    {
        ensure!(
            known.iter().all(|old| old.platform != variant.platform),
            "{} holds a second, different image named {label}; give only one of them",
            path.display()
        );
        known.push(variant);
    }
    Ok(())
}

struct Source<'a> {
    engine: &'a Engine,
    wanted: &'a Wanted,
    nodes: &'a [Node],
    recorder: &'a Recorder,
}

impl Source<'_> {
    async fn images(&self, references: &[Reference]) -> Result<Vec<Image>> {
        let found = self.find(references).await?;
        let lacked = |id: &&str| self.nodes.iter().any(|node| node.holdings.usable(id).is_none());
        let mut ids: Vec<_> = found.iter().flatten().map(|variant| &*variant.id).filter(lacked).collect();
        ids.sort_unstable();
        ids.dedup();
        let exported = self.export(&ids).await.context("cannot export from the engine")?;

        let supplied = references.iter().zip(&found).map(|(reference, found)| {
            let supply = match found {
                None => Supply::ToPull,
                Some(variant) if !ids.contains(&&*variant.id) => Supply::Ready(vec![variant.clone()]),
                Some(Variant { id, .. }) => {
                    let entry = exported.iter().find(|entry| entry.is_known_as(id));
                    let entry =
                        entry.with_context(|| format!("the engine's export lacks {}", reference.label()))?;
                    Supply::Ready(entry.variants.clone())
                }
            };
            Ok(image(reference, supply))
        });
        supplied.collect()
    }

    /// None stands for an image that a dry run would pull.
    async fn find(&self, references: &[Reference]) -> Result<Vec<Option<Variant>>> {
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for reference in references {
            let name = reference.for_engine();
            match (self.engine.inspect(&name).await?, reference) {
                (Some(variant), _) => found.push(Some(variant)),
                (None, Reference::Name { .. }) if self.wanted.pull && self.wanted.dry_run => found.push(None),
                (None, Reference::Name { repository, version }) if self.wanted.pull => {
                    let progress = Progress::start(self.recorder, format!("pulling {name}"), None);
                    let pulled = self.engine.pull(repository, version, progress).await;
                    pulled.with_context(|| format!("cannot pull {name}"))?;
                    let variant = self.engine.inspect(&name).await?;
                    found.push(Some(
                        variant.with_context(|| format!("the engine lacks {name} after its pull"))?,
                    ));
                }
                (None, _) => missing.push(name),
            }
        }
        if !missing.is_empty() {
            let remedy = if self.wanted.pull { "an ID cannot be pulled" } else { "build it, or give --pull" };
            bail!(
                "the engine at {} has no image {}; {remedy}",
                self.engine.address,
                missing.join(" and no ")
            );
        }
        Ok(found)
    }

    /// By ID, so that a tag which moves meanwhile does not change what was planned for.
    async fn export(&self, ids: &[&str]) -> Result<Vec<Entry>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        archive::receive(self.engine.export(ids), Progress::start(self.recorder, "exporting".into(), None))
            .await
    }
}

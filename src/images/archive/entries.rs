//! The images in an archive, in the OCI layout or in that of `docker save`.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::compression::{self, Compression};
use super::files::{Extent, Files};
use super::layout::NAME_ANNOTATION;
use crate::images::image::{Content, Platform, Variant};
use crate::images::{Reference, digest};

const OCI: &str = "application/vnd.oci.image";

/// An image under one of its names.
#[derive(Debug)]
pub struct Entry {
    pub name: Option<String>,
    /// The digest of its index or manifest.
    root: Option<String>,
    /// Those whose content is all there.
    pub variants: Vec<Variant>,
}

impl Entry {
    /// An engine's ID is a configuration's digest, or with the containerd store the root's.
    pub fn is_known_as(&self, id: &str) -> bool {
        self.root.as_deref() == Some(id) || self.variants.iter().any(|variant| variant.id == id)
    }
}

/// An index or a manifest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: String,
    annotations: Option<HashMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    os: String,
    architecture: String,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

pub fn read(files: &Files) -> Result<Vec<Entry>> {
    let index = files.get("index.json").map(|index| parse::<Document>(index, "index.json")).transpose()?;
    let mut entries = Vec::new();
    // Newer engines write both, and only the index tells of several platforms.
    if let Some(roots) = index.and_then(|index| index.manifests).filter(|roots| !roots.is_empty()) {
        for root in roots {
            entries.push(of_oci(files, root)?);
        }
    } else {
        let list = files.get("manifest.json");
        let list = list.context("it has no index.json or manifest.json; make it with `docker save`")?;
        for saved in parse::<Option<Vec<Saved>>>(list, "manifest.json")?.unwrap_or_default() {
            entries.extend(of_saved(files, saved)?);
        }
    }
    entries.retain(|entry| !entry.variants.is_empty());
    ensure!(!entries.is_empty(), "it holds no image");
    Ok(entries)
}

fn parse<T: DeserializeOwned>(file: &Extent, what: &str) -> Result<T> {
    serde_json::from_slice(&file.document()?).with_context(|| format!("its {what} is malformed"))
}

fn full_name(text: &str) -> Result<Option<String>> {
    Ok(Reference::parse(text).with_context(|| format!("it names an image {text:?}"))?.full_name())
}

/// An engine exports a whole index even if it has pulled one platform, so gaps are an error only
/// when they leave nothing.
fn of_oci(files: &Files, root: Descriptor) -> Result<Entry> {
    let annotation = |key: &str| root.annotations.as_ref()?.get(key);
    // The standard annotation often holds a bare tag, which names nothing.
    let standard = annotation("org.opencontainers.image.ref.name").filter(|name| name.contains([':', '/']));
    let name = annotation(NAME_ANNOTATION).or(standard).map(|name| full_name(name)).transpose()?.flatten();
    let mut entry = Entry { name, root: Some(root.digest.clone()), variants: Vec::new() };

    let (mut pending, mut seen, mut gap) = (vec![root], HashSet::new(), None);
    while let Some(descriptor) = pending.pop() {
        if !seen.insert(descriptor.digest.clone()) {
            continue;
        }
        let found = blob(files, &descriptor.digest).and_then(|file| {
            let mut document: Document = parse(file, "manifest")?;
            pending.extend(document.manifests.take().into_iter().flatten().rev());
            of_manifest(files, descriptor.media_type, file, document)
        });
        match found {
            Ok(variant) => entry.variants.extend(variant),
            Err(error) => gap = gap.or(Some(error)),
        }
    }
    match gap {
        Some(error) if entry.variants.is_empty() => Err(error),
        _ => Ok(entry),
    }
}

fn blob<'a>(files: &'a Files, digest: &str) -> Result<&'a Extent> {
    let hex = digest::hex(digest).with_context(|| format!("{digest:?} is not a SHA-256 digest"))?;
    files.get(&format!("blobs/sha256/{hex}")).with_context(|| format!("it lacks the blob {digest}"))
}

/// None for an index, and for what no node could run.
fn of_manifest(
    files: &Files,
    media_type: String,
    file: &Extent,
    manifest: Document,
) -> Result<Option<Variant>> {
    let Some(Descriptor { digest: id, .. }) = manifest.config else { return Ok(None) };
    let config_file = blob(files, &id)?;
    ensure!(digest::of(&config_file.document()?) == id, "the blob {id} is damaged");
    let config: Config = parse(config_file, "image configuration")?;
    let platform = Platform::new(&config.os, &config.architecture);
    if !platform.is_real() {
        return Ok(None);
    }
    let mut blobs = vec![(id.clone(), config_file.clone())];
    for Descriptor { digest, .. } in manifest.layers.unwrap_or_default() {
        let layer = blob(files, &digest)?.clone();
        blobs.push((digest, layer));
    }
    let content = Content { media_type, manifest: file.document()?.into(), blobs };
    Ok(Some(Variant { id, platform, content: Some(content) }))
}

/// This layout has no manifests, so one is made up.
fn of_saved(files: &Files, saved: Saved) -> Result<Vec<Entry>> {
    let file = |path: &str| files.get(path).cloned().ok_or_else(|| anyhow!("it lacks the file {path:?}"));
    let config_file = file(&saved.config)?;
    let (id, config) =
        (digest::of(&config_file.document()?), parse::<Config>(&config_file, "image configuration")?);
    let (paths, diff_ids) = (saved.layers.unwrap_or_default(), config.rootfs.diff_ids.unwrap_or_default());
    ensure!(
        paths.len() == diff_ids.len() && diff_ids.iter().all(|id| digest::hex(id).is_some()),
        "the layers of {id} are not those that its configuration lists"
    );

    let (mut layers, mut blobs) = (Vec::new(), vec![(id.clone(), config_file.clone())]);
    for (path, diff_id) in paths.iter().zip(diff_ids) {
        let layer = file(path)?;
        // A plain layer need not be hashed here: containerd does, and fails on a difference.
        let (suffix, digest) = match Compression::of(&layer.clone().take_bytes(compression::HEAD)?)? {
            Compression::None => ("", diff_id),
            Compression::Gzip => ("+gzip", digest::of_stream(layer.clone())?),
            Compression::Zstd => ("+zstd", digest::of_stream(layer.clone())?),
        };
        layers.push(
            json!({"mediaType": format!("{OCI}.layer.v1.tar{suffix}"), "digest": digest, "size": layer.size}),
        );
        blobs.push((digest, layer));
    }
    let media_type = format!("{OCI}.manifest.v1+json");
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type,
        "config": {"mediaType": format!("{OCI}.config.v1+json"), "digest": id, "size": config_file.size},
        "layers": layers,
    });
    let content = Some(Content { media_type, manifest: manifest.to_string().into(), blobs });
    let variant = Variant { id, platform: Platform::new(&config.os, &config.architecture), content };

    let mut names = saved.repo_tags.iter().flatten().map(|tag| full_name(tag)).collect::<Result<Vec<_>>>()?;
    if names.is_empty() {
        names.push(None);
    }
    Ok(names.into_iter().map(|name| Entry { name, root: None, variants: vec![variant.clone()] }).collect())
}

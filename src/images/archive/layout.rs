//! The archive that one node is sent: an OCI layout of just the images that it lacks, each for
//! its platform alone and named by its ID.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::CHUNK;
use super::files::{BLOCK, Extent};
use crate::images::digest;
use crate::images::image::Variant;
use crate::images::progress::Progress;

pub const NAME_ANNOTATION: &str = "io.containerd.image.name";

pub struct Layout(VecDeque<Piece>);

enum Piece {
    InMemory(Bytes),
    OnDisk(Extent),
}

impl Piece {
    fn size(&self) -> u64 {
        match self {
            Self::InMemory(bytes) => bytes.len() as u64,
            Self::OnDisk(extent) => extent.size,
        }
    }

    fn zeros(size: u64) -> Self {
        Self::InMemory(vec![0; size as usize].into())
    }
}

impl Layout {
    pub fn of<'a>(variants: impl Iterator<Item = &'a Variant>) -> Result<Self> {
        let (mut blobs, mut manifests) = (BTreeMap::new(), Vec::new());
        for (id, content) in
            variants.map(|variant| (&variant.id, &variant.content)).collect::<BTreeMap<_, _>>()
        {
            let content =
                content.as_ref().with_context(|| format!("{id} was not exported; this is a bug"))?;
            let digest = digest::of(&content.manifest);
            manifests.push(json!({
                "mediaType": content.media_type,
                "digest": digest,
                "size": content.manifest.len(),
                "annotations": {NAME_ANNOTATION: id},
            }));
            blobs.insert(digest, Piece::InMemory(content.manifest.clone()));
            blobs.extend(
                content.blobs.iter().map(|(digest, file)| (digest.clone(), Piece::OnDisk(file.clone()))),
            );
        }

        let mut layout = Self(VecDeque::new());
        layout.add("oci-layout", Piece::InMemory(r#"{"imageLayoutVersion":"1.0.0"}"#.into()))?;
        for (digest, blob) in blobs {
            layout.add(&format!("blobs/{}", digest.replace(':', "/")), blob)?;
        }
        // Last, so that a stream cut short holds no image at all.
        let index = json!({"schemaVersion": 2, "manifests": manifests});
        layout.add("index.json", Piece::InMemory(index.to_string().into()))?;
        layout.0.push_back(Piece::zeros(2 * BLOCK));
        Ok(layout)
    }

    fn add(&mut self, path: &str, content: Piece) -> Result<()> {
        let (mut header, size) = (tar::Header::new_gnu(), content.size());
        header.set_path(path)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(size);
        header.set_mode(0o444);
        header.set_cksum();
        let header = Piece::InMemory(Bytes::copy_from_slice(header.as_bytes()));
        self.0.extend([header, content, Piece::zeros(size.next_multiple_of(BLOCK) - size)]);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.0.iter().map(Piece::size).sum()
    }

    pub fn stream(self, mut progress: Progress) -> LocalBoxStream<'static, Result<Bytes>> {
        let chunks = stream::try_unfold(self, Self::next_chunk);
        chunks.inspect_ok(move |chunk| progress.advance(chunk.len() as u64)).boxed_local()
    }

    async fn next_chunk(mut self) -> Result<Option<(Bytes, Self)>> {
        let chunk = match self.0.pop_front() {
            None => return Ok(None),
            Some(Piece::InMemory(bytes)) => bytes,
            Some(Piece::OnDisk(mut rest)) => {
                let read = spawn_blocking(move || rest.take_bytes(CHUNK as u64).map(|chunk| (chunk, rest)));
                let (chunk, rest) = read.await?.context("cannot read the archive")?;
                if rest.size > 0 {
                    self.0.push_front(Piece::OnDisk(rest));
                }
                chunk.into()
            }
        };
        Ok(Some((chunk, self)))
    }
}

//! Image archives, from a file or from the engine.
//!
//! An archive is a plain tar on disk before anything is sent. That way it is checked first, many
//! nodes read it each at its own pace, and memory does not grow with it.

mod compression;
mod entries;
mod files;
mod layout;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::pin::pin;

use anyhow::{Context, Result};
use bytes::Bytes;
use compression::Compression;
pub use entries::Entry;
pub use files::Extent;
use files::Files;
use futures::{Stream, TryStreamExt};
pub use layout::Layout;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::task::spawn_blocking;

use super::engine::patiently;
use super::progress::Progress;
use crate::report::Recorder;

/// How much is read or written at a time.
const CHUNK: usize = 1 << 19;

/// A plain file is read in place. A compressed one, or a pipe, goes through a temporary file.
pub async fn open(path: &Path, recorder: &Recorder) -> Result<Vec<Entry>> {
    let file = tokio::fs::File::open(path).await?.into_std().await;
    let (file, head) = spawn_blocking(move || {
        let mut head = Vec::new();
        (&file).take(compression::HEAD).read_to_end(&mut head).map(|_| (file, head))
    })
    .await??;
    let compression = Compression::of(&head)?;
    if compression == Compression::None && file.metadata()?.is_file() {
        return entries_of(file).await;
    }
    let plain = compression.decoder(BufReader::with_capacity(CHUNK, io::Cursor::new(head).chain(file)))?;
    // A chunk at a time, since the program cannot exit while a blocking task runs.
    let chunks = futures::stream::try_unfold(plain, async |mut plain| {
        let read = spawn_blocking(move || {
            let mut chunk = Vec::with_capacity(CHUNK);
            let length = plain.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)?;
            io::Result::Ok((length > 0).then(|| (Bytes::from(chunk), plain)))
        });
        read.await?.context("it is cut short or damaged")
    });
    receive(chunks, Progress::start(recorder, format!("reading {}", path.display()), None)).await
}

pub async fn receive(
    chunks: impl Stream<Item = Result<Bytes>>,
    mut progress: Progress,
) -> Result<Vec<Entry>> {
    let no_room =
        || format!("cannot write a temporary file in {}; set TMPDIR", std::env::temp_dir().display());
    // It has no name, so even a kill leaves nothing behind.
    let file = tokio::fs::File::from_std(tempfile::tempfile().with_context(no_room)?);
    let (mut spool, mut chunks) = (BufWriter::with_capacity(CHUNK, file), pin!(chunks));
    while let Some(chunk) = patiently(chunks.try_next()).await? {
        spool.write_all(&chunk).await.with_context(no_room)?;
        progress.advance(chunk.len() as u64);
    }
    spool.flush().await.with_context(no_room)?;
    entries_of(spool.into_inner().into_std().await).await
}

async fn entries_of(file: File) -> Result<Vec<Entry>> {
    spawn_blocking(move || entries::read(&Files::index(file)?)).await?
}

//! Where each file lies in a tar, and whether the tar is whole.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tar::EntryType;

pub const BLOCK: u64 = 512;
const LARGEST_DOCUMENT: u64 = 8 << 20;
const MOST_LINKS: usize = 8;

/// A stretch of a file. Each copy reads on its own.
#[derive(Clone, Debug)]
pub struct Extent {
    file: Arc<File>,
    offset: u64,
    pub size: u64,
}

impl Extent {
    /// Takes up to `most` bytes off its front.
    pub fn take_bytes(&mut self, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size.min(most) as usize];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    /// All of it, for what is parsed in memory.
    pub fn document(&self) -> Result<Vec<u8>> {
        ensure!(
            self.size <= LARGEST_DOCUMENT,
            "a manifest or configuration is too large, at {} bytes",
            self.size
        );
        Ok(self.clone().take_bytes(self.size)?)
    }
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self.size.min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..most], self.offset)?;
        self.offset += length as u64;
        self.size -= length as u64;
        Ok(length)
    }
}

enum Place {
    Here(Extent),
    /// `docker save` links a layer that it has written already.
    Link(PathBuf),
}

pub struct Files(HashMap<PathBuf, Place>);

impl Files {
    pub fn index(file: File) -> Result<Self> {
        let whole = Extent { size: file.metadata()?.len(), file: Arc::new(file), offset: 0 };
        Self::of(&whole).map_err(|error| match last_words(&whole) {
            Some(words) => anyhow!("it is cut short, and ends with the engine's error: {words}"),
            None => error,
        })
    }

    fn of(whole: &Extent) -> Result<Self> {
        let mut file = &*whole.file;
        file.rewind()?;
        let (mut tar, mut places, mut end) = (tar::Archive::new(file), HashMap::new(), 0);
        for entry in tar.entries_with_seek()? {
            // Not the tar crate's words, which quote the bytes.
            let entry = entry.ok().context("it is cut short, damaged or not a tar archive")?;
            let (path, offset, size) = (clean(&entry.path()?), entry.raw_file_position(), entry.size());
            end = offset.saturating_add(size.div_ceil(BLOCK).saturating_mul(BLOCK));
            let place = match (entry.header().entry_type(), entry.link_name()?) {
                (EntryType::Regular, _) => Place::Here(Extent { file: whole.file.clone(), offset, size }),
                (EntryType::Symlink, Some(target)) => Place::Link(clean(&path.join("..").join(target))),
                (EntryType::Link, Some(target)) => Place::Link(clean(&target)),
                _ => continue,
            };
            places.insert(path, place);
        }
        // The tar crate takes the end of the file for the end marker, wherever it comes.
        ensure!(end.saturating_add(BLOCK) <= whole.size, "it is cut short, after {} bytes", whole.size);
        Ok(Self(places))
    }

    pub fn get(&self, path: &str) -> Option<&Extent> {
        let mut place = self.0.get(&clean(Path::new(path)))?;
        for _ in 0..MOST_LINKS {
            match place {
                Place::Here(extent) => return Some(extent),
                Place::Link(target) => place = self.0.get(target)?,
            }
        }
        None
    }
}

fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}

/// An export that fails midway still has status 200, and a JSON error after what was sent.
fn last_words(whole: &Extent) -> Option<String> {
    let size = whole.size.min(4096);
    let tail = Extent { offset: whole.size - size, size, ..whole.clone() }.document().ok()?;
    let mut starts = (0..tail.len()).filter(|&index| tail[index] == b'{');
    let error: Value = starts.find_map(|start| serde_json::from_slice(&tail[start..]).ok())?;
    Some(error["error"].as_str().or(error["message"].as_str())?.into())
}

//! A backup as one file: tar, in zstd, in age if there are keys.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::ops::ControlFlow;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use super::batch::Batch;
use super::contents::{self, Contents, Verified};
use super::limits::Tally;
use super::manifest::Manifest;
use super::names::{self, MANIFEST, Role};
use super::unpack::{Form, Input, Member, peel, sniff, walk};
use super::{Keys, Scope, canonical, disk};

/// What there is to lose where an archive is written.
#[derive(PartialEq)]
enum Earlier {
    Nothing,
    Objects,
    /// Only its recipients can open it, so it is taken on trust.
    Sealed,
}

pub fn read_file(file: File, path: &Path, keys: &Keys, tally: &mut Tally) -> Result<Verified> {
    let modified = file.metadata().and_then(|metadata| metadata.modified()).ok();
    read_dated(file, &path.file_name().unwrap_or_default().to_string_lossy(), modified, keys, tally)
}

pub fn read(input: impl Read, name: &str, keys: &Keys, tally: &mut Tally) -> Result<Verified> {
    read_dated(input, name, None, keys, tally)
}

pub fn ensure_writable(path: &Path, keys: &Keys, scope: &Scope, source: &str) -> Result<()> {
    disk::ensure_can_create_in(&resolve(path)?.0)?;
    if ensure_replaceable(path, keys, scope, source)? == Earlier::Sealed {
        warn!(
            "{} will be replaced. Without --identity nothing shows whether it holds other Clusters; --repo keeps earlier backups",
            path.display()
        );
    }
    Ok(())
}

pub fn write(path: &Path, keys: &Keys, batch: &Batch) -> Result<()> {
    let ((directory, path), origin) = (resolve(path)?, &batch.head.origin);
    disk::create_directory(&directory)?;
    let _lock = disk::lock_to_write(&directory);
    if ensure_replaceable(&path, keys, &origin.scope, &origin.source)? != Earlier::Nothing {
        batch.ensure_may_replace_objects()?;
    }
    disk::replace_file(&directory, &path, |file| pack(file, keys, batch))
}

pub fn pack(output: impl Write, keys: &Keys, batch: &Batch) -> Result<()> {
    let manifest = batch.manifest()?;
    keys.encrypt(BufWriter::new(output), |output| {
        let mut compressor = zstd::Encoder::new(output, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        compressor.include_checksum(true)?;
        let mut tar = tar::Builder::new(compressor);
        let mut append = |name: &str, text: &str| {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(batch.head.origin.time.as_second().try_into().unwrap_or_default());
            tar.append_data(&mut header, name, text.as_bytes())
        };
        // First, so that the scope can be told without unpacking the rest.
        append(MANIFEST, &manifest)?;
        for (entry, object) in &batch.files {
            append(&entry.file, &canonical::encode(&object.whole())?)?;
        }
        tar.into_inner()?.finish()?;
        Ok(())
    })
}

fn read_dated(
    input: impl Read,
    name: &str,
    modified: Option<SystemTime>,
    keys: &Keys,
    tally: &mut Tally,
) -> Result<Verified> {
    let read = unpack(tally.expansion.stored(input), name, modified, keys, tally);
    tally.expansion.ensure_bytes().and(read)
}

fn unpack(
    input: impl Read,
    name: &str,
    modified: Option<SystemTime>,
    keys: &Keys,
    tally: &mut Tally,
) -> Result<Verified> {
    let mut contents = Contents::default();
    let (outer, input) = sniff(Box::new(input))?;
    if outer != Form::Age && !keys.is_empty() {
        contents.note("it is not encrypted, so the key was not used".into());
    }
    let (inner, input) = peel(outer, input, keys)?;
    let input = Box::new(tally.expansion.unpacked(input));
    match inner {
        Form::Tar => read_tar(input, &mut contents, tally)?,
        _ => {
            let bytes = contents::load(input, 0, Role::Objects)?;
            ensure!(!bytes.is_empty(), "it is empty");
            (contents.add_objects(name, &bytes, modified, tally))
                .context("it is neither a whole tar archive nor a file of objects")?;
        }
    }
    contents.verify()
}

fn read_tar(input: Input, contents: &mut Contents, tally: &mut Tally) -> Result<()> {
    let mut root = None;
    walk(input, tally, |member, tally| {
        let Member { folder, name, bytes, role, modified } = member;
        let path = names::shown(&format!("{folder}{name}"));
        if role == Role::Other {
            contents.pass_over(&path, names::NOT_FOR_OBJECTS);
            return Ok(ControlFlow::Continue(()));
        }
        let (first_folder, first) = root.get_or_insert_with(|| (folder.clone(), path.clone()));
        ensure!(*first_folder == folder, "{first} and {path} are in different folders, but a backup has one");
        if role == Role::Manifest {
            ensure!(contents.manifest.is_none(), "it holds {MANIFEST} twice");
            contents.manifest = Some(Manifest::parse(&bytes)?);
        } else {
            contents.add_objects(&name, &bytes, modified, tally)?;
        }
        Ok(ControlFlow::Continue(()))
    })
}

fn ensure_replaceable(path: &Path, keys: &Keys, scope: &Scope, source: &str) -> Result<Earlier> {
    if !path.exists() {
        return Ok(Earlier::Nothing);
    }
    ensure!(!path.is_dir(), "it is a directory, which an archive cannot replace: choose another place");
    let file = contents::open(path)?;
    if file.metadata()?.len() == 0 {
        return Ok(Earlier::Nothing);
    }
    let (outer, input) = sniff(Box::new(file))?;
    if outer == Form::Age && !keys.is_empty() && !keys.can_decrypt() {
        return Ok(Earlier::Sealed);
    }
    let manifest = (peel(outer, input, keys).and_then(|(_, input)| find_manifest(input)))
        .context("the file that is there may be no backup of this scope, so move it away first")?;
    manifest.head.origin.ensure_is_of(scope, source)?;
    Ok(if manifest.entries.is_empty() { Earlier::Nothing } else { Earlier::Objects })
}

fn find_manifest(input: Input) -> Result<Manifest> {
    let mut manifest = None;
    walk(input, &mut Tally::default(), |member, _| {
        if member.role == Role::Manifest {
            manifest = Some(Manifest::parse(&member.bytes)?);
        }
        Ok(if manifest.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    manifest.with_context(|| format!("it has no {MANIFEST}"))
}

/// The file's directory and its path there. A link stays, and what it points to is replaced.
fn resolve(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let path = fs::canonicalize(path).or_else(|_| path::absolute(path))?;
    Ok((path.parent().context("it is not the name of a file")?.into(), path))
}

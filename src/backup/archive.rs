//! A backup as one file: tar, in zstd, in age if there are keys.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::batch::Batch;
use super::contents::{Contents, Verified};
use super::limits::Tally;
use super::manifest::Manifest;
use super::names::{self, MANIFEST, Role};
use super::unpack::{Form, Input, Member, peel, sniff, walk};
use super::{Keys, canonical};
use crate::files;
use crate::model::content::shown;

pub fn read_file(path: &Path, keys: &Keys, tally: &mut Tally) -> Result<Verified> {
    let (file, name) = (File::open(path)?, path.file_name().unwrap_or_default().to_string_lossy());
    let modified = file.metadata().and_then(|metadata| metadata.modified()).ok();
    read_dated(file, &name, modified, keys, tally)
}

pub fn read(input: impl Read, name: &str, keys: &Keys, tally: &mut Tally) -> Result<Verified> {
    read_dated(input, name, None, keys, tally)
}

pub fn pack(keys: &Keys, batch: &Batch) -> Result<Vec<u8>> {
    let mut compressor = zstd::Encoder::new(Vec::new(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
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
    append(MANIFEST, &batch.manifest()?)?;
    for (entry, object) in &batch.files {
        append(&entry.file, &canonical::encode(&object.whole())?)?;
    }
    keys.encrypt(tar.into_inner()?.finish()?)
}

pub fn ensure_stdout_is_no_terminal() -> Result<()> {
    ensure!(!io::stdout().is_terminal(), "stdout is a terminal: send it to a file or a pipe");
    Ok(())
}

pub fn write_to_stdout(keys: &Keys, batch: &Batch) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(&pack(keys, batch)?)?;
    Ok(stdout.flush()?)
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
            let bytes = files::load(input, 0, Role::Objects.limit())?;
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
        let path = shown(&format!("{folder}{name}"));
        if role == Role::Other {
            contents.pass_over(&path, names::NOT_FOR_OBJECTS);
            return Ok(());
        }
        let (first_folder, first) = root.get_or_insert_with(|| (folder.clone(), path.clone()));
        ensure!(*first_folder == folder, "{first} and {path} are in different folders, but a backup has one");
        if role == Role::Manifest {
            ensure!(contents.manifest.is_none(), "it holds {MANIFEST} twice");
            contents.manifest = Some(Manifest::parse(&bytes)?);
        } else {
            contents.add_objects(&name, &bytes, modified, tally)?;
        }
        Ok(())
    })
}

//! Gets the files out of an archive, and only ever into memory, so that no entry can land anywhere.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::Keys;
use super::limits::Tally;
use super::names::{self, Role};
use crate::files::{self, MIB};
use crate::model::content::shown;

const BLOCK: u64 = 512;
/// For the headers before an entry, which tar reads whole, and for the padding after the last.
const OVERHEAD: u64 = 4 * MIB;
const DAMAGED: &str = "the archive is damaged or was cut short";

pub type Input<'a> = Box<dyn Read + 'a>;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Age,
    Zstd,
    Gzip,
    Tar,
    Other,
}

pub struct Member {
    pub folder: String,
    pub name: String,
    /// Empty for a file that is passed over.
    pub bytes: Vec<u8>,
    pub role: Role,
    pub modified: Option<SystemTime>,
}

pub fn sniff(mut input: Input) -> Result<(Form, Input)> {
    let mut start = Vec::new();
    input.by_ref().take(BLOCK).read_to_end(&mut start)?;
    let form = match start[..] {
        _ if start.starts_with(b"age-encryption.org/") || start.starts_with(b"-----BEGIN AGE ") => Form::Age,
        // The second is a skippable frame, with which pzstd starts.
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Form::Zstd,
        [0x1F, 0x8B, ..] => Form::Gzip,
        _ if matches!(start.get(257..263), Some(b"ustar\0" | b"ustar ")) && start.contains(&0) => Form::Tar,
        _ => Form::Other,
    };
    Ok((form, Box::new(Cursor::new(start).chain(input))))
}

/// Takes off one layer of encryption and one of compression at most.
pub fn peel<'a>(form: Form, input: Input<'a>, keys: &Keys) -> Result<(Form, Input<'a>)> {
    let (form, input) = match form {
        Form::Age => sniff(Box::new(Layer(keys.decrypt(input)?)))?,
        _ => (form, input),
    };
    match form {
        Form::Zstd => sniff(Box::new(Layer(zstd::Decoder::new(input)?))),
        Form::Gzip => sniff(Box::new(Layer(flate2::read::MultiGzDecoder::new(input)))),
        _ => Ok((form, input)),
    }
}

pub fn walk(
    input: Input,
    tally: &mut Tally,
    mut visit: impl FnMut(Member, &mut Tally) -> Result<()>,
) -> Result<()> {
    let allowance = Cell::new(OVERHEAD);
    let mut archive = tar::Archive::new(Metered { input, allowance: &allowance });
    let mut last = "its start".to_owned();
    // tar's own errors quote the header, which in a damaged archive may be part of a Secret.
    for entry in archive.entries()? {
        let mut entry = entry.map_err(|_| anyhow!("{DAMAGED} after {last}"))?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        last = shown(&path);
        let (size, kind) = (entry.size(), entry.header().entry_type());
        tally.add_file(size).with_context(|| last.clone())?;
        let (folder, name, role) = locate(&path).with_context(|| last.clone())?;
        allowance.set(size.saturating_add(OVERHEAD));
        let mut bytes = Vec::new();
        let read = if role == Role::Other || kind.is_dir() {
            io::copy(&mut entry, &mut io::sink()).with_context(|| last.clone())?
        } else {
            ensure!(kind.is_file(), "{last} is a link or a device, not a file");
            bytes = files::load(&mut entry, size, role.limit()).with_context(|| last.clone())?;
            bytes.len() as u64
        };
        ensure!(read == size, "{last}: {DAMAGED}");
        allowance.set(OVERHEAD);
        let seconds = entry.header().mtime().ok();
        let modified = seconds.and_then(|s| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(s)));
        if !kind.is_dir() {
            visit(Member { folder, name, bytes, role, modified }, tally)?;
        }
    }
    // The layers check their last bytes only when they are read. And tar takes the end of its
    // input for the end of the archive, which is really two blocks of zeros.
    let mut rest = Vec::new();
    let ended = archive.into_inner().read_to_end(&mut rest).is_ok() && rest.len() as u64 >= BLOCK;
    ensure!(ended && rest.iter().all(|byte| *byte == 0), "{DAMAGED} after {last}");
    Ok(())
}

/// An entry's folder, name and role.
fn locate(path: &str) -> Result<(String, String, Role)> {
    let mut parts: Vec<_> = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
    if path.starts_with(['/', '\\']) || parts.contains(&"..") {
        bail!("it points outside the archive");
    }
    let name = parts.pop().unwrap_or_default();
    let is_hidden = parts.iter().any(|part| part.starts_with('.'));
    let folder = parts.iter().flat_map(|part| [part, "/"]).collect();
    Ok((folder, name.into(), if is_hidden { Role::Other } else { names::role(name) }))
}

/// Says what a decoder's error means for the backup.
struct Layer<R>(R);

impl<R: Read> Read for Layer<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_the_systems = |error: &io::Error| error.raw_os_error().is_some();
        self.0
            .read(buffer)
            .map_err(|error| if is_the_systems(&error) { error } else { io::Error::other(DAMAGED) })
    }
}

/// Fails once more is read than was allowed.
struct Metered<'a> {
    input: Input<'a>,
    allowance: &'a Cell<u64>,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other(DAMAGED))?);
        Ok(count)
    }
}

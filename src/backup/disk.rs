//! Every change that a backup makes to a disk. All of it is for its owner's eyes alone.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

#[cfg(test)]
use super::tests::faults::step;

/// Where a test makes the disk fail.
#[cfg(not(test))]
fn step() -> io::Result<()> {
    Ok(())
}

/// Keeps other writers out of a directory until it is dropped or the process dies.
pub struct WriteLock {
    _processes: Option<File>,
    _threads: Option<MutexGuard<'static, ()>>,
}

/// Where a directory cannot be locked, as on some NFS, only our own threads are kept out.
pub fn lock_to_write(directory: &Path) -> WriteLock {
    static THREADS: Mutex<()> = Mutex::new(());
    let processes = File::open(directory).ok().filter(|handle| handle.lock().is_ok());
    let threads = processes.is_none().then(|| THREADS.lock().unwrap_or_else(PoisonError::into_inner));
    WriteLock { _processes: processes, _threads: threads }
}

pub fn lock_to_read(directory: &Path) -> Option<File> {
    File::open(directory).ok().filter(|handle| handle.lock_shared().is_ok())
}

/// Tries a file with no name in the directory, or in the nearest one above it that exists.
pub fn ensure_can_create_in(directory: &Path) -> Result<()> {
    let directory = path::absolute(directory)?;
    let nearest = directory.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&directory);
    ensure!(nearest.is_dir(), "{} is not a directory", nearest.display());
    tempfile::tempfile_in(nearest)
        .map(drop)
        .map_err(|error| io::Error::from(error.kind()))
        .with_context(|| format!("cannot create a file in {}", nearest.display()))
}

pub fn create_directory(path: &Path) -> Result<()> {
    let path = path::absolute(path)?;
    let missing = path.ancestors().take_while(|path| !path.is_dir()).count();
    change("create", &path, || DirBuilder::new().mode(0o700).recursive(true).create(&path))?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_directory)
}

/// Never writes through a file or a link that is already there. It reads back what it has written.
pub fn write_file(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let bytes = bytes.as_ref();
    let mut file =
        change("create", path, || File::options().mode(0o600).write(true).create_new(true).open(path))?;
    change("write", path, || file.write_all(bytes))?;
    change("write", path, || file.sync_all())?;
    ensure!(
        change("read back", path, || fs::read(path))? == bytes,
        "{} does not read as it was written",
        path.display()
    );
    Ok(())
}

/// Needs the directory's lock: the draft has a fixed name, so that a killed run's is cleared by the next.
pub fn replace_file(directory: &Path, path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let draft = directory.join(".capi-move-draft");
    remove_file(&draft)?;
    if let Err(error) = write_file(&draft, bytes).and_then(|()| rename(&draft, path)) {
        remove_file(&draft).ok();
        return Err(error);
    }
    sync_directory(directory)
}

/// Puts `bytes` in place of all that follows `offset`, so that doing it twice does no harm.
pub fn write_from(path: &Path, offset: u64, bytes: &[u8]) -> Result<()> {
    let mut file = change("open", path, || File::options().write(true).open(path))?;
    change("write", path, || file.set_len(offset))?;
    change("write", path, || file.seek(SeekFrom::End(0)).and_then(|_| file.write_all(bytes)))?;
    change("write", path, || file.sync_all())
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    change("put in place", to, || fs::rename(from, to))
}

pub fn remove_file(path: &Path) -> Result<()> {
    change("remove", path, || unless(&[ErrorKind::NotFound], fs::remove_file(path)))
}

pub fn remove_directory(path: &Path) -> Result<()> {
    change("remove", path, || unless(&[ErrorKind::NotFound], fs::remove_dir_all(path)))
}

/// Makes the names in a directory last. Some network file systems have no way to.
pub fn sync_directory(path: &Path) -> Result<()> {
    let no_way = [ErrorKind::PermissionDenied, ErrorKind::InvalidInput, ErrorKind::Unsupported];
    change("sync", path, || unless(&no_way, File::open(path).and_then(|handle| handle.sync_all())))
}

fn change<T>(verb: &str, path: &Path, action: impl FnOnce() -> io::Result<T>) -> Result<T> {
    step().and_then(|()| action()).with_context(|| format!("cannot {verb} {}", path.display()))
}

fn unless(harmless: &[ErrorKind], result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if harmless.contains(&error.kind()) { Ok(()) } else { Err(error) })
}

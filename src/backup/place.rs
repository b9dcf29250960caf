//! Where a backup is.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, ensure};

use super::Keys;
use super::names::{self, MANIFEST};

const ARCHIVES: [&str; 3] = [".tar.zst", ".tzst", ".age"];
/// Whoever gives such a name expects a file, and would not look for Secrets in a directory.
const OTHER_FILES: [&str; 10] =
    [".tar", ".gz", ".tgz", ".xz", ".bz2", ".zst", ".zip", ".yaml", ".yml", ".json"];

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Directory(PathBuf),
    Archive(PathBuf),
    /// An archive on stdout or stdin.
    Stream,
}

impl Place {
    /// Goes by the name alone, which decides only how a backup is written.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        match path.into() {
            path if path.as_os_str() == "-" => Self::Stream,
            path if ends_in(&path, &ARCHIVES) => Self::Archive(path),
            path => Self::Directory(path),
        }
    }

    /// Where a backup that lacks something goes, so that it does not replace a whole one here.
    pub fn for_partial(&self) -> Self {
        let is_filled = |path: &Path| match fs::read_dir(path) {
            // clusterctl writes no manifest.
            Ok(files) => files.flatten().any(|file| {
                file.file_name() == MANIFEST || names::is_of_a_cluster(&file.file_name().to_string_lossy())
            }),
            Err(_) => path.metadata().is_ok_and(|file| file.len() > 0),
        };
        let beside = |path: &Path| {
            let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
            path.with_file_name(format!("partial-{}", path.file_name().unwrap_or_default().to_string_lossy()))
        };
        match self {
            Self::Directory(path) if is_filled(path) => Self::Directory(beside(path)),
            Self::Archive(path) if is_filled(path) => Self::Archive(beside(path)),
            other => other.clone(),
        }
    }

    /// Nothing may be written in the clear that the keys or the name suggest is encrypted.
    pub(super) fn ensure_suits(&self, keys: &Keys) -> Result<()> {
        match self {
            Self::Directory(path) => {
                ensure!(!path.as_os_str().is_empty(), "the path is empty");
                ensure!(
                    keys.is_empty(),
                    "a directory cannot be encrypted: give a name that ends in .tar.zst.age, \
                     or no key and no CAPI_MOVE_PASSPHRASE"
                );
                ensure!(
                    path.is_dir() || !ends_in(path, &OTHER_FILES),
                    "the name of an archive must end in .tar.zst or .age"
                );
            }
            Self::Archive(path) => ensure!(
                !keys.is_empty() || !ends_in(path, &[".age"]),
                "its name ends in .age, but there is no key: give --recipient, --recipients-file, \
                 --passphrase-file or CAPI_MOVE_PASSPHRASE"
            ),
            Self::Stream => {}
        }
        keys.ensure_fit_to_write()
    }
}

fn ends_in(path: &Path, endings: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    endings.iter().any(|ending| name.ends_with(ending))
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) | Self::Archive(path) => path.display().fmt(f),
            Self::Stream => f.write_str("- (stdin or stdout)"),
        }
    }
}

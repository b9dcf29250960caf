//! Where a backup is.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, ensure};

use super::Keys;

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

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Directory(path) | Self::Archive(path) => Some(path),
            Self::Stream => None,
        }
    }

    /// Where backups go, in this order, that are not as good as those in the places before.
    pub fn partials(&self) -> impl Iterator<Item = Self> {
        let prefix = |number| if number == 1 { "partial-".into() } else { format!("partial-{number}-") };
        (1..).map_while(move |number| match self {
            Self::Directory(path) => Some(Self::Directory(beside(path, &prefix(number), ""))),
            Self::Archive(path) => Some(Self::Archive(beside(path, &prefix(number), ""))),
            Self::Stream => None,
        })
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

/// The same path with a longer name, beside what a link points to.
pub fn beside(path: &Path, prefix: &str, suffix: &str) -> PathBuf {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    path.with_file_name(format!("{prefix}{}{suffix}", path.file_name().unwrap_or_default().to_string_lossy()))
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

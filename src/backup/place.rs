//! Where a backup is.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, ensure};

use super::{Keys, disk};

const KEPT: &str = ".capi-move-kept";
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

    /// The other places at which the schedule that wrote this one has a backup, but for `before-` copies.
    pub fn neighbours(&self) -> Vec<Self> {
        let Some(own) = self.path().and_then(|path| fs::canonicalize(path).ok()) else { return Vec::new() };
        let first = Self::new(original(&own).unwrap_or(own.clone()));
        let exists = |place: &Self| place.path().is_some_and(Path::exists);
        let all = [first.clone()].into_iter().filter(exists).chain(first.partials().take_while(exists));
        all.filter(|place| place.path() != Some(&own)).collect()
    }

    /// Nothing may be written in the clear that the keys or the name suggest is encrypted.
    pub(super) fn ensure_suits(&self, keys: &Keys) -> Result<()> {
        match self {
            Self::Directory(path) => {
                ensure!(!path.as_os_str().is_empty(), "the path is empty");
                ensure!(
                    keys.is_empty(),
                    "a directory cannot be encrypted: give a name that ends in .tar.zst.age, \
                     or no key and no CAPI_MOVE_PASSPHRASE or CAPI_MOVE_RECIPIENT"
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

/// The same path with a longer name, beside what a link points to, or else in the folder that [`make_room`] has made.
pub fn beside(path: &Path, prefix: &str, suffix: &str) -> PathBuf {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let name = format!("{prefix}{}{suffix}", path.file_name().unwrap_or_default().to_string_lossy());
    if path.join(KEPT).is_dir() { path.join(KEPT).join(name) } else { path.with_file_name(name) }
}

/// Nothing can go beside the root of a volume, whose parent is a container's own disk, nor into a parent that is
/// another user's. Elsewhere it has to, since clusterctl cannot restore a folder with a folder in it.
pub fn make_room(path: &Path) -> Result<()> {
    let (path, device) = (fs::canonicalize(path)?, |path: &Path| path.metadata().map(|it| it.dev()).ok());
    let has_room =
        |parent: &Path| device(parent) == device(&path) && disk::ensure_can_create_in(parent).is_ok();
    if path.is_dir() && !path.parent().is_some_and(has_room) {
        disk::create_directory(&path.join(KEPT))?;
    }
    Ok(())
}

/// The place that a `before-` or `partial-` backup was put beside.
fn original(path: &Path) -> Option<PathBuf> {
    let (folder, name) = (path.parent()?, path.file_name()?.to_str()?);
    if folder.ends_with(KEPT) {
        return folder.parent().map(Into::into);
    }
    let name =
        name.strip_prefix("before-").and_then(|rest| rest.split_once("Z-")).map_or(name, |(_, name)| name);
    let Some(rest) = name.strip_prefix("partial-") else { return Some(folder.join(name)) };
    let unnumbered = rest.split_once('-').filter(|(number, _)| number.parse::<u16>().is_ok());
    let mut readings = unnumbered.map(|(_, name)| name).into_iter().chain([rest]);
    readings.find_map(|name| Some(folder.join(name)).filter(|path| path.exists()))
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

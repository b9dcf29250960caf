//! Reads what `containerd` and `ctr` print.

use std::collections::HashMap;

use anyhow::{Result, anyhow, bail};
use serde_json::Value;

#[derive(Debug)]
pub struct Config {
    /// The one that pods use.
    pub snapshotter: String,
    /// containerd 2 imports through its transfer service, which unpacks only for overlayfs
    /// (containerd/containerd#11606). kind picks another snapshotter on ZFS and on rootless hosts.
    pub needs_local_import: bool,
}

/// From `containerd config dump`.
pub fn config(dump: &str) -> Result<Config> {
    // Only the message: the error itself quotes the text, which may hold registry credentials.
    let config: Value = toml::from_str(dump)
        .map_err(|error| anyhow!("its configuration is not TOML: {}", error.message()))?;
    let images = match config["version"].as_u64() {
        Some(2) => &config["plugins"]["io.containerd.grpc.v1.cri"]["containerd"],
        Some(3 | 4) => &config["plugins"]["io.containerd.cri.v1.images"],
        _ => bail!("its configuration has version {}, and only 2 to 4 are supported", config["version"]),
    };
    let snapshotter = images["snapshotter"].as_str().filter(|name| !name.is_empty()).unwrap_or("overlayfs");
    Ok(Config { snapshotter: snapshotter.into(), needs_local_import: config["version"] != 2 })
}

/// The images that a pod could start from. containerd's CRI plugin keeps each under its ID as
/// well as under its names.
#[derive(Default)]
pub struct Holdings(HashMap<String, String>);

impl Holdings {
    /// From `ctr images check`. Being unpacked is what counts: kind's nodes discard the layers then.
    pub fn parse(table: &str) -> Self {
        let unpacked = rows(table).filter(|row| row.last == "true");
        Self(unpacked.map(|row| (row.name.into(), row.manifest.into())).collect())
    }

    /// The digest of the manifest behind a name or an ID.
    pub fn usable(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

/// The output of `ctr images list`.
pub struct Names(pub(super) String);

impl Names {
    pub fn are_one_image(&self, name: &str, other: &str) -> bool {
        self.row(name).zip(self.row(other)).is_some_and(|(one, other)| one.manifest == other.manifest)
    }

    pub fn is_known_to_cri(&self, name: &str) -> bool {
        self.row(name).is_some_and(|row| row.last.contains("io.cri-containerd.image=managed"))
    }

    fn row(&self, name: &str) -> Option<Row<'_>> {
        rows(&self.0).find(|row| row.name == name)
    }
}

/// The columns in between have spaces in their values.
struct Row<'a> {
    name: &'a str,
    manifest: &'a str,
    last: &'a str,
}

fn rows(table: &str) -> impl Iterator<Item = Row<'_>> {
    table.lines().skip(1).filter_map(|line| {
        let mut words = line.split_whitespace();
        Some(Row { name: words.next()?, manifest: words.nth(1)?, last: words.last()? })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_snapshotter_is_read_where_the_version_keeps_it() {
        let read = |version| {
            config(&format!(
                "version = {version}
                 [plugins.\"io.containerd.grpc.v1.cri\".containerd]
                 snapshotter = \"native\"
                 [plugins.'io.containerd.cri.v1.images']
                 snapshotter = 'fuse-overlayfs'"
            ))
        };
        assert_eq!(
            [2, 3, 4].map(|version| read(version).unwrap().snapshotter),
            ["native", "fuse-overlayfs", "fuse-overlayfs"]
        );
        assert_eq!([2, 3, 4].map(|version| read(version).unwrap().needs_local_import), [false, true, true]);
        for version in [1, 5] {
            assert!(read(version).unwrap_err().to_string().contains(&format!("has version {version}")));
        }
        assert_eq!(config("version = 3").unwrap().snapshotter, "overlayfs");
    }

    #[test]
    fn a_broken_configuration_is_not_quoted() {
        let error = format!("{:#}", config("password = \"hunter2").unwrap_err());
        assert!(error.contains("not TOML") && !error.contains("hunter2"), "{error}");
    }

    #[test]
    fn an_image_whose_layers_were_discarded_is_usable() {
        let holdings = Holdings::parse("REF\napp:1 t sha256:m incomplete (1/2) 159.0 B/10.2 KiB true\n\ncut");
        assert_eq!((holdings.usable("app:1"), holdings.usable("cut")), (Some("sha256:m"), None));
    }

    #[test]
    fn names_are_compared_by_their_manifests() {
        let names = Names(
            "REF TYPE DIGEST SIZE PLATFORMS LABELS
             a t sha256:1 1.0 KiB linux/amd64 io.cri-containerd.image=managed,more=yes
             b t sha256:1 1.0 KiB linux/amd64 -
             c t sha256:2 1.0 KiB linux/amd64 -"
                .into(),
        );
        assert!(
            names.are_one_image("a", "b") && !names.are_one_image("a", "c") && !names.are_one_image("x", "y")
        );
        assert!(names.is_known_to_cri("a") && !names.is_known_to_cri("b"));
    }
}

//! The names of the files in a backup.

use super::limits;
use crate::model::Key;
use crate::model::digest::sha256;

/// Not `.yaml`, so that a formatter which is run over the objects leaves it alone.
pub const MANIFEST: &str = "capi-move.manifest";
pub const NOT_FOR_OBJECTS: &str = "it is hidden, or not named .yaml, .yml or .json";
/// Most file systems take 255 bytes.
const LONGEST: usize = 255;
const READABLE_START: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Manifest,
    Objects,
    Other,
}

impl Role {
    pub fn limit(self) -> u64 {
        if self == Self::Manifest { limits::MANIFEST_BYTES } else { limits::FILE_BYTES }
    }
}

pub fn role(name: &str) -> Role {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    match extension.to_ascii_lowercase().as_str() {
        _ if name == MANIFEST => Role::Manifest,
        "yaml" | "yml" | "json" if !name.starts_with(['.', '#', '~']) => Role::Objects,
        _ => Role::Other,
    }
}

pub fn clusterctls(key: &Key) -> String {
    format!("{}_{}_{}.yaml", key.kind, key.namespace, key.name)
}

/// The name that clusterctl gives, if every file system can hold it.
pub fn plain(key: &Key) -> Option<String> {
    Some(clusterctls(key)).filter(|name| is_portable(name))
}

/// A name that no other key has, whatever the file system makes of case.
pub fn unique(key: &Key) -> String {
    let Key { group, kind, namespace, name } = key;
    let start = format!("{kind}_{namespace}_{name}");
    let start = start.trim_start_matches('.').chars().take(READABLE_START);
    let start: String = start.map(|c| if is_portable_character(c) { c } else { '-' }).collect();
    format!("{start}_{:.32}.yaml", sha256(format!("{group}/{kind}/{namespace}/{name}")))
}

/// Whether we could have given this name. No other is ever removed, whatever a manifest says.
pub fn is_portable(name: &str) -> bool {
    name.len() <= LONGEST
        && name.chars().all(is_portable_character)
        && name.ends_with(".yaml")
        && !name.starts_with('.')
}

/// Whether a name has the shape `Kind_namespace_name.yaml`, and so promises an object.
pub fn is_of_an_object(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_uppercase()) && name.matches('_').count() >= 2
}

pub fn is_of_a_cluster(name: &str) -> bool {
    name.starts_with("Cluster_")
}

fn is_portable_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '.' | '_')
}

//! What the tests of the store share.

mod archives;
mod extending;
pub mod faults;
mod formats;
mod limits;
mod reading;
mod writing;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use age::secrecy::ExposeSecret;
use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::batch::Batch;
use super::manifest::Maker;
use super::names::MANIFEST;
use super::*;
use crate::check::Skips;
use crate::model::samples::object;
use crate::model::saved::Provider;
use crate::model::table::Table;
use crate::model::{Kind, Object};
use crate::plan::samples::snapshot;
use crate::plan::{Pins, Plan};

/// A Secret's value, which no error may show.
const CANARY: &str = "Y2FuYXJ5LWNhbmFyeQ==";
const CLUSTER_FILE: &str = "Cluster_fleet_a.yaml";
const SECRET_FILE: &str = "Secret_fleet_a-ca.yaml";

pub fn unit(name: &str) -> Vec<Object> {
    let cluster = object("Cluster", name).with("/spec/paused", true);
    let odd =
        json!({"ratio": 0.5, "big": 9007199254740993_i64, "words": ["no", "0755", "1e3", "é\n\u{85}😀"]});
    vec![
        object("Secret", &format!("{name}-ca")).with("/data/tls.key", CANARY).owned_by(&cluster),
        object("Machine", &format!("{name}-0")).with("/spec", odd).owned_by(&cluster),
        cluster,
    ]
}

pub fn origin() -> Origin {
    Origin {
        source: "uid-of-the-source".into(),
        server: "https://source.test:6443".into(),
        time: "2026-01-02T03:04:05Z".parse().unwrap(),
        scope: Scope { namespace: Some("fleet".into()), ..Scope::default() },
        providers: vec![Provider {
            name: "cluster-api".into(),
            r#type: "CoreProvider".into(),
            version: "v1.11.0".into(),
        }],
        kinds: unit("a").iter().map(|object| Kind::clone(&object.kind)).collect(),
        crds: Vec::new(),
        gaps: Vec::new(),
        unsaved: [].into(),
        namespace_labels: [].into(),
        paused_by_user: [object("Cluster", "a").key.clone()].into(),
    }
}

pub fn taken(origin: &Origin, objects: &[Object]) -> Taken {
    let mut taken = Taken::new(origin.clone());
    let objects = snapshot(objects);
    taken.add(&Plan::new(&objects, "fleet", &[], &Pins::default()), &objects);
    taken
}

fn writer(place: &Place, keys: &Keys) -> Writer {
    let (place, keys, table) = (place.clone(), keys.clone(), Table::built_in().unwrap());
    Writer { place, keys, may_share_folder: false, no_expansion_limit: false, table, skips: Skips::default() }
}

/// In place of whatever Clusters are there.
fn write(place: &Place, keys: &Keys, origin: &Origin, objects: &[Object]) -> Result<()> {
    let writer = Writer { skips: Skips(vec!["whole-copy".parse().unwrap()]), ..writer(place, keys) };
    writer.write(&taken(origin, objects)).map(drop)
}

fn no_keys() -> Keys {
    Keys::default()
}

pub fn passphrase(text: &str) -> Keys {
    Keys::load_with(&KeyFlags::default(), Some(text.into())).unwrap()
}

/// The keys that write, and the keys that read.
pub fn key_pair() -> (Keys, Keys) {
    let (identity, file) = (age::pq::Identity::generate(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, identity.to_string().expose_secret()).unwrap();
    let public = KeyFlags { recipient: vec![identity.to_public().to_string()], ..KeyFlags::default() };
    let private = KeyFlags { identity: vec![file.path().into()], ..KeyFlags::default() };
    (Keys::load_with(&public, None).unwrap(), Keys::load_with(&private, None).unwrap())
}

/// A place in a folder of its own.
struct Site {
    root: TempDir,
    path: PathBuf,
    place: Place,
}

impl Site {
    fn new(name: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join(name);
        Self { place: Place::new(&path), path, root }
    }

    /// With a backup of the unit `a`.
    fn filled(name: &str) -> Self {
        let site = Self::new(name);
        site.write(&unit("a")).unwrap();
        site
    }

    /// As clusterctl leaves one.
    fn without_manifest() -> Self {
        let site = Self::filled("backup");
        site.remove(MANIFEST);
        site
    }

    fn write(&self, objects: &[Object]) -> Result<()> {
        write(&self.place, &no_keys(), &origin(), objects)
    }

    fn extend(&self, objects: &[Object]) -> Result<()> {
        extend(&self.place, &no_keys(), &origin(), objects)
    }

    fn check(&self, keys: &Keys) -> Result<()> {
        writer(&self.place, keys).ensure_writable(&origin())
    }

    fn check_to_extend(&self, keys: &Keys) -> Result<()> {
        ensure_extendable(&self.place, keys, &origin().scope, &origin().source)
    }

    fn read(&self) -> Result<Backup> {
        read(&self.place, &no_keys(), false)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path.join(name)).unwrap()
    }

    fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.text(name).contains(from), "{name} lacks {from}");
        self.put(name, self.text(name).replace(from, to));
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.path.join(name)).unwrap();
    }

    fn tree(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        tree(self.root.path())
    }
}

/// Every file and folder under `root`.
fn tree(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(root).into_iter().flatten().map(|entry| entry.unwrap().path()) {
        let name = path.strip_prefix(root).unwrap();
        found.insert(name.into(), fs::read(&path).unwrap_or_default());
        found.extend(tree(&path).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
    }
    found
}

fn holds(backup: &Backup, objects: &[Object]) -> bool {
    let wanted: BTreeMap<_, _> = objects.iter().map(|object| (&object.key, object.whole())).collect();
    let open = |(_, mut json): (String, Value)| {
        crate::model::packing::unpack(&mut json);
        json
    };
    backup.objects.iter().cloned().map(open).eq(wanted.into_values())
}

#[track_caller]
fn assert_holds(backup: Result<Backup>, objects: &[Object]) -> Backup {
    let backup = backup.unwrap();
    assert!(holds(&backup, objects), "{:#?}", backup.objects);
    backup
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("not refused; expected {words:?}") };
    let message = format!("{error:#}");
    assert!(words.iter().all(|word| message.contains(word)), "{message}; expected {words:?}");
    assert!(!format!("{error:?}").contains(&CANARY[..12]), "{message}");
}

fn yaml(value: &Value) -> String {
    serde_saphyr::to_string(value).unwrap()
}

/// A plain tar whose entries have just these names, legal or not.
fn tar_of<'a>(entries: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in entries {
        tar.append(&tar_header(name, bytes.len() as u64, tar::EntryType::Regular), bytes).unwrap();
    }
    tar.into_inner().unwrap()
}

fn tar_header(name: &str, size: u64, kind: tar::EntryType) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_size(size);
    header.set_entry_type(kind);
    header.set_cksum();
    header
}

/// Reads as from stdin.
fn read_bytes(bytes: impl std::io::Read, keys: &Keys) -> Result<Backup> {
    archive::read(bytes, "stdin", keys, &mut Tally::default()).map(Into::into)
}

//! A move's backup to an archive's name: a directory with one archive for each unit. A single
//! archive would be rewritten for every unit, and one that is for recipients cannot even be read back.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::batch::Batch;
use super::contents::{self, Verified};
use super::limits::Tally;
use super::manifest::{self, FORMAT, Maker};
use super::{Keys, archive, canonical, disk};
use crate::files;
use crate::model::Object;
use crate::model::content::shown;
use crate::model::digest::sha256;
use crate::model::saved::{Origin, Scope};

pub const INDEX: &str = "capi-move.series";
/// A passphrase is slow by design, so it guards one key, and that key guards the parts.
const KEY: &str = "capi-move.key.age";

/// In the clear, for a writer that cannot open the parts. Replacing it commits a part.
#[derive(PartialEq, Serialize, Deserialize)]
struct Index {
    format: u32,
    /// The SHA-256 of the source and the scope.
    subject: String,
    /// What [`Keys::fingerprint`] gave.
    encryption: Option<String>,
    parts: u32,
}

impl Index {
    fn load(directory: &Path) -> Result<Self> {
        let bytes = files::read(directory.join(INDEX), files::SETTINGS).context(INDEX)?;
        let damaged = |_| anyhow!("{INDEX} is damaged");
        let json: Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        manifest::ensure_known(u32::deserialize(&json["format"]).map_err(damaged)?).context(INDEX)?;
        Self::deserialize(json).map_err(damaged)
    }

    fn save(&self, directory: &Path) -> Result<()> {
        let text = canonical::encode(&serde_json::to_value(self)?)?;
        disk::replace_file(directory, &directory.join(INDEX), text)
    }

    fn part(&self, number: u32) -> String {
        format!("part-{number:06}.tar.zst{}", if self.encryption.is_some() { ".age" } else { "" })
    }
}

pub fn is_at(path: &Path) -> bool {
    path.join(INDEX).exists()
}

pub fn read(directory: &Path, keys: &Keys, tally: &mut Tally) -> Result<Verified> {
    let _lock = disk::lock_to_read(directory);
    let index = Index::load(directory)?;
    ensure!(index.parts > 0, "the move that began it has saved nothing yet");
    let inner = unlock(directory, keys)?;
    let mut whole = Verified::default();
    for part in (1..=index.parts).map(|number| index.part(number)) {
        contents::open(&directory.join(&part))
            .and_then(|file| archive::read(file, &part, inner.as_ref().unwrap_or(keys), tally))
            .and_then(|verified| whole.add(&part, verified))
            .with_context(|| part.clone())?;
    }
    Ok(whole)
}

pub fn ensure_extendable(directory: &Path, keys: &Keys, scope: &Scope, source: &str) -> Result<()> {
    let _lock = directory.is_dir().then(|| disk::lock_to_read(directory));
    let index = open(directory, keys, scope, source)?;
    disk::ensure_can_create_in(directory)?;
    if index.parts > 0 && (keys.is_empty() || keys.can_decrypt()) {
        return read(directory, keys, &mut Tally::new(true)).map(drop);
    }
    for part in (1..=index.parts).map(|number| index.part(number)) {
        ensure!(directory.join(&part).is_file(), "{part} is missing");
    }
    Ok(())
}

pub fn extend(directory: &Path, keys: &Keys, origin: &Origin, objects: &[Object]) -> Result<()> {
    let mut batch = Batch::new(origin, Maker::Move, objects)?;
    ensure_is_no_file(directory)?;
    disk::create_directory(directory)?;
    let _lock = disk::lock_to_write(directory);
    let mut index = open(directory, keys, &origin.scope, &origin.source)?;
    if index.parts > 0 {
        batch.drop_unused_kinds();
    } else {
        index.save(directory)?;
        if keys.has_passphrase() {
            disk::replace_file(directory, &directory.join(KEY), keys.new_inner()?)?;
        }
    }
    let inner = unlock(directory, keys)?;
    index.parts = index.parts.saturating_add(1);
    let part = directory.join(index.part(index.parts));
    disk::replace_file(directory, &part, archive::pack(inner.as_ref().unwrap_or(keys), &batch)?)?;
    index.save(directory)
}

/// The index of this move's series, or a new one where there is nothing yet.
fn open(directory: &Path, keys: &Keys, scope: &Scope, source: &str) -> Result<Index> {
    ensure_is_no_file(directory)?;
    let subject = sha256(&canonical::encode(&json!([source, scope.normalized()]))?);
    let encryption = keys.fingerprint();
    if !is_at(directory) {
        for entry in fs::read_dir(directory).into_iter().flatten() {
            let name = shown(&entry?.file_name().to_string_lossy());
            ensure!(name.starts_with('.'), "it holds {name}, but no {INDEX}: choose another place");
        }
        return Ok(Index { format: FORMAT, subject, encryption, parts: 0 });
    }
    let index = Index::load(directory)?;
    ensure!(index.subject == subject, "it holds a backup of another scope or source: choose another place");
    ensure!(index.encryption == encryption, "it was begun with other keys: give the same, or another place");
    Ok(index)
}

fn ensure_is_no_file(path: &Path) -> Result<()> {
    ensure!(
        path.is_dir() || !path.exists(),
        "a move cannot add to the file that is there: choose another place"
    );
    Ok(())
}

fn unlock(directory: &Path, keys: &Keys) -> Result<Option<Keys>> {
    let path = directory.join(KEY);
    let open = || files::read(&path, files::SETTINGS).and_then(|sealed| keys.open_inner(sealed));
    path.exists().then(open).transpose().context(KEY)
}

//! A generation's index. It is in the clear, so that a writer with only a public key can prune, and
//! so it holds digests in place of names.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DATA, GENERATIONS};
use crate::model::digest::sha256;
use crate::model::saved::Label;

pub const FORMAT: u64 = 1;
const INDEX: &str = ".json.zst";
/// What two clocks may differ by.
const SKEW: SignedDuration = SignedDuration::from_mins(5);
const LARGEST_INDEX: u64 = 32 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generation {
    pub format: u64,
    pub id: String,
    pub time: Timestamp,
    /// Its time, or just after the rank of the generation before, whichever is later.
    pub rank: Option<Timestamp>,
    /// A digest of its head.
    pub head: Option<String>,
    /// A digest of the management cluster and the scope.
    pub scope: String,
    /// A digest of the recipients, or `passphrase`.
    pub encryption: Option<String>,
    /// With a passphrase: the key of the other files, encrypted with it, in base64.
    pub key: Option<String>,
    /// Otherwise it lacks something that the complete one before it has.
    pub complete: bool,
    pub gaps: usize,
    pub gaps_digest: String,
    /// An object of a later one takes the place of its copy in an earlier one.
    pub parts: Vec<Arc<Part>>,
}

/// An archive in `data/`, named after its SHA-256. Its time makes it unlike any other.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    pub file: String,
    pub bytes: u64,
    #[serde(flatten)]
    pub label: Label,
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Good,
    Incomplete,
    /// A file is missing, has the wrong size, or has been found to have a wrong checksum.
    Damaged,
    /// It has no head: its writer is at work, or was killed.
    Unfinished,
}

#[derive(Clone)]
pub struct Listed {
    pub generation: Arc<Generation>,
    pub state: State,
    /// The paths of its files that are missing or damaged.
    pub lost: HashSet<String>,
}

#[derive(Deserialize)]
pub struct Versioned {
    pub format: u64,
}

pub fn ensure_known(format: u64) -> Result<()> {
    ensure!(
        format == FORMAT,
        "it is in repository format {format}, and this release knows only format {FORMAT}: use a later capi-move"
    );
    Ok(())
}

pub fn index_file(id: &str) -> String {
    format!("{GENERATIONS}/{id}{INDEX}")
}

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn digest(bytes: &[u8]) -> String {
    format!("{:.32}", sha256(bytes))
}

pub fn id_of_index(path: &str) -> Option<&str> {
    path.strip_prefix(GENERATIONS)?.strip_prefix('/')?.strip_suffix(INDEX).filter(|id| is_hex(id, 12))
}

pub fn archive_ending(is_encrypted: bool) -> &'static str {
    if is_encrypted { ".tar.zst.age" } else { ".tar.zst" }
}

/// Whether we could have given this name. No other file is ever read or removed, whatever an index says.
pub fn is_part_file(name: &str) -> bool {
    [true, false]
        .iter()
        .any(|&is| name.strip_suffix(archive_ending(is)).is_some_and(|digest| is_hex(digest, 32)))
}

impl Part {
    pub fn path(&self) -> String {
        format!("{DATA}/{}", self.file)
    }

    pub fn digest(&self) -> &str {
        self.file.split('.').next().unwrap_or_default()
    }
}

impl Generation {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut encoder = zstd::Encoder::new(Vec::new(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        std::io::Write::write_all(&mut encoder, &serde_json::to_vec(self)?)?;
        Ok(encoder.finish()?)
    }

    pub fn decode(id: &str, bytes: &[u8]) -> Result<Self> {
        let (mut json, damaged) = (Vec::new(), || anyhow!("it is damaged"));
        zstd::Decoder::new(bytes)?.take(LARGEST_INDEX).read_to_end(&mut json).map_err(|_| damaged())?;
        ensure_known(serde_json::from_slice::<Versioned>(&json).map_err(|_| damaged())?.format)?;
        let is_sound = |read: &Self| {
            read.id == id && is_hex(&read.scope, 16) && read.parts.iter().all(|part| is_part_file(&part.file))
        };
        serde_json::from_slice(&json).ok().filter(is_sound).ok_or_else(damaged)
    }

    /// Where both the store's clock and ours say that its writer's was far ahead, the store's time counts.
    pub fn stored_at(self, stored: Timestamp) -> Self {
        let is_ahead = self.time.duration_since(stored.max(Timestamp::now())) > SKEW;
        Self { time: if is_ahead { stored } else { self.time }, ..self }
    }

    /// An archive with no objects, whose manifest says what the generation is of. Writing it finishes the generation.
    pub fn head_file(&self) -> String {
        format!("{GENERATIONS}/{}{}", self.id, archive_ending(self.encryption.is_some()))
    }

    /// A generation follows its parent, whatever the clocks say. Up to 0.1.1 there is only the time.
    pub fn order(&self) -> (Timestamp, &str) {
        (self.rank.unwrap_or(self.time), &self.id)
    }

    /// Without a key. Up to 0.1.1 an index has no digest of the head, so only opening that shows its damage.
    pub fn can_be_read_back(&self) -> bool {
        self.head.is_some() || self.encryption.is_none()
    }

    pub fn has_keys_of(&self, other: &Self) -> bool {
        self.encryption == other.encryption && self.key == other.key
    }

    pub fn clusters(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.label.clusters)).sum()
    }

    pub fn objects(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.label.objects)).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().fold(0, |sum, part| part.bytes.saturating_add(sum))
    }

    pub fn cluster_ids(&self) -> impl Iterator<Item = &String> {
        self.parts.iter().flat_map(|part| part.label.cluster_ids())
    }
}

impl Listed {
    pub fn is_good(&self) -> bool {
        self.state == State::Good
    }

    pub fn intact_parts(&self) -> impl Iterator<Item = &Arc<Part>> {
        self.generation.parts.iter().filter(|part| self.lost.is_empty() || !self.lost.contains(&part.path()))
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

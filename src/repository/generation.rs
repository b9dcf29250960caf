//! A generation's index. It is in the clear, so that a writer with only a public key can prune, and
//! so it holds digests in place of names.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Label;
use super::store::{DATA, GENERATIONS, Listing};
use crate::backup::sha256;

pub const FORMAT: u64 = 1;
const INDEX: &str = ".json.zst";
/// How many seconds two clocks may differ by.
const SKEW: i64 = 300;
/// Enough for 100,000 Clusters.
const LARGEST_INDEX: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generation {
    pub format: u64,
    pub id: String,
    pub time: Timestamp,
    /// A digest of the management cluster and the scope.
    pub scope: String,
    /// A digest of the recipients, or `passphrase`.
    pub encryption: Option<String>,
    /// With a passphrase: the key of the other files, encrypted with it, in base64.
    pub key: Option<String>,
    /// Otherwise it lacks something that could not be read, and that the good one before it has.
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
    /// A part is missing, or has the wrong size.
    Damaged,
    /// It has no head: its writer is at work, or was killed.
    Unfinished,
}

#[derive(Clone)]
pub struct Listed {
    pub generation: Arc<Generation>,
    pub state: State,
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

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn id_of_index(name: &str) -> Option<&str> {
    name.strip_suffix(INDEX).filter(|id| is_hex(id, 12))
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

    pub fn is_intact(&self, bytes: &[u8]) -> bool {
        self.file.split_once('.').is_some_and(|(digest, _)| sha256(bytes).starts_with(digest))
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
        #[derive(Deserialize)]
        struct Versioned {
            format: u64,
        }
        let (mut json, damaged) = (Vec::new(), || anyhow!("it is damaged"));
        zstd::Decoder::new(bytes)?.take(LARGEST_INDEX).read_to_end(&mut json).map_err(|_| damaged())?;
        ensure_known(serde_json::from_slice::<Versioned>(&json).map_err(|_| damaged())?.format)?;
        let is_sound = |read: &Self| {
            read.id == id && is_hex(&read.scope, 16) && read.parts.iter().all(|part| is_part_file(&part.file))
        };
        serde_json::from_slice(&json).ok().filter(is_sound).ok_or_else(damaged)
    }

    /// A writer whose clock was far ahead would stay the latest until that time came. Where the store's clock and
    /// ours both say so, the store's time counts.
    pub fn stored_at(self, second: i64, now: Timestamp) -> Self {
        let is_ahead = self.time.as_second() > second.max(now.as_second()).saturating_add(SKEW);
        Self { time: Timestamp::from_second(second).ok().filter(|_| is_ahead).unwrap_or(self.time), ..self }
    }

    /// An archive with no objects, whose manifest says what the generation is of. Writing it finishes the generation.
    pub fn head_file(&self) -> String {
        format!("{GENERATIONS}/{}", self.head_name())
    }

    fn head_name(&self) -> String {
        format!("{}{}", self.id, archive_ending(self.encryption.is_some()))
    }

    pub fn order(&self) -> (Timestamp, &str) {
        (self.time, &self.id)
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

    /// The labels of the parts that hold a Cluster.
    pub fn units(&self) -> impl Iterator<Item = &Label> {
        self.parts.iter().map(|part| &part.label).filter(|label| label.clusters > 0)
    }
}

impl Listed {
    pub fn new(generation: Arc<Generation>, files: &Listing, data: &Listing) -> Self {
        let is_there = |part: &Arc<Part>| data.get(&part.file).is_some_and(|file| file.bytes == part.bytes);
        let state = match files.get(&generation.head_name()) {
            None => State::Unfinished,
            Some(head) if head.bytes == 0 || !generation.parts.iter().all(is_there) => State::Damaged,
            Some(_) if generation.complete => State::Good,
            Some(_) => State::Incomplete,
        };
        Self { generation, state }
    }

    pub fn is_good(&self) -> bool {
        self.state == State::Good
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

//! The manifest. clusterctl takes every file in a directory for objects, so each line is a YAML
//! comment. It is a run of sealed sections, so that a move can add one for each unit.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::names::{self, MANIFEST};
use super::{canonical, limits};
use crate::files;
use crate::files::decode;
use crate::model::Key;
use crate::model::digest::sha256;
use crate::model::saved::{Origin, Scope};

pub const FORMAT: u32 = 1;
const TITLE: &str = "# capi-move backup, format ";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Maker {
    Backup,
    Move,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Head {
    pub made_by: Maker,
    #[serde(flatten)]
    pub origin: Origin,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub file: String,
    #[serde(flatten)]
    pub key: Key,
    pub sha256: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused_by_user: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Head(Box<Head>),
    Object(Entry),
    /// The SHA-256 of the section's other lines.
    Seal(String),
}

#[derive(Clone)]
pub struct Manifest {
    pub head: Head,
    pub entries: BTreeMap<Key, Entry>,
}

pub fn title() -> String {
    format!("{TITLE}{FORMAT}\n")
}

pub fn section<'a>(head: &Head, entries: impl Iterator<Item = &'a Entry>) -> Result<String> {
    let mut text = Line::Head(head.clone().into()).encode()?;
    for entry in entries {
        text += &Line::Object(entry.clone()).encode()?;
    }
    text += &Line::Seal(sha256(&text)).encode()?;
    files::ensure_size(text.len() as u64, limits::MANIFEST_BYTES).context(MANIFEST)?;
    Ok(text)
}

pub fn ensure_known(format: u32) -> Result<()> {
    ensure!(
        format == FORMAT,
        "it is in format {format}, and this release knows only format {FORMAT}: use a later capi-move"
    );
    Ok(())
}

impl Line {
    fn encode(&self) -> Result<String> {
        Ok(format!("# {}", canonical::encode(&serde_json::to_value(self)?)?))
    }

    /// Drops the parser's error, which would quote a file that may be anything.
    fn decode(line: &str) -> Option<Self> {
        let json = line.strip_prefix("# ").filter(|json| json.len() as u64 <= limits::OBJECT_BYTES)?;
        serde_json::from_str(json).ok()
    }
}

impl Head {
    /// Reads no further than the first head, from a manifest that a section can be appended to.
    pub fn read(input: impl Read) -> Result<Self> {
        let mut lines = BufReader::new(input.take(limits::OBJECT_BYTES)).lines().map_while(Result::ok);
        let titled = lines.next().is_some_and(|line| line == title().trim_end());
        match lines.next().and_then(|line| Line::decode(&line)) {
            Some(Line::Head(head)) if titled => Ok(*head),
            _ => bail!("{MANIFEST} is not as this release writes it: choose another place"),
        }
    }

    pub fn ensure_extendable(&self, scope: &Scope, source: &str) -> Result<()> {
        // Objects deleted since that backup would stay in it, and a restore would bring them back.
        ensure!(self.made_by == Maker::Move, "it holds a backup that no move made: choose another place");
        self.origin.ensure_is_of(scope, source)
    }
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        decode(bytes).and_then(|text| Self::parse_text(&text)).context(MANIFEST)
    }

    fn parse_text(text: &str) -> Result<Self> {
        let lines = text.lines().map(str::trim).zip(1_u64..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty());
        let format = lines.next().and_then(|(line, _)| line.strip_prefix(TITLE)?.parse().ok());
        ensure_known(format.context("it does not start as a manifest does")?)?;

        let mut whole: Option<Self> = None;
        let mut open: Option<Self> = None;
        let mut unsealed = String::new();
        for (line, number) in lines {
            let damaged = || anyhow!("it is damaged at line {number}");
            match Line::decode(line).ok_or_else(damaged)? {
                Line::Head(head) if open.is_none() => {
                    open = Some(Self { head: *head, entries: BTreeMap::new() });
                }
                Line::Object(entry) if names::is_portable(&entry.file) => {
                    open.as_mut().ok_or_else(damaged)?.entries.insert(entry.key.clone(), entry);
                }
                Line::Seal(seal) => {
                    ensure!(seal == sha256(&unsealed), "the checksum at line {number} is wrong");
                    Self::add(&mut whole, open.take().ok_or_else(damaged)?)?;
                    unsealed.clear();
                    continue;
                }
                _ => return Err(damaged()),
            }
            unsealed.extend([line, "\n"]);
        }
        match whole {
            Some(whole) if open.is_none() => Ok(whole),
            _ => bail!("it was cut short"),
        }
    }

    /// A later entry for an object takes the place of an earlier one.
    pub fn add(whole: &mut Option<Self>, later: Self) -> Result<()> {
        match whole {
            Some(whole) => {
                whole.head.origin.absorb(later.head.origin)?;
                whole.entries.extend(later.entries);
            }
            None => *whole = Some(later),
        }
        Ok(())
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.entries.values().map(|entry| entry.file.as_str())
    }

    pub fn into_origin(self) -> Origin {
        let paused = self.entries.into_values().filter(|entry| entry.paused_by_user);
        Origin { paused_by_user: paused.map(|entry| entry.key).collect(), ..self.head.origin }
    }
}

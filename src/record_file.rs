//! The file that `--record` writes and `verify` reads. docs/verification.md describes the format.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::check::baseline::Baseline;
use crate::files;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordFile {
    capi_move_record: u32,
    /// By their names on the target.
    pub namespaces: BTreeMap<String, Vec<Baseline>>,
}

/// What becomes of the other Clusters that the file has.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    Keep,
    Replace,
}

impl RecordFile {
    /// `None` if the file is something else, such as a backup.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let text = files::read_text(path, files::RECORD).ok();
        let text = text.filter(|text| text.contains("\"capiMoveRecord\""));
        text.map(|text| Self::parse(&text))
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            #[serde(rename = "capiMoveRecord")]
            format: u32,
        }
        let Versioned { format } = serde_json::from_str(text).ok().context("it is cut short, or not JSON")?;
        ensure!(format == FORMAT, "it is in format {format}, and this release reads format {FORMAT}");
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))
            .map_err(|error| anyhow!("it is damaged at {}", error.path()))
    }

    /// A mistyped path must not cost the user some other file.
    pub fn ensure_writable(path: &Path) -> Result<()> {
        let is_free = std::fs::metadata(path).map_or(true, |found| found.is_file() && found.len() == 0);
        ensure!(
            is_free || Self::read(path)?.is_some(),
            "--record {} exists, and is not a record",
            path.display()
        );
        beside(path).map(drop)
    }

    pub fn write(path: &Path, namespace: String, baselines: Vec<Baseline>, earlier: Earlier) -> Result<()> {
        let mut record = match Self::read(path)? {
            Some(record) if earlier == Earlier::Keep => record,
            _ => Self { capi_move_record: FORMAT, namespaces: BTreeMap::new() },
        };
        let recorded = record.namespaces.entry(namespace).or_default();
        recorded.retain(|earlier| baselines.iter().all(|later| later.cluster != earlier.cluster));
        recorded.extend(baselines);
        let mut file = beside(path)?;
        let mut write = || {
            writeln!(file, "{:#}", serde_json::json!(record))?;
            file.as_file().sync_all()
        };
        let written = write().and_then(|()| file.persist(path).map_err(|error| error.error));
        written.map(drop).with_context(|| format!("cannot write {}", path.display()))
    }
}

fn beside(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    NamedTempFile::new_in(folder).with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const SAMPLE: &str = include_str!("../tests/formats/record-1.json");

    #[test]
    fn format_1_opens_whole_and_a_later_or_damaged_one_is_refused() {
        for sample in [
            SAMPLE,
            include_str!("../tests/formats/record-1-infrastructure.json"),
            include_str!("../tests/formats/record-1-authorities.json"),
        ] {
            let whole = serde_json::json!(RecordFile::parse(sample).unwrap());
            assert_eq!(whole, serde_json::from_str::<Value>(sample).unwrap());
        }
        let refusal = |text: &str| RecordFile::parse(text).err().unwrap().to_string();
        assert!(refusal(&SAMPLE.replace("Record\": 1", "Record\": 2")).contains("format 2"));
        assert!(refusal(&SAMPLE.replace("machines", "engines")).contains("damaged at namespaces.fleet[0]"));
        assert!(refusal(&SAMPLE[..SAMPLE.len() / 2]).contains("cut short"));
    }
}

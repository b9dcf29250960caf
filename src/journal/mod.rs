//! The state of an unfinished move, kept as ConfigMaps in the moved namespace of each side.

pub mod lock;
pub mod proof;
mod record;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
pub use record::{ClusterRecord, Header, Phase, Purpose, State, UnitRecord, now_millis};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{Api, Error, Fault, UnknownFields};
use crate::model::managers::OUR_MANAGER;
use crate::model::{Kind, Object, text};
use crate::sync::Locked;

pub const LABEL: &str = "capi-move/journal";
const FORMAT: &str = "1";
const HEADER: &str = "capi-move-journal";

/// One side's records, as this run last read or wrote them.
pub struct Journal {
    api: Arc<Api>,
    namespace: String,
    records: Mutex<Records>,
}

#[derive(Default)]
struct Records {
    header: Option<(Header, Object)>,
    units: BTreeMap<String, (UnitRecord, Object)>,
}

impl Records {
    fn parse(stored: Vec<Object>) -> Result<Self> {
        let mut records = Self::default();
        for object in stored {
            if object.label(LABEL) == Some("unit") {
                let unit: UnitRecord = decode(&object)?;
                records.units.insert(unit.name.clone(), (unit, object));
            } else {
                records.header = Some((decode(&object)?, object));
            }
        }
        Ok(records)
    }
}

fn decode<T: DeserializeOwned>(object: &Object) -> Result<T> {
    let format = text(object.at("/data/format"));
    ensure!(
        format == FORMAT,
        "{} is in format {format:?}, and this release reads format {FORMAT}; use the release that began the move",
        object.key
    );
    serde_json::from_str(text(object.at("/data/record")))
        .with_context(|| format!("{} is damaged", object.key))
}

impl Journal {
    pub async fn stored(api: &Api, namespace: &str) -> Result<Vec<Object>, Error> {
        api.list(&Kind::config_map(), Some(namespace), LABEL).await
    }

    /// The namespaces that have a journal; with `source`, only one that names it.
    pub async fn namespaces(api: &Api, source: Option<&str>) -> Result<Vec<String>, Error> {
        let mut stored = api.list(&Kind::config_map(), None, LABEL).await?;
        stored.retain(|record| {
            source.is_none_or(|source| decode(record).is_ok_and(|header: Header| header.source == source))
        });
        Ok(stored.into_iter().map(|record| record.key.namespace).collect())
    }

    pub fn new(api: &Arc<Api>, namespace: &str, stored: Vec<Object>) -> Result<Self> {
        let records =
            Records::parse(stored).with_context(|| format!("cannot read the {}'s journal", api.side))?;
        Ok(Self { api: api.clone(), namespace: namespace.into(), records: Mutex::new(records) })
    }

    pub fn is_empty(&self) -> bool {
        let records = self.records.locked();
        records.header.is_none() && records.units.is_empty()
    }

    pub fn header(&self) -> Option<Header> {
        self.records.locked().header.as_ref().map(|(header, _)| header.clone())
    }

    pub fn unit(&self, name: &str) -> Option<UnitRecord> {
        self.records.locked().units.get(name).map(|(unit, _)| unit.clone())
    }

    pub fn units(&self) -> Vec<UnitRecord> {
        self.records.locked().units.values().map(|(unit, _)| unit.clone()).collect()
    }

    pub async fn write_header(&self, header: &Header) -> Result<()> {
        let before = self.records.locked().header.clone().map(|(_, stored)| stored);
        let stored = self.swap(HEADER, "move", serde_json::to_string(header)?, before).await?;
        self.records.locked().header = Some((header.clone(), stored));
        Ok(())
    }

    pub async fn write_unit(&self, unit: &UnitRecord) -> Result<()> {
        let before = self.records.locked().units.get(&unit.name).map(|(_, stored)| stored.clone());
        // By UID, since a Cluster's name can be as long as any name may be.
        let first = unit.clusters.values().next().map(|cluster| cluster.uid.as_str()).unwrap_or_default();
        let name = before.as_ref().map_or(format!("{HEADER}-{first}"), |stored| stored.key.name.clone());
        let stored = self.swap(&name, "unit", serde_json::to_string(unit)?, before).await?;
        self.records.locked().units.insert(unit.name.clone(), (unit.clone(), stored));
        Ok(())
    }

    pub async fn erase_unit(&self, name: &str) -> Result<()> {
        let stored = self.records.locked().units.get(name).map(|(_, stored)| stored.clone());
        self.delete(stored).await?;
        self.records.locked().units.remove(name);
        Ok(())
    }

    pub async fn erase_units(&self) -> Result<()> {
        let units = self.units();
        futures::future::try_join_all(units.iter().map(|unit| self.erase_unit(&unit.name))).await.map(drop)
    }

    pub async fn erase_header(&self) -> Result<()> {
        let stored = self.records.locked().header.clone().map(|(_, stored)| stored);
        self.delete(stored).await?;
        self.records.locked().header = None;
        Ok(())
    }

    pub async fn erase(&self) -> Result<()> {
        self.erase_units().await?;
        self.erase_header().await
    }

    async fn delete(&self, stored: Option<Object>) -> Result<()> {
        if let Some(stored) = stored {
            self.api.delete(&stored).await?;
        }
        Ok(())
    }

    /// Stores a record, provided that it is still as this run last saw it.
    async fn swap(&self, name: &str, role: &str, record: String, before: Option<Object>) -> Result<Object> {
        let data = json!({ "format": FORMAT, "record": record });
        let version = before.as_ref().map_or(Value::Null, |stored| stored.resource_version().into());
        let metadata = json!({"name": name, "namespace": self.namespace, "labels": {LABEL: role}, "resourceVersion": version});
        let wanted = Object::new(&Kind::config_map(), json!({ "metadata": metadata, "data": data }));
        let written = match before {
            Some(stored) if stored.at("/data") == &data => return Ok(stored),
            Some(_) => self.api.replace(&wanted, UnknownFields::Refuse).await,
            None => self.api.create(&wanted, OUR_MANAGER, UnknownFields::Refuse).await,
        };
        match written {
            Err(error) if matches!(error.fault, Fault::AlreadyExists | Fault::Conflict | Fault::Gone) => {
                // Our own write, if its reply was lost.
                match self.api.get(&wanted.kind, &wanted.key).await? {
                    Some(stored) if stored.at("/data") == &data => Ok(stored),
                    _ => bail!("another run has changed {} on the {}", wanted.key, self.api.side),
                }
            }
            written => Ok(written?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(change: impl Fn(&str) -> String) -> Result<Records> {
        let list: Value = serde_json::from_str(&change(include_str!("../../tests/formats/journal-1.json")))?;
        let stored = crate::model::items(&list["items"])
            .iter()
            .map(|item| Object::new(&Kind::config_map(), item.clone()));
        Records::parse(stored.collect())
    }

    #[test]
    fn format_1_opens_whole() {
        let records = sample(str::to_owned).unwrap();
        let stored =
            |object: &Object| serde_json::from_str::<Value>(text(object.at("/data/record"))).unwrap();
        let (header, object) = records.header.unwrap();
        assert_eq!((header.phase, json!(header)), (Phase::Open, stored(&object)));
        let states: Vec<_> = records.units.values().map(|(unit, _)| unit.state).collect();
        assert_eq!(states, [State::Committed, State::Started, State::Undoing]);
        for (unit, object) in records.units.values() {
            assert_eq!(json!(unit), stored(object));
        }
    }

    #[test]
    fn a_later_format_and_a_damaged_record_are_refused_by_name() {
        let refusal = |from, to| format!("{:#}", sample(|text| text.replace(from, to)).err().unwrap());
        assert!(refusal("\"format\": \"1\"", "\"format\": \"2\"").contains("is in format \"2\""));
        assert!(refusal("committed", "comitted").contains("is damaged"));
    }
}

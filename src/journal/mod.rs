//! The state of an unfinished move, kept as ConfigMaps in the moved namespace of each side.

mod format;
mod ledger;
pub mod lock;
pub mod migration;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
pub use format::decode;
use futures::{StreamExt, TryStreamExt, stream};
pub use ledger::Ledger;
use serde_json::{Value, json};

use crate::api::{Api, Error, Fault, UnknownFields, is_refusal};
use crate::model::digest::sha256;
use crate::model::managers::OUR_MANAGER;
use crate::model::marks::JOURNAL;
use crate::model::{Key, Kind, Object};
use crate::protocol::{Header, Stage, UnitRecord};
use crate::sync::Locked;

const HEADER: &str = "capi-move-journal";

/// One side's records, as this run last read or wrote them.
pub struct Journal {
    api: Arc<Api>,
    namespace: String,
    records: Mutex<Records>,
    ledger: Arc<Ledger>,
    in_memory: AtomicBool,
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
            if object.label(JOURNAL) == Some("unit") {
                let unit: UnitRecord = decode(&object)?;
                records.units.insert(unit.name.clone(), (unit, object));
            } else {
                records.header = Some((decode(&object)?, object));
            }
        }
        Ok(records)
    }
}

/// A Cluster's name can be as long as any name may be, so it cannot be part of the ConfigMap's.
fn id(unit: &UnitRecord) -> String {
    let uid = unit.clusters.values().map(|cluster| &cluster.uid).find(|uid| !uid.is_empty());
    uid.cloned().unwrap_or_else(|| format!("{:.32}", sha256(&unit.name)))
}

impl Journal {
    pub async fn stored(api: &Api, namespace: &str) -> Result<Vec<Object>, Error> {
        api.list(&Kind::config_map(), Some(namespace), JOURNAL).await
    }

    /// The namespaces that have a journal, each with its header if that can be read.
    pub async fn namespaces(api: &Api) -> Result<BTreeMap<String, Option<Header>>, Error> {
        let mut namespaces = BTreeMap::new();
        for record in api.list(&Kind::config_map(), None, JOURNAL).await? {
            let header = namespaces.entry(record.key.namespace.clone()).or_insert(None);
            if record.key.name == HEADER {
                *header = decode(&record).ok();
            }
        }
        Ok(namespaces)
    }

    /// Those of one namespace, or of all.
    pub async fn headers(api: &Api, namespace: Option<&str>) -> Result<Vec<Header>, Error> {
        Ok(api
            .list(&Kind::config_map(), namespace, JOURNAL)
            .await?
            .iter()
            .filter_map(|record| decode(record).ok())
            .collect())
    }

    pub fn new(api: &Arc<Api>, namespace: &str, stored: Vec<Object>, ledger: &Arc<Ledger>) -> Result<Self> {
        let records =
            Records::parse(stored).with_context(|| format!("cannot read the {}'s journal", api.side))?;
        Ok(Self {
            api: api.clone(),
            namespace: namespace.into(),
            records: Mutex::new(records),
            ledger: ledger.clone(),
            in_memory: AtomicBool::new(false),
        })
    }

    /// For a namespace that is gone or being deleted, where nothing can be stored.
    pub fn keep_in_memory(&self) {
        if !self.in_memory.swap(true, Ordering::Relaxed) {
            *self.records.locked() = Records::default();
            self.note_if_empty();
        }
    }

    pub fn is_in_memory(&self) -> bool {
        self.in_memory.load(Ordering::Relaxed)
    }

    fn note_if_empty(&self) {
        if self.is_empty() {
            self.ledger.drop_journal(&self.namespace, self.api.side);
        }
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

    pub fn stage(&self, unit: &str) -> Stage {
        self.records.locked().units.get(unit).map_or(Stage::Unrecorded, |(unit, _)| unit.stage())
    }

    /// The ConfigMap that holds a unit's record.
    pub fn config_map(&self, unit: &str) -> Option<Object> {
        self.records.locked().units.get(unit).map(|(_, stored)| stored.clone())
    }

    /// Learns what became of a write whose reply never came.
    pub async fn read_again(&self, unit: &str) -> Result<()> {
        if let Some(before) = self.config_map(unit)
            && let Some(now) = self.api.refresh(&before).await?
        {
            let record = decode(&now)?;
            self.records.locked().units.insert(unit.into(), (record, now));
        }
        Ok(())
    }

    pub fn units(&self) -> Vec<UnitRecord> {
        self.records.locked().units.values().map(|(unit, _)| unit.clone()).collect()
    }

    /// For a unit that has moved. The run needs only its state and enough to erase it, and a fleet's records add up.
    pub fn shelve(&self, unit: &str) {
        if let Some((record, stored)) = self.records.locked().units.get_mut(unit) {
            let UnitRecord { state, deleting, .. } = *record;
            *record = UnitRecord { name: unit.into(), state, deleting, ..UnitRecord::default() };
            let (Key { namespace, name, .. }, uid, version) =
                (&stored.key, stored.uid(), stored.resource_version());
            let metadata =
                json!({"namespace": namespace, "name": name, "uid": uid, "resourceVersion": version});
            *stored = Object::new(&stored.kind, json!({ "metadata": metadata }));
        }
    }

    pub async fn write_header(&self, header: &Header) -> Result<()> {
        let before = self.records.locked().header.clone().map(|(_, stored)| stored);
        let stored = self.swap(HEADER, "move", format::encode(header)?, before).await?;
        self.records.locked().header = Some((header.clone(), stored));
        Ok(())
    }

    pub async fn write_unit(&self, unit: &UnitRecord) -> Result<()> {
        let before = self.config_map(&unit.name);
        let name = before
            .as_ref()
            .map_or_else(|| format!("{HEADER}-{}", id(unit)), |stored| stored.key.name.clone());
        let stored = self.swap(&name, "unit", format::encode(unit)?, before).await?;
        self.records.locked().units.insert(unit.name.clone(), (unit.clone(), stored));
        Ok(())
    }

    pub async fn erase_unit(&self, name: &str) -> Result<()> {
        self.delete(self.config_map(name)).await?;
        self.records.locked().units.remove(name);
        self.note_if_empty();
        Ok(())
    }

    pub async fn erase_units(&self) -> Result<()> {
        let names = Vec::from_iter(self.records.locked().units.keys().cloned());
        stream::iter(&names).map(Ok).try_for_each_concurrent(64, |name| self.erase_unit(name)).await
    }

    pub async fn erase_header(&self) -> Result<()> {
        let stored = self.records.locked().header.clone().map(|(_, stored)| stored);
        self.delete(stored).await?;
        self.records.locked().header = None;
        self.note_if_empty();
        Ok(())
    }

    pub async fn erase(&self) -> Result<()> {
        self.erase_units().await?;
        self.erase_header().await
    }

    async fn delete(&self, stored: Option<Object>) -> Result<()> {
        if let Some(stored) = stored
            && !self.is_in_memory()
        {
            self.api.delete(&stored).await?;
        }
        Ok(())
    }

    /// Stores a record, provided that it is still as this run last saw it.
    async fn swap(&self, name: &str, role: &str, record: Value, before: Option<Object>) -> Result<Object> {
        let version = before.as_ref().map_or(Value::Null, |stored| stored.resource_version().into());
        let metadata = json!({"name": name, "namespace": self.namespace, "labels": {JOURNAL: role}, "resourceVersion": version});
        let mut wanted = record.clone();
        wanted["metadata"] = metadata;
        let wanted = Object::new(&Kind::config_map(), wanted);
        if self.is_in_memory() {
            return Ok(wanted);
        }
        self.ledger.note_journal(&self.namespace, self.api.side);
        let written = match before {
            Some(stored) if format::holds(&stored, &record) => return Ok(stored),
            Some(_) => self.api.replace(&wanted, UnknownFields::Refuse).await,
            None => self.api.create(&wanted, OUR_MANAGER, UnknownFields::Refuse).await,
        };
        match written {
            Err(error) if matches!(error.fault, Fault::AlreadyExists | Fault::Conflict | Fault::Gone) => {
                // Our own write, if its reply was lost.
                match self.api.get(&wanted.kind, &wanted.key).await? {
                    Some(stored) if format::holds(&stored, &record) => Ok(stored),
                    Some(_) => bail!("another run has changed {} on the {}", wanted.key, self.api.side),
                    None => bail!("someone has deleted {} on the {}", wanted.key, self.api.side),
                }
            }
            written => written.map_err(Into::into).inspect_err(|error| {
                if is_refusal(error) {
                    self.note_if_empty();
                }
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::infrastructure::Sign;
    use crate::model::{capi, text};
    use crate::protocol::{Inventory, Phase, State};

    const FORMAT_1: &str = include_str!("../../tests/formats/journal-1.json");
    const FORMAT_2: &str = include_str!("../../tests/formats/journal-2.json");
    const OPTIONAL_FIELDS: &str = include_str!("../../tests/formats/journal-2-optional.json");
    const OF_STANDBY: &str = include_str!("../../tests/formats/journal-2-standby.json");
    const OF_RETIRE: &str = include_str!("../../tests/formats/journal-2-retire.json");
    const FORMAT_3: &str = include_str!("../../tests/formats/journal-3.json");

    fn parse(sample: &str) -> Result<Records> {
        let list: Value = serde_json::from_str(sample)?;
        let stored = crate::model::items(&list["items"])
            .iter()
            .map(|item| Object::new(&Kind::config_map(), item.clone()));
        Records::parse(stored.collect())
    }

    #[test]
    fn each_format_opens_whole() {
        // Another release of zstd may pack the same names into other bytes.
        let comparable = |mut record: Value| {
            record["inventory"] = record["inventory"].is_string().into();
            record
        };
        let stored =
            |object: &Object| serde_json::from_str::<Value>(text(object.at("/data/record"))).unwrap();
        for sample in [FORMAT_1, FORMAT_2, OPTIONAL_FIELDS, OF_STANDBY, OF_RETIRE] {
            let records = parse(sample).unwrap();
            let (header, object) = records.header.unwrap();
            assert_eq!((header.phase, json!(header)), (Phase::Open, stored(&object)));
            let states: Vec<_> = records.units.values().map(|(unit, _)| unit.state).collect();
            assert_eq!(states, [State::Committed, State::Started, State::Undoing]);
            for (unit, object) in records.units.values() {
                assert_eq!(comparable(json!(unit)), comparable(stored(object)));
            }
        }
    }

    #[test]
    fn format_2_names_the_objects_of_a_unit() {
        let (alpha, _) = parse(FORMAT_2).unwrap().units.remove("alpha").unwrap();
        let names: Vec<_> = alpha.inventory.unwrap().all().map(ToString::to_string).collect();
        assert_eq!(names, ["Secret fleet/alpha-ca", "Cluster fleet/alpha", "ClusterClass fleet/small"]);
    }

    #[test]
    fn format_3_says_what_format_2_does() {
        let units = |sample| Vec::from_iter(parse(sample).unwrap().units.into_values().map(|(unit, _)| unit));
        assert_eq!(units(FORMAT_3), units(FORMAT_2));
    }

    /// With the longest names that providers give: random provider IDs, and Nodes named after addresses.
    fn record_of(machines: usize) -> UnitRecord {
        let (mut random, mut names) = (fastrand::Rng::with_seed(1), std::collections::BTreeSet::new());
        let (mut record, _) = parse(FORMAT_2).unwrap().units.remove("alpha").unwrap();
        let baseline = &mut record.clusters.get_mut("alpha").unwrap().baseline;
        for _ in 0..machines {
            let name = format!("production-eu-west-1-md-0-x7k2p-9fq4z-{:06x}", random.u32(..1 << 24));
            let node = format!(
                "ip-10-{}-{}-{}.eu-west-1.compute.internal",
                random.u8(..),
                random.u8(..),
                random.u8(..)
            );
            let kinds =
                [capi::MACHINE, ("", "Secret"), ("bootstrap", "KubeadmConfig"), ("infra", "VSphereMachine")];
            names.extend(kinds.map(|kind| Key::new(kind, "fleet", &name)));
            for kind in ["VSphereMachine", "VSphereVM"] {
                baseline
                    .infrastructure
                    .insert(format!("{kind}/{name}"), [Sign::Provisioned, Sign::Ready].into());
            }
            baseline.machines.insert(name, (format!("vsphere://{:032x}", random.u128(..)), node));
        }
        UnitRecord { inventory: Some(Inventory::new(names, [].into())), ..record }
    }

    #[test]
    fn a_record_of_ten_thousand_machines_fits_and_one_that_does_not_is_refused() {
        let record = record_of(10_000);
        let mut stored = format::encode(&record).unwrap();
        stored["metadata"] = json!({});
        assert_eq!(decode::<UnitRecord>(&Object::new(&Kind::config_map(), stored)).unwrap(), record);
        assert!(format::encode(&record_of(30_000)).unwrap_err().to_string().contains("too many objects"));
    }

    #[test]
    fn a_later_format_and_a_damaged_record_are_refused_by_name() {
        let refusal = |from, to| format!("{:#}", parse(&FORMAT_1.replace(from, to)).err().unwrap());
        assert!(refusal("\"format\": \"1\"", "\"format\": \"4\"").contains("is in format \"4\""));
        assert!(refusal("\"format\": \"1\"", "\"format\": \"3\"").contains("is damaged"));
        assert!(refusal("committed", "comitted").contains("is damaged"));
    }
}

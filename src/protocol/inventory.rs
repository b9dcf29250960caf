//! The names of all that a unit consists of. A count cannot tell a lost CA from a gained Secret.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::compressed;
use crate::model::Key;

/// It is stored [compressed], since a ConfigMap holds 1 MiB.
#[derive(Clone, Debug, PartialEq)]
pub struct Inventory(Arc<Names>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Names {
    members: BTreeSet<Key>,
    shared: BTreeSet<Key>,
}

impl Inventory {
    pub fn new(members: BTreeSet<Key>, shared: BTreeSet<Key>) -> Self {
        Self(Arc::new(Names { members, shared }))
    }

    pub fn members(&self) -> &BTreeSet<Key> {
        &self.0.members
    }

    /// The shared objects that the members cannot run without.
    pub fn shared(&self) -> &BTreeSet<Key> {
        &self.0.shared
    }

    pub fn all(&self) -> impl Iterator<Item = &Key> {
        self.members().iter().chain(self.shared())
    }

    fn pack(&self) -> Result<String> {
        compressed::pack(&serde_json::to_vec(&*self.0)?, 0)
    }

    fn unpack(packed: &str) -> Result<Self> {
        compressed::unpack(packed).map(Self)
    }
}

impl Serialize for Inventory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.pack().map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for Inventory {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::unpack(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::capi::MACHINE;

    #[test]
    fn twenty_thousand_names_take_under_a_fifth_of_a_config_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let name = |_| Key::new(MACHINE, "fleet", &format!("alpha-md-0-x7k2p-{:06x}", random.u32(..1 << 24)));
        let inventory = Inventory::new((0..20_000).map(name).collect(), BTreeSet::new());
        let packed = inventory.pack().unwrap();
        assert!(packed.len() < 200 << 10, "{}", packed.len());
        assert_eq!(Inventory::unpack(&packed).unwrap(), inventory);
        assert!(Inventory::unpack(&packed[..packed.len() / 8 * 4]).is_err());
    }
}

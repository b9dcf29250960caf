//! The kinds that one cluster defines.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::table::Table;
use super::{Key, Kind, KindName};

#[derive(Clone)]
pub struct Definition {
    /// At its storage version.
    pub kind: Arc<Kind>,
    pub served: Vec<String>,
    /// The `clientConfig` of its conversion webhook.
    pub conversion: Option<Value>,
}

/// For a kind that has no CRD.
impl From<Arc<Kind>> for Definition {
    fn from(kind: Arc<Kind>) -> Self {
        Self { served: vec![kind.version.clone()], kind, conversion: None }
    }
}

/// By resource name. By default it has Secrets and ConfigMaps.
#[derive(Clone)]
pub struct Catalog(BTreeMap<String, Definition>);

impl Default for Catalog {
    fn default() -> Self {
        let mut catalog = Self(BTreeMap::new());
        catalog.extend([Kind::secret(), Kind::config_map()].map(Definition::from));
        catalog
    }
}

impl FromIterator<Definition> for Catalog {
    fn from_iter<I: IntoIterator<Item = Definition>>(definitions: I) -> Self {
        let mut catalog = Self(BTreeMap::new());
        catalog.extend(definitions);
        catalog
    }
}

impl Extend<Definition> for Catalog {
    fn extend<I: IntoIterator<Item = Definition>>(&mut self, definitions: I) {
        self.0.extend(definitions.into_iter().map(|definition| (definition.kind.resource(), definition)));
    }
}

impl Catalog {
    pub fn kinds(&self) -> impl Iterator<Item = &Arc<Kind>> {
        self.0.values().map(|definition| &definition.kind)
    }

    pub fn under(mut self, table: &Table) -> Self {
        for definition in self.0.values_mut() {
            definition.kind = table.attach(&definition.kind);
        }
        self
    }

    pub fn named(&self, name: KindName) -> Option<&Arc<Kind>> {
        self.kinds().find(|kind| kind.is(name))
    }

    pub fn kind_of(&self, key: &Key) -> Option<&Arc<Kind>> {
        self.kinds().find(|kind| kind.has(key))
    }

    /// This cluster's definition of a kind that may be another cluster's.
    pub fn definition(&self, kind: &Kind) -> Option<&Definition> {
        self.0.get(&kind.resource())
    }

    pub fn serves(&self, kind: &Kind) -> bool {
        self.definition(kind)
            .is_some_and(|own| own.kind.namespaced == kind.namespaced && own.served.contains(&kind.version))
    }
}

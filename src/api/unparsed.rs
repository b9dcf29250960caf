//! An object as kube's watcher sees it: its name and version, and the rest as text. kube's own types would hold a
//! whole page as trees, and drop metadata that they do not know.

use std::borrow::Cow;
use std::fmt;

use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use serde::Deserialize;

use super::listing::Item;
use crate::model::{Key, Kind};

#[derive(Clone, Deserialize)]
#[serde(try_from = "Item")]
pub struct Unparsed {
    /// Only the namespace, the name, the UID and the version.
    metadata: ObjectMeta,
    pub item: Item,
}

impl Unparsed {
    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn resource_version(&self) -> &str {
        self.metadata.resource_version.as_deref().unwrap_or_default()
    }

    pub fn key(&self, kind: &Kind) -> Key {
        let ObjectMeta { namespace, name, .. } = &self.metadata;
        kind.key(namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
    }
}

impl TryFrom<Item> for Unparsed {
    type Error = &'static str;

    fn try_from(item: Item) -> Result<Self, Self::Error> {
        #[derive(Deserialize)]
        struct Head {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity {
            namespace: Option<String>,
            name: Option<String>,
            uid: Option<String>,
            resource_version: Option<String>,
        }
        let head: Head = serde_json::from_str(item.text()).or(Err("an object has no metadata"))?;
        let Identity { namespace, name, uid, resource_version } = head.metadata;
        Ok(Self {
            metadata: ObjectMeta { namespace, name, uid, resource_version, ..ObjectMeta::default() },
            item,
        })
    }
}

/// The watcher asks for it, and the object may be a Secret.
impl fmt::Debug for Unparsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }
}

impl kube::Resource for Unparsed {
    type DynamicType = Kind;
    type Scope = DynamicResourceScope;

    fn kind(kind: &Kind) -> Cow<'_, str> {
        Cow::from(&kind.name)
    }

    fn group(kind: &Kind) -> Cow<'_, str> {
        Cow::from(&kind.group)
    }

    fn version(kind: &Kind) -> Cow<'_, str> {
        Cow::from(&kind.version)
    }

    fn plural(kind: &Kind) -> Cow<'_, str> {
        Cow::from(&kind.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

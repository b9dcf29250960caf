//! The names of kinds and objects, and their paths.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::hints::Hints;
use super::rules::{Rule, Trait};

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// An API group and a kind in it.
pub type KindName = (&'static str, &'static str);

/// A kind at the version in which it travels. The journal stores these.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kind {
    pub group: String,
    pub version: String,
    pub name: String,
    pub plural: String,
    pub namespaced: bool,
    /// With no status subresource, `status` is ordinary data that nothing would rebuild.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub status_is_data: bool,
    /// The CRD has the `move` label.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moves: bool,
    /// The CRD has the `move-hierarchy` label.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub moves_hierarchy: bool,
    #[serde(skip)]
    pub rule: Attached<Rule>,
    #[serde(default, skip_serializing_if = "Attached::is_empty")]
    pub hints: Attached<Hints>,
}

/// What is known of a kind, and plays no part in telling it from another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attached<T>(pub Arc<T>);

impl<T: Default + PartialEq> Attached<T> {
    fn is_empty(&self) -> bool {
        *self.0 == T::default()
    }
}

impl<T> PartialEq for Attached<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Eq for Attached<T> {}

impl<T> PartialOrd for Attached<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Attached<T> {
    fn cmp(&self, _: &Self) -> Ordering {
        Ordering::Equal
    }
}

impl Kind {
    /// A kind with namespaces.
    pub fn new(api_version: &str, name: &str, plural: &str) -> Arc<Self> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Arc::new(Self {
            group: group.into(),
            version: version.into(),
            name: name.into(),
            plural: plural.into(),
            namespaced: true,
            ..Self::default()
        })
    }

    pub fn cluster_scoped(&self) -> Arc<Self> {
        Arc::new(Self { namespaced: false, ..self.clone() })
    }

    pub fn with_hints(&self, hints: Hints) -> Arc<Self> {
        Arc::new(Self { hints: Attached(Arc::new(hints)), ..self.clone() })
    }

    pub fn built_in<K: k8s_openapi::Resource<Scope: Scope>>() -> Arc<Self> {
        let kind = Self::new(K::API_VERSION, K::KIND, K::URL_PATH_SEGMENT);
        if K::Scope::NAMESPACED { kind } else { kind.cluster_scoped() }
    }

    pub fn secret() -> Arc<Self> {
        Self::built_in::<k8s_openapi::api::core::v1::Secret>()
    }

    pub fn config_map() -> Arc<Self> {
        Self::built_in::<k8s_openapi::api::core::v1::ConfigMap>()
    }

    pub fn namespace() -> Arc<Self> {
        Self::built_in::<k8s_openapi::api::core::v1::Namespace>()
    }

    pub fn is(&self, (group, name): KindName) -> bool {
        self.group == group && self.name == name
    }

    /// Whether as much is known of both, which `==` leaves aside.
    pub fn is_known_as(&self, other: &Self) -> bool {
        let has_same_rule = Arc::ptr_eq(&self.rule.0, &other.rule.0) || self.rule.0 == other.rule.0;
        let has_same_hints = Arc::ptr_eq(&self.hints.0, &other.hints.0) || self.hints.0 == other.hints.0;
        self == other && has_same_rule && has_same_hints
    }

    pub fn is_ruled(&self, wanted: Trait) -> bool {
        self.rule.0.traits.contains(&wanted)
    }

    /// A Secret or a ConfigMap.
    pub fn is_data(&self) -> bool {
        self.is(("", "Secret")) || self.is(("", "ConfigMap"))
    }

    /// Whether it is none of Kubernetes's own.
    pub fn is_custom(&self) -> bool {
        self.group.contains('.') && !self.group.ends_with(".k8s.io")
    }

    pub fn has(&self, key: &Key) -> bool {
        self.group == key.group && self.name == key.kind
    }

    pub fn api_version(&self) -> String {
        match self.group.as_str() {
            "" => self.version.clone(),
            group => format!("{group}/{}", self.version),
        }
    }

    /// The name that kubectl takes, which is also the CRD's.
    pub fn resource(&self) -> String {
        match self.group.as_str() {
            "" => self.plural.clone(),
            group => format!("{}.{group}", self.plural),
        }
    }

    pub fn qualified_name(&self) -> String {
        format!("{}.{}", self.name, self.group).trim_end_matches('.').into()
    }

    /// Whether kubectl would take `name`, in lower case, for this kind.
    pub fn is_called(&self, name: &str) -> bool {
        let (name, group) = name.split_once('.').unwrap_or((name, &self.group));
        group == self.group && (name == self.plural || name.eq_ignore_ascii_case(&self.name))
    }

    pub fn path(&self, namespace: Option<&str>) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let scope = match namespace {
            Some(name) if self.namespaced => {
                format!("/namespaces/{}", utf8_percent_encode(name, PATH_SEGMENT))
            }
            _ => String::new(),
        };
        format!("/{root}/{}{scope}/{}", self.api_version(), self.plural)
    }

    pub fn key(&self, namespace: &str, name: &str) -> Key {
        Key {
            group: self.group.clone(),
            kind: self.name.clone(),
            namespace: if self.namespaced { namespace.into() } else { String::new() },
            name: name.into(),
        }
    }
}

pub trait Scope {
    const NAMESPACED: bool;
}

impl Scope for k8s_openapi::NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl Scope for k8s_openapi::ClusterResourceScope {
    const NAMESPACED: bool = false;
}

pub fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// What names an object on both sides. The namespace is empty for a cluster-scoped one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, JsonSchema, Serialize, Deserialize)]
pub struct Key {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new((group, kind): (&str, &str), namespace: &str, name: &str) -> Self {
        Self { group: group.into(), kind: kind.into(), namespace: namespace.into(), name: name.into() }
    }

    pub fn is(&self, (group, kind): KindName) -> bool {
        self.group == group && self.kind == kind
    }

    pub fn is_secret(&self) -> bool {
        self.is(("", "Secret"))
    }

    pub fn is_template(&self) -> bool {
        self.kind.ends_with("Template")
    }

    pub fn cluster_scoped(&self) -> Self {
        Self { namespace: String::new(), ..self.clone() }
    }

    pub fn path_under(&self, collection: &str) -> String {
        format!("{collection}/{}", utf8_percent_encode(&self.name, PATH_SEGMENT))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_not_taken_for_its_namesake_or_its_neighbour() {
        let kind = Kind::new("dns.test/v1", "Record", "records");
        let names = ["record", "records.dns.test", "records.other.test", "zone"];
        assert_eq!(names.map(|name| kind.is_called(name)), [true, true, false, false]);
        let keys = [("dns.test", "Record"), ("other.test", "Record"), ("dns.test", "Zone")];
        assert_eq!(keys.map(|name| kind.has(&Key::new(name, "n", "a"))), [true, false, false]);
    }
}

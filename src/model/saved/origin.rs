//! What a backup was taken of, and when.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Gap;
use crate::model::content::some_of;
use crate::model::digest::short;
use crate::model::{Key, Kind, Object, text};

#[derive(Clone, Debug, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct Scope {
    /// `None` for every namespace.
    pub namespace: Option<String>,
    pub clusters: Vec<String>,
    pub selector: Option<String>,
}

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct Provider {
    pub name: String,
    pub r#type: String,
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The UID of the source's kube-system namespace.
    pub source: String,
    pub server: String,
    pub time: Timestamp,
    pub scope: Scope,
    pub providers: Vec<Provider>,
    pub kinds: Vec<Kind>,
    /// Those of the kinds that it has objects of, as [`crate::model::crd::portable`] gives them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub crds: Vec<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<Gap>,
    /// Objects of kinds that are not saved, which a saved object owns or refers to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unsaved: BTreeSet<Key>,
    /// Of each namespace that has any, for a restore that has to create it.
    #[serde(default, rename = "namespaceLabels", skip_serializing_if = "BTreeMap::is_empty")]
    pub namespace_labels: BTreeMap<String, Labels>,
    /// Kept with each object's entry, so a key that is not among the objects is dropped.
    #[serde(skip)]
    pub paused_by_user: BTreeSet<Key>,
}

impl Provider {
    /// Of an entry of clusterctl's inventory.
    pub fn of(entry: &Object) -> Self {
        let field = |name| text(entry.at(name)).to_owned();
        Self { name: field("/providerName"), r#type: field("/type"), version: field("/version") }
    }
}

/// Those that a namespace was given, and not the one that the server sets.
pub fn given_labels(namespace: &Object) -> Labels {
    let labels = namespace.metadata()["labels"].as_object().into_iter().flatten();
    let given = labels.filter(|(name, _)| *name != "kubernetes.io/metadata.name");
    given.map(|(name, value)| (name.clone(), text(value).into())).collect()
}

impl Scope {
    /// Whether a backup of this scope has all that `asked` means.
    pub fn covers(&self, asked: &Self) -> bool {
        let has_clusters =
            !asked.clusters.is_empty() && asked.clusters.iter().all(|name| self.clusters.contains(name));
        (self.namespace.is_none() || self.namespace == asked.namespace)
            && (self.clusters.is_empty() || has_clusters)
            && (self.selector.is_none() || self.selector == asked.selector)
    }

    /// Whether it is one whole namespace, and `earlier` is of others.
    pub fn may_join(&self, earlier: &Self) -> bool {
        let is_whole = |scope: &Self| scope.clusters.is_empty() && scope.selector.is_none();
        self.namespace.is_some() && is_whole(self) && is_whole(earlier) && self != earlier
    }

    /// The same however the Clusters were listed.
    pub fn normalized(&self) -> Self {
        let clusters: BTreeSet<_> = self.clusters.iter().cloned().collect();
        Self { clusters: clusters.into_iter().collect(), ..self.clone() }
    }
}

impl Origin {
    /// When it saved `scope`. Several runs may have written one folder.
    pub fn time_of(&self, scope: &Scope) -> Timestamp {
        let gaps = self.gaps.iter().filter(|gap| scope.namespace.as_ref() == Some(&gap.namespace));
        gaps.filter_map(|gap| gap.time).min().unwrap_or(self.time)
    }

    /// Of this moment, and with nothing known yet of its kinds and providers.
    pub fn new(source: &str, server: String, scope: Scope) -> Self {
        let (providers, kinds, crds, gaps, unsaved, paused_by_user) = Default::default();
        Self {
            source: source.into(),
            server,
            time: Timestamp::now(),
            scope,
            providers,
            kinds,
            crds,
            gaps,
            unsaved,
            namespace_labels: BTreeMap::new(),
            paused_by_user,
        }
    }

    pub fn note_labels(&mut self, namespace: &Object) {
        let labels = given_labels(namespace);
        if !labels.is_empty() && self.scope.namespace.as_ref().is_none_or(|own| own == &namespace.key.name) {
            self.namespace_labels.insert(namespace.key.name.clone(), labels);
        }
    }

    /// The same for every backup of one scope of one management cluster.
    pub fn subject(&self) -> String {
        short(&json!([self.source, self.scope.normalized()]).to_string())
    }

    pub fn ensure_is_of(&self, scope: &Scope, source: &str) -> Result<()> {
        ensure!(
            self.source == source,
            "it holds a backup of another management cluster ({}, whose kube-system has the UID {}): \
             choose another place",
            self.server,
            self.source
        );
        ensure!(
            self.scope.normalized() == scope.normalized(),
            "it holds a backup of another scope ({}, not {scope}): choose another place",
            self.scope
        );
        Ok(())
    }

    /// The time stays the first one, since a backup is as old as its oldest part.
    pub fn absorb(&mut self, later: Self) -> Result<()> {
        ensure!(
            self.ensure_is_of(&later.scope, &later.source).is_ok(),
            "its parts are of different sources or scopes"
        );
        self.providers = later.providers;
        self.unsaved.extend(later.unsaved);
        self.namespace_labels.extend(later.namespace_labels);
        self.crds
            .retain(|own| later.crds.iter().all(|crd| crd["metadata"]["name"] != own["metadata"]["name"]));
        self.crds.extend(later.crds);
        for kind in later.kinds {
            if !self.kinds.contains(&kind) {
                self.kinds.push(kind);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "namespace {namespace}")?,
            None => f.write_str("all namespaces")?,
        }
        if !self.clusters.is_empty() {
            write!(f, " with the Clusters {}", some_of(&self.clusters))?;
        }
        self.selector.iter().try_for_each(|selector| write!(f, " with the selector {selector}"))
    }
}

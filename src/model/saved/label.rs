//! What can be known of a unit or of a namespace's shared objects without a key: enough to tell whether a later
//! copy is as good, and nothing that names them. An index stores this.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::capi::{self, CLUSTER};
use crate::model::digest::short;
use crate::model::{Object, authorities};

const CONTROL_PLANE: &str = "control-plane";

/// docs/repository-format.md describes the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    pub id: String,
    pub namespace: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uses: BTreeSet<String>,
    pub content: String,
    pub clusters: u32,
    pub objects: u32,
    pub vitals: u32,
    /// By each Cluster's ID, what it never loses while it runs. Up to 0.1.1 there is only their count, `vitals`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub essentials: BTreeMap<String, BTreeSet<String>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flawed: bool,
    /// It was being moved or deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lacks: BTreeSet<String>,
}

/// The source's UID keeps a name from being guessed.
pub fn disguise(source: &str, name: &str) -> String {
    short(&format!("{source}/{name}"))
}

impl Label {
    pub fn of_shared(source: &str, namespace: &str, uids: &[&str]) -> Self {
        let (id, namespace) = (short(&uids.concat()), disguise(source, namespace));
        Self { id, namespace, objects: uids.len() as u32, ..Self::default() }
    }

    /// `members` are in the order of their keys.
    pub fn of_unit(source: &str, members: &[Object]) -> Self {
        let clusters: Vec<_> = members.iter().filter(|member| member.is(CLUSTER)).collect();
        let (uid, namespace) = clusters.first().map_or(("", ""), |first| (first.uid(), &first.key.namespace));
        let mut label = Self::of_shared(source, namespace, &[uid]);
        label.clusters = clusters.len() as u32;
        label.objects = members.len() as u32;
        for link in members.iter().flat_map(Object::links).filter(|link| link.key.namespace != namespace) {
            label.uses.insert(disguise(source, &link.key.namespace));
        }
        for cluster in clusters {
            let authorities = authorities::of(&cluster.key, members).into_iter();
            let mut own: BTreeSet<_> =
                authorities.map(|(purpose, keys)| disguise(source, &(purpose + &keys))).collect();
            own.extend(capi::control_plane_machines(cluster, members).next().map(|_| CONTROL_PLANE.into()));
            label.vitals += own.len() as u32;
            label.essentials.insert(short(cluster.uid()), own);
        }
        label
    }

    pub fn is_unit(&self) -> bool {
        self.clusters > 0
    }

    /// A unit's label from 0.1.1 cannot show that an authority has changed.
    pub fn has_only_counts(&self) -> bool {
        self.is_unit() && self.essentials.is_empty()
    }

    pub fn cluster_ids(&self) -> impl Iterator<Item = &String> {
        self.essentials.keys().chain(self.has_only_counts().then_some(&self.id))
    }
}

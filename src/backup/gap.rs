//! What was in a backup's scope and not whole when it was taken.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names;
use crate::check::wholeness::Flaw;
use crate::model::{Key, Object};

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct Gap {
    pub namespace: String,
    #[serde(flatten)]
    pub reach: Reach,
    #[serde(flatten)]
    pub flaw: Flaw,
    pub holds: Holds,
}

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(tag = "of", rename_all = "kebab-case")]
pub enum Reach {
    Namespace,
    Cluster { name: String, uid: String },
    SharedObjects,
}

/// What the backup has in its place.
#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Holds {
    Nothing,
    EarlierCopy,
    WhatWasThere,
}

impl Gap {
    pub fn new(namespace: &str, reach: Reach, flaw: Flaw) -> Self {
        Self { namespace: namespace.into(), reach, flaw, holds: Holds::Nothing }
    }

    pub fn of_cluster(cluster: &Object, flaw: Flaw) -> Self {
        let reach = Reach::Cluster { name: cluster.key.name.clone(), uid: cluster.uid().into() };
        Self::new(&cluster.key.namespace, reach, flaw)
    }

    pub fn has_cluster(&self, cluster: &Key) -> bool {
        self.namespace == cluster.namespace
            && match &self.reach {
                Reach::Namespace => true,
                Reach::Cluster { name, .. } => name == &cluster.name,
                Reach::SharedObjects => false,
            }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { namespace, reach, flaw, holds } = self;
        let what = match reach {
            Reach::Namespace => format!("namespace {namespace}"),
            Reach::Cluster { name, .. } => format!("Cluster {namespace}/{name}"),
            Reach::SharedObjects => format!("a shared object of namespace {namespace}"),
        };
        let fate = match holds {
            Holds::Nothing => "is not in the backup",
            Holds::EarlierCopy => "is in the backup as it was earlier",
            Holds::WhatWasThere => "is in the backup, but not whole",
        };
        f.write_str(&names::shown(&format!("{what} {fate}: {}", flaw.reason)))
    }
}

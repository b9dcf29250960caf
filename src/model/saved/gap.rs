//! What was in a backup's scope and not whole when it was taken.

use std::fmt;

use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Key;
use crate::model::content::shown;

const EARLIER_RUN: &str = "another run saved it";

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct Gap {
    pub namespace: String,
    #[serde(flatten)]
    pub reach: Reach,
    #[serde(flatten)]
    pub flaw: Flaw,
    pub holds: Holds,
    /// When another run saved this namespace into the same folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub time: Option<Timestamp>,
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

/// Why something is not whole.
#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct Flaw {
    pub cause: Cause,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// Another management cluster may run it by now.
    Move,
    Deletion,
    Other,
}

impl Cause {
    pub fn since(self, reason: impl Into<String>) -> Flaw {
        Flaw { cause: self, reason: reason.into() }
    }
}

impl Gap {
    pub fn new(namespace: &str, reach: Reach, flaw: Flaw) -> Self {
        Self { namespace: namespace.into(), reach, flaw, holds: Holds::Nothing, time: None }
    }

    /// A namespace that an earlier run has saved in a folder for `--to-directory`.
    pub fn of_earlier_run(namespace: &str, time: Timestamp) -> Self {
        let flaw = Cause::Other.since(format!("{EARLIER_RUN}, at {time:.0}"));
        Self { holds: Holds::EarlierCopy, time: Some(time), ..Self::new(namespace, Reach::Namespace, flaw) }
    }

    /// Such a namespace is older than the rest, and whole all the same.
    pub fn is_of_earlier_run(&self) -> bool {
        self.flaw.reason.starts_with(EARLIER_RUN)
    }

    /// The same gap in a backup that has no earlier copies.
    pub fn as_found(&self) -> Self {
        Self {
            holds: if self.reach == Reach::Namespace { Holds::Nothing } else { Holds::WhatWasThere },
            ..self.clone()
        }
    }

    pub fn has_cluster(&self, cluster: &Key) -> bool {
        self.namespace == cluster.namespace
            && match &self.reach {
                Reach::Namespace => true,
                Reach::Cluster { name, .. } => name == &cluster.name,
                Reach::SharedObjects => false,
            }
    }

    fn subject(&self) -> String {
        let namespace = &self.namespace;
        match &self.reach {
            Reach::Namespace => format!("namespace {namespace}"),
            Reach::Cluster { name, .. } => format!("Cluster {namespace}/{name}"),
            Reach::SharedObjects if namespace.is_empty() => "a cluster-scoped object".into(),
            Reach::SharedObjects => format!("a shared object of namespace {namespace}"),
        }
    }

    pub fn problem(&self) -> String {
        shown(&format!("{} is not whole ({})", self.subject(), self.flaw.reason))
    }

    /// The narrowest value of `--skip-check` that has it saved as it is.
    pub fn skip(&self) -> String {
        match &self.reach {
            Reach::Cluster { name, .. } => format!("whole-copy:Cluster/{}/{name}", self.namespace),
            Reach::Namespace | Reach::SharedObjects => "whole-copy".into(),
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fate = match self.holds {
            Holds::Nothing => "is not in the backup",
            Holds::EarlierCopy => "is in the backup as it was earlier",
            Holds::WhatWasThere => "is in the backup, but not whole",
        };
        f.write_str(&shown(&format!("{} {fate}: {}", self.subject(), self.flaw.reason)))
    }
}

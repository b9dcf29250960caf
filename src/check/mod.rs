//! The checks. Each is a pure function from what was read to a list of findings.

pub mod acceptance;
pub mod admission;
pub mod backups;
pub mod baseline;
pub mod compatibility;
pub mod conflicts;
pub mod copies;
pub mod drill;
pub mod fence;
pub mod gitops;
pub mod hosts;
pub mod identity;
pub mod infrastructure;
pub mod installation;
pub mod interference;
pub mod left_behind;
pub mod mending;
pub mod nodes;
pub mod others;
pub mod pause;
pub mod provider_ids;
pub mod providers;
pub mod rbac;
pub mod readiness;
pub mod references;
pub mod resumption;
pub mod retirement;
pub mod rollouts;
#[cfg(test)]
mod samples;
pub mod secrets;
mod skips;
pub mod stocks;
pub mod syncers;
pub mod take_over;
pub mod ties;
pub mod webhooks;
pub mod wholeness;
pub mod workload;
pub mod writers;

use std::fmt;

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::Serialize;
pub use skips::{Skip, Skips};

use crate::model::Key;

/// `capi-move explain NAME` says what each one means.
// Those that `--skip-check` does not offer have no safe way past them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    #[value(skip)]
    SameCluster,
    #[value(skip)]
    UnfinishedMove,
    #[value(skip)]
    Scope,
    ApiStable,
    Rbac,
    Provider,
    #[value(skip)]
    KindServed,
    Controllers,
    Extension,
    #[value(skip)]
    Namespace,
    Webhook,
    Conflict,
    #[value(skip)]
    Deleting,
    Provisioning,
    InFlight,
    WillRoll,
    Gitops,
    OtherWriter,
    Reference,
    Authority,
    OtherKind,
    SplitPool,
    HostedControlPlane,
    ProviderRule,
    ProviderId,
    HostState,
    SharedHost,
    Workload,
    Nodes,
    Steady,
    TwoManagers,
    Claim,
    #[value(skip)]
    Standby,
    Departed,
    NewerBackup,
    TargetAccepts,
    SourceDelete,
    AnnotationRoom,
    PauseAck,
    #[value(skip)]
    BlockMove,
    WholeCopy,
    LastCopy,
    BeingDeleted,
    Namesake,
    #[value(skip)]
    Fence,
    #[value(skip)]
    SourceChanged,
    #[value(skip)]
    OutsideOwner,
    #[value(skip)]
    LeftBehind,
    #[value(skip)]
    Renamed,
    #[value(skip)]
    TakeOver,
    #[value(skip)]
    Rollout,
    #[value(skip)]
    Canary,
    #[value(skip)]
    MaxFailures,
    #[value(skip)]
    Backup,
    Damaged,
    #[value(skip)]
    Scratch,
    #[value(skip)]
    Restored,
    #[value(skip)]
    Certificate,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    /// An error that `--skip-check` overrode.
    Skipped,
    Warning,
}

/// What a check has found, and what to do about it.
// It is an error type too, for the checks that fail while a move runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize, thiserror::Error)]
#[error("{message} [{check}]")]
pub struct Finding {
    pub severity: Severity,
    pub check: Check,
    pub object: Option<Key>,
    pub message: String,
    pub remedy: String,
    pub skippable: bool,
    /// The narrowest value of `--skip-check` that passes over it.
    pub skip: Option<String>,
    /// The objects that a narrowed skip must reach.
    #[serde(skip)]
    pub subjects: Vec<Key>,
}

impl Check {
    pub fn error(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        let skippable = self.to_possible_value().is_some();
        Finding {
            severity: Severity::Error,
            check: self,
            object: None,
            message: message.into(),
            remedy: remedy.into(),
            skippable,
            skip: skippable.then(|| self.to_string()),
            subjects: Vec::new(),
        }
    }

    pub fn warning(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.error(message, remedy).softened()
    }

    /// Whether a skip of it can be narrowed to some objects.
    pub fn is_about_objects(self) -> bool {
        ![
            Self::ApiStable,
            Self::Rbac,
            Self::Provider,
            Self::Controllers,
            Self::Webhook,
            Self::OtherKind,
            Self::Steady,
            Self::Damaged,
        ]
        .contains(&self)
    }
}

impl Finding {
    /// Names the object, which also begins the message.
    pub fn about(self, key: &Key) -> Self {
        Self { message: format!("{key} {}", self.message), object: Some(key.clone()), ..self }
            .concerning([key])
    }

    /// For a message that names its objects itself.
    pub fn concerning<'a>(self, keys: impl IntoIterator<Item = &'a Key>) -> Self {
        let subjects =
            if self.check.is_about_objects() { keys.into_iter().cloned().collect() } else { Vec::new() };
        Self { skip: self.skippable.then(|| skips::narrowest(self.check, &subjects)), subjects, ..self }
    }

    pub fn softened(self) -> Self {
        Self { severity: Severity::Warning, ..self.unskippable() }
    }

    pub fn unskippable(self) -> Self {
        Self { skippable: false, skip: None, ..self }
    }

    pub fn unless_skipped(self, skips: &Skips) -> Self {
        let reaches_all =
            !self.subjects.is_empty() && self.subjects.iter().all(|key| skips.has(self.check, key));
        let skip = self.skippable && (reaches_all || skips.has_whole(self.check));
        Self { severity: if skip { Severity::Skipped } else { self.severity }, ..self }
    }

    pub fn blocks(&self) -> bool {
        self.severity == Severity::Error
    }
}

//! The checks. Each is a pure function from what was read to a list of findings.

pub mod acceptance;
pub mod admission;
pub mod backups;
pub mod baseline;
pub mod compatibility;
pub mod conflicts;
pub mod drill;
pub mod fence;
pub mod gitops;
pub mod interference;
pub mod others;
pub mod pause;
pub mod providers;
pub mod rbac;
pub mod readiness;
pub mod references;
pub mod rollouts;
#[cfg(test)]
mod samples;
pub mod take_over;
pub mod webhooks;
pub mod workload;

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use crate::model::Key;

/// Those that `--skip-check` does not offer have no safe way past them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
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
    Reference,
    OtherKind,
    SplitPool,
    HostedControlPlane,
    ProviderRule,
    Workload,
    Steady,
    TwoManagers,
    TargetAccepts,
    SourceDelete,
    PauseAck,
    #[value(skip)]
    BlockMove,
    WholeCopy,
    LastCopy,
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
    Backup,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    /// An error that `--skip-check` overrode.
    Skipped,
    Warning,
}

/// It is an error type too, for the checks that fail while a move runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, thiserror::Error)]
#[error("{message} [{check}]")]
pub struct Finding {
    pub severity: Severity,
    pub check: Check,
    pub object: Option<Key>,
    pub message: String,
    pub remedy: String,
    pub skippable: bool,
}

impl Check {
    pub fn error(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding {
            severity: Severity::Error,
            check: self,
            object: None,
            message: message.into(),
            remedy: remedy.into(),
            skippable: self.to_possible_value().is_some(),
        }
    }

    pub fn warning(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.error(message, remedy).softened()
    }
}

impl Finding {
    /// Names the object, which also begins the message.
    pub fn about(self, key: &Key) -> Self {
        Self { message: format!("{key} {}", self.message), object: Some(key.clone()), ..self }
    }

    pub fn softened(self) -> Self {
        Self { severity: Severity::Warning, skippable: false, ..self }
    }

    pub fn unskippable(self) -> Self {
        Self { skippable: false, ..self }
    }

    pub fn unless_skipped(self, skipped: &[Check]) -> Self {
        let skip = self.skippable && skipped.contains(&self.check);
        Self { severity: if skip { Severity::Skipped } else { self.severity }, ..self }
    }

    pub fn blocks(&self) -> bool {
        self.severity == Severity::Error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipping_reaches_only_the_named_check_and_never_what_cannot_be_skipped() {
        let finding = Check::Conflict.error("message", "remedy");
        assert!(!finding.clone().unless_skipped(&[Check::Conflict]).blocks());
        assert!(finding.clone().unless_skipped(&[Check::Webhook]).blocks());
        assert!(finding.unskippable().unless_skipped(&[Check::Conflict]).blocks());
    }
}

//! The first reading of a side, which every command starts from.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use crate::api::{Api, Error};
use crate::check::admission::{Admission, namespace_labels};
use crate::check::{Check, Finding, fence};
use crate::journal::{Journal, Ledger, lock};
use crate::model::Side;
use crate::model::{Kind, Object};
use crate::protocol::Purpose;

/// A side, and what it knows of a move in the namespace.
pub struct Survey {
    pub api: Arc<Api>,
    pub identity: String,
    pub journal: Journal,
    pub lock_holder: Option<String>,
    /// The name of a fence that stands for this namespace.
    pub fence: Option<String>,
    pub namespace: Option<Object>,
    pub admission: Admission,
    namespace_labels: Value,
    /// Reads of the above that RBAC refused.
    pub denied: Vec<Error>,
}

impl Survey {
    /// Reads a side, with `more` running alongside once the side has answered.
    pub async fn read<T>(
        api: &Arc<Api>,
        namespace: &str,
        ledger: &Arc<Ledger>,
        more: impl Future<Output = Result<T>>,
    ) -> Result<(Self, T)> {
        // Alone at first, so that the requests that follow share its connection.
        let identity = api.common.recently("identity", super::identity(api)).await?;
        let mut denied = super::Denied::default();
        let records = async {
            let stored = Journal::stored(api, namespace).await;
            match stored.as_deref() {
                Ok([]) => ledger.drop_journal(namespace, api.side),
                Ok(_) => ledger.note_journal(namespace, api.side),
                Err(_) => {}
            }
            stored
        };
        let (stored, lock_holder, state, admission, more) = tokio::join!(
            records,
            lock::holder(api, namespace),
            super::namespace(api, namespace),
            api.common.recently("admission", super::admission::read(api)),
            more
        );
        let (state, admission) = (denied.or_empty(state)?, admission?);
        let fence = fence::name(&api.real_namespace(namespace));
        let survey = Self {
            api: api.clone(),
            identity,
            journal: Journal::new(api, namespace, denied.or_empty(stored)?, ledger)?,
            lock_holder: denied.or_empty(lock_holder)?,
            namespace_labels: namespace_labels(&api.real_namespace(namespace), state.as_ref()),
            namespace: state,
            fence: admission.fences.contains(&fence).then_some(fence),
            admission,
            denied: denied.0,
        };
        Ok((survey, more?))
    }

    pub fn has_webhook_for(&self, kind: &Kind) -> bool {
        self.admission.has_webhook_for(kind, &self.namespace_labels)
    }

    /// Whether the namespace of an unfinished move is gone, or is being deleted.
    pub fn is_lost(&self) -> bool {
        self.journal.is_in_memory()
    }

    /// For a journal that has been settled: in a namespace that is being deleted, it goes with that.
    pub fn forget_dying_journal(&self) {
        if self.namespace.as_ref().is_some_and(Object::is_terminating) {
            self.journal.keep_in_memory();
        }
    }

    /// A Lease cannot be made in a namespace that is missing or being deleted.
    pub fn can_be_locked(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| !namespace.is_terminating())
    }

    pub fn has_traces(&self) -> bool {
        !self.journal.is_empty() || self.lock_holder.is_some() || self.fence.is_some()
    }

    /// Why this side's journal is not that of a move from `source` to `target`.
    pub fn foreign_journal(&self, source: Option<&str>, target: Option<&str>) -> Option<Finding> {
        let header = self.journal.header()?;
        let differs = |recorded: &str, given: Option<&str>| given.is_some_and(|given| given != recorded);
        let (side, purpose) = (self.api.side, header.purpose);
        let (flag, own) =
            if side == Side::Source { ("from", &header.source) } else { ("to", &header.target) };
        if differs(&header.source, source) || differs(&header.target, target) {
            if purpose == Purpose::Move && (source, target) == (Some(&*header.target), Some(&*header.source))
            {
                let message = "this namespace has an unfinished move in the other direction";
                return Some(
                    Check::UnfinishedMove
                        .error(message, "swap --from and --to, and finish or abort that move first"),
                );
            }
            if header.follows() {
                return Some(Check::UnfinishedMove.error(
                    format!("the {side} has a standby's paused copies in this namespace"),
                    "to fail over, run a plain `restore` from the standby's repository. To give the standby up, stop it and \
                     run `abort` with only --to, naming that cluster",
                ));
            }
            let mut message = format!("the {side} has an unfinished {} of this namespace", header.noun());
            if purpose == Purpose::Move {
                let (from, to) = (&header.source, &header.target);
                message += &format!(
                    " from the cluster {from} to the cluster {to}, by the UIDs of their kube-system namespaces"
                );
            }
            let remedy = match purpose {
                Purpose::Move if own == &self.identity => {
                    format!(
                        "finish or abort that move; if its other side is gone, run `abort` with only --{flag}"
                    )
                }
                Purpose::Move => "finish or abort that move, with --from and --to as they were then".into(),
                Purpose::Backup => "run `abort` with only --from, naming that cluster".into(),
                _ => "finish it with the same backup, or run `abort` with only --to, naming that cluster"
                    .into(),
            };
            return Some(Check::UnfinishedMove.error(message, remedy));
        }
        None
    }

    /// Why this side's journal is not that of a move between these namespaces.
    pub fn other_renaming(&self, renamed: &Option<(String, String)>) -> Option<Finding> {
        let header = self
            .journal
            .header()
            .filter(|header| &header.renamed != renamed && header.purpose != Purpose::Backup)?;
        let flags = header
            .renamed
            .map_or("no --to-namespace".into(), |(from, to)| format!("-n {from} --to-namespace {to}"));
        let message =
            format!("the {} has an unfinished {} that was begun with {flags}", self.api.side, header.purpose);
        Some(Check::UnfinishedMove.error(message, "finish or abort it with the same flags"))
    }

    pub fn renamed(&self) -> Option<(String, String)> {
        self.api.renaming().map(|renaming| (renaming.from.clone(), renaming.to.clone()))
    }

    pub fn is_restoring(&self) -> bool {
        self.journal.header().is_some_and(|header| header.purpose.restores())
    }

    pub fn is_journal_of(&self, purpose: Purpose) -> bool {
        self.journal.header().is_some_and(|header| header.purpose == purpose)
    }
}

//! Compares restored Clusters with their workload clusters' Nodes, and reports it.

use super::Session;
use crate::api::Limits;
use crate::check::baseline::Baseline;
use crate::check::nodes::{Allocations, Comparison};
use crate::check::{Check, Finding};
use crate::discover::workload;
use crate::model::Object;
use crate::model::Side;
use crate::model::capi;
use crate::model::content::quoted;
use crate::report::Event;

/// Whether a control plane that differs is an error, and one that cannot be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Stakes {
    /// Both are.
    Unpausing,
    /// Only a difference is.
    Looking,
    StaysPaused,
}

pub struct Comparer<'a> {
    pub session: &'a Session,
    pub limits: Limits,
    /// The Clusters' namespace on the target.
    pub namespace: String,
    pub stakes: Stakes,
    pub allocations: Allocations,
}

impl Comparer<'_> {
    /// `objects` hold the Cluster's Machines and its kubeconfig Secret.
    pub async fn read(&self, cluster: &Object, objects: &[&Object], before: &Baseline) -> Comparison {
        let secret = capi::kubeconfig_of(&cluster.key);
        let secret = objects.iter().copied().find(|object| object.key == secret);
        match workload::nodes(secret, self.limits).await {
            Ok(nodes) => Comparison::new(cluster, objects, before, &nodes, self.allocations),
            Err(error) => Comparison::unchecked(cluster, objects, self.allocations, &error),
        }
    }

    /// Returns whether the Cluster may run.
    pub fn report(&self, comparison: &Comparison, before: &Baseline) -> bool {
        let session = self.session;
        let kubectl = session.command_line().kubectl(Side::Target);
        let kubectl = format!("{kubectl} -n {}", quoted(&self.namespace));
        // The spare hosts would run, though the Cluster does not.
        let is_harmless_while_paused = before.paused && !comparison.has_unknown_server();
        let only_warns = match self.stakes {
            Stakes::Unpausing => is_harmless_while_paused,
            Stakes::Looking => is_harmless_while_paused || comparison.not_checked.is_some(),
            Stakes::StaysPaused => true,
        };
        let weigh = |finding: Finding| {
            if only_warns { finding.softened() } else { finding.unless_skipped(&session.settings.skipped) }
        };
        let findings: Vec<_> = comparison.findings(&kubectl).into_iter().map(weigh).collect();
        let may_run = !findings.iter().any(Finding::blocks);
        // A difference that only warns is neither a check that passed nor one that failed.
        if findings.is_empty() || !may_run {
            session.verified(&comparison.cluster, Check::Nodes, findings);
        } else {
            session.recorder.findings(findings);
        }
        if comparison.differs() {
            session.outcomes.note_other_nodes(&comparison.cluster);
        }
        session.recorder.note(Event::NodesCompared(comparison.clone()));
        may_run
    }
}

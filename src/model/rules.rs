//! The one table of kinds that do not behave as the rest do.

use super::capi::{self, BINDING, CLUSTER, CLUSTER_CLASS, HEALTH_CHECK, RESOURCE_SET};
use super::{KindName, Object};

#[derive(Clone, Copy, PartialEq)]
pub enum Trait {
    /// It moves with all under it, as if labelled `move-hierarchy`.
    Root,
    /// It and all under it serve many Clusters, whoever else owns them.
    AlwaysShared,
    /// It ignores the Cluster's pause, so it is paused by annotation on both sides.
    PausedByAnnotation,
    /// Its `Paused` condition comes too late and goes too late to be waited for.
    SlowToAcknowledge,
    /// Controllers make one for each Cluster they see, paused or not. It stays with its
    /// Cluster, and the source's replaces the target's.
    MadeOnSight,
    /// Its webhook refuses a delete until what the plan deletes earlier is gone.
    DeletableOnceUnused,
    /// Its webhook refuses a delete without the delete-for-move annotation.
    DeletableOnceMarked,
}

const IPAM: &str = "ipam.cluster.x-k8s.io";

const TABLE: &[(KindName, &[Trait])] = &[
    (CLUSTER, &[Trait::Root]),
    (CLUSTER_CLASS, &[Trait::Root, Trait::AlwaysShared, Trait::DeletableOnceUnused]),
    (RESOURCE_SET, &[Trait::Root, Trait::AlwaysShared, Trait::PausedByAnnotation]),
    (BINDING, &[Trait::MadeOnSight]),
    (HEALTH_CHECK, &[Trait::SlowToAcknowledge]),
    ((IPAM, "InClusterIPPool"), &[Trait::DeletableOnceUnused]),
    ((IPAM, "InClusterPrefixPool"), &[Trait::DeletableOnceUnused]),
    (("infrastructure.cluster.x-k8s.io", "AzureManagedMachinePool"), &[Trait::DeletableOnceMarked]),
];

impl Object {
    pub fn has(&self, wanted: Trait) -> bool {
        TABLE.iter().any(|(kind, traits)| self.is(*kind) && traits.contains(&wanted))
    }

    pub fn moves_hierarchy(&self) -> bool {
        self.kind.moves_hierarchy || self.label(capi::MOVE_HIERARCHY).is_some() || self.has(Trait::Root)
    }

    pub fn moves_by_label(&self) -> bool {
        self.kind.moves || self.label(capi::MOVE).is_some()
    }
}

/// Whether the contract obliges a kind's controller to honour a pause. Add-ons are exempt.
pub fn must_honour_pause(object: &Object) -> bool {
    capi::is_cluster_api_group(&object.key.group) && object.key.group != RESOURCE_SET.0
}

//! What the journal says. docs/journal.md describes the format; a later release must read it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Inventory, Phase, Purpose, Stage};
use crate::check::baseline::Baseline;
use crate::check::resumption::PairRecord;
use crate::command_line::CommandLine;
use crate::model::capi::CLUSTER;
use crate::model::managers::Managers;
use crate::model::rules::Trait;
use crate::model::table::{Overrides, Table};
use crate::model::{Key, Kind, Object};

/// The move as a whole. It is also the commit record of the shared objects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub purpose: Purpose,
    /// The UID of each cluster's kube-system namespace. A backup stands in with a digest of
    /// its objects as a source, and with nothing as a target.
    pub source: String,
    pub target: String,
    pub phase: Phase,
    /// Every kind that may have been copied, so that the target alone can find the copies.
    pub kinds: BTreeSet<Kind>,
    pub shared: BTreeSet<Key>,
    /// UIDs of objects that the target had before, which an undo must leave.
    pub found: BTreeSet<String>,
    pub created_namespaces: BTreeSet<String>,
    /// The shared objects that stay on the source whatever happens.
    pub borrowed: BTreeSet<Key>,
    /// The Clusters that were asked for, unless it is all of them.
    pub chosen: Option<BTreeSet<String>>,
    /// The rules of those kinds that a profile or a flag has changed.
    pub rules: Overrides,
    /// The namespace on the source and on the target, if they differ.
    pub renamed: Option<(String, String)>,
    /// Health checks are held until the take-over.
    pub holds_health_checks: bool,
    /// A unit was committed, whatever the records now say.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_commit: bool,
    /// Which backup a restore was begun with: a generation's ID, or the time in a manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
    /// What applies the objects, on each side. Only a move has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gitops: Vec<PairRecord>,
    /// The move suspends and resumes those, whatever the flags of the run that ends it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hands_over_gitops: bool,
    /// Only for a restore that a standby has begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<Standby>,
    /// It is a `retire`: the target has run these Clusters since a restore, and nothing is copied to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retires: bool,
    /// That of the last run, which `status` offers to the next operator. Nothing is decided by it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<CommandLine>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Standby {
    /// Its copies follow the repository. The first write of a failover ends that.
    pub follows: bool,
    /// The digests of the followers' signs that it has seen stay silent, so that a failover need not wait for them.
    pub silent: BTreeSet<String>,
}

impl Header {
    pub fn follows(&self) -> bool {
        self.standby.as_ref().is_some_and(|standby| standby.follows)
    }

    /// The kinds that may have copies on the target.
    pub fn copied_kinds(&self, table: &Table) -> BTreeSet<Arc<Kind>> {
        let table = table.resumed(&self.rules);
        self.kinds.iter().map(|kind| table.attach(kind)).filter(|kind| !kind.is_ruled(Trait::Left)).collect()
    }

    /// The backup that it was begun with, if that is known to be another than `edition`.
    pub fn other_backup(&self, edition: Option<&String>) -> Option<&String> {
        self.backup
            .as_ref()
            .filter(|&begun| self.purpose == Purpose::Restore && edition.is_some_and(|now| now != begun))
            .filter(|_| !self.follows())
    }

    /// The work, as a message calls it.
    pub fn noun(&self) -> String {
        if self.retires { "retire".into() } else { self.purpose.to_string() }
    }

    /// Whether the side with this journal and this identity may have only part of a Cluster. In the take-over all is
    /// where it stays, and so it is throughout on the target of a `retire`.
    pub fn may_split_clusters(&self, identity: &str) -> bool {
        self.purpose != Purpose::Backup
            && self.phase != Phase::TakingOver
            && !(self.retires && self.target == identity)
    }

    /// Whether an object on the target is no unit's copy, whatever owns it.
    pub fn spares(&self, object: &Object) -> bool {
        self.found.contains(object.uid()) || self.shared.contains(&object.key)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnitRecord {
    pub name: String,
    pub state: State,
    /// Milliseconds since 1970.
    pub started_at: u64,
    pub clusters: BTreeMap<String, ClusterRecord>,
    /// By UID, the `Paused` conditions that were already true before the pause, and so are no answer.
    pub stale_answers: BTreeMap<String, Value>,
    /// How many objects were confirmed on the target.
    pub objects: usize,
    /// Their names. Format 1 has only the count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inventory: Option<Inventory>,
    /// When the newest of them was created. A newer namesake is another object.
    pub newest: String,
    /// Deletes may have begun, so an object that the source lacks may be one that has moved.
    pub deleting: bool,
    /// On a standby: a digest of the unit as the backup had it when it was copied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

impl UnitRecord {
    pub fn was_deleted(&self, key: &Key) -> bool {
        key.is(CLUSTER) && self.clusters.get(&key.name).is_some_and(|cluster| cluster.was_deleted)
    }

    /// Whether the object was in the unit when its copy was confirmed, and has not just taken such an object's name.
    pub fn has_confirmed(&self, object: &Object) -> bool {
        let is_named =
            self.inventory.as_ref().is_some_and(|inventory| inventory.members().contains(&object.key));
        is_named && object.created() <= self.newest.as_str()
    }

    /// The same record at another stage. `Confirmed` follows from what it has, and an erased one has no stage.
    pub fn at(&self, stage: Stage) -> Self {
        let (state, deleting) = match stage {
            Stage::Unrecorded | Stage::Started | Stage::Confirmed => (State::Started, false),
            Stage::Committed => (State::Committed, false),
            Stage::Deleting => (State::Committed, true),
            Stage::Undoing => (State::Undoing, false),
        };
        Self { state, deleting, ..self.clone() }
    }

    pub fn stage(&self) -> Stage {
        match self.state {
            State::Started if self.objects == 0 => Stage::Started,
            State::Started => Stage::Confirmed,
            State::Committed if self.deleting => Stage::Deleting,
            State::Committed => Stage::Committed,
            State::Undoing => Stage::Undoing,
        }
    }
}

/// `Started` leads to either of the others by compare-and-swap, so only one can win.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Started,
    Committed,
    Undoing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterRecord {
    pub uid: String,
    /// Who owned an explicit `paused: false`, which our pause takes from them.
    pub pause_managers: Managers,
    /// The generation that was confirmed. Another one means that the pause may have been lifted.
    pub generation: i64,
    pub copy_uid: String,
    /// As we last left it. Another one means that someone may have unpaused the copy meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_generation: Option<i64>,
    /// Empty until the copy is confirmed.
    pub baseline: Baseline,
    /// Someone else deleted it on the source after the commit, so its copy is handed over paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_deleted: bool,
}

pub fn now_millis() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_millis().try_into().unwrap_or(u64::MAX)
}

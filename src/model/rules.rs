//! How a kind differs from the rest. docs/providers.md describes these as a profile's fields,
//! and the journal stores them, so their names are released.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Object, path};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Rule {
    pub traits: BTreeSet<Trait>,
    pub references: Vec<Reference>,
    pub guard: Option<Guard>,
    pub awaits: Option<Awaits>,
    /// The annotation from which its controller rebuilds a status that a copy lacks.
    pub status_annotation: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// Kinds that are created after it, and deleted before it.
    pub created_before: Vec<String>,
    /// Kinds that are created before it, and deleted after it, even if it owns them.
    pub created_after: Vec<String>,
    pub refuse: Vec<Refusal>,
    /// Conditions under which a Machine that has its server may never get a Node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub without_node: Vec<When>,
    /// Fields beside its references that hold its namespace.
    pub namespace_fields: Vec<String>,
    /// What its provider names after the namespace.
    pub named_after_namespace: Option<String>,
    /// What its provider names after the UID of its Cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub named_after_uid: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trait {
    /// It counts as labelled for clusterctl.
    Included,
    /// It never moves, and loses its references to the owners that do.
    Left,
    /// It moves with all under it, as if labelled `move-hierarchy`.
    Root,
    /// It and all under it serve many Clusters, whoever else owns them.
    AlwaysShared,
    /// It hands out hardware or addresses, so it must not be live on both sides.
    Exclusive,
    /// A pool that belongs to the unit of those that allocate from it.
    GoesWithClaims,
    /// It ignores the Cluster's pause, so it is paused by annotation on both sides.
    PausedByAnnotation,
    /// No pause or guard keeps its controller from acting.
    ActsWhilePaused,
    /// Its `Paused` condition comes too late and goes too late to be waited for.
    SlowToAcknowledge,
    /// Its controller does not notice that its Cluster is unpaused.
    SleepsThroughUnpause,
    /// Controllers make one for each Cluster they see, paused or not. It stays with its
    /// Cluster, and the source's replaces the target's.
    MadeOnSight,
    /// Its provider keeps its only record of a real resource in the status.
    CarriesStatus,
    /// Its webhook refuses a delete until what the plan deletes earlier is gone.
    DeletableOnceUnused,
    /// Its webhook refuses a delete without the delete-for-move annotation.
    DeletableOnceMarked,
    /// A control plane that runs, and keeps its data, in the management cluster.
    Hosted,
    /// Its provider names nothing after the namespace.
    BearsRenaming,
}

/// A field that names another object. What the field says overrides what is given here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Reference {
    pub at: String,
    pub group: Option<String>,
    pub kind: Option<String>,
    pub namespace: Option<String>,
    #[serde(default)]
    pub relation: Relation,
    #[serde(default)]
    pub required: bool,
    /// The provider looks only in the object's own namespace, whatever the field says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub local: bool,
    pub when: Option<When>,
    pub unless: Option<When>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Relation {
    /// The other is copied and kept, unless it moves anyway.
    #[default]
    Needs,
    /// The other belongs to this one, unless it moves anyway.
    Adopts,
    /// This one belongs to the other.
    BelongsTo,
    /// The other is a pool, whose users cannot be parted.
    AllocatesFrom,
}

/// A value that keeps a controller from touching the real resource while an object moves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Guard {
    pub at: String,
    pub value: Value,
    /// When the object is safe as it is.
    pub unless: Option<When>,
}

/// The annotations with which a provider shows that it has passed the pause on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Awaits {
    pub annotations: Vec<String>,
    pub when: Option<When>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unless: Option<When>,
    /// The value that the provider gives the guarded field, and takes off again when the Cluster runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<Value>,
}

/// The part of a host's status without which its controller would image the server again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct State {
    /// Within the status.
    pub at: String,
    #[serde(default)]
    pub provisioned: Vec<String>,
    /// Conditions under which something may run on the server.
    #[serde(default)]
    pub in_use: Vec<When>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Refusal {
    pub because: String,
    pub remedy: String,
    pub when: Option<When>,
    pub unless: Option<When>,
}

/// Holds if the path has a value that passes the tests given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct When {
    pub at: String,
    pub is: Option<Value>,
    pub is_not: Option<Value>,
    /// An empty string counts as a value.
    #[serde(default)]
    pub or_empty: bool,
}

impl When {
    pub fn holds(&self, object: &Object) -> bool {
        path::find(object.json(), &self.at).into_iter().any(|(_, value)| {
            (self.or_empty || value != "")
                && self.is.as_ref().is_none_or(|wanted| wanted == value)
                && self.is_not.as_ref() != Some(value)
        })
    }
}

pub fn applies(object: &Object, when: &Option<When>, unless: &Option<When>) -> bool {
    when.iter().all(|when| when.holds(object)) && !unless.iter().any(|unless| unless.holds(object))
}

impl Rule {
    /// Lists grow, and single values are replaced.
    pub fn add(&mut self, more: &Self) {
        self.traits.extend(&more.traits);
        for (later, earlier) in [(Trait::Included, Trait::Left), (Trait::Left, Trait::Included)] {
            if more.traits.contains(&later) {
                self.traits.remove(&earlier);
            }
        }
        self.references.extend_from_slice(&more.references);
        self.created_before.extend_from_slice(&more.created_before);
        self.created_after.extend_from_slice(&more.created_after);
        self.namespace_fields.extend_from_slice(&more.namespace_fields);
        self.refuse.extend_from_slice(&more.refuse);
        self.without_node.extend_from_slice(&more.without_node);
        self.named_after_uid = more.named_after_uid.clone().or(self.named_after_uid.take());
        self.guard = more.guard.clone().or(self.guard.take());
        self.awaits = more.awaits.clone().or(self.awaits.take());
        self.status_annotation = more.status_annotation.clone().or(self.status_annotation.take());
        self.state = more.state.clone().or(self.state.take());
        self.named_after_namespace = more.named_after_namespace.clone().or(self.named_after_namespace.take());
    }

    /// Whether a row says more of the kind than whether it moves.
    pub fn is_known(&self) -> bool {
        let mut rest = self.clone();
        rest.traits.retain(|&other| other != Trait::Included && other != Trait::Left);
        rest != Self::default()
    }

    pub fn reads_status(&self) -> bool {
        self.status_annotation.is_some() || self.paths().any(|path| path.starts_with("/status"))
    }

    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let references = self.references.iter().flat_map(|reference| [&reference.when, &reference.unless]);
        let conditions = references
            .chain(self.refuse.iter().flat_map(|refusal| [&refusal.when, &refusal.unless]))
            .chain(self.guard.iter().map(|guard| &guard.unless))
            .chain(self.awaits.iter().flat_map(|awaits| [&awaits.when, &awaits.unless]));
        (self.references.iter().map(|reference| &reference.at))
            .chain(self.guard.iter().map(|guard| &guard.at))
            .chain(&self.namespace_fields)
            .chain(self.state.iter().map(|state| &state.at))
            .chain(self.state.iter().flat_map(|state| &state.in_use).map(|condition| &condition.at))
            .chain(conditions.flatten().chain(&self.without_node).map(|condition| &condition.at))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{object, of_group};

    #[test]
    fn a_condition_needs_a_value_that_passes_each_of_its_tests() {
        let holds = |when: &Value, value: &str| {
            When::deserialize(when).unwrap().holds(&object("Box", "b").with("/spec/mode", value))
        };
        for (when, expected) in [
            (json!({"at": "/spec/mode"}), [true, true, false]),
            (json!({"at": "/spec/mode", "is": "on"}), [true, false, false]),
            (json!({"at": "/spec/mode", "isNot": "on", "orEmpty": true}), [false, true, true]),
        ] {
            assert_eq!(["on", "off", ""].map(|value| holds(&when, value)), expected, "{when}");
        }
    }

    #[test]
    fn pools_and_guarded_resources_may_not_run_twice() {
        let group = of_group("resources.azure.com", "ResourceGroup", "g");
        let objects = [
            object("Machine", "m"),
            object("ClusterResourceSet", "s"),
            object("InClusterIPPool", "p"),
            group,
        ];
        assert_eq!(objects.map(|object| object.may_run_only_once()), [false, false, true, true]);
        assert!(of_group("metal3.io", "BareMetalHost", "h").rule().reads_status());
    }
}

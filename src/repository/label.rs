//! What an index says of a part: enough to tell whether it has changed, and nothing that names it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::backup::{Gap, Origin, sha256, stored_form};
use crate::check::wholeness::{self, Cause, Flaw};
use crate::model::capi::{self, CLUSTER};
use crate::model::managers::Managers;
use crate::model::rules::Trait;
use crate::model::{Object, marks};

/// The same for two versions of an object between which a restore would not differ.
pub type Fingerprint = [u8; 16];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    /// A digest of its first Cluster's UID, or for shared objects of all their UIDs.
    pub id: String,
    /// A digest of the namespace.
    pub namespace: String,
    /// The same for the other namespaces that its objects refer to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uses: BTreeSet<String>,
    pub content: String,
    pub clusters: u32,
    pub objects: u32,
    /// What [`wholeness::vitals`] gave.
    pub vitals: u32,
    /// It was saved for want of a whole copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flawed: bool,
}

fn short(text: &str) -> String {
    sha256(text).chars().take(16).collect()
}

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Label {
    pub fn id_of_cluster(uid: &str) -> String {
        short(uid)
    }

    /// The source's UID keeps a name from being guessed.
    pub fn of_namespace(source: &str, namespace: &str) -> String {
        short(&format!("{source}/{namespace}"))
    }

    pub fn of_scope(origin: &Origin) -> String {
        short(&json!([origin.source, origin.scope.normalized()]).to_string())
    }

    /// `members` and their `fingerprints` are in the order of their keys.
    pub fn of_unit(source: &str, members: &[Object], fingerprints: &[Fingerprint]) -> Self {
        let clusters: Vec<_> = members.iter().filter(|member| member.is(CLUSTER)).collect();
        let (uid, namespace) = clusters.first().map_or(("", ""), |first| (first.uid(), &first.key.namespace));
        let far = members
            .iter()
            .flat_map(Object::links)
            .map(|link| &link.key.namespace)
            .filter(|other| *other != namespace);
        Self {
            uses: far.map(|other| Self::of_namespace(source, other)).collect(),
            clusters: count(clusters.len()),
            vitals: count(wholeness::vitals(members)),
            ..Self::of_shared(source, namespace, [uid], fingerprints)
        }
    }

    pub fn of_shared<'a>(
        source: &str,
        namespace: &str,
        uids: impl IntoIterator<Item = &'a str>,
        fingerprints: &[Fingerprint],
    ) -> Self {
        Self {
            id: short(&String::from_iter(uids)),
            namespace: Self::of_namespace(source, namespace),
            content: sha256(fingerprints.as_flattened()).chars().take(24).collect(),
            objects: count(fingerprints.len()),
            ..Self::default()
        }
    }

    /// For the part that describes the kinds and the providers.
    pub fn of_definitions(origin: &Origin) -> Self {
        let names = origin.crds.iter().filter_map(|crd| crd["metadata"]["name"].as_str());
        let content = short(&json!([origin.kinds, origin.crds, origin.providers]).to_string());
        Self { content, ..Self::of_shared(&origin.source, "", names, &[]) }
    }

    /// Why a unit that was `self` is not whole as `now`, though each of its references may hold.
    pub fn loss(&self, now: &Self, is_paused: bool) -> Option<Flaw> {
        let reason = match () {
            // A follower has each Cluster in a part of its own, and a backup has those that share a pool in one.
            () if now.clusters != self.clusters => return None,
            () if now.vitals < self.vitals => {
                "it has lost a certificate authority, or all of its control-plane Machines"
            }
            () if is_paused && now.objects < self.objects => "it has lost objects while it is paused",
            () => return None,
        };
        Some(Cause::Other.since(format!("{reason}; if that is meant, --skip-check whole-copy stores it")))
    }

    /// The same for any two lists of gaps of which a restore would make the same.
    pub fn of_gaps(source: &str, gaps: &[Gap]) -> String {
        let gaps =
            gaps.iter().map(|gap| json!([gap.namespace, gap.reach, gap.flaw.cause, gap.holds]).to_string());
        short(&format!("{source}{}", String::from_iter(BTreeSet::from_iter(gaps))))
    }
}

/// `object` may be a Secret's or a ConfigMap's outline. Those have no status, so any new version is a change.
pub fn fingerprint(object: &Object, is_paused_by_user: bool) -> Fingerprint {
    let text = match object.kind.is_data() {
        true => format!("{}/{}", object.uid(), object.resource_version()),
        false if object.is(CLUSTER) || marks::has_any(object) => {
            what_counts(&stored_form(object, &Managers::default()), is_paused_by_user)
        }
        false => what_counts(object, is_paused_by_user),
    };
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().first_chunk().copied().unwrap_or_default()
}

fn what_counts(object: &Object, is_paused_by_user: bool) -> String {
    fn except<'a>(value: &'a Value, names: &[&str]) -> Vec<(&'a String, &'a Value)> {
        value.as_object().into_iter().flatten().filter(|(name, _)| !names.contains(&name.as_str())).collect()
    }
    let keeps_status =
        object.kind.status_is_data || object.has(Trait::CarriesStatus) || object.rule().reads_status();
    let churn = ["conditions", "v1beta2", "deprecated", "observedGeneration", "lastUpdated"];
    let managers = json!(Managers::of(object));
    let counted = (
        except(object.json(), &["metadata", "status"]),
        except(object.metadata(), &["resourceVersion", "generation", "managedFields"]),
        Vec::from_iter(crate::model::items(&managers).iter().map(|entry| except(entry, &["time"]))),
        keeps_status.then(|| except(object.at("/status"), &churn)),
        // A restore waits for the Nodes that the Machines had, and needs the authorities of a control plane that ran.
        (capi::node_of(object), object.is(CLUSTER) && capi::control_plane_is_initialized(object)),
        is_paused_by_user,
    );
    serde_json::to_string(&counted).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;
    use crate::model::samples::object;

    #[test]
    fn only_what_a_restore_would_use_is_a_change() {
        let managed = |time: &str, subresource: Value| json!([{"manager": "m", "time": time, "subresource": subresource, "fieldsV1": {"f:spec": {}}}]);
        let machine = object("Machine", "m").with("/metadata/managedFields", managed("1", Value::Null));
        let of = |object: &Object| fingerprint(object, false);
        for (now, is_change) in [
            (machine.reporting("Ready", "True").with("/metadata/resourceVersion", "2"), false),
            (machine.with("/metadata/managedFields", managed("2", Value::Null)), false),
            (
                machine
                    .patched(&marks::annotate(marks::NUDGE, "1"))
                    .with("/metadata/annotations", ())
                    .labelled("a", "b"),
                true,
            ),
            (machine.with("/metadata/managedFields", managed("1", "status".into())), true),
            (machine.with("/spec/providerID", "p"), true),
            (machine.with("/status/nodeRef/name", "n"), true),
            (machine.with("/metadata/uid", "another"), true),
        ] {
            assert_eq!(of(&machine) != of(&now), is_change, "{}", now.json());
        }
        assert_ne!(of(&machine), fingerprint(&machine, true));

        let record = machine.of_kind(&Kind { status_is_data: true, ..(*machine.kind).clone() }.into());
        assert_ne!(of(&record.with("/status/address", "a")), of(&record.with("/status/address", "b")));
        assert_eq!(of(&record.reporting("Ready", "True")), of(&record.reporting("Ready", "False")));
    }
}

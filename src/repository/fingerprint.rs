//! Tells whether an object has changed, as far as a restore would show it.

use serde_json::{Value, json};

use crate::backup::stored_form;
use crate::model::capi::{self, CLUSTER};
use crate::model::digest::sha256;
use crate::model::managers::Managers;
use crate::model::status;
use crate::model::{Object, marks};

pub type Fingerprint = [u8; 16];

/// For a part's label. `fingerprints` are in the order of their objects' keys.
pub fn content(fingerprints: impl IntoIterator<Item = Fingerprint>) -> String {
    format!("{:.24}", sha256(Vec::from_iter(fingerprints.into_iter().flatten())))
}

/// `object` may be a Secret's or a ConfigMap's outline. Those have no status, so any new version is a change.
pub fn fingerprint(object: &Object, is_paused_by_user: bool) -> Fingerprint {
    let text = if object.kind.is_data() {
        format!("{}/{}", object.uid(), object.resource_version())
    } else if object.is(CLUSTER) || marks::has_any(object) {
        what_counts(&stored_form(object, &Managers::default()), is_paused_by_user)
    } else {
        what_counts(object, is_paused_by_user)
    };
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().first_chunk().copied().unwrap_or_default()
}

fn what_counts(object: &Object, is_paused_by_user: bool) -> String {
    fn except<'a>(value: &'a Value, names: &[&str]) -> Vec<(&'a String, &'a Value)> {
        value.as_object().into_iter().flatten().filter(|(name, _)| !names.contains(&name.as_str())).collect()
    }
    let keeps_status =
        object.kind.status_is_data || status::is_carried(object) || object.rule().reads_status();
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

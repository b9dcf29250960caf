//! What does not come back from Cluster API's conversion, when an object travels as v1beta1 to a
//! target that stores v1beta2. An upgrade in place loses the same.

use serde_json::Value;

/// The ends of the paths that v1beta2 has no place for. kubeadm's now come from the Cluster and the Machine.
const RETIRED: [&str; 10] = [
    "spec.progressDeadlineSeconds",
    "spec.revisionHistoryLimit",
    "topology.rolloutAfter",
    "definitionFrom",
    "useExperimentalRetryJoin",
    "clusterConfiguration.clusterName",
    "clusterConfiguration.kubernetesVersion",
    "clusterConfiguration.networking.dnsDomain",
    "clusterConfiguration.networking.podSubnet",
    "clusterConfiguration.networking.serviceSubnet",
];
/// These tell of the source's object, so in a copy they are out of date anyway.
const OF_REFERENCES: [&str; 3] = ["uid", "resourceVersion", "fieldPath"];

/// Makes the spec that was `sent` agree with the one `stored` where they mean the same, or where
/// its field is retired. Returns the paths of those.
pub fn forgive(sent: &mut Value, stored: &Value) -> Vec<String> {
    let mut retired = Vec::new();
    walk("spec", sent, stored, &mut retired);
    retired
}

fn walk(path: &str, sent: &mut Value, stored: &Value, retired: &mut Vec<String>) {
    let is_reference = sent["kind"].is_string() && sent["name"].is_string();
    match sent {
        Value::Object(fields) => {
            fields.retain(|name, _| {
                !(is_reference && OF_REFERENCES.contains(&name.as_str()) && stored[name].is_null())
            });
            for (name, field) in fields {
                walk(&format!("{path}.{name}"), field, &stored[name], retired);
            }
        }
        Value::Array(items) => {
            for (at, item) in items.iter_mut().enumerate() {
                walk(&format!("{path}[{at}]"), item, &stored[at], retired);
            }
        }
        _ if is_same_duration(path, sent, stored) || (sent == "" && stored.is_null() && is_field(path)) => {
            sent.clone_from(stored)
        }
        _ if stored.is_null() && !sent.is_null() && RETIRED.iter().any(|end| path.ends_with(end)) => {
            *sent = Value::Null;
            retired.push(path.into());
        }
        _ => {}
    }
}

/// An empty string is a value in a list, in labels and in a command's arguments, and elsewhere means "unset".
fn is_field(path: &str) -> bool {
    !path.ends_with(']') && !["abels.", "nnotations.", "Args."].iter().any(|map| path.contains(map))
}

/// v1beta2 keeps seconds, so `300s` comes back as `5m0s`.
fn is_same_duration(path: &str, sent: &Value, stored: &Value) -> bool {
    let parsed = |value: &Value| humantime::parse_duration(value.as_str()?).ok();
    sent != stored
        && ["timeout", "ttl", "period"].iter().any(|word| path.to_lowercase().contains(word))
        && parsed(sent).is_some_and(|duration| Some(duration) == parsed(stored))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::model::content::compare;
    use crate::model::samples::object;
    use crate::model::{Kind, Object};

    #[test]
    fn only_what_the_conversion_is_known_to_drop_or_respell_is_no_loss() {
        let reference = |uid: Option<&str>| json!({"ref": {"kind": "Box", "name": "b", "uid": uid}});
        let networking = json!({"clusterConfiguration": {"networking": {"podSubnet": "192.0.2.0/24"}}});
        for (sent, stored, lost, retired) in [
            (json!({"revisionHistoryLimit": 1}), json!({}), "", "spec.revisionHistoryLimit"),
            (networking, json!({}), "", "spec.clusterConfiguration.networking.podSubnet"),
            (reference(Some("1")), reference(None), "", ""),
            (json!({"drainTimeout": "300s", "shell": ""}), json!({"drainTimeout": "5m0s"}), "", ""),
            (
                json!({"revisionHistoryLimit": 1}),
                json!({"revisionHistoryLimit": 2}),
                "spec.revisionHistoryLimit",
                "",
            ),
            (reference(Some("1")), reference(Some("2")), "spec.ref.uid", ""),
            (json!({"drainTimeout": "300s"}), json!({"drainTimeout": "4m0s"}), "spec.drainTimeout", ""),
            (json!({"uid": "1", "version": "v1"}), json!({}), "spec.uid spec.version", ""),
            (json!({"metadata": {"labels": {"role": ""}}}), json!({}), "spec.metadata.labels.role", ""),
        ] {
            let at = |version: &str, spec| {
                let kind = Kind::new(&format!("cluster.x-k8s.io/{version}"), "Machine", "machines");
                Object::new(&kind, object("Machine", "m").with("/spec", spec).json().clone())
            };
            let difference = compare(&at("v1beta1", sent.clone()), &at("v1beta1", stored.clone()));
            assert_eq!(
                (difference.lost.join(" "), difference.retired.join(" ")),
                (lost.into(), retired.into())
            );
            assert!(!compare(&at("v1beta2", sent), &at("v1beta2", stored)).lost.is_empty());
        }
    }
}

//! CRDs as a backup carries them, so that a drill needs no cluster with the providers installed.

use serde_json::{Value, json};

use super::{Kind, capi, items};

const APPROVAL: &str = "api-approved.kubernetes.io";

fn anything() -> Value {
    json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}})
}

/// With the schema of `version` alone, without its prose, and with no webhook for an API server to call.
pub fn portable(mut crd: Value, version: &str) -> Value {
    let mut versions = Vec::new();
    for served in items(&crd["spec"]["versions"]).iter().filter(|version| version["served"] == true) {
        let is_saved = served["name"] == version;
        let mut schema = if is_saved { served["schema"].clone() } else { anything() };
        if let Some(root) = schema.get_mut("openAPIV3Schema") {
            drop_descriptions(root);
        }
        versions.push(json!({
            "name": served["name"], "served": true, "storage": is_saved,
            "schema": schema, "subresources": served["subresources"],
        }));
    }
    // An API server wants this on a CRD in one of Kubernetes's own groups.
    let approval = crd["metadata"]["annotations"].get(APPROVAL).map(|link| json!({ APPROVAL: link }));
    let mut take = |pointer| crd.pointer_mut(pointer).map(Value::take);
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": take("/metadata/name"), "labels": take("/metadata/labels"), "annotations": approval},
        "spec": {"group": take("/spec/group"), "names": take("/spec/names"), "scope": take("/spec/scope"), "versions": versions},
    })
}

/// It goes by the schema's structure, since a field or a default may be called `description` too.
fn drop_descriptions(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.remove("description");
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(fields)) => {
                for field in fields.values_mut() {
                    drop_descriptions(field);
                }
            }
            ("items" | "additionalProperties", inner) => drop_descriptions(inner),
            _ => {}
        }
    }
}

/// For a kind of a backup that has no CRDs. It accepts any object.
pub fn schemaless(kind: &Kind) -> Value {
    let subresources = if kind.status_is_data { json!({}) } else { json!({"status": {}}) };
    let version =
        json!({"name": kind.version, "served": true, "schema": anything(), "subresources": subresources});
    let spec = json!({
        "group": kind.group,
        "names": {"kind": kind.name, "plural": kind.plural},
        "scope": if kind.namespaced { "Namespaced" } else { "Cluster" },
        "versions": [version],
    });
    portable(
        json!({"metadata": {"name": kind.resource(), "labels": {capi::CLUSTERCTL: ""}}, "spec": spec}),
        &kind.version,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_portable_crd_keeps_what_validates_and_calls_no_webhook() {
        let field = json!({"type": "object", "description": "prose", "default": {"description": "kept"}});
        let schema =
            json!({"openAPIV3Schema": {"description": "prose", "properties": {"description": field}}});
        let version = |name, served| json!({"name": name, "served": served, "schema": schema});
        let versions = [version("v0", false), version("v1", true), version("v2", true)];
        let crd = json!({"spec": {"versions": versions, "conversion": {"strategy": "Webhook"}}});
        let portable = portable(crd, "v2");
        let [old, saved] = items(&portable["spec"]["versions"]) else { panic!("{portable}") };
        assert_eq!(
            (&old["schema"], &old["storage"], &saved["storage"]),
            (&anything(), &json!(false), &json!(true))
        );
        assert_eq!(
            saved["schema"]["openAPIV3Schema"]["properties"]["description"]["default"]["description"],
            "kept"
        );
        assert!(!portable.to_string().contains("prose") && !portable.to_string().contains("Webhook"));
    }
}

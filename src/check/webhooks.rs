//! Whether each webhook that the plan will hit can be reached.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::admission::{Admission, is_called};
use super::{Check, Finding};
use crate::model::{Catalog, Object, items, text};

const MIRRORING_CONTROLLER: &str = "endpointslicemirroring-controller.k8s.io";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceName {
    pub namespace: String,
    pub name: String,
}

pub enum Backend {
    Found {
        service: Object,
        slices: Vec<Object>,
    },
    Missing,
    /// By RBAC.
    Hidden,
}

/// A webhook behind a Service. One behind a URL may rely on the system's roots, and has no
/// endpoints to count.
pub struct Hook {
    name: String,
    pub service: ServiceName,
    port: i64,
    has_authority: bool,
    /// Its failure policy lets writes through without it.
    optional: bool,
}

impl Hook {
    fn new(name: String, client: &Value) -> Option<Self> {
        let service = client.get("service")?;
        // Manifests ship a newline, in base64, for cert-manager to replace.
        let has_authority = !matches!(text(&client["caBundle"]), "" | "Cg==");
        Some(Self {
            name,
            service: ServiceName {
                namespace: text(&service["namespace"]).into(),
                name: text(&service["name"]).into(),
            },
            port: service["port"].as_i64().unwrap_or(443),
            has_authority,
            optional: false,
        })
    }
}

/// `namespaces` holds each namespace's labels.
pub fn hit(
    admission: &Admission,
    catalog: &Catalog,
    objects: &[&Object],
    operations: &[&str],
    namespaces: &BTreeMap<String, Value>,
) -> Vec<Hook> {
    let labels = |object: &Object| namespaces.get(&object.key.namespace).unwrap_or(&Value::Null);
    let admitting = (admission.webhooks.iter())
        .filter(|webhook| {
            objects.iter().any(|o| operations.iter().any(|op| is_called(webhook, o, op, labels(o))))
        })
        .filter_map(|webhook| {
            let name = format!("webhook {}", text(&webhook["name"]));
            Some(Hook {
                optional: webhook["failurePolicy"] == "Ignore",
                ..Hook::new(name, &webhook["clientConfig"])?
            })
        });
    // The server also converts to each version that a field manager has used.
    let converted = objects.iter().filter_map(|object| {
        let own = catalog.definition(&object.kind)?;
        let (stored, webhook) = (own.kind.api_version(), own.conversion.as_ref()?);
        let other = object.kind.version != own.kind.version
            || object.thawed().managed_fields().any(|entry| entry["apiVersion"] != stored);
        other.then(|| (own.kind.resource(), webhook))
    });
    let converting = (converted.collect::<BTreeMap<_, _>>().into_iter())
        .filter_map(|(resource, client)| Hook::new(format!("conversion webhook of {resource}"), client));
    admitting.chain(converting).collect()
}

pub fn findings(side: &str, hooks: &[Hook], backends: &BTreeMap<ServiceName, Backend>) -> Vec<Finding> {
    let finding = |hook: &Hook| {
        let service = format!("Service {}/{}", hook.service.namespace, hook.service.name);
        let remedy = "wait until the provider and cert-manager are running, or raise --webhook-timeout";
        let trouble = match backends.get(&hook.service)? {
            _ if !hook.has_authority => "it has no CA bundle".to_owned(),
            Backend::Hidden => {
                let message =
                    format!("the {} on the {side} was not checked: RBAC hides {service}", hook.name);
                return Some(Check::Webhook.warning(message, "allow reading Services and EndpointSlices"));
            }
            Backend::Missing => format!("{service} does not exist"),
            Backend::Found { service: found, .. } if found.at("/spec/type") == "ExternalName" => return None,
            Backend::Found { service: found, slices } => match addresses(found, slices, hook.port) {
                None => format!("{service} has no port {}", hook.port),
                Some((0, all)) => {
                    format!("{service} has no ready endpoint for port {} (0 of {all} addresses)", hook.port)
                }
                Some(_) => return None,
            },
        };
        let finding =
            Check::Webhook.error(format!("the {} on the {side} is not ready: {trouble}", hook.name), remedy);
        Some(if hook.optional { finding.softened() } else { finding })
    };
    hooks.iter().filter_map(finding).collect()
}

/// How many addresses are ready behind a Service's port, and how many there are.
fn addresses(service: &Object, slices: &[Object], port: i64) -> Option<(usize, usize)> {
    let is_tcp = |port: &Value| matches!(text(&port["protocol"]), "" | "TCP");
    let port =
        items(service.at("/spec/ports")).iter().find(|offered| offered["port"] == port && is_tcp(offered))?;
    // Mirrored slices linger for a moment after their Service gains a selector.
    let has_selector = service.at("/spec/selector").as_object().is_some_and(|selector| !selector.is_empty());
    let current = |slice: &&Object| {
        let mirrored = slice.label("endpointslice.kubernetes.io/managed-by") == Some(MIRRORING_CONTROLLER);
        let serves = |offered: &Value| text(&offered["name"]) == text(&port["name"]) && is_tcp(offered);
        let is_stale = slice.is_terminating() || (mirrored && has_selector);
        !is_stale && items(slice.at("/ports")).iter().any(serves)
    };
    let (mut ready, mut all) = (BTreeSet::new(), BTreeSet::new());
    for endpoint in slices.iter().filter(current).flat_map(|slice| items(slice.at("/endpoints"))) {
        // The API gives meaning to an endpoint's first address only, and reads "unset" as ready.
        let address = text(&endpoint["addresses"][0]);
        all.insert(address);
        if endpoint["conditions"]["ready"] != false && endpoint["conditions"]["terminating"] != true {
            ready.insert(address);
        }
    }
    Some((ready.len(), all.len()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;
    use crate::model::{Definition, Kind};

    #[test]
    fn an_address_counts_once_and_only_on_the_named_port() {
        let service = object("Service", "s").with("/spec/ports", json!([{"name": "hook", "port": 443}]));
        let slice = |port: &str, address: &str, conditions: Value| {
            let endpoints = json!([{"addresses": [address], "conditions": conditions}]);
            object("Slice", address).with("/ports", json!([{"name": port}])).with("/endpoints", endpoints)
        };
        let slices = [
            slice("hook", "192.0.2.1", json!({})),
            slice("hook", "192.0.2.1", json!({"ready": true})),
            slice("hook", "192.0.2.2", json!({"ready": false})),
            slice("metrics", "192.0.2.3", json!({"ready": true})),
        ];
        assert_eq!(addresses(&service, &slices, 443), Some((1, 2)));
        assert_eq!(addresses(&service, &slices, 8443), None);

        let mirrored = [slices[0].labelled("endpointslice.kubernetes.io/managed-by", MIRRORING_CONTROLLER)];
        assert_eq!(addresses(&service, &mirrored, 443), Some((1, 1)));
        assert_eq!(addresses(&service.with("/spec/selector/app", "a"), &mirrored, 443), Some((0, 0)));
    }

    #[test]
    fn a_webhook_that_will_be_called_needs_its_authority_and_its_service() {
        let machine = object("Machine", "m");
        let found = |authority: &str, policy: &str, backend| {
            let webhook = json!({
                "name": "w", "failurePolicy": policy,
                "rules": [{"operations": ["*"], "apiGroups": ["*"], "resources": ["*"]}],
                "clientConfig": {"caBundle": authority, "service": {"namespace": "n", "name": "s"}},
            });
            let admission = Admission { webhooks: vec![webhook], ..Admission::default() };
            let hooks = hit(&admission, &Catalog::default(), &[&machine], &["CREATE"], &BTreeMap::new());
            findings("target", &hooks, &[(hooks[0].service.clone(), backend)].into())
        };
        let service = |kind| Backend::Found {
            service: object("Service", "s").with("/spec/type", kind),
            slices: Vec::new(),
        };
        assert_findings(found("YQ==", "Fail", service("ExternalName")), &[]);
        assert_findings(found("Cg==", "Fail", service("ExternalName")), &["error webhook: no CA bundle"]);
        assert_findings(found("YQ==", "Fail", service("ClusterIP")), &["error webhook: has no port 443"]);
        assert_findings(found("YQ==", "Ignore", Backend::Missing), &["warning webhook: does not exist"]);
    }

    #[test]
    fn a_conversion_webhook_is_called_for_another_version_of_the_object_or_of_a_manager() {
        let machine = object("Machine", "m");
        for (stored, managed, calls) in [("v1", "v1", 0), ("v1", "v0", 1), ("v2", "v2", 1)] {
            let [stored, managed] = [stored, managed].map(|version| format!("cluster.x-k8s.io/{version}"));
            let kind = Kind::new(&stored, "Machine", "machines");
            let mut catalog = Catalog::default();
            catalog.extend([Definition { conversion: Some(json!({"service": {}})), ..kind.into() }]);
            let machine = machine.with("/metadata/managedFields", json!([{ "apiVersion": managed }]));
            assert_eq!(hit(&Admission::default(), &catalog, &[&machine], &[], &BTreeMap::new()).len(), calls);
        }
    }
}

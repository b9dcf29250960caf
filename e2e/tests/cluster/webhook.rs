//! Admission that a test adds to its own namespace.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use capi_move_e2e::plane::{Plane, free_port};
use capi_move_e2e::server::Server;
use capi_move_e2e::until;
use http::{Method, Request, Response};
use serde_json::{Value, json};

fn only_in(namespace: &str) -> Value {
    json!({ "matchLabels": { "kubernetes.io/metadata.name": namespace } })
}

fn rules(operations: &[&str], resources: &[&str]) -> Value {
    // A namespace selector does not keep a webhook from other tests' cluster-scoped objects.
    json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": operations, "resources": resources, "scope": "Namespaced"}])
}

pub fn configuration(namespace: &str, operations: &[&str], resources: &[&str], client: Value) -> Value {
    let webhook = json!({
        "name": "guard.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "namespaceSelector": only_in(namespace), "rules": rules(operations, resources), "clientConfig": client,
    });
    json!({"kind": "MutatingWebhookConfiguration", "metadata": {"name": namespace}, "webhooks": [webhook]})
}

/// Whether a dry run of a create in the namespace is turned down.
async fn refuses_create(plane: &Plane, namespace: &str, kind: &str) -> Result<bool> {
    let probe =
        json!({"apiVersion": plane.kind(kind)?.api_version, "kind": kind, "metadata": {"name": "probe"}});
    let path = format!("{}?dryRun=All", plane.path(namespace, kind)?);
    Ok(plane.raw(Method::POST, &path, "application/json", &probe).await?.0 >= 400)
}

/// Admission takes a moment to hear of a new rule. So each of ours also refuses ServiceAccounts,
/// which no move writes, and holds once it does that.
async fn await_admission(plane: &Plane, namespace: &str) -> Result<()> {
    until("admission has caught up", || async {
        refuses_create(plane, namespace, "ServiceAccount").await.unwrap()
    })
    .await
}

fn with_probe(mut rules: Value) -> Value {
    let probe = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["serviceaccounts"]});
    if let Some(rules) = rules.as_array_mut() {
        rules.push(probe.clone());
    }
    rules
}

/// Registers a webhook for creates and updates of `kind`, and returns the port it must serve on.
pub async fn register(plane: &Plane, namespace: &str, kind: &str) -> Result<u16> {
    register_for(plane, namespace, &["CREATE", "UPDATE"], &[&plane.kind(kind)?.plural]).await
}

pub async fn register_for(
    plane: &Plane,
    namespace: &str,
    operations: &[&str],
    resources: &[&str],
) -> Result<u16> {
    let port = free_port();
    let client = json!({"url": format!("https://127.0.0.1:{port}"), "caBundle": BASE64_STANDARD.encode(plane.authority.pem())});
    let mut configuration = configuration(namespace, operations, resources, client);
    configuration["webhooks"][0]["rules"] = with_probe(rules(operations, resources));
    plane.create("", configuration).await?;
    await_admission(plane, namespace).await.map(|()| port)
}

/// `answer` turns an object into the fields of the review's response.
pub async fn serve(plane: &Plane, port: u16, answer: fn(&Value) -> Value) -> Result<Server> {
    let review = move |request: Request<Bytes>| async move {
        let mut review: Value = serde_json::from_slice(request.body())?;
        let request = review["request"].take();
        review["response"] = answer(&request["object"]);
        review["response"]["uid"] = request["uid"].clone();
        Ok(Response::builder().header("content-type", "application/json").body(review.to_string().into())?)
    };
    Server::of_requests(port, Some(plane.authority.server_config()?), review).await
}

pub fn patching(patch: Value) -> Value {
    json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())})
}

/// Refuses an operation on a kind unless the CEL `condition` holds.
pub async fn guard(
    plane: &Plane,
    namespace: &str,
    operation: &str,
    kind: &str,
    condition: &str,
) -> Result<()> {
    let rules = with_probe(rules(&[operation], &[&plane.kind(kind)?.plural]));
    let expression = format!("request.resource.resource != 'serviceaccounts' && ({condition})");
    let policy = json!({
        "matchConstraints": {"namespaceSelector": only_in(namespace), "resourceRules": rules},
        "validations": [{"expression": expression, "message": "it is protected"}],
    });
    let binding = json!({"policyName": namespace, "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)]
    {
        plane.create("", json!({"kind": kind, "metadata": {"name": namespace}, "spec": spec})).await?;
    }
    await_admission(plane, namespace).await
}

/// Lets only so many ConfigMaps be created. The lab has no quota controller, so this writes the
/// status, and a delete frees nothing.
pub async fn limit_config_maps(plane: &Plane, namespace: &str, most: usize) -> Result<()> {
    let counts = |config_maps: usize| json!({"count/configmaps": config_maps.to_string(), "count/serviceaccounts": "0"});
    let quota =
        json!({"kind": "ResourceQuota", "metadata": {"name": "tight"}, "spec": {"hard": counts(most)}});
    plane.create(namespace, quota).await?;
    let status = json!({"status": {"hard": counts(most), "used": counts(0)}});
    plane.patch(namespace, "ResourceQuota/tight/status", status).await?;
    await_admission(plane, namespace).await
}

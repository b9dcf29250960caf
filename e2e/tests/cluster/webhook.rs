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
    json!([{"apiGroups": ["*"], "apiVersions": ["*"], "operations": operations, "resources": resources}])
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

/// Registers a webhook for creates and updates of `kind`, and returns the port it must serve on.
pub async fn register(plane: &Plane, namespace: &str, kind: &str) -> Result<u16> {
    let port = free_port();
    let client = json!({"url": format!("https://127.0.0.1:{port}"), "caBundle": BASE64_STANDARD.encode(plane.authority.pem())});
    plane
        .create("", configuration(namespace, &["CREATE", "UPDATE"], &[&plane.kind(kind)?.plural], client))
        .await?;
    until("the webhook is called", || async { refuses_create(plane, namespace, kind).await.unwrap() })
        .await?;
    Ok(port)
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

/// Refuses deletes of the kind of the object `id` unless the CEL `condition` holds, which for
/// that object it must not.
pub async fn guard_deletes(plane: &Plane, namespace: &str, id: &str, condition: &str) -> Result<()> {
    let plural = plane.kind(id.split('/').next().unwrap_or_default())?.plural;
    let constraints =
        json!({"namespaceSelector": only_in(namespace), "resourceRules": rules(&["DELETE"], &[&plural])});
    let spec = json!({"matchConstraints": constraints, "validations": [{"expression": condition, "message": "it is protected"}]});
    plane
        .create(
            "",
            json!({"kind": "ValidatingAdmissionPolicy", "metadata": {"name": namespace}, "spec": spec}),
        )
        .await?;
    let spec = json!({"policyName": namespace, "validationActions": ["Deny"]});
    plane.create("", json!({"kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": namespace}, "spec": spec})).await?;
    let (path, options) = (plane.path(namespace, id)?, json!({ "dryRun": ["All"] }));
    until("the policy holds", || async {
        plane.call(Method::DELETE, &path, "application/json", &options).await.is_err()
    })
    .await
}

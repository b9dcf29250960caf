//! Questions put to an API server that leave no trace on it.

use std::time::Duration;

use http::Method;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::api::{Api, Error, Fault, Request};
use crate::check::rbac::Permission;
use crate::model::{Kind, Object, text};
use crate::sync::try_all;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// Waits until the server has answered every request for `window`, giving up after `timeout`.
pub async fn steady(api: &Api, window: Duration, timeout: Duration) -> Result<(), Error> {
    let kind = Kind::namespace();
    let probe = Request::object(Method::GET, &kind, &kind.key("", "kube-system"));
    let started = Instant::now();
    let (mut since, mut said) = (api.client.steady_since().unwrap_or(started), false);
    while since.elapsed() < window {
        sleep(PROBE_INTERVAL.min(window.saturating_sub(since.elapsed()))).await;
        match api.send_once::<IgnoredAny>(&probe).await {
            Ok(_) => {}
            Err(error) if started.elapsed() >= timeout => return Err(error),
            Err(error) => {
                if !std::mem::replace(&mut said, true) {
                    warn!("waiting for the {} to answer steadily: {}", api.side, error.fault);
                }
                since = Instant::now();
            }
        }
    }
    Ok(())
}

/// One question that spares an administrator the hundred others.
pub async fn may_do_anything(api: &Api) -> Result<bool, Error> {
    api.common.recently("is admin", allows(api, json!({ "verb": "*", "group": "*", "resource": "*" }))).await
}

pub async fn missing_permissions(api: &Api, needed: Vec<Permission>) -> Result<Vec<Permission>, Error> {
    let answers = try_all(needed.iter().map(|permission| allows(api, json!(permission)))).await?;
    Ok(needed
        .into_iter()
        .zip(answers)
        .filter(|(_, allowed)| !allowed)
        .map(|(permission, _)| permission)
        .collect())
}

async fn allows(api: &Api, mut attributes: Value) -> Result<bool, Error> {
    attributes["namespace"] = api.real_namespace(text(&attributes["namespace"])).into();
    let kind = Kind::built_in::<SelfSubjectAccessReview>();
    let review = json!({"apiVersion": kind.api_version(), "kind": kind.name, "spec": {"resourceAttributes": attributes}});
    let request = Request::new(Method::POST, kind.path(None), "review permissions").body(&review);
    Ok(api.send::<Value>(&request.harmless()).await?["status"]["allowed"] == true)
}

/// The objects whose delete the server would refuse, each with its reason.
pub async fn refused_deletes(api: &Api, objects: Vec<Object>) -> Result<Vec<(Object, String)>, Error> {
    let probe = async |object: Object| match api.probe_delete(&object).await {
        Ok(()) => Ok(None),
        Err(Error { fault: Fault::Rejected(reason) | Fault::Forbidden(reason), .. }) => {
            Ok(Some((object, reason)))
        }
        Err(error) => Err(error),
    };
    Ok(try_all(objects.into_iter().map(probe)).await?.into_iter().flatten().collect())
}

//! Reads what stands between a write and the store: webhooks, their Services, and policies.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use http::Method;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingAdmissionPolicy, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::Value;

use super::kinds;
use crate::api::{Api, Error, Fault, Request};
use crate::check::admission::Admission;
use crate::check::fence;
use crate::check::webhooks::{Backend, ServiceName};
use crate::model::{Kind, KindName, items, text};

const MUTATING_POLICY: KindName = ("admissionregistration.k8s.io", "MutatingAdmissionPolicy");
/// From this minor version of Kubernetes on, an API server can load policies from files, which no listing shows.
const ADMISSION_FROM_FILES: u32 = 37;

pub async fn read(api: &Api) -> Result<Admission, Error> {
    let list = async |kind| api.list(&kind, None, "").await;
    let (mutating, validating, policies, mutating_policies) = tokio::join!(
        list(Kind::built_in::<MutatingWebhookConfiguration>()),
        list(Kind::built_in::<ValidatingWebhookConfiguration>()),
        policies(api),
        mutating_policies(api),
    );
    let mut admission = Admission { mutating_policies: mutating_policies?, ..Admission::default() };
    if let Some(policies) = policies? {
        let name = |policy: &Value| text(&policy["metadata"]["name"]).to_owned();
        let (fences, others): (Vec<_>, Vec<_>) =
            items(&policies["items"]).iter().partition(|policy| name(policy).starts_with(fence::PREFIX));
        admission.fences = fences.into_iter().map(name).collect();
        admission.policies =
            Some(others.iter().map(|policy| policy["spec"]["matchConstraints"].clone()).collect());
    }
    for configurations in [mutating, validating] {
        match configurations {
            Ok(found) => {
                admission.webhooks.extend(found.iter().flat_map(|c| items(c.at("/webhooks"))).cloned())
            }
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => admission.hidden = true,
            Err(error) => return Err(error),
        }
    }
    Ok(admission)
}

/// `None` where they cannot be read, as before Kubernetes 1.30. Then any write may be refused.
async fn policies(api: &Api) -> Result<Option<Value>, Error> {
    let kind = Kind::built_in::<ValidatingAdmissionPolicy>();
    let request = Request::list(&kind, None);
    let listed = match api.send_once(&request).await {
        // Only discovery tells an old server's 404 from a gateway's, which would hide a fence that a kill has left.
        Err(error) if error.fault == Fault::NotServed && !kinds::served(api).await?.kinds.contains(&kind) => {
            return Ok(None);
        }
        Err(error) if !matches!(error.fault, Fault::Forbidden(_)) => api.send(&request).await,
        listed => listed,
    };
    match listed {
        Err(error) if matches!(error.fault, Fault::Forbidden(_) | Fault::Rejected(_)) => Ok(None),
        listed => listed.map(Some),
    }
}

/// Their `matchConstraints`, or `None` if there may be some that cannot be read.
async fn mutating_policies(api: &Api) -> Result<Option<Vec<Value>>, Error> {
    let request = Request::new(Method::GET, "/version", "read the version");
    let read = async {
        let (served, version) = tokio::try_join!(kinds::served(api), api.send::<Value>(&request))?;
        let minor = text(&version["minor"]).trim_end_matches('+').parse();
        if !minor.is_ok_and(|minor: u32| minor < ADMISSION_FROM_FILES) {
            return Ok(None);
        }
        let Some(kind) = served.kinds.iter().find(|kind| kind.is(MUTATING_POLICY)) else {
            return Ok(Some(Vec::new()));
        };
        let policies = api.list(kind, None, "").await?;
        Ok(Some(policies.iter().map(|policy| policy.at("/spec/matchConstraints").clone()).collect()))
    };
    match read.await {
        Err(Error { fault: Fault::Forbidden(_) | Fault::Rejected(_), .. }) => Ok(None),
        read => read,
    }
}

pub async fn backends(
    api: &Api,
    services: BTreeSet<ServiceName>,
) -> Result<BTreeMap<ServiceName, Backend>, Error> {
    let (services_kind, slices_kind) = (Kind::built_in::<Service>(), Kind::built_in::<EndpointSlice>());
    let read = async |service: ServiceName| {
        let key = services_kind.key(&service.namespace, &service.name);
        let selector = format!("kubernetes.io/service-name={}", service.name);
        let found = tokio::try_join!(
            api.get(&services_kind, &key),
            api.list(&slices_kind, Some(&service.namespace), &selector)
        );
        let backend = match found {
            Ok((Some(service), slices)) => Backend::Found { service, slices },
            Ok((None, _)) => Backend::Missing,
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => Backend::Hidden,
            Err(error) => return Err(error),
        };
        Ok((service, backend))
    };
    Ok(try_join_all(services.into_iter().map(read)).await?.into_iter().collect())
}

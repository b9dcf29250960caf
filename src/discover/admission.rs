//! Reads what stands between a write and the store: webhooks, their Services, and policies.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingAdmissionPolicy, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::Value;

use crate::api::{Api, Error, Fault, Request};
use crate::check::admission::Admission;
use crate::check::webhooks::{Backend, ServiceName};
use crate::model::{Kind, items};

pub async fn read(api: &Api) -> Result<Admission, Error> {
    let list = async |kind| api.list(&kind, None, "").await;
    let (mutating, validating, policies) = tokio::join!(
        list(Kind::built_in::<MutatingWebhookConfiguration>()),
        list(Kind::built_in::<ValidatingWebhookConfiguration>()),
        policies(api),
    );
    let mut admission = Admission { policies, ..Admission::default() };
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

/// `None` where they cannot be read, as before Kubernetes 1.30. Then any delete may be guarded.
async fn policies(api: &Api) -> Option<Vec<Value>> {
    let request = Request::list(&Kind::built_in::<ValidatingAdmissionPolicy>(), None);
    let list: Value = api.send_once(&request).await.ok()?;
    Some(items(&list["items"]).iter().map(|policy| policy["spec"]["matchConstraints"].clone()).collect())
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

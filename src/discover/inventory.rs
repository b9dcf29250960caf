//! Which providers a management cluster has, by clusterctl's inventory and by the Cluster API Operator's objects.

use futures::future::try_join_all;
use serde_json::json;

use super::{Denied, all_of};
use crate::api::{Api, Error};
use crate::check::installation::TYPES;
use crate::model::{Kind, Object};

/// In the form of clusterctl's inventory. `None` where neither is installed.
pub async fn inventory(api: &Api) -> Result<Option<Vec<Object>>, Error> {
    let read = async {
        let (own, operated) =
            tokio::try_join!(all_of(api, "providers.clusterctl.cluster.x-k8s.io", None), of_operator(api))?;
        if operated.is_empty() {
            return Ok(own);
        }
        Ok(Some([own.unwrap_or_default(), operated].concat()))
    };
    api.common.recently("providers", read).await
}

/// A role that was made for clusterctl's inventory hides these, and is no reason to refuse.
async fn of_operator(api: &Api) -> Result<Vec<Object>, Error> {
    let list = async |(kind, _): &(&str, &str)| {
        let resource = format!("{}s.operator.cluster.x-k8s.io", kind.to_lowercase());
        Denied::default().or_empty(all_of(api, &resource, None).await)
    };
    let [core, others @ ..] = &TYPES;
    let Some(core) = list(core).await? else { return Ok(Vec::new()) };
    let others = try_join_all(others.iter().map(list)).await?;
    let kind = Kind::new("clusterctl.cluster.x-k8s.io/v1alpha3", "Provider", "providers");
    let mut entries = Vec::new();
    for provider in core.iter().chain(others.iter().flatten().flatten()) {
        let (key, version) = (&provider.key, provider.at("/status/installedVersion"));
        if version.is_string() {
            let metadata = json!({"name": key.name, "namespace": key.namespace});
            let entry =
                json!({"metadata": metadata, "providerName": key.name, "type": key.kind, "version": version});
            entries.push(Object::new(&kind, entry));
        }
    }
    Ok(entries)
}

//! Stops a management cluster from running a Cluster that another one runs. It waits for no lock.

use tracing::warn;

use crate::api::Api;
use crate::model::{Object, marks};

/// Returns the Cluster as it is afterwards, which shows whether that has worked.
pub async fn pause_for_good(api: &Api, cluster: &Object) -> Object {
    match api.edit(cluster, marks::pause_for_good).await {
        Ok(paused) => paused.unwrap_or_else(|| cluster.clone()),
        Err(error) => {
            warn!("{error}");
            cluster.clone()
        }
    }
}

//! Reads a side's Flux and Argo CD objects.

use std::sync::Arc;

use futures::future::join_all;

use super::{Denied, all_of};
use crate::api::{Api, Error};
use crate::check::gitops::Installed;
use crate::check::resumption::Address;
use crate::check::syncers::{APPLICATION_SETS, Syncer, Tool};

pub async fn installed(api: &Api) -> Result<Installed, Error> {
    let read = async {
        let listings = join_all(Tool::ALL.map(|tool| all_of(api, tool.resource(), None))).await;
        let mut installed = Installed::default();
        for (tool, listing) in Tool::ALL.into_iter().zip(listings) {
            let mut denied = Denied::default();
            let objects = denied.or_empty(listing)?.unwrap_or_default();
            installed.syncers.extend(objects.into_iter().map(|object| Syncer { tool, object }));
            if !denied.0.is_empty() {
                installed.hidden.push(tool);
            }
        }
        if installed.syncers.iter().any(|syncer| syncer.resuming_set(&[]).is_some()) {
            let sets = Denied::default().or_empty(all_of(api, APPLICATION_SETS, None).await)?;
            installed.application_sets = sets.unwrap_or_default();
        }
        Ok(installed)
    };
    api.common.recently("GitOps", read).await
}

/// `None` if it has gone. A journal can be forged, so its address must not lead to any other kind.
pub async fn syncer(api: &Api, Address { tool, kind, key }: &Address) -> Result<Option<Syncer>, Error> {
    if kind.resource() != tool.resource() {
        return Ok(None);
    }
    let found = api.get(&Arc::new(kind.clone()), key).await?;
    Ok(found.map(|object| Syncer { tool: *tool, object }))
}

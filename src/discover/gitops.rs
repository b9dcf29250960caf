//! Reads the Flux and Argo CD objects that claim something in the move.

use std::collections::BTreeSet;

use super::kinds;
use crate::api::{Api, Error, Fault};
use crate::check::gitops::{Claim, Tool};
use crate::model::Object;

/// The objects that the claims may mean. What cannot be read is left out.
pub async fn syncers(api: &Api, claims: &BTreeSet<Claim>) -> Result<Vec<Object>, Error> {
    let mut syncers = Vec::new();
    for tool in claims.iter().map(|claim| claim.tool).collect::<BTreeSet<Tool>>() {
        let Some(definition) = kinds::named(api, tool.resource()).await? else { continue };
        match api.list(&definition.kind, None, "").await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {}
            listed => syncers.extend(listed?),
        }
    }
    Ok(syncers)
}

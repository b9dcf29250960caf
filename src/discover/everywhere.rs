//! Lists a kind in every namespace, so that an object which cannot be read costs only its own.

use std::collections::BTreeMap;

use futures::future::join_all;

use crate::api::{Api, Error, Request};
use crate::model::Kind;

pub struct Everywhere<T> {
    /// One listing of all, or one for each namespace that could be read.
    pub listings: Vec<T>,
    pub failed: BTreeMap<String, Error>,
}

pub async fn list<T, F: Future<Output = Result<T, Error>>>(
    api: &Api,
    kind: &Kind,
    send: impl Fn(Request) -> F,
) -> Result<Everywhere<T>, Error> {
    let whole = Request::list(kind, None);
    match send(if kind.namespaced { whole.divisible() } else { whole }).await {
        Err(error) if kind.namespaced && error.fault.is_of_one_object() => {
            by_namespace(api, kind, send).await
        }
        listing => Ok(Everywhere { listings: vec![listing?], failed: BTreeMap::new() }),
    }
}

/// For when the listing of all has failed on one object.
pub async fn by_namespace<T, F: Future<Output = Result<T, Error>>>(
    api: &Api,
    kind: &Kind,
    send: impl Fn(Request) -> F,
) -> Result<Everywhere<T>, Error> {
    let mut all = Everywhere { listings: Vec::new(), failed: BTreeMap::new() };
    let namespace = Kind::namespace();
    let Ok(namespaces) = api.outlines(&namespace, Request::list(&namespace, None)).await else {
        // RBAC may hide them, and then only the webhook's return can help.
        all.listings.push(send(Request::list(kind, None)).await?);
        return Ok(all);
    };
    let listings =
        join_all(namespaces.iter().map(|each| send(Request::list(kind, Some(&each.key.name)).impatient())));
    for (each, listing) in namespaces.iter().zip(listings.await) {
        match listing {
            Err(error) if error.fault.is_of_one_object() => {
                all.failed.insert(each.key.name.clone(), error);
            }
            listing => all.listings.push(listing?),
        }
    }
    Ok(all)
}

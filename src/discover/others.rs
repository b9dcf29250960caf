//! Looks through the kinds that a move would not otherwise read, for what is tied to it.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use serde_json::Value;

use super::kinds::{self, Served};
use crate::api::{Api, Error, Fault, Request};
use crate::check::others::Others;
use crate::model::rules::Trait;
use crate::model::table::Table;
use crate::model::{Catalog, Kind, Object, Snapshot, capi, mentions};

pub async fn read(
    api: &Api,
    namespace: &str,
    served: &Served,
    catalog: &Catalog,
    table: &Table,
) -> Result<Others, Error> {
    let unread =
        served.kinds.iter().filter(|kind| catalog.definition(kind).is_none()).map(|kind| table.attach(kind));
    let is_ruled = |kind: &Kind| kind.is_ruled(Trait::Included) || kind.is_ruled(Trait::Left);
    let kinds: Vec<_> =
        unread.filter(|kind| kind.namespaced || (kind.is_custom() && !is_ruled(kind))).collect();
    let list = |kind| list(api, kind, namespace);
    let mut others = Others { unavailable: served.unavailable.clone(), ..Others::default() };
    for (kind, listing) in kinds.iter().zip(join_all(kinds.iter().map(list)).await) {
        match listing {
            Ok(objects) => others.objects.extend(objects),
            // Nothing in the namespace can own these, so the garbage collector is no danger to them.
            Err(_) if !kind.namespaced => others.unlisted.push(kind.resource()),
            Err(Error { fault: Fault::Forbidden(_), .. }) => others.hidden.push(kind.resource()),
            Err(error) if is_of_the_kind(&error) => others.failed.push(error.to_string()),
            Err(error) => return Err(error),
        }
    }
    Ok(Others { kinds, ..others })
}

/// A custom resource may name a moved object in any field, as a host names its consumer.
async fn list(api: &Api, kind: &Arc<Kind>, namespace: &str) -> Result<Vec<Object>, Error> {
    let request = Request::list(kind, Some(namespace)).impatient();
    if !kind.is_custom() {
        return api.outlines(kind, request).await;
    }
    let trimmed = |object: Object| object.with_metadata("managedFields", Value::Null);
    Ok(api.objects(kind, request).await?.into_iter().map(trimmed).collect())
}

/// The providers' objects in other namespaces that name something in this one, and the kinds that could not be read.
pub async fn neighbours(api: &Api, namespace: &str, catalog: &Catalog) -> (Vec<Object>, Vec<String>) {
    let names_ours = |object: &Object| {
        let is_ours = |given: Option<&str>, _: &str| given == Some(namespace);
        object.key.namespace != namespace
            && (object.links().iter().any(|link| link.key.namespace == namespace)
                || !mentions::of(&object.thawed(), &is_ours).is_empty())
    };
    let list = async |kind: &Arc<Kind>| {
        let request = Request::list(kind, None).divisible().impatient().muted();
        let mut objects = api.frozen_objects(kind, request).await.map_err(|_| kind.resource())?;
        objects.retain(names_ours);
        Ok::<_, String>(objects)
    };
    // Cluster API's own kinds reach into another namespace only for a class, and all Clusters are known.
    let is_providers = |kind: &&Arc<Kind>| {
        kind.namespaced && kind.is_custom() && kind.group != capi::CORE && !kind.is_ruled(Trait::MadeOnSight)
    };
    let (mut found, mut unread) = (Vec::new(), Vec::new());
    for listing in join_all(catalog.kinds().filter(is_providers).map(list)).await {
        match listing {
            Ok(objects) => found.extend(objects),
            Err(kind) => unread.push(kind),
        }
    }
    (found, unread)
}

/// For the follower, which watches only the kinds of `catalog`: the outlines of all other objects that one of
/// those owns, in any namespace. A kind that cannot be listed is passed over.
pub async fn owned(api: &Api, catalog: &Catalog) -> Result<Vec<Object>, Error> {
    let served = kinds::served(api).await?;
    let is_owned = |object: &Object| object.owners().any(|owner| catalog.kind_of(&owner.key("")).is_some());
    let list = async |kind: &Arc<Kind>| {
        let outlines = api.outlines(kind, Request::list(kind, None).divisible().impatient()).await;
        Vec::from_iter(outlines.into_iter().flatten().filter(is_owned))
    };
    Ok(join_all(served.kinds.iter().filter(|kind| catalog.definition(kind).is_none()).map(list))
        .await
        .concat())
}

/// The outlines of all objects in a namespace. The checks have named the kinds that cannot be listed.
pub async fn everything(api: &Api, namespace: &str, table: &Table) -> Result<Snapshot, Error> {
    let served = kinds::served(api).await?;
    let list = async |kind: &Arc<Kind>| {
        let request = Request::list(kind, Some(namespace)).impatient().muted();
        match api.outlines(&table.attach(kind), request).await {
            Err(Error { fault: Fault::Forbidden(_), .. }) => Ok(Vec::new()),
            Err(error) if is_of_the_kind(&error) => Ok(Vec::new()),
            listed => listed,
        }
    };
    let listings = try_join_all(served.kinds.iter().filter(|kind| kind.namespaced).map(list)).await?;
    Ok(listings.into_iter().flatten().collect())
}

/// Whether the API server has answered, and cannot list this kind.
fn is_of_the_kind(error: &Error) -> bool {
    matches!(error.fault, Fault::Unavailable(_) | Fault::NotServed | Fault::Rejected(_))
}

//! Looks, by metadata alone, through the kinds that a move would not otherwise read.

use std::sync::Arc;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::kinds::Served;
use crate::api::{Api, Error, Fault, Request};
use crate::check::others::Others;
use crate::model::table::Table;
use crate::model::{Catalog, Kind, Object};

#[derive(Deserialize, Serialize)]
struct Item {
    metadata: Metadata,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    uid: String,
    #[serde(default)]
    owner_references: Value,
}

pub async fn read(
    api: &Api,
    namespace: &str,
    served: &Served,
    catalog: &Catalog,
    table: &Table,
) -> Result<Others, Error> {
    let unread = served.kinds.iter().filter(|kind| kind.namespaced && catalog.definition(kind).is_none());
    let kinds: Vec<Arc<Kind>> = unread.map(|kind| table.attach(kind)).collect();
    let list = |kind: &Arc<Kind>| {
        api.pages::<Item>(Request::list(kind, Some(namespace)).metadata_only().impatient())
    };
    let mut others = Others { unavailable: served.unavailable.clone(), ..Others::default() };
    for (kind, listing) in kinds.iter().zip(join_all(kinds.iter().map(list)).await) {
        match listing {
            Ok(items) => others.objects.extend(items.iter().map(|item| Object::new(kind, json!(item)))),
            Err(Error { fault: Fault::Forbidden(_), .. }) => others.hidden.push(kind.resource()),
            Err(
                error @ Error { fault: Fault::Unavailable(_) | Fault::NotServed | Fault::Rejected(_), .. },
            ) => {
                others.failed.push(error.to_string());
            }
            Err(error) => return Err(error),
        }
    }
    Ok(others)
}

//! Looks, by metadata alone, through the kinds that a move would not otherwise read.

use std::sync::Arc;

use futures::future::join_all;

use super::kinds::Served;
use crate::api::{Api, Error, Fault, Freshness, Request};
use crate::check::others::Others;
use crate::model::table::Table;
use crate::model::{Catalog, Kind};

pub async fn read(
    api: &Api,
    namespace: &str,
    served: &Served,
    catalog: &Catalog,
    table: &Table,
) -> Result<Others, Error> {
    let unread = served.kinds.iter().filter(|kind| kind.namespaced && catalog.definition(kind).is_none());
    let kinds: Vec<Arc<Kind>> = unread.map(|kind| table.attach(kind)).collect();
    let list = |kind| api.outlines(kind, Request::list(kind, Some(namespace)).impatient(), Freshness::Exact);
    let mut others = Others { unavailable: served.unavailable.clone(), ..Others::default() };
    for (kind, listing) in kinds.iter().zip(join_all(kinds.iter().map(list)).await) {
        match listing {
            Ok(objects) => others.objects.extend(objects),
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

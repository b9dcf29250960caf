//! The last look at the source before exit code 0, which lets a script destroy it.

use anyhow::Result;
use futures::future::try_join_all;

use crate::api::{Api, Error, Request};
use crate::check::Check;
use crate::check::left_behind::{self, Of};
use crate::discover::Denied;
use crate::execute::Session;
use crate::model::capi::CLUSTER;
use crate::model::{Catalog, Object};
use crate::report::Outcome;

/// Names what is still in a namespace that has moved whole, or in any. Returns the outcome if a Cluster is.
pub async fn name_all(
    session: &Session,
    source: &Api,
    catalog: &Catalog,
    namespace: Option<&str>,
) -> Result<Option<Outcome>> {
    let kinds = catalog.kinds().filter(|kind| kind.namespaced && left_behind::is_providers(kind));
    let listings = kinds.map(async |kind| {
        let listed = source.outlines(kind, Request::list(kind, namespace)).await;
        // A user who may move some namespaces need not see the others' objects.
        let is_needed = namespace.is_some() || kind.is(CLUSTER);
        Ok::<_, Error>(if is_needed { listed? } else { Denied::default().or_empty(listed)? })
    });
    let (mut clusters, others): (Vec<_>, Vec<_>) =
        try_join_all(listings).await?.into_iter().flatten().partition(|object| object.is(CLUSTER));
    // To move one of those would be no remedy, and the census reports them.
    clusters.retain(|cluster| !session.outcomes.is_newcomer(cluster));
    if !clusters.is_empty() {
        let message = "was created on the source during the move, and is still there";
        return Ok(name_clusters(session, &clusters, message, "run the move again to take it too"));
    }
    let unnamed = others.iter().filter(|object| !session.outcomes.has_named(&object.key));
    session.recorder.findings(left_behind::strays(unnamed, Of::Move));
    Ok(None)
}

pub fn name_clusters(session: &Session, left: &[Object], message: &str, remedy: &str) -> Option<Outcome> {
    for cluster in left {
        session.recorder.finding(Check::LeftBehind.error(message, remedy).about(&cluster.key));
    }
    (!left.is_empty()).then_some(Outcome::Failed)
}

//! Finds the namespaces in which a run has left something: a journal, a lock or a fence.

use std::collections::BTreeSet;

use super::Denied;
use crate::api::{Api, Error};
use crate::check::fence;
use crate::journal::{Journal, lock};

#[derive(Default)]
pub struct Traces {
    /// The namespaces with a journal.
    pub journals: BTreeSet<String>,
    /// Those with only a lock or a fence, which a kill leaves just before or after the journal.
    pub leftovers: BTreeSet<String>,
}

/// With a `source`, the journals of moves from any other are passed over, and so are their locks and fences.
pub async fn traces(api: &Api, source: Option<&str>) -> Result<Traces, Error> {
    let (journals, locks, admission) = tokio::join!(
        Journal::namespaces(api),
        lock::namespaces(api),
        api.common.recently("admission", super::admission::read(api))
    );
    let journals = journals?;
    // A lock that RBAC hides runs out by itself, and holds up the next run for one term.
    let mut leftovers = Denied::default().or_empty(locks)?;
    for name in &admission?.fences {
        leftovers.extend(name.strip_prefix(fence::PREFIX).map(str::to_owned));
    }
    leftovers.retain(|namespace| !journals.contains_key(namespace));

    let mut traces = Traces { leftovers, ..Traces::default() };
    for (namespace, header) in journals {
        if source.is_none_or(|source| header.is_some_and(|header| header.source == source)) {
            traces.journals.insert(namespace);
        }
    }
    Ok(traces)
}

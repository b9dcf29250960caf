//! Carries out the end of a run: the phase, the shared objects, the fences and the journals.

use anyhow::Result;
use futures::future::try_join_all;

use super::context::{Context, Site};
use super::shared::{Breadth, Settlement};
use super::{dependents, gitops, namespaces};
use crate::model::Side;
use crate::protocol::ending::Ending;
use crate::protocol::{Header, Phase, Purpose};
use crate::sync::Locked;

/// Takes the shared objects where `ending` says.
pub async fn settle(cx: &Context<'_>, ending: Ending, breadth: Breadth) -> Result<()> {
    cx.drain().await;
    let phase = cx.header.phase;
    // In a take-over the source may have new objects under the old names.
    let is_settled = phase == Phase::TakingOver && cx.seen_source().is_some();
    if ending == Ending::Wait || cx.header.purpose == Purpose::Backup || is_settled {
        return Ok(());
    }
    let next = match ending {
        Ending::Forward if cx.header.purpose.restores() => Phase::TakingOver,
        Ending::Forward if !phase.has_moved() => Phase::Finishing,
        Ending::Back => Phase::Undoing,
        Ending::Forward | Ending::ForwardSoFar | Ending::BackSoFar | Ending::Wait => phase,
    };
    let (entered, settlement) = tokio::join!(enter(cx, next), Settlement::read(cx, ending, breadth));
    entered?;
    settlement?.carry_out().await?;
    if ending == Ending::Forward && cx.seen_target().is_some_and(|target| target.verifier.is_active()) {
        enter(cx, Phase::TakingOver).await?;
    }
    Ok(())
}

/// A new header would claim to know that no unit was committed, so a side without one gets none.
async fn enter(cx: &Context<'_>, phase: Phase) -> Result<()> {
    if phase == cx.header.phase {
        return Ok(());
    }
    for site in cx.sites() {
        if let Some(header) = site.journal.header() {
            site.journal.write_header(&Header { phase, ..header }).await?;
        }
    }
    Ok(())
}

/// While the journals stand, a side that is down can keep its fence for later.
pub async fn lower_fences_in_reach(cx: &Context<'_>) -> Result<()> {
    let sites = cx.sites().filter(|site| !site.api.client.is_down());
    try_join_all(sites.map(Site::lower_fence)).await.map(drop)
}

pub async fn erase(cx: &Context<'_>, ending: Ending) -> Result<()> {
    if ending.erases_journal() {
        gitops::settle(cx, ending == Ending::Forward).await?;
    }
    match ending {
        Ending::Forward => {
            // After a kill, only the records would say what has been deleted.
            try_join_all(cx.sites().map(dependents::free_orphans)).await?;
            // The records go before the headers, which say what became of them.
            let journals = async {
                try_join_all(cx.sites().map(|site| site.journal.erase_units())).await?;
                try_join_all(cx.sites().map(|site| site.journal.erase_header())).await
            };
            tokio::try_join!(journals, try_join_all(cx.sites().map(|site| site.fence.lower()))).map(drop)
        }
        Ending::Back => {
            try_join_all(cx.sites().map(Site::lower_fence)).await?;
            if let Some(target) = cx.seen_target() {
                leave(cx, &target.site).await?;
            }
            // It goes last, since only it knows of a namespace that was made before the target's journal.
            match cx.seen_source() {
                Some(source) => source.journal.erase().await,
                None => Ok(()),
            }
        }
        Ending::ForwardSoFar | Ending::BackSoFar | Ending::Wait => Ok(()),
    }
}

async fn leave(cx: &Context<'_>, target: &Site<'_>) -> Result<()> {
    target.journal.erase().await?;
    // With the source out of sight, the shared copies stay in them.
    if cx.seen_source().is_some() || cx.header.purpose.restores() {
        cx.session.locks.release(Side::Target).await;
        for name in &cx.header.created_namespaces {
            match &cx.session.neighbours {
                Some(neighbours) => neighbours.unneeded_namespaces.locked().extend([name.clone()]),
                None => namespaces::remove_if_empty(target.api, name).await?,
            }
        }
    }
    Ok(())
}

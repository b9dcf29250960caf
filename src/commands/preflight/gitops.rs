//! Reads what Flux and Argo CD have to do with a plan, on each side that a command has.

use anyhow::Result;
use futures::future::OptionFuture;

use crate::api::{Api, Fault};
use crate::check::gitops::{self, Installed, Pair};
use crate::check::resumption::PairRecord;
use crate::check::syncers::{self, Claims};
use crate::check::{Finding, rbac};
use crate::commands::fleet::Member;
use crate::discover;
use crate::execute::Session;
use crate::model::{Object, Side};
use crate::plan::Plan;
use crate::report::Event;

/// It also returns what the journal is to know.
pub async fn of_move(
    member: &Member<'_>,
    plan: &Plan,
    handed_over: &[Side],
) -> Result<(Vec<Finding>, Vec<PairRecord>)> {
    let claims = syncers::claims(plan.leaving());
    let (source, target) =
        tokio::try_join!(installed(member, Side::Source, &claims), installed(member, Side::Target, &claims))?;
    let (mut findings, mut records) = (Vec::new(), Vec::new());
    for pair in gitops::pairs(&claims, &source, &target) {
        findings.extend(pair.of_move([&source, &target], handed_over));
        records.extend(pair.record());
        if handed_over.contains(&Side::Target) {
            findings.extend(refused_changes(member, &pair).await?);
        } else {
            advise(&member.session, &pair);
        }
    }
    Ok((findings, records))
}

/// For a `retire`. The target's syncer is meant to be live by then.
pub async fn of_source(member: &Member<'_>, plan: &Plan) -> Result<Vec<Finding>> {
    let claims = syncers::claims(plan.units.iter().flat_map(|unit| &unit.members));
    let (source, target) = (installed(member, Side::Source, &claims).await?, Installed::default());
    let mut findings = Vec::new();
    for pair in gitops::pairs(&claims, &source, &target) {
        findings.extend(pair.of_move([&source, &target], &[Side::Target]));
        advise(&member.session, &pair);
    }
    Ok(findings)
}

pub async fn of_restore(member: &Member<'_>, plan: &Plan) -> Result<Vec<Finding>> {
    let claims = syncers::claims(plan.objects());
    let (source, target) = (Installed::default(), installed(member, Side::Target, &claims).await?);
    let mut findings = Vec::new();
    for pair in gitops::pairs(&claims, &source, &target) {
        findings.extend(pair.of_restore(&target));
        advise(&member.session, &pair);
    }
    Ok(findings)
}

/// A syncer that has failed for lack of CRDs creates its Clusters as soon as the providers are there.
pub async fn before_installing(
    session: &Session,
    source: Option<&Api>,
    target: &Api,
    clusters: &[Object],
) -> Result<()> {
    let claims = syncers::claims(clusters.iter());
    if claims.is_empty() {
        return Ok(());
    }
    let source =
        OptionFuture::from(source.map(discover::gitops::installed)).await.transpose()?.unwrap_or_default();
    let target = discover::gitops::installed(target).await?;
    for pair in gitops::pairs(&claims, &source, &target) {
        for finding in pair.of_target(&target) {
            session.tolerate(finding).inspect_err(|_| advise(session, &pair))?;
        }
    }
    Ok(())
}

async fn installed(member: &Member<'_>, side: Side, claims: &Claims<'_>) -> Result<Installed> {
    let api = if side == Side::Source { &member.connections.source } else { &member.connections.target };
    if claims.is_empty() {
        return Ok(Installed::default());
    }
    let installed = OptionFuture::from(api.as_deref().map(discover::gitops::installed)).await;
    Ok(installed.transpose()?.unwrap_or_default())
}

fn advise(session: &Session, pair: &Pair<'_>) {
    session.recorder.note(Event::Advised { topic: pair.claim.to_string(), advice: pair.suspensions() });
}

/// The resumption comes after the point of no return, so whether it may be written is found out now.
async fn refused_changes(member: &Member<'_>, pair: &Pair<'_>) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (api, syncers) in
        [(&member.connections.source, &pair.on_source), (&member.connections.target, &pair.on_target)]
    {
        let Some(api) = api else { continue };
        for syncer in syncers {
            match api.probe_edit(&syncer.object, &syncer.plain_suspension()).await {
                Err(error) if matches!(error.fault, Fault::Forbidden(_) | Fault::Rejected(_)) => {
                    findings.push(rbac::denial(error.to_string()).unskippable());
                }
                probed => drop(probed?),
            }
        }
    }
    Ok(findings)
}

//! `drill`: a held restore of harmless copies on a scratch cluster, compared and then removed.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::backup::Reading;
use super::preflight::{Aim, Prepared, Restoring};
use super::{Connections, Need, backup, parts, restore, store};
use crate::api::{Api, Fault};
use crate::backup::{Backup, Place, Saved, secrets};
use crate::check::{Check, Finding, drill};
use crate::discover;
use crate::execute::Session;
use crate::flags::{Drill, Options};
use crate::model::content::{self, compare, some_of};
use crate::model::{Object, marks};
use crate::plan::{Plan, Unit};
use crate::protocol::{Goal, Header, Purpose};
use crate::report::{CertificateReport, DrillReport, Outcome};

pub async fn drill(drill: &Drill, options: &Options, session: &Session) -> Result<Outcome> {
    let need = if drill.backup.is_some() { Need::IfNamed } else { Need::Always };
    let connections = &Connections::open(options, session, need).await?;
    let backup = match &drill.backup {
        Some(path) => store::read(options, session, &Place::new(path)).await?,
        None => {
            let (origin, objects) = backup::take(
                options,
                session,
                &Connections { target: None, ..connections.clone() },
                Reading::Running,
            )
            .await?;
            session.recorder.edit(|report| (report.plan, report.clusters) = (None, Vec::new()));
            let objects = objects.iter().map(|object| ("the source".into(), object.json().clone())).collect();
            Backup { origin: Some(origin), objects, newest_file: None, notes: Vec::new() }
        }
    };
    let saved = &store::open(session, backup, &restore::known_kinds(session, connections).await?)?;
    let place = drill.backup.as_ref().map(|path| path.display().to_string()).unwrap_or_default();
    session
        .recorder
        .edit(|report| report.backup.iter_mut().for_each(|backup| backup.place.clone_from(&place)));
    if let Some(finding) = session.until_stopped(unfit_scratch(saved, connections)).await? {
        session.recorder.finding(finding);
        return Ok(Outcome::Refused);
    }
    if saved.origin.is_none() {
        let message = "the backup has no manifest, so no checksum vouches for its Secrets";
        session.recorder.finding(Check::Backup.warning(message, "take it with `capi-move backup`"));
    }
    let parts = store::parts(options, saved)?;
    restore::unreached(options, saved, &parts)
        .into_iter()
        .for_each(|finding| session.recorder.finding(finding));
    let rehearse = async |part: &Connections| rehearse(drill, options, session, part, saved).await;
    parts::each(options, session, connections, parts, rehearse).await
}

async fn unfit_scratch(saved: &Saved, connections: &Connections) -> Result<Option<Finding>> {
    let (scratch, remedy) =
        (connections.target()?, "give --to a management cluster that is there for drills");
    let identity = discover::identity(scratch).await?;
    let mut sources = Vec::from_iter(saved.origin.as_ref().map(|origin| origin.source.clone()));
    if let Some(source) = &connections.source {
        sources.push(discover::identity(source).await?);
    }
    if sources.contains(&identity) {
        return Ok(Some(Check::Scratch.error("the scratch cluster is the source", remedy)));
    }
    // A paused Cluster may be production's all the same, so only a drill's own copy is harmless.
    let is_live = |cluster: &Object| {
        !cluster.annotation(marks::COPY).is_some_and(|origin| origin.starts_with("drill-"))
    };
    let live: Vec<_> = discover::clusters(scratch, None)
        .await?
        .into_iter()
        .flatten()
        .filter(is_live)
        .map(|c| c.key)
        .collect();
    Ok((!live.is_empty())
        .then(|| Check::Scratch.error(format!("the scratch cluster manages {}", some_of(live)), remedy)))
}

async fn rehearse(
    flags: &Drill,
    options: &Options,
    session: &Session,
    connections: &Connections,
    saved: &Saved,
) -> Result<Outcome> {
    let (real, findings) = restore::plan(saved, connections);
    let whole = harmless(&real);
    let aim = if options.dry_run { Aim::Check } else { Aim::Execute };
    let job = Restoring { saved, plan: &whole, purpose: Purpose::Drill, aim };
    let (target, header) = match job.prepare(options, session, connections, findings).await? {
        Prepared::Ready(target, header) => (target, *header),
        Prepared::Ended(outcome) => return Ok(outcome),
    };
    let (inert, acting) = split(&whole);
    let header = Header { holds_health_checks: false, ..header };
    let restorer = target.restorer(session, &connections.part.namespace, header, &inert);
    let started = Instant::now();
    let restored = restorer.run(Goal::Hold).await;
    let seconds = started.elapsed().as_secs_f64();
    let compared = async {
        // An object that the scratch cluster rejects is a difference, and is found to be missing.
        if let Err(error) = restored {
            session.recorder.finding(error.downcast::<Finding>()?);
        }
        let (scratch, uids) = (
            restorer.cx.target()?.site.view().await?,
            inert.objects().map(Object::uid).collect::<BTreeSet<_>>(),
        );
        for object in inert.objects() {
            session.recorder.verified(
                &object.key,
                Check::Restored,
                drill::differences(object, &scratch, &uids),
            );
        }
        if !target.survey.journal.is_empty() {
            try_join_all(acting.iter().map(|object| try_out(session, &target.survey.api, object))).await?;
        }
        Ok(())
    };
    let compared = session.until_stopped(compared).await;
    if !target.survey.journal.is_empty() {
        restorer.abort(target.survey.journal.units()).await.context("cannot remove what the drill made")?;
    }
    compared?;
    let certificates = check_certificates(flags, session, &real);
    session.recorder.edit(|report| {
        report.clusters.retain(|row| row.error.is_some());
        let summary: &mut DrillReport = report.drill.get_or_insert_default();
        summary.restore_seconds += seconds;
        summary.compared += inert.objects().count();
        summary.dry_run_only.extend(acting.into_iter().map(|object| object.key));
        summary.certificates.extend(certificates);
    });
    Ok(Outcome::Done)
}

/// With filler in the Secrets, and Clusters whose pause nothing of ours would ever lift.
fn harmless(plan: &Plan) -> Plan {
    let mut plan = plan.clone();
    let members = plan.units.iter_mut().flat_map(|unit| &mut unit.members);
    for object in members.chain(plan.shared.iter_mut().map(|shared| &mut shared.object)) {
        *object = secrets::filler(object);
        if marks::paused_by_us(object) {
            *object = object.patched(&marks::annotate(marks::PAUSED_FROM, ()));
        }
    }
    plan
}

/// The plan of what may be created, and the objects that may not.
fn split(whole: &Plan) -> (Plan, Vec<Object>) {
    let acting: Vec<_> = whole.objects().filter(|object| !drill::is_inert(object)).cloned().collect();
    let mut plan = whole.clone();
    plan.shared.retain(|shared| drill::is_inert(&shared.object));
    plan.units.iter_mut().for_each(|unit| unit.members.retain(drill::is_inert));
    // As owners they are then known, and not looked for on the scratch cluster.
    plan.staying.push(Unit { name: String::new(), members: acting.clone() });
    (plan, acting)
}

async fn try_out(session: &Session, scratch: &Api, object: &Object) -> Result<()> {
    let wanted = content::as_sent(object);
    let trouble = match scratch.probe_create(&wanted).await {
        Ok(stored) => Some(compare(&wanted, &stored).lost)
            .filter(|lost| !lost.is_empty())
            .map(|lost| format!("would differ at {}", some_of(lost))),
        Err(error) => match &error.fault {
            Fault::Rejected(reason) => Some(format!("would be rejected: {reason}")),
            Fault::AlreadyExists => None,
            _ => bail!(error),
        },
    };
    let remedy = "bring the scratch cluster's providers in line with the source's";
    let findings = trouble.map(|trouble| Check::Restored.error(trouble, remedy).about(&object.key));
    session.recorder.verified(&object.key, Check::Restored, findings.into_iter().collect());
    Ok(())
}

fn check_certificates(flags: &Drill, session: &Session, real: &Plan) -> Vec<CertificateReport> {
    let (horizon, now) =
        (SignedDuration::try_from(flags.expiry_warning).unwrap_or(SignedDuration::MAX), Timestamp::now());
    let mut reports = Vec::new();
    for secret in real.objects().filter(|object| object.key.is_secret()) {
        for found in secrets::certificates(secret) {
            let findings = Vec::from_iter(drill::certificate(&secret.key, &found, horizon, now));
            if !found.readable {
                findings.into_iter().for_each(|finding| session.recorder.finding(finding));
                continue;
            }
            session.recorder.verified(&secret.key, Check::Certificate, findings);
            let (not_after, key_matches, expires_soon) =
                (found.not_after, found.key_matches, drill::expires_within(&found, horizon, now));
            reports.push(CertificateReport {
                secret: secret.key.clone(),
                field: found.field,
                not_after,
                key_matches,
                expires_soon,
            });
        }
    }
    reports
}

//! `drill`: a held restore of harmless copies on a scratch cluster, compared and then removed.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::Instant;

use super::connections::connect;
use super::fleet::{Fleet, Member};
use super::namespace::{Preparation, Prepared};
use super::preflight::Restoring;
use super::snapshot::{self, Reading};
use super::{Connections, Need, restore, store};
use crate::api::{Api, Fault};
use crate::backup::{Place, Saved};
use crate::check::{Check, Finding, backups, drill, secrets};
use crate::discover;
use crate::execute::Session;
use crate::flags::{Drill, Options};
use crate::model::Side;
use crate::model::content::{self, compare, some_of};
use crate::model::{Key, Kind, Object, crd, marks};
use crate::plan::{Pins, Plan, explain};
use crate::protocol::namespace::{Aim, Job};
use crate::protocol::{Goal, Header};
use crate::report::{CertificateReport, DrillReport, Event, Outcome};
use crate::repository::last_current;
use crate::throwaway::{self, Throwaway};

const NEVER_PROVEN: [&str; 2] = [
    "the providers can reach your infrastructure with the saved credentials: no controller acted on the copies",
    "the saved Machines are still the clusters' Nodes: no workload cluster was contacted; `restore --dry-run --to FILE` checks that",
];
const NOT_PROVEN_LOCALLY: [&str; 2] = [
    "a real management cluster's webhooks, policies and provider versions accept the objects: none ran here",
    "a real restore takes this long: installing the providers and their take-over are not in the time",
];
const NOT_PROVEN_WITHOUT_CRDS: &str =
    "the objects fit their schemas: the backup has no CRD for some of its kinds";

pub async fn drill(drill: &Drill, options: &Options, session: &Session) -> Result<Outcome> {
    drill.report.iter().try_for_each(|path| ensure_writable(path))?;
    let is_live = drill.backup.is_none() && options.repository.repo.is_none();
    let mut connections =
        Connections::open(options, session, if is_live { Need::Always } else { Need::IfNamed }).await?;
    let mut vouched_for = None;
    let backup = if is_live {
        let source = Connections { target: None, ..connections.clone() };
        let taken = snapshot::take(options, session, &source, Reading::Running).await?;
        session.recorder.note(Event::SourceSampled);
        ensure!(taken.objects.iter().next().is_some(), snapshot::nothing_to_save());
        taken.into()
    } else if let Some(path) = &drill.backup {
        store::read(options, session, Some(Place::new(path))).await?
    } else {
        let repository = session.until_stopped(store::repository(options)).await?;
        let (chosen, backup) = store::read_generation(options, session, &repository, &[]).await?;
        if drill.max_age.is_some() {
            vouched_for =
                Some(session.until_stopped(last_current(&repository, &chosen.listed.generation)).await?);
        }
        backup
    };
    let mut saved = restore::open(session, &connections, backup).await?;
    if let Some(limit) = drill.max_age {
        let finding = drill::too_old(vouched_for.or(saved.time), limit, Timestamp::now());
        session.verified(&Key::new(("", "Backup"), "", "age"), Check::Backup, finding.into_iter().collect());
    }
    let is_partial = is_live && saved.origin.as_ref().is_some_and(|origin| !origin.gaps.is_empty());
    let mut not_proven = NEVER_PROVEN.to_vec();
    let mut servers = drill.local.then(Throwaway::start).transpose()?;
    if let Some(servers) = &mut servers {
        let api = connect(options, session, Side::Target, servers.endpoint()?).await?;
        let (crds, has_all) = crds_for(&mut saved);
        let namespaces: BTreeSet<_> =
            saved.objects.iter().map(|object| object.key.namespace.as_str()).collect();
        let namespaces = namespaces
            .into_iter()
            .chain(options.scope.to_namespace.as_deref())
            .filter(|name| !name.is_empty());
        session.until_stopped(servers.await_ready(&api)).await?;
        session.until_stopped(throwaway::furnish(&api, crds, namespaces)).await?;
        connections.target = Some(api);
        not_proven.extend(NOT_PROVEN_LOCALLY);
        if !has_all {
            not_proven.push(NOT_PROVEN_WITHOUT_CRDS);
        }
    }
    let outcome = rehearse_all(drill, options, session, &connections, &saved).await;
    session.recorder.note(Event::DrillEnded { is_local: drill.local, not_proven });
    if drill.local {
        // Whatever is left goes with the servers.
        session.ledger.disown_all();
    }
    outcome.map(|outcome| if is_partial { outcome.max(Outcome::Failed) } else { outcome })
}

/// So that a mistyped folder shows before the drill, and not after it.
fn ensure_writable(report: &Path) -> Result<()> {
    let opened = File::options().append(true).create(true).open(report);
    opened.map(drop).with_context(|| format!("cannot write the report to {}", report.display()))
}

/// One for each of the backup's own kinds, and whether it carried all of them. No provider runs beside them.
fn crds_for(saved: &mut Saved) -> (Vec<Value>, bool) {
    let mut crds = Vec::new();
    if let Some(origin) = &mut saved.origin {
        origin.providers.clear();
        crds = take(&mut origin.crds);
    }
    let lacks = |kind: &&Arc<Kind>| {
        kind.is_custom() && crds.iter().all(|crd| crd["metadata"]["name"] != kind.resource())
    };
    let made_up: Vec<_> = saved.catalog.kinds().filter(lacks).map(|kind| crd::schemaless(kind)).collect();
    let has_all = made_up.is_empty();
    crds.extend(made_up);
    (crds, has_all)
}

async fn rehearse_all(
    drill: &Drill,
    options: &Options,
    session: &Session,
    connections: &Connections,
    saved: &Saved,
) -> Result<Outcome> {
    if let Some(finding) = session.until_stopped(unfit_scratch(saved, connections)).await? {
        session.recorder.finding(finding);
        return Ok(Outcome::Refused);
    }
    if saved.origin.is_none() {
        let message = "the backup has no manifest, so no checksum vouches for its Secrets";
        session.recorder.finding(Check::Backup.warning(message, "take it with `capi-move backup`"));
    }
    let parts = store::parts(options, saved)?;
    session.recorder.findings(restore::unreached(options, saved, &parts));
    let gaps = saved.origin.iter().flat_map(|origin| &origin.gaps);
    for (key, finding) in
        gaps.filter_map(|gap| drill::gap(gap, options.scope.namespace(), &options.scope.cluster))
    {
        session.verified(&key, Check::Backup, vec![finding]);
    }
    let first_write = OnceCell::new();
    let fleet = Fleet::new(options, session, connections, parts)?;
    fleet.each(async |member| rehearse(drill, member, saved, &first_write).await).await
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
        .map(|c| c.key.clone())
        .collect();
    Ok((!live.is_empty())
        .then(|| Check::Scratch.error(format!("the scratch cluster manages {}", some_of(live)), remedy)))
}

async fn rehearse(
    flags: &Drill,
    member: &Member<'_>,
    saved: &Saved,
    first_write: &OnceCell<Instant>,
) -> Result<Outcome> {
    let (session, namespace) = (&member.session, member.namespace());
    let aim = if member.options.dry_run { Aim::Check } else { Aim::Execute };
    let mut preparation = Preparation::new(member.queue(aim).await?);
    let (real, lacks, mut offline) = restore::plan(saved, &member.connections);
    offline.extend(lacks.iter().map(|lack| lack.finding("the backup", backups::WHOLE)));
    let whole = harmless(&real);
    let mut work = Restoring { saved, plan: &whole, job: Job::Drill, standby: None, offline };
    let target = match (preparation.run(member, &mut work, aim).await?, &preparation.sides.target) {
        (Prepared::Ready, Some(target)) if aim == Aim::Execute => target,
        (Prepared::Ready | Prepared::Begun, _) => return Ok(Outcome::Done),
        (Prepared::Ended(outcome), _) => return Ok(outcome),
    };
    let (inert, acting) = drill::split(&whole);
    let header = Header { holds_health_checks: false, ..work.opening_header(member, target) };
    let restorer = target.restorer(session, namespace, header, &inert);
    let started = *first_write.get_or_init(Instant::now);
    let restored = restorer.run(Goal::Hold, preparation.ticket).await;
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
            session.verified(&object.key, Check::Restored, drill::differences(object, &scratch, &uids));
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
    let mut summary = DrillReport {
        restore_seconds: seconds,
        clusters: inert.clusters().count(),
        compared: inert.objects().count(),
        dry_run_only: acting.iter().map(|object| object.key.clone()).collect(),
        certificates: check_certificates(flags, session, &real),
        ..DrillReport::default()
    };
    if flags.report.is_some() {
        summary.graphs.push(explain::forest(
            &real.objects().cloned().collect(),
            &[],
            &real,
            &Pins::default(),
        ));
    }
    session.recorder.note(Event::Drilled { namespace: namespace.into(), summary });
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
    session.verified(&object.key, Check::Restored, findings.into_iter().collect());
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
                session.recorder.findings(findings);
                continue;
            }
            session.verified(&secret.key, Check::Certificate, findings);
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

//! `restore`: a move's checks and its target half, with a backup for the source.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;

use super::preflight::Restoring;
use super::{Connections, Need, parts, store};
use crate::api::Api;
use crate::backup::{Place, Saved};
use crate::check::{Check, Finding, backups, references, rollouts};
use crate::cli::args::Options;
use crate::discover::{self, kinds};
use crate::execute::{Restorer, Session};
use crate::journal::Purpose;
use crate::journal::proof::Proof;
use crate::model::Catalog;
use crate::model::content::some_of;
use crate::plan::Plan;
use crate::report::{Outcome, rounded};

pub async fn restore(place: &Place, hold: bool, options: &Options, session: &Session) -> Result<Outcome> {
    options.take_over.record.iter().try_for_each(|path| Proof::ensure_writable(path))?;
    let backup = store::read(options, session, place).await?;
    let connections = &Connections::open(options, session, Need::IfNamed).await?;
    let saved = &store::open(session, backup, &known_kinds(session, connections).await?)?;
    session
        .recorder
        .edit(|report| report.backup.iter_mut().for_each(|backup| backup.place = place.to_string()));
    let parts = store::parts(options, saved)?;
    let mut shared = vec![age(session, connections)];
    shared.extend(unreached(options, saved, &parts));

    let run = async |part: &Connections, only_check: bool| {
        let (plan, mut findings) = plan(saved, part);
        findings.extend(shared.iter().cloned());
        if let Some(source) = &part.source {
            let managed = session
                .until_stopped(async { Ok(old_source(source, &plan, &part.part.namespace).await) })
                .await?;
            findings
                .extend(managed.into_iter().map(|finding| if hold { finding.softened() } else { finding }));
        }
        let job = Restoring {
            saved,
            plan: &plan,
            purpose: Purpose::Restore,
            only_check: only_check || options.dry_run,
        };
        match job.prepare(options, session, part, findings).await? {
            Ok((target, header)) => {
                let restored =
                    Restorer::new(session, target.survey.end(), &part.part.namespace, header, &plan)
                        .run(hold)
                        .await?;
                Ok(if restored { Outcome::Done } else { Outcome::Failed })
            }
            Err(outcome) => Ok(outcome),
        }
    };
    if parts.len() > 1 && !options.dry_run {
        if parts::each(options, session, connections, parts.clone(), async |part| run(part, true).await)
            .await?
            == Outcome::Refused
        {
            return Ok(Outcome::Refused);
        }
        session.recorder.edit(|report| report.plan = None);
    }
    parts::each(options, session, connections, parts, async |part| run(part, false).await).await
}

/// clusterctl's backups do not describe their kinds, so the target's CRDs do.
pub(super) async fn known_kinds(session: &Session, connections: &Connections) -> Result<Catalog> {
    let Some(target) = &connections.target else { return Ok(Catalog::default()) };
    let read = async {
        discover::identity(target).await?;
        Ok(discover::Denied::default().or_empty(kinds::movable(target).await)?)
    };
    session.until_stopped(read).await
}

/// The plan for a part, and what can be found without a target.
pub(super) fn plan(saved: &Saved, connections: &Connections) -> (Plan, Vec<Finding>) {
    let (snapshot, mut plan, pins) = saved.plan(&connections.part.namespace, connections.part.chosen.clone());
    let files = Some(&saved.files).filter(|_| saved.origin.is_none());
    let rolling = rollouts::plan(&plan, Timestamp::now());
    let findings = [
        backups::gaps(&plan, &snapshot, files),
        backups::health(&plan),
        references::parted_units(&plan, &pins),
        rolling,
    ];
    plan.shared.iter_mut().for_each(|shared| shared.kept = None);
    (plan, findings.concat())
}

fn age(session: &Session, connections: &Connections) -> Finding {
    let age = session.recorder.edit(|report| report.backup.as_ref()?.age_seconds);
    let age = age.map_or("of unknown age".into(), |seconds| format!("{} old", rounded(seconds)));
    let message = format!(
        "the backup is {age}: Machines made since are unknown to it, and those deleted since will be replaced"
    );
    let remedy = match connections.source {
        Some(_) => "restore with --hold, and compare the Machines with the servers before you activate",
        None => {
            "make sure that the old management cluster is gone or paused; --hold lets you look before anything runs"
        }
    };
    Check::Backup.warning(message, remedy)
}

/// The objects that a restore of the whole backup would not take.
fn unreached(options: &Options, saved: &Saved, parts: &[parts::Part]) -> Option<Finding> {
    if options.scope.is_narrowed() || options.scope.namespace().is_some() {
        return None;
    }
    let mut keys: BTreeSet<_> = saved.objects.iter().map(|object| &object.key).collect();
    for part in parts {
        for object in saved.plan(&part.namespace, None).1.objects() {
            keys.remove(&object.key);
        }
    }
    let message =
        format!("nothing in the backup owns or refers to {}, which is not restored", some_of(&keys));
    (!keys.is_empty()).then(|| Check::LeftBehind.warning(message, "apply it by hand, if it is wanted"))
}

async fn old_source(source: &Api, plan: &Plan, namespace: &str) -> Vec<Finding> {
    match discover::clusters(source, Some(namespace)).await {
        Ok(clusters) => backups::two_managers(plan, &clusters.unwrap_or_default()),
        Err(error) => {
            let message = format!("cannot tell whether the old source still manages these Clusters: {error}");
            vec![Check::TwoManagers.error(message, "if it is gone for good, leave out --from")]
        }
    }
}

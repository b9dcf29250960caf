//! `restore`: a move's checks and its target half, with a backup for the source.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::FutureExt;
use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use tracing::info;

use super::preflight::{Aim, Prepared, Restoring};
use super::{Connections, Need, parts, store};
use crate::api::Api;
use crate::backup::Saved;
use crate::check::{Check, Finding, backups, references, rollouts};
use crate::discover::{self, kinds};
use crate::execute::Session;
use crate::flags::{Options, Restore};
use crate::journal::Journal;
use crate::model::content::some_of;
use crate::model::{Catalog, Kind, Object};
use crate::plan::Plan;
use crate::protocol::ending::Units;
use crate::protocol::{Goal, Purpose};
use crate::record_file::RecordFile;
use crate::report::{Outcome, rounded};

pub async fn restore(flags: &Restore, options: &Options, session: &Session) -> Result<Outcome> {
    let Restore { ref place, hold } = *flags;
    options.take_over.record.iter().try_for_each(|path| RecordFile::ensure_writable(path))?;
    let backup = store::read(options, session, place).await?;
    let connections = &Connections::open(options, session, Need::IfNamed).await?;
    let saved = &store::open(session, backup, &known_kinds(session, connections).await?)?;
    session
        .recorder
        .edit(|report| report.backup.iter_mut().for_each(|backup| backup.place = place.to_string()));
    let parts = store::parts(options, saved)?;
    let mut general = vec![age(session, connections)];
    general.extend(unreached(options, saved, &parts));
    let earlier = &session.until_stopped(Earlier::read(options, connections, saved, &parts)).await?;

    let run = async |part: &Connections, pass: Pass| {
        let (plan, findings) = plan(saved, part);
        if earlier.has_finished(part, &plan).await? {
            info!("namespace {} is on the target already, and is taken to be restored", part.part.namespace);
            return Ok(Outcome::Done);
        }
        let findings = findings.into_iter().map(|finding| unless_on_target(finding, part, options));
        let mut findings = session.until_stopped(try_join_all(findings)).await?;
        findings.extend(general.iter().cloned());
        let mut managed = backups::two_managers(&plan, &earlier.originals);
        if let Some(source) = &part.source {
            managed.extend(
                session.until_stopped(old_source(source, &plan, &part.part.namespace).map(Ok)).await?,
            );
        }
        findings.extend(managed.into_iter().map(|finding| if hold { finding.softened() } else { finding }));
        if options.scope.is_narrowed() || options.scope.namespace().is_some() {
            findings.extend(references::split_pools(
                &saved.plan(&part.part.namespace, part.part.chosen.clone()).1,
                saved.objects.iter(),
            ));
        }
        let job = Restoring {
            saved,
            plan: &plan,
            purpose: Purpose::Restore,
            aim: if pass == Pass::Check { Aim::Check } else { Aim::Execute },
        };
        match job.prepare(options, session, part, findings).await? {
            Prepared::Ready(target, header) => {
                let goal = if pass == Pass::Hold { Goal::Hold } else { Goal::Finish };
                let restored =
                    target.restorer(session, &part.part.namespace, *header, &plan).run(goal).await?;
                Ok(if restored == Units::AtRest { Outcome::Done } else { Outcome::Failed })
            }
            Prepared::Ended(outcome) => Ok(outcome),
        }
    };
    // Namespaces may share a pool, so all of them are there before any runs.
    let passes: &[Pass] = match (options.dry_run, parts.len(), hold) {
        (true, ..) => &[Pass::Check],
        (_, 1, true) => &[Pass::Hold],
        (_, 1, false) => &[Pass::Activate],
        (_, _, true) => &[Pass::Check, Pass::Hold],
        (_, _, false) => &[Pass::Check, Pass::Hold, Pass::Activate],
    };
    for &pass in passes {
        session.recorder.edit(|report| report.plan = None);
        let outcome =
            parts::each(options, session, connections, parts.clone(), async |part| run(part, pass).await)
                .await;
        if !matches!(outcome, Ok(Outcome::Done)) || session.has_stopped_midway() {
            return outcome;
        }
    }
    Ok(Outcome::Done)
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Check,
    Hold,
    Activate,
}

/// What the target had when this run began.
#[derive(Default)]
struct Earlier {
    /// Some namespace had this restore's journal, so others may be finished.
    is_resumed: bool,
    /// The very Clusters of the backup, which --to-namespace would not collide with.
    originals: Vec<Object>,
}

impl Earlier {
    async fn read(
        options: &Options,
        connections: &Connections,
        saved: &Saved,
        parts: &[parts::Part],
    ) -> Result<Self> {
        let mut earlier = Self::default();
        let Some(target) = &connections.target else { return Ok(earlier) };
        if parts.len() > 1 {
            let identity = format!("{}-{}", Purpose::Restore, saved.identity());
            earlier.is_resumed = !Journal::namespaces(target, Some(&identity)).await?.is_empty();
        }
        for part in parts
            .iter()
            .filter(|part| options.scope.to_namespace.as_ref().is_some_and(|to| to != &part.namespace))
        {
            let is_original =
                |found: &Object| saved.objects.get(&found.key).is_some_and(|own| own.uid() == found.uid());
            earlier.originals.extend(
                discover::clusters(target, Some(&part.namespace))
                    .await?
                    .into_iter()
                    .flatten()
                    .filter(is_original),
            );
        }
        Ok(earlier)
    }

    async fn has_finished(&self, connections: &Connections, plan: &Plan) -> Result<bool> {
        let namespace = &connections.part.namespace;
        let Some(target) = connections.target.as_ref().filter(|_| self.is_resumed && !plan.units.is_empty())
        else {
            return Ok(false);
        };
        let (journal, clusters) = tokio::try_join!(
            Journal::stored(target, namespace),
            discover::clusters(target, Some(namespace))
        )?;
        Ok(journal.is_empty()
            && plan.clusters().all(|own| clusters.iter().flatten().any(|found| found.key == own.key)))
    }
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

/// A Secret that the backup lacks stops no restore once the operator has put it on the target.
async fn unless_on_target(finding: Finding, connections: &Connections, options: &Options) -> Result<Finding> {
    let Some(secret) = backups::lacking_secret(&finding) else { return Ok(finding) };
    if let Some(target) = &connections.target {
        let found = discover::Denied::default().or_empty(target.get(&Kind::secret(), secret).await)?;
        if found.is_some_and(|found| !found.is_terminating()) {
            return Ok(backups::supplied(secret));
        }
    }
    let renamed =
        options.scope.to_namespace.as_ref().filter(|_| secret.namespace == connections.part.namespace);
    Ok(backups::to_be_supplied(&finding, renamed.unwrap_or(&secret.namespace)))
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
pub(super) fn unreached(options: &Options, saved: &Saved, parts: &[parts::Part]) -> Option<Finding> {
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

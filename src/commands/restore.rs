//! `restore`: a move's checks and its target half, with a backup for the source.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use tracing::info;

use super::parts::Part;
use super::preflight::{Aim, Prepared, Restoring};
use super::{Connections, Need, nodes, parts, store};
use crate::api::Api;
use crate::backup::Saved;
use crate::check::baseline::Baseline;
use crate::check::nodes::Allocations;
use crate::check::stocks::{self, Stocks};
use crate::check::{Check, Finding, backups, hosts, provider_ids, references, rollouts};
use crate::discover::{self, kinds};
use crate::execute::Session;
use crate::execute::nodes::Stakes;
use crate::flags::{Options, Restore};
use crate::journal::Journal;
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::{Catalog, Key, Kind, Object};
use crate::plan::Plan;
use crate::protocol::ending::{Standing, Units};
use crate::protocol::{Goal, Purpose};
use crate::record_file::RecordFile;
use crate::report::{Outcome, rounded};
use crate::sync::Locked;

pub async fn restore(flags: &Restore, options: &Options, session: &Session) -> Result<Outcome> {
    options.take_over.record.iter().try_for_each(|path| RecordFile::ensure_writable(path))?;
    let backup = store::read(options, session, flags.place.clone()).await?;
    let connections = &Connections::open(options, session, Need::IfNamed).await?;
    let saved = &store::open(session, backup, &known_kinds(session, connections).await?)?;
    let parts = store::parts(options, saved)?;
    let mut general = vec![age(session, connections)];
    general.extend(unreached(options, saved, &parts));
    let earlier = session.until_stopped(Earlier::read(options, connections, saved, &parts)).await?;
    let waiting =
        session.until_stopped(rivals_of_stale(options, session, connections, saved, &parts)).await?;
    let restore =
        Restorer { options, saved, general, waiting, earlier, hold: flags.hold, is_several: parts.len() > 1 };
    if restore.is_several && !options.dry_run {
        return restore.several(session, connections, parts).await;
    }
    let pass = match (options.dry_run, flags.hold) {
        (true, _) => Pass::Check,
        (false, true) => Pass::Hold,
        (false, false) => Pass::Activate,
    };
    let run = async |session: &Session, part: &Connections| restore.run(session, part, pass).await;
    parts::side_by_side(options, session, connections, parts, run).await
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Check,
    Hold,
    Activate,
}

struct Restorer<'a> {
    options: &'a Options,
    saved: &'a Saved,
    /// About the backup as a whole.
    general: Vec<Finding>,
    /// About the Clusters that must not run until another has been put right.
    waiting: Vec<Finding>,
    earlier: Earlier,
    hold: bool,
    is_several: bool,
}

impl Restorer<'_> {
    /// Namespaces may share a pool, so all of them are there before any runs. From the first write on,
    /// one that fails stops only those that share a pool with it.
    async fn several(
        &self,
        session: &Session,
        connections: &Connections,
        mut parts: Vec<Part>,
    ) -> Result<Outcome> {
        let options = self.options;
        if !self.earlier.is_resumed {
            let check =
                async |session: &Session, part: &Connections| self.run(session, part, Pass::Check).await;
            match parts::side_by_side(options, session, connections, parts.clone(), check).await? {
                Outcome::Done => session.recorder.edit(|report| report.plan = None),
                refused => return Ok(refused),
            }
        }
        let failed = Mutex::new(Vec::new());
        let hold = async |session: &Session, part: &Connections| {
            let held = self.run(session, part, Pass::Hold).await;
            let held = held.inspect_err(|error| session.recorder.error(error)).unwrap_or(Outcome::Failed);
            failed.locked().extend((held != Outcome::Done).then(|| part.part.clone()));
            Ok(held)
        };
        let held = parts::side_by_side(options, session, connections, parts.clone(), hold).await?;
        let failed = std::mem::take(&mut *failed.locked());
        if self.hold {
            return Ok(held);
        }
        let plan_of = |part: &Part| self.saved.plan(&part.namespace, part.chosen.clone()).1;
        let failed: Vec<_> = failed.iter().map(|part| (part.namespace.as_str(), plan_of(part))).collect();
        parts.retain(|part| {
            let mut others = failed.iter().filter(|(namespace, _)| *namespace != part.namespace).peekable();
            let own = others.peek().map(|_| plan_of(part)).unwrap_or_default();
            let shared =
                others.find_map(|(other, plan)| backups::shared_pool((&part.namespace, &own), (other, plan)));
            let Some(finding) = shared else { return true };
            session.recorder.finding(finding);
            session.ledger.conclude(&part.namespace, Standing::Unfinished);
            false
        });
        if !session.has_failed_enough() {
            // What has failed is tried again, and may pass.
            session.recorder.forget_failures();
        }
        let activate =
            async |session: &Session, part: &Connections| self.run(session, part, Pass::Activate).await;
        // The report keeps the plan that it has.
        let plan = session.recorder.take_plan();
        let activated = parts::side_by_side(options, session, connections, parts, activate).await;
        session.recorder.edit(|report| report.plan = plan);
        activated
    }

    async fn run(&self, session: &Session, part: &Connections, pass: Pass) -> Result<Outcome> {
        let (options, namespace) = (self.options, &part.part.namespace);
        if pass != Pass::Check {
            session.await_opening().await?;
        }
        let checking = session.until_stopped(session.scheduler.check()).await?;
        let (plan, findings) = plan(self.saved, part);
        if self.earlier.has_finished(part, &plan).await? {
            info!("namespace {namespace} is on the target already, and is taken to be restored");
            return Ok(Outcome::Done);
        }
        let findings = session.until_stopped(self.findings(part, &plan, findings)).await?;
        let aim = if pass == Pass::Check { Aim::Check } else { Aim::Execute };
        let awaits_take_over = pass == Pass::Activate || self.hold;
        let job =
            Restoring { saved: self.saved, plan: &plan, purpose: Purpose::Restore, aim, awaits_take_over };
        let prepared = job.prepare(options, session, part, findings, Some(checking)).await?;
        let gaps = self.saved.origin.as_ref().map_or(&[][..], |origin| &origin.gaps);
        // With no target, a dry run is about the backup alone.
        let weigh = |doubt: Finding| match self.hold || part.target.is_none() {
            true => doubt.softened(),
            false => doubt.unless_skipped(&session.settings.skipped),
        };
        let is_ours = |doubt: &&Finding| plan.clusters().any(|own| doubt.object.as_ref() == Some(&own.key));
        let waiting = self.waiting.iter().filter(is_ours).cloned();
        let doubts: Vec<_> =
            backups::may_have_moved(&plan, gaps).into_iter().chain(waiting).map(weigh).collect();
        let outcome = match prepared {
            Prepared::Ready(target, header) => {
                let goal = if pass == Pass::Hold { Goal::Hold } else { Goal::Finish };
                let mut driver = target.restorer(session, namespace, *header, &plan);
                (driver.cx.is_one_of_several, driver.cx.doubts) = (self.is_several, doubts.clone());
                driver.cx.allocations = Allocations::of(&plan);
                let restored = driver.run(goal).await?;
                if restored == Units::AtRest { Outcome::Done } else { Outcome::Failed }
            }
            Prepared::Ended(outcome) => outcome,
        };
        // An activation looks at each Cluster as its last step before the unpause.
        let has_held = self.hold && pass == Pass::Hold && outcome != Outcome::Refused;
        if !options.dry_run && !has_held {
            return Ok(outcome);
        }
        let matches = session.until_stopped(self.matches_nodes(session, part, &plan)).await?;
        let may_run = matches && !doubts.iter().any(Finding::blocks);
        doubts.into_iter().for_each(|doubt| session.recorder.finding(doubt));
        Ok(if may_run { outcome } else { outcome.max(Outcome::Refused) })
    }

    /// All that can be found without the target's own checks. `offline` came with the plan.
    async fn findings(&self, part: &Connections, plan: &Plan, offline: Vec<Finding>) -> Result<Vec<Finding>> {
        let (Part { namespace, chosen, .. }, scope) = (&part.part, &self.options.scope);
        let offline = offline.into_iter().map(|finding| unless_on_target(finding, part, self.options));
        let mut findings = try_join_all(offline).await?;
        findings.extend(self.general.iter().cloned().chain(provider_ids::with_uids(plan)));
        let mut managed = backups::two_managers(plan, &self.earlier.originals);
        if let Some(source) = &part.source {
            managed.extend(old_source(source, plan, namespace).await);
        }
        findings
            .extend(managed.into_iter().map(|finding| if self.hold { finding.softened() } else { finding }));
        if scope.is_narrowed() || scope.namespace().is_some() {
            let whole = self.saved.plan(namespace, chosen.clone()).1;
            findings.extend(references::split_pools(&whole, self.saved.objects.iter()));
        }
        Ok(findings)
    }

    /// A held Cluster is taken from the target, since its operator may have put it right.
    async fn matches_nodes(&self, session: &Session, part: &Connections, saved: &Plan) -> Result<bool> {
        let (namespace, baselines) = (&part.part.namespace, Baseline::all_of(saved));
        let held = nodes::restored(session, part.target.as_ref(), namespace, &baselines).await?;
        // What was being deleted comes back alive.
        let mut saved = saved.clone();
        let members = saved.units.iter_mut().flat_map(|unit| &mut unit.members);
        for member in members.filter(|member| member.is_terminating()) {
            *member = member.with_metadata("deletionTimestamp", ());
        }
        let stakes = if self.hold { Stakes::StaysPaused } else { Stakes::Running };
        Ok(nodes::compare(self.options, session, &baselines, &[&held, &saved], stakes).await)
    }
}

/// Looks at the Nodes of all Clusters that share hosts or a pool, whether or not they were chosen.
async fn rivals_of_stale(
    options: &Options,
    session: &Session,
    connections: &Connections,
    saved: &Saved,
    parts: &[Part],
) -> Result<Vec<Finding>> {
    if !saved.objects.iter().any(Allocations::shows_in) {
        return Ok(Vec::new());
    }
    if let [only] = parts {
        connections.at(only.clone(), options, session)?;
    }
    let plans: Vec<_> =
        parts.iter().map(|part| (&part.namespace, saved.plan(&part.namespace, None).1)).collect();
    let mut stocks = Stocks::default();
    for unit in plans.iter().flat_map(|(_, plan)| &plan.units) {
        stocks.add(unit, &saved.objects);
    }
    let mut findings = Vec::new();
    for (namespace, plan) in &plans {
        let mut baselines = Baseline::all_of(plan);
        baselines.retain(|own| !stocks.rivals_of(&Key::new(CLUSTER, namespace, &own.cluster)).is_empty());
        if baselines.is_empty() {
            continue;
        }
        let held = nodes::restored(session, connections.target.as_ref(), namespace, &baselines).await?;
        for stale in nodes::with_unknown_servers(options, session, &baselines, &[&held, plan]).await {
            findings
                .extend(stocks.rivals_of(&stale).into_iter().map(|rival| stocks::waits_for(rival, &stale)));
        }
    }
    Ok(findings)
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
        parts: &[Part],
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
    let expiring = plan.units.iter().flat_map(|unit| rollouts::expiring_certificates(unit, Timestamp::now()));
    let findings = [
        backups::gaps(&plan, &snapshot, files),
        backups::health(&plan),
        hosts::lost_states(plan.objects()),
        references::parted_units(&plan, &pins),
        rollouts::classes(&plan),
        expiring.collect(),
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
        "the backup is {age}: Machines made since are unknown to it, and other changes since are lost"
    );
    let remedy = match connections.source {
        Some(_) => "restore with --hold to look before anything runs",
        None => {
            "make sure that the old management cluster is gone or paused; --hold lets you look before anything runs"
        }
    };
    Check::Backup.warning(message, remedy)
}

/// The objects that a restore of the whole backup would not take.
pub(super) fn unreached(options: &Options, saved: &Saved, parts: &[Part]) -> Option<Finding> {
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

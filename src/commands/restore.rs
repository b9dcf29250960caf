//! `restore`: a move's checks and its target half, with a backup for the source.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::FutureExt;
use futures::future::OptionFuture;
use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use super::census::Census;
use super::fleet::{Fleet, Member};
use super::namespace::{Preparation, Prepared};
use super::parts::Part;
use super::preflight::{Restoring, gitops};
use super::rivals::{claimant_of, known_managers, other_managers, rivals_of_stale, wanted};
use super::{Connections, Need, init, later, mend, nodes, standby, store};
use crate::api::Api;
use crate::backup::{Backup, Saved};
use crate::check::backups::Later;
use crate::check::baseline::Baseline;
use crate::check::nodes::Allocations;
use crate::check::wholeness::{self, Lack};
use crate::check::{Check, Finding, backups, left_behind, provider_ids, references, rollouts, ties};
use crate::discover::{self, kinds};
use crate::execute::nodes::Stakes;
use crate::execute::{Session, Tasks};
use crate::flags::{Options, Restore};
use crate::journal::Journal;
use crate::model::capi::CLUSTER;
use crate::model::content::some_of;
use crate::model::{Catalog, Key, Kind, Object};
use crate::plan::Plan;
use crate::protocol::ending::{Standing, Units};
use crate::protocol::namespace::{Aim, Job};
use crate::protocol::{Goal, Header, Purpose};
use crate::record_file::RecordFile;
use crate::report::{self, Event, Outcome, rounded};
use crate::repository::{Claimant, last_current};

pub async fn restore(flags: &Restore, options: &Options, session: &Session) -> Result<Outcome> {
    if flags.follow {
        return standby::follow(flags, options, session).await;
    }
    if flags.missing || !flags.only.is_empty() {
        return mend::mend(flags, options, session).await;
    }
    options.take_over.record.iter().try_for_each(|path| RecordFile::ensure_writable(path))?;
    let single =
        OptionFuture::from(flags.place.clone().map(|place| store::read(options, session, Some(place))));
    let single = single.await.transpose()?;
    let connections = &Connections::open(options, session, Need::IfNamed).await?;
    let (manager, begun) = session.until_stopped(begun(options, connections)).await?;
    let (repository, mut claimant);
    let (backup, chosen) = match single {
        Some(backup) => {
            claimant = None;
            (backup, None)
        }
        None => {
            repository = session.until_stopped(store::repository(options)).await?;
            claimant = manager.map(|manager| claimant_of(&repository, manager, &begun));
            // The watch for the old follower begins now. If it fails, it fails again where that counts.
            if let Some(claimant) = &mut claimant {
                let _ = session.until_stopped(claimant.pulse.look()).await;
            }
            // A standby may be behind, so a failover does not go by its generation.
            let editions =
                begun.iter().filter(|header| !header.follows()).filter_map(|header| header.backup.as_ref());
            let (chosen, backup) =
                store::read_generation(options, session, &repository, &Vec::from_iter(editions)).await?;
            (backup, Some((&repository, chosen)))
        }
    };
    if options.init_command.is_some() && !options.dry_run && begun.is_empty() {
        session.until_stopped(install(options, session, connections.target()?, &backup)).await?;
    }
    let saved = &open(session, connections, backup).await?;
    let kinds: BTreeSet<_> = saved.objects.iter().map(|object| &object.kind).collect();
    session.table.ensure_rows_fit(&Vec::from_iter(kinds))?;
    let later = match (&flags.place, &chosen) {
        (Some(place), _) => later::neighbours(options, session, place, saved).await,
        (None, Some((repository, chosen))) => {
            session.until_stopped(later::generations(options, session, repository, &chosen.later)).await?
        }
        (None, None) => Vec::new(),
    };
    let parts = store::parts(options, saved)?;
    let current =
        chosen.as_ref().map(|(repository, chosen)| last_current(repository, &chosen.listed.generation));
    let current = session.until_stopped(OptionFuture::from(current).map(Ok)).await?.and_then(Result::ok);
    let mut general = vec![age(saved, current, connections)];
    general.extend(unreached(options, saved, &parts));
    let mut managers = session.until_stopped(other_managers(options, connections, saved, &parts)).await?;
    if let Some(claimant) = &claimant {
        let known = known_managers(claimant, session, wanted(options, saved, &parts), flags.hold);
        managers.extend(session.until_stopped(known.map(Ok)).await?);
    }
    let waiting =
        session.until_stopped(rivals_of_stale(options, session, connections, saved, &parts)).await?;
    let is_several = parts.len() > 1;
    let is_ours = |header: &Header| {
        header.source == saved.identity(Purpose::Restore, header.standby.is_some())
            && header.other_backup(saved.edition.as_ref()).is_none()
    };
    // A failover that has not begun finds every namespace as its standby has left it.
    let is_untouched_standby = begun.len() >= parts.len() && begun.iter().all(Header::follows);
    let is_resumed = is_several && begun.iter().any(is_ours) && !is_untouched_standby;
    let restore = Restorer {
        options,
        saved,
        claimant: claimant.as_ref(),
        later,
        general,
        managers,
        waiting,
        is_resumed,
        hold: flags.hold,
        is_several,
    };
    let fleet = Fleet::new(options, session, connections, parts.clone())?;
    let outcome = if options.dry_run {
        fleet.each(async |member| restore.run(member, Pass::Check).await).await?
    } else if is_several {
        restore.several(session, &fleet).await?
    } else {
        let pass = if flags.hold { Pass::Hold } else { Pass::Activate };
        fleet.each(async |member| restore.run(member, pass).await).await?
    };
    // The next try is to take the latest generation, as the standby does.
    if outcome == Outcome::Refused && is_untouched_standby && options.repository.generation.is_none() {
        session.edit_command_line(|line| line.without(&["generation"]));
    }
    if let Some((repository, chosen)) = &chosen {
        let search = later::name_matching(options, session, repository, &chosen.listed.generation, saved);
        session.until_stopped(search).await.unwrap_or_else(|error| warn!("{error:#}"));
    }
    // With the skip, the old source may be named and silent.
    if outcome == Outcome::Done && !options.dry_run && !flags.hold && !session.skips(Check::TwoManagers) {
        Census::new(options, session, connections).of_parts(&parts).take().await?;
    }
    Ok(outcome)
}

/// It comes before the backup is opened, since one of clusterctl's needs the target's CRDs for that.
async fn install(options: &Options, session: &Session, target: &Api, backup: &Backup) -> Result<()> {
    let kind = Kind::new(&format!("{}/v1beta2", CLUSTER.0), CLUSTER.1, "clusters");
    let clusters = backup.objects.iter().filter(|(_, json)| json["kind"] == CLUSTER.1);
    let clusters: Vec<_> = clusters.map(|(_, json)| Object::new(&kind, json.clone())).collect();
    gitops::before_installing(session, None, target, &clusters).await?;
    let providers = backup.origin.as_ref().map_or(&[][..], |origin| &origin.providers);
    init::run_command(options, providers, None).await?;
    init::await_providers(options, session, target).await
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
    claimant: Option<&'a Claimant<'a>>,
    later: Vec<Later>,
    /// About the backup as a whole.
    general: Vec<Finding>,
    /// About the Clusters that must not run until another has been put right.
    waiting: Vec<Finding>,
    /// About the Clusters that are managed already.
    managers: Vec<Finding>,
    /// Some namespace had this restore's journal, so others may be finished.
    is_resumed: bool,
    hold: bool,
    is_several: bool,
}

impl Restorer<'_> {
    /// Namespaces may share a pool, so all of them are there before any runs. From the first write on,
    /// one that fails stops only those that share a pool with it.
    async fn several(&self, session: &Session, fleet: &Fleet<'_>) -> Result<Outcome> {
        if !self.is_resumed {
            let checked = fleet.each(async |member| self.run(member, Pass::Check).await).await?;
            if checked != Outcome::Done {
                return Ok(checked);
            }
        }
        let (mut tasks, mut holds) = (Tasks::default(), Vec::new());
        for member in &fleet.members {
            holds.push(member.add_to(&mut tasks, async || self.run(member, Pass::Hold).await));
        }
        let held = fleet.run(tasks).await?;
        if self.hold || session.stop.is_cancelled() {
            return held.worst();
        }
        let mut failed = Vec::new();
        for (member, hold) in fleet.members.iter().zip(holds) {
            if !held.has_succeeded(hold) {
                failed.push((member.namespace(), self.pools(member)));
            }
        }
        if !session.has_failed_enough() {
            // What has failed is tried again, and may pass.
            session.outcomes.forget_failures();
            session.recorder.note(Event::Retrying);
        }
        let activate = async |member: &Member| {
            let own = if failed.is_empty() { BTreeSet::new() } else { self.pools(member) };
            for (other, pools) in failed.iter().filter(|(other, _)| *other != member.namespace()) {
                if let Some(pool) = own.intersection(pools).next() {
                    session.recorder.finding(backups::shared_pool(member.namespace(), pool, other));
                    session.ledger.conclude(member.namespace(), Standing::Unfinished);
                    return Ok(Outcome::NothingToDo);
                }
            }
            self.run(member, Pass::Activate).await
        };
        fleet.each(activate).await
    }

    fn pools(&self, member: &Member<'_>) -> BTreeSet<Key> {
        backups::pools(&self.saved.plan(member.namespace(), member.connections.part.chosen.clone()).1)
    }

    async fn run(&self, member: &Member<'_>, pass: Pass) -> Result<Outcome> {
        let Member { options, session, connections: part } = member;
        let namespace = member.namespace();
        let aim = if pass == Pass::Check { Aim::Check } else { Aim::Execute };
        // The checks queue too, since each holds its plan in memory.
        let mut preparation = Preparation::new(session.until_stopped(session.scheduler.queue()).await?);
        let (plan, lacks, mut findings) = plan(self.saved, part);
        if self.has_finished(session, part, &plan).await? {
            info!("namespace {namespace} is restored already");
            return Ok(Outcome::Done);
        }
        let (doubts, refusals) = session.until_stopped(self.doubts(session, part, &plan, &lacks)).await?;
        findings.extend(refusals.into_iter().chain(self.findings(part, &plan)));

        let job = if pass == Pass::Hold && !self.hold { Job::RestoreAhead } else { Job::Restore };
        let mut work = Restoring { saved: self.saved, plan: &plan, job, standby: None, offline: findings };
        let outcome = match (preparation.run(member, &mut work, aim).await?, &preparation.sides.target) {
            (Prepared::Ready, Some(target)) if aim == Aim::Execute => {
                let fails_over = target.survey.journal.header().is_some_and(|header| header.follows());
                if fails_over {
                    let whole = part.part.chosen.as_ref().map(|_| self.saved.plan(namespace, None).1);
                    standby::withdraw(member, target, whole.as_ref().unwrap_or(&plan)).await?;
                }
                let mut driver =
                    target.restorer(session, namespace, work.opening_header(member, target), &plan);
                driver.cx.repairs = fails_over;
                driver.cx.claimant = self.claimant;
                driver.cx.is_one_of_several = self.is_several;
                driver.cx.doubts.clone_from(&doubts);
                driver.cx.backup_time = self.saved.time;
                driver.cx.allocations = Allocations::of(&plan);
                driver.cx.origin = self.saved.origin.as_ref();
                driver.cx.old_source.clone_from(&part.source);
                let goal = if pass == Pass::Hold { Goal::Hold } else { Goal::Finish };
                let restored = driver.run(goal, preparation.ticket).await?;
                if restored == Units::AtRest { Outcome::Done } else { Outcome::Failed }
            }
            (Prepared::Ready | Prepared::Begun, _) => Outcome::Done,
            (Prepared::Ended(outcome), _) => outcome,
        };
        // An activation looks at each Cluster as its last step before the unpause.
        let has_held = self.hold && pass == Pass::Hold && outcome != Outcome::Refused;
        if !options.dry_run && !has_held {
            return Ok(outcome);
        }
        let matches = session.until_stopped(self.matches_nodes(session, part, &plan)).await?;
        let may_run = matches && !doubts.iter().any(|(_, doubt)| doubt.blocks());
        session.recorder.findings(doubts.into_iter().map(|(_, doubt)| doubt));
        Ok(if may_run { outcome } else { outcome.max(Outcome::Refused) })
    }

    /// Why each of some Clusters has to stay paused, and what is lacking where no pause would help.
    async fn doubts(
        &self,
        session: &Session,
        part: &Connections,
        plan: &Plan,
        lacks: &[Lack],
    ) -> Result<(Vec<(Key, Finding)>, Vec<Finding>)> {
        let (mut doubts, mut refusals) = (Vec::new(), Vec::new());
        for lack in lacks {
            let finding =
                unless_on_target(lack.finding("the backup", backups::WHOLE), part, self.options).await?;
            let mut clusters = lack.clusters(plan);
            // Any of them may need a shared object. A host of no Cluster is not held back by one's pause.
            if clusters.is_empty() && !matches!(lack.need, wholeness::Need::State(_)) {
                clusters.extend(plan.clusters().map(|cluster| &cluster.key));
            }
            if clusters.is_empty() {
                refusals.push(finding.clone());
            }
            doubts.extend(clusters.into_iter().map(|cluster| (cluster.clone(), finding.clone())));
        }
        let gaps = self.saved.origin.as_ref().map_or(&[][..], |origin| &origin.gaps);
        for unit in &plan.units {
            for cluster in unit.clusters() {
                let waiting =
                    self.waiting.iter().filter(|doubt| doubt.object.as_ref() == Some(&cluster.key)).cloned();
                for doubt in
                    backups::doubts(cluster, &unit.members, gaps, &self.later).into_iter().chain(waiting)
                {
                    // With no target, a dry run is about the backup alone.
                    doubts.push((
                        cluster.key.clone(),
                        if part.target.is_none() { doubt.softened() } else { doubt },
                    ));
                }
            }
        }
        let weigh = |doubt: Finding| {
            if self.hold { doubt.softened() } else { doubt.unless_skipped(&session.settings.skipped) }
        };
        Ok((doubts.into_iter().map(|(cluster, doubt)| (cluster, weigh(doubt))).collect(), refusals))
    }

    async fn has_finished(&self, session: &Session, part: &Connections, plan: &Plan) -> Result<bool> {
        let namespace = &part.part.namespace;
        let Some(target) = &part.target else { return Ok(false) };
        if !self.is_resumed || plan.units.is_empty() {
            return Ok(false);
        }
        let (journal, clusters) = tokio::try_join!(
            Journal::stored(target, namespace),
            discover::clusters(target, Some(namespace))
        )?;
        let has_clusters = clusters.is_some_and(|clusters| !clusters.is_empty());
        Ok(journal.is_empty() && has_clusters && nodes::has_all(session, target, namespace, plan).await?)
    }

    /// All else that can be found without the target's own checks.
    fn findings(&self, part: &Connections, plan: &Plan) -> Vec<Finding> {
        let (Part { namespace, chosen, .. }, scope) = (&part.part, &self.options.scope);
        let mut findings =
            [self.general.clone(), provider_ids::with_uids(plan), ties::findings(plan)].concat();
        findings.extend(left_behind::not_restored(plan, &self.saved.objects));
        let is_ours =
            |finding: &&Finding| finding.object.iter().all(|key| plan.clusters().any(|own| &own.key == key));
        let managers = self.managers.iter().filter(is_ours).cloned();
        findings.extend(managers.map(|finding| if self.hold { finding.softened() } else { finding }));
        if scope.is_narrowed() || scope.namespace().is_some() {
            let whole = self.saved.plan(namespace, chosen.clone()).1;
            findings.extend(references::split_pools(&whole, self.saved.objects.iter()));
        }
        findings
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
        let stakes = match (self.hold, &part.target) {
            (true, _) => Stakes::StaysPaused,
            (false, Some(_)) => Stakes::Unpausing,
            (false, None) => Stakes::Looking,
        };
        Ok(nodes::compare(self.options, session, &baselines, &[&held, &saved], stakes).await)
    }
}

/// The target's identity, and the headers of its unfinished restores in the scope, as far as RBAC lets on.
async fn begun(options: &Options, connections: &Connections) -> Result<(Option<String>, Vec<Header>)> {
    let Some(target) = &connections.target else { return Ok(Default::default()) };
    let identity = discover::identity(target).await?;
    let namespace = options.scope.to_namespace.as_deref().or(options.scope.namespace());
    let mut headers = discover::Denied::default().or_empty(Journal::headers(target, namespace).await)?;
    headers.retain(|header| header.purpose == Purpose::Restore);
    Ok((Some(identity), headers))
}

/// clusterctl's backups do not describe their kinds, so the target's CRDs do.
pub(super) async fn open(session: &Session, connections: &Connections, backup: Backup) -> Result<Saved> {
    let mut known = Catalog::default();
    if let (Some(target), None) = (&connections.target, &backup.origin) {
        let read = async {
            discover::identity(target).await?;
            Ok(discover::Denied::default().or_empty(kinds::movable(target).await)?)
        };
        known = session.until_stopped(read).await?;
    }
    store::open(session, backup, &known)
}

/// The plan for a part, what it lacks, and what else can be found without a target.
pub(super) fn plan(saved: &Saved, connections: &Connections) -> (Plan, Vec<Lack>, Vec<Finding>) {
    let (snapshot, mut plan, pins) = saved.plan(&connections.part.namespace, connections.part.chosen.clone());
    let expiring = plan.units.iter().flat_map(|unit| rollouts::expiring_certificates(unit, Timestamp::now()));
    let mut findings = [
        backups::health(&plan),
        references::parted_units(&plan, &pins),
        rollouts::classes(&plan),
        expiring.collect(),
    ]
    .concat();
    if saved.origin.is_none() {
        findings.extend(backups::lost_files(&plan, &snapshot, &saved.files));
    }
    let lacks = wholeness::lacks(&plan, &snapshot);
    for shared in &mut plan.shared {
        shared.kept = None;
    }
    (plan, lacks, findings)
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
    let namespace = match &options.scope.to_namespace {
        Some(renamed) if secret.namespace == connections.part.namespace => renamed,
        _ => &secret.namespace,
    };
    Ok(backups::to_be_supplied(&finding, namespace))
}

/// `current` is known only of a generation, for which a follower may have vouched long after it was stored.
fn age(saved: &Saved, current: Option<Timestamp>, connections: &Connections) -> Finding {
    let age = match (current, saved.time) {
        (Some(current), _) => {
            format!("was last known to be up to date {} ago", rounded(report::age(current)))
        }
        (None, Some(time)) => format!("is {} old", rounded(report::age(time))),
        (None, None) => "is of unknown age".into(),
    };
    let message =
        format!("the backup {age}: Machines made since are unknown to it, and other changes since are lost");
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

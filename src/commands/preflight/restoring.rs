//! The preflight of a restore or a drill.

use anyhow::Result;

use super::{Destination, Provenance, gitops, sorted, trial, undecided};
use crate::backup::Saved;
use crate::check::{Check, Finding, writers};
use crate::commands::fleet::Member;
use crate::commands::namespace::{Checked, Work};
use crate::commands::nodes;
use crate::commands::sides::{self, Sides};
use crate::discover::{self, Survey};
use crate::execute::renewal;
use crate::model::content::some_of;
use crate::model::marks::MoveId;
use crate::model::{Object, capi};
use crate::plan::{Plan, Unit};
use crate::protocol::namespace::{Facts, Job, Recovery};
use crate::protocol::{Header, Purpose, Standby};
use crate::report::Outcome;

/// One namespace of a restore or a drill.
pub struct Restoring<'a> {
    pub saved: &'a Saved,
    pub plan: &'a Plan,
    pub job: Job,
    /// Only for a round of a standby.
    pub standby: Option<Standby>,
    /// What has been found without the target.
    pub offline: Vec<Finding>,
}

impl Work for Restoring<'_> {
    fn job(&self) -> Job {
        self.job
    }

    async fn read(&mut self, member: &Member<'_>) -> Result<Sides> {
        let (session, namespace) = (&member.session, member.namespace());
        session.recorder.planned(self.plan);
        let Some(api) = &member.connections.target else { return Ok(Sides::default()) };
        let _busy = session.recorder.busy("reading the target");
        let target = Destination::read(session, api, namespace).await?;
        let obstacles = Vec::from_iter(self.other_work(&target.survey));
        if !obstacles.is_empty() {
            session.ledger.disown(namespace);
            sides::point_to_journal(
                session,
                &target.survey,
                namespace,
                [None, Some(&target.survey.identity)],
            );
        }
        Ok(Sides { target: Some(target), obstacles, ..Sides::default() })
    }

    async fn check(&mut self, member: &Member<'_>, sides: &mut Sides, facts: &Facts) -> Result<Checked> {
        let (session, namespace) = (&member.session, member.namespace());
        let mut findings = self.offline.clone();
        if let Some(target) = &mut sides.target {
            // The run that has just been finished may have been asked for other Clusters.
            if matches!(facts.recovery, Recovery::Ended(_, phase) if phase.has_moved())
                && nodes::has_all(session, &target.survey.api, namespace, self.plan).await?
            {
                return Ok(Checked::Ended(Outcome::Done));
            }
            let (plan, header) = (self.left_to_copy(&target.survey), self.header(&target.survey));
            if self.standby.is_some()
                && let Some(finding) = own_clusters(&target.survey, namespace, &header, self.saved).await?
            {
                return Ok(Checked::Findings(vec![finding]));
            }
            target.read_for(namespace, &plan).await?;
            findings.extend(target.check(session, &plan, namespace, &header, self.source()).await?);
            if member.options.dry_run {
                findings.extend(trial::creates(target, &plan, &findings).await?);
            }
        }
        if self.job != Job::Drill {
            findings.extend(gitops::of_restore(member, self.plan).await?);
            findings.extend(writers::not_in_backup(self.plan));
        }
        Ok(Checked::Findings(sorted(session, findings)))
    }
}

impl Restoring<'_> {
    /// For a target that has passed the checks.
    pub fn opening_header(&self, member: &Member<'_>, target: &Destination) -> Header {
        let (plan, header) = (self.left_to_copy(&target.survey), self.header(&target.survey));
        target.opening_header(&member.session, header, &self.saved.catalog, &plan, member.namespace())
    }

    fn purpose(&self) -> Purpose {
        if self.job == Job::Drill { Purpose::Drill } else { Purpose::Restore }
    }

    fn header(&self, target: &Survey) -> Header {
        let earlier = target.journal.header().unwrap_or_default();
        let standby = self.standby.clone().or(earlier.standby.map(|it| Standby { follows: false, ..it }));
        Header {
            purpose: self.purpose(),
            source: self.saved.identity(self.purpose(), standby.is_some()),
            standby,
            backup: self.saved.edition.clone(),
            ..earlier
        }
    }

    /// A held Cluster is not copied again, and what its operator has made of it is no conflict.
    pub fn left_to_copy(&self, target: &Survey) -> Plan {
        let mut plan = undecided(self.plan, &target.journal);
        let is_held = |unit: &mut Unit| {
            target.journal.unit(&unit.name).is_some_and(|record| renewal::is_held(&record, unit))
        };
        plan.staying.extend(plan.units.extract_if(.., is_held));
        plan
    }

    /// Why the target's journal is not this work's. A drill clears away that of any earlier drill.
    fn other_work(&self, target: &Survey) -> Option<Finding> {
        let header = target.journal.header()?;
        if self.job == Job::Drill && header.purpose == Purpose::Drill {
            return None;
        }
        if self.standby.is_some() && header.standby.is_some() && !header.follows() {
            return Some(Check::Standby.error(
                "a failover has begun in this namespace, so its copies no longer follow the repository",
                "finish that restore, and stop the standby. Or run `abort` with only --to, and the standby starts over",
            ));
        }
        if let Some(begun) = header.other_backup(self.saved.edition.as_ref()) {
            return Some(other_backup(begun));
        }
        target
            .foreign_journal(Some(&self.header(target).source), None)
            .or_else(|| target.other_renaming(&target.renamed()))
    }

    fn source(&self) -> Provenance<'_> {
        let providers = self.saved.origin.as_ref().map(|origin| origin.providers.clone());
        Provenance { catalog: &self.saved.catalog, providers: providers.unwrap_or_default(), admission: None }
    }
}

/// A standby pauses the resource sets that it finds, and its journal keeps a follower out of the namespace. So it stays
/// away from one in which the target runs anything. Once the target runs a saved Cluster, it begins none anew: one that
/// has only a class or hosts shows no other sign of the failover.
async fn own_clusters(
    target: &Survey,
    namespace: &str,
    header: &Header,
    saved: &Saved,
) -> Result<Option<Finding>> {
    let mut clusters = discover::readable_clusters(&target.api, Some(namespace)).await?;
    if target.journal.is_empty() && target.renamed().is_none() {
        let all =
            discover::Denied::default().or_empty(discover::readable_clusters(&target.api, None).await)?;
        let is_saved = |cluster: &Object| {
            cluster.key.namespace != namespace && saved.objects.get(&cluster.key).is_some()
        };
        clusters.extend(all.into_iter().filter(is_saved));
    }
    let is_own = |cluster: &&Object| {
        !MoveId::new(&header.source, &cluster.key.namespace).has_made(cluster) || !capi::is_paused(cluster)
    };
    let own = some_of(clusters.iter().filter(is_own).map(|cluster| &cluster.key));
    let message = format!(
        "the target has {own}, which is no paused copy, so the standby leaves namespace {namespace} alone"
    );
    let remedy =
        "after a failover, stop the standby. If someone has unpaused a copy by mistake, pause it again now";
    Ok((!own.is_empty()).then(|| Check::Standby.error(message, remedy)))
}

/// The shared objects of one backup must not be mixed with the Clusters of another.
fn other_backup(begun: &str) -> Finding {
    let name = if begun.contains(':') { "the backup of" } else { "generation" };
    Check::UnfinishedMove.error(
        format!(
            "the target has an unfinished restore of this namespace from {name} {begun}, and this is another"
        ),
        "finish it with that one, or run `abort` with only --to and then restore this one",
    )
}

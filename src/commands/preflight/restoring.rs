//! The preflight of a restore or a drill.

use anyhow::{Result, bail};
use serde_json::json;
use tokio::sync::SemaphorePermit;

use super::{Aim, Destination, Retry, Verdict, sorted, trial, undecided};
use crate::backup::Saved;
use crate::check::{Check, Finding};
use crate::commands::recovery::{Seen, Unfinished};
use crate::commands::{Connections, nodes, sides};
use crate::discover::Source;
use crate::execute::Session;
use crate::flags::Options;
use crate::model::saved::Provider;
use crate::model::{Kind, Object};
use crate::plan::Plan;
use crate::protocol::{Header, Phase, Purpose, Stage};
use crate::report::Outcome;
use crate::sync::Locked;

/// One namespace of a restore or a drill.
pub struct Restoring<'a> {
    pub saved: &'a Saved,
    pub plan: &'a Plan,
    pub purpose: Purpose,
    pub aim: Aim,
    /// Otherwise a namespace that an earlier run has unpaused is left for a later pass.
    pub awaits_take_over: bool,
}

pub enum Prepared {
    Ready(Box<Destination>, Box<Header>),
    Ended(Outcome),
}

impl Restoring<'_> {
    /// Settles an earlier run, checks the target and locks it. `turn` is given up before any take-over.
    pub async fn prepare(
        &self,
        options: &Options,
        session: &Session,
        connections: &Connections,
        offline: Vec<Finding>,
        mut turn: Option<SemaphorePermit<'_>>,
    ) -> Result<Prepared> {
        let (namespace, mut retry) = (&connections.part.namespace, Retry::default());
        session.recorder.planned(self.plan);
        let Some(api) = &connections.target else {
            let verdict = retry.judge(options, session, sorted(session, offline)).await?;
            return Ok(Prepared::Ended(if matches!(verdict, Verdict::Go) {
                Outcome::Done
            } else {
                Outcome::Refused
            }));
        };
        let (identity, source) = (format!("{}-{}", self.purpose, self.saved.identity()), self.source());
        let mut has_aborted = false;
        loop {
            let busy = session.recorder.busy("reading the target");
            let mut target = session.until_stopped(Destination::read(session, api, namespace)).await?;
            drop(busy);
            // The checks wait for its namespace to go.
            if has_aborted {
                target.survey.forget_dying_journal();
            }
            let (earlier, survey) = (target.survey.journal.header(), &target.survey);
            // What an earlier drill has left is of no use, whichever backup it was of.
            let leftover = self.purpose == Purpose::Drill && survey.is_journal_of(Purpose::Drill);
            let edition = self.saved.edition.as_ref();
            let foreign = (earlier
                .as_ref()
                .and_then(|header| header.other_backup(edition))
                .map(|begun| other_backup(begun)))
            .or_else(|| survey.foreign_journal(Some(&identity), None))
            .or_else(|| survey.other_renaming(&survey.renamed()));
            if self.aim == Aim::Check || (foreign.is_some() && !leftover) {
                session.ledger.disown(namespace);
            }
            if let Some(finding) = foreign.filter(|_| !leftover) {
                sides::point_to_journal(session, survey, namespace, [None, Some(&survey.identity)]);
                bail!(finding);
            }
            if survey.has_traces() && self.aim == Aim::Execute && sides::lacks_lock(session, &[survey]) {
                sides::lock(session, &[survey], namespace).await?;
                continue;
            }
            if earlier.as_ref().is_some_and(|header| leftover || header.phase != Phase::Open) {
                let has_moved = earlier.is_some_and(|header| header.phase.has_moved());
                if self.aim == Aim::Check || (has_moved && !self.awaits_take_over) {
                    return Ok(Prepared::Ended(Outcome::Done));
                }
                drop((turn.take(), session.opening.locked().take()));
                if let Some(unfinished) = Unfinished::find(session, namespace, None, Some(survey)).await? {
                    unfinished.abort(session, namespace, Seen { source: None, target: Some(survey) }).await?;
                }
                // That run may have been asked for other Clusters.
                if has_moved && nodes::has_all(session, api, namespace, self.plan).await? {
                    return Ok(Prepared::Ended(Outcome::Done));
                }
                has_aborted = true;
                continue;
            }

            let (source_name, backup) = (identity.clone(), edition.cloned());
            let header =
                Header { purpose: self.purpose, source: source_name, backup, ..earlier.unwrap_or_default() };
            // A held Cluster is not copied again, and what its operator has made of it is no conflict.
            let mut plan = undecided(self.plan, &survey.journal);
            let held = plan.units.extract_if(.., |unit| survey.journal.stage(&unit.name) == Stage::Confirmed);
            plan.staying.extend(held);
            let plan = &plan;
            let check = async {
                target.read_for(namespace, plan).await?;
                let mut findings =
                    [offline.clone(), target.check(session, plan, namespace, &header, &source).await?]
                        .concat();
                if options.dry_run {
                    findings.extend(trial::creates(&target, plan, &findings).await?);
                }
                Ok(sorted(session, findings))
            };
            match retry.judge(options, session, session.until_stopped(check).await?).await? {
                Verdict::LookAgain => continue,
                Verdict::Refused => return Ok(Prepared::Ended(Outcome::Refused)),
                Verdict::Go if self.aim == Aim::Check => return Ok(Prepared::Ended(Outcome::Done)),
                // The namespace that was being deleted has gone since, and its successor needs a real journal.
                Verdict::Go if target.survey.is_lost() => continue,
                Verdict::Go => {}
            }
            if !sides::lock(session, &[&target.survey], namespace).await? {
                let header = target.opening_header(session, header, &source.catalog, plan, namespace);
                return Ok(Prepared::Ready(Box::new(target), Box::new(header)));
            }
        }
    }

    /// The backup's kinds and providers, as a source would show its own.
    fn source(&self) -> Source {
        let kind = Kind::new("clusterctl.cluster.x-k8s.io/v1alpha3", "Provider", "providers");
        let entry = |provider: &Provider| {
            let metadata = json!({ "name": format!("{} ({})", provider.name, provider.r#type) });
            Object::new(
                &kind,
                json!({"metadata": metadata, "providerName": provider.name, "type": provider.r#type, "version": provider.version}),
            )
        };
        let inventory = self.saved.origin.as_ref().map(|origin| origin.providers.iter().map(entry).collect());
        Source { catalog: self.saved.catalog.clone(), inventory, ..Source::default() }
    }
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

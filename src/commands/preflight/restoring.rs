//! The preflight of a restore or a drill.

use anyhow::{Result, bail};
use serde_json::json;

use super::{Destination, sorted, undecided};
use crate::backup::{Provider, Saved};
use crate::check::Finding;
use crate::cli::args::Options;
use crate::commands::patience::{Patience, Verdict};
use crate::commands::{Connections, survey};
use crate::discover::Source;
use crate::execute::{Restorer, Session};
use crate::journal::{Header, Phase, Purpose};
use crate::model::{Kind, Object};
use crate::plan::Plan;
use crate::report::{Outcome, PlanReport};

/// One namespace of a restore or a drill.
pub struct Restoring<'a> {
    pub saved: &'a Saved,
    pub plan: &'a Plan,
    pub purpose: Purpose,
    pub only_check: bool,
}

impl Restoring<'_> {
    /// Settles an earlier run, checks the target and locks it. Gives the outcome if that is the end.
    pub async fn prepare(
        &self,
        options: &Options,
        session: &Session,
        connections: &Connections,
        offline: Vec<Finding>,
    ) -> Result<Result<(Destination, Header), Outcome>> {
        let (namespace, mut patience) = (&connections.part.namespace, Patience::default());
        session.recorder.edit(|report| report.plan = Some(PlanReport::from(self.plan)));
        let Some(api) = &connections.target else {
            let verdict = patience.judge(options, session, sorted(session, offline)).await?;
            return Ok(Err(if matches!(verdict, Verdict::Go) { Outcome::Done } else { Outcome::Refused }));
        };
        let (identity, source) = (format!("{}-{}", self.purpose, self.saved.identity()), self.source());
        loop {
            let mut target = session.until_stopped(Destination::read(session, api, namespace)).await?;
            let (earlier, survey) = (target.survey.journal.header(), &target.survey);
            // What an earlier drill has left is of no use, whichever backup it was of.
            let leftover = self.purpose == Purpose::Drill && survey.is_journal_of(Purpose::Drill);
            let foreign = survey
                .foreign_journal(Some(&identity), None)
                .or_else(|| survey.other_renaming(&survey.renamed()));
            session
                .recorder
                .edit(|report| report.unfinished &= !self.only_check && (leftover || foreign.is_none()));
            if let Some(finding) = foreign.filter(|_| !leftover) {
                bail!(finding);
            }
            if survey.has_traces() && !self.only_check && survey::lacks_lock(session, &[survey]) {
                survey::lock(session, &[survey], namespace).await?;
                continue;
            }
            if earlier.as_ref().is_some_and(|header| leftover || header.phase != Phase::Open) {
                if self.only_check {
                    return Ok(Err(Outcome::Done));
                }
                Restorer::abort(session, survey.end(), namespace).await?;
                if earlier.is_some_and(|header| header.has_moved()) {
                    return Ok(Err(Outcome::Done));
                }
                continue;
            }

            let header =
                Header { purpose: self.purpose, source: identity.clone(), ..earlier.unwrap_or_default() };
            let plan = &undecided(self.plan, &survey.journal);
            let check = async {
                target.read_for(namespace, plan).await?;
                let mut findings =
                    [offline.clone(), target.check(session, plan, namespace, &header, &source).await?]
                        .concat();
                if options.dry_run {
                    findings.extend(target.try_creates(plan, &findings).await?);
                }
                Ok(sorted(session, findings))
            };
            match patience.judge(options, session, session.until_stopped(check).await?).await? {
                Verdict::LookAgain => continue,
                Verdict::Refused => return Ok(Err(Outcome::Refused)),
                Verdict::Go if self.only_check => return Ok(Err(Outcome::Done)),
                Verdict::Go => {}
            }
            if !survey::lock(session, &[&target.survey], namespace).await? {
                let header = target.opening_header(session, header, &source.catalog, plan, namespace);
                return Ok(Ok((target, header)));
            }
        }
    }

    /// The backup's kinds and providers, as a source would show its own.
    fn source(&self) -> Source {
        let kind = Kind::new("clusterctl.cluster.x-k8s.io/v1alpha3", "Provider", "providers", true);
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

//! `verify`: the take-over, the watch, the workload check and the required references. It only reads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;

use super::{Connections, Need, store};
use crate::api::Api;
use crate::backup::Place;
use crate::check::admission::namespace_labels;
use crate::check::baseline::Baseline;
use crate::check::references;
use crate::check::{Check, Finding};
use crate::discover::{self, Source, kinds};
use crate::execute::{Session, Verifier};
use crate::flags::{Options, Verify};
use crate::model::capi::CLUSTER;
use crate::model::{Catalog, Key};
use crate::plan::Pins;
use crate::record_file::RecordFile;
use crate::report::Outcome;

pub async fn verify(verify: &Verify, options: &Options, session: &Session) -> Result<Outcome> {
    let mut namespaces = baselines(verify, options, session).await?;
    let connections = Connections::open(options, session, Need::IfNamed).await?;
    let (target, scope) = (connections.target()?, &options.scope);
    let work = async {
        discover::identity(target).await?;
        let (catalog, admission) =
            tokio::try_join!(kinds::movable(target), discover::admission::read(target))?;
        let catalog = catalog.under(&session.table);
        let Some(cluster_kind) = catalog.named(CLUSTER) else { bail!(discover::not_managing(target)) };
        // A record holds no labels, so a Cluster that has gone stays in, and fails.
        for (namespace, baselines) in namespaces.iter_mut().filter(|_| scope.is_narrowed()) {
            let live = target.list(cluster_kind, Some(namespace), "").await?;
            let is_chosen = |name: &String| match live.iter().find(|cluster| &cluster.key.name == name) {
                Some(cluster) => scope.chooses(cluster),
                None => scope.cluster.is_empty() || scope.cluster.contains(name),
            };
            baselines.retain(|baseline| is_chosen(&baseline.cluster));
        }
        let known = |name: &&String| namespaces.values().flatten().any(|baseline| &&baseline.cluster == name);
        if scope.cluster.iter().any(|name| !known(&name)) || namespaces.values().all(Vec::is_empty) {
            let message =
                format!("{} does not have the Clusters that were asked for", verify.against.display());
            bail!(Check::Scope.error(message, "check -n, --cluster and -l"));
        }
        let only = namespaces.keys().next().filter(|_| namespaces.len() == 1).cloned();
        session.recorder.edit(|report| report.namespace = only.unwrap_or_default());

        let verifications = namespaces.iter().map(async |(namespace, baselines)| {
            let labels = namespace_labels(namespace, discover::namespace(target, namespace).await?.as_ref());
            let verifier = Verifier::alone(session, target, namespace, &catalog, &admission, &labels);
            for baseline in baselines {
                verifier.await_cluster(&baseline.cluster, baseline);
                let cluster = Key::new(CLUSTER, namespace, &baseline.cluster);
                if baseline.workload.is_none() && !session.skips_for(Check::Workload, &cluster) {
                    let message = "has no record of its Nodes from before, so they are not checked";
                    let finding = Check::Workload
                        .warning(message, "use --record on a move that can reach the workload cluster");
                    session.recorder.finding(finding.about(&cluster));
                }
            }
            verifier.beside(Box::pin(check_references(session, target, namespace, baselines))).await
        });
        try_join_all(verifications).await.map(|_| Outcome::Done)
    };
    session.until_stopped(work).await
}

/// A Cluster runs well without a Secret that its move or its backup left out, until its next Machine boots.
async fn check_references(
    session: &Session,
    target: &Arc<Api>,
    namespace: &str,
    baselines: &[Baseline],
) -> Result<()> {
    let chosen = baselines.iter().map(|baseline| baseline.cluster.clone()).collect();
    let mut found = Source::read(target, namespace, &session.table).await?;
    let plan = found.plan(target, namespace, &Pins { chosen: Some(chosen), ..Pins::default() }).await?;
    let denial = found.denied.0.first();
    if let Some(denial) = denial {
        let message = format!("not checked in full: whether the target has each required object: {denial}");
        session.recorder.finding(Check::Reference.warning(message, "allow that, and run this again"));
    }
    // A Machine that is being deleted outlives its server and its bootstrap config.
    let is_staying = |key: &&Key| found.snapshot.get(key).is_some_and(|object| !object.is_terminating());
    let mut missing = references::missing(&plan, &found.snapshot);
    missing.iter_mut().for_each(|missing| missing.needed_by.retain(is_staying));

    let mut blamed: BTreeMap<&Key, Vec<Finding>> = BTreeMap::new();
    blamed.extend(plan.clusters().filter(|_| denial.is_none()).map(|cluster| (&cluster.key, Vec::new())));
    for missing in missing {
        if denial.is_some() && !is_seen_to_lack(target, &found.catalog, missing.key).await? {
            continue;
        }
        let remedy = match missing.key.is_secret() {
            true => "create it on the target, from the old management cluster or your own records",
            false => {
                "find out why it is missing before you create it: a controller may make a new server for it"
            }
        };
        let finding = missing.finding("the target", remedy).unless_skipped(&session.settings.skipped);
        // A shared object answers for itself, so that its gap fails no Cluster that does not use it.
        let answering = missing.needed_by.iter().map(|&user| {
            let unit = plan.units.iter().find(|unit| unit.members.iter().any(|member| &member.key == user));
            unit.and_then(|unit| unit.clusters().next()).map_or(user, |cluster| &cluster.key)
        });
        for key in BTreeSet::from_iter(answering) {
            blamed.entry(key).or_default().push(finding.clone());
        }
    }
    blamed.into_iter().for_each(|(key, findings)| session.recorder.verified(key, Check::Reference, findings));
    Ok(())
}

/// What RBAC hid from a listing is not missing.
async fn is_seen_to_lack(target: &Api, catalog: &Catalog, key: &Key) -> Result<bool> {
    let Some(kind) = catalog.kind_of(key) else { return Ok(false) };
    let read = target.get(kind, key).await.map(|found| found.is_none());
    Ok(discover::Denied::default().or_empty(read)?)
}

/// By the namespace on the target.
async fn baselines(
    verify: &Verify,
    options: &Options,
    session: &Session,
) -> Result<BTreeMap<String, Vec<Baseline>>> {
    let (asked, renamed) = (options.scope.namespace(), options.scope.to_namespace.as_deref());
    if let Some(RecordFile { mut namespaces, .. }) = RecordFile::read(&verify.against)? {
        namespaces.retain(|name, _| renamed.or(asked).is_none_or(|wanted| wanted == name));
        return Ok(namespaces);
    }
    let backup = store::read(options, session, &Place::new(&verify.against)).await?;
    let saved = store::open(session, backup, &Catalog::default())?;
    let mut namespaces = BTreeMap::new();
    for namespace in saved.namespaces().into_iter().filter(|name| asked.is_none_or(|asked| asked == name)) {
        let chosen = saved.objects.of(CLUSTER).filter(|cluster| options.scope.chooses(cluster));
        let (snapshot, plan, _) =
            saved.plan(&namespace, Some(chosen.map(|cluster| cluster.key.name.clone()).collect()));
        for missing in references::missing(&plan, &snapshot) {
            let remedy = "take a new backup once the target has it";
            session.recorder.finding(missing.finding("the backup", remedy).softened());
        }
        let baselines = plan
            .units
            .iter()
            .flat_map(|unit| unit.clusters().map(|cluster| Baseline::of(cluster, &unit.members)));
        let earlier = namespaces.insert(renamed.unwrap_or(&namespace).to_owned(), baselines.collect());
        ensure!(earlier.is_none(), store::SEVERAL_NAMESPACES);
    }
    Ok(namespaces)
}

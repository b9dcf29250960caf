//! `verify`: the take-over, the watch and the workload check on their own. It only reads.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;

use super::{Connections, Need, store};
use crate::backup::Place;
use crate::check::Check;
use crate::check::admission::namespace_labels;
use crate::check::baseline::Baseline;
use crate::cli::args::{Options, Verify};
use crate::discover::{self, kinds};
use crate::execute::{Session, Verifier};
use crate::journal::proof::Proof;
use crate::model::capi::CLUSTER;
use crate::model::{Catalog, Key};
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
            let waits =
                session.settings.wait.unwrap_or_else(|| admission.has_webhook_for(cluster_kind, &labels));
            let verifier =
                Verifier::alone(session, target, namespace, catalog.kinds().cloned().collect(), waits);
            for baseline in baselines {
                verifier.await_cluster(&baseline.cluster, baseline);
                if baseline.workload.is_none() && !session.skips(Check::Workload) {
                    let message = "has no record of its Nodes from before, so they are not checked";
                    let finding = Check::Workload
                        .warning(message, "use --record on a move that can reach the workload cluster");
                    session.recorder.finding(finding.about(&Key::new(CLUSTER, namespace, &baseline.cluster)));
                }
            }
            verifier.beside(Box::pin(async { Ok(()) })).await
        });
        try_join_all(verifications).await.map(|_| Outcome::Done)
    };
    session.until_stopped(work).await
}

/// By the namespace on the target.
async fn baselines(
    verify: &Verify,
    options: &Options,
    session: &Session,
) -> Result<BTreeMap<String, Vec<Baseline>>> {
    let (asked, renamed) = (options.scope.namespace(), options.scope.to_namespace.as_deref());
    if let Some(Proof { mut namespaces, .. }) = Proof::read(&verify.against)? {
        namespaces.retain(|name, _| renamed.or(asked).is_none_or(|wanted| wanted == name));
        return Ok(namespaces);
    }
    let backup = store::read(options, session, &Place::new(&verify.against)).await?;
    let saved = store::open(session, backup, &Catalog::default())?;
    let mut namespaces = BTreeMap::new();
    for namespace in saved.namespaces().into_iter().filter(|name| asked.is_none_or(|asked| asked == name)) {
        let chosen = saved.objects.of(CLUSTER).filter(|cluster| options.scope.chooses(cluster));
        let (_, plan, _) =
            saved.plan(&namespace, Some(chosen.map(|cluster| cluster.key.name.clone()).collect()));
        let baselines = plan
            .units
            .iter()
            .flat_map(|unit| unit.clusters().map(|cluster| Baseline::of(cluster, &unit.members)));
        let earlier = namespaces.insert(renamed.unwrap_or(&namespace).to_owned(), baselines.collect());
        ensure!(earlier.is_none(), store::SEVERAL_NAMESPACES);
    }
    Ok(namespaces)
}

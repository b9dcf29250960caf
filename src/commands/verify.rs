//! `verify`: the take-over, the watch, the Nodes, and whether each Cluster is whole. It only reads.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;

use super::{Connections, Need, nodes, store};
use crate::api::Api;
use crate::backup::Place;
use crate::check::admission::namespace_labels;
use crate::check::baseline::Baseline;
use crate::check::{Check, Finding, wholeness};
use crate::discover::{self, Source};
use crate::execute::nodes::Stakes;
use crate::execute::{Session, Verifier};
use crate::flags::{Options, Verify};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::some_of;
use crate::model::{Catalog, Key, Object, authorities, marks};
use crate::plan::Plan;
use crate::record_file::RecordFile;
use crate::report::{Event, Outcome};

pub async fn verify(verify: &Verify, options: &Options, session: &Session) -> Result<Outcome> {
    let (mut namespaces, all) = baselines(verify, options, session).await?;
    let connections = Connections::open(options, session, Need::IfNamed).await?;
    let (target, scope) = (connections.target()?, &options.scope);
    let _busy = session.recorder.busy("checking the target");
    let work = async {
        discover::identity(target).await?;
        let (catalog, admission) = tokio::try_join!(
            discover::catalog(target, &session.table, |_| true),
            discover::admission::read(target)
        )?;
        let Some(cluster_kind) = catalog.named(CLUSTER) else { bail!(discover::not_managing(target)) };
        // A record holds no labels, so a Cluster that has gone stays in, and fails.
        for (namespace, baselines) in &mut namespaces {
            if !scope.is_narrowed() {
                break;
            }
            let live = target.list(cluster_kind, Some(namespace), "").await?;
            let is_chosen = |name: &String| match live.iter().find(|cluster| &cluster.key.name == name) {
                Some(cluster) => scope.chooses(cluster),
                None => scope.cluster.is_empty() || scope.cluster.contains(name),
            };
            baselines.retain(|baseline| is_chosen(&baseline.cluster));
        }
        let known = |name: &&String| namespaces.values().flatten().any(|baseline| &&baseline.cluster == name);
        if scope.cluster.iter().any(|name| !known(&name)) || namespaces.values().all(Vec::is_empty) {
            let against =
                verify.against.as_ref().map_or("the generation".into(), |path| path.to_string_lossy());
            let message = format!("{against} does not have the Clusters that were asked for");
            bail!(Check::Scope.error(
                message,
                format!("check -n, --cluster and -l; it has the namespaces {}", some_of(all))
            ));
        }
        let only = if namespaces.len() == 1 { namespaces.keys().next().cloned() } else { None };
        session.recorder.note(Event::Scope { namespace: only.unwrap_or_default(), to_namespace: None });

        let verifications = namespaces.iter().map(async |(namespace, baselines)| {
            let labels = namespace_labels(namespace, discover::namespace(target, namespace).await?.as_ref());
            let verifier =
                Verifier::alone(session, target, namespace, &catalog, &admission, &labels, baselines);
            let (found, plan) = nodes::on_target(session, target, namespace, baselines).await?;
            for baseline in baselines {
                verifier.await_cluster(&baseline.cluster, &with_edits_while_held(baseline, &plan));
                let cluster = Key::new(CLUSTER, namespace, &baseline.cluster);
                if baseline.workload.is_none() && !session.skips_for(Check::Workload, &cluster) {
                    let message = "has no record of its Nodes from before, so they are not checked";
                    let finding = Check::Workload
                        .warning(message, "use --record on a move that can reach the workload cluster");
                    session.recorder.finding(finding.about(&cluster));
                }
            }
            let is_wanted = |baseline: &&Baseline| {
                !session.skips_for(Check::Workload, &Key::new(CLUSTER, namespace, &baseline.cluster))
            };
            let wanted: Vec<_> = baselines.iter().filter(is_wanted).cloned().collect();
            let checks = async {
                nodes::compare(options, session, &wanted, &[&plan], Stakes::Looking).await;
                check_wholeness(session, target, &found, &plan, baselines).await
            };
            verifier.beside(Box::pin(checks)).await
        });
        try_join_all(verifications).await.map(|_| Outcome::Done)
    };
    session.until_stopped(work).await
}

/// What the operator has put right in a held restore is no rollout.
fn with_edits_while_held(baseline: &Baseline, on_target: &Plan) -> Baseline {
    let mut baseline = baseline.clone();
    let is_held = |cluster: &&Object| marks::origin(cluster).is_some() && capi::is_paused(cluster);
    if let Some(cluster) = on_target.clusters().filter(is_held).find(|held| held.key.name == baseline.cluster)
    {
        baseline.accept_edits(cluster, &Vec::from_iter(on_target.objects()));
    }
    baseline
}

/// A Cluster runs well without a Secret that its move or its backup left out, until its next Machine boots.
async fn check_wholeness(
    session: &Session,
    target: &Api,
    found: &Source,
    plan: &Plan,
    before: &[Baseline],
) -> Result<()> {
    let denial = found.denied.0.first();
    if let Some(denial) = denial {
        let message = format!("not checked in full: whether the target has each required object: {denial}");
        session.recorder.finding(Check::Reference.warning(message, "allow that, and run this again"));
    }
    // A Machine that is being deleted outlives its server and its bootstrap config.
    let is_staying = |key: &Key| found.snapshot.get(key).is_some_and(|object| !object.is_terminating());
    let mut blamed: BTreeMap<(Key, Check), Vec<Finding>> = BTreeMap::new();
    let whole_in_sight = if denial.is_none() { &plan.units[..] } else { &[] };
    for unit in whole_in_sight {
        for cluster in unit.clusters().map(|cluster| &cluster.key) {
            blamed.insert((cluster.clone(), Check::Reference), Vec::new());
            let (before, now) = (
                before.iter().find(|it| it.cluster == cluster.name),
                authorities::of(cluster, &unit.members),
            );
            for finding in
                before.iter().flat_map(|it| wholeness::replaced_authorities(cluster, &it.authorities, &now))
            {
                blamed.entry((cluster.clone(), finding.check)).or_default().push(finding);
            }
        }
    }
    for mut lack in wholeness::lacks(plan, &found.snapshot) {
        lack.users.retain(is_staying);
        if denial.is_some() && !is_seen_to_lack(target, &found.catalog, &lack.key).await? {
            continue;
        }
        let remedy = if lack.key.is_secret() {
            "create it on the target, from the old management cluster or your own records"
        } else {
            "find out why it is missing before you create it: a controller may make a new server for it"
        };
        // A shared object answers for itself, so that its gap fails no Cluster that does not use it.
        let (finding, clusters) = (lack.finding("the target", remedy), lack.clusters(plan));
        let is_shared = |user: &&Key| plan.shared_objects().any(|shared| &shared.key == *user);
        for key in lack.users.iter().filter(is_shared).chain(clusters) {
            blamed.entry((key.clone(), finding.check)).or_default().push(finding.clone());
        }
    }
    for ((key, check), findings) in blamed {
        let findings = findings.into_iter().map(|finding| finding.unless_skipped(&session.settings.skipped));
        session.verified(&key, check, findings.collect());
    }
    Ok(())
}

/// What RBAC hid from a listing is not missing.
async fn is_seen_to_lack(target: &Api, catalog: &Catalog, key: &Key) -> Result<bool> {
    let Some(kind) = catalog.kind_of(key) else { return Ok(false) };
    let read = target.get(kind, key).await.map(|found| found.is_none());
    Ok(discover::Denied::default().or_empty(read)?)
}

/// Those in the scope by their namespace on the target, and all the namespaces that there are.
async fn baselines(
    verify: &Verify,
    options: &Options,
    session: &Session,
) -> Result<(BTreeMap<String, Vec<Baseline>>, BTreeSet<String>)> {
    let (asked, renamed) = (options.scope.namespace(), options.scope.to_namespace.as_deref());
    if let Some(RecordFile { mut namespaces, .. }) =
        verify.against.as_deref().map(RecordFile::read).transpose()?.flatten()
    {
        let all = namespaces.keys().cloned().collect();
        namespaces.retain(|name, _| renamed.or(asked).is_none_or(|wanted| wanted == name));
        return Ok((namespaces, all));
    }
    let backup = store::read(options, session, verify.against.as_ref().map(Place::new)).await?;
    let saved = store::open(session, backup, &Catalog::default())?;
    let mut namespaces = BTreeMap::new();
    for namespace in saved.namespaces().into_iter().filter(|name| asked.is_none_or(|asked| asked == name)) {
        let chosen = saved.objects.of(CLUSTER).filter(|cluster| options.scope.chooses(cluster));
        let (snapshot, plan, _) =
            saved.plan(&namespace, Some(chosen.map(|cluster| cluster.key.name.clone()).collect()));
        for lack in wholeness::lacks(&plan, &snapshot) {
            let remedy = "take a new backup once the target has it";
            session.recorder.finding(lack.finding("the backup", remedy).softened());
        }
        let earlier = namespaces.insert(renamed.unwrap_or(&namespace).to_owned(), Baseline::all_of(&plan));
        ensure!(earlier.is_none(), store::SEVERAL_NAMESPACES);
    }
    Ok((namespaces, saved.namespaces()))
}

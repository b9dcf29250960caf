//! Cuts a scope into namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tracing::info;

use super::{Connections, sides};
use crate::api::Api;
use crate::check::Check;
use crate::discover;
use crate::execute::Session;
use crate::flags::Options;
use crate::flags::scope::Scope;
use crate::journal::Journal;
use crate::model::Object;
use crate::model::content::some_of;

/// The share of a scope that is in one namespace.
#[derive(Clone)]
pub struct Part {
    pub namespace: String,
    /// `None` for all of it.
    pub chosen: Option<BTreeSet<String>>,
    pub has_clusters: bool,
    /// Known only with `-A`: it has a journal.
    pub is_begun: bool,
}

impl Part {
    pub fn whole(namespace: String) -> Self {
        Self { namespace, chosen: None, has_clusters: true, is_begun: false }
    }
}

/// One part for each namespace with a chosen Cluster, and then one for each of `more`.
pub fn of(scope: &Scope, clusters: &[Object], more: impl IntoIterator<Item = String>) -> Vec<Part> {
    let mut chosen: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for cluster in clusters.iter().filter(|cluster| scope.chooses(cluster)) {
        chosen.entry(cluster.key.namespace.clone()).or_default().insert(cluster.key.name.clone());
    }
    let more: BTreeSet<_> = more.into_iter().filter(|namespace| !chosen.contains_key(namespace)).collect();
    let part = |(namespace, names): (String, BTreeSet<String>)| Part {
        namespace,
        has_clusters: !names.is_empty(),
        is_begun: false,
        chosen: scope.is_narrowed().then_some(names),
    };
    chosen
        .into_iter()
        .chain(more.into_iter().map(|namespace| (namespace, BTreeSet::new())))
        .map(part)
        .collect()
}

/// Fails if `--cluster` names one that is neither among `clusters` nor `elsewhere`.
pub fn ensure_known(scope: &Scope, clusters: &[Object], elsewhere: &[Object], place: &str) -> Result<()> {
    let is_among =
        |name: &String, clusters: &[Object]| clusters.iter().any(|cluster| &cluster.key.name == name);
    let (moved, unknown): (Vec<_>, Vec<_>) = scope
        .cluster
        .iter()
        .filter(|name| !is_among(name, clusters))
        .partition(|name| is_among(name, elsewhere));
    for name in moved {
        info!("Cluster {name} is on the target, and no longer on the source");
    }
    if !unknown.is_empty() {
        let known = match clusters {
            [] => "it has no Cluster at all; check -n".to_owned(),
            _ => format!(
                "choose among {}",
                clusters.iter().map(|c| c.key.name.as_str()).collect::<Vec<_>>().join(", ")
            ),
        };
        bail!(Check::Scope.error(format!("{place} has no Cluster {}", some_of(unknown)), known));
    }
    Ok(())
}

/// The parts of the scope on the source.
pub async fn on_source(options: &Options, session: &Session, connections: &Connections) -> Result<Vec<Part>> {
    let scope = &options.scope;
    if !scope.all_namespaces && !scope.is_narrowed() {
        return Ok(vec![connections.part.clone()]);
    }
    let source = connections.source()?;
    let namespace = if scope.all_namespaces { None } else { Some(connections.part.namespace.as_str()) };
    let read = async {
        let identity = discover::identity(source).await?;
        if let Some(namespace) = namespace {
            // It decides the exit code if the target turns out to be down.
            let is_begun = Journal::stored(source, namespace).await.is_ok_and(|stored| !stored.is_empty());
            if is_begun && connections.target.is_some() {
                session.ledger.note_journal(namespace, source.side);
            }
        }
        let (clusters, unread) = match namespace {
            Some(_) => {
                let found = discover::clusters(source, namespace).await?;
                (found.with_context(|| discover::not_managing(source))?, Vec::new())
            }
            None => discover::all_clusters(source).await?,
        };
        let place = namespace.map_or("the source".into(), |name| format!("namespace {name} on the source"));
        if let Err(unknown) = ensure_known(scope, &clusters, &[], &place) {
            let Some(target) = &connections.target else { return Err(unknown) };
            let moved = discover::clusters(target, scope.to_namespace.as_deref().or(namespace)).await?;
            ensure_known(scope, &clusters, &moved.unwrap_or_default(), &place)?;
        }
        let mut more = Vec::from_iter(namespace.map(str::to_owned).into_iter().chain(unread));
        let mut begun = BTreeSet::new();
        if scope.all_namespaces {
            let traces = discover::traces(source, None).await?;
            begun.extend(traces.journals);
            more.extend(traces.leftovers);
            if let Some(target) = &connections.target {
                let note_begun = |_: &_| {
                    for name in &begun {
                        session.ledger.note_journal(name, source.side);
                    }
                };
                let traces = discover::traces(target, Some(&identity)).await.inspect_err(note_begun)?;
                begun.extend(traces.journals);
                more.extend(traces.leftovers);
            }
            more.extend(begun.iter().cloned());
            if !scope.is_narrowed() {
                more.extend(discover::namespaces_with_roots(source, &session.table).await?);
            }
        }
        let parts = of(scope, &clusters, more).into_iter();
        Ok(parts.map(|part| Part { is_begun: begun.contains(&part.namespace), ..part }).collect())
    };
    session.until_stopped(read).await
}

/// For `status` and `abort`: the namespace, or with `-A` each in which a run has left something.
pub async fn unfinished(
    options: &Options,
    session: &Session,
    connections: &Connections,
) -> Result<Vec<Part>> {
    if !options.scope.all_namespaces {
        return Ok(vec![connections.part.clone()]);
    }
    let read = async |api: &Arc<Api>| {
        discover::identity(api).await?;
        let traces = discover::traces(api, None).await?;
        Ok(&traces.journals | &traces.leftovers)
    };
    let (source, target) =
        session.until_stopped(sides::those_that_answer(session, connections, read)).await?;
    let namespaces: BTreeSet<_> = source.into_iter().chain(target).flatten().collect();
    Ok(namespaces.into_iter().map(Part::whole).collect())
}

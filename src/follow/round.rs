//! One round of the follower: it plans what is outdated, stores the parts that differ, and adds a generation.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use super::cache::{Changes, Contents, token};
use super::fleet::{Cluster, Fleet, Namespace, State};
use super::planning::{Interest, Planned, Surroundings};
use crate::api::Api;
use crate::backup::{Gap, Origin, stored_form};
use crate::check::{Check, Skips};
use crate::discover::{self, Definitions, kinds};
use crate::flags::scope::Scope;
use crate::model::capi::{self, CLUSTER};
use crate::model::managers::Managers;
use crate::model::{Key, Object, marks};
use crate::repository::{Commit, Label, Outlook, Writer};

/// How many Clusters are on their way to the store at a time.
const SIDE_BY_SIDE: usize = 4;

pub struct Rounds<'a> {
    api: &'a Arc<Api>,
    scope: &'a Scope,
    skips: &'a Skips,
    pub writer: Writer<'a>,
    origin: Origin,
    fleet: Fleet,
    /// The label of the part with the CRDs.
    definitions: Option<Label>,
    /// Those that have had an object. None is dropped, or a wipe would add a generation for each.
    used_kinds: BTreeSet<String>,
    /// `None` while a round is owed.
    last: Option<Ended>,
    /// The last round's gaps and its trouble, each of which is said once.
    said: HashSet<String>,
    gaps: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ended {
    Added,
    Unchanged,
    /// The generation before is kept as the latest.
    NoCluster,
    /// Another writer has pruned what was to be reused, so there is more to store.
    Overtaken,
}

impl Ended {
    pub fn trouble(self) -> Option<&'static str> {
        (self == Self::NoCluster)
            .then_some("the source has no whole Cluster in this scope, so nothing is stored")
    }
}

impl<'a> Rounds<'a> {
    pub fn new(
        api: &'a Arc<Api>,
        scope: &'a Scope,
        skips: &'a Skips,
        writer: Writer<'a>,
        origin: Origin,
    ) -> Self {
        Self {
            api,
            scope,
            skips,
            writer,
            origin,
            fleet: Fleet::default(),
            definitions: None,
            used_kinds: BTreeSet::new(),
            last: None,
            said: HashSet::new(),
            gaps: 0,
        }
    }

    pub fn source(&self) -> &str {
        &self.origin.source
    }

    pub fn is_owed(&self) -> bool {
        matches!(self.last, None | Some(Ended::Overtaken))
    }

    pub fn is_current(&self) -> bool {
        matches!(self.last, Some(Ended::Added | Ended::Unchanged)) && self.writer.is_complete()
    }

    pub fn gaps(&self) -> usize {
        self.gaps
    }

    pub fn redefine(&mut self) {
        (self.definitions, self.last) = (None, None);
    }

    pub fn note(&mut self, contents: &Contents, changes: &Changes, definitions: &Definitions) {
        self.last = None;
        self.fleet.note(
            contents,
            changes,
            self.origin.scope.namespace.as_deref(),
            &definitions.provider_namespaces,
        );
    }

    /// It may be cut short at any point, and the next one goes on from there.
    pub async fn run(&mut self, contents: &Contents, definitions: &Definitions) -> Result<Ended> {
        let time = Timestamp::now();
        let parts = Parts {
            api: self.api,
            contents,
            writer: &self.writer,
            source: &self.origin.source,
            skips: self.skips,
        };
        for (name, namespace) in &mut self.fleet.0 {
            namespace.forget(
                |cluster| matches!(&cluster.state, State::Stored { label, .. } if !parts.writer.has(label)),
            );
            if !namespace.is_current {
                parts.bring_up_to_date(name, namespace, self.scope, definitions).await?;
            }
        }
        let shared = stream::iter(self.fleet.shared()).map(|(namespace, keys)| parts.shared(namespace, keys));
        let mut labels = shared
            .buffered(SIDE_BY_SIDE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        labels.extend(self.fleet.labels().cloned());
        let mut about = Origin { time, gaps: self.fleet.gaps(), ..definitions.describe(&self.origin) };
        labels.push(self.store_definitions(contents, &about).await?);

        let ended = match self.writer.outlook(&labels, &mut about.gaps) {
            Outlook::NoCluster => Ended::NoCluster,
            Outlook::Same => Ended::Unchanged,
            Outlook::New => match self.writer.commit(&labels, &mut about).await? {
                Commit::Overtaken => Ended::Overtaken,
                Commit::Added(generation) => {
                    info!("stored generation {} (Clusters: {})", generation.id, generation.clusters());
                    Ended::Added
                }
            },
        };
        let notes = about.gaps.iter().map(Gap::to_string).chain(ended.trouble().map(Into::into)).collect();
        let before = std::mem::replace(&mut self.said, notes);
        self.said.difference(&before).for_each(|note| warn!("{note}"));
        (self.last, self.gaps) = (Some(ended), about.gaps.len());
        Ok(ended)
    }

    async fn store_definitions(&mut self, contents: &Contents, about: &Origin) -> Result<Label> {
        let mut seen = HashSet::new();
        for kind in contents.entries().map(|entry| &entry.kind).filter(|kind| seen.insert(Arc::as_ptr(kind)))
        {
            if self.used_kinds.insert(kind.resource()) {
                self.definitions = None;
            }
        }
        if let Some(label) = self.definitions.as_ref().filter(|label| self.writer.has(label)) {
            return Ok(label.clone());
        }
        let used = about.kinds.iter().filter(|kind| self.used_kinds.contains(&kind.resource()));
        let crds = kinds::portable(self.api, used).await?;
        let label = self.writer.store_definitions(&Origin { crds, ..about.clone() }).await?;
        Ok(self.definitions.insert(label).clone())
    }
}

/// Turns plans into parts in the store.
struct Parts<'p> {
    api: &'p Arc<Api>,
    contents: &'p Contents,
    writer: &'p Writer<'p>,
    source: &'p str,
    skips: &'p Skips,
}

impl Parts<'_> {
    async fn bring_up_to_date(
        &self,
        name: &str,
        namespace: &mut Namespace,
        scope: &Scope,
        definitions: &Definitions,
    ) -> Result<()> {
        let has_journal = self.contents.within(name).any(|entry| entry.is_journal);
        namespace.busy = if has_journal { discover::work_under_way(self.api, name).await? } else { None };
        if namespace.busy.is_none() {
            let around = Surroundings::new(self.contents, name, &definitions.provider_namespaces)?;
            let unplanned: Vec<_> =
                around.clusters().filter(|name| !namespace.clusters.contains_key(*name)).collect();
            let plan = async |cluster| {
                anyhow::Ok((cluster, self.cluster(&around, &Key::new(CLUSTER, name, cluster), scope).await?))
            };
            let mut planned = stream::iter(unplanned).map(plan).buffer_unordered(SIDE_BY_SIDE);
            while let Some(next) = planned.next().await {
                let (cluster, state) = next?;
                namespace.clusters.insert(cluster.into(), state);
            }
            let Planned { mut objects, interest, flaw, .. } = around.shared(namespace.needs())?;
            let has_clusters =
                namespace.clusters.values().any(|cluster| !matches!(cluster.state, State::Unchosen));
            let is_wanted = has_clusters
                || (!scope.is_narrowed() && objects.iter().any(|object| object.key.namespace == name));
            objects.retain(|_| is_wanted);
            namespace.shared = objects.into_iter().map(|object| object.key.clone()).collect();
            (namespace.shared_flaw, namespace.interest) = (flaw.filter(|_| is_wanted), interest);
        }
        namespace.is_current = true;
        Ok(())
    }

    async fn cluster(&self, around: &Surroundings<'_>, key: &Key, scope: &Scope) -> Result<Cluster> {
        let cluster = self.entry(key)?.object()?;
        if !scope.chooses(&cluster) {
            let interest =
                Interest { held: [token(&key.namespace, &key.name)].into(), ..Interest::default() };
            return Ok(Cluster { state: State::Unchosen, interest });
        }
        let Planned { objects, needs, interest, flaw } = around.cluster(&key.name)?;
        let fingerprints = objects.iter().map(|object| Ok(self.entry(&object.key)?.fingerprint));
        let label = Label::of_unit(self.source, &objects, &fingerprints.collect::<Result<Vec<_>>>()?);
        let last = self.writer.last_copy(&label.id).filter(|_| !self.skips.has(Check::WholeCopy, key));
        if let Some(flaw) = flaw.or_else(|| last?.loss(&label, capi::is_paused(&cluster))) {
            return Ok(Cluster { state: State::NotWhole(Gap::of_cluster(&cluster, flaw)), interest });
        }
        if self.writer.has(&label) {
            // A fleet that is stored already has nothing else to wait for, and a signal must get through.
            tokio::task::yield_now().await;
        } else {
            self.store(&label, objects).await?;
        }
        Ok(Cluster { state: State::Stored { label, needs }, interest })
    }

    async fn shared(&self, namespace: &str, keys: BTreeSet<&Key>) -> Result<Label> {
        let entries = keys.into_iter().map(|key| self.entry(key)).collect::<Result<Vec<_>>>()?;
        let fingerprints: Vec<_> = entries.iter().map(|entry| entry.fingerprint).collect();
        let label =
            Label::of_shared(self.source, namespace, entries.iter().map(|entry| &*entry.uid), &fingerprints);
        if !self.writer.has(&label) {
            self.store(&label, entries.iter().map(|entry| entry.object()).collect::<Result<_>>()?).await?;
        }
        Ok(label)
    }

    fn entry(&self, key: &Key) -> Result<&super::cache::Entry> {
        self.contents.get(key).map(|entry| &**entry).with_context(|| format!("{key} has gone"))
    }

    /// Only now are the values of Secrets read, and only of those that are stored.
    async fn store(&self, label: &Label, objects: Vec<Object>) -> Result<()> {
        let paused_by_user = objects
            .iter()
            .filter(|object| marks::paused_by_user(object))
            .map(|cluster| cluster.key.clone())
            .collect();
        let whole = async |object: Object| {
            let object = match object.kind.is_data() {
                true => self
                    .api
                    .refresh(&object)
                    .await?
                    .with_context(|| format!("{} has just been deleted", object.key))?,
                false => object,
            };
            anyhow::Ok(stored_form(&object, &Managers::default()))
        };
        self.writer.store(label, try_join_all(objects.into_iter().map(whole)).await?, paused_by_user).await
    }
}

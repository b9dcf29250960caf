//! One round of the follower: it plans what is outdated, stores the parts that differ, and has the writer commit them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use super::Follower;
use super::cache::{Changes, Contents, Entry, token};
use super::fleet::{Cluster, Fleet, Namespace};
use super::planning::{Interest, Planned, Surroundings};
use crate::backup::{Written, stored_form};
use crate::check::copies::Found;
use crate::check::wholeness::Lack;
use crate::discover::{self, Definitions, kinds};
use crate::model::capi::{self, CLUSTER};
use crate::model::managers::Managers;
use crate::model::saved::Cause;
use crate::model::saved::{Label, Origin};
use crate::model::{Key, Object, marks};
use crate::repository::{self, ClusterNames, Commit, Generation, Writer, fingerprint};
use crate::store::SIDE_BY_SIDE;
use crate::sync::try_all;

pub struct Rounds<'a> {
    follower: &'a Follower<'a>,
    pub writer: Writer<'a>,
    /// Of the last round.
    pub origin: Origin,
    fleet: Fleet,
    /// The label of the part with the CRDs.
    pub definitions: Option<Label>,
    /// Those that have had an object. None is dropped, or a wipe would add a generation for each.
    used_kinds: BTreeSet<String>,
    /// What [`discover::others::owned`] gave.
    pub others: Vec<Object>,
    /// Of every Cluster that it has stored, so that the log can name one that has gone.
    names: ClusterNames,
}

impl<'a> Rounds<'a> {
    pub fn new(follower: &'a Follower, writer: Writer<'a>, origin: Origin) -> Self {
        let (fleet, definitions, used_kinds, others, names) = Default::default();
        Self { follower, writer, origin, fleet, definitions, used_kinds, others, names }
    }

    /// `unread` are the namespaces in which some kind cannot be listed, each with the reason.
    pub fn note(
        &mut self,
        (contents, changes): &(Contents, Changes),
        unread: BTreeMap<String, String>,
        definitions: &Definitions,
    ) {
        let only = self.origin.scope.namespace.as_deref();
        self.fleet.note(contents, changes, only, &definitions.provider_namespaces);
        for namespace in self.fleet.0.values_mut() {
            namespace.is_current &= namespace.unread.is_none();
        }
        for (name, cause) in unread.into_iter().filter(|(name, _)| only.is_none_or(|only| only == name)) {
            let unread = Some(Cause::Other.since(cause));
            self.fleet.0.insert(name, Namespace { is_current: true, unread, ..Namespace::default() });
        }
    }

    /// It may be cut short at any point, and the next one goes on from there.
    pub async fn run(
        &mut self,
        contents: &Contents,
        definitions: &Definitions,
    ) -> Result<(Written, Vec<Generation>)> {
        let time = Timestamp::now();
        self.writer.look().await?;
        let parts =
            Parts { follower: self.follower, contents, writer: &self.writer, source: &self.origin.source };
        for (name, namespace) in &mut self.fleet.0 {
            namespace.forget(|cluster| {
                cluster.stored.as_ref().is_some_and(|found| !parts.writer.has(&found.label))
            });
            if !namespace.is_current {
                parts.bring_up_to_date(name, namespace, definitions).await?;
                for (cluster, planned) in &namespace.clusters {
                    let ids = planned.stored.iter().flat_map(|found| found.label.cluster_ids());
                    self.names.extend(ids.map(|id| (id.clone(), Key::new(CLUSTER, name, cluster))));
                }
            }
        }
        let lacks: Vec<_> = self.fleet.at_rest().flat_map(|namespace| namespace.lacks.clone()).collect();
        let shared =
            stream::iter(self.fleet.shared()).map(|(namespace, keys)| parts.shared(namespace, keys, &lacks));
        let shared: Vec<_> = shared.buffered(SIDE_BY_SIDE).try_collect().await?;

        let described = definitions.describe(&self.origin);
        self.origin = Origin { time, gaps: self.fleet.gaps(), unsaved: self.unsaved(), ..described };
        let definitions = self.store_definitions(contents).await?;
        let units = self.fleet.clusters().filter_map(|cluster| cluster.stored.as_ref());
        let (found, skips) =
            (Vec::from_iter(shared.iter().chain(units)), &self.follower.session.settings.skipped);
        if found.is_empty() && self.writer.basis().is_none() {
            return Ok((Written { gaps: self.origin.gaps.clone(), ..Written::default() }, Vec::new()));
        }
        match self.writer.commit((&found, &definitions), &self.origin, skips, false).await? {
            Commit::Done(written, added) => Ok((written, added)),
            Commit::Overtaken => bail!("another writer has pruned the generation that this one builds on"),
        }
    }

    /// For the log, of a generation that the last round has added.
    pub fn describe(&self, generation: &Generation) -> String {
        let state = if generation.complete { "generation" } else { "the incomplete generation" };
        let summary = format!("{state} {} (Clusters: {})", generation.id, generation.clusters());
        match self.writer.basis() {
            Some(basis) => {
                format!("{summary}: {}", repository::Changes::between(basis, generation).named(&self.names))
            }
            None => summary,
        }
    }

    fn unsaved(&self) -> BTreeSet<Key> {
        let stored =
            self.fleet.clusters().filter(|cluster| cluster.stored.is_some()).map(|cluster| &cluster.interest);
        let interests = stored.chain(self.fleet.at_rest().map(|namespace| &namespace.interest));
        let held: HashSet<_> = interests.flat_map(|interest| &interest.held).collect();
        let is_tied = |other: &&Object| {
            other.owners().any(|owner| held.contains(&token(&other.key.namespace, &owner.key("").name)))
        };
        self.others.iter().filter(is_tied).map(|other| other.key.clone()).collect()
    }

    async fn store_definitions(&mut self, contents: &Contents) -> Result<Label> {
        let mut seen = HashSet::new();
        let entries = contents.namespaces().flat_map(|namespace| contents.within(namespace));
        for kind in entries.map(|entry| &entry.kind).filter(|kind| seen.insert(Arc::as_ptr(kind))) {
            if self.used_kinds.insert(kind.resource()) {
                self.definitions = None;
            }
        }
        if let Some(label) = self.definitions.as_ref().filter(|label| self.writer.has(label)) {
            return Ok(label.clone());
        }
        let used = self.origin.kinds.iter().filter(|kind| self.used_kinds.contains(&kind.resource()));
        let crds = kinds::portable(self.follower.api, used).await?;
        let label = self.writer.store_definitions(&Origin { crds, ..self.origin.clone() }).await?;
        Ok(self.definitions.insert(label).clone())
    }
}

/// Turns plans into parts in the store.
struct Parts<'p> {
    follower: &'p Follower<'p>,
    contents: &'p Contents,
    writer: &'p Writer<'p>,
    source: &'p str,
}

impl Parts<'_> {
    async fn bring_up_to_date(
        &self,
        name: &str,
        namespace: &mut Namespace,
        definitions: &Definitions,
    ) -> Result<()> {
        let has_journal = self.contents.within(name).any(|entry| entry.detail.is_journal);
        let work = if has_journal { discover::work_under_way(self.follower.api, name).await? } else { None };
        namespace.unread = work.map(|reason| Cause::Move.since(reason));
        if namespace.unread.is_none() && self.is_being_swept(name, namespace).await? {
            namespace.unread = Some(Cause::Deletion.since(format!("namespace {name} is being deleted")));
        }
        if namespace.unread.is_none() {
            let around = Surroundings::new(self.contents, name, &definitions.provider_namespaces)?;
            let unplanned: Vec<_> =
                around.clusters().filter(|name| !namespace.clusters.contains_key(*name)).collect();
            let plan = async |cluster| {
                anyhow::Ok((cluster, self.cluster(&around, &Key::new(CLUSTER, name, cluster)).await?))
            };
            let mut planned = stream::iter(unplanned).map(plan).buffer_unordered(SIDE_BY_SIDE);
            while let Some((cluster, state)) = planned.try_next().await? {
                namespace.clusters.insert(cluster.into(), state);
            }
            let Planned { mut objects, interest, lacks, .. } = around.shared(namespace.needs())?;
            let is_wanted = namespace.clusters.values().any(|cluster| cluster.stored.is_some())
                || (!self.follower.options.scope.is_narrowed()
                    && objects.iter().any(|object| object.key.namespace == name));
            if !is_wanted {
                objects.clear();
            }
            namespace.shared = objects.into_iter().map(|object| object.key.clone()).collect();
            namespace.lacks = lacks;
            namespace.interest = interest;
        }
        namespace.is_current = true;
        Ok(())
    }

    /// The deletion of a namespace goes kind by kind, and may take shared objects seconds before any Cluster shows it.
    async fn is_being_swept(&self, name: &str, namespace: &Namespace) -> Result<bool> {
        if namespace.shared.iter().all(|key| self.contents.get(key).is_some()) {
            return Ok(false);
        }
        let mut has_sound_cluster = false;
        for cluster in self.contents.within(name).filter(|entry| entry.kind.is(CLUSTER)) {
            has_sound_cluster |= !cluster.object()?.is_terminating();
        }
        let found =
            discover::Denied::default().or_empty(discover::namespace(self.follower.api, name).await)?;
        Ok(has_sound_cluster && found.is_some_and(|found| found.is_terminating()))
    }

    async fn cluster(&self, around: &Surroundings<'_>, key: &Key) -> Result<Cluster> {
        let cluster = self.entry(key)?.object()?;
        if !self.follower.options.scope.chooses(&cluster) {
            let interest =
                Interest { held: [token(&key.namespace, &key.name)].into(), ..Interest::default() };
            return Ok(Cluster { stored: None, needs: Vec::new(), interest });
        }
        let Planned { objects, needs, interest, lacks } = around.cluster(&key.name)?;
        let fingerprints = objects.iter().map(|object| Ok(self.entry(&object.key)?.detail.fingerprint));
        let mut found = Found::unit(self.source, &objects, &lacks, capi::is_paused(&cluster));
        found.label.content = fingerprint::content(fingerprints.collect::<Result<Vec<_>>>()?);
        // The cache has no Secret's values, so it cannot tell of the authorities.
        if let Some(stored) = self.writer.stored_label(&found.label) {
            found.label.essentials = stored.essentials;
            // A fleet that is stored already has nothing else to wait for, and a signal must get through.
            tokio::task::yield_now().await;
        } else {
            let objects = self.with_values(objects).await?;
            found.label.essentials = Label::of_unit(self.source, &objects).essentials;
            self.store(&found.label, &objects).await?;
        }
        Ok(Cluster { stored: Some(found), needs, interest })
    }

    async fn shared(&self, namespace: &str, keys: BTreeSet<&Key>, lacks: &[Lack]) -> Result<Found> {
        let entries = keys.iter().map(|key| self.entry(key)).collect::<Result<Vec<_>>>()?;
        let named: Vec<_> = keys.into_iter().zip(entries.iter().map(|entry| &*entry.uid)).collect();
        let mut found = Found::shared(self.source, namespace, &named, lacks);
        found.label.content = fingerprint::content(entries.iter().map(|entry| entry.detail.fingerprint));
        if !self.writer.has(&found.label) {
            let objects = entries.iter().map(|entry| entry.object()).collect::<Result<_>>()?;
            self.store(&found.label, &self.with_values(objects).await?).await?;
        }
        Ok(found)
    }

    fn entry(&self, key: &Key) -> Result<&Entry> {
        self.contents.get(key).map(|entry| &**entry).with_context(|| format!("{key} has gone"))
    }

    /// Only now are the values of Secrets read, and only of those that are stored.
    async fn with_values(&self, objects: Vec<Object>) -> Result<Vec<Object>> {
        let whole = async |object: Object| {
            if !object.kind.is_data() {
                return Ok(object);
            }
            self.follower
                .api
                .refresh(&object)
                .await?
                .with_context(|| format!("{} has just been deleted", object.key))
        };
        try_all(objects.into_iter().map(whole)).await
    }

    async fn store(&self, label: &Label, objects: &[Object]) -> Result<()> {
        let paused =
            objects.iter().filter(|object| marks::paused_by_user(object)).map(|cluster| cluster.key.clone());
        let stored = objects.iter().map(|object| stored_form(object, &Managers::default()));
        self.writer.store(label, stored.collect(), paused.collect()).await
    }
}

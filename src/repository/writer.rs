//! Adds generations of one scope. It sends only the parts that the generation before lacks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::generation::{self, FORMAT, Generation, Part};
use super::{Contents, Label, Location, Repository, SIDE_BY_SIDE, State};
use crate::backup::{self, Gap, Holds, Keys, Origin, Reach, sha256};
use crate::model::{Key, Object};
use crate::sync::Locked;

/// Far less than a prune leaves a part that no index names.
const FRESH: Duration = Duration::from_hours(1);

pub struct Writer<'r> {
    repository: &'r Repository,
    /// Of the generations, without their kinds.
    origin: Origin,
    keys: Keys,
    sealed_key: Option<String>,
    encryption: Option<String>,
    /// The scope's latest good generation, as far as this writer knows.
    last_good: Option<Arc<Generation>>,
    /// The one whose parts are reused: this writer's last, or else `last_good` if it has the same keys.
    parent: Option<Arc<Generation>>,
    /// Its parts, by their labels' IDs.
    inherited: HashMap<String, Arc<Part>>,
    /// The same for those that were sent since, with the time.
    sent: Mutex<HashMap<String, (Arc<Part>, SystemTime)>>,
}

/// How a generation would compare with the one before.
#[derive(Debug, PartialEq)]
pub enum Outlook {
    /// A wiped source must not become the latest generation.
    NoCluster,
    Same,
    New,
}

pub enum Commit {
    Added(Arc<Generation>),
    /// The parts that it was to reuse are no longer safe. Store what [`Writer::has`] now denies, and try again.
    Overtaken,
}

impl<'r> Writer<'r> {
    /// Refuses keys that would leave Secrets in the clear, unless that is `meant`.
    pub fn ensure_keys_suit(location: &Location, keys: &Keys, meant: bool) -> Result<()> {
        ensure!(!meant || keys.is_empty(), "--no-encryption goes with no key, and no CAPI_MOVE_PASSPHRASE");
        ensure!(
            meant || !keys.is_empty() || matches!(location, Location::Folder(_)),
            "a backup holds each cluster's CA keys, so a bucket gets it encrypted: give --recipient with a public \
             key from `age-keygen`, or else --no-encryption"
        );
        keys.ensure_fit_to_write()
    }

    pub async fn new(
        repository: &'r Repository,
        keys: &Keys,
        no_encryption: bool,
        origin: &Origin,
    ) -> Result<Self> {
        let contents = repository.contents().await?;
        let mut writer = Self {
            repository,
            origin: Origin { kinds: Vec::new(), crds: Vec::new(), ..origin.clone() },
            keys: keys.clone(),
            sealed_key: None,
            encryption: keys.fingerprint(),
            last_good: None,
            parent: None,
            inherited: HashMap::new(),
            sent: Mutex::default(),
        };
        let last = writer.last_good_in(&contents);
        ensure!(
            no_encryption
                || !keys.is_empty()
                || contents.finished().next_back().is_none_or(|last| last.generation.encryption.is_none()),
            "the repository's latest generation is encrypted: give --recipient, or else --no-encryption"
        );
        if keys.has_passphrase() {
            let earlier = last.as_ref().and_then(|last| BASE64_STANDARD.decode(last.key.as_ref()?).ok());
            let keys = keys.clone();
            let (inner, sealed) = spawn_blocking(move || keys.inner_or_new(earlier)).await??;
            (writer.keys, writer.sealed_key) = (inner, Some(BASE64_STANDARD.encode(sealed)));
        }
        writer.inherit(last);
        writer.check_parts(usize::MAX).await?;
        Ok(writer)
    }

    pub fn scope(&self) -> String {
        Label::of_scope(&self.origin)
    }

    pub fn last_good(&self) -> Option<&Arc<Generation>> {
        self.last_good.as_ref()
    }

    fn last_good_in(&self, contents: &Contents) -> Option<Arc<Generation>> {
        let scope = self.scope();
        let last =
            contents.listed.iter().rfind(|listed| listed.is_good() && listed.generation.scope == scope);
        last.map(|listed| listed.generation.clone())
    }

    fn has_our_keys(&self, generation: &Generation) -> bool {
        generation.encryption == self.encryption && generation.key == self.sealed_key
    }

    fn inherit(&mut self, last_good: Option<Arc<Generation>>) {
        self.set_parent(last_good.clone().filter(|last| self.has_our_keys(last)));
        self.last_good = last_good;
    }

    fn set_parent(&mut self, parent: Option<Arc<Generation>>) {
        let parts = parent.iter().flat_map(|parent| &parent.parts);
        self.inherited = parts.map(|part| (part.label.id.clone(), part.clone())).collect();
        self.parent = parent;
    }

    pub fn is_complete(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.complete)
    }

    /// Goes on from whatever the repository has, if this writer's generation is gone or damaged there.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.repository.mark().await?;
        let contents = self.repository.contents().await?;
        let own = self.parent.as_ref().map(|own| &own.id);
        if !contents
            .finished()
            .any(|listed| listed.state != State::Damaged && Some(&listed.generation.id) == own)
        {
            self.sent.locked().clear();
            self.inherit(self.last_good_in(&contents));
        }
        Ok(())
    }

    /// Reads up to `most` of the parts that it would reuse, and stops reusing those that are damaged.
    pub async fn check_parts(&mut self, most: usize) -> Result<()> {
        let is_damaged = async |part: Arc<Part>| {
            let bytes = self.repository.store.get(&part.path()).await?;
            anyhow::Ok(bytes.is_some_and(|bytes| !part.is_intact(&bytes)).then_some(part))
        };
        let sample =
            fastrand::choose_multiple(self.inherited.values().cloned(), most.min(self.inherited.len()));
        let checks = stream::iter(sample).map(is_damaged).buffer_unordered(SIDE_BY_SIDE);
        for part in checks.try_collect::<Vec<_>>().await?.into_iter().flatten() {
            warn!(
                "{} is damaged, and with it each generation that has it; it will be written anew",
                part.path()
            );
            self.inherited.remove(&part.label.id);
        }
        Ok(())
    }

    /// The label of a unit in the last good generation.
    pub fn last_copy(&self, id: &str) -> Option<&Label> {
        self.last_good.as_ref()?.units().find(|label| label.id == id)
    }

    fn part(&self, label: &Label) -> Option<Arc<Part>> {
        let is_fresh = |(_, at): &&(_, SystemTime)| at.elapsed().is_ok_and(|age| age < FRESH);
        let sent = self.sent.locked().get(&label.id).filter(is_fresh).map(|(part, _)| part.clone());
        self.inherited.get(&label.id).cloned().into_iter().chain(sent).find(|part| &part.label == label)
    }

    pub fn has(&self, label: &Label) -> bool {
        self.part(label).is_some()
    }

    /// `objects` are in their stored form.
    pub async fn store(
        &self,
        label: &Label,
        objects: Vec<Object>,
        paused_by_user: BTreeSet<Key>,
    ) -> Result<()> {
        self.send(label, Origin { paused_by_user, ..self.origin.clone() }, objects).await
    }

    /// Stores the kinds, CRDs and providers of `origin`, unless they are as before.
    pub async fn store_definitions(&self, origin: &Origin) -> Result<Label> {
        let label = Label::of_definitions(origin);
        if !self.has(&label) {
            self.send(&label, origin.clone(), Vec::new()).await?;
        }
        Ok(label)
    }

    async fn send(&self, label: &Label, origin: Origin, objects: Vec<Object>) -> Result<()> {
        let origin = Origin { time: Timestamp::now(), gaps: Vec::new(), ..origin };
        let bytes = self.pack(origin, objects).await?;
        let file = format!("{:.32}{}", sha256(&bytes), generation::archive_ending(self.encryption.is_some()));
        let part = Arc::new(Part { file, bytes: bytes.len() as u64, label: label.clone() });
        self.repository.store.put(&part.path(), bytes).await?;
        self.sent.locked().insert(label.id.clone(), (part, SystemTime::now()));
        Ok(())
    }

    async fn pack(&self, origin: Origin, objects: Vec<Object>) -> Result<Vec<u8>> {
        let keys = self.keys.clone();
        spawn_blocking(move || backup::pack(&keys, &origin, &objects)).await?
    }

    /// The last good generation's parts that stand in for a gap.
    fn behind(&self, gap: &Gap) -> Vec<Arc<Part>> {
        let Some(last) = self.last_good.as_ref().filter(|_| gap.holds != Holds::WhatWasThere) else {
            return Vec::new();
        };
        let namespace = Label::of_namespace(&self.origin.source, &gap.namespace);
        let id = if let Reach::Cluster { uid, .. } = &gap.reach {
            Label::id_of_cluster(uid)
        } else {
            String::new()
        };
        let is_in_gap =
            |label: &Label| label.id == id || (gap.reach == Reach::Namespace && label.namespace == namespace);
        let units: Vec<_> =
            last.parts.iter().filter(|part| part.label.clusters > 0 && is_in_gap(&part.label)).collect();
        if units.is_empty() && gap.reach != Reach::SharedObjects {
            return Vec::new();
        }
        // What they share may go before they do: in their namespace, in one that they use, or in one with no Cluster.
        let inhabited: HashSet<_> = last.units().map(|label| &label.namespace).collect();
        let used: HashSet<_> = units.iter().flat_map(|part| &part.label.uses).chain([&namespace]).collect();
        let is_shared = |label: &Label| {
            label.clusters == 0 && (used.contains(&label.namespace) || !inhabited.contains(&label.namespace))
        };
        last.parts.iter().filter(|part| is_shared(&part.label)).chain(units).cloned().collect()
    }

    /// The generation that `labels` make, with earlier copies in the `gaps`, which are told so.
    fn draft(&self, labels: &[Label], gaps: &mut [Gap]) -> Option<(Vec<Arc<Part>>, bool)> {
        let (mut ids, mut parts, mut complete) = (HashSet::new(), Vec::new(), true);
        ids.extend(labels.iter().map(|label| label.id.clone()));
        let can_reuse = self.last_good.as_ref().is_some_and(|last| self.has_our_keys(last));
        for gap in gaps {
            match self.behind(gap) {
                none if none.is_empty() => {}
                behind if can_reuse => {
                    gap.holds = Holds::EarlierCopy;
                    parts.extend(behind.into_iter().filter(|part| ids.insert(part.label.id.clone())));
                }
                _ => (gap.holds, complete) = (Holds::Nothing, false),
            }
        }
        parts.extend(labels.iter().map(|label| self.part(label)).collect::<Option<Vec<_>>>()?);
        // An object that is in two parts is taken from the one with its Cluster.
        parts.sort_by_key(|part| part.label.clusters > 0);
        Some((parts, complete))
    }

    pub fn outlook(&self, labels: &[Label], gaps: &mut [Gap]) -> Outlook {
        let files = |parts: &[Arc<Part>]| parts.iter().map(|part| part.file.clone()).collect::<HashSet<_>>();
        let Some((parts, _)) = self.draft(labels, gaps) else { return Outlook::New };
        let is_same = |parent: &Arc<Generation>| {
            files(&parts) == files(&parent.parts)
                && parent.gaps_digest == Label::of_gaps(&self.origin.source, gaps)
        };
        match parts.iter().any(|part| part.label.clusters > 0) {
            false => Outlook::NoCluster,
            true if self.parent.as_ref().is_some_and(is_same) => Outlook::Same,
            true => Outlook::New,
        }
    }

    /// `about` gives the time, the providers and the gaps.
    pub async fn commit(&mut self, labels: &[Label], about: &mut Origin) -> Result<Commit> {
        let Some((parts, complete)) = self.draft(labels, &mut about.gaps) else {
            return Ok(Commit::Overtaken);
        };
        let generation = Generation {
            format: FORMAT,
            id: format!("{:012x}", fastrand::u64(..1 << 48)),
            time: about.time,
            scope: self.scope(),
            encryption: self.encryption.clone(),
            key: self.sealed_key.clone(),
            complete,
            gaps: about.gaps.len(),
            gaps_digest: Label::of_gaps(&self.origin.source, &about.gaps),
            parts,
        };
        let head =
            self.pack(Origin { kinds: Vec::new(), crds: Vec::new(), ..about.clone() }, Vec::new()).await?;
        let (store, index) = (&self.repository.store, generation::index_file(&generation.id));
        // From here on, an index names the parts that are new, and a prune of that index may take them.
        let mut sent = std::mem::take(&mut *self.sent.locked());
        let indexed = store.put(&index, generation.encode()?).await;
        if indexed.is_err() {
            std::mem::swap(&mut sent, &mut *self.sent.locked());
        }
        indexed?;
        // If the parent is still there, a prune that removes it will see this index, and spare its parts.
        if let Some(parent) = &self.parent
            && !store.has(&generation::index_file(&parent.id)).await?
        {
            return self.catch_up().await.map(|()| Commit::Overtaken);
        }
        store.put(&generation.head_file(), head).await?;
        let generation = self.repository.remember(generation);
        self.set_parent(Some(generation.clone()));
        if complete {
            self.last_good = Some(generation.clone());
        }
        Ok(Commit::Added(generation))
    }
}

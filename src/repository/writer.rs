//! Adds generations of one scope, for a single backup and for the follower. It sends only the parts that the
//! repository lacks, and goes by a listing of that moment.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::generation::{self, FORMAT, Generation, Part};
use super::{Claims, Listed, Location, Repository, State};
use crate::backup::{self, Keys, Written};
use crate::check::Skips;
use crate::check::copies::{self, Found};
use crate::model::digest::short;
use crate::model::saved::{Gap, Label, Origin};
use crate::model::{Key, Object};
use crate::sync::Locked;

/// Far less than a prune leaves a part that no index names.
const FRESH: Duration = Duration::from_hours(1);

pub struct Writer<'r> {
    repository: &'r Repository,
    /// Of the generations, without their kinds.
    origin: Origin,
    keys: Keys,
    /// What all of its generations have in common.
    blank: Generation,
    /// The scope's last complete generation, which the next one has to be as good as.
    basis: Option<Listed>,
    /// Its last of all, which may be the same.
    newest: Option<Listed>,
    /// The intact parts of those two that are under our keys, by ID and content.
    reusable: HashMap<(String, String), Arc<Part>>,
    /// The same for those that were sent since, with the time.
    sent: Mutex<HashMap<String, (Arc<Part>, SystemTime)>>,
    /// The IDs of the Clusters that another management cluster has taken over. What the source has of them is no
    /// longer the truth, and must not become the newest backup.
    claimed: BTreeSet<String>,
}

pub enum Commit {
    /// With the generations that were added, of which a restore takes the first if it is complete.
    Done(Written, Vec<Generation>),
    /// A prune has taken what it was to reuse. Look again, store what is no longer known, and try again.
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
        ensure!(
            no_encryption
                || !keys.is_empty()
                || contents.finished().next_back().is_none_or(|last| last.generation.encryption.is_none()),
            "the repository's latest generation is encrypted: give --recipient, or else --no-encryption"
        );
        let (scope, encryption, mut keys) = (origin.subject(), keys.fingerprint(), keys.clone());
        let mut blank = Generation { format: FORMAT, scope, encryption, ..Generation::default() };
        if keys.has_passphrase() {
            let last = contents.of_scope(&blank.scope).rfind(|listed| listed.generation.complete);
            let earlier = last.and_then(|last| BASE64_STANDARD.decode(last.generation.key.as_ref()?).ok());
            let (inner, sealed) = spawn_blocking(move || keys.inner_or_new(earlier)).await??;
            keys = inner;
            blank.key = Some(BASE64_STANDARD.encode(sealed));
        }
        let origin = Origin { kinds: Vec::new(), crds: Vec::new(), ..origin.clone() };
        let (basis, newest, reusable, sent, claimed) = Default::default();
        Ok(Self { repository, origin, keys, blank, basis, newest, reusable, sent, claimed })
    }

    pub fn scope(&self) -> &str {
        &self.blank.scope
    }

    pub fn basis(&self) -> Option<&Generation> {
        self.basis.as_ref().map(|listed| &*listed.generation)
    }

    /// Finds what the repository has now, and reads back what it would build on.
    pub async fn look(&mut self) -> Result<()> {
        self.repository.mark().await?;
        let (mut contents, claims) =
            tokio::try_join!(self.repository.contents(), Claims::read(self.repository))?;
        self.claimed = claims.against(&self.origin.source);
        let newest = contents.of_scope(self.scope()).next_back();
        let basis = contents.of_scope(self.scope()).rfind(|listed| listed.generation.complete);
        let ids = [basis, newest]
            .map(|listed| listed.map(|listed| listed.generation.id.clone()).unwrap_or_default());
        self.repository.read_back(&mut contents, |generation| ids.contains(&generation.id)).await?;
        [self.basis, self.newest] =
            ids.map(|id| contents.finished().find(|listed| listed.generation.id == id).cloned());
        self.sent.locked().retain(|_, (part, _)| contents.files.contains_key(&part.path()));
        let parents = self.parents().filter(|parent| parent.generation.has_keys_of(&self.blank));
        self.reusable = parents
            .flat_map(Listed::intact_parts)
            .map(|part| (identity(&part.label), part.clone()))
            .collect();
        Ok(())
    }

    fn parents(&self) -> impl Iterator<Item = &Listed> {
        self.basis.iter().chain(&self.newest)
    }

    fn part(&self, label: &Label) -> Option<Arc<Part>> {
        let is_fresh = |(_, at): &&(_, SystemTime)| at.elapsed().is_ok_and(|age| age < FRESH);
        let sent = self.sent.locked().get(&label.id).filter(is_fresh).map(|(part, _)| part.clone());
        let sent = sent.filter(|part| part.label.content == label.content);
        sent.or_else(|| self.reusable.get(&identity(label)).cloned())
    }

    /// Whether it is there, or is not to be stored at all.
    pub fn has(&self, label: &Label) -> bool {
        self.part(label).is_some() || self.is_claimed(label)
    }

    fn is_claimed(&self, label: &Label) -> bool {
        label.cluster_ids().any(|id| self.claimed.contains(id))
    }

    /// The label that these very objects were stored with, unless it is too old to tell of their authorities.
    pub fn stored_label(&self, label: &Label) -> Option<Label> {
        self.part(label).map(|part| part.label.clone()).filter(|label| !label.has_only_counts())
    }

    /// Sends a part unless it is there. `objects` are in their stored form.
    pub async fn store(
        &self,
        label: &Label,
        objects: Vec<Object>,
        paused_by_user: BTreeSet<Key>,
    ) -> Result<()> {
        let origin = Origin { paused_by_user, namespace_labels: Default::default(), ..self.origin.clone() };
        self.send(label, origin, objects).await
    }

    /// Stores the kinds, CRDs, providers and namespaces' labels of `origin`.
    pub async fn store_definitions(&self, origin: &Origin) -> Result<Label> {
        let names: Vec<_> = origin.crds.iter().filter_map(|crd| crd["metadata"]["name"].as_str()).collect();
        let mut definitions = vec![json!(origin.kinds), json!(origin.crds), json!(origin.providers)];
        definitions.extend(origin.namespace_labels.iter().map(|labels| json!(labels)));
        let content = short(&json!(definitions).to_string());
        let label = Label { content, objects: 0, ..Label::of_shared(&origin.source, "", &names) };
        self.send(&label, origin.clone(), Vec::new()).await.map(|()| label)
    }

    async fn send(&self, label: &Label, origin: Origin, objects: Vec<Object>) -> Result<()> {
        if self.has(label) {
            return Ok(());
        }
        let origin = Origin { time: Timestamp::now(), gaps: Vec::new(), unsaved: BTreeSet::new(), ..origin };
        let bytes = self.pack(origin, objects).await?;
        let file = generation::digest(&bytes) + generation::archive_ending(self.blank.encryption.is_some());
        let part = Arc::new(Part { file, bytes: bytes.len() as u64, label: label.clone() });
        self.repository.store.put(&part.path(), bytes).await?;
        self.sent.locked().insert(label.id.clone(), (part, SystemTime::now()));
        Ok(())
    }

    async fn pack(&self, origin: Origin, objects: Vec<Object>) -> Result<Vec<u8>> {
        let keys = self.keys.clone();
        spawn_blocking(move || backup::pack(&keys, &origin, &objects)).await?
    }

    /// Makes a generation of parts that have been stored. Where an earlier copy is better it stands in, and what was
    /// `found` goes into an incomplete generation after that one. With `is_forced` it adds one though nothing has changed.
    pub async fn commit(
        &self,
        (found, definitions): (&[&Found], &Label),
        about: &Origin,
        skips: &Skips,
        is_forced: bool,
    ) -> Result<Commit> {
        let found = &Vec::from_iter(found.iter().copied().filter(|found| !self.is_claimed(&found.label)));
        let labelled = |label: &Label| {
            self.part(label).map(|part| {
                Arc::new(Part { file: part.file.clone(), bytes: part.bytes, label: label.clone() })
            })
        };
        let labels = found.iter().map(|found| &found.label).chain([definitions]);
        let Some(current) = labels.map(labelled).collect::<Option<Vec<_>>>() else {
            return Ok(Commit::Overtaken);
        };
        // A Cluster that is being deleted must not hold the others back when its earlier copy is of no use here.
        let deleted: HashSet<_> =
            found.iter().filter(|found| found.is_being_deleted()).map(|found| &found.label.id).collect();
        let earlier = self.basis().into_iter().flat_map(|basis| &basis.parts);
        let earlier = Vec::from_iter(
            earlier.filter(|part| self.part(&part.label).is_some() || !deleted.contains(&part.label.id)),
        );
        let mut judgement =
            copies::judge(&Vec::from_iter(earlier.iter().map(|part| &part.label)), found, about, skips);

        // The earlier copy of a claimed Cluster must not become the newest either, as it would while `retire` runs.
        judgement.stand_ins.retain(|label| !self.is_claimed(label));
        judgement.is_emptied |= earlier.iter().any(|part| self.is_claimed(&part.label))
            && found.iter().all(|found| !found.label.is_unit())
            && judgement.stand_ins.iter().all(|label| !label.is_unit());

        let kept: Vec<_> =
            current.iter().filter(|part| !judgement.worse.contains(&part.label.id)).cloned().collect();
        let ids: HashSet<_> = kept.iter().map(|part| &part.label.id).collect();
        let is_standing_in =
            |part: &&Arc<Part>| judgement.stand_ins.contains(&part.label) && !ids.contains(&part.label.id);
        // An earlier copy that is damaged, or under other keys, is left to the generations that have it.
        let stand_ins = earlier.into_iter().filter(is_standing_in).map(|part| labelled(&part.label));
        let stand_ins: Option<Vec<_>> = if judgement.is_emptied { None } else { stand_ins.collect() };
        let needs_as_found = stand_ins.is_none() || !judgement.worse.is_empty();
        let as_found: Vec<_> = judgement.gaps.iter().map(Gap::as_found).collect();

        let mut drafts = Vec::new();
        if let Some(stand_ins) = stand_ins {
            drafts.push((
                self.draft([stand_ins, kept].concat(), true, &judgement.gaps, about),
                &judgement.gaps,
            ));
        }
        if needs_as_found {
            drafts.push((self.draft(current, false, &as_found, about), &as_found));
        }
        let (gaps, is_passed_over) = (drafts[0].1.clone(), !drafts[0].0.complete);
        let mut written =
            Written { gaps, is_passed_over, is_emptied: judgement.is_emptied, ..Written::default() };
        let is_stored = |(draft, _): &(Generation, _)| {
            let last = if draft.complete && drafts.len() > 1 { &self.basis } else { &self.newest };
            last.as_ref().is_some_and(|last| is_same(last, draft)) && !(is_forced && draft.complete)
        };
        let first_new = drafts.iter().position(|draft| !is_stored(draft)).unwrap_or(drafts.len());
        let (mut added, mut rank) =
            (Vec::new(), self.newest.as_ref().map(|newest| newest.generation.order().0));
        for (mut generation, gaps) in drafts.split_off(first_new) {
            let after = rank.and_then(|rank| rank.checked_add(SignedDuration::from_nanos(1)).ok());
            rank = after.max(Some(about.time));
            generation.rank = rank;
            if !self.add(&mut generation, Origin { gaps: gaps.clone(), ..about.clone() }).await? {
                return Ok(Commit::Overtaken);
            }
            added.push(generation);
        }
        if needs_as_found {
            let last = added.last().or(self.newest.as_ref().map(|newest| &*newest.generation));
            written.beside = last.map(|last| format!("generation {}", last.id));
        }
        // From here on a prune may take them with their index, and the next look says whether it has.
        self.sent.locked().clear();
        Ok(Commit::Done(written, added))
    }

    fn draft(&self, mut parts: Vec<Arc<Part>>, complete: bool, gaps: &[Gap], about: &Origin) -> Generation {
        // An object that is in two parts is taken from the one with its Cluster.
        parts.sort_by_key(|part| part.label.is_unit());
        let told =
            gaps.iter().map(|gap| json!([gap.namespace, gap.reach, gap.flaw.cause, gap.holds]).to_string());
        let told = BTreeSet::from_iter(told.chain(about.unsaved.iter().map(Key::to_string)));
        let gaps_digest = short(&format!("{}{}", about.source, String::from_iter(told)));
        let id = format!("{:012x}", fastrand::u64(..1 << 48));
        Generation {
            id,
            time: about.time,
            complete,
            gaps: gaps.len(),
            gaps_digest,
            parts,
            ..self.blank.clone()
        }
    }

    /// Returns whether it has finished the generation.
    async fn add(&self, generation: &mut Generation, about: Origin) -> Result<bool> {
        let store = &self.repository.store;
        let head = self.pack(Origin { kinds: Vec::new(), crds: Vec::new(), ..about }, Vec::new()).await?;
        generation.head = Some(generation::digest(&head));
        store.put(&generation::index_file(&generation.id), generation.encode()?).await?;
        // If a parent is still there, a prune that removes it will see this index, and spare its parts.
        for parent in BTreeSet::from_iter(self.parents().map(|parent| &parent.generation.id)) {
            if !store.has(&generation::index_file(parent)).await? {
                return Ok(false);
            }
        }
        store.put(&generation.head_file(), head).await.map(|()| true)
    }
}

fn identity(label: &Label) -> (String, String) {
    (label.id.clone(), label.content.clone())
}

fn is_same(stored: &Listed, draft: &Generation) -> bool {
    let parts = |generation: &Generation| HashSet::<Arc<Part>>::from_iter(generation.parts.iter().cloned());
    let Listed { generation, state, .. } = stored;
    *state != State::Damaged
        && (generation.complete, &generation.gaps_digest) == (draft.complete, &draft.gaps_digest)
        && parts(generation) == parts(draft)
}

//! Makes the target hold what the source holds. A pass that writes nothing is a confirmation.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::Session;
use super::schedule::in_order;
use crate::api::{Api, Error, Fault, UnknownFields};
use crate::check::{Check, acceptance, conflicts};
use crate::discover::OutsideOwners;
use crate::journal::Header;
use crate::model::capi::{CLUSTER, PAUSED};
use crate::model::content::{self, Difference, compare};
use crate::model::managers::{FINALIZERS_FIELD, Managers, OUR_MANAGER, OWNERS_FIELD, has_our_manager};
use crate::model::marks::{self, Brand};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot};
use crate::plan::{Order, Plan};
use crate::sync::Locked;

const ATTEMPTS: usize = 20;

pub struct Copier<'a> {
    session: &'a Session,
    api: Arc<Api>,
    pub brand: Brand,
    kinds: BTreeSet<Kind>,
    found: BTreeSet<String>,
    /// The source UIDs of all that moves. An owner among them is attached by its own unit.
    planned: HashSet<String>,
    outside: OutsideOwners,
    written: Mutex<HashMap<Key, Written>>,
}

/// What this run last wrote of an object, and what the target's webhooks made of it.
#[derive(Clone)]
struct Written {
    unit: String,
    source_uid: String,
    wanted: Object,
    accepted: Difference,
}

pub struct Batch<'b> {
    pub unit: &'b str,
    pub members: &'b [Object],
    pub shared: &'b [Object],
    /// Otherwise the shared objects only serve as owners.
    pub copy_shared: bool,
}

/// The state of one pass over a batch.
struct Pass<'b> {
    unit: &'b str,
    shared: HashSet<&'b str>,
    batch: HashSet<&'b str>,
    /// By the source's UID.
    copies: Mutex<HashMap<String, Object>>,
    written: Mutex<BTreeSet<Key>>,
}

/// An object's owner references for the target.
#[derive(Default)]
struct Owners {
    references: Vec<Value>,
    /// From the source's UID to the target's.
    uids: HashMap<String, String>,
    /// One of them is a copy made for this unit, which shows whose the dependent is.
    vouch: bool,
    /// One of them has yet to be created.
    incomplete: bool,
}

/// What is left to do for an object once all of the batch exists.
enum Then {
    Nothing,
    Link,
    Managers { owners: HashMap<String, String>, reused: bool },
}

impl<'a> Copier<'a> {
    pub fn new(session: &'a Session, api: Arc<Api>, brand: Brand, header: &Header, plan: &Plan) -> Self {
        Self {
            session,
            outside: OutsideOwners::new(api.clone()),
            api,
            brand,
            kinds: header.kinds.clone(),
            found: header.found.clone(),
            planned: plan.objects().map(|object| object.uid().to_owned()).collect(),
            written: Mutex::default(),
        }
    }

    pub fn forget(&self, unit: &str) {
        self.written.locked().retain(|_, written| written.unit != unit);
    }

    pub fn has_copied(&self, source: &Object) -> bool {
        self.written.locked().get(&source.key).is_some_and(|written| written.source_uid == source.uid())
    }

    /// The shared objects that this run has copied, which may be more than were planned.
    pub fn shared_keys(&self) -> Vec<Key> {
        self.written
            .locked()
            .iter()
            .filter(|(_, written)| written.unit.is_empty())
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Returns the objects that it had to write.
    pub async fn sync(&self, batch: &Batch<'_>, target: &Snapshot) -> Result<Vec<Key>> {
        let all = || batch.shared.iter().chain(batch.members);
        let seen =
            all().filter_map(|source| Some((source.uid().to_owned(), target.get(&source.key)?.clone())));
        let pass = Pass {
            unit: batch.unit,
            shared: batch.shared.iter().map(Object::uid).collect(),
            batch: all().map(Object::uid).collect(),
            copies: Mutex::new(seen.collect()),
            written: Mutex::default(),
        };
        let objects: Vec<_> =
            all().filter(|o| batch.copy_shared || !pass.shared.contains(o.uid())).cloned().collect();
        let later = Mutex::new(Vec::new());
        in_order(&Order::of_creation(&objects), async |index| {
            let then = self.sync_one(&pass, &objects[index]).await?;
            later.locked().push((&objects[index], then));
            Ok(())
        })
        .await?;
        // Afterwards, so that no dependent waits for its owner's second write.
        let later = std::mem::take(&mut *later.locked());
        try_join_all(later.into_iter().map(async |(source, then)| {
            let then = if matches!(then, Then::Link) { self.sync_one(&pass, source).await? } else { then };
            self.restore_managers(&pass, source, then).await
        }))
        .await?;
        Ok(std::mem::take(&mut *pass.written.locked()).into_iter().collect())
    }

    async fn sync_one(&self, pass: &Pass<'_>, source: &Object) -> Result<Then> {
        if !self.kinds.iter().any(|kind| kind.has(&source.key) && kind.version == source.kind.version) {
            let message =
                format!("has appeared, and the target does not serve {}", source.kind.api_version());
            bail!(Check::KindServed.error(message, "install its provider on the target").about(&source.key));
        }
        let owners = self.owners(pass, source).await?;
        let mut existing = pass.copies.locked().get(source.uid()).cloned();
        for _ in 0..ATTEMPTS {
            let reused = existing.as_ref().is_some_and(|existing| !self.is_ours(pass, source, existing));
            let outcome = match &existing {
                Some(existing) if reused => self.reuse(pass, source, existing, &owners).await,
                existing => self.write(pass, source, existing.as_ref(), &owners).await,
            };
            match outcome {
                Ok((copy, unchecked)) => {
                    pass.copies.locked().insert(source.uid().into(), copy);
                    return Ok(match (owners.incomplete, unchecked) {
                        (true, _) => Then::Link,
                        (false, true) => Then::Managers { owners: owners.uids, reused },
                        (false, false) => Then::Nothing,
                    });
                }
                Err(error) if is_race(&error) => existing = self.api.get(&source.kind, &source.key).await?,
                Err(error) => return Err(error),
            }
        }
        bail!("{} keeps changing on the target", source.key)
    }

    async fn owners(&self, pass: &Pass<'_>, source: &Object) -> Result<Owners> {
        let mut owners = Owners::default();
        for owner in source.owners() {
            let in_batch = pass.batch.contains(owner.uid());
            let copy = match in_batch || self.planned.contains(owner.uid()) {
                true => pass.copies.locked().get(owner.uid()).cloned(),
                false => {
                    let namesake = self.outside.find(owner, &source.key.namespace).await?;
                    if namesake.is_none() {
                        self.session.recorder.finding(acceptance::dropped_owner(source, owner));
                    }
                    namesake
                }
            };
            owners.incomplete |= in_batch && copy.is_none();
            let Some(copy) = copy else { continue };
            owners.vouch |=
                in_batch && !pass.shared.contains(owner.uid()) && !self.found.contains(copy.uid());
            let mut reference = owner.0.clone();
            reference["uid"] = copy.uid().into();
            // The garbage collector cannot follow a reference to a version that is not served.
            if owner.api_version() != copy.kind.api_version()
                && !self.outside.is_served(owner.api_version()).await?
            {
                reference["apiVersion"] = copy.kind.api_version().into();
            }
            owners.references.push(reference);
            owners.uids.insert(owner.uid().into(), copy.uid().into());
        }
        Ok(owners)
    }

    /// The same rule as [`crate::plan::copies::of_unit`], for an object that no view has shown.
    fn is_ours(&self, pass: &Pass, source: &Object, existing: &Object) -> bool {
        if existing.annotation(marks::COPY).is_some() {
            return self.brand.is_on(existing) || self.brand.unit_of(existing).is_some();
        }
        if pass.shared.contains(source.uid()) || source.is(CLUSTER) || self.found.contains(existing.uid()) {
            return false;
        }
        let copies = pass.copies.locked();
        let is_own_copy = |uid: &str| {
            !self.found.contains(uid)
                && copies.iter().any(|(of, copy)| copy.uid() == uid && !pass.shared.contains(of.as_str()))
        };
        existing.has(Trait::MadeOnSight)
            || self.written.locked().contains_key(&source.key)
            || existing.owners().any(|owner| is_own_copy(owner.uid()))
    }

    /// Creates or updates our own copy. Also says whether its managers may need restoring.
    async fn write(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        existing: Option<&Object>,
        owners: &Owners,
    ) -> Result<(Object, bool)> {
        let wanted = self.wanted(pass, source, existing, owners);
        let before = self.written.locked().get(&source.key).cloned();
        let shared = pass.shared.contains(source.uid());
        let remember = |accepted| {
            let unit = if shared { String::new() } else { pass.unit.into() };
            self.written.locked().insert(
                source.key.clone(),
                Written { unit, source_uid: source.uid().into(), wanted: wanted.clone(), accepted },
            );
        };
        let lenient = self.session.skips(Check::TargetAccepts);
        let unknown = if lenient { UnknownFields::Drop } else { UnknownFields::Refuse };
        let reply = match existing {
            Some(existing) if existing.is_terminating() => {
                bail!(
                    Check::Conflict
                        .error("is being deleted on the target", "find out who did that")
                        .unskippable()
                        .about(&source.key)
                )
            }
            Some(existing) if is_current(&wanted, existing, before.as_ref()) => {
                if before.is_none() {
                    remember(Difference::default());
                }
                return Ok((existing.clone(), before.is_none() || has_our_manager(existing)));
            }
            Some(existing) => {
                self.api
                    .replace(&wanted.with_metadata("resourceVersion", existing.resource_version()), unknown)
                    .await
            }
            None => {
                self.api
                    .create(&wanted, Managers::of(source).sole_updater().unwrap_or(OUR_MANAGER), unknown)
                    .await
            }
        };
        let copy = reply.map_err(|error| match &error.fault {
            Fault::Rejected(reason) => acceptance::rejected(source, reason).into(),
            _ => anyhow::Error::from(error),
        })?;
        let difference = compare(&wanted, &copy);
        for finding in acceptance::altered(source, &difference) {
            match finding.unless_skipped(&self.session.settings.skipped) {
                finding if finding.blocks() => bail!(finding),
                finding => self
                    .session
                    .recorder
                    .finding_once(&format!("{} {difference:?}", source.key.kind), finding),
            }
        }
        remember(difference);
        pass.written.locked().insert(source.key.clone());
        Ok((copy, true))
    }

    fn wanted(&self, pass: &Pass, source: &Object, existing: Option<&Object>, owners: &Owners) -> Object {
        let shared = pass.shared.contains(source.uid());
        let mut marks = existing.map(marks::on).unwrap_or_default();
        if shared || source.is(CLUSTER) || !owners.vouch {
            let brand = if shared { self.brand.clone() } else { self.brand.unit(pass.unit) };
            marks.entry(marks::COPY).or_insert(brand.as_str().into());
        }
        if source.is(CLUSTER) {
            marks.remove(marks::PAUSED_FROM);
            marks.extend(
                source.annotation(marks::PAUSED_FROM).map(|was| (marks::PAUSED_FROM.into(), was.into())),
            );
        }
        if source.has(Trait::PausedByAnnotation)
            && source.annotation(PAUSED).is_none_or(|value| value == marks::OURS)
        {
            marks.insert(PAUSED.into(), marks::OURS.into());
        }
        match existing {
            // Releasing it has cost the source's object its finalizers, and perhaps owners.
            Some(existing) if marks::doomed_with(source).is_some() => content::copy(
                source,
                existing,
                existing.owners().map(|owner| owner.0.clone()).collect(),
                marks,
            ),
            // Each unit attaches its own objects as owners, and the source loses them one by one.
            Some(existing) if shared => content::copy(source, source, joined(existing, owners), marks),
            _ => content::copy(source, source, owners.references.clone(), marks),
        }
    }

    /// Uses an object that the target had, adding only the owners that it lacks.
    async fn reuse(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        existing: &Object,
        owners: &Owners,
    ) -> Result<(Object, bool)> {
        let shared = pass.shared.contains(source.uid());
        match conflicts::conflict(source, existing, shared)
            .map(|f| f.unless_skipped(&self.session.settings.skipped))
        {
            Some(finding) if finding.blocks() => bail!(finding),
            None if !shared && !self.found.contains(existing.uid()) => {
                bail!(
                    Check::Conflict
                        .error("appeared on the target during the move", "run the move again")
                        .unskippable()
                        .about(&source.key)
                )
            }
            _ => {}
        }
        let adopt = |now: &Object| {
            let references = joined(now, owners);
            // Another move's brand would let that move's undo remove what this one relies on.
            let needed = references.len() > now.owners().count() || now.annotation(marks::COPY).is_some();
            needed.then(
                || json!({"metadata": {"ownerReferences": references, "annotations": {marks::COPY: null}}}),
            )
        };
        let Some(adopted) = self.api.edit(existing, adopt).await? else {
            bail!("{} has gone from the target", source.key)
        };
        if adopted.resource_version() != existing.resource_version() {
            pass.written.locked().insert(source.key.clone());
        }
        let unchecked = has_our_manager(&adopted);
        Ok((adopted, unchecked))
    }

    async fn restore_managers(&self, pass: &Pass<'_>, source: &Object, then: Then) -> Result<()> {
        let copy = pass.copies.locked().get(source.uid()).cloned();
        let (Then::Managers { owners, reused }, Some(copy)) = (then, copy) else { return Ok(()) };
        let theirs = Managers::of(source).with_owner_uids(&owners);
        let restore = |now: &Object| {
            let current = Managers::of(now);
            let wanted = if reused {
                current.and(theirs.on(OWNERS_FIELD))
            } else if marks::doomed_with(source).is_some() {
                theirs.clone().and(current.on(OWNERS_FIELD)).and(current.on(FINALIZERS_FIELD))
            } else if pass.shared.contains(source.uid()) {
                theirs.clone().and(current.on(OWNERS_FIELD))
            } else {
                theirs.clone()
            };
            wanted.patch(now)
        };
        self.api.edit(&copy, restore).await?;
        Ok(())
    }
}

/// What the webhooks did to our last write is no reason to write again.
fn is_current(wanted: &Object, existing: &Object, before: Option<&Written>) -> bool {
    let difference = compare(wanted, existing);
    let explained = |before: &Written| {
        let since = compare(&before.wanted, wanted);
        since.lost.is_empty()
            && (difference.lost.is_empty() || (since.is_none() && difference.lost == before.accepted.lost))
    };
    marks::on(wanted) == marks::on(existing) && (difference.is_none() || before.is_some_and(explained))
}

fn joined(existing: &Object, owners: &Owners) -> Vec<Value> {
    let new = owners.references.iter().filter(|new| existing.owners().all(|owner| new["uid"] != owner.uid()));
    existing.owners().map(|owner| owner.0).chain(new).cloned().collect()
}

/// Someone wrote first: a controller, another unit, or we ourselves with the reply lost.
fn is_race(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|e: &Error| matches!(e.fault, Fault::AlreadyExists | Fault::Conflict | Fault::Gone))
}

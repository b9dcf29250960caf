//! Makes the target hold what the source holds. A pass that writes nothing is a confirmation.

mod own;
mod owners;
mod reuse;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use futures::future::try_join_all;

use super::Session;
use super::schedule::in_order;
use crate::api::{Api, Error, Fault};
use crate::check::Check;
use crate::discover::OutsideOwners;
use crate::journal::{Header, Purpose};
use crate::model::capi::CLUSTER;
use crate::model::content::Difference;
use crate::model::managers::{FINALIZERS_FIELD, Managers, OWNERS_FIELD};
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
    /// The source UIDs of all that moves now or may later. Such an owner is attached by its own unit.
    planned: HashSet<String>,
    outside: OutsideOwners,
    written: Mutex<HashMap<Key, Written>>,
    /// A unit is committed, so the target may be using the shared objects.
    live: AtomicBool,
    /// In a drill every copy is paused, and one that the target alters is compared afterwards.
    rehearsing: bool,
}

/// What this run last wrote of an object, and what the target's webhooks made of it.
#[derive(Clone)]
struct Written {
    /// Empty for a shared object.
    unit: String,
    source_uid: String,
    wanted: Object,
    accepted: Difference,
}

#[derive(Default)]
pub struct Batch<'b> {
    pub unit: &'b str,
    pub members: &'b [Object],
    pub shared: &'b [Object],
    /// Objects whose copies serve as owners, and are left as they are.
    pub bystanders: &'b [Object],
    pub committed: bool,
}

/// The state of one pass over a batch. Objects go by their UID on the source.
struct Pass<'b> {
    batch: &'b Batch<'b>,
    members: HashSet<&'b str>,
    known: HashSet<&'b str>,
    copies: Mutex<HashMap<String, Object>>,
    written: Mutex<BTreeSet<Key>>,
}

impl Pass<'_> {
    fn is_shared(&self, source: &Object) -> bool {
        !self.members.contains(source.uid())
    }
}

/// An object on the target after its turn.
struct Synced {
    copy: Object,
    /// Its field managers may not be right yet.
    unchecked: bool,
}

/// What is left to do for an object once all of the batch exists.
enum Then {
    Nothing,
    Link,
    Managers { owners: HashMap<String, String>, owners_only: bool },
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
            planned: plan.known_uids().map(str::to_owned).collect(),
            written: Mutex::default(),
            live: AtomicBool::new(false),
            rehearsing: header.purpose == Purpose::Drill,
        }
    }

    pub fn note_commit(&self) {
        self.live.store(true, Ordering::Relaxed);
    }

    pub fn forget(&self, unit: &str) {
        self.written.locked().retain(|_, written| written.unit != unit);
    }

    pub fn has_copied(&self, source: &Object) -> bool {
        self.written.locked().get(&source.key).is_some_and(|written| written.source_uid == source.uid())
    }

    /// The shared objects that this run has copied, which may be more than were planned.
    pub fn shared_keys(&self) -> Vec<Key> {
        let written = self.written.locked();
        written.iter().filter(|(_, written)| written.unit.is_empty()).map(|(key, _)| key.clone()).collect()
    }

    /// Returns the objects that it had to write.
    pub async fn sync(&self, batch: &Batch<'_>, target: &Snapshot) -> Result<Vec<Key>> {
        let objects = [batch.shared, batch.members].concat();
        let known = || objects.iter().chain(batch.bystanders);
        let copy_of = |source: &Object| Some((source.uid().to_owned(), target.get(&source.key)?.clone()));
        let pass = Pass {
            batch,
            members: batch.members.iter().map(Object::uid).collect(),
            known: known().map(Object::uid).collect(),
            copies: Mutex::new(known().filter_map(copy_of).collect()),
            written: Mutex::default(),
        };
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
            let (outcome, reused) = match &existing {
                Some(found) if !self.is_ours(pass, source, found) => {
                    (self.reuse(pass, source, found, &owners).await, true)
                }
                Some(copy) if self.has_moved_on(pass, source, copy) => {
                    (self.respect(pass, source, copy, &owners).await, true)
                }
                copy => (self.write(pass, source, copy.as_ref(), &owners).await, false),
            };
            match outcome {
                Ok(Synced { copy, unchecked }) => {
                    pass.copies.locked().insert(source.uid().into(), copy);
                    return Ok(match (owners.incomplete, unchecked) {
                        (true, _) => Then::Link,
                        (false, true) => Then::Managers { owners: owners.uids, owners_only: reused },
                        // Another pass may have removed our manager while it stood in for this unit's claims.
                        (false, false) if pass.is_shared(source) && owners.vouch => {
                            Then::Managers { owners: owners.uids, owners_only: true }
                        }
                        (false, false) => Then::Nothing,
                    });
                }
                Err(error) if is_race(&error) => existing = self.api.get(&source.kind, &source.key).await?,
                Err(error) => return Err(error),
            }
        }
        bail!("{} keeps changing on the target", source.key)
    }

    /// The same rule as [`crate::plan::copies::of_unit`], for an object that no view has shown.
    fn is_ours(&self, pass: &Pass, source: &Object, existing: &Object) -> bool {
        if existing.annotation(marks::COPY).is_some() {
            return self.brand.is_on(existing) || self.brand.unit_of(existing).is_some();
        }
        if pass.is_shared(source) || source.is(CLUSTER) || self.found.contains(existing.uid()) {
            return false;
        }
        let copies = pass.copies.locked();
        let is_own_copy = |uid: &str| {
            !self.found.contains(uid)
                && copies.iter().any(|(of, copy)| copy.uid() == uid && pass.members.contains(of.as_str()))
        };
        existing.has(Trait::MadeOnSight)
            || self.written.locked().contains_key(&source.key)
            || existing.owners().any(|owner| is_own_copy(owner.uid()))
    }

    async fn restore_managers(&self, pass: &Pass<'_>, source: &Object, then: Then) -> Result<()> {
        let copy = pass.copies.locked().get(source.uid()).cloned();
        let (Then::Managers { owners, owners_only }, Some(copy)) = (then, copy) else { return Ok(()) };
        let theirs = Managers::of(source).with_owner_uids(&owners);
        let restore = |now: &Object| {
            let current = Managers::of(now);
            let wanted = if owners_only {
                current.and(theirs.on(OWNERS_FIELD))
            } else if marks::doomed_with(source).is_some() {
                theirs.clone().and(current.on(OWNERS_FIELD)).and(current.on(FINALIZERS_FIELD))
            } else if pass.is_shared(source) {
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

/// Someone wrote first: a controller, another unit, or we ourselves with the reply lost.
fn is_race(error: &anyhow::Error) -> bool {
    let fault = error.downcast_ref::<Error>().map(|error| &error.fault);
    matches!(fault, Some(Fault::AlreadyExists | Fault::Conflict | Fault::Gone))
}

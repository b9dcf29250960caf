//! Makes the target hold what the source holds. A pass that writes nothing is a confirmation.

mod own;
mod owners;
mod pass;
mod reuse;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use own::Writer;
use owners::OwnerFinder;
pub use pass::{Batch, Copied};
use pass::{Pass, Synced};
use tokio::time::Instant;

use super::Session;
use super::ordered::in_order;
use crate::api::{Api, Error, Fault};
use crate::check::{Check, acceptance, conflicts};
use crate::model::capi::CLUSTER;
use crate::model::content::digest;
use crate::model::managers::{FINALIZERS_FIELD, Managers, OWNERS_FIELD};
use crate::model::marks::{self, MoveId};
use crate::model::rules::Trait;
use crate::model::{Kind, Object, Snapshot};
use crate::plan::{Order, Plan};
use crate::protocol::Header;
use crate::sync::{Locked, try_all};

const ATTEMPTS: usize = 20;

pub struct Copier<'a> {
    session: &'a Session,
    api: Arc<Api>,
    move_id: MoveId,
    kinds: BTreeSet<Kind>,
    found: BTreeSet<String>,
    owners: OwnerFinder<'a>,
    pub writer: Writer<'a>,
    /// A unit is committed, so the target may be using the shared objects.
    has_commit: AtomicBool,
}

/// What is left to do for an object once all of the batch exists.
enum Then {
    Nothing,
    Link,
    /// With the UIDs of its owners, from the source's to the target's.
    Managers(HashMap<String, String>, Claims),
}

/// Which of the source's field managers a copy gets.
#[derive(Clone, Copy, PartialEq)]
enum Claims {
    All,
    OnOwners,
}

impl<'a> Copier<'a> {
    pub fn new(session: &'a Session, api: &Arc<Api>, move_id: &MoveId, header: &Header, plan: &Plan) -> Self {
        Self {
            session,
            api: api.clone(),
            move_id: move_id.clone(),
            kinds: header.kinds.clone(),
            found: header.found.clone(),
            owners: OwnerFinder::new(session, api, header, plan),
            writer: Writer::new(session, api, move_id, header.purpose),
            has_commit: AtomicBool::new(false),
        }
    }

    pub fn note_commit(&self) {
        self.has_commit.store(true, Ordering::Relaxed);
    }

    pub async fn sync(&self, batch: &Batch<'_>, target: &Snapshot) -> Result<Copied> {
        let (objects, pass) = ([batch.shared, batch.members].concat(), Pass::new(batch, target));
        let later = Mutex::new(Vec::new());
        in_order(&Order::of_creation(&objects), async |index| {
            let then = self.sync_one(&pass, &objects[index]).await?;
            later.locked().push((&objects[index], then));
            Ok(())
        })
        .await?;
        let existing_since = Instant::now();
        // Afterwards, so that no dependent waits for its owner's second write.
        let later = std::mem::take(&mut *later.locked());
        try_all(later.into_iter().map(async |(source, then)| {
            let then = if matches!(then, Then::Link) { self.sync_one(&pass, source).await? } else { then };
            self.restore_managers(&pass, source, then).await
        }))
        .await?;
        Ok(pass.result(existing_since))
    }

    async fn sync_one(&self, pass: &Pass<'_>, source: &Object) -> Result<Then> {
        if !self.kinds.iter().any(|kind| kind.has(&source.key) && kind.version == source.kind.version) {
            let message =
                format!("has appeared, and the target does not serve {}", source.kind.api_version());
            bail!(Check::KindServed.error(message, "install its provider on the target").about(&source.key));
        }
        let owners = self.owners.of(pass, source).await?;
        let mut existing = pass.copy_of(source.uid());
        for _ in 0..ATTEMPTS {
            if let Some(copy) = existing.as_ref().filter(|copy| self.may_join(pass, source, copy)) {
                existing = self.api.edit(copy, |now| self.move_id.join(now)).await?;
            }
            let (outcome, claims) = match &existing {
                Some(found) if !self.is_ours(pass, source, found) => {
                    if !pass.is_shared(source) && !self.found.contains(found.uid()) {
                        bail!(reuse::appeared(source, found));
                    }
                    (
                        reuse::found(self.session, &self.api, pass, source, found, &owners).await,
                        Claims::OnOwners,
                    )
                }
                Some(copy) if self.is_changed_by_target(pass, source, copy) => {
                    (reuse::changed_copy(&self.api, pass, source, copy, &owners).await, Claims::OnOwners)
                }
                copy => (self.writer.write(pass, source, copy.as_ref(), &owners).await, Claims::All),
            };
            match outcome {
                Ok(Synced { copy, needs_managers }) => {
                    pass.note_copy(source, copy);
                    return Ok(match (owners.incomplete, needs_managers) {
                        (true, _) => Then::Link,
                        (false, true) => Then::Managers(owners.uids, claims),
                        // Two units can attach their owners at once. The first to restore the field
                        // managers then removes our entry, which held the other's claim too.
                        (false, false) if pass.is_shared(source) && owners.has_copied_owner => {
                            Then::Managers(owners.uids, Claims::OnOwners)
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

    /// Whether it is the copy that another namespace's move has made of the same shared object.
    fn may_join(&self, pass: &Pass, source: &Object, copy: &Object) -> bool {
        pass.is_shared(source)
            && self.move_id.join(copy).is_some()
            && conflicts::of_shared(source, copy).is_none()
    }

    /// The same rule as [`crate::plan::copies::of_unit`], for an object that no view has shown.
    fn is_ours(&self, pass: &Pass, source: &Object, existing: &Object) -> bool {
        if existing.annotation(marks::COPY).is_some() {
            return self.move_id.has_made(existing);
        }
        if pass.is_shared(source) || source.is(CLUSTER) || self.found.contains(existing.uid()) {
            return false;
        }
        let is_own_copy = |uid: &str| !self.found.contains(uid) && pass.is_members_copy(uid);
        existing.has(Trait::MadeOnSight)
            || pass.known_copies.contains(existing.uid())
            || self.writer.has_written(&source.key)
            || existing.owners().any(|owner| is_own_copy(owner.uid()))
    }

    /// Whether the target has changed a shared copy since it began to use it, as when a
    /// running Cluster claims a spare host. Writing the source's version would take that back.
    fn is_changed_by_target(&self, pass: &Pass, source: &Object, copy: &Object) -> bool {
        // Another namespace that holds it may have committed.
        (self.has_commit.load(Ordering::Relaxed) || self.move_id.leave(copy).is_some())
            && pass.is_shared(source)
            && copy.annotation(marks::DIGEST).is_some_and(|copied| copied != digest(copy))
            && !self.writer.is_as_accepted(copy)
    }

    async fn restore_managers(&self, pass: &Pass<'_>, source: &Object, then: Then) -> Result<()> {
        let (Then::Managers(owners, claims), Some(copy)) = (then, pass.copy_of(source.uid())) else {
            return Ok(());
        };
        let theirs = Managers::of(source).with_owner_uids(&owners);
        let (mut patched, mut sent) = (copy.clone(), Managers::default());
        let restore = |now: &Object| {
            patched = now.clone();
            let current = Managers::of(now);
            sent = if claims == Claims::OnOwners {
                current.and(theirs.on(OWNERS_FIELD))
            } else if pass.is_leaving(source) || (pass.batch.committed && !pass.is_shared(source)) {
                // Under journal format 1, a guarded field has lost its managers on the source, and only the copy has them.
                let guarded =
                    source.rule().guard.as_ref().map(|guard| current.at(&guard.at)).unwrap_or_default();
                theirs.clone().and(current.on(OWNERS_FIELD)).and(current.on(FINALIZERS_FIELD)).and(guarded)
            } else if pass.is_shared(source) {
                theirs.clone().and(current.on(OWNERS_FIELD))
            } else {
                theirs.clone()
            };
            sent.patch(now)
        };
        if let Some(reply) = self.api.edit(&copy, restore).await? {
            self.writer.ensure_marks_kept(&patched, &reply)?;
            let lost = sent.missing_from(&reply);
            if !lost.is_empty() {
                let topic = format!("{} {lost:?}", source.key.kind);
                self.session.recorder.finding_once(&topic, acceptance::lost_managers(source, lost));
            }
            pass.note_copy(source, reply);
        }
        Ok(())
    }
}

/// Someone wrote first: a controller, another unit, or we ourselves with the reply lost.
fn is_race(error: &anyhow::Error) -> bool {
    let fault = error.downcast_ref::<Error>().map(|error| &error.fault);
    matches!(fault, Some(Fault::AlreadyExists | Fault::Conflict | Fault::Gone))
}

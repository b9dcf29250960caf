//! Creates and updates the copies that are this move's own.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use super::owners::Owners;
use super::pass::{Pass, Synced};
use crate::api::{Api, Fault, UnknownFields};
use crate::check::{Check, acceptance, conflicts};
use crate::execute::Session;
use crate::model::capi::{CLUSTER, CLUSTER_CLASS, DELETE_FOR_MOVE, PAUSED};
use crate::model::content::{self, Difference, compare, essential_difference};
use crate::model::managers::{self, Managers, OUR_MANAGER, has_our_manager};
use crate::model::marks::{self, MoveId};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot, finalizers, guard, hosts, status};
use crate::protocol::Purpose;
use crate::sync::Locked;

pub struct Writer<'a> {
    session: &'a Session,
    api: Arc<Api>,
    move_id: MoveId,
    /// In a drill every copy is paused, and one that the target alters is compared afterwards.
    rehearsing: bool,
    written: Mutex<HashMap<Key, Written>>,
    /// The marks of each copy that we have sent, whether or not the reply came.
    sent: Mutex<HashMap<Key, Map<String, Value>>>,
    /// Some webhook takes our marks off, so only `sent` tells our copies from the target's own objects.
    loses_marks: AtomicBool,
}

/// What this run last wrote of an object, and what the target's webhooks made of it.
#[derive(Clone)]
struct Written {
    /// `None` for a shared object.
    unit: Option<String>,
    source_uid: String,
    /// As text, since it is read only if the copy has come to differ.
    wanted: Arc<str>,
    accepted: Difference,
}

impl Written {
    fn wanted(&self, kind: &Arc<Kind>) -> Object {
        Object::new(kind, self.wanted.parse().unwrap_or_default())
    }
}

impl<'a> Writer<'a> {
    pub fn new(session: &'a Session, api: &Arc<Api>, move_id: &MoveId, purpose: Purpose) -> Self {
        Self {
            session,
            api: api.clone(),
            move_id: move_id.clone(),
            rehearsing: purpose == Purpose::Drill,
            written: Mutex::default(),
            sent: Mutex::default(),
            loses_marks: AtomicBool::new(false),
        }
    }

    pub fn forget(&self, unit: &str) {
        self.written.locked().retain(|_, written| written.unit.as_deref() != Some(unit));
    }

    pub fn has_written(&self, key: &Key) -> bool {
        self.written.locked().contains_key(key)
    }

    pub fn has_copied(&self, source: &Object) -> bool {
        self.written.locked().get(&source.key).is_some_and(|written| written.source_uid == source.uid())
    }

    /// The shared objects that this run has copied, which may be more than were planned.
    pub fn shared_keys(&self) -> Vec<Key> {
        let written = self.written.locked();
        written.iter().filter(|(_, written)| written.unit.is_none()).map(|(key, _)| key.clone()).collect()
    }

    /// Whether a copy differs from our last write only by what the webhooks did to that.
    pub fn is_as_accepted(&self, copy: &Object) -> bool {
        let written = self.written.locked();
        written
            .get(&copy.key)
            .is_some_and(|last| essential_difference(&last.wanted(&copy.kind), copy) == last.accepted)
    }

    pub fn ensure_marks_kept(&self, sent: &Object, stored: &Object) -> Result<()> {
        let lost: Vec<_> =
            marks::on(sent).into_iter().filter(|(name, _)| stored.annotation(name).is_none()).collect();
        if !lost.is_empty() {
            self.loses_marks.store(true, Ordering::Relaxed);
            bail!(acceptance::lost_marks(sent, lost.iter().map(|(name, _)| name)));
        }
        Ok(())
    }

    /// A view of the target as it would be if no webhook had taken our marks off.
    pub fn with_lost_marks(&self, view: Arc<Snapshot>) -> Arc<Snapshot> {
        if !self.loses_marks.load(Ordering::Relaxed) {
            return view;
        }
        let sent = self.sent.locked();
        let marked = |object: &Object| match sent.get(&object.key) {
            Some(marks) if object.annotation(marks::COPY).is_none() => {
                object.patched(&json!({ "metadata": { "annotations": marks } }))
            }
            _ => object.clone(),
        };
        Arc::new(view.iter().map(marked).collect())
    }

    pub async fn write(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        existing: Option<&Object>,
        owners: &Owners,
    ) -> Result<Synced> {
        let mut synced = self.write_content(pass, source, existing, owners).await?;
        if let Some(status) = self.missing_status(source, &synced.copy) {
            // A backup does not say who wrote it, and this is the name that controllers have by default.
            let manager = managers::of_status(source).unwrap_or("manager".into());
            let written = self.api.set_status(&synced.copy, status, &manager).await;
            synced.copy = written.map_err(|error| match &error.fault {
                Fault::Rejected(reason) => acceptance::rejected(source, reason).unskippable().into(),
                _ => anyhow::Error::from(error),
            })?;
        }
        Ok(synced)
    }

    /// The status to carry, if the copy lacks a field of it.
    fn missing_status(&self, source: &Object, copy: &Object) -> Option<Value> {
        if !status::is_carried(source) {
            return None;
        }
        // The client renames whole objects, and this is sent as a patch.
        let renamed = self.api.renaming().map(|renaming| renaming.outward(source));
        let status = status::to_carry(renamed.as_ref().unwrap_or(source));
        status.keys().any(|name| copy.at("/status")[name].is_null()).then(|| status.into())
    }

    async fn write_content(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        existing: Option<&Object>,
        owners: &Owners,
    ) -> Result<Synced> {
        let wanted = self.wanted(pass, source, existing, owners);
        let before = self.written.locked().get(&source.key).cloned();
        let remember = |accepted| {
            let unit = pass.unit_of(source).map(str::to_owned);
            let wanted = wanted.json().to_string().into();
            let written = Written { unit, source_uid: source.uid().into(), wanted, accepted };
            self.written.locked().insert(source.key.clone(), written);
        };
        let lenient = self.rehearsing || self.session.skips_for(Check::TargetAccepts, &source.key);
        let unknown = if lenient { UnknownFields::Drop } else { UnknownFields::Refuse };
        if wanted.annotation(marks::COPY).is_some() {
            self.sent.locked().insert(source.key.clone(), marks::on(&wanted));
        }
        let reply = match existing {
            Some(existing) if existing.is_terminating() => bail!(conflicts::terminating(existing)),
            Some(existing) if is_current(&wanted, existing, before.as_ref()) => {
                if before.is_none() {
                    remember(Difference::default());
                }
                return Ok(Synced {
                    copy: existing.clone(),
                    needs_managers: before.is_none() || has_our_manager(existing),
                });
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
        if reply.as_ref().is_err_and(|error| error.fault == Fault::AlreadyExists) {
            self.sent.locked().remove(&source.key);
        }
        let copy = reply.map_err(|error| match &error.fault {
            Fault::Rejected(reason) => acceptance::rejected(source, reason).into(),
            _ => anyhow::Error::from(error),
        })?;
        self.ensure_marks_kept(&wanted, &copy)?;
        let difference = compare(&wanted, &copy);
        for finding in acceptance::altered(source, &difference)
            .into_iter()
            .filter(|found| !(self.rehearsing && found.skippable))
        {
            let topic = format!("{} {:?} {difference:?}", source.key.kind, finding.severity);
            self.session.recorder.finding_once(&topic, self.session.tolerate(finding)?);
        }
        remember(difference);
        pass.note_written(&source.key);
        Ok(Synced { copy, needs_managers: true })
    }

    fn wanted(&self, pass: &Pass, source: &Object, existing: Option<&Object>, owners: &Owners) -> Object {
        let mut marks = existing.map(marks::on).unwrap_or_default();
        marks.remove(marks::GUARD);
        // A removal that was cut short has marked it, and now it is wanted again.
        if existing.and_then(marks::deleted_with).is_some() {
            marks.retain(|name, _| ![DELETE_FOR_MOVE, PAUSED, marks::FINALIZERS].contains(&name.as_str()));
        }
        // The hand-over goes by the copy mark to find what it has to unpause.
        let is_paused_apart = source.has(Trait::PausedByAnnotation) || source.rule().guard.is_some();
        match pass.unit_of(source) {
            None => {
                marks.entry(marks::COPY).or_insert(self.move_id.as_str().into());
                marks.insert(marks::DIGEST.into(), content::digest(source).into());
            }
            Some(unit) if source.is(CLUSTER) || !owners.has_copied_owner || is_paused_apart => {
                marks.entry(marks::COPY).or_insert(self.move_id.unit(unit).as_str().into());
            }
            Some(_) => {}
        }
        // The commit has fixed what the pause goes back to.
        if source.is(CLUSTER) && !(pass.batch.committed && existing.is_some()) {
            marks.remove(marks::PAUSED_FROM);
            marks.extend(
                source.annotation(marks::PAUSED_FROM).map(|was| (marks::PAUSED_FROM.into(), was.into())),
            );
        }
        // A paused class makes each write to its Clusters slow, and acts on nothing but itself.
        let rehearsed = self.rehearsing
            && !source.key.group.is_empty()
            && !source.is(CLUSTER)
            && !source.is(CLUSTER_CLASS);
        if (rehearsed || source.has(Trait::PausedByAnnotation))
            && source.annotation(PAUSED).is_none_or(|value| value == marks::OURS)
        {
            marks.insert(PAUSED.into(), marks::OURS.into());
        }
        let references = match existing {
            // Each unit attaches its own objects as owners, and the source loses them one by one.
            Some(existing) if pass.is_shared(source) || pass.is_leaving(source) => owners.added_to(existing),
            _ => owners.references.clone(),
        };
        let kept = if pass.is_leaving(source) || pass.batch.committed { existing } else { None };
        let copy = content::copy(source, finalizers::of(kept.into_iter().chain([source])), references, marks);
        let copy = hosts::carry_status(source).map_or(copy.clone(), |patch| copy.patched(&patch));
        guard::set(&copy).map_or(copy.clone(), |patch| copy.patched(&patch))
    }
}

/// What the webhooks did to our last write is no reason to write again.
fn is_current(wanted: &Object, existing: &Object, before: Option<&Written>) -> bool {
    let difference = compare(wanted, existing);
    let explained = |before: &Written| {
        let since = compare(&before.wanted(&wanted.kind), wanted);
        since.lost.is_empty()
            && (difference.lost.is_empty() || (since.is_none() && difference.lost == before.accepted.lost))
    };
    marks::on(wanted) == marks::on(existing) && (difference.is_none() || before.is_some_and(explained))
}

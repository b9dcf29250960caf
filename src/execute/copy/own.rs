//! Creates and updates the copies that are this move's own.

use anyhow::{Result, bail};
use serde_json::Value;

use super::owners::Owners;
use super::{Copier, Pass, Synced, Written};
use crate::api::{Fault, UnknownFields};
use crate::check::{Check, acceptance, conflicts};
use crate::model::capi::{CLUSTER, CLUSTER_CLASS, PAUSED};
use crate::model::content::{self, Difference, compare};
use crate::model::managers::{Managers, OUR_MANAGER, has_our_manager};
use crate::model::rules::Trait;
use crate::model::{Object, guard, marks};
use crate::sync::Locked;

impl Copier<'_> {
    pub(super) async fn write(
        &self,
        pass: &Pass<'_>,
        source: &Object,
        existing: Option<&Object>,
        owners: &Owners,
    ) -> Result<Synced> {
        let wanted = self.wanted(pass, source, existing, owners);
        let before = self.written.locked().get(&source.key).cloned();
        let remember = |accepted| {
            let unit = if pass.is_shared(source) { String::new() } else { pass.batch.unit.into() };
            let written = Written { unit, source_uid: source.uid().into(), wanted: wanted.clone(), accepted };
            self.written.locked().insert(source.key.clone(), written);
        };
        let lenient = self.rehearsing || self.session.skips(Check::TargetAccepts);
        let unknown = if lenient { UnknownFields::Drop } else { UnknownFields::Refuse };
        let reply = match existing {
            Some(existing) if existing.is_terminating() => bail!(conflicts::terminating(existing)),
            Some(existing) if is_current(&wanted, existing, before.as_ref()) => {
                if before.is_none() {
                    remember(Difference::default());
                }
                return Ok(Synced {
                    copy: existing.clone(),
                    unchecked: before.is_none() || has_our_manager(existing),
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
        let copy = reply.map_err(|error| match &error.fault {
            Fault::Rejected(reason) => acceptance::rejected(source, reason).into(),
            _ => anyhow::Error::from(error),
        })?;
        let difference = compare(&wanted, &copy);
        for finding in acceptance::altered(source, &difference)
            .into_iter()
            .filter(|found| !(self.rehearsing && found.skippable))
        {
            let topic = format!("{} {:?} {difference:?}", source.key.kind, finding.severity);
            self.session.recorder.finding_once(&topic, self.session.tolerate(finding)?);
        }
        remember(difference);
        pass.written.locked().insert(source.key.clone());
        Ok(Synced { copy, unchecked: true })
    }

    fn wanted(&self, pass: &Pass, source: &Object, existing: Option<&Object>, owners: &Owners) -> Object {
        let shared = pass.is_shared(source);
        let mut marks = existing.map(marks::on).unwrap_or_default();
        marks.remove(marks::GUARD);
        // The brand is how the resume finds what it has to let go.
        let restrained = source.has(Trait::PausedByAnnotation) || source.rule().guard.is_some();
        if shared {
            marks.entry(marks::COPY).or_insert(self.brand.as_str().into());
            marks.insert(marks::DIGEST.into(), content::digest(source).into());
        } else if source.is(CLUSTER) || !owners.vouch || restrained {
            marks.entry(marks::COPY).or_insert(self.brand.unit(pass.batch.unit).as_str().into());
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
        let copy = match existing {
            // Releasing it has cost the source's object its finalizers, and perhaps owners.
            Some(existing) if marks::doomed_with(source).is_some() => {
                content::copy(source, existing, Owners::default().added_to(existing), marks)
            }
            // Each unit attaches its own objects as owners, and the source loses them one by one.
            Some(existing) if shared => content::copy(source, source, owners.added_to(existing), marks),
            _ => content::copy(source, source, owners.references.clone(), marks),
        };
        let copy = status_annotation(source).map_or(copy.clone(), |patch| copy.patched(&patch));
        guard::set(&copy).map_or(copy.clone(), |patch| copy.patched(&patch))
    }
}

/// The patch that gives a copy its status in the form that its controller reads back.
fn status_annotation(source: &Object) -> Option<Value> {
    let name = source.rule().status_annotation.as_ref().filter(|name| source.annotation(name).is_none())?;
    source.at("/status").is_object().then(|| marks::annotate(name, source.at("/status").to_string()))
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

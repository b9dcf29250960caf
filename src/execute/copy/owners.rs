//! Points an object's owner references at the target's objects.

use std::collections::HashMap;

use anyhow::Result;
use serde_json::Value;

use super::{Copier, Pass};
use crate::check::acceptance;
use crate::model::Object;
use crate::sync::Locked;

#[derive(Default)]
pub struct Owners {
    pub references: Vec<Value>,
    /// From the source's UID to the target's.
    pub uids: HashMap<String, String>,
    /// One of them is a copy made for this unit, which shows whose the dependent is.
    pub vouch: bool,
    /// One of them has yet to be created.
    pub incomplete: bool,
}

impl Owners {
    /// The references that `existing` has, and those of these that it lacks.
    pub fn added_to(&self, existing: &Object) -> Vec<Value> {
        let new =
            self.references.iter().filter(|new| existing.owners().all(|owner| new["uid"] != owner.uid()));
        existing.owners().map(|owner| owner.0).chain(new).cloned().collect()
    }
}

impl Copier<'_> {
    pub(super) async fn owners(&self, pass: &Pass<'_>, source: &Object) -> Result<Owners> {
        let mut owners = Owners::default();
        for owner in source.owners() {
            let known = pass.known.contains(owner.uid());
            let copy = if known || self.planned.contains(owner.uid()) {
                pass.copies.locked().get(owner.uid()).cloned()
            } else {
                let namesake = self.outside.find(owner, &source.key.namespace).await?;
                if namesake.is_none() {
                    self.session.recorder.finding(acceptance::dropped_owner(source, owner));
                }
                namesake
            };
            owners.incomplete |= known && copy.is_none();
            let Some(copy) = copy else { continue };
            owners.vouch |= pass.members.contains(owner.uid()) && !self.found.contains(copy.uid());
            let mut reference = owner.0.clone();
            reference["uid"] = copy.uid().into();
            // The garbage collector cannot follow a reference to a version that is not served.
            let version = copy.kind.api_version();
            if owner.api_version() != version && !self.outside.is_served(owner.api_version()).await? {
                reference["apiVersion"] = version.into();
            }
            owners.references.push(reference);
            owners.uids.insert(owner.uid().into(), copy.uid().into());
        }
        Ok(owners)
    }
}

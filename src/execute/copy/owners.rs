//! Points an object's owner references at the target's objects.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use super::pass::Pass;
use crate::api::Api;
use crate::check::acceptance;
use crate::discover::OutsideOwners;
use crate::execute::Session;
use crate::model::Object;
use crate::plan::Plan;
use crate::protocol::Header;

#[derive(Default)]
pub struct Owners {
    pub references: Vec<Value>,
    /// From the source's UID to the target's.
    pub uids: HashMap<String, String>,
    /// One of them is a copy made for this unit, which shows whose the dependent is.
    pub has_copied_owner: bool,
    /// One of them has yet to be created.
    pub incomplete: bool,
}

impl Owners {
    /// The references that `existing` has, and those of these that it lacks.
    pub fn added_to(&self, existing: &Object) -> Vec<Value> {
        let new =
            self.references.iter().filter(|new| existing.owners().all(|owner| new["uid"] != owner.uid()));
        existing.owner_references().iter().chain(new).cloned().collect()
    }
}

pub struct OwnerFinder<'a> {
    session: &'a Session,
    /// The source UIDs of all that moves now or may later. Such an owner is attached by its own unit.
    planned: HashSet<String>,
    found: BTreeSet<String>,
    outside: OutsideOwners,
}

impl<'a> OwnerFinder<'a> {
    pub fn new(session: &'a Session, api: &Arc<Api>, header: &Header, plan: &Plan) -> Self {
        Self {
            session,
            planned: plan.known_uids().map(str::to_owned).collect(),
            found: header.found.clone(),
            outside: OutsideOwners::new(api.clone()),
        }
    }

    pub async fn of(&self, pass: &Pass<'_>, source: &Object) -> Result<Owners> {
        let mut owners = Owners::default();
        for (owner, reference) in source.owners().zip(source.owner_references()) {
            let known = pass.knows(owner.uid());
            let copy = if known || self.planned.contains(owner.uid()) {
                pass.copy_of(owner.uid())
            } else {
                let namesake = self.outside.find(owner, &source.key.namespace).await?;
                if namesake.is_none() {
                    self.session.recorder.finding(acceptance::dropped_owner(source, owner));
                }
                namesake
            };
            owners.incomplete |= known && copy.is_none();
            let Some(copy) = copy else { continue };
            owners.has_copied_owner |= pass.is_member(owner.uid()) && !self.found.contains(copy.uid());
            let mut reference = reference.clone();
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

//! Creates lost objects beside running controllers. Each create is whole by itself, so it takes no journal and no mark.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Map;

use super::Session;
use super::ordered::in_order;
use crate::api::{Api, Fault, UnknownFields};
use crate::check::{Check, acceptance};
use crate::discover::OutsideOwners;
use crate::model::capi::CLUSTER;
use crate::model::managers::{Managers, OUR_MANAGER, has_our_manager};
use crate::model::{Key, Object, content, finalizers, marks};
use crate::plan::Order;

/// Owners come first. `created` is told of each object as soon as it is there.
pub async fn create(
    session: &Session,
    api: &Arc<Api>,
    lost: &[Object],
    created: impl Fn(&Key),
) -> Result<()> {
    let on_target = OutsideOwners::new(api.clone());
    in_order(&Order::of_creation(lost), async |index| {
        let saved = &lost[index];
        let mut references = Vec::new();
        for (owner, reference) in saved.owners().zip(saved.owner_references()) {
            let Some(found) = on_target.find(owner, &saved.key.namespace).await? else {
                session.recorder.finding(acceptance::dropped_owner(saved, owner));
                continue;
            };
            let mut reference = reference.clone();
            reference["uid"] = found.uid().into();
            reference["apiVersion"] = found.kind.api_version().into();
            references.push(reference);
        }
        let wanted = content::copy(saved, finalizers::of([saved]), references, Map::new());
        let copy = match api.create(&wanted, OUR_MANAGER, UnknownFields::Refuse).await {
            // Our own reply was lost, or a controller was quicker.
            Err(error) if error.fault == Fault::AlreadyExists => {
                let found = api.get(&saved.kind, &saved.key).await?;
                let message = "has just been created by something else, and differs from the backup's";
                let another =
                    Check::Conflict.error(message, "compare the two with `backups diff`").unskippable();
                found
                    .filter(|found| content::conflicts(saved, found).is_empty())
                    .ok_or(another.about(&saved.key))?
            }
            copy => copy?,
        };
        created(&saved.key);
        restore_managers(api, saved, &copy).await
    })
    .await
}

/// Whether an earlier run has created it, and was stopped before it had restored the field managers.
pub fn is_unfinished(copy: &Object) -> bool {
    has_our_manager(copy) && !marks::has_any(copy) && !copy.is(CLUSTER)
}

/// Without its field managers, a later apply would leave what it no longer sets.
pub async fn restore_managers(api: &Api, saved: &Object, copy: &Object) -> Result<()> {
    let namespace = &saved.key.namespace;
    let mut uids = HashMap::new();
    for owner in saved.owners() {
        if let Some(now) = copy.owners().find(|now| now.key(namespace) == owner.key(namespace)) {
            uids.insert(owner.uid().to_owned(), now.uid().to_owned());
        }
    }
    let managers = Managers::of(saved).with_owner_uids(&uids);
    // Whoever has written to it since keeps their fields.
    api.edit(copy, |now| managers.clone().and(Managers::of(now)).patch(now)).await?;
    Ok(())
}

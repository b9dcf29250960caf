//! Takes our marks off objects, and leaves each as its users and controllers had it.

use anyhow::Result;

use crate::api::Api;
use crate::model::capi::CLUSTER;
use crate::model::managers::{Managers, has_our_manager};
use crate::model::{Object, guard, hosts, marks};
use crate::sync::try_all;

/// Returns those that are still there, as they are now.
pub async fn all<'o>(api: &Api, objects: impl IntoIterator<Item = &'o Object>) -> Result<Vec<Object>> {
    let none = Managers::default();
    let unmarked = try_all(objects.into_iter().map(|object| one(api, object, &none))).await?;
    Ok(unmarked.into_iter().flatten().collect())
}

/// Most objects take one write. `pause_managers` get back an explicit `paused: false`.
pub async fn one(api: &Api, object: &Object, pause_managers: &Managers) -> Result<Option<Object>> {
    // Writing a field makes it ours. So the fields go back first, while the marks still say who had them.
    let fields = |now: &Object| {
        let unguard = hosts::hand_pause_to_provider(now).or_else(|| guard::unset(now));
        marks::both(unguard, marks::cancel_deletion(now))
    };
    let Some(restored) = api.edit(object, fields).await? else { return Ok(None) };
    let removal = |now: &Object| {
        // The caller has not seen it terminate, and unpausing it now would destroy its servers.
        if now.is(CLUSTER) && now.is_terminating() && !object.is_terminating() {
            return None;
        }
        let has_claims = now.annotation(marks::GUARD).or(now.annotation(marks::FINALIZERS)).is_some();
        marks::both(marks::removal(now), has_claims.then(|| Managers::of(now).patch(now)).flatten())
    };
    let Some(unmarked) = api.edit(&restored, removal).await? else { return Ok(None) };
    let managers = |now: &Object| {
        let claims =
            if now.at("/spec/paused") == false { pause_managers.clone() } else { Managers::default() };
        has_our_manager(now).then(|| Managers::of(now).and(claims).patch(now)).flatten()
    };
    Ok(api.edit(&unmarked, managers).await?)
}

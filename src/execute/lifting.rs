//! Takes our marks off objects, and then our name off their field managers.

use anyhow::Result;
use futures::future::try_join_all;

use crate::api::Api;
use crate::model::managers::{Managers, has_our_manager};
use crate::model::{Object, guard, marks};

pub async fn lift<'o>(api: &Api, objects: impl IntoIterator<Item = &'o Object>) -> Result<()> {
    let none = Managers::default();
    try_join_all(objects.into_iter().map(|object| lift_one(api, object, &none))).await.map(drop)
}

/// `pause_managers` get back an explicit `paused: false`.
pub async fn lift_one(api: &Api, object: &Object, pause_managers: &Managers) -> Result<()> {
    let Some(unguarded) = api.edit(object, guard::unset).await? else { return Ok(()) };
    // The guard's mark is the only record of who managed its field, so it goes as they come back.
    let lift = |now: &Object| {
        let managers = now.annotation(marks::GUARD).and_then(|_| Managers::of(now).patch(now));
        marks::both(marks::lift(now), managers)
    };
    let Some(lifted) = api.edit(&unguarded, lift).await? else { return Ok(()) };
    let restore = |now: &Object| {
        let claims =
            if now.at("/spec/paused") == false { pause_managers.clone() } else { Managers::default() };
        Managers::of(now).and(claims).patch(now).filter(|_| has_our_manager(now))
    };
    api.edit(&lifted, restore).await?;
    Ok(())
}

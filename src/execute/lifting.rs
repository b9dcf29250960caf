//! Takes our marks off objects, and then our name off their field managers.

use anyhow::Result;
use futures::future::try_join_all;

use crate::api::Api;
use crate::model::managers::{Managers, has_our_manager};
use crate::model::{Object, marks};

pub async fn lift<'o>(api: &Api, objects: impl IntoIterator<Item = &'o Object>) -> Result<()> {
    let none = Managers::default();
    try_join_all(objects.into_iter().map(|object| lift_one(api, object, &none))).await.map(drop)
}

/// `pause_managers` get back an explicit `paused: false`.
pub async fn lift_one(api: &Api, object: &Object, pause_managers: &Managers) -> Result<()> {
    let Some(lifted) = api.edit(object, marks::lift).await? else { return Ok(()) };
    let restore = |now: &Object| {
        let claims = match object.annotation(marks::GUARD) {
            // Putting the guarded field back has taken it from its manager.
            Some(_) => Managers::of(object),
            None if now.at("/spec/paused") == false => pause_managers.clone(),
            None => Managers::default(),
        };
        Managers::of(now).and(claims).patch(now).filter(|_| has_our_manager(now))
    };
    api.edit(&lifted, restore).await?;
    Ok(())
}

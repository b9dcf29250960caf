//! Namespaces that a move creates on the target.

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};
use tracing::warn;

use super::Context;
use crate::api::{Api, Error, Fault, Request, UnknownFields};
use crate::discover;
use crate::discover::kinds::{self, Served};
use crate::model::managers::OUR_MANAGER;
use crate::model::saved::given_labels;
use crate::model::{Kind, Object, items};

/// Its labels decide which policies and controllers reach it, Pod Security's among them.
pub async fn ensure(cx: &Context<'_>, name: &str) -> Result<()> {
    let labels = match cx.seen_source() {
        Some(source) => discover::namespace(source.api, name).await?.as_ref().map(given_labels),
        None => cx.origin.and_then(|origin| origin.namespace_labels.get(name)).cloned(),
    };
    let api = cx.target()?.site.api;
    let namespace =
        Object::new(&Kind::namespace(), json!({ "metadata": { "name": name, "labels": labels } }));
    match api.create(&namespace, OUR_MANAGER, UnknownFields::Refuse).await {
        Err(error) if error.fault != Fault::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}

/// Deleting a namespace deletes all in it, so any doubt leaves it there.
pub async fn remove_if_empty(api: &Api, name: &str) -> Result<()> {
    let Some(namespace) = discover::namespace(api, name).await?.filter(|found| !found.is_terminating())
    else {
        return Ok(());
    };
    let removed = match first_occupant(api, name).await {
        Ok(None) => api.delete(&namespace).await.map(|_| None),
        other => other,
    };
    match removed {
        Ok(None) => {}
        Ok(Some(occupant)) => {
            warn!("the namespace {name} stays on the target, since it now holds {}", occupant.key)
        }
        Err(error) if error.fault == Fault::LockLost => return Err(error.into()),
        Err(error) => warn!("the namespace {name}, which this move created, stays on the target: {error}"),
    }
    Ok(())
}

async fn first_occupant(api: &Api, namespace: &str) -> Result<Option<Object>, Error> {
    let Served { mut kinds, unavailable } = kinds::served(api).await?;
    if !unavailable.is_empty() {
        let fault = Fault::Unavailable("it does not answer".into());
        return Err(Error::new(api.side, format!("list the kinds of {}", unavailable.join(", ")), fault));
    }
    kinds.retain(|kind| kind.namespaced && kind.plural != "endpoints");
    let listings = kinds.iter().map(async |kind| {
        let list: Value =
            api.send(&Request::list(kind, Some(namespace)).metadata_only().query("limit", "2")).await?;
        Ok::<Vec<_>, Error>(
            items(&list["items"]).iter().map(|item| Object::new(kind, item.clone())).collect(),
        )
    });
    let comes_with_it = |object: &Object| {
        matches!(
            (&*object.key.kind, &*object.key.name),
            ("ServiceAccount", "default") | ("ConfigMap", "kube-root-ca.crt")
        )
    };
    Ok(try_join_all(listings).await?.concat().into_iter().find(|object| !comes_with_it(object)))
}

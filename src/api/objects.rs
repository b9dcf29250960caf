//! Reads and writes of single objects. No write here can hit a newer object than the caller saw.

use std::sync::Arc;

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Api, Error, Fault, Request};
use crate::model::managers::OUR_MANAGER;
use crate::model::{Key, Kind, Object};
use crate::sync::Locked;

const EDIT_ATTEMPTS: usize = 20;

/// What the server does with a field that its schema lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum UnknownFields {
    Refuse,
    Drop,
}

impl Api {
    pub async fn get(&self, kind: &Arc<Kind>, key: &Key) -> Result<Option<Object>, Error> {
        unless_gone(self.fetch(kind, Request::object(Method::GET, kind, key)).await)
    }

    pub async fn create(
        &self,
        object: &Object,
        manager: &str,
        unknown: UnknownFields,
    ) -> Result<Object, Error> {
        self.fetch(&object.kind, self.whole(Method::POST, object, manager, unknown)).await
    }

    /// `object` carries the resource version that it replaces.
    pub async fn replace(&self, object: &Object, unknown: UnknownFields) -> Result<Object, Error> {
        self.fetch(&object.kind, self.whole(Method::PUT, object, OUR_MANAGER, unknown)).await
    }

    /// Merge-patches `object` with what `change` asks, reading it again whenever someone else
    /// got there first. `None` means that it is gone, or that another has taken its name.
    pub async fn edit(
        &self,
        object: &Object,
        mut change: impl FnMut(&Object) -> Option<Value>,
    ) -> Result<Option<Object>, Error> {
        let (mut current, mut attempts) = (object.clone(), 0);
        while let Some(mut patch) = change(&current) {
            patch["metadata"]["resourceVersion"] = current.resource_version().into();
            let request = Request::object(Method::PATCH, &current.kind, &current.key);
            attempts += 1;
            match self.fetch(&current.kind, request.query("fieldManager", OUR_MANAGER).body(&patch)).await {
                Err(error) if error.fault == Fault::Conflict && attempts < EDIT_ATTEMPTS => {}
                result => return unless_gone(result),
            }
            match self.refresh(object).await? {
                Some(newer) => current = newer,
                None => return Ok(None),
            }
        }
        Ok(Some(current))
    }

    /// The object as it is now, unless it is gone or another has taken its name.
    pub async fn refresh(&self, object: &Object) -> Result<Option<Object>, Error> {
        Ok(self.get(&object.kind, &object.key).await?.filter(|now| now.uid() == object.uid()))
    }

    /// Deletes exactly this version. Returns the object if finalizers keep it.
    pub async fn delete(&self, object: &Object) -> Result<Option<Object>, Error> {
        let preconditions = json!({ "uid": object.uid(), "resourceVersion": object.resource_version() });
        let options = json!({ "preconditions": preconditions, "propagationPolicy": "Background" });
        let request = Request::object(Method::DELETE, &object.kind, &object.key).body(&options);
        let left = unless_gone(self.fetch(&object.kind, request).await)?;
        Ok(left.filter(|left| left.is_terminating() && left.finalizers().next().is_some()))
    }

    /// Asks whether a delete would be refused.
    pub async fn probe_delete(&self, object: &Object) -> Result<(), Error> {
        // With a body the server ignores `dryRun` in the query, and really deletes. The query
        // is there for a proxy that drops the body.
        let request = Request::object(Method::DELETE, &object.kind, &object.key)
            .body(&json!({ "dryRun": ["All"], "propagationPolicy": "Background" }))
            .query("dryRun", "All");
        unless_gone(self.send::<IgnoredAny>(&request.harmless()).await).map(drop)
    }

    /// Returns what a create would store.
    pub async fn probe_create(&self, object: &Object) -> Result<Object, Error> {
        self.fetch(&object.kind, self.dry_create(object)).await
    }

    /// For an object in a namespace that is not its own, where webhooks would warn of missing neighbours.
    pub async fn probe_create_elsewhere(&self, object: &Object) -> Result<Object, Error> {
        self.fetch(&object.kind, self.dry_create(object).muted()).await
    }

    fn dry_create(&self, object: &Object) -> Request {
        self.whole(Method::POST, object, OUR_MANAGER, UnknownFields::Refuse).query("dryRun", "All").harmless()
    }

    async fn fetch(&self, kind: &Arc<Kind>, request: Request) -> Result<Object, Error> {
        let object = self.received(kind, self.send(&request).await?);
        if object.key.name.is_empty() && request.method != Method::DELETE {
            return Err(self.error(&request, Fault::Unusable("the reply is not an object".into())));
        }
        Ok(object)
    }

    pub fn received(&self, kind: &Arc<Kind>, json: Value) -> Object {
        let object = Object::packed(kind, json);
        self.floors.locked().note(&object);
        match self.renaming() {
            Some(renaming) => renaming.inward(object),
            None => object,
        }
    }

    fn whole(&self, method: Method, object: &Object, manager: &str, unknown: UnknownFields) -> Request {
        let renamed = self.renaming().map(|renaming| renaming.outward(object));
        Request::object(method, &object.kind, &object.key)
            .query("fieldManager", manager)
            .query("fieldValidation", if unknown == UnknownFields::Refuse { "Strict" } else { "Ignore" })
            .body(&renamed.as_ref().unwrap_or(object).whole())
    }
}

fn unless_gone<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.fault == Fault::Gone => Ok(None),
        result => result.map(Some),
    }
}

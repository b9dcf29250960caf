//! Finds, on the target, owners that are not part of the move.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{Mutex, OnceCell};

use super::kinds;
use crate::api::{Api, Error};
use crate::model::{Key, Kind, Object, Owner, group_of};

pub struct OutsideOwners {
    api: Arc<Api>,
    versions: OnceCell<Vec<String>>,
    kinds: Mutex<HashMap<String, Vec<Arc<Kind>>>>,
}

impl OutsideOwners {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, versions: OnceCell::new(), kinds: Mutex::default() }
    }

    async fn served(&self) -> Result<&Vec<String>, Error> {
        self.versions.get_or_try_init(|| kinds::api_versions(&self.api)).await
    }

    pub async fn is_served(&self, api_version: &str) -> Result<bool, Error> {
        Ok(self.served().await?.iter().any(|served| served == api_version))
    }

    /// The target's object of that kind and name, read anew: a reference to one that has gone
    /// would hand the dependent to the garbage collector.
    pub async fn find(&self, owner: Owner<'_>, namespace: &str) -> Result<Option<Object>, Error> {
        let Key { group, kind: name, name: object, .. } = owner.key(namespace);
        let mut versions: Vec<_> =
            self.served().await?.iter().filter(|version| group_of(version) == group).collect();
        versions.sort_by_key(|&version| version != owner.api_version());
        for version in versions {
            let mut known = self.kinds.lock().await;
            if !known.contains_key(version) {
                known.insert(version.clone(), kinds::in_version(&self.api, version).await?);
            }
            let kind = known.get(version).into_iter().flatten().find(|kind| kind.name == name).cloned();
            drop(known);
            if let Some(kind) = kind.filter(|kind| !kind.namespaced || !namespace.is_empty()) {
                let found = self.api.get(&kind, &kind.key(namespace, &object)).await?;
                return Ok(found.filter(|found| !found.is_terminating()));
            }
        }
        Ok(None)
    }
}

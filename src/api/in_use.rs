//! The objects that have come from a server and are still in use somewhere in the run. One whose version
//! is still the current one need not be read again.

use std::collections::HashMap;

use crate::model::{Object, WeakObject};

#[derive(Default)]
pub struct InUse {
    by_uid: HashMap<Box<str>, WeakObject>,
    /// The number at which those that are no longer in use are next cleared out.
    limit: usize,
}

impl InUse {
    /// A plan keeps its frozen objects for the whole move, so a later reading of one does not take its place.
    pub fn note(&mut self, object: &Object) {
        if !object.is_frozen()
            && self.get(object.uid(), object.resource_version()).is_some_and(|known| known.is_frozen())
        {
            return;
        }
        if self.by_uid.len() >= self.limit {
            self.by_uid.retain(|_, object| object.upgrade().is_some());
            self.limit = 2 * self.by_uid.len() + 1000;
        }
        self.by_uid.insert(object.uid().into(), object.downgrade());
    }

    pub fn get(&self, uid: &str, resource_version: &str) -> Option<Object> {
        self.by_uid.get(uid)?.upgrade().filter(|object| object.resource_version() == resource_version)
    }
}

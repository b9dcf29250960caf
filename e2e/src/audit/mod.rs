//! Checks the promises after every write of the program.
//!
//! What a test or the stand-in writes is taken in first, so that only the program is blamed.

mod parts;
mod promises;

use anyhow::Result;
pub use promises::Promises;
use serde_json::Value;

use crate::client::Client;
use crate::wire::{Call, Side};
use crate::{items, text};

pub struct Audit {
    /// Of the source and the target.
    clients: [Client; 2],
    namespaces: [String; 2],
    pub promises: Promises,
}

impl Audit {
    /// It learns of the namespace's objects from the clients, which must have made them all.
    pub fn new(source: &Client, target: &Client, namespace: &str) -> Self {
        Self {
            clients: [source.clone(), target.clone()],
            namespaces: [namespace.into(), namespace.into()],
            promises: Promises::default(),
        }
    }

    /// For `--to-namespace`.
    pub fn expect_copies_in(&mut self, namespace: &str) {
        self.namespaces[Side::Target as usize] = namespace.into();
        self.promises.forget_target();
    }

    /// Whether a test or the stand-in has written something that it has yet to take in.
    pub fn is_behind(&self) -> bool {
        self.clients.iter().zip(&self.namespaces).any(|(client, namespace)| client.has_edits(namespace))
    }

    /// No write of the program may be under way, or it would pass for someone else's.
    pub async fn catch_up(&mut self) -> Result<()> {
        let mut edits = Vec::new();
        for side in [Side::Source, Side::Target] {
            for id in self.clients[side as usize].take_edits(&self.namespaces[side as usize]) {
                edits.push((side, self.read(side, &id).await?, id));
            }
        }
        self.promises.take_in(edits);
        Ok(())
    }

    /// Takes in what has become of these objects, when no client of the test's has done it.
    pub async fn read_again(&mut self, side: Side, ids: &[&str]) -> Result<()> {
        let mut edits = Vec::new();
        for &id in ids {
            edits.push((side, self.read(side, id).await?, id.into()));
        }
        self.promises.take_in(edits);
        Ok(())
    }

    /// What makes this write unsafe as it is sent. A write that is still under way counts as not made.
    pub fn before_write(&self, call: &Call) -> Vec<String> {
        match self.object_of(call) {
            Some(id) if call.method == "DELETE" => self.promises.unsafe_delete(call.side, &id),
            _ => Vec::new(),
        }
    }

    /// For a write that the server has carried out. `breaches` are those found as it was sent.
    pub async fn after_write(&mut self, call: &Call, reply: &[u8], breaches: Vec<String>) -> Result<()> {
        let Some(id) = self.object_of(call) else { return Ok(()) };
        let reply: Value = serde_json::from_slice(reply).unwrap_or_default();
        let is_deleted = call.method == "DELETE" || reply["metadata"]["deletionTimestamp"].is_string();
        let now = if reply["kind"] != "Status" && crate::id(&reply) != id {
            // The reply is compressed, or has only the metadata.
            self.read(call.side, &id).await?
        } else if is_deleted && items(&reply["metadata"]["finalizers"]).is_empty() {
            None
        } else {
            Some(self.as_on_source(call.side, reply))
        };
        self.promises.check_write(call.side, call.method.as_str(), &id, now, breaches);
        Ok(())
    }

    /// The `Kind/name` that a write is to, if the audit follows that object.
    fn object_of(&self, call: &Call) -> Option<String> {
        let created = format!("{}/{}", call.path, text(&call.body["metadata"]["name"]));
        let path = if call.method == "POST" { &created } else { &call.path };
        let (namespace, id) = self.clients[call.side as usize].object_at(path)?;
        (namespace == self.namespaces[call.side as usize] && !is_bookkeeping(&id)).then_some(id)
    }

    async fn read(&self, side: Side, id: &str) -> Result<Option<Value>> {
        let object = self.clients[side as usize].get(&self.namespaces[side as usize], id).await?;
        Ok(object.map(|object| self.as_on_source(side, object)))
    }

    /// With the source's namespace wherever it names its own.
    fn as_on_source(&self, side: Side, object: Value) -> Value {
        let (from, own) = (&self.namespaces[0], &self.namespaces[side as usize]);
        if from == own { object } else { crate::state::renamed(&object, own, from) }
    }
}

/// The journal, the lock and a pivot's copy of the kubeconfig.
fn is_bookkeeping(id: &str) -> bool {
    id.contains("/capi-move")
}

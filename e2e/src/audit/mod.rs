//! Checks the promises after every write of the program.
//!
//! What a test or the stand-in writes is taken in first, so that only the program is blamed.

mod parts;
mod promises;

use anyhow::Result;
pub use promises::Promises;
use serde_json::Value;

use crate::client::Client;
use crate::text;
use crate::wire::{Call, Side};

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

    pub async fn before_write(&mut self) -> Result<()> {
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

    pub async fn after_write(&mut self, call: &Call) -> Result<()> {
        let created = format!("{}/{}", call.path, text(&call.body["metadata"]["name"]));
        let path = if call.method == "POST" { &created } else { &call.path };
        if let Some((namespace, id)) = self.clients[call.side as usize].object_at(path)
            && namespace == self.namespaces[call.side as usize]
            && !is_bookkeeping(&id)
        {
            let now = self.read(call.side, &id).await?;
            self.promises.check_write(call.side, call.method.as_str(), &id, now);
        }
        Ok(())
    }

    /// With the source's namespace wherever it names its own.
    async fn read(&self, side: Side, id: &str) -> Result<Option<Value>> {
        let (from, own) = (&self.namespaces[0], &self.namespaces[side as usize]);
        let object = self.clients[side as usize].get(own, id).await?;
        Ok(if from == own { object } else { object.map(|object| crate::state::renamed(&object, own, from)) })
    }
}

/// The journal, the lock and a pivot's copy of the kubeconfig.
fn is_bookkeeping(id: &str) -> bool {
    id.contains("/capi-move")
}

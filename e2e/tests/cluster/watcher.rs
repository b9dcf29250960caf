//! Watches one object as a controller would, for what no later read can show.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use capi_move_e2e::client::Client;
use capi_move_e2e::wire::Side;
use capi_move_e2e::{id, until};
use serde_json::Value;
use tokio::task::JoinSet;

use crate::case::Case;

pub struct Watcher {
    client: Client,
    namespace: String,
    id: String,
    seen: Arc<Mutex<Seen>>,
    _watch: JoinSet<Result<()>>,
}

#[derive(Default)]
struct Seen {
    /// The last resource version, or `null` while the object is absent.
    version: Value,
    has_terminated: bool,
}

impl Watcher {
    /// The object must exist.
    pub async fn start(case: &Case, side: Side, watched: &str) -> Result<Self> {
        let (client, seen) = (Client::clone(case.plane(side)), Arc::<Mutex<Seen>>::default());
        client.object(&case.namespace, watched).await?;
        let mut watch = JoinSet::new();
        watch.spawn(follow(client.clone(), case.namespace.clone(), watched.into(), seen.clone()));
        let watcher =
            Self { client, namespace: case.namespace.clone(), id: watched.into(), seen, _watch: watch };
        watcher.catch_up().await.map(|()| watcher)
    }

    /// Whether the object has ever had a deletion timestamp, which is a controller's order to destroy.
    pub async fn saw_it_terminate(&self) -> Result<bool> {
        self.catch_up().await?;
        Ok(self.seen.lock().unwrap().has_terminated)
    }

    async fn catch_up(&self) -> Result<()> {
        until("the watch has caught up", || async {
            let now = self.client.get(&self.namespace, &self.id).await.unwrap().unwrap_or_default();
            self.seen.lock().unwrap().version == now["metadata"]["resourceVersion"]
        })
        .await
    }
}

async fn follow(client: Client, namespace: String, watched: String, seen: Arc<Mutex<Seen>>) -> Result<()> {
    let note = |deleted: bool, object: Value| {
        let metadata = &object["metadata"];
        if metadata["namespace"] == namespace && id(&object) == watched {
            let mut seen = seen.lock().unwrap();
            seen.has_terminated |= metadata["deletionTimestamp"].is_string();
            seen.version = if deleted { Value::Null } else { metadata["resourceVersion"].clone() };
        }
    };
    client.watch(watched.split('/').next().unwrap_or_default(), note).await
}

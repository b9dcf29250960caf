//! How long each Cluster is paused, as watches on both sides see it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use capi_move_e2e::plane::Plane;
use capi_move_e2e::text;
use serde_json::Value;
use tokio::task::JoinSet;

/// When a Cluster was first seen paused, and when it was then seen to run on either side.
type Span = (Instant, Option<Instant>);

pub struct Pauses {
    spans: Arc<Mutex<HashMap<String, Span>>>,
    _watches: JoinSet<Result<()>>,
}

impl Pauses {
    pub fn watch(planes: [&Plane; 2]) -> Self {
        let (spans, mut watches) = (Arc::<Mutex<HashMap<String, Span>>>::default(), JoinSet::new());
        for plane in planes {
            let (client, spans) = ((**plane).clone(), spans.clone());
            let note = move |_, cluster: Value| {
                let name = ["namespace", "name"].map(|part| text(&cluster["metadata"][part])).join("/");
                let mut spans = spans.lock().unwrap();
                if cluster["spec"]["paused"] == true {
                    spans.entry(name).or_insert((Instant::now(), None));
                } else if let Some((_, end)) = spans.get_mut(&name) {
                    end.get_or_insert(Instant::now());
                }
            };
            watches.spawn(async move { client.watch("Cluster", note).await });
        }
        Self { spans, _watches: watches }
    }

    /// Those that have ended.
    pub fn lengths(&self) -> Vec<Duration> {
        self.spans.lock().unwrap().values().filter_map(|&(start, end)| Some(end? - start)).collect()
    }
}

//! The Kubernetes Event that a turn leaves on each of its Clusters, so that `kubectl describe` tells the next person.

use std::sync::Mutex;
use std::time::Duration;

use http::Method;
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::debug;

use super::context::Context;
use super::job::Job;
use crate::api::Request;
use crate::model::Kind;
use crate::protocol::Purpose;
use crate::report::Step;
use crate::sync::Locked;

/// An Event is a courtesy: it gets one attempt, and holds up no Cluster.
const PATIENCE: Duration = Duration::from_secs(5);

/// Those that are on their way.
#[derive(Default)]
pub struct Events(Mutex<JoinSet<()>>);

impl Events {
    /// `step` is where the turn has left the unit.
    pub(super) fn leave(&self, cx: &Context, job: &Job, step: Step) {
        let (source, target) = (cx.seen_source(), cx.seen_target().map(|target| &target.site));
        let [from, to] = [source, target]
            .map(|site| site.map_or("another management cluster".into(), |site| site.api.client.server()));
        let backup = || cx.backup_time.map_or("a backup".into(), |time| format!("the backup of {time:.0}"));
        let (site, reason, message) = match (cx.header.purpose, step) {
            _ if cx.header.retires || cx.header.follows() => return,
            (Purpose::Move, Step::Moved) => (target, "Moved", format!("Moved here from {from}")),
            (Purpose::Move, Step::Undone) => {
                (source, "MoveUndone", format!("A move to {to} was undone, and the Cluster stays here"))
            }
            (Purpose::Restore, Step::Moved) => (target, "Restored", format!("Restored from {}", backup())),
            (Purpose::Restore, Step::Held) => {
                let message = format!("Restored from {}, and left paused; see `capi-move status`", backup());
                (target, "RestoredPaused", message)
            }
            _ => return,
        };
        let Some(site) = site else { return };
        let (kind, namespace) = (Kind::built_in::<Event>(), site.api.real_namespace(cx.namespace));
        let seen = if step == Step::Undone { &job.source } else { &job.target };
        for cluster in job.record.clusters.keys().filter_map(|name| seen.get(&cx.key_of(name))) {
            // A run that repeats the step after a kill gives it the same name, and adds no second one.
            let name =
                format!("capi-move.{}.{}.{}", cluster.uid(), reason.to_lowercase(), job.record.started_at);
            let now = format!("{:.0}", Timestamp::now());
            let event = json!({
                "metadata": {"name": name, "namespace": namespace},
                "involvedObject": {
                    "apiVersion": cluster.kind.api_version(), "kind": cluster.key.kind,
                    "namespace": namespace, "name": cluster.key.name, "uid": cluster.uid(),
                },
                "type": if step == Step::Undone { "Warning" } else { "Normal" },
                "reason": reason, "message": message, "source": {"component": env!("CARGO_PKG_NAME")},
                "count": 1, "firstTimestamp": now, "lastTimestamp": now,
            });
            let request = Request::object(Method::POST, &kind, &kind.key(&namespace, &name)).body(&event);
            let api = site.api.clone();
            self.0.locked().spawn(async move {
                // The lock may be given up before this is sent.
                let request = request.harmless().muted();
                if let Ok(Err(error)) = timeout(PATIENCE, api.client.send_once::<IgnoredAny>(&request)).await
                {
                    debug!("{error}");
                }
            });
        }
    }

    pub async fn sent(&self) {
        let mut sending = std::mem::take(&mut *self.0.locked());
        while sending.join_next().await.is_some() {}
    }
}

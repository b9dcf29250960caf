//! Follows every change to a kind, across reconnections.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http_body_util::BodyExt;
use serde_json::{Map, Value};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Api, Error, FIRST_DELAY, Fault, Request};
use crate::model::{Kind, Object, text};

/// How long the server keeps one watch open. A connection that outlives it is dead.
const TERM: Duration = Duration::from_secs(60);

impl Api {
    /// The point from which a watch shows all that happens after this call.
    pub async fn bookmark(&self, kind: &Kind, namespace: &str) -> Result<String, Error> {
        let list: Value =
            self.send(&Request::list(kind, Some(namespace)).metadata_only().query("limit", "1")).await?;
        Ok(text(&list["metadata"]["resourceVersion"]).into())
    }

    /// Shows `seen` each changed object, and whether it was deleted.
    pub async fn watch(
        &self,
        kind: &Arc<Kind>,
        namespace: &str,
        mut bookmark: String,
        seen: impl Fn(&Object, bool),
    ) -> Result<Infallible, Error> {
        let mut request = Request::list(kind, Some(namespace));
        request.action = request.action.replacen("list", "watch", 1);
        let request = (request.renamed(self.renaming().as_deref()).into_owned())
            .query("watch", "true")
            .query("allowWatchBookmarks", "true")
            .query("timeoutSeconds", TERM.as_secs().to_string());
        loop {
            let request = request.clone().query("resourceVersion", &bookmark);
            let follow = self.follow(&request, |event, json| {
                let object = self.received(kind, json);
                object.resource_version().clone_into(&mut bookmark);
                if event != "BOOKMARK" {
                    seen(&object, event == "DELETED");
                }
            });
            match timeout(TERM + self.limits.request_timeout, follow).await {
                Ok(Ok(())) => {}
                Ok(Err(Fault::Expired)) => {
                    warn!(
                        "the watch on {} fell behind; a change that was undone meanwhile is missed",
                        kind.resource()
                    );
                    bookmark = self.bookmark(kind, namespace).await?;
                }
                Ok(Err(fault)) if !fault.is_transient() && fault != Fault::Unauthorized => {
                    return Err(self.error(&request, fault));
                }
                // An ordinary request waits out an outage, and renews the credentials.
                _ => drop(self.bookmark(kind, namespace).await?),
            }
            sleep(FIRST_DELAY).await;
        }
    }

    async fn follow(&self, request: &Request, mut seen: impl FnMut(&str, Value)) -> Result<(), Fault> {
        let client = self.link.lock().await.client.clone();
        let message = request.to_http().map_err(|error| Fault::Unusable(error.to_string()))?;
        let broken = |error| Fault::of_transport(&error);
        self.requests.fetch_add(1, Ordering::Relaxed);
        let (head, mut body) = client.send(message).await.map_err(broken)?.into_parts();
        if !head.status.is_success() {
            return Err(Fault::of_reply(
                request,
                head.status.as_u16(),
                &body.collect_bytes().await.map_err(broken)?,
            ));
        }
        let mut buffer = Vec::new();
        while let Some(frame) = body.frame().await {
            buffer.extend(frame.map_err(broken)?.into_data().unwrap_or_default());
            while let Some(end) = buffer.iter().position(|&byte| byte == b'\n') {
                let mut event: Map<_, _> = serde_json::from_slice(buffer.drain(..=end).as_slice())
                    .map_err(|_| Fault::Unavailable("an event is not JSON".into()))?;
                match (event.remove("object").unwrap_or_default(), event.get("type").map_or("", text)) {
                    (status, "ERROR") if status["code"] == 410 => return Err(Fault::Expired),
                    (_, "ERROR") => return Err(Fault::Unavailable("the server ended the watch".into())),
                    (object, change) => seen(change, object),
                }
            }
        }
        Ok(())
    }
}

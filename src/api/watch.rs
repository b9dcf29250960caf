//! Follows every change to a kind, across reconnections.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use serde_json::{Map, Value};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::client::{Client, FIRST_DELAY};
use super::{Api, Error, Fault, Request};
use crate::model::{Kind, Object, Presence, text};

/// How long the server keeps one watch open. A connection that outlives it is dead.
const TERM: Duration = Duration::from_secs(60);

pub struct Watch<'a> {
    api: &'a Api,
    kind: &'a Arc<Kind>,
    namespace: &'a str,
    bookmark: String,
}

impl<'a> Watch<'a> {
    /// It will show all that happens after this call.
    pub async fn start(api: &'a Api, kind: &'a Arc<Kind>, namespace: &'a str) -> Result<Self, Error> {
        let list: Value =
            api.send(&Request::list(kind, Some(namespace)).metadata_only().query("limit", "1")).await?;
        Ok(Self { api, kind, namespace, bookmark: text(&list["metadata"]["resourceVersion"]).into() })
    }

    /// Shows `seen` each changed object.
    pub async fn run(self, seen: impl Fn(&Object, Presence)) -> Result<Infallible, Error> {
        let Self { api, kind, namespace, mut bookmark } = self;
        let mut request = Request::list(kind, Some(namespace));
        request.action = request.action.replacen("list", "watch", 1);
        let request = (request.renamed(api.renaming().as_deref()).into_owned())
            .query("watch", "true")
            .query("allowWatchBookmarks", "true")
            .query("timeoutSeconds", TERM.as_secs().to_string());
        loop {
            let request = request.clone().query("resourceVersion", &bookmark);
            let follow = follow(&api.client, &request, |event, json| {
                let object = api.received(kind, json);
                object.resource_version().clone_into(&mut bookmark);
                if event != "BOOKMARK" {
                    seen(&object, if event == "DELETED" { Presence::Deleted } else { Presence::Present });
                }
            });
            match timeout(TERM + api.client.limits().request_timeout, follow).await {
                Ok(Ok(())) => {}
                Ok(Err(Fault::Expired)) => {
                    warn!(
                        "the watch on {} fell behind; a change that was undone meanwhile is missed",
                        kind.resource()
                    );
                    bookmark = Self::start(api, kind, namespace).await?.bookmark;
                }
                Ok(Err(fault)) if !fault.is_transient() && fault != Fault::Unauthorized => {
                    return Err(api.client.error(&request, fault));
                }
                // An ordinary request waits out an outage, and renews the credentials.
                _ => drop(Self::start(api, kind, namespace).await?),
            }
            sleep(FIRST_DELAY).await;
        }
    }
}

async fn follow(client: &Client, request: &Request, mut seen: impl FnMut(&str, Value)) -> Result<(), Fault> {
    let broken = |error| Fault::of_transport(&error);
    let (head, mut body) = client.stream(request).await?.into_parts();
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

//! Follows every change to a kind, across reconnections.

use std::convert::Infallible;
use std::io::BufRead;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::client::{Client, FIRST_DELAY};
use super::listing::parse_json;
use super::{Api, Error, Fault, Request};
use crate::model::{Kind, Object, Presence, text};

/// How long the server keeps one watch open. A connection that outlives it is dead.
const TERM: Duration = Duration::from_secs(60);

pub struct Watch<'a> {
    api: &'a Api,
    kind: &'a Arc<Kind>,
    namespace: Option<&'a str>,
    bookmark: String,
    is_outlined: bool,
}

impl<'a> Watch<'a> {
    /// It will show all that happens after this call.
    pub async fn start(api: &'a Api, kind: &'a Arc<Kind>, namespace: &'a str) -> Result<Self, Error> {
        let mut watch = Self::after(api, kind, String::new(), false).within(Some(namespace));
        watch.bookmark = watch.newest_version().await?;
        Ok(watch)
    }

    /// Of every namespace, from the version of a listing. With `is_outlined`, it shows only metadata.
    pub fn after(api: &'a Api, kind: &'a Arc<Kind>, bookmark: String, is_outlined: bool) -> Self {
        Self { api, kind, namespace: None, bookmark, is_outlined }
    }

    pub fn within(self, namespace: Option<&'a str>) -> Self {
        Self { namespace, ..self }
    }

    async fn newest_version(&self) -> Result<String, Error> {
        let request = Request::list(self.kind, self.namespace).metadata_only().query("limit", "1");
        Ok(text(&self.api.send::<Value>(&request).await?["metadata"]["resourceVersion"]).into())
    }

    /// Shows `seen` each changed object.
    pub async fn run(mut self, seen: impl Fn(&Object, Presence)) -> Result<Infallible, Error> {
        let (api, kind) = (self.api, self.kind);
        loop {
            match self.term(|| (), |json, presence| seen(&api.received(kind, json), presence)).await {
                Ok(()) => {}
                Err(error) if error.fault == Fault::Expired => {
                    warn!(
                        "the watch on {} fell behind; a change that was undone meanwhile is missed",
                        kind.resource()
                    );
                    self.bookmark = self.newest_version().await?;
                }
                Err(error) if !error.fault.is_transient() && error.fault != Fault::Unauthorized => {
                    return Err(error);
                }
                // An ordinary request waits out an outage, and renews the credentials.
                Err(_) => drop(self.newest_version().await?),
            }
        }
    }

    /// Watches until the server ends the request. `begun` is called once it has accepted it.
    pub async fn term(
        &mut self,
        begun: impl FnOnce(),
        mut seen: impl FnMut(Value, Presence),
    ) -> Result<(), Error> {
        let (client, mut request) = (&self.api.client, Request::list(self.kind, self.namespace));
        request.action = request.action.replacen("list", "watch", 1);
        let request = if self.is_outlined { request.metadata_only_events() } else { request };
        let request = (request.renamed(self.api.renaming().as_deref()).into_owned())
            .query("watch", "true")
            .query("allowWatchBookmarks", "true")
            .query("timeoutSeconds", TERM.as_secs().to_string())
            .query("resourceVersion", &self.bookmark);
        let follow = follow(client, &request, begun, |event, json| {
            text(&json["metadata"]["resourceVersion"]).clone_into(&mut self.bookmark);
            if event != "BOOKMARK" {
                seen(json, if event == "DELETED" { Presence::Deleted } else { Presence::Present });
            }
        });
        let ended = timeout(TERM + client.limits().request_timeout, follow).await;
        sleep(FIRST_DELAY).await;
        ended
            .unwrap_or_else(|_| Err(Fault::Network("it went silent".into())))
            .map_err(|fault| client.error(&request, fault))
    }
}

async fn follow(
    client: &Client,
    request: &Request,
    begun: impl FnOnce(),
    mut seen: impl FnMut(&str, Value),
) -> Result<(), Fault> {
    let broken = |error| Fault::of_transport(&error);
    let (reply, _connection) = client.stream(request).await?;
    let (head, mut body) = reply.into_parts();
    if !head.status.is_success() {
        return Err(Fault::of_reply(
            request,
            head.status.as_u16(),
            &body.collect_bytes().await.map_err(broken)?,
        ));
    }
    begun();
    let mut line = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(broken)?.into_data().unwrap_or_default();
        let mut unread = &*frame;
        while unread.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            let Some(Value::Object(mut event)) = parse_json(&std::mem::take(&mut line)) else {
                return Err(Fault::Unavailable("an event is not JSON".into()));
            };
            match (event.remove("object").unwrap_or_default(), event.get("type").map_or("", text)) {
                (status, "ERROR") if status["code"] == 410 => return Err(Fault::Expired),
                (_, "ERROR") => return Err(Fault::Unavailable("the server ended the watch".into())),
                (object, change) => seen(change, object),
            }
        }
    }
    Ok(())
}

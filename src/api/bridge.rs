//! Carries the requests of kube's watcher over our client, with its credentials, retries and throttle.
//!
//! It also tells what the watcher keeps to itself: the version from which the server has accepted a watch, and that
//! a watch was cut or went silent. kube sees only replies that succeeded, so every refusal is a [`Fault`] of ours.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::client::Body;
use serde::de::IgnoredAny;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;

use super::client::FIRST_DELAY;
use super::listing::Page;
use super::{Api, Error, Fault, Feed, Request};
use crate::model::Kind;
use crate::sync::Locked;

type Frames = BoxStream<'static, kube::Result<Frame<Bytes>>>;

struct Bridge {
    api: Arc<Api>,
    kind: Arc<Kind>,
    listing: Request,
    accepted: UnboundedSender<String>,
    last_watch: Mutex<LastWatch>,
}

#[derive(Clone, Copy)]
enum LastWatch {
    None,
    Unfinished,
    EndedByServer,
}

/// Each request is the feed's listing with kube's query. `accepted` gets the version from which each watch goes on.
pub fn client(feed: Feed, accepted: UnboundedSender<String>) -> kube::Client {
    let Feed { api, kind, listing } = feed;
    let listing = listing.renamed(api.renaming().as_deref()).into_owned();
    let bridge = Arc::new(Bridge { api, kind, listing, accepted, last_watch: Mutex::new(LastWatch::None) });
    let service = tower::service_fn(move |message: http::Request<Body>| {
        let request = bridge.listing.clone().with_query_of(message.uri());
        let bridge = bridge.clone();
        async move {
            let frames =
                if request.is_watch() { bridge.watch(request).await? } else { bridge.list(request).await? };
            Ok::<_, Error>(http::Response::new(StreamBody::new(frames)))
        }
    });
    kube::Client::new(service, "default")
}

impl Bridge {
    async fn list(&self, request: Request) -> Result<Frames, Error> {
        *self.last_watch.locked() = LastWatch::None;
        // Each later page goes on from the version of the first.
        let is_first = request.parameter("continue").is_none();
        let for_cache = self.api.for_cache(&self.kind, &request).filter(|_| is_first);
        // Checked here, so that a gateway's page of HTML is retried like any other passing fault.
        let page = |body: &[u8]| {
            serde_json::from_slice::<Page<IgnoredAny>>(body).ok()?;
            Some(Bytes::copy_from_slice(body))
        };
        let client = &self.api.client;
        let page = if let Some(for_cache) = for_cache
            && let Ok(cached) = client.send_with(&for_cache, page).await
        {
            cached
        } else {
            client.send_with(&request, page).await?
        };
        Ok(stream::iter([Ok(Frame::data(page))]).boxed())
    }

    async fn watch(self: Arc<Self>, mut request: Request) -> Result<Frames, Error> {
        request.action = request.action.replacen("list", "watch", 1);
        let client = &self.api.client;
        let last = std::mem::replace(&mut *self.last_watch.locked(), LastWatch::Unfinished);
        match last {
            LastWatch::None => {}
            // kube asks again at once, and a proxy may end every watch at once.
            LastWatch::EndedByServer => sleep(FIRST_DELAY).await,
            LastWatch::Unfinished => {
                *self.last_watch.locked() = LastWatch::None;
                return Err(client.error(&request, Fault::Network("it was cut, or went silent".into())));
            }
        }
        let (body, connection) =
            client.stream(&request).await.map_err(|fault| client.error(&request, fault))?;
        let _ = self.accepted.send(request.parameter("resourceVersion").unwrap_or_default().into());
        let frames =
            stream::try_unfold((self, body, connection), |(bridge, mut body, connection)| async move {
                let Some(frame) = body.frame().await else {
                    *bridge.last_watch.locked() = LastWatch::EndedByServer;
                    return Ok(None);
                };
                Ok(Some((frame?, (bridge, body, connection))))
            });
        Ok(frames.boxed())
    }
}

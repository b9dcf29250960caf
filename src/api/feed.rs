//! Keeps one kind of a [`Store`] in step with the server, by kube's watcher. Every watch of the program is one of these.
//!
//! Whatever [`Watch::next`] returns is in the store by then. No error has the words of a parser or of an event,
//! which may quote a Secret. kube logs them, so the log takes nothing from other crates.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::{self, Event, watcher};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::sleep;

use super::client::FIRST_DELAY;
use super::unparsed::Unparsed;
use super::{Api, Error, Fault, Keeper, Request, Store, bridge};
use crate::model::{Key, Kind, Object, Presence};
use crate::sync::Locked;

/// How long the server keeps one watch open. A connection that outlives it is dead.
const TERM_SECONDS: u32 = 60;

#[derive(Clone)]
pub struct Feed {
    pub api: Arc<Api>,
    pub kind: Arc<Kind>,
    /// It says in which namespace, and whether only outlines are read.
    pub listing: Request,
}

pub struct Watch {
    feed: Feed,
    events: BoxStream<'static, watcher::Result<Event<Unparsed>>>,
    accepted: UnboundedReceiver<String>,
    /// The UIDs that the listing under way has shown.
    listed: HashSet<String>,
}

pub enum Shown {
    /// A listing has it at a version that the store did not.
    Listed(Object),
    /// The listing is complete, and did not have these. They are only names.
    AllListed {
        gone: Vec<Object>,
    },
    /// The server has accepted a watch, and the store has every write up to this version.
    Watching {
        version: String,
    },
    Changed(Object, Presence),
}

impl Feed {
    /// It lists, and then shows each change in order.
    pub fn watch(&self) -> Watch {
        let (accept, accepted) = unbounded_channel();
        let client = bridge::client(self.clone(), accept);
        let config = watcher::Config::default().timeout(TERM_SECONDS).page_size(self.listing.page_size());
        let events = watcher(kube::Api::all_with(client, &*self.kind), config).boxed();
        Watch { feed: self.clone(), events, accepted, listed: HashSet::new() }
    }

    /// Lists once, with no watch. Returns the UIDs, and removes nothing from the store.
    pub async fn list<K: Keeper>(&self, store: &Mutex<Store<K>>) -> Result<Vec<String>, Error> {
        let take = |object: Unparsed| {
            let uid = object.uid().to_owned();
            self.put_if_new(object, store)?;
            Ok(uid)
        };
        self.api.paged(self.listing.clone(), take).await
    }

    fn put_if_new<K: Keeper>(
        &self,
        object: Unparsed,
        store: &Mutex<Store<K>>,
    ) -> Result<Option<Object>, Fault> {
        let is_known =
            store.locked().contents().get(&object.key(&self.kind)).is_some_and(|entry| {
                *entry.uid == *object.uid() && *entry.version == *object.resource_version()
            });
        if is_known {
            return Ok(None);
        }
        self.put(object, Presence::Present, store).map(Some)
    }

    fn put<K: Keeper>(
        &self,
        object: Unparsed,
        presence: Presence,
        store: &Mutex<Store<K>>,
    ) -> Result<Object, Fault> {
        let json = if self.listing.is_metadata_only() { object.item.outline() } else { object.item.json() };
        let object = self.api.inward(Object::packed(&self.kind, json?));
        let entry = match presence {
            Presence::Present => {
                K::entry(&object).map_err(|error| Fault::Unavailable(format!("{error:#}")))?
            }
            Presence::Deleted => None,
        };
        store.locked().set(&object.key, entry);
        Ok(object)
    }

    pub(super) fn error(&self, fault: Fault) -> Error {
        Error::new(self.api.side, format!("watch {}", self.kind.resource()), fault)
    }

    fn explain(&self, error: watcher::Error) -> Error {
        use watcher::Error::{
            InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed,
        };
        let fault = match error {
            InitialListFailed(kube::Error::Service(cause))
            | WatchStartFailed(kube::Error::Service(cause)) => match cause.downcast::<Error>() {
                Ok(ours) => return *ours,
                Err(_) => Fault::Network("the client has stopped".into()),
            },
            WatchError(status) if status.code == 410 => Fault::Expired,
            WatchError(_) => Fault::Unavailable("the server ended the watch".into()),
            WatchFailed(broken @ kube::Error::ReadEvents(_)) => Fault::of_transport(&broken),
            InitialListFailed(_) | WatchStartFailed(_) | WatchFailed(_) | NoResourceVersion => {
                Fault::Unavailable("the reply is not the JSON that was expected".into())
            }
        };
        self.error(fault)
    }
}

impl Watch {
    /// After an error, either [resume](Self::resume), or begin a new watch, which lists again.
    pub async fn next<K: Keeper>(&mut self, store: &Mutex<Store<K>>) -> Result<Shown, Error> {
        loop {
            let event = tokio::select! {
                biased;
                Some(version) = self.accepted.recv() => return Ok(Shown::Watching { version }),
                event = self.events.next() => event,
            };
            let event = event.ok_or_else(|| self.feed.error(Fault::Network("it has ended".into())))?;
            let event = event.map_err(|error| self.feed.explain(error));
            // kube lists again if an event says that the version has expired, but not if the reply's status does.
            if event.as_ref().is_err_and(|error| error.fault == Fault::Expired) {
                *self = self.feed.watch();
            }
            let event = event?;
            if let Some(shown) = self.apply(event, store).map_err(|fault| self.feed.error(fault))? {
                return Ok(shown);
            }
        }
    }

    fn apply<K: Keeper>(
        &mut self,
        event: Event<Unparsed>,
        store: &Mutex<Store<K>>,
    ) -> Result<Option<Shown>, Fault> {
        let feed = &self.feed;
        let (object, presence) = match event {
            Event::Init => {
                self.listed.clear();
                return Ok(None);
            }
            Event::InitApply(object) => {
                self.listed.insert(object.uid().into());
                return Ok(feed.put_if_new(object, store)?.map(Shown::Listed));
            }
            Event::InitDone => {
                let gone = store.locked().keep_only(&feed.kind, &std::mem::take(&mut self.listed));
                let named = |key: Key| json!({"metadata": {"namespace": key.namespace, "name": key.name}});
                let gone = gone.into_iter().map(|key| Object::new(&feed.kind, named(key))).collect();
                return Ok(Some(Shown::AllListed { gone }));
            }
            Event::Apply(object) => (object, Presence::Present),
            Event::Delete(object) => (object, Presence::Deleted),
        };
        Ok(Some(Shown::Changed(feed.put(object, presence, store)?, presence)))
    }

    /// Waits out an outage and renews the credentials, as any request does. The watch then goes on from the last
    /// change that it has shown, or lists again if the server no longer has that version.
    pub async fn resume(&mut self) -> Result<(), Error> {
        sleep(FIRST_DELAY).await;
        let request = self.feed.listing.clone().metadata_only().query("limit", "1");
        self.feed.api.send::<IgnoredAny>(&request).await.map(drop)
    }
}

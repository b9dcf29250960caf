//! Which objects a side has, and at which versions, kept by one watch for each kind. A fleet's units look
//! at it in place of listing, which would cost the server more with each Cluster that it has.
//!
//! A watch shows a kind's writes in order. So once it has shown one of ours, it has shown all before.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::index::{Entry, Index};
use super::{Api, Error, Fault, Item, Labels, Recent, Request, Watch, outline};
use crate::model::{Kind, Object};
use crate::sync::Locked;

/// How long a watch has to show what we have written, before the server is asked. A busy one is not helped by that.
const LAG: Duration = Duration::from_secs(4);
/// How long a look waits for another unit's write to vouch for the watch, if there was one as recently.
const PATIENCE: Duration = Duration::from_millis(700);
/// A kind with no more objects than this is cheap to list from etcd.
const FEW: usize = 64;
/// Such a listing waits this long after the last, so that more looks share it.
const SPACING: Duration = Duration::from_millis(500);
const RECONNECT: Duration = Duration::from_secs(1);

pub struct Replica {
    api: Arc<Api>,
    /// `None` for all of them.
    namespace: Option<String>,
    feeds: Mutex<HashMap<String, Arc<Feed>>>,
    watches: Mutex<JoinSet<()>>,
}

/// One kind.
#[derive(Default)]
struct Feed {
    state: watch::Sender<State>,
    listed: Recent<Arc<Index>>,
}

#[derive(Default)]
struct State {
    index: Index,
    condition: Condition,
    /// The newest version that the watch has shown, and the newest that a reply has.
    reached: u64,
    expected: u64,
    /// Our writes that the watch has yet to show: when each was sent, and its version.
    unshown: VecDeque<(Instant, u64)>,
    last_write: Option<Instant>,
    /// The index has all that was stored before this.
    complete_until: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Condition {
    #[default]
    Starting,
    Watching,
    /// It has kept a look waiting, and no other waits for it until it shows something.
    Lagging,
    Interrupted,
    Refused,
}

impl State {
    fn reach(&mut self, version: u64) {
        self.reached = self.reached.max(version);
        let (reached, mut complete_until) = (self.reached, self.complete_until);
        self.unshown.retain(|&(sent, version)| {
            complete_until = complete_until.max(Some(sent).filter(|_| version <= reached));
            version > reached
        });
        self.complete_until = complete_until;
    }
}

impl Replica {
    pub(super) fn new(api: Arc<Api>, namespace: Option<String>) -> Self {
        Self { api, namespace, feeds: Mutex::default(), watches: Mutex::default() }
    }

    /// Starts watching a kind, unless it is watched. Returns once it is listed, or cannot be.
    pub async fn follow(&self, kind: &Arc<Kind>) {
        let _ =
            self.feed(kind).state.subscribe().wait_for(|state| state.condition != Condition::Starting).await;
    }

    fn feed(&self, kind: &Arc<Kind>) -> Arc<Feed> {
        let start = || {
            let feed = Arc::<Feed>::default();
            let (api, namespace) = (self.api.clone(), self.namespace.clone());
            self.watches.locked().spawn(feed.clone().keep(api, kind.clone(), namespace));
            feed
        };
        self.feeds.locked().entry(kind.resource()).or_insert_with(start).clone()
    }

    pub(super) fn covers(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    /// Whether the server has refused a watch, as RBAC may.
    pub(super) fn is_refused(&self) -> bool {
        self.feeds.locked().values().any(|feed| feed.state.borrow().condition == Condition::Refused)
    }

    /// No older than any reply that this run has had, and without what it has deleted. `None` if the
    /// watch does not get there.
    pub async fn caught_up(&self, kind: &Arc<Kind>, namespace: &str, labels: &Labels) -> Option<Vec<Entry>> {
        let feed = self.feed(kind);
        let (mut state, expected) = (feed.state.subscribe(), feed.state.borrow().expected);
        let mut entries = None;
        let is_decided = |state: &State| match state.condition {
            Condition::Starting => false,
            Condition::Watching if state.reached < expected => false,
            Condition::Watching => {
                entries = state.index.select(namespace, labels);
                entries.is_some()
            }
            Condition::Lagging | Condition::Interrupted | Condition::Refused => true,
        };
        if timeout(LAG, state.wait_for(is_decided)).await.is_err() {
            debug!("the watch on {} of the {} lags", kind.resource(), self.api.side);
            feed.state.send_modify(|state| {
                if state.condition == Condition::Watching {
                    state.condition = Condition::Lagging;
                }
            });
        }
        entries
    }

    /// With all that the server had stored at `since`, as a read from etcd would be. `None` if that is
    /// not known without such a read of these very objects.
    pub async fn exact(
        &self,
        kind: &Arc<Kind>,
        namespace: &str,
        labels: &Labels,
        since: Instant,
    ) -> Result<Option<Vec<Entry>>, Error> {
        let feed = self.feed(kind);
        let (is_watched, is_busy, is_small) = {
            let state = feed.state.borrow();
            let is_busy = state.last_write.is_some_and(|sent| since.duration_since(sent) < PATIENCE);
            (state.condition == Condition::Watching, is_busy, state.index.len() <= FEW)
        };
        if is_watched && is_busy {
            let is_complete = |state: &State| state.complete_until >= Some(since);
            if timeout(PATIENCE, feed.state.subscribe().wait_for(is_complete)).await.is_ok() {
                return Ok(self.caught_up(kind, namespace, labels).await);
            }
        }
        if !is_watched || !is_small {
            return Ok(None);
        }
        let list =
            async { Ok::<_, Error>(Arc::new(list(&self.api, kind, self.namespace.as_deref()).await?.0)) };
        Ok(feed
            .listed
            .spaced(since, if is_busy { Duration::ZERO } else { SPACING }, list)
            .await?
            .select(namespace, labels))
    }

    /// A reply has shown this object. With `written`, the request that was sent then made this version.
    pub(super) fn note_reply(&self, object: &Object, written: Option<Instant>) {
        let Ok(version) = object.resource_version().parse() else { return };
        self.change(object, |state| {
            state.expected = state.expected.max(version);
            state.last_write = state.last_write.max(written);
            if state.condition == Condition::Watching {
                state.unshown.extend(written.map(|sent| (sent, version)));
                state.reach(0);
            }
            written.is_some()
        });
    }

    pub(super) fn note_deleted(&self, object: &Object) {
        self.change(object, |state| {
            state.index.expect_deletion(object);
            false
        });
    }

    /// `change` says whether a look may have waited for it.
    fn change(&self, object: &Object, change: impl FnOnce(&mut State) -> bool) {
        let is_watched = !object.kind.namespaced || self.covers(&object.key.namespace);
        let feed = self.feeds.locked().get(&object.kind.resource()).filter(|_| is_watched).cloned();
        if let Some(feed) = feed {
            feed.state.send_if_modified(change);
        }
    }
}

impl Feed {
    async fn keep(self: Arc<Self>, api: Arc<Api>, kind: Arc<Kind>, namespace: Option<String>) {
        loop {
            let error = self.follow(&api, &kind, namespace.as_deref()).await;
            let may_pass =
                error.fault.is_transient() || matches!(error.fault, Fault::Expired | Fault::Unauthorized);
            let condition = if may_pass { Condition::Interrupted } else { Condition::Refused };
            self.state.send_modify(|state| (state.condition, state.index) = (condition, Index::default()));
            if !may_pass {
                if api.client.is_first_mention("watch") {
                    warn!("{error}; listing for each Cluster instead, which is slower");
                }
                return;
            }
            debug!("{error}");
            sleep(RECONNECT).await;
        }
    }

    async fn follow(&self, api: &Api, kind: &Arc<Kind>, namespace: Option<&str>) -> Error {
        let (index, version) = match list(api, kind, namespace).await {
            Ok(listed) => listed,
            Err(error) => return error,
        };
        let Ok(reached) = version.parse() else {
            let fault = Fault::Unusable("its resource versions are not numbers".into());
            return Error::new(api.side, format!("watch {}", kind.resource()), fault);
        };
        self.state.send_modify(|state| (state.index, state.reached) = (index, reached));
        let mut watch = Watch::after(api, kind, version, true).within(namespace);
        loop {
            let begun = || self.state.send_modify(|state| state.condition = Condition::Watching);
            let seen = |json, presence| {
                let outline = api.received(kind, outline(json));
                self.state.send_modify(|state| {
                    state.index.apply(&outline, presence);
                    state.reach(outline.resource_version().parse().unwrap_or_default());
                    state.condition = Condition::Watching;
                });
            };
            if let Err(error) = watch.term(begun, seen).await {
                return error;
            }
        }
    }
}

/// With the version from which a watch goes on.
async fn list(api: &Api, kind: &Arc<Kind>, namespace: Option<&str>) -> Result<(Index, String), Error> {
    let request = Request::list(kind, namespace).metadata_only();
    let entry = |item: Item| {
        let outline = api.received(kind, outline(item.json()?));
        Ok(Entry::of(&outline).map(|entry| (outline.key.namespace.clone(), entry)))
    };
    let (entries, version) = api.paged(request, entry).await?;
    Ok((entries.into_iter().flatten().collect(), version))
}

//! Which objects a side has, and at which versions, kept by one watch for each kind. A fleet's units look
//! at it in place of listing, which would cost the server more with each Cluster that it has.
//!
//! A watch shows a kind's writes in order. So once it has shown one of ours, it has shown all before.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::{Api, Entry, Error, Fault, Feed, Keeper, Labels, Recent, Request, Shown, Store};
use crate::model::capi::CLUSTER_NAME;
use crate::model::{Kind, Object, marks};
use crate::sync::Locked;

/// How long a watch has to show what we have written, before the server is asked. A busy one is not helped by that.
const LAG: Duration = Duration::from_secs(4);
/// How long a look waits for another unit's write to vouch for the watch, if there was one as recently.
const PATIENCE: Duration = Duration::from_millis(700);
/// A kind with no more objects than this is cheap to list from etcd.
const FEW: usize = 64;
const RECONNECT: Duration = Duration::from_secs(1);

/// Its detail is the outline of a Secret or a ConfigMap with no Cluster's label, which may have nothing to do with the move.
pub type Sighting = Arc<Entry<Option<Object>>>;

pub struct Replica {
    api: Arc<Api>,
    /// `None` for all of them.
    namespace: Option<String>,
    store: Arc<Mutex<Store<Sightings>>>,
    kinds: Mutex<HashMap<String, Arc<Followed>>>,
    watches: Mutex<JoinSet<()>>,
}

#[derive(Default)]
struct Sightings {
    /// The UIDs of what we have deleted, until the watch shows that.
    deleted: HashSet<Box<str>>,
}

impl Keeper for Sightings {
    type Detail = Option<Object>;

    fn entry(outline: &Object) -> anyhow::Result<Option<Entry<Self::Detail>>> {
        if outline.label(marks::JOURNAL).is_some() {
            return Ok(None);
        }
        let cluster = outline.label(CLUSTER_NAME);
        let kept = if outline.kind.is_data() && cluster.is_none() { Some(outline.clone()) } else { None };
        Ok(Some(Entry::new(outline, cluster, kept)))
    }

    fn note(&mut self, _: &str, old: Option<&Entry<Self::Detail>>, new: Option<&Entry<Self::Detail>>) {
        if let Some(old) = old
            && new.is_none_or(|new| new.uid != old.uid)
        {
            self.deleted.remove(&old.uid);
        }
    }
}

impl Store<Sightings> {
    fn expect_deletion(&mut self, object: &Object) {
        if self.contents().get(&object.key).is_some_and(|entry| *entry.uid == *object.uid()) {
            self.keeper.deleted.insert(object.uid().into());
        }
    }

    /// `None` while one of them is only waiting to be shown as deleted.
    fn settled(&self, kind: &Kind, namespace: &str, labels: &Labels) -> Option<Vec<Sighting>> {
        let entries = self.select(kind, namespace, labels);
        if entries.iter().any(|entry| self.keeper.deleted.contains(&entry.uid)) {
            None
        } else {
            Some(entries)
        }
    }
}

/// One kind.
struct Followed {
    feed: Feed,
    /// It moves on only after the store has.
    state: watch::Sender<State>,
    /// The last listing from etcd.
    listed: Recent<Arc<Mutex<Store<Sightings>>>>,
}

#[derive(Default)]
struct State {
    condition: Condition,
    /// The newest version that the watch has shown, and the newest that a reply has.
    reached: u64,
    expected: u64,
    /// Our writes that the watch has yet to show: when each was sent, and its version.
    unshown: Vec<(Instant, u64)>,
    last_write: Option<Instant>,
    /// The store has all that was stored before this.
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
        for (sent, _) in self.unshown.extract_if(.., |(_, version)| *version <= self.reached) {
            self.complete_until = self.complete_until.max(Some(sent));
        }
    }
}

impl Replica {
    pub(super) fn new(api: Arc<Api>, namespace: Option<String>) -> Self {
        Self { api, namespace, store: Arc::default(), kinds: Mutex::default(), watches: Mutex::default() }
    }

    /// Starts watching a kind, unless it is watched. Returns once it is listed, or cannot be.
    pub async fn follow(&self, kind: &Arc<Kind>) {
        let _ = self
            .followed(kind)
            .state
            .subscribe()
            .wait_for(|state| state.condition != Condition::Starting)
            .await;
    }

    fn followed(&self, kind: &Arc<Kind>) -> Arc<Followed> {
        let start = || {
            // The watch makes up for what the cache lacks, and etcd has just been listed for the plan.
            let listing = Request::list(kind, self.namespace.as_deref()).metadata_only().cached();
            let feed = Feed { api: self.api.clone(), kind: kind.clone(), listing };
            let followed =
                Arc::new(Followed { feed, state: watch::Sender::default(), listed: Recent::default() });
            self.watches.locked().spawn(followed.clone().keep(self.store.clone()));
            followed
        };
        self.kinds.locked().entry(kind.resource()).or_insert_with(start).clone()
    }

    pub(super) fn covers(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    /// Whether the server has refused a watch, as RBAC may.
    pub(super) fn is_refused(&self) -> bool {
        self.kinds.locked().values().any(|kind| kind.state.borrow().condition == Condition::Refused)
    }

    /// No older than any reply that this run has had, and without what it has deleted. `None` if the
    /// watch does not get there.
    pub async fn caught_up(
        &self,
        kind: &Arc<Kind>,
        namespace: &str,
        labels: &Labels,
    ) -> Option<Vec<Sighting>> {
        let followed = self.followed(kind);
        let (mut state, expected) = (followed.state.subscribe(), followed.state.borrow().expected);
        let mut entries = None;
        let is_decided = |state: &State| match state.condition {
            Condition::Starting => false,
            Condition::Watching if state.reached < expected => false,
            Condition::Watching => {
                entries = self.store.locked().settled(&followed.feed.kind, namespace, labels);
                entries.is_some()
            }
            Condition::Lagging | Condition::Interrupted | Condition::Refused => true,
        };
        if timeout(LAG, state.wait_for(is_decided)).await.is_err() {
            debug!("the watch on {} of the {} lags", kind.resource(), self.api.side);
            followed.state.send_modify(|state| {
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
    ) -> Result<Option<Vec<Sighting>>, Error> {
        let followed = self.followed(kind);
        let (is_watched, is_busy) = {
            let state = followed.state.borrow();
            let is_busy = state.last_write.is_some_and(|sent| since.duration_since(sent) < PATIENCE);
            (state.condition == Condition::Watching, is_busy)
        };
        if is_watched && self.has_few(kind) {
            let listed = followed.listed.spaced(since, Duration::ZERO, followed.list()).await?;
            return Ok(Some(listed.locked().select(&followed.feed.kind, namespace, labels)));
        }
        if is_watched && is_busy {
            let is_complete = |state: &State| state.complete_until >= Some(since);
            if timeout(PATIENCE, followed.state.subscribe().wait_for(is_complete)).await.is_ok() {
                return Ok(self.caught_up(kind, namespace, labels).await);
            }
        }
        Ok(None)
    }

    /// Whether reading the kind from etcd is quicker than waiting for a write that vouches for the watch.
    pub fn has_few(&self, kind: &Arc<Kind>) -> bool {
        let followed = self.followed(kind);
        self.store.locked().count(&followed.feed.kind) <= FEW
    }

    /// A reply has shown this object. With `written`, the request that was sent then made this version.
    pub(super) fn note_reply(&self, object: &Object, written: Option<Instant>) {
        let Ok(version) = object.resource_version().parse() else { return };
        if object.kind.namespaced && !self.covers(&object.key.namespace) {
            return;
        }
        let Some(followed) = self.kinds.locked().get(&object.kind.resource()).cloned() else { return };
        followed.state.send_if_modified(|state| {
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
        self.store.locked().expect_deletion(object);
    }
}

impl Followed {
    /// From etcd, and without the journal, which has a record for each unit.
    async fn list(&self) -> Result<Arc<Mutex<Store<Sightings>>>, Error> {
        let listing = self.feed.listing.clone().selector(&format!("!{}", marks::JOURNAL));
        let store = Arc::<Mutex<_>>::default();
        Feed { listing, ..self.feed.clone() }.list(&store).await?;
        Ok(store)
    }

    async fn keep(self: Arc<Self>, store: Arc<Mutex<Store<Sightings>>>) {
        loop {
            let Err(error) = self.watch(&store).await;
            let may_pass = error.fault.may_pass();
            self.state.send_modify(|state| {
                state.condition = if may_pass { Condition::Interrupted } else { Condition::Refused };
                // The server may come back with an older etcd.
                state.reached = 0;
            });
            if !may_pass {
                if self.feed.api.client.is_first_mention("watch") {
                    warn!("{error}; listing for each Cluster instead, which is slower");
                }
                return;
            }
            debug!("{error}");
            sleep(RECONNECT).await;
        }
    }

    async fn watch(&self, store: &Mutex<Store<Sightings>>) -> Result<Infallible, Error> {
        let mut watch = self.feed.watch();
        loop {
            let version = match watch.next(store).await? {
                Shown::Listed(_) | Shown::AllListed { .. } => continue,
                Shown::Watching { version } => version.parse(),
                Shown::Changed(outline, _) => outline.resource_version().parse(),
            };
            let Ok(version) = version else {
                return Err(self.feed.error(Fault::Unusable("its resource versions are not numbers".into())));
            };
            self.state.send_modify(|state| {
                state.reach(version);
                state.condition = Condition::Watching;
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    #[test]
    fn what_we_have_deleted_holds_up_only_its_own_cluster_until_it_is_shown() {
        let machine = |name, cluster| object("Machine", name).labelled(CLUSTER_NAME, cluster);
        let (mut store, ours) = (Store::<Sightings>::default(), machine("1", "a"));
        let put =
            |store: &mut Store<Sightings>, it: &Object| store.set(&it.key, Sightings::entry(it).unwrap());
        let names = |store: &Store<Sightings>, cluster: &str| {
            let entries =
                store.settled(&ours.kind, &ours.key.namespace, &Labels::Among([cluster.into()].into()))?;
            Some(String::from_iter(entries.iter().map(|entry| &*entry.name)))
        };
        put(&mut store, &ours);
        put(&mut store, &machine("2", "b"));
        store.expect_deletion(&ours);
        put(&mut store, &ours);
        assert_eq!((names(&store, "a"), names(&store, "b")), (None, Some("2".into())));
        store.set(&ours.key, None);
        put(&mut store, &ours.with_metadata("uid", "namesake"));
        store.expect_deletion(&ours);
        assert_eq!(names(&store, "a").unwrap(), "1");
    }
}

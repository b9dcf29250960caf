//! Lists a namespace without downloading its unrelated Secrets and ConfigMaps. Where there are
//! many with no Cluster's label, it reads their outlines and then only those that are tied in.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use crate::api::{Api, Error, Labels, Request, Sighting};
use crate::model::capi::{self, CLUSTER_NAME};
use crate::model::guesses::Names;
use crate::model::{Key, Kind, Object, Snapshot, marks};
use crate::sync::{Locked, try_all};

/// Up to this many are read whole, which saves a round trip.
const FEW: usize = 16;

pub struct Lister {
    api: Arc<Api>,
    namespace: String,
    /// Whether it lists a whole fleet, of which few objects are read at a time.
    freezes: bool,
    crowded: Mutex<HashSet<String>>,
    /// What was read by name, which stands for as long as its version does.
    read: Mutex<HashMap<Key, Object>>,
}

#[derive(Default)]
pub struct Listing {
    pub objects: Vec<Object>,
    pub outlines: Vec<Object>,
}

impl Lister {
    pub fn new(api: &Arc<Api>, namespace: &str) -> Self {
        Self {
            api: api.clone(),
            namespace: namespace.into(),
            freezes: false,
            crowded: Mutex::default(),
            read: Mutex::default(),
        }
    }

    /// Its listings are exact, and their objects [frozen](Object::frozen).
    pub fn freezing(self) -> Self {
        Self { freezes: true, ..self }
    }

    /// From etcd.
    pub async fn list(&self, kind: &Arc<Kind>, labels: &Labels) -> Result<Listing, Error> {
        self.list_by(kind, labels, Request::list(kind, Some(&self.namespace))).await
    }

    pub async fn list_cached(&self, kind: &Arc<Kind>, labels: &Labels) -> Result<Listing, Error> {
        self.list_by(kind, labels, Request::list(kind, Some(&self.namespace)).cached()).await
    }

    async fn list_by(&self, kind: &Arc<Kind>, labels: &Labels, request: Request) -> Result<Listing, Error> {
        let list = async |selector: String| {
            let request = request.clone().selector(&selector);
            if self.freezes {
                self.api.frozen_objects(kind, request).await
            } else {
                self.api.objects(kind, request).await
            }
        };
        let is_data = kind.is_data();
        let labelled = match labels {
            Labels::Any if is_data => CLUSTER_NAME.into(),
            Labels::NotAmong(names) if is_data => {
                format!("{CLUSTER_NAME},{CLUSTER_NAME} notin ({})", joined(names))
            }
            Labels::Any => return Ok(list(String::new()).await?.into()),
            Labels::NotAmong(names) => {
                return Ok(list(format!("{CLUSTER_NAME} notin ({})", joined(names))).await?.into());
            }
            Labels::Among(names) => format!("{CLUSTER_NAME} in ({})", joined(names)),
        };
        let unlabelled = async {
            if is_data {
                self.unlabelled_data(kind, request.clone()).await
            } else {
                Ok(list(format!("!{CLUSTER_NAME}")).await?.into())
            }
        };
        let (labelled, mut listing) = tokio::try_join!(list(labelled), unlabelled)?;
        listing.objects.extend(labelled);
        Ok(listing)
    }

    /// The objects that the replica tells of. Only those that this run does not hold at that version are read.
    pub async fn fetch(&self, kind: &Arc<Kind>, entries: Vec<Sighting>) -> Result<Listing, Error> {
        let (mut listing, mut unread) = (Listing::default(), Vec::new());
        for entry in entries {
            match (self.api.in_use(kind, &entry.uid, &entry.version), &entry.detail) {
                (Some(known), _) => listing.objects.push(known.thawed()),
                (None, Some(outline)) => listing.outlines.push(outline.clone()),
                (None, None) => unread.push(kind.key(&self.namespace, &entry.name)),
            }
        }
        let read = try_all(unread.iter().map(|key| self.api.get(kind, key))).await?;
        // Every look has those without a label, and no unit holds on to them.
        let common = read.iter().flatten().filter(|object| object.label(CLUSTER_NAME).is_none());
        self.read.locked().extend(common.map(|object| (object.key.clone(), object.clone())));
        listing.objects.extend(read.into_iter().flatten());
        Ok(listing)
    }

    async fn unlabelled_data(&self, kind: &Arc<Kind>, request: Request) -> Result<Listing, Error> {
        let request = request.selector(&format!("!{CLUSTER_NAME},!{}", marks::JOURNAL));
        if !self.crowded.locked().contains(&kind.name)
            && let Some(few) = self.api.few(kind, request.clone(), FEW).await?
        {
            return Ok(few.into());
        }
        self.crowded.locked().insert(kind.name.clone());
        let outlines = self.api.outlines(kind, request).await?;
        Ok(Listing { objects: Vec::new(), outlines })
    }

    /// Moves those `outlines` into `snapshot` that a plan could take, or that are `named`.
    pub async fn complete(
        &self,
        snapshot: &mut Snapshot,
        outlines: &mut Vec<Object>,
        named: impl Fn(&Key) -> bool,
    ) -> Result<(), Error> {
        while !outlines.is_empty() {
            let owners: HashSet<_> = snapshot.iter().map(Object::uid).collect();
            let referred: HashSet<_> =
                snapshot.iter().flat_map(Object::links).map(|link| &link.key).collect();
            let names: Names = outlines.iter().collect();
            let guessed = snapshot.iter().flat_map(|object| names.guesses(object));
            let guessed: HashSet<_> = guessed.map(|guess| guess.referent.key.clone()).collect();
            let is_tied = |outline: &mut Object| {
                outline.owners().any(|owner| owners.contains(owner.uid()))
                    || capi::named_cluster(outline).is_some_and(|cluster| snapshot.get(&cluster).is_some())
                    || outline.moves_by_label()
                    || outline.moves_hierarchy()
                    || !marks::on(outline).is_empty()
                    || referred.contains(&outline.key)
                    || guessed.contains(&outline.key)
                    || named(&outline.key)
            };
            let tied: Vec<_> = outlines.extract_if(.., is_tied).collect();
            if tied.is_empty() {
                break;
            }
            snapshot
                .extend(try_all(tied.iter().map(|outline| self.whole(outline))).await?.into_iter().flatten());
        }
        Ok(())
    }

    async fn whole(&self, outline: &Object) -> Result<Option<Object>, Error> {
        let known = self.read.locked().get(&outline.key).cloned();
        if let Some(known) = known.filter(|known| known.resource_version() == outline.resource_version()) {
            return Ok(Some(known));
        }
        let object = self.api.get(&outline.kind, &outline.key).await?;
        self.read.locked().extend(object.iter().map(|object| (object.key.clone(), object.clone())));
        Ok(object)
    }
}

/// A Cluster's name may be too long for a label, and would then spoil the selector.
fn joined(names: &BTreeSet<String>) -> String {
    Vec::from_iter(names.iter().filter(|name| name.len() <= 63).map(String::as_str)).join(",")
}

impl From<Vec<Object>> for Listing {
    fn from(objects: Vec<Object>) -> Self {
        Self { objects, outlines: Vec::new() }
    }
}

impl FromIterator<Listing> for Listing {
    fn from_iter<I: IntoIterator<Item = Listing>>(listings: I) -> Self {
        listings.into_iter().fold(Self::default(), |mut all, next| {
            all.objects.extend(next.objects);
            all.outlines.extend(next.outlines);
            all
        })
    }
}

//! Lists a namespace without downloading its unrelated Secrets and ConfigMaps. Where there are
//! many with no Cluster's label, it reads their outlines and then only those that are tied in.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;

use crate::api::{Api, Error, Freshness, Request};
use crate::journal;
use crate::model::capi::{self, CLUSTER_NAME};
use crate::model::guesses::Names;
use crate::model::{Key, Kind, Object, Snapshot, marks};
use crate::sync::Locked;

/// Up to this many are read whole, which saves a round trip.
const FEW: usize = 16;

pub struct Lister {
    api: Arc<Api>,
    namespace: String,
    crowded: Mutex<HashSet<String>>,
    /// What was read by name, which stands for as long as its version does.
    read: Mutex<HashMap<Key, Object>>,
}

/// Which objects to list, by their cluster-name label. Those without one always count.
#[derive(Clone)]
pub enum Labels {
    Any,
    Among(String),
    NotAmong(String),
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
            crowded: Mutex::default(),
            read: Mutex::default(),
        }
    }

    pub async fn list(
        &self,
        kind: &Arc<Kind>,
        labels: &Labels,
        freshness: Freshness,
    ) -> Result<Listing, Error> {
        let list =
            async |selector: String| self.api.objects(kind, self.request(kind, &selector), freshness).await;
        let is_data = kind.is_data();
        let labelled = match labels {
            Labels::Any if is_data => CLUSTER_NAME.into(),
            Labels::NotAmong(names) if is_data => format!("{CLUSTER_NAME},{CLUSTER_NAME} notin ({names})"),
            Labels::Any => return Ok(list(String::new()).await?.into()),
            Labels::NotAmong(names) => {
                return Ok(list(format!("{CLUSTER_NAME} notin ({names})")).await?.into());
            }
            Labels::Among(names) => format!("{CLUSTER_NAME} in ({names})"),
        };
        let unlabelled = async {
            if is_data {
                self.unlabelled_data(kind, freshness).await
            } else {
                Ok(list(format!("!{CLUSTER_NAME}")).await?.into())
            }
        };
        let (labelled, mut listing) = tokio::try_join!(list(labelled), unlabelled)?;
        listing.objects.extend(labelled);
        Ok(listing)
    }

    fn request(&self, kind: &Kind, selector: &str) -> Request {
        Request::list(kind, Some(&self.namespace)).selector(selector)
    }

    async fn unlabelled_data(&self, kind: &Arc<Kind>, freshness: Freshness) -> Result<Listing, Error> {
        let request = self.request(kind, &format!("!{CLUSTER_NAME},!{}", journal::LABEL));
        if !self.crowded.locked().contains(&kind.name)
            && let Some(few) = self.api.few(kind, request.clone(), freshness, FEW).await?
        {
            return Ok(few.into());
        }
        self.crowded.locked().insert(kind.name.clone());
        let outlines = self.api.outlines(kind, request, freshness).await?;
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
            snapshot.extend(
                try_join_all(tied.iter().map(|outline| self.whole(outline))).await?.into_iter().flatten(),
            );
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

//! A side's objects as its watches have shown them. A move, the follower and the watch for a rollout differ only
//! in their [`Keeper`], which says what is kept of each.
//!
//! kube's reflector will not do: it holds each object whole, has one kind, and cannot select by Cluster.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use crate::model::{Key, Kind, Object};

pub trait Keeper {
    /// What is kept of an object beside its name and version.
    type Detail;

    /// `None` leaves the object out. The store is not locked meanwhile.
    fn entry(object: &Object) -> anyhow::Result<Option<Entry<Self::Detail>>>;

    /// Called with each change, before anyone can read it.
    fn note(
        &mut self,
        _namespace: &str,
        _old: Option<&Entry<Self::Detail>>,
        _new: Option<&Entry<Self::Detail>>,
    ) {
    }
}

pub struct Entry<D> {
    pub kind: Arc<Kind>,
    pub name: Arc<str>,
    pub uid: Box<str>,
    pub version: Box<str>,
    pub cluster: Option<Arc<str>>,
    pub detail: D,
}

impl<D> Entry<D> {
    pub fn new(object: &Object, cluster: Option<&str>, detail: D) -> Self {
        Self {
            kind: object.kind.clone(),
            name: object.key.name.as_str().into(),
            uid: object.uid().into(),
            version: object.resource_version().into(),
            cluster: cluster.map(Into::into),
            detail,
        }
    }
}

/// Which objects are wanted, by their Cluster. Those without one always are.
#[derive(Clone)]
pub enum Labels {
    Any,
    Among(BTreeSet<String>),
    NotAmong(BTreeSet<String>),
}

/// The entries by namespace and name. Cheap to clone, so that a reader keeps one moment while the watches go on.
pub struct Contents<D>(BTreeMap<Arc<str>, Arc<Shelf<D>>>);

type Shelf<D> = BTreeMap<Arc<str>, Vec<Arc<Entry<D>>>>;

impl<D> Clone for Contents<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D> Contents<D> {
    /// Of every kind.
    pub fn named(&self, namespace: &str, name: &str) -> &[Arc<Entry<D>>] {
        self.0.get(namespace).and_then(|shelf| shelf.get(name)).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Entry<D>>> {
        self.named(&key.namespace, &key.name).iter().find(|entry| entry.kind.has(key))
    }

    pub fn within(&self, namespace: &str) -> impl Iterator<Item = &Arc<Entry<D>>> + use<'_, D> {
        self.0.get(namespace).into_iter().flat_map(|shelf| shelf.values().flatten())
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|name| &**name)
    }
}

/// In this order, the objects of one Cluster are neighbours.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    namespace: Arc<str>,
    cluster: Option<Arc<str>>,
    name: Arc<str>,
}

impl Place {
    fn of<D>(namespace: &Arc<str>, entry: &Entry<D>) -> Self {
        Self { namespace: namespace.clone(), cluster: entry.cluster.clone(), name: entry.name.clone() }
    }
}

pub struct Store<K: Keeper> {
    pub keeper: K,
    contents: Contents<K::Detail>,
    places: BTreeMap<Arc<Kind>, BTreeSet<Place>>,
}

impl<K: Keeper + Default> Default for Store<K> {
    fn default() -> Self {
        Self { keeper: K::default(), contents: Contents(BTreeMap::new()), places: BTreeMap::new() }
    }
}

impl<K: Keeper> Store<K> {
    pub fn contents(&self) -> &Contents<K::Detail> {
        &self.contents
    }

    pub fn count(&self, kind: &Kind) -> usize {
        self.places.get(kind).map_or(0, BTreeSet::len)
    }

    /// Replaces or removes an object's entry.
    pub fn set(&mut self, key: &Key, new: Option<Entry<K::Detail>>) {
        let namespace = match self.contents.0.get_key_value(&*key.namespace) {
            Some((namespace, _)) => namespace.clone(),
            None => key.namespace.as_str().into(),
        };
        let shelf = Arc::make_mut(self.contents.0.entry(namespace.clone()).or_default());
        let mut namesakes = shelf.remove(&*key.name).unwrap_or_default();
        let old = namesakes.extract_if(.., |entry| entry.kind.has(key)).next();
        self.keeper.note(&namespace, old.as_deref(), new.as_ref());
        if let Some(old) = old {
            self.places.entry(old.kind.clone()).or_default().remove(&Place::of(&namespace, &old));
        }
        if let Some(new) = new {
            self.places.entry(new.kind.clone()).or_default().insert(Place::of(&namespace, &new));
            namesakes.reserve_exact(1);
            namesakes.push(Arc::new(new));
        }
        if let Some(first) = namesakes.first() {
            shelf.insert(first.name.clone(), namesakes);
        } else if shelf.is_empty() {
            self.contents.0.remove(&namespace);
        }
    }

    /// Removes the objects of a kind whose UIDs a listing has not shown, and returns their keys.
    pub fn keep_only(&mut self, kind: &Kind, uids: &HashSet<String>) -> Vec<Key> {
        let mut gone = Vec::new();
        for place in self.places.get(kind).into_iter().flatten() {
            if self.at(kind, place).is_some_and(|entry| !uids.contains(&*entry.uid)) {
                gone.push(kind.key(&place.namespace, &place.name));
            }
        }
        for key in &gone {
            self.set(key, None);
        }
        gone
    }

    /// The objects of a kind in `namespace`, or all if the kind has no namespaces.
    pub fn select(&self, kind: &Kind, namespace: &str, labels: &Labels) -> Vec<Arc<Entry<K::Detail>>> {
        let Some(places) = self.places.get(kind) else { return Vec::new() };
        let namespace = if kind.namespaced { namespace } else { "" };
        let from = |cluster: Option<&str>| {
            let first =
                Place { namespace: namespace.into(), cluster: cluster.map(Into::into), name: "".into() };
            places.range(first..).take_while(move |place| *place.namespace == *namespace)
        };
        let mut wanted = Vec::new();
        match labels {
            Labels::Any => wanted.extend(from(None)),
            Labels::NotAmong(names) => wanted.extend(
                from(None).filter(|place| place.cluster.as_deref().is_none_or(|name| !names.contains(name))),
            ),
            Labels::Among(names) => {
                for cluster in names.iter().map(|name| Some(name.as_str())).chain([None]) {
                    wanted.extend(from(cluster).take_while(|place| place.cluster.as_deref() == cluster));
                }
            }
        }
        wanted.into_iter().filter_map(|place| self.at(kind, place)).cloned().collect()
    }

    fn at(&self, kind: &Kind, place: &Place) -> Option<&Arc<Entry<K::Detail>>> {
        self.contents.named(&place.namespace, &place.name).iter().find(|entry| *entry.kind == *kind)
    }
}

/// Keeps nothing but names and versions, which show what has changed between two listings.
#[derive(Default)]
pub struct NamesOnly;

impl Keeper for NamesOnly {
    type Detail = ();

    fn entry(object: &Object) -> anyhow::Result<Option<Entry<()>>> {
        Ok(Some(Entry::new(object, None, ())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    fn store_of(objects: &[(&str, &str, Option<&str>)]) -> Store<NamesOnly> {
        let mut store = Store::default();
        for &(kind, name, cluster) in objects {
            let object = object(kind, name).with_metadata("uid", name);
            store.set(&object.key, Some(Entry::new(&object, cluster, ())));
        }
        store
    }

    fn names(store: &Store<NamesOnly>, kind: &str, labels: &Labels) -> String {
        let sample = object(kind, "any");
        let entries = store.select(&sample.kind, &sample.key.namespace, labels);
        BTreeSet::from_iter(entries.iter().map(|entry| &*entry.name)).into_iter().collect()
    }

    #[test]
    fn an_object_is_selected_by_the_label_that_it_has_now() {
        let machines = [("1", Some("a")), ("2", Some("b")), ("3", None), ("4", Some("a")), ("4", Some("b"))];
        let store = store_of(&machines.map(|(name, cluster)| ("Machine", name, cluster)));
        let a = || BTreeSet::from(["a".to_owned()]);
        assert_eq!(names(&store, "Machine", &Labels::Any), "1234");
        assert_eq!(names(&store, "Machine", &Labels::Among(a())), "13");
        assert_eq!(names(&store, "Machine", &Labels::NotAmong(a())), "234");
        assert!(store.select(&object("Machine", "1").kind, "another", &Labels::Any).is_empty());
    }

    #[test]
    fn a_listing_removes_only_its_own_kind_and_leaves_an_earlier_moment_as_it_was() {
        let mut store = store_of(&[("Machine", "1", None), ("Machine", "2", None), ("Secret", "1", None)]);
        let (before, gone) = (store.contents().clone(), object("Machine", "1"));
        assert_eq!(store.keep_only(&gone.kind, &["2".to_owned()].into()), std::slice::from_ref(&gone.key));
        assert_eq!(names(&store, "Machine", &Labels::Any), "2");
        assert_eq!(names(&store, "Secret", &Labels::Any), "1");
        assert!(before.get(&gone.key).is_some());
    }
}

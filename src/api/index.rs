//! The names and versions of one kind's objects, by their namespace and their Cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::model::capi::CLUSTER_NAME;
use crate::model::marks;
use crate::model::{Object, Presence};

/// Which objects are wanted, by their cluster-name label. Those without one always are.
#[derive(Clone)]
pub enum Labels {
    Any,
    Among(BTreeSet<String>),
    NotAmong(BTreeSet<String>),
}

#[derive(Clone)]
pub struct Entry {
    pub name: Arc<str>,
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    /// For a Secret or a ConfigMap with no Cluster's label, which may have nothing to do with the move.
    pub outline: Option<Object>,
    cluster: Option<Arc<str>>,
    /// We have deleted it, and the watch has yet to show that.
    is_deleted: bool,
}

#[derive(Default)]
pub struct Index(HashMap<String, Namespace>);

#[derive(Default)]
struct Namespace {
    entries: BTreeMap<Arc<str>, Entry>,
    by_cluster: BTreeMap<Option<Arc<str>>, BTreeSet<Arc<str>>>,
}

impl Entry {
    /// `None` for a record of the journal.
    pub fn of(outline: &Object) -> Option<Self> {
        let cluster = outline.label(CLUSTER_NAME);
        outline.label(marks::JOURNAL).is_none().then(|| Self {
            name: outline.key.name.as_str().into(),
            uid: outline.uid().into(),
            resource_version: outline.resource_version().into(),
            outline: (outline.kind.is_data() && cluster.is_none()).then(|| outline.clone()),
            cluster: cluster.map(Into::into),
            is_deleted: false,
        })
    }
}

/// Each entry comes with its namespace.
impl FromIterator<(String, Entry)> for Index {
    fn from_iter<I: IntoIterator<Item = (String, Entry)>>(entries: I) -> Self {
        let mut index = Self::default();
        entries
            .into_iter()
            .for_each(|(namespace, entry)| index.0.entry(namespace).or_default().insert(entry));
        index
    }
}

impl Index {
    pub fn len(&self) -> usize {
        self.0.values().map(|namespace| namespace.entries.len()).sum()
    }

    pub fn apply(&mut self, outline: &Object, presence: Presence) {
        let namespace = self.0.entry(outline.key.namespace.clone()).or_default();
        let before = namespace.remove(&outline.key.name);
        if let Some(entry) = Entry::of(outline).filter(|_| presence == Presence::Present) {
            let is_deleted = before.is_some_and(|before| before.is_deleted && before.uid == entry.uid);
            namespace.insert(Entry { is_deleted, ..entry });
        }
    }

    pub fn expect_deletion(&mut self, object: &Object) {
        let entry =
            self.0.get_mut(&object.key.namespace).and_then(|all| all.entries.get_mut(&*object.key.name));
        entry.into_iter().for_each(|entry| entry.is_deleted |= &*entry.uid == object.uid());
    }

    /// With the objects that have no namespace. `None` while one of them is only waiting to be shown as deleted.
    pub fn select(&self, namespace: &str, labels: &Labels) -> Option<Vec<Entry>> {
        let namespaces = [namespace, ""].into_iter().filter_map(|name| self.0.get(name));
        let entries: Vec<_> = namespaces.flat_map(|namespace| namespace.select(labels)).collect();
        entries.iter().all(|entry| !entry.is_deleted).then(|| entries.into_iter().cloned().collect())
    }
}

impl Namespace {
    fn insert(&mut self, entry: Entry) {
        self.by_cluster.entry(entry.cluster.clone()).or_default().insert(entry.name.clone());
        self.entries.insert(entry.name.clone(), entry);
    }

    fn remove(&mut self, name: &str) -> Option<Entry> {
        let entry = self.entries.remove(name)?;
        let names = self.by_cluster.get_mut(&entry.cluster)?;
        names.remove(name);
        if names.is_empty() {
            self.by_cluster.remove(&entry.cluster);
        }
        Some(entry)
    }

    fn select(&self, labels: &Labels) -> Vec<&Entry> {
        let names: Vec<_> = match labels {
            Labels::Any => return self.entries.values().collect(),
            Labels::Among(clusters) => {
                let clusters = clusters.iter().map(|name| Some(name.as_str().into())).chain([None]);
                clusters.filter_map(|cluster| self.by_cluster.get(&cluster)).collect()
            }
            Labels::NotAmong(clusters) => {
                let is_wanted =
                    |name: &Option<Arc<str>>| name.as_deref().is_none_or(|name| !clusters.contains(name));
                self.by_cluster.iter().filter(|(name, _)| is_wanted(name)).map(|(_, names)| names).collect()
            }
        };
        names.into_iter().flatten().filter_map(|name| self.entries.get(name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::object;

    fn machine(name: &str, cluster: Option<&str>) -> Object {
        object("Machine", name).with("/metadata/labels", json!({ CLUSTER_NAME: cluster }))
    }

    fn names(index: &Index, labels: &Labels) -> Option<String> {
        let entries = index.select(&machine("m", None).key.namespace, labels)?;
        Some(BTreeSet::from_iter(entries.iter().map(|entry| &*entry.name)).into_iter().collect())
    }

    #[test]
    fn an_object_is_selected_by_the_label_that_it_has_now() {
        let (mut index, a) = (Index::default(), || BTreeSet::from(["a".to_owned()]));
        for (name, cluster) in
            [("1", Some("a")), ("2", Some("b")), ("3", None), ("4", Some("a")), ("4", Some("b"))]
        {
            index.apply(&machine(name, cluster), Presence::Present);
        }
        assert_eq!(names(&index, &Labels::Any).unwrap(), "1234");
        assert_eq!(names(&index, &Labels::Among(a())).unwrap(), "13");
        assert_eq!(names(&index, &Labels::NotAmong(a())).unwrap(), "234");
        assert!(index.select("another", &Labels::Any).unwrap().is_empty());
    }

    #[test]
    fn what_we_have_deleted_holds_up_only_its_own_cluster_until_it_is_shown() {
        let (mut index, ours) = (Index::default(), machine("1", Some("a")));
        let among = |name: &str| Labels::Among([name.to_owned()].into());
        [&ours, &machine("2", Some("b"))].iter().for_each(|machine| index.apply(machine, Presence::Present));
        index.expect_deletion(&ours);
        index.apply(&ours, Presence::Present);
        assert_eq!((names(&index, &among("a")), names(&index, &among("b"))), (None, Some("2".into())));
        index.apply(&ours, Presence::Deleted);
        index.apply(&ours.with_metadata("uid", "namesake"), Presence::Present);
        index.expect_deletion(&ours);
        assert_eq!(names(&index, &among("a")).unwrap(), "1");
    }
}

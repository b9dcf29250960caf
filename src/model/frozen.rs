//! An object's JSON, compressed, beside the few fields that a plan reads of every object. As a tree an
//! object takes some 17 KiB, and a fleet's would not fit a small machine.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::{Object, Owner, WeakObject};

/// Stands for an annotation that is too long to keep at hand, such as kubectl's copy of the object.
const OMITTED: &str = "\0";
const LONGEST_ANNOTATION: usize = 128;

/// The fields that are always at hand, by their place among the words.
#[derive(Clone, Copy)]
pub enum Field {
    Uid,
    ResourceVersion,
    ClusterName,
}

const FIELDS: usize = 3;

pub struct Frozen {
    compressed: Box<[u8]>,
    length: usize,
    dictionary: Arc<[u8]>,
    /// The fields, then four words for each owner, and two for each label and each annotation.
    words: Box<str>,
    ends: Box<[u32]>,
    first_label: usize,
    first_annotation: usize,
    pub(super) last_thawed: Mutex<WeakObject>,
}

/// For the objects of one kind. They are so alike that the first serves as the dictionary for all.
#[derive(Default)]
pub struct Freezer(Option<(zstd::bulk::Compressor<'static>, Arc<[u8]>)>);

impl Freezer {
    pub(super) fn freeze(&mut self, object: &Object) -> Option<Frozen> {
        let json = object.json().to_string().into_bytes();
        if self.0.is_none() {
            self.0 = Some((zstd::bulk::Compressor::with_dictionary(1, &json).ok()?, json.as_slice().into()));
        }
        let (compressor, dictionary) = self.0.as_mut()?;
        let pairs = |name: &str| object.metadata()[name].as_object().into_iter().flatten();

        if object.cluster_field() == Some(OMITTED) {
            return None;
        }
        let mut words =
            vec![object.uid(), object.resource_version(), object.cluster_field().unwrap_or(OMITTED)];
        words
            .extend(object.owners().flat_map(|owner| [owner.uid, owner.api_version, owner.kind, owner.name]));
        let first_label = words.len();
        for (name, value) in pairs("labels") {
            words.extend([name.as_str(), value.as_str()?]);
        }
        let first_annotation = words.len();
        for (name, value) in pairs("annotations") {
            let value = value.as_str()?;
            words.extend([name.as_str(), if value.len() > LONGEST_ANNOTATION { OMITTED } else { value }]);
        }
        let ends = words.iter().scan(0, |end, word| {
            *end += word.len();
            Some(u32::try_from(*end).ok())
        });
        Some(Frozen {
            // A copy, since shrinking the buffer in place would leave the heap full of holes.
            compressed: compressor.compress(&json).ok()?.as_slice().into(),
            length: json.len(),
            dictionary: dictionary.clone(),
            ends: ends.collect::<Option<_>>()?,
            words: words.concat().into(),
            first_label,
            first_annotation,
            last_thawed: Mutex::default(),
        })
    }
}

impl Frozen {
    pub fn thaw(&self) -> Option<Value> {
        let mut decompressor = zstd::bulk::Decompressor::with_dictionary(&self.dictionary).ok()?;
        String::from_utf8(decompressor.decompress(&self.compressed, self.length).ok()?).ok()?.parse().ok()
    }

    fn word(&self, place: usize) -> &str {
        let start = if place == 0 { 0 } else { self.ends[place - 1] };
        &self.words[start as usize..self.ends[place] as usize]
    }

    pub fn field(&self, field: Field) -> Option<&str> {
        Some(self.word(field as usize)).filter(|&word| word != OMITTED)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner<'_>> {
        (FIELDS..self.first_label).step_by(4).map(|place| Owner {
            uid: self.word(place),
            api_version: self.word(place + 1),
            kind: self.word(place + 2),
            name: self.word(place + 3),
        })
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.value(self.first_label, self.first_annotation, name)
    }

    /// The inner `None` is for one that has to be read from the JSON.
    pub fn annotation(&self, name: &str) -> Option<Option<&str>> {
        let value = self.value(self.first_annotation, self.ends.len(), name)?;
        Some((value != OMITTED).then_some(value))
    }

    pub fn annotation_names(&self) -> impl Iterator<Item = &str> {
        (self.first_annotation..self.ends.len()).step_by(2).map(|place| self.word(place))
    }

    fn value(&self, first: usize, end: usize, name: &str) -> Option<&str> {
        (first..end).step_by(2).find(|&place| self.word(place) == name).map(|place| self.word(place + 1))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::object;

    #[test]
    fn a_frozen_object_answers_as_the_open_one_does() {
        let (mut random, mut freezer) = (fastrand::Rng::with_seed(14), Freezer::default());
        let mut word = || -> String {
            let length = random.choice([0, 1, 9, LONGEST_ANNOTATION, LONGEST_ANNOTATION + 1]).unwrap();
            (0..length).map(|_| random.choice(['a', 'é', '"', '\0', '/']).unwrap()).collect()
        };
        for round in 0..200 {
            let (names, cluster) = ([word(), word(), word()], object("Cluster", "a"));
            let mut open = object("Machine", &format!("m{round}"))
                .with("/metadata/labels", json!({ &names[0]: word(), &names[1]: word() }))
                .with("/metadata/annotations", json!({ &names[1]: word(), &names[2]: word() }))
                .with(
                    "/spec",
                    json!({"clusterName": word(), "bootstrap": {"dataSecretName": "s"}, "n": 0.1}),
                );
            if round % 2 == 0 {
                open = open.owned_by(&cluster).with("/spec/clusterName", ());
            }
            let frozen = open.frozen(&mut freezer);
            let owners =
                |object: &Object| Vec::from_iter(object.owners().map(|o| (o.uid().to_owned(), o.key("n"))));
            assert_eq!(owners(&frozen), owners(&open));
            assert_eq!((frozen.uid(), frozen.resource_version()), (open.uid(), open.resource_version()));
            assert_eq!(frozen.links().len(), 1);
            assert_eq!(frozen.annotation_names(), open.annotation_names());
            for name in &names {
                assert_eq!(frozen.label(name), open.label(name));
            }
            assert_eq!(frozen.thawed().json(), open.json());
            assert_eq!(
                frozen.is_frozen(),
                open.cluster_field() != Some(OMITTED),
                "none of that opens it for good"
            );

            assert_eq!(frozen.cluster_field(), open.cluster_field());
            for name in &names {
                assert_eq!(frozen.annotation(name), open.annotation(name));
            }
            assert_eq!(frozen.json(), open.json());
        }
    }
}

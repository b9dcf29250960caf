//! Looks in other namespaces for the objects that a plan may name. A guess is never required, so a
//! read that RBAC refuses is only noted.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;

use super::controllers::namesakes;
use crate::api::{Api, Error, Fault};
use crate::check::others::Others;
use crate::model::guesses::{self, Ground};
use crate::model::{Catalog, Key, Kind, Object, Snapshot, capi, mentions};
use crate::plan::Plan;

pub struct Question {
    kind: Arc<Kind>,
    key: Key,
    /// Such an object is only looked at from outside, so that it can be named.
    is_weak: bool,
    /// The object and the field that have led to it.
    place: String,
}

/// What has been asked so far, and whether only weakly.
#[derive(Default)]
pub struct Asked(BTreeSet<(Key, bool)>);

impl Asked {
    pub fn next(
        &mut self,
        plan: &Plan,
        namespace: &str,
        catalog: &Catalog,
        known: &Snapshot,
    ) -> Vec<Question> {
        let mut questions = Vec::new();
        for object in plan.objects() {
            let is_far = |given: Option<&str>, _: &str| given.unwrap_or(&object.key.namespace) != namespace;
            for mention in mentions::of(object, &is_far).iter().filter(|mention| !mention.is_declared()) {
                let Some(far) = mention.namespace_meant().filter(|&meant| meant != namespace) else {
                    continue;
                };
                for kind in catalog.kinds().filter(|kind| kind.namespaced && kind.group != capi::CORE) {
                    let Some(ground) = guesses::ground(mention, kind) else { continue };
                    let (key, is_weak) = (kind.key(far, mention.name), ground == Ground::Weak);
                    if known.get(&key).is_none() && self.0.insert((key.clone(), is_weak)) {
                        questions.push(Question { kind: kind.clone(), key, is_weak, place: mention.place() });
                    }
                }
            }
        }
        questions
    }
}

/// Returns the objects that may be copied. What is only to be named goes to `others`.
pub async fn read(api: &Api, questions: Vec<Question>, others: &mut Others) -> Result<Vec<Object>, Error> {
    let reads = questions.iter().map(async |Question { kind, key, is_weak, .. }| match is_weak {
        true => namesakes(api, kind, Some(&key.namespace), &key.name).await,
        false => api.get(kind, key).await.map(Vec::from_iter),
    });
    let mut found = Vec::new();
    for (read, question) in join_all(reads).await.into_iter().zip(questions) {
        match read {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                others.unread.push((error.to_string(), question.place))
            }
            Ok(objects) if question.is_weak || objects.iter().any(Object::may_run_only_once) => {
                others.namesakes.extend(objects)
            }
            read => found.extend(read?),
        }
    }
    Ok(found)
}

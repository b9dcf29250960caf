//! Looks in other namespaces for the objects that a plan may name. A guess is never required, so a
//! read that RBAC refuses is only noted.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;

use super::Source;
use super::controllers::namesakes;
use crate::api::{Api, Error, Fault};
use crate::check::others::Others;
use crate::model::guesses::{self, Ground};
use crate::model::{Key, Kind, Object, capi, mentions};
use crate::plan::Plan;

pub struct Question {
    kind: Arc<Kind>,
    key: Key,
    /// Otherwise such an object is only looked at from outside, so that it can be named.
    may_be_copied: bool,
    may_be_secret: bool,
    /// The object and the field that have led to it.
    place: String,
}

/// What has been asked so far, and whether in order to copy it.
#[derive(Default)]
pub struct Asked(BTreeSet<(Key, bool)>);

impl Asked {
    pub fn next(&mut self, plan: &Plan, namespace: &str, source: &Source) -> Vec<Question> {
        let mut questions = Vec::new();
        let kinds = || {
            source
                .catalog
                .kinds()
                .map(|kind| (kind, true))
                .chain(source.others.kinds.iter().map(|kind| (kind, false)))
        };
        for object in plan.objects().filter(|object| mentions::may_have_any(object)) {
            let object = &object.thawed();
            let is_far = |given: Option<&str>, _: &str| given.unwrap_or(&object.key.namespace) != namespace;
            for mention in mentions::of(object, &is_far) {
                let Some(far) = mention.namespace_meant().filter(|&meant| meant != namespace) else {
                    continue;
                };
                for (kind, moves) in kinds().filter(|(kind, _)| kind.namespaced && kind.group != capi::CORE) {
                    let is_open = if moves { !mention.is_declared() } else { mention.kind().is_some() };
                    if !is_open {
                        continue;
                    }
                    let Some(ground) = guesses::ground_to_copy(&mention, kind) else { continue };
                    let (key, may_be_copied) = (kind.key(far, mention.name), moves && ground != Ground::Weak);
                    if source.snapshot.get(&key).is_none() && self.0.insert((key.clone(), may_be_copied)) {
                        let (may_be_secret, place) = (mention.may_be_secret(), mention.place());
                        questions.push(Question {
                            kind: kind.clone(),
                            key,
                            may_be_copied,
                            may_be_secret,
                            place,
                        });
                    }
                }
            }
        }
        questions
    }
}

impl Question {
    async fn ask(&self, api: &Api) -> Result<Option<Object>, Error> {
        let Self { kind, key, .. } = self;
        // Only a request's path is ever logged, and a listing has the name in its query.
        if self.may_be_secret || !self.may_be_copied {
            let scope = (!self.may_be_secret).then_some(key.namespace.as_str());
            let outline =
                namesakes(api, kind, scope, &key.name).await?.into_iter().find(|found| &found.key == key);
            if outline.is_none() || !self.may_be_copied {
                return Ok(outline);
            }
        }
        api.get(kind, key).await
    }
}

/// Returns the objects that may be copied. What is only to be named goes to `others`.
pub async fn read(api: &Api, questions: Vec<Question>, others: &mut Others) -> Result<Vec<Object>, Error> {
    let mut found = Vec::new();
    for (read, question) in
        join_all(questions.iter().map(|question| question.ask(api))).await.into_iter().zip(questions)
    {
        match read {
            // The server's words would repeat the name.
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => others.unread.push(question.place),
            Ok(Some(object)) if question.may_be_copied && guesses::may_be_copied_from_afar(&object) => {
                found.push(object)
            }
            read => others.namesakes.extend(read?),
        }
    }
    Ok(found)
}

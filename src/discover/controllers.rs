//! Finds the namespace in which a cluster-scoped kind's controller reads its Secrets. An identity
//! names its Secret alone, and a provider can be installed anywhere.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;

use crate::api::{Api, Error, Fault, Freshness, Request};
use crate::model::guesses::{self, Ground};
use crate::model::{Definition, Kind, Object, mentions, text};

/// With `namespace`, the object of that name there; without, those of every namespace. Only their outlines.
pub async fn namesakes(
    api: &Api,
    kind: &Arc<Kind>,
    namespace: Option<&str>,
    name: &str,
) -> Result<Vec<Object>, Error> {
    let request = Request::list(kind, namespace).query("fieldSelector", format!("metadata.name={name}"));
    api.outlines(kind, request, Freshness::Exact).await
}

pub enum Search {
    Found(String),
    /// The Secrets that have the right name, of which none is known to be the one.
    Undecided(Vec<Object>),
    Denied(Error, String),
}

/// `objects` are all of the kind. `installed` are the namespaces in clusterctl's inventory.
pub async fn namespace_of(
    api: &Api,
    definition: &Definition,
    objects: &[&Object],
    installed: &BTreeSet<String>,
) -> Result<Search, Error> {
    let (secret, mut undecided) = (Kind::secret(), Vec::new());
    let unplaced =
        objects.iter().flat_map(|object| mentions::of(object, &|namespace, _| namespace.is_none()));
    for mention in unplaced
        .filter(|mention| guesses::ground(mention, &secret).is_some_and(|ground| ground != Ground::Weak))
    {
        let link = mention.object.links().iter().find(|link| link.at.as_ref() == Some(&mention.at));
        let found = match namesakes(api, &secret, None, mention.name).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                let has_default = link.is_some_and(|link| !link.key.namespace.is_empty());
                return Ok(if has_default {
                    Search::Undecided(undecided)
                } else {
                    Search::Denied(error, mention.place())
                });
            }
            found => found?,
        };
        let deployed = if found.is_empty() { BTreeSet::new() } else { deployed(api).await? };
        let webhook = definition.conversion.as_ref().map(|config| text(&config["service"]["namespace"]));
        let signs = |secret: &Object| {
            let namespace = &secret.key.namespace;
            [
                secret.owners().any(|owner| owner.uid() == mention.object.uid()),
                webhook == Some(namespace),
                installed.contains(namespace) || deployed.contains(namespace),
                secret.moves_by_label() || secret.moves_hierarchy(),
                link.is_some_and(|link| &link.key.namespace == namespace),
                // A healthy identity has its Secret somewhere.
                link.is_some_and(|link| link.required) && found.len() == 1,
            ]
        };
        let best = found.iter().map(signs).max().filter(|signs| signs.contains(&true));
        match found.iter().filter(|secret| Some(signs(secret)) == best).collect::<Vec<_>>()[..] {
            [secret] => return Ok(Search::Found(secret.key.namespace.clone())),
            _ => undecided.extend(found),
        }
    }
    Ok(Search::Undecided(undecided))
}

/// The namespaces that run a provider.
async fn deployed(api: &Api) -> Result<BTreeSet<String>, Error> {
    let kind = Kind::built_in::<Deployment>();
    let request = Request::list(&kind, None).selector("cluster.x-k8s.io/provider");
    let found = super::Denied::default().or_empty(api.outlines(&kind, request, Freshness::Exact).await)?;
    Ok(found.into_iter().map(|deployment| deployment.key.namespace).collect())
}

//! Finds the namespace in which a cluster-scoped kind's controller reads its Secrets. An identity
//! names its Secret alone, and a provider can be installed anywhere.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;

use crate::api::{Api, Error, Fault, Request};
use crate::model::capi::PROVIDER;
use crate::model::{Definition, Kind, Object, guesses, mentions, text};

/// clusterctl labels a provider's objects with its type and its name, as in `ipam-infoblox`.
const TYPE_PREFIXES: [&str; 6] =
    ["infrastructure-", "bootstrap-", "control-plane-", "ipam-", "addon-", "runtime-extension-"];

/// With `namespace`, the object of that name there; without, those of every namespace. Only their outlines.
pub async fn namesakes(
    api: &Api,
    kind: &Arc<Kind>,
    namespace: Option<&str>,
    name: &str,
) -> Result<Vec<Object>, Error> {
    let request = Request::list(kind, namespace).query("fieldSelector", format!("metadata.name={name}"));
    api.outlines(kind, request).await
}

pub enum Search {
    Found(String),
    /// The Secrets that have the right name, of which none is known to be the one.
    Undecided(Vec<Object>),
    /// With the field that has led to the search.
    Denied(String),
}

/// `objects` are all of the kind. `inventory` is clusterctl's.
pub async fn namespace_of(
    api: &Api,
    definition: &Definition,
    objects: &[&Object],
    inventory: &[Object],
) -> Result<Search, Error> {
    let (secret, mut undecided) = (Kind::secret(), Vec::new());
    let mut running = None;
    let unplaced =
        objects.iter().flat_map(|object| mentions::of(object, &|namespace, _| namespace.is_none()));
    for mention in unplaced.filter(|mention| guesses::has_good_ground(mention, &secret)) {
        let link = mention.link();
        let found = match namesakes(api, &secret, None, mention.name).await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_)) => {
                let has_default = link.is_some_and(|link| !link.key.namespace.is_empty());
                return Ok(if has_default {
                    Search::Undecided(undecided)
                } else {
                    Search::Denied(mention.place())
                });
            }
            found => found?,
        };
        if running.is_none() && !found.is_empty() {
            running = Some(installed(api, &definition.kind, inventory).await?);
        }
        let webhook = definition.conversion.as_ref().map(|config| text(&config["service"]["namespace"]));
        let signs = |secret: &Object| {
            let namespace = &secret.key.namespace;
            [
                secret.owners().any(|owner| owner.uid() == mention.object.uid()),
                webhook == Some(namespace),
                running.as_ref().is_some_and(|running| running.contains(namespace)),
                link.is_some_and(|link| &link.key.namespace == namespace),
                secret.moves_by_label() || secret.moves_hierarchy(),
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

/// The namespaces that run the provider of `kind`, whose name the kind begins with.
async fn installed(api: &Api, kind: &Kind, inventory: &[Object]) -> Result<BTreeSet<String>, Error> {
    let deployment = Kind::built_in::<Deployment>();
    let request = Request::list(&deployment, None).selector(PROVIDER);
    let deployments = super::Denied::default().or_empty(api.outlines(&deployment, request).await)?;
    let is_its = |record: &&Object| {
        let name = record.label(PROVIDER).unwrap_or(text(record.at("/providerName")));
        let name = TYPE_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        let name = name.replace('-', "");
        !name.is_empty() && kind.name.to_lowercase().starts_with(&name)
    };
    Ok(deployments
        .iter()
        .chain(inventory)
        .filter(is_its)
        .map(|record| record.key.namespace.clone())
        .collect())
}

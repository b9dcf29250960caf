//! The first look at the source: all that might move.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures::future::join_all;

use super::controllers::{self, Search};
use super::lister::{Lister, Listing};
use super::{Denied, guessed, inventory, kinds, others};
use crate::api::{Api, Error, Labels};
use crate::check::left_behind::Seen;
use crate::check::others::Others;
use crate::model::capi::CLUSTER;
use crate::model::hints::Hints;
use crate::model::rules::{Relation, Trait};
use crate::model::saved::Provider;
use crate::model::table::Table;
use crate::model::{Catalog, Definition, Key, Kind, Object, Snapshot, text};
use crate::plan::{Pins, Plan, loans};

#[derive(Default)]
pub struct Source {
    pub catalog: Catalog,
    pub inventory: Option<Vec<Object>>,
    pub snapshot: Snapshot,
    /// The Clusters of every other namespace.
    pub elsewhere: Vec<Object>,
    /// Why those of some namespace could not be read.
    pub unseen_clusters: Vec<String>,
    /// Secrets and ConfigMaps that were not read, as nothing is seen to need them.
    pub outlines: Vec<Object>,
    pub others: Others,
    pub denied: Denied,
    /// Whether a move is planned, which must spare what stays on the source. A backup deletes nothing.
    pub is_for_move: bool,
}

impl Source {
    pub async fn read(api: &Arc<Api>, namespace: &str, table: &Table) -> Result<Self> {
        let mut source = Self::default();
        let (catalog, inventory, served) =
            tokio::join!(kinds::movable(api), inventory(api), kinds::served(api));
        source.catalog = source.denied.or_empty(catalog)?.under(table);
        source.inventory = source.denied.or_empty(inventory)?;
        let served = source.denied.or_empty(served)?;
        if source.catalog.named(CLUSTER).is_none() && source.denied.0.is_empty() {
            bail!(not_managing(api));
        }

        let secret = Kind::secret();
        let provider_namespaces: Vec<String> = source
            .provider_namespaces()
            .into_iter()
            .filter(|&other| other != namespace)
            .map(Into::into)
            .collect();
        let lister = Lister::new(api, namespace).freezing();
        let (cluster_kinds, kinds): (Vec<_>, Vec<_>) =
            source.catalog.kinds().partition(|kind| kind.is(CLUSTER));
        let (clusters, mut here, of_providers, others) = tokio::join!(
            join_all(cluster_kinds.into_iter().map(|kind| clusters(api, kind, namespace))),
            join_all(kinds.into_iter().map(|kind| lister.list(kind, &Labels::Any))),
            join_all(provider_namespaces.iter().map(|other| api.list(&secret, Some(other), ""))),
            others::read(api, namespace, &served, &source.catalog, table)
        );
        for listed in clusters {
            here.push(listed.map(|(clusters, unseen)| {
                source.unseen_clusters = unseen;
                clusters.into()
            }));
        }
        for listing in
            here.into_iter().chain(of_providers.into_iter().map(|listed| listed.map(Listing::from)))
        {
            let Listing { objects, outlines } = source.denied.or_empty(listing)?;
            let is_elsewhere = |object: &Object| object.is(CLUSTER) && object.key.namespace != namespace;
            let (clusters, objects): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_elsewhere);
            source.elsewhere.extend(clusters);
            source.snapshot.extend(objects);
            source.outlines.extend(outlines);
        }
        source.others = others?;
        let known: Vec<_> = served.kinds.iter().chain(source.catalog.kinds()).collect();
        table.ensure_rows_fit(&known)?;
        source.others.unknown_names = table.unknown_names(&known);
        let global = served.kinds.iter().filter(|kind| !kind.namespaced).map(|kind| table.attach(kind));
        source.read_ruled_kinds(api, namespace, global.collect(), table).await?;
        source.find_controllers(api).await?;
        Ok(source)
    }

    pub fn seen(&self) -> Seen<'_> {
        Seen { snapshot: &self.snapshot, outlines: &self.outlines, others: &self.others }
    }

    pub(super) fn provider_namespaces(&self) -> BTreeSet<&str> {
        let is_infrastructure = |provider: &&Object| text(provider.at("/type")) == "InfrastructureProvider";
        self.inventory
            .iter()
            .flatten()
            .filter(is_infrastructure)
            .map(|provider| provider.key.namespace.as_str())
            .collect()
    }

    pub fn providers(&self) -> Vec<Provider> {
        self.inventory.iter().flatten().map(Provider::of).collect()
    }

    pub(super) async fn find_controllers(&mut self, api: &Api) -> Result<()> {
        let global = self
            .catalog
            .kinds()
            .filter(|kind| !kind.namespaced)
            .filter_map(|kind| self.catalog.definition(kind));
        for definition in global.cloned().collect::<Vec<_>>() {
            let objects: Vec<_> =
                self.snapshot.iter().filter(|object| definition.kind.has(&object.key)).collect();
            match controllers::namespace_of(
                api,
                &definition,
                &objects,
                self.inventory.as_deref().unwrap_or_default(),
            )
            .await?
            {
                Search::Found(namespace) => {
                    let hints =
                        Hints { controller_namespace: Some(namespace), ..(*definition.kind.hints.0).clone() };
                    let kind = definition.kind.with_hints(hints);
                    let objects: Vec<_> = objects.iter().map(|object| object.of_kind(&kind)).collect();
                    self.snapshot.extend(objects);
                    self.catalog.extend([Definition { kind, ..definition }]);
                }
                Search::Undecided(namesakes) => self.others.namesakes.extend(namesakes),
                Search::Denied(place) => self.others.unread.push(place),
            }
        }
        Ok(())
    }

    /// Takes in the other kinds that the table or a flag has decided on. Only those with objects
    /// here, since some providers have hundreds and each costs a listing at every step.
    async fn read_ruled_kinds(
        &mut self,
        api: &Api,
        namespace: &str,
        mut kinds: BTreeSet<Arc<Kind>>,
        table: &Table,
    ) -> Result<()> {
        kinds.retain(|kind| kind.is_ruled(Trait::Included) && self.catalog.definition(kind).is_none());
        let is_ruled = |object: &mut Object| object.has(Trait::Included) || object.has(Trait::Left);
        let ruled: Vec<_> = self.others.objects.extract_if(.., is_ruled).collect();
        kinds.extend(ruled.into_iter().map(|object| object.kind.clone()));
        let read = async |kind: &Arc<Kind>| {
            let defined = kinds::define_served(api, kind).await?;
            let definition = Definition { kind: table.attach(&defined.kind), ..defined };
            Ok(Some((api.list(&definition.kind, Some(namespace), "").await?, definition)))
        };
        for read in join_all(kinds.iter().map(read)).await {
            if let Some((objects, definition)) = self.denied.or_empty(read)? {
                self.catalog.extend([definition]);
                self.snapshot.extend(objects);
            }
        }
        Ok(())
    }

    pub async fn plan(&mut self, api: &Arc<Api>, namespace: &str, pins: &Pins) -> Result<Plan> {
        let mut plan = self.plan_with_referents(api, namespace, pins).await?;
        if !self.is_for_move {
            return Ok(plan);
        }
        // Where all namespaces move whole, the one that borrows an object goes before the one that deletes it.
        let all_move = api.common.is_shared() && pins.chosen.is_none();
        if !all_move && !self.elsewhere.is_empty() {
            (self.others.neighbours, self.others.unread_afar) =
                others::neighbours(api, namespace, &self.catalog).await;
        }
        let mut pins = pins.clone();
        // What is kept may need more in turn.
        loop {
            let mut lent = loans::of(&plan, &pins, self.seen().all_whole());
            if !self.others.unread_afar.is_empty() {
                lent.extend(loans::unseen(&plan));
            }
            if lent.is_subset(&pins.lent) {
                return Ok(plan);
            }
            pins.lent.extend(lent);
            plan = Plan::new(&self.snapshot, namespace, &self.elsewhere, &pins);
        }
    }

    /// Reads what the plan refers to in other namespaces, until it needs no more.
    async fn plan_with_referents(&mut self, api: &Arc<Api>, namespace: &str, pins: &Pins) -> Result<Plan> {
        let (mut asked, mut guessed) = (BTreeSet::new(), guessed::Asked::default());
        loop {
            let completed = Lister::new(api, namespace)
                .complete(&mut self.snapshot, &mut self.outlines, |key| pins.shared.contains(key))
                .await;
            self.denied.or_empty(completed)?;
            let plan = Plan::new(&self.snapshot, namespace, &self.elsewhere, pins);
            let links =
                plan.objects().flat_map(Object::links).filter(|link| link.relation != Relation::BelongsTo);
            let is_far = |key: &&Key| !["", namespace].contains(&key.namespace.as_str()) && !key.is(CLUSTER);
            let keys: Vec<_> = (links.map(|link| &link.key).chain(&pins.shared).filter(is_far))
                .filter(|&key| self.snapshot.referent(key).is_none() && asked.insert(key.clone()))
                .filter_map(|key| {
                    Some((self.catalog.kind_of(key).filter(|kind| kind.namespaced)?, key.clone()))
                })
                .collect();
            let questions = guessed.next(&plan, namespace, self);
            if keys.is_empty() && questions.is_empty() {
                return Ok(plan);
            }
            self.snapshot.extend(guessed::read(api, questions, &mut self.others).await?);
            for read in join_all(keys.iter().map(|(kind, key)| api.get(kind, key))).await {
                self.snapshot.extend(self.denied.or_empty(read)?);
            }
        }
    }
}

/// Those of every namespace, and why some cannot be read. Side by side, only this one's are read anew.
async fn clusters(api: &Api, kind: &Arc<Kind>, namespace: &str) -> Result<(Vec<Object>, Vec<String>), Error> {
    let all = api.common.recently("all Clusters", super::readable(api, kind));
    let own =
        async { if api.common.is_shared() { Some(api.list(kind, Some(namespace), "").await) } else { None } };
    let (all, mut own) = tokio::join!(all, own);
    let (mut all, mut failed) = all?;
    if failed.remove(namespace).is_some() && own.is_none() {
        own = Some(api.list(kind, Some(namespace), "").await);
    }
    if let Some(own) = own {
        all.retain(|cluster| cluster.key.namespace != namespace);
        all.extend(own?);
    }
    Ok((all, failed.into_values().collect()))
}

pub fn not_managing(api: &Api) -> String {
    format!(
        "the {} at {} has no Cluster CRD, so it is not a management cluster",
        api.side,
        api.client.server()
    )
}

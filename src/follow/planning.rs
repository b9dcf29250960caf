//! Plans one Cluster, or what a namespace shares, from only the objects that can bear on it.
//!
//! A move plans its whole namespace, and asks the server for what lies outside. Here that would open every
//! object of a fleet for each change, so a plan starts from one Cluster and takes what it names from the cache.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;

use super::cache::{Contents, Entry, Token, token, tokens};
use crate::check::wholeness::{self, Lack, Need};
use crate::model::capi::CLUSTER;
use crate::model::guesses::{Names, may_be_copied_from_afar};
use crate::model::rules::Relation;
use crate::model::{Key, Object, Snapshot, mentions};
use crate::plan::{Pins, Plan};

/// One namespace, sorted into what each Cluster may have and what is common to all.
pub struct Surroundings<'c> {
    contents: &'c Contents,
    namespace: &'c str,
    /// By the name of a Cluster that exists.
    claims: HashMap<&'c str, Vec<&'c Arc<Entry>>>,
    /// By their owner's UID.
    dependents: HashMap<Token, Vec<&'c Arc<Entry>>>,
    common: Snapshot,
}

/// The names whose change makes a plan out of date.
#[derive(Default)]
pub struct Interest {
    pub held: Box<[Token]>,
    /// For these, only their coming or going counts.
    pub mentioned: Box<[Token]>,
}

pub struct Planned {
    /// In the order of their keys. Secrets and ConfigMaps are outlines.
    pub objects: Vec<Object>,
    /// For a Cluster: the shared objects that its namespace's own plan might not take.
    pub needs: Vec<Key>,
    pub interest: Interest,
    pub lacks: Vec<Lack>,
}

impl<'c> Surroundings<'c> {
    /// `provider_namespaces` are those whose Secrets every plan looks at.
    pub fn new(
        contents: &'c Contents,
        namespace: &'c str,
        provider_namespaces: &BTreeSet<String>,
    ) -> Result<Self> {
        let own = || contents.within(namespace).filter(|entry| !entry.detail.is_journal);
        let clusters = own().filter(|entry| entry.kind.is(CLUSTER));
        let claims = clusters.map(|cluster| (&*cluster.name, Vec::new())).collect();
        let mut this =
            Self { contents, namespace, claims, dependents: HashMap::new(), common: Snapshot::default() };
        for entry in own() {
            if let Some(claimed) = entry.cluster.as_deref().and_then(|name| this.claims.get_mut(name)) {
                claimed.push(entry);
            }
            for owner in &entry.detail.owners {
                this.dependents.entry(*owner).or_default().push(entry);
            }
        }
        let claimed = this.with_dependents(this.claims.values().flatten().copied().collect());
        let claimed: HashSet<_> = claimed.into_iter().map(Arc::as_ptr).collect();
        let of_providers = provider_namespaces.iter().flat_map(|other| contents.within(other));
        let common =
            (own().filter(|entry| !claimed.contains(&Arc::as_ptr(entry))).chain(contents.within("")))
                .chain(of_providers.filter(|entry| entry.kind.is(("", "Secret"))));
        this.common = common.map(|entry| entry.object()).collect::<Result<_>>()?;
        Ok(this)
    }

    pub fn clusters(&self) -> impl Iterator<Item = &'c str> {
        self.claims.keys().copied()
    }

    fn with_dependents(&self, mut open: Vec<&'c Arc<Entry>>) -> Vec<&'c Arc<Entry>> {
        let (mut seen, mut all) = (HashSet::new(), Vec::new());
        while let Some(entry) = open.pop() {
            if seen.insert(Arc::as_ptr(entry)) {
                let dependents = self.dependents.get(&token("", &entry.uid)).into_iter().flatten();
                open.extend(dependents.filter(|dependent| !dependent.kind.is(CLUSTER)));
                all.push(entry);
            }
        }
        all
    }

    pub fn cluster(&self, name: &str) -> Result<Planned> {
        let own = self.with_dependents(self.claims.get(name).cloned().unwrap_or_default());
        let (plan, lacks) = self.plan(own, &Pins::default())?;
        let all = plan.units.first().map_or(&[][..], |unit| &unit.members);
        let (remains, interest) = (wholeness::remains(all, &lacks), interest(all));
        let mut objects: Vec<_> =
            all.iter().filter(|member| !remains.contains(&member.key)).cloned().collect();
        objects.sort_by(|one, other| one.key.cmp(&other.key));
        let is_needed = |object: &&Object| {
            let own = token(&object.key.namespace, &object.key.name);
            self.common.get(&object.key).is_none() && object.key.namespace == self.namespace
                || interest.mentioned.binary_search(&own).is_ok()
        };
        let needs = plan.shared_objects().filter(is_needed).map(|object| object.key.clone()).collect();
        Ok(Planned { objects, needs, interest, lacks })
    }

    /// What the namespace's Clusters `need`, what moves with no Cluster, and all that those need.
    pub fn shared(&self, needs: BTreeSet<Key>) -> Result<Planned> {
        let needed = needs.iter().filter_map(|key| self.contents.get(key)).collect();
        let (plan, lacks) = self.plan(needed, &Pins { shared: needs, ..Pins::default() })?;
        let objects: Vec<_> = plan.shared_objects().cloned().collect();
        Ok(Planned { interest: interest(&objects), objects, needs: Vec::new(), lacks })
    }

    /// Takes in what the plan refers to, until it needs no more.
    fn plan(&self, own: Vec<&Arc<Entry>>, pins: &Pins) -> Result<(Plan, Vec<Lack>)> {
        let mut snapshot = self.common.clone();
        snapshot.extend(own.iter().map(|entry| entry.object()).collect::<Result<Vec<_>>>()?);
        loop {
            let plan = Plan::new(&snapshot, self.namespace, &[], pins);
            let members = plan.units.iter().flat_map(|unit| &unit.members).map(|member| (member, true));
            let mut more = Snapshot::default();
            for (object, is_member) in members.chain(plan.shared_objects().map(|shared| (shared, false))) {
                // A host that names each Cluster's Machine must not bring them all into every plan.
                let is_wanted = |namespace: &str, entry: &Entry| {
                    !entry.kind.is(CLUSTER)
                        && (is_member || entry.kind.is_data() || namespace != self.namespace)
                        && snapshot.get(&entry.kind.key(namespace, &entry.name)).is_none()
                };
                more.extend(self.referents(object, is_wanted)?);
            }
            if more.iter().next().is_none() {
                let mut lacks = wholeness::lacks(&plan, &snapshot);
                // The snapshot leaves out other Clusters and what is theirs.
                let is_named = |lack: &Lack| matches!(lack.need, Need::Reference | Need::Owner);
                let exists =
                    |key: &Key| self.contents.get(key).or(self.contents.get(&key.cluster_scoped())).is_some();
                lacks.retain(|lack| !is_named(lack) || !exists(&lack.key));
                return Ok((plan, lacks));
            }
            snapshot.extend(more.iter().cloned());
        }
    }

    fn referents(&self, object: &Object, is_wanted: impl Fn(&str, &Entry) -> bool) -> Result<Vec<Object>> {
        let links = object.links().iter().filter(|link| link.relation != Relation::BelongsTo);
        let keys = links
            .map(|link| link.key.clone())
            .chain(object.owners().map(|owner| owner.key(&object.key.namespace)));
        let declared =
            keys.filter_map(|key| self.contents.get(&key).filter(|entry| is_wanted(&key.namespace, entry)));
        let mut found = declared.map(|entry| entry.object()).collect::<Result<Vec<_>>>()?;

        let mut namesakes = Vec::new();
        for (namespace, name) in mentioned(object) {
            let entries =
                self.contents.named(namespace, name).iter().filter(|entry| is_wanted(namespace, entry));
            namesakes.extend(entries.map(|entry| entry.object()).collect::<Result<Vec<_>>>()?);
        }
        namesakes.retain(|other| other.key.namespace == self.namespace || may_be_copied_from_afar(other));
        let names: Names = namesakes.iter().collect();
        found.extend(names.guesses(object).map(|guess| guess.referent.clone()));
        Ok(found)
    }
}

fn mentioned(object: &Object) -> impl Iterator<Item = (&str, &str)> {
    let mentions = mentions::of(object, &|_, _| true).into_iter();
    mentions.map(|mention| (mention.namespace_meant().unwrap_or_default(), mention.name))
}

fn interest(objects: &[Object]) -> Interest {
    let mut names = BTreeSet::new();
    for object in objects {
        names.extend(object.links().iter().flat_map(|link| tokens(&link.key)));
        names.extend(object.owners().flat_map(|owner| tokens(&owner.key(&object.key.namespace))));
        names.extend(
            mentioned(object).flat_map(|(namespace, name)| [token(namespace, name), token("", name)]),
        );
    }
    let held = objects.iter().map(|object| token(&object.key.namespace, &object.key.name));
    Interest { held: held.collect(), mentioned: names.into_iter().collect() }
}

//! Objects as a backup holds them, and as a restore takes them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::Backup;
use crate::model::capi::{self, CLUSTER, CLUSTER_CLASS, PAUSED};
use crate::model::digest::sha256;
use crate::model::guesses::{Names, may_be_copied_from_afar};
use crate::model::managers::{Managers, PAUSE_FIELD};
use crate::model::rules::Trait;
use crate::model::saved::Origin;
use crate::model::table::Table;
use crate::model::{Catalog, Definition, Key, Kind, Object, Snapshot, group_of, items, marks, text};
use crate::plan::{Pins, Plan};
use crate::protocol::Purpose;

const CLUSTERCTL: &str = "clusterctl";

/// With no mark of ours, and a Cluster paused, since clusterctl's restore relies on that.
/// `pause_managers` had an explicit `paused: false`.
pub fn stored_form(object: &Object, pause_managers: &Managers) -> Object {
    let mut stored = marks::removal(object).map_or(object.clone(), |patch| object.patched(&patch));
    if object.is(CLUSTER) {
        stored = stored.patched(&json!({ "spec": { "paused": true } }));
    }
    let mut json = stored.json().clone();
    json["metadata"]["managedFields"] = json!(Managers::of(object).and(pause_managers.clone()));
    Object::packed(&object.kind, json)
}

pub struct Saved {
    pub origin: Option<Origin>,
    pub time: Option<Timestamp>,
    /// Tells it from other backups of the same objects: its generation, or else the time in its manifest.
    pub edition: Option<String>,
    pub catalog: Catalog,
    /// Each Cluster is paused as a move would have paused it.
    pub objects: Snapshot,
    pub files: HashMap<Key, String>,
    pub notes: Vec<String>,
}

impl Saved {
    /// `known` tells of the kinds that the backup itself does not describe.
    pub fn new(backup: Backup, known: &Catalog, table: &Table) -> Result<Self> {
        let Backup { origin, objects, newest_file, generation, mut notes } = backup;
        let edition = generation.or(origin.as_ref().map(|origin| origin.time.to_string()));
        let time =
            origin.as_ref().map(|origin| origin.time).or(newest_file.and_then(|time| time.try_into().ok()));
        let (mut kinds, mut files, mut snapshot) = (HashMap::new(), HashMap::new(), Snapshot::default());
        for (file, json) in objects {
            let metadata = &json["metadata"];
            let is_map = |name: &str| metadata[name].is_null() || metadata[name].is_object();
            ensure!(
                is_map("labels")
                    && is_map("annotations")
                    && items(&metadata["ownerReferences"]).iter().all(Value::is_object),
                "{file} has labels, annotations or an owner reference that is not a map"
            );
            let name = (text(&json["apiVersion"]).to_owned(), text(&json["kind"]).to_owned());
            match kinds.entry(name).or_insert_with(|| kind_of(&json, origin.as_ref(), known, table)) {
                Some(kind) => {
                    let object = revived(&Object::new(kind, json), origin.as_ref());
                    files.insert(object.key.clone(), file);
                    snapshot.extend([object]);
                }
                None => notes.push(format!(
                    "passed over a {} in {file}: no move takes that kind",
                    text(&json["kind"])
                )),
            }
        }
        let mut catalog = Catalog::default();
        catalog.extend(kinds.into_values().flatten().map(Definition::from));
        Ok(Self { origin, time, edition, catalog, objects: with_owner_uids(&snapshot), files, notes })
    }

    /// It stands for the source in a journal and in the marks. It is the same for any copy of this backup, however that
    /// was reformatted, and on a standby for every generation of its scope.
    pub fn identity(&self, purpose: Purpose, is_on_standby: bool) -> String {
        match &self.origin {
            Some(origin) if is_on_standby => format!("{purpose}-standby-{}", origin.subject()),
            _ => {
                format!("{purpose}-{:.32}", sha256(self.objects.iter().map(Object::uid).collect::<String>()))
            }
        }
    }

    /// Those that hold a Cluster.
    pub fn namespaces(&self) -> BTreeSet<String> {
        self.objects.of(CLUSTER).map(|cluster| cluster.key.namespace.clone()).collect()
    }

    /// What the source would have shown of a namespace, and the plan for it.
    pub fn plan(&self, namespace: &str, chosen: Option<BTreeSet<String>>) -> (Snapshot, Plan, Pins) {
        let (inhabited, pins) = (self.namespaces(), Pins { chosen, ..Pins::default() });
        let is_near = |object: &&Object| {
            let key = &object.key;
            ["", namespace].contains(&key.namespace.as_str())
                || (key.is_secret() && !inhabited.contains(&key.namespace))
        };
        let mut snapshot: Snapshot = self.objects.iter().filter(is_near).cloned().collect();
        let names: Names = self
            .objects
            .iter()
            .filter(|object| !is_near(object) && may_be_copied_from_afar(object))
            .collect();
        loop {
            let plan = Plan::new(&snapshot, namespace, &[], &pins);
            let declared =
                plan.objects().flat_map(Object::links).filter_map(|link| self.objects.get(&link.key));
            let guessed = plan.objects().flat_map(|object| names.guesses(object)).map(|guess| guess.referent);
            let far: Vec<_> = declared
                .chain(guessed)
                .filter(|far| !far.is(CLUSTER) && snapshot.get(&far.key).is_none())
                .cloned()
                .collect();
            if far.is_empty() {
                return (snapshot, plan, pins);
            }
            snapshot.extend(far);
        }
    }
}

fn kind_of(json: &Value, origin: Option<&Origin>, known: &Catalog, table: &Table) -> Option<Arc<Kind>> {
    let (api_version, name) = (text(&json["apiVersion"]), text(&json["kind"]));
    let is_it = |kind: &&Kind| kind.group == group_of(api_version) && kind.name == name;
    let described = origin
        .into_iter()
        .flat_map(|origin| &origin.kinds)
        .chain(known.kinds().map(|kind| &**kind))
        .find(is_it);
    let guess = Kind::new(api_version, name, &plural_of(name));
    let guess = if text(&json["metadata"]["namespace"]).is_empty() { guess.cluster_scoped() } else { guess };
    let kind = Kind { version: guess.version.clone(), ..described.unwrap_or(&guess).clone() };
    let ruled = table.attach(&kind);
    if origin.is_some() {
        // Whoever made the backup has decided on its kinds.
        let mut table = table.clone();
        table.flag(&kind.resource(), Trait::Included);
        return Some(if ruled.is_ruled(Trait::Left) { table.attach(&kind) } else { ruled });
    }
    let is_owned = !items(&json["metadata"]["ownerReferences"]).is_empty();
    let moves = described.is_some()
        || capi::is_cluster_api_group(&kind.group)
        || ruled.is_ruled(Trait::Included)
        || is_owned;
    moves.then_some(ruled)
}

fn plural_of(kind: &str) -> String {
    let name = kind.to_lowercase();
    match name.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o', 'u']) => format!("{stem}ies"),
        _ if name.ends_with(['s', 'x']) => format!("{name}es"),
        _ => format!("{name}s"),
    }
}

/// clusterctl refuses what a user has paused, so every pause in its files is its own.
fn revived(stored: &Object, origin: Option<&Origin>) -> Object {
    let uid = if stored.uid().is_empty() {
        format!("{}/{}", stored.key.group, stored.key)
    } else {
        stored.uid().into()
    };
    let mut patch = json!({"metadata": {"uid": uid, "resourceVersion": null}});
    let mut managers = Managers::of(stored);
    if origin.is_none() && stored.is(CLUSTER_CLASS) {
        patch["metadata"]["annotations"] = json!({ PAUSED: null });
        managers = managers.without(CLUSTERCTL, &["f:metadata", "f:annotations", &format!("f:{PAUSED}")]);
    }
    if stored.is(CLUSTER) {
        patch["spec"] = json!({ "paused": true });
        if origin.is_none_or(|origin| !origin.paused_by_user.contains(&stored.key)) {
            managers = managers.without(CLUSTERCTL, &PAUSE_FIELD);
            let was = if managers.on(PAUSE_FIELD) == Managers::default() { "unset" } else { "false" };
            patch["metadata"]["annotations"] = json!({ marks::PAUSED_FROM: was });
        }
    }
    patch["metadata"]["managedFields"] = json!(managers);
    Object::packed(&stored.kind, stored.patched(&patch).json().clone())
}

/// Tools that tidy manifests strip UIDs. An owner that has lost its own is found by its name.
fn with_owner_uids(objects: &Snapshot) -> Snapshot {
    let relink = |object: &Object| {
        let nameless = |owner: &&Object| owner.uid().contains('/');
        let owners: Vec<_> = (object.owners().zip(object.owner_references()))
            .map(|(owner, reference)| {
                let mut reference = reference.clone();
                let found = objects.referent(&owner.key(&object.key.namespace));
                if let Some(found) = found.filter(|found| nameless(found) || owner.uid().is_empty()) {
                    reference["uid"] = found.uid().into();
                }
                reference
            })
            .collect();
        if owners == items(object.at("/metadata/ownerReferences")) {
            object.clone()
        } else {
            object.with_metadata("ownerReferences", owners)
        }
    };
    objects.iter().map(relink).collect()
}

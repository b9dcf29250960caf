//! Names what a plan does not take and a Cluster may need, since exit code 0 lets a script destroy the source.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::others::Others;
use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER};
use crate::model::content::some_of;
use crate::model::guesses::{self, Names};
use crate::model::rules::Trait;
use crate::model::{Key, Kind, Object, Snapshot, marks, mentions, references};
use crate::plan::Plan;

/// These describe the management cluster itself, and the target has its own.
const OF_THE_INSTALLATION: [&str; 2] = [capi::CLUSTERCTL, "operator.cluster.x-k8s.io"];

/// All that was read of a source.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub snapshot: &'a Snapshot,
    /// Secrets and ConfigMaps that were not read whole.
    pub outlines: &'a [Object],
    pub others: &'a Others,
}

impl<'a> Seen<'a> {
    /// Every object of the namespace or of none, and those of others that name one here. Unrelated Secrets are left out.
    pub fn all_whole(self) -> impl Iterator<Item = &'a Object> {
        let unread = self.others.neighbours.iter().filter(move |far| self.snapshot.get(&far.key).is_none());
        self.snapshot.iter().chain(&self.others.objects).chain(unread)
    }
}

/// What is left out of.
#[derive(Clone, Copy)]
pub enum Of {
    Move,
    Backup,
    Restore,
}

impl Of {
    fn fate(self) -> &'static str {
        match self {
            Self::Move => "stays on the source",
            Self::Backup => "is not in the backup",
            Self::Restore => "is not restored",
        }
    }
}

pub fn findings(plan: &Plan, seen: Seen, of: Of) -> Vec<Finding> {
    let Seen { snapshot, outlines, others } = seen;
    let names: Names =
        snapshot.iter().chain(outlines).chain(&others.objects).chain(&others.namesakes).collect();
    let planned: HashSet<_> = plan.objects().map(|object| &object.key).collect();
    let mut findings = tied(plan, of);
    findings.extend(not_copied(plan, seen, &names, &planned, of));
    findings.extend(not_followed(plan, snapshot, &planned));

    let leaving = Leaving(plan.leaving().collect());
    let planned_uids: HashSet<_> = plan.objects().map(Object::uid).collect();
    let mut named: HashSet<_> = findings.iter().filter_map(|finding| finding.object.clone()).collect();
    // The check of other kinds names what a planned object owns or refers to.
    let is_loose = |object: &&Object| {
        !planned.contains(&object.key) && object.owners().all(|owner| !planned_uids.contains(owner.uid()))
    };
    let mut groups: HashSet<_> =
        snapshot.iter().filter(|object| !object.has(Trait::Left)).map(|o| &o.key.group).collect();
    let referred = plan.referred();
    let unmoved = others.objects.iter().map(|object| &object.key);
    groups.extend(unmoved.filter(|key| named.contains(key) || referred.contains(key)).map(|key| &key.group));
    for object in snapshot.iter().chain(&others.objects).filter(is_loose).filter(|o| !o.key.group.is_empty())
    {
        if !named.contains(&object.key)
            && let Some(finding) = naming(object, seen, &names, &leaving, of)
        {
            findings.push(finding);
            named.insert(object.key.clone());
            groups.insert(&object.key.group);
        }
    }

    let data = snapshot.iter().chain(outlines).filter(|o| o.kind.is_data() && !planned.contains(&o.key));
    findings.extend(called_after_clusters(plan, data.filter(|object| !named.contains(&object.key)), of));

    let known: HashSet<_> = plan.known_uids().collect();
    let is_unowned = |object: &&Object| object.owners().all(|owner| !known.contains(owner.uid()));
    let of_unmoved_kinds = (snapshot.iter().filter(|object| object.has(Trait::Left)))
        .chain(others.objects.iter().filter(|object| groups.contains(&object.key.group)))
        .filter(|object| object.kind.namespaced && is_providers(&object.kind))
        .filter(|object| is_unowned(object) && (object.has(Trait::Left) || !referred.contains(&object.key)));
    findings
        .extend(strays(plan.strays.iter().chain(of_unmoved_kinds).filter(|o| !named.contains(&o.key)), of));
    findings
}

/// What the backup has in another namespace, and an object of the plan names without leave to take it.
pub fn not_restored(plan: &Plan, saved: &Snapshot) -> Vec<Finding> {
    let planned: HashSet<_> = plan.objects().map(|object| &object.key).collect();
    let names: Names = saved.iter().filter(|object| object.key.namespace != plan.namespace).collect();
    let seen = Seen { snapshot: saved, outlines: &[], others: &Others::default() };
    let mut findings = not_copied(plan, seen, &names, &planned, Of::Restore);
    findings.extend(not_followed(plan, saved, &planned));
    findings
}

/// What a patch or a variable names outside the namespace. The fields of other kinds are among the weak guesses.
fn not_followed(plan: &Plan, snapshot: &Snapshot, planned: &HashSet<&Key>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for object in plan.objects().filter(|object| object.key.group == capi::CORE) {
        let mut named = references::not_followed(&object.thawed());
        for link in object.links().iter().filter(|link| link.at.is_none()) {
            if let Some(global) = snapshot.get(&link.key.cluster_scoped()) {
                named.push((global.key.clone(), "a patch or a variable".into()));
            }
        }
        named.retain(|(key, _)| !planned.contains(key) && !planned.contains(&key.cluster_scoped()));
        for (key, at) in named {
            let message = format!(
                "is not taken, though {} names it in {}: that field reaches nothing outside its namespace",
                object.key,
                at.escape_debug()
            );
            let remedy = "if the Cluster needs it, make sure that the target has it";
            findings.push(Check::LeftBehind.warning(message, remedy).about(&key));
        }
    }
    findings
}

/// A provider may find a Secret by its name alone, as MicroK8s does `<cluster>-jointoken`.
fn called_after_clusters<'a>(plan: &Plan, data: impl Iterator<Item = &'a Object>, of: Of) -> Vec<Finding> {
    let moving: HashSet<_> = plan.clusters().map(|cluster| cluster.key.name.as_str()).collect();
    let staying = plan.staying.iter().flat_map(|unit| unit.clusters());
    let staying: HashSet<_> = staying.map(|cluster| cluster.key.name.as_str()).collect();
    let mut by_cluster: BTreeMap<&str, Vec<&Key>> = BTreeMap::new();
    for object in data {
        let is_anothers = object.owners().next().is_some()
            || object.label(capi::CLUSTER_NAME).is_some()
            || object.label(marks::JOURNAL).is_some();
        if is_anothers || object.key.namespace != plan.namespace {
            continue;
        }
        // The longest first, since `prod-eu-token` is not called after `prod` if there is a `prod-eu`.
        let name = object.key.name.as_str();
        let mut prefixes = name.rmatch_indices('-').filter_map(|(end, _)| name.get(..end));
        let cluster = prefixes.find(|prefix| moving.contains(prefix) || staying.contains(prefix));
        if let Some(cluster) = cluster.filter(|cluster| moving.contains(cluster)) {
            by_cluster.entry(cluster).or_default().push(&object.key);
        }
    }
    let finding = |(cluster, keys): (&str, Vec<&Key>)| {
        let all = keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let message = format!(
            "each of these {}, though it is called after Cluster {cluster}, and a provider may look for it by that \
             name: {all}",
            of.fate()
        );
        let remedy = format!("to take it along, label it {}", capi::MOVE);
        Check::LeftBehind.warning(message, remedy).concerning(keys)
    };
    by_cluster.into_iter().map(finding).collect()
}

/// Of a kind that moves or could, whether it is a provider's or Cluster API's.
pub fn is_providers(kind: &Kind) -> bool {
    kind.is_custom() && !OF_THE_INSTALLATION.contains(&kind.group.as_str())
}

/// Objects that nothing ties to a Cluster, such as a spare host. Each is named, however many there are.
pub fn strays<'a>(objects: impl Iterator<Item = &'a Object>, of: Of) -> Vec<Finding> {
    let mut kinds: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for object in objects {
        let is_labelled = (object.moves_by_label() || object.moves_hierarchy()) && !object.has(Trait::Left);
        kinds.entry((&object.kind, is_labelled)).or_default().insert(&object.key);
    }
    let mut findings = Vec::new();
    for ((kind, is_labelled), keys) in kinds {
        let all = keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let message =
            format!("each of these {}, as nothing in the move owns it or refers to it: {all}", of.fate());
        let remedy =
            if is_labelled && (capi::is_cluster_api_group(&kind.group) || kind.is_ruled(Trait::Included)) {
                "it is marked to move already, so a run for the whole namespace takes it".into()
            } else {
                how_to_take(kind, kind.is_ruled(Trait::Left))
            };
        findings.push(Check::LeftBehind.warning(message, remedy).concerning(keys));
    }
    findings
}

fn how_to_take(kind: &Kind, needs_flag: bool) -> String {
    let label = format!("to take it along, label it {}", capi::MOVE_HIERARCHY);
    let needs_flag = needs_flag
        || !(kind.is_data() || capi::is_cluster_api_group(&kind.group) || kind.is_ruled(Trait::Included));
    if needs_flag { format!("{label} and give --include-kind {}", kind.qualified_name()) } else { label }
}

fn tied(plan: &Plan, of: Of) -> Vec<Finding> {
    let planned: HashSet<_> = plan.objects().map(Object::uid).collect();
    let finding = |object: &Object| {
        let why = if object.owners().any(|owner| planned.contains(owner.uid())) {
            "its owner is included only for its move label or a reference to it, which does not include what it owns"
        } else {
            "it has a Cluster's label, but no Cluster owns it"
        };
        let message = format!("{}: {why}", of.fate());
        Check::LeftBehind
            .warning(message, format!("label it {} if it should move", capi::MOVE))
            .about(&object.key)
    };
    plan.left.iter().map(finding).collect()
}

/// What a planned object may name, on a guess that was not good enough or not safe to copy on.
fn not_copied(plan: &Plan, seen: Seen, names: &Names, planned: &HashSet<&Key>, of: Of) -> Vec<Finding> {
    let mut referrers: BTreeMap<&Key, (&Object, BTreeSet<String>)> = BTreeMap::new();
    for object in plan.objects() {
        let is_found = |at: &String| {
            let mut links = object.links().iter().filter(|link| link.at.as_ref() == Some(at));
            links.any(|link| seen.snapshot.referent(&link.key).is_some())
        };
        for guess in names.all_guesses(object) {
            let key = &guess.referent.key;
            if !planned.contains(key) && key.group != capi::CORE && !is_found(&guess.at) {
                let place = format!("{} in {}", object.key, guess.at.escape_debug());
                referrers.entry(key).or_insert((guess.referent, BTreeSet::new())).1.insert(place);
            }
        }
    }
    let finding = |(referent, places): (&Object, BTreeSet<String>)| {
        let message = format!("{}, though it may be what is named by {}", of.fate(), some_of(places));
        let how = if referent.kind.namespaced && referent.key.namespace != plan.namespace {
            "otherwise copy it yourself, or declare that field as a reference in a --profile".into()
        } else {
            how_to_take(&referent.kind, false)
        };
        let remedy = format!("nothing, if that field means something else; {how}");
        Check::LeftBehind.warning(message, remedy).about(&referent.key)
    };
    let unread = seen.others.unread.iter().map(|place| {
        let message = format!("not checked: whether {place} names an object of another namespace, which this user may not look for");
        Check::LeftBehind.warning(message, "allow get and list there, or copy the object yourself if it exists")
    });
    referrers.into_values().map(finding).chain(unread).collect()
}

/// The objects that leave the source, by name.
struct Leaving<'a>(Names<'a>);

impl Leaving<'_> {
    fn contains(&self, key: &Key) -> bool {
        self.0.called(&key.name).any(|object| &object.key == key)
    }

    /// How `object` is tied to one of these. It only leads to a warning, so a name in any field that is
    /// written as a reference will do.
    fn tie(&self, object: &Object) -> Option<String> {
        let object = &object.thawed();
        let is_in = |other: &Object, namespace: Option<&str>| {
            namespace
                .or(object.kind.namespaced.then_some(&object.key.namespace))
                .is_none_or(|meant| meant == other.key.namespace)
        };
        let declared = object.links().iter().filter(|link| self.contains(&link.key));
        let declared = declared.filter_map(|link| Some((link.at.clone()?, link.key.to_string())));
        let mentioned =
            mentions::with_status(object, &|_, name| self.0.has(name)).into_iter().filter_map(|mention| {
                let mut namesakes =
                    self.0.called(mention.name).filter(|other| is_in(other, mention.namespace)).peekable();
                let is_untyped = namesakes.peek().is_some()
                    && mention.kind().is_none()
                    && guesses::has_reference_form(&mention);
                let known = namesakes.find(|other| guesses::has_good_ground(&mention, &other.kind));
                let what = known
                    .map(|other| other.key.to_string())
                    .or(is_untyped.then(|| format!("something that moves, {},", mention.name)));
                Some((mention.at, what?))
            });
        let labelled = || {
            let mut clusters = self.0.called(object.label(capi::CLUSTER_NAME)?);
            clusters
                .find(|other| other.is(CLUSTER) && is_in(other, None))
                .map(|cluster| format!("has the label of {}", cluster.key))
        };
        declared
            .chain(mentioned)
            .next()
            .map(|(at, what)| format!("names {what} in {}", at.escape_debug()))
            .or_else(labelled)
    }
}

/// For an object that stays, if it names one that leaves, as a host names its consumer.
fn naming(object: &Object, seen: Seen, names: &Names, leaving: &Leaving, of: Of) -> Option<Finding> {
    let tie = leaving.tie(object)?;
    let referents = object
        .links()
        .iter()
        .map(|link| &link.key)
        .chain(names.guesses(object).map(|guess| &guess.referent.key));
    let exists = |key: &&Key| {
        seen.snapshot.get(key).is_some() || seen.outlines.iter().any(|outline| &&outline.key == key)
    };
    let needs: BTreeSet<_> = referents.filter(|key| !leaving.contains(key)).filter(exists).collect();
    let with = if needs.is_empty() { String::new() } else { format!("; it also names {}", some_of(needs)) };
    let message = format!("{}, though it {tie}{with}", of.fate());
    Some(
        Check::LeftBehind
            .warning(message, how_to_take(&object.kind, object.has(Trait::Left)))
            .about(&object.key),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::samples::assert_findings;
    use crate::model::samples::{object, of_group};
    use crate::plan::Pins;
    use crate::plan::samples::{choosing, plan_with, snapshot};

    const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

    /// Of a move of the Cluster `a`, which owns the BoxMachine `m` with `spec`.
    fn found(spec: serde_json::Value, more: &[Object], unmoved: &[Object], pins: &Pins) -> Vec<Finding> {
        let a = object("Cluster", "a");
        let objects =
            [&[of_group(INFRASTRUCTURE, "BoxMachine", "m").owned_by(&a).with("/spec", spec), a], more]
                .concat();
        let others = Others { objects: unmoved.to_vec(), ..Others::default() };
        findings(
            &plan_with(&objects, pins),
            Seen { snapshot: &snapshot(&objects), outlines: &[], others: &others },
            Of::Move,
        )
    }

    #[test]
    fn a_guess_that_is_weak_or_of_a_host_names_the_object_and_the_field() {
        let spec = json!({"endpoint": {"name": "x", "namespace": "fleet"}, "loginSecret": "copied", "bareMetalHostName": "h"});
        let host = of_group("metal3.io", "BareMetalHost", "h");
        let objects = [object("Secret", "x"), object("Secret", "copied"), host, object("Cluster", "b")];
        assert_findings(
            found(spec, &objects, &[], &choosing("a")),
            &[
                "warning left-behind: Secret fleet/x stays on the source, though it may be what is named by BoxMachine fleet/m in /spec/endpoint",
                "warning left-behind: BareMetalHost fleet/h stays",
            ],
        );
    }

    #[test]
    fn what_a_tenant_names_outside_its_namespace_is_named_and_not_taken() {
        let outside =
            [object("Secret", "x").with("/metadata/namespace", "kube-system"), object("GlobalIdentity", "x")];
        let cluster = object("Cluster", "a");
        let variable = |value| cluster.with("/spec/topology/variables", json!([{ "value": value }]));
        let host = of_group("metal3.io", "BareMetalHost", "h").owned_by(&cluster);
        let machine = of_group(INFRASTRUCTURE, "BoxMachine", "m").owned_by(&cluster);
        for (tenants, named) in [
            (host.with("/spec/bmc/credentialsName", "kube-system/x"), "Secret kube-system/x"),
            (machine.with("/spec/credentialsName", "kube-system/x"), "Secret kube-system/x"),
            (variable(json!({"secretName": "kube-system/x"})), "Secret kube-system/x"),
            (
                variable(json!({"secretRef": {"name": "x", "namespace": "kube-system"}})),
                "Secret kube-system/x",
            ),
            (variable(json!({"identityRef": {"kind": "GlobalIdentity", "name": "x"}})), "GlobalIdentity x"),
        ] {
            let objects = [&outside[..], &[cluster.clone(), tenants]].concat();
            let (plan, snapshot) = (plan_with(&objects, &Pins::default()), snapshot(&objects));
            assert!(plan.shared.is_empty());
            let expected = format!("warning left-behind: {named}");
            let seen = Seen { snapshot: &snapshot, outlines: &[], others: &Others::default() };
            assert_findings(findings(&plan, seen, Of::Move), &[&expected]);
            assert_findings(not_restored(&plan, &snapshot), &[&expected]);
        }
    }

    #[test]
    fn a_loose_secret_is_named_if_it_is_called_after_a_cluster_that_moves() {
        let mut objects =
            Vec::from(["a-jointoken", "a-b-jointoken", "ab-token", "a"].map(|name| object("Secret", name)));
        objects
            .extend([object("Cluster", "a-b"), object("Secret", "a-tls").owned_by(&object("Issuer", "i"))]);
        let findings = found(json!({}), &objects, &[], &choosing("a"));
        assert!(findings[0].message.ends_with("that name: Secret fleet/a-jointoken"), "{findings:?}");
        assert_findings(findings, &["warning left-behind: called after Cluster a,"]);
    }

    #[test]
    fn an_object_with_only_a_clusters_label_is_named() {
        let labelled = object("Secret", "s").labelled(capi::CLUSTER_NAME, "a");
        assert_findings(
            found(json!({}), &[labelled], &[], &Pins::default()),
            &["warning left-behind: s stays"],
        );
    }

    #[test]
    fn whatever_names_an_object_that_leaves_is_named_with_its_needs_and_its_spare_kin() {
        let consumer = json!({"consumer": {"kind": "BoxMachine", "name": "m"}, "credentialsName": "bmc"});
        let unmoved = [
            of_group("hosts.test", "Host", "used").with("/spec", consumer),
            of_group("hosts.test", "Host", "spare"),
            of_group("dns.test", "Record", "labelled").labelled(capi::CLUSTER_NAME, "a"),
            of_group("other.test", "Unrelated", "u").with("/spec/note", "m"),
        ];
        assert_findings(
            found(json!({}), &[object("Secret", "bmc")], &unmoved, &Pins::default()),
            &[
                "warning left-behind: Host fleet/used stays on the source, though it names BoxMachine fleet/m in /spec/consumer; it also names Secret fleet/bmc",
                "warning left-behind: Record fleet/labelled stays on the source, though it has the label of Cluster fleet/a",
                "warning left-behind: refers to it: Host fleet/spare",
            ],
        );
    }

    #[test]
    fn an_object_that_stays_may_name_one_that_leaves_in_any_form() {
        let (host, global) = (of_group("hosts.test", "Host", "h"), of_group("hosts.test", "GlobalHost", "h"));
        let typed = json!({"kind": "BoxMachine", "name": "m"});
        for (object, tie) in [
            (
                host.with("/spec/consumerRef/name", "m"),
                Some("names something that moves, m, in /spec/consumerRef"),
            ),
            (
                host.with("/status/machineRef", typed.clone()),
                Some("names BoxMachine fleet/m in /status/machineRef"),
            ),
            (host.with("/consumer", typed.clone()), Some("in /consumer")),
            (global.with("/spec/consumer", typed.clone()), Some("names BoxMachine fleet/m")),
            (global.labelled(capi::CLUSTER_NAME, "a"), Some("has the label of Cluster fleet/a")),
            (host.with("/spec/consumerRef", json!({"name": "m", "namespace": "other"})), None),
            (host.with("/spec/consumerRef", json!({"name": "m", "kind": "Pod"})), None),
        ] {
            let expected = tie.map(|tie| format!("warning left-behind: {tie}"));
            assert_findings(
                found(json!({}), &[], &[object], &Pins::default()),
                expected.as_deref().as_slice(),
            );
        }
        let slots = ["used", "spare"].map(|name| of_group("slots.test", "Slot", name));
        assert_findings(
            found(json!({"slotRef": {"name": "used"}}), &[], &slots, &Pins::default()),
            &["warning left-behind: Slot fleet/used stays", "warning left-behind: it: Slot fleet/spare"],
        );
    }

    #[test]
    fn every_stray_is_named_and_nothing_that_a_later_move_would_take() {
        let mut objects: Vec<_> =
            (10..30).map(|n| of_group(INFRASTRUCTURE, "BoxHost", &format!("h{n}"))).collect();
        let b = object("Cluster", "b");
        let theirs =
            of_group(INFRASTRUCTURE, "BoxMachine", "theirs").owned_by(&b).with("/spec/hostName", "h10");
        objects.extend([theirs, b, object("ClusterClass", "idle"), object("Secret", "unrelated")]);
        let findings = found(json!({}), &objects, &[], &choosing("a"));
        assert_eq!(findings[0].message.matches("BoxHost fleet/").count(), 19);
        assert_findings(findings, &["warning left-behind: it: BoxHost fleet/h11, "]);
    }
}

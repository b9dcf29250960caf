//! What of an object travels, and how two objects differ. A difference names a path and never
//! a value, since the object may be a Secret.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::capi::{CONVERSION_DATA, is_cluster_api_group};
use super::{Key, Object, conversion, finalizers, group_of, guard, items, marks, text};

pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// All that travels but the finalizers and owners, which a release takes off the source.
fn essence(object: &Object) -> Value {
    let unguarded = guard::revert(object).map(|patch| object.patched(&patch));
    let object = unguarded.as_ref().unwrap_or(object);
    let mut fields: Map<_, _> = (object.json().as_object().into_iter().flatten())
        .filter(|(name, _)| *name != "metadata" && (*name != "status" || object.kind.status_is_data))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    let mut metadata: Map<_, _> = ["name", "generateName", "namespace", "labels", "annotations"]
        .into_iter()
        .filter_map(|name| Some((name.to_owned(), object.metadata().get(name)?.clone())))
        .collect();
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.retain(|name, value| !marks::is_ours(name, value));
    }
    metadata.retain(|_, value| !is_empty(value));
    fields.insert("metadata".into(), metadata.into());
    fields.into()
}

/// A new object with `source`'s content, and these finalizers, owners and marks.
pub fn copy(
    source: &Object,
    finalizers: Vec<String>,
    owners: Vec<Value>,
    marks: Map<String, Value>,
) -> Object {
    let mut json = essence(source);
    json["metadata"]["finalizers"] = Some(finalizers).filter(|names| !names.is_empty()).into();
    json["metadata"]["ownerReferences"] = owners.into();
    for (name, value) in marks {
        json["metadata"]["annotations"][name] = value;
    }
    Object::new(&source.kind, json)
}

/// What a dry run of a create sends. Nothing follows its owners, so they stay as they are.
pub fn as_sent(source: &Object) -> Object {
    copy(source, finalizers::of([source]), source.owner_references().to_vec(), Map::new())
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Difference {
    /// Paths whose value is missing or another.
    pub lost: Vec<String>,
    pub added: Vec<String>,
    /// Paths that are missing because a newer version has done away with them. They are no difference.
    pub retired: Vec<String>,
}

impl Difference {
    pub fn is_none(&self) -> bool {
        self.lost.is_empty() && self.added.is_empty()
    }
}

/// Compares the content of two objects. Status, our marks and conversion data do not count.
pub fn compare(wanted: &Object, actual: &Object) -> Difference {
    as_converted(wanted, with_links(wanted), &with_links(actual))
}

/// Compares all but the finalizers and owners.
pub fn essential_difference(one: &Object, other: &Object) -> Difference {
    as_converted(one, comparable(one), &comparable(other))
}

/// Whether two versions of one object are the same but for finalizers and owners.
pub fn same_essence(one: &Object, other: &Object) -> bool {
    one.resource_version() == other.resource_version()
        || between(&comparable(one), &comparable(other)).is_none()
}

/// SHA-256 of all but the finalizers and owners, with the keys in order.
pub fn digest(object: &Object) -> String {
    let mut value = comparable(object);
    if let Some(Value::Object(metadata)) = value.get_mut("metadata") {
        metadata.retain(|_, field| !is_empty(field));
    }
    value.sort_all_objects();
    BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, value.to_string().as_bytes()))
}

/// The paths that keep an object which the target already had from standing in for ours.
/// The target may have more labels and annotations, but no more of anything else.
pub fn conflicts(source: &Object, existing: &Object) -> Vec<String> {
    let completed = completion(source, existing).map(|patch| existing.patched(&patch));
    let [wanted, actual] = [source, completed.as_ref().unwrap_or(existing)].map(|object| {
        let mut value = comparable(object);
        remove_annotation(&mut value, LAST_APPLIED);
        value
    });
    let Difference { mut lost, added, .. } = as_converted(source, wanted, &actual);
    lost.extend(added.into_iter().filter(|path| !path.starts_with("metadata.")));
    lost
}

/// The patch that gives the target's own Secret or ConfigMap the labels and annotations that only ours has. Providers
/// label the ones that they use, so one that was made ahead of the move lacks those.
pub fn completion(source: &Object, existing: &Object) -> Option<Value> {
    if !source.key.group.is_empty() {
        return None;
    }
    let (mut wanted, mut patch) = (comparable(source), None);
    remove_annotation(&mut wanted, LAST_APPLIED);
    for field in ["labels", "annotations"] {
        for (name, value) in wanted["metadata"][field].as_object().into_iter().flatten() {
            if existing.metadata()[field].get(name).is_none() {
                patch.get_or_insert(Value::Null)["metadata"][field][name] = value.clone();
            }
        }
    }
    patch
}

/// A name from outside, made safe for a terminal.
pub fn shown(name: &str) -> String {
    name.chars().take(510).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
}

/// Lists a few of many paths or names.
pub fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 10;
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// As in `2 Machines and 1 Secret`, for a line that tells of a wait.
pub fn counted<'a>(keys: impl IntoIterator<Item = &'a Key>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for key in keys {
        *counts.entry(&key.kind).or_default() += 1;
    }
    match counts.len() {
        ..=2 => Vec::from_iter(counts.iter().map(|(kind, &number)| count(number, kind))).join(" and "),
        _ => count(counts.values().sum(), "object"),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    let plural = if noun.ends_with('s') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { plural })
}

/// One word of a command that is to be pasted into a shell.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(&word.replace(char::is_control, "?")).map(Into::into).unwrap_or_default()
}

fn comparable(object: &Object) -> Value {
    let mut value = essence(object);
    remove_annotation(&mut value, CONVERSION_DATA);
    value
}

/// With the finalizers and owners as sets. An owner's apiVersion is left out: controllers update it.
fn with_links(object: &Object) -> Value {
    let mut value = comparable(object);
    let owners = object.owner_references().iter().map(|owner| {
        let flags = json!([owner["controller"], owner["blockOwnerDeletion"]]);
        (
            format!("{}/{}", text(&owner["kind"]), text(&owner["name"])),
            format!("{} {flags}", text(&owner["uid"])),
        )
    });
    value["metadata"]["ownerReferences"] = owners.collect();
    value["metadata"]["finalizers"] = object.finalizers().map(|name| (name, true)).collect();
    value
}

fn remove_annotation(value: &mut Value, name: &str) {
    if let Some(Value::Object(annotations)) = value.pointer_mut("/metadata/annotations") {
        annotations.remove(name);
    }
}

/// Typed webhooks and conversions add and drop empty structs and lists freely.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
        _ => false,
    }
}

/// `wanted` is a form of `object`, and `actual` the same form of what a server has made of it.
fn as_converted(object: &Object, mut wanted: Value, actual: &Value) -> Difference {
    let is_old = object.kind.version == "v1beta1" && is_cluster_api_group(&object.key.group);
    let spec = wanted.get_mut("spec").filter(|spec| is_old && **spec != actual["spec"]);
    let retired = spec.map(|spec| conversion::forgive(spec, &actual["spec"])).unwrap_or_default();
    Difference { retired, ..between(&wanted, actual) }
}

fn between(wanted: &Value, actual: &Value) -> Difference {
    let mut difference = Difference::default();
    walk("", wanted, actual, &mut difference);
    difference
}

fn walk(path: &str, wanted: &Value, actual: &Value, out: &mut Difference) {
    match (wanted, actual) {
        _ if wanted == actual || (is_empty(wanted) && is_empty(actual)) => {}
        (Value::Object(_), Value::Object(_) | Value::Null) | (Value::Null, Value::Object(_)) => {
            let names = |value: &Value| {
                value.as_object().into_iter().flat_map(Map::keys).cloned().collect::<Vec<_>>()
            };
            let extra = names(actual).into_iter().filter(|name| wanted.get(name).is_none());
            for name in names(wanted).into_iter().chain(extra) {
                if name == "apiVersion" && !path.is_empty() && same_referent(wanted, actual) {
                    continue;
                }
                let separator = if path.is_empty() { "" } else { "." };
                walk(&format!("{path}{separator}{name}"), &wanted[&name], &actual[&name], out);
            }
        }
        _ if is_empty(wanted) => out.added.push(path.into()),
        (Value::Array(wanted), Value::Array(_)) => walk_items(path, wanted, items(actual), out),
        (Value::Number(a), Value::Number(b)) if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() => {}
        _ => out.lost.push(path.into()),
    }
}

/// Up to v1.10, controllers rewrite the version in a reference to the newest they know.
fn same_referent(wanted: &Value, actual: &Value) -> bool {
    let group = |value: &Value| value["apiVersion"].as_str().map(|version| group_of(version).to_owned());
    wanted["kind"].is_string() && wanted["name"].is_string() && group(wanted) == group(actual)
}

/// A webhook may insert items, but the wanted ones must all be there and in order.
fn walk_items(path: &str, wanted: &[Value], actual: &[Value], out: &mut Difference) {
    let mut spare = actual.len().saturating_sub(wanted.len());
    let mut rest = actual.iter().enumerate().peekable();
    for (index, item) in wanted.iter().enumerate() {
        while let Some((at, _)) = rest.next_if(|(_, next)| spare > 0 && !between(item, next).lost.is_empty())
        {
            out.added.push(format!("{path}[{at}]"));
            spare -= 1;
        }
        match rest.next() {
            Some((_, next)) => walk(&format!("{path}[{index}]"), item, next, out),
            None => out.lost.push(format!("{path}[{index}]")),
        }
    }
    out.added.extend(rest.map(|(at, _)| format!("{path}[{at}]")));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    #[test]
    fn a_lost_or_changed_value_is_told_from_an_added_one() {
        for (wanted, actual, lost, added) in [
            (json!({"a": 1, "b": ""}), json!({"a": 2, "c": false}), "a b", "c"),
            (json!({"a": {"b": 0}}), json!({}), "a.b", ""),
            (json!({"a": {}, "b": [], "c": null, "d": 1.0}), json!({"d": 1}), "", ""),
            (json!({"a": [1, 2]}), json!({"a": [0, 1, 2, 3]}), "", "a[0] a[3]"),
            (json!({"a": [1, 2]}), json!({"a": [2, 1]}), "a[0] a[1]", ""),
            (json!({"a": [{}, {}]}), json!({"a": [{"b": 1}]}), "a[1]", "a[0].b"),
            (json!({"a": 9007199254740993_i64}), json!({"a": 9007199254740992_i64}), "a", ""),
            (json!({"a": {"b": 1}}), json!({"a": "text"}), "a", ""),
        ] {
            let difference = between(&wanted, &actual);
            assert_eq!((difference.lost.join(" "), difference.added.join(" ")), (lost.into(), added.into()));
        }
    }

    #[test]
    fn a_reference_may_change_its_version_but_not_its_group() {
        let to = |version| json!({"ref": {"apiVersion": version, "kind": "K", "name": "n"}});
        assert!(between(&to("g/v1"), &to("g/v2")).is_none());
        assert_eq!(between(&to("g/v1"), &to("h/v1")).lost, ["ref.apiVersion"]);
    }

    #[test]
    fn status_marks_and_conversion_data_do_not_count_but_links_do() {
        let machine = object("Machine", "m");
        let noisy =
            machine.with("/status/phase", "x").annotated(marks::NUDGE, "1").annotated(CONVERSION_DATA, "{}");
        assert!(compare(&machine, &noisy).is_none());
        let linked = machine.with("/metadata/finalizers", json!(["f"])).owned_by(&object("Cluster", "a"));
        assert_eq!(
            compare(&linked, &machine).lost,
            ["metadata.finalizers.f", "metadata.ownerReferences.Cluster/a"]
        );
    }

    #[test]
    fn an_existing_object_may_have_more_labels_but_not_more_data() {
        let secret = object("Secret", "s").with("/data/a", "MQ==");
        assert!(conflicts(&secret, &secret.labelled("extra", "")).is_empty());
        assert_eq!(conflicts(&secret, &secret.with("/data/b", "Mg==")), ["data.b"]);
        let (labelled, class) = (secret.labelled("mine", ""), object("ClusterClass", "c"));
        assert!(conflicts(&labelled, &secret).is_empty());
        assert_eq!(conflicts(&labelled, &secret.labelled("mine", "other")), ["metadata.labels.mine"]);
        assert_eq!(conflicts(&class.labelled("mine", "1"), &class), ["metadata.labels.mine"]);
    }

    #[test]
    fn an_edit_changes_the_essence_and_its_digest_and_a_release_does_not() {
        let at = |version: &str| {
            object("Machine", "m").with("/spec/a", 1).with("/metadata/resourceVersion", version)
        };
        let marked = at("2").with("/metadata/finalizers", json!(["f"])).annotated(CONVERSION_DATA, "{}");
        assert!(same_essence(&at("1"), &marked) && digest(&at("1")) == digest(&marked));
        for edited in [at("2").with("/spec/a", 2), at("2").with("/spec/b", 1), at("2").labelled("c", "")] {
            assert!(!same_essence(&at("1"), &edited) && digest(&at("1")) != digest(&edited));
        }
    }

    #[test]
    fn only_a_references_version_may_change() {
        let to = |name| json!({"ref": {"apiVersion": "g/v1", "kind": "K", "name": name}});
        assert_eq!(between(&to("m"), &to("n")).lost, ["ref.name"]);
        let nameless = |version| json!({"hook": {"apiVersion": version, "kind": "K"}});
        assert_eq!(between(&nameless("g/v1"), &nameless("g/v2")).lost, ["hook.apiVersion"]);
        let whole = |version| json!({"apiVersion": version, "kind": "K", "name": "n"});
        assert_eq!(between(&whole("g/v1"), &whole("g/v2")).lost, ["apiVersion"]);
    }

    #[test]
    fn a_long_list_says_how_many_it_leaves_out() {
        assert!(some_of(0..10).ends_with("8, 9") && some_of(0..12).ends_with("8, 9 and 2 more"));
    }
}

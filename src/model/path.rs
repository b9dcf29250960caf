//! The paths of the provider table: JSON pointers that pass through every item of a list.

use std::borrow::Cow;

use serde_json::{Value, json};

pub fn segments(pointer: &str) -> impl DoubleEndedIterator<Item = String> {
    let mut parts = pointer.split('/');
    parts.next();
    parts.map(|part| part.replace("~1", "/").replace("~0", "~"))
}

pub fn escape(segment: &str) -> Cow<'_, str> {
    if segment.contains(['~', '/']) {
        segment.replace('~', "~0").replace('/', "~1").into()
    } else {
        segment.into()
    }
}

/// Whether a field at the top of an object is one that every kind has, and not what its user asks for.
pub fn is_envelope(field: &str) -> bool {
    ["apiVersion", "kind", "metadata", "status"].contains(&field)
}

/// Every value that is set at `path`, with its exact pointer.
pub fn find<'a>(root: &'a Value, path: &str) -> Vec<(String, &'a Value)> {
    let mut found = vec![(String::new(), root)];
    for name in segments(path) {
        let step = |(pointer, value): (String, &'a Value)| {
            let pointer = format!("{pointer}/{}", escape(&name));
            match &value[&name] {
                Value::Array(items) => items
                    .iter()
                    .enumerate()
                    .map(|(index, item)| (format!("{pointer}/{index}"), item))
                    .collect(),
                field => vec![(pointer, field)],
            }
        };
        found = found.into_iter().flat_map(step).filter(|(_, value)| !value.is_null()).collect();
    }
    found
}

/// The merge patch that sets one field.
pub fn patch(pointer: &str, value: Value) -> Value {
    segments(pointer).rev().fold(value, |inner, name| json!({ name: inner }))
}

/// Joins two merge patches.
pub fn join(into: &mut Value, patch: &Value) {
    let (Value::Object(fields), Value::Object(changes)) = (&mut *into, patch) else {
        return into.clone_from(patch);
    };
    for (name, change) in changes {
        join(fields.entry(name).or_insert(json!({})), change);
    }
}

/// Applies a merge patch.
pub fn apply(to: &mut Value, patch: &Value) {
    let (Value::Object(fields), Value::Object(changes)) = (&mut *to, patch) else {
        return to.clone_from(patch);
    };
    for (name, change) in changes {
        if change.is_null() {
            fields.remove(name);
        } else {
            apply(fields.entry(name).or_insert(json!({})), change);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_passes_through_lists_and_skips_what_is_unset() {
        let root = json!({"a": [{"b/c": "x"}, {"b/c": null}, {"b/c": ["y"]}, 3]});
        let found: Vec<_> =
            find(&root, "/a/b~1c").into_iter().map(|(at, value)| format!("{at}={value}")).collect();
        assert_eq!(found, ["/a/0/b~1c=\"x\"", "/a/2/b~1c/0=\"y\""]);
    }
}

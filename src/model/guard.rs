//! Sets the value that the provider table names as a kind's guard, and puts the old one back.
//! The mark says where and what that was, so that lifting it needs no table.

use serde_json::{Value, json};

use super::marks::{GUARD, annotate};
use super::rules::applies;
use super::{Object, path, text};

/// The patch that guards an object, unless it needs none or has one.
pub fn set(object: &Object) -> Option<Value> {
    let guard = object.rule().guard.as_ref().filter(|guard| applies(object, &None, &guard.unless))?;
    let now = object.at(&guard.at);
    let mut patch = annotate(GUARD, json!({ "at": guard.at, "was": undoing(&guard.value, now) }).to_string());
    path::merge(&mut patch, &path::patch(&guard.at, guard.value.clone()), false);
    let mut guarded = now.clone();
    path::merge(&mut guarded, &guard.value, true);
    (now != &guarded).then_some(patch)
}

/// The merge patch that takes `change` back, where `before` was.
fn undoing(change: &Value, before: &Value) -> Value {
    match change.as_object().filter(|_| before.is_object()) {
        Some(fields) => fields.iter().map(|(name, field)| (name, undoing(field, &before[name]))).collect(),
        None => before.clone(),
    }
}

/// The patch that puts the guarded field back, leaving the mark.
pub fn revert(object: &Object) -> Option<Value> {
    let mark: Value = serde_json::from_str(object.annotation(GUARD)?).ok()?;
    let at = text(&mark["at"]);
    (at.starts_with("/spec/") || at.starts_with("/metadata/annotations/"))
        .then(|| path::patch(at, mark["was"].clone()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::content::compare;
    use crate::model::{marks, samples};

    #[test]
    fn a_guard_does_not_count_as_content_and_goes_back_to_what_it_was() {
        let image = samples::of_group("openstack.k-orc.cloud", "Image", "i").with("/spec/resource", "r");
        for before in [
            image.clone(),
            image.with("/spec/managedOptions/other", 1),
            image.with("/spec/managedOptions/onDelete", "delete"),
        ] {
            let guarded = before.patched(&set(&before).unwrap());
            assert_eq!(guarded.at("/spec/managedOptions/onDelete"), "detach");
            assert_eq!(set(&guarded), None);
            assert!(compare(&before, &guarded).is_none());
            assert_eq!(guarded.patched(&marks::lift(&guarded).unwrap()).at("/spec"), before.at("/spec"));
        }
        assert_eq!(set(&image.with("/spec/managementPolicy", "unmanaged")), None);
    }
}

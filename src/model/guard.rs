//! Sets the value that the provider table names as a kind's guard, and puts the old one back.
//! The mark says where and what that was, so that lifting it needs no table.
//!
//! Any write of ours takes the field from its managers. So the mark holds their claims too, and a
//! run that follows a kill can still give the field back.

use serde::Deserialize;
use serde_json::{Value, json};

use super::managers::Managers;
use super::marks::{GUARD, annotate};
use super::rules::applies;
use super::{Object, path, text};

/// The patch that guards an object, unless it needs none or has one.
pub fn set(object: &Object) -> Option<Value> {
    let guard = object.rule().guard.as_ref().filter(|guard| applies(object, &None, &guard.unless))?;
    let mark = json!({ "at": guard.at, "was": undoing(&guard.value, object.at(&guard.at)) });
    write(object, mark, &guard.value)
}

/// The patch that puts the guarded field back and leaves the mark, unless it is back.
pub fn unset(object: &Object) -> Option<Value> {
    let mark = mark(object)?;
    write(object, mark.clone(), &mark["was"])
}

/// The patch that merges `value` into the field that `mark` names, unless that changes nothing.
fn write(object: &Object, mut mark: Value, value: &Value) -> Option<Value> {
    let at = text(&mark["at"]).to_owned();
    let claims = Managers::of(object).at(&at);
    if claims != Managers::default() {
        mark["managers"] = json!(claims);
    }
    let mut patch = annotate(GUARD, mark.to_string());
    path::join(&mut patch, &path::patch(&at, value.clone()));
    (object.patched(&patch).at(&at) != object.at(&at)).then_some(patch)
}

fn mark(object: &Object) -> Option<Value> {
    let mark: Value = serde_json::from_str(object.annotation(GUARD)?).ok()?;
    let at = text(&mark["at"]);
    (at.starts_with("/spec/") || at.starts_with("/metadata/annotations/")).then_some(mark)
}

/// The claims that the guarded field had before we wrote to it.
pub fn taken_claims(object: &Object) -> Managers {
    mark(object).and_then(|mark| Managers::deserialize(&mark["managers"]).ok()).unwrap_or_default()
}

/// The merge patch that takes `change` back, where `before` was.
fn undoing(change: &Value, before: &Value) -> Value {
    match change.as_object() {
        Some(fields) if before.is_object() => {
            fields.iter().map(|(name, field)| (name, undoing(field, &before[name]))).collect()
        }
        _ => before.clone(),
    }
}

/// The patch that gives the guarded field its old value, and touches nothing else.
pub fn revert(object: &Object) -> Option<Value> {
    mark(object).map(|mark| path::patch(text(&mark["at"]), mark["was"].clone()))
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
            assert_eq!(guarded.patched(&marks::removal(&guarded).unwrap()).at("/spec"), before.at("/spec"));
        }
        assert_eq!(set(&image.with("/spec/managementPolicy", "unmanaged")), None);
    }

    #[test]
    fn the_mark_remembers_who_managed_the_field_through_both_writes() {
        const POLICY: &str = "serviceoperator.azure.com/reconcile-policy";
        let fields = json!({"f:metadata": {"f:annotations": { format!("f:{POLICY}"): {} }}});
        let managed = json!([{"manager": "a", "operation": "Apply", "fieldsV1": fields}]);
        let group =
            samples::of_group("resources.azure.com", "ResourceGroup", "g").annotated(POLICY, "manage");
        let before = group.with("/metadata/managedFields", managed.clone());
        // As the server does, each write takes the field from its manager.
        let written = |object: &Object, patch: Option<Value>| {
            object.patched(&patch.unwrap()).with("/metadata/managedFields", json!([]))
        };
        let guarded = written(&before, set(&before));
        let copy = written(&group, set(&group)).with("/metadata/managedFields", managed);
        for guarded in [guarded, copy] {
            let unguarded = written(&guarded, unset(&guarded));
            assert_eq!((unguarded.annotation(POLICY), unset(&unguarded)), (Some("manage"), None));
            assert_eq!([&guarded, &unguarded].map(Managers::of), [&before; 2].map(Managers::of));
        }
    }
}

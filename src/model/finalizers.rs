//! Takes an object's finalizers off for its delete, and keeps them in a mark.
//!
//! The mark is written with the removal. So a finalizer that someone adds at the last moment still
//! reaches the copy, and an object that stays after all gets each of them back.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Object;
use super::managers::{FINALIZERS_FIELD, Managers};
use super::marks::{FINALIZERS, annotate};

#[derive(Default, Serialize, Deserialize)]
struct Taken {
    names: Vec<String>,
    managers: Managers,
}

fn taken(object: &Object) -> Taken {
    object.annotation(FINALIZERS).and_then(|mark| serde_json::from_str(mark).ok()).unwrap_or_default()
}

/// Who managed the finalizers that we took off.
pub fn taken_claims(object: &Object) -> Managers {
    taken(object).managers
}

/// The finalizers that these objects have, or had before we took them off.
pub fn of<'a>(objects: impl IntoIterator<Item = &'a Object>) -> Vec<String> {
    let mut all = Vec::new();
    for object in objects {
        for name in taken(object).names.into_iter().chain(object.finalizers().map(str::to_owned)) {
            if !all.contains(&name) {
                all.push(name);
            }
        }
    }
    all
}

/// The patch that takes them off, unless there are none.
pub fn take(object: &Object) -> Option<Value> {
    object.finalizers().next()?;
    let taken = Taken { names: of([object]), managers: Managers::of(object).on(FINALIZERS_FIELD) };
    let mut patch = annotate(FINALIZERS, json!(taken).to_string());
    patch["metadata"]["finalizers"] = Value::Null;
    Some(patch)
}

/// The patch that puts them back. The API server allows none on an object that is being deleted.
pub fn put_back(object: &Object) -> Option<Value> {
    let all = of([object]);
    (all.len() > object.finalizers().count() && !object.is_terminating())
        .then(|| json!({ "metadata": { "finalizers": all } }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    #[test]
    fn those_taken_in_two_writes_all_come_back_in_order() {
        let with = |object: &Object, names: &[&str]| object.with_metadata("finalizers", names);
        let before = with(&object("Machine", "m"), &["b", "a"]);
        let once = before.patched(&take(&before).unwrap());
        assert_eq!((once.finalizers().count(), take(&once)), (0, None));
        let again = with(&once, &["a", "late"]);
        let twice = again.patched(&take(&again).unwrap());
        let back = twice.patched(&put_back(&twice).unwrap());
        assert_eq!((Vec::from_iter(back.finalizers()), put_back(&back)), (vec!["b", "a", "late"], None));
    }
}

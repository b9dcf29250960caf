//! Holds the bulky and seldom read parts of an object as text. As trees of tiny maps, field
//! managers and conditions would be most of a fleet's memory.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::path;

/// Tells a packed value from a string that was there before.
const MARK: char = '\0';
const MANAGERS: &str = "/metadata/managedFields";
const OF_STATUS: [&str; 3] = ["/status/conditions", "/status/v1beta2/conditions", "/status/deprecated"];

pub fn pack(object: &mut Value) {
    for place in [MANAGERS].into_iter().chain(OF_STATUS) {
        change(object, place, |part| {
            if part.is_object() {
                let mut text = format!("{MARK}{part}");
                text.shrink_to_fit();
                *part = text.into();
            }
        });
    }
}

/// Parses an object's text and packs it, without ever making trees of the parts that are packed.
pub fn parse(text: &str) -> Option<Value> {
    let mut places = OF_STATUS.to_vec();
    places.push(MANAGERS);
    parse_at(text, "", &places)
}

fn parse_at(text: &str, pointer: &str, places: &[&str]) -> Option<Value> {
    let packed = |part: &str| {
        if part.starts_with('{') {
            Some([MARK.encode_utf8(&mut [0; 4]), part].concat().into())
        } else {
            part.parse().ok()
        }
    };
    if places.contains(&pointer) {
        return match serde_json::from_str::<Vec<&RawValue>>(text) {
            Ok(parts) => parts.iter().map(|part| packed(part.get())).collect(),
            Err(_) => packed(text),
        };
    }
    let is_below = |place: &&str| place.strip_prefix(pointer).is_some_and(|rest| rest.starts_with('/'));
    if !text.starts_with('{') || !places.iter().any(is_below) {
        return text.parse().ok();
    }
    let mut fields = Map::new();
    for (name, field) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()? {
        let field = parse_at(field.get(), &format!("{pointer}/{}", path::escape(&name)), places)?;
        fields.insert(name, field);
    }
    Some(fields.into())
}

pub fn unpack(object: &mut Value) {
    change(object, MANAGERS, open_in_place);
    unpack_status(object);
}

pub fn unpack_status(object: &mut Value) {
    for place in OF_STATUS {
        change(object, place, open_in_place);
    }
}

pub fn opened(part: &Value) -> Cow<'_, Value> {
    let text = part.as_str().and_then(|text| text.strip_prefix(MARK));
    text.and_then(|text| serde_json::from_str(text).ok()).map_or(Cow::Borrowed(part), Cow::Owned)
}

/// The first of `parts` whose `field` is `word`, which JSON must have no need to escape.
pub fn find<'a>(
    parts: impl IntoIterator<Item = &'a Value>,
    field: &str,
    word: &str,
) -> Option<Cow<'a, Value>> {
    let may_be = |part: &&Value| part.as_str().is_none_or(|text| text.contains(word));
    parts.into_iter().filter(may_be).map(opened).find(|part| part[field] == word)
}

fn open_in_place(part: &mut Value) {
    if let Cow::Owned(open) = opened(part) {
        *part = open;
    }
}

/// A list is packed item by item, so that one can be found without opening the others.
fn change(object: &mut Value, place: &str, how: fn(&mut Value)) {
    match object.pointer_mut(place) {
        Some(Value::Array(parts)) => {
            for part in parts {
                how(part);
            }
        }
        Some(part) => how(part),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::object;
    use crate::model::{Kind, Object, capi};

    fn sample() -> Value {
        let conditions =
            json!([{"type": "Ready", "message": "not Paused"}, "{}", {"type": "Paused", "n": 0.1}]);
        let status = json!({"conditions": conditions, "deprecated": {"v1beta1": {}}});
        object("Machine", "m")
            .with("/status", status)
            .with("/metadata/managedFields", json!([{"a": 1}]))
            .whole()
    }

    #[test]
    fn nothing_is_lost_and_a_condition_is_still_found() {
        let packed = Object::packed(&object("Machine", "m").kind, sample());
        assert!(packed.at("/status/deprecated").is_string());
        assert_eq!(Object::packed(&packed.kind, packed.json().clone()).whole(), sample());
        assert_eq!(capi::condition(&packed, "Paused").unwrap()["n"], 0.1);
    }

    #[test]
    fn parsing_gives_what_packing_does() {
        let odd = json!({"metadata": {"managedFields": 1}, "status": "none", "status/conditions": [{}]});
        for mut json in
            [sample(), odd, json!([{}]), json!({"status": {"v1beta2": {"conditions": [[{}], {}]}}})]
        {
            let text = json.to_string();
            pack(&mut json);
            assert_eq!(parse(&text), Some(json));
            assert_eq!(parse(&text[1..]), None);
        }
    }

    #[test]
    fn a_status_that_travels_stays_open() {
        let kind = Kind { status_is_data: true, ..(*object("Machine", "m").kind).clone() };
        let mut json = sample();
        pack(&mut json);
        assert_eq!(Object::packed(&kind.into(), json).at("/status"), &sample()["status"]);
    }
}

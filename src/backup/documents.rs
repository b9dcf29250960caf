//! Finds the objects in one file. No error quotes the file, which may hold a Secret.

use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::Error as YamlError;
use serde_saphyr::budget::BudgetBreach;

use super::expansion::{Expansion, PER_CHARACTER, PER_MAP, PER_VALUE, exceeded, weight};
use super::limits;
use crate::files::decode;
use crate::model::content::shown;
use crate::model::{Key, group_of, text};

/// The YAML parser recurses with large frames, and a thread's usual stack is too small for our depth.
const YAML_STACK: usize = 64 << 20;

/// Leaves out documents that are no objects at all, such as a tool's settings.
pub fn objects(bytes: &[u8]) -> Result<Vec<(Key, Value)>> {
    objects_within(bytes, &mut Expansion::default())
}

pub fn objects_within(bytes: &[u8], expansion: &mut Expansion) -> Result<Vec<(Key, Value)>> {
    let mut objects = Vec::new();
    for (document, number) in parse_within(bytes, expansion.memory_left())?.into_iter().zip(1_u64..) {
        // What is thrown away counts too, for the time that it takes. The caller counts the objects.
        if is_no_object(&document) && !document[0]["kind"].is_string() {
            expansion.add_memory(weight(&document))?;
        }
        gather(document, &mut objects).with_context(|| format!("document {number}"))?;
    }
    Ok(objects)
}

pub fn key_of(object: &Value) -> Result<Key> {
    let required = |pointer: &str| {
        let value = object.pointer(pointer).and_then(Value::as_str).filter(|value| !value.is_empty());
        value.with_context(|| format!("it has no {}", pointer[1..].replace('/', ".")))
    };
    let namespace = &object["metadata"]["namespace"];
    ensure!(namespace.is_null() || namespace.is_string(), "its metadata.namespace is not a string");
    let kind = (group_of(required("/apiVersion")?), required("/kind")?);
    let key = Key::new(kind, text(namespace), required("/metadata/name")?);
    // Keys go into messages, and in damaged YAML a value can swallow the lines after it.
    let is_word = |part: &&String| !part.contains(char::is_whitespace) && shown(part) == **part;
    ensure!(
        [&key.group, &key.kind, &key.namespace, &key.name].iter().all(is_word),
        "its apiVersion, kind, namespace or name cannot be one"
    );
    Ok(key)
}

/// It stops before what it builds takes much more than `memory` bytes.
fn parse_within(bytes: &[u8], memory: u64) -> Result<Vec<Value>> {
    let text = decode(bytes)?;
    let text = text.trim_start_matches('\u{feff}');
    if !text.trim_start().starts_with(['{', '[']) {
        return parse_yaml(text, memory);
    }
    if text.len() as u64 > (memory / PER_MAP).min(limits::OBJECT_BYTES) {
        // Every value but the first follows one of these.
        let values = [',', '[', '{'].map(|mark| text.matches(mark).count());
        let maps = (values[2] - text.matches("{}").count()) as u64;
        let values = values.iter().sum::<usize>();
        ensure!(values <= limits::VALUES_IN_FILE, too_many_values());
        ensure!(values as u64 * PER_VALUE + maps * PER_MAP <= memory, exceeded("memory"));
    }
    let most = limits::VALUES_IN_FILE.min((memory / PER_VALUE) as usize);
    let stream = serde_json::Deserializer::from_str(text).into_iter();
    match stream.take(most + 1).collect::<Result<Vec<_>, _>>() {
        Ok(documents) if documents.len() > limits::VALUES_IN_FILE => Err(too_many_values()),
        Ok(documents) if documents.len() > most => Err(exceeded("memory")),
        Ok(documents) => Ok(documents),
        Err(error) if error.is_eof() => Err(anyhow!("it is JSON that was cut short")),
        Err(error) if error.to_string().starts_with("recursion limit") => Err(limits::too_deep()),
        // JSON with comments, or with `---` between its documents, is YAML.
        Err(_) => parse_yaml(text, memory),
    }
}

fn parse_yaml(text: &str, memory: u64) -> Result<Vec<Value>> {
    // At worst, every second node is a map.
    let most = limits::VALUES_IN_FILE.min((memory / (PER_MAP / 2)) as usize);
    let parse = || {
        let options = serde_saphyr::options! {
            // As kubectl reads a file mode.
            legacy_octal_numbers: true,
            with_snippet: false,
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: limits::ALIASED_VALUES },
            budget: serde_saphyr::budget! {
                max_depth: limits::DEPTH + 2,
                flow_nesting_limit: limits::DEPTH + 3,
                max_documents: limits::OBJECTS as usize,
                max_nodes: most,
                max_events: 3 * most,
                max_total_scalar_bytes: limits::FILE_BYTES.min(memory / PER_CHARACTER) as usize,
            },
        };
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| describe(&error, most))
    };
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(YAML_STACK).spawn_scoped(scope, parse)?;
        parser.join().unwrap_or_else(|_| Err(anyhow!("the YAML parser failed on it")))
    })
}

fn describe(error: &YamlError, most: usize) -> anyhow::Error {
    match (error, error.location()) {
        (YamlError::AliasError { error, .. }, _) => describe(error, most),
        (YamlError::Budget { breach: BudgetBreach::Depth { .. }, .. }, _) => limits::too_deep(),
        (YamlError::Budget { .. }, _) if most < limits::VALUES_IN_FILE => exceeded("memory"),
        (YamlError::Budget { .. } | YamlError::AliasReplayLimitExceeded { .. }, _) => {
            anyhow!("it is over the limit on YAML values or aliases")
        }
        (_, Some(at)) => {
            anyhow!("it is not valid JSON or YAML at line {}, column {}", at.line(), at.column())
        }
        (_, None) => anyhow!("it is not valid JSON or YAML"),
    }
}

fn too_many_values() -> anyhow::Error {
    anyhow!("it is over the limit of {} values in a file", limits::VALUES_IN_FILE)
}

fn gather(mut document: Value, objects: &mut Vec<(Key, Value)>) -> Result<()> {
    // A real kind may end in List too, but a list has no name.
    let is_nameless = text(&document["metadata"]["name"]).is_empty();
    let item_kind =
        if is_nameless { text(&document["kind"]).strip_suffix("List").map(str::to_owned) } else { None };
    let api_version = document["apiVersion"].clone();
    let items = match &mut document {
        Value::Array(items) => std::mem::take(items),
        Value::Object(fields) if item_kind.is_some() => match fields.remove("items") {
            Some(Value::Array(items)) => items,
            Some(Value::Null) => Vec::new(),
            _ => return Err(anyhow!("it is a list without items")),
        },
        _ => {
            if !is_no_object(&document) {
                objects.push((key_of(&document)?, document));
            }
            return Ok(());
        }
    };
    let item_kind = item_kind.filter(|kind| !kind.is_empty());
    for (mut item, number) in items.into_iter().zip(1_u64..) {
        // Items in a list of a built-in kind come without these.
        if let (Some(kind), Value::Object(fields)) = (&item_kind, &mut item) {
            fields.entry("kind").or_insert_with(|| kind.as_str().into());
            fields.entry("apiVersion").or_insert_with(|| api_version.clone());
        }
        gather(item, objects).with_context(|| format!("item {number}"))?;
    }
    Ok(())
}

fn is_no_object(document: &Value) -> bool {
    let (group, kind) = (group_of(text(&document["apiVersion"])), text(&document["kind"]));
    let is_for_a_tool = group == "kustomize.config.k8s.io" || (group, kind) == ("", "Config");
    is_for_a_tool || ["apiVersion", "kind", "metadata"].iter().all(|name| document.get(name).is_none())
}

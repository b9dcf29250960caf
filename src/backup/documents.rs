//! Finds the objects in one file. No error quotes the file, which may hold a Secret.

use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::Error as YamlError;
use serde_saphyr::budget::BudgetBreach;

use super::expansion::{self, Expansion};
use super::{limits, names};
use crate::kubeconfig::decode;
use crate::model::{Key, group_of, text};

/// The YAML parser recurses with large frames, and a thread's usual stack is too small for our depth.
const YAML_STACK: usize = 64 << 20;

/// Leaves out documents that are no objects at all, such as a tool's settings.
pub fn objects(bytes: &[u8]) -> Result<Vec<(Key, Value)>> {
    objects_within(bytes, &mut Expansion::default())
}

pub fn objects_within(bytes: &[u8], expansion: &mut Expansion) -> Result<Vec<(Key, Value)>> {
    let mut objects = Vec::new();
    for (document, number) in parse_within(bytes, expansion.values_left())?.into_iter().zip(1_u64..) {
        expansion.add_values(values_in(&document));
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
    let is_word = |part: &&String| !part.contains(char::is_whitespace) && names::shown(part) == **part;
    ensure!(
        [&key.group, &key.kind, &key.namespace, &key.name].iter().all(is_word),
        "its apiVersion, kind, namespace or name cannot be one"
    );
    Ok(key)
}

fn values_in(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(values_in).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(values_in).sum::<usize>(),
        _ => 1,
    }
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    parse_within(bytes, Expansion::default().values_left())
}

/// It stops before it has built many more than `most` values.
fn parse_within(bytes: &[u8], most: usize) -> Result<Vec<Value>> {
    let most = most.min(limits::VALUES_IN_FILE);
    let text = decode(bytes)?;
    let text = text.trim_start_matches('\u{feff}');
    if !text.trim_start().starts_with(['{', '[']) {
        return parse_yaml(text, most);
    }
    // Every value but the first follows one of these.
    let values = || text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    if text.len() > most && values() > most {
        return Err(too_many_values(most));
    }
    let stream = serde_json::Deserializer::from_str(text).into_iter();
    match stream.take(most + 1).collect::<Result<Vec<_>, _>>() {
        Ok(documents) if documents.len() > most => Err(too_many_values(most)),
        Ok(documents) => Ok(documents),
        Err(error) if error.is_eof() => Err(anyhow!("it is JSON that was cut short")),
        Err(error) if error.to_string().starts_with("recursion limit") => Err(limits::too_deep()),
        // JSON with comments, or with `---` between its documents, is YAML.
        Err(_) => parse_yaml(text, most),
    }
}

fn parse_yaml(text: &str, most: usize) -> Result<Vec<Value>> {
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
                max_total_scalar_bytes: limits::FILE_BYTES as usize,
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
        (YamlError::Budget { breach: BudgetBreach::Nodes { .. }, .. }, _) => too_many_values(most),
        (YamlError::Budget { .. } | YamlError::AliasReplayLimitExceeded { .. }, _) => {
            anyhow!("it is over the limit on YAML values or aliases")
        }
        (_, Some(at)) => {
            anyhow!("it is not valid JSON or YAML at line {}, column {}", at.line(), at.column())
        }
        (_, None) => anyhow!("it is not valid JSON or YAML"),
    }
}

fn too_many_values(most: usize) -> anyhow::Error {
    match most {
        limits::VALUES_IN_FILE => anyhow!("it is over the limit of {most} values in a file"),
        _ => expansion::exceeded("values"),
    }
}

fn gather(mut document: Value, objects: &mut Vec<(Key, Value)>) -> Result<()> {
    // A real kind may end in List too, but a list has no name.
    let is_nameless = text(&document["metadata"]["name"]).is_empty();
    let item_kind = text(&document["kind"]).strip_suffix("List").filter(|_| is_nameless).map(str::to_owned);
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

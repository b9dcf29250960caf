//! The places in an object's body that hold what may be another object's name.

use std::fmt::Write;

use serde_json::Value;

use super::rules::Trait;
use super::{Object, capi, group_of, path};

pub struct Mention<'a> {
    pub object: &'a Object,
    pub at: String,
    /// The names along `at`, without the indices of lists.
    pub fields: Vec<&'a str>,
    /// A string, or an object with a `name`.
    pub value: &'a Value,
    /// The object that has the field.
    pub holder: &'a Value,
    pub name: &'a str,
    pub namespace: Option<&'a str>,
    /// The pointer to the field that holds `namespace`, unless the string is `namespace/name`.
    pub namespace_at: Option<String>,
}

impl<'a> Mention<'a> {
    pub fn kind(&self) -> Option<&'a str> {
        filled(&self.value["kind"])
    }

    pub fn group(&self) -> Option<&'a str> {
        let group = filled(&self.value["apiGroup"]).or(filled(&self.value["group"]));
        group.or(filled(&self.value["apiVersion"]).map(group_of)).filter(|group| !group.is_empty())
    }

    /// For a message. The keys of a map are its user's text.
    pub fn place(&self) -> String {
        format!("{} in {}", self.object.key, self.at.escape_debug())
    }

    /// Where to look for a kind that has namespaces.
    pub fn namespace_meant(&self) -> Option<&'a str> {
        let Object { kind, key, .. } = self.object;
        self.namespace.or(if kind.namespaced {
            Some(&key.namespace)
        } else {
            kind.hints.0.controller_namespace.as_deref()
        })
    }

    /// Whether a convention or the provider table has said all there is to say of this field. A kind
    /// with no group may be in another group than they assume.
    pub fn is_declared(&self) -> bool {
        let link = self.object.links().iter().find(|link| link.at.as_ref() == Some(&self.at));
        link.is_some_and(|link| self.namespace.is_none_or(|namespace| namespace == link.key.namespace))
            && (self.kind().is_none() || self.group().is_some())
    }
}

/// Those whose namespace, if they give one, and name are `wanted`. Cluster API's own references are all
/// known, and what a controller makes on sight only records the past.
pub fn of<'a>(object: &'a Object, wanted: &dyn Fn(Option<&str>, &str) -> bool) -> Vec<Mention<'a>> {
    let mut walk = Walk { object, wanted, pointer: String::new(), fields: Vec::new(), found: Vec::new() };
    if ![capi::CORE, ""].contains(&object.key.group.as_str()) && !object.has(Trait::MadeOnSight) {
        walk.enter(object.json());
    }
    walk.found
}

/// The field that gives `field` its namespace, as `secretNamespace` does for `secretName`.
pub fn namespace_field<'a>(holder: &'a Value, field: &str) -> Option<&'a String> {
    let stem = field.strip_suffix("Name").unwrap_or(field);
    let is_it = |(name, value): &(&String, &Value)| {
        name.strip_prefix(stem) == Some("Namespace") && filled(value).is_some()
    };
    holder.as_object()?.iter().find(is_it).map(|(name, _)| name)
}

fn filled(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Stricter than Kubernetes is for some kinds, so that a password in a field is never sent as a name.
fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    text.len() <= 253 && text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(allowed)
}

struct Walk<'a, 'w> {
    object: &'a Object,
    wanted: &'w dyn Fn(Option<&str>, &str) -> bool,
    pointer: String,
    fields: Vec<&'a str>,
    found: Vec<Mention<'a>>,
}

impl<'a> Walk<'a, '_> {
    fn enter(&mut self, holder: &'a Value) {
        let depth = self.pointer.len();
        for (field, value) in holder.as_object().into_iter().flatten() {
            let is_passed_over = match field.as_str() {
                _ if depth == 0 => path::is_envelope(field),
                "metadata" => {
                    value["name"].is_null() || value["labels"].is_object() || holder["spec"].is_object()
                }
                other => ["name", "namespace", "kind"].contains(&other) && value.is_string(),
            };
            if !is_passed_over {
                self.pointer.push('/');
                self.pointer.push_str(&path::escape(field));
                self.fields.push(field);
                self.visit(value, holder, depth);
                self.fields.pop();
                self.pointer.truncate(depth);
            }
        }
    }

    /// `holder_depth` is the length of the pointer to `holder`.
    fn visit(&mut self, value: &'a Value, holder: &'a Value, holder_depth: usize) {
        let Value::Array(items) = value else {
            self.found.extend(self.mention(value, holder, holder_depth));
            return self.enter(value);
        };
        let depth = self.pointer.len();
        for (index, item) in items.iter().enumerate() {
            let _ = write!(self.pointer, "/{index}");
            self.visit(item, holder, holder_depth);
            self.pointer.truncate(depth);
        }
    }

    fn mention(&self, value: &'a Value, holder: &'a Value, holder_depth: usize) -> Option<Mention<'a>> {
        // Where the namespace is given: by how much of the pointer, and in which field after that.
        let (name, namespace, place) = match value.as_str().map(|text| (text, text.split_once('/'))) {
            None => (
                filled(&value["name"])?,
                filled(&value["namespace"]),
                Some((self.pointer.len(), "namespace")),
            ),
            Some((_, Some((namespace, name)))) => (name, Some(namespace), None),
            Some((name, None)) => {
                let is_reference = self.fields.len() > 2
                    && holder["name"].is_null()
                    && self.fields.last()?.ends_with("Name");
                let beside = namespace_field(holder, self.fields.last()?).map(String::as_str);
                let beside = beside.or(is_reference.then_some("namespace"));
                (
                    name,
                    beside.and_then(|field| filled(&holder[field])),
                    beside.map(|field| (holder_depth, field)),
                )
            }
        };
        ((self.wanted)(namespace, name) && is_name(name) && namespace.is_none_or(is_name)).then(|| Mention {
            object: self.object,
            at: self.pointer.clone(),
            fields: self.fields.clone(),
            value,
            holder,
            name,
            namespace,
            namespace_at: place
                .map(|(depth, field)| format!("{}/{}", &self.pointer[..depth], path::escape(field))),
        })
    }
}

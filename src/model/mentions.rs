//! The places in an object's body that hold what may be another object's name.

use std::fmt::Write;

use serde_json::Value;

use super::references::Link;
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
        let beside = || filled(&self.holder[field_beside(self.holder, self.fields.last()?, "Kind")?]);
        let is_data =
            |kind: &&str| ["Secret", "ConfigMap"].iter().any(|data| kind.eq_ignore_ascii_case(data));
        filled(&self.value["kind"]).or(filled(&self.value["type"]).filter(is_data)).or_else(beside)
    }

    /// A plain string may be a password as well as a name. It is then kept out of paths and messages.
    pub fn may_be_secret(&self) -> bool {
        self.value.is_string() && !(self.namespace.is_some() && self.namespace_at.is_some())
    }

    pub fn group(&self) -> Option<&'a str> {
        let group = filled(&self.value["apiGroup"]).or(filled(&self.value["group"]));
        group.or(filled(&self.value["apiVersion"]).map(group_of)).filter(|group| !group.is_empty())
    }

    pub fn is_in_status(&self) -> bool {
        self.fields.first() == Some(&"status")
    }

    /// Whether `other` is where this says that it is. A cluster-scoped object may leave the namespace open.
    pub fn may_reach(&self, other: &Object) -> bool {
        let own = self.object.kind.namespaced.then_some(self.object.key.namespace.as_str());
        !other.kind.namespaced || self.namespace.or(own).is_none_or(|meant| meant == other.key.namespace)
    }

    /// For a message. The keys of a map are its user's text.
    pub fn place(&self) -> String {
        format!("{} in {}", self.object.key, self.at.escape_debug())
    }

    /// Where to look for a kind that has namespaces.
    pub fn namespace_meant(&self) -> Option<&'a str> {
        let (kind, key) = (&self.object.kind, &self.object.key);
        self.namespace.or(if kind.namespaced {
            Some(&key.namespace)
        } else {
            kind.hints.0.controller_namespace.as_deref()
        })
    }

    /// What a convention or the provider table makes of this field.
    pub fn link(&self) -> Option<&'a Link> {
        self.object.links().iter().find(|link| link.at.as_ref() == Some(&self.at))
    }

    /// Whether a convention or the provider table has said all there is to say of this field. A kind
    /// with no group may be in another group than they assume.
    pub fn is_declared(&self) -> bool {
        self.link().is_some_and(|link| self.namespace.is_none_or(|namespace| namespace == link.key.namespace))
            && (self.kind().is_none() || self.group().is_some())
    }
}

/// Those whose namespace, if they give one, and name are `wanted`. Cluster API's own references are all
/// known, and what a controller makes on sight only records the past.
pub fn of<'a>(object: &'a Object, wanted: &dyn Fn(Option<&str>, &str) -> bool) -> Vec<Mention<'a>> {
    walk(object, wanted, false)
}

/// With those in its status, where a host may record its consumer.
pub fn with_status<'a>(object: &'a Object, wanted: &dyn Fn(Option<&str>, &str) -> bool) -> Vec<Mention<'a>> {
    walk(object, wanted, true)
}

pub fn may_have_any(object: &Object) -> bool {
    ![capi::CORE, ""].contains(&object.key.group.as_str()) && !object.has(Trait::MadeOnSight)
}

fn walk<'a>(
    object: &'a Object,
    wanted: &dyn Fn(Option<&str>, &str) -> bool,
    reads_status: bool,
) -> Vec<Mention<'a>> {
    let mut walk =
        Walk { object, wanted, reads_status, pointer: String::new(), fields: Vec::new(), found: Vec::new() };
    if may_have_any(object) {
        walk.enter(object.json());
    }
    walk.found
}

/// The field that gives `field` its `Namespace` or its `Kind`, as `secretNamespace` does for `secretName`.
pub fn field_beside<'a>(holder: &'a Value, field: &str, part: &str) -> Option<&'a str> {
    let is_it = |(name, value): &(&String, &Value)| {
        let rest =
            name.strip_suffix(part).filter(|stem| !stem.is_empty()).and_then(|stem| field.strip_prefix(stem));
        let closings = ["", "Name", "Ref", "Reference", "Secret", "SecretName", "SecretRef"];
        rest.is_some_and(|rest| closings.contains(&rest)) && filled(value).is_some()
    };
    holder.as_object()?.iter().find(is_it).map(|(name, _)| name.as_str())
}

pub(super) fn filled(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    text.len() <= 253 && text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(allowed)
}

struct Walk<'a, 'w> {
    object: &'a Object,
    wanted: &'w dyn Fn(Option<&str>, &str) -> bool,
    reads_status: bool,
    pointer: String,
    fields: Vec<&'a str>,
    found: Vec<Mention<'a>>,
}

impl<'a> Walk<'a, '_> {
    fn enter(&mut self, holder: &'a Value) {
        let depth = self.pointer.len();
        for (field, value) in holder.as_object().into_iter().flatten() {
            let is_passed_over = match field.as_str() {
                _ if depth == 0 => path::is_envelope(field) && !(self.reads_status && field == "status"),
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
        let field = *self.fields.last()?;
        let text = value.as_str().or(filled(&value["name"]))?;
        let (joined, name) = match text.split_once('/') {
            Some((namespace, name)) if value.is_string() => (Some(namespace), name),
            _ => (None, text),
        };
        // As in `{secretName, namespace}`, unless that is the whole spec.
        let is_half = self.fields.len() > 2 && holder["name"].is_null() && field.ends_with("Name");
        let beside = || field_beside(holder, field, "Namespace").or(is_half.then_some("namespace"));
        // The object that has the namespace, the length of the pointer to that, and its field.
        let place = match filled(&value["namespace"]) {
            Some(_) => Some((value, self.pointer.len(), "namespace")),
            None if joined.is_some() || !is_name(name) => None,
            None => beside().map(|beside| (holder, holder_depth, beside)),
        };
        let namespace = joined.or(place.and_then(|(object, _, field)| filled(&object[field])));
        ((self.wanted)(namespace, name) && is_name(name) && namespace.is_none_or(is_name)).then(|| Mention {
            object: self.object,
            at: self.pointer.clone(),
            fields: self.fields.clone(),
            value,
            holder,
            name,
            namespace,
            namespace_at: place
                .map(|(_, depth, field)| format!("{}/{}", &self.pointer[..depth], path::escape(field))),
        })
    }
}

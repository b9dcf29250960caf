//! The objects that an object names: by Cluster API's conventions, and by the provider table.

use std::fmt::Write;

use serde_json::Value;

use super::capi::{self, ADDRESS_CLAIM};
use super::mentions::field_beside;
use super::rules::{Reference, Relation, applies};
use super::{Key, Object, group_of, path};

const CONTRACT_FIELDS: [&str; 6] =
    ["infrastructureRef", "controlPlaneRef", "configRef", "templateRef", "infrastructureTemplate", "ref"];

#[derive(Clone)]
pub struct Link {
    /// With the referrer's namespace even if the kind turns out to have none.
    pub key: Key,
    pub relation: Relation,
    pub required: bool,
    /// A row of the table gives it, and not a convention.
    pub is_ruled: bool,
    /// The field's pointer, unless it is part of a patch or a variable, which only look like it.
    pub at: Option<String>,
}

pub fn of(object: &Object) -> Vec<Link> {
    let mut links = Vec::new();
    for reference in object.rule().references.iter().filter(|r| applies(object, &r.when, &r.unless)) {
        let found = path::find(object.json(), &reference.at).into_iter();
        let found = found.filter_map(|(at, value)| link(object, reference, at, value));
        let found = found.filter(|link| !(reference.local && is_far(object, link)));
        links.extend(found.map(|link| Link { is_ruled: true, ..link }));
    }
    let mut conventional = Walk::through(object).links;
    conventional.retain(|found| links.iter().all(|ruled| ruled.at != found.at));
    links.append(&mut conventional);
    let class = if object.is(capi::CLUSTER) { capi::class_of(object) } else { None };
    let at = Some("/spec/topology/classRef".into());
    links.extend(class.map(|key| Link {
        key,
        relation: Relation::Needs,
        required: true,
        is_ruled: false,
        at,
    }));
    // A MachineSet that a rollout has emptied may outlive its templates.
    if capi::is_emptied_set(object) {
        for link in &mut links {
            link.required = false;
        }
    }
    links
}

/// What its fields name in other namespaces in the form of a convention, where no provider would follow them:
/// in a patch, a variable, or a string that is to hold a name alone. Each comes with the field's pointer.
pub fn not_followed(object: &Object) -> Vec<(Key, String)> {
    Walk::through(object).not_followed
}

fn is_far(object: &Object, link: &Link) -> bool {
    object.kind.namespaced && link.key.namespace != object.key.namespace
}

struct Walk<'a> {
    object: &'a Object,
    pointer: String,
    /// The names along `pointer`, without the indices of lists.
    fields: Vec<&'a str>,
    links: Vec<Link>,
    not_followed: Vec<(Key, String)>,
}

impl<'a> Walk<'a> {
    fn through(object: &'a Object) -> Self {
        let (links, not_followed) = Default::default();
        let mut walk = Self { object, pointer: "/spec".into(), fields: vec!["spec"], links, not_followed };
        if capi::is_cluster_api_group(&object.key.group) {
            walk.visit(object.at("/spec"));
        }
        walk
    }

    fn visit(&mut self, value: &'a Value) {
        let depth = self.pointer.len();
        if let Value::Array(items) = value {
            for (index, item) in items.iter().enumerate() {
                let _ = write!(self.pointer, "/{index}");
                self.visit(item);
                self.pointer.truncate(depth);
            }
        } else if let Some(found) = self.link(value) {
            if is_far(self.object, &found) && (found.at.is_none() || value.is_string()) {
                self.not_followed.push((found.key, self.pointer.clone()));
            } else {
                self.links.push(found);
            }
        } else {
            // A name with its namespace beside it is left to the guesses, which read both.
            let is_whole = |(inner, field): &(&String, &Value)| {
                let is_bare_name =
                    field.is_string() || (field["name"].is_string() && field["namespace"].is_null());
                !is_bare_name || field_beside(value, inner, "Namespace").is_none()
            };
            for (inner, field) in value.as_object().into_iter().flatten().filter(is_whole) {
                self.pointer.push('/');
                self.pointer.push_str(&path::escape(inner));
                self.fields.push(inner);
                self.visit(field);
                self.fields.pop();
                self.pointer.truncate(depth);
            }
        }
    }

    fn link(&self, value: &Value) -> Option<Link> {
        let [.., parent, name] = self.fields[..] else { return None };
        let ends = |suffix: &str| {
            name.get(name.len().saturating_sub(suffix.len())..)
                .is_some_and(|end| end.eq_ignore_ascii_case(suffix))
        };
        let to = |kind: &str| Reference { kind: Some(kind.into()), ..Reference::default() };
        let reference = match value {
            Value::String(_) if ends("secretName") => to("Secret"),
            Value::Object(_) if name == "secret" && parent.ends_with("From") => {
                Reference { required: true, ..to("Secret") }
            }
            Value::Object(_) if ends("secretRef") => to("Secret"),
            Value::Object(_) if ends("configMapRef") => to("ConfigMap"),
            Value::Object(_) if CONTRACT_FIELDS.contains(&name) => {
                Reference { relation: Relation::Adopts, required: true, ..Reference::default() }
            }
            Value::Object(_) if name == "poolRef" && self.object.is(ADDRESS_CLAIM) => {
                Reference { relation: Relation::AllocatesFrom, ..Reference::default() }
            }
            Value::Object(_) if name.ends_with("Ref") || name.ends_with("FromPools") => {
                Reference { required: name == "identityRef", ..Reference::default() }
            }
            _ => return None,
        };
        let mut link = link(self.object, &reference, self.pointer.clone(), value)?;
        // A cluster-scoped binding names the machine that uses it, and does not need that machine.
        if !self.object.kind.namespaced
            && ["Machine", "Cluster"].iter().any(|end| link.key.kind.ends_with(end))
        {
            return None;
        }
        if link.relation == Relation::Adopts
            && (link.key.is_template() || !capi::is_cluster_api_group(&link.key.group))
        {
            link.relation = Relation::Needs;
        }
        if ["/patches/", "/variables/"].iter().any(|literal| self.pointer.contains(literal)) {
            link = Link { relation: Relation::Needs, required: false, at: None, ..link };
        }
        Some(link)
    }
}

/// `value` is a name, `namespace/name`, or an object with some of a reference's usual fields.
fn link(object: &Object, reference: &Reference, at: String, value: &Value) -> Option<Link> {
    let field = |name: &str| super::mentions::filled(&value[name]);
    let (namespace, name) = match value.as_str() {
        Some(text) => text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name)),
        None => (field("namespace"), field("name")?),
    };
    let kind = field("kind").or(reference.kind.as_deref())?;
    let group = match kind {
        "Secret" | "ConfigMap" => "",
        _ => (field("apiGroup").or(field("group")).or(field("apiVersion").map(group_of)))
            .or(reference.group.as_deref())
            .unwrap_or(&object.key.group),
    };
    let controllers =
        if kind == "Secret" { object.kind.hints.0.controller_namespace.as_deref() } else { None };
    let namespace =
        namespace.or(controllers).or(reference.namespace.as_deref()).unwrap_or(&object.key.namespace);
    let key = Key::new((group, kind), namespace, name);
    let is_name = |text: &str| !text.contains(['/', ' ', '{']) && !matches!(text, "." | "..");
    (!name.is_empty() && is_name(name) && is_name(namespace)).then_some(Link {
        key,
        relation: reference.relation,
        required: reference.required,
        is_ruled: false,
        at: Some(at),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::samples::{object, of_group};

    #[test]
    fn conventions_find_secrets_identities_and_pools_on_any_provider() {
        let spec = json!({
            "files": [{"contentFrom": {"secret": {"name": "file", "key": "k"}}}],
            "identityRef": {"kind": "BoxIdentity", "name": "id", "namespace": "keys"},
            "network": [{"addressesFromPools": [{"apiGroup": "g", "kind": "Pool", "name": "pool"}]}],
            "patches": [{"value": {"contentFrom": {"secret": {"name": "patched"}}}}],
            "tokenSecretName": "token",
            "sshKeyRef": {"name": "no kind"},
            "userSecretName": "{{ .builtin.cluster.name }}",
        });
        let shown =
            |link: &Link| format!("{} {} {}", link.key, link.required, link.at.as_deref().unwrap_or("-"));
        assert_eq!(
            Vec::from_iter(of(&object("Box", "b").with("/spec", spec)).iter().map(shown)),
            [
                "Secret fleet/file true /spec/files/0/contentFrom/secret",
                "BoxIdentity keys/id true /spec/identityRef",
                "Pool fleet/pool false /spec/network/0/addressesFromPools/0",
                "Secret fleet/patched false -",
                "Secret fleet/token false /spec/tokenSecretName",
            ]
        );
    }

    #[test]
    fn each_item_of_a_list_has_its_own_place_and_a_row_replaces_the_convention() {
        let places = |object: Object| Vec::from_iter(of(&object).into_iter().filter_map(|link| link.at));
        let file = json!({"a": {}, "contentFrom": {"secret": {"name": "s"}}});
        assert_eq!(
            places(object("Box", "b").with("/spec/files", json!([file, file]))),
            ["/spec/files/0/contentFrom/secret", "/spec/files/1/contentFrom/secret"]
        );
        let identity = of_group("infrastructure.cluster.x-k8s.io", "VSphereClusterIdentity", "i");
        let spec = json!({"secretName": "ruled", "otherSecretName": "found"});
        assert_eq!(places(identity.with("/spec", spec)), ["/spec/secretName", "/spec/otherSecretName"]);
    }
}

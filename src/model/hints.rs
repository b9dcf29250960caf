//! What a cluster tells of a kind's references beyond its objects. Journals and backups store this
//! with the kind, so that a later run finds the same references without that cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{path, text};

/// The words that lead up to a kind, as in "is the name of an existing Secret".
const LEADS: [&str; 6] = ["reference", "references", "refers", "points", "name", "names"];
const FILLERS: [&str; 11] =
    ["to", "of", "a", "an", "the", "either", "existing", "referenced", "kubernetes", "k8s", "management"];
const DATA: [&str; 2] = ["secret", "configmap"];
/// A description with one of these is of a secret or a map that no management cluster holds.
const OTHER_STORES: [&str; 8] = [
    "pod's namespace",
    "secrets manager",
    "secret manager",
    "key vault",
    "in vault",
    "secret in the workload cluster",
    "secret in the guest cluster",
    "map in the workload cluster",
];
/// Stands for a kind in [`Hints::fields`] where the field names something in another store.
pub const ELSEWHERE: &str = "-";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    /// By path, the kind that a field's description says it names. `*` is any key of a map.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
    /// The paths of the strings whose description says that they hold `namespace/name`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub joined: BTreeSet<String>,
    /// Where the Secrets of a cluster-scoped kind are, if its objects do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller_namespace: Option<String>,
}

impl Hints {
    /// From a CRD's `openAPIV3Schema`.
    pub fn of_schema(schema: &Value) -> Self {
        let mut hints = Self::default();
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            if !path::is_envelope(name) {
                hints.read(&format!("/{}", path::escape(name)), field, "");
            }
        }
        hints
    }

    /// A list or a map is described once, in `outer`, for all its items.
    fn read(&mut self, at: &str, schema: &Value, outer: &str) {
        let (description, name) = (text(&schema["description"]), &schema["properties"]["name"]);
        if schema["items"].is_object() {
            return self.read(at, &schema["items"], description);
        }
        if schema["additionalProperties"].is_object() {
            return self.read(&format!("{at}/*"), &schema["additionalProperties"], description);
        }
        if schema["type"] == "string" || name.is_object() {
            let kind = [outer, description, text(&name["description"])].into_iter().find_map(kind_in);
            if let Some(kind) = kind {
                self.fields.insert(at.into(), kind);
                if tells_of_joined_name(outer) || tells_of_joined_name(description) {
                    self.joined.insert(at.into());
                }
            }
        }
        for (inner, field) in schema["properties"].as_object().into_iter().flatten() {
            if !["name", "namespace", "kind", "key"].contains(&inner.as_str()) {
                self.read(&format!("{at}/{}", path::escape(inner)), field, "");
            }
        }
    }

    /// `fields` are the names that lead to a value, without the indices of lists.
    pub fn kind_at(&self, fields: &[&str]) -> Option<&str> {
        self.fields.iter().find(|(pattern, _)| leads_to(pattern, fields)).map(|(_, kind)| kind.as_str())
    }

    pub fn is_joined_at(&self, fields: &[&str]) -> bool {
        self.joined.iter().any(|pattern| leads_to(pattern, fields))
    }
}

fn leads_to(pattern: &str, fields: &[&str]) -> bool {
    let mut fields = fields.iter();
    path::segments(pattern)
        .all(|segment| fields.next().is_some_and(|field| segment == "*" || &segment == field))
        && fields.next().is_none()
}

/// As in "namespace/name" and "<namespace>/<secret>".
fn tells_of_joined_name(description: &str) -> bool {
    description.to_lowercase().replace(['>', ']', '}', ' '], "").contains("namespace/")
}

fn kind_in(description: &str) -> Option<String> {
    let plain =
        description.split_whitespace().collect::<Vec<_>>().join(" ").replace("config map", "ConfigMap");
    let words: Vec<_> = plain.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let is_among = |word: &str, list: &[&str]| list.iter().any(|listed| word.eq_ignore_ascii_case(listed));
    let named = |index: usize| {
        let (word, mut rest) = (&words[index], words[index + 1..].iter());
        let noun = match word {
            _ if is_among(word, &LEADS)
                && rest.clone().next().is_some_and(|next| is_among(next, &FILLERS)) =>
            {
                rest.find(|word| !is_among(word, &FILLERS))?
            }
            _ if rest.next().is_some_and(|next| is_among(next, &["reference"])) => word,
            _ => return None,
        };
        // As in "the name of the secret/configmap", which a shared type says for both its uses.
        let is_either = is_among(noun, &DATA)
            && rest.take(3).any(|next| is_among(next, &DATA) && !next.eq_ignore_ascii_case(noun));
        let is_camel_case = noun.starts_with(char::is_uppercase)
            && noun.chars().filter(|c| c.is_uppercase()).count() > 1
            && noun.chars().any(char::is_lowercase);
        match noun {
            _ if is_either => None,
            _ if is_among(noun, &["secret", "secrets"]) => Some("Secret"),
            _ if is_among(noun, &["configmap", "configmaps"]) => Some("ConfigMap"),
            _ => is_camel_case.then_some(*noun),
        }
    };
    let lower = plain.to_lowercase();
    if OTHER_STORES.iter().any(|store| lower.contains(store)) && !lower.contains("kubernetes secret") {
        return Some(ELSEWHERE.into());
    }
    (0..words.len()).find_map(named).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_description_gives_the_kind_that_its_field_names_and_not_one_that_it_only_speaks_of() {
        for (description, kind) in [
            ("login is a reference to an existing Secret.", Some("Secret")),
            ("The endpoint's secret reference.", Some("Secret")),
            ("name is what it takes to reference a\nsecret resource.", Some("Secret")),
            ("Replaces the defaults. It refers to a config map with one key.", Some("ConfigMap")),
            ("site is the name of the BoxSite to use.", Some("BoxSite")),
            ("The name of the secret in Secrets Manager.", Some(ELSEWHERE)),
            ("The name of a Kubernetes Secret that opens the key vault.", Some("Secret")),
            ("The name of the secret or config map to read.", None),
            ("prefix starts the secret name.", None),
            ("The name of the key in the secret.", None),
            ("The name of the IAM role.", None),
        ] {
            assert_eq!(kind_in(description).as_deref(), kind, "{description}");
        }
    }

    #[test]
    fn a_hint_is_found_through_lists_and_maps_and_not_in_the_status() {
        let login =
            json!({"properties": {"name": {"type": "string", "description": "The name of a Secret."}}});
        let spec = json!({"properties": {
            "zones": {"items": {"properties": {"login": login}}},
            "mirrors": {"description": "The names of the ConfigMaps.", "additionalProperties": {"type": "string"}},
        }});
        let hints = Hints::of_schema(&json!({"properties": {"spec": spec, "status": spec}}));
        assert_eq!(hints.fields.len(), 2);
        assert_eq!(hints.kind_at(&["spec", "zones", "login"]), Some("Secret"));
        assert_eq!(hints.kind_at(&["spec", "mirrors", "a/b"]), Some("ConfigMap"));
        assert_eq!(
            [hints.kind_at(&["spec", "zones"]), hints.kind_at(&["spec", "mirrors", "a", "b"])],
            [None; 2]
        );
    }
}

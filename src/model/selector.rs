//! Label selectors, as kubectl's `-l` writes them and as objects hold them.

use std::collections::BTreeMap;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::SelectorExt;
use serde::Deserialize;
use serde_json::{Value, json};

/// Whether a `LabelSelector` matches. An empty one matches anything, and so does one that cannot be
/// read: a webhook or an add-on that is taken to apply costs only a check or a copy.
pub fn selects(selector: &Value, labels: &Value) -> bool {
    let parsed =
        LabelSelector::deserialize(selector).ok().and_then(|read| kube::core::Selector::try_from(read).ok());
    parsed.is_none_or(|selector| selector.matches(&BTreeMap::deserialize(labels).unwrap_or_default()))
}

#[derive(Clone)]
pub struct Selector {
    pub text: String,
    parsed: Value,
}

impl Selector {
    pub fn selects(&self, labels: &Value) -> bool {
        selects(&self.parsed, labels)
    }
}

impl FromStr for Selector {
    type Err = String;

    /// An empty selector is refused: an unset variable in a script must not choose every Cluster.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_list = false;
        let terms = text.split(|c| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        });
        let expression = |term: &str| {
            expression(term.trim()).ok_or_else(|| {
                format!("{term:?} is none of key=value, key!=value, key, !key and key in (a,b)")
            })
        };
        let expressions: Vec<_> = terms.map(expression).collect::<Result<_, _>>()?;
        Ok(Self { text: text.into(), parsed: json!({ "matchExpressions": expressions }) })
    }
}

fn expression(term: &str) -> Option<Value> {
    let (key, operator, values) = if let Some((head, list)) = term.split_once('(') {
        let (key, word) = head.trim_end().rsplit_once(' ')?;
        let operator = [("in", "In"), ("notin", "NotIn")].into_iter().find(|&(known, _)| known == word)?.1;
        (key, operator, list.strip_suffix(')')?.split(',').map(str::trim).collect())
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, "NotIn", vec![value.trim()])
    } else if let Some((key, value)) = term.split_once("==").or(term.split_once('=')) {
        (key, "In", vec![value.trim()])
    } else {
        term.strip_prefix('!').map_or((term, "Exists", Vec::new()), |key| (key, "DoesNotExist", Vec::new()))
    };
    let is_plain = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let key = key.trim();
    (!key.is_empty() && is_plain(key) && values.iter().all(|value| is_plain(value)))
        .then(|| json!({ "key": key, "operator": operator, "values": values }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_kubectl_is_read_and_nothing_else() {
        let selects =
            |text: &str| text.parse::<Selector>().map(|s| s.selects(&json!({"env": "prod", "a/b": ""}))).ok();
        for text in
            ["env=prod", "env == prod,a/b", "env!=dev", "env in (dev, prod),!tier", "tier notin (x)", "a/b="]
        {
            assert_eq!(selects(text), Some(true), "{text}");
        }
        for text in ["env=dev", "env=prod,tier", "!env", "env notin (dev,prod)"] {
            assert_eq!(selects(text), Some(false), "{text}");
        }
        for text in ["", "env=prod,", "env in prod", "env within (a)", "=x", "env=(", "env>1"] {
            assert_eq!(selects(text), None, "{text}");
        }
    }
}

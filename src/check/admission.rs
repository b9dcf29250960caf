//! Which webhooks and policies a write would meet.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Check, Finding};
use crate::model::rules::Trait;
use crate::model::selector::selects;
use crate::model::{Kind, Object, capi, items, text};

#[derive(Clone, Default)]
pub struct Admission {
    pub webhooks: Vec<Value>,
    /// RBAC hides some webhooks.
    pub hidden: bool,
    /// The `matchConstraints` of each validating policy, if they could be read.
    pub policies: Option<Vec<Value>>,
    /// The same for the mutating ones.
    pub mutating_policies: Option<Vec<Value>>,
    /// The names of the policies that are some move's fence, and are not among `policies`.
    pub fences: Vec<String>,
}

impl Admission {
    pub fn may_refuse_delete(&self, object: &Object) -> bool {
        self.may_refuse(object, "DELETE")
    }

    /// Those of `objects` whose delete is worth a dry run now. One that is still in use would be refused anyway.
    pub fn deletes_to_try<'o>(&self, objects: impl IntoIterator<Item = &'o Object>) -> Vec<Object> {
        let is_due =
            |object: &&Object| self.may_refuse_delete(object) && !object.has(Trait::DeletableOnceUnused);
        objects.into_iter().filter(is_due).cloned().collect()
    }

    pub fn may_refuse_update(&self, object: &Object) -> bool {
        self.may_refuse(object, "UPDATE")
    }

    /// Whether anything might refuse this write, so that it is worth a dry run.
    fn may_refuse(&self, object: &Object, operation: &str) -> bool {
        let guards = |rules: &Value| items(rules).iter().any(|rule| covers(rule, &object.kind, operation));
        let has_policy = |policies: &Option<Vec<Value>>| {
            policies
                .as_ref()
                .is_none_or(|policies| policies.iter().any(|policy| guards(&policy["resourceRules"])))
        };
        self.hidden
            || self.webhooks.iter().any(|webhook| guards(&webhook["rules"]))
            || has_policy(&self.policies)
            || has_policy(&self.mutating_policies)
    }

    /// `namespace` are the labels of the namespace in question.
    pub fn has_webhook_for(&self, kind: &Kind, namespace: &Value) -> bool {
        self.webhooks
            .iter()
            .filter(|webhook| selects(&webhook["namespaceSelector"], namespace))
            .flat_map(|webhook| items(&webhook["rules"]))
            .any(|rule| covers(rule, kind, "CREATE"))
    }

    /// What serves a provider's own webhooks for a kind. Those are named after its API group, and a policy engine's are not.
    pub fn provider_servers(&self, kind: &Kind) -> BTreeSet<String> {
        let mut servers = BTreeSet::new();
        for webhook in &self.webhooks {
            let (name, client) = (text(&webhook["name"]), &webhook["clientConfig"]);
            let is_own = kind.is_custom() && (name.ends_with(&kind.group) || name.ends_with(capi::CORE));
            if is_own && items(&webhook["rules"]).iter().any(|rule| covers(rule, kind, "CREATE")) {
                let (service, host) = (&client["service"], text(&client["url"]).split('/').nth(2));
                servers.insert(format!("{} {} {host:?}", service["namespace"], service["name"]));
            }
        }
        servers
    }
}

/// The labels of a namespace, or those that it will have once it is created.
pub fn namespace_labels(name: &str, found: Option<&Object>) -> Value {
    found.map_or_else(
        || json!({ "kubernetes.io/metadata.name": name }),
        |found| found.metadata()["labels"].clone(),
    )
}

/// `matchConditions` are CEL, and are taken to match.
pub fn is_called(webhook: &Value, object: &Object, operation: &str, namespace_labels: &Value) -> bool {
    let at_version =
        |rule: &Value| webhook["matchPolicy"] != "Exact" || lists(&rule["apiVersions"], &object.kind.version);
    items(&webhook["rules"]).iter().any(|rule| covers(rule, &object.kind, operation) && at_version(rule))
        && (webhook["objectSelector"].as_object().is_none_or(|selector| selector.is_empty())
            || selects(&webhook["objectSelector"], &object.thawed().metadata()["labels"]))
        && (!object.kind.namespaced || selects(&webhook["namespaceSelector"], namespace_labels))
}

fn lists(values: &Value, wanted: &str) -> bool {
    items(values).iter().any(|value| value == "*" || value == wanted)
}

fn covers(rule: &Value, kind: &Kind, operation: &str) -> bool {
    let other_scope = if kind.namespaced { "Cluster" } else { "Namespaced" };
    let resource = |name: &Value| {
        let name = text(name).strip_suffix("/*").unwrap_or(text(name));
        name == "*" || name == kind.plural
    };
    lists(&rule["operations"], operation)
        && lists(&rule["apiGroups"], &kind.group)
        && items(&rule["resources"]).iter().any(resource)
        && rule["scope"] != other_scope
}

/// Whether a refusal is known to end once the object has the delete-for-move annotation.
pub fn ends_once_marked(object: &Object, reason: &str) -> bool {
    object.has(Trait::DeletableOnceMarked) || reason.contains(capi::DELETE_FOR_MOVE)
}

pub fn refused_update(object: &Object, reason: &str) -> Finding {
    let message =
        format!("cannot be prepared for its removal from the source, which takes an update: {reason}");
    Check::SourceDelete.error(message, "lift that protection for the move").about(&object.key)
}

pub fn refused_delete(object: &Object, reason: &str) -> Finding {
    Check::SourceDelete
        .error(format!("cannot be deleted from the source: {reason}"), "lift that protection for the move")
        .about(&object.key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    #[test]
    fn a_webhook_is_called_only_where_its_rules_and_selectors_say() {
        let machine = object("Machine", "m").labelled("tier", "a");
        let called = |rule: Value, extra: Value| {
            let mut webhook = extra;
            webhook["rules"] = json!([{"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["v9"], "resources": ["machines"]}]);
            webhook["rules"][0].as_object_mut().unwrap().extend(rule.as_object().unwrap().clone());
            is_called(&webhook, &machine, "CREATE", &json!({"team": "x"}))
        };
        let expression =
            |operator| json!({"matchExpressions": [{"key": "team", "operator": operator, "values": ["x"]}]});
        assert!(called(json!({}), json!({})));
        assert!(called(json!({"resources": ["*/*"]}), json!({"namespaceSelector": expression("In")})));
        assert!(!called(json!({"resources": ["machines/status"]}), json!({})));
        assert!(!called(json!({"operations": ["DELETE"]}), json!({})));
        assert!(!called(json!({"scope": "Cluster"}), json!({})));
        assert!(!called(json!({}), json!({"matchPolicy": "Exact"})));
        assert!(!called(json!({}), json!({"namespaceSelector": expression("NotIn")})));
        assert!(!called(json!({}), json!({"objectSelector": {"matchLabels": {"tier": "b"}}})));
    }

    #[test]
    fn a_delete_is_tried_unless_nothing_can_refuse_it() {
        let machine = object("Machine", "m");
        let rules = |operation| json!([{"operations": [operation], "apiGroups": ["*"], "resources": ["*"]}]);
        let open = Admission {
            policies: Some(Vec::new()),
            mutating_policies: Some(Vec::new()),
            ..Admission::default()
        };
        let hooked =
            |operation| Admission { webhooks: vec![json!({"rules": rules(operation)})], ..open.clone() };
        for (admission, is_tried) in [
            (open.clone(), false),
            (hooked("CREATE"), false),
            (hooked("DELETE"), true),
            (Admission { hidden: true, ..open.clone() }, true),
            (
                Admission { policies: Some(vec![json!({"resourceRules": rules("DELETE")})]), ..open.clone() },
                true,
            ),
            (Admission { mutating_policies: None, ..open.clone() }, true),
            (Admission::default(), true),
        ] {
            assert_eq!(admission.may_refuse_delete(&machine), is_tried);
        }
        assert!(hooked("CREATE").has_webhook_for(&machine.kind, &Value::Null));
        assert!(!hooked("DELETE").has_webhook_for(&machine.kind, &Value::Null));
        assert!(
            ends_once_marked(&machine, capi::DELETE_FOR_MOVE) && !ends_once_marked(&machine, "protected")
        );
    }
}
